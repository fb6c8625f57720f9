//! What a join by distance asks for.

use std::fmt;
use std::hash::{Hash, Hasher};

use hry_core::kernels::Metric;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Goal {
    Nearest {
        k: usize,
        is_approximate: bool,
    },
    /// At least the pairs that are this near. A filter above decides about them.
    Within(f64),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct JoinSpec {
    pub metric: Metric,
    pub goal: Goal,
    /// Whether a left row without a match is given with NULLs.
    pub keeps_unmatched: bool,
}

/// No threshold is NaN.
impl Eq for JoinSpec {}

impl Hash for JoinSpec {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.metric.hash(state);
    }
}

impl fmt::Display for JoinSpec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "metric={}, ", self.metric.name())?;
        match self.goal {
            Goal::Nearest { k, is_approximate } => write!(f, "k={k}, approximate={is_approximate}"),
            Goal::Within(threshold) => write!(f, "threshold={threshold}"),
        }
    }
}
