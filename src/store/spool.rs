//! Bytes kept for later: in memory up to a shared budget, and in one temporary file beyond it.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::buffer::{Buffer, MutableBuffer};
use parking_lot::Mutex;

use crate::Result;
use crate::error::Context;
use crate::runtime::{Budget, Share};

/// The most that one spool holds in memory, and that is copied at a time.
const PIECE: usize = 4 << 20;

/// The memory budget and temporary file that spools share.
#[derive(Debug)]
pub(crate) struct SpoolSpace {
    directory: PathBuf,
    held: Share,
    /// The file and its length.
    overflow: Mutex<Option<(Arc<File>, u64)>>,
}

impl SpoolSpace {
    pub fn new(directory: PathBuf, budget: &Budget) -> Arc<Self> {
        Arc::new(Self { directory, held: budget.for_spools(), overflow: Mutex::new(None) })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Records that something grew or shrank from `before` to `after` bytes of memory, and says
    /// whether the budget still holds.
    pub fn account(&self, before: usize, after: usize) -> bool {
        self.held.resize(before, after);
        !self.held.is_exceeded()
    }

    fn store(&self, bytes: &[u8]) -> io::Result<(Arc<File>, u64)> {
        let mut overflow = self.overflow.lock();
        let (file, length) = match &mut *overflow {
            Some(open) => open,
            none => none.insert((tempfile::tempfile_in(&self.directory)?.into(), 0)),
        };
        let (file, start) = (Arc::clone(file), *length);
        *length += bytes.len() as u64;
        drop(overflow);
        file.write_all_at(bytes, start)?;
        Ok((file, start))
    }
}

/// A growing sequence of bytes.
#[derive(Debug)]
pub(crate) struct Spool {
    space: Arc<SpoolSpace>,
    file: Option<Arc<File>>,
    /// Where in the spool each stored piece ends, and where in the file it starts.
    pieces: Vec<(u64, u64)>,
    tail: Vec<u8>,
}

impl Spool {
    pub fn new(space: &Arc<SpoolSpace>) -> Self {
        Self { space: Arc::clone(space), file: None, pieces: Vec::new(), tail: Vec::new() }
    }

    fn stored(&self) -> u64 {
        self.pieces.last().map_or(0, |piece| piece.0)
    }

    pub fn len(&self) -> u64 {
        self.stored() + self.tail.len() as u64
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if self.tail.len() + bytes.len() > PIECE {
            self.spill()?;
            if bytes.len() > PIECE {
                return self.store(bytes);
            }
        }
        let before = self.tail.capacity();
        self.tail.extend_from_slice(bytes);
        if before != self.tail.capacity() && !self.space.account(before, self.tail.capacity()) {
            self.spill()?;
        }
        Ok(())
    }

    fn spill(&mut self) -> Result<()> {
        let tail = std::mem::take(&mut self.tail);
        self.space.account(tail.capacity(), 0);
        self.store(&tail)
    }

    fn store(&mut self, bytes: &[u8]) -> Result<()> {
        if !bytes.is_empty() {
            let (file, start) = self.space.store(bytes).in_file(self.space.directory.display())?;
            self.file = Some(file);
            self.pieces.push((self.stored() + bytes.len() as u64, start));
        }
        Ok(())
    }

    pub fn read(&self, range: Range<u64>) -> Result<Buffer> {
        let mut buffer = MutableBuffer::from_len_zeroed((range.end - range.start) as usize);
        let (mut out, mut at) = (buffer.as_slice_mut(), range.start);
        let mut index = self.pieces.partition_point(|piece| piece.0 <= at);
        while let (Some(&(end, start)), Some(file), false) =
            (self.pieces.get(index), &self.file, out.is_empty())
        {
            let begin = index.checked_sub(1).map_or(0, |previous| self.pieces[previous].0);
            let (piece, rest) = out.split_at_mut((end.min(range.end) - at) as usize);
            file.read_exact_at(piece, start + at - begin)?;
            (out, at, index) = (rest, end, index + 1);
        }
        if !out.is_empty() {
            let length = out.len();
            out.copy_from_slice(&self.tail[(at - self.stored()) as usize..][..length]);
        }
        Ok(buffer.into())
    }

    /// The whole content, in pieces whose lengths suit any number type.
    pub fn pieces(&self) -> impl Iterator<Item = Result<Buffer>> + '_ {
        (0..self.len())
            .step_by(PIECE)
            .map(|start| self.read(start..self.len().min(start + PIECE as u64)))
    }

    pub fn copy_to(&self, out: &mut dyn Write) -> Result<()> {
        self.pieces().try_for_each(|piece| Ok(out.write_all(&piece?)?))
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        self.space.account(self.tail.capacity(), 0);
    }
}
