//! Not computing what a guard excludes, as in `kind = 'number' AND CAST(text AS INT) > 0`.
//!
//! DataFusion's `CASE` computes each branch only for its own rows, but its `AND`, `OR` and `FILTER`
//! compute both sides for all. So where the second side can fail, they become a `CASE`.

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{
    BinaryExpr, Case, Expr, LogicalPlan, Operator, ScalarUDF, WindowFunctionDefinition, lit,
};

use super::internal::Internal;
use super::{map_named_expressions, type_of};

/// Common functions that take any value of their types.
const TOTAL_FUNCTIONS: [&str; 12] = [
    "array_length",
    "btrim",
    "character_length",
    "contains",
    "date_part",
    "ends_with",
    "get_field",
    "isnan",
    "lower",
    "starts_with",
    "substr",
    "upper",
];

/// Whether a call can fail on some values. After [`super::ExactValues`], operators cannot, since
/// those that can are inside an opaque call.
pub(crate) fn function_may_fail(function: &ScalarUDF) -> bool {
    match Internal::of(function) {
        Some(internal) => {
            matches!(internal, Internal::Opaque | Internal::Checked(_) | Internal::OnlyRow)
        }
        None => !TOTAL_FUNCTIONS.contains(&function.name()),
    }
}

fn may_fail(expr: &Expr) -> bool {
    let is_risky = |expr: &Expr| {
        Ok(match expr {
            Expr::ScalarFunction(call) => function_may_fail(&call.func),
            Expr::HigherOrderFunction(_) => true,
            Expr::Cast(cast) => cast.field.data_type().is_nested(),
            Expr::BinaryExpr(BinaryExpr {
                op: Operator::Divide | Operator::Modulo, right, ..
            }) => right.as_literal().is_some_and(|divisor| {
                ScalarValue::new_zero(&divisor.data_type()).is_ok_and(|zero| zero == *divisor)
            }),
            _ => false,
        })
    };
    expr.exists(is_risky).unwrap_or(true)
}

fn case(operand: Option<Expr>, branches: Vec<(Expr, Expr)>, otherwise: Option<Expr>) -> Expr {
    let branches = branches.into_iter().map(|(when, then)| (when.into(), then.into()));
    Expr::Case(Case::new(operand.map(Box::new), branches.collect(), otherwise.map(Box::new)))
}

/// Keeps the guards in one node from being simplified away, or adds them.
pub(super) fn keep_guards(expr: &mut Expr, schema: &DFSchema) {
    let (arguments, filter) = match expr {
        Expr::Case(case) => {
            let is_boolean = type_of(&case.when_then_expr[0].1, schema) == DataType::Boolean;
            let later_conditions = case.when_then_expr[1..].iter().map(|(when, _)| when);
            let branches = case.when_then_expr.iter().map(|(_, then)| then).chain(&case.else_expr);
            let can_fail = later_conditions.chain(branches).any(|guarded| may_fail(guarded));
            // A boolean `CASE` without an operand would become `AND`s, which are pushed apart.
            if is_boolean && can_fail && case.expr.is_none() {
                case.expr = Some(lit(true).into());
            }
            return;
        }
        Expr::AggregateFunction(call) => (&mut call.params.args, &call.params.filter),
        Expr::WindowFunction(call)
            if matches!(call.fun, WindowFunctionDefinition::AggregateUDF(_)) =>
        {
            let call = &mut call.params;
            (&mut call.args, &call.filter)
        }
        _ => return,
    };
    let Some(filter) = filter else { return };
    // `CASE` would drop the shape of a tensor.
    let needs_guard =
        |argument: &&mut Expr| may_fail(argument) && !type_of(argument, schema).is_nested();
    for argument in arguments.iter_mut().filter(needs_guard) {
        let branch = (Expr::clone(filter), std::mem::take(argument));
        *argument = case(Some(lit(true)), vec![branch], None);
    }
}

/// `expr` with lazy `AND` and `OR`. In a condition, NULL and false are alike, which is simpler.
fn lazy(expr: Expr, is_condition: bool) -> Result<Expr> {
    let Expr::BinaryExpr(BinaryExpr { left, op: op @ (Operator::And | Operator::Or), right }) =
        expr
    else {
        return lazy_children(expr);
    };
    let left = lazy(*left, is_condition)?;
    let right = lazy(*right, is_condition)?;
    let both = |left, right| Expr::BinaryExpr(BinaryExpr::new(Box::new(left), op, Box::new(right)));
    Ok(match op {
        _ if !may_fail(&right) => both(left, right),
        Operator::And if is_condition => case(None, vec![(left, right)], Some(lit(false))),
        _ if is_condition => case(None, vec![(left, lit(true))], Some(right)),
        _ => {
            let decisive = op == Operator::Or;
            let unknown = both(lit(ScalarValue::Boolean(None)), right.clone());
            case(
                Some(left),
                vec![(lit(decisive), lit(decisive)), (lit(!decisive), right)],
                Some(unknown),
            )
        }
    })
}

fn lazy_children(mut expr: Expr) -> Result<Expr> {
    if let Expr::Case(case) = &mut expr {
        let is_searched = case.expr.as_deref().is_none_or(|operand| *operand == lit(true));
        for (when, then) in &mut case.when_then_expr {
            **when = lazy(std::mem::take(when), is_searched)?;
            **then = lazy(std::mem::take(then), false)?;
        }
        for other in case.expr.iter_mut().chain(&mut case.else_expr) {
            **other = lazy(std::mem::take(other), false)?;
        }
        return Ok(expr);
    }
    Ok(expr.map_children(|child| lazy(child, false).map(Transformed::yes))?.data)
}

/// Makes `AND` and `OR` lazy. It comes after the optimizer, which needs to see them as they are.
pub(crate) fn short_circuit(plan: LogicalPlan) -> Result<LogicalPlan> {
    let rewrite_node = |mut plan: LogicalPlan| {
        let conditions = match &mut plan {
            LogicalPlan::Filter(filter) => std::slice::from_mut(&mut filter.predicate),
            LogicalPlan::Join(join) => join.filter.as_mut_slice(),
            LogicalPlan::TableScan(scan) => &mut scan.filters,
            _ => {
                return map_named_expressions(plan, |expr| lazy(expr, false)).map(Transformed::yes);
            }
        };
        for condition in conditions {
            *condition = lazy(std::mem::take(condition), true)?;
        }
        Ok(Transformed::yes(plan))
    };
    Ok(plan.transform_up_with_subqueries(rewrite_node)?.data)
}
