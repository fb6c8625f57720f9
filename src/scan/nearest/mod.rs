//! The nearest rows to each of some queries.
//!
//! Rows that an index covers are bounded from its codes ([`indexed`]). The others are scanned: for a
//! few queries with the scan's own bounds, and for many as blocked products ([`blocked`]). Either way
//! only true distances decide, and ties go to the earlier row.

mod blocked;
mod indexed;
mod winners;

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, ListArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Float64Type, Schema, UInt64Type};
pub(crate) use blocked::Blocked;
use datafusion::common::ScalarValue;
use datafusion::physical_expr::ScalarFunctionExpr;
use datafusion::physical_expr::expressions::{Column, lit};
use hry_core::kernels::{Metric, Query};
use itertools::Itertools;
use parking_lot::Mutex;
pub(crate) use winners::Match;
use winners::Winners;

use super::evaluate::{Call, Expr, address_field, fusable};
use super::request::{Scan, Span};
use super::top::Top;
use crate::Result;
use crate::error::{Context, ensure};
use crate::expr::functions::distance;
use crate::index::{Index, Vectors};
use crate::store::ReadOptions;

/// From this many queries on, it pays to turn the scanned rows into codes.
const MIN_BLOCKED_QUERIES: usize = 12;

pub(crate) fn check_recall(recall: f64) -> Result<()> {
    ensure!(
        recall > 0.0 && recall <= 1.0,
        "the recall must be above 0 and at most 1, not {recall}"
    );
    Ok(())
}

pub(crate) struct Nearest {
    /// Its dataset and filters say which rows count.
    pub rows: Scan,
    pub column: usize,
    pub metric: Metric,
    pub k: usize,
    pub recall: f64,
    pub index: Option<Arc<Index>>,
    /// The columns that will be read of the winners. On an object store they are fetched early.
    pub later_columns: Vec<usize>,
}

/// A query for each row of `vectors` that has any distances.
pub(crate) fn queries_of(vectors: &Vectors, metric: Metric) -> Vec<Option<Query>> {
    let query =
        |row| vectors.get(row).map(|vector| Query::new(metric, vector)).filter(has_distances);
    (0..vectors.len()).map(query).collect()
}

fn has_distances(query: &Query) -> bool {
    let has_direction = query.vector().iter().any(|&value| value != 0.0);
    !query.vector().iter().any(|value| value.is_nan())
        && (has_direction || query.metric() != Metric::Cosine)
}

impl Nearest {
    /// For each query its matches, the nearest first. Rows whose distance is NULL never match.
    pub fn run(&self, queries: &[Option<Query>], options: &ReadOptions) -> Result<Vec<Vec<Match>>> {
        let present: Vec<_> = queries.iter().flatten().collect();
        let options = &self.rows.for_search(options);
        let winners = match self.with_index(&present, options)? {
            Some(winners) => winners,
            None => self.scan(&self.rows, &present, self.no_winners(present.len()), options)?,
        };
        let mut winners = winners.into_iter();
        let matches =
            |query: &Option<_>| query.as_ref().and_then(|_| winners.next()).map(Winners::best);
        Ok(queries.iter().map(matches).map(Option::unwrap_or_default).collect())
    }

    fn no_winners(&self, queries: usize) -> Vec<Winners> {
        vec![Winners::new(self.metric, self.k, self.rows.top.is_some()); queries]
    }

    /// Gives `None` if no index helps.
    fn with_index(
        &self,
        queries: &[&Query],
        options: &ReadOptions,
    ) -> Result<Option<Vec<Winners>>> {
        let Some(index) = self.index.as_deref().filter(|_| self.k > 0) else { return Ok(None) };
        let Some(winners) = indexed::search(self, index, queries, options)? else {
            return Ok(None);
        };
        let dataset = &self.rows.dataset;
        if dataset.rows() == Some(index.rows()) {
            return Ok(Some(winners));
        }
        let uncovered = index.covered_rows.iter().zip(dataset.first_addresses());
        let spans =
            uncovered.map(|(&start, first_address)| Span { rows: start..u64::MAX, first_address });
        let rest = Scan { spans: Some(spans.collect()), ..self.rows.clone() };
        self.scan(&rest, queries, winners, options).map(Some)
    }

    fn field(&self) -> &Field {
        self.rows.dataset.schema.field(self.column)
    }

    fn vectors(&self, array: &ArrayRef) -> Result<Vectors> {
        Vectors::new(self.field(), array).in_column(self.field().name())
    }

    /// The address and `value` of each of `rows`.
    fn addressed(rows: &Scan, value: Expr) -> Result<Scan> {
        let field = value.return_field(&rows.dataset.schema)?;
        let schema = Arc::new(Schema::new(vec![address_field(), field]));
        Ok(Scan { exprs: vec![rows.address(), value], schema, top: None, ..rows.clone() })
    }

