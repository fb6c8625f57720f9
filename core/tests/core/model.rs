//! The specification's formulas, one element at a time, sharing no arithmetic with the crate.

use half::{bf16, f16};
use hry_core::ElementType::{self, *};
use hry_core::layout::{LayoutDescriptor, Tiling};
use hry_core::values::Values;

#[rustfmt::skip]
pub const NF4: [f64; 16] = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
];

/// Every value fits one of these exactly. Reals are equal if their bits are, or both are NaN.
#[derive(Clone, Copy, Debug)]
pub enum Number {
    Int(i128),
    Real(f64),
}

use Number::{Int, Real};

impl PartialEq for Number {
    fn eq(&self, other: &Self) -> bool {
        match (*self, *other) {
            (Int(a), Int(b)) => a == b,
            (Real(a), Real(b)) => a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan()),
            _ => false,
        }
    }
}

impl Number {
    pub fn real(self) -> f64 {
        match self {
            Int(value) => value as f64,
            Real(value) => value,
        }
    }
}

/// What a code of a real type means.
pub fn value(ty: ElementType, code: u128) -> Number {
    let float = |exponent_bits: u32, fraction_bits: u32| {
        let exponent = ((code >> fraction_bits) % (1 << exponent_bits)) as i32;
        let (one, top) = (1u128 << fraction_bits, (1i32 << exponent_bits) - 1);
        let magnitude = match (ty, code % one) {
            (Float16 | BFloat16 | Float8E5M2, 0) if exponent == top => f64::INFINITY,
            (Float16 | BFloat16 | Float8E5M2, _) | (Float8E4M3, 7) if exponent == top => f64::NAN,
            (_, fraction) => {
                let significand = if exponent == 0 { fraction } else { one + fraction };
                significand as f64 / one as f64 * 2f64.powi(exponent.max(1) - top / 2)
            }
        };
        Real(if code >> (exponent_bits + fraction_bits) == 1 { -magnitude } else { magnitude })
    };
    match ty {
        Float16 => float(5, 10),
        BFloat16 => float(8, 7),
        Float32 => Real(f32::from_bits(code as u32).into()),
        Float64 => Real(f64::from_bits(code as u64)),
        Float128 => float(15, 112),
        Float8E4M3 => float(4, 3),
        Float8E5M2 => float(5, 2),
        Float8E8M0 => Real(if code == 255 { f64::NAN } else { 2f64.powi(code as i32 - 127) }),
        Float4E2M1 => float(2, 1),
        Float6E2M3 => float(2, 3),
        Float6E3M2 => float(3, 2),
        Int2 | Int4 | Int8 | Int16 | Int32 | Int64 => {
            Int(((code as i128) << (128 - ty.bits())) >> (128 - ty.bits()))
        }
        _ => Int((code % (1 << ty.bits())) as i128),
    }
}

/// What a code of any type means: one number, or a real and an imaginary part.
pub fn parts(ty: ElementType, code: u128) -> Vec<Number> {
    match ty {
        Complex64 => vec![value(Float32, code), value(Float32, code >> 32)],
        Complex128 => vec![value(Float64, code), value(Float64, code >> 64)],
        _ => vec![value(ty, code)],
    }
}

/// The nearest value of a type of 16 bits or more. Integers wrap.
pub fn convert(ty: ElementType, number: Number) -> Number {
    match (ty, number) {
        (_, Int(integer)) => value(ty, integer as u128),
        (Float16, Real(real)) => Real(f16::from_f32(real as f32).to_f64()),
        (BFloat16, Real(real)) => Real(bf16::from_f32(real as f32).to_f64()),
        (Float32 | Complex64, Real(real)) => Real((real as f32).into()),
        _ => number,
    }
}

pub fn add(ty: ElementType, left: Number, right: Number) -> Number {
    match (left, right) {
        (Int(left), Int(right)) => convert(ty, Int(left + right)),
        _ => convert(ty, Real(left.real() + right.real())),
    }
}

