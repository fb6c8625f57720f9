//! The nearest rows so far.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use hry_core::kernels::{Metric, Query};
use hry_core::values::Values;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Match {
    pub address: u64,
    /// The metric's own value, which for an inner product is larger for nearer rows.
    pub distance: f64,
}

/// Nearer rows come first, and of equally near ones the earlier.
#[derive(Clone, Copy, PartialEq)]
struct Ranked {
    rank: f64,
    address: u64,
}

impl Eq for Ranked {}

impl Ord for Ranked {
    fn cmp(&self, other: &Self) -> Ordering {
        // No rank is NaN.
        let nearer = self.rank.partial_cmp(&other.rank).unwrap_or(Ordering::Equal);
        nearer.then(self.address.cmp(&other.address))
    }
}

impl PartialOrd for Ranked {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[derive(Clone)]
pub(super) struct Winners {
    k: usize,
    /// What turns a distance into a rank, and back.
    sign: f64,
    best: BinaryHeap<Ranked>,
    /// The later rows that are as near as the last of `best`, if they are asked for.
    ties: Option<Vec<u64>>,
}

impl Winners {
    pub fn new(metric: Metric, k: usize, keeps_ties: bool) -> Self {
        let sign = if metric == Metric::InnerProduct { -1.0 } else { 1.0 };
        Self { k, sign, best: BinaryHeap::new(), ties: keeps_ties.then(Vec::new) }
    }

    fn last_rank(&self) -> f64 {
        self.best
            .peek()
            .filter(|_| self.best.len() == self.k)
            .map_or(f64::INFINITY, |last| last.rank)
    }

    /// The distance that a row must reach to have a chance.
    pub fn limit(&self) -> f64 {
        self.sign * self.last_rank()
    }

    pub fn compare(&mut self, query: &Query, address: u64, vector: Option<Values>) {
        let mut distance = [f64::NAN];
        if let Some(vector) = vector {
            query.compare(vector, &mut distance);
        }
        self.offer(Match { address, distance: distance[0] });
    }

    pub fn offer(&mut self, Match { address, distance }: Match) {
        let rank = self.sign * distance;
        let before = self.last_rank();
        if rank.is_nan() || rank > before {
            return;
        }
        self.best.push(Ranked { rank, address });
        if self.best.len() > self.k
            && let Some(beaten) = self.best.pop()
        {
            let is_tie = beaten.rank == self.last_rank();
            match &mut self.ties {
                Some(ties) if is_tie => ties.push(beaten.address),
                Some(ties) => ties.clear(),
                None => {}
            }
        }
    }

    pub fn best(self) -> Vec<Match> {
        let as_match = |Ranked { rank, address }| Match { address, distance: self.sign * rank };
        self.best.into_sorted_vec().into_iter().map(as_match).collect()
    }

    /// The rising addresses of the best rows, and of those that another sort key may prefer.
    pub fn with_ties(self) -> Vec<u64> {
        let mut addresses = self.ties.unwrap_or_default();
        addresses.extend(self.best.iter().map(|winner| winner.address));
        addresses.sort_unstable();
        addresses
    }
}
