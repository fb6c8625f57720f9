//! Expressions: the tensor functions, and what values mean.
//!
//! They lie below the scan, which computes some of them on stored values, and prunes through others.

pub(crate) mod functions;
pub(crate) mod kernels;
pub(crate) mod semantics;
