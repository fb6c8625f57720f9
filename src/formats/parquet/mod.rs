//! Parquet, with paths of our own for lists of numbers.
//!
//! Parquet gives every element of a list two levels, and general readers and writers spend most
//! of their time on those. For a tensor they are a few long runs, which we handle as runs.
//!
//! On the way in, bytes pass from `chunks` through `stored_pages` and `pages`, which check what a
//! page claims before and after it is decompressed, to `dense_reader` or `general_reader`.

mod chunks;
mod deltas;
mod dense_reader;
mod footer;
mod general_reader;
mod group_reader;
mod long_strings;
mod page_writer;
mod pages;
mod reader;
mod row_limit;
mod runs;
mod sections;
mod stored_pages;
mod thrift;
mod writer;

pub(crate) use reader::ParquetFile;
pub(crate) use writer::ParquetWriter;
