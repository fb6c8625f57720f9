//! Tables, and the ways in which SQL names them.

mod addressed;
mod factory;
mod functions;
mod plans;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub(super) use addressed::{ADDRESS, AddressedTable};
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
pub(super) use plans::{reads_table, sources, with_lasting_tables};

use super::exec::{ScanExec, TableSink};
use super::{HurrayOptions, blocking};
use crate::dataset::IndexFiles;
use crate::dataset::{self, DataFiles, Dataset, Listing, catalog, metadata};
use crate::runtime::retry::retrying;
use crate::scan::Scan;
use crate::write::{Destination, TableVersion, WriteMode, WriteOptions, needs_directory};
use crate::{Error, Format, Storage};

/// What tables prefer in a directory that holds several formats.
pub(super) const PREFERRED: [Format; 1] = [Format::Hurray];

const NOT_PLANNED_BY_US: &str =
    "an edit must be a statement of its own, without PREPARE; in Rust, plan it with hry::sql::plan";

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
    /// What the table was opened from, if that is a directory.
    listing: Option<Arc<Listing>>,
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
        schema: Option<&SchemaRef>,
        options: WriteOptions,
    ) -> crate::Result<Self> {
        retrying(|| {
            let files = match options.format {
                Some(format) if schema.is_some() => list_declared(&storage, path, format)?,
                format => DataFiles::list(&storage, path, format.as_slice())?,
            };
            let dataset = dataset::open_rows(&storage, path, &files, &[], schema)?;
            let origin = Origin {
                storage: storage.clone(),
                format: options.format.or(files.format).unwrap_or(Format::Hurray),
                is_file: files.is_file,
                view: View::Rows,
                names: Vec::new(),
                listing: Some(files.listing),
                options: Some(options.clone()),
            };
            Ok(Self::new(dataset.into(), Some(origin)))
        })
    }

    /// The same directory, to be given rows with other columns.
    pub fn with_columns(&self, schema: SchemaRef) -> Self {
        Self { schema, ..Self::new(Arc::clone(&self.dataset), self.origin.clone()) }
    }

    pub fn path(&self) -> &str {
        &self.dataset.name
    }

    /// Whether `CREATE EXTERNAL TABLE` has fixed its columns.
    pub fn is_declared(&self) -> bool {
        self.follows_writes.load(Relaxed)
    }

    /// The storage and the options to write with, if the table's rows can change.
    fn writable(&self) -> Result<(&Origin, WriteOptions)> {
        let path = self.path();
        let is_glob = path.contains(['*', '?', '[']) && !std::path::Path::new(path).is_dir();
        let is_key = |(key, _): (String, _)| self.dataset.schema.index_of(&key).is_ok();
        if dataset::hive::parse(&format!("{path}/")).any(is_key) {
            return plan_err!(
                "{path}: write into the dataset's own directory, not into a partition"
            );
        }
        match &self.origin {
            Some(Origin { is_file: true, .. }) => plan_err!("{path}: {}", needs_directory(path)),
            Some(origin @ Origin { options: Some(options), .. }) if !is_glob => {
                Ok((origin, WriteOptions { format: Some(origin.format), ..options.clone() }))
            }
            _ => plan_err!(
                "{path}: rows can be inserted only into a directory, and changed only there"
            ),
        }
    }

    /// The directory as it is now, for an edit.
    pub async fn version(&self) -> Result<TableVersion> {
        let (origin, options) = self.writable()?;
        let storage = origin.storage.clone();
        let path = self.path().to_owned();
        let declared = self.is_declared().then(|| self.schema());
        blocking(move || TableVersion::open(&storage, &path, declared.as_deref(), &options)).await
    }

    /// The files as they are now, if the table follows writes.
    async fn current(&self) -> Result<Arc<Dataset>> {
        let dataset = Arc::clone(&self.dataset);
        let Some(origin) = self.origin.clone().filter(|_| self.follows_writes.load(Relaxed)) else {
            return Ok(dataset);
        };
        let schema = self.schema();
        let open = move || {
            let files = list_declared(&origin.storage, &dataset.name, origin.format)?;
            origin.view.open(&origin.storage, &dataset.name, &files, &origin.names, Some(&schema))
        };
        Ok(blocking(move || retrying(&open)).await?.into())
    }
}

