//! A Hurray file as tensors and as a table: the manifest, the one reader and the one writer.

mod checksums;
mod column_reader;
mod column_writer;
mod encode;
mod file;
mod file_writer;
mod labels;
mod leaf;
mod manifest;
mod reader;
mod scales;
mod selection;
mod storage;
mod text_writer;
mod verify;
mod view;
mod writer;
mod zones;

pub(crate) use column_reader::TableReader;
pub(crate) use encode::{Encoded, encode_tensor};
pub use encode::{Encodings, Saving};
pub(crate) use file::{Placed, TensorFile};
pub(crate) use file_writer::{Container, HurrayWriter};
pub(crate) use reader::TensorReader;
pub(crate) use scales::{KeptScales, Scales};
pub(crate) use selection::Selection;
pub(crate) use verify::verify;
pub(crate) use view::{Table, max_row_bytes, row_bytes};
pub(crate) use writer::TableWriter;
pub(crate) use zones::ZoneStats;

/// The size that batches aim for.
pub(crate) const BATCH_BYTES: usize = 8 << 20;
/// Past this size, a batch of several rows is split.
pub(crate) const MAX_BATCH_BYTES: u64 = 64 << 20;
