//! Tables, and the ways in which SQL names them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{
    Session, TableFunctionArgs, TableFunctionImpl, TableProvider, TableProviderFactory,
    UrlTableFactory,
};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, TableReference, plan_err};
use datafusion::datasource::dynamic_file::DynamicListTableFactory;
use datafusion::datasource::listing::ListingTable;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{
    CreateExternalTable, Expr, LogicalPlan, LogicalPlanBuilder, TableProviderFilterPushDown,
    TableType,
};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::sql::sqlparser::ast::{ObjectName, ObjectNamePart, TableFactor};

use super::scan::{Dataset, Scan, ScanExec};
use super::write::{Destination, TableSink, WriteOptions};
use super::{HurrayOptions, blocking, catalog, dataset, metadata};
use crate::formats::OpenFiles;
use crate::store::{Object, WriteMode};
use crate::{Error, Format, Storage};

/// What tables prefer in a directory that holds several formats.
pub(super) const PREFERRED: [Format; 1] = [Format::Hurray];

#[derive(Debug)]
pub(super) struct HurrayTable {
    /// The files as they were when the table was opened.
    dataset: Arc<Dataset>,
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

fn for_each_table(plan: &LogicalPlan, mut visit: impl FnMut(&dyn TableProvider)) -> Result<()> {
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Ok(provider) = source_as_provider(&scan.source)
        {
            visit(&*provider);
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(())
}

/// Makes the tables of a plan that is kept, as a view's is, show what is written later.
pub(super) fn follow_writes(plan: &LogicalPlan) -> Result<()> {
    for_each_table(plan, |provider| {
        if let Some(table) = provider.downcast_ref::<HurrayTable>() {
            table.follows_writes.store(true, Relaxed);
        }
    })
}

/// The files that a plan reads, taken before the optimizer can remove a scan.
pub(super) fn sources(plan: &LogicalPlan, storage: &Storage) -> Result<Vec<Arc<Object>>> {
    // What cannot be listed fails the query later, or holds nothing to replace.
    let listed = |storage: &Storage, path: &str| {
        let files = storage.list(path).map(|listing| listing.files).unwrap_or_default();
        files.into_iter().map(|(_, object)| object)
    };
    let mut objects = Vec::new();
    for_each_table(plan, |provider| {
        if let Some(table) = provider.downcast_ref::<HurrayTable>() {
            objects.extend(table.dataset.objects());
            if let Some(origin) =
                table.origin.as_ref().filter(|_| table.follows_writes.load(Relaxed))
            {
                objects.extend(listed(&origin.storage, &table.dataset.name));
            }
        } else if let Some(table) = provider.downcast_ref::<ListingTable>() {
            let extension = &table.options().file_extension;
            for url in table.table_paths() {
                let path =
                    url.get_url().to_file_path().map(|path| path.to_string_lossy().into_owned());
                let files = listed(storage, path.as_deref().unwrap_or(url.as_str()));
                objects.extend(files.filter(|file| {
                    !url.is_collection() || file.location.as_str().ends_with(extension)
                }));
            }
        }
    })?;
    Ok(objects)
}

impl HurrayTable {
    fn new(dataset: Arc<Dataset>, origin: Option<Origin>) -> Self {
        Self { dataset, origin, follows_writes: false.into(), defaults: HashMap::new() }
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
        blocking(move || {
            let files = open_declared(&origin.storage, &dataset.name, origin.format)?;
            Ok(origin
                .view
                .open(&dataset.name, &files, &origin.names, Some(&dataset.schema))?
                .into())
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
        Arc::clone(&self.dataset.schema)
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

/// Whether a table's name can only be a path. The catalog is not told which names were in quotes.
fn is_path(name: &str) -> bool {
    name.contains(['/', '.', '*']) || name == "-"
}

fn is_text(path: &str) -> bool {
    let lower = path.to_lowercase();
    [".csv", ".json", ".ndjson"].iter().any(|extension| lower.ends_with(extension))
        && !lower.ends_with(".index.json")
}

/// The word in `'train'`, if it names a file or directory. The catalog would take it for a table.
pub(super) fn bare_path(name: &ObjectName) -> Option<&str> {
    let [ObjectNamePart::Identifier(word)] = &name.0[..] else { return None };
    let is_bare = word.quote_style == Some('\'') && !is_path(&word.value);
    (is_bare && Path::new(&word.value).exists()).then_some(&word.value)
}

/// DataFusion's own tables, for the paths of CSV and JSON files.
#[derive(Debug)]
pub(super) struct TextFactory(pub DynamicListTableFactory);

#[async_trait]
impl UrlTableFactory for TextFactory {
    async fn try_new(&self, path: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        if is_text(path) { self.0.try_new(path).await } else { Ok(None) }
    }
}

/// `FROM 'path'` and `CREATE EXTERNAL TABLE`.
#[derive(Debug)]
pub(super) struct Factory(pub Storage);

fn open_path(storage: &Storage, path: &str) -> crate::Result<Arc<dyn TableProvider>> {
    let files = OpenFiles::open(storage, path, &[])?;
    Ok(Arc::new(HurrayTable::open(storage.clone(), path, &files, None, WriteOptions::default())?))
}

#[async_trait]
impl UrlTableFactory for Factory {
    async fn try_new(&self, path: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        crate::store::refuse_secrets(path)?;
        if is_text(path) || !is_path(path) {
            return Ok(None);
        }
        let storage = self.0.clone();
        let path = path.to_owned();
        blocking(move || open_path(&storage, &path)).await.map(Some)
    }
}

impl RelationPlanner for Factory {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        if let TableFactor::Table { name, alias, args: None, .. } = &relation {
            if let Some(path) = bare_path(name) {
                let source = provider_as_source(open_path(&self.0, path)?);
                let plan =
                    LogicalPlanBuilder::scan(TableReference::bare(path), source, None)?.build()?;
                return Ok(RelationPlanning::Planned(
                    PlannedRelation::new(plan, alias.clone()).into(),
                ));
            }
            let name = context.object_name_to_table_reference(name.clone())?;
            if let Ok(table) = context.context_provider().get_table_source(name)
                && let Some(view) = table.get_logical_plan()
            {
                follow_writes(&view)?;
            }
        }
        Ok(RelationPlanning::Original(relation.into()))
    }
}

#[async_trait]
impl TableProviderFactory for Factory {
    async fn create(
        &self,
        _: &dyn Session,
        command: &CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>> {
        let [path] = &command.locations[..] else {
            return plan_err!("a table has one LOCATION; a glob can name several files");
        };
        let (storage, mut options) = WriteOptions::from_sql(&self.0, &command.options)?;
        if options.overwrite {
            return plan_err!("a table takes no option `overwrite`; use INSERT OVERWRITE");
        }
        options.format = Some(command.file_type.parse()?);
        options.partition_by.clone_from(&command.table_partition_cols);
        let schema: Option<SchemaRef> = Some(command.schema.as_arrow())
            .filter(|schema| schema.fields().len() > options.partition_by.len())
            .map(|schema| Schema::clone(schema).into());
        let path = path.clone();
        let mut table = blocking(move || {
            let format = options.format.unwrap_or(Format::Hurray);
            let files = if schema.is_some() {
                open_declared(&storage, &path, format)
            } else {
                OpenFiles::open(&storage, &path, &[format])
            };
            HurrayTable::open(storage, &path, &files?, schema.as_ref(), options)
        })
        .await?;
        let schema = &table.dataset.schema;
        if let Some(Origin { options: Some(options), .. }) = &mut table.origin {
            options.check_keeps(schema)?;
            for key in options.partition_by.iter_mut().filter(|key| schema.index_of(key).is_err()) {
                let mut alike =
                    schema.fields().iter().filter(|field| field.name().eq_ignore_ascii_case(key));
                match (alike.next(), alike.next()) {
                    (Some(field), None) => key.clone_from(field.name()),
                    _ => return plan_err!("PARTITIONED BY names `{key}`, which is no column"),
                }
            }
        }
        table.follows_writes = true.into();
        table.defaults.clone_from(&command.column_defaults);
        Ok(Arc::new(table))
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

pub(super) const TABLE_FUNCTIONS: [(&str, View); 3] = [
    ("read_hurray", View::Rows),
    ("hurray_tensors", View::Tensors),
    ("hurray_metadata", View::Metadata),
];

#[derive(Debug)]
pub(super) struct ViewFunction(pub Storage, pub View);

impl TableFunctionImpl for ViewFunction {
    fn call_with_args(&self, args: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let texts = args
            .exprs()
            .iter()
            .map(|expr| Some(expr.as_literal()?.try_as_str()??.to_owned()))
            .collect::<Option<Vec<_>>>();
        let (path, names) = match (texts.as_deref(), self.1) {
            (Some([path, names @ ..]), view) if names.is_empty() || matches!(view, View::Rows) => {
                (path, names)
            }
            _ => {
                return plan_err!(
                    "expected a path in quotes and, for read_hurray, any names of tensors"
                );
            }
        };
        let files = OpenFiles::open(&self.0, path, &PREFERRED)?;
        // It refuses Parquet and Arrow.
        catalog::tensor_files(&files)?;
        let origin = Origin {
            storage: self.0.clone(),
            format: files.files[0].1.format,
            is_file: files.is_file,
            view: self.1,
            names: names.to_vec(),
            options: None,
        };
        Ok(Arc::new(HurrayTable::new(self.1.open(path, &files, names, None)?.into(), Some(origin))))
    }
}
