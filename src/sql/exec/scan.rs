//! The scan as a node of a DataFusion plan.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::common::stats::Precision;
use datafusion::common::tree_node::{TreeNodeIterator, TreeNodeRecursion};
use datafusion::common::{ColumnStatistics, Result, Statistics};
use datafusion::config::ConfigOptions;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_expr::expressions::{BinaryExpr, Column, DynamicFilterPhysicalExpr};
use datafusion::physical_expr::projection::{ProjectionExpr, ProjectionExprs};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{EquivalenceProperties, Partitioning, PhysicalSortExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use datafusion::physical_plan::execution_plan::{Boundedness, EmissionType};
use datafusion::physical_plan::filter_pushdown::{
    ChildPushdownResult, FilterPushdownPhase, FilterPushdownPropagation,
};
use datafusion::physical_plan::metrics::RecordOutput;
use datafusion::physical_plan::metrics::{
    BaselineMetrics, ExecutionPlanMetricsSet, MetricBuilder, MetricsSet,
};
use datafusion::physical_plan::statistics::StatisticsArgs;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan, PlanProperties};
use futures::{TryStreamExt, stream};

use super::fetch::FetchExec;
use crate::mapping::values::copy_runs;
use crate::runtime::pipeline::Pipeline;
use crate::scan::{Expr, Fetch, MAX_PART_ROWS, Scan, ScanMetrics, address_field, prune};
use crate::sql::config::HurrayOptions;
use crate::store::{Counters, ReadOptions};
use crate::table::BATCH_BYTES;

#[derive(Debug)]
pub(crate) struct ScanExec {
    pub scan: Scan,
    properties: Arc<PlanProperties>,
    statistics: OnceLock<Arc<Statistics>>,
    metrics: ExecutionPlanMetricsSet,
    counters: Arc<Counters>,
}

fn column_of(expr: &Expr) -> Option<usize> {
    expr.downcast_ref::<Column>().map(Column::index)
}

impl ScanExec {
    pub fn plan(scan: Scan) -> Arc<dyn ExecutionPlan> {
        Self::with_counters(scan, Arc::default())
    }

    fn with_counters(mut scan: Scan, counters: Arc<Counters>) -> Arc<dyn ExecutionPlan> {
        let width = scan.dataset.schema.fields().len();
        let sorted = |expr: &Expr| {
            column_of(expr).is_some_and(|column| {
                scan.pushdown && column < width && prune::is_sorted(&scan.dataset, column)
            })
        };
        let ascending = |index: usize| {
            let column = Column::new(scan.schema.field(index).name(), index);
            PhysicalSortExpr::new_default(Arc::new(column)).asc().nulls_last()
        };
        // Addresses ascend, and so also order the rows that a sorted column ties.
        let address =
            scan.exprs.iter().rposition(|expr| column_of(expr) == Some(width)).map(ascending);
        let orderings = (0..scan.exprs.len()).filter(|&index| sorted(&scan.exprs[index])).take(4);
        let orderings = orderings
            .map(|index| Vec::from_iter([ascending(index)].into_iter().chain(address.clone())))
            .chain(address.clone().map(|address| vec![address]));
        let equivalence =
            EquivalenceProperties::new_with_orderings(Arc::clone(&scan.schema), orderings);
        let properties = PlanProperties::new(
            equivalence,
            Partitioning::UnknownPartitioning(1),
            EmissionType::Incremental,
            Boundedness::Bounded,
        );
        let metrics = ExecutionPlanMetricsSet::new();
        scan.metrics = if scan.top.is_some() {
            ScanMetrics::of_search(&metrics)
        } else {
            ScanMetrics::of_scan(&metrics)
        };
        Arc::new(Self {
            scan,
            properties: properties.into(),
            statistics: OnceLock::new(),
            metrics,
            counters,
        })
    }

    /// The scan's outputs, to write other expressions in terms of the dataset's columns.
    pub fn projection(&self) -> ProjectionExprs {
        let named = self.scan.exprs.iter().zip(self.scan.schema.fields());
        ProjectionExprs::new(
            named.map(|(expr, field)| ProjectionExpr::new(Arc::clone(expr), field.name())),
        )
    }

    /// The dataset's column that output `index` is, if it is not computed.
    pub fn source_column(&self, index: usize) -> Option<usize> {
        column_of(&self.scan.exprs[index])
            .filter(|&column| column < self.scan.dataset.schema.fields().len())
    }

