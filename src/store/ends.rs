//! The first and last bytes of a file, which say what it is and usually hold its whole footer.

use std::sync::Arc;

use arrow::buffer::Buffer;

use super::{Object, ReadOptions, Source};
use crate::Result;

#[derive(Debug)]
pub(crate) struct Ends {
    pub head: Buffer,
    pub tail: Buffer,
}

impl Ends {
    pub(super) const HEAD_BYTES: u64 = 64;
    pub(super) const REMOTE_TAIL_BYTES: u64 = 256 << 10;
    /// The footer of a part of 1 GiB, which is mostly checksums.
    const LONG_TAIL_BYTES: u64 = 384 << 10;

    pub fn read(source: &Source) -> Result<Self> {
        let Object { size, location, probed, .. } = &**source.object();
        if let Some(ends) = probed.lock().take() {
            return Ok(ends);
        }
        let tail = match location.is_remote() {
            true => (size / 4)
                .clamp(32 << 10, Self::REMOTE_TAIL_BYTES)
                .max(Self::LONG_TAIL_BYTES.min(size / 2048)),
            false => 8 << 10,
        };
        Self::with_tail(source, tail)
    }

    fn with_tail(source: &Source, tail: u64) -> Result<Self> {
        let size = &source.object().size;
        let mut ends =
            source.read(&[0..Self::HEAD_BYTES.min(*size), size.saturating_sub(tail)..*size])?;
        Ok(Self { head: ends.remove(0), tail: ends.remove(0) })
    }

    /// Reads the ends of a remote file for whoever opens it next. A failure will show there.
    pub fn read_ahead(object: &Arc<Object>, tail: u64) {
        let source = Source::open(object, &ReadOptions::default());
        *object.probed.lock() = source.and_then(|source| Self::with_tail(&source, tail)).ok();
    }

    /// [`Self::read`], for a file whose footer takes about `tail` bytes.
    pub fn read_long(source: &Source, tail: u64) -> Result<Self> {
        let probed = source.object().probed.lock().take();
        probed.map_or_else(|| Self::with_tail(source, tail), Ok)
    }

    /// Makes the tail reach back to `start`.
    pub fn extend_to(&mut self, source: &Source, start: u64) -> Result<()> {
        let more = source.read_one(start..source.object().size - self.tail.len() as u64)?;
        self.tail = [more.as_slice(), &self.tail].concat().into();
        Ok(())
    }
}
