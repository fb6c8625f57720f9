mod error;
pub mod mapping;
mod pipeline;
mod progress;
mod store;
mod table;

pub use error::{Error, Result};
pub use hry_core as core;
pub use progress::Progress;
pub use store::Storage;
