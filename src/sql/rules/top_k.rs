//! `ORDER BY … LIMIT` over a scan.
//!
//! The scan adds each row's address, which becomes the last key of the sort. Ties then go to the
//! earlier row, however the rows are dealt out, so pages neither repeat nor skip any. The scan is
//! also told of the sort, so that it can drop rows that cannot win. Wide columns stay behind, and
//! are fetched by address for the winners alone.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::TreeNode;
use datafusion::physical_expr::expressions::{Column, LambdaExpr};
use datafusion::physical_expr::projection::ProjectionExpr;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, PhysicalSortExpr};
use datafusion::physical_plan::filter::{FilterExec, FilterExecBuilder};
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::{ExecutionPlan, replace_children_if_necessary};

use super::Plan;
use crate::scan::{Top, without_wrappers};
use crate::sql::HurrayOptions;
use crate::sql::exec::ScanExec;

/// Columns whose rows are at most this wide are cheaper to carry than to fetch again.
const NARROW_BYTES: usize = 32;
/// Past this many rows, fetching them one by one no longer beats scanning.
const MAX_DEFERRED_ROWS: usize = 10_000;

/// The new plan for `node`, if it takes some of the sorted rows of a scan.
pub(super) fn plan(node: &Plan, options: &HurrayOptions) -> Result<Option<Plan>> {
    replace_paged_sort(node, &|sort| stable(sort, options))
}

type Replace<'a> = dyn Fn(&SortExec) -> Result<Option<Plan>> + 'a;

/// `node` with another sort, if it takes some of a sort's rows and `replace` gives one.
pub(super) fn replace_paged_sort(node: &Plan, replace: &Replace) -> Result<Option<Plan>> {
    if let Some(sort) = node.downcast_ref::<SortExec>().filter(|sort| sort.fetch().is_some()) {
        return replace(sort);
    }
    // The last page may have only an `OFFSET`.
    if node.is::<GlobalLimitExec>() { replace_below(node, replace) } else { Ok(None) }
}

/// Looks through the projections between `node` and a sort.
fn replace_below(node: &Plan, replace: &Replace) -> Result<Option<Plan>> {
    let input = node.children()[0];
    let sorted = match input.downcast_ref::<SortExec>() {
        Some(sort) => replace(sort)?,
        None if input.is::<ProjectionExec>() => replace_below(input, replace)?,
        None => None,
    };
    sorted.map(|sorted| replace_children_if_necessary(Arc::clone(node), vec![sorted])).transpose()
}

/// A lambda's variables are numbered after the columns of the plan that it was made for.
pub(super) fn has_lambda(expr: &Arc<dyn PhysicalExpr>) -> bool {
    expr.exists(|expr| Ok(expr.is::<LambdaExpr>())).unwrap_or(true)
}

fn column(plan: &Plan, index: usize) -> ProjectionExpr {
    let name = plan.schema().field(index).name().clone();
    ProjectionExpr::new(Arc::new(Column::new(&name, index)), name)
}

fn last_column(plan: &Plan) -> ProjectionExpr {
    column(plan, plan.schema().fields().len() - 1)
}

/// `plan` with a last column of addresses, if its rows come from a scan one by one.
pub(super) fn with_address(plan: &Plan) -> Result<Option<Plan>> {
    if let Some(scan) = plan.downcast_ref::<ScanExec>() {
        return Ok(Some(ScanExec::plan(scan.scan.clone().with_address())));
    }
    if let Some(projection) = plan.downcast_ref::<ProjectionExec>()
        && !projection.expr().iter().any(|output| has_lambda(&output.expr))
        && let Some(input) = with_address(projection.input())?
    {
        let outputs: Vec<_> =
            projection.expr().iter().cloned().chain([last_column(&input)]).collect();
        return Ok(Some(Arc::new(ProjectionExec::try_new(outputs, input)?)));
    }
    if let Some(filter) = plan.downcast_ref::<FilterExec>()
        && filter.projection().is_none()
        && !has_lambda(filter.predicate())
        && let Some(input) = with_address(filter.input())?
    {
        return Ok(Some(Arc::new(
            FilterExecBuilder::new(Arc::clone(filter.predicate()), input).build()?,
        )));
    }
    Ok(None)
}

/// `sort` over `input`, whose last column breaks ties.
pub(super) fn sorted_by_address(sort: &SortExec, input: Plan) -> Plan {
    let mut keys = sort.expr().clone();
    keys.push(PhysicalSortExpr::new_default(last_column(&input).expr).asc().nulls_last());
    Arc::new(SortExec::new(keys, input).with_fetch(sort.fetch()))
}

/// The columns of `rows` that `sort` had.
pub(super) fn without_address(rows: Plan, sort: &SortExec) -> Result<Plan> {
    let outputs: Vec<_> =
        (0..sort.schema().fields().len()).map(|index| column(&rows, index)).collect();
    Ok(Arc::new(ProjectionExec::try_new(outputs, rows)?))
}

fn stable(sort: &SortExec, options: &HurrayOptions) -> Result<Option<Plan>> {
    let Some(mut input) = with_address(sort.input())? else { return Ok(None) };
    let sorted = |input| sorted_by_address(sort, input);
    if let Some(announced) = announce(sort, &input, options.recall.0).filter(|_| options.pushdown) {
        input = announced;
    }
    let scan = input.downcast_ref::<ScanExec>().filter(|_| options.pushdown && options.late_fetch);
    let winners = match scan.map(|scan| (scan, late_columns(sort, scan))) {
        Some((scan, late)) if !late.is_empty() => scan.defer(late, sorted),
        _ => sorted(input),
    };
    without_address(winners, sort).map(Some)
}

/// Tells a scan of the top-k above it.
fn announce(sort: &SortExec, input: &Plan, recall: f64) -> Option<Plan> {
    let mut scan = input.downcast_ref::<ScanExec>()?.scan.clone();
    let first = sort.expr().first();
    let key: &Arc<dyn PhysicalExpr> = without_wrappers(&first.expr);
    scan.top = Some(Top {
        key: Arc::clone(&scan.exprs[key.downcast_ref::<Column>()?.index()]),
        k: sort.fetch().filter(|_| scan.limit.is_none())?,
        descending: first.options.descending,
        nulls_first: first.options.nulls_first,
        recall,
    });
    Some(ScanExec::plan(scan))
}

/// The outputs of `scan` that are better fetched after the sort.
fn late_columns(sort: &SortExec, scan: &ScanExec) -> Vec<usize> {
    let dataset = &scan.scan.dataset;
    let is_few = sort.fetch().is_some_and(|k| k <= MAX_DEFERRED_ROWS);
    // On an object store, fetching after an index has answered would take another round.
    let has_remote_index = dataset.is_remote()
        && dataset.indexes.as_ref().is_some_and(|it| it.listed.is_some() && it.may_exist());
    if !is_few || !dataset.is_seekable() || has_remote_index {
        return Vec::new();
    }
    let keys: Vec<_> = sort.expr().iter().flat_map(|key| collect_columns(&key.expr)).collect();
    let is_late = |&index: &usize| {
        scan.source_column(index).is_some_and(|column| dataset.row_bytes(column) > NARROW_BYTES)
            && keys.iter().all(|key| key.index() != index)
    };
    (0..scan.scan.exprs.len()).filter(is_late).collect()
}
