//! Writing a Hurray file with its manifest.

use std::io::{self, Seek, SeekFrom, Write};
use std::sync::Arc;

use hry_core::BlockChecksums;
use hry_core::descriptor::TensorDescriptor;
use hry_core::file::{FileWriter, Header, KvSection, KvValue};

use super::checksums::{Checksums, block_bytes_for};
use super::manifest::{self, FIRST_DESCRIPTOR_OFFSET, MANIFEST_KEY, Manifest, TableManifest};
use crate::Result;
use crate::store::{StagedFile, StagedWriter};

/// Where the first buffer of a file lies: any descriptor of a column fits before it.
pub(super) const FIRST_DATA_OFFSET: u64 = 4096;

/// Passes on the bytes of one buffer and keeps the checksum of each block.
pub(super) struct Checksummed<W> {
    out: W,
    blocks: BlockChecksums,
}

impl<W: Write> Checksummed<W> {
    /// `data_bytes` is how much the file is already known to hold.
    pub fn new(out: W, data_bytes: u64) -> Self {
        Self { out, blocks: BlockChecksums::new(block_bytes_for(data_bytes)) }
    }

    pub fn length(&self) -> u64 {
        self.blocks.length()
    }
}

impl<W: Write> Write for Checksummed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.blocks.coarsen(block_bytes_for(self.length() + bytes.len() as u64));
        // A piece is still in the cache when it is copied.
        let piece = &bytes[..bytes.len().min(1 << 20)];
        self.blocks.append(piece);
        self.out.write_all(piece).map(|()| piece.len())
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
    /// The checksums of each buffer so far.
    buffers: Vec<BlockChecksums>,
    data_bytes: u64,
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
            buffers: Vec::new(),
            data_bytes: 0,
        })
    }

    /// Writes a descriptor, and lets `fill` write each of its buffers.
    pub fn add(
        &mut self,
        name: &str,
        descriptor: &TensorDescriptor,
        mut fill: impl FnMut(usize, &mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.data_bytes += descriptor.byte_size();
        self.writer.write_with(name, descriptor.clone(), |buffer, out| {
            let mut out = Checksummed::new(out, self.data_bytes);
            fill(buffer, &mut out)?;
            let length = out.length();
            self.buffers.push(out.blocks);
            Ok(length)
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
        let length = data.length();
        self.data_bytes += length;
        self.buffers.push(data.blocks);
        self.writer.write_with(name, descriptor.clone(), |_, out| {
            assert_eq!(
                out.stream_position()?,
                FIRST_DATA_OFFSET,
                "the descriptor ends before its data"
            );
            out.seek(SeekFrom::Start(FIRST_DATA_OFFSET + length))?;
            Ok(length)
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
        let mut checksums =
            Checksums { block_bytes: block_bytes_for(self.data_bytes), values: Vec::new() };
        for mut buffer in self.buffers {
            buffer.coarsen(checksums.block_bytes);
            checksums.values.extend(buffer.checksums());
        }
        let manifest = Manifest {
            version: manifest::VERSION,
            binding: manifest::binding(&self.header, self.writer.index_crc()?),
            kv_checksum: manifest::kv_checksum(&kv),
            descriptors: descriptors.concat(),
            checksums,
            table,
        };
        kv.push((MANIFEST_KEY.to_owned(), KvValue::Bytes(manifest.encode()?)));
        self.writer.finish(&kv)?;
        Ok(())
    }
}
