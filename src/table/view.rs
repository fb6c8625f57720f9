//! The row view of a file: a table whose columns are its tensors, along axis 0.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use hry_core::descriptor::TensorDescriptor;
use hry_core::file::{KvSection, KvValue};
use hry_core::limits::check_expansion;

use super::TensorFile;
use super::manifest::{MANIFEST_KEY, Manifest, TableManifest};
use super::storage::{ColumnStorage, Form, agreed};
use super::zones::ZoneStats;
use crate::Result;
use crate::error::{Context, ensure, invalid};
use crate::mapping::{sections, value_field};
use crate::store::{ReadOptions, Source};

/// One row of a column may take this much, or [`MAX_ROW_EXPANSION`] times the size of its file.
const FREE_ROW_BYTES: u64 = 128 << 20;
const MAX_ROW_EXPANSION: u64 = 64;

pub(crate) fn max_row_bytes(file_size: u64) -> u64 {
    FREE_ROW_BYTES.max(file_size.saturating_mul(MAX_ROW_EXPANSION))
}

const PICKING: &str =
    "list the tensors with hurray_tensors(path), and read some with read_hurray(path, 'name', …)";

#[derive(Debug)]
pub(crate) struct Table {
    pub file: Arc<TensorFile>,
    pub schema: SchemaRef,
    pub rows: u64,
    pub(super) columns: Vec<ColumnStorage>,
    /// The manifest, and the place in it of each column.
    manifest: Option<(Arc<TableManifest>, Vec<usize>)>,
}

impl Table {
    /// The table of the columns or tensors in `names`, or of the whole file if there are none.
    pub fn new(file: &Arc<TensorFile>, names: &[String]) -> Result<Self> {
        let picked = |manifest: &Arc<TableManifest>| match names {
            [] => Some((0..manifest.schema.fields().len()).collect()),
            _ => names
                .iter()
                .map(|name| manifest.schema.index_of(name).ok())
                .collect::<Option<Vec<_>>>(),
        };
        let mut table = match file
            .table_manifest()
            .and_then(|manifest| Some((manifest, picked(manifest)?)))
        {
            Some((manifest, picked)) => {
                match Self::of_columns(file, manifest, picked, names.is_empty()) {
                    Err(_) if !names.is_empty() => Self::of_tensors(file, names)?,
                    other => other.map_err(|cause| {
                        invalid!("it no longer fits the schema in its manifest: {cause}; {PICKING}")
                    })?,
                }
            }
            None => Self::of_tensors(file, names)?,
        };
        let size = file.object.size;
        check_expansion(size, table.rows, "rows")?;
        for (column, field) in table.schema.fields().iter().enumerate() {
            // Planning a query makes a null of each column, which is as large as a row.
            let row = table.row_bytes(column) as u64;
            ensure!(
                row <= max_row_bytes(size),
                "a row of `{}` would take {row} bytes, past the limit for a file of {size}",
                field.name()
            );
        }
        if !file.kv.is_empty() {
            Arc::make_mut(&mut table.schema)
                .metadata
                .insert(sections::KV_KEY.into(), sections::kv_to_json(&file.kv));
        }
        Ok(table)
    }

