//! Moving work into the scan, where it runs on all cores and on data that is still cached.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{Aggregate, Expr, LogicalPlan, LogicalPlanBuilder, Sort, col};
use datafusion::optimizer::AnalyzerRule;
use datafusion::physical_expr::expressions::{Column, LambdaExpr};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;

use crate::sql::HurrayOptions;
use crate::sql::functions::needs_shape;
use crate::sql::scan::{Scan, ScanExec, Top};

/// Columns whose rows are at most this wide are cheaper to carry than to fetch again.
const NARROW_BYTES: usize = 32;
/// Past this many rows, fetching them one by one no longer beats scanning.
const MAX_DEFERRED_ROWS: usize = 10_000;

/// Computes tensor functions in `ORDER BY` below the sort, which then need not carry the tensors.
#[derive(Debug)]
pub(super) struct ProjectTensorCalls;

impl AnalyzerRule for ProjectTensorCalls {
    fn name(&self) -> &str {
        "hurray_project_tensor_calls"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewrite = |plan: LogicalPlan| {
            if let LogicalPlan::Aggregate(aggregate) = &plan
                && let Some(projected) = project_aggregate_arguments(aggregate)?
            {
                return Ok(Transformed::yes(projected));
            }
            let LogicalPlan::Sort(sort) = plan else { return Ok(Transformed::no(plan)) };
            let columns: Vec<Expr> =
                sort.input.schema().columns().into_iter().map(Expr::Column).collect();
            let (mut keys, mut order) = (Vec::new(), sort.expr.clone());
            for (index, key) in order.iter_mut().enumerate() {
                if is_tensor_call(&key.expr)? {
                    let name = format!("__sort_key_{index}");
                    keys.push(std::mem::replace(&mut key.expr, col(&name)).alias(name));
                }
            }
            if keys.is_empty() {
                return Ok(Transformed::no(LogicalPlan::Sort(sort)));
            }
            let input = LogicalPlanBuilder::from(sort.input)
                .project(columns.iter().cloned().chain(keys))?
                .build()?;
            let sorted =
                LogicalPlan::Sort(Sort { expr: order, input: input.into(), fetch: sort.fetch });
            Ok(Transformed::yes(LogicalPlanBuilder::from(sorted).project(columns)?.build()?))
        };
        Ok(plan.transform_up_with_subqueries(rewrite)?.data)
    }
}

/// The same for the arguments of aggregates.
fn project_aggregate_arguments(aggregate: &Aggregate) -> Result<Option<LogicalPlan>> {
    let (mut computed, mut calls) = (Vec::new(), aggregate.aggr_expr.clone());
    for call in &mut calls {
        let name = call.schema_name().to_string();
        // A filter may be what keeps an argument from failing.
        if let Expr::AggregateFunction(function) = call
            && let ([argument], None) = (&mut function.params.args[..], &function.params.filter)
            && is_tensor_call(argument)?
        {
            let column = format!("__argument_{}", computed.len());
            computed.push(std::mem::replace(argument, col(&column)).alias(column));
            *call = call.clone().alias(name);
        }
    }
    if computed.is_empty() {
        return Ok(None);
    }
    let columns = aggregate.input.schema().columns().into_iter().map(Expr::Column);
    let input = LogicalPlanBuilder::from(Arc::clone(&aggregate.input))
        .project(columns.chain(computed))?
        .build()?;
    Ok(Some(LogicalPlan::Aggregate(Aggregate::try_new(
        input.into(),
        aggregate.group_expr.clone(),
        calls,
    )?)))
}

fn is_tensor_call(expr: &Expr) -> Result<bool> {
    expr.exists(|expr| {
        Ok(matches!(expr, Expr::ScalarFunction(call) if needs_shape(&call.func, 0).is_some()))
    })
    .map(|found| found && !expr.contains_outer())
}

/// Merges projections into scans, and fetches wide columns only for the winners of a top-k.
#[derive(Debug)]
pub(super) struct PushIntoScans;

