//! Parsed footers, kept by file version within a size bound.

use std::any::Any;
use std::sync::Arc;

use lru::LruCache;

use super::object::Version;
use super::{Location, Object, Storage};
use crate::Result;

const CACHE_BYTES: usize = 128 << 20;

impl Storage {
    /// Whether some version of the file is in the cache.
    pub(crate) fn has_cached(&self, location: &Location) -> bool {
        self.cache.lock().entries.contains(location.as_str())
    }

    /// What `parse` makes of this version of `object`. It gives the value and its size in memory.
    pub(crate) fn cached<T: Any + Send + Sync>(
        &self,
        object: &Object,
        parse: impl FnOnce() -> Result<(T, usize)>,
    ) -> Result<Arc<T>> {
        let key = object.location.to_string();
        let hit = self
            .cache
            .lock()
            .entries
            .get(&key)
            .filter(|entry| entry.version == object.version)
            .cloned();
        if let Some(value) = hit.and_then(|entry| entry.value.downcast().ok()) {
            return Ok(value);
        }
        let (value, bytes) = parse()?;
        let value = Arc::new(value);
        let entry = CacheEntry {
            version: object.version.clone(),
            bytes: bytes + 1024,
            value: value.clone(),
        };
        self.cache.lock().insert(key, entry);
        Ok(value)
    }
}

#[derive(Clone)]
struct CacheEntry {
    version: Version,
    bytes: usize,
    value: Arc<dyn Any + Send + Sync>,
}

pub(super) struct Cache {
    entries: LruCache<String, CacheEntry>,
    bytes: usize,
}

impl Default for Cache {
    fn default() -> Self {
        Self { entries: LruCache::unbounded(), bytes: 0 }
    }
}

impl Cache {
    fn insert(&mut self, key: String, entry: CacheEntry) {
        self.bytes += entry.bytes;
        self.bytes -= self.entries.put(key, entry).map_or(0, |old| old.bytes);
        while self.bytes > CACHE_BYTES
            && let Some((_, old)) = self.entries.pop_lru()
        {
            self.bytes -= old.bytes;
        }
    }
}
