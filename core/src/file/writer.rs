use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::ops::Range;
use std::sync::Arc;

use super::footer::{Trailer, check_section};
use super::{Header, IndexEntry, KvValue, index, kv};
use crate::descriptor::TensorDescriptor;
use crate::error::ensure;
use crate::wire::check_name;
use crate::{Result, Tensor, crc32c, resolve_members};

/// Writes a file in one forward pass.
///
/// After a failed write every call fails, so a torn file never gets a clean index.
#[derive(Debug)]
pub struct FileWriter<W> {
    out: W,
    header: Header,
    position: u64,
    entries: Vec<IndexEntry>,
    descriptors: Vec<Arc<TensorDescriptor>>,
    names: HashSet<String>,
    torn: bool,
}

impl<W: Write> FileWriter<W> {
    /// Writes `header`. Its `has_kv` must be set if [`Self::finish`] may be given entries.
    pub fn new(out: W, header: Header) -> Result<Self> {
        header.validate()?;
        ensure!(header.has_index_crc, "the index is always written with a checksum");
        let mut writer = Self {
            out,
            header,
            position: 0,
            entries: Vec::new(),
            descriptors: Vec::new(),
            names: HashSet::new(),
            torn: false,
        };
        writer.put(&header.encode())?;
        writer.pad_to(header.first_descriptor_offset)?;
        Ok(writer)
    }

    /// Writes a tensor and its members, with one name for each in write order.
    pub fn write<B: std::ops::Deref<Target = [u8]>>(
        &mut self,
        names: &[&str],
        tensor: &Tensor<B>,
    ) -> Result<()> {
        let nodes = tensor.nodes();
        ensure!(names.len() == nodes.len(), "{} tensors have {} names", nodes.len(), names.len());
        self.check_names(names)?;
        for (name, node) in names.iter().zip(nodes) {
            self.write_with(name, node.shared_descriptor(), |buffer, out| {
                let bytes = &*node.buffers()[buffer];
                out.write_all(bytes)?;
                Ok::<_, crate::Error>(bytes.len() as u64)
            })?;
        }
        Ok(())
    }

    /// Writes one descriptor, and lets `fill` write each of its buffers and return the length.
    /// The members of a head are the tensors written next.
    pub fn write_with<E: From<crate::Error>>(
        &mut self,
        name: &str,
        descriptor: impl Into<Arc<TensorDescriptor>>,
        mut fill: impl FnMut(usize, &mut W) -> Result<u64, E>,
    ) -> Result<(), E> {
        self.check_names(&[name])?;
        let descriptor = descriptor.into();
        let at = self.put_section(&descriptor.encode()?)?;
        let mut data = at.end..at.end;
        for (buffer, handle) in descriptor.buffers().iter().enumerate() {
            self.align(self.header.alignment.into())?;
            if buffer == 0 {
                data.start = self.position;
            }
            self.torn = true;
            let (written, declared) = (fill(buffer, &mut self.out)?, handle.byte_size());
            if written != declared {
                let cause = format!("buffer {buffer} has {written} bytes, not {declared}");
                return Err(crate::Error::Invalid(cause).in_tensor(name).into());
            }
            self.torn = false;
            self.position += written;
            data.end = self.position;
        }
        if !descriptor.buffers().is_empty() {
            self.align(self.header.alignment.into())?;
        }
        self.names.insert(name.to_owned());
        self.descriptors.push(descriptor);
        self.entries.push(IndexEntry { name: name.to_owned(), descriptor: at, data });
        Ok(())
    }

    /// The descriptors written so far.
    pub fn descriptors(&self) -> impl Iterator<Item = &TensorDescriptor> {
        self.descriptors.iter().map(Arc::as_ref)
    }

    /// The CRC-32C that the index will have if no more tensors are written.
    pub fn index_crc(&self) -> Result<u32> {
        Ok(crc32c(&index::encode(&self.entries, self.header.sorted_index)?))
    }

    /// Validates the composites, writes the KV section, index and trailer, and flushes.
    pub fn finish(mut self, entries: &[(String, KvValue)]) -> Result<W> {
        ensure!(self.header.has_kv || entries.is_empty(), "the header announces no KV section");
        let names = self.entries.iter().map(|entry| entry.name.as_str());
        resolve_members(&names.zip(self.descriptors()).collect::<Vec<_>>())?;
        let (kv, index) =
            (kv::encode(entries)?, index::encode(&self.entries, self.header.sorted_index)?);
        check_section("KV section", kv.len() as u64)?;
        check_section("index", index.len() as u64)?;
        let kv = self.header.has_kv.then(|| self.put_section(&kv)).transpose()?;
        let trailer = Trailer { kv, index: self.put_section(&index)?, index_crc: crc32c(&index) };
        self.put(&trailer.encode())?;
        self.out.flush()?;
        Ok(self.out)
    }

    fn check_names(&self, names: &[&str]) -> Result<()> {
        let mut new = HashSet::new();
        for &name in names {
            check_name(name)?;
            let unique = new.insert(name) && !self.names.contains(name);
            ensure!(unique, "the tensor name `{name}` occurs twice");
        }
        Ok(())
    }

    fn put_section(&mut self, bytes: &[u8]) -> Result<Range<u64>> {
        self.align(8)?;
        let start = self.position;
        self.put(bytes)?;
        Ok(start..self.position)
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.advance(|out| out.write_all(bytes).map(|()| bytes.len() as u64))
    }

    fn align(&mut self, alignment: u64) -> Result<()> {
        self.pad_to(self.position.next_multiple_of(alignment))
    }

    fn pad_to(&mut self, position: u64) -> Result<()> {
        let padding = position - self.position;
        self.advance(|out| io::copy(&mut io::repeat(0).take(padding), out))
    }

    fn advance(&mut self, write: impl FnOnce(&mut W) -> io::Result<u64>) -> Result<()> {
        ensure!(!self.torn, "an earlier write failed, so the file cannot be completed");
        self.torn = true;
        self.position += write(&mut self.out)?;
        self.torn = false;
        Ok(())
    }
}
