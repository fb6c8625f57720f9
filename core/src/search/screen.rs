//! Finding the rows of some blocks whose scores may reach a bar.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, i32x16};

use super::codes::{BLOCK_ROWS, Layout, NO_ROW, Precision, TERMS};
use super::products::{Line, products};
use super::space::Probe;
use super::sums;
use crate::kernels::{level, vectorized};

/// One query, and what it asks of the rows around one centroid.
#[derive(Clone, Debug)]
pub struct Target<'a> {
    probe: &'a Probe,
    /// The centroid's share of each score.
    base: f32,
    /// Its distance from the centroid, or else its length, by which a row's error is multiplied.
    reach: f32,
    /// Rows whose scores are surely below this are passed over.
    pub bar: f32,
}

/// A row that may reach the bar.
#[derive(Clone, Copy, Debug)]
pub struct Hit {
    /// The number that its code was given.
    pub row: u32,
    /// Its likely score. It is not finite if the row cannot be bounded.
    pub estimate: f32,
    /// The most by which its score exceeds the estimate.
    pub error: f32,
}

impl<'a> Target<'a> {
    /// For rows that were coded against `centroid`.
    pub fn new(probe: &'a Probe, centroid: &[f32], bar: f32) -> Self {
        vectorized!({
            let base = sums::dot(&probe.values, centroid) + probe.rounding * sums::length(centroid);
            let reach = if probe.metric.keeps_queries_near() {
                sums::distance(&probe.values, centroid)
            } else {
                sums::length(&probe.values)
            };
            Self { probe, base, reach: reach * 1.001, bar }
        })
    }

    /// For estimates alone, of rows that were coded against the origin.
    pub(super) fn estimating(probe: &'a Probe) -> Self {
        Self { probe, base: 0.0, reach: 0.0, bar: f32::NEG_INFINITY }
    }
}

/// Calls `report` for each target and each row whose estimate, with `share` of its error, is not
/// below the target's bar. It may raise that bar. With a share of 1, no row that reaches it is missed.
pub fn screen(
    blocks: &[u8],
    layout: Layout,
    targets: &mut [Target],
    share: f32,
    report: &mut dyn FnMut(usize, Hit, &mut f32),
) {
    screen_at(level(), blocks, layout, targets, share, report);
}

fn screen_at(
    level: Level,
    blocks: &[u8],
    layout: Layout,
    targets: &mut [Target],
    share: f32,
    report: &mut dyn FnMut(usize, Hit, &mut f32),
) {
    dispatch!(level, simd => for_each_block(simd, blocks, layout, targets, #[inline(always)] |index, target, _, rows| {
        // A NaN compares as false, and so is kept.
        let is_out = rows.error.mul_add(share, rows.estimate).simd_lt(target.bar);
        if !is_out.all_true() {
            report_rows(index, target, rows.estimate.into(), rows.error.into(), rows.numbers, share, report);
        }
    }));
}

#[inline(never)]
fn report_rows(
    index: usize,
    target: &mut Target,
    estimates: [f32; BLOCK_ROWS],
    errors: [f32; BLOCK_ROWS],
    numbers: &Line,
    share: f32,
    report: &mut dyn FnMut(usize, Hit, &mut f32),
) {
    for ((estimate, error), number) in estimates.into_iter().zip(errors).zip(numbers) {
        let hit = Hit { row: u32::from_le_bytes(*number), estimate, error };
        if hit.may_reach(target.bar, share) && hit.row != NO_ROW {
            report(index, hit, &mut target.bar);
        }
    }
}

impl Hit {
    /// Whether the estimate, with `share` of the error, is not below `bar`.
    pub fn may_reach(&self, bar: f32, share: f32) -> bool {
        let most = self.estimate + share * self.error;
        most >= bar || most.is_nan() || bar.is_nan()
    }
}

/// The scores of one block for one query.
pub(super) struct Scores<'a, S: Simd> {
    pub estimate: f32x16<S>,
    error: f32x16<S>,
    numbers: &'a Line,
}

/// Calls `visit` with the position of each target, the target, and each block's position and scores.
#[inline(always)]
pub(super) fn for_each_block<'a, S: Simd>(
    simd: S,
    blocks: &'a [u8],
    layout: Layout,
    targets: &mut [Target],
    mut visit: impl FnMut(usize, &mut Target, usize, Scores<'a, S>),
) {
    // As many queries go together as leave their sums in registers.
    let is_wide = S::f32s::LEN >= BLOCK_ROWS;
    let mut done = 0;
    while done < targets.len() {
        macro_rules! tile {
            ($queries:literal) => {{
                let own = &mut targets[done..done + $queries];
                match layout.precision {
                    Precision::Four => {
                        tile::<S, $queries, true>(simd, blocks, layout, own, done, &mut visit)
                    }
                    Precision::Seven => {
                        tile::<S, $queries, false>(simd, blocks, layout, own, done, &mut visit)
                    }
                }
                done += $queries;
            }};
        }
        match targets.len() - done {
            8.. if is_wide => tile!(8),
            4.. => tile!(4),
            _ => tile!(1),
        }
    }
}

#[inline(always)]
fn floats<S: Simd>(simd: S, line: &Line) -> f32x16<S> {
    f32x16::from_fn(
        simd,
        #[inline(always)]
        |row| f32::from_le_bytes(line[row]),
    )
}

