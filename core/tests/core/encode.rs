//! Casts and quantization, read back through the decoder.

use half::{bf16, f16};
use hry_core::ElementType::{self, *};
use hry_core::encode::{Encoder, Encoding, Loss, Packer, QuantizeSpec, Scheme, cast};
use hry_core::quantization::Quantization;
use hry_core::values::{Decoder, Values};
use hry_core::{Error, Result, Tensor};
use rand::prelude::*;

use crate::generate::{self, Owned};
use crate::model::{self, Number, assert_same};
use crate::shape_of;

/// Encodes slab by slab, and checks that the result reads as the slabs said it would.
fn encode(encoding: Encoding, shape: &[u64], values: Values) -> Result<(Owned, Vec<Number>, Loss)> {
    let mut encoder = Encoder::new(encoding, shape_of(shape))?;
    let slice = |range: std::ops::Range<u64>| {
        (range.start, values.slice(range.start as usize..range.end as usize))
    };
    let slabs: Vec<_> = encoder.slabs().into_iter().map(slice).collect();
    if encoder.needs_survey() {
        slabs.iter().try_for_each(|&(start, values)| encoder.survey(start, values))?;
    }
    let descriptor = encoder.descriptor()?;
    let mut packer = Packer::new(descriptor.element_type());
    let mut buffers = vec![Vec::<u8>::new(); 3];
    let (mut stored, mut loss) = (Vec::new(), Loss::default());
    for (start, values) in slabs {
        let slab = encoder.encode(start, values)?;
        buffers[0].extend(packer.push(slab.codes));
        buffers[1].extend(&slab.parameters[0]);
        buffers[2].extend(&slab.parameters[1]);
        stored.extend(model::numbers(slab.stored.values()));
        loss.merge(&slab.loss);
    }
    buffers[0].extend(packer.finish());
    assert!(buffers.split_off(descriptor.buffers().len()).concat().is_empty());
    let tensor = Tensor::new(descriptor, buffers)?;
    let decoder = Decoder::new(tensor.clone())?;
    decoder.check_codes()?;
    assert_same(decoder.decode(0..decoder.len()).values(), &stored, (encoding, shape));
    Ok((tensor, stored, loss))
}

#[test]
fn casts_to_16_bits_round_as_half_does() {
    for ty in [Float16, BFloat16] {
        let widen = |bits: u16| match ty {
            Float16 => f16::from_bits(bits).to_f32(),
            _ => bf16::from_bits(bits).to_f32(),
        };
        let nearest = |value: f32| model::convert(ty, Number::Real(value.into()));
        let around = |bits: u16| {
            let tie = widen(bits).midpoint(widen(bits.wrapping_add(1)));
            [widen(bits), tie, tie.next_up()]
        };
        let fits = |&value: &f32| nearest(value).real().is_finite() == value.is_finite();
        let values: Vec<f32> = (0..=u16::MAX).flat_map(around).filter(fits).collect();
        let expected: Vec<_> = values.iter().copied().map(nearest).collect();
        assert_same(cast(values[..].into(), ty).unwrap().values(), &expected, ty);
    }
}

#[test]
fn every_type_holds_its_own_values() -> Result<()> {
    let rng = &mut SmallRng::seed_from_u64(6);
    for ty in ElementType::ALL.into_iter().filter(|&ty| !ty.is_complex() && ty != Float8E8M0) {
        let case = generate::leaf(rng, (ty, "row_major", None), &[1001]);
        let values = Decoder::new(case.tensor)?.decode(0..1001);
        let (_, stored, loss) = encode(Encoding::Cast(ty), &[1001], values.values())?;
        assert!(stored == case.values && loss.max() == 0.0, "{ty}");
    }
    Ok(())
}

#[test]
fn the_first_value_that_does_not_fit_is_named() {
    #[rustfmt::skip]
    let cases = [
        (Float16, 65519.0, 65520.0), (Float32, 3e38, 4e38), (Float8E4M3, 464.0, 465.0),
        (Float8E4M3, f64::NAN, f64::INFINITY), (Float4E2M1, 6.0, f64::NAN), (Int4, -8.9, 8.0),
        (Uint8, 255.0, -1.0), (Int8, 0.0, f64::NAN), (Int64, -9e18, 2f64.powi(63)),
    ];
    for (ty, inside, outside) in cases {
        let result = cast([inside, outside, outside][..].into(), ty);
        assert!(
            matches!(result, Err(Error::Unrepresentable { element: 1, .. })),
            "{ty}: {result:?}"
        );
    }
}

#[test]
fn the_packer_joins_pieces_that_end_within_a_byte() {
    let mut packer = Packer::new(Float6E2M3);
    let pieces = [packer.push(vec![1]), packer.push(vec![2, 4, 8, 63]), packer.finish()];
    assert_eq!(pieces.concat(), [0x81, 0x40, 0x20, 63, 0, 0]);
}

