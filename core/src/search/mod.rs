//! Bounding the distances of many vectors from short integer codes.
//!
//! A [`Space`] turns every metric into a *score*, which is larger for nearer rows: the inner product
//! of two [`Point`]s, plus a constant of each. Points are centred and rotated, so that their values
//! are small and alike in size, whatever the vectors were.
//!
//! A row is stored as a [`Code`]: its difference from a centroid in 4 or 7 bits for each dimension,
//! and the length `e` of what that loses. A query `q` is a [`Probe`] of 8 bits. Their integer product
//! estimates the score, and by the Cauchy–Schwarz inequality misses it by at most `|q − centroid| e`,
//! plus like terms for the probe's own loss and for rounding. [`screen`] reports the rows whose
//! score may reach a bar. The others need not be read.

mod centroids;
mod codes;
mod products;
mod screen;
mod space;
mod sums;

pub use centroids::Centroids;
pub use codes::{BLOCK_ROWS, Code, Layout, NO_ROW, Precision};
pub use screen::{Hit, Target, screen};
pub use space::{MAX_DIMENSIONS, Point, Probe, Space};
