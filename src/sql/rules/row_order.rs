//! Keeping the order of rows that only pass through filters and projections.
//!
//! DataFusion deals their batches out to its partitions, and collects them in any order.

use std::sync::Arc;

use datafusion::common::Result;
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
        let is_source = node.children().is_empty();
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
        Ok(undealt(&plan)?.unwrap_or(plan))
    }
}
