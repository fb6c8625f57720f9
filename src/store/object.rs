//! One version of one file.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use object_store::ObjectMeta;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::location::Place;
use super::{Ends, Location};
use crate::Result;

/// What tells one version of a file from another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Version {
    Local { file: (u64, u64), size: u64, times: [i64; 4] },
    Remote { e_tag: Option<String>, size: u64, modified: i64 },
}

impl Version {
    fn local(of: &Metadata) -> Self {
        let times = [of.mtime(), of.mtime_nsec(), of.ctime(), of.ctime_nsec()];
        Self::Local { file: (of.dev(), of.ino()), size: of.len(), times }
    }

    /// Whether `file` holds this version's bytes. Being renamed or unlinked does not change them.
    pub fn describes(&self, file: &File) -> Result<bool> {
        Ok(match (self, Self::local(&file.metadata()?)) {
            (
                Self::Local { file, size, times },
                Self::Local { file: now, size: length, times: at },
            ) => (*file, *size, &times[..2]) == (now, length, &at[..2]),
            _ => false,
        })
    }
}

/// One version of a file that exists.
#[derive(Debug)]
pub(crate) struct Object {
    pub location: Location,
    pub size: u64,
    pub(super) version: Version,
    /// When an object store says that it was written, in milliseconds.
    pub uploaded_at: i64,
    /// Mapping a large file again for each query would fault in its pages again.
    pub(super) mapping: OnceLock<Bytes>,
    /// The ETag that every reply must have. If a listing gave none, it is that of the first reply.
    pub(super) e_tag: OnceLock<String>,
    /// What the requests that found the object have read, until it is opened.
    pub(super) probed: Mutex<Option<Ends>>,
}

impl Object {
    pub(super) fn new(location: Location, version: Version) -> Arc<Self> {
        Self::with_time(location, version, 0)
    }

    fn with_time(location: Location, version: Version, uploaded_at: i64) -> Arc<Self> {
        let (Version::Local { size, .. } | Version::Remote { size, .. }) = version;
        let e_tag = match &version {
            Version::Remote { e_tag: Some(tag), .. } => tag.clone().into(),
            _ => OnceLock::new(),
        };
        Arc::new(Self {
            location,
            size,
            version,
            uploaded_at,
            e_tag,
            mapping: OnceLock::new(),
            probed: Mutex::default(),
        })
    }

    pub(super) fn local(location: Location, metadata: &Metadata) -> Arc<Self> {
        Self::new(location, Version::local(metadata))
    }

    pub(super) fn remote(
        location: Location,
        ObjectMeta { size, e_tag, last_modified, .. }: ObjectMeta,
    ) -> Arc<Self> {
        let modified = if e_tag.is_some() { 0 } else { last_modified.timestamp() };
        let version = Version::Remote { e_tag, size, modified };
        Self::with_time(location, version, last_modified.timestamp_millis())
    }

    /// An unlinked file that stands in for `name`.
    pub fn temporary(name: String, file: File) -> Result<Arc<Self>> {
        let metadata = file.metadata()?;
        Ok(Self::local(Location { name, place: Place::Temporary(file.into()) }, &metadata))
    }

    /// Differs for a file that is put in this one's place, even with the same bytes.
    pub fn stamp(&self) -> String {
        match &self.version {
            Version::Local { size, times, .. } => format!("{size} {times:?}"),
            Version::Remote { size, .. } => format!("{size} {}", self.uploaded_at),
        }
    }

    /// Differs for any other version or copy of the file.
    pub fn fingerprint(&self) -> String {
        match &self.version {
            Version::Local { file, size, times } => format!("{file:?} {size} {times:?}"),
            Version::Remote { e_tag: Some(tag), size, .. } => {
                format!("{} {size}", tag.trim_matches('"'))
            }
            Version::Remote { size, modified, .. } => format!("{modified} {size}"),
        }
    }

    /// Whether its location still holds this version.
    pub fn is_current(&self) -> Result<bool> {
        let Some(now) = self.location.stat()? else { return Ok(false) };
        Ok(match self.version {
            // Some stores give an ETag for one object, but none in a listing.
            Version::Remote { e_tag: None, size, modified } => {
                (size, modified) == (now.size, now.uploaded_at / 1000)
            }
            _ => now.version == self.version,
        })
    }

    /// Whether both are the same file, under whatever names.
    pub fn is_same_file(&self, other: &Self) -> bool {
        match (&self.version, &other.version) {
            (Version::Local { file, .. }, Version::Local { file: other, .. }) => file == other,
            _ => self.location.identity() == other.location.identity(),
        }
    }
}
