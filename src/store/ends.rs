//! The first and last bytes of a file, which say what it is and usually hold its whole footer.

use arrow::buffer::Buffer;

use super::{Object, Source};
use crate::Result;

#[derive(Debug)]
pub(crate) struct Ends {
    pub head: Buffer,
    pub tail: Buffer,
}

impl Ends {
    pub(super) const HEAD_BYTES: u64 = 64;
    pub(super) const REMOTE_TAIL_BYTES: u64 = 256 << 10;

    pub fn read(source: &Source) -> Result<Self> {
        let Object { size, location, probed, .. } = &**source.object();
        if let Some(ends) = probed.lock().take() {
            return Ok(ends);
        }
        let tail = match location.is_remote() {
            true => (size / 4).clamp(32 << 10, Self::REMOTE_TAIL_BYTES),
            false => 8 << 10,
        };
        let mut ends =
            source.read(&[0..Self::HEAD_BYTES.min(*size), size.saturating_sub(tail)..*size])?;
        Ok(Self { head: ends.remove(0), tail: ends.remove(0) })
    }

    /// Makes the tail reach back to `start`.
    pub fn extend_to(&mut self, source: &Source, start: u64) -> Result<()> {
        let more = source.read_one(start..source.object().size - self.tail.len() as u64)?;
        self.tail = [more.as_slice(), &self.tail].concat().into();
        Ok(())
    }
}
