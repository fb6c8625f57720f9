//! Writing a directory from many executors. Each partition adds parts to the client's pending
//! write as a guest, and reports its label; the client commits the labels that were reported.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray, UInt64Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::datasource::sink::DataSink;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::Plan;
use super::planner::same_partitions;
use crate::Storage;
use crate::error::invalid;
use crate::sql::exec::{TableSink, cancellable};
use crate::store::WriteMode;
use crate::store::portable::PortableLocation;
use crate::write::{Destination, Output, WriteOptions};

/// A pending write, as a guest needs to know it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Invitation {
    id: String,
    location: PortableLocation,
    format: String,
    options: Vec<(String, String)>,
    partition_by: Vec<String>,
}

#[derive(Clone, Debug)]
pub(super) struct Guest {
    pub invitation: Invitation,
    /// The columns to write. The input may have one more, which numbers its partitions.
    pub schema: SchemaRef,
    pub storage: Storage,
}

#[derive(Debug)]
pub(super) struct GuestWriteExec {
    pub guest: Guest,
    input: Plan,
    properties: Arc<PlanProperties>,
}

fn report_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![
        Field::new("label", DataType::Utf8, false),
        Field::new("rows", DataType::UInt64, false),
    ]))
}

/// Writes `input` to the directory of `sink`. `run` starts a plan on the cluster.
pub(super) async fn host(
    sink: TableSink,
    input: Plan,
    storage: Storage,
    run: impl FnOnce(Plan) -> SendableRecordBatchStream + Send + 'static,
) -> Result<u64> {
    cancellable(move |query| {
        let (TableSink { schema, destination, sources }, progress) = (sink, query.progress.clone());
        let gather = |output: &mut Output| {
            let directory =
                output.directory.as_mut().ok_or_else(|| invalid!("it is not a directory"))?;
            let invitation = Invitation {
                id: directory.host(HashSet::new()).to_owned(),
                location: PortableLocation::of(&destination.location)?,
                format: destination.format.extension().to_owned(),
                options: destination.options.spelled.clone(),
                partition_by: destination.options.partition_by.clone(),
            };
            let (mut labels, mut rows) = (HashSet::new(), 0);
            for report in
                query.pull(run(
                    Guest { invitation, schema: Arc::clone(&schema), storage }.plan(input)
                ))
            {
                let report = report?;
                labels
                    .extend(report.column(0).as_string::<i32>().iter().flatten().map(String::from));
                rows += report.column(1).as_primitive::<UInt64Type>().values().iter().sum::<u64>();
            }
            directory.host(labels);
            if rows > 0 { Ok(rows) } else { output.write_table(&schema, std::iter::empty()) }
        };
        Ok(destination.write(&sources, &progress, gather)?.rows)
    })
    .await
}

impl Guest {
    pub fn plan(self, input: Plan) -> Plan {
        Arc::new(GuestWriteExec {
            guest: self,
            properties: same_partitions(report_schema(), &input),
            input,
        })
    }

    fn sink(&self, label: String) -> crate::Result<TableSink> {
        let Invitation { id, location, format, options: spelled, partition_by } =
            self.invitation.clone();
        let mut options = WriteOptions { partition_by, ..WriteOptions::default() };
        spelled.iter().try_for_each(|(option, text)| options.set(option, text))?;
        let (location, format, mode) =
            (location.locate(&self.storage)?, format.parse()?, WriteMode::Guest { id, label });
        let destination = Destination { location, format, is_file: false, mode, options };
        Ok(TableSink { schema: Arc::clone(&self.schema), destination, sources: Vec::new() })
    }

    async fn write(
        self,
        input: SendableRecordBatchStream,
        context: Arc<TaskContext>,
    ) -> Result<RecordBatch> {
        let mut input = input.try_filter(|batch| std::future::ready(batch.num_rows() > 0));
        let Some(first) = input.try_next().await? else {
            return Ok(RecordBatch::new_empty(report_schema()));
        };
        let columns: Vec<_> = (0..self.schema.fields().len()).collect();
        let number = first
            .columns()
            .get(columns.len())
            .map_or(0, |numbers| numbers.as_primitive::<UInt64Type>().value(0));
        // Names sort by the number, and differ between attempts.
        let label = format!("{number:06}-{:012x}", rand::random::<u64>() >> 16);
        let batches =
            stream::iter([Ok(first)]).chain(input).map(move |batch| Ok(batch?.project(&columns)?));
        let batches = Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches));
        let rows = self.sink(label.clone())?.write_all(batches, &context).await?;
        let report: [ArrayRef; 2] =
            [Arc::new(StringArray::from(vec![label])), Arc::new(UInt64Array::from(vec![rows]))];
        Ok(RecordBatch::try_new(report_schema(), report.into())?)
    }
}

impl DisplayAs for GuestWriteExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: write={}", self.name(), self.guest.invitation.id)
    }
}

impl ExecutionPlan for GuestWriteExec {
    fn name(&self) -> &str {
        "HurrayGuestWriteExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(self.guest.clone().plan(children.swap_remove(0)))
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
        let input = self.input.execute(partition, Arc::clone(&context))?;
        let report = stream::once(self.guest.clone().write(input, context));
        Ok(Box::pin(RecordBatchStreamAdapter::new(report_schema(), report)))
    }
}
