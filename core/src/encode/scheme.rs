//! What quantization is asked for, and the descriptor that it gives a shape.

use std::fmt;
use std::str::FromStr;

use crate::descriptor::TensorDescriptor;
use crate::error::{ensure, invalid};
use crate::layout::LayoutDescriptor;
use crate::quantization::Quantization;
use crate::shape::row_major_strides;
use crate::values::dequantize::ParameterMap;
use crate::{ElementType, Error, Result, Shape};

/// A quantization scheme of the specification.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// One scale for the tensor.
    PerTensor,
    /// One scale for each index of an axis.
    PerChannel,
    /// One scale for each block along an axis.
    PerBlock,
    /// NormalFloat4.
    Nf4,
    /// OCP microscaling.
    Mxfp,
}

/// A request to quantize.
///
/// It parses from `NAME[:OPTION]...`, where the name is `int8`, `int4`, `nf4`, `mxfp4`, `mxfp8` or
/// a scheme, and an option is a storage type, `axis=N`, `block=N` or `asymmetric`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuantizeSpec {
    /// The scheme.
    pub scheme: Scheme,
    /// The type of the codes.
    pub storage: ElementType,
    /// By default the first axis for channels, and the last for blocks.
    pub axis: Option<u32>,
    /// By default 64 for NF4 and otherwise 32, or less if the axis is short.
    pub block_size: Option<u32>,
    /// Whether affine schemes have zero points. Unsigned codes always do.
    pub asymmetric: bool,
}

impl FromStr for QuantizeSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        use ElementType::*;
        let mut parts = text.split(':').map(str::trim);
        let (scheme, storage) = match parts.next().unwrap_or_default() {
            "int8" | "per_channel_affine" => (Scheme::PerChannel, Int8),
            "per_tensor_affine" => (Scheme::PerTensor, Int8),
            "int4" | "per_block_affine" => (Scheme::PerBlock, Int4),
            "nf4" => (Scheme::Nf4, Uint4),
            "mxfp4" => (Scheme::Mxfp, Float4E2M1),
            "mxfp8" | "mxfp" => (Scheme::Mxfp, Float8E4M3),
            name => {
                return Err(invalid!(
                    "unknown quantization `{name}`; use int8, int4, nf4, mxfp4, mxfp8, \
                     per_tensor_affine, per_channel_affine, per_block_affine or mxfp"
                ));
            }
        };
        let mut spec = Self { scheme, storage, axis: None, block_size: None, asymmetric: false };
        for option in parts {
            let number =
                |text: &str| text.parse().map_err(|_| invalid!("`{option}` needs a whole number"));
            match option.split_once('=') {
                Some(("axis", axis)) if scheme != Scheme::PerTensor => {
                    spec.axis = Some(number(axis)?)
                }
                Some(("block", size)) if spec.has_blocks() => spec.block_size = Some(number(size)?),
                None if option == "asymmetric" && spec.is_affine() => spec.asymmetric = true,
                None if option != "asymmetric" => spec.storage = option.parse()?,
                _ => return Err(invalid!("`{option}` is no option of this quantization")),
            }
        }
        Ok(spec)
    }
}

/// The text that parses to the same request.
impl fmt::Display for QuantizeSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.scheme {
            Scheme::PerTensor => "per_tensor_affine",
            Scheme::PerChannel => "per_channel_affine",
            Scheme::PerBlock => "per_block_affine",
            Scheme::Nf4 => "nf4",
            Scheme::Mxfp => "mxfp",
        };
        write!(f, "{name}:{}", self.storage)?;
        self.axis.iter().try_for_each(|axis| write!(f, ":axis={axis}"))?;
        self.block_size.iter().try_for_each(|size| write!(f, ":block={size}"))?;
        if self.asymmetric { f.write_str(":asymmetric") } else { Ok(()) }
    }
}

impl QuantizeSpec {
    fn has_blocks(&self) -> bool {
        !matches!(self.scheme, Scheme::PerTensor | Scheme::PerChannel)
    }

    fn is_affine(&self) -> bool {
        !matches!(self.scheme, Scheme::Nf4 | Scheme::Mxfp)
    }

    pub(super) fn has_zero_points(&self) -> bool {
        self.is_affine()
            && (self.asymmetric || self.storage.integer_range().is_some_and(|(min, _)| min == 0))
    }

    /// A per-tensor scheme gets its parameters from `whole`.
    pub(super) fn descriptor(&self, shape: &Shape, whole: (f32, i32)) -> Result<TensorDescriptor> {
        shape.elements()?;
        ensure!(self.storage.bits() <= 16, "quantizing to {} saves nothing", self.storage);
        let last = shape.rank().saturating_sub(1) as u32;
        let axis = self.axis.unwrap_or(if self.has_blocks() { last } else { 0 });
        let size = shape.get(axis as usize).map_or(0, |&size| size);
        let block_size = self.block_size.unwrap_or(match self.scheme {
            Scheme::Mxfp => {
                if size.is_multiple_of(32) {
                    32
                } else {
                    16
                }
            }
            Scheme::Nf4 => 1 << size.clamp(8, 64).ilog2(),
            _ => 1 << size.clamp(2, 32).ilog2(),
        });
        let (scale_buffer, zero_point_buffer) = (1, self.has_zero_points().then_some(2));
        let scale_type = ElementType::Float32;
        let scheme = match self.scheme {
            Scheme::PerTensor => {
                Quantization::PerTensorAffine { scale: whole.0, zero_point: whole.1 }
            }
            Scheme::PerChannel => {
                Quantization::PerChannelAffine { axis, scale_buffer, zero_point_buffer }
            }
            Scheme::PerBlock => Quantization::PerBlockAffine {
                axis,
                block_size,
                scale_buffer,
                zero_point_buffer,
                scale_type,
            },
            Scheme::Nf4 => Quantization::Nf4 { axis, block_size, scale_buffer },
            Scheme::Mxfp => Quantization::Mxfp { axis, block_size, scale_buffer },
        };
        let build = |layout, sizes: &[u64]| {
            TensorDescriptor::host(self.storage, shape.clone(), layout, sizes, Some(scheme.clone()))
        };
        let Some(parameters) = scheme.parameter_buffers() else {
            return build(
                LayoutDescriptor::RowMajor,
                &[self.storage.buffer_size(shape.elements()?)],
            );
        };
        // The axis and block size must be known to be valid before sizes are worked out from them.
        build(LayoutDescriptor::RowMajor, &[0; 3])?;
        let mut padded = shape.to_vec();
        padded[parameters.axis] = size.next_multiple_of(parameters.block_size.unwrap_or(1));
        let count = ParameterMap::new(shape, Some(parameters), None).count();
        let mut sizes = vec![
            self.storage.buffer_size(padded.iter().product()),
            parameters.scale_type.buffer_size(count),
        ];
        sizes.extend(zero_point_buffer.map(|_| ElementType::Int32.buffer_size(count)));
        match padded == **shape {
            true => build(LayoutDescriptor::RowMajor, &sizes),
            false => {
                build(LayoutDescriptor::Strided { strides: row_major_strides(&padded) }, &sizes)
            }
        }
    }
}
