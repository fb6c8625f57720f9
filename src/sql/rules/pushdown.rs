//! Moving work into the scan, where it runs on all cores and on data that is still cached.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::Operator;
use datafusion::physical_expr::expressions::{BinaryExpr, Column, lit};
use datafusion::physical_expr::utils::{collect_columns, split_conjunction};
use datafusion::physical_expr::window::StandardWindowExpr;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::windows::{BoundedWindowAggExec, WindowUDFExpr};

use super::Plan;
use super::top_k::{self, has_lambda};
use crate::scan::Scan;
use crate::sql::HurrayOptions;
use crate::sql::exec::ScanExec;

#[derive(Debug)]
pub(super) struct PushIntoScans;

fn merge_projection(projection: &ProjectionExec) -> Result<Option<Plan>> {
    let Some(scan) = projection.input().downcast_ref::<ScanExec>() else { return Ok(None) };
    let mut uses = vec![0; scan.scan.exprs.len()];
    for output in projection.expr() {
        output.expr.apply(|expr| {
            if let Some(count) =
                expr.downcast_ref::<Column>().and_then(|column| uses.get_mut(column.index()))
            {
                *count += 1;
            }
            Ok(TreeNodeRecursion::Continue)
        })?;
    }
    // What the scan computes once for several uses must not be computed for each.
    let repeats_work =
        uses.iter().enumerate().any(|(index, &uses)| uses > 1 && scan.is_costly(index));
    if repeats_work || projection.expr().iter().any(|output| has_lambda(&output.expr)) {
        return Ok(None);
    }
    let exprs = scan.projection().try_merge(projection.projection_expr())?.expr_iter().collect();
    Ok(Some(ScanExec::plan(Scan { exprs, schema: projection.schema(), ..scan.scan.clone() })))
}

/// Takes the filters that could not be pushed down before: those on a row's number or a subquery.
fn merge_filter(filter: &FilterExec) -> Result<Option<Plan>> {
    let Some(scan) = filter.input().downcast_ref::<ScanExec>() else { return Ok(None) };
    let predicate = filter.predicate();
    let suits = scan.scan.limit.is_none()
        && filter.projection().is_none()
        && filter.fetch().is_none()
        && !has_lambda(predicate)
        && !collect_columns(predicate).iter().any(|column| scan.is_costly(column.index()));
    if !suits {
        return Ok(None);
    }
    let mut merged = scan.scan.clone();
    for condition in split_conjunction(predicate) {
        merged.filters.push(scan.projection().unproject_expr(condition)?);
    }
    Ok(Some(ScanExec::plan(merged)))
}

/// `row_number() OVER ()` of a whole table is each row's address, counted from 1.
fn number_rows(window: &BoundedWindowAggExec) -> Option<Plan> {
    let scan = &window.input().downcast_ref::<ScanExec>()?.scan;
    let [call] = window.window_expr() else { return None };
    let function = call.as_any().downcast_ref::<StandardWindowExpr>()?.get_standard_func_expr();
    let suits = function.as_any().downcast_ref::<WindowUDFExpr>()?.fun().name() == "row_number"
        && call.partition_by().is_empty()
        && call.order_by().is_empty()
        && scan.filters.is_empty()
        && scan.dataset.rows().is_some();
    suits.then(|| {
        let mut numbered = Scan { schema: window.schema(), ..scan.clone() };
        numbered.exprs.push(Arc::new(BinaryExpr::new(scan.address(), Operator::Plus, lit(1u64))));
        ScanExec::plan(numbered)
    })
}

fn push_into_scan(node: &Plan) -> Result<Option<Plan>> {
    if let Some(projection) = node.downcast_ref() {
        return merge_projection(projection);
    }
    if let Some(filter) = node.downcast_ref() {
        return merge_filter(filter);
    }
    Ok(node.downcast_ref().and_then(number_rows))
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
        let rewrite = |node: Plan| {
            let mut rewritten = top_k::plan(&node, &options)?;
            if rewritten.is_none() && options.pushdown {
                rewritten = push_into_scan(&node)?;
            }
            Ok(rewritten.map_or(Transformed::no(node), Transformed::yes))
        };
        Ok(plan.transform_up(rewrite)?.data)
    }
}
