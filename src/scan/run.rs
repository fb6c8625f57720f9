//! Running a read plan.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::compute::concat_batches;
use datafusion::physical_expr::conjunction;
use datafusion::physical_expr::expressions::Column;
use datafusion::physical_expr_common::physical_expr::{
    snapshot_generation, snapshot_physical_expr,
};
use itertools::Itertools;
use parking_lot::Mutex;

use super::evaluate::{Evaluator, Expr};
use super::fetch::Fetch;
use super::plan::{Part, ReadPlan, batch_rows, threads};
use super::prunable::may_fail;
use super::prune::Pruner;
use super::request::Scan;
use super::top::TopKFilter;
use crate::Result;
use crate::dataset::{Fragment, OpenFragment, Rows};
use crate::error::Context;
use crate::mapping::size::batch_bytes;
use crate::mapping::values::gather_rows;
use crate::runtime::pipeline::{Emit, Pipeline};
use crate::store::ReadOptions;
use crate::table::Selection;

/// The bytes of a row past which a column is wide, and very wide.
const WIDTH_CLASSES: [usize; 2] = [256, 1024];

/// Expressions are evaluated by recursion. A large stack for every thread would slow short queries.
const STACK_BYTES_PER_LEVEL: usize = 32 << 10;

fn depth(expr: &Expr) -> usize {
    1 + expr.children().into_iter().map(depth).max().unwrap_or(0)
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
    top_filter: Option<TopKFilter>,
    projection: Evaluator,
    columns: Vec<usize>,
    parts: Vec<Part>,
    slots: Vec<Slot>,
}

impl Scan {
    pub fn start(self, mut options: ReadOptions) -> Result<Pipeline<RecordBatch>> {
        options.map_files &= self.may_map_files;
        let levels = self.filters.iter().chain(&self.exprs).map(depth).max().unwrap_or(0);
        let stack = levels * STACK_BYTES_PER_LEVEL;
        let run = self.prepare(options)?;
        let budget = run.options.budget.clone();
        Pipeline::spawn(run.parts.len(), threads(&run.scan.dataset), &budget, move |part, emit| {
            let part = &run.parts[part];
            stacker::maybe_grow(stack, stack + (2 << 20), || run.read(part, emit))
                .in_file(&run.scan.dataset.fragments[part.fragment].object().location)
        })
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
        let pruner = self.pruner();
        let plan = ReadPlan::new(&self, &pruner);
        self.metrics.files_pruned.add(plan.files_pruned);
        self.metrics.rows_pruned.add(plan.rows_pruned as usize);
        Ok(Run {
            top_filter: self.top.as_ref().and_then(TopKFilter::new),
            columns: self.columns_of(self.filters.iter().chain(&self.exprs)),
            slots: self.slots(&plan),
            parts: plan.parts,
            scan: self,
            options,
            pruner,
            dynamic: Mutex::default(),
            filters,
            projection,
        })
    }

    fn slots(&self, plan: &ReadPlan) -> Vec<Slot> {
        let first_addresses = match &self.spans {
            Some(spans) => spans.iter().map(|span| span.first_address).collect(),
            None => self.dataset.first_addresses(),
        };
        let slot =
            |first_address| Slot { open: Mutex::default(), parts_left: 0.into(), first_address };
        let mut slots: Vec<_> = first_addresses.into_iter().map(slot).collect();
        for part in &plan.parts {
            *slots[part.fragment].parts_left.get_mut() += 1;
        }
        slots
    }

    /// The outputs of the rows at `addresses`, in that order.
    pub fn take(&self, addresses: &[u64], options: &ReadOptions) -> Result<Vec<ArrayRef>> {
        let stored = |expr: &Expr| {
            expr.downcast_ref()
                .map(Column::index)
                .filter(|&it| it < self.dataset.schema.fields().len())
        };
        let columns: Option<Vec<_>> = self.exprs.iter().map(stored).collect();
        if let Some(columns) = columns.filter(|_| self.dataset.is_seekable()) {
            return Fetch::new(&self.dataset, columns).read(addresses, options);
        }
        let picked: Arc<[u64]> = addresses.iter().copied().sorted_unstable().dedup().collect();
        let scan = Self { picked: Some(Arc::clone(&picked)), ..self.clone() };
        let batches: Vec<_> = scan.start(options.clone())?.blocking().try_collect()?;
        let rows = concat_batches(&self.schema, &batches)?;
        let place = |address| (0, picked.partition_point(|known| known < address));
        let places: Vec<_> = addresses.iter().map(place).collect();
        rows.columns().iter().map(|array| gather_rows(&[array], &places)).collect()
    }
}

impl Run {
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
            self.scan.metrics.rows_pruned.add((part.rows.end - part.rows.start) as usize);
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
        let first = slot.first_address + span.start;
        let mut survivors = vec![match self.scan.picked_among(slot.first_address, &span) {
            Some(picked) => {
                let offsets = picked.iter().map(|address| (address - first) as u32);
                Selection { span, picked: Some(UInt32Array::from_iter_values(offsets)) }
            }
            None => self.pruner.search(fragment, rows, Selection::all(span))?,
        }];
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
            if let Some(top_filter) = self.top_filter.as_ref().filter(|_| selection.len() > 0) {
                self.scan.metrics.rows_bounded.add(selection.len());
                selection = top_filter.contenders(rows, selection)?;
                self.scan.metrics.rows_computed.add(selection.len());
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
                    let bytes = batch_bytes(&batch);
                    emit(batch, bytes + 256)
                })?;
            }
        }
        Ok(())
    }
}
