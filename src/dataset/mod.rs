//! Which files make a table now, and their one schema.

pub(crate) mod catalog;
mod file_fragment;
mod files;
mod fragment;
pub(crate) mod hive;
mod merge;
pub(crate) mod metadata;
mod rows;

pub(crate) use files::OpenFiles;
pub(crate) use fragment::{Dataset, Fragment, OpenFragment, Rows, View};
pub(crate) use rows::rows;
