//! Transposing and slicing each row: both are strided views, copied out in row-major order.

use arrow::array::{Array, ArrayRef, UInt64Array};
use arrow::buffer::MutableBuffer;

use super::rows::{Shapes, TensorRows};
use super::tensor_type::{check_permutation, permute};
use super::values::{fixed_width_array, value_bytes};
use crate::Result;

/// Some elements of a row-major tensor.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub start: usize,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
}

pub(crate) fn row_major_strides(shape: &[usize]) -> Vec<isize> {
    (0..shape.len()).map(|axis| shape[axis + 1..].iter().product::<usize>() as isize).collect()
}

impl View {
    /// The offset of each run of neighbouring elements, and the length of a run.
    fn runs(&self) -> (Vec<usize>, usize) {
        if self.shape.contains(&0) {
            return (Vec::new(), 0);
        }
        let (mut outer, mut run) = (self.shape.len(), 1);
        while outer > 0 && (self.strides[outer - 1] == run as isize || self.shape[outer - 1] == 1) {
            outer -= 1;
            run *= self.shape[outer];
        }
        let mut offsets = vec![self.start];
        for (&size, &stride) in self.shape.iter().zip(&self.strides).take(outer) {
            let along = |base: usize| {
                (0..size as isize).map(move |index| base.wrapping_add_signed(index * stride))
            };
            offsets = offsets.into_iter().flat_map(along).collect();
        }
        (offsets, run)
    }
}

/// Rows that share a view: where each starts, or `None` for the filler of a null row.
struct Group {
    offsets: Vec<usize>,
    run: usize,
    starts: Vec<Option<usize>>,
}

impl TensorRows {
    /// Replaces each row by the view that `view` gives for its shape, which has rank `rank`.
    pub fn select(&self, rank: usize, view: impl Fn(&[usize]) -> Result<View>) -> Result<Self> {
        let start = |row| self.is_valid(row).then(|| self.segments[row].start);
        let mut groups: Vec<Group> = Vec::new();
        let shapes = if let Shapes::Fixed(shape) = &self.shapes {
            let view = view(shape)?;
            let (offsets, run) = if self.len() > 0 { view.runs() } else { (Vec::new(), 0) };
            groups.push(Group { offsets, run, starts: (0..self.len()).map(start).collect() });
            Shapes::Fixed(view.shape)
        } else {
            let (mut dimensions, mut last): (_, Option<(&[usize], View)>) = (Vec::new(), None);
            for row in 0..self.len() {
                let shape = self.shapes.of_row(row);
                if !self.is_valid(row) {
                    dimensions.resize(dimensions.len() + rank, 0);
                    // A null scalar keeps its place.
                    if rank == 0 {
                        groups.push(Group { offsets: vec![0], run: 1, starts: vec![None] });
                        last = None;
                    }
                    continue;
                }
                if last.as_ref().is_none_or(|(known, _)| *known != shape) {
                    let view = view(shape)?;
                    let (offsets, run) = view.runs();
                    groups.push(Group { offsets, run, starts: Vec::new() });
                    last = Some((shape, view));
                }
                dimensions.extend(last.iter().flat_map(|(_, view)| &view.shape));
                groups.last_mut().into_iter().for_each(|group| group.starts.push(start(row)));
            }
            if rank == 0 { Shapes::Fixed(Vec::new()) } else { Shapes::Varying { rank, dimensions } }
        };
        Ok(Self::compact(gather(&self.values, &groups)?, self.len(), shapes, self.nulls.clone()))
    }

    /// Axis `i` of the result is axis `axes[i]`, as in `numpy.transpose`.
    pub fn transpose(&self, axes: &[usize]) -> Result<Self> {
        check_permutation(axes, self.shapes.rank())?;
        if axes.is_sorted() {
            return Ok(self.clone());
        }
        let view = |shape: &[usize]| {
            Ok(View {
                start: 0,
                shape: permute(shape, axes),
                strides: permute(&row_major_strides(shape), axes),
            })
        };
        let dim_names = self.dim_names.as_ref().map(|names| permute(names, axes));
        Ok(Self { dim_names, ..self.select(axes.len(), view)? })
    }
}

fn gather(values: &ArrayRef, groups: &[Group]) -> Result<ArrayRef> {
    let len = groups.iter().map(|group| group.starts.len() * group.offsets.len() * group.run).sum();
    let copy = match values.data_type().primitive_width().filter(|_| values.null_count() == 0) {
        Some(1) => copy::<1>,
        Some(2) => copy::<2>,
        Some(4) => copy::<4>,
        Some(8) => copy::<8>,
        _ => {
            let rows = groups
                .iter()
                .flat_map(|group| group.starts.iter().map(move |start| (group, *start)));
            let indices = rows.flat_map(|(group, start)| {
                let elements = group.offsets.iter().flat_map(|&offset| offset..offset + group.run);
                elements.map(move |element| Some((start? + element) as u64))
            });
            return Ok(arrow::compute::take(values, &indices.collect::<UInt64Array>(), None)?);
        }
    };
    fixed_width_array(values.data_type().clone(), len, copy(values, groups, len).into(), None)
}

fn copy<const WIDTH: usize>(values: &ArrayRef, groups: &[Group], len: usize) -> MutableBuffer {
    let bytes = value_bytes(values, WIDTH);
    let mut buffer = MutableBuffer::from_len_zeroed(len * WIDTH);
    let (source, mut rest) = (bytes.as_chunks::<WIDTH>().0, buffer.as_chunks_mut::<WIDTH>().0);
    for Group { offsets, run, starts } in groups.iter().filter(|group| group.run > 0) {
        for start in starts {
            let out;
            (out, rest) = rest.split_at_mut(offsets.len() * run);
            let Some(row) = start.map(|start| &source[start..]) else { continue };
            match run {
                1 => out.iter_mut().zip(offsets).for_each(|(out, &offset)| *out = row[offset]),
                _ => out
                    .chunks_exact_mut(*run)
                    .zip(offsets)
                    .for_each(|(out, &at)| out.copy_from_slice(&row[at..at + run])),
            }
        }
    }
    buffer
}
