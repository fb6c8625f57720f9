//! Joins by distance: `JOIN … NEAREST k BY DISTANCE …`, and `ON <distance> < threshold`.
//!
//! Both become one logical [`node`], whose inputs end with their vectors. The first is written so
//! ([`syntax`]), and the second is found after the optimizer ([`threshold`]). In [`exec`], the left rows
//! come in groups, and each group searches the right side once.

mod exec;
mod node;
mod pairs;
mod spec;
pub(super) mod syntax;
pub(super) mod threshold;

pub(crate) use exec::NearestJoinExec;
pub(crate) use node::{NearestJoinPlanner, has_nearest_join};
#[cfg(feature = "cluster")]
pub(crate) use spec::JoinSpec;
