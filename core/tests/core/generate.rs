//! Random valid tensors, each with the values that the model gives it.

use std::collections::HashMap;

use half::{bf16, f16};
use hry_core::ElementType::{self, *};
use hry_core::descriptor::{MemberRole, ShardDescriptor, TensorDescriptor};
use hry_core::encode::Scheme;
use hry_core::layout::{Composition, LayoutDescriptor as Layout};
use hry_core::quantization::Quantization;
use hry_core::{BufferHandle, Result, Tensor};
use rand::prelude::*;

use crate::model::{self, Number, indices, offset, zip_with};
use crate::placement::{Placement, dense, paged, sparse};
use crate::shape_of;

pub type Owned = Tensor<Vec<u8>>;

/// A storage type, the name of a layout, and a scheme.
pub type Form = (ElementType, &'static str, Option<Scheme>);

/// The first five fit any shape, and the next two any matrix.
#[rustfmt::skip]
pub const LAYOUTS: [&str; 11] = [
    "row_major", "column_major", "strided", "tiled", "coo", "csr", "csc", "csf", "morton",
    "hilbert", "block_paged",
];

pub struct Case {
    pub tensor: Owned,
    pub values: Vec<Number>,
    offsets: Vec<Option<i64>>,
}

pub fn pick<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(rng).unwrap()
}

/// Every valid combination of a layout with a type and a scheme.
pub fn forms(layout: &'static str) -> Vec<Form> {
    let integers = [Int2, Uint2, Int4, Uint4, Int8, Uint8, Int16, Uint16, Int32, Uint32];
    let narrow = [Float8E4M3, Float8E5M2, Float4E2M1, Float6E2M3, Float6E3M2, Int8, Int4];
    let table: [(_, &[ElementType]); 6] = [
        (None, &ElementType::ALL),
        (Some(Scheme::PerTensor), &integers),
        (Some(Scheme::PerChannel), &integers),
        (Some(Scheme::PerBlock), &integers[..6]),
        (Some(Scheme::Nf4), &[Uint4]),
        (Some(Scheme::Mxfp), &narrow),
    ];
    let valid = table.into_iter().take(if layout == "block_paged" { 4 } else { 6 });
    valid.flat_map(|(scheme, types)| types.iter().map(move |&ty| (ty, layout, scheme))).collect()
}

/// One small tensor of every form, then some composites.
pub fn assortment(rng: &mut SmallRng) -> Vec<Case> {
    let all = LAYOUTS.into_iter().flat_map(forms);
    let mut cases: Vec<_> = all.map(|form| any_shape(rng, form, false)).collect();
    for ty in [Float16, BFloat16, Float32, Float64, Complex64, Int16, Uint64].repeat(20) {
        let shape: Vec<u64> =
            (0..rng.random_range(1..=3)).map(|_| rng.random_range(2..8)).collect();
        cases.push(composite(rng, ty, &shape, 3));
    }
    cases
}

/// A large tensor has more elements than are decoded at a time.
pub fn any_shape(rng: &mut SmallRng, form: Form, large: bool) -> Case {
    let (_, layout, scheme) = form;
    let rank: usize = match layout {
        "csr" | "csc" => 2,
        "csf" => rng.random_range(3..=4),
        "block_paged" => 3,
        _ => rng.random_range(1..=3),
    };
    let mut shape: Vec<u64> = (0..rank).map(|_| rng.random_range(1..=4)).collect();
    let long = if layout == "block_paged" { 0 } else { rng.random_range(0..rank) };
    shape[long] =
        if scheme == Some(Scheme::Mxfp) { pick(rng, &[16, 32]) } else { rng.random_range(8..20) };
    let elements: u64 = shape.iter().product();
    match (layout, large) {
        ("hilbert", true) => shape = vec![128; 2],
        ("hilbert", _) if matches!(scheme, Some(Scheme::Nf4 | Scheme::Mxfp)) => shape = vec![16; 2],
        ("hilbert", _) => shape = vec![pick(rng, &[2, 4]); rank + 1],
        ("morton", true) => shape = vec![67, 80],
        (_, true) => shape[long] *= 4500u64.div_ceil(elements),
        _ => {}
    }
    leaf(rng, form, &shape)
}

