//! The types in which numbers and times are compared.
//!
//! A literal such as `0.1` is a double to DataFusion, so it equals no `FLOAT` and, past a few
//! digits, no `DECIMAL`. Here it takes the type of what it is compared with. And a decimal is
//! compared with a float as a float, since no decimal can hold NaN.

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Cast, Expr, LogicalPlan, cast, lit};

use super::operands;
use crate::expr::semantics::floats::is_comparison;
use crate::expr::semantics::time::is_far_time;
use crate::expr::semantics::{rewrite_expressions, type_of};

/// Functions that give one of their arguments.
const CHOICES: [&str; 5] = ["coalesce", "greatest", "least", "nullif", "nvl"];

/// The alternatives of a choice, if one is a decimal. Other numbers keep DataFusion's types.
fn choices_to_align<'a>(
    mut alternatives: Vec<&'a mut Expr>,
    schema: &DFSchema,
) -> Vec<&'a mut Expr> {
    operands::dates_as_instants(alternatives.iter_mut().map(|one| &mut **one), schema);
    let has_decimal = alternatives.iter().any(|expr| type_of(expr, schema).is_decimal());
    if has_decimal { alternatives } else { Vec::new() }
}

/// Aligns the operands of each node. That can change the type of a column, and so of those above.
pub(super) fn align_all(plan: LogicalPlan) -> Result<LogicalPlan> {
    let mut has_changed = false;
    let align_node = |node: LogicalPlan| {
        let before = node.expressions();
        let node = rewrite_expressions(operands::union_dates_as_instants(node)?, align_operands)?;
        has_changed |= node.expressions() != before;
        if has_changed { node.recompute_schema() } else { Ok(node) }.map(Transformed::yes)
    };
    Ok(plan.transform_up_with_subqueries(align_node)?.data)
}

fn align_operands(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    operands::widen(&mut expr, schema);
    let operands: Vec<&mut Expr> = match &mut expr {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(*op) => vec![left, right],
        Expr::Between(between) => vec![&mut between.expr, &mut between.low, &mut between.high],
        Expr::InList(list) => list.list.iter_mut().chain([&mut *list.expr]).collect(),
        Expr::ScalarFunction(call) if CHOICES.contains(&call.name()) => {
            choices_to_align(call.args.iter_mut().collect(), schema)
        }
        Expr::Case(case) => {
            let results =
                case.when_then_expr.iter_mut().map(|(_, then)| then).chain(&mut case.else_expr);
            align(choices_to_align(results.map(|result| &mut **result).collect(), schema), schema);
            if case.expr.is_none() {
                return Ok(expr);
            }
            let values = case.when_then_expr.iter_mut().map(|(when, _)| when);
            values.chain(&mut case.expr).map(|value| &mut **value).collect()
        }
        Expr::InSubquery(test) => {
            let other = test.subquery.subquery.schema().field(0).data_type();
            if other.is_floating() && number_type(&test.expr, schema).is_decimal() {
                *test.expr = as_float(&test.expr, other);
            }
            Vec::new()
        }
        Expr::ScalarFunction(call) if call.name() == "round" => {
            // The type of a rounded decimal must not change when the digits are cast and folded.
            if let [_, Expr::Literal(digits @ ScalarValue::Int64(_), _)] = &mut call.args[..] {
                *digits = digits.cast_to(&DataType::Int32)?;
            }
            Vec::new()
        }
        Expr::Cast(Cast { expr: text, field }) => {
            if let DataType::Timestamp(TimeUnit::Nanosecond, zone) = field.data_type()
                && is_far_time(text)
            {
                let wider = DataType::Timestamp(TimeUnit::Microsecond, zone.clone());
                return Ok(cast(Expr::clone(text), wider));
            }
            Vec::new()
        }
        _ => Vec::new(),
    };
    align(operands, schema);
    Ok(expr)
}

/// The type that `expr` will have. Until it is coerced, a `CASE` claims that of its first result.
fn number_type(expr: &Expr, schema: &DFSchema) -> DataType {
    let Expr::Case(case) = expr else { return type_of(expr, schema) };
    let results = case.when_then_expr.iter().map(|(_, then)| then).chain(&case.else_expr);
    let rank = |data_type: &DataType| (data_type.is_floating(), data_type.is_decimal());
    results.map(|result| number_type(result, schema)).max_by_key(rank).unwrap_or(DataType::Null)
}

/// `decimal` as a float. Digits that were written are read as one, so that they round only once.
fn as_float(decimal: &Expr, float: &DataType) -> Expr {
    if let Expr::Cast(Cast { expr: digits, field }) = decimal
        && let Some(Some(text)) = digits.as_literal().and_then(ScalarValue::try_as_str)
        && let DataType::Decimal128(_, scale) = field.data_type()
        && text.split_once('.').is_some_and(|(_, fraction)| fraction.len() == *scale as usize)
    {
        return cast(Expr::clone(digits), float.clone());
    }
    cast(decimal.clone(), float.clone())
}

fn double(expr: &Expr) -> Option<f64> {
    if let ScalarValue::Float64(number) = expr.as_literal()? { *number } else { None }
}

/// The decimal that was written, if it is short enough to be compared with any other.
fn as_decimal(number: f64) -> Option<ScalarValue> {
    let text = number.to_string();
    let scale = text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
    let precision = text.bytes().filter(u8::is_ascii_digit).count();
    let digits = text.replace('.', "").parse().ok().filter(|_| precision <= 19)?;
    Some(ScalarValue::Decimal128(Some(digits), precision as u8, scale as i8))
}

fn align(mut operands: Vec<&mut Expr>, schema: &DFSchema) {
    let others = operands.iter().filter(|operand| double(operand).is_none());
    let mut types: Vec<_> = others.map(|operand| number_type(operand, schema)).collect();
    types.dedup();
    let has_decimal = types.iter().any(DataType::is_decimal);
    let mut literals = operands.iter().filter_map(|operand| double(operand));
    let float = if types.contains(&DataType::Float64) {
        Some(DataType::Float64)
    } else if types.contains(&DataType::Float32) {
        let fits = |number: f64| number == 0.0 || (number as f32).is_normal();
        Some(if literals.all(fits) { DataType::Float32 } else { DataType::Float64 })
    } else if has_decimal && !literals.all(|number| as_decimal(number).is_some()) {
        Some(DataType::Float64)
    } else {
        None
    };
    let time = types.iter().find_map(|data_type| match data_type {
        DataType::Timestamp(_, zone) => {
            Some(DataType::Timestamp(TimeUnit::Microsecond, zone.clone()))
        }
        _ => None,
    });
    for operand in &mut operands {
        let aligned = match (double(operand), &float, &time) {
            (Some(number), Some(DataType::Float32), _) => Some(lit(number as f32)),
            (Some(number), None, _) if has_decimal => as_decimal(number).map(lit),
            (None, Some(float), _) if has_decimal && number_type(operand, schema).is_decimal() => {
                Some(as_float(operand, float))
            }
            (None, _, Some(time)) if is_far_time(operand) => {
                Some(cast(Expr::clone(operand), time.clone()))
            }
            _ => None,
        };
        if let Some(aligned) = aligned {
            **operand = aligned;
        }
    }
}
