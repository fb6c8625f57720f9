//! Which rows to read, and the runs that they form.

use std::ops::Range;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, UInt32Array};
use arrow::compute::take;

use crate::mapping::tensor_type::has_empty_list;
use crate::mapping::values::copy_runs;
use crate::{Error, Result};

/// Some rows of a file, in order.
#[derive(Clone, Debug)]
pub(crate) struct Selection {
    pub span: Range<u64>,
    /// Rising offsets into `span`, unless all of it is selected.
    pub picked: Option<UInt32Array>,
}

impl Selection {
    pub fn all(span: Range<u64>) -> Self {
        Self { span, picked: None }
    }

    pub fn len(&self) -> usize {
        self.picked.as_ref().map_or((self.span.end - self.span.start) as usize, Array::len)
    }

    pub fn rows(&self) -> impl Iterator<Item = u64> + '_ {
        let offset =
            |index| self.picked.as_ref().map_or(index as u64, |picked| picked.value(index).into());
        (0..self.len()).map(move |index| self.span.start + offset(index))
    }

    /// `count` of the selected rows, from the one at `start`.
    pub fn slice(&self, start: usize, count: usize) -> Self {
        match &self.picked {
            Some(picked) => {
                Self { span: self.span.clone(), picked: Some(picked.slice(start, count)) }
            }
            None => {
                Self::all(self.span.start + start as u64..self.span.start + (start + count) as u64)
            }
        }
    }

    /// Calls `work` on the selection, or on its halves if it turns out too large.
    pub fn in_pieces(self, work: &mut dyn FnMut(Self) -> Result<()>) -> Result<()> {
        match work(self.clone()) {
            Err(Error::BatchTooLarge) if self.len() > 1 => {
                let half = self.len() / 2;
                self.slice(0, half).in_pieces(work)?;
                self.slice(half, self.len() - half).in_pieces(work)
            }
            other => other,
        }
    }

    /// The rows for which `keep` is true.
    pub fn filter(&self, keep: &BooleanArray) -> Result<Self> {
        let picked = match &self.picked {
            _ if keep.true_count() == keep.len() => return Ok(self.clone()),
            Some(picked) => arrow::compute::filter(picked, keep)?.as_primitive().clone(),
            None if keep.null_count() > 0 => {
                return self.filter(&arrow::compute::prep_null_mask_filter(keep));
            }
            None => UInt32Array::from_iter_values(keep.values().set_indices_u32()),
        };
        Ok(Self { span: self.span.clone(), picked: Some(picked) })
    }

    /// The selected rows of an array that holds all of `span`.
    pub fn pick(&self, array: ArrayRef) -> Result<ArrayRef> {
        Ok(match &self.picked {
            // `take` loses the length of a fixed-size list of size 0.
            Some(picked) if has_empty_list(array.data_type()) => copy_runs(
                &array,
                picked.values().iter().map(|&row| row as usize..row as usize + 1),
            )?,
            Some(picked) => take(&array, picked, None)?,
            None => array,
        })
    }

    pub(super) fn runs(&self) -> Vec<Range<u64>> {
        match self.picked {
            None => joined([self.span.clone()]),
            Some(_) => joined(self.rows().map(|row| row..row + 1)),
        }
    }
}

pub(super) fn joined(ranges: impl IntoIterator<Item = Range<u64>>) -> Vec<Range<u64>> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for range in ranges.into_iter().filter(|range| !range.is_empty()) {
        match runs.last_mut().filter(|last| last.end == range.start) {
            Some(last) => last.end = range.end,
            None => runs.push(range),
        }
    }
    runs
}

/// Saturated ranges fail the bounds check of whatever they are read from.
pub(super) fn scaled(runs: &[Range<u64>], factor: u64) -> Vec<Range<u64>> {
    joined(runs.iter().map(|run| run.start.saturating_mul(factor)..run.end.saturating_mul(factor)))
}
