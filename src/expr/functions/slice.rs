//! `tensor_slice`, which takes NumPy's basic indexing as a string.

use std::ops::Range;
use std::str::FromStr;

use arrow::array::ArrayRef;
use arrow::buffer::NullBuffer;

use super::operand::{LOST_SHAPE, Operand, Output, check_held, each};
use crate::error::{ensure, invalid};
use crate::mapping::flat_values;
use crate::mapping::rows::{Shapes, TensorRows};
use crate::mapping::stored::Named;
use crate::mapping::view::{View, row_major_strides};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Index {
    At(i64),
    Range { start: Option<i64>, stop: Option<i64>, step: i64 },
    Ellipsis,
}

const ALL: Index = Index::Range { start: None, stop: None, step: 1 };

#[derive(Debug)]
pub(crate) struct Slice(Vec<Index>);

impl FromStr for Slice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let index = |part: &str| {
            let bound = |text: &str| {
                Some(text.trim())
                    .filter(|text| !text.is_empty())
                    .map(str::parse::<i64>)
                    .transpose()
                    .ok()
            };
            match *part.split(':').map(bound).collect::<Option<Vec<_>>>().unwrap_or_default() {
                _ if part.trim() == "..." => Ok(Index::Ellipsis),
                [Some(at)] => Ok(Index::At(at)),
                [start, stop] => Ok(Index::Range { start, stop, step: 1 }),
                [start, stop, step] if step != Some(0) => {
                    Ok(Index::Range { start, stop, step: step.unwrap_or(1) })
                }
                _ => Err(invalid!("`{}` is no index or start:stop:step", part.trim())),
            }
        };
        let indices = text.trim().split_terminator(',').map(index).collect::<Result<Vec<_>>>()?;
        ensure!(
            indices.iter().filter(|&&index| index == Index::Ellipsis).count() < 2,
            "a slice has at most one `...`"
        );
        Ok(Self(indices))
    }
}

impl Index {
    /// The first position, the count and the step along an axis of `size`.
    fn resolve(self, size: usize) -> Result<(usize, usize, isize)> {
        let size = size as i128;
        let counted = |at: i64| if at < 0 { i128::from(at) + size } else { at.into() };
        let Self::Range { start, stop, step } = self else {
            let Self::At(at) = self else { return ALL.resolve(size as usize) };
            ensure!(
                (0..size).contains(&counted(at)),
                "index {at} is out of range for an axis of size {size}"
            );
            return Ok((counted(at) as usize, 1, 1));
        };
        let (step, (low, high)) =
            (i128::from(step), if step > 0 { (0, size) } else { (-1, size - 1) });
        let bound =
            |given: Option<i64>, default| given.map_or(default, |at| counted(at).clamp(low, high));
        let (first, stop) = if step > 0 {
            (bound(start, low), bound(stop, high))
        } else {
            (bound(start, high), bound(stop, low))
        };
        let count = ((stop - first + step - step.signum()) / step).max(0);
        Ok((
            if count > 0 { first as usize } else { 0 },
            count as usize,
            if count > 1 { step as isize } else { 1 },
        ))
    }
}

impl Slice {
    /// One index for each of `rank` axes.
    fn expand(&self, rank: usize) -> Result<Vec<Index>> {
        let mut indices = self.0.clone();
        let at = indices.iter().position(|&index| index == Index::Ellipsis);
        indices.retain(|&index| index != Index::Ellipsis);
        ensure!(
            indices.len() <= rank,
            "{} indices are too many for a tensor of rank {rank}; {LOST_SHAPE}",
            indices.len()
        );
        let (at, missing) = (at.unwrap_or(indices.len()), rank - indices.len());
        indices.splice(at..at, std::iter::repeat_n(ALL, missing));
        Ok(indices)
    }

    /// The span of axis 0 that the slice touches, and the indices that pick it from that span.
    fn span(&self, shape: &[usize]) -> Result<(Range<usize>, Vec<Index>)> {
        let mut indices = self.expand(shape.len())?;
        let Some(outer) = indices.first_mut() else { return Ok((0..1, indices)) };
        let (first, count, step) = outer.resolve(shape[0])?;
        let last = first.wrapping_add_signed(count.saturating_sub(1) as isize * step);
        *outer = match outer {
            Index::At(_) => Index::At(0),
            _ => Index::Range { start: None, stop: None, step: step as i64 },
        };
        Ok((first.min(last)..first.max(last) + count.min(1), indices))
    }

    /// Whether the slice leaves out at least half of axis 0.
    pub fn narrows(&self, shape: &[usize]) -> bool {
        self.span(shape)
            .is_ok_and(|(span, _)| shape.first().is_some_and(|&size| 2 * span.len() <= size))
    }

    /// Slices `rows` tensors of `shape`. `read` gives the values in a range of each, end to end,
    /// and the rows that are null, so only the span of axis 0 that is touched need be read.
    pub fn of_span(
        &self,
        shape: &[usize],
        rows: usize,
        read: impl FnOnce(Range<u64>) -> Result<(ArrayRef, Option<NullBuffer>)>,
    ) -> Result<TensorRows> {
        let ((span, indices), mut shape) = (self.span(shape)?, shape.to_vec());
        let inner = shape.iter().skip(1).product::<usize>();
        check_held(span.len() * inner)?;
        shape.iter_mut().take(1).for_each(|size| *size = span.len());
        let (values, nulls) = read((span.start * inner) as u64..(span.end * inner) as u64)?;
        select(&TensorRows::compact(values, rows, Shapes::Fixed(shape), nulls), &indices)
    }
}

fn select(rows: &TensorRows, indices: &[Index]) -> Result<TensorRows> {
    let kept: Vec<usize> =
        (0..indices.len()).filter(|&axis| !matches!(indices[axis], Index::At(_))).collect();
    let selected = rows.select(kept.len(), |shape| {
        let mut view = View { start: 0, shape: Vec::new(), strides: Vec::new() };
        for (axis, stride) in row_major_strides(shape).into_iter().enumerate() {
            let (first, count, step) = indices[axis].resolve(shape[axis])?;
            view.start += first * stride as usize;
            if kept.contains(&axis) {
                view.shape.push(count);
                view.strides.push(stride * step);
            }
        }
        Ok(view)
    })?;
    Ok(TensorRows {
        dim_names: rows
            .dim_names
            .as_ref()
            .map(|names| crate::mapping::tensor_type::permute(names, &kept)),
        ..selected
    })
}

pub(super) fn call(operand: Operand, slice: &Slice) -> Result<Output> {
    let tensors = match operand {
        Operand::Rows(rows) => {
            return select(&rows, &slice.expand(rows.shapes.rank())?).map(Output::Rows);
        }
        Operand::Stored(tensors) => tensors,
    };
    let sliced = each(&tensors, |tensor| {
        let decoder = tensor.decoder()?;
        let shape: Vec<_> = decoder.shape().iter().map(|&size| size as usize).collect();
        let read = |span| Ok((flat_values(&tensor.tensor, &decoder, span).into_array(None)?, None));
        Named::of_row(&tensor.name, &slice.of_span(&shape, 1, read)?)
    });
    sliced.map(Output::Stored)
}
