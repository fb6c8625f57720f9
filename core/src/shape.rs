use std::fmt;
use std::ops::Deref;

use crate::Result;
use crate::error::{ensure, unsupported};
use crate::limits::MAX_RANK;

/// The size of a dimension that was not known when the descriptor was written.
pub const DYNAMIC_DIMENSION: u64 = u64::MAX;

/// The dimensions of a tensor, outermost first. A scalar has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, serde::Serialize)]
pub struct Shape(Vec<u64>);

impl Shape {
    /// A shape of at most [`MAX_RANK`] dimensions.
    pub fn new(dimensions: Vec<u64>) -> Result<Self> {
        check_rank(dimensions.len())?;
        Ok(Self(dimensions))
    }

    /// The number of dimensions.
    pub fn rank(&self) -> usize {
        self.0.len()
    }

    /// Whether any dimension is [`DYNAMIC_DIMENSION`].
    pub fn is_dynamic(&self) -> bool {
        self.contains(&DYNAMIC_DIMENSION)
    }

    /// The number of elements. Once this succeeds, no product of dimensions overflows.
    pub fn elements(&self) -> Result<u64> {
        if self.is_dynamic() {
            return Err(unsupported!("shape {self} has a dynamic dimension, so it has no values"));
        }
        // The headroom lets callers multiply by an element's width.
        checked_product(self.iter().map(|&size| size.max(1)))
            .filter(|&product| product < 1 << 56)
            .map(|_| self.iter().product())
            .ok_or_else(|| unsupported!("shape {self} has too many elements"))
    }
}

impl Deref for Shape {
    type Target = [u64];

    fn deref(&self) -> &[u64] {
        &self.0
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |&size: &u64| match size {
            DYNAMIC_DIMENSION => "?".to_owned(),
            size => size.to_string(),
        };
        write!(f, "[{}]", self.iter().map(size).collect::<Vec<_>>().join(", "))
    }
}

pub(crate) fn check_rank(rank: usize) -> Result<()> {
    ensure!(rank <= MAX_RANK, "rank {rank} is past the limit of {MAX_RANK}");
    Ok(())
}

pub(crate) fn checked_product(factors: impl IntoIterator<Item = u64>) -> Option<u64> {
    factors.into_iter().try_fold(1, u64::checked_mul)
}

/// Writes the coordinates of row-major position `flat` into `index`.
pub(crate) fn unravel(mut flat: u64, shape: &[u64], index: &mut [u64]) {
    for (coordinate, &size) in index.iter_mut().zip(shape).rev() {
        *coordinate = flat % size;
        flat /= size;
    }
}

pub(crate) fn row_major_strides(shape: &[u64]) -> Vec<i64> {
    let mut strides = column_major_strides(&shape.iter().rev().copied().collect::<Vec<_>>());
    strides.reverse();
    strides
}

/// Strides saturate, which puts an impossible shape past the end of any buffer.
pub(crate) fn column_major_strides(shape: &[u64]) -> Vec<i64> {
    let mut next = 1i64;
    let stride = |&size: &u64| {
        let after = next.saturating_mul(size.try_into().unwrap_or(i64::MAX));
        std::mem::replace(&mut next, after)
    };
    shape.iter().map(stride).collect()
}
