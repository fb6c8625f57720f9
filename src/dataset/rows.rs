//! The row view of many files: one schema, Hive partitions and shards.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::file_fragment::{FileFragment, Origin, RowSource, UnopenedPart};
use super::files::{DataFiles, OpenFiles, opening_threads};
use super::fragment::{Dataset, View};
use super::listing::ListedFile;
use super::{hive, merge};
use crate::error::{Context, ensure, invalid};
use crate::runtime::pipeline::map_in_order;
use crate::store::Object;
use crate::{Result, Storage};

/// A file's path below its dataset, and its rows.
type Source = (String, Arc<Object>, RowSource);

/// The table that `files` make. `names` picks tensors, and `schema` is that of a declared table.
pub(crate) fn rows(
    name: &str,
    files: &OpenFiles,
    names: &[String],
    schema: Option<&SchemaRef>,
) -> Result<Dataset> {
    let picked = names.to_vec();
    let threads = opening_threads(files.files.first().map(|(_, file)| &file.object));
    let mut sources = map_in_order(files.files.clone(), threads, move |(relative, file)| {
        Ok((relative.clone(), Arc::clone(&file.object), RowSource::of(file, &picked)?))
    })?;
    if !files.is_file {
        order_shards(&mut sources).in_file(name)?;
    }
    Ok(Dataset { revision: files.revision, ..assemble(name, sources, names, schema)? })
}

/// [`rows`], but on an object store the footers wait, if a snapshot says enough without them.
pub(crate) fn open_rows(
    storage: &Storage,
    name: &str,
    files: &DataFiles,
    names: &[String],
    schema: Option<&SchemaRef>,
) -> Result<Dataset> {
    let summarized = |file: &ListedFile| {
        let summary = file.summary.clone().filter(|_| file.object.location.is_remote())?;
        let part = UnopenedPart::new(summary, &file.object, storage);
        Some((file.path.clone(), Arc::clone(&file.object), RowSource::Summary(part)))
    };
    let dataset = match files.files.iter().map(summarized).collect::<Option<Vec<_>>>() {
        Some(sources) if names.is_empty() => Dataset {
            revision: files.listing.revision,
            unread_footers: Some(storage.clone()),
            ..assemble(name, sources, names, schema)?
        },
        _ => rows(name, &files.open(storage)?, names, schema)?,
    };
    Ok(Dataset { indexes: files.listing.indexes.clone(), ..dataset })
}

impl Dataset {
    /// The same table, with all that its footers say.
    pub fn with_footers(self: &Arc<Self>) -> Result<Arc<Self>> {
        let (Some(storage), View::Rows { relative_paths, .. }) = (&self.unread_footers, &self.view)
        else {
            return Ok(Arc::clone(self));
        };
        let objects = relative_paths.iter().cloned().zip(self.objects()).collect();
        let files = OpenFiles {
            revision: self.revision,
            ..OpenFiles::of_objects(storage, objects, false)?
        };
        let opened = rows(&self.name, &files, &[], Some(&self.schema))?;
        Ok(Self { indexes: self.indexes.clone(), ..opened }.into())
    }
}

/// The schema of a table. Each file comes as its path below the dataset, its name, and its schema.
pub(super) fn merged_schema(files: &[(&str, &str, &SchemaRef)]) -> Result<SchemaRef> {
    let by_path: Vec<_> = files.iter().map(|&(path, _, schema)| (path, path, schema)).collect();
    let partitions = hive::Partitions::discover(&by_path, true, None)?;
    merge::merge(files.iter().map(|(_, name, _)| *name).zip(&partitions.schemas))
}

