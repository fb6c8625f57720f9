//! Writing many files to a directory so that readers see all of them or none.
//!
//! A write first creates `_hry_pending/<id>`, then its parts, whose names carry the id. Deleting
//! the marker commits. Readers skip the parts of a pending insert, and refuse a directory in which
//! any other write is pending.
//!
//! Other processes may add parts as guests, each attempt under a label of its own. The commit keeps
//! only the parts of the labels that were accepted, so an attempt that was repeated counts once.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::sync::Arc;
use std::time::SystemTime;

use super::listing::is_visible;
use super::{Location, Object, StagedFile, staged};
use crate::error::{Context, changed, ensure, invalid};
use crate::{Error, Progress, Result};

const MARKERS: &str = "_hry_pending";
/// An id is 16 digits of time, a dash, this or `c`, and 12 random hex digits.
const INSERT: char = 'i';
const ID_LENGTH: usize = 30;

type Files = Vec<(String, Arc<Object>)>;

fn is_insert(id: &str) -> bool {
    id.chars().nth(17) == Some(INSERT)
}

/// The id of the write that made a part.
fn write_id(object: &Object) -> Option<&str> {
    let (id, rest) =
        object.location.file_name().strip_prefix("part-")?.split_at_checked(ID_LENGTH)?;
    (id.as_bytes()[16] == b'-'
        && id.bytes().take(16).all(|byte| byte.is_ascii_digit())
        && rest.starts_with('-'))
    .then_some(id)
}

fn pending_ids(directory: &Location) -> Result<Vec<String>> {
    let markers = directory.join(MARKERS)?.list(1, is_visible)?;
    Ok(markers.into_iter().map(|(id, _)| id).collect())
}

/// The files that `list` finds under `root`, less those of writes that are not committed.
pub(super) fn committed(root: &Location, list: impl Fn() -> Result<Files>) -> Result<Files> {
    let before = list()?;
    let mut directories = BTreeMap::from([(root.to_string(), root.clone())]);
    let mut finished = HashSet::new();
    for (id, object) in before.iter().filter_map(|(_, object)| Some((write_id(object)?, object))) {
        if finished.insert(id) {
            // The marker is above the partitions, and the write's root may itself look like one.
            let mut directory = object.location.parent();
            loop {
                let is_partition = directory
                    .as_str()
                    .trim_end_matches('/')
                    .rsplit('/')
                    .next()
                    .is_some_and(|name| name.contains('='));
                let parent = directory.parent();
                directories.insert(directory.to_string(), directory);
                if !is_partition {
                    break;
                }
                directory = parent;
            }
        }
    }
    let has_parts = !finished.is_empty();
    for directory in directories.values() {
        for id in pending_ids(directory)? {
            if !is_insert(&id) {
                return Err(invalid!("a write to it is unfinished; wait for it, or run it again"))
                    .in_file(directory);
            }
            finished.remove(id.as_str());
        }
    }
    if !has_parts {
        return Ok(before);
    }
    // A listing is not atomic. A write that had a part before its marker was seen to be gone has
    // all its parts in a listing made after.
    let is_finished = |object: &Object| write_id(object).is_none_or(|id| finished.contains(id));
    let mut after = list()?;
    after.retain(|(_, object)| is_finished(object));
    let names: HashSet<_> = after.iter().map(|(name, _)| name).collect();
    let kept =
        |(name, object): &(String, Arc<Object>)| !is_finished(object) || names.contains(name);
    if before.iter().all(kept) { Ok(after) } else { Err(changed()).in_file(root) }
}

/// What a write does about data that is already in its directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum WriteMode {
    Create,
    Overwrite,
    Insert,
    /// Add parts to the write `id` of another process.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code, reason = "only executors are guests"))]
    Guest {
        id: String,
        label: String,
    },
}

enum Role {
    Alone,
    /// The labels of the guests whose parts stay.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code, reason = "only executors are guests"))]
    Host(HashSet<String>),
    Guest(String),
}

/// A write to a directory. Dropping it before the commit removes what it wrote.
pub(crate) struct DirectoryWrite {
    root: Location,
    id: String,
    role: Role,
    marker: Location,
    /// Files and markers that the commit removes, in this order.
    obsolete: Vec<Location>,
    parts: Vec<Location>,
    created_root: bool,
    past_return: bool,
}

