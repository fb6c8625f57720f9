//! Comparing dates and timestamps of different units exactly.
//!
//! DataFusion casts the coarser side to the finer unit, which overflows for the year 9999. With a
//! literal it casts that instead, and drops its fraction, so that 12:00:00 equals 12:00:00.5. Here
//! the finer side is rounded in the direction that keeps the answer.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{
    Between, BinaryExpr, Cast, Expr, ExprSchemable, Operator, binary_expr, lit,
};

use super::floats::is_comparison;
use super::internal::Internal;
use super::type_of;
use crate::expr::kernels::time::{MICROSECOND, Rounding, tick};

pub(crate) fn is_utc(zone: &str) -> bool {
    matches!(zone, "UTC" | "+00:00" | "Etc/UTC")
}

/// Whether `expr` spells a time that nanoseconds cannot hold, such as the year 9999.
pub(crate) fn is_far_time(expr: &Expr) -> bool {
    let fits = |text: &ScalarValue, unit| text.cast_to(&DataType::Timestamp(unit, None)).is_ok();
    let text = expr.as_literal().filter(|value| value.data_type().is_string());
    text.is_some_and(|text| !fits(text, TimeUnit::Nanosecond) && fits(text, TimeUnit::Microsecond))
}

/// What `expr` casts to a finer unit, if that is all that it does. A constant that fits is left to
/// be folded, so that its column can be pruned by it.
fn widened<'a>(expr: &'a Expr, schema: &DFSchema) -> Option<&'a Expr> {
    let Expr::Cast(Cast { expr: operand, field }) = expr else { return None };
    let DataType::Timestamp(_, new_zone) = field.data_type() else { return None };
    let from = type_of(operand, schema);
    let keeps_instant =
        matches!(from, DataType::Timestamp(_, Some(_))) || new_zone.as_deref().is_none_or(is_utc);
    let is_widened = keeps_instant && tick(&from)? > tick(field.data_type())?;
    let may_be_far = || {
        operand.any_column_refs() || operand.exists(|part| Ok(is_far_time(part))).unwrap_or(false)
    };
    (is_widened && may_be_far()).then_some(operand)
}

/// `time` in the type of `like`.
fn converted(time: &Expr, like: &Expr, rounding: Rounding, schema: &DFSchema) -> Result<Expr> {
    let to = type_of(like, schema);
    if tick(&type_of(time, schema)) >= tick(&to) {
        return time.clone().cast_to(&to, schema);
    }
    Ok(Internal::RoundTime(rounding).call(vec![time.clone(), lit(ScalarValue::try_new_null(&to)?)]))
}

fn compare(left: &Expr, operator: Operator, right: &Expr, schema: &DFSchema) -> Result<Expr> {
    let left = widened(left, schema).unwrap_or(left);
    let right = widened(right, schema).unwrap_or(right);
    let is_right_coarser = tick(&type_of(left, schema)) < tick(&type_of(right, schema));
    // Beside a constant, the column keeps its type if that loses nothing.
    let keeps_left = !right.any_column_refs() && tick(&type_of(left, schema)) >= Some(MICROSECOND);
    let (kept, operator, other) = match operator.swap() {
        Some(swapped) if is_right_coarser && !keeps_left => (right, swapped, left),
        _ => (left, operator, right),
    };
    let rounding = match operator {
        Operator::Gt | Operator::LtEq => Rounding::Down,
        Operator::GtEq | Operator::Lt => Rounding::Up,
        _ => Rounding::Exact,
    };
    Ok(binary_expr(kept.clone(), operator, converted(other, kept, rounding, schema)?))
}

pub(super) fn compare_in_coarser_unit(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let is_widened = |side: &Expr| widened(side, schema).is_some();
    match &expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right })
            if is_comparison(*op) && (is_widened(left) || is_widened(right)) =>
        {
            compare(left, *op, right, schema)
        }
        Expr::Between(Between { expr: time, negated, low, high })
            if is_widened(time) || is_widened(low) || is_widened(high) =>
        {
            let from = compare(time, Operator::GtEq, low, schema)?;
            let within = from.and(compare(time, Operator::LtEq, high, schema)?);
            Ok(if *negated { !within } else { within })
        }
        Expr::InList(list) => {
            let Some(coarse) = widened(&list.expr, schema) else { return Ok(expr) };
            let item = |item| {
                converted(widened(item, schema).unwrap_or(item), coarse, Rounding::Exact, schema)
            };
            let items = list.list.iter().map(item).collect::<Result<_>>()?;
            Ok(coarse.clone().in_list(items, list.negated))
        }
        _ => Ok(expr),
    }
}
