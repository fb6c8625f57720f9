//! Building one segment: centroids from a sample, a code for each row, and a calibration.

use std::collections::HashSet;

use hry_core::crc32c;
use hry_core::kernels::Metric;
use hry_core::search::{Centroids, Code, Layout, Point, Precision, Probe, Space};
use hry_core::values::Values;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use super::calibration::{Calibration, MANY};
use super::segment::{FileEntry, Lists};
use super::shortlist::{Request, Screening, nearest_lists};
use super::vectors::Vectors;
use crate::runtime::workers::compute;
use crate::store::StagedFile;
use crate::{Progress, Result};

/// The codes of one segment, which are in memory twice while they are put in order.
const SEGMENT_BYTES: usize = 256 << 20;
/// The vectors that centroids are trained on, as `f32`.
const TRAINING_BYTES: usize = 96 << 20;
const TRAINING_ROWS_PER_LIST: usize = 32;
/// Fewer rows would leave much of each list's last block empty.
const MIN_LIST_ROWS: usize = 128;
const KMEANS_STEPS: usize = 6;
const CALIBRATION_QUERIES: usize = 512;
/// Of this many rows, the distinct ones may become queries. Placeholders would outvote the rest.
const CALIBRATION_CANDIDATES: usize = 4 * CALIBRATION_QUERIES;
/// The rows that one thread takes at a time.
const TASK_ROWS: usize = 128;

fn layout(dimensions: usize) -> Layout {
    Layout { precision: Precision::Four, width: dimensions.next_multiple_of(16).max(16) }
}

pub(crate) fn max_segment_rows(dimensions: usize) -> u64 {
    (SEGMENT_BYTES / layout(dimensions).row_bytes()) as u64
}

fn list_count(rows: u64) -> usize {
    (2 * rows.isqrt() as usize).min(rows as usize / MIN_LIST_ROWS).max(1)
}

/// The rising numbers of the rows to train on, among a segment's `rows`. They come in runs of `run`.
pub(crate) fn training_rows(rows: u64, dimensions: usize, run: u64) -> Vec<u64> {
    let wanted =
        (list_count(rows) * TRAINING_ROWS_PER_LIST).min(TRAINING_BYTES / 4 / dimensions.max(1));
    let starts = sample(rows.div_ceil(run), wanted.div_ceil(run as usize), 1);
    starts.into_iter().flat_map(|start| start * run..rows.min((start + 1) * run)).collect()
}

/// Some rising numbers below `count`, the same each time.
fn sample(count: u64, wanted: usize, seed: u64) -> Vec<u64> {
    let mut random = SmallRng::seed_from_u64(seed);
    let picked = rand::seq::index::sample(&mut random, count as usize, wanted.min(count as usize));
    let mut picked: Vec<_> = picked.into_iter().map(|number| number as u64).collect();
    picked.sort_unstable();
    picked
}

/// The same for equal vectors, whatever the signs of their zeros.
fn checksum(vector: Values) -> u32 {
    crc32c(&Vec::from_iter(vector.to_f64().iter().flat_map(|value| (value + 0.0).to_le_bytes())))
}

/// Calls `work` on runs of `items`, on all cores.
fn in_tasks<I: Sync, T: Send>(items: &[I], work: impl Fn(&[I]) -> T + Sync) -> Result<Vec<T>> {
    let tasks: Vec<_> = items.chunks(TASK_ROWS).collect();
    compute(tasks.len(), |task| work(tasks[task]))
}

/// Some rows' codes, end to end, and the number and the list of each.
#[derive(Default)]
struct Coded {
    bytes: Vec<u8>,
    places: Vec<(u32, u32)>,
}

pub(crate) struct Builder {
    space: Space,
    centroids: Centroids,
    coded: Vec<Coded>,
    rows_added: u32,
    query_rows: Vec<u64>,
    queries: Vec<(u32, Probe)>,
    query_checksums: HashSet<u32>,
}

impl Builder {
    /// For a segment of `rows`, of which `sample` has the [`training_rows`].
    pub fn train(
        metric: Metric,
        dimensions: usize,
        rows: u64,
        sample: Vec<Vectors>,
        progress: &Progress,
    ) -> Result<Self> {
        sample.iter().try_for_each(|vectors| vectors.check_dimensions(dimensions))?;
        let mut vectors: Vec<Values> = sample.iter().flat_map(Vectors::iter).collect();
        vectors.shuffle(&mut SmallRng::seed_from_u64(0));
        let space = Space::around(metric, dimensions, vectors.iter().copied().take(4096));
        let place_all = |vectors: &[Values]| {
            let mut point = Point::default();
            let place = |&vector| space.place(vector, &mut point).then(|| space.probe_at(&point));
            Vec::from_iter(vectors.iter().filter_map(place))
        };
        let points: Vec<_> = in_tasks(&vectors, place_all)?.into_iter().flatten().collect();
        drop(sample);

        let count = list_count(rows).min(points.len() / 8);
        let mut centroids = Centroids::at(&space, points.iter().take(count));
        for step in 1..=KMEANS_STEPS {
            progress.check()?;
            let lists = in_tasks(&points, |points| centroids.assign(points))?.concat();
            centroids = centroids.recentred(&space, &points, &lists, step < KMEANS_STEPS - 1);
        }
        let query_rows = self::sample(rows, CALIBRATION_CANDIDATES, 2);
        Ok(Self {
            space,
            centroids,
            coded: Vec::new(),
            rows_added: 0,
            query_rows,
            queries: Vec::new(),
            query_checksums: HashSet::new(),
        })
    }

