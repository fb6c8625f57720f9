//! Which rows of which files to read.

use std::ops::Range;

use super::prune::Pruner;
use super::request::Scan;
use crate::dataset::{Dataset, Fragment};
use crate::runtime::workers::cores;
use crate::table::BATCH_BYTES;

/// Parts that are fetched at once from an object store.
const REMOTE_THREADS: usize = 16;
pub(crate) const MAX_PART_ROWS: u64 = 1 << 16;

/// The parts that may hold rows of a scan, in source order.
#[derive(Debug, Default)]
pub(crate) struct ReadPlan {
    pub parts: Vec<Part>,
    pub files_pruned: usize,
    pub rows_pruned: u64,
}

/// Rows that one thread reads as one task.
#[derive(Debug)]
pub(crate) struct Part {
    pub fragment: usize,
    /// The zone that the rows start in.
    pub zone: usize,
    pub rows: Range<u64>,
}

pub(crate) fn threads(dataset: &Dataset) -> usize {
    if dataset.is_remote() { REMOTE_THREADS.max(cores()) } else { cores() }
}

/// How many rows of `columns` make a batch.
pub(super) fn batch_rows(fragment: &dyn Fragment, columns: impl Iterator<Item = usize>) -> u64 {
    let bytes = columns.map(|column| fragment.row_bytes(column)).fold(1, usize::saturating_add);
    ((BATCH_BYTES / bytes) as u64).clamp(1, MAX_PART_ROWS)
}

impl ReadPlan {
    #[cfg(feature = "cluster")]
    pub fn of(scan: &Scan) -> Self {
        Self::new(scan, &scan.pruner())
    }

    pub(super) fn new(scan: &Scan, pruner: &Pruner) -> Self {
        let dataset = &scan.dataset;
        let columns = scan.columns_of(scan.filters.iter().chain(&scan.exprs));
        let filter_columns = scan.columns_of(&scan.filters);
        let limit = scan.limit.filter(|_| scan.filters.is_empty() && dataset.rows().is_some());
        let mut wanted = limit.map_or(u64::MAX, |limit| limit as u64);
        // Filtered rows are cheap, so their parts are longer, but each thread still gets several.
        let longest = dataset.rows().unwrap_or(0) / (4 * threads(dataset)) as u64;

        let first_addresses = dataset.first_addresses();
        let mut plan = Self::default();
        for (index, fragment) in dataset.fragments.iter().enumerate() {
            let fragment = &**fragment;
            let mut step = batch_rows(fragment, columns.iter().copied());
            if !scan.filters.is_empty() {
                step = step.max(batch_rows(fragment, filter_columns.iter().copied()).min(longest));
            }
            step = step.max(fragment.rows().unwrap_or(0) >> 20);

            for (zone, mut rows) in plan.prune(scan, pruner, fragment) {
                if let Some(share) = scan.spans.as_ref().map(|spans| &spans[index].rows) {
                    rows.start = rows.start.max(share.start);
                    rows.end = rows.end.min(share.end).max(rows.start);
                }
                let taken = wanted.min(rows.end - rows.start);
                wanted -= taken;
                let pieces = match taken {
                    0 => Vec::new(),
                    _ if !fragment.is_seekable() => vec![rows],
                    _ => fragment.split(rows.start..rows.start + taken, step, &columns),
                };
                let has_picked = |rows: &Range<u64>| {
                    // Without a count of its rows, a zone says nothing of their addresses.
                    fragment.rows().is_none()
                        || scan
                            .picked_among(first_addresses[index], rows)
                            .is_none_or(|it| !it.is_empty())
                };
                let pieces = pieces.into_iter().filter(|rows| !rows.is_empty() && has_picked(rows));
                plan.parts.extend(pieces.map(|rows| Part { fragment: index, zone, rows }));
            }
        }
        plan
    }

    /// The runs of zones that may hold rows that pass, each with its first zone.
    fn prune(
        &mut self,
        scan: &Scan,
        pruner: &Pruner,
        fragment: &dyn Fragment,
    ) -> Vec<(usize, Range<u64>)> {
        // A dynamic filter judges each zone when its turn comes.
        let joins_zones = fragment.is_seekable() && scan.dynamic_filters.is_empty();
        let mut runs: Vec<(usize, Range<u64>)> = Vec::new();
        let zones = fragment.zones().into_iter().enumerate();
        for ((zone, rows), is_kept) in zones.zip(pruner.keep(fragment)) {
            match runs.last_mut() {
                _ if !is_kept => self.rows_pruned += rows.end - rows.start,
                Some((_, last)) if joins_zones && last.end == rows.start => last.end = rows.end,
                _ => runs.push((zone, rows)),
            }
        }
        self.files_pruned += usize::from(runs.is_empty());
        runs
    }
}
