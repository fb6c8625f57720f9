//! The files of one format that a path names, before and after their footers are read.

use std::sync::Arc;

use super::listing::{ListedFile, Listing, Owner, list};
use crate::error::{Context, invalid};
use crate::formats::{OpenFile, safetensors};
use crate::runtime::pipeline::{map_in_order, without_panic};
use crate::runtime::retry::retrying;
use crate::runtime::workers::cores;
use crate::store::{Object, REMOTE_OPENS};
use crate::{Error, Format, Result, Storage};

/// How many files like `first` to open at once.
pub(super) fn opening_threads(first: Option<&Arc<Object>>) -> usize {
    if first.is_some_and(|object| object.location.is_remote()) { REMOTE_OPENS } else { cores() }
}

/// The files of a listing that hold data, each with its format.
pub(super) fn with_formats(listing: &Listing) -> Result<Vec<(ListedFile, Format)>> {
    let unnamed =
        listing.files.iter().filter(|file| Format::of_extension(&file.object.location).is_none());
    let unnamed: Vec<_> = unnamed.map(|file| Arc::clone(&file.object)).collect();
    let threads = opening_threads(unnamed.first());
    let mut by_content = map_in_order(unnamed, threads, Format::of_listed)?.into_iter();
    let with_format = |file: &ListedFile| {
        let format =
            Format::of_extension(&file.object.location).or_else(|| by_content.next()?)?;
        Some((file.clone(), format))
    };
    Ok(listing.files.iter().filter_map(with_format).collect())
}

/// The files of one format that a path names.
#[derive(Debug)]
pub(crate) struct DataFiles {
    pub listing: Arc<Listing>,
    pub files: Vec<ListedFile>,
    /// That of the first file, unless one was named outright.
    pub format: Option<Format>,
    pub is_file: bool,
}

impl DataFiles {
    /// Picks the first of `preferred` that is there, or else the only format.
    pub fn list(storage: &Storage, path: &str, preferred: &[Format]) -> Result<Self> {
        let listing = Arc::new(list(storage, path)?);
        if listing.is_file && path.ends_with(safetensors::INDEX_SUFFIX) {
            let shards = safetensors::shards(&listing.files[0].object).in_file(path)?;
            let listed =
                |(path, object)| ListedFile { path, object, owner: Owner::Foreign, summary: None };
            let files = shards.into_iter().map(listed).collect();
            return Ok(Self { listing, files, format: Some(Format::Safetensors), is_file: false });
        }
        if listing.is_file {
            return Ok(Self { files: listing.files.clone(), listing, format: None, is_file: true });
        }
        let mut found = with_formats(&listing)?;
        let is_there =
            |wanted: &&Format| found.iter().any(|(_, format)| format.family() == wanted.family());
        if let Some(wanted) = preferred.iter().find(is_there) {
            found.retain(|(_, format)| format.family() == wanted.family());
        }
        let format = Some(only_format(&found).in_file(path)?);
        let files = found.into_iter().map(|(file, _)| file).collect();
        Ok(Self { listing, files, format, is_file: false })
    }

    /// Those of a declared table that has none yet.
    pub fn none() -> Self {
        Self { listing: Arc::default(), files: Vec::new(), format: None, is_file: false }
    }

    pub fn open(&self, storage: &Storage) -> Result<OpenFiles> {
        let files = OpenFiles::of_listed(storage, &self.files)?;
        Ok(OpenFiles { is_file: self.is_file, revision: self.listing.revision, ..files })
    }
}

pub(super) fn only_format(files: &[(ListedFile, Format)]) -> Result<Format> {
    let (first, format) = files.first().ok_or(Error::NoFiles)?;
    match files.iter().find(|(_, other)| other.family() != format.family()) {
        Some((other, _)) => Err(invalid!(
            "it mixes formats, as in {} and {}; pick one with a glob",
            first.path,
            other.path
        )),
        None => Ok(*format),
    }
}

/// Files whose footers have been read.
#[derive(Debug)]
pub(crate) struct OpenFiles {
    /// Each with its path below the directory or the fixed part of the glob.
    pub files: Vec<(String, Arc<OpenFile>)>,
    pub is_file: bool,
    /// See [`Listing::revision`].
    pub revision: u64,
}

impl OpenFiles {
    /// Lists and opens the files that [`DataFiles::list`] picks.
    pub fn open(storage: &Storage, path: &str, preferred: &[Format]) -> Result<Self> {
        retrying(|| DataFiles::list(storage, path, preferred)?.open(storage))
    }

    pub fn of_listed(storage: &Storage, files: &[ListedFile]) -> Result<Self> {
        let objects = files.iter().map(|file| (file.path.clone(), Arc::clone(&file.object)));
        Self::of_objects(storage, objects.collect(), false)
    }

    /// Opens files that were listed before.
    pub fn of_objects(
        storage: &Storage,
        files: Vec<(String, Arc<Object>)>,
        is_file: bool,
    ) -> Result<Self> {
        let storage = storage.clone();
        let threads = opening_threads(files.first().map(|file| &file.1));
        let files = map_in_order(files, threads, move |(relative, object)| {
            let file = storage.cached(object, || without_panic(|| OpenFile::open(object)));
            Ok((relative.clone(), file.in_file(&object.location)?))
        })?;
        Ok(Self { files, is_file, revision: 0 })
    }

    /// One file that has no path.
    pub fn of_file(file: Arc<OpenFile>) -> Self {
        Self { files: vec![(String::new(), file)], is_file: true, revision: 0 }
    }

    pub fn of_object(object: &Arc<Object>) -> Result<Self> {
        Ok(Self::of_file(OpenFile::open(object)?.0.into()))
    }

    pub fn objects(&self) -> Vec<Arc<Object>> {
        self.files.iter().map(|(_, file)| Arc::clone(&file.object)).collect()
    }
}
