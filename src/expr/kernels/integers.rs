//! Integer arithmetic that fails rather than wraps.

use arrow::array::{Array, ArrayRef, AsArray, Datum, PrimitiveArray, downcast_integer};
use arrow::compute::kernels::numeric;
use arrow::datatypes::{ArrowNativeType, ArrowNativeTypeOp, ArrowPrimitiveType};
use arrow::error::ArrowError;
use datafusion::common::{Result, internal_err};
use datafusion::logical_expr::ColumnarValue;
use datafusion::physical_expr_common::datum::apply;
use std::ops::Shr;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    ShiftLeft,
    ShiftRight,
}

pub(crate) fn evaluate(
    operation: Arithmetic,
    left: &ColumnarValue,
    right: &ColumnarValue,
) -> Result<ColumnarValue> {
    match operation {
        Arithmetic::Add => apply(left, right, numeric::add),
        Arithmetic::Subtract => apply(left, right, numeric::sub),
        Arithmetic::Multiply => apply(left, right, numeric::mul),
        Arithmetic::ShiftLeft | Arithmetic::ShiftRight => {
            macro_rules! shift {
                ($integer:ty) => {
                    match operation {
                        Arithmetic::ShiftLeft => apply(left, right, shift_left::<$integer>),
                        _ => apply(left, right, shift_right::<$integer>),
                    }
                };
            }
            downcast_integer! {
                left.data_type() => (shift),
                other => internal_err!("{other} cannot be shifted"),
            }
        }
    }
}

/// Multiplies by a power of two, so that no bit is lost.
fn shift_left<T: ArrowPrimitiveType>(
    values: &dyn Datum,
    bits: &dyn Datum,
) -> Result<ArrayRef, ArrowError> {
    let (bits, is_scalar) = bits.get();
    let two = T::Native::usize_as(2);
    let power = |bits: T::Native| {
        let exponent = bits.to_usize().and_then(|bits| u32::try_from(bits).ok());
        two.pow_checked(exponent.ok_or_else(|| {
            ArrowError::ArithmeticOverflow(format!("cannot shift left by {bits:?}"))
        })?)
    };
    let factors: PrimitiveArray<T> = bits.as_primitive::<T>().try_unary(power)?;
    if is_scalar {
        return numeric::mul(values, &arrow::array::Scalar::new(factors));
    }
    numeric::mul(values, &(Arc::new(factors) as Arc<dyn Array>))
}

/// A count that is negative, or not below the type's width, leaves nothing.
fn shift_right<T: ArrowPrimitiveType<Native: Shr<usize, Output = T::Native>>>(
    values: &dyn Datum,
    bits: &dyn Datum,
) -> Result<ArrayRef, ArrowError> {
    let item = |operand: &dyn Datum, row| {
        let (array, is_scalar) = operand.get();
        let row = if is_scalar { 0 } else { row };
        array.is_valid(row).then(|| array.as_primitive::<T>().value(row))
    };
    let shifted = |row| {
        let value = item(values, row)?;
        let bits = item(bits, row)?.to_usize().filter(|bits| *bits < 8 * size_of::<T::Native>());
        Some(bits.map_or(T::Native::ZERO, |bits| value >> bits))
    };
    let rows = if values.get().1 { bits.get().0.len() } else { values.get().0.len() };
    Ok(Arc::new((0..rows).map(shifted).collect::<PrimitiveArray<T>>()))
}
