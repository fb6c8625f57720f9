//! Where bytes live: local files and object stores.
//!
//! Every call here blocks. Requests to object stores run on a runtime of their own, so callers get
//! concurrency from threads, and computation never delays the network.

mod cache;
mod client;
mod ends;
mod hot_ranges;
mod location;
mod lock;
mod object;
#[cfg(feature = "cluster")]
pub(crate) mod portable;
mod ranges;
mod remote;
mod source;
mod spool;
mod staged;
mod upload;
mod writer;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io::{self, SeekFrom};
use std::sync::Arc;

pub(crate) use ends::Ends;
pub(crate) use hot_ranges::HotRanges;
pub(crate) use location::{Location, refuse_secrets};
pub(crate) use lock::Lock;
pub(crate) use object::Object;
use object_store::ObjectStore;
use parking_lot::Mutex;
pub(crate) use source::{Counters, ReadOptions, Source, SourceReader, Verification};
pub(crate) use spool::{Spool, SpoolSpace};
pub(crate) use staged::{STAGED_SUFFIX, StagedFile, remove_abandoned};
use url::Url;
pub(crate) use writer::StagedWriter;

use crate::Result;

/// Files that are opened at once on an object store.
pub(crate) const REMOTE_OPENS: usize = 64;

type Resolver = dyn Fn(&Url) -> Option<Arc<dyn ObjectStore>> + Send + Sync;

/// Object store clients, and caches of footers and of what searches read. Clones share them.
///
/// Clients take their settings from the environment, then from [`Storage::with_option`].
#[derive(Clone, Default)]
pub struct Storage {
    options: BTreeMap<String, String>,
    resolver: Option<Arc<Resolver>>,
    clients: Arc<Mutex<HashMap<String, Arc<dyn ObjectStore>>>>,
    cache: Arc<Mutex<cache::Cache>>,
    pub(crate) hot_ranges: HotRanges,
    /// What was read from pipes, which cannot be read twice.
    pipes: Arc<Mutex<HashMap<String, Arc<Object>>>>,
}

impl Storage {
    /// A storage whose clients have an `object_store` setting, such as `aws_region`.
    #[must_use]
    pub fn with_option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.insert(key.into().to_lowercase().replace('.', "_"), value.into());
        // The same URL may now mean another server, or be forbidden.
        Self {
            clients: Arc::default(),
            cache: Arc::default(),
            hot_ranges: HotRanges::default(),
            ..self
        }
    }

    /// A storage that asks `resolver` for the store of a URL before it builds a client.
    #[must_use]
    pub fn with_resolver(
        self,
        resolver: impl Fn(&Url) -> Option<Arc<dyn ObjectStore>> + Send + Sync + 'static,
    ) -> Self {
        Self { resolver: Some(Arc::new(resolver)), ..self }
    }

    fn client(&self, base: &Url) -> Result<Arc<dyn ObjectStore>> {
        if let Some(store) = self.resolver.as_ref().and_then(|resolver| resolver(base)) {
            return Ok(store);
        }
        let mut clients = self.clients.lock();
        if !clients.contains_key(base.as_str()) {
            clients.insert(base.to_string(), client::build(base, &self.options)?);
        }
        Ok(Arc::clone(&clients[base.as_str()]))
    }
}

/// Options may be secrets, so they are never shown.
impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Storage").finish_non_exhaustive()
    }
}

fn seek_target(
    to: SeekFrom,
    position: u64,
    size: impl FnOnce() -> io::Result<u64>,
) -> io::Result<u64> {
    let target = match to {
        SeekFrom::Start(target) => Some(target),
        SeekFrom::Current(offset) => position.checked_add_signed(offset),
        SeekFrom::End(offset) => size()?.checked_add_signed(offset),
    };
    target.ok_or(io::ErrorKind::InvalidInput.into())
}
