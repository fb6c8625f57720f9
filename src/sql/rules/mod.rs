//! What we add to DataFusion's planning.

mod literals;
mod operators;
mod passthrough;
mod pushdown;
mod shapes;
pub(crate) mod wide_rows;

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
pub(crate) use passthrough::{Passthrough, Purpose};

use super::write::CopyRule;
use crate::{Format, Storage};

pub(super) fn install(builder: &mut SessionStateBuilder, storage: &Storage, formats: &[Format]) {
    let planners = builder.expr_planners().get_or_insert_default();
    planners.insert(0, Arc::new(literals::NumberLists));
    planners.insert(0, Arc::new(operators::NoSpaceshipOnVectors));
    let analyzers = &mut builder.analyzer().get_or_insert_default().rules;
    analyzers.insert(0, Arc::new(shapes::KeepShapes));
    analyzers.push(Arc::new(pushdown::ProjectTensorCalls));
    analyzers.push(Arc::new(CopyRule { storage: storage.clone(), formats: formats.to_vec() }));
    let physical = &mut builder.physical_optimizers().get_or_insert_default().rules;
    physical.insert(0, Arc::new(pushdown::PushIntoScans));
    physical.push(Arc::new(wide_rows::WideRows));
}
