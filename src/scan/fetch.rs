//! Reading rows that are known by their addresses: their numbers in the dataset.

use std::sync::Arc;

use arrow::array::{ArrayRef, UInt32Array, new_empty_array};
use itertools::Itertools;

use crate::Result;
use crate::dataset::{Dataset, Rows};
use crate::error::Context;
use crate::mapping::values::gather_rows;
use crate::runtime::workers::{compute, concurrently};
use crate::store::ReadOptions;
use crate::table::Selection;

/// Fewer rows are read sooner than a thread starts.
const MIN_PARALLEL_ROWS: usize = 1024;

#[derive(Clone, Debug)]
pub(crate) struct Fetch {
    dataset: Arc<Dataset>,
    columns: Arc<[usize]>,
    first_addresses: Arc<[u64]>,
}

impl Fetch {
    /// Every fragment must be seekable.
    pub fn new(dataset: &Arc<Dataset>, columns: Vec<usize>) -> Self {
        Self {
            dataset: Arc::clone(dataset),
            columns: columns.into(),
            first_addresses: dataset.first_addresses().into(),
        }
    }

    /// One array for each column, in the order of `addresses`.
    pub fn read(&self, addresses: &[u64], options: &ReadOptions) -> Result<Vec<ArrayRef>> {
        if addresses.is_empty() || self.columns.is_empty() {
            return Ok(self
                .columns
                .iter()
                .map(|&column| new_empty_array(self.dataset.schema.field(column).data_type()))
                .collect());
        }
        let mut sorted = addresses.to_vec();
        sorted.sort_unstable();
        sorted.dedup();
        let firsts = &self.first_addresses;
        let fragment_of = |address: u64| firsts.partition_point(|&first| first <= address) - 1;
        let tasks = sorted
            .chunk_by(|&a, &b| fragment_of(a) == fragment_of(b) && a >> 31 == b >> 31)
            .map(|group| {
                let (fragment, picked) = (
                    fragment_of(group[0]),
                    group.iter().map(|address| (address - group[0]) as u32),
                );
                let span =
                    group[0] - firsts[fragment]..group[group.len() - 1] + 1 - firsts[fragment];
                (fragment, Selection { span, picked: Some(UInt32Array::from_iter_values(picked)) })
            });
        let tasks: Vec<_> = tasks.collect();
        let read = |task: usize| self.read_from(tasks[task].0, &tasks[task].1, options);
        let pieces = if self.dataset.is_remote() {
            concurrently(tasks.len(), read)
        } else if sorted.len() < MIN_PARALLEL_ROWS {
            (0..tasks.len()).map(read).collect()
        } else {
            compute(tasks.len(), read)?
        };
        let mut pieces: Vec<_> = pieces.into_iter().flatten_ok().try_collect()?;
        if pieces.len() == 1 && sorted == addresses {
            return Ok(pieces.remove(0));
        }
        let places: Vec<_> = pieces
            .iter()
            .enumerate()
            .flat_map(|(piece, arrays)| (0..arrays[0].len()).map(move |row| (piece, row)))
            .collect();
        let order: Vec<_> = addresses
            .iter()
            .map(|address| places[sorted.partition_point(|known| known < address)])
            .collect();
        let column = |index: usize| {
            gather_rows(&pieces.iter().map(|arrays| &*arrays[index]).collect::<Vec<_>>(), &order)
        };
        (0..self.columns.len()).map(column).collect()
    }

    /// The columns of one or more pieces of `selection`.
    fn read_from(
        &self,
        fragment: usize,
        selection: &Selection,
        options: &ReadOptions,
    ) -> Result<Vec<Vec<ArrayRef>>> {
        let (fragment, mut pieces) = (&self.dataset.fragments[fragment], Vec::new());
        let mut read = |rows: &dyn Rows, _| {
            selection.clone().in_pieces(&mut |piece| {
                pieces.push(
                    self.columns
                        .iter()
                        .map(|&column| rows.read(column, &piece))
                        .collect::<Result<_>>()?,
                );
                Ok(())
            })
        };
        fragment
            .open(options)
            .and_then(|open| open.visit(selection.span.clone(), &self.columns, &mut read))
            .in_file(&fragment.object().location)?;
        Ok(pieces)
    }
}
