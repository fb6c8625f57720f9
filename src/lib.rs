//! SQL over [Hurray](https://github.com/pgillet/hurray) tensor files, and conversion to and from
//! Arrow and Parquet, on local disk and object stores.
//!
//! - To query, add [`sql::register`] to a DataFusion context, or start from [`sql::session`].
//! - To convert, check or describe files, see [`convert`].
//! - To turn one tensor into an Arrow array and back, see [`mapping`].
//! - The format itself is in [`core`].

pub mod convert;
mod error;
mod formats;
pub mod mapping;
mod pipeline;
mod progress;
pub mod sql;
mod store;
mod table;

pub use error::{Error, Result};
pub use formats::Format;
pub use hry_core as core;
pub use progress::Progress;
pub use store::Storage;
pub use table::{Encodings, Saving};
