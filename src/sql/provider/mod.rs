//! Tables, and the ways in which SQL names them.

mod factory;
mod functions;
mod plans;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::datatypes::{Field, FieldRef, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_plan::ExecutionPlan;
pub(super) use factory::{Factory, TextFactory, bare_path};
pub(super) use functions::{TABLE_FUNCTIONS, ViewFunction};
pub(super) use plans::{sources, with_lasting_tables};

use super::exec::{ScanExec, TableSink};
use super::{HurrayOptions, blocking};
use crate::dataset::OpenFiles;
use crate::dataset::{self, Dataset, catalog, metadata};
use crate::scan::Scan;
use crate::store::WriteMode;
use crate::write::{Destination, WriteOptions};
use crate::{Error, Format, Storage};

/// What tables prefer in a directory that holds several formats.
pub(super) const PREFERRED: [Format; 1] = [Format::Hurray];

#[derive(Debug)]
pub(super) struct HurrayTable {
    /// The files as they were when the table was opened.
    dataset: Arc<Dataset>,
    schema: SchemaRef,
    /// How to read the path again, and to write to it.
    origin: Option<Origin>,
    /// Set once the table outlives its statement. Each scan then lists the files again.
    follows_writes: AtomicBool,
    defaults: HashMap<String, Expr>,
}

#[derive(Clone, Debug)]
struct Origin {
    storage: Storage,
    format: Format,
    is_file: bool,
    view: View,
    /// The tensors that `read_hurray` picks.
    names: Vec<String>,
    /// How rows are inserted, if they can be.
    options: Option<WriteOptions>,
}

impl HurrayTable {
    fn new(dataset: Arc<Dataset>, origin: Option<Origin>) -> Self {
        let schema = Arc::clone(&dataset.schema);
        Self { dataset, schema, origin, follows_writes: false.into(), defaults: HashMap::new() }
    }

    /// The same table, following writes. The optimizer takes `NOT NULL` on trust, and later files
    /// may have NULLs.
    fn lasting(&self) -> Self {
        let mut table = Self::new(Arc::clone(&self.dataset), self.origin.clone());
        table.follows_writes = true.into();
        if matches!(self.origin, Some(Origin { view: View::Rows, .. })) {
            let nullable = |field: &FieldRef| Field::clone(field).with_nullable(true);
            let fields: Vec<_> = self.schema.fields().iter().map(nullable).collect();
            table.schema = Schema::new_with_metadata(fields, self.schema.metadata.clone()).into();
        }
        table
    }

    pub fn read_only(dataset: &Arc<Dataset>) -> Arc<dyn TableProvider> {
        Arc::new(Self::new(Arc::clone(dataset), None))
    }

    fn open(
        storage: Storage,
        path: &str,
        files: &OpenFiles,
        schema: Option<&SchemaRef>,
        mut options: WriteOptions,
    ) -> crate::Result<Self> {
        let dataset = dataset::rows(path, files, &[], schema)?;
        if let Some((relative, _)) = files.files.last().filter(|_| options.partition_by.is_empty())
        {
            options.partition_by = dataset::hive::parse(relative).map(|(key, _)| key).collect();
        }
        let format = files
            .files
            .first()
            .map_or(options.format.unwrap_or(Format::Hurray), |(_, file)| file.format);
        let origin = Origin {
            storage,
            format,
            is_file: files.is_file,
            view: View::Rows,
            names: Vec::new(),
            options: Some(options),
        };
        Ok(Self::new(dataset.into(), Some(origin)))
    }

    /// The files as they are now, if the table follows writes.
    async fn current(&self) -> Result<Arc<Dataset>> {
        let dataset = Arc::clone(&self.dataset);
        let Some(origin) = self.origin.clone().filter(|_| self.follows_writes.load(Relaxed)) else {
            return Ok(dataset);
        };
        let schema = self.schema();
        blocking(move || {
            let files = open_declared(&origin.storage, &dataset.name, origin.format)?;
            Ok(origin.view.open(&dataset.name, &files, &origin.names, Some(&schema))?.into())
        })
        .await
    }
}

/// A declared table may have no files yet.
fn open_declared(storage: &Storage, path: &str, format: Format) -> crate::Result<OpenFiles> {
    match OpenFiles::open(storage, path, &[format]) {
        Err(Error::File { file, cause })
            if file == path
                && matches!(*cause, Error::NotFound | Error::NoFiles)
                && Format::of_extension(&storage.locate(path)?).is_none() =>
        {
            Ok(OpenFiles { files: Vec::new(), is_file: false })
        }
        other => other,
    }
}

#[async_trait]
impl TableProvider for HurrayTable {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn get_column_default(&self, column: &str) -> Option<&Expr> {
        self.defaults.get(column)
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        // The scan renumbers columns, which a lambda's variables would not follow.
        let support =
            |filter: &&Expr| match filter.exists(|expr| Ok(matches!(expr, Expr::Lambda(_))))? {
                true => Ok(TableProviderFilterPushDown::Unsupported),
                false => Ok(TableProviderFilterPushDown::Exact),
            };
        filters.iter().map(support).collect()
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let dataset = self.current().await?;
        let options = HurrayOptions::of(state.config_options());
        let schema = DFSchema::try_from(self.schema())?;
        // Behind DataFusion's C interface, the session's own expressions could not be pruned by.
        let (props, planning) = (state.execution_props(), Default::default());
        let filters = filters.iter().map(|filter| {
            create_physical_expr(&unnormalize_col(filter.clone()), &schema, props, &planning)
        });
        Ok(ScanExec::plan(Scan {
            filters: filters.collect::<Result<_>>()?,
            limit,
            pushdown: options.pushdown,
            verify_checksums: options.verify_checksums,
            ..Scan::new(dataset, projection.map(|columns| &columns[..]))?
        }))
    }

    async fn insert_into(
        &self,
        _: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let path = &self.dataset.name;
        let is_glob = path.contains(['*', '?', '[']) && !std::path::Path::new(path).is_dir();
        let is_key = |(key, _): (String, _)| self.dataset.schema.index_of(&key).is_ok();
        if dataset::hive::parse(&format!("{path}/")).any(is_key) {
            return plan_err!(
                "{path}: insert into the dataset's own directory, not into a partition"
            );
        }
        let Some(origin @ Origin { is_file: false, options: Some(options), .. }) =
            self.origin.as_ref().filter(|_| !is_glob)
        else {
            return plan_err!("{path}: rows can be inserted only into a directory");
        };
        let mode = match operation {
            InsertOp::Append => WriteMode::Insert,
            InsertOp::Overwrite => WriteMode::Overwrite,
            InsertOp::Replace => return plan_err!("REPLACE INTO is not supported"),
        };
        let options = WriteOptions { format: Some(origin.format), ..options.clone() };
        let destination = Destination {
            location: origin.storage.locate(path)?,
            format: origin.format,
            is_file: false,
            mode,
            options,
        };
        Ok(TableSink::plan(input, self.schema(), destination, Vec::new()))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum View {
    Rows,
    Tensors,
    Metadata,
}

impl View {
    fn open(
        self,
        path: &str,
        files: &OpenFiles,
        names: &[String],
        schema: Option<&SchemaRef>,
    ) -> crate::Result<Dataset> {
        match self {
            Self::Rows => dataset::rows(path, files, names, schema),
            Self::Tensors => Ok(catalog::dataset(path, catalog::tensor_files(files)?, false)),
            Self::Metadata => Ok(metadata::dataset(path, &catalog::tensor_files(files)?)),
        }
    }
}
