//! Keeping the memory of aggregates and windows near their work, and within the session's limit.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::execution::memory_pool::MemoryConsumer;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::aggregates::{AggregateExec, AggregateMode};
use datafusion::physical_plan::replace_children_if_necessary;
use datafusion::physical_plan::windows::WindowAggExec;
use futures::StreamExt;

use super::{Passthrough, Plan, Purpose};
use crate::expr::functions::is_tensor_avg;
use crate::mapping::size::batch_bytes;

/// In two steps, each partition would keep a vector of sums for every group, and so would the merge.
#[derive(Debug)]
pub(super) struct AverageInOneStep;

fn in_one_step(node: &Plan) -> Option<Result<AggregateExec>> {
    let last = node.downcast_ref::<AggregateExec>()?;
    let first = last.input().downcast_ref::<AggregateExec>()?;
    let suits = *first.mode() == AggregateMode::Partial
        && !first.group_expr().is_empty()
        && first.group_expr().is_single()
        && first.aggr_expr().iter().any(|aggregate| is_tensor_avg(aggregate.fun()));
    suits.then(|| {
        AggregateExec::try_new(
            AggregateMode::Single,
            first.group_expr().clone(),
            first.aggr_expr().to_vec(),
            first.filter_expr().to_vec(),
            Arc::clone(first.input()),
            first.input_schema(),
        )
    })
}

impl PhysicalOptimizerRule for AverageInOneStep {
    fn name(&self) -> &str {
        "hurray_average_in_one_step"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let merge = |node: Plan| {
            Ok(match in_one_step(&node).transpose()? {
                Some(single) => Transformed::yes(Arc::new(single) as Plan),
                None => Transformed::no(node),
            })
        };
        Ok(plan.transform_up(merge)?.data)
    }
}

/// A window over whole partitions collects all its rows, without telling the memory pool.
#[derive(Debug)]
pub(super) struct AccountForWindows;

fn reserving(input: Plan) -> Plan {
    Passthrough::plan(Purpose::Reserve, input, |input, partition, context| {
        let reservation = MemoryConsumer::new("a window").register(context.memory_pool());
        let batches = input.execute(partition, context)?.map(move |batch| {
            let batch = batch?;
            // The window holds the batches, and then their concatenation too.
            reservation.try_grow(2 * batch_bytes(&batch))?;
            Ok(batch)
        });
        Ok(batches.boxed())
    })
}

impl PhysicalOptimizerRule for AccountForWindows {
    fn name(&self) -> &str {
        "hurray_account_for_windows"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let account = |node: Plan| {
            let Some(window) = node.downcast_ref::<WindowAggExec>() else {
                return Ok(Transformed::no(node));
            };
            let input = reserving(Arc::clone(window.input()));
            replace_children_if_necessary(node, vec![input]).map(Transformed::yes)
        };
        Ok(plan.transform_up(account)?.data)
    }
}
