//! Stable pages of rows that have no address: those of tables in memory, of `unnest`, and of
//! expressions with lambdas. They are numbered as they come, and the number is the last sort key.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::unnest::UnnestExec;

use super::{Plan, top_k};
use crate::sql::exec::NumberedExec;

#[derive(Debug)]
pub(super) struct NumberRows;

fn comes_from_one_source(plan: &Plan) -> bool {
    let is_row_wise =
        plan.is::<ProjectionExec>() || plan.is::<FilterExec>() || plan.is::<UnnestExec>();
    match plan.children()[..] {
        [] => true,
        [input] => is_row_wise && comes_from_one_source(input),
        _ => false,
    }
}

fn stable(sort: &SortExec) -> Result<Option<Plan>> {
    // A scan's own addresses are better, since they let it drop rows and fetch columns late.
    if !comes_from_one_source(sort.input()) || top_k::with_address(sort.input())?.is_some() {
        return Ok(None);
    }
    let numbered = NumberedExec::plan(Arc::clone(sort.input()));
    top_k::without_address(top_k::sorted_by_address(sort, numbered), sort).map(Some)
}

impl PhysicalOptimizerRule for NumberRows {
    fn name(&self) -> &str {
        "hurray_number_rows"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let rewrite = |node: Plan| {
            let rewritten = top_k::replace_paged_sort(&node, &stable)?;
            Ok(rewritten.map_or(Transformed::no(node), Transformed::yes))
        };
        Ok(plan.transform_up(rewrite)?.data)
    }
}