impl DirectoryWrite {
    /// Starts a write. `is_data` tells files of the format being written from others.
    pub fn begin(
        root: Location,
        mode: &WriteMode,
        sources: &[Arc<Object>],
        is_data: impl Fn(&Arc<Object>) -> bool,
    ) -> Result<Self> {
        if let WriteMode::Guest { id, label } = mode {
            let write = Self::new(root, id.clone(), Role::Guest(label.clone()), Vec::new())?;
            return write.check_wanted().map(|()| write);
        }
        ensure!(
            root.stat()?.is_none(),
            "it is a file, but a directory of parts is to be written there"
        );
        let pending = pending_ids(&root)?;
        let mut obsolete = Vec::new();
        if *mode == WriteMode::Insert {
            ensure!(
                pending.iter().all(|id| is_insert(id)),
                "a write to it is unfinished; wait for it, or run it again"
            );
        } else {
            for (_, object) in root.list(usize::MAX, is_visible)? {
                let abandoned =
                    write_id(&object).is_some_and(|id| pending.iter().any(|other| other == id));
                if !abandoned && !is_data(&object) {
                    continue;
                }
                if !abandoned && *mode == WriteMode::Create {
                    return Err(Error::AlreadyExists);
                }
                let is_source = sources.iter().any(|source| source.is_same_file(&object));
                ensure!(!is_source, "writing there would delete the source {}", object.location);
                obsolete.push(object.location.clone());
            }
            for id in &pending {
                obsolete.push(root.join(&format!("{MARKERS}/{id}"))?);
            }
            staged::remove_abandoned(&root, usize::MAX);
        }
        let micros = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let kind = if *mode == WriteMode::Insert { INSERT } else { 'c' };
        let id = format!("{micros:016}-{kind}{:012x}", uuid::Uuid::new_v4().as_u128() % (1 << 48));
        let write = Self::new(root, id, Role::Alone, obsolete)?;
        let marker = StagedFile::create(
            write.marker.clone(),
            true,
            &write.root.scratch_directory(),
            Progress::default(),
        )?;
        marker.writer(0)?.flush()?;
        marker.publish()?;
        Ok(write)
    }

    fn new(root: Location, id: String, role: Role, obsolete: Vec<Location>) -> Result<Self> {
        let (marker, created_root) = (root.join(&format!("{MARKERS}/{id}"))?, !root.is_directory());
        Ok(Self {
            root,
            id,
            role,
            marker,
            obsolete,
            parts: Vec::new(),
            created_root,
            past_return: false,
        })
    }

    /// Keeps the parts of the guests with `labels`, and gives the id by which guests join.
    #[cfg(feature = "cluster")]
    pub fn host(&mut self, labels: HashSet<String>) -> &str {
        self.role = Role::Host(labels);
        &self.id
    }

    /// Fails if this is a guest whose host has finished or given up.
    pub fn check_wanted(&self) -> Result<()> {
        ensure!(
            !matches!(self.role, Role::Guest(_)) || self.marker.stat()?.is_some(),
            "this node finds no pending write there; every node must reach the same storage"
        );
        Ok(())
    }

    /// Where the next part goes. `partition` is empty or ends with a slash.
    pub fn next_part(&mut self, partition: &str, extension: &str) -> Result<Location> {
        let label =
            if let Role::Guest(label) = &self.role { format!("{label}.") } else { String::new() };
        let part = self.root.join(&format!(
            "{partition}part-{}-{label}{:06}.{extension}",
            self.id,
            self.parts.len()
        ))?;
        self.parts.push(part.clone());
        Ok(part)
    }

    pub fn commit(mut self) -> Result<()> {
        ensure!(
            self.marker.stat()?.is_some(),
            "another write replaced the directory while this one ran"
        );
        self.remove_unaccepted()?;
        // From here on the old data may be gone, so a failure leaves the write pending.
        self.past_return = true;
        self.remove(&self.obsolete)?;
        self.remove_marker()
    }

    fn remove_marker(&self) -> Result<()> {
        if !matches!(self.role, Role::Guest(_)) {
            self.remove(std::slice::from_ref(&self.marker))?;
        }
        // A guest that was thought lost may have published just before the marker went.
        self.remove_unaccepted()
    }

    fn remove_unaccepted(&self) -> Result<()> {
        let Role::Host(accepted) = &self.role else { return Ok(()) };
        let prefix = format!("part-{}-", self.id);
        let is_unaccepted = |part: &Location| {
            let labelled =
                part.file_name().strip_prefix(&prefix).and_then(|rest| rest.split_once('.'));
            labelled.is_some_and(|(label, rest)| rest.contains('.') && !accepted.contains(label))
        };
        staged::remove_abandoned(&self.root, usize::MAX);
        let parts = self
            .root
            .list(usize::MAX, is_visible)?
            .into_iter()
            .map(|(_, object)| object.location.clone());
        self.remove(&parts.filter(is_unaccepted).collect::<Vec<_>>())
    }

    /// Deletes files durably, and the directories that this empties.
    fn remove(&self, files: &[Location]) -> Result<()> {
        let mut touched = BTreeMap::new();
        for file in files {
            file.delete()?;
            let mut directory = file.parent();
            while directory.as_str().len() > self.root.as_str().len() + 1
                && directory.remove_if_empty()
            {
                directory = directory.parent();
            }
            touched.insert(directory.to_string(), directory);
        }
        touched.values().try_for_each(Location::sync_directory)
    }
}

impl Drop for DirectoryWrite {
    fn drop(&mut self) {
        if let Role::Host(accepted) = &mut self.role {
            accepted.clear();
        }
        if !self.past_return
            && self.remove(&self.parts).and_then(|()| self.remove_unaccepted()).is_ok()
            && self.remove_marker().is_ok()
            && self.created_root
        {
            self.root.remove_if_empty();
        }
    }
}
