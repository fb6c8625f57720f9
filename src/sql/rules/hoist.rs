//! Computing keys and arguments below sorts, windows and aggregates, which then need not carry the
//! tensors or texts that those are made from. From there the work moves on into the scan.
//!
//! DataFusion also fails to see that rows are sorted by some computed keys, and refuses the plan.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Column, DFSchema, ExprSchema, Result};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{
    Aggregate, Expr, Filter, LogicalPlan, LogicalPlanBuilder, Projection, Window,
};
use datafusion::optimizer::AnalyzerRule;

use crate::expr::functions::needs_shape;
use crate::expr::semantics::internal::Internal;
use crate::expr::semantics::{all_columns, map_named_expressions, type_of};

#[derive(Debug)]
pub(super) struct HoistComputations;

impl AnalyzerRule for HoistComputations {
    fn name(&self) -> &str {
        "hurray_hoist_computations"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewrite = |plan: LogicalPlan| {
            Ok(Transformed::yes(match plan {
                LogicalPlan::Sort(_) => below_sort(plan)?,
                LogicalPlan::Aggregate(aggregate) => below_aggregate(aggregate)?,
                LogicalPlan::Projection(projection) => below_windows(projection)?,
                other => other,
            }))
        };
        Ok(plan.transform_up_with_subqueries(rewrite)?.data)
    }
}

fn has_tensor_call(expr: &Expr) -> bool {
    let is_call = |expr: &Expr| {
        Ok(matches!(expr, Expr::ScalarFunction(call) if needs_shape(&call.func, 0).is_some()))
    };
    expr.exists(is_call).unwrap_or(false) && !expr.contains_outer()
}

fn is_computed_key(key: &Expr) -> bool {
    let is_grouped =
        |expr: &Expr| Ok(matches!(expr, Expr::AggregateFunction(_) | Expr::WindowFunction(_)));
    !matches!(key, Expr::Column(_))
        && !Internal::Canonical.is_outermost_in(key)
        && !Internal::InDays.is_outermost_in(key)
        && key.any_column_refs()
        && !key.contains_outer()
        && !key.exists(is_grouped).unwrap_or(true)
}

/// Whether `argument` is a number or the like, which a function makes from a text or a list.
fn shrinks_its_input(argument: &Expr, input: &DFSchema) -> bool {
    let is_call = |expr: &Expr| {
        Ok(matches!(expr, Expr::ScalarFunction(call) if Internal::of(&call.func).is_none()))
    };
    let is_wide = |column: &Column| {
        input.field_from_column(column).is_ok_and(|field| !field.data_type().is_primitive())
    };
    type_of(argument, input).is_primitive()
        && argument.exists(is_call).unwrap_or(false)
        && argument.column_refs().into_iter().any(is_wide)
        && !argument.contains_outer()
}

/// The expressions that become columns of a projection.
struct Hoisted {
    prefix: &'static str,
    exprs: Vec<Expr>,
}

impl Hoisted {
    fn new(prefix: &'static str) -> Self {
        Self { prefix, exprs: Vec::new() }
    }

    fn column(&self, index: usize) -> Column {
        Column::from_name(format!("__{}_{index}", self.prefix))
    }

    fn find(&self, expr: &Expr) -> Option<Expr> {
        let index = self.exprs.iter().position(|known| known == expr && !expr.is_volatile())?;
        Some(self.column(index).into())
    }

    fn add(&mut self, expr: Expr) -> Expr {
        self.find(&expr).unwrap_or_else(|| {
            self.exprs.push(expr);
            self.column(self.exprs.len() - 1).into()
        })
    }

    /// `input` with the new columns after its own.
    fn project(&self, input: Arc<LogicalPlan>) -> Result<Arc<LogicalPlan>> {
        let added = self.exprs.iter().enumerate();
        let added = added.map(|(index, expr)| expr.clone().alias(self.column(index).name));
        let columns = all_columns(&input).into_iter().chain(added).collect();
        Ok(LogicalPlan::Projection(Projection::try_new(columns, input)?).into())
    }
}

fn below_sort(plan: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Sort(mut sort) = plan else { return Ok(plan) };
    let mut hoisted = Hoisted::new("sort_key");
    for key in sort.expr.iter_mut().filter(|key| is_computed_key(&key.expr)) {
        key.expr = hoisted.add(std::mem::take(&mut key.expr));
    }
    if hoisted.exprs.is_empty() {
        return Ok(LogicalPlan::Sort(sort));
    }
    let columns = all_columns(&sort.input);
    sort.input = hoisted.project(sort.input)?;
    LogicalPlanBuilder::from(LogicalPlan::Sort(sort)).project(columns)?.build()
}

