//! What a directory's `_hry/` holds at one moment.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::index_files::INDEX_SUFFIX;
use super::names::META;
use super::snapshot::{Settings, Snapshot, loose_tombstone, tombstone};
use crate::error::{Context, ensure};
use crate::runtime::pipeline::without_panic;
use crate::runtime::retry::retrying;
use crate::store::{Location, Object, ReadOptions, Source};
use crate::{Error, Result, Storage};

/// A moment by two clocks, since one can be set back and the other stands still during sleep.
#[derive(Clone, Copy, Debug)]
pub(super) struct Moment(Instant, SystemTime);

impl Moment {
    pub fn now() -> Self {
        Self(Instant::now(), SystemTime::now())
    }

    pub fn elapsed(self) -> Duration {
        self.0.elapsed().max(self.1.elapsed().unwrap_or_default())
    }
}

#[derive(Clone, Debug)]
pub(super) struct Head {
    /// The latest snapshot, or an empty one with the number 0.
    pub snapshot: Arc<Snapshot>,
    /// The ids of the parts that snapshots decide about. Writes that race to make the first
    /// snapshot each bring their own.
    pub ids: Vec<String>,
    /// Every snapshot that was listed, by ascending number.
    pub stored: Vec<(u64, Arc<Object>)>,
    /// The writes that have a lock file.
    pub locks: Vec<String>,
    /// The writes that have yet to remove files without the id.
    pub removing: Vec<String>,
    pub indexes: Vec<Arc<Object>>,
    /// When the listing began.
    pub listed_at: Moment,
}

pub(super) fn snapshot_path(number: u64) -> String {
    format!("{META}/{number:020}.json")
}

pub(super) fn id_path(dataset: &str) -> String {
    format!("{META}/{dataset}.id")
}

pub(super) fn lock_path(write: &str) -> String {
    format!("{META}/{write}.lock")
}

pub(super) fn removing_path(write: &str) -> String {
    format!("{META}/{write}.removing")
}

impl Head {
    pub fn read(storage: &Storage, root: &Location) -> Result<Self> {
        retrying(|| {
            let listed_at = Moment::now();
            let files = root.join(META)?.list(|path| !path.contains('/'))?;
            Self::of_files(storage, &files, listed_at)
        })
    }

    /// `files` are those in `_hry/`, by their names.
    pub fn of_files(
        storage: &Storage,
        files: &[(String, Arc<Object>)],
        listed_at: Moment,
    ) -> Result<Self> {
        let stems = |suffix| {
            files
                .iter()
                .filter_map(move |(name, object)| Some((name.strip_suffix(suffix)?, object)))
        };
        let mut stored: Vec<(u64, _)> = stems(".json")
            .filter_map(|(number, object)| Some((number.parse().ok()?, Arc::clone(object))))
            .collect();
        stored.sort_by_key(|(number, _)| *number);
        let mut ids: Vec<_> = stems(".id").map(|(id, _)| id.to_owned()).collect();
        let mut snapshot = Arc::default();
        if let Some((number, object)) = stored.last() {
            let read = || without_panic(|| read_snapshot(object, *number));
            snapshot = storage.cached(object, read).in_file(&object.location)?;
            ids.push(snapshot.dataset.clone());
        }
        let locks = stems(".lock").map(|(write, _)| write.to_owned()).collect();
        let removing = stems(".removing").map(|(write, _)| write.to_owned()).collect();
        let indexes = stems(INDEX_SUFFIX).map(|(_, object)| Arc::clone(object)).collect();
        Ok(Self { snapshot, ids, stored, locks, removing, indexes, listed_at })
    }

    pub fn number(&self) -> u64 {
        self.snapshot.number()
    }

    /// Whether a commit has replaced this file, which has no id.
    pub fn has_replaced(&self, path: &str, object: &Object) -> bool {
        let Snapshot { removed, removing, .. } = &*self.snapshot;
        let mut unfinished = self.removing.iter().filter_map(|write| removing.get(write));
        !removed.is_empty()
            && (removed.contains(&tombstone(path, object))
                || unfinished.any(|files| files.contains(&loose_tombstone(path, object))))
    }

    pub fn has_id(&self, id: Option<&str>) -> bool {
        id.is_some_and(|id| self.ids.iter().any(|own| own == id))
    }
}

/// Also gives its size in memory.
fn read_snapshot(object: &Arc<Object>, number: u64) -> Result<(Snapshot, usize)> {
    // A later commit has emptied it, and the listing missed that commit.
    if object.size == 0 {
        return Err(Error::Removed);
    }
    let source = Source::open(object, &ReadOptions::default());
    let json = match source.and_then(|source| source.read_one(0..object.size)) {
        Err(_) if !object.is_current()? => return Err(Error::Removed),
        json => json?,
    };
    let snapshot = Snapshot::decode(&json)?;
    ensure!(snapshot.number() == number, "it is the snapshot numbered {}", snapshot.number());
    Ok((snapshot, 2 * json.len()))
}

/// The settings of the dataset that `file` would lie in, directly or in a partition.
pub(crate) fn settings_around(storage: &Storage, file: &Location) -> Option<Settings> {
    let mut directory = file.parent();
    loop {
        let head = Head::read(storage, &directory).ok()?;
        if head.number() > 0 {
            return Some(head.snapshot.settings.clone());
        }
        (directory, _) = directory.step_up().filter(|(_, name)| name.contains('='))?;
    }
}
