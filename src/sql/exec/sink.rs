//! `COPY … TO` and `INSERT INTO` as DataFusion plans.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{GetExt, Result, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::file_format::arrow::ArrowFormat;
use datafusion::datasource::file_format::{FileFormat, FileFormatFactory};
use datafusion::datasource::provider_as_source;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::logical_expr::dml::{CopyTo, InsertOp};
use datafusion::logical_expr::{DmlStatement, LogicalPlan, WriteOp};
use datafusion::optimizer::AnalyzerRule;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};

use super::cancel::consume;
use super::scan::ScanExec;
use super::target::Target;
use crate::sql::HurrayOptions;
use crate::store::Object;
use crate::write::{Destination, WriteMode, WriteOptions};
use crate::{Error, Format, Storage};

/// Makes a name known to `STORED AS`, and as an extension. [`CopyRule`] does the rest.
#[derive(Debug)]
pub(crate) struct FileType(&'static str);

impl FileType {
    pub fn all() -> impl Iterator<Item = Self> {
        ["hry", "hrry", "hurray", "hrrys", "safetensors", "npy", "npz"].into_iter().map(Self)
    }
}

impl GetExt for FileType {
    fn get_ext(&self) -> String {
        self.0.to_owned()
    }
}

impl FileFormatFactory for FileType {
    fn create(&self, _: &dyn Session, _: &HashMap<String, String>) -> Result<Arc<dyn FileFormat>> {
        plan_err!(".{} files are not read by listing tables; use read_hurray", self.0)
    }

    /// The trait allows no failure here, and DataFusion's planner never calls it.
    fn default(&self) -> Arc<dyn FileFormat> {
        Arc::new(ArrowFormat)
    }
}

/// Turns `COPY` into an insert into its destination, which keeps the order of rows.
#[derive(Debug)]
pub(crate) struct CopyRule {
    pub storage: Storage,
    /// The formats that we write in DataFusion's place.
    pub formats: Vec<Format>,
}

impl CopyRule {
    /// DataFusion's own writers truncate their file without asking, before the query has run.
    fn guard_foreign_writer(&self, mut copy: CopyTo, sources: &[Arc<Object>]) -> Result<CopyTo> {
        // A host that keeps its own Parquet or Arrow writer keeps that writer's rules.
        let mut may_replace = copy.file_type.get_ext().parse::<Format>().is_ok();
        if let Some(value) = copy.options.remove("format.overwrite") {
            let Ok(overwrite) = value.to_lowercase().parse() else {
                return plan_err!("the option `overwrite` is true or false, not '{value}'");
            };
            may_replace = overwrite;
        }
        let Ok(target) = self.storage.locate(&copy.output_url) else { return Ok(copy) };
        let Ok(Some(existing)) = target.stat() else { return Ok(copy) };
        if sources.iter().any(|source| source.is_same_file(&existing)) {
            return plan_err!("{}: it is the source of this write", copy.output_url);
        }
        if !may_replace && existing.size > 0 && !target.is_pipe() {
            return plan_err!("{}: {}", copy.output_url, Error::AlreadyExists);
        }
        Ok(copy)
    }
}

impl AnalyzerRule for CopyRule {
    fn name(&self) -> &str {
        "hurray_copy"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewrite = |plan: LogicalPlan| {
            let LogicalPlan::Copy(copy) = &plan else { return Ok(Transformed::no(plan)) };
            let sources = crate::sql::provider::sources(&copy.input, &self.storage)?;
            let format = copy.file_type.get_ext().parse::<Format>().ok();
            let Some(format) =
                format.filter(|format| !format.is_tabular() || self.formats.contains(format))
            else {
                let copy = self.guard_foreign_writer(copy.clone(), &sources)?;
                return Ok(Transformed::yes(LogicalPlan::Copy(copy)));
            };
            let (storage, options) = WriteOptions::from_sql(&self.storage, &copy.options)?;
            let options = WriteOptions {
                format: Some(format),
                partition_by: copy.partition_by.clone(),
                ..options
            };
            let destination = Destination::new(&storage, &copy.output_url, options, format)?;
            let schema = Arc::clone(copy.input.schema().inner());
            let target = provider_as_source(Arc::new(copy_target(schema, destination, sources)));
            let name = datafusion::common::TableReference::bare(copy.output_url.as_str());
            Ok(Transformed::yes(LogicalPlan::Dml(DmlStatement::new(
                name,
                target,
                WriteOp::Insert(InsertOp::Append),
                Arc::clone(&copy.input),
            ))))
        };
        Ok(plan.transform_down(rewrite)?.data)
    }
}

fn copy_target(planned: SchemaRef, destination: Destination, sources: Vec<Arc<Object>>) -> Target {
    Target::new(Arc::clone(&planned), move |input| {
        // The logical plan has the metadata, and the physical one the types that will come.
        let field = |(planned, real): (&FieldRef, &FieldRef)| {
            real.as_ref().clone().with_metadata(planned.metadata().clone())
        };
        let fields: Vec<_> =
            planned.fields().iter().zip(input.schema().fields()).map(field).collect();
        let schema = Schema::new_with_metadata(fields, planned.metadata().clone());
        TableSink::plan(input, schema.into(), destination.clone(), sources.clone())
    })
}

#[derive(Clone, Debug)]
pub(crate) struct TableSink {
    pub schema: SchemaRef,
    pub destination: Destination,
    pub sources: Vec<Arc<Object>>,
}

impl TableSink {
    pub fn plan(
        input: Arc<dyn ExecutionPlan>,
        schema: SchemaRef,
        mut destination: Destination,
        mut sources: Vec<Arc<Object>>,
    ) -> Arc<dyn ExecutionPlan> {
        let collect = |node: &Arc<dyn ExecutionPlan>| {
            if let Some(ScanExec { scan, .. }) = node.downcast_ref() {
                let objects = scan.dataset.objects();
                let is_own = |object: &Arc<Object>| destination.location.contains(&object.location);
                if destination.mode == WriteMode::ReplaceRows && objects.iter().any(is_own) {
                    let read = destination.read_revision.get_or_insert(u64::MAX);
                    *read = scan.dataset.revision.min(*read);
                }
                sources.extend(objects);
            }
            Ok(TreeNodeRecursion::Continue)
        };
        input.apply(collect).ok();
        Arc::new(DataSinkExec::new(input, Arc::new(Self { schema, destination, sources }), None))
    }
}

impl DisplayAs for TableSink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "HurraySink({})", self.destination.location)
    }
}

#[async_trait]
impl DataSink for TableSink {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    async fn write_all(
        &self,
        data: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        let Self { schema, mut destination, sources } = self.clone();
        let configured = HurrayOptions::of(context.session_config().options()).temp_dir;
        destination.options.temp_dir = destination.options.temp_dir.or(configured.map(Into::into));
        consume(data, move |batches, progress| {
            Ok(destination.write_table(&schema, batches, &sources, progress)?.rows)
        })
        .await
    }
}
