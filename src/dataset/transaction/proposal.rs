//! The snapshot that a write makes of the latest one, if it can follow that.

use std::collections::{HashMap, HashSet};

use arrow::datatypes::SchemaRef;

use super::{Change, Rewrite, Transaction};
use crate::dataset::head::Head;
use crate::dataset::listing::Owner;
use crate::dataset::names::{PENDING, PartName};
use crate::dataset::rows::merged_schema;
use crate::dataset::snapshot::{Entry, Settings, Snapshot, loose_tombstone, tombstone};
use crate::{Error, Result};

/// A snapshot that is ready to be stored.
pub(super) struct Proposal {
    pub snapshot: Snapshot,
    /// What to remove once it is, in this order.
    pub obsolete: Vec<String>,
}

impl Transaction {
    /// The snapshot that follows `head`, which may be later than the one that this write began with.
    pub(super) fn propose(&self, head: &Head) -> Result<Proposal> {
        self.check_can_follow(head)?;
        let mut snapshot = Snapshot::clone(&head.snapshot);
        if head.number() == 0 || matches!(self.change, Change::Create | Change::Replace { .. }) {
            snapshot.settings = self.settings.clone();
        }
        if head.number() == 0 {
            snapshot.dataset.clone_from(&self.dataset);
        }
        snapshot.writes.push(&self.write);
        snapshot.files = self.files_in(head);

        let mut obsolete = Vec::new();
        match &self.change {
            Change::Create if self.has_new_files(head) => return Err(Error::AlreadyExists),
            // Whatever the snapshot names was found missing.
            Change::Create => snapshot.files.clear(),
            Change::Replace { .. } => {
                let parts = snapshot.files.drain(..).filter(|entry| entry.size.is_some());
                obsolete.extend(parts.map(|entry| entry.path));
            }
            Change::Append(_) | Change::Edit { .. } => {
                self.apply_rewrites(&mut snapshot.files)?;
                let placeholders =
                    snapshot.files.extract_if(.., |entry| self.makes_needless(entry));
                obsolete.extend(placeholders.map(|entry| entry.path));
            }
        }
        snapshot.removing.retain(|write, _| head.removing.contains(write));
        for file in self.removed_files() {
            if file.owner != Owner::Snapshot {
                snapshot.removed.insert(tombstone(&file.path, &file.object));
                let removing = snapshot.removing.entry(self.write.clone()).or_default();
                removing.insert(loose_tombstone(&file.path, &file.object));
            }
            obsolete.push(file.path.clone());
        }
        snapshot.files.extend(self.added.iter().cloned());

        let keeps_foreign =
            self.base.files.iter().any(|(file, _)| file.owner == Owner::OtherDataset);
        if snapshot.files.is_empty() && !keeps_foreign && !self.rewrites.is_empty() {
            return Err(Error::Conflict("it has removed the other rows"));
        }
        if let Change::Append(schemas) = &self.change {
            self.check_one_table(head, schemas)?;
        } else {
            self.sweep(head, &mut snapshot, &mut obsolete);
        }
        obsolete.retain(|path| !self.base.root.has_link_to(path));
        Ok(Proposal { snapshot, obsolete })
    }

    fn has_new_files(&self, head: &Head) -> bool {
        head.number() != self.base.revision() && !head.snapshot.files.is_empty()
    }

    fn check_can_follow(&self, head: &Head) -> Result<()> {
        let base = &self.base.head;
        if head.number() < base.number() || !head.has_id(Some(&self.dataset)) {
            return Err(Error::Conflict("it has removed the dataset"));
        }
        let revoked = head.snapshot.revoked.since(base.snapshot.revoked.count);
        if revoked.is_none_or(|revoked| revoked.contains(&self.write)) {
            let is_late = matches!(self.change, Change::Create) && self.has_new_files(head);
            let conflict = Error::Conflict("it took this one for dead, and cleared its parts");
            return Err(if is_late { Error::AlreadyExists } else { conflict });
        }
        let has_moved = head.number() != base.number();
        let Settings { format, partition_by, encodings } = &head.snapshot.settings;
        let is_laid_out_alike = *format == self.settings.format
            && *partition_by == self.settings.partition_by
            && (base.number() == 0 || *encodings == base.snapshot.settings.encodings);
        match self.change {
            Change::Replace { read_revision: Some(read) } if read != head.number() => {
                Err(Error::Conflict("it has changed the rows that this one read"))
            }
            Change::Edit { reads_all: true } if has_moved => {
                Err(Error::Conflict("it has changed the rows that this one read"))
            }
            Change::Append(_) | Change::Edit { .. } if has_moved && !is_laid_out_alike => {
                Err(Error::Conflict("it has changed how the table is stored"))
            }
            _ => Ok(()),
        }
    }

