//! A C ABI for writing and reading Hurray tensor files and streams. `include/hry.h` declares it.
//!
//! # Safety
//!
//! Every function has the same contract. A pointer is null, which is reported, or valid for its
//! type and stated length until the call returns. A handle comes from this library, has not been
//! freed, and is used by one thread at a time unless it is `const`.

#![expect(unsafe_code, reason = "C callers pass raw pointers")]
#![expect(clippy::missing_safety_doc, reason = "all functions share the contract above")]

mod descriptor;
mod kv;
mod node;
mod pointers;
mod reader;
mod sections;
mod sink;
mod status;
mod tags;
mod writer;

pub use descriptor::*;
pub use kv::*;
pub use node::*;
pub use pointers::HurrayIoSlice;
pub use reader::*;
pub use sections::*;
pub use sink::*;
pub use status::*;
pub use tags::*;
pub use writer::*;
