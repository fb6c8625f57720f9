//! Searching the rows that an index covers.
//!
//! Each segment gives a shortlist under a bar that it has guessed from its estimates. The true
//! distances of those rows then show whether the guess held. If not, an exact search asks once more,
//! with the bar that they prove.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanBufferBuilder};
use arrow::buffer::BooleanBuffer;
use arrow::datatypes::Schema;
use datafusion::physical_expr_common::physical_expr::is_volatile;
use hry_core::kernels::Query;
use hry_core::search::Probe;
use parking_lot::Mutex;

use super::winners::Winners;
use super::{Nearest, addresses};
use crate::Result;
use crate::index::{Coverage, Index, Request, Shortlist};
use crate::runtime::workers::{compute, concurrently};
use crate::scan::request::Span;
use crate::scan::{Fetch, Scan, address_field};
use crate::store::ReadOptions;

/// With more queries, an exact search leaves so many rows to compute that blocked products win.
const MAX_EXACT_QUERIES: usize = 24;
/// The rows whose vectors one task fetches, from a disk and from an object store.
const LOCAL_TASK_BYTES: usize = 512 << 10;
const REMOTE_TASK_BYTES: usize = 32 << 20;
/// Up to this many candidates, the other columns of all are fetched with their vectors.
const MAX_PREFETCHED_ROWS: usize = 128;

/// A query's position, and a row that it is to be compared with.
type Candidate = (usize, u64);

struct Search<'a> {
    nearest: &'a Nearest,
    queries: &'a [&'a Query],
    options: &'a ReadOptions,
    /// By address, the rows that pass the filters, if there are any.
    passing: Option<BooleanBuffer>,
    winners: Vec<Mutex<Winners>>,
}

/// The winners among the covered rows, or `None` if a scan is cheaper or the index is damaged.
pub(super) fn search(
    nearest: &Nearest,
    index: &Index,
    queries: &[&Query],
    options: &ReadOptions,
) -> Result<Option<Vec<Winners>>> {
    let Nearest { rows, column, k, recall, .. } = nearest;
    let is_exact = *recall >= 1.0;
    let segments: Vec<_> = index.segments.iter().filter(|coverage| coverage.rows > 0).collect();
    let fits = |query: &&Query| {
        segments.iter().all(|coverage| coverage.segment.space().mean().len() == query.dimensions())
    };
    let is_volatile = rows.filters.iter().any(is_volatile);
    let reads_vectors_anyway = rows.columns_of(&rows.filters).contains(column);
    let index_bytes: u64 = segments.iter().map(|coverage| coverage.segment.file.object.size).sum();
    let row_bytes = row_bytes(nearest, queries) as u64;
    let beats_scan_of = |count: u64| count > 8 * *k as u64 && count * row_bytes > index_bytes;
    if !queries.iter().all(fits)
        || is_volatile
        || reads_vectors_anyway
        || (is_exact && queries.len() > MAX_EXACT_QUERIES)
        || !beats_scan_of(index.rows())
    {
        return Ok(None);
    }
    let passing = passing_rows(rows, options)?;
    if let Some(passing) = &passing
        && (!beats_scan_of(passing.count_set_bits() as u64) || queries.len() > MAX_EXACT_QUERIES)
    {
        let picked = Some(passing.set_indices().map(|address| address as u64).collect());
        let covered = nearest.scan(
            &covered_part(Scan { picked, filters: Vec::new(), ..rows.clone() }, index),
            queries,
            nearest.no_winners(queries.len()),
            options,
        )?;
        return Ok(Some(covered));
    }

    let winners = nearest.no_winners(queries.len()).into_iter().map(Mutex::new).collect();
    let search = Search { nearest, queries, options, passing, winners };
    let Some(first) = search.first_pass(&segments)? else { return Ok(None) };
    if is_exact && !search.second_pass(&segments, &first)? {
        return Ok(None);
    }
    rows.metrics.indexes_used.add(1);
    Ok(Some(search.winners.into_iter().map(Mutex::into_inner).collect()))
}

/// Without their footers, the length of lists is not known.
fn row_bytes(nearest: &Nearest, queries: &[&Query]) -> usize {
    let dataset = &nearest.rows.dataset;
    let length = queries.first().filter(|_| dataset.unread_footers.is_some());
    dataset.row_bytes(nearest.column).max(length.map_or(1, |query| 4 * query.dimensions()))
}

fn covered_part(rows: Scan, index: &Index) -> Scan {
    let covered = index.covered_rows.iter().zip(rows.dataset.first_addresses());
    let spans = covered.map(|(&end, first_address)| Span { rows: 0..end, first_address });
    Scan { spans: Some(spans.collect()), ..rows }
}

fn passing_rows(rows: &Scan, options: &ReadOptions) -> Result<Option<BooleanBuffer>> {
    let Some(count) = rows.dataset.rows().filter(|_| !rows.filters.is_empty()) else {
        return Ok(None);
    };
    let schema = Arc::new(Schema::new(vec![address_field()]));
    let scan = Scan {
        exprs: vec![rows.address()],
        schema,
        top: None,
        dynamic_filters: Vec::new(),
        ..rows.clone()
    };
    let mut passing = BooleanBufferBuilder::new(count as usize);
    passing.append_n(count as usize, false);
    for batch in scan.start(options.clone())?.blocking() {
        addresses(&batch?).iter().for_each(|&address| passing.set_bit(address as usize, true));
    }
    Ok(Some(passing.finish()))
}

