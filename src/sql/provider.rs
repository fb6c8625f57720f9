//! Tables, and the ways in which SQL names them.

use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{
    MemTable, Session, TableFunctionArgs, TableFunctionImpl, TableProvider, TableProviderFactory,
    UrlTableFactory,
};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::{
    CreateExternalTable, Expr, LogicalPlan, TableProviderFilterPushDown, TableType,
};
use datafusion::physical_expr::create_physical_expr;
use datafusion::physical_plan::ExecutionPlan;

use super::scan::{Dataset, Scan, ScanExec};
use super::write::{Destination, TableSink, WriteOptions};
use super::{HurrayOptions, blocking, catalog, dataset};
use crate::formats::OpenFiles;
use crate::store::{Object, WriteMode};
use crate::{Error, Format, Storage};

/// What tables prefer in a directory that holds several formats.
pub(super) const PREFERRED: [Format; 1] = [Format::Hurray];

#[derive(Debug)]
pub(super) struct HurrayTable {
    dataset: Arc<Dataset>,
    /// How to read the path again, and to write to it.
    origin: Option<Origin>,
}

#[derive(Clone, Debug)]
struct Origin {
    storage: Storage,
    format: Format,
    is_file: bool,
    /// A declared table outlives a query, so it is listed again for each.
    declared: bool,
    options: WriteOptions,
}

/// The files that a plan reads, taken before the optimizer can remove a scan.
pub(super) fn sources(plan: &LogicalPlan) -> Result<Vec<Arc<Object>>> {
    let mut objects = Vec::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Ok(provider) = datafusion::datasource::source_as_provider(&scan.source)
            && let Some(table) = provider.downcast_ref::<HurrayTable>()
        {
            objects.extend(table.dataset.objects());
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(objects)
}

impl HurrayTable {
    fn of(dataset: Dataset, origin: Option<Origin>) -> Arc<dyn TableProvider> {
        Arc::new(Self { dataset: dataset.into(), origin })
    }

    pub fn read_only(dataset: &Arc<Dataset>) -> Arc<dyn TableProvider> {
        Arc::new(Self { dataset: Arc::clone(dataset), origin: None })
    }

    fn open(
        storage: Storage,
        path: &str,
        files: &OpenFiles,
        schema: Option<&SchemaRef>,
        mut options: WriteOptions,
    ) -> crate::Result<(Dataset, Origin)> {
        let dataset = dataset::rows(path, files, &[], schema)?;
        if let Some((relative, _)) = files.files.last().filter(|_| options.partition_by.is_empty())
        {
            options.partition_by = dataset::hive::parse(relative).map(|(key, _)| key).collect();
        }
        let format = files
            .files
            .first()
            .map_or(options.format.unwrap_or(Format::Hurray), |(_, file)| file.format);
        Ok((dataset, Origin { storage, format, is_file: files.is_file, declared: false, options }))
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
        let mut dataset = Arc::clone(&self.dataset);
        if let Some(Origin { storage, format, declared: true, .. }) = self.origin.clone() {
            let list = move || {
                dataset::rows(
                    &dataset.name,
                    &open_declared(&storage, &dataset.name, format)?,
                    &[],
                    Some(&dataset.schema),
                )
            };
            dataset = blocking(list).await?.into();
        }
        let schema = DFSchema::try_from(self.schema())?;
        // Behind DataFusion's C interface, the session's own expressions could not be pruned by.
        let (props, planning) = (state.execution_props(), Default::default());
        let filters = filters.iter().map(|filter| {
            create_physical_expr(&unnormalize_col(filter.clone()), &schema, props, &planning)
        });
        Ok(ScanExec::plan(Scan {
            filters: filters.collect::<Result<_>>()?,
            limit,
            pushdown: HurrayOptions::of(state.config_options()).pushdown,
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
        let Some(origin) = self.origin.clone().filter(|origin| !origin.is_file && !is_glob) else {
            return plan_err!("{path}: rows can be inserted only into a directory");
        };
        let mode = match operation {
            InsertOp::Append => WriteMode::Insert,
            InsertOp::Overwrite => WriteMode::Overwrite,
            InsertOp::Replace => return plan_err!("REPLACE INTO is not supported"),
        };
        let options = WriteOptions { format: Some(origin.format), ..origin.options };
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

/// `FROM 'path'` and `CREATE EXTERNAL TABLE`.
#[derive(Debug)]
pub(super) struct Factory(pub Storage);

#[async_trait]
impl UrlTableFactory for Factory {
    async fn try_new(&self, path: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        crate::store::refuse_secrets(path)?;
        let lower = path.to_lowercase();
        let is_text =
            [".csv", ".json", ".ndjson"].iter().any(|extension| lower.ends_with(extension))
                && !lower.ends_with(".index.json");
        let is_path = path.contains(['/', '.', '*']) || path == "-";
        if is_text || !(is_path || std::path::Path::new(path).exists()) {
            return Ok(None);
        }
        let (storage, path) = (self.0.clone(), path.to_owned());
        let open = move || {
            HurrayTable::open(
                storage.clone(),
                &path,
                &OpenFiles::open(&storage, &path, &[])?,
                None,
                WriteOptions::default(),
            )
        };
        match blocking(move || Ok(open())).await? {
            Ok((dataset, origin)) => Ok(Some(HurrayTable::of(dataset, Some(origin)))),
            // A bare word may be the name of a table that is yet to be created.
            Err(error) if !is_path && matches!(error.root(), Error::NoFiles) => Ok(None),
            Err(error) => Err(error.into()),
        }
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
        (options.partition_by, options.format) =
            (command.table_partition_cols.clone(), Some(command.file_type.parse()?));
        let schema: Option<SchemaRef> = Some(command.schema.as_arrow())
            .filter(|schema| schema.fields().len() > options.partition_by.len())
            .map(|schema| Schema::clone(schema).into());
        let path = path.clone();
        let (dataset, origin) = blocking(move || {
            let format = options.format.unwrap_or(Format::Hurray);
            let files = if schema.is_some() {
                open_declared(&storage, &path, format)
            } else {
                OpenFiles::open(&storage, &path, &[format])
            };
            HurrayTable::open(storage, &path, &files?, schema.as_ref(), options)
        })
        .await?;
        origin.options.check_keeps(&dataset.schema)?;
        Ok(HurrayTable::of(dataset, Some(Origin { declared: true, ..origin })))
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum View {
    Rows,
    Tensors,
    Metadata,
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
        let tensors = catalog::tensor_files(&files)?;
        Ok(match self.1 {
            View::Rows => HurrayTable::of(dataset::rows(path, &files, names, None)?, None),
            View::Tensors => HurrayTable::of(catalog::dataset(path, tensors, false), None),
            View::Metadata => {
                let entries = catalog::metadata(&tensors)?;
                Arc::new(MemTable::try_new(entries.schema(), vec![vec![entries]])?)
            }
        })
    }
}
