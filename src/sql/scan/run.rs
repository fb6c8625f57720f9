//! Planning which rows to read, and reading them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::datatypes::SchemaRef;
use datafusion::physical_expr::conjunction;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr_common::physical_expr::{
    snapshot_generation, snapshot_physical_expr,
};
use datafusion::physical_plan::metrics::Count;
use parking_lot::Mutex;

use super::evaluate::{Evaluator, Expr};
use super::prune::Pruner;
use super::{Dataset, Fragment, OpenFragment, Rows};
use crate::error::Context;
use crate::pipeline::{Emit, Pipeline, cores};
use crate::store::ReadOptions;
use crate::table::{BATCH_BYTES, Selection};
use crate::{Error, Result};

/// Parts that are fetched at once from an object store.
const REMOTE_THREADS: usize = 16;
const MAX_PART_ROWS: u64 = 1 << 16;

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
    pub files_pruned: Count,
    pub rows_pruned: Count,
}

struct Part {
    fragment: usize,
    zone: usize,
    rows: Range<u64>,
}

/// A file stays open from its first part to its last.
struct Slot {
    open: Mutex<Option<Arc<dyn OpenFragment>>>,
    parts_left: AtomicUsize,
    first_address: u64,
}

/// What one generation of the dynamic filters rules out.
struct Dynamic {
    generation: u64,
    pruner: Pruner,
    /// The last fragment that was asked about, and whether to keep each of its zones.
    verdicts: Option<(usize, Vec<bool>)>,
}

struct Run {
    scan: Scan,
    options: ReadOptions,
    pruner: Pruner,
    dynamic: Mutex<Option<Dynamic>>,
    filters: Vec<Evaluator>,
    projection: Evaluator,
    columns: Vec<usize>,
    parts: Vec<Part>,
    slots: Vec<Slot>,
}

fn batch_rows(fragment: &dyn Fragment, columns: impl Iterator<Item = usize>) -> u64 {
    let bytes = columns.map(|column| fragment.row_bytes(column)).fold(1, usize::saturating_add);
    ((BATCH_BYTES / bytes) as u64).clamp(1, MAX_PART_ROWS)
}

fn first_addresses(dataset: &Dataset) -> Vec<u64> {
    dataset
        .fragments
        .iter()
        .scan(0, |next, fragment| {
            Some(std::mem::replace(next, *next + fragment.rows().unwrap_or(0)))
        })
        .collect()
}

fn threads(dataset: &Dataset) -> usize {
    let remote =
        dataset.fragments.first().is_some_and(|fragment| fragment.object().location.is_remote());
    if remote { REMOTE_THREADS.max(cores()) } else { cores() }
}

/// Calls `work` on the selection, or on its halves if it turns out too large.
fn in_pieces(selection: Selection, work: &mut dyn FnMut(Selection) -> Result<()>) -> Result<()> {
    match work(selection.clone()) {
        Err(Error::BatchTooLarge) if selection.len() > 1 => {
            selection.halves().into_iter().try_for_each(|half| in_pieces(half, work))
        }
        other => other,
    }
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
            files_pruned: Count::new(),
            rows_pruned: Count::new(),
        })
    }

    pub fn start(self, options: ReadOptions) -> Result<Pipeline<RecordBatch>> {
        let dataset = Arc::clone(&self.dataset);
        let compile =
            |filter: &Expr| Evaluator::new(std::slice::from_ref(filter), &dataset.schema, true);
        let mut filters = self.filters.iter().map(compile).collect::<Result<Vec<_>>>()?;
        // Filters on wide columns go last. Others keep their order, since one may guard the next.
        filters
            .sort_by_key(|filter| filter.columns().any(|column| dataset.row_bytes(column) > 256));
        let projection = Evaluator::new(&self.exprs, &dataset.schema, true)?;
        let mut columns: Vec<_> =
            filters.iter().chain([&projection]).flat_map(Evaluator::columns).collect();
        columns.sort_unstable();
        columns.dedup();
        let pruner = Pruner::new(&conjunction(self.filters.iter().cloned()), &dataset.schema);
        let mut run = Run {
            scan: self,
            options,
            pruner,
            dynamic: Mutex::default(),
            filters,
            projection,
            columns,
            parts: Vec::new(),
            slots: Vec::new(),
        };
        run.plan();
        Ok(Pipeline::spawn(run.parts.len(), threads(&dataset), move |part, emit| {
            let part = &run.parts[part];
            run.read(part, emit)
                .in_file(&run.scan.dataset.fragments[part.fragment].object().location)
        }))
    }
}

