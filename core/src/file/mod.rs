//! The file container: a header, tensors, an optional KV section, an index and a trailer.
//!
//! Opening a file takes its first [`HEADER_LENGTH`] bytes and a piece of its tail, which can be
//! fetched together. If the piece was too short, [`Footer::parse`] asks for one more range.

mod footer;
mod header;
mod index;
mod kv;
mod writer;

pub use footer::{Footer, Step, TRAILER_LENGTH};
pub use header::{FILE_MAGIC, HEADER_LENGTH, Header};
pub use index::IndexEntry;
pub use kv::{KvSection, KvValue, check_kv_entry};
pub use writer::FileWriter;
