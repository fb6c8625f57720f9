//! The rows of a segment that may be among the nearest to each query.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use hry_core::search::{Hit, Probe, Target, screen};
use parking_lot::Mutex;

use super::segment::{Lists, Segment};
use crate::Result;
use crate::runtime::workers::{compute, cores};
use crate::store::ReadOptions;
use crate::table::TensorReader;

/// The error of an estimate is about normal, with its bound over the root of the width as deviation.
/// An approximate search allows for this many deviations.
const LIKELY_DEVIATIONS: f32 = 1.5;
/// An exact search lowers its bar by this many, so that it seldom needs a second pass.
const SAFE_DEVIATIONS: f32 = 3.0;
/// So few rows take no time to bound, and say little in a calibration.
const MIN_PROBED_ROWS: usize = 4096;
/// The blocks that are in memory at once, unless they are mapped.
const READ_BYTES: u64 = 64 << 20;
/// Less work than this, in bytes of blocks, is not worth another thread.
const TASK_BYTES: u64 = 2 << 20;
const QUERIES_PER_TASK: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub probes: &'a [Probe],
    pub k: usize,
    pub recall: f64,
    /// Says which rows count, unless all do.
    pub filter: Option<&'a (dyn Fn(u32) -> bool + Sync)>,
    /// For each query, a score that the winners are known to reach. Without them, bars are guessed.
    pub bars: Option<&'a [f32]>,
    /// Keeps only this many hits, by their estimates, where true distances will not be computed.
    pub max_hits: Option<usize>,
}

/// For an exact search, every row whose score is at least `bar` is among the `hits`.
#[derive(Clone)]
pub(crate) struct Shortlist {
    pub hits: Vec<Hit>,
    pub bar: f32,
    /// The best `k` scores that rows are likely to reach, as integers in the same order.
    floors: BinaryHeap<Reverse<i32>>,
}

/// Turns the bits of a float into an integer that compares alike, and back.
fn ordered(bits: i32) -> i32 {
    bits ^ ((bits >> 31) & i32::MAX)
}

/// How a request uses the errors of estimates, as shares of their bounds.
#[derive(Clone, Copy)]
struct Margins {
    above: f32,
    below: f32,
}

impl Shortlist {
    fn new(bar: f32) -> Self {
        Self { hits: Vec::new(), bar, floors: BinaryHeap::new() }
    }

    fn add(&mut self, hit: Hit, request: &Request, margins: Margins) {
        self.hits.push(hit);
        let floor = hit.estimate - margins.below * hit.error;
        if request.bars.is_none() && floor.is_finite() && floor > self.bar {
            self.floors.push(Reverse(ordered(floor.to_bits() as i32)));
            if self.floors.len() > request.k {
                self.floors.pop();
            }
            if let Some(Reverse(last)) =
                self.floors.peek().filter(|_| self.floors.len() == request.k)
            {
                self.bar = f32::from_bits(ordered(*last) as u32);
            }
        }
        // Each time the hits would have to move, those that the bar has since passed go.
        if self.hits.len() == self.hits.capacity() && self.hits.len() >= 256 {
            self.trim(request, margins);
            self.hits.reserve(self.hits.len());
        }
    }

    fn trim(&mut self, request: &Request, margins: Margins) {
        self.hits.retain(|hit| hit.may_reach(self.bar, margins.above));
        if let Some(most) = request.max_hits.filter(|&most| self.hits.len() > most) {
            self.hits.select_nth_unstable_by(most, |a, b| b.estimate.total_cmp(&a.estimate));
            self.hits.truncate(most);
        }
        if request.recall < 1.0 && self.hits.len() > 4 * request.k + 64 {
            self.drop_copies(request.k);
        }
    }

