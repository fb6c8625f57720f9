//! Batches that wait their turn, in memory or on disk.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use arrow::datatypes::{Schema, SchemaRef};
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;

use crate::Result;
use crate::error::invalid;
use crate::store::{Spool, SpoolSpace};

pub(super) struct BatchSpool {
    spool: Spool,
    /// Each batch is an Arrow IPC stream of its own.
    streams: Vec<Range<u64>>,
}

impl BatchSpool {
    pub fn new(space: &Arc<SpoolSpace>) -> Self {
        Self { spool: Spool::new(space), streams: Vec::new() }
    }

    pub fn push(&mut self, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        }
        // The schema's metadata may be far larger than the rows.
        let bare = Schema::new(batch.schema_ref().fields().clone());
        let mut writer = StreamWriter::try_new(Vec::new(), &bare)?;
        writer.write(&without_unused_bytes(batch)?)?;
        let start = self.spool.len();
        self.spool.append(&writer.into_inner()?)?;
        self.streams.push(start..self.spool.len());
        Ok(())
    }

    pub fn into_batches(self, schema: SchemaRef) -> impl Iterator<Item = Result<RecordBatch>> {
        self.streams.into_iter().map(move |stream| {
            let bytes = self.spool.read(stream)?;
            let mut reader = StreamReader::try_new(bytes.as_slice(), None)?;
            let batch = reader.next().ok_or_else(|| invalid!("a spool is empty"))??;
            Ok(RecordBatch::try_new(Arc::clone(&schema), batch.columns().to_vec())?)
        })
    }
}

/// Views keep alive, and IPC would write, all the buffers of the batches that they came from.
fn without_unused_bytes(batch: &RecordBatch) -> Result<RecordBatch> {
    let column = |array: &ArrayRef| match (array.as_string_view_opt(), array.as_binary_view_opt()) {
        (Some(views), _) => Arc::new(views.gc()) as _,
        (_, Some(views)) => Arc::new(views.gc()) as _,
        _ => Arc::clone(array),
    };
    Ok(RecordBatch::try_new(batch.schema(), batch.columns().iter().map(column).collect())?)
}
