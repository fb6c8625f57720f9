//! Named tensors at known places in a file, whatever its format.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use hry_core::descriptor::TensorDescriptor;
use hry_core::file::{Footer, Header, IndexEntry, KvSection, Step};
use hry_core::layout::Composition;
use hry_core::{Member, resolve_members, stream};
use sha2::{Digest, Sha256};

use super::checksums::VerifiedBlocks;
use super::manifest::{self, MANIFEST_KEY, Manifest, TableManifest};
use crate::Result;
use crate::error::{Context, ensure, invalid};
use crate::store::{Ends, Object, Source, SourceReader};

/// A descriptor, and where its buffers lie.
#[derive(Debug)]
pub(crate) struct Placed {
    pub descriptor: TensorDescriptor,
    pub buffers: Vec<Range<u64>>,
}

#[derive(Debug)]
pub(crate) struct TensorFile {
    pub object: Arc<Object>,
    pub header: Header,
    /// The KV section, less our manifest.
    pub kv: KvSection,
    pub(super) index: Vec<IndexEntry>,
    /// Without a manifest, descriptors are read when they are first needed.
    placed: Vec<OnceLock<Placed>>,
    members: Vec<Member>,
    positions: OnceLock<HashMap<String, usize>>,
    /// All that is left of a manifest that no longer belongs to the file is its `table`.
    pub(super) manifest: Manifest,
    /// For each tensor, its first checksum.
    pub(super) first_checksums: Vec<usize>,
    pub(super) verified: Arc<VerifiedBlocks>,
    content_hash: OnceLock<String>,
}

impl TensorFile {
    pub fn open(source: &Source, mut ends: Ends) -> Result<Self> {
        let object = source.object();
        let Footer { header, entries, kv, index_crc } = loop {
            match Footer::parse(object.size, &ends.head, &ends.tail)? {
                Step::Need(range) => ends.extend_to(source, range.start)?,
                Step::Done(footer) => break footer,
            }
        };
        let mut file = Self::new(object, header, entries, kv)?;
        if file.manifest.binding == manifest::binding(&header, index_crc) {
            let intact = manifest::kv_checksum(&file.kv) == file.manifest.kv_checksum;
            ensure!(intact, "its KV section is damaged: the checksum does not match");
            file.place_from_manifest()?;
        } else {
            // No other writer starts there, so this is no file that was saved again.
            ensure!(
                header.first_descriptor_offset != manifest::FIRST_DESCRIPTOR_OFFSET,
                "its header or manifest is damaged"
            );
            file.distrust_manifest();
        }
        // Only a tensor without data can be a head, and only heads make others' descriptors matter.
        let dataless: Vec<_> =
            (0..file.len()).filter(|&at| file.index[at].data.is_empty()).collect();
        if file
            .describe(source, &dataless)?
            .iter()
            .any(|placed| placed.descriptor.layout().composition().is_some())
        {
            file.describe_all(source)?;
            file.bind_members()?;
        }
        Ok(file)
    }

    /// Indexes a stream, whose tensors are named by position.
    pub fn open_stream(source: &Arc<Source>) -> Result<Self> {
        use std::io::{Seek, SeekFrom};
        let (mut reader, mut position, mut tensors) =
            (SourceReader::new(Arc::clone(source)), 0, Vec::new());
        while let Some((descriptor, length)) =
            stream::read_descriptor(&mut reader).in_tensor(&tensors.len().to_string())?
        {
            position += length as u64;
            ensure!(
                descriptor.byte_size() <= source.object().size - position,
                "the stream is truncated"
            );
            let placed = Placed::end_to_end(descriptor, position);
            position = reader.seek(SeekFrom::Start(position + placed.descriptor.byte_size()))?;
            tensors.push((tensors.len().to_string(), placed));
        }
        Self::from_parts(source.object(), tensors, Vec::new())
    }

    /// A file of another format. A manifest in `kv` gives only its schema.
    pub fn from_parts(
        object: &Arc<Object>,
        tensors: Vec<(String, Placed)>,
        kv: KvSection,
    ) -> Result<Self> {
        let entry = |(name, placed): &(String, Placed)| IndexEntry {
            name: name.clone(),
            descriptor: 0..0,
            data: 0..placed.descriptor.byte_size(),
        };
        let mut file =
            Self::new(object, Header::default(), tensors.iter().map(entry).collect(), kv)?;
        file.placed = tensors.into_iter().map(|(_, placed)| placed.into()).collect();
        file.distrust_manifest();
        file.bind_members()?;
        Ok(file)
    }

    fn new(
        object: &Arc<Object>,
        header: Header,
        index: Vec<IndexEntry>,
        mut kv: KvSection,
    ) -> Result<Self> {
        let manifest = kv
            .iter()
            .position(|(key, _)| key == MANIFEST_KEY)
            .map(|at| Manifest::decode(&kv.remove(at).1));
        Ok(Self {
            object: Arc::clone(object),
            header,
            kv,
            placed: index.iter().map(|_| OnceLock::new()).collect(),
            members: (1..=index.len()).map(|end| Member { head: None, end }).collect(),
            index,
            positions: OnceLock::new(),
            manifest: manifest.transpose()?.unwrap_or_default(),
            first_checksums: Vec::new(),
            verified: Arc::default(),
            content_hash: OnceLock::new(),
        })
    }

    fn distrust_manifest(&mut self) {
        self.manifest = Manifest { table: self.manifest.table.take(), ..Manifest::default() };
        self.manifest.table.iter_mut().for_each(|table| Arc::make_mut(table).distrust());
    }