    /// Rows with one estimate and one error are copies of a vector, of which the first `k` will do.
    fn drop_copies(&mut self, k: usize) {
        let key = |hit: &Hit| (hit.estimate.to_bits(), hit.error.to_bits());
        self.hits.sort_unstable_by_key(|hit| (key(hit), hit.row));
        let copies = self.hits.chunk_by(|a, b| key(a) == key(b) && a.estimate.is_finite());
        self.hits = copies.flat_map(|copies| copies.iter().take(k)).copied().collect();
    }
}

impl Request<'_> {
    fn margins(&self, lists: &Lists) -> Margins {
        let deviation = (lists.space.width() as f32).sqrt().recip();
        if self.recall < 1.0 {
            let more = if self.recall > 0.97 { 1.5 } else { 1.0 };
            let share = more * LIKELY_DEVIATIONS * deviation;
            return Margins { above: share, below: share };
        }
        Margins { above: 1.0, below: SAFE_DEVIATIONS * deviation }
    }
}

/// Fills the shortlists of some queries, list by list.
pub(super) struct Screening<'a> {
    lists: &'a Lists,
    request: Request<'a>,
    margins: Margins,
    pub shortlists: Vec<Shortlist>,
}

impl<'a> Screening<'a> {
    pub fn new(lists: &'a Lists, request: Request<'a>) -> Self {
        let bar = |query| request.bars.map_or(f32::NEG_INFINITY, |bars| bars[query]);
        let shortlists =
            (0..request.probes.len()).map(|query| Shortlist::new(bar(query))).collect();
        Self { lists, request, margins: request.margins(lists), shortlists }
    }

    pub fn add_list(&mut self, list: usize, blocks: &[u8], queries: &[usize]) {
        let Self { lists, request, margins, shortlists } = self;
        let centroid = lists.centroids.get(list);
        let target =
            |&query: &usize| Target::new(&request.probes[query], centroid, shortlists[query].bar);
        let mut targets: Vec<_> = queries.iter().map(target).collect();
        screen(blocks, lists.layout(), &mut targets, margins.above, &mut |target, hit, bar| {
            if request.filter.is_none_or(|passes| passes(hit.row)) {
                let shortlist = &mut shortlists[queries[target]];
                shortlist.add(hit, request, *margins);
                *bar = shortlist.bar;
            }
        });
    }

    /// Adds what another thread has found in other lists.
    fn merge(&mut self, other: Self) {
        for (own, found) in self.shortlists.iter_mut().zip(other.shortlists) {
            found.hits.into_iter().for_each(|hit| own.add(hit, &self.request, self.margins));
            own.bar = own.bar.max(found.bar);
        }
    }

    pub fn finish(mut self) -> Vec<Shortlist> {
        self.shortlists
            .iter_mut()
            .for_each(|shortlist| shortlist.trim(&self.request, self.margins));
        self.shortlists
    }
}

/// The `count` lists with the best `scores`. With `in_order`, the best come first.
pub(super) fn nearest_lists(scores: &[f32], count: usize, in_order: bool) -> Vec<usize> {
    let key = |(list, score): (usize, &f32)| {
        i64::from(!ordered(score.to_bits() as i32)) << 32 | list as i64
    };
    let mut keys: Vec<_> = scores.iter().enumerate().map(key).collect();
    if count < keys.len() {
        keys.select_nth_unstable(count);
        keys.truncate(count);
    }
    if in_order {
        keys.sort_unstable();
    }
    keys.into_iter().map(|key| key as u32 as usize).collect()
}

/// Some queries, and the lists that they read.
struct Group<'a> {
    request: Request<'a>,
    /// For each list, the queries that read it.
    readers: Vec<Vec<usize>>,
    /// The lists that have any, with the nearest first for a query that is alone.
    order: Vec<usize>,
}

impl Segment {
    fn lists_to_read(&self, request: &Request) -> usize {
        let all = self.lists.rows.len();
        // The rows that pass a filter may lie anywhere, however far from the query.
        let calibrated = self.header.calibration.lists(request.k, request.recall);
        let calibrated = calibrated.filter(|_| request.filter.is_none() && request.recall < 1.0);
        let least =
            MIN_PROBED_ROWS.max(4 * request.k).saturating_mul(all) / self.rows().max(1) as usize;
        calibrated.map_or(all, |lists| lists.max(least + 1).min(all))
    }

