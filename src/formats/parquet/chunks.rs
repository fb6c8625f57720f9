//! Feeding the `parquet` crate from column chunks of any size, a bounded window at a time.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use arrow::buffer::Buffer;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::Result;
use crate::error::invalid;
use crate::store::Source;

/// What the windows of one row group may hold together on an object store.
const REMOTE_BYTES: u64 = 16 << 20;
const LOCAL_WINDOW: u64 = 16 << 10;

/// The same memory, as the type that the `parquet` crate takes.
pub(super) fn shared(buffer: Buffer) -> Bytes {
    struct Owner(Buffer);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    Bytes::from_owner(Owner(buffer))
}

struct Chunk {
    range: Range<u64>,
    window: Mutex<(u64, Bytes)>,
}

#[derive(Clone)]
pub(super) struct Chunks {
    source: Arc<Source>,
    chunks: Arc<[Chunk]>,
    window_bytes: u64,
}

impl Chunks {
    /// Fetches the first window of every chunk together.
    pub fn new(source: Source, mut ranges: Vec<Range<u64>>) -> Result<Self> {
        ranges.sort_by_key(|range| range.start);
        let remote = source.object().location.is_remote();
        let large = ranges.iter().filter(|range| range.end - range.start > 1 << 20).count() as u64;
        let window_bytes =
            if remote { (REMOTE_BYTES / large.max(1)).max(256 << 10) } else { LOCAL_WINDOW };
        let size = source.object().size;
        let first: Vec<_> = ranges
            .iter()
            .map(|range| range.start..range.end.min(range.start + window_bytes).min(size))
            .collect();
        let chunk = |(range, bytes): (Range<u64>, _)| Chunk {
            window: Mutex::new((range.start, shared(bytes))),
            range,
        };
        let chunks = ranges.into_iter().zip(source.read(&first)?).map(chunk).collect();
        Ok(Self { source: source.into(), chunks, window_bytes })
    }

    /// At least `length` bytes from `start` on.
    fn at(&self, start: u64, length: usize) -> Result<Bytes> {
        let index = self.chunks.partition_point(|chunk| chunk.range.start <= start).checked_sub(1);
        let chunk = &self.chunks
            [index.ok_or_else(|| invalid!("a Parquet page lies outside its column"))?];
        let (mut window, end) = (chunk.window.lock(), start.saturating_add(length as u64));
        if start < window.0 || end > window.0 + window.1.len() as u64 {
            // Reading on past a page brings the next page's header with it.
            let ahead = chunk
                .range
                .end
                .min((start + self.window_bytes).max(end.saturating_add(LOCAL_WINDOW)));
            *window =
                (start, shared(self.source.read_one(start..end.max(ahead.min(self.file_size())))?));
        }
        Ok(window.1.slice((start - window.0) as usize..))
    }

    pub fn bytes(&self, start: u64, length: usize) -> Result<Bytes> {
        Ok(self.at(start, length)?.slice(..length))
    }

    pub fn cursor(&self, start: u64) -> Cursor {
        Cursor { chunks: self.clone(), position: start, held: Bytes::new() }
    }

    /// Whether a chunk of this length can be read twice without another request to a store.
    pub fn can_reread(&self, length: u64) -> bool {
        length <= self.window_bytes || !self.source.object().location.is_remote()
    }

    pub fn file_size(&self) -> u64 {
        self.source.object().size
    }
}

pub(super) struct Cursor {
    chunks: Chunks,
    position: u64,
    held: Bytes,
}

impl Read for Cursor {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.held.is_empty() && self.position < self.chunks.file_size() {
            self.held = self.chunks.at(self.position, 1)?;
        }
        let read = (&self.held[..]).read(out)?;
        bytes::Buf::advance(&mut self.held, read);
        self.position += read as u64;
        Ok(read)
    }
}
