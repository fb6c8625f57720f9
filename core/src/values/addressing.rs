//! Where each element of a dense layout lies, in elements from the buffer's origin.

use std::ops::Range;

use super::codes::Packed;
use super::hilbert;
use crate::Result;
use crate::error::{ensure, invalid, unsupported};
use crate::layout::{LayoutDescriptor, Paging, Tiling};
use crate::limits::MAX_RANK;
use crate::shape::{checked_product, column_major_strides, row_major_strides, unravel};

/// All but the Hilbert curve place an element at a sum with one term for each axis.
pub(super) enum Addressing {
    Strided(Vec<i64>),
    Tiled { tile: Vec<u64>, outer: Vec<i64>, inner: Box<Addressing> },
    Morton { rank: usize },
    Paged { slots: Slots, strides: Vec<i64> },
    Hilbert { order: u32 },
}

impl Addressing {
    /// The addressing of a layout without index buffers.
    pub fn new(layout: &LayoutDescriptor, shape: &[u64]) -> Result<Self> {
        Ok(match layout {
            LayoutDescriptor::Tiled(tiling) => Self::tiled(tiling, shape)?,
            LayoutDescriptor::Morton { .. } => Self::Morton { rank: shape.len() },
            &LayoutDescriptor::Hilbert { order } => Self::Hilbert { order },
            _ => Self::Strided(strides(layout, shape)),
        })
    }

    fn tiled(Tiling { tile_shape: tile, outer, inner }: &Tiling, shape: &[u64]) -> Result<Self> {
        if let LayoutDescriptor::Tiled(nested) = &**inner {
            let divides =
                tile.iter().zip(&nested.tile_shape).all(|(outer, inner)| outer % inner == 0);
            ensure!(divides, "tiles of {:?} do not divide tiles of {tile:?}", nested.tile_shape);
        }
        let grid: Vec<u64> =
            shape.iter().zip(tile).map(|(size, &tile)| size.div_ceil(tile)).collect();
        let volume = checked_product(tile.iter().copied()).and_then(|n| i64::try_from(n).ok());
        let volume = volume.ok_or_else(|| invalid!("tiles of {tile:?} are too large"))?;
        Ok(Self::Tiled {
            tile: tile.clone(),
            outer: strides(outer, &grid)
                .iter()
                .map(|stride| stride.saturating_mul(volume))
                .collect(),
            inner: Box::new(Self::new(inner, tile)?),
        })
    }

    /// Checks that every element of a tensor that is not empty lies in `buffer`.
    pub fn check_bounds(&self, shape: &[u64], buffer: Packed) -> Result<()> {
        let (first, last) = match self {
            // The pool was checked when its tables were read.
            Self::Paged { .. } => return Ok(()),
            Self::Hilbert { .. } => (0, i128::from(shape.iter().product::<u64>()) - 1),
            _ => shape.iter().enumerate().fold((0i128, 0i128), |(first, last), (axis, &size)| {
                let (least, most) = self.term_bounds(axis, size);
                (first.saturating_add(least), last.saturating_add(most))
            }),
        };
        ensure!(
            buffer.spans(first, last),
            "its buffer of {} bytes is too short for its shape and layout",
            buffer.bytes.len()
        );
        Ok(())
    }

    /// The least and greatest term of `axis` over the indices below `size`.
    fn term_bounds(&self, axis: usize, size: u64) -> (i128, i128) {
        let linear = |stride: i64, count: u64| {
            let end = i128::from(stride) * i128::from(count - 1);
            (end.min(0), end.max(0))
        };
        match self {
            Self::Strided(strides) => linear(strides[axis], size),
            Self::Tiled { tile, outer, inner } => {
                let tiles = size.div_ceil(tile[axis]);
                let (least, most) = linear(outer[axis], tiles);
                let within = inner.term_bounds(axis, size.min(tile[axis]));
                (least.saturating_add(within.0), most.saturating_add(within.1))
            }
            Self::Morton { rank }
                if size > 1 && (size - 1).ilog2() as usize * rank + axis >= 62 =>
            {
                (0, i128::MAX)
            }
            _ => (0, self.term(axis, size - 1).into()),
        }
    }

    fn term(&self, axis: usize, index: u64) -> i64 {
        match self {
            Self::Strided(strides) => strides[axis] * index as i64,
            Self::Tiled { tile, outer, inner } => {
                outer[axis] * (index / tile[axis]) as i64 + inner.term(axis, index % tile[axis])
            }
            Self::Morton { rank } => (0..(u64::BITS - index.leading_zeros()) as usize)
                .map(|bit| ((index >> bit & 1) << (bit * rank + axis)) as i64)
                .sum(),
            Self::Paged { slots, strides } => {
                strides[axis] * if axis == 0 { slots.of(index) } else { index } as i64
            }
            Self::Hilbert { .. } => 0,
        }
    }

