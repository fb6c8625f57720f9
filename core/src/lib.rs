//! The Hurray tensor format: descriptors, files, streams, and the values that they hold.
//!
//! This crate opens nothing. It parses the bytes that it is handed and says which ranges it needs,
//! so one parser serves disk, object stores and memory.
//!
//! ```
//! use hry_core::{
//!     BufferHandle, DeviceTag, ElementType, MIN_BUFFER_ALIGNMENT, Shape, SyncMode,
//!     descriptor::TensorDescriptor, layout::LayoutDescriptor,
//! };
//!
//! let buffer =
//!     BufferHandle::new(192, MIN_BUFFER_ALIGNMENT, DeviceTag::Cpu, SyncMode::ProducerSynced)?;
//! let matrix = TensorDescriptor::new(
//!     1, 0, ElementType::Float32, Shape::new(vec![3, 4])?, 0, LayoutDescriptor::RowMajor,
//!     vec![buffer], None, None, None, None,
//! )?;
//! let bytes = matrix.encode()?;
//! assert_eq!(bytes.len(), 61);
//! assert_eq!(TensorDescriptor::decode(&bytes)?, matrix);
//! # Ok::<(), hry_core::Error>(())
//! ```

#[cfg(target_endian = "big")]
compile_error!("tensor bytes are used in place, which needs a little-endian target");

mod buffer;
mod checksum;
mod composite;
pub mod descriptor;
mod element;
pub mod encode;
mod error;
pub mod file;
pub mod kernels;
pub mod layout;
pub mod limits;
pub mod quantization;
pub mod search;
mod shape;
pub mod stream;
mod tensor;
pub mod values;
mod wire;

pub use buffer::{BufferHandle, DeviceTag, MIN_BUFFER_ALIGNMENT, MemoryClass, SyncMode};
pub use checksum::{BlockChecksums, crc32c, crc32c_append};
pub use composite::{Member, resolve_members};
pub use element::ElementType;
pub use error::{Error, Result};
pub use shape::{DYNAMIC_DIMENSION, Shape};
pub use tensor::Tensor;
