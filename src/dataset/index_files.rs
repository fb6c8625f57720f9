//! Where the vector indexes of a dataset's files may be.

use std::sync::Arc;

use super::names::META;
use crate::store::{Ends, Location, Object};
use crate::{Result, Storage};

/// Ends the name of each file of an index.
pub(crate) const INDEX_SUFFIX: &str = ".index";

#[derive(Clone, Debug)]
pub(crate) struct IndexFiles {
    pub storage: Storage,
    /// The `_hry/` beside a single file, or inside a directory.
    pub folder: Location,
    /// The name of that single file.
    pub only_file: Option<String>,
    /// Whether the dataset is that file, or all of that directory and no part of another.
    pub is_own: bool,
    /// Those that the dataset's listing showed. Listing a store only for these takes a request.
    pub listed: Option<Vec<Arc<Object>>>,
}

impl IndexFiles {
    pub fn beside(storage: &Storage, file: &Location) -> Result<Self> {
        let folder = file.parent().join(META)?;
        let only_file = Some(file.file_name().to_owned());
        let mut files =
            Self { storage: storage.clone(), folder, only_file, is_own: true, listed: None };
        if !file.is_remote() {
            files.listed = Some(files.list().unwrap_or_default());
        }
        Ok(files)
    }

    pub fn within(
        storage: &Storage,
        root: &Location,
        listed: Option<Vec<Arc<Object>>>,
    ) -> Result<Self> {
        Ok(Self {
            storage: storage.clone(),
            folder: root.join(META)?,
            only_file: None,
            is_own: true,
            listed,
        })
    }

    /// Those that are in the folder now.
    pub fn list(&self) -> Result<Vec<Arc<Object>>> {
        let found = self.folder.list(|name| name.ends_with(INDEX_SUFFIX))?;
        Ok(found.into_iter().map(|(_, object)| object).collect())
    }

    pub fn may_exist(&self) -> bool {
        self.listed.as_ref().is_none_or(|listed| !listed.is_empty())
    }
}

/// Enough of the end of an index file to hold its footer, which has the centroids.
pub(crate) fn index_tail_bytes(object: &Object) -> u64 {
    (96 << 10) + (object.size as f64 * 2400.0).sqrt() as u64
}

/// Reads the footer of a remote index while its dataset is being opened.
pub(super) fn read_ahead(storage: &Storage, object: &Arc<Object>) {
    if !storage.has_cached(&object.location) {
        Ends::read_ahead(object, index_tail_bytes(object));
    }
}
