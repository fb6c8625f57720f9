//! How a tensor was encoded, so that its values can be stored again with the same codes.

use super::{Encoding, Parameters, QuantizeSpec, Scheme};
use crate::Result;
use crate::descriptor::TensorDescriptor;
use crate::error::invalid;
use crate::quantization::Quantization;
use crate::values::dequantize::{Dequantizer, ParameterMap};

impl Encoding {
    /// The encoding of a stored tensor, unless it holds its values as they read.
    pub fn of(tensor: &TensorDescriptor) -> Option<Self> {
        let storage = tensor.element_type();
        let Some(quantization) = tensor.quantization() else {
            let read_as = storage.value_type()?.element_type();
            return (read_as != storage).then_some(Self::Cast(storage));
        };
        let scheme = match quantization {
            Quantization::PerTensorAffine { .. } => Scheme::PerTensor,
            Quantization::PerChannelAffine { .. } => Scheme::PerChannel,
            Quantization::PerBlockAffine { .. } => Scheme::PerBlock,
            Quantization::Nf4 { .. } => Scheme::Nf4,
            Quantization::Mxfp { .. } => Scheme::Mxfp,
            Quantization::Private { .. } => return None,
        };
        let buffers = quantization.parameter_buffers();
        let is_shifted = matches!(quantization, Quantization::PerTensorAffine { zero_point, .. } if *zero_point != 0);
        Some(Self::Quantize(QuantizeSpec {
            scheme,
            storage,
            axis: buffers.map(|buffers| buffers.axis as u32),
            block_size: buffers.and_then(|buffers| buffers.block_size).map(|size| size as u32),
            asymmetric: is_shifted || buffers.is_some_and(|buffers| buffers.zero_points.is_some()),
        }))
    }
}

/// Every scale and zero point of a quantized tensor. Of its `buffers`, the first is not read.
pub fn stored_parameters(tensor: &TensorDescriptor, buffers: &[&[u8]]) -> Result<Vec<Parameters>> {
    let scheme = tensor.quantization().ok_or_else(|| invalid!("it is not quantized"))?;
    let map = ParameterMap::new(tensor.shape(), scheme.parameter_buffers(), None);
    Ok(Dequantizer::new(scheme, tensor.element_type(), map, buffers)?.parameters(buffers))
}