    fn of_columns(
        file: &Arc<TensorFile>,
        manifest: &Arc<TableManifest>,
        picked: Vec<usize>,
        whole: bool,
    ) -> Result<Self> {
        let columns: Vec<_> =
            picked.iter().map(|&column| manifest.layout.columns[column].clone()).collect();
        let schema = if whole {
            Arc::clone(&manifest.schema)
        } else {
            Arc::new(manifest.schema.project(&picked)?)
        };
        let mut rows = manifest.layout.rows;
        // A copy in version 1 may carry the layout of the file that its source was edited from.
        if !file.has_own_manifest() || (file.manifest.version == 1 && !manifest.has_zones()) {
            describe(file, &(0..file.len()).collect::<Vec<_>>())?;
            let check = |(column, field): (&ColumnStorage, &Arc<Field>)| {
                column.check(field.data_type(), file)
            };
            rows = agreed(columns.iter().zip(schema.fields()).map(check))?.unwrap_or(rows);
            let used: HashSet<_> = columns.iter().flat_map(ColumnStorage::tensors).collect();
            if let Some(extra) = file
                .roots()
                .map(|tensor| file.name(tensor))
                .find(|name| whole && !used.contains(name))
            {
                return Err(invalid!("tensor `{extra}` belongs to no column"));
            }
        }
        Ok(Self {
            file: Arc::clone(file),
            schema,
            rows,
            columns,
            manifest: Some((Arc::clone(manifest), picked)),
        })
    }

    fn of_tensors(file: &Arc<TensorFile>, names: &[String]) -> Result<Self> {
        let mut tensors =
            names.iter().map(|name| file.position(name)).collect::<Result<Vec<_>>>()?;
        if names.is_empty() {
            tensors = (0..file.len()).filter(|&tensor| file.stands_alone(tensor)).collect();
        }
        let (mut fields, mut columns, mut first) = (Vec::new(), Vec::new(), None);
        for (&tensor, descriptor) in tensors.iter().zip(describe(file, &tensors)?) {
            let (name, rows) = (file.name(tensor), descriptor.shape().first().copied());
            let (other, expected) = *first.get_or_insert((name, rows));
            let axis = |rows: Option<u64>| {
                rows.map_or("is a scalar".into(), |rows| format!("has {rows} rows"))
            };
            ensure!(
                rows == expected,
                "it is not a table: `{other}` {} but `{name}` {}; {PICKING}",
                axis(expected),
                axis(rows)
            );
            let field = value_field(name, descriptor).in_tensor(name)?;
            let values =
                ColumnStorage::new(Form::Values { tensor: name.to_owned(), shape: Vec::new() });
            columns.push(match *field.data_type() {
                DataType::FixedSizeList(_, length) => ColumnStorage::new(Form::FixedList {
                    length: length as u64,
                    item: values.into(),
                }),
                _ => values,
            });
            fields.push(field);
        }
        let rows = first.map_or(0, |(_, rows)| rows.unwrap_or(1));
        Ok(Self {
            file: Arc::clone(file),
            schema: Arc::new(Schema::new(fields)),
            rows,
            columns,
            manifest: None,
        })
    }

    /// The descriptor of the tensor that holds a column's values, if it is one tensor.
    pub fn descriptor(&self, column: usize) -> Option<&TensorDescriptor> {
        let tensor = self.file.position(self.columns[column].dense()?.0).ok()?;
        Some(&self.file.known(tensor)?.descriptor)
    }

    /// Whether a column is nothing but one tensor of numbers.
    pub fn is_one_tensor(&self, column: usize) -> bool {
        let leaf = crate::mapping::tensor_type::leaf_type(self.schema.field(column).data_type());
        let storage = &self.columns[column];
        storage.validity.is_none()
            && storage.dense().is_some()
            && crate::mapping::values::value_type(leaf).is_some()
    }

    /// About how many bytes a row of `column` takes in the file.
    pub fn stored_row_bytes(&self, column: usize) -> usize {
        let tensors = self.columns[column]
            .tensors()
            .into_iter()
            .filter_map(|name| self.file.position(name).ok());
        tensors.map(|tensor| self.file.footprint(tensor)).sum::<u64>().div_ceil(self.rows.max(1))
            as usize
    }

    /// About how many bytes a row of `column` takes in memory.
    pub fn row_bytes(&self, column: usize) -> usize {
        let data_type = self.schema.field(column).data_type();
        let leaf = crate::mapping::tensor_type::leaf_type(data_type);
        let dense = self.columns[column]
            .dense()
            .map_or(0, |(_, length)| (length as usize).saturating_mul(row_bytes(leaf)));
        let spelled = self.columns[column].spelled_bytes(&self.file).div_ceil(self.rows.max(1));
        let stored = self.stored_row_bytes(column).saturating_add(spelled as usize);
        stored.max(row_bytes(data_type)).max(dense)
    }

