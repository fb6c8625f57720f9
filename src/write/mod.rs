//! Batches or tensors to files, and files to a commit.
//!
//! `COPY`, `INSERT` and `convert` name a [`Destination`], and write to its output. An [`Edit`]
//! and [`compact`] instead write the rows of some parts again, and put the new parts in their place.

mod batch_spool;
mod casting;
mod changes;
mod checkpoint;
mod compact;
mod destination;
mod edit;
mod file_writer;
mod indexing;
mod options;
mod output;
mod partitioned;
mod reshape;
mod settings;
mod shared_scales;
mod sort;
mod version;

pub(crate) use checkpoint::{Checkpoint, is_checkpoint, read_rows as read_checkpoint_rows};
pub use compact::{CompactOptions, Compaction, compact};
pub(crate) use destination::{Destination, WriteMode};
pub(crate) use edit::{Action, Assignment, Edit};
pub use indexing::{IndexOptions, Indexing, drop_index, index};
pub use options::WriteOptions;
#[cfg(feature = "cluster")]
pub(crate) use output::Output;
pub use output::Report;
#[cfg(feature = "cluster")]
pub(crate) use settings::spelled_encodings;
pub(crate) use version::{TableVersion, needs_directory};
