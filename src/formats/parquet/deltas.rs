//! Numbers in the encoding `DELTA_BINARY_PACKED`, in which pages keep the lengths of strings.

use super::runs::take_varint;

pub(super) struct Deltas {
    block_values: u64,
    miniblocks: u64,
    pub count: u64,
    first: i32,
}

fn take_signed(bytes: &mut &[u8]) -> Option<i32> {
    let zigzag = take_varint(bytes)?;
    Some((zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
}

/// The number at `index` among those of `bits` bits. Bytes that are left off count as zeros.
fn unpack(packed: &[u8], bits: u8, index: u64) -> u32 {
    let start = index * u64::from(bits);
    let bytes = packed.iter().skip((start / 8) as usize).take(5);
    let word = bytes.rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    (word >> (start % 8) & ((1 << bits.min(32)) - 1)) as u32
}

impl Deltas {
    /// Reads the header.
    pub fn read(bytes: &mut &[u8]) -> Option<Self> {
        let block_values = take_varint(bytes)?;
        let miniblocks = take_varint(bytes)?;
        let count = take_varint(bytes)?;
        let first = take_signed(bytes)?;
        Some(Self { block_values, miniblocks, count, first })
    }

    /// Moves past the blocks that follow the header, and gives the largest of their numbers.
    pub fn largest(&self, bytes: &mut &[u8]) -> Option<u64> {
        let mut value = self.first;
        let mut largest = value;
        let mut left = self.count.saturating_sub(1);
        while left > 0 {
            let miniblock_values = self.block_values.checked_div(self.miniblocks)?;
            let min_delta = take_signed(bytes)?;
            for &bits in bytes.split_off(..self.miniblocks as usize)? {
                let used = left.min(miniblock_values);
                for index in 0..used {
                    let delta = min_delta.wrapping_add_unsigned(unpack(bytes, bits, index));
                    value = value.wrapping_add(delta);
                    largest = largest.max(value);
                }
                if left > 0 {
                    let length = miniblock_values.saturating_mul(bits.into()) / 8;
                    *bytes = bytes.get(length as usize..).unwrap_or_default();
                }
                left -= used;
            }
        }
        Some(largest.max(0) as u64)
    }
}
