//! Comparing many queries with batches of rows, as products of integer matrices.
//!
//! Each batch is turned into 7-bit codes, whose products bound every distance to about a fiftieth.
//! That costs less than comparing the batch with a dozen queries.

use std::ops::Range;

use hry_core::kernels::Query;
use hry_core::search::{Code, Layout, Point, Precision, Probe, Space, Target, screen};

use crate::Result;
use crate::index::Vectors;
use crate::runtime::workers::{compute, cores};

/// The codes that stay in the cache while a task's queries pass over them.
const CHUNK_BYTES: usize = 128 << 10;
const MAX_TASK_QUERIES: usize = 128;

pub(crate) struct Blocked {
    space: Space,
    /// `None` for a query of another length than the first.
    probes: Vec<Option<Probe>>,
}

/// The codes of one batch.
pub(crate) struct Chunks {
    blocks: Vec<Vec<u8>>,
    /// The rows that are not NULL.
    rows: Vec<usize>,
}

impl Blocked {
    /// There must be a query. Rows are taken to lie where the queries do.
    pub fn new(queries: &[&Query]) -> Result<Self> {
        let dimensions = queries[0].dimensions();
        let vector =
            |query: usize| Some(queries[query].vector()).filter(|it| it.len() == dimensions);
        let some = (0..queries.len()).step_by(queries.len().div_ceil(256)).filter_map(vector);
        let space = Space::around(queries[0].metric(), dimensions, some.map(Into::into));
        let probes = compute(queries.len(), |query| Some(space.probe(vector(query)?.into())))?;
        Ok(Self { space, probes })
    }

    fn layout(&self) -> Layout {
        Layout { precision: Precision::Seven, width: self.space.width() }
    }

    /// A row of another length is never ruled out, so that whoever computes its distance fails.
    pub fn encode(&self, vectors: &Vectors) -> Result<Chunks> {
        let layout = self.layout();
        let rows = Vec::from_iter((0..vectors.len()).filter(|&row| vectors.get(row).is_some()));
        let chunks: Vec<_> =
            rows.chunks((CHUNK_BYTES / layout.row_bytes() + 1).next_multiple_of(32)).collect();
        let origin = vec![0.0; layout.width];
        let encode_chunk = |chunk: usize| {
            let mut blocks = layout.empty_blocks(chunks[chunk].len());
            let mut point = Point::default();
            let mut code = Code::default();
            for (place, &row) in chunks[chunk].iter().enumerate() {
                let vector = vectors.get(row).filter(|it| it.len() == self.space.mean().len());
                if vector.is_some_and(|vector| self.space.place(vector, &mut point)) {
                    code.set(&self.space, layout.precision, &mut point, &origin, row as u32);
                } else {
                    code.set_unbounded(layout, row as u32);
                }
                layout.put(&mut blocks, place, code.bytes());
            }
            blocks
        };
        Ok(Chunks { blocks: compute(chunks.len(), encode_chunk)?, rows })
    }

    /// Calls `offer` with each of `queries` and each row that may be within its `limit`, on all cores.
    /// That gives the query's new limit. Counts those calls.
    pub fn screen(
        &self,
        chunks: &Chunks,
        queries: Range<usize>,
        limit: impl Fn(usize) -> f64 + Sync,
        offer: impl Fn(usize, usize) -> f64 + Sync,
    ) -> Result<usize> {
        let size =
            queries.len().div_ceil(4 * cores()).next_multiple_of(8).clamp(8, MAX_TASK_QUERIES);
        let origin = vec![0.0; self.space.width()];
        let screen_task = |task: usize| {
            let mut offers = 0;
            let mut probes = Vec::new();
            for query in queries.clone().skip(task * size).take(size) {
                match &self.probes[query] {
                    Some(probe) => probes.push((query, probe)),
                    None => chunks.rows.iter().for_each(|&row| _ = offer(query, row)),
                }
            }
            let target = |&(query, probe): &(usize, _)| {
                Target::new(probe, &origin, Probe::score(probe, limit(query)))
            };
            let mut targets: Vec<_> = probes.iter().map(target).collect();
            for blocks in &chunks.blocks {
                screen(blocks, self.layout(), &mut targets, 1.0, &mut |target, hit, bar| {
                    let (query, probe) = probes[target];
                    *bar = probe.score(offer(query, hit.row as usize));
                    offers += 1;
                });
            }
            offers
        };
        Ok(compute(queries.len().div_ceil(size), screen_task)?.into_iter().sum())
    }
}
