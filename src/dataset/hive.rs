//! Hive partitions: columns that are kept in directory names, as `key=value`.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::error::{Context, ensure, invalid};
use crate::mapping::values::cast;

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";
/// The schema metadata in which our parts record their keys.
const KEYS: &str = "hry.partitions";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

#[derive(Serialize, Deserialize)]
struct Recorded {
    /// The keys' fields, as a base64 Arrow IPC schema.
    fields: String,
    /// Each key's place among all columns.
    positions: Vec<usize>,
}

/// The schema of the parts: without the keys, but with a record of them.
pub(crate) fn part_schema(schema: &Schema, keys: &[usize]) -> Result<Schema> {
    let mut part = schema.project(
        &(0..schema.fields().len()).filter(|index| !keys.contains(index)).collect::<Vec<_>>(),
    )?;
    ensure!(!part.fields().is_empty(), "at least one column must not be a partition key");
    // Directory names do not keep the order of categories, so none is claimed.
    let key_schema = Schema::new(
        keys.iter()
            .map(|&key| schema.field(key).clone().with_dict_is_ordered(false))
            .collect::<Vec<_>>(),
    );
    let recorded = Recorded {
        fields: parquet::arrow::encode_arrow_schema(&key_schema),
        positions: keys.to_vec(),
    };
    part.metadata.insert(KEYS.into(), serde_json::to_string(&recorded)?);
    Ok(part)
}

/// Whether a file records the types of `keys`, or holds them as columns.
pub(crate) fn may_have_typed_keys(file: &Schema, keys: &[String]) -> bool {
    file.metadata.contains_key(KEYS) || keys.iter().any(|key| file.index_of(key).is_ok())
}

/// A part's metadata, less its record of the keys.
pub(crate) fn without_keys(metadata: &HashMap<String, String>) -> HashMap<String, String> {
    let mut metadata = metadata.clone();
    metadata.remove(KEYS);
    metadata
}

fn recorded_keys(schema: &Schema) -> Result<Vec<(usize, Field)>> {
    let Some(json) = schema.metadata().get(KEYS) else { return Ok(Vec::new()) };
    let Recorded { fields, positions } = serde_json::from_str(json)?;
    let bytes =
        BASE64_STANDARD.decode(fields).map_err(|error| invalid!("invalid {KEYS}: {error}"))?;
    let fields = arrow::ipc::convert::try_schema_from_ipc_buffer(&bytes)?.fields;
    Ok(positions.into_iter().zip(fields.iter().map(|field| Field::clone(field))).collect())
}

/// The directory name of the one value in `value`, with its slash.
pub(crate) fn directory(field: &Field, value: &ArrayRef) -> Result<String> {
    let text = cast(value, &DataType::Utf8)
        .ok()
        .filter(|text| cast(text, field.data_type()).is_ok_and(|back| *back == **value));
    let text = text.ok_or_else(|| {
        invalid!("a value of type {} does not survive as a directory name", field.data_type())
    })?;
    let text = match text.as_string::<i32>().iter().next().flatten() {
        None => NULL.to_owned(),
        Some(NULL) => format!("%5F{}", &NULL[1..]),
        Some(text) => utf8_percent_encode(text, ESCAPED).to_string(),
    };
    Ok(format!("{}={text}/", utf8_percent_encode(field.name(), ESCAPED)))
}

/// The keys and values in the directories of `path`.
pub(crate) fn parse(path: &str) -> impl DoubleEndedIterator<Item = (String, Option<String>)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let directories = path[..path.rfind('/').unwrap_or(0)].split('/');
    directories
        .filter_map(|name| name.split_once('='))
        .map(move |(key, value)| (decode(key), (value != NULL).then(|| decode(value))))
}

pub(super) struct Partitions {
    /// Each file's schema, with its keys.
    pub schemas: Vec<SchemaRef>,
    /// Each file's keys, as arrays of one value.
    pub values: Vec<HashMap<String, ArrayRef>>,
}

impl Partitions {
    /// Each file comes as its path below the dataset, its whole path, and its schema.
    pub fn discover(
        files: &[(&str, &str, &SchemaRef)],
        wanted: bool,
        declared: Option<&SchemaRef>,
    ) -> Result<Self> {
        // Another writer's key is an integer only if each value is spelled as one would print it.
        let mut integers = HashMap::new();
        for (key, value) in files.iter().flat_map(|(relative, ..)| parse(relative)) {
            *integers.entry(key).or_insert(true) &=
                value.is_none_or(|text| text.parse::<i64>().is_ok_and(|n| n.to_string() == text));
        }
        let mut ours = HashMap::new();
        let mut this = Self { schemas: Vec::new(), values: Vec::new() };
        let recorded = files
            .iter()
            .map(|(_, path, schema)| recorded_keys(schema).in_file(path))
            .collect::<Result<Vec<_>>>()?;
        ours.extend(
            recorded.iter().flatten().map(|(_, field)| (field.name().clone(), field.clone())),
        );
        for (&(relative, path, schema), mut keys) in files.iter().zip(recorded) {
            keys.sort_by_key(|key| key.0);
            keys.extend(parse(relative).map(|(key, _)| {
                let guessed = Field::new(
                    &key,
                    if integers[&key] { DataType::Int64 } else { DataType::Utf8 },
                    true,
                );
                let known = declared
                    .and_then(|schema| schema.field_with_name(&key).ok())
                    .or(ours.get(&key));
                (usize::MAX, known.cloned().unwrap_or(guessed))
            }));
            let (mut fields, mut values) = (schema.fields().to_vec(), HashMap::new());
            for (position, field) in keys.into_iter().filter(|_| wanted) {
                let found = parse(path).rfind(|(key, _)| key == field.name());
                if let Some((key, text)) =
                    found.filter(|(key, _)| fields.iter().all(|field| field.name() != key))
                {
                    let value = cast(&StringArray::from(vec![text]), field.data_type())
                        .in_column(&key)
                        .in_file(path)?;
                    values.insert(key, value);
                    fields.insert(position.min(fields.len()), field.into());
                }
            }
            let mut metadata = schema.metadata().clone();
            let unchanged = metadata.remove(KEYS).is_none() && values.is_empty();
            this.schemas.push(if unchanged {
                Arc::clone(schema)
            } else {
                Arc::new(Schema::new_with_metadata(fields, metadata))
            });
            this.values.push(values);
        }
        Ok(this)
    }
}
