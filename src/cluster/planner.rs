//! Deciding what the client sends to the cluster, and what it does itself.

use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions, UInt64Array};
use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use ballista_core::config::BALLISTA_SHUFFLE_SORT_BASED_BATCH_SIZE;
use ballista_core::execution_plans::execute_physical_plan;
use ballista_core::extension::SessionConfigExt;
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{Result, plan_err};
use datafusion::datasource::sink::DataSinkExec;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_expr::PhysicalSortExpr;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_plan::analyze::AnalyzeExec;
use datafusion::physical_plan::coalesce_partitions::CoalescePartitionsExec;
use datafusion::physical_plan::recursive_query::RecursiveQueryExec;
use datafusion::physical_plan::replace_children_if_necessary;
use datafusion::physical_plan::sorts::sort_preserving_merge::SortPreservingMergeExec;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_planner::PhysicalPlanner;
use datafusion::prelude::SessionConfig;
use datafusion_proto::protobuf::PhysicalPlanNode;
use futures::{StreamExt, TryStreamExt, stream};

use super::codec::Codec;
use super::partitions::in_one_partition;
use super::scan::SharedScanExec;
use super::{Plan, joins, write};
use crate::Storage;
use crate::error::Context;
use crate::expr::functions::binding;
use crate::sql::exec::TableSink;
use crate::sql::rules::{Passthrough, Purpose, finish_logical_plan, physical_planner};

#[derive(Debug)]
pub(super) struct ClusterPlanner {
    pub scheduler: String,
    pub storage: Storage,
}

/// What the jobs of one statement are submitted with.
#[derive(Clone)]
struct Client {
    scheduler: String,
    storage: Storage,
    session_id: String,
    config: SessionConfig,
}

#[async_trait]
impl QueryPlanner for ClusterPlanner {
    async fn create_physical_plan(
        &self,
        logical: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        let plan = physical_planner()
            .create_physical_plan(&binding::bind(finish_logical_plan(logical)?)?, session)
            .await?;
        let (session_id, config) = (session.session_id().to_owned(), session.config().clone());
        Client {
            scheduler: self.scheduler.clone(),
            storage: self.storage.clone(),
            session_id,
            config,
        }
        .distribute(joins::gather_right_sides(plan)?)
    }
}

/// `plan` before its partitions are gathered, and whether it is a scan that now numbers them.
fn in_partitions(plan: &Plan) -> (Plan, bool) {
    let gathering =
        plan.downcast_ref::<CoalescePartitionsExec>().filter(|_| plan.fetch().is_none());
    let plan = gathering.map_or(plan, CoalescePartitionsExec::input);
    plan.downcast_ref::<SharedScanExec>()
        .map_or((Arc::clone(plan), false), |scan| (scan.numbered(), true))
}

impl Client {
    fn distribute(mut self, plan: Plan) -> Result<Plan> {
        // What the manifests answer, and what reads no file, needs no cluster.
        if !plan.exists(|node| Ok(node.is::<SharedScanExec>()))? {
            return Ok(plan);
        }
        if plan.exists(|node| Ok(node.is::<RecursiveQueryExec>()))? {
            return plan_err!("a recursive query cannot run on a cluster");
        }
        if let Some(Passthrough { purpose: Purpose::BatchSize(rows), .. }) = plan.downcast_ref() {
            self.config = self
                .config
                .with_batch_size(*rows)
                .set_usize(BALLISTA_SHUFFLE_SORT_BASED_BATCH_SIZE, *rows);
            return self.distribute(Arc::clone(plan.children()[0]));
        }
        let sink = plan
            .downcast_ref::<DataSinkExec>()
            .and_then(|node| node.sink().downcast_ref::<TableSink>());
        if let Some(sink) = sink.filter(|sink| !sink.destination.is_file) {
            return self.write_directory(sink.clone(), &plan);
        }
        if plan.is::<DataSinkExec>() || plan.is::<AnalyzeExec>() {
            let input = self.distribute(Arc::clone(plan.children()[0]))?;
            return replace_children_if_necessary(plan, vec![input]);
        }
        let job = match in_partitions(&plan) {
            (scan, true) => {
                let last = scan.schema().fields().len() - 1;
                let number = Arc::new(Column::new(scan.schema().field(last).name(), last));
                Arc::new(SortPreservingMergeExec::new(
                    [PhysicalSortExpr::new_default(number)].into(),
                    scan,
                ))
            }
            (other, false) => other,
        };
        let schema = plan.schema();
        Ok(Passthrough::plan(Purpose::Cluster, in_one_partition(&plan), move |_, _, _| {
            Ok(self.run(Arc::clone(&job), Arc::clone(&schema)).boxed())
        }))
    }

    fn write_directory(self, sink: TableSink, plan: &Plan) -> Result<Plan> {
        if sink.destination.options.has_storage_options {
            return plan_err!(
                "on a cluster, each node takes its storage settings from its own environment, not from OPTIONS"
            );
        }
        let (input, schema) = (in_partitions(plan.children()[0]).0, plan.schema());
        Ok(Passthrough::plan(Purpose::Cluster, Arc::clone(plan), move |_, _, _| {
            let (client, schema) = (self.clone(), Arc::clone(&schema));
            let run = move |job: Plan| client.run(Arc::clone(&job), job.schema());
            let rows =
                write::coordinate(sink.clone(), Arc::clone(&input), self.storage.clone(), run);
            Ok(stream::once(async {
                Ok(RecordBatch::try_new(
                    schema,
                    vec![Arc::new(UInt64Array::from(vec![rows.await?]))],
                )?)
            })
            .boxed())
        }))
    }

    /// The first columns of the job's results, under `schema`, whose metadata the nodes have lost.
    fn run(&self, job: Plan, schema: SchemaRef) -> SendableRecordBatchStream {
        let Self { scheduler, storage, session_id, config } = self.clone();
        let submit = async move {
            let (url, codec, settings) =
                (format!("http://{scheduler}"), Codec::new(&storage), config.ballista_config());
            // Ballista's own message for this is a dump of its error.
            tokio::net::TcpStream::connect(&scheduler)
                .await
                .in_file(format!("the scheduler at {scheduler}"))?;
            execute_physical_plan::<PhysicalPlanNode>(
                url, &settings, job, &codec, session_id, config,
            )
            .await
        };
        let (labelled, cluster) =
            (Arc::clone(&schema), format!("the cluster at {}", self.scheduler));
        let batches = stream::once(submit).try_flatten().map(move |batch| {
            let batch = batch.in_file(&cluster)?;
            let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            let columns = batch.columns()[..labelled.fields().len()].to_vec();
            Ok(RecordBatch::try_new_with_options(Arc::clone(&labelled), columns, &rows)?)
        });
        Box::pin(RecordBatchStreamAdapter::new(schema, batches))
    }
}