#[inline(always)]
fn tile<'a, S: Simd, const QUERIES: usize, const NIBBLES: bool>(
    simd: S,
    blocks: &'a [u8],
    layout: Layout,
    targets: &mut [Target],
    first_target: usize,
    visit: &mut impl FnMut(usize, &mut Target, usize, Scores<'a, S>),
) {
    let queries: [_; QUERIES] =
        std::array::from_fn(|query| targets[query].probe.steps.as_chunks().0);
    let lines: &[Line] = blocks.as_chunks().0.as_chunks().0;
    let code_lines = layout.code_bytes() / 4;
    let block_lines = code_lines + TERMS;
    for (pair, lines) in lines.chunks(2 * block_lines).enumerate() {
        // A last block that is alone goes with itself.
        let codes = [&lines[..code_lines], &lines[lines.len() - block_lines..][..code_lines]];
        let sums = products::<S, QUERIES, NIBBLES>(simd, codes, queries);
        for (side, block) in lines.chunks_exact(block_lines).enumerate() {
            let terms = &block[code_lines..][..TERMS];
            let scale = floats(simd, &terms[0]);
            let bias = floats(simd, &terms[1]);
            let error = floats(simd, &terms[2]);
            let length = floats(simd, &terms[3]);
            for (index, (target, sums)) in targets.iter_mut().zip(&sums).enumerate() {
                let probe = target.probe;
                // Codes count from the middle of their range, in half steps.
                let sums = i32x16::from_slice(simd, &sums[side]);
                let centred = sums + sums - layout.precision.largest_code() * probe.sum;
                let scores = Scores {
                    estimate: (centred.to_float::<f32x16<S>>() * probe.step)
                        .mul_add(scale, bias + target.base),
                    error: error.mul_add(target.reach, length * probe.error),
                    numbers: &terms[TERMS - 1],
                };
                visit(first_target + index, target, 2 * pair + side, scores);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::kernels::{Metric, Query, levels};
    use crate::search::{Code, Point, Space};

    /// Checks that no bound is below its row's score, and gives the mean share of a bound that is used.
    fn check(metric: Metric, precision: Precision, vectors: &[Vec<f64>]) -> f32 {
        let (queries, rows) = vectors.split_at(13);
        let space = Space::around(metric, rows[0].len(), rows.iter().map(|row| row[..].into()));
        let layout = Layout { precision, width: space.width() };
        let mut point = Point::default();
        space.place(rows[0][..].into(), &mut point);
        let centroid =
            Vec::from_iter(point.values.iter().map(|it| if it.abs() < 1e12 { *it } else { 0.0 }));
        let mut blocks = layout.empty_blocks(rows.len());
        let mut code = Code::default();
        for (place, row) in rows.iter().enumerate() {
            if space.place(row[..].into(), &mut point) {
                code.set(&space, precision, &mut point, &centroid, place as u32);
            } else {
                code.set_unbounded(layout, place as u32);
            }
            layout.put(&mut blocks, place, code.bytes());
        }

        let probes: Vec<_> = queries.iter().map(|query| space.probe(query[..].into())).collect();
        let mut used = 0.0;
        for level in levels() {
            let mut targets = Vec::from_iter(
                probes.iter().map(|probe| Target::new(probe, &centroid, f32::NEG_INFINITY)),
            );
            let mut hits = 0;
            screen_at(level, &blocks, layout, &mut targets, 1.0, &mut |query, hit, _| {
                let mut distance = [0.0];
                let row = &rows[hit.row as usize][..];
                Query::new(metric, queries[query][..].into()).compare(row.into(), &mut distance);
                let score = probes[query].score(distance[0]);
                assert!(
                    hit.may_reach(score, 1.0),
                    "{metric:?} {precision:?}: {hit:?} is below {score}"
                );
                used += (score - hit.estimate).abs() / hit.error;
                hits += 1;
            });
            assert_eq!(hits, queries.len() * rows.len());
        }
        used / (levels().len() * queries.len() * rows.len()) as f32
    }

    #[test]
    fn bounds_hold_for_vectors_of_any_size_on_every_instruction_set() {
        let mut random = SmallRng::seed_from_u64(1);
        let sizes = [
            (0.0, 1.0),
            (100.0, 1.0),
            (1e6, 1e-2),
            (1.0, 1e-9),
            (0.0, 1e-13),
            (0.0, 1e13),
            (0.0, 1e200),
            (0.0, 0.0),
        ];
        for metric in [Metric::Cosine, Metric::InnerProduct, Metric::Euclidean] {
            for precision in [Precision::Four, Precision::Seven] {
                for (dimensions, (centre, spread)) in
                    [1, 2, 17, 100].into_iter().flat_map(|length| sizes.map(|size| (length, size)))
                {
                    let mut vector = |_| {
                        Vec::from_iter(
                            (0..dimensions)
                                .map(|_| centre + spread * random.random_range(-1.0..1.0)),
                        )
                    };
                    let mut vectors = Vec::from_iter((0..53).map(&mut vector));
                    vectors[1] = vectors[20].clone();
                    vectors[2] = vectors[13].clone();
                    vectors[3].fill(0.0);
                    vectors[21].fill(0.0);
                    vectors[22][0] = f64::INFINITY;
                    vectors[23][0] = f64::NAN;
                    check(metric, precision, &vectors);
                }
            }
        }
    }

    #[test]
    fn estimates_are_far_better_than_their_bounds() {
        let mut random = SmallRng::seed_from_u64(2);
        let vector = |_| Vec::from_iter((0..300).map(|_| random.random_range(2.0..3.0)));
        let vectors = Vec::from_iter((0..100).map(vector));
        assert!(check(Metric::Euclidean, Precision::Four, &vectors) < 0.1);
    }
}
