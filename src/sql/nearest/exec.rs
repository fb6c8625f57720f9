//! A join by distance in a physical plan.

use std::fmt;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, Schema};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::{Distribution, EquivalenceProperties, Partitioning, PhysicalExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::metrics::{ExecutionPlanMetricsSet, MetricsSet};
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{
    DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties, execute_stream,
};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::runtime::Handle;

use super::pairs::{Joiner, spooled};
use super::spec::JoinSpec;
use crate::runtime::pipeline::{Emit, Pipeline};
use crate::scan::{Scan, ScanMetrics};
use crate::sql::HurrayOptions;
use crate::sql::exec::ScanExec;
use crate::store::ReadOptions;
use crate::write::WriteOptions;

type Plan = Arc<dyn ExecutionPlan>;

#[derive(Debug)]
pub(crate) struct NearestJoinExec {
    /// The last column of each is its vector, which is not passed on.
    inputs: Vec<Plan>,
    pub spec: JoinSpec,
    properties: Arc<PlanProperties>,
    metrics: ExecutionPlanMetricsSet,
}

impl NearestJoinExec {
    pub fn plan(inputs: Vec<Plan>, spec: JoinSpec) -> Plan {
        let mut fields = Vec::new();
        for (input, may_be_missing) in inputs.iter().zip([false, spec.keeps_unmatched]) {
            let schema = input.schema();
            let columns = schema.fields().iter().take(schema.fields().len() - 1);
            fields.extend(
                columns
                    .map(|it| Field::clone(it).with_nullable(it.is_nullable() || may_be_missing)),
            );
        }
        let properties = PlanProperties::new(
            EquivalenceProperties::new(Schema::new(fields).into()),
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        Arc::new(Self {
            inputs,
            spec,
            properties: properties.into(),
            metrics: ExecutionPlanMetricsSet::new(),
        })
    }

    /// The right side, if it can be read again and again where it is.
    fn right_scan(&self) -> Option<Scan> {
        let right = &self.inputs[1];
        let right = right.downcast_ref::<CooperativeExec>().map_or(right, CooperativeExec::input);
        let exec = right.downcast_ref::<ScanExec>()?;
        let scan = &exec.scan;
        let is_volatile = scan.filters.iter().chain(&scan.exprs).any(is_volatile);
        exec.source_column(scan.exprs.len() - 1)?;
        (scan.dataset.is_seekable() && scan.limit.is_none() && scan.top.is_none() && !is_volatile)
            .then(|| scan.clone())
    }
}

/// The batches of `stream`, for a thread that is none of the runtime's.
fn pulled(
    mut stream: SendableRecordBatchStream,
    runtime: Handle,
) -> impl Iterator<Item = crate::Result<RecordBatch>> {
    std::iter::from_fn(move || runtime.block_on(stream.next())).map(|batch| Ok(batch?))
}

impl DisplayAs for NearestJoinExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: {}", self.name(), self.spec)
    }
}

impl ExecutionPlan for NearestJoinExec {
    fn name(&self) -> &str {
        "HurrayNearestJoinExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        self.inputs.iter().collect()
    }

    fn required_input_distribution(&self) -> Vec<Distribution> {
        vec![Distribution::SinglePartition; 2]
    }

    fn benefits_from_input_partitioning(&self) -> Vec<bool> {
        vec![false; 2]
    }

    fn with_new_children(self: Arc<Self>, children: Vec<Plan>) -> Result<Plan> {
        Ok(Self::plan(children, self.spec))
    }

    fn apply_expressions(
        &self,
        _: &mut dyn FnMut(&Arc<dyn PhysicalExpr>) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        Ok(TreeNodeRecursion::Continue)
    }

    fn metrics(&self) -> Option<MetricsSet> {
        Some(self.metrics.clone_inner())
    }

    fn execute(&self, _: usize, context: Arc<TaskContext>) -> Result<SendableRecordBatchStream> {
        let right_scan = self.right_scan();
        let planned =
            right_scan.as_ref().map_or_else(ReadOptions::default, |scan| scan.read_options());
        let joiner = Joiner {
            spec: self.spec,
            schema: self.schema(),
            batch_size: context.session_config().batch_size(),
            settings: HurrayOptions::of(context.session_config().options()),
            options: HurrayOptions::reading(&context, &planned),
        };
        let write = HurrayOptions::writing(&context, &WriteOptions::default());
        let metrics = ScanMetrics::of_search(&self.metrics);
        let inputs = self.inputs.clone();
        let start = async move {
            let runtime = Handle::current();
            let budget = joiner.options.budget.clone();
            let right = match right_scan {
                Some(scan) => Ok(scan),
                None => Err(execute_stream(Arc::clone(&inputs[1]), Arc::clone(&context))?),
            };
            let sides = Mutex::new(Some((execute_stream(Arc::clone(&inputs[0]), context)?, right)));
            let run = move |_, emit: Emit<RecordBatch>| {
                let Some((left, right)) = sides.lock().take() else { return Ok(()) };
                let right = right.or_else(|rows| {
                    spooled(&rows.schema(), pulled(rows, runtime.clone()), &write)
                })?;
                let right = Scan { metrics: metrics.clone(), ..right };
                joiner.run(pulled(left, runtime.clone()), &right, emit)
            };
            Result::<_>::Ok(Pipeline::spawn(1, 1, &budget, run)?.err_into())
        };
        let batches = stream::once(start)
            .try_flatten()
            .try_filter(|batch| std::future::ready(batch.num_rows() > 0));
        Ok(Box::pin(RecordBatchStreamAdapter::new(self.schema(), batches)))
    }
}
