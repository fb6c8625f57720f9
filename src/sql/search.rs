//! [`Table::search`].

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, Float64Array, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::physical_expr::expressions::lit;
use datafusion::physical_plan::coop::CooperativeExec;
use datafusion::physical_plan::empty::EmptyExec;
use datafusion::prelude::SessionContext;
use hry_core::kernels::Metric;

use super::exec::ScanExec;
use super::provider::{ADDRESS, AddressedTable};
use super::table::{Table, read_options};
use crate::Result;
use crate::dataset::Dataset;
use crate::error::{Context, ensure, invalid};
use crate::index::{Index, Vectors};
use crate::runtime::pipeline::Pipeline;
use crate::scan::{Match, Nearest, Scan, check_recall, queries_of};

/// What [`Table::search`] looks for.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SearchOptions {
    /// The rows to find for each query. By default 10.
    pub k: usize,
    /// By default the cosine distance.
    pub metric: Metric,
    /// The share of the true rows to find, on average. The default, 1, is exact.
    pub recall: f64,
    /// An SQL condition that the rows must meet.
    pub filter: Option<String>,
    /// The columns to give, or `None` for all.
    pub columns: Option<Vec<String>>,
}

impl Default for SearchOptions {
    fn default() -> Self {
        Self { k: 10, metric: Metric::Cosine, recall: 1.0, filter: None, columns: None }
    }
}

impl Table {
    /// The nearest rows to each of `queries`, which are lists of numbers, by the vectors in `column`.
    ///
    /// The result has `query`, each one's position, then the columns, and then `distance`. For
    /// [`Metric::InnerProduct`] that is the product, whose largest are nearest. A query's rows come
    /// nearest first, and ties go to the earlier row. A row whose distance is NULL is never found.
    pub fn search(
        &self,
        column: &str,
        queries: &ArrayRef,
        options: &SearchOptions,
    ) -> Result<RecordBatch> {
        let SearchOptions { k, metric, recall, filter, columns } = options;
        check_recall(*recall)?;
        let field = Field::new("query", queries.data_type().clone(), true);
        let queries = queries_of(&Vectors::new(&field, queries).in_column("query")?, *metric);
        let column = self.positions(&[column.to_owned()])?[0];
        let outputs = match columns.as_deref() {
            Some([]) => Vec::new(),
            names => self.positions(names.unwrap_or_default())?,
        };
        let dataset = if filter.is_some() || !self.listed.is_seekable() {
            self.opened()?
        } else {
            &self.listed
        };
        let all = Scan::new(Arc::clone(dataset), Some(&outputs))?;
        let rows = match filter {
            Some(condition) => Scan { filters: compile(dataset, condition)?, ..all.clone() },
            None => all.clone(),
        };
        let index = self.index(&all, column, *metric);
        let nearest = Nearest {
            rows,
            column,
            metric: *metric,
            k: *k,
            recall: *recall,
            index,
            later_columns: outputs,
        };
        let matches = nearest.run(&queries, &read_options()).in_file(&dataset.name)?;
        with_columns(&all, &matches)
    }

    fn index(&self, rows: &Scan, column: usize, metric: Metric) -> Option<Arc<Index>> {
        let mut found = self.indexes.lock();
        let is_there = |index: &&Arc<Index>| {
            let mut objects = index.segments.iter().map(|it| &it.segment.file.object);
            objects
                .all(|object| object.location.is_remote() || object.is_current().unwrap_or(false))
        };
        if let Some(index) = found.get(&(column, metric)).filter(is_there) {
            return Some(Arc::clone(index));
        }
        // The index may be newer than this table.
        let index = rows.index(column, metric).or_else(|| {
            let objects =
                rows.dataset.indexes.as_ref().filter(|it| it.listed.is_some())?.list().ok()?;
            Index::open(&rows.dataset, &objects, column, metric)
                .filter(|it| it.rows() > 0)
                .map(Arc::new)
        })?;
        found.insert((column, metric), Arc::clone(&index));
        Some(index)
    }
}

fn with_columns(rows: &Scan, matches: &[Vec<Match>]) -> Result<RecordBatch> {
    let all = || matches.iter().flatten();
    let addresses: Vec<_> = all().map(|found| found.address).collect();
    let numbers = matches.iter().zip(0..).flat_map(|(own, query)| own.iter().map(move |_| query));

    let unused = |name: &str| {
        let mut name = name.to_owned();
        while rows.schema.index_of(&name).is_ok() {
            name.insert(0, '_');
        }
        name
    };
    let mut fields = vec![Arc::new(Field::new(unused("query"), DataType::Int64, false))];
    fields.extend(rows.schema.fields().iter().cloned());
    fields.push(Field::new(unused("distance"), DataType::Float64, false).into());
    let mut columns: Vec<ArrayRef> = vec![Arc::new(Int64Array::from(Vec::from_iter(numbers)))];
    columns.extend(rows.take(&addresses, &rows.for_search(&read_options()))?);
    columns.push(Arc::new(Float64Array::from(Vec::from_iter(all().map(|found| found.distance)))));
    Ok(RecordBatch::try_new(Schema::new(fields).into(), columns)?)
}

/// The filters of a scan that a query with this condition would run.
fn compile(dataset: &Arc<Dataset>, condition: &str) -> Result<Vec<crate::scan::Expr>> {
    static SESSION: OnceLock<SessionContext> = OnceLock::new();
    let mut statements =
        super::parse(&format!("SELECT {ADDRESS} FROM __searched() WHERE {condition}"))?;
    ensure!(statements.len() == 1, "a filter is one condition");
    let table = Arc::new(AddressedTable(Arc::clone(dataset)));
    let plan = move || {
        let context = SessionContext::new_with_state(SESSION.get_or_init(super::session).state());
        context.register_udtf("__searched", table);
        let planned = async {
            let plan = super::plan(&context, statements.remove(0), HashMap::new()).await?;
            context.state().create_physical_plan(&plan).await
        };
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        Ok(stacker::grow(super::STACK_BYTES, || runtime.block_on(planned))?)
    };
    // The caller's own thread may belong to a runtime already.
    let plan = Pipeline::start(plan)?.wait()?;
    let mut filters = None;
    plan.apply(|node| {
        if let Some(ScanExec { scan, .. }) = node.downcast_ref() {
            filters = (scan.limit.is_none() && scan.exprs.len() == 1).then(|| scan.filters.clone());
        } else if node.is::<EmptyExec>() {
            filters = Some(vec![lit(false)]);
        } else if !node.is::<CooperativeExec>() {
            return Ok(TreeNodeRecursion::Stop);
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    filters.ok_or_else(|| {
        invalid!("a filter is a condition on the table's own columns; for more, search in SQL")
    })
}