type Plan = Arc<dyn ExecutionPlan>;

fn merge_projection(plan: &Plan) -> Result<Option<Plan>> {
    let Some(projection) = plan.downcast_ref::<ProjectionExec>() else { return Ok(None) };
    let Some(scan) = projection.input().downcast_ref::<ScanExec>() else { return Ok(None) };
    // What the scan computes once for several uses must not be computed for each.
    let mut uses = vec![0; scan.scan.exprs.len()];
    for output in projection.expr() {
        output.expr.apply(|expr| {
            expr.downcast_ref::<Column>().into_iter().for_each(|column| {
                uses.get_mut(column.index()).into_iter().for_each(|uses| *uses += 1)
            });
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    // A lambda's variables are numbered after the columns of the plan that it was made for.
    let has_lambda = projection
        .expr()
        .iter()
        .any(|output| output.expr.exists(|expr| Ok(expr.is::<LambdaExpr>())).unwrap_or(true));
    if has_lambda
        || uses
            .iter()
            .enumerate()
            .any(|(index, &uses)| uses > 1 && scan.source_column(index).is_none())
    {
        return Ok(None);
    }
    let exprs = scan.projection().try_merge(projection.projection_expr())?.expr_iter().collect();
    Ok(Some(ScanExec::plan(Scan { exprs, schema: plan.schema(), ..scan.scan.clone() })))
}

/// Tells a scan of the top-k above it.
fn announce_top(plan: &Plan) -> Option<Plan> {
    let sort = plan.downcast_ref::<SortExec>()?;
    let (scan, first) = (&sort.input().downcast_ref::<ScanExec>()?.scan, sort.expr().first());
    let key = Arc::clone(&scan.exprs[first.expr.downcast_ref::<Column>()?.index()]);
    let top = Some(Top {
        key,
        k: sort.fetch().filter(|_| scan.limit.is_none())?,
        descending: first.options.descending,
    });
    Some(Arc::new(
        SortExec::new(sort.expr().clone(), ScanExec::plan(Scan { top, ..scan.clone() }))
            .with_fetch(sort.fetch()),
    ))
}

fn defer_wide_columns(plan: &Plan) -> Result<Option<Plan>> {
    let Some(sort) = plan
        .downcast_ref::<SortExec>()
        .filter(|sort| sort.fetch().is_some_and(|k| k <= MAX_DEFERRED_ROWS))
    else {
        return Ok(None);
    };
    let Some(scan) = sort.input().downcast_ref::<ScanExec>() else { return Ok(None) };
    let (dataset, keys): (_, Vec<_>) = (
        &scan.scan.dataset,
        sort.expr().iter().flat_map(|key| collect_columns(&key.expr)).collect(),
    );
    let is_late = |&index: &usize| {
        scan.source_column(index).is_some_and(|column| dataset.row_bytes(column) > NARROW_BYTES)
            && keys.iter().all(|key| key.index() != index)
    };
    let late: Vec<_> = (0..scan.scan.exprs.len()).filter(is_late).collect();
    if late.is_empty() || !dataset.fragments.iter().all(|fragment| fragment.is_seekable()) {
        return Ok(None);
    }
    scan.defer(late, |narrow| {
        Ok(Arc::new(SortExec::new(sort.expr().clone(), narrow).with_fetch(sort.fetch())))
    })
    .map(Some)
}

impl PhysicalOptimizerRule for PushIntoScans {
    fn name(&self) -> &str {
        "hurray_push_into_scans"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let options = HurrayOptions::of(config);
        if !options.pushdown {
            return Ok(plan);
        }
        let rewrite = |plan: Plan| {
            let announced = announce_top(&plan);
            let deferred = if options.late_fetch {
                defer_wide_columns(announced.as_ref().unwrap_or(&plan))?
            } else {
                None
            };
            Ok(merge_projection(&plan)?
                .or(deferred)
                .or(announced)
                .map_or(Transformed::no(plan), Transformed::yes))
        };
        Ok(plan.transform_up(rewrite)?.data)
    }
}
