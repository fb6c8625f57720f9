//! What a tensor's elements mean: any type, layout, scheme and composite, as plain numbers.
//!
//! Decoding has three independent stages, so every combination takes the same path: the layout
//! locates codes, the element type widens them, and the quantization scheme scales them.

pub(crate) mod addressing;
pub(crate) mod codes;
mod decoder;
pub(crate) mod dequantize;
mod hilbert;
mod merged;
pub(crate) mod minifloat;
mod padding;
mod sparse;
mod stored;
pub(crate) mod typed;
mod window;

pub use decoder::Decoder;
pub use typed::{ValueBuffer, ValueType, Values};
pub use window::{RowWindow, row_window};

use crate::descriptor::TensorDescriptor;
use crate::error::unsupported;
use crate::layout::LayoutDescriptor;
use crate::quantization::Quantization;
use crate::{Result, Tensor};

/// Elements decoded at a time, few enough for every stage to stay in the first-level cache.
const PIECE: usize = 4096;

/// The type and shape of a tensor's values. Complex numbers gain a last axis of 2.
///
/// Fails for what has no values: groups, dynamic shapes, and private types, layouts and schemes.
pub fn value_form(descriptor: &TensorDescriptor) -> Result<(ValueType, Vec<u64>)> {
    let none = |what: &str| unsupported!("{what} has no values; it can be listed and copied raw");
    let stored = descriptor.element_type().value_type().ok_or_else(|| none("a private type"))?;
    let value_type = match (descriptor.layout(), descriptor.quantization()) {
        (LayoutDescriptor::Private { .. }, _) => return Err(none("a private layout")),
        (LayoutDescriptor::Composite { rule, .. }, _) if !rule.merges() => {
            return Err(none(&format!("the head of a {} composite", rule.name())));
        }
        (_, Some(Quantization::Private { .. })) => {
            return Err(none("a private quantization scheme"));
        }
        (_, Some(_)) => ValueType::F32,
        (_, None) => stored,
    };
    descriptor.shape().elements()?;
    let mut shape = descriptor.shape().to_vec();
    shape.extend(descriptor.element_type().is_complex().then_some(2));
    Ok((value_type, shape))
}

/// Checks that each buffer of `tensor` and of its members is large enough for its descriptor.
/// Sparse indices are not read, and what has no values passes.
pub fn check_buffer_sizes(tensor: &Tensor<&[u8]>) -> Result<()> {
    for node in tensor.nodes() {
        let descriptor = node.descriptor();
        if descriptor.layout().nnz().is_some() {
            sparse::check_sizes(descriptor)?;
        } else if !node.buffers().is_empty() && value_form(descriptor).is_ok() {
            let buffers = node.buffers().iter().map(|&buffer| Box::new(buffer) as _).collect();
            stored::Stored::new(descriptor, buffers)?;
        }
    }
    Ok(())
}

/// Whether a `bool` tensor has one byte for each element, as some writers wrongly store it.
/// Such a tensor is read byte by byte if every byte is 0 or 1.
pub fn has_bytewise_size(descriptor: &TensorDescriptor) -> bool {
    descriptor.element_type() == crate::ElementType::Bool
        && *descriptor.layout() == LayoutDescriptor::RowMajor
        && descriptor.byte_offset() == 0
        && descriptor
            .shape()
            .elements()
            .is_ok_and(|count| count > 1 && count == descriptor.byte_size())
}