fn below_aggregate(mut aggregate: Aggregate) -> Result<LogicalPlan> {
    let mut hoisted = Hoisted::new("argument");
    for call in &mut aggregate.aggr_expr {
        let name = call.schema_name().to_string();
        // A filter may be what keeps an argument from failing.
        if let Expr::AggregateFunction(function) = call
            && let ([argument], None) = (&mut function.params.args[..], &function.params.filter)
            && (has_tensor_call(argument) || shrinks_its_input(argument, aggregate.input.schema()))
        {
            *argument = hoisted.add(std::mem::take(argument));
            *call = std::mem::take(call).alias(name);
        }
    }
    if hoisted.exprs.is_empty() {
        return Ok(LogicalPlan::Aggregate(aggregate));
    }
    let input = hoisted.project(aggregate.input)?;
    Aggregate::try_new(input, aggregate.group_expr, aggregate.aggr_expr).map(LogicalPlan::Aggregate)
}

/// Hoists the largest parts of `expr` that reduce tensors of `input`, and that no guard may skip.
/// DataFusion cannot plan a subquery inside a window, so those go too.
fn hoist_parts(expr: Expr, input: &DFSchema, hoisted: &mut Hoisted) -> Result<Expr> {
    let hoist = |expr: Expr| {
        let is_container = matches!(expr, Expr::Alias(_) | Expr::WindowFunction(_));
        let is_wanted = !is_container
            && (matches!(expr, Expr::ScalarSubquery(_))
                || (has_tensor_call(&expr) && !type_of(&expr, input).is_nested()));
        if is_wanted && is_made_from(&expr, input) {
            return Ok(Transformed::new(hoisted.add(expr), true, TreeNodeRecursion::Jump));
        }
        let is_guard = expr.short_circuits()
            || matches!(&expr, Expr::WindowFunction(call) if call.params.filter.is_some());
        let next = if is_guard { TreeNodeRecursion::Jump } else { TreeNodeRecursion::Continue };
        Ok(Transformed::new(expr, false, next))
    };
    Ok(expr.transform_down(hoist)?.data)
}

fn hoist_window_keys(call: Expr, input: &DFSchema, hoisted: &mut Hoisted) -> Result<Expr> {
    let hoist = |mut expr: Expr| {
        let Expr::WindowFunction(call) = &mut expr else { return Ok(Transformed::no(expr)) };
        let call = &mut call.params;
        let sort_keys = call.order_by.iter_mut().map(|key| &mut key.expr);
        for key in call.partition_by.iter_mut().chain(sort_keys) {
            if is_computed_key(key) && is_made_from(key, input) {
                *key = hoisted.add(std::mem::take(key));
            }
        }
        Ok(Transformed::yes(expr))
    };
    Ok(call.transform_down(hoist)?.data)
}

fn is_made_from(expr: &Expr, input: &DFSchema) -> bool {
    expr.column_refs().into_iter().all(|column| input.has_column(column))
}

/// For a select list over windows, which may have the filter of `QUALIFY` between them.
fn below_windows(projection: Projection) -> Result<LogicalPlan> {
    let (filter, mut below) = match &*projection.input {
        LogicalPlan::Filter(filter) => (Some(filter), &filter.input),
        _ => (None, &projection.input),
    };
    let mut windows = Vec::new();
    while let LogicalPlan::Window(window) = &**below {
        windows.push(LogicalPlan::Window(window.clone()));
        below = &window.input;
    }
    if windows.is_empty() {
        return Ok(LogicalPlan::Projection(projection));
    }

    let schema = below.schema();
    let mut hoisted = Hoisted::new("window_input");
    let mut window_calls = Vec::new();
    for window in windows.into_iter().rev() {
        let window = map_named_expressions(window, |call| {
            let call = hoist_window_keys(call, schema, &mut hoisted)?;
            hoist_parts(call, schema, &mut hoisted)
        })?;
        window_calls.push(window.expressions());
    }
    let predicate =
        filter.map(|filter| hoist_parts(filter.predicate.clone(), schema, &mut hoisted));
    let predicate = predicate.transpose()?;
    let outputs = map_named_expressions(LogicalPlan::Projection(projection.clone()), |output| {
        if predicate.is_none() {
            return hoist_parts(output, schema, &mut hoisted);
        }
        // Anything new would be computed for rows that the filter excludes.
        let reuse =
            |expr: Expr| Ok(hoisted.find(&expr).map_or(Transformed::no(expr), Transformed::yes));
        Ok(output.transform_down(reuse)?.data)
    })?;
    if hoisted.exprs.is_empty() {
        return Ok(LogicalPlan::Projection(projection));
    }

    let mut input = hoisted.project(Arc::clone(below))?;
    for calls in window_calls {
        input = LogicalPlan::Window(Window::try_new(calls, input)?).into();
    }
    if let Some(predicate) = predicate {
        input = LogicalPlan::Filter(Filter::try_new(predicate, input)?).into();
    }
    Projection::try_new(outputs.expressions(), input).map(LogicalPlan::Projection)
}
