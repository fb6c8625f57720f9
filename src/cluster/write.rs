//! Writing a directory from many executors. Each task adds parts under the prefix of the client's
//! write, and reports them. The client commits those that were reported, so a task that was
//! repeated counts once.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, StringArray};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use datafusion::common::Result;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::PhysicalExpr;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::Plan;
use super::partitions::same_partitions;
use crate::dataset::{NewPart, NewParts};
use crate::error::{Context, invalid};
use crate::sql::HurrayOptions;
use crate::sql::exec::{TableSink, cancellable, consume};
use crate::store::portable::PortableLocation;
use crate::write::{Output, WriteOptions, spelled_encodings};
use crate::{Progress, Storage};

/// The client's write, as a task needs to know it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SharedWrite {
    /// How the names of its parts start.
    prefix: String,
    location: PortableLocation,
    format: String,
    encodings: Vec<(String, String)>,
    shapes: Vec<(String, Vec<usize>)>,
    partition_by: Vec<String>,
    untyped_keys: bool,
    max_file_size: u64,
    temp_dir: Option<PathBuf>,
}

/// What one task has written.
#[derive(Serialize, Deserialize)]
struct TaskReport {
    /// The number of its share, by which parts are put in source order.
    number: u64,
    rows: u64,
    parts: Vec<NewPart>,
}

#[derive(Clone, Debug)]
pub(super) struct TaskWriter {
    pub write: SharedWrite,
    /// The columns to write. The input may have one more, which numbers its partitions.
    pub schema: SchemaRef,
    pub storage: Storage,
}

#[derive(Debug)]
pub(super) struct TaskWriteExec {
    pub writer: TaskWriter,
    input: Plan,
    properties: Arc<PlanProperties>,
}

fn report_schema() -> SchemaRef {
    Arc::new(Schema::new(vec![Field::new("report", DataType::Utf8, false)]))
}

/// Writes `input` to the directory of `sink`. `run` starts a plan on the cluster.
pub(super) async fn coordinate(
    sink: TableSink,
    input: Plan,
    storage: Storage,
    run: impl FnOnce(Plan) -> SendableRecordBatchStream + Send + 'static,
) -> Result<u64> {
    cancellable(move |query| {
        let TableSink { schema, destination, sources } = sink;
        let progress = query.progress.clone();
        let gather = |output: &mut Output| {
            let options = output.options.clone();
            let format = output.format().extension().to_owned();
            let parts = output.parts().ok_or_else(|| invalid!("it is not a directory"))?;
            let write = SharedWrite {
                prefix: parts.share(),
                location: PortableLocation::of(&destination.location)?,
                format,
                encodings: spelled_encodings(&options.encodings),
                shapes: options.shapes,
                partition_by: options.partition_by,
                untyped_keys: options.untyped_keys,
                max_file_size: options.max_file_size,
                temp_dir: options.temp_dir,
            };
            let job = run(TaskWriter { write, schema: Arc::clone(&schema), storage }.plan(input));
            let rows = read_reports(query.pull(job)).map(|reports| {
                let rows = reports.iter().map(|report| report.rows).sum();
                parts.adopt(reports.into_iter().flat_map(|report| report.parts).collect());
                rows
            });
            let removed = parts.remove_unadopted();
            match rows.and_then(|rows| removed.map(|()| rows))? {
                0 => output.write_table(&schema, std::iter::empty()),
                rows => Ok(rows),
            }
        };
        Ok(destination.write(Some(&schema), &sources, &progress, gather)?.rows)
    })
    .await
}

fn read_reports(
    batches: impl Iterator<Item = crate::Result<RecordBatch>>,
) -> crate::Result<Vec<TaskReport>> {
    let mut reports: Vec<TaskReport> = Vec::new();
    for batch in batches {
        for json in batch?.column(0).as_string::<i32>().iter().flatten() {
            reports.push(serde_json::from_str(json)?);
        }
    }
    reports.sort_by_key(|report| report.number);
    Ok(reports)
}

impl TaskWriter {
    pub fn plan(self, input: Plan) -> Plan {
        Arc::new(TaskWriteExec {
            writer: self,
            properties: same_partitions(report_schema(), &input),
            input,
        })
    }

    fn write_parts(
        &self,
        number: u64,
        batches: &mut dyn Iterator<Item = crate::Result<RecordBatch>>,
        progress: &Progress,
    ) -> crate::Result<TaskReport> {
        let write = self.write.clone();
        let mut options = WriteOptions {
            format: Some(write.format.parse()?),
            shapes: write.shapes,
            partition_by: write.partition_by,
            untyped_keys: write.untyped_keys,
            max_file_size: write.max_file_size,
            temp_dir: write.temp_dir,
            ..WriteOptions::default()
        };
        write.encodings.iter().try_for_each(|(option, text)| options.set(option, text))?;
        // Names sort by the number, and differ between attempts.
        let label = format!("{number:06}-{:012x}", rand::random::<u64>() >> 16);
        let root = write.location.locate(&self.storage)?;
        let mut parts = NewParts::join(root.clone(), &write.prefix, &label)?;
        let rows = Output::to_parts(&mut parts, options, progress)
            .write_table(&self.schema, batches)
            .in_file(root)?;
        parts.keep();
        Ok(TaskReport { number, rows, parts: parts.take() })
    }

    async fn run(
        mut self,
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
        let batches =
            stream::iter([Ok(first)]).chain(input).map(move |batch| Ok(batch?.project(&columns)?));
        let batches = Box::pin(RecordBatchStreamAdapter::new(Arc::clone(&self.schema), batches));
        let configured = HurrayOptions::of(context.session_config().options()).temp_dir;
        self.write.temp_dir = self.write.temp_dir.or(configured.map(Into::into));
        let json = consume(batches, move |batches, progress| {
            Ok(serde_json::to_string(&self.write_parts(number, batches, progress)?)?)
        });
        let report = Arc::new(StringArray::from(vec![json.await?]));
        Ok(RecordBatch::try_new(report_schema(), vec![report])?)
    }
}

impl DisplayAs for TaskWriteExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}: write={}", self.name(), self.writer.write.prefix)
    }
}

impl ExecutionPlan for TaskWriteExec {
    fn name(&self) -> &str {
        "HurrayTaskWriteExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Plan> {
        vec![&self.input]
    }

    fn with_new_children(self: Arc<Self>, mut children: Vec<Plan>) -> Result<Plan> {
        Ok(self.writer.clone().plan(children.swap_remove(0)))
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
        let report = stream::once(self.writer.clone().run(input, context));
        Ok(Box::pin(RecordBatchStreamAdapter::new(report_schema(), report)))
    }
}
