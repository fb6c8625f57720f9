//! Object stores: what is requested, what faults lead to, and where credentials come from.

mod backend;
mod budgets;
mod commits;
mod credentials;
mod faults;
mod search;
pub mod server;