    fn place_from_manifest(&mut self) -> Result<()> {
        let (mut descriptors, mut checksums) = (&self.manifest.descriptors[..], 0);
        for (position, entry) in self.index.iter().enumerate() {
            let length = (entry.descriptor.end - entry.descriptor.start) as usize;
            let bytes = descriptors
                .split_off(..length)
                .ok_or_else(|| invalid!("its manifest is damaged"))?;
            self.first_checksums.push(checksums);
            checksums += place(entry, &self.placed[position], self.header, bytes)?
                .buffers
                .iter()
                .map(|buffer| self.manifest.checksums.block_count(buffer))
                .sum::<usize>();
        }
        ensure!(checksums == self.manifest.checksums.values.len(), "its manifest is damaged");
        self.verified = VerifiedBlocks::new(&self.manifest.checksums).into();
        Ok(())
    }

    fn bind_members(&mut self) -> Result<()> {
        let tensors = self.index.iter().zip(&self.placed);
        let tensors: Vec<_> = tensors
            .filter_map(|(entry, placed)| Some((&*entry.name, &placed.get()?.descriptor)))
            .collect();
        self.members = resolve_members(&tensors)?;
        Ok(())
    }

    /// The descriptors at `positions`. Those not yet known are fetched together.
    pub fn describe(&self, source: &Source, positions: &[usize]) -> Result<Vec<&Placed>> {
        let missing: Vec<_> =
            positions.iter().copied().filter(|&at| self.placed[at].get().is_none()).collect();
        // Groups bound the memory that the gaps between descriptors take.
        for group in missing.chunks(512) {
            let ranges: Vec<_> =
                group.iter().map(|&at| self.index[at].descriptor.clone()).collect();
            for (&position, bytes) in group.iter().zip(source.read_scattered(&ranges)?) {
                place(&self.index[position], &self.placed[position], self.header, &bytes)?;
            }
        }
        Ok(positions.iter().filter_map(|&at| self.placed[at].get()).collect())
    }

    pub fn describe_all(&self, source: &Source) -> Result<Vec<&Placed>> {
        self.describe(source, &(0..self.len()).collect::<Vec<_>>())
    }

    /// The descriptor at `position`, if it is known without a read.
    pub fn known(&self, position: usize) -> Option<&Placed> {
        self.placed[position].get()
    }

    /// The number of tensors, members included.
    pub fn len(&self) -> usize {
        self.index.len()
    }

    pub fn name(&self, position: usize) -> &str {
        &self.index[position].name
    }

    pub fn position(&self, name: &str) -> Result<usize> {
        let positions = self
            .positions
            .get_or_init(|| self.index.iter().map(|entry| entry.name.clone()).zip(0..).collect());
        positions.get(name).copied().ok_or_else(|| invalid!("it has no tensor `{name}`"))
    }

    /// The head that the tensor is a direct member of.
    pub fn head(&self, position: usize) -> Option<usize> {
        self.members[position].head
    }

    /// The tensor and its members at every depth.
    pub fn family(&self, position: usize) -> Range<usize> {
        position..self.members[position].end
    }

    /// The tensors that are not members.
    pub fn roots(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.len()).filter(|&position| self.head(position).is_none())
    }

    /// Whether the tensor is neither a group, which has no values, nor part of a merged composite.
    pub fn stands_alone(&self, position: usize) -> bool {
        let is_group = |at| {
            self.known(at).and_then(|placed| placed.descriptor.layout().composition())
                == Some(Composition::Group)
        };
        !is_group(position)
            && std::iter::successors(self.head(position), |&head| self.head(head)).all(is_group)
    }

    /// About how many bytes the tensor and its members take, known without their descriptors.
    pub fn footprint(&self, position: usize) -> u64 {
        self.index[self.family(position)]
            .iter()
            .map(|entry| entry.data.end - entry.data.start)
            .sum()
    }

    /// Whether the file is as we wrote it, as far as its footer shows.
    pub fn has_own_manifest(&self) -> bool {
        !self.manifest.binding.is_empty()
    }

    /// The same for all copies of a file with checksums, and different for one with other tensors.
    pub fn content_hash(&self) -> Option<&str> {
        let hash = || {
            let mut hash = Sha256::new();
            self.index.iter().for_each(|entry| hash.update([entry.name.as_bytes(), &[0]].concat()));
            hash.update(&self.manifest.descriptors);
            hash.update(bytemuck::cast_slice(&self.manifest.checksums.values));
            hex::encode(&hash.finalize()[..16])
        };
        self.has_own_manifest().then(|| self.content_hash.get_or_init(hash).as_str())
    }

    pub fn table_manifest(&self) -> Option<&Arc<TableManifest>> {
        self.manifest.table.as_ref()
    }

    /// About how much memory this takes.
    pub fn memory(&self) -> usize {
        let columns = self.manifest.table.as_ref().map_or(0, |table| table.layout.columns.len());
        600 * self.len() + 4096 * columns + 4 * self.manifest.checksums.values.len()
    }
}

fn place<'a>(
    entry: &IndexEntry,
    slot: &'a OnceLock<Placed>,
    header: Header,
    bytes: &[u8],
) -> Result<&'a Placed> {
    let descriptor = entry.decode_descriptor(bytes)?;
    let buffers = entry.buffer_ranges(&descriptor, header.alignment)?;
    Ok(slot.get_or_init(|| Placed { descriptor, buffers }))
}

impl Placed {
    /// A tensor whose buffers follow one another from `start`.
    pub fn end_to_end(descriptor: TensorDescriptor, start: u64) -> Self {
        Self { buffers: descriptor.buffers_end_to_end(start), descriptor }
    }
}
