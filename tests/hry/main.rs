//! End-to-end tests of the `hry` binary and library, in one binary so that DataFusion links once.

mod bad_input;
mod c_example;
mod claimed_sizes;
#[cfg(feature = "cluster")]
mod cluster;
mod commits;
mod directories;
mod faults;
mod fuzz;
#[path = "../../core/tests/core/fuzzer.rs"]
mod fuzzer;
mod golden;
mod hostile;
mod job;
mod long_statements;
mod mapping;
mod memory;
mod observations;
mod queries;
mod racing_writers;
mod round_trip;
mod s3;
mod search;
mod slt;
mod support;
