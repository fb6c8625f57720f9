//! How much compressed bytes can hold, found without decompressing them.

const ZSTD_MAGIC: [u8; 4] = [0x28, 0xB5, 0x2F, 0xFD];
const ZSTD_BLOCK_BYTES: u64 = 128 << 10;

#[derive(Clone, Copy)]
pub(super) enum Codec {
    Snappy,
    Lz4,
    Gzip,
    Zstd,
    Brotli,
}

impl Codec {
    /// The most bytes that `compressed` can decompress to.
    pub fn capacity(self, compressed: &[u8]) -> u64 {
        let by_ratio = (compressed.len() as u64).saturating_mul(self.max_ratio());
        match self {
            // Its ratio is too large to say much, so its blocks are counted where they can be.
            Self::Zstd => zstd_capacity(compressed).unwrap_or(by_ratio).min(by_ratio),
            _ => by_ratio,
        }
    }

    /// Each is the longest repeat that the format can express, over the bytes that express it.
    fn max_ratio(self) -> u64 {
        match self {
            Self::Snappy => 22,
            Self::Lz4 => 255,
            Self::Gzip => 1032,
            Self::Zstd => ZSTD_BLOCK_BYTES / 4,
            Self::Brotli => (16 << 20) / 8,
        }
    }
}

/// Adds up the blocks of a series of frames, as RFC 8878 lays them out.
fn zstd_capacity(mut bytes: &[u8]) -> Option<u64> {
    let mut capacity = 0;
    while !bytes.is_empty() {
        bytes = bytes.strip_prefix(&ZSTD_MAGIC)?;
        let flags = usize::from(*bytes.split_off_first()?);
        let single_segment = flags >> 5 & 1;
        let window_bytes = 1 - single_segment;
        let dictionary_id_bytes = [0, 1, 2, 4][flags & 3];
        let content_size_bytes = [single_segment, 2, 4, 8][flags >> 6];
        bytes = bytes.get(window_bytes + dictionary_id_bytes + content_size_bytes..)?;
        loop {
            let header = bytes.split_off(..3)?;
            let header = u32::from_le_bytes([header[0], header[1], header[2], 0]);
            let size = u64::from(header >> 3);
            let (stored, held) = match header >> 1 & 3 {
                0 => (size, size),
                1 => (1, size),
                _ => (size, ZSTD_BLOCK_BYTES),
            };
            bytes = bytes.get(stored as usize..)?;
            capacity += held;
            let is_last = header & 1 == 1;
            if is_last {
                break;
            }
        }
        let checksum_bytes = 4 * (flags >> 2 & 1);
        bytes = bytes.get(checksum_bytes..)?;
    }
    Some(capacity)
}