pub fn leaf(rng: &mut SmallRng, (ty, name, scheme): Form, shape: &[u64]) -> Case {
    let (axis, block) = split(rng, name, scheme, shape);
    let all = indices(shape);
    let Placement { layout, offsets, span, tables } = match name {
        "coo" | "csr" | "csc" | "csf" => sparse(rng, name, shape),
        "block_paged" => paged(rng, shape, block),
        _ => dense(rng, name, shape, axis, block),
    };
    let bits = i64::from(ty.bits());
    let slack: u64 = if tables.is_empty() { rng.random_range(0..4) } else { 0 };
    let origin = ((-span.start * bits) as u64).div_ceil(8) + slack;
    let mut data = vec![0u8; (origin + ((span.end * bits) as u64).div_ceil(8)) as usize];
    // Only codes that are not zero show whether partial blocks are padded.
    let least = u128::from(name.ends_with("major") && !shape[axis].is_multiple_of(block));
    let mut codes = HashMap::new();
    for &at in offsets.iter().flatten() {
        let code = *codes.entry(at).or_insert_with(|| random_code(rng, ty).max(least));
        put(&mut data, (origin as i64 * 8 + at * bits) as usize, bits as usize, code);
    }
    let mut buffers = [vec![data], tables].concat();

    let parameter = |index: &[u64], at: i64| match scheme {
        Some(Scheme::PerTensor) | None => 0,
        Some(Scheme::PerChannel) => index[axis],
        _ if name == "block_paged" => at as u64 / (shape[1] * shape[2]),
        _ => model::block_index(shape, index, axis, block),
    };
    let count = all.last().map_or(shape[axis].max(1), |last| parameter(last, span.end - 1) + 1);
    let quantized =
        scheme.map(|scheme| quantize(rng, scheme, ty, (axis, block), count, &mut buffers));
    let element = |(index, at): (&Vec<u64>, &Option<i64>)| match (*at, &quantized) {
        (None, None) if ty != Float8E8M0 => model::parts(ty, 0),
        (None, _) => vec![Number::Real(0.0)],
        (Some(at), None) => model::parts(ty, codes[&at]),
        (Some(at), Some((_, parameters))) => {
            let (scale, zero_point) = parameters[parameter(index, at) as usize];
            let level = match model::value(ty, codes[&at]) {
                Number::Int(code) if scheme == Some(Scheme::Nf4) => {
                    model::NF4[code as usize] as f32
                }
                Number::Int(code) => (code - i128::from(zero_point)) as f32,
                Number::Real(real) => real as f32,
            };
            vec![Number::Real((scale * level).into())]
        }
    };
    let values = all.iter().zip(&offsets).flat_map(element).collect();
    let handles = buffers.iter().map(|bytes| BufferHandle::host(bytes.len() as u64)).collect();
    let (shape, section) = (shape_of(shape), quantized.map(|(section, _)| section));
    let descriptor =
        TensorDescriptor::new(1, 0, ty, shape, origin, layout, handles, section, None, None, None);
    Case { tensor: Tensor::new(descriptor.unwrap(), buffers).unwrap(), values, offsets }
}

fn random_code(rng: &mut SmallRng, ty: ElementType) -> u128 {
    let code = rng.random::<u128>() >> (128 - ty.bits());
    match ty {
        // Nearly every other exponent is zero or infinity in 64 bits.
        Float128 => (code & !(0x7FFF << 112)) | (rng.random_range(15_500..17_300u128) << 112),
        _ => code,
    }
}

fn put(data: &mut [u8], start: usize, bits: usize, code: u128) {
    if bits >= 8 {
        data[start / 8..][..bits / 8].copy_from_slice(&code.to_le_bytes()[..bits / 8]);
    } else {
        for (bit, at) in (start..start + bits).enumerate() {
            data[at / 8] |= (((code >> bit) & 1) as u8) << (at % 8);
        }
    }
}

/// An axis and a block size that the scheme allows. The size is 1 if it has no blocks.
fn split(rng: &mut SmallRng, layout: &str, scheme: Option<Scheme>, shape: &[u64]) -> (usize, u64) {
    let allowed = |&(axis, block): &(usize, u64)| match scheme {
        Some(Scheme::Mxfp) => block >= 16 && shape[axis].is_multiple_of(block),
        Some(Scheme::Nf4) => (8..=shape[axis]).contains(&block),
        Some(Scheme::PerBlock) => {
            (2..=shape[axis]).contains(&block) && (layout != "block_paged" || axis == 0)
        }
        _ => block == 1 && (layout != "block_paged" || axis != 0),
    };
    let all = (0..shape.len()).flat_map(|axis| [1u64, 2, 4, 8, 16, 32].map(|block| (axis, block)));
    all.filter(allowed).choose(rng).unwrap()
}