/// A declared table may have no files yet.
fn list_declared(storage: &Storage, path: &str, format: Format) -> crate::Result<DataFiles> {
    match DataFiles::list(storage, path, &[format]) {
        Err(Error::File { file, cause })
            if file == path
                && matches!(*cause, Error::NotFound | Error::NoFiles)
                && Format::of_extension(&storage.locate(path)?).is_none() =>
        {
            Ok(DataFiles::none())
        }
        other => other,
    }
}

/// The scan renumbers columns, which a lambda's variables would not follow.
fn pushdown_of(filters: &[&Expr]) -> Result<Vec<TableProviderFilterPushDown>> {
    let support = |filter: &&Expr| {
        let has_lambda = filter.exists(|expr| Ok(matches!(expr, Expr::Lambda(_))))?;
        Ok(if has_lambda {
            TableProviderFilterPushDown::Unsupported
        } else {
            TableProviderFilterPushDown::Exact
        })
    };
    filters.iter().map(support).collect()
}

/// Adds the session's settings to `scan`, and `filters`, which are on the columns of `schema`.
fn plan_scan(
    scan: Scan,
    state: &dyn Session,
    schema: SchemaRef,
    filters: &[Expr],
) -> Result<Arc<dyn ExecutionPlan>> {
    let options = HurrayOptions::of(state.config_options());
    let schema = DFSchema::try_from(schema)?;
    // Behind DataFusion's C interface, the session's own expressions could not be pruned by.
    let planning = Default::default();
    let compile = |filter: &Expr| {
        create_physical_expr(
            &unnormalize_col(filter.clone()),
            &schema,
            state.execution_props(),
            &planning,
        )
    };
    Ok(ScanExec::plan(Scan {
        filters: filters.iter().map(compile).collect::<Result<_>>()?,
        pushdown: options.pushdown,
        verify_checksums: options.verify_checksums,
        ..scan
    }))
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
        pushdown_of(filters)
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut dataset = self.current().await?;
        let only_counts = filters.is_empty() && projection.is_some_and(Vec::is_empty);
        // A search through an index needs the footers of only a few files.
        let may_search = filters.is_empty()
            && dataset.is_seekable()
            && dataset.indexes.as_ref().is_some_and(IndexFiles::may_exist);
        if dataset.unread_footers.is_some() && !only_counts && !may_search {
            dataset = blocking(move || dataset.with_footers()).await?;
        }
        let scan = Scan { limit, ..Scan::new(dataset, projection.map(|columns| &columns[..]))? };
        plan_scan(scan, state, self.schema(), filters)
    }

    async fn delete_from(&self, _: &dyn Session, _: Vec<Expr>) -> Result<Arc<dyn ExecutionPlan>> {
        plan_err!("{NOT_PLANNED_BY_US}")
    }

    async fn update(
        &self,
        _: &dyn Session,
        _: Vec<(String, Expr)>,
        _: Vec<Expr>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan_err!("{NOT_PLANNED_BY_US}")
    }

    async fn insert_into(
        &self,
        _: &dyn Session,
        input: Arc<dyn ExecutionPlan>,
        operation: InsertOp,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let (origin, options) = self.writable()?;
        let mode = match operation {
            InsertOp::Append => WriteMode::Append,
            InsertOp::Overwrite => WriteMode::ReplaceRows,
            InsertOp::Replace => return plan_err!("REPLACE INTO is not supported; use MERGE INTO"),
        };
        let is_fresh = mode == WriteMode::Append && !self.is_declared();
        let destination = Destination {
            storage: origin.storage.clone(),
            location: origin.storage.locate(self.path())?,
            format: origin.format,
            is_file: false,
            mode,
            options,
            listing: origin.listing.clone().filter(|_| is_fresh),
            read_revision: None,
        };
        TableSink::plan(input, self.schema(), destination, Vec::new())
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
        storage: &Storage,
        path: &str,
        files: &DataFiles,
        names: &[String],
        schema: Option<&SchemaRef>,
    ) -> crate::Result<Dataset> {
        let tensors = || catalog::tensor_files(&files.open(storage)?);
        match self {
            Self::Rows => dataset::open_rows(storage, path, files, names, schema),
            Self::Tensors => Ok(catalog::dataset(path, tensors()?, false)),
            Self::Metadata => Ok(metadata::dataset(path, &tensors()?)),
        }
    }
}
