//! Reading clocks and calendars in the session's time zone.
//!
//! A zoned timestamp is an instant. To DataFusion the zone of its column also says what its date
//! and hour are, and which instant a time without a zone means beside it. In DuckDB the session
//! says so. Coercion makes each such step a cast, and here those are routed through the session's
//! zone. Every expression keeps its type.

use std::sync::Arc;

use arrow::datatypes::{DataType, TimeUnit};
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{
    BinaryExpr, Cast, Expr, LogicalPlan, Operator, TryCast, WindowFrameUnits, binary_expr, cast,
    lit, try_cast, when,
};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;

use crate::expr::functions::timezone;
use crate::expr::semantics::time::is_utc;
use crate::expr::semantics::{input_schema, rewrite_expressions, type_of};
use crate::mapping::tensor_type::contains_type;

pub(super) fn is_zoned(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Timestamp(_, Some(_)))
}

fn has_zoned_times(plan: &LogicalPlan) -> Result<bool> {
    let mut found = false;
    plan.apply_with_subqueries(|node| {
        let inputs = input_schema(node)?;
        let makes_one = |expr: &Expr| {
            let may = matches!(
                expr,
                Expr::Cast(_) | Expr::TryCast(_) | Expr::ScalarFunction(_) | Expr::Literal(..)
            );
            Ok(may && is_zoned(&type_of(expr, &inputs)))
        };
        found |=
            node.schema().fields().iter().any(|field| contains_type(field.data_type(), &is_zoned));
        node.apply_expressions(|expr| {
            found |= expr.exists(makes_one)?;
            Ok(TreeNodeRecursion::Continue)
        })
    })?;
    Ok(found)
}

pub(super) fn in_session_zone(
    plan: LogicalPlan,
    zone: &str,
    config: &ConfigOptions,
) -> Result<LogicalPlan> {
    if !has_zoned_times(&plan)? {
        return Ok(plan);
    }
    let zone = SessionZone(zone.into());
    let rewrite = |node| {
        rewrite_expressions(node, |expr, schema| Ok(zone.rewrite(expr, schema)))
            .map(Transformed::yes)
    };
    Ok(TypeCoercion::new().analyze(plan, config)?.transform_up_with_subqueries(rewrite)?.data)
}

struct SessionZone(Arc<str>);

impl SessionZone {
    fn timestamp(&self, unit: TimeUnit) -> DataType {
        DataType::Timestamp(unit, Some(Arc::clone(&self.0)))
    }

    fn differs_from(&self, zone: &str) -> bool {
        *self.0 != *zone && !(is_utc(&self.0) && is_utc(zone))
    }

    /// What the session's clocks show at an instant. A cast does that for UTC, and lets it prune.
    fn clock(&self, instant: Expr, unit: TimeUnit) -> Expr {
        if is_utc(&self.0) {
            return cast(instant, DataType::Timestamp(unit, None));
        }
        timezone().call(vec![lit(&*self.0), instant])
    }

    fn instant(&self, clock: Expr, unit: TimeUnit) -> Expr {
        if is_utc(&self.0) {
            return cast(clock, self.timestamp(unit));
        }
        timezone().call(vec![lit(&*self.0), clock])
    }

    /// Makes the operand of a cast to `to` independent of any column's zone.
    fn prepare_cast(&self, operand: Expr, to: &DataType, is_try: bool, schema: &DFSchema) -> Expr {
        use DataType::*;
        let parse = if is_try { try_cast } else { cast };
        match (type_of(&operand, schema), to) {
            (Timestamp(_, Some(_)), Timestamp(_, None)) if is_utc(&self.0) => operand,
            (
                Timestamp(unit, Some(_)),
                Timestamp(_, None) | Date32 | Date64 | Time32(_) | Time64(_),
            ) => self.clock(operand, unit),
            (_, Timestamp(_, Some(zone))) if is_utc(&self.0) && is_utc(zone) => operand,
            (Timestamp(unit, None), Timestamp(_, Some(_))) => self.instant(operand, unit),
            (Date32 | Date64, Timestamp(unit, Some(_))) => {
                self.instant(cast(operand, Timestamp(*unit, None)), *unit)
            }
            (_, Timestamp(unit, Some(_))) if is_clock_literal(&operand) => {
                self.instant(cast(operand, Timestamp(*unit, None)), *unit)
            }
            (text, Timestamp(unit, Some(zone))) if text.is_string() && self.differs_from(zone) => {
                parse(operand, self.timestamp(*unit))
            }
            _ => operand,
        }
    }

