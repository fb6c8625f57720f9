//! Output that appears whole or not at all: written to a local file, then renamed or uploaded.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;

use tempfile::TempPath;

use super::location::Place;
use super::object::Version;
use super::{Location, Object, StagedWriter};
use crate::error::ensure;
use crate::{Error, Progress, Result};

/// Ends the hidden name of a local file that is being written.
pub(crate) const STAGED_SUFFIX: &str = ".hry-staged";

/// A file on its way to a destination. Dropping it leaves nothing behind.
pub(crate) struct StagedFile {
    destination: Location,
    overwrite: bool,
    file: File,
    /// The name beside a local destination.
    path: Option<TempPath>,
    progress: Progress,
}

impl StagedFile {
    /// `scratch` holds the file if the destination is not local.
    pub fn create(
        destination: Location,
        overwrite: bool,
        scratch: &Path,
        progress: Progress,
    ) -> Result<Self> {
        let Place::Local(directory) = destination.parent().place else {
            return Ok(Self {
                destination,
                overwrite,
                file: tempfile::tempfile_in(scratch)?,
                path: None,
                progress,
            });
        };
        ensure!(!destination.is_directory(), "it is a directory");
        let mut builder = tempfile::Builder::new();
        builder
            .prefix(".")
            .suffix(STAGED_SUFFIX)
            .rand_bytes(12)
            .permissions(PermissionsExt::from_mode(0o666));
        let (file, path) = loop {
            create_directories(&destination.parent())?;
            match builder.tempfile_in(&directory) {
                // Another write removed the directory because it was empty.
                Err(error) if error.kind() == ErrorKind::NotFound && !directory.exists() => {}
                other => {
                    let (file, path) = other?.into_parts();
                    // The lock tells later writes that it is not abandoned. One may have come first.
                    file.lock().ok();
                    if file.metadata()?.nlink() > 0 {
                        break (file, path);
                    }
                }
            }
        };
        Ok(Self { destination, overwrite, file, path: Some(path), progress })
    }

    /// Stages a single file, after checking that it may take its place.
    pub fn replacing(
        destination: Location,
        overwrite: bool,
        sources: &[Arc<Object>],
        scratch: &Path,
        progress: Progress,
    ) -> Result<Self> {
        let existing = destination.stat()?;
        if let Some(existing) = &existing {
            ensure!(
                !sources.iter().any(|source| source.is_same_file(existing)),
                "it is the source of this write"
            );
            if !overwrite {
                return Err(Error::AlreadyExists);
            }
        }
        remove_abandoned(&destination.parent(), 1);
        let staged = Self::create(destination, overwrite, scratch, progress)?;
        // A private file stays private when it is replaced.
        if let (Some(_), Place::Local(path)) = (existing, &staged.destination.place) {
            staged.file.set_permissions(fs::metadata(path)?.permissions())?;
        }
        Ok(staged)
    }

    /// Writes from `position` on. It must be flushed before publishing.
    pub fn writer(&self, position: u64) -> Result<StagedWriter> {
        Ok(StagedWriter::new(
            self.file.try_clone()?,
            position,
            self.path.is_some(),
            self.progress.clone(),
        ))
    }

    pub fn size(&self) -> Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    /// Makes the file durable under its name. Gives the object, if a store's reply describes it.
    pub fn publish(mut self) -> Result<Option<Arc<Object>>> {
        let size = self.size()?;
        match (self.destination.place.clone(), self.path.take()) {
            (Place::Local(target), Some(path)) => {
                self.file.sync_all()?;
                self.progress.check()?;
                let renamed = if self.overwrite {
                    path.persist(target)
                } else {
                    path.persist_noclobber(target)
                };
                renamed.map_err(|failure| match failure.error.kind() {
                    ErrorKind::AlreadyExists => Error::AlreadyExists,
                    _ => failure.error.into(),
                })?;
                self.destination.parent().sync_directory()?;
            }
            (Place::Remote(remote), _) => {
                let e_tag = remote.upload(self.file, self.overwrite, self.progress)?;
                let version =
                    e_tag.map(|tag| Version::Remote { e_tag: Some(tag), size, modified: 0 });
                return Ok(version.map(|version| Object::new(self.destination, version)));
            }
            (Place::Pipe, _) => {
                io::copy(&mut self.file, &mut io::stdout().lock())?;
                io::stdout().flush()?;
            }
            _ => ensure!(false, "it cannot be written"),
        }
        Ok(None)
    }

    /// Publishes a file that is small enough to be in memory.
    pub fn put(
        destination: Location,
        bytes: &[u8],
        overwrite: bool,
    ) -> Result<Option<Arc<Object>>> {
        let scratch = destination.scratch_directory();
        let mut staged = Self::create(destination, overwrite, &scratch, Progress::default())?;
        staged.file.write_all(bytes)?;
        staged.publish()
    }

    /// A file that is only a step on the way to some destination.
    pub fn intermediate(scratch: &Path, progress: Progress) -> Result<Self> {
        let destination = Location::working_directory();
        Ok(Self {
            destination,
            overwrite: false,
            file: tempfile::tempfile_in(scratch)?,
            path: None,
            progress,
        })
    }

    /// What has been written, to be read under `name`.
    pub fn to_object(&self, name: String) -> Result<Arc<Object>> {
        Object::temporary(name, self.file.try_clone()?)
    }
}

fn create_directories(directory: &Location) -> Result<()> {
    let Place::Local(path) = &directory.place else { return Ok(()) };
    let missing: Vec<_> =
        path.ancestors().take_while(|ancestor| *ancestor != "" && !ancestor.exists()).collect();
    fs::create_dir_all(path)?;
    let mut parent = directory.clone();
    for _ in missing {
        parent = parent.parent();
        parent.sync_directory()?;
    }
    Ok(())
}

/// Removes staged files whose writers were killed.
pub(crate) fn remove_abandoned(directory: &Location, depth: usize) {
    let Place::Local(path) = &directory.place else { return };
    for entry in walkdir::WalkDir::new(path).max_depth(depth).into_iter().flatten() {
        if entry.file_name().to_string_lossy().ends_with(STAGED_SUFFIX)
            && let Ok(file) = File::open(entry.path())
            && file.try_lock().is_ok()
        {
            fs::remove_file(entry.path()).ok();
        }
    }
}