    /// Whether output `index` takes more than reading a column or counting rows.
    pub fn is_costly(&self, index: usize) -> bool {
        let width = self.scan.dataset.schema.fields().len();
        let expr = &self.scan.exprs[index];
        let counts_rows = || {
            expr.is::<BinaryExpr>()
                && collect_columns(expr).iter().all(|column| column.index() == width)
                && !is_volatile(expr)
        };
        !expr.is::<Column>() && !counts_rows()
    }

    fn read_options(&self) -> ReadOptions {
        let options =
            ReadOptions { counters: Arc::clone(&self.counters), ..self.scan.read_options() };
        // The winners' other columns may have been fetched with their vectors.
        if self.scan.may_use_index() { self.scan.for_search(&options) } else { options }
    }

    /// Splits the scan in two: one that gives each row's address in place of the outputs in `late`,
    /// and a node above what `sort` makes of it, which fetches them.
    pub fn defer(
        &self,
        late: Vec<usize>,
        sort: impl FnOnce(Arc<dyn ExecutionPlan>) -> Arc<dyn ExecutionPlan>,
    ) -> Arc<dyn ExecutionPlan> {
        let mut scan = self.scan.clone();
        let mut fields = scan.schema.fields().to_vec();
        for &index in &late {
            scan.exprs[index] = scan.address();
            fields[index] = address_field().as_ref().clone().with_name(fields[index].name()).into();
        }
        scan.schema = Arc::new(Schema::new(fields));
        let columns = late.iter().filter_map(|&index| self.source_column(index)).collect();
        let fetch = Fetch::new(&scan.dataset, columns);
        let winners = sort(Self::with_counters(scan, Arc::clone(&self.counters)));
        Arc::new(FetchExec::new(winners, self.schema(), late, fetch, self.read_options()))
    }

    /// About how many bytes a row of the output takes.
    fn row_bytes(&self) -> usize {
        let bytes = |index| {
            self.source_column(index).map_or(8, |column| self.scan.dataset.row_bytes(column))
        };
        (0..self.scan.exprs.len()).map(bytes).sum()
    }

    /// A memory pool charges a slice for all that it was cut from. Slices are copied if that could
    /// take the query to its limit.
    fn copies_slices(&self, context: &TaskContext) -> bool {
        let MemoryLimit::Finite(limit) = context.memory_pool().memory_limit() else { return false };
        let row_bytes = self.row_bytes().max(1);
        let batch_rows = (BATCH_BYTES / row_bytes).min(MAX_PART_ROWS as usize);
        let slices = batch_rows.div_ceil(context.session_config().batch_size());
        let rows = self.scan.dataset.rows().unwrap_or(u64::MAX) as usize;
        slices > 1 && rows.saturating_mul(row_bytes).saturating_mul(slices) > limit / 8
    }

    fn compute_statistics(&self) -> Statistics {
        let Scan { dataset, filters, limit, exprs, top, .. } = &self.scan;
        let Some(rows) = dataset.rows().map(|rows| rows as usize) else {
            return Statistics::new_unknown(&self.scan.schema);
        };
        let whole = self.scan.pushdown
            && filters.is_empty()
            && top.is_none()
            && limit.is_none_or(|limit| limit >= rows);
        let column = |index| {
            self.source_column(index)
                .filter(|_| whole)
                .and_then(|column| prune::column_statistics(dataset, column))
        };
        let expected =
            if filters.is_empty() { rows } else { rows / 5 + 1 }.min(limit.unwrap_or(usize::MAX));
        Statistics {
            num_rows: if whole { Precision::Exact(rows) } else { Precision::Inexact(expected) },
            total_byte_size: Precision::Inexact(expected.saturating_mul(self.row_bytes())),
            column_statistics: (0..exprs.len())
                .map(|index| column(index).unwrap_or_else(ColumnStatistics::new_unknown))
                .collect(),
        }
    }
}

fn piece(
    batch: &RecordBatch,
    rows: std::ops::Range<usize>,
    copy: bool,
) -> crate::Result<RecordBatch> {
    if !copy || batch.num_columns() == 0 {
        return Ok(batch.slice(rows.start, rows.len()));
    }
    let columns = batch.columns().iter().map(|array| copy_runs(array, [rows.clone()]));
    Ok(RecordBatch::try_new(batch.schema(), columns.collect::<crate::Result<_>>()?)?)
}

impl DisplayAs for ScanExec {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        let Scan { dataset, exprs, filters, limit, .. } = &self.scan;
        let list =
            |exprs: &[Expr]| exprs.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        write!(
            f,
            "HurrayScanExec: source={}, files={}, projection=[{}]",
            dataset.name,
            dataset.fragments.len(),
            list(exprs)
        )?;
        if !filters.is_empty() {
            write!(f, ", filters=[{}]", list(filters))?;
        }
        self.scan.top.iter().try_for_each(|top| write!(f, ", top={}", top.k))?;
        limit.map_or(Ok(()), |limit| write!(f, ", limit={limit}"))
    }
}

