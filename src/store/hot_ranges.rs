//! Ranges of remote files that searches read again and again, kept within a size bound.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use arrow::buffer::Buffer;
use lru::LruCache;
use parking_lot::Mutex;

use super::Object;

const HOT_BYTES: usize = 256 << 20;
/// What an entry takes besides its bytes.
const ENTRY_BYTES: usize = 128;
/// Kept ranges overlap only where they were widened to whole checksum blocks.
const OVERLAPPING_RANGES: usize = 4;

/// A file's location and version.
type Key = Arc<str>;

/// Clones share their ranges.
#[derive(Clone)]
pub(crate) struct HotRanges(Arc<Mutex<Ranges>>);

struct Ranges {
    /// By file, and by the start of each.
    files: HashMap<Key, BTreeMap<u64, Buffer>>,
    recent: LruCache<(Key, u64), ()>,
    bytes: usize,
}

impl Default for HotRanges {
    fn default() -> Self {
        let ranges = Ranges { files: HashMap::new(), recent: LruCache::unbounded(), bytes: 0 };
        Self(Arc::new(Mutex::new(ranges)))
    }
}

impl std::fmt::Debug for HotRanges {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("HotRanges").finish_non_exhaustive()
    }
}

fn key_of(object: &Object) -> Key {
    format!("{} {}", object.fingerprint(), object.location).into()
}

impl HotRanges {
    /// Those of `wanted` that are kept.
    pub(super) fn get(&self, object: &Object, wanted: &[Range<u64>]) -> Vec<Option<Buffer>> {
        let key = key_of(object);
        let Ranges { files, recent, .. } = &mut *self.0.lock();
        let find = |range: &Range<u64>| {
            let mut before = files.get(&key)?.range(..=range.start).rev().take(OVERLAPPING_RANGES);
            let (&start, bytes) =
                before.find(|(start, bytes)| *start + bytes.len() as u64 >= range.end)?;
            recent.promote(&(Arc::clone(&key), start));
            Some(bytes.slice_with_length(
                (range.start - start) as usize,
                (range.end - range.start) as usize,
            ))
        };
        wanted.iter().map(find).collect()
    }

    pub(super) fn insert(&self, object: &Object, read: impl Iterator<Item = (u64, Buffer)>) {
        let key = key_of(object);
        let Ranges { files, recent, bytes } = &mut *self.0.lock();
        let size = |buffer: &Buffer| buffer.len() + ENTRY_BYTES;
        for (start, buffer) in read.filter(|(_, buffer)| buffer.len() <= HOT_BYTES / 4) {
            *bytes += size(&buffer);
            let replaced = files.entry(Arc::clone(&key)).or_default().insert(start, buffer);
            *bytes -= replaced.as_ref().map_or(0, size);
            recent.put((Arc::clone(&key), start), ());
        }
        while *bytes > HOT_BYTES
            && let Some(((file, start), ())) = recent.pop_lru()
            && let Some(ranges) = files.get_mut(&file)
        {
            *bytes -= ranges.remove(&start).as_ref().map_or(0, size);
            if ranges.is_empty() {
                files.remove(&file);
            }
        }
    }
}
