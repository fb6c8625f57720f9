//! Writing a staged file so that its final sync is short, and mapping it afterwards is cheap.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use crate::Progress;

/// Linux caches an aligned write of this size as one huge page, which a scan maps in one fault.
const BLOCK_BYTES: u64 = 2 << 20;
const WRITE_BACK_BYTES: u64 = 8 << 20;

/// Writes whole blocks at a position of its own. It must be flushed.
pub(crate) struct StagedWriter {
    file: File,
    /// Where `waiting` belongs.
    position: u64,
    waiting: Vec<u8>,
    /// The first byte not yet sent to the disk, if the file is to be synced.
    unsent: Option<u64>,
    progress: Progress,
}

impl StagedWriter {
    pub(super) fn new(file: File, position: u64, will_sync: bool, progress: Progress) -> Self {
        Self {
            file,
            position,
            waiting: Vec::new(),
            unsent: will_sync.then_some(position),
            progress,
        }
    }

    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.progress.check()?;
        self.file.write_all_at(bytes, self.position)?;
        self.position += bytes.len() as u64;
        // Whole steps keep a page that is still being filled from going out twice.
        let end = self.position - self.position % WRITE_BACK_BYTES;
        if let Some(start) = self.unsent.filter(|&start| start < end) {
            start_write_back(&self.file, start, end - start);
            self.unsent = Some(end);
        }
        Ok(())
    }
}

impl Write for StagedWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = (BLOCK_BYTES - self.position % BLOCK_BYTES) as usize - self.waiting.len();
        let taken = &bytes[..bytes.len().min(room)];
        if self.waiting.is_empty() && taken.len() == room {
            return self.put(taken).map(|()| room);
        }
        self.waiting.extend_from_slice(taken);
        if taken.len() == room {
            self.flush()?;
        }
        Ok(taken.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let mut waiting = std::mem::take(&mut self.waiting);
        self.put(&waiting)?;
        waiting.clear();
        self.waiting = waiting;
        Ok(())
    }
}

impl Seek for StagedWriter {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.flush()?;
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