/// Appends the scheme's buffers, and gives its section with each scale and zero point.
fn quantize(
    rng: &mut SmallRng,
    scheme: Scheme,
    ty: ElementType,
    (axis, block): (usize, u64),
    count: u64,
    buffers: &mut Vec<Vec<u8>>,
) -> (Quantization, Vec<(f32, i32)>) {
    let scale_type = match scheme {
        Scheme::PerBlock => pick(rng, &[Float16, BFloat16, Float32]),
        Scheme::Mxfp => Float8E8M0,
        _ => Float32,
    };
    let affine = !matches!(scheme, Scheme::Nf4 | Scheme::Mxfp);
    let asymmetric = affine && rng.random_bool(0.6);
    let (mut scales, mut parameters) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let sign = if affine { pick(rng, &[1f32, -1.0]) } else { 1.0 };
        let scale = sign * rng.random_range(0.01..4f32);
        let code: u32 = match scale_type {
            Float16 => f16::from_f32(scale).to_bits().into(),
            BFloat16 => bf16::from_f32(scale).to_bits().into(),
            Float32 => scale.to_bits(),
            _ => rng.random_range(1..=254),
        };
        scales.extend_from_slice(&code.to_le_bytes()[..scale_type.bits() as usize / 8]);
        let zero_point =
            if asymmetric { model::value(ty, random_code(rng, ty)).real() } else { 0.0 };
        parameters.push((model::value(scale_type, code.into()).real() as f32, zero_point as i32));
    }
    let (axis, block_size, scale_buffer) = (axis as u32, block as u32, buffers.len() as u32);
    let zero_point_buffer = asymmetric.then(|| scale_buffer + pick(rng, &[0u32, 1, 1]));
    if scheme != Scheme::PerTensor {
        buffers.push(scales);
        if let Some(buffer) = zero_point_buffer {
            buffers.resize(buffer as usize + 1, Vec::new());
            buffers[buffer as usize]
                .extend(parameters.iter().flat_map(|pair| pair.1.to_le_bytes()));
        }
    }
    let (scale, zero_point) = parameters[0];
    let section = match scheme {
        Scheme::PerTensor => Quantization::PerTensorAffine { scale, zero_point },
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
    (section, parameters)
}

/// A composite of up to `depth` levels, with members in mixed layouts, some quantized or empty.
pub fn composite(rng: &mut SmallRng, ty: ElementType, shape: &[u64], depth: u32) -> Case {
    use Composition::*;
    let rule = pick(rng, &[Partition, Partition, OverlayReplace, OverlayAdd]);
    let mut boxes = vec![(vec![0u64; shape.len()], shape.to_vec())];
    for _ in 0..3 {
        let (parent, axis) = (rng.random_range(0..boxes.len()), rng.random_range(0..shape.len()));
        let (mut start, mut size) = boxes[parent].clone();
        let cut = rng.random_range(0..=size[axis]);
        start[axis] += cut;
        size[axis] -= cut;
        if rule == Partition {
            boxes[parent].1[axis] = cut;
        }
        boxes.push((start, size));
    }
    let (elements, lanes) = (shape.iter().product::<u64>() as usize, model::parts(ty, 0).len());
    let (mut values, mut members) = (vec![Number::Int(0); elements * lanes], Vec::new());
    for (position, (start, size)) in boxes.into_iter().enumerate() {
        let case = if rule == Partition && depth > 1 && rng.random_bool(0.4) {
            composite(rng, ty, &size, depth - 1)
        } else {
            let layout = pick(rng, &LAYOUTS[..if shape.len() == 2 { 7 } else { 5 }]);
            let form = match ty.is_float() && rng.random_bool(0.3) {
                true => (Int8, layout, Some(pick(rng, &[Scheme::PerTensor, Scheme::PerChannel]))),
                false => (ty, layout, None),
            };
            leaf(rng, form, &size)
        };
        let corrects = rule != Partition && position > 0;
        for (local, index) in indices(&size).iter().enumerate() {
            if corrects && case.offsets[local].is_none() {
                continue;
            }
            let at = offset(&Layout::RowMajor, shape, &zip_with(index, &start, |a, b| a + b));
            let targets = &mut values[at as usize * lanes..][..lanes];
            for (target, &term) in targets.iter_mut().zip(&case.values[local * lanes..]) {
                let term = model::convert(ty, term);
                *target = if corrects && rule == OverlayAdd {
                    model::add(ty, *target, term)
                } else {
                    term
                };
            }
        }
        let role = if corrects { MemberRole::Correction } else { MemberRole::Base };
        members.push(member(&case.tensor, shape, &start, (rule != Partition).then_some(role)));
    }
    let tensor = head(ty, shape, rule, members).unwrap();
    Case { tensor, values, offsets: vec![Some(0); elements] }
}

pub fn head(
    ty: ElementType,
    shape: &[u64],
    rule: Composition,
    members: Vec<Owned>,
) -> Result<Owned> {
    let layout = Layout::Composite { rule, member_count: members.len() as u32 };
    Tensor::composite(TensorDescriptor::host(ty, shape_of(shape), layout, &[], None)?, members)
}

/// `tensor` as a shard of `parent`.
pub fn member(tensor: &Owned, parent: &[u64], start: &[u64], role: Option<MemberRole>) -> Owned {
    let shard = ShardDescriptor { parent_shape: parent.to_vec(), offset: start.to_vec() };
    let mut descriptor = tensor.descriptor().clone().with_shard(Some(shard)).unwrap();
    if let Some(role) = role {
        descriptor = descriptor.with_role(role).unwrap();
    }
    match tensor.members() {
        [] => Tensor::new(descriptor, tensor.buffers().to_vec()).unwrap(),
        members => Tensor::composite(descriptor, members.to_vec()).unwrap(),
    }
}
