//! What a write starts from.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;

use super::file_fragment::RowSource;
use super::files::{OpenFiles, only_format, with_formats};
use super::head::Head;
use super::listing::{ListedFile, Listing, Owner, list_directory};
use super::selector::Selector;
use super::snapshot::Settings;
use crate::error::{ensure, invalid};
use crate::runtime::retry::retrying;
use crate::store::Location;
use crate::{Format, Result, Storage};

/// A directory as a write finds it.
#[derive(Debug)]
pub(crate) struct Base {
    pub storage: Storage,
    pub root: Location,
    pub(super) listing: Arc<Listing>,
    pub(super) head: Head,
    /// The data files, of any format.
    pub files: Vec<(ListedFile, Format)>,
}

impl Base {
    pub fn read(storage: &Storage, root: &Location) -> Result<Self> {
        ensure!(
            root.stat()?.is_none(),
            "it is a file, but a directory of parts is to be written there"
        );
        retrying(|| {
            Self::of_listing(
                storage,
                root,
                list_directory(storage, root, &Selector::default())?.into(),
            )
        })
    }

    /// From a listing of `root` that was made before.
    pub fn of_listing(storage: &Storage, root: &Location, listing: Arc<Listing>) -> Result<Self> {
        let head = listing.head.clone().ok_or_else(|| invalid!("it is not a directory"))?;
        let files = with_formats(&listing)?;
        Ok(Self { storage: storage.clone(), root: root.clone(), listing, head, files })
    }

    pub fn settings(&self) -> Option<&Settings> {
        (self.head.number() > 0).then_some(&self.head.snapshot.settings)
    }

    pub fn revision(&self) -> u64 {
        self.head.number()
    }

    /// The format of the table, if there is one. Fails unless the directory can be read.
    pub fn format(&self) -> Result<Option<Format>> {
        self.listing.check()?;
        (!self.files.is_empty()).then(|| only_format(&self.files)).transpose()
    }

    pub fn listed(&self) -> Vec<ListedFile> {
        self.files.iter().map(|(file, _)| file.clone()).collect()
    }

    /// The schema of each file, by its path. Fails unless rows can be added to them.
    pub fn schemas(&self) -> Result<HashMap<String, SchemaRef>> {
        let mut schemas = HashMap::new();
        let mut unknown = Vec::new();
        for (file, _) in &self.files {
            match &file.summary {
                Some(summary) => schemas.extend([(file.path.clone(), Arc::clone(&summary.schema))]),
                None => unknown.push(file.clone()),
            }
        }
        for (path, file) in OpenFiles::of_listed(&self.storage, &unknown)?.files {
            let source = RowSource::of(&file, &[])?;
            ensure!(
                !source.has_shards(),
                "its files are shards of one tensor, whose rows are fixed; convert them to a new directory"
            );
            schemas.insert(path, Arc::clone(source.schema()));
        }
        Ok(schemas)
    }

    /// Whether a commit may remove `file`.
    pub fn can_remove(&self, file: &ListedFile) -> bool {
        file.owner != Owner::OtherDataset && !self.root.has_link_to(&file.path)
    }

    /// Whether we wrote `file` to this directory, and may remove it.
    pub fn owns(&self, file: &ListedFile) -> bool {
        matches!(file.owner, Owner::Snapshot | Owner::Unrecorded) && self.can_remove(file)
    }
}
