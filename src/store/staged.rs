//! Output that appears whole or not at all: written to a local file, then renamed or uploaded.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use tempfile::TempPath;

use super::Location;
use super::location::Place;
use crate::error::ensure;
use crate::{Error, Progress, Result};

/// Ends the hidden name of a local file that is being written.
pub(super) const SUFFIX: &str = ".hry-staged";
const WRITE_BACK_BYTES: u64 = 8 << 20;

pub(crate) type StagedWriter = BufWriter<Positioned>;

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
            .suffix(SUFFIX)
            .rand_bytes(12)
            .permissions(PermissionsExt::from_mode(0o666));
        let (file, path) = loop {
            create_directories(&destination.parent())?;
            match builder.tempfile_in(&directory) {
                // Another write removed the directory because it was empty.
                Err(error) if error.kind() == ErrorKind::NotFound && !directory.exists() => {}
                other => break other?.into_parts(),
            }
        };
        // The lock tells later writes that this file is not abandoned.
        file.try_lock().ok();
        Ok(Self { destination, overwrite, file, path: Some(path), progress })
    }

    /// Stages a single file, after checking that it may take its place.
    pub fn replacing(
        destination: Location,
        overwrite: bool,
        sources: &[std::sync::Arc<super::Object>],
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
        let (file, progress) = (self.file.try_clone()?, self.progress.clone());
        let unflushed = self.path.is_some().then_some(position);
        Ok(BufWriter::with_capacity(256 << 10, Positioned { file, position, unflushed, progress }))
    }

    /// Makes the file durable under its name, and returns its size.
    pub fn publish(mut self) -> Result<u64> {
        let size = self.file.metadata()?.len();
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
                remote.upload(self.file, self.overwrite, self.progress)?
            }
            (Place::Pipe, _) => {
                io::copy(&mut self.file, &mut io::stdout().lock())?;
                io::stdout().flush()?;
            }
            _ => ensure!(false, "it cannot be written"),
        }
        Ok(size)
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

    /// What was written, to be read under `name` instead of being published.
    pub fn into_object(self, name: String) -> Result<std::sync::Arc<super::Object>> {
        super::Object::temporary(name, self.file)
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
pub(super) fn remove_abandoned(directory: &Location, depth: usize) {
    let Place::Local(path) = &directory.place else { return };
    for entry in walkdir::WalkDir::new(path).max_depth(depth).into_iter().flatten() {
        // An empty file may be one that is not locked yet.
        if entry.file_name().to_string_lossy().ends_with(SUFFIX)
            && entry.metadata().is_ok_and(|metadata| metadata.len() > 0)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock().is_ok())
        {
            fs::remove_file(entry.path()).ok();
        }
    }
}

/// Writes at a position of its own, and keeps the disk busy so that the final sync is short.
pub(crate) struct Positioned {
    file: File,
    position: u64,
    /// The first byte not yet sent to the disk, if the file is to be synced.
    unflushed: Option<u64>,
    progress: Progress,
}

impl Write for Positioned {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.progress.check()?;
        let written = self
            .file
            .write_at(&bytes[..bytes.len().min(WRITE_BACK_BYTES as usize)], self.position)?;
        self.position += written as u64;
        // Whole steps keep a page that is still being filled from going out twice.
        let end = self.position - self.position % WRITE_BACK_BYTES;
        if let Some(start) = self.unflushed.filter(|&start| start < end) {
            start_write_back(&self.file, start, end - start);
            self.unflushed = Some(end);
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Seek for Positioned {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = super::seek_target(to, self.position, || Ok(self.file.metadata()?.len()))?;
        Ok(self.position)
    }
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "no safe wrapper starts write-back without waiting for it")]
fn start_write_back(file: &File, start: u64, length: u64) {
    use std::os::fd::AsRawFd;
    // SAFETY: the call takes only integers, and `file` keeps the descriptor open. It is a hint,
    // and the final sync reports any failure.
    unsafe {
        libc::sync_file_range(
            file.as_raw_fd(),
            start as _,
            length as _,
            libc::SYNC_FILE_RANGE_WRITE,
        )
    };
}

#[cfg(not(target_os = "linux"))]
fn start_write_back(_: &File, _: u64, _: u64) {}