impl Run {
    fn plan(&mut self) {
        let dataset = Arc::clone(&self.scan.dataset);
        let mut wanted = self
            .scan
            .limit
            .filter(|_| self.filters.is_empty() && dataset.rows().is_some())
            .map_or(u64::MAX, |limit| limit as u64);
        // Filtered rows are cheap, so their parts are longer, but each thread still gets several.
        let share = dataset.rows().unwrap_or(0) / (4 * threads(&dataset)) as u64;
        for ((index, fragment), first_address) in
            dataset.fragments.iter().enumerate().zip(first_addresses(&dataset))
        {
            let (fragment, before) = (&**fragment, self.parts.len());
            let unfiltered = batch_rows(fragment, self.columns.iter().copied());
            let step = match self.filters.is_empty() {
                true => unfiltered,
                false => batch_rows(fragment, self.filters.iter().flat_map(Evaluator::columns))
                    .min(share)
                    .max(unfiltered),
            };
            let step = step.max(fragment.rows().unwrap_or(0) >> 20);
            let mut spans: Vec<(usize, Range<u64>)> = Vec::new();
            let joinable = fragment.is_seekable() && self.scan.dynamic_filters.is_empty();
            for ((zone, rows), keep) in
                fragment.zones().into_iter().enumerate().zip(self.pruner.keep(fragment))
            {
                match spans.last_mut() {
                    _ if !keep => self.scan.rows_pruned.add((rows.end - rows.start) as usize),
                    Some((_, last)) if joinable && last.end == rows.start => last.end = rows.end,
                    _ => spans.push((zone, rows)),
                }
            }
            self.scan.files_pruned.add(usize::from(spans.is_empty()));
            for (zone, mut rows) in spans {
                let taken = wanted.min(rows.end - rows.start);
                wanted -= taken;
                rows.end = if fragment.is_seekable() || taken == 0 {
                    rows.start + taken
                } else {
                    rows.end
                };
                let pieces = if fragment.is_seekable() {
                    fragment.split(rows, step, &self.columns)
                } else {
                    vec![rows]
                };
                self.parts.extend(
                    pieces.into_iter().filter(|rows| !rows.is_empty()).map(|rows| Part {
                        fragment: index,
                        zone,
                        rows,
                    }),
                );
            }
            self.slots.push(Slot {
                open: Mutex::default(),
                parts_left: (self.parts.len() - before).into(),
                first_address,
            });
        }
    }

    fn is_ruled_out(&self, part: &Part) -> Result<bool> {
        if self.scan.dynamic_filters.is_empty() {
            return Ok(false);
        }
        let (filter, dataset) =
            (conjunction(self.scan.dynamic_filters.iter().cloned()), &self.scan.dataset);
        let (generation, mut dynamic) = (snapshot_generation(&filter), self.dynamic.lock());
        let Dynamic { pruner, verdicts, .. } = match &mut *dynamic {
            Some(current) if current.generation == generation => current,
            stale => {
                let pruner = Pruner::new(&snapshot_physical_expr(filter)?, &dataset.schema);
                stale.insert(Dynamic { generation, pruner, verdicts: None })
            }
        };
        verdicts.take_if(|(fragment, _)| *fragment != part.fragment);
        Ok(!verdicts
            .get_or_insert_with(|| (part.fragment, pruner.keep(&*dataset.fragments[part.fragment])))
            .1[part.zone])
    }

    fn read(&self, part: &Part, emit: Emit<RecordBatch>) -> Result<()> {
        let (fragment, slot) =
            (&*self.scan.dataset.fragments[part.fragment], &self.slots[part.fragment]);
        if self.is_ruled_out(part)? {
            self.scan.rows_pruned.add((part.rows.end - part.rows.start) as usize);
        } else {
            let open = match &mut *slot.open.lock() {
                Some(open) => Arc::clone(open),
                closed => Arc::clone(closed.insert(fragment.open(&self.options)?.into())),
            };
            open.visit(part.rows.clone(), &self.columns, &mut |rows, span| {
                self.select(fragment, slot, rows, span, emit)
            })?;
        }
        if slot.parts_left.fetch_sub(1, Relaxed) == 1 {
            slot.open.lock().take();
        }
        Ok(())
    }

