//! Parquet's hybrid of run-length encoding and bit packing.

use super::sections::truncated;
use crate::Result;
use crate::error::ensure;

pub(super) enum Run<'a> {
    Repeated(u32, usize),
    Literal(&'a [u32]),
}

/// Passes `count` values of `bits` bits to `visit`, run by run.
pub(super) fn decode(
    mut bytes: &[u8],
    bits: usize,
    mut count: usize,
    mut visit: impl FnMut(Run),
) -> Result<()> {
    ensure!(bits <= 32, "a Parquet page has values of {bits} bits");
    let (mut literals, mut padded) = (Vec::new(), Vec::new());
    while count > 0 {
        let length =
            bytes.iter().take(5).position(|byte| byte & 0x80 == 0).ok_or_else(truncated)? + 1;
        let header = bytes[..length]
            .iter()
            .rev()
            .fold(0, |header, byte| header << 7 | usize::from(byte & 0x7F));
        bytes = &bytes[length..];
        let taken = if header % 2 == 0 {
            let value = bytes.split_off(..bits.div_ceil(8)).ok_or_else(truncated)?;
            visit(Run::Repeated(
                value.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte)),
                count.min(header / 2),
            ));
            count.min(header / 2)
        } else {
            let taken = count.min(header / 2 * 8);
            let packed =
                bytes.split_off(..bytes.len().min(header / 2 * bits)).ok_or_else(truncated)?;
            ensure!(packed.len() * 8 >= taken * bits, "{}", truncated());
            literals.clear();
            if bits == 8 {
                literals.extend(packed[..taken].iter().map(|&byte| u32::from(byte)));
            } else {
                padded.clear();
                padded.extend_from_slice(packed);
                padded.extend([0; 8]);
                let word = |bit: usize| {
                    bytemuck::pod_read_unaligned::<u64>(&padded[bit / 8..bit / 8 + 8]) >> (bit % 8)
                };
                literals.extend(
                    (0..taken).map(|index| (word(index * bits) & ((1 << bits) - 1)) as u32),
                );
            }
            visit(Run::Literal(&literals));
            taken
        };
        count -= taken;
    }
    Ok(())
}

pub(super) fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().position(|byte| byte & 0x80 == 0)?;
    let groups = bytes.split_off(..=last)?;
    Some(groups.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7F)))
}

pub(super) fn put_varint(out: &mut Vec<u8>, mut value: usize) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

/// Levels, as runs only.
#[derive(Default)]
pub(super) struct Levels {
    bytes: Vec<u8>,
    open: (u8, usize),
}

impl Levels {
    pub fn push(&mut self, level: u8, count: usize) {
        if count > 0 && level != self.open.0 {
            self.close();
        }
        if count > 0 {
            self.open = (level, self.open.1 + count);
        }
    }

    fn close(&mut self) {
        if self.open.1 > 0 {
            put_varint(&mut self.bytes, self.open.1 * 2);
            self.bytes.push(self.open.0);
        }
        self.open.1 = 0;
    }

    /// Moves the levels, after their length, to a page.
    pub fn drain_into(&mut self, page: &mut Vec<u8>) {
        self.close();
        page.extend((self.bytes.len() as u32).to_le_bytes());
        page.append(&mut self.bytes);
    }
}