    /// Labels a zoned operand with the session's zone, and gives the type that it had.
    fn relabel(&self, operand: &mut Expr, schema: &DFSchema) -> Option<DataType> {
        let own = type_of(operand, schema);
        let DataType::Timestamp(unit, Some(zone)) = &own else { return None };
        self.differs_from(zone)
            .then(|| *operand = cast(std::mem::take(operand), self.timestamp(*unit)))?;
        Some(own)
    }

    /// An instant plus or minus whole days or months. They are added on the clock, which may then
    /// show a time that is skipped or repeated, where Arrow would fail.
    fn add_days(&self, sum: &BinaryExpr, schema: &DFSchema) -> Option<Expr> {
        let ScalarValue::IntervalMonthDayNano(Some(interval)) = sum.right.as_literal()? else {
            return None;
        };
        let own @ DataType::Timestamp(unit, Some(_)) = type_of(&sum.left, schema) else {
            return None;
        };
        let is_sum = matches!(sum.op, Operator::Plus | Operator::Minus);
        if !is_sum || interval.nanoseconds != 0 || is_utc(&self.0) {
            return None;
        }
        let start = Expr::clone(&sum.left);
        let clock = binary_expr(self.clock(start.clone(), unit), sum.op, Expr::clone(&sum.right));
        let moved = cast(self.instant(clock.clone(), unit), own);
        if interval.months != 0 {
            return Some(moved);
        }
        // Of a repeated time, the one that is a multiple of 24 hours away.
        let hours = lit(ScalarValue::DurationSecond(Some(i64::from(interval.days) * 86_400)));
        let hours = cast(hours, DataType::Duration(unit));
        let plain = binary_expr(start, sum.op, hours);
        when(self.clock(plain.clone(), unit).eq(clock), plain).otherwise(moved).ok()
    }

    fn rewrite(&self, mut expr: Expr, schema: &DFSchema) -> Expr {
        let is_try = matches!(expr, Expr::TryCast(_));
        let mut own_type = None;
        match &mut expr {
            Expr::Cast(Cast { expr: operand, field })
            | Expr::TryCast(TryCast { expr: operand, field }) => {
                **operand =
                    self.prepare_cast(std::mem::take(operand), field.data_type(), is_try, schema);
            }
            Expr::ScalarFunction(call) if call.name() == "date_part" => {
                self.relabel(&mut call.args[1], schema);
            }
            Expr::ScalarFunction(call) if call.name() == "date_trunc" => {
                own_type = self.relabel(&mut call.args[1], schema);
            }
            // A number counts from midnight in UTC, whatever the session's zone.
            Expr::ScalarFunction(call)
                if call.name().starts_with("to_timestamp")
                    && type_of(&call.args[0], schema).is_numeric() =>
            {
                let mut in_utc = ConfigOptions::new();
                in_utc.execution.time_zone = Some("UTC".to_owned());
                own_type = Some(type_of(&Expr::ScalarFunction(call.clone()), schema));
                if let Some(function) = call.func.inner().with_updated_config(&in_utc) {
                    call.func = function.into();
                }
            }
            Expr::WindowFunction(call)
                if call.params.window_frame.units == WindowFrameUnits::Range =>
            {
                for key in &mut call.params.order_by {
                    self.relabel(&mut key.expr, schema);
                }
            }
            Expr::BinaryExpr(sum) if let Some(moved) = self.add_days(sum, schema) => return moved,
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Plus | Operator::Minus, right }) => {
                for [time, other] in [[0, 1], [1, 0]] {
                    let sides = [&mut **left, &mut **right];
                    match (type_of(sides[time], schema), type_of(sides[other], schema)) {
                        (_, DataType::Interval(_)) => {
                            own_type = own_type.or(self.relabel(sides[time], schema));
                        }
                        (DataType::Timestamp(unit, None), DataType::Timestamp(_, Some(_))) => {
                            *sides[time] = self.instant(std::mem::take(sides[time]), unit);
                        }
                        _ => {}
                    }
                }
            }
            _ => {}
        }
        match own_type {
            Some(own_type) => cast(expr, own_type),
            None => expr,
        }
    }
}

/// Whether `expr` spells a time without an offset, which is then another instant in another zone.
fn is_clock_literal(expr: &Expr) -> bool {
    let Some(text) = expr.as_literal().filter(|value| value.data_type().is_string()) else {
        return false;
    };
    let instant = |zone: &str| {
        let time = text.cast_to(&DataType::Timestamp(TimeUnit::Second, Some(zone.into())));
        time.and_then(|time| time.cast_to(&DataType::Int64)).ok()
    };
    instant("+00:00") != instant("+01:00")
}
