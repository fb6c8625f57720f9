//! What the [internal functions](super::semantics::internal) compute, on Arrow arrays.

pub(crate) mod floats;
pub(crate) mod integers;
pub(crate) mod intervals;
pub(crate) mod ordering;
pub(crate) mod sample_keys;
pub(crate) mod structs;
pub(crate) mod texts;
pub(crate) mod time;
