//! The rows that an edit's query gives, taken in step with the table's own.
//!
//! Each has the address of a row of the table, the number of an action, and values. They come by
//! ascending address. Those for new rows have none, and come last.

use arrow::array::{Array, AsArray, Int64Array, RecordBatch, UInt64Array};
use arrow::compute::concat_batches;

use crate::Result;
use crate::error::ensure;

pub(super) fn addresses(changes: &RecordBatch) -> &UInt64Array {
    changes.column(0).as_primitive()
}

pub(super) fn actions(changes: &RecordBatch) -> &Int64Array {
    changes.column(1).as_primitive()
}

pub(super) struct Changes<'a> {
    batches: &'a mut dyn Iterator<Item = Result<RecordBatch>>,
    /// The rest of the last batch.
    waiting: Option<RecordBatch>,
}

impl<'a> Changes<'a> {
    pub fn new(batches: &'a mut dyn Iterator<Item = Result<RecordBatch>>) -> Self {
        Self { batches, waiting: None }
    }

    fn peek(&mut self) -> Result<Option<&RecordBatch>> {
        while self.waiting.as_ref().is_none_or(|batch| batch.num_rows() == 0) {
            self.waiting = self.batches.next().transpose()?;
            if self.waiting.is_none() {
                break;
            }
        }
        Ok(self.waiting.as_ref())
    }

    /// The address of the next row to change.
    pub fn next_address(&mut self) -> Result<Option<u64>> {
        Ok(self.peek()?.and_then(|batch| addresses(batch).iter().next().flatten()))
    }

    /// The changes to the rows from `start` to `end`, if there are any.
    pub fn take(&mut self, start: u64, end: u64) -> Result<Option<RecordBatch>> {
        let mut pieces = Vec::new();
        while self.next_address()?.is_some_and(|address| address < end)
            && let Some(batch) = self.waiting.take()
        {
            let within = addresses(&batch).iter().take_while(|it| it.is_some_and(|it| it < end));
            let count = within.count();
            pieces.push(batch.slice(0, count));
            self.waiting = Some(batch.slice(count, batch.num_rows() - count));
        }
        let Some(first) = pieces.first() else { return Ok(None) };
        let taken = concat_batches(first.schema_ref(), &pieces)?;
        let addresses = addresses(&taken).values();
        ensure!(
            addresses[0] >= start && addresses.is_sorted(),
            "the rows to change came out of order"
        );
        Ok(Some(taken))
    }

    /// The changes that add rows, once all others are taken.
    pub fn new_rows(self) -> impl Iterator<Item = Result<RecordBatch>> {
        self.waiting.map(Ok).into_iter().chain(self.batches).map(|batch| {
            let batch = batch?;
            ensure!(
                addresses(&batch).null_count() == batch.num_rows(),
                "the rows to change came out of order"
            );
            Ok(batch)
        })
    }
}