    fn group<'a>(&self, request: Request<'a>, count: usize) -> Group<'a> {
        let mut readers = vec![Vec::new(); self.lists.rows.len()];
        let mut order = Vec::new();
        for (query, scores) in self.lists.centroids.scores(request.probes).iter().enumerate() {
            let mut nearest = nearest_lists(scores, count, query == 0);
            let rows: usize = nearest.iter().map(|&list| self.lists.rows[list] as usize).sum();
            if rows < request.k {
                nearest = Vec::from_iter(0..scores.len());
            }
            for list in nearest {
                if readers[list].is_empty() {
                    order.push(list);
                }
                readers[list].push(query);
            }
        }
        Group { request, readers, order }
    }

    /// A shortlist for each query, and the number of rows that were bounded for all of them.
    pub fn shortlists(
        &self,
        request: Request,
        options: &ReadOptions,
    ) -> Result<(Vec<Shortlist>, usize)> {
        let count = self.lists_to_read(&request);
        let queries = request.probes.len();
        let size = queries.div_ceil(cores()).clamp(16, QUERIES_PER_TASK);
        let groups = compute(queries.div_ceil(size), |group| {
            let own = group * size..queries.min((group + 1) * size);
            let bars = request.bars.map(|bars| &bars[own.clone()]);
            self.group(Request { probes: &request.probes[own], bars, ..request }, count)
        })?;
        let readers =
            |list: usize| groups.iter().map(|group| group.readers[list].len()).sum::<usize>();
        let wanted = Vec::from_iter((0..self.lists.rows.len()).filter(|&list| readers(list) > 0));
        let bounded =
            wanted.iter().map(|&list| readers(list) * self.lists.rows[list] as usize).sum();

        // With few queries, the threads share the lists instead.
        let work = (bounded * self.lists.layout().row_bytes()) as u64;
        let stripes = (cores() / groups.len().max(1)).min((work / TASK_BYTES) as usize).max(1);
        let tasks: Vec<_> = (0..groups.len() * stripes)
            .map(|task| Mutex::new(Screening::new(&self.lists, groups[task / stripes].request)))
            .collect();
        let reader = TensorReader::open(&self.file, options)?;
        let is_mapped = reader.source.is_mapped();
        let round =
            |list: &usize| if is_mapped { 0 } else { self.lists.starts[*list] / READ_BYTES };
        let is_small = work <= READ_BYTES;
        for lists in wanted.chunk_by(|a, b| is_small || round(a) == round(b)) {
            // A mapped list is checked by the thread that uses it, while it is in the cache.
            let fetched = if is_mapped { Vec::new() } else { self.read(&reader, lists)? };
            let screen_task = |task: usize| -> Result<()> {
                let Group { readers, order, .. } = &groups[task / stripes];
                let mut screening = tasks[task].lock();
                for &list in order.iter().skip(task % stripes).step_by(stripes) {
                    if is_mapped {
                        screening.add_list(list, &self.read(&reader, &[list])?[0], &readers[list]);
                    } else if let Ok(position) = lists.binary_search(&list) {
                        screening.add_list(list, &fetched[position], &readers[list]);
                    }
                }
                Ok(())
            };
            compute(tasks.len(), screen_task)?.into_iter().collect::<Result<()>>()?;
        }
        reader.source.check_unchanged()?;

        let mut shortlists = Vec::new();
        let mut tasks = tasks.into_iter().map(Mutex::into_inner);
        while let Some(mut first) = tasks.next() {
            tasks.by_ref().take(stripes - 1).for_each(|other| first.merge(other));
            shortlists.extend(first.finish());
        }
        Ok((shortlists, bounded))
    }
}
