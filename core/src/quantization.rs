//! The quantization section: how stored codes become real values.

use crate::descriptor::TensorDescriptor;
use crate::error::{ensure, invalid};
use crate::layout::LayoutDescriptor;
use crate::wire::{Put, Reader, is_private};
use crate::{DYNAMIC_DIMENSION, ElementType, Result};

const SYMMETRIC: u16 = 1;
const NO_BUFFER: u32 = u32::MAX;

/// The value of each NF4 code before scaling.
pub(crate) const NF4_LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// A quantization scheme and its parameters. Buffers are named by their place in the buffer table.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[serde(tag = "scheme", rename_all = "snake_case")]
pub enum Quantization {
    /// `scale * (code - zero_point)`, with one pair for the tensor.
    PerTensorAffine {
        /// Finite and not zero.
        scale: f32,
        /// Within the range of the storage type.
        zero_point: i32,
    },
    /// The same, with one pair for each index of an axis.
    PerChannelAffine {
        /// The axis.
        axis: u32,
        /// Holds `float32` scales.
        scale_buffer: u32,
        /// Holds `int32` zero points, unless all are zero.
        zero_point_buffer: Option<u32>,
    },
    /// The same, with one pair for each block along an axis.
    PerBlockAffine {
        /// The axis.
        axis: u32,
        /// Elements per block.
        block_size: u32,
        /// Holds the scales.
        scale_buffer: u32,
        /// Holds `int32` zero points, unless all are zero.
        zero_point_buffer: Option<u32>,
        /// `float16`, `bfloat16` or `float32`.
        scale_type: ElementType,
    },
    /// One of 16 fixed levels, times the block's scale.
    Nf4 {
        /// The axis.
        axis: u32,
        /// Elements per block.
        block_size: u32,
        /// Holds `float32` scales.
        scale_buffer: u32,
    },
    /// A narrow number times the block's power of two.
    Mxfp {
        /// The axis.
        axis: u32,
        /// Elements per block.
        block_size: u32,
        /// Holds `float8_e8m0` scales.
        scale_buffer: u32,
    },
    /// A scheme whose meaning is agreed out of band.
    Private {
        /// The whole section, starting with its tag.
        bytes: Vec<u8>,
    },
}

/// What the schemes that keep their parameters in buffers have in common.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParameterBuffers {
    pub axis: usize,
    pub block_size: Option<u64>,
    pub scales: usize,
    pub scale_type: ElementType,
    pub zero_points: Option<usize>,
}