    /// Offers all of `rows` to the `winners`.
    fn scan(
        &self,
        rows: &Scan,
        queries: &[&Query],
        mut winners: Vec<Winners>,
        options: &ReadOptions,
    ) -> Result<Vec<Winners>> {
        let options = ReadOptions { hot_ranges: None, ..options.clone() };
        let column: Expr = Arc::new(Column::new(self.field().name(), self.column));
        let is_cheap_to_repeat = rows.dataset.is_seekable() && !rows.dataset.is_remote();
        if self.k == 0 || queries.is_empty() {
            return Ok(winners);
        }
        if queries.len() == 1 || (queries.len() < MIN_BLOCKED_QUERIES && is_cheap_to_repeat) {
            for (query, winners) in queries.iter().zip(&mut winners) {
                self.scan_for_one(rows, self.distance_from(query, &column), winners, &options)?;
            }
            return Ok(winners);
        }

        let blocked = Blocked::new(queries)?;
        let lengths: Vec<_> = queries.iter().map(|query| query.dimensions()).unique().collect();
        let winners: Vec<_> = winners.into_iter().map(Mutex::new).collect();
        for batch in Self::addressed(rows, column)?.start(options)?.blocking() {
            let batch = batch?;
            let vectors = self.vectors(batch.column(1))?;
            for &length in &lengths {
                vectors.check_dimensions(length).in_column(self.field().name())?;
            }
            let limit = |query: usize| winners[query].lock().limit();
            let offer = |query: usize, row: usize| {
                let mut winners = winners[query].lock();
                winners.compare(queries[query], addresses(&batch)[row], vectors.get(row));
                winners.limit()
            };
            let computed =
                blocked.screen(&blocked.encode(&vectors)?, 0..queries.len(), limit, offer)?;
            rows.metrics.rows_bounded.add(vectors.len() * queries.len());
            rows.metrics.rows_computed.add(computed);
        }
        Ok(winners.into_iter().map(Mutex::into_inner).collect())
    }

    fn distance_from(&self, query: &Query, column: &Expr) -> Expr {
        let values = query.vector().iter().copied().map(Some);
        let vector = ListArray::from_iter_primitive::<Float64Type, _, _>([Some(values)]);
        let arguments = vec![Arc::clone(column), lit(ScalarValue::List(vector.into()))];
        let function = distance::function(self.metric);
        let result = Field::new(function.name(), DataType::Float64, true).into();
        let name = function.name().to_owned();
        Arc::new(ScalarFunctionExpr::new(&name, function.into(), arguments, result, Arc::default()))
    }

    fn scan_for_one(
        &self,
        rows: &Scan,
        key: Expr,
        winners: &mut Winners,
        options: &ReadOptions,
    ) -> Result<()> {
        let descending = self.metric == Metric::InnerProduct;
        let top =
            Top { key: Arc::clone(&key), k: self.k, descending, nulls_first: false, recall: 1.0 };
        let scan = Scan { top: Some(top), ..Self::addressed(rows, key)? };
        for batch in scan.start(options.clone())?.blocking() {
            let batch = batch?;
            let distances = batch.column(1).as_primitive::<Float64Type>();
            for (&address, distance) in addresses(&batch).iter().zip(distances) {
                winners.offer(Match { address, distance: distance.unwrap_or(f64::NAN) });
            }
        }
        Ok(())
    }
}

fn addresses(batch: &RecordBatch) -> &[u64] {
    batch.column(0).as_primitive::<UInt64Type>().values()
}

impl Scan {
    /// `options` that keep what a search fetches from an object store.
    pub fn for_search(&self, options: &ReadOptions) -> ReadOptions {
        let hot_ranges =
            self.dataset.indexes.as_ref().map(|files| files.storage.hot_ranges.clone());
        ReadOptions { hot_ranges, ..options.clone() }
    }

    /// The index of `column`, among the files that were listed with the dataset or are there now.
    pub fn index(&self, column: usize, metric: Metric) -> Option<Arc<Index>> {
        let files =
            self.dataset.indexes.as_ref().filter(|_| self.pushdown && self.spans.is_none())?;
        // A user who may not list the folder can still scan.
        let objects = files.listed.clone().or_else(|| files.list().ok())?;
        Index::open(&self.dataset, &objects, column, metric)
            .filter(|it| it.rows() > 0)
            .map(Arc::new)
    }

    /// The dataset's columns that the outputs use.
    pub fn output_columns(&self) -> Vec<usize> {
        self.columns_of(&self.exprs)
    }

    /// Whether [`Self::narrowed`] may find an index.
    pub fn may_use_index(&self) -> bool {
        self.top.is_some() && self.dataset.indexes.as_ref().is_some_and(|files| files.may_exist())
    }

    /// The same scan, of only the rows that its top-k can keep, if an index finds those.
    pub fn narrowed(&self, options: &ReadOptions) -> Result<Option<Self>> {
        let Some(top) = &self.top else { return Ok(None) };
        let Some((column, Call::Distance(query))) = fusable(&top.key) else { return Ok(None) };
        let metric = query.metric();
        let suits = top.descending == (metric == Metric::InnerProduct) && !top.nulls_first;
        if !suits || !has_distances(&query) {
            return Ok(None);
        }
        let index = self.index(column, metric);
        let later_columns = self.output_columns();
        let nearest = Nearest {
            rows: self.clone(),
            column,
            metric,
            k: top.k,
            recall: top.recall,
            index,
            later_columns,
        };
        let winners = nearest.with_index(&[&query], options)?.and_then(|mut all| all.pop());
        // With too few, rows whose distance is NULL would follow.
        let picked = winners.map(Winners::with_ties).filter(|picked| picked.len() >= top.k);
        Ok(picked.map(|picked| Self { picked: Some(picked.into()), top: None, ..self.clone() }))
    }
}
