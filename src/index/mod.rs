//! Vector indexes: building one, opening it, and asking it for the rows that may be nearest.
//!
//! An index is some [`Segment`]s, each a Hurray file under `_hry/` that stands alone. A segment names
//! the exact files that it covers, and holds a 4-bit [code](hry_core::search) of each of their rows,
//! in lists around centroids. It never gives a result, only a shortlist of rows whose true distances
//! are then computed. For an exact search that comes from all lists, by proven bounds. For an
//! approximate one it comes from the nearest lists, as many as the segment's calibration says.
//!
//! A segment is believed only for the files that are still as it describes them ([`Index`]).

mod build;
mod calibration;
mod coverage;
mod segment;
mod shortlist;
mod vectors;

pub(crate) use build::{Builder, max_segment_rows, training_rows};
pub(crate) use coverage::{Coverage, Index};
pub(crate) use segment::{FileEntry, Segment, SegmentName};
pub(crate) use shortlist::{Request, Shortlist};
pub(crate) use vectors::Vectors;