/// What one segment gave.
struct Pass {
    probes: Vec<Probe>,
    shortlists: Vec<Shortlist>,
}

impl Search<'_> {
    fn is_remote(&self) -> bool {
        self.nearest.rows.dataset.is_remote()
    }

    /// Gives `None` if the segment cannot be read.
    fn shortlists(
        &self,
        coverage: &Coverage,
        probes: &[Probe],
        bars: Option<&[f32]>,
    ) -> Option<Vec<Shortlist>> {
        let passes = |number| {
            coverage.address(number).is_some_and(|address| {
                self.passing.as_ref().is_none_or(|passing| passing.value(address as usize))
            })
        };
        let is_filtered = self.passing.is_some() || !coverage.is_whole();
        let Nearest { k, recall, .. } = *self.nearest;
        let request = Request {
            probes,
            k,
            recall,
            filter: is_filtered.then_some(&passes),
            bars,
            max_hits: None,
        };
        let (shortlists, bounded) = coverage.segment.shortlists(request, self.options).ok()?;
        self.nearest.rows.metrics.rows_bounded.add(bounded);
        Some(shortlists)
    }

    fn first_pass(&self, segments: &[&Coverage]) -> Result<Option<Vec<Pass>>> {
        let pass = |position: usize| {
            let space = segments[position].segment.space();
            let probe = |query: usize| space.probe(self.queries[query].vector().into());
            let probes = compute(self.queries.len(), probe).ok()?;
            Some(Pass { shortlists: self.shortlists(segments[position], &probes, None)?, probes })
        };
        let passes: Option<Vec<_>> = if self.is_remote() {
            concurrently(segments.len(), pass).into_iter().collect()
        } else {
            (0..segments.len()).map(pass).collect()
        };
        let Some(passes) = passes else { return Ok(None) };
        let mut all = Vec::new();
        for query in 0..self.queries.len() {
            for (coverage, pass) in segments.iter().zip(&passes) {
                all.extend(candidates(coverage, query, &pass.shortlists[query]));
            }
        }
        self.compute(&all)?;
        Ok(Some(passes))
    }

    /// Says whether every segment could be read.
    fn second_pass(&self, segments: &[&Coverage], first: &[Pass]) -> Result<bool> {
        for (coverage, Pass { probes, shortlists }) in segments.iter().zip(first) {
            for (query, (probe, earlier)) in probes.iter().zip(shortlists).enumerate() {
                let bar = probe.score(self.winners[query].lock().limit());
                if bar >= earlier.bar || earlier.bar == f32::NEG_INFINITY {
                    continue;
                }
                let Some(found) =
                    self.shortlists(coverage, std::slice::from_ref(probe), Some(&[bar]))
                else {
                    return Ok(false);
                };
                let done: HashSet<_> = candidates(coverage, query, earlier).collect();
                let rest = candidates(coverage, query, &found[0]).filter(|row| !done.contains(row));
                self.compute(&Vec::from_iter(rest))?;
            }
        }
        Ok(true)
    }

    /// Offers the true distances of `candidates` to the winners.
    fn compute(&self, candidates: &[Candidate]) -> Result<()> {
        self.nearest.rows.metrics.rows_computed.add(candidates.len());
        let task_bytes = if self.is_remote() { REMOTE_TASK_BYTES } else { LOCAL_TASK_BYTES };
        let tasks: Vec<_> =
            candidates.chunks(task_bytes / row_bytes(self.nearest, self.queries) + 1).collect();
        let compute_task = |task: usize| -> Result<()> {
            let addresses: Vec<_> = tasks[task].iter().map(|(_, address)| *address).collect();
            let vectors = self.nearest.vectors(&self.fetch(&addresses)?)?;
            for (row, &(query, address)) in tasks[task].iter().enumerate() {
                let vector =
                    vectors.get(row).filter(|it| it.len() == self.queries[query].dimensions());
                self.winners[query].lock().compare(self.queries[query], address, vector);
            }
            Ok(())
        };
        compute(tasks.len(), compute_task)?.into_iter().collect()
    }

    fn fetch(&self, addresses: &[u64]) -> Result<ArrayRef> {
        let Nearest { rows, column, later_columns, .. } = self.nearest;
        let mut columns = vec![*column];
        if self.is_remote() && addresses.len() <= MAX_PREFETCHED_ROWS {
            columns.extend(later_columns.iter().filter(|later| *later != column));
        }
        let read = |position: usize| {
            Fetch::new(&rows.dataset, vec![columns[position]]).read(addresses, self.options)
        };
        // The other columns are read again, and any failure shows then.
        Ok(concurrently(columns.len(), read).swap_remove(0)?.swap_remove(0))
    }
}

fn candidates(
    coverage: &Coverage,
    query: usize,
    shortlist: &Shortlist,
) -> impl Iterator<Item = Candidate> {
    shortlist.hits.iter().filter_map(move |hit| Some((query, coverage.address(hit.row)?)))
}
