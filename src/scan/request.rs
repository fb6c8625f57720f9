//! What a reader wants of a dataset.

use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_plan::metrics::Count;

use super::evaluate::{Expr, address_field};
use super::prune::Pruner;
use super::top::Top;
use crate::Result;
use crate::dataset::Dataset;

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
    pub files_pruned: Count,
    pub rows_pruned: Count,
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
            files_pruned: Count::new(),
            rows_pruned: Count::new(),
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
