//! CRC-32C, of whole buffers and block by block.

/// The CRC-32C of `bytes`.
pub fn crc32c(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// The CRC-32C of some bytes whose checksum is `prefix`, followed by `bytes`.
pub fn crc32c_append(prefix: u32, bytes: &[u8]) -> u32 {
    let algorithm = crc_fast::CrcAlgorithm::Crc32Iscsi;
    let mut digest = crc_fast::Digest::new_with_init_state(algorithm, u64::from(!prefix));
    digest.update(bytes);
    digest.finalize() as u32
}

/// The checksum of each block of a buffer. Blocks can be joined later without their bytes, so a
/// writer need not know how long the buffer will be.
#[derive(Clone, Debug)]
pub struct BlockChecksums {
    block_bytes: u64,
    length: u64,
    checksums: Vec<u32>,
}

impl BlockChecksums {
    /// Those of an empty buffer.
    pub fn new(block_bytes: u64) -> Self {
        Self { block_bytes, length: 0, checksums: Vec::new() }
    }

    /// The bytes so far.
    pub fn length(&self) -> u64 {
        self.length
    }

    /// One checksum for each block. The last block may be short.
    pub fn checksums(&self) -> &[u32] {
        &self.checksums
    }

    /// Adds the buffer's next bytes.
    pub fn append(&mut self, mut bytes: &[u8]) {
        let room = self.length.next_multiple_of(self.block_bytes) - self.length;
        self.length += bytes.len() as u64;
        if let Some(last) = self.checksums.last_mut().filter(|_| room > 0) {
            let (head, rest) = bytes.split_at(bytes.len().min(room as usize));
            *last = crc32c_append(*last, head);
            bytes = rest;
        }
        self.checksums.extend(bytes.chunks(self.block_bytes as usize).map(crc32c));
    }

    /// Joins blocks in pairs until they have at least `block_bytes`.
    pub fn coarsen(&mut self, block_bytes: u64) {
        while self.block_bytes < block_bytes {
            if self.checksums.len() > 1 {
                self.join_pairs();
            }
            self.block_bytes *= 2;
        }
    }

    /// The checksum of A then B is that of A, shifted by the length of B, plus that of B.
    fn join_pairs(&mut self) {
        let count = self.checksums.len();
        let whole_block = shift_by(self.block_bytes);
        let last_block = shift_by(self.length - (count as u64 - 1) * self.block_bytes);
        let join = |(index, pair): (usize, &[u32])| match *pair {
            [first, second] if 2 * index + 2 == count => multiply(last_block, first) ^ second,
            [first, second] => multiply(whole_block, first) ^ second,
            _ => pair[0],
        };
        self.checksums = self.checksums.chunks(2).enumerate().map(join).collect();
    }
}

/// Castagnoli's polynomial. Here and below, the top bit is the coefficient of x⁰.
const POLYNOMIAL: u32 = 0x82F6_3B78;
const ONE: u32 = 1 << 31;

/// The product of two polynomials, modulo [`POLYNOMIAL`].
fn multiply(left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    for power in 0..32 {
        product ^= right * (left >> (31 - power) & 1);
        right = (right >> 1) ^ (POLYNOMIAL * (right & 1));
    }
    product
}

/// x to the power of the bits in `bytes`.
fn shift_by(mut bytes: u64) -> u32 {
    let mut result = ONE;
    let mut square = ONE >> 8;
    while bytes > 0 {
        if bytes & 1 == 1 {
            result = multiply(result, square);
        }
        square = multiply(square, square);
        bytes >>= 1;
    }
    result
}

#[cfg(test)]
mod tests {
    use super::{BlockChecksums, crc32c};

    #[test]
    fn joined_blocks_have_the_checksums_of_their_bytes() {
        let bytes: Vec<u8> = (0..1000u32).map(|at| (at * at / 7) as u8).collect();
        for length in [0, 1, 16, 17, 32, 33, 127, 128, 129, 1000] {
            let mut blocks = BlockChecksums::new(16);
            let (first, second) = bytes[..length].split_at(length / 3);
            first.chunks(7).for_each(|piece| blocks.append(piece));
            blocks.coarsen(32);
            blocks.append(second);
            blocks.coarsen(128);
            let expected: Vec<_> = bytes[..length].chunks(128).map(crc32c).collect();
            assert_eq!(blocks.checksums(), expected, "{length} bytes");
        }
    }
}
