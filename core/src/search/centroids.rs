//! The centroids that divide a space into lists, and the steps of k-means.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};

use super::codes::{BLOCK_ROWS, Code, Layout, Precision};
use super::screen::{Target, for_each_block};
use super::space::{Point, Probe, Space};
use super::sums;
use crate::kernels::{Metric, level, vectorized};

/// Points of a space. Each is a scale and a byte for each dimension, so that they are quick to fetch.
#[derive(Clone, Debug)]
pub struct Centroids {
    layout: Layout,
    /// The stored form.
    bytes: Vec<u8>,
    values: Vec<f32>,
    /// Their codes, under the Euclidean distance.
    blocks: Vec<u8>,
    /// What turns each one's Euclidean score into that of the space's own metric.
    corrections: Vec<f32>,
}

impl Centroids {
    /// The first guesses of k-means: the origin if there are no `points`.
    pub fn at<'a>(space: &Space, points: impl Iterator<Item = &'a Probe>) -> Self {
        let mut values: Vec<_> = points.flat_map(|point| &point.values).copied().collect();
        values.resize(values.len().max(space.width()), 0.0);
        Self::near(space, &values)
    }

    fn near(space: &Space, values: &[f32]) -> Self {
        let mut bytes = Vec::new();
        for centroid in values.chunks_exact(space.width()) {
            let scale = (sums::largest_magnitude(centroid) / 127.0).max(f32::MIN_POSITIVE);
            bytes.extend(scale.to_le_bytes());
            bytes.extend(centroid.iter().map(|value| sums::nearest_integer(value / scale) as u8));
        }
        Self::from_bytes(space, bytes)
    }

    /// The inverse of [`Self::bytes`]. A partial centroid at the end is left out.
    pub fn from_bytes(space: &Space, bytes: Vec<u8>) -> Self {
        let width = space.width();
        let mut values = Vec::new();
        for (scale, steps) in bytes.chunks_exact(4 + width).filter_map(<[u8]>::split_first_chunk) {
            let scale = f32::from_le_bytes(*scale);
            values.extend(steps.iter().map(|&steps| scale * f32::from(steps as i8)));
        }

        let layout = Layout { precision: Precision::Seven, width };
        let origin = vec![0.0; width];
        let mean = space.rotated_mean();
        let mut blocks = layout.empty_blocks(values.len() / width);
        let mut corrections = Vec::new();
        let mut point = Point::default();
        let mut code = Code::default();
        for (place, centroid) in values.chunks_exact(width).enumerate() {
            point.values.clear();
            point.values.extend_from_slice(centroid);
            point.constant = -0.5 * vectorized!(sums::dot(centroid, centroid));
            corrections.push(match space.metric() {
                Metric::InnerProduct => sums::dot(centroid, &mean) - point.constant,
                _ => 0.0,
            });
            code.set(space, layout.precision, &mut point, &origin, place as u32);
            layout.put(&mut blocks, place, code.bytes());
        }
        Self { layout, bytes, values, blocks, corrections }
    }

    /// The stored form.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.corrections.len()
    }

    /// The values of one.
    pub fn get(&self, list: usize) -> &[f32] {
        &self.values[list * self.layout.width..][..self.layout.width]
    }

    /// About the nearest centroid of each point.
    pub fn assign(&self, points: &[Probe]) -> Vec<u32> {
        let mut targets: Vec<_> = points.iter().map(Target::estimating).collect();
        // For each point and each place in a block, the best score and the block that has it.
        let mut leaders = vec![[[f32::NEG_INFINITY; BLOCK_ROWS], [0.0; BLOCK_ROWS]]; points.len()];
        dispatch!(level(), simd => for_each_block(simd, &self.blocks, self.layout, &mut targets, #[inline(always)] |point, _, block, scores| {
            let [best, blocks] = &mut leaders[point];
            let before = f32x16::from_slice(simd, best);
            let is_better = scores.estimate.simd_gt(before);
            is_better.select(scores.estimate, before).store_slice(best);
            is_better.select(f32x16::splat(simd, block as f32), f32x16::from_slice(simd, blocks)).store_slice(blocks);
        }));
        let nearest = |[best, blocks]: &[[f32; BLOCK_ROWS]; 2]| {
            let place = (1..BLOCK_ROWS)
                .fold(0, |leader, place| if best[place] > best[leader] { place } else { leader });
            (blocks[place] as usize * BLOCK_ROWS + place) as u32
        };
        leaders.iter().map(nearest).collect()
    }

    /// For each query, about the score of each centroid.
    pub fn scores(&self, queries: &[Probe]) -> Vec<Vec<f32>> {
        let mut targets: Vec<_> = queries.iter().map(Target::estimating).collect();
        let mut all = vec![vec![0.0; self.count().next_multiple_of(BLOCK_ROWS)]; queries.len()];
        dispatch!(level(), simd => for_each_block(simd, &self.blocks, self.layout, &mut targets, #[inline(always)] |query, _, block, scores| {
            scores.estimate.store_slice(&mut all[query][block * BLOCK_ROWS..][..BLOCK_ROWS]);
        }));
        for scores in &mut all {
            scores.truncate(self.count());
            scores.iter_mut().zip(&self.corrections).for_each(|(score, more)| *score += more);
        }
        all
    }

    /// One step of k-means: the means of the `points` in each of `lists`. A centroid with few points
    /// moves to one of a crowded list, which splits that list.
    pub fn recentred(
        &self,
        space: &Space,
        points: &[Probe],
        lists: &[u32],
        may_split: bool,
    ) -> Self {
        let width = self.layout.width;
        let mut means = vec![0.0; self.values.len()];
        let mut counts = vec![0usize; self.count()];
        vectorized!(for (point, &list) in points.iter().zip(lists) {
            counts[list as usize] += 1;
            let sums = &mut means[list as usize * width..][..width];
            sums.iter_mut().zip(&point.values).for_each(|(sum, value)| *sum += value);
        });
        for (mean, &count) in means.chunks_exact_mut(width).zip(&counts) {
            mean.iter_mut().for_each(|sum| *sum /= count.max(1) as f32);
        }

        let usual = points.len() / self.count();
        let mut members = points.iter().zip(lists);
        for list in 0..self.count() {
            if !may_split || counts[list] > usual / 8 {
                continue;
            }
            let Some((point, &crowded)) =
                members.find(|(_, other)| counts[**other as usize] > 2 * usual)
            else {
                break;
            };
            let crowded = crowded as usize;
            counts[crowded] /= 2;
            // A small step suffices, and a centroid on the point itself would win no other.
            for (index, value) in point.values.iter().enumerate() {
                let centre = means[crowded * width + index];
                means[list * width + index] = centre + (value - centre) / 16.0;
                means[crowded * width + index] = centre - (value - centre) / 16.0;
            }
        }
        Self::near(space, &means)
    }
}
