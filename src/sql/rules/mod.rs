//! What we add to DataFusion's planning, and what we take from it.

mod copy;
mod dynamic_filters;
mod hoist;
mod literals;
mod memory;
mod operators;
mod optimizer;
mod passthrough;
mod pushdown;
mod row_order;
mod shapes;
mod ties;
mod top_k;
pub(crate) mod wide_rows;

use std::sync::Arc;

pub(super) use copy::FileType;
use datafusion::execution::SessionStateBuilder;
#[cfg(feature = "cluster")]
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlan;
#[cfg(feature = "cluster")]
pub(crate) use optimizer::{finish_logical_plan, physical_planner};
pub(crate) use passthrough::{Passthrough, Purpose};

use super::sample::SamplePlanner;
use super::statement::ValuesPlanner;
use crate::expr::semantics::ExactValues;
use crate::expr::semantics::subqueries::OuterTypes;
use crate::{Format, Storage};

type Plan = Arc<dyn ExecutionPlan>;

/// The rules that suit one process, but not a cluster.
#[cfg(feature = "cluster")]
pub(crate) fn is_local(rule: &dyn PhysicalOptimizerRule) -> bool {
    let local: [&dyn PhysicalOptimizerRule; 3] =
        [&memory::AverageInOneStep, &memory::AccountForWindows, &ties::NumberRows];
    local.iter().any(|known| known.name() == rule.name())
}

pub(super) fn install(builder: &mut SessionStateBuilder, storage: &Storage, formats: &[Format]) {
    let planners = builder.expr_planners().get_or_insert_default();
    planners.insert(0, Arc::new(literals::NumberLists));
    planners.insert(0, Arc::new(operators::NoSpaceshipOnVectors));
    planners.insert(0, Arc::new(operators::InstantsInOneZone));
    let planners = builder.relation_planners().get_or_insert_default();
    planners.push(Arc::new(SamplePlanner));
    planners.push(Arc::new(ValuesPlanner));

    let analyzers = &mut builder.analyzer().get_or_insert_default().rules;
    analyzers.insert(0, Arc::new(shapes::KeepShapes));
    analyzers.insert(0, Arc::new(OuterTypes));
    analyzers.push(Arc::new(hoist::HoistComputations));
    analyzers.push(Arc::new(ExactValues));
    analyzers
        .push(Arc::new(copy::CopyRule { storage: storage.clone(), formats: formats.to_vec() }));
    optimizer::install(builder);

    let physical = &mut builder.physical_optimizers().get_or_insert_default().rules;
    // It panics on float keys, and orders them and NULLs in a way of its own.
    physical.retain(|rule| rule.name() != "LimitAggregation");
    for rule in physical.iter_mut().filter(|rule| rule.name().starts_with("FilterPushdown")) {
        *rule = Arc::new(dynamic_filters::OnlyByUniqueNames(Arc::clone(rule)));
    }
    physical.insert(0, Arc::new(ties::NumberRows));
    physical.insert(1, Arc::new(pushdown::PushIntoScans));
    physical.insert(2, Arc::new(memory::AverageInOneStep));
    physical.push(Arc::new(row_order::KeepRowOrder));
    physical.push(Arc::new(memory::AccountForWindows));
    physical.push(Arc::new(wide_rows::WideRows));
}