    /// The terms of the last axis, which repeat on every line, if they are costly to compute and
    /// take less room than `buffer` does.
    pub fn line_terms(&self, shape: &[u64], buffer: Packed) -> Vec<i64> {
        let last = shape.len() - 1;
        let costly = matches!(self, Self::Tiled { .. } | Self::Morton { .. });
        let kept = costly && shape[last] <= (buffer.bytes.len() as u64 / 8).min(1 << 16);
        (0..if kept { shape[last] } else { 0 }).map(|at| self.term(last, at)).collect()
    }

    /// Puts the offsets of the row-major positions `range` into `out`.
    pub fn locate(&self, shape: &[u64], line_terms: &[i64], range: Range<u64>, out: &mut Vec<i64>) {
        out.clear();
        if let Self::Hilbert { order } = *self {
            return hilbert::locate(shape.len(), order, range, out);
        }
        let mut coordinates = [0; MAX_RANK];
        let index = &mut coordinates[..shape.len()];
        let count = (range.end - range.start) as usize;
        let last = shape.len() - 1;
        unravel(range.start, shape, index);
        while out.len() < count {
            let base: i64 = (0..last).map(|axis| self.term(axis, index[axis])).sum();
            let length = ((shape[last] - index[last]) as usize).min(count - out.len());
            let line = index[last]..index[last] + length as u64;
            if let Self::Strided(strides) | Self::Paged { strides, .. } = self {
                let stride = strides[last];
                out.extend(line.map(|at| base + stride * at as i64));
            } else if let Some(terms) = line_terms.get(line.start as usize..line.end as usize) {
                out.extend(terms.iter().map(|term| base + term));
            } else {
                out.extend(line.map(|at| base + self.term(last, at)));
            }
            index[last] = 0;
            for axis in (0..last).rev() {
                index[axis] += 1;
                if index[axis] < shape[axis] {
                    break;
                }
                index[axis] = 0;
            }
        }
    }
}

/// The strides of a row-major, column-major or strided layout.
pub(super) fn strides(layout: &LayoutDescriptor, shape: &[u64]) -> Vec<i64> {
    match layout {
        LayoutDescriptor::Strided { strides } => strides.clone(),
        LayoutDescriptor::ColumnMajor => column_major_strides(shape),
        _ => row_major_strides(shape),
    }
}

/// The slot in the page pool of each row of a block-paged tensor.
#[derive(Clone)]
pub(crate) struct Slots {
    pages: Vec<u64>,
    page_size: u64,
    pub count: u64,
}

impl Slots {
    pub fn read(paging: &Paging, shape: &[u64], pool: Packed, tables: [&[u8]; 2]) -> Result<Self> {
        let [mut pages, pointers] = tables.map(|bytes| match paging.wide_indices {
            true => {
                bytes.as_chunks().0.iter().map(|&id| u64::from_le_bytes(id)).collect::<Vec<_>>()
            }
            false => bytes.as_chunks().0.iter().map(|&id| u32::from_le_bytes(id).into()).collect(),
        });
        let pointers = pointers
            .get(..=paging.num_seqs as usize)
            .filter(|pointers| pointers[0] == 0 && pointers.is_sorted())
            .filter(|pointers| pointers[pointers.len() - 1] <= pages.len() as u64)
            .ok_or_else(|| invalid!("its sequence pointers do not delimit the block table"))?;
        pages.truncate(pointers[pointers.len() - 1] as usize);
        let known = pages.iter().all(|&page| page < paging.num_pages);
        ensure!(known, "its block table names a page outside the pool of {}", paging.num_pages);

        let page_size = u64::from(paging.page_size);
        let count = paging.num_pages.saturating_mul(page_size);
        let elements = i128::from(count) * i128::from(shape[1] * shape[2]);
        ensure!(pool.spans(0, elements - 1), "its buffer is too short for {count} page slots");
        let listed = (pages.len() as u64).saturating_mul(page_size);
        ensure!(shape[0] <= listed, "{} rows do not fit in {} pages", shape[0], pages.len());
        let sequences = pointers.windows(2).filter(|pair| pair[0] < pair[1]).count();
        if sequences > 1 && shape[0] < listed {
            return Err(unsupported!(
                "its sequences end within pages and their lengths are not stored, so it has no \
                 values; it can be listed and copied raw"
            ));
        }
        Ok(Self { pages, page_size, count })
    }

    pub fn of(&self, row: u64) -> u64 {
        self.pages[(row / self.page_size) as usize] * self.page_size + row % self.page_size
    }
}
