//! The files of one format that a path names, with their footers read.

use std::sync::Arc;

use crate::error::{Context, invalid};
use crate::formats::{OpenFile, safetensors};
use crate::runtime::pipeline::{cores, map_in_order, without_panic};
use crate::store::{Object, REMOTE_OPENS};
use crate::{Error, Format, Result, Storage};

/// How many files like `first` to open at once.
pub(crate) fn opening_threads(first: Option<&Arc<Object>>) -> usize {
    if first.is_some_and(|object| object.location.is_remote()) { REMOTE_OPENS } else { cores() }
}

/// The files that a path names, in natural order.
#[derive(Debug)]
pub(crate) struct OpenFiles {
    /// Each with its path below the directory or the fixed part of the glob.
    pub files: Vec<(String, Arc<OpenFile>)>,
    pub is_file: bool,
}

impl OpenFiles {
    /// Opens the files of one format: the first of `preferred` that is there, or else the only one.
    pub fn open(storage: &Storage, path: &str, preferred: &[Format]) -> Result<Self> {
        let listing = storage.list(path)?;
        let threads = opening_threads(listing.files.first().map(|file| &file.1));
        let (mut files, mut is_file) = (listing.files, listing.is_file);
        if is_file && path.ends_with(safetensors::INDEX_SUFFIX) {
            (files, is_file) = (safetensors::shards(&files[0].1).in_file(path)?, false);
        } else if !is_file {
            let formats =
                map_in_order(files.clone(), threads, |(_, object)| Format::of_listed(object))?;
            let family = |format: Format| if format.is_hurray() { Format::Hurray } else { format };
            let mut found: Vec<_> = files
                .into_iter()
                .zip(formats)
                .filter_map(|(file, format)| Some((file, family(format?))))
                .collect();
            if let Some(wanted) =
                preferred.iter().find(|wanted| found.iter().any(|(_, format)| format == *wanted))
            {
                found.retain(|(_, format)| format == wanted);
            }
            let check = || {
                found.first().ok_or(Error::NoFiles)?;
                if let Some(((other, _), _)) =
                    found.iter().find(|(_, format)| *format != found[0].1)
                {
                    return Err(invalid!(
                        "it mixes formats, as in {} and {other}; pick one with a glob",
                        found[0].0.0
                    ));
                }
                Ok(())
            };
            check().in_file(path)?;
            files = found.into_iter().map(|(file, _)| file).collect();
        }
        Self::of_objects(storage, files, is_file)
    }

    /// Opens files that were listed before.
    pub fn of_objects(
        storage: &Storage,
        files: Vec<(String, Arc<Object>)>,
        is_file: bool,
    ) -> Result<Self> {
        let (storage, threads) =
            (storage.clone(), opening_threads(files.first().map(|file| &file.1)));
        let files = map_in_order(files, threads, move |(relative, object)| {
            let file = storage
                .cached(object, || without_panic(|| OpenFile::open(object)))
                .in_file(&object.location)?;
            Ok((relative.clone(), file))
        })?;
        Ok(Self { files, is_file })
    }

    /// One file that has no path.
    pub fn of_object(object: &Arc<Object>) -> Result<Self> {
        Ok(Self { files: vec![(String::new(), OpenFile::open(object)?.0.into())], is_file: true })
    }

    pub fn objects(&self) -> Vec<Arc<Object>> {
        self.files.iter().map(|(_, file)| Arc::clone(&file.object)).collect()
    }
}
