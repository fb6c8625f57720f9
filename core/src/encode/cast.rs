use crate::error::unsupported;
use crate::kernels::vectorized;
use crate::values::codes::widen;
use crate::values::minifloat::{Minifloat, encode_float128};
use crate::values::typed::{Value, with_type};
use crate::values::{ValueBuffer, ValueType, Values};
use crate::{ElementType, Error, Result};

/// The values as they read after being stored as `target`.
///
/// Floats round to nearest and fractions of integers are dropped, as in NumPy. A value out of
/// range is an [`Error::Unrepresentable`].
pub fn cast(values: Values, target: ElementType) -> Result<ValueBuffer> {
    // Pieces keep the intermediate forms in the cache.
    const PIECE: usize = 4096;
    let value_type = check_target(target)?;
    let mut result = ValueBuffer::zeroed(value_type, values.len());
    if widen_exactly(values, target, &mut result) {
        return Ok(result);
    }
    for (out, start) in
        result.bytes_mut().chunks_mut(PIECE * value_type.width()).zip((0..).step_by(PIECE))
    {
        widen(
            target,
            &to_codes(values.slice(start..values.len().min(start + PIECE)), target, start as u64)?,
            out,
        );
    }
    Ok(result)
}

/// The commonest casts lose nothing, so they need no checks. Says whether this was one.
fn widen_exactly(values: Values, target: ElementType, out: &mut ValueBuffer) -> bool {
    with_type!(values.value_type(), T => match target {
        ElementType::Float32 if T::FITS_F32 => {
            vectorized!(out.typed_mut().iter_mut().zip(values.typed::<T>()).for_each(#[inline(always)] |(out, &value)| *out = Value::to_f32(value)));
        }
        ElementType::Float64 if size_of::<T>() <= 4 => {
            vectorized!(out.typed_mut().iter_mut().zip(values.typed::<T>()).for_each(#[inline(always)] |(out, &value)| *out = Value::to_f64(value)));
        }
        _ => return false,
    });
    true
}

pub(super) fn check_target(target: ElementType) -> Result<ValueType> {
    let real = !target.is_complex() && target != ElementType::Float8E8M0;
    target
        .value_type()
        .filter(|_| real)
        .ok_or_else(|| unsupported!("values cannot be cast to {target}"))
}

pub(super) fn read_back(codes: &[u8], storage: ElementType, value_type: ValueType) -> ValueBuffer {
    let mut values = ValueBuffer::zeroed(value_type, codes.len() / storage.code_width());
    widen(storage, codes, values.bytes_mut());
    values
}

/// Unpacked codes for `values`, the first of which is element `start` of its tensor.
pub(super) fn to_codes(values: Values, target: ElementType, start: u64) -> Result<Vec<u8>> {
    let value_type = check_target(target)?;
    let mut reals = values.to_f64();
    let mut residues = Vec::new();
    if matches!(values.value_type(), ValueType::I64 | ValueType::U64) && target.is_float() {
        residues = with_type!(values.value_type(), T => {
            values.typed::<T>().iter().zip(&reals).map(|(exact, &real)| exact.to_i128() - real as i128).collect()
        });
    }
    // Large integers were rounded once already. Rounding them to odd instead makes the second
    // rounding, to fewer bits, give what a single one would.
    for (real, &residue) in reals.iter_mut().zip(&residues).filter(|(_, residue)| **residue != 0) {
        if target.bits() < 64 && real.to_bits() % 2 == 0 {
            *real = if residue > 0 { real.next_up() } else { real.next_down() };
        }
    }
    if let Some((min, max)) = target.integer_range() {
        let mut codes = ValueBuffer::zeroed(value_type, reals.len());
        let integers: Vec<i128> = with_type!(values.value_type(), T => values.typed::<T>().iter().map(|value| value.to_i128()).collect());
        check(&reals, start, target, |at| {
            reals[at].is_finite() && (min..=max).contains(&integers[at])
        })?;
        with_type!(value_type, T => for (code, &integer) in codes.typed_mut::<T>().iter_mut().zip(&integers) {
            *code = T::from_i128(integer);
        });
        return Ok(codes.as_ref().to_vec());
    }
    if let Some(format) = Minifloat::of(target) {
        check(
            &reals,
            start,
            target,
            #[inline(always)]
            |at| format.holds(reals[at]),
        )?;
        return Ok(match target.bits() {
            16 => map(
                &reals,
                #[inline(always)]
                |value| (format.encode(value) as u16).to_le_bytes(),
            ),
            _ => map(
                &reals,
                #[inline(always)]
                |value| [format.encode(value) as u8],
            ),
        });
    }
    Ok(match target {
        ElementType::Bool => {
            check(&reals, start, target, |at| !reals[at].is_nan())?;
            map(&reals, |value| [u8::from(value != 0.0)])
        }
        ElementType::Float32 => {
            check(&reals, start, target, |at| {
                (reals[at] as f32).is_finite() == reals[at].is_finite()
            })?;
            map(&reals, |value| (value as f32).to_le_bytes())
        }
        ElementType::Float128 => {
            check(&reals, start, target, |at| {
                residues.get(at).is_none_or(|&residue| residue == 0)
            })?;
            map(&reals, |value| encode_float128(value).to_le_bytes())
        }
        _ => map(&reals, f64::to_le_bytes),
    })
}

fn map<const WIDTH: usize>(values: &[f64], encode: impl Fn(f64) -> [u8; WIDTH]) -> Vec<u8> {
    let mut codes = vec![[0; WIDTH]; values.len()];
    vectorized!(for (code, &value) in codes.iter_mut().zip(values) {
        *code = encode(value);
    });
    codes.into_flattened()
}

/// Fails with the first of `values` at whose index `holds` is false.
pub(super) fn check(
    values: &[f64],
    start: u64,
    target: ElementType,
    holds: impl Fn(usize) -> bool,
) -> Result<()> {
    // A pass without an early exit vectorizes.
    let mut all = true;
    vectorized!(for at in 0..values.len() {
        all &= holds(at);
    });
    match (0..values.len()).take_while(|_| !all).find(|&at| !holds(at)) {
        Some(at) => {
            Err(Error::Unrepresentable { element: start + at as u64, value: values[at], target })
        }
        None => Ok(()),
    }
}
