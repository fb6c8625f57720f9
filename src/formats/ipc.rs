//! Arrow IPC files and streams.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::SchemaRef;

use super::ipc_reader::{check_stream_is_whole, reader};
use super::{BatchFile, Batches};
use crate::Result;
use crate::error::Context;
use crate::mapping::import::{logical_array, logical_schema};
use crate::store::{Object, ReadOptions, Source};
use crate::table::{ZoneStats, row_bytes};

pub(super) const FILE_MAGIC: &[u8] = b"ARROW1";

#[derive(Debug)]
pub(crate) struct IpcFile {
    object: Arc<Object>,
    is_stream: bool,
    schema: SchemaRef,
}

impl IpcFile {
    pub fn open(source: &Arc<Source>, head: &[u8]) -> Result<Self> {
        let is_stream = !head.starts_with(FILE_MAGIC);
        if is_stream {
            check_stream_is_whole(source)?;
        }
        let schema = logical_schema(&reader(Arc::clone(source), is_stream, None)?.schema())?.into();
        Ok(Self { object: Arc::clone(source.object()), is_stream, schema })
    }
}

/// A batch as it is stored, in the types and order of `schema`.
pub(super) fn logical_batch(stored: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = stored.schema_ref().fields().iter().zip(stored.columns());
    let columns = columns
        .map(|(field, array)| logical_array(field, Arc::clone(array)).in_column(field.name()));
    let options = RecordBatchOptions::new().with_row_count(Some(stored.num_rows()));
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns.collect::<Result<_>>()?,
        &options,
    )?)
}

impl BatchFile for IpcFile {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn zones(&self) -> Vec<Range<u64>> {
        std::iter::once(0..1).collect()
    }

    fn knows_rows(&self) -> bool {
        false
    }

    fn zone_stats(&self, _: usize) -> Option<ZoneStats> {
        None
    }

    fn row_bytes(&self, column: usize) -> usize {
        row_bytes(self.schema.field(column).data_type())
    }

    fn read(&self, _: usize, columns: &[usize], options: &ReadOptions) -> Result<Batches> {
        let source =
            Source::open(&self.object, &ReadOptions { map_files: false, ..options.clone() })?;
        let schema = Arc::new(self.schema.project(columns)?);
        let batches = reader(source.into(), self.is_stream, Some(columns.to_vec()))?;
        Ok(Box::new(batches.map(move |batch| logical_batch(&batch?, &schema))))
    }
}
