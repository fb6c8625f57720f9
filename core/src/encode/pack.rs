use crate::ElementType;

/// Packs codes that arrive in pieces, one to a byte if they are narrower, into a buffer's bytes.
#[derive(Debug)]
pub struct Packer {
    bits: usize,
    /// Codes short of a whole group.
    pending: Vec<u8>,
}

impl Packer {
    /// A packer for codes of `element_type`.
    pub fn new(element_type: ElementType) -> Self {
        Self { bits: element_type.bits() as usize, pending: Vec::new() }
    }

    fn group(&self) -> usize {
        8 >> self.bits.trailing_zeros().min(3)
    }

    /// The bytes that `codes` complete.
    pub fn push(&mut self, codes: Vec<u8>) -> Vec<u8> {
        if self.bits >= 8 {
            return codes;
        }
        let mut codes = match self.pending.is_empty() {
            true => codes,
            false => [&self.pending[..], &codes].concat(),
        };
        self.pending = codes.split_off(codes.len() - codes.len() % self.group());
        match self.bits {
            1 => pack::<1, 8>(&codes),
            2 => pack::<1, 4>(&codes),
            4 => pack::<1, 2>(&codes),
            _ => pack::<3, 4>(&codes),
        }
    }

    /// The last bytes, padded with zeros.
    pub fn finish(mut self) -> Vec<u8> {
        let missing = self.pending.len().next_multiple_of(self.group()) - self.pending.len();
        self.push(vec![0; missing])
    }
}

fn pack<const BYTES: usize, const CODES: usize>(codes: &[u8]) -> Vec<u8> {
    let bits = 8 * BYTES / CODES;
    let group = |codes: &[u8; CODES]| -> [u8; BYTES] {
        let word = codes
            .iter()
            .rev()
            .fold(0, |word, &code| (word << bits) | (u32::from(code) % (1 << bits)));
        std::array::from_fn(|byte| (word >> (8 * byte)) as u8)
    };
    codes.as_chunks().0.iter().map(group).collect::<Vec<_>>().into_flattened()
}
