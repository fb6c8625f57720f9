//! SQL over [Hurray](https://github.com/pgillet/hurray) tensor files, and conversion to and from
//! Arrow and Parquet, on local disk and object stores.
//!
//! - To query, add [`sql::register`] to a DataFusion context, or start from [`sql::session`].
//! - To convert, check or describe files, see [`convert`].
//! - To turn one tensor into an Arrow array and back, see [`mapping`].
//! - To keep tensors by observation id, see [`observations`].
//! - The format itself is in [`core`].

#[cfg(feature = "cluster")]
pub mod cluster;
pub mod convert;
mod dataset;
mod error;
mod expr;
mod formats;
mod index;
pub mod mapping;
pub mod observations;
mod runtime;
mod scan;
pub mod sql;
mod store;
mod table;
mod write;

pub use error::{Error, Result};
pub use formats::Format;
pub use hry_core as core;
pub use hry_core::kernels::Metric;
pub use runtime::Progress;
pub use store::Storage;
pub use table::{Encodings, Saving};
