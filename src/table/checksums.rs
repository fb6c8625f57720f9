//! The checksums of a file's data, and which of them this process has checked.
//!
//! A block is checked the first time that any of its bytes are read. The record of that lives with
//! the cached footer, so it ends when the file changes.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hry_core::crc32c;

use crate::Result;
use crate::error::ensure;

/// Reading one row reads its whole block, so blocks are as small as a short manifest allows.
const BLOCKS_PER_FILE: u64 = 16 << 10;
const MIN_BLOCK_BYTES: u64 = 1 << 10;
const MAX_BLOCK_BYTES: u64 = 16 << 10;

/// The size of the blocks of a file that holds `data_bytes`.
pub(super) fn block_bytes_for(data_bytes: u64) -> u64 {
    (data_bytes / BLOCKS_PER_FILE).next_power_of_two().clamp(MIN_BLOCK_BYTES, MAX_BLOCK_BYTES)
}

/// A checksum for each block of each buffer, in write order.
#[derive(Debug, Default)]
pub(super) struct Checksums {
    pub block_bytes: u64,
    pub values: Vec<u32>,
}

/// Consecutive blocks of one buffer.
#[derive(Debug)]
pub(super) struct Blocks {
    /// Their numbers among all blocks of the file.
    pub numbers: Range<usize>,
    /// Where they lie in the file.
    pub bytes: Range<u64>,
}

impl Checksums {
    pub fn block_count(&self, buffer: &Range<u64>) -> usize {
        (buffer.end - buffer.start).div_ceil(self.block_bytes) as usize
    }

    /// The numbers of the blocks that hold `range` of a buffer whose first block is `first`.
    pub fn numbers(&self, first: usize, range: &Range<u64>) -> Range<usize> {
        let start = range.start / self.block_bytes;
        first + start as usize..first + range.end.div_ceil(self.block_bytes) as usize
    }

    /// The blocks that hold `range` of the file. It lies in `buffer`, whose first block is `first`.
    pub fn blocks(&self, buffer: &Range<u64>, first: usize, range: &Range<u64>) -> Blocks {
        if range.is_empty() {
            return Blocks { numbers: first..first, bytes: range.clone() };
        }
        let start = (range.start - buffer.start) / self.block_bytes;
        let end = (range.end - buffer.start).div_ceil(self.block_bytes);
        let position = |block: u64| buffer.end.min(buffer.start + block * self.block_bytes);
        Blocks {
            numbers: first + start as usize..first + end as usize,
            bytes: position(start)..position(end),
        }
    }

    /// Checks those of `blocks` that are not yet in `verified`, and adds them. `data` is their bytes.
    pub fn verify(&self, blocks: &Blocks, data: &[u8], verified: &VerifiedBlocks) -> Result<()> {
        for (index, block) in data.chunks(self.block_bytes as usize).enumerate() {
            let number = blocks.numbers.start + index;
            if verified.contains(number) {
                continue;
            }
            let start = blocks.bytes.start + index as u64 * self.block_bytes;
            ensure!(
                crc32c(block) == self.values[number],
                "its data is damaged: the checksum of bytes {:?} of the file does not match",
                start..start + block.len() as u64
            );
            verified.insert(number);
        }
        Ok(())
    }
}

/// One bit for each block, set once its checksum was found right.
#[derive(Debug, Default)]
pub(super) struct VerifiedBlocks(Vec<AtomicU64>);

impl VerifiedBlocks {
    pub fn new(checksums: &Checksums) -> Self {
        let words = checksums.values.len().div_ceil(64);
        Self(std::iter::repeat_with(AtomicU64::default).take(words).collect())
    }

    pub fn contains(&self, block: usize) -> bool {
        self.0[block / 64].load(Relaxed) & (1 << (block % 64)) != 0
    }

    pub fn contains_all(&self, blocks: &Blocks) -> bool {
        blocks.numbers.clone().all(|block| self.contains(block))
    }

    fn insert(&self, block: usize) {
        self.0[block / 64].fetch_or(1 << (block % 64), Relaxed);
    }
}
