//! Keeping the order of rows that only pass through filters and projections.
//!
//! DataFusion deals their batches out to its partitions, and collects them in any order.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::datasource::sink::DataSinkExec;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::limit::{GlobalLimitExec, LocalLimitExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::unnest::UnnestExec;
use datafusion::physical_plan::{
    ExecutionPlanProperties, Partitioning, replace_children_if_necessary,
};

use super::Plan;
use crate::sql::exec::NumberedExec;
use crate::sql::nearest::NearestJoinExec;

#[derive(Debug)]
pub(super) struct KeepRowOrder;

fn passes_rows_on(node: &Plan) -> bool {
    node.is::<DataSinkExec>()
        || node.is::<CoalescePartitionsExec>()
        || node.is::<CooperativeExec>()
        || node.is::<ProjectionExec>()
        || node.is::<FilterExec>()
        || node.is::<UnnestExec>()
        || node.is::<GlobalLimitExec>()
        || node.is::<LocalLimitExec>()
}

/// `node` in one partition, if its rows come straight from a source that has one.
fn undealt(node: &Plan) -> Result<Option<Plan>> {
    let [input] = node.children()[..] else {
        let is_source = node.children().is_empty() || node.is::<NearestJoinExec>();
        let is_ordered = is_source && node.output_partitioning().partition_count() == 1;
        return Ok(is_ordered.then(|| Arc::clone(node)));
    };
    let deals = node.is::<RepartitionExec>()
        && matches!(node.output_partitioning(), Partitioning::RoundRobinBatch(_));
    if deals {
        return undealt(input);
    }
    if !passes_rows_on(node) {
        return Ok(None);
    }
    let replace = |input| replace_children_if_necessary(Arc::clone(node), vec![input]);
    undealt(input)?.map(replace).transpose()
}

impl PhysicalOptimizerRule for KeepRowOrder {
    fn name(&self) -> &str {
        "hurray_keep_row_order"
    }

    fn schema_check(&self) -> bool {
        true
    }

    fn optimize(&self, plan: Plan, _: &ConfigOptions) -> Result<Plan> {
        let in_order = |node: Plan| {
            if node.is::<NearestJoinExec>() {
                let in_order = |side: Plan| Ok(Transformed::yes(undealt(&side)?.unwrap_or(side)));
                return node.map_children(in_order);
            }
            let is_numbered = node.is::<NumberedExec>();
            let input = if is_numbered { undealt(node.children()[0])? } else { None };
            let Some(input) = input else { return Ok(Transformed::no(node)) };
            // The nodes above were planned for as many partitions as it had.
            let partitions = node.output_partitioning().partition_count();
            let mut numbered = NumberedExec::plan(input);
            if partitions > 1 {
                let dealing = Partitioning::RoundRobinBatch(partitions);
                numbered = Arc::new(RepartitionExec::try_new(numbered, dealing)?);
            }
            Ok(Transformed::yes(numbered))
        };
        let plan = plan.transform_up(in_order)?.data;
        Ok(undealt(&plan)?.unwrap_or(plan))
    }
}
