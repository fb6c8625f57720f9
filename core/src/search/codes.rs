//! Rows as codes, and codes in blocks.
//!
//! A block holds 16 rows. Each 64 bytes of it have 4 bytes of every row, which is what one
//! instruction multiplies. After those come the rows' scales, biases, errors, lengths and numbers.

use super::space::{Point, Space};
use super::sums;
use crate::kernels::vectorized;

/// The rows of a block.
pub const BLOCK_ROWS: usize = 16;
/// The number of a place in a block that holds no row.
pub const NO_ROW: u32 = u32::MAX;
/// The 32-bit words that a row has besides its codes.
pub(super) const TERMS: usize = 5;

/// The bits for each dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// For storing. A byte has a dimension of the first half, and above it one of the second.
    Four,
    /// For rows that are in memory anyway. With eight, the sums of AVX2 would saturate.
    Seven,
}

impl Precision {
    pub(super) fn largest_code(self) -> i32 {
        match self {
            Self::Four => 15,
            Self::Seven => 127,
        }
    }

    /// The step between codes that loses least of normal values, in standard deviations.
    fn step(self) -> f32 {
        match self {
            Self::Four => 0.3352,
            Self::Seven => 0.0569,
        }
    }
}

/// The shape of codes and blocks.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The bits for each dimension.
    pub precision: Precision,
    /// See [`Space::width`].
    pub width: usize,
}

/// One row on its way into a block, as little-endian words.
#[derive(Clone, Debug, Default)]
pub struct Code {
    bytes: Vec<u8>,
    levels: Vec<f32>,
}

impl Layout {
    pub(super) fn code_bytes(self) -> usize {
        if self.precision == Precision::Four { self.width / 2 } else { self.width }
    }

    /// The size of [`Code::bytes`].
    pub fn row_bytes(self) -> usize {
        self.code_bytes() + 4 * TERMS
    }

    /// The size of a block.
    pub fn block_bytes(self) -> usize {
        BLOCK_ROWS * self.row_bytes()
    }

    /// Blocks with room for `rows`, and none in them yet.
    pub fn empty_blocks(self, rows: usize) -> Vec<u8> {
        let mut absent = Code::default();
        absent.set_without_codes(self, f32::NEG_INFINITY, NO_ROW);
        let mut block = vec![0; self.block_bytes()];
        (0..BLOCK_ROWS).for_each(|place| self.put(&mut block, place, &absent.bytes));
        block.repeat(rows.div_ceil(BLOCK_ROWS))
    }

    /// Makes the [`Code::bytes`] of a row the one at `place` of `blocks`.
    pub fn put(self, blocks: &mut [u8], place: usize, row: &[u8]) {
        let block = &mut blocks[place / BLOCK_ROWS * self.block_bytes()..][..self.block_bytes()];
        let lines = block.as_chunks_mut::<4>().0.as_chunks_mut::<BLOCK_ROWS>().0;
        for (line, word) in lines.iter_mut().zip(row.as_chunks().0) {
            line[place % BLOCK_ROWS] = *word;
        }
    }
}

impl Code {
    /// What [`Layout::put`] takes.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    fn finish(&mut self, terms: [f32; TERMS - 1], row: u32) {
        self.bytes.extend(terms.map(f32::to_le_bytes).as_flattened());
        self.bytes.extend(row.to_le_bytes());
    }

    fn set_without_codes(&mut self, layout: Layout, bias: f32, row: u32) {
        self.bytes.clear();
        self.bytes.resize(layout.code_bytes(), 0);
        self.finish([0.0, bias, 0.0, 0.0], row);
    }

    /// Becomes the code of a row that cannot be bounded, and so is never ruled out.
    pub fn set_unbounded(&mut self, layout: Layout, row: u32) {
        self.set_without_codes(layout, f32::INFINITY, row);
    }

    /// Becomes the code of `point`, which is used up. `centroid` is another point's values.
    pub fn set(
        &mut self,
        space: &Space,
        precision: Precision,
        point: &mut Point,
        centroid: &[f32],
        row: u32,
    ) {
        let largest = precision.largest_code();
        let middle = largest as f32 / 2.0;
        self.bytes.resize(space.width(), 0);
        self.levels.resize(space.width(), 0.0);
        let Self { bytes, levels } = self;
        let residual = &mut point.values[..];
        let (scale, length, error, along_centroid, centroid_length) = vectorized!({
            residual.iter_mut().zip(centroid).for_each(|(value, centre)| *value -= centre);
            let squares = sums::dot(residual, residual);
            let step = precision.step() * (squares / residual.len() as f32).sqrt();
            let inverse = if step.is_normal() { step.recip() } else { 0.0 };
            for ((code, level), value) in bytes.iter_mut().zip(levels.iter_mut()).zip(&*residual) {
                let nearest = sums::nearest_integer(value * inverse + middle).clamp(0, largest);
                *code = nearest as u8;
                *level = nearest as f32 - middle;
            }
            // With this scale, products with rows that are near are not underestimated.
            let scale = squares / sums::dot(levels, residual);
            let scale = if scale.is_normal() && inverse > 0.0 { scale } else { 0.0 };
            residual.iter_mut().zip(&*levels).for_each(|(value, level)| *value -= scale * level);
            let length = scale.abs() * sums::length(levels);
            (
                scale,
                length,
                sums::length(residual),
                sums::dot(residual, centroid),
                sums::length(centroid),
            )
        });
        if precision == Precision::Four {
            let (low, high) = bytes.split_at_mut(space.width() / 2);
            vectorized!(low.iter_mut().zip(&*high).for_each(|(low, high)| *low |= high << 4));
            bytes.truncate(space.width() / 2);
        }
        let drift = 2.0 * space.drift(point, centroid_length + length + error);
        let rounding = drift * (2.0 * centroid_length + space.leverage(point) + drift)
            + Space::exact_rounding(point);
        let along_centroid = if space.metric().keeps_queries_near() { along_centroid } else { 0.0 };
        let bias = point.constant + along_centroid + rounding;
        self.finish([scale / 2.0, bias, error + drift, length + error + 2.0 * drift], row);
    }
}
