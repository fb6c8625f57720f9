//! The one writer of tables.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema, SchemaRef};
use hry_core::ElementType;
use hry_core::encode::Parameters;
use parking_lot::Mutex;

use super::column_writer::{ColumnWriter, Finish};
use super::encode::{Encodings, Saving};
use super::file_writer::{Container, FIRST_DATA_OFFSET, HurrayWriter};
use super::leaf::{Collector, Finished, Shared, Sink};
use super::manifest::{Layout, TableManifest};
use super::scales::{self, KeptScales};
use super::zones::ZoneBuilder;
use crate::Result;
use crate::error::Context;
use crate::mapping::sections;
use crate::mapping::tensor_type::{retyped, with_leaf};
use crate::mapping::values::data_type;
use crate::store::{SpoolSpace, StagedFile};

/// Writes batches to one file. Columns are contiguous, so all but the widest wait in spools.
pub(crate) struct TableWriter {
    schema: SchemaRef,
    columns: Vec<ColumnWriter>,
    zones: ZoneBuilder,
    under_nulls: BTreeMap<usize, Sink>,
    kept_scales: HashMap<String, Vec<Option<Parameters>>>,
    /// The columns whose scales follow the table's own columns in each batch.
    scaled_by_row: Vec<String>,
    shared: Shared,
    rows: u64,
}

impl TableWriter {
    pub fn new(
        file: &StagedFile,
        schema: SchemaRef,
        encodings: &Encodings,
        space: &Arc<SpoolSpace>,
    ) -> Result<Self> {
        let mut kept_scales = HashMap::new();
        let mut scaled_by_row = Vec::new();
        for (column, kept) in &encodings.kept_scales {
            match kept {
                KeptScales::ByRow => scaled_by_row.push(column.clone()),
                KeptScales::Shared(all) => {
                    kept_scales.insert(column.clone(), all.iter().copied().map(Some).collect());
                }
            }
        }
        let own_columns = Vec::from_iter(0..schema.fields().len() - scaled_by_row.len());
        let schema = Arc::new(schema.project(&own_columns)?);
        let shared = Shared {
            space: Arc::clone(space),
            first_place: Mutex::new(Some(file.writer(FIRST_DATA_OFFSET)?)),
        };
        let column =
            |field: &Field| ColumnWriter::new(field, encodings.of_column(field)?, &shared, 0);
        let columns = schema
            .fields()
            .iter()
            .map(|field| column(field).in_column(field.name()))
            .collect::<Result<_>>()?;
        // Encoding changes values after the zone maps would have seen them.
        let zones = ZoneBuilder::new(&schema, |column| {
            matches!(encodings.of_column(schema.field(column)), Ok(None))
        });
        Ok(Self {
            schema,
            columns,
            zones,
            under_nulls: BTreeMap::new(),
            kept_scales,
            scaled_by_row,
            shared,
            rows: 0,
        })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        for ((column, array), field) in
            self.columns.iter_mut().zip(batch.columns()).zip(self.schema.fields())
        {
            column.append(array, &self.shared).in_column(field.name())?;
        }
        for (column, array) in self.scaled_by_row.iter().zip(&batch.columns()[self.columns.len()..])
        {
            scales::unpack(array, self.kept_scales.entry(column.clone()).or_default());
        }
        self.rows += batch.num_rows() as u64;
        self.zones.append(batch)
    }

    /// Keeps the bytes of the column's next null row, which the column itself stores as zeros.
    pub fn keep_under_null(&mut self, column: usize, bytes: &[u8]) -> Result<()> {
        self.under_nulls
            .entry(column)
            .or_insert_with(|| Sink::new(&self.shared))
            .append(bytes, None)
    }

    pub fn finish(mut self, file: &StagedFile) -> Result<Vec<Saving>> {
        let mut out = Collector::new(self.schema.fields().iter().map(|field| field.name().clone()));
        let (mut fields, mut columns, mut savings) = (Vec::new(), Vec::new(), Vec::new());
        for (column, field) in self.columns.into_iter().zip(self.schema.fields()) {
            let mut finish = Finish {
                column: field.name(),
                shared: &self.shared,
                out: &mut out,
                kept_scales: self.kept_scales.remove(field.name()),
                encoded: None,
            };
            columns
                .push(column.finish("", &[self.rows], false, &mut finish).in_column(field.name())?);
            fields.push(match finish.encoded {
                Some((saving, leaf)) => {
                    savings.push(saving);
                    retyped(field, with_leaf(field.data_type(), &data_type(leaf)))
                }
                None => Arc::clone(field),
            });
        }
        for (column, bytes) in self.under_nulls {
            let at = (self.schema.field(column).name().as_str(), ":under_nulls");
            columns[column].under_nulls =
                Some(out.add_dense(at, ElementType::Uint8, &[bytes.len()], None, bytes)?);
        }
        let mut metadata = self.schema.metadata().clone();
        let kv = metadata
            .remove(sections::KV_KEY)
            .map(|json| sections::kv_from_json(&json))
            .transpose()?;
        let layout = Layout {
            rows: self.rows,
            columns,
            zone_rows: self.zones.zone_rows,
            sorted: self.zones.sorted(),
        };
        let table = TableManifest::new(
            Arc::new(Schema::new_with_metadata(fields, metadata)),
            layout,
            self.zones.finish()?,
        )?;
        let container = Container {
            kv: kv.unwrap_or_default(),
            sorted_index: false,
            table: Some(table.into()),
        };

        let mut writer = HurrayWriter::new(file, container)?;
        out.tensors.sort_by_key(|tensor| !matches!(tensor.buffers[0], Sink::InPlace(_)));
        for Finished { name, descriptor, buffers } in out.tensors {
            let mut spools = Vec::new();
            for buffer in buffers {
                match buffer {
                    Sink::InPlace(data) => writer.add_in_place(&name, &descriptor, *data)?,
                    Sink::Spooled(spool) => spools.push(spool),
                }
            }
            if !spools.is_empty() {
                writer.add(&name, &descriptor, |buffer, out| spools[buffer].copy_to(out))?;
            }
        }
        writer.finish()?;
        Ok(savings)
    }
}