    /// Adds the segment's next rows.
    pub fn add(&mut self, vectors: &Vectors) -> Result<()> {
        vectors.check_dimensions(self.space.mean().len())?;
        // The distances of a NULL, and of a zero vector's direction, are NULL.
        let has_distances = |vector: &Values| {
            self.space.metric() != Metric::Cosine || vector.bytes().iter().any(|&byte| byte != 0)
        };
        let numbered =
            |row| Some((self.rows_added + row as u32, vectors.get(row).filter(has_distances)?));
        let rows: Vec<_> = (0..vectors.len()).filter_map(numbered).collect();
        self.coded.extend(in_tasks(&rows, |rows| encode(&self.space, &self.centroids, rows))?);
        for (row, vector) in rows {
            if self.query_rows.binary_search(&row.into()).is_ok()
                && self.query_checksums.insert(checksum(vector))
                && self.space.place(vector, &mut Point::default())
            {
                self.queries.push((row, self.space.probe(vector)));
            }
        }
        self.rows_added += vectors.len() as u32;
        Ok(())
    }

    /// Writes the segment. Its rows are those of `files`.
    pub fn finish(mut self, file: &StagedFile, column: &str, files: Vec<FileEntry>) -> Result<()> {
        let mut list_rows = vec![0; self.centroids.count()];
        let mut list_of = vec![0; self.rows_added as usize];
        for &(row, list) in self.coded.iter().flat_map(|coded| &coded.places) {
            list_rows[list as usize] += 1;
            list_of[row as usize] = list;
        }
        let lists = Lists::new(self.space, self.centroids, list_rows);
        let layout = lists.layout();
        let mut blocks = layout.empty_blocks(lists.bytes() as usize / layout.row_bytes());
        let mut next: Vec<_> =
            lists.starts.iter().map(|&start| start as usize / layout.row_bytes()).collect();
        for Coded { bytes, places } in self.coded {
            for (code, (_, list)) in bytes.chunks_exact(layout.row_bytes()).zip(places) {
                layout.put(&mut blocks, next[list as usize], code);
                next[list as usize] += 1;
            }
        }
        self.queries.shuffle(&mut SmallRng::seed_from_u64(3));
        self.queries.truncate(CALIBRATION_QUERIES);
        let ranks = in_tasks(&self.queries, |queries| {
            neighbours_ranks(&lists, &blocks, &list_of, queries)
        })?;
        lists.write(file, column, files, Calibration::of(&ranks.concat()), &blocks)
    }
}

fn encode(space: &Space, centroids: &Centroids, rows: &[(u32, Values)]) -> Coded {
    let layout = layout(space.width());
    let mut coded =
        Coded { bytes: Vec::with_capacity(rows.len() * layout.row_bytes()), places: Vec::new() };
    let mut code = Code::default();
    let mut points = Vec::new();
    for &(row, vector) in rows {
        let mut point = Point::default();
        if space.place(vector, &mut point) {
            points.push((row, point));
        } else {
            code.set_unbounded(layout, row);
            coded.bytes.extend_from_slice(code.bytes());
            coded.places.push((row, 0));
        }
    }
    let probes: Vec<_> = points.iter().map(|(_, point)| space.probe_at(point)).collect();
    for ((row, mut point), list) in points.into_iter().zip(centroids.assign(&probes)) {
        code.set(space, layout.precision, &mut point, centroids.get(list as usize), row);
        coded.bytes.extend_from_slice(code.bytes());
        coded.places.push((row, list));
    }
    coded
}

/// For each query, the rank of the list of each of its neighbours, by their estimates.
fn neighbours_ranks(
    lists: &Lists,
    blocks: &[u8],
    list_of: &[u32],
    queries: &[(u32, Probe)],
) -> Vec<Vec<u32>> {
    let probes: Vec<_> = queries.iter().map(|(_, probe)| probe.clone()).collect();
    let request = Request {
        probes: &probes,
        k: MANY + 1,
        recall: 0.5,
        filter: None,
        bars: None,
        max_hits: Some(4 * MANY),
    };
    let mut screening = Screening::new(lists, request);
    let all = Vec::from_iter(0..probes.len());
    for list in 0..lists.rows.len() {
        let range = lists.range(list);
        screening.add_list(list, &blocks[range.start as usize..range.end as usize], &all);
    }

    let found = screening.finish().into_iter().zip(lists.centroids.scores(&probes)).zip(queries);
    let mut all_ranks = Vec::new();
    for ((mut shortlist, scores), (own_row, _)) in found {
        let mut rank_of = vec![0; scores.len()];
        for (rank, list) in nearest_lists(&scores, scores.len(), true).into_iter().enumerate() {
            rank_of[list] = rank as u32;
        }
        // A query that is not in the table would not find itself.
        shortlist.hits.retain(|hit| hit.row != *own_row && hit.estimate.is_finite());
        shortlist.hits.sort_unstable_by(|a, b| b.estimate.total_cmp(&a.estimate));
        let neighbours = shortlist.hits.iter().take(MANY);
        all_ranks.push(neighbours.map(|hit| rank_of[list_of[hit.row as usize] as usize]).collect());
    }
    all_ranks
}
