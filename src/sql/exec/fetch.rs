//! The plan node that fetches wide columns for the winners of a top-k.

use std::fmt;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{SchemaRef, UInt64Type};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{
    Distribution, EquivalenceProperties, LexOrdering, OrderingRequirements, Partitioning,
};
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::TryStreamExt;

use crate::scan::{Expr, Fetch};
use crate::sql::HurrayOptions;
use crate::store::ReadOptions;

/// Its input has addresses in place of the late columns. It does not claim to keep the order of its
/// input, since a sort by a late column would then be moved below it, and sort the addresses.
/// Instead it requires and promises the one order that it was made for.
#[derive(Clone, Debug)]
pub(super) struct FetchExec {
    input: Arc<dyn ExecutionPlan>,
    late: Arc<[usize]>,
    fetch: Fetch,
    options: ReadOptions,
    order: Option<LexOrdering>,
    properties: Arc<PlanProperties>,
}

impl FetchExec {
    pub fn new(
        input: Arc<dyn ExecutionPlan>,
        schema: SchemaRef,
        late: Vec<usize>,
        fetch: Fetch,
        options: ReadOptions,
    ) -> Self {
        let order = input.downcast_ref::<SortExec>().map(|sort| sort.expr().clone());
        let properties = PlanProperties::new(
            EquivalenceProperties::new_with_orderings(schema, order.clone()),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Self { input, late: late.into(), fetch, options, order, properties: properties.into() }
    }

    fn complete(&self, batch: &RecordBatch, options: &ReadOptions) -> crate::Result<RecordBatch> {
        let addresses = batch.column(self.late[0]).as_primitive::<UInt64Type>().values();
        let mut arrays = batch.columns().to_vec();
        for (&index, array) in self.late.iter().zip(self.fetch.read(addresses, options)?) {
            arrays[index] = array;
        }
        Ok(RecordBatch::try_new(self.schema(), arrays)?)
    }
}

impl DisplayAs for FetchExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl ExecutionPlan for FetchExec {
    fn name(&self) -> &str {
        "HurrayFetchExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        vec![&self.input]
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        vec![Distribution::SinglePartition]
    }

    fn required_input_ordering(&self) -> Vec<Option<OrderingRequirements>> {
        vec![self.order.clone().map(Into::into)]
    }

    fn with_new_children(
        self: Arc<Self>,
        mut children: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(Arc::new(Self { input: children.swap_remove(0), ..Self::clone(&self) }))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let options = HurrayOptions::reading(&context, &self.options);
        let node = Arc::new((self.clone(), options));
        let batches = self.input.execute(partition, context)?.and_then(move |batch| {
            let node = Arc::clone(&node);
            crate::sql::blocking(move || node.0.complete(&batch, &node.1))
        });
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