impl Quantization {
    /// The scheme's name in snake case, such as `per_channel_affine`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::PerTensorAffine { .. } => "per_tensor_affine",
            Self::PerChannelAffine { .. } => "per_channel_affine",
            Self::PerBlockAffine { .. } => "per_block_affine",
            Self::Nf4 { .. } => "nf4",
            Self::Mxfp { .. } => "mxfp",
            Self::Private { .. } => "private",
        }
    }

    pub(crate) fn parameter_buffers(&self) -> Option<ParameterBuffers> {
        let (axis, block_size, scales, scale_type, zero_points) = match *self {
            Self::PerTensorAffine { .. } | Self::Private { .. } => return None,
            Self::PerChannelAffine { axis, scale_buffer, zero_point_buffer } => {
                (axis, None, scale_buffer, ElementType::Float32, zero_point_buffer)
            }
            Self::PerBlockAffine {
                axis,
                block_size,
                scale_buffer,
                zero_point_buffer,
                scale_type,
            } => (axis, Some(block_size), scale_buffer, scale_type, zero_point_buffer),
            Self::Nf4 { axis, block_size, scale_buffer } => {
                (axis, Some(block_size), scale_buffer, ElementType::Float32, None)
            }
            Self::Mxfp { axis, block_size, scale_buffer } => {
                (axis, Some(block_size), scale_buffer, ElementType::Float8E8M0, None)
            }
        };
        Some(ParameterBuffers {
            axis: axis as usize,
            block_size: block_size.map(u64::from),
            scales: scales as usize,
            scale_type,
            zero_points: zero_points.map(|index| index as usize),
        })
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let reader = &mut Reader::new(bytes, "quantization section");
        let ([tag, version], flags) = (reader.read::<[u8; 2]>()?, reader.read::<u16>()?);
        if is_private(tag) {
            return Ok(Self::Private { bytes: bytes.to_vec() });
        }
        ensure!((1..=5).contains(&tag), "unknown quantization scheme {tag:#04x}");
        ensure!(version == 1, "unknown version {version} of quantization scheme {tag}");
        let known_flags = if matches!(tag, 2 | 3) { SYMMETRIC } else { 0 };
        ensure!(flags & !known_flags == 0, "reserved quantization flags are set");
        let affine_tail = |reader: &mut Reader| -> Result<_> {
            let zero_points = Some(reader.read::<u32>()?).filter(|_| flags != SYMMETRIC);
            let scale_type = ElementType::from_tag(reader.read()?)?;
            reader.reserved(3)?;
            Ok((zero_points, scale_type))
        };
        if tag == 1 {
            let scheme =
                Self::PerTensorAffine { scale: reader.read()?, zero_point: reader.read()? };
            reader.reserved(4)?;
            return Ok(scheme);
        }
        if tag == 2 {
            let [axis, scale_buffer] = reader.read::<[u32; 2]>()?;
            let (zero_point_buffer, scale_type) = affine_tail(reader)?;
            ensure!(
                scale_type == ElementType::Float32,
                "per-channel scales cannot be {scale_type}"
            );
            return Ok(Self::PerChannelAffine { axis, scale_buffer, zero_point_buffer });
        }
        let [axis, block_size, scale_buffer] = reader.read::<[u32; 3]>()?;
        Ok(match tag {
            3 => {
                let (zero_point_buffer, scale_type) = affine_tail(reader)?;
                Self::PerBlockAffine {
                    axis,
                    block_size,
                    scale_buffer,
                    zero_point_buffer,
                    scale_type,
                }
            }
            4 => Self::Nf4 { axis, block_size, scale_buffer },
            _ => Self::Mxfp { axis, block_size, scale_buffer },
        })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let header = |tag: u32, symmetric: bool| tag | 1 << 8 | u32::from(symmetric) << 16;
        let words = match *self {
            Self::PerTensorAffine { scale, zero_point } => {
                vec![header(1, false), scale.to_bits(), zero_point.cast_unsigned(), 0]
            }
            Self::PerChannelAffine { axis, scale_buffer, zero_point_buffer: zeros } => vec![
                header(2, zeros.is_none()),
                axis,
                scale_buffer,
                zeros.unwrap_or(NO_BUFFER),
                ElementType::Float32.tag().into(),
            ],
            Self::PerBlockAffine {
                axis,
                block_size,
                scale_buffer,
                zero_point_buffer,
                scale_type,
            } => vec![
                header(3, zero_point_buffer.is_none()),
                axis,
                block_size,
                scale_buffer,
                zero_point_buffer.unwrap_or(NO_BUFFER),
                scale_type.tag().into(),
            ],
            Self::Nf4 { axis, block_size, scale_buffer } => {
                vec![header(4, false), axis, block_size, scale_buffer]
            }
            Self::Mxfp { axis, block_size, scale_buffer } => {
                vec![header(5, false), axis, block_size, scale_buffer]
            }
            Self::Private { ref bytes } => return bytes.clone(),
        };
        let mut out = Vec::new();
        out.put_many(&words);
        out
    }

    fn accepts(&self, storage: ElementType) -> bool {
        use ElementType::*;
        let integer_up_to = |bits| storage.integer_range().is_some() && storage.bits() <= bits;
        match self {
            Self::PerTensorAffine { .. } | Self::PerChannelAffine { .. } => integer_up_to(32),
            Self::PerBlockAffine { .. } => integer_up_to(8),
            Self::Nf4 { .. } => storage == Uint4,
            Self::Mxfp { .. } => matches!(
                storage,
                Float8E4M3 | Float8E5M2 | Float4E2M1 | Float6E2M3 | Float6E3M2 | Int8 | Int4
            ),
            Self::Private { .. } => true,
        }
    }

    pub(crate) fn validate(&self, tensor: &TensorDescriptor) -> Result<()> {
        let (name, storage) = (self.name(), tensor.element_type());
        ensure!(self.accepts(storage), "{name} cannot be stored as {storage}");
        match self {
            &Self::PerTensorAffine { scale, zero_point } => {
                ensure!(scale.is_finite() && scale != 0.0, "the quantization scale is {scale}");
                let range = storage.integer_range();
                let fits = range.is_some_and(|(min, max)| (min..=max).contains(&zero_point.into()));
                ensure!(fits, "zero point {zero_point} is outside the range of {storage}");
            }
            Self::Private { bytes } => {
                ensure!(bytes.len() >= 4 && is_private(bytes[0]), "invalid private quantization");
            }
            _ => {}
        }
        let Some(parameters) = self.parameter_buffers() else { return Ok(()) };
        let axis = parameters.axis;
        let size = tensor.shape().get(axis).copied().filter(|&size| size != DYNAMIC_DIMENSION);
        let size = size.ok_or_else(|| invalid!("{name} needs an axis {axis} of known size"))?;
        let free = tensor.layout().buffer_count()..tensor.buffers().len();
        for index in [Some(parameters.scales), parameters.zero_points].into_iter().flatten() {
            ensure!(free.contains(&index), "buffer {index} cannot hold quantization parameters");
        }
        if let Self::PerBlockAffine { scale_type, .. } = *self {
            use ElementType::*;
            let known = matches!(scale_type, Float16 | BFloat16 | Float32);
            ensure!(known, "block scales cannot be {scale_type}");
        }
        if let LayoutDescriptor::BlockPaged(paging) = tensor.layout() {
            let fits = match *self {
                Self::PerChannelAffine { .. } => axis != 0,
                Self::PerBlockAffine { block_size, .. } => {
                    axis == 0 && block_size == paging.page_size
                }
                _ => false,
            };
            ensure!(fits, "{name} along axis {axis} does not fit the pages");
            return Ok(());
        }
        let Some(block) = parameters.block_size else { return Ok(()) };
        let fits = match self {
            Self::Mxfp { .. } => (16..=2048).contains(&block) && size > 0 && size % block == 0,
            Self::Nf4 { .. } => block >= 8 && (size == 0 || block <= size),
            _ => block >= 2 && (size == 0 || block <= size),
        };
        ensure!(
            block.is_power_of_two() && fits,
            "{name} cannot split axis {axis}, of size {size}, into blocks of {block}"
        );
        Ok(())
    }
}