pub fn numbers(values: Values) -> Vec<Number> {
    let ty = values.value_type();
    let number = |bytes: &[u8]| {
        let mut code = [0; 16];
        code[..bytes.len()].copy_from_slice(bytes);
        value(ty.element_type(), u128::from_le_bytes(code))
    };
    values.bytes().chunks(ty.width()).map(number).collect()
}

/// Reports the first difference rather than two long lists.
#[track_caller]
pub fn assert_same(found: Values, expected: &[Number], context: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len(), "{context:?}");
    for (at, (found, expected)) in numbers(found).iter().zip(expected).enumerate() {
        assert_eq!(found, expected, "value {at} of {context:?}");
    }
}

/// Every index of `shape`, in row-major order.
pub fn indices(shape: &[u64]) -> Vec<Vec<u64>> {
    shape.iter().fold(vec![vec![]], |prefixes: Vec<Vec<u64>>, &size| {
        let longer = |prefix: Vec<u64>| (0..size).map(move |at| [&prefix[..], &[at]].concat());
        prefixes.into_iter().flat_map(longer).collect()
    })
}

pub fn zip_with(left: &[u64], right: &[u64], combine: fn(u64, u64) -> u64) -> Vec<u64> {
    left.iter().zip(right).map(|(&left, &right)| combine(left, right)).collect()
}

/// Where a dense layout puts an element.
pub fn offset(layout: &LayoutDescriptor, shape: &[u64], index: &[u64]) -> i64 {
    let axes = 0..shape.len();
    let step = |flat: i64, axis: usize| flat * shape[axis] as i64 + index[axis] as i64;
    match layout {
        LayoutDescriptor::RowMajor => axes.fold(0, step),
        LayoutDescriptor::ColumnMajor => axes.rev().fold(0, step),
        LayoutDescriptor::Strided { strides } => axes.map(|k| strides[k] * index[k] as i64).sum(),
        LayoutDescriptor::Tiled(Tiling { tile_shape: tile, outer, inner }) => {
            let grid = zip_with(shape, tile, u64::div_ceil);
            let number = offset(outer, &grid, &zip_with(index, tile, |at, size| at / size));
            let within = offset(inner, tile, &zip_with(index, tile, |at, size| at % size));
            number * tile.iter().product::<u64>() as i64 + within
        }
        LayoutDescriptor::Morton { bits } => interleave(index, bits[0]),
        LayoutDescriptor::Hilbert { order } => hilbert(index.to_vec(), *order),
        _ => unreachable!("{layout:?} is not dense"),
    }
}

fn interleave(index: &[u64], bits: u32) -> i64 {
    let rank = index.len();
    (0..bits as usize * rank)
        .map(|bit| (((index[bit % rank] >> (bit / rank)) & 1) << bit) as i64)
        .sum()
}

fn hilbert(mut x: Vec<u64>, order: u32) -> i64 {
    let (rank, levels) = (x.len(), (1..order).rev().map(|level| 1u64 << level));
    for (q, i) in levels.clone().flat_map(|q| (0..rank).map(move |i| (q, i))) {
        if x[i] & q != 0 {
            x[0] ^= q - 1;
        } else {
            let t = (x[0] ^ x[i]) & (q - 1);
            x[0] ^= t;
            x[i] ^= t;
        }
    }
    for i in 1..rank {
        x[i] ^= x[i - 1];
    }
    let t = levels.filter(|&q| x[rank - 1] & q != 0).fold(0, |t, q| t ^ (q - 1));
    interleave(&x.iter().rev().map(|&at| at ^ t).collect::<Vec<_>>(), order)
}

/// Which block along `axis` an element is in, counted over the whole tensor.
pub fn block_index(shape: &[u64], index: &[u64], axis: usize, block: u64) -> u64 {
    let outer = (0..shape.len()).filter(|&k| k != axis).fold(0, |at, k| at * shape[k] + index[k]);
    outer * shape[axis].div_ceil(block) + index[axis] / block
}
