use crate::Result;
use crate::error::{ensure, unsupported};
use crate::wire::{Put, Reader};

/// The bytes that open every file.
pub const FILE_MAGIC: [u8; 8] = *b"HRRYFILE";
/// The length of the header.
pub const HEADER_LENGTH: usize = 64;

const UNKNOWN_COUNT: u64 = u64::MAX;

/// The first 64 bytes of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The container's minor version.
    pub version_minor: u8,
    /// Whether a KV section is announced. Readers trust the trailer instead.
    pub has_kv: bool,
    /// Whether the index is sorted by name.
    pub sorted_index: bool,
    /// Whether the trailer has a checksum of the index.
    pub has_index_crc: bool,
    /// The alignment of every buffer: a power of two from 4 KiB to 2 MiB.
    pub alignment: u32,
    /// Where the first descriptor starts.
    pub first_descriptor_offset: u64,
    /// The number of tensors, if the writer knew it. Only a hint.
    pub tensor_count: Option<u64>,
}

impl Default for Header {
    fn default() -> Self {
        Self {
            version_minor: 0,
            has_kv: false,
            sorted_index: false,
            has_index_crc: true,
            alignment: 4096,
            first_descriptor_offset: HEADER_LENGTH as u64,
            tensor_count: None,
        }
    }
}

impl Header {
    /// Decodes the header at the start of `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        ensure!(
            bytes.starts_with(&FILE_MAGIC),
            "not a Hurray file: it does not start with HRRYFILE"
        );
        let mut reader = Reader::new(&bytes[FILE_MAGIC.len()..], "file header");
        let [major, version_minor] = reader.read::<[u8; 2]>()?;
        if major != 1 {
            return Err(unsupported!("container version {major} is not supported"));
        }
        reader.reserved(2)?;
        let flags: u32 = reader.read()?;
        ensure!(flags < 8, "reserved file flags are set");
        let header = Self {
            version_minor,
            has_kv: flags & 1 != 0,
            sorted_index: flags & 2 != 0,
            has_index_crc: flags & 4 != 0,
            alignment: reader.read()?,
            first_descriptor_offset: reader.read()?,
            tensor_count: Some(reader.read()?).filter(|&count| count != UNKNOWN_COUNT),
        };
        // A later minor version may use the rest.
        reader.reserved(if version_minor == 0 { 28 } else { 0 })?;
        header.validate()?;
        Ok(header)
    }

    /// The 64 bytes on the wire.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = FILE_MAGIC.to_vec();
        out.put([1, self.version_minor, 0, 0]);
        let flags = [self.has_kv, self.sorted_index, self.has_index_crc].map(u32::from);
        out.put([flags[0] | flags[1] << 1 | flags[2] << 2, self.alignment]);
        out.put([self.first_descriptor_offset, self.tensor_count.unwrap_or(UNKNOWN_COUNT)]);
        out.resize(HEADER_LENGTH, 0);
        out
    }

    pub(super) fn validate(&self) -> Result<()> {
        let Self { alignment, first_descriptor_offset: first, .. } = *self;
        ensure!(
            alignment.is_power_of_two() && (4096..=2 << 20).contains(&alignment),
            "the data alignment {alignment} is not a power of two from 4 KiB to 2 MiB"
        );
        ensure!(first >= 64 && first % 8 == 0, "the first descriptor cannot start at {first}");
        Ok(())
    }
}
