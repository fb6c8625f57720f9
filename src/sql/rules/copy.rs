//! `COPY … TO` through our writer.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{GetExt, Result, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::datasource::file_format::arrow::ArrowFormat;
use datafusion::datasource::file_format::{FileFormat, FileFormatFactory};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::dml::{CopyTo, InsertOp};
use datafusion::logical_expr::{DmlStatement, LogicalPlan, WriteOp};
use datafusion::optimizer::AnalyzerRule;

use crate::runtime::workers::in_place;
use crate::sql::exec::{TableSink, Target};
use crate::sql::provider;
use crate::store::Object;
use crate::write::{Destination, WriteOptions};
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
            let sources = provider::sources(&copy.input, &self.storage)?;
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
        let is_copy = |node: &LogicalPlan| Ok(matches!(node, LogicalPlan::Copy(_)));
        if !plan.exists(is_copy)? {
            return Ok(plan);
        }
        Ok(in_place(|| plan.transform_down(rewrite))?.data)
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
