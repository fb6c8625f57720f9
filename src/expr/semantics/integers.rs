//! Integer arithmetic that fails where DataFusion's would wrap.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Datum, PrimitiveArray, downcast_integer};
use arrow::compute::kernels::numeric;
use arrow::datatypes::{ArrowNativeType, ArrowNativeTypeOp, ArrowPrimitiveType};
use arrow::error::ArrowError;
use datafusion::common::{DFSchema, Result, ScalarValue, internal_err};
use datafusion::logical_expr::{BinaryExpr, ColumnarValue, Expr, ExprSchemable, Operator, lit};
use datafusion::physical_expr_common::datum::apply;

use super::internal::Internal;
use super::type_of;
use crate::mapping::tensor_type::value_type_of;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    ShiftLeft,
}

pub(super) fn checked(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let is_integer = |operand: &Expr| value_type_of(&type_of(operand, schema)).is_integer();
    match expr {
        Expr::Negative(operand) if is_integer(&operand) => {
            let zero = lit(ScalarValue::new_zero(&type_of(&operand, schema))?);
            Ok(Internal::Checked(Arithmetic::Subtract).call(vec![zero, *operand]))
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let operation = match op {
                Operator::Plus => Some(Arithmetic::Add),
                Operator::Minus => Some(Arithmetic::Subtract),
                Operator::Multiply => Some(Arithmetic::Multiply),
                Operator::BitwiseShiftLeft => Some(Arithmetic::ShiftLeft),
                _ => None,
            };
            let Some(operation) = operation.filter(|_| is_integer(&right) && is_integer(&left))
            else {
                return Ok(Expr::BinaryExpr(BinaryExpr { left, op, right }));
            };
            let plain = value_type_of(&type_of(&right, schema)).clone();
            let function = Internal::Checked(operation);
            // A chain becomes one call, since planning nested calls takes cubic time.
            let mut operands = match left.cast_to(&plain, schema)? {
                Expr::ScalarFunction(call) if Internal::of(&call.func) == Some(function) => {
                    call.args
                }
                left => vec![left],
            };
            operands.push(right.cast_to(&plain, schema)?);
            Ok(function.call(operands))
        }
        other => Ok(other),
    }
}

pub(super) fn evaluate(
    operation: Arithmetic,
    left: &ColumnarValue,
    right: &ColumnarValue,
) -> Result<ColumnarValue> {
    match operation {
        Arithmetic::Add => apply(left, right, numeric::add),
        Arithmetic::Subtract => apply(left, right, numeric::sub),
        Arithmetic::Multiply => apply(left, right, numeric::mul),
        Arithmetic::ShiftLeft => {
            macro_rules! shift {
                ($integer:ty) => {
                    apply(left, right, shift_left::<$integer>)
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
