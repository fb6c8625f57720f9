//! A plan node that keeps its input's rows and their order, and changes how they are produced.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::stream::BoxStream;

use super::Plan;

type Batches = BoxStream<'static, Result<RecordBatch>>;
type Run = dyn Fn(&Plan, usize, Arc<TaskContext>) -> Result<Batches> + Send + Sync;

/// What a node is there for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Purpose {
    /// Stopping filters while they are pushed down.
    Barrier,
    /// Charging the memory pool for the rows that pass.
    Reserve,
    RowLimit(usize),
    BatchSize(usize),
    #[cfg(feature = "cluster")]
    Cluster,
}

pub(crate) struct Passthrough {
    pub purpose: Purpose,
    input: Plan,
    properties: Arc<PlanProperties>,
    run: Arc<Run>,
}

impl Passthrough {
    pub fn plan(
        purpose: Purpose,
        input: Plan,
        run: impl Fn(&Plan, usize, Arc<TaskContext>) -> Result<Batches> + Send + Sync + 'static,
    ) -> Plan {
        Self::assemble(purpose, input, Arc::new(run))
    }

    fn assemble(purpose: Purpose, input: Plan, run: Arc<Run>) -> Plan {
        let properties = Arc::clone(input.properties());
        Arc::new(Self { purpose, input, properties, run })
    }
}

impl fmt::Debug for Passthrough {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct(self.name()).field("input", &self.input).finish()
    }
}

impl DisplayAs for Passthrough {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        match self.purpose {
            Purpose::RowLimit(rows) | Purpose::BatchSize(rows) => {
                write!(f, "{}: rows={rows}", self.name())
            }
            _ => f.write_str(self.name()),
        }
    }
}

impl ExecutionPlan for Passthrough {
    fn name(&self) -> &str {
        match self.purpose {
            Purpose::Barrier => "HurrayBarrierExec",
            Purpose::Reserve => "HurrayReserveExec",
            Purpose::RowLimit(_) => "HurrayRowLimitExec",
            Purpose::BatchSize(_) => "HurrayBatchSizeExec",
            #[cfg(feature = "cluster")]
            Purpose::Cluster => "HurrayClusterExec",
        }
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn maintains_input_order(&self) -> Vec<bool> {
        vec![true]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(Self::assemble(self.purpose, children.swap_remove(0), Arc::clone(&self.run)))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        Ok(Box::pin(RecordBatchStreamAdapter::new(
            self.schema(),
            (self.run)(&self.input, partition, context)?,
        )))
    }
}
