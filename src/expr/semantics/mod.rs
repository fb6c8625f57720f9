//! Making values mean what they do in DuckDB.
//!
//! DataFusion lets integers wrap, orders a NaN by its sign bit, reads fields through a NULL struct,
//! and simplifies some casts and lists wrongly. Rather than replace its operators, [`ExactValues`]
//! rewrites each plan so that they meet only cases that they get right:
//!
//! | Written | Planned | See |
//! |---|---|---|
//! | `a + b`, `sum(a)` | `checked_add(a, b)`, `checked_sum(a)` | [`integers`], [`sum`] |
//! | `x < y`, `ORDER BY x` | `canonical(x) < canonical(y)`, `ORDER BY canonical(x)` | [`floats`] |
//! | `i < j`, of intervals | `in_days(i) < in_days(j)` | [`intervals`] |
//! | `s < t`, of structs or lists | `order_key(s) < order_key(t)` | [`ordering`] |
//! | `CAST(text AS DATE)` | `CAST(clock_text(text) AS DATE)` | [`texts`] |
//! | `s['a']` | `null_fields(s)['a']` | [`structs`] |
//! | `CAST(t AS TIME)` | `opaque(CAST(t AS TIME))` | [`casts`], [`lists`], [`chains`] |
//! | `(SELECT … WHERE x < outer.y)` | A join | [`subqueries`] |
//!
//! Columns keep their names and types, and a plan that is rewritten twice means the same.

pub(crate) mod casts;
mod chains;
mod extremes;
pub(crate) mod floats;
pub(crate) mod guards;
mod integers;
pub(crate) mod internal;
mod intervals;
mod lists;
mod ordering;
mod sliding;
mod structs;
pub(crate) mod subqueries;
pub(crate) mod sum;
mod texts;
pub(crate) mod time;

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, DFSchemaRef, Result};
use datafusion::config::ConfigOptions;
use datafusion::functions_aggregate::min_max::{max_udaf, min_udaf};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    AggregateUDF, Expr, ExprSchemable, LogicalPlan, WindowFunctionDefinition,
};
use datafusion::optimizer::AnalyzerRule;

/// Runs after type coercion, so that both sides of each operator have one type.
#[derive(Debug)]
pub(crate) struct ExactValues;

impl AnalyzerRule for ExactValues {
    fn name(&self) -> &str {
        "hurray_exact_values"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewrite_node = |plan: LogicalPlan| {
            let plan = rewrite_expressions(plan, time::compare_in_coarser_unit)?;
            let plan = rewrite_expressions(plan, rewrite_expression)?;
            let plan = floats::canonical_keys(plan)?;
            let plan = intervals::keys_by_length(plan)?;
            let plan = ordering::order_rows(plan)?;
            let plan = structs::mask_before_unnest(plan)?;
            Ok(Transformed::yes(plan))
        };
        Ok(subqueries::unnest(plan)?.transform_up_with_subqueries(rewrite_node)?.data)
    }
}

/// Rewrites one node, whose children are done.
fn rewrite_expression(mut expr: Expr, schema: &DFSchema) -> Result<Expr> {
    floats::canonical_operands(&mut expr, schema)?;
    intervals::compare_by_length(&mut expr, schema)?;
    ordering::order_operands(&mut expr, schema);
    texts::respell_before_cast(&mut expr, schema);
    structs::mask_field_access(&mut expr, schema)?;
    lists::hide_from_merging(&mut expr);
    casts::rebase_lists(&mut expr, schema);
    casts::unpack_dictionary(&mut expr, schema);
    chains::hide_if_long(&mut expr);
    guards::keep_guards(&mut expr, schema);
    replace_aggregate(&mut expr, schema);
    let expr = integers::checked(expr, schema)?;
    Ok(casts::hide_if_inexact(expr, schema))
}

fn replace_aggregate(expr: &mut Expr, schema: &DFSchema) {
    let (function, arguments, is_sliding) = match expr {
        Expr::AggregateFunction(call) => (&mut call.func, &call.params.args, false),
        Expr::WindowFunction(call) => {
            let call = &mut **call;
            let WindowFunctionDefinition::AggregateUDF(function) = &mut call.fun else { return };
            let is_sliding =
                !call.params.window_frame.start_bound.is_unbounded() && !call.params.distinct;
            (function, &call.params.args, is_sliding)
        }
        _ => return,
    };
    let Some(argument) = arguments.first() else { return };
    let argument = type_of(argument, schema);
    let name = match function.name() {
        "sum" if sum::supports(&argument) => "checked_sum".to_owned(),
        name @ ("min" | "max") if argument.is_floating() => format!("float_{name}"),
        name @ ("min" | "max") if ordering::has_own_order(&argument) => format!("keyed_{name}"),
        // These cannot take values back, which `min` and `max` can.
        "bool_and" if is_sliding => return *function = min_udaf(),
        "bool_or" if is_sliding => return *function = max_udaf(),
        name if is_sliding && argument == DataType::Float64 => format!("sliding_{name}"),
        _ => return,
    };
    if let Some(exact) = aggregate_named(&name) {
        *function = exact;
    }
}

