//! One write to a directory, from its first part to its commit.

mod commit;
mod proposal;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::base::Base;
use super::head::{Head, id_path, lock_path, removing_path};
use super::listing::{ListedFile, Listing, Owner};
use super::names;
use super::new_parts::{NewPart, NewParts};
use super::snapshot::{Entry, Settings};
use crate::error::Context;
use crate::store::{Lock, StagedFile, remove_abandoned};
use crate::{Error, Result};

/// What a commit does with the files of the snapshot before it.
pub(crate) enum Change {
    /// There must be none.
    Create,
    /// They stay, and must make one table with the new ones. These are the [`Base::schemas`].
    Append(HashMap<String, SchemaRef>),
    /// They go. If the new rows were made from them, this is the number of their snapshot.
    Replace { read_revision: Option<u64> },
    /// Those that were [rewritten](Transaction::rewrite) go.
    Edit {
        /// Whether the edit would have been different if other rows had been there.
        reads_all: bool,
    },
}

/// The parts that take the place of some files.
struct Rewrite {
    old: Vec<ListedFile>,
    new: Vec<Entry>,
}

/// A write that has begun. Dropping it before the commit removes what it wrote.
pub(crate) struct Transaction {
    pub base: Arc<Base>,
    change: Change,
    settings: Settings,
    write: String,
    dataset: String,
    pub parts: NewParts,
    rewrites: Vec<Rewrite>,
    /// The parts that follow all others.
    added: Vec<Entry>,
    /// Tells other writes that the parts are not abandoned.
    lock: Option<Lock>,
    created_root: bool,
    /// Whether it replaces files that do not carry the id.
    is_removing: bool,
}

impl Transaction {
    pub fn begin(base: Arc<Base>, change: Change, settings: Settings) -> Result<Self> {
        let root = base.root.clone();
        let write = names::new_write_id();
        let is_first = base.revision() == 0;
        let dataset =
            if is_first { names::new_dataset_id() } else { base.head.snapshot.dataset.clone() };
        let mut transaction = Self {
            parts: NewParts::new(root.clone(), names::part_prefix(&write, &dataset)),
            created_root: !root.is_directory(),
            base,
            change,
            settings,
            write,
            dataset,
            rewrites: Vec::new(),
            added: Vec::new(),
            lock: None,
            is_removing: false,
        };
        if is_first {
            // Without this, readers would take the parts for copies from another dataset.
            StagedFile::put(root.join(&id_path(&transaction.dataset))?, &[], true)?;
        }
        transaction.lock = Lock::acquire(root.join(&lock_path(&transaction.write))?)?;
        if !transaction.only_adds() {
            remove_abandoned(&root, usize::MAX);
        }
        Ok(transaction)
    }

    fn only_adds(&self) -> bool {
        matches!(self.change, Change::Append(_))
    }

    fn first_head(&self) -> Head {
        let mut head = self.base.head.clone();
        head.ids.push(self.dataset.clone());
        head
    }

    fn take_entries(&mut self) -> Result<Vec<Entry>> {
        self.parts.take().into_iter().map(NewPart::into_entry).collect()
    }

    /// Puts the parts that were published since the last call in the place of `old`.
    pub fn rewrite(&mut self, old: Vec<ListedFile>) -> Result<()> {
        let new = self.take_entries()?;
        self.rewrites.push(Rewrite { old, new });
        Ok(())
    }

    /// Puts the parts that were published since the last call after all others.
    pub fn add(&mut self) -> Result<()> {
        let new = self.take_entries()?;
        self.added.extend(new);
        Ok(())
    }

    /// Whether the commit would leave the table without a file, and so without its columns.
    pub fn leaves_nothing(&self) -> bool {
        let removed: usize = self.rewrites.iter().map(|rewrite| rewrite.old.len()).sum();
        removed == self.base.files.len()
            && self.added.is_empty()
            && self.rewrites.iter().all(|rewrite| rewrite.new.is_empty())
    }

    pub fn commit(mut self) -> Result<()> {
        self.add()?;
        let Listing { leftovers, pending, .. } = &*self.base.listing;
        let has_leftovers =
            !leftovers.is_empty() || !pending.is_empty() || !self.base.head.removing.is_empty();
        if self.added.is_empty() && self.rewrites.is_empty() && (self.only_adds() || !has_leftovers)
        {
            self.remove_dead_locks(&self.base.head);
            return Ok(());
        }
        let unmarked: Vec<_> =
            self.removed_files().filter(|it| it.owner != Owner::Snapshot).collect();
        for file in &unmarked {
            if !file.object.is_current()? {
                return Err(Error::Conflict("it has changed this file"))
                    .in_file(&file.object.location);
            }
        }
        if !unmarked.is_empty() {
            self.is_removing = true;
            StagedFile::put(self.base.root.join(&removing_path(&self.write))?, &[], true)?;
        }
        commit::commit(&mut self)
    }

    /// The listed files that this write takes away.
    fn removed_files(&self) -> Box<dyn Iterator<Item = &ListedFile> + '_> {
        match self.change {
            Change::Replace { .. } => Box::new(self.base.files.iter().map(|(file, _)| file)),
            _ => Box::new(self.rewrites.iter().flat_map(|rewrite| &rewrite.old)),
        }
    }

    /// The markers that can go once the obsolete files have: this write's, and those of dead ones.
    fn finished_removals(&self) -> Vec<String> {
        let dead = self.base.head.removing.iter().filter(|write| !self.is_locked(write));
        dead.chain(self.is_removing.then_some(&self.write))
            .map(|write| removing_path(write))
            .collect()
    }

    fn is_locked(&self, write: &str) -> bool {
        self.base.root.join(&lock_path(write)).is_ok_and(|lock| Lock::is_held(&lock))
    }

    /// A write whose lock is removed just before it takes it only looks dead.
    fn remove_dead_locks(&self, head: &Head) {
        let dead = head.locks.iter().filter(|write| !self.only_adds() && !self.is_locked(write));
        for lock in dead.filter_map(|write| self.base.root.join(&lock_path(write)).ok()) {
            lock.delete().ok();
        }
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        let root = &self.base.root;
        let is_undone = !self.parts.is_kept && self.parts.remove();
        self.lock = None;
        if self.is_removing && !self.parts.is_kept {
            root.delete_below(&[removing_path(&self.write)]).ok();
        }
        // The id must outlast its parts, which it hides.
        if is_undone && self.base.revision() == 0 {
            root.delete_below(&[id_path(&self.dataset)]).ok();
            if self.created_root {
                root.remove_if_empty();
            }
        }
    }
}
