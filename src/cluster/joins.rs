//! Joins that are right only if one process sees all rows of their right side.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, Result};
use datafusion::physical_expr::Partitioning;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec, PartitionMode};
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::{ExecutionPlanProperties, replace_children_if_necessary};

use super::Plan;
use super::partitions::in_one_partition;

/// Whether the partitions of a join share its left side, and a record of which rows there matched.
fn shares_matches(node: &Plan) -> bool {
    use JoinType::*;
    let broadcast =
        node.downcast_ref::<HashJoinExec>().filter(|join| join.mode == PartitionMode::CollectLeft);
    let kind = node
        .downcast_ref()
        .map(NestedLoopJoinExec::join_type)
        .or(broadcast.map(HashJoinExec::join_type));
    matches!(kind, Some(Left | Full | LeftSemi | LeftAnti | LeftMark))
}

/// Gives each such join one task. Several would each report left rows by their own matches.
pub(super) fn gather_right_sides(plan: Plan) -> Result<Plan> {
    let gather = |node: Plan| {
        let partitioning = node.output_partitioning().clone();
        if !shares_matches(&node) || partitioning.partition_count() == 1 {
            return Ok(Transformed::no(node));
        }
        // Ballista drops a gathering that nothing requires, and even an endless limit requires one.
        let right = GlobalLimitExec::new(in_one_partition(node.children()[1]), 0, None);
        let sides = vec![Arc::clone(node.children()[0]), Arc::new(right)];
        let join = replace_children_if_necessary(node, sides)?;
        Ok(Transformed::yes(match partitioning {
            // The nodes above may rely on it.
            Partitioning::Hash(..) => Arc::new(RepartitionExec::try_new(join, partitioning)?),
            _ => join,
        }))
    };
    Ok(plan.transform_up(gather)?.data)
}