fn assemble(
    name: &str,
    sources: Vec<Source>,
    names: &[String],
    schema: Option<&SchemaRef>,
) -> Result<Dataset> {
    let described: Vec<_> = sources
        .iter()
        .map(|(relative, object, source)| {
            (relative.as_str(), object.location.as_str(), source.schema())
        })
        .collect();
    let partitions = hive::Partitions::discover(&described, names.is_empty(), schema)?;
    let schemas =
        described.iter().zip(&partitions.schemas).map(|((_, file, _), schema)| (*file, schema));
    let is_declared = schema.is_some();
    let schema = match schema {
        Some(declared) => {
            merge::check_declared(declared, schemas).map(|()| Arc::clone(declared))?
        }
        None => merge::merge(schemas)?,
    };
    let fragment = |((_, object, source), keys): ((_, _, RowSource), HashMap<String, _>)| {
        let stored = source.schema();
        let positions: HashMap<_, _> = stored
            .fields()
            .iter()
            .enumerate()
            .rev()
            .map(|(index, field)| (field.name(), index))
            .collect();
        let origin = |(index, field): (usize, &arrow::datatypes::FieldRef)| match (
            positions.get(field.name()),
            keys.get(field.name()),
        ) {
            // A name may occur twice, so a column in its own place is that column.
            _ if stored.fields().get(index).is_some_and(|own| own.name() == field.name()) => {
                Origin::Stored(index)
            }
            (Some(&position), _) => Origin::Stored(position),
            (None, key) => Origin::Constant(
                key.cloned().unwrap_or_else(|| arrow::array::new_null_array(field.data_type(), 1)),
            ),
        };
        let origins = schema.fields().iter().enumerate().map(origin).collect();
        Box::new(FileFragment::new(object, source, Arc::clone(&schema), origins)) as _
    };
    let dataset = Dataset {
        name: name.to_owned(),
        view: View::Rows {
            names: names.to_vec(),
            relative_paths: sources.iter().map(|source| source.0.clone()).collect(),
        },
        fragments: sources.into_iter().zip(partitions.values).map(fragment).collect(),
        schema,
        revision: 0,
        unread_footers: None,
        indexes: None,
    };
    if is_declared {
        check_not_null(&dataset)?;
    }
    Ok(dataset)
}

/// The optimizer takes `NOT NULL` on trust, and would answer `IS NULL` without reading.
fn check_not_null(dataset: &Dataset) -> Result<()> {
    for (column, field) in
        dataset.schema.fields().iter().enumerate().filter(|(_, field)| !field.is_nullable())
    {
        for fragment in &dataset.fragments {
            let stats = fragment.zone_stats(column);
            if stats.is_some_and(|stats| stats.nulls.iter().flatten().any(|nulls| nulls > 0)) {
                return Err(invalid!("it has NULLs, but its table or view is NOT NULL there"))
                    .in_column(field.name())
                    .in_file(&fragment.object().location);
            }
        }
    }
    Ok(())
}

/// Puts files whose columns are shards of one parent in offset order.
fn order_shards(sources: &mut Vec<Source>) -> Result<()> {
    let place = |source: &RowSource| -> Result<Option<(u64, u64, u64)>> {
        let RowSource::Table(table) = source else { return Ok(None) };
        let mut found = None;
        for descriptor in
            (0..table.schema.fields().len()).filter_map(|column| table.descriptor(column))
        {
            let Some(shard) = descriptor.shard().filter(|shard| !shard.offset.is_empty()) else {
                continue;
            };
            ensure!(
                shard.parent_shape[1..] == descriptor.shape()[1..],
                "its shards do not hold whole rows of their parent"
            );
            let own = (shard.offset[0], table.rows, shard.parent_shape[0]);
            ensure!(*found.get_or_insert(own) == own, "its shards start at different rows");
        }
        Ok(found)
    };
    let places = sources
        .iter()
        .map(|(_, object, source)| place(source).in_file(&object.location))
        .collect::<Result<Vec<_>>>()?;
    let Some(&(_, _, parent_rows)) = places.iter().flatten().next() else { return Ok(()) };
    let mut placed: Vec<_> = places.into_iter().zip(sources.drain(..)).collect();
    placed.sort_by_key(|(place, _)| *place);
    let (mut next, mut previous) = (0, "");
    for (place, (_, object, _)) in &placed {
        let file = object.location.as_str();
        let (offset, rows, _) = place
            .filter(|place| place.2 == parent_rows)
            .ok_or_else(|| invalid!("{file} is no shard of the others' parent"))?;
        ensure!(offset >= next, "the shards in {previous} and {file} overlap at row {offset}");
        ensure!(
            offset == next,
            "its shards have a gap: rows {next}..{offset}, before {file}, are missing"
        );
        (next, previous) = (offset + rows, file);
    }
    ensure!(
        next == parent_rows,
        "its shards have a gap: rows {next}..{parent_rows}, after {previous}, are missing"
    );
    sources.extend(placed.into_iter().map(|(_, source)| source));
    Ok(())
}