/// One of the aggregates that plans get in place of DataFusion's.
pub(crate) fn aggregate_named(name: &str) -> Option<Arc<AggregateUDF>> {
    Some(Arc::new(match name {
        "checked_sum" => sum::CheckedSum::default().into(),
        "float_min" => extremes::FloatExtreme::min().into(),
        "float_max" => extremes::FloatExtreme::max().into(),
        "keyed_min" => ordering::KeyedExtreme::new(false).into(),
        "keyed_max" => ordering::KeyedExtreme::new(true).into(),
        _ => sliding::Sliding::new(name.strip_prefix("sliding_")?)?.into(),
    }))
}

/// The type of `expr`, or the Null type if it has none yet, as a placeholder may not.
pub(crate) fn type_of(expr: &Expr, schema: &DFSchema) -> DataType {
    expr.get_type(schema).unwrap_or(DataType::Null)
}

/// The columns that the expressions of `plan` can use.
pub(crate) fn input_schema(plan: &LogicalPlan) -> Result<DFSchemaRef> {
    Ok(match (plan, &plan.inputs()[..]) {
        (LogicalPlan::TableScan(scan), _) if !scan.filters.is_empty() => {
            DFSchema::try_from_qualified_schema(scan.table_name.clone(), &scan.source.schema())?
                .into()
        }
        (_, [input]) => Arc::clone(input.schema()),
        (_, inputs) => merge_schema(inputs).into(),
    })
}

fn is_leaf(expr: &Expr) -> bool {
    matches!(expr, Expr::Column(_) | Expr::Literal(..))
}

/// Applies `rewrite` to every operator and call of one node, from the leaves up, keeping names.
pub(crate) fn rewrite_expressions(
    plan: LogicalPlan,
    rewrite: impl Fn(Expr, &DFSchema) -> Result<Expr>,
) -> Result<LogicalPlan> {
    let schema = input_schema(&plan)?;
    map_named_expressions(plan, |expr| {
        let rewrite_part = |part| match part {
            _ if is_leaf(&part) => Ok(Transformed::no(part)),
            _ => rewrite(part, &schema).map(Transformed::yes),
        };
        // Walking a long list of values, only to rebuild it, would show in the time of a lookup.
        let skip_values = |part: Expr| match &part {
            Expr::InList(test) if is_leaf(&test.expr) && test.list.iter().all(is_leaf) => {
                Ok(Transformed::new(part, false, TreeNodeRecursion::Jump))
            }
            _ => Ok(Transformed::no(part)),
        };
        Ok(expr.transform_down_up(skip_values, rewrite_part)?.data)
    })
}

/// Applies `rewrite` to each whole expression of one node, keeping their names.
pub(crate) fn map_named_expressions(
    plan: LogicalPlan,
    mut rewrite: impl FnMut(Expr) -> Result<Expr>,
) -> Result<LogicalPlan> {
    // These take their columns as they are, and have nothing to rewrite.
    if matches!(plan, LogicalPlan::Unnest(_) | LogicalPlan::Extension(_)) {
        return Ok(plan);
    }
    let names = NamePreserver::new(&plan);
    let has_names = !matches!(plan, LogicalPlan::Sort(_) | LogicalPlan::Values(_));
    let mut named = |expr: Expr| {
        if is_leaf(&expr) {
            return Ok(Transformed::no(expr));
        }
        let name = has_names.then(|| names.save(&expr));
        let expr = rewrite(expr)?;
        Ok(Transformed::yes(match name {
            Some(name) => name.restore(expr),
            None => expr,
        }))
    };
    let rewritten = plan.map_expressions(|expr| match expr {
        Expr::GroupingSet(_) => expr.map_children(&mut named),
        _ => named(expr),
    })?;
    Ok(rewritten.data)
}

/// Every column of `plan`, as an expression.
pub(crate) fn all_columns(plan: &LogicalPlan) -> Vec<Expr> {
    plan.schema().columns().into_iter().map(Expr::Column).collect()
}
