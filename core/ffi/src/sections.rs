//! The quantization and statistics sections as flat structs.

use hry_core::ElementType;
use hry_core::descriptor::{Statistics, StatisticsMask};
use hry_core::quantization::Quantization;

use crate::status::{Failure, Result};
use crate::tags::*;

/// A quantization section. Fields that the scheme does not use are ignored.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct HurrayQuantization {
    /// A `HURRAY_QUANTIZATION_*` tag, or 0 for none. A decoded private scheme shows only its tag.
    pub scheme: u8,
    /// Per block: the `HURRAY_TYPE_*` of the scales, where 0 is `float32`.
    pub scale_type: u8,
    /// Per tensor: the scale.
    pub scale: f32,
    /// Per tensor: the zero point.
    pub zero_point: i32,
    /// The axis of the channels or blocks.
    pub axis: u32,
    /// Elements per block.
    pub block_size: u32,
    /// The buffer that holds the scales.
    pub scale_buffer: u32,
    /// The buffer that holds `int32` zero points, or 0 if all are zero.
    pub zero_point_buffer: u32,
}

impl HurrayQuantization {
    pub(crate) fn to_section(self) -> Result<Option<Quantization>> {
        let Self { scale, zero_point, axis, block_size, scale_buffer, .. } = self;
        let zero_point_buffer = Some(self.zero_point_buffer).filter(|&buffer| buffer != 0);
        Ok(Some(match self.scheme {
            0 => return Ok(None),
            HURRAY_QUANTIZATION_PER_TENSOR_AFFINE => {
                Quantization::PerTensorAffine { scale, zero_point }
            }
            HURRAY_QUANTIZATION_PER_CHANNEL_AFFINE => {
                Quantization::PerChannelAffine { axis, scale_buffer, zero_point_buffer }
            }
            HURRAY_QUANTIZATION_PER_BLOCK_AFFINE => {
                let scale_type = match self.scale_type {
                    0 => ElementType::Float32,
                    tag => ElementType::from_tag(tag)?,
                };
                Quantization::PerBlockAffine {
                    axis,
                    block_size,
                    scale_buffer,
                    zero_point_buffer,
                    scale_type,
                }
            }
            HURRAY_QUANTIZATION_NF4 => Quantization::Nf4 { axis, block_size, scale_buffer },
            HURRAY_QUANTIZATION_MXFP => Quantization::Mxfp { axis, block_size, scale_buffer },
            other => return Err(Failure::invalid(format!("unknown quantization scheme {other}"))),
        }))
    }
}

impl From<&Quantization> for HurrayQuantization {
    fn from(section: &Quantization) -> Self {
        let of = |scheme, axis, block_size, scale_buffer, zero_points: Option<u32>| Self {
            scheme,
            axis,
            block_size,
            scale_buffer,
            zero_point_buffer: zero_points.unwrap_or(0),
            ..Self::default()
        };
        match *section {
            Quantization::PerTensorAffine { scale, zero_point } => Self {
                scheme: HURRAY_QUANTIZATION_PER_TENSOR_AFFINE,
                scale,
                zero_point,
                ..Self::default()
            },
            Quantization::PerChannelAffine { axis, scale_buffer, zero_point_buffer } => {
                of(HURRAY_QUANTIZATION_PER_CHANNEL_AFFINE, axis, 0, scale_buffer, zero_point_buffer)
            }
            Quantization::PerBlockAffine {
                axis,
                block_size,
                scale_buffer,
                zero_point_buffer,
                scale_type,
            } => Self {
                scale_type: scale_type.tag(),
                ..of(
                    HURRAY_QUANTIZATION_PER_BLOCK_AFFINE,
                    axis,
                    block_size,
                    scale_buffer,
                    zero_point_buffer,
                )
            },
            Quantization::Nf4 { axis, block_size, scale_buffer } => {
                of(HURRAY_QUANTIZATION_NF4, axis, block_size, scale_buffer, None)
            }
            Quantization::Mxfp { axis, block_size, scale_buffer } => {
                of(HURRAY_QUANTIZATION_MXFP, axis, block_size, scale_buffer, None)
            }
            Quantization::Private { ref bytes } => Self { scheme: bytes[0], ..Self::default() },
        }
    }
}

/// A statistics section. Only the fields in `mask` mean anything.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct HurrayStatistics {
    /// `HURRAY_STATISTICS_*` bits, or 0 for no section.
    pub mask: u32,
    /// `NNZ`: elements that are not zero.
    pub nnz: u64,
    /// `SPARSITY`: the share of elements that are zero.
    pub sparsity_ratio: f64,
    /// `VALUE_RANGE`: the smallest value.
    pub value_min: f64,
    /// `VALUE_RANGE`: the largest value.
    pub value_max: f64,
    /// `VALUE_RANGE`: the largest magnitude.
    pub value_abs_max: f64,
    /// `VALUE_STATS`: the mean.
    pub value_mean: f64,
    /// `VALUE_STATS`: the population standard deviation.
    pub value_stddev: f64,
    /// `NM_SPARSITY`: N of the N:M pattern.
    pub nm_n: u8,
    /// `NM_SPARSITY`: M of the N:M pattern.
    pub nm_m: u8,
    /// `NAN_INF`: not 0 if any value is NaN.
    pub has_nan: u8,
    /// `NAN_INF`: not 0 if any value is infinite.
    pub has_inf: u8,
}

/// Copies the fields that both forms of the statistics have alike.
macro_rules! statistics {
    ($to:ident from $from:ident, $($rest:tt)*) => {
        $to {
            nnz: $from.nnz,
            sparsity_ratio: $from.sparsity_ratio,
            value_min: $from.value_min,
            value_max: $from.value_max,
            value_abs_max: $from.value_abs_max,
            value_mean: $from.value_mean,
            value_stddev: $from.value_stddev,
            nm_n: $from.nm_n,
            nm_m: $from.nm_m,
            $($rest)*
        }
    };
}

impl HurrayStatistics {
    pub(crate) fn to_section(self) -> Option<Statistics> {
        let (mask, has_nan, has_inf) =
            (StatisticsMask(self.mask), self.has_nan != 0, self.has_inf != 0);
        (self.mask != 0).then_some(statistics!(Statistics from self, mask, has_nan, has_inf))
    }
}

impl From<&Statistics> for HurrayStatistics {
    fn from(section: &Statistics) -> Self {
        let (mask, has_nan, has_inf) =
            (section.mask.0, section.has_nan.into(), section.has_inf.into());
        statistics!(Self from section, mask, has_nan, has_inf)
    }
}
