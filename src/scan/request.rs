//! What a reader wants of a dataset.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::metrics::{Count, ExecutionPlanMetricsSet, MetricBuilder};

use super::evaluate::{Expr, address_field};
use super::prune::Pruner;
use super::top::Top;
use crate::Result;
use crate::dataset::Dataset;
use crate::store::{ReadOptions, Verification};

/// What to read from a dataset.
#[derive(Clone, Debug)]
pub(crate) struct Scan {
    pub dataset: Arc<Dataset>,
    pub filters: Vec<Expr>,
    /// Filters that tighten while the query runs. They only prune.
    pub dynamic_filters: Vec<Expr>,
    pub exprs: Vec<Expr>,
    pub schema: SchemaRef,
    /// No more than this many rows are needed.
    pub limit: Option<usize>,
    pub top: Option<Top>,
    /// The part to read of each fragment, if the dataset is a share of a larger one.
    pub spans: Option<Vec<Span>>,
    /// Without it, every row is read and every expression sees plain arrays.
    pub pushdown: bool,
    pub verify_checksums: bool,
    /// Mapped pages count as the memory of the process, which a rewrite must keep small.
    pub may_map_files: bool,
    /// The rising addresses of the only rows to read.
    pub picked: Option<Arc<[u64]>>,
    pub metrics: ScanMetrics,
}

/// What `EXPLAIN ANALYZE` shows.
#[derive(Clone, Debug, Default)]
pub(crate) struct ScanMetrics {
    pub files_pruned: Count,
    pub rows_pruned: Count,
    pub indexes_used: Count,
    /// These two count a row once for each query.
    pub rows_bounded: Count,
    pub rows_computed: Count,
}

impl ScanMetrics {
    pub fn of_scan(set: &ExecutionPlanMetricsSet) -> Self {
        let counter = |name| MetricBuilder::new(set).counter(name, 0);
        Self {
            files_pruned: counter("files_pruned"),
            rows_pruned: counter("rows_pruned"),
            ..Self::default()
        }
    }

    pub fn of_search(set: &ExecutionPlanMetricsSet) -> Self {
        let counter = |name| MetricBuilder::new(set).counter(name, 0);
        Self {
            indexes_used: counter("indexes_used"),
            rows_bounded: counter("rows_bounded"),
            rows_computed: counter("rows_computed"),
            ..Self::of_scan(set)
        }
    }
}

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Span {
    /// They do not split an unseekable zone.
    pub rows: Range<u64>,
    /// The address of the fragment's first row in the whole dataset.
    pub first_address: u64,
}

impl Scan {
    /// Every row of `columns`, or of all columns.
    pub fn new(dataset: Arc<Dataset>, columns: Option<&[usize]>) -> Result<Self> {
        let columns =
            columns.map_or_else(|| (0..dataset.schema.fields().len()).collect(), <[_]>::to_vec);
        Ok(Self {
            exprs: columns
                .iter()
                .map(|&index| {
                    Arc::new(Column::new(dataset.schema.field(index).name(), index)) as Expr
                })
                .collect(),
            schema: Arc::new(dataset.schema.project(&columns)?),
            dataset,
            filters: Vec::new(),
            dynamic_filters: Vec::new(),
            limit: None,
            top: None,
            spans: None,
            pushdown: true,
            verify_checksums: true,
            may_map_files: true,
            picked: None,
            metrics: ScanMetrics::default(),
        })
    }

    /// Each row's address, which stands for the column after the last.
    pub fn address(&self) -> Expr {
        Arc::new(Column::new(address_field().name(), self.dataset.schema.fields().len()))
    }

    /// The same scan, with the address as a last output.
    pub fn with_address(mut self) -> Self {
        self.exprs.push(self.address());
        let fields: Vec<_> =
            self.schema.fields().iter().cloned().chain([address_field()]).collect();
        self.schema = Schema::new_with_metadata(fields, self.schema.metadata().clone()).into();
        self
    }

    pub fn read_options(&self) -> ReadOptions {
        let checksums =
            if self.verify_checksums { Verification::Once } else { Verification::Never };
        ReadOptions { checksums, ..ReadOptions::default() }
    }

    /// Those of [`Self::picked`] that are among `rows` of the file that starts at `first_address`.
    pub(super) fn picked_among(&self, first_address: u64, rows: &Range<u64>) -> Option<&[u64]> {
        let picked = self.picked.as_deref()?;
        let before = |row: u64| picked.partition_point(|&address| address < first_address + row);
        Some(&picked[before(rows.start)..before(rows.end)])
    }

    pub(super) fn pruner(&self) -> Pruner {
        Pruner::new(if self.pushdown { &self.filters } else { &[] }, &self.dataset.schema)
    }

    /// The dataset's columns that `exprs` use, in order.
    pub(super) fn columns_of<'a>(&self, exprs: impl IntoIterator<Item = &'a Expr>) -> Vec<usize> {
        let used = exprs.into_iter().flat_map(collect_columns).map(|column| column.index());
        let mut columns: Vec<_> =
            used.filter(|&column| column < self.dataset.schema.fields().len()).collect();
        columns.sort_unstable();
        columns.dedup();
        columns
    }
}
