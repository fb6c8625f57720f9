//! Keeping filters from being pushed onto the wrong column.
//!
//! A join passes a filter to its inputs by the names of its columns, which a physical plan has
//! without their tables. With two columns called `id`, the filter may land on the other. So while
//! DataFusion pushes filters down, each node where a name could mislead has a barrier above it.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::union::{InterleaveExec, UnionExec};
use futures::StreamExt;

use super::{Passthrough, Plan, Purpose};

#[derive(Debug)]
pub(super) struct OnlyByUniqueNames(pub Arc<dyn PhysicalOptimizerRule + Send + Sync>);

fn names(plan: &Plan) -> Vec<String> {
    plan.schema().fields().iter().map(|field| field.name().clone()).collect()
}

fn has_repeats(names: Vec<String>) -> bool {
    let count = names.len();
    HashSet::<String>::from_iter(names).len() < count
}

fn could_mislead(node: &Plan) -> bool {
    let children = node.children();
    if node.is::<UnionExec>() || node.is::<InterleaveExec>() {
        let own = names(node);
        return children.into_iter().any(|child| names(child) != own) || has_repeats(own);
    }
    !children.is_empty()
        && (has_repeats(children.into_iter().flat_map(names).collect()) || has_repeats(names(node)))
}

impl PhysicalOptimizerRule for OnlyByUniqueNames {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }

    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let add_barrier = |node: Plan| {
            if !could_mislead(&node) {
                return Ok(Transformed::no(node));
            }
            let run =
                |input: &Plan, partition, context| Ok(input.execute(partition, context)?.boxed());
            Ok(Transformed::yes(Passthrough::plan(Purpose::Barrier, node, run)))
        };
        let remove_barrier = |node: Plan| {
            Ok(match node.downcast_ref() {
                Some(Passthrough { purpose: Purpose::Barrier, .. }) => {
                    Transformed::yes(Arc::clone(node.children()[0]))
                }
                _ => Transformed::no(node),
            })
        };
        let pushed = self.0.optimize(plan.transform_up(add_barrier)?.data, config)?;
        Ok(pushed.transform_up(remove_barrier)?.data)
    }
}
