//! Storing values in a narrower form: casts and quantization.

mod cast;
mod encoder;
mod pack;
mod quantize;
mod scheme;
mod stored;

pub use cast::cast;
pub use encoder::{Encoder, Encoding, Loss, Slab};
pub use pack::Packer;
pub use quantize::Parameters;
pub use scheme::{QuantizeSpec, Scheme};
pub use stored::stored_parameters;
