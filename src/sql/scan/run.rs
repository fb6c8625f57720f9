//! Planning which rows to read, and reading them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::array::{RecordBatch, RecordBatchOptions};
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::physical_expr::conjunction;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr_common::physical_expr::{
    snapshot_generation, snapshot_physical_expr,
};
use datafusion::physical_plan::metrics::Count;
use parking_lot::Mutex;

use super::evaluate::{Evaluator, Expr, address_field};
use super::prunable::may_fail;
use super::prune::Pruner;
use super::top::{Contest, Top};
use super::{Dataset, Fragment, OpenFragment, Rows};
use crate::Result;
use crate::error::Context;
use crate::pipeline::{Emit, Pipeline, cores};
use crate::store::ReadOptions;
use crate::table::{BATCH_BYTES, Selection};

/// Parts that are fetched at once from an object store.
const REMOTE_THREADS: usize = 16;
/// The bytes of a row past which a column is wide, and very wide.
const WIDTH_CLASSES: [usize; 2] = [256, 1024];
pub(super) const MAX_PART_ROWS: u64 = 1 << 16;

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
    contest: Option<Contest>,
    projection: Evaluator,
    columns: Vec<usize>,
    parts: Vec<Part>,
    slots: Vec<Slot>,
}

fn batch_rows(fragment: &dyn Fragment, columns: impl Iterator<Item = usize>) -> u64 {
    let bytes = columns.map(|column| fragment.row_bytes(column)).fold(1, usize::saturating_add);
    ((BATCH_BYTES / bytes) as u64).clamp(1, MAX_PART_ROWS)
}

pub(crate) fn threads(dataset: &Dataset) -> usize {
    let remote =
        dataset.fragments.first().is_some_and(|fragment| fragment.object().location.is_remote());
    if remote { REMOTE_THREADS.max(cores()) } else { cores() }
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

    pub fn start(self, options: ReadOptions) -> Result<Pipeline<RecordBatch>> {
        let run = self.prepare(options)?;
        Ok(Pipeline::spawn(run.parts.len(), threads(&run.scan.dataset), move |part, emit| {
            let part = &run.parts[part];
            run.read(part, emit)
                .in_file(&run.scan.dataset.fragments[part.fragment].object().location)
        }))
    }

    /// The fragment and rows of each part that pruning leaves, in order.
    #[cfg(feature = "cluster")]
    pub fn parts(self) -> Result<Vec<(usize, Range<u64>)>> {
        Ok(self
            .prepare(ReadOptions::default())?
            .parts
            .into_iter()
            .map(|part| (part.fragment, part.rows))
            .collect())
    }

    fn prepare(self, options: ReadOptions) -> Result<Run> {
        let dataset = Arc::clone(&self.dataset);
        let compile = |filter: &Expr| {
            Evaluator::new(std::slice::from_ref(filter), &dataset.schema, self.pushdown)
        };
        // Filters on wide columns go last, but one that can fail never passes what may guard it.
        let class =
            |column| WIDTH_CLASSES.partition_point(|&bytes| bytes < dataset.row_bytes(column));
        let mut ranked = Vec::new();
        let mut widest = 0;
        for filter in &self.filters {
            let compiled = compile(filter)?;
            let own = compiled.columns().map(class).max().unwrap_or(0);
            widest = widest.max(own);
            ranked.push((if may_fail(filter) { widest } else { own }, compiled));
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        let filters: Vec<_> = ranked.into_iter().map(|(_, filter)| filter).collect();
        let projection = Evaluator::new(&self.exprs, &dataset.schema, self.pushdown)?;
        let mut columns: Vec<_> =
            filters.iter().chain([&projection]).flat_map(Evaluator::columns).collect();
        columns.sort_unstable();
        columns.dedup();
        let pruner = Pruner::new(if self.pushdown { &self.filters } else { &[] }, &dataset.schema);
        let mut run = Run {
            contest: self.top.as_ref().and_then(Contest::new),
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
        Ok(run)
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
            dataset.fragments.iter().enumerate().zip(dataset.first_addresses())
        {
            let (fragment, before) = (&**fragment, self.parts.len());
            let span = self.scan.spans.as_ref().map(|spans| &spans[index]);
            let first_address = span.map_or(first_address, |span| span.first_address);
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
                if let Some(only) = span.map(|span| &span.rows) {
                    rows = rows.start.max(only.start)
                        ..rows.end.min(only.end).max(rows.start.max(only.start));
                }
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
                let pruner = Pruner::new(&[snapshot_physical_expr(filter)?], &dataset.schema);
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
                selection.in_pieces(&mut |selection| {
                    survivors.push(filter.filter(rows, &selection, slot.first_address)?);
                    Ok(())
                })?;
            }
        }
        let step = batch_rows(fragment, self.projection.columns()) as usize;
        for mut selection in survivors {
            if let Some(contest) = self.contest.as_ref().filter(|_| selection.len() > 0) {
                selection = contest.contenders(rows, selection)?;
            }
            for piece in (0..selection.len())
                .step_by(step)
                .map(|start| selection.slice(start, step.min(selection.len() - start)))
            {
                piece.in_pieces(&mut |piece| {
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
