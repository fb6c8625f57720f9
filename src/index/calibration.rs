//! How many lists an approximate search must read for the recall that was asked for.
//!
//! When a segment is built, some of its own rows serve as queries. For each of their neighbours it is
//! noted how many lists are nearer to the query than the neighbour's. The share of neighbours within
//! the nearest `n` lists is then the recall of reading those.

use serde::{Deserialize, Serialize};

/// The numbers of neighbours that are measured.
pub(super) const FEW: usize = 10;
pub(super) const MANY: usize = 100;
/// Aiming to miss only this share of what may be missed covers the error of the sample, and the rows
/// that estimates leave out.
const CAUTION: f64 = 0.85;
/// The shares of neighbours that are missed, for which the lists are recorded.
const MISSES: [f64; 14] =
    [0.5, 0.3, 0.2, 0.15, 0.1, 0.085, 0.06, 0.0425, 0.034, 0.025, 0.017, 0.0085, 0.004, 0.002];

/// For each of [`MISSES`], the lists to read.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Calibration {
    few: Vec<u32>,
    many: Vec<u32>,
}

impl Calibration {
    /// `ranks` has, for each query and each of its neighbours from the nearest on, its list's rank.
    pub(super) fn of(ranks: &[Vec<u32>]) -> Self {
        let lists_needed = |k: usize| {
            let mut ranks: Vec<_> = ranks.iter().flat_map(|own| own.iter().take(k)).collect();
            ranks.sort_unstable();
            let at =
                |missed: f64| Some(*ranks.get(((1.0 - missed) * ranks.len() as f64) as usize)? + 1);
            MISSES.into_iter().map_while(at).collect()
        };
        Self { few: lists_needed(FEW), many: lists_needed(MANY) }
    }

    /// `None` asks for all lists.
    pub(super) fn lists(&self, k: usize, recall: f64) -> Option<usize> {
        let allowed = (1.0 - recall) * CAUTION + 1e-9;
        let step = MISSES.iter().position(|&missed| missed <= allowed)?;
        // Nothing is known of later neighbours, which may lie in any other cluster.
        let measured = [(FEW, &self.few), (MANY, &self.many)];
        let (_, lists) = measured.into_iter().find(|(most, _)| k <= *most)?;
        Some(*lists.get(step)? as usize)
    }
}