/// A request, the widest gap between its levels, and the least level that 1.0 may be stored as.
#[rustfmt::skip]
const SPECS: [(&str, f64, f64); 17] = [
    ("int4", 1.0, 7.0), ("int8", 1.0, 127.0), ("per_tensor_affine:uint4", 1.0, 7.5),
    ("per_tensor_affine", 1.0, 127.0), ("int8:asymmetric", 1.0, 127.5), ("int8:int2", 1.0, 1.0),
    ("int8:uint16", 1.0, 32767.5), ("int4:asymmetric:block=4", 1.0, 7.5), ("int4:uint2", 1.0, 1.5),
    ("nf4", 0.304, 1.0), ("mxfp4", 2.0, 3.0), ("mxfp8", 32.0, 224.0), ("mxfp:int8", 1.0, 63.5),
    ("mxfp:int4", 1.0, 3.5), ("mxfp:float8_e5m2", 8192.0, 28672.0),
    ("mxfp:float6_e2m3", 0.5, 3.75), ("mxfp:float6_e3m2", 4.0, 14.0),
];

fn scale_at(tensor: &Owned, index: &[u64]) -> f64 {
    let descriptor = tensor.descriptor();
    let scheme = descriptor.quantization().unwrap();
    let at = match *scheme {
        Quantization::PerTensorAffine { scale, .. } => return scale.into(),
        Quantization::PerChannelAffine { axis, .. } => index[axis as usize],
        Quantization::PerBlockAffine { axis, block_size, .. }
        | Quantization::Nf4 { axis, block_size, .. }
        | Quantization::Mxfp { axis, block_size, .. } => {
            model::block_index(descriptor.shape(), index, axis as usize, block_size.into())
        }
        Quantization::Private { .. } => unreachable!("private schemes are never written"),
    } as usize;
    let scales = &tensor.buffers()[1];
    match scheme {
        Quantization::Mxfp { .. } => model::value(Float8E8M0, scales[at].into()).real(),
        _ => f32::from_le_bytes(scales.as_chunks::<4>().0[at]).into(),
    }
}

fn check_quantization(rng: &mut SmallRng, (text, gap, top): (&str, f64, f64), shape: &[u64]) {
    let indices = model::indices(shape);
    // Rows differ in size, so that a scale from the wrong place shows.
    let draw = |index: &Vec<u64>| rng.random_range(-1.0..1f32) / (1 + index[0] % 5) as f32;
    let values: Vec<f32> = indices.iter().map(draw).collect();
    for axis in 0..shape.len() as u32 {
        let spec = QuantizeSpec { axis: Some(axis), ..text.parse::<QuantizeSpec>().unwrap() };
        let (tensor, stored, loss) =
            encode(Encoding::Quantize(spec), shape, values[..].into()).unwrap();
        let mut worst = 0f64;
        for ((index, stored), &given) in indices.iter().zip(stored).zip(&values) {
            let (error, scale) =
                ((stored.real() - f64::from(given)).abs(), scale_at(&tensor, index));
            let tight = error <= 0.505 * gap * scale && scale * top <= 1.001;
            assert!(tight, "{spec:?} at {index:?}: error {error}, scale {scale}");
            worst = worst.max(error);
        }
        assert_eq!(loss.max(), worst, "{spec:?}");
    }
}

#[test]
fn quantized_values_are_within_half_a_step() {
    let rng = &mut SmallRng::seed_from_u64(7);
    for spec in SPECS {
        check_quantization(rng, spec, &[32, 48]);
        check_quantization(rng, spec, &[32, 192]);
        if spec.0.parse::<QuantizeSpec>().unwrap().scheme != Scheme::Mxfp {
            check_quantization(rng, spec, &[9, 19, 11]);
            check_quantization(rng, spec, &[0, 9]);
        }
    }
    // This shape takes more than one slab.
    SPECS[..3].iter().for_each(|&spec| check_quantization(rng, spec, &[331, 101]));
}

fn quantize(text: &str, values: &[f32]) -> Result<Loss> {
    let encoding = Encoding::Quantize(text.parse()?);
    Ok(encode(encoding, &[1, values.len() as u64], values.into())?.2)
}

#[test]
fn zeros_quantize_exactly() {
    for (text, ..) in SPECS {
        assert_eq!(quantize(text, &[0.0; 32]).unwrap().max(), 0.0, "{text}");
    }
}

rejections! {
    quantized_nan: quantize("int8", &[1.0, f32::NAN]) => "cannot hold";
    unknown_request: quantize("int3", &[1.0]) => "unknown quantization";
    block_of_zero: quantize("int4:block=0", &[1.0; 4]) => "cannot split";
    partial_mxfp_block: quantize("mxfp8", &[1.0; 24]) => "cannot split";
}
