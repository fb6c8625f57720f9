//! Writing a Hurray file with its manifest.

use std::io::{self, Seek, SeekFrom, Write};
use std::sync::Arc;

use hry_core::crc32c_append;
use hry_core::descriptor::TensorDescriptor;
use hry_core::file::{FileWriter, Header, KvSection, KvValue};

use super::manifest::{
    self, BLOCK_BYTES, FIRST_DESCRIPTOR_OFFSET, MANIFEST_KEY, Manifest, TableManifest,
};
use crate::Result;
use crate::store::{StagedFile, StagedWriter};

/// Where the first buffer of a file lies: any descriptor of a column fits before it.
pub(super) const FIRST_DATA_OFFSET: u64 = 4096;

/// Passes on the bytes of one buffer and keeps the checksum of each block.
pub(super) struct Checksummed<W> {
    out: W,
    pub length: u64,
    checksums: Vec<u32>,
}

impl<W: Write> Checksummed<W> {
    pub fn new(out: W) -> Self {
        Self { out, length: 0, checksums: Vec::new() }
    }
}

impl<W: Write> Write for Checksummed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if bytes.is_empty() {
            return Ok(0);
        }
        let filled = self.length % BLOCK_BYTES;
        let bytes = &bytes[..bytes.len().min((BLOCK_BYTES - filled) as usize)];
        let so_far = if filled > 0 { self.checksums.pop() } else { None };
        self.checksums.push(crc32c_append(so_far.unwrap_or(0), bytes));
        self.length += bytes.len() as u64;
        self.out.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// What a file holds besides its tensors.
#[derive(Clone, Debug, Default)]
pub(crate) struct Container {
    pub kv: KvSection,
    pub sorted_index: bool,
    pub table: Option<Arc<TableManifest>>,
}

pub(crate) struct HurrayWriter {
    writer: FileWriter<StagedWriter>,
    header: Header,
    container: Container,
    checksums: Vec<u32>,
}

impl HurrayWriter {
    pub fn new(file: &StagedFile, container: Container) -> Result<Self> {
        let (has_kv, sorted_index) = (true, container.sorted_index);
        let header = Header {
            has_kv,
            sorted_index,
            first_descriptor_offset: FIRST_DESCRIPTOR_OFFSET,
            ..Header::default()
        };
        Ok(Self {
            writer: FileWriter::new(file.writer(0)?, header)?,
            header,
            container,
            checksums: Vec::new(),
        })
    }

    /// Writes a descriptor, and lets `fill` write each of its buffers.
    pub fn add(
        &mut self,
        name: &str,
        descriptor: &TensorDescriptor,
        mut fill: impl FnMut(usize, &mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.writer.write_with(name, descriptor.clone(), |buffer, out| {
            let mut out = Checksummed::new(out);
            fill(buffer, &mut out)?;
            self.checksums.append(&mut out.checksums);
            Ok(out.length)
        })
    }

    /// Adds the first tensor, whose one buffer is already at [`FIRST_DATA_OFFSET`].
    pub(super) fn add_in_place(
        &mut self,
        name: &str,
        descriptor: &TensorDescriptor,
        mut data: Checksummed<StagedWriter>,
    ) -> Result<()> {
        data.flush()?;
        self.checksums = data.checksums;
        self.writer.write_with(name, descriptor.clone(), |_, out| {
            assert_eq!(
                out.stream_position()?,
                FIRST_DATA_OFFSET,
                "the descriptor ends before its data"
            );
            out.seek(SeekFrom::Start(FIRST_DATA_OFFSET + data.length))?;
            Ok(data.length)
        })
    }

    pub fn finish(self) -> Result<()> {
        let Container { mut kv, table, .. } = self.container;
        kv.retain(|(key, _)| key != MANIFEST_KEY);
        let descriptors = self
            .writer
            .descriptors()
            .map(TensorDescriptor::encode)
            .collect::<Result<Vec<_>, _>>()?;
        let manifest = Manifest {
            binding: manifest::binding(&self.header, self.writer.index_crc()?),
            kv_checksum: manifest::kv_checksum(&kv),
            descriptors: descriptors.concat(),
            checksums: self.checksums,
            table,
        };
        kv.push((MANIFEST_KEY.to_owned(), KvValue::Bytes(manifest.encode()?)));
        self.writer.finish(&kv)?;
        Ok(())
    }
}
