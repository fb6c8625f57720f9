//! Parquet, with paths of our own for lists of numbers.
//!
//! Parquet gives every element of a list two levels, and general readers and writers spend most
//! of their time on those. For a tensor they are a few long runs, which we handle as runs.

mod chunks;
mod dense_reader;
mod footer;
mod page_writer;
mod reader;
mod runs;
mod writer;

pub(crate) use reader::ParquetFile;
pub(crate) use writer::ParquetWriter;