    fn select(
        &self,
        fragment: &dyn Fragment,
        slot: &Slot,
        rows: &dyn Rows,
        span: Range<u64>,
        emit: Emit<RecordBatch>,
    ) -> Result<()> {
        let mut survivors = vec![self.pruner.search(fragment, rows, Selection::all(span))?];
        for filter in &self.filters {
            for selection in
                std::mem::take(&mut survivors).into_iter().filter(|selection| selection.len() > 0)
            {
                in_pieces(selection, &mut |selection| {
                    filter.filter(rows, &selection).map(|kept| survivors.push(kept))
                })?;
            }
        }
        let step = batch_rows(fragment, self.projection.columns()) as usize;
        for selection in survivors {
            for piece in (0..selection.len())
                .step_by(step)
                .map(|start| selection.slice(start, step.min(selection.len() - start)))
            {
                in_pieces(piece, &mut |piece| {
                    let arrays = self.projection.evaluate(rows, &piece, slot.first_address);
                    let arrays = arrays.map_err(|error| {
                        error.renumber_row(&|row| piece.rows().nth(row as usize).unwrap_or(row))
                    })?;
                    let options = RecordBatchOptions::new().with_row_count(Some(piece.len()));
                    let batch = RecordBatch::try_new_with_options(
                        Arc::clone(&self.scan.schema),
                        arrays,
                        &options,
                    )?;
                    let bytes = crate::sql::write::batch_bytes(&batch);
                    emit(batch, bytes + 256)
                })?;
            }
        }
        Ok(())
    }
}

/// Reads columns of rows that are known by their addresses.
#[derive(Debug)]
pub(crate) struct Fetch {
    pub dataset: Arc<Dataset>,
    pub columns: Vec<usize>,
}

impl Fetch {
    /// One array for each column, in the order of `addresses`.
    pub fn read(&self, addresses: &[u64], options: &ReadOptions) -> Result<Vec<ArrayRef>> {
        let firsts = first_addresses(&self.dataset);
        let mut sorted = addresses.to_vec();
        sorted.sort_unstable();
        sorted.dedup();
        let fragment_of = |address: u64| firsts.partition_point(|&first| first <= address) - 1;
        let groups: Vec<_> = sorted
            .chunk_by(|&a, &b| fragment_of(a) == fragment_of(b) && a >> 31 == b >> 31)
            .collect();
        let tasks = groups.iter().map(|group| {
            let (fragment, picked) =
                (fragment_of(group[0]), group.iter().map(|address| (address - group[0]) as u32));
            let span = group[0] - firsts[fragment]..group[group.len() - 1] + 1 - firsts[fragment];
            (fragment, Selection { span, picked: Some(UInt32Array::from_iter_values(picked)) })
        });
        let (dataset, columns, options) =
            (Arc::clone(&self.dataset), self.columns.clone(), options.clone());
        let pieces = crate::pipeline::map_in_order(
            tasks.collect(),
            threads(&self.dataset),
            move |(fragment, selection)| {
                let (fragment, mut pieces) = (&dataset.fragments[*fragment], Vec::new());
                let mut read = |rows: &dyn Rows, _| {
                    in_pieces(selection.clone(), &mut |piece| {
                        pieces.push(
                            columns
                                .iter()
                                .map(|&column| rows.read(column, &piece))
                                .collect::<Result<Vec<_>>>()?,
                        );
                        Ok(())
                    })
                };
                fragment
                    .open(&options)
                    .and_then(|open| open.visit(selection.span.clone(), &columns, &mut read))
                    .in_file(&fragment.object().location)?;
                Ok(pieces)
            },
        )?;
        let pieces: Vec<_> = pieces.into_iter().flatten().collect();
        let places: Vec<_> = pieces
            .iter()
            .enumerate()
            .flat_map(|(piece, arrays)| (0..arrays[0].len()).map(move |row| (piece, row)))
            .collect();
        let order: Vec<_> = addresses
            .iter()
            .map(|address| places[sorted.partition_point(|known| known < address)])
            .collect();
        let column = |index: usize| {
            arrow::compute::interleave(
                &pieces.iter().map(|arrays| &*arrays[index]).collect::<Vec<_>>(),
                &order,
            )
        };
        Ok((0..self.columns.len()).map(column).collect::<Result<_, _>>()?)
    }
}
