//! Dropping rows that cannot be among the nearest `k`, before their distances are computed.

use hry_core::kernels::Screen;
use parking_lot::Mutex;

use super::evaluate::{Call, Expr, fusable};
use crate::Result;
use crate::dataset::Rows;
use crate::table::Selection;

/// A sort above the scan that keeps `k` rows, and whose first key is `key`.
#[derive(Clone, Debug)]
pub(crate) struct Top {
    pub key: Expr,
    pub k: usize,
    pub descending: bool,
    pub nulls_first: bool,
    /// Below 1, an index may miss some rows.
    pub recall: f64,
}

pub(super) struct TopKFilter {
    column: usize,
    screen: Screen,
    top: Top,
    /// The worst possible ranks of the `k` rows so far for which those are best.
    leaders: Mutex<Vec<f64>>,
}

impl TopKFilter {
    /// Gives `None` unless the key is the distance of a column from a constant.
    pub fn new(top: &Top) -> Option<Self> {
        let (column, Call::Distance(query)) = fusable(&top.key).filter(|_| top.k > 0)? else {
            return None;
        };
        Some(Self {
            column,
            screen: Screen::new(&query)?,
            top: top.clone(),
            leaders: Mutex::default(),
        })
    }

    /// The rows that `k` others do not surely beat. Nulls and ties stay, for the sort to decide.
    pub fn contenders(&self, rows: &dyn Rows, selection: Selection) -> Result<Selection> {
        let Some(mut bounds) = rows.bound(self.column, &selection, &self.screen)? else {
            return Ok(selection);
        };
        if self.top.descending {
            bounds.iter_mut().for_each(|bounds| *bounds = [-bounds[1], -bounds[0]]);
        }
        let (k, mut leaders) = (self.top.k, self.leaders.lock());
        let bar = |leaders: &[f64]| leaders.get(k - 1).copied().unwrap_or(f64::INFINITY);
        let before = bar(&leaders);
        leaders.extend(bounds.iter().map(|bounds| bounds[1]).filter(|&worst| worst < before));
        if leaders.len() >= k {
            leaders.select_nth_unstable_by(k - 1, f64::total_cmp);
            leaders.truncate(k);
        }
        let bar = bar(&leaders);
        drop(leaders);
        let beaten =
            arrow::buffer::BooleanBuffer::collect_bool(bounds.len(), |row| bounds[row][0] > bar);
        selection.filter(&(!&beaten).into())
    }
}