    /// The table's files as of `head`, in order: those that it names, and then the others.
    fn files_in(&self, head: &Head) -> Vec<Entry> {
        let mut listed: HashMap<_, _> =
            self.base.files.iter().map(|(file, _)| (&file.path, file)).collect();
        let known: HashSet<_> =
            self.base.head.snapshot.files.iter().map(|entry| &entry.path).collect();
        let mut files = head.snapshot.files.clone();
        files.retain(|entry| {
            // Whoever put a file there may also take it away.
            let is_gone = listed.remove(&entry.path).is_none() && known.contains(&entry.path);
            entry.size.is_some() || !is_gone
        });
        for (file, _) in self.base.files.iter().filter(|(file, _)| listed.contains_key(&file.path))
        {
            if matches!(file.owner, Owner::Foreign | Owner::Unrecorded)
                && !head.has_replaced(&file.path, &file.object)
            {
                files.push(Entry { path: file.path.clone(), size: None, summary: None });
            }
        }
        files
    }

    fn apply_rewrites(&self, files: &mut Vec<Entry>) -> Result<()> {
        let mut replacements = HashMap::new();
        for Rewrite { old, new } in &self.rewrites {
            let news = [&new[..]].into_iter().chain(std::iter::repeat(&[][..]));
            replacements.extend(old.iter().map(|file| &file.path).zip(news));
        }
        for entry in std::mem::take(files) {
            match replacements.remove(&entry.path) {
                Some(new) => files.extend_from_slice(new),
                None => files.push(entry),
            }
        }
        if replacements.is_empty() {
            Ok(())
        } else {
            Err(Error::Conflict("it has rewritten the same part"))
        }
    }

    /// An empty part is there only to hold columns, which the added rows may now have, or have as
    /// their partition keys.
    fn makes_needless(&self, part: &Entry) -> bool {
        let added = self.added.first().and_then(|entry| entry.summary.as_ref());
        let Some((added, part)) = added.zip(part.summary.as_ref()) else { return false };
        let is_added = |name: &String| {
            added.schema.index_of(name).is_ok() || self.settings.partition_by.contains(name)
        };
        part.rows == 0 && part.schema.fields().iter().all(|field| is_added(field.name()))
    }

    fn check_one_table(&self, head: &Head, schemas: &HashMap<String, SchemaRef>) -> Result<()> {
        let others = self.base.files.iter().filter(|(file, _)| file.owner != Owner::Snapshot);
        let mut files: Vec<_> =
            others.filter_map(|(file, _)| schemas.get_key_value(&file.path)).collect();
        for entry in
            head.snapshot.files.iter().filter(|entry| entry.size.is_some()).chain(&self.added)
        {
            let recorded = entry.summary.as_ref().map(|summary| &summary.schema);
            let schema = schemas.get(&entry.path).or(recorded);
            files.push((
                &entry.path,
                schema.ok_or(Error::Conflict("it has written files that are no table"))?,
            ));
        }
        let added: HashSet<_> = self.added.iter().map(|entry| &entry.path).collect();
        let described: Vec<_> = files
            .into_iter()
            .map(|(path, schema)| {
                (path.as_str(), if added.contains(path) { "the new rows" } else { path }, schema)
            })
            .collect();
        merged_schema(&described).map(drop)
    }

    /// Adds what dead writes have left to `obsolete`. One that only looks dead is kept from
    /// committing without its parts.
    fn sweep(&self, head: &Head, snapshot: &mut Snapshot, obsolete: &mut Vec<String>) {
        let committed: HashSet<_> = head.snapshot.files.iter().map(|entry| &entry.path).collect();
        let mut is_alive = HashMap::new();
        for (path, _) in &self.base.listing.leftovers {
            if committed.contains(path) {
                continue;
            }
            if let Some(PartName { write, dataset: Some(_) }) = PartName::of(path) {
                let check = || {
                    let is_locked = self.is_locked(write);
                    if !is_locked {
                        snapshot.revoked.push(write);
                    }
                    is_locked
                };
                if *is_alive.entry(write).or_insert_with(check) {
                    continue;
                }
            }
            obsolete.push(path.clone());
        }
        // The markers go last, since they hide their parts.
        obsolete.extend(self.base.listing.pending.iter().map(|write| format!("{PENDING}/{write}")));
    }
}
