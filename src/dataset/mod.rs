//! Which files make a table now, their one schema, and commits that change them.
//!
//! A directory holds whole files that any tool can read. What we add lies in `_hry/`:
//!
//! - A write first puts its parts, under names that carry the dataset's id ([`names`]).
//! - It commits by creating the next numbered [`snapshot`], which fails if another write has
//!   taken that number. It then follows that write if it can ([`transaction`]).
//! - A reader lists the directory, and leaves out the parts with the dataset's id that the latest
//!   snapshot does not name ([`listing`]). Every other data file counts.
//!
//! The files that a commit replaces are removed at once, so a reader that is too slow finds them
//! gone, and starts again.

mod base;
pub(crate) mod catalog;
mod file_fragment;
mod files;
mod fragment;
mod head;
pub(crate) mod hive;
mod index_files;
mod listing;
pub(crate) mod merge;
pub(crate) mod metadata;
mod names;
mod new_parts;
mod rows;
mod selector;
mod snapshot;
mod transaction;

pub(crate) use base::Base;
pub(crate) use files::{DataFiles, OpenFiles};
#[cfg(feature = "cluster")]
pub(crate) use fragment::View;
pub(crate) use fragment::{Dataset, Fragment, OpenFragment, Rows};
pub(crate) use head::settings_around;
pub(crate) use index_files::{INDEX_SUFFIX, IndexFiles, index_tail_bytes};
pub(crate) use listing::{ListedFile, Listing, list};
#[cfg(feature = "cluster")]
pub(crate) use new_parts::NewPart;
pub(crate) use new_parts::NewParts;
pub(crate) use rows::{open_rows, rows};
pub(crate) use snapshot::Settings;
pub(crate) use transaction::{Change, Transaction};
