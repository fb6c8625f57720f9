//! The bytes of one column chunk, which refuses a page that claims more than it could hold.
//!
//! The `parquet` crate reads a page's header, asks for its bytes, and allocates the size in the
//! header. It shows the header to nobody, so the start of each is kept as it passes.

use std::io::{self, Read, Take};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use parquet::basic::Compression;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::reader::{ChunkReader, Length};

use super::chunks::{Chunks, Cursor};
use super::thrift;
use crate::Result;
use crate::error::ensure;
use crate::formats::claims::FREE_DECOMPRESSED_BYTES;
use crate::formats::codec::Codec;

/// A header's sizes come first.
const KEPT_HEADER_BYTES: usize = 32;

pub(super) struct StoredPages {
    chunks: Chunks,
    end: u64,
    codec: Option<Codec>,
    /// What the footer says that all the pages decompress to.
    total_bytes: u64,
    last_header: Arc<Mutex<Vec<u8>>>,
}

impl StoredPages {
    pub fn new(chunks: &Chunks, chunk: &ColumnChunkMetaData) -> Self {
        let codec = match chunk.compression() {
            // The crate refuses LZO.
            Compression::UNCOMPRESSED | Compression::LZO => None,
            Compression::SNAPPY => Some(Codec::Snappy),
            Compression::LZ4 | Compression::LZ4_RAW => Some(Codec::Lz4),
            Compression::GZIP(_) => Some(Codec::Gzip),
            Compression::ZSTD(_) => Some(Codec::Zstd),
            Compression::BROTLI(_) => Some(Codec::Brotli),
        };
        let (start, length) = chunk.byte_range();
        Self {
            chunks: chunks.clone(),
            end: start.saturating_add(length),
            codec,
            total_bytes: chunk.uncompressed_size().max(0) as u64,
            last_header: Arc::default(),
        }
    }

    fn check(&self, page: &[u8]) -> Result<()> {
        let Some(codec) = self.codec else { return Ok(()) };
        let claimed = thrift::uncompressed_page_size(&self.last_header.lock())?;
        ensure!(
            claimed <= FREE_DECOMPRESSED_BYTES
                || claimed <= self.total_bytes.min(codec.capacity(page)),
            "a damaged Parquet page of {} bytes claims to hold {claimed}",
            page.len()
        );
        Ok(())
    }
}

impl Length for StoredPages {
    fn len(&self) -> u64 {
        self.end
    }
}

impl ChunkReader for StoredPages {
    type T = HeaderReader;

    fn get_read(&self, start: u64) -> parquet::errors::Result<HeaderReader> {
        let input = self.chunks.cursor(start).take(self.end.saturating_sub(start));
        Ok(HeaderReader { input, kept: Arc::clone(&self.last_header), position: 0 })
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        let page = self.chunks.bytes(start, length)?;
        self.check(&page)?;
        Ok(page)
    }
}

pub(super) struct HeaderReader {
    input: Take<Cursor>,
    kept: Arc<Mutex<Vec<u8>>>,
    position: usize,
}

impl Read for HeaderReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let read = self.input.read(out)?;
        if self.position < KEPT_HEADER_BYTES {
            let mut kept = self.kept.lock();
            // The crate also makes readers that it never uses, so only a read ends the last header.
            kept.truncate(self.position);
            kept.extend_from_slice(&out[..read]);
        }
        self.position += read;
        Ok(read)
    }
}