    fn zone_maps(&self) -> Option<(&arrow::array::RecordBatch, u64, &[usize])> {
        let (manifest, picked) = self.manifest.as_ref()?;
        let (maps, zone_rows) = (manifest.zones()?, manifest.layout.zone_rows);
        (maps.num_rows() as u64 == self.rows.div_ceil(zone_rows))
            .then_some((maps, zone_rows, picked))
    }

    /// The ranges of rows that [`Self::zone_stats`] describes.
    pub fn zones(&self) -> Vec<Range<u64>> {
        let step = self.zone_maps().map_or(self.rows.max(1), |(_, zone_rows, _)| zone_rows);
        (0..self.rows)
            .step_by(step as usize)
            .map(|start| start..self.rows.min(start.saturating_add(step)))
            .collect()
    }

    pub fn zone_stats(&self, column: usize) -> Option<ZoneStats> {
        let (maps, _, picked) = self.zone_maps()?;
        ZoneStats::read(maps, picked[column])
    }

    /// Whether the writer proved that the column ascends and has no nulls.
    pub fn is_sorted(&self, column: usize) -> bool {
        self.manifest
            .as_ref()
            .is_some_and(|(manifest, picked)| manifest.layout.sorted.contains(&picked[column]))
    }
}

impl TensorFile {
    /// The table's manifest as a copy of these tensors may carry it. What the copy says will be
    /// trusted, so it gets the true number of rows, or nothing if the schema no longer fits.
    pub fn manifest_for_copy(self: &Arc<Self>) -> Result<Option<Arc<TableManifest>>> {
        let Some(manifest) = self.table_manifest() else { return Ok(None) };
        describe(self, &(0..self.len()).collect::<Vec<_>>())?;
        let all = (0..manifest.schema.fields().len()).collect();
        let Ok(table) = Table::of_columns(self, manifest, all, true) else { return Ok(None) };
        let mut manifest = TableManifest::clone(manifest);
        manifest.layout.rows = table.rows;
        Ok(Some(manifest.into()))
    }

    /// The KV section, with a manifest that carries the table's schema and nothing about values.
    pub fn portable_kv(self: &Arc<Self>) -> Result<KvSection> {
        let mut kv = self.kv.clone();
        if let Some(mut table) = self.manifest_for_copy()? {
            Arc::make_mut(&mut table).distrust();
            let manifest = Manifest { table: Some(table), ..Manifest::default() };
            kv.push((MANIFEST_KEY.to_owned(), KvValue::Bytes(manifest.encode()?)));
        }
        Ok(kv)
    }
}

fn describe<'a>(file: &'a TensorFile, tensors: &[usize]) -> Result<Vec<&'a TensorDescriptor>> {
    if tensors.iter().any(|&tensor| file.known(tensor).is_none()) {
        file.describe(&Source::open(&file.object, &ReadOptions::default())?, tensors)?;
    }
    Ok(tensors.iter().filter_map(|&tensor| Some(&file.known(tensor)?.descriptor)).collect())
}

/// The bytes that a row of this type takes at least.
pub(crate) fn row_bytes(data_type: &DataType) -> usize {
    match data_type {
        DataType::FixedSizeList(item, size) => {
            row_bytes(item.data_type()).saturating_mul(*size as usize)
        }
        DataType::FixedSizeBinary(width) => *width as usize,
        DataType::Struct(fields) => {
            fields.iter().map(|field| row_bytes(field.data_type())).fold(0, usize::saturating_add)
        }
        DataType::Boolean | DataType::Null => 1,
        other => other.primitive_width().unwrap_or(16),
    }
}
