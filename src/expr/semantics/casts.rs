//! Which casts DataFusion may reason through.
//!
//! It moves a cast from a column to the literal that it is compared with, and takes a cast of a
//! sorted column for sorted. Both are right only if the cast keeps order and never fails:
//! `CAST(price AS INT) = 1` is not `price = 1.00`, and times of day do not ascend with their days.

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, Operator, TryCast, cast};

use super::internal::Internal;
use super::time::is_utc;
use super::type_of;
use crate::mapping::tensor_type::value_type_of;
use crate::mapping::values::fixes_list_size;

/// The digits before and after the point that an exact number may need.
fn digits(data_type: &DataType) -> Option<(i16, i16)> {
    use DataType::*;
    match *data_type {
        Int8 | UInt8 => Some((3, 0)),
        Int16 | UInt16 => Some((5, 0)),
        Int32 | UInt32 => Some((10, 0)),
        Int64 => Some((19, 0)),
        UInt64 => Some((20, 0)),
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale) => {
            Some((i16::from(precision) - i16::from(scale), scale.into()))
        }
        _ => None,
    }
}

/// Whether the cast never fails, and never puts two values in the opposite order.
pub(crate) fn is_monotonic(from: &DataType, to: &DataType) -> bool {
    use DataType::*;
    let (from, to) = (value_type_of(from), value_type_of(to));
    match (from, to) {
        _ if from == to => true,
        _ if from.is_string() => to.is_string(),
        _ if from.is_integer() && to.is_integer() => {
            let keeps_sign = from.is_unsigned_integer() || to.is_signed_integer();
            keeps_sign && from.primitive_width() < to.primitive_width()
        }
        _ if to.is_decimal() => {
            digits(from).zip(digits(to)).is_some_and(|(from, to)| from.0 <= to.0 && from.1 <= to.1)
        }
        (Null, _) | (Date32, Date64) | (Timestamp(_, None), Date32) => true,
        (Boolean, _) => to.is_integer() || to.is_floating(),
        (_, Float32 | Float64) => from.is_numeric(),
        (Timestamp(unit, zone), Timestamp(coarser, new_zone)) => {
            let keeps_instant = zone.is_some() || new_zone.as_deref().is_none_or(is_utc);
            keeps_instant && coarser <= unit
        }
        _ => false,
    }
}

pub(super) fn rebase_lists(expr: &mut Expr, schema: &DFSchema) {
    if let Expr::Cast(Cast { expr: operand, field })
    | Expr::TryCast(TryCast { expr: operand, field }) = expr
        && fixes_list_size(&type_of(operand, schema), field.data_type())
    {
        Internal::Rebased.wrap(operand);
    }
}

/// Arrow casts every value of a dictionary, and so fails on those that no row uses.
pub(super) fn unpack_dictionary(expr: &mut Expr, schema: &DFSchema) {
    if let Expr::Cast(Cast { expr: operand, field }) = expr
        && let DataType::Dictionary(_, values) = type_of(operand, schema)
        && !is_monotonic(&values, field.data_type())
    {
        **operand = Internal::Opaque.call(vec![cast(std::mem::take(operand), *values)]);
    }
}

/// Hides what may fail or change the order of values. DataFusion then also leaves it behind the
/// filters that were written before it, since it moves only operators ahead of function calls.
pub(super) fn hide_if_inexact(mut expr: Expr, schema: &DFSchema) -> Expr {
    let is_inexact = match &expr {
        Expr::Cast(Cast { expr: operand, field })
        | Expr::TryCast(TryCast { expr: operand, field }) => {
            let to = field.data_type();
            !matches!(**operand, Expr::Literal(..))
                && !to.is_string()
                && !to.is_nested()
                && !is_monotonic(&type_of(operand, schema), to)
        }
        Expr::BinaryExpr(BinaryExpr { op: Operator::Divide | Operator::Modulo, right, .. }) => {
            !type_of(right, schema).is_floating() && right.any_column_refs()
        }
        _ => false,
    };
    if is_inexact {
        Internal::Opaque.wrap(&mut expr);
    }
    expr
}
