//! The four sparse layouts, validated and brought to one form.

use std::ops::Range;

use crate::Result;
use crate::descriptor::TensorDescriptor;
use crate::element::packed_size;
use crate::error::{ensure, invalid};
use crate::layout::LayoutDescriptor;
use crate::shape::row_major_strides;

/// One stored value: its row-major position in the tensor, and its place in buffer 0.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub position: u64,
    pub slot: i64,
}

/// Entries in row-major order.
pub(super) struct Entries(Vec<Entry>);

impl Entries {
    /// Reads the index buffers, which are those after buffer 0.
    pub fn read(layout: &LayoutDescriptor, shape: &[u64], buffers: &[&[u8]]) -> Result<Self> {
        let nnz = layout.nnz().unwrap_or(0);
        let axes = Axes { shape, strides: row_major_strides(shape) };
        let compressed = |major: usize| {
            let pointers = words(buffers[1], shape[major] + 1)?;
            let starts: Vec<u64> =
                (0..shape[major]).map(|at| at * axes.strides[major] as u64).collect();
            axes.descend(&starts, pointers, buffers[0], 1 - major)
        };
        let positions = match layout {
            LayoutDescriptor::Csr { .. } => compressed(0)?,
            LayoutDescriptor::Csc { .. } => compressed(1)?,
            LayoutDescriptor::Csf { mode_order, .. } => {
                let mut levels = mode_order.iter().zip(buffers.chunks_exact(2));
                levels.try_fold(vec![0], |parents, (&axis, level)| {
                    let pointers = words(level[0], parents.len() as u64 + 1)?;
                    axes.descend(&parents, pointers, level[1], axis as usize)
                })?
            }
            _ => words(buffers[0], nnz.saturating_mul(shape.len() as u64))?
                .chunks_exact(shape.len())
                .map(|index| index.iter().enumerate().map(|(axis, at)| axes.term(axis, at)).sum())
                .collect::<Result<_>>()?,
        };
        ensure!(
            positions.len() as u64 == nnz,
            "its pointers count {} entries, not {nnz}",
            positions.len()
        );
        if let LayoutDescriptor::Coo { sorted: true, .. } = layout {
            ensure!(positions.is_sorted(), "its coordinates are declared sorted, but are not");
        }
        let mut entries: Vec<_> = positions
            .into_iter()
            .zip(0..)
            .map(|(position, slot)| Entry { position, slot })
            .collect();
        entries.sort_unstable_by_key(|entry| entry.position);
        let distinct = entries.windows(2).all(|pair| pair[0].position < pair[1].position);
        ensure!(distinct, "two of its entries have the same coordinates");
        Ok(Self(entries))
    }

    pub fn within(&self, range: Range<u64>) -> &[Entry] {
        let [start, end] =
            [range.start, range.end].map(|at| self.0.partition_point(|entry| entry.position < at));
        &self.0[start..end]
    }
}

/// Checks the sizes that follow from the descriptor alone.
pub(super) fn check_sizes(descriptor: &TensorDescriptor) -> Result<()> {
    let (shape, nnz) = (descriptor.shape(), descriptor.layout().nnz().unwrap_or(0));
    let index_words = match descriptor.layout() {
        LayoutDescriptor::Csr { .. } => vec![(1, nnz), (2, shape[0].saturating_add(1))],
        LayoutDescriptor::Csc { .. } => vec![(1, nnz), (2, shape[1].saturating_add(1))],
        LayoutDescriptor::Csf { .. } => vec![(2 * shape.rank(), nnz)],
        _ => vec![(1, nnz.saturating_mul(shape.rank() as u64))],
    };
    let values = (0, packed_size(nnz, descriptor.element_type().bits()));
    let indices = index_words.into_iter().map(|(buffer, count)| (buffer, packed_size(count, 64)));
    for (buffer, least) in indices.chain([values]) {
        let size = descriptor.buffers()[buffer].byte_size();
        ensure!(size >= least, "buffer {buffer} has {size} bytes, but its entries take {least}");
    }
    Ok(())
}

type Word = [u8; 8];

fn words(bytes: &[u8], count: u64) -> Result<&[Word]> {
    let words = usize::try_from(count).ok().and_then(|count| bytes.as_chunks().0.get(..count));
    words.ok_or_else(|| invalid!("an index buffer of {} bytes is too short", bytes.len()))
}

struct Axes<'a> {
    shape: &'a [u64],
    strides: Vec<i64>,
}

impl Axes<'_> {
    fn term(&self, axis: usize, index: &Word) -> Result<u64> {
        let (index, size) = (u64::from_le_bytes(*index), self.shape[axis]);
        ensure!(
            index < size,
            "sparse index {index} is out of range for axis {axis}, of size {size}"
        );
        Ok(index * self.strides[axis] as u64)
    }

    /// The positions of one compressed level, given those of its parents.
    fn descend(
        &self,
        parents: &[u64],
        pointers: &[Word],
        indices: &[u8],
        axis: usize,
    ) -> Result<Vec<u64>> {
        let pointers: Vec<u64> = pointers.iter().copied().map(u64::from_le_bytes).collect();
        ensure!(pointers[0] == 0 && pointers.is_sorted(), "its sparse pointers do not rise from 0");
        let indices = words(indices, pointers[parents.len()])?;
        let mut positions = Vec::with_capacity(indices.len());
        for (parent, bounds) in parents.iter().zip(pointers.windows(2)) {
            let siblings = &indices[bounds[0] as usize..bounds[1] as usize];
            let rising =
                siblings.iter().copied().map(u64::from_le_bytes).is_sorted_by(|a, b| a < b);
            ensure!(rising, "its sparse indices along axis {axis} repeat or are not sorted");
            for index in siblings {
                positions.push(parent + self.term(axis, index)?);
            }
        }
        Ok(positions)
    }
}