impl ExecutionPlan for ScanExec {
    fn name(&self) -> &str {
        "HurrayScanExec"
    }

    fn properties(&self) -> &Arc<PlanProperties> {
        &self.properties
    }

    fn children(&self) -> Vec<&Arc<dyn ExecutionPlan>> {
        Vec::new()
    }

    fn with_new_children(
        self: Arc<Self>,
        _: Vec<Arc<dyn ExecutionPlan>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        Ok(self)
    }

    fn apply_expressions(
        &self,
        visit: &mut dyn FnMut(&Expr) -> Result<TreeNodeRecursion>,
    ) -> Result<TreeNodeRecursion> {
        self.scan
            .exprs
            .iter()
            .chain(&self.scan.filters)
            .chain(&self.scan.dynamic_filters)
            .apply_until_stop(visit)
    }

    fn execute(
        &self,
        partition: usize,
        context: Arc<TaskContext>,
    ) -> Result<SendableRecordBatchStream> {
        let scan = self.scan.clone();
        let options = HurrayOptions::reading(&context, &self.read_options());
        let batch_size = context.session_config().batch_size();
        let limited = self.copies_slices(&context);
        let baseline = BaselineMetrics::new(&self.metrics, partition);
        let schema: SchemaRef = Arc::clone(&scan.schema);
        // Work starts at the first poll, when subqueries and the build sides of joins are ready.
        let start = async move {
            if !scan.may_use_index() {
                return scan.start(options);
            }
            let narrow = move || match scan.narrowed(&options)? {
                Some(narrowed) => narrowed.start(options),
                None => scan.start(ReadOptions { hot_ranges: None, ..options }),
            };
            Pipeline::start(narrow)?.try_next().await?.ok_or(crate::Error::Cancelled)
        };
        let batches = stream::once(start)
            .try_flatten()
            .map_err(datafusion::error::DataFusionError::from)
            .map_ok(move |batch: RecordBatch| {
                let rows = batch.num_rows();
                (&batch).record_output(&baseline);
                stream::iter((0..rows).step_by(batch_size).map(move |start| {
                    Ok(piece(&batch, start..rows.min(start + batch_size), limited)?)
                }))
            });
        Ok(Box::pin(RecordBatchStreamAdapter::new(schema, batches.try_flatten())))
    }

    fn metrics(&self) -> Option<MetricsSet> {
        let totals = ExecutionPlanMetricsSet::new();
        MetricBuilder::new(&totals)
            .counter("bytes_read", 0)
            .add(self.counters.bytes.load(Relaxed) as usize);
        MetricBuilder::new(&totals)
            .counter("requests", 0)
            .add(self.counters.requests.load(Relaxed) as usize);
        let mut metrics = self.metrics.clone_inner();
        totals.clone_inner().iter().for_each(|metric| metrics.push(Arc::clone(metric)));
        Some(metrics)
    }

    fn statistics_from_inputs(
        &self,
        _: &[Arc<Statistics>],
        _: &StatisticsArgs,
    ) -> Result<Arc<Statistics>> {
        Ok(Arc::clone(self.statistics.get_or_init(|| self.compute_statistics().into())))
    }

    fn handle_child_pushdown_result(
        &self,
        _: FilterPushdownPhase,
        offered: ChildPushdownResult,
        _: &ConfigOptions,
    ) -> Result<FilterPushdownPropagation<Arc<dyn ExecutionPlan>>> {
        let (mut scan, projection) = (self.scan.clone(), self.projection());
        let prunes = |filter: &&Expr| {
            filter.is::<DynamicFilterPhysicalExpr>()
                && collect_columns(filter).iter().all(|column| !self.is_costly(column.index()))
        };
        let filters = offered.parent_filters.iter().map(|offer| &offer.filter).filter(prunes);
        scan.dynamic_filters
            .extend(filters.filter_map(|filter| projection.unproject_expr(filter).ok()));
        let answer = FilterPushdownPropagation::all_unsupported(offered);
        let changed = scan.dynamic_filters.len() > self.scan.dynamic_filters.len()
            && scan.limit.is_none()
            && scan.pushdown;
        Ok(if changed {
            answer.with_updated_node(Self::with_counters(scan, Arc::clone(&self.counters)))
        } else {
            answer
        })
    }
}
