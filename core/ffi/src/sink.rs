//! Where a writer's bytes go: to a callback, or to a path that appears only when it is complete.

use std::ffi::c_void;
use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// Takes all `len` bytes and returns 0, or fails with any other number. It must not unwind.
pub type HurrayWriteCallback =
    Option<unsafe extern "C" fn(context: *mut c_void, bytes: *const u8, len: usize) -> i32>;

/// Write a stream, which has no names, index or KV section, instead of a file.
pub const HURRAY_WRITE_STREAM: u32 = 1;
/// Replace a file that is at the path. The new one is then synced first.
pub const HURRAY_WRITE_OVERWRITE: u32 = 2;
/// Make the file durable before `hurray_writer_finish` returns.
pub const HURRAY_WRITE_SYNC: u32 = 4;

pub(crate) enum Sink {
    Callback(unsafe extern "C" fn(*mut c_void, *const u8, usize) -> i32, *mut c_void),
    Staged(Staged),
    /// A pipe or terminal, which is written to and never replaced.
    Device(File),
}

/// A hidden file beside its target. Dropping it removes the hidden name.
pub(crate) struct Staged {
    file: File,
    path: PathBuf,
    target: PathBuf,
    flags: u32,
}

impl Sink {
    pub fn create(target: &Path, mut flags: u32) -> io::Result<Self> {
        let existing = fs::metadata(target).ok();
        match &existing {
            Some(other) if !other.is_file() => {
                return File::options().write(true).open(target).map(Self::Device);
            }
            Some(_) if flags & HURRAY_WRITE_OVERWRITE == 0 => {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            Some(_) => flags |= HURRAY_WRITE_SYNC,
            None => {}
        }
        // The caller may change directory before finishing, and a link must keep pointing at the file.
        let target =
            if existing.is_some() { target.canonicalize() } else { std::path::absolute(target) }?;
        let path = target
            .with_file_name(format!(".{:016x}.hry-staged", RandomState::new().hash_one(&target)));
        let staged = Staged { file: File::create_new(&path)?, path, target, flags };
        // The lock tells `hry` that the file is not abandoned.
        staged.file.try_lock().ok();
        existing.map_or(Ok(()), |old| staged.file.set_permissions(old.permissions()))?;
        Ok(Self::Staged(staged))
    }

    pub fn publish(self) -> io::Result<()> {
        let Self::Staged(Staged { file, path, target, flags }) = &self else { return Ok(()) };
        let is_synced = flags & HURRAY_WRITE_SYNC != 0;
        if is_synced {
            file.sync_all()?;
        }
        // A link never replaces anything. Where there are none, the check has to come first.
        if flags & HURRAY_WRITE_OVERWRITE != 0 || fs::hard_link(path, target).is_err() {
            if flags & HURRAY_WRITE_OVERWRITE == 0 && target.symlink_metadata().is_ok() {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
            fs::rename(path, target)?;
        }
        target
            .parent()
            .filter(|_| is_synced)
            .map_or(Ok(()), |directory| File::open(directory)?.sync_all())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            // SAFETY: the caller keeps the callback and its context valid while the writer lives.
            Self::Callback(write, context) => {
                match unsafe { write(*context, bytes.as_ptr(), bytes.len()) } {
                    0 => Ok(bytes.len()),
                    code => Err(io::Error::other(format!("the write callback returned {code}"))),
                }
            }
            Self::Staged(Staged { file, .. }) | Self::Device(file) => file.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Gathers small writes. Unlike `BufWriter`, it writes nothing when it is dropped, by which time
/// a callback may have failed or lost its context.
pub(crate) struct Gathered {
    pub sink: Sink,
    pub waiting: Vec<u8>,
}

impl Write for Gathered {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const CAPACITY: usize = 64 << 10;
        if self.waiting.len() + bytes.len() > CAPACITY {
            self.flush()?;
        }
        if bytes.len() < CAPACITY { self.waiting.write(bytes) } else { self.sink.write(bytes) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sink.write_all(&self.waiting).map(|()| self.waiting.clear())
    }
}
