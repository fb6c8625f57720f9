//! The tensor descriptor: everything needed to interpret a tensor's buffers.
//!
//! On the wire it is a 20-byte header, the shape, the layout's fields, the buffer table, and the
//! optional sections that [`DescriptorFlags`] announce.

pub mod composite_member;
pub mod ext_type;
mod layout_codec;
pub mod shard;
pub mod statistics;

pub use composite_member::{CompositeMemberDescriptor, MemberRole};
pub use ext_type::ExtensionTypeDescriptor;
pub use shard::ShardDescriptor;
pub use statistics::{Statistic, Statistics, StatisticsMask};

use crate::error::{ensure, unsupported};
use crate::layout::LayoutDescriptor;
use crate::limits::MAX_DESCRIPTOR_BYTES;
use crate::quantization::Quantization;
use crate::shape::check_rank;
use crate::wire::{Put, Reader};
use crate::{BufferHandle, ElementType, Result, Shape};

/// The bytes that open every descriptor.
pub const MAGIC: [u8; 4] = *b"HRRY";
/// The major version that this crate reads and writes.
pub const DESCRIPTOR_VERSION_MAJOR: u8 = 1;
/// The minor version that this crate writes.
pub const DESCRIPTOR_VERSION_MINOR: u8 = 0;
/// How many leading bytes [`TensorDescriptor::encoded_length`] needs.
pub const PREFIX_LENGTH: usize = 10;

/// Which optional sections a descriptor has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DescriptorFlags(pub u32);

impl DescriptorFlags {
    /// The quantization section.
    pub const HAS_QUANTIZATION: u32 = 1;
    /// The shard section.
    pub const HAS_SHARD: u32 = 1 << 1;
    /// The extension type section.
    pub const HAS_EXTENSION_TYPE: u32 = 1 << 2;
    /// The statistics section.
    pub const HAS_STATISTICS: u32 = 1 << 3;
    /// The composite member section.
    pub const HAS_COMPOSITE_MEMBER: u32 = 1 << 4;

    /// Whether `flag` is set.
    pub fn contains(self, flag: u32) -> bool {
        self.0 & flag != 0
    }
}

/// A validated descriptor. Whether the buffers hold what it describes is checked when they are read.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
pub struct TensorDescriptor {
    #[serde(skip)]
    version_minor: u8,
    #[serde(rename = "dtype")]
    element_type: ElementType,
    shape: Shape,
    byte_offset: u64,
    layout: LayoutDescriptor,
    buffers: Vec<BufferHandle>,
    #[serde(skip)]
    quantization: Option<Quantization>,
    #[serde(skip_serializing_if = "Option::is_none")]
    shard: Option<ShardDescriptor>,
    #[serde(skip)]
    statistics: Option<Statistics>,
    #[serde(skip_serializing_if = "Option::is_none")]
    extension_type: Option<ExtensionTypeDescriptor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    composite_member: Option<CompositeMemberDescriptor>,
    /// The bytes it was decoded from, if they hold something that the fields do not, such as the
    /// additions of a later minor version. They keep a copy exact.
    #[serde(skip)]
    verbatim: Option<Vec<u8>>,
}

impl TensorDescriptor {
    /// A descriptor from its fields, in wire order.
    #[expect(clippy::too_many_arguments, reason = "one argument for each field on the wire")]
    pub fn new(
        version_major: u8,
        version_minor: u8,
        element_type: ElementType,
        shape: Shape,
        byte_offset: u64,
        layout: LayoutDescriptor,
        buffers: Vec<BufferHandle>,
        quantization: Option<Quantization>,
        shard: Option<ShardDescriptor>,
        statistics: Option<Statistics>,
        extension_type: Option<ExtensionTypeDescriptor>,
    ) -> Result<Self> {
        check_version(version_major)?;
        Self {
            version_minor,
            element_type,
            shape,
            byte_offset,
            layout,
            buffers,
            quantization,
            shard,
            statistics,
            extension_type,
            composite_member: None,
            verbatim: None,
        }
        .validated()
    }

    /// A descriptor for host buffers of the given sizes.
    pub fn host(
        element_type: ElementType,
        shape: Shape,
        layout: LayoutDescriptor,
        buffer_sizes: &[u64],
        quantization: Option<Quantization>,
    ) -> Result<Self> {
        let buffers = buffer_sizes.iter().copied().map(BufferHandle::host).collect();
        let (major, minor) = (DESCRIPTOR_VERSION_MAJOR, DESCRIPTOR_VERSION_MINOR);
        Self::new(
            major,
            minor,
            element_type,
            shape,
            0,
            layout,
            buffers,
            quantization,
            None,
            None,
            None,
        )
    }

    /// A row-major tensor in one host buffer of the exact size.
    pub fn dense(element_type: ElementType, shape: Shape) -> Result<Self> {
        let size = element_type.buffer_size(shape.elements()?);
        Self::host(element_type, shape, LayoutDescriptor::RowMajor, &[size], None)
    }

    /// The same tensor with other statistics.
    pub fn with_statistics(self, statistics: Option<Statistics>) -> Result<Self> {
        Self { statistics, verbatim: None, ..self }.validated()
    }

    /// The same tensor at another place in a parent.
    pub fn with_shard(self, shard: Option<ShardDescriptor>) -> Result<Self> {
        Self { shard, verbatim: None, ..self }.validated()
    }

    /// The same tensor as a member of an overlay.
    pub fn with_role(self, role: MemberRole) -> Result<Self> {
        let composite_member = Some(CompositeMemberDescriptor { role });
        Self { composite_member, verbatim: None, ..self }.validated()
    }

    /// How elements are stored.
    pub fn element_type(&self) -> ElementType {
        self.element_type
    }

    /// The logical dimensions.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// Where in buffer 0 the element at index zero lies.
    pub fn byte_offset(&self) -> u64 {
        self.byte_offset
    }

    /// How elements are arranged.
    pub fn layout(&self) -> &LayoutDescriptor {
        &self.layout
    }

    /// The buffer table.
    pub fn buffers(&self) -> &[BufferHandle] {
        &self.buffers
    }

    /// The total size of the buffers, saturating.
    pub fn byte_size(&self) -> u64 {
        self.buffers.iter().map(BufferHandle::byte_size).fold(0, u64::saturating_add)
    }

    /// Where the buffers lie if they follow one another from `start`, as in a stream.
    pub fn buffers_end_to_end(&self, mut start: u64) -> Vec<std::ops::Range<u64>> {
        let range = |handle: &BufferHandle| {
            let end = start.saturating_add(handle.byte_size());
            std::mem::replace(&mut start, end)..end
        };
        self.buffers.iter().map(range).collect()
    }

    /// The quantization section.
    pub fn quantization(&self) -> Option<&Quantization> {
        self.quantization.as_ref()
    }

    /// The shard section.
    pub fn shard(&self) -> Option<&ShardDescriptor> {
        self.shard.as_ref()
    }

    /// The statistics section.
    pub fn statistics(&self) -> Option<&Statistics> {
        self.statistics.as_ref()
    }

    /// The extension type section.
    pub fn extension_type(&self) -> Option<&ExtensionTypeDescriptor> {
        self.extension_type.as_ref()
    }

    /// The composite member section.
    pub fn composite_member(&self) -> Option<&CompositeMemberDescriptor> {
        self.composite_member.as_ref()
    }

    /// Which optional sections are present.
    pub fn flags(&self) -> DescriptorFlags {
        let bit = |present: bool, flag: u32| if present { flag } else { 0 };
        DescriptorFlags(
            bit(self.quantization.is_some(), DescriptorFlags::HAS_QUANTIZATION)
                | bit(self.shard.is_some(), DescriptorFlags::HAS_SHARD)
                | bit(self.extension_type.is_some(), DescriptorFlags::HAS_EXTENSION_TYPE)
                | bit(self.statistics.is_some(), DescriptorFlags::HAS_STATISTICS)
                | bit(self.composite_member.is_some(), DescriptorFlags::HAS_COMPOSITE_MEMBER),
        )
    }

    /// The length of the descriptor that starts with `prefix`, of at least [`PREFIX_LENGTH`] bytes.
    pub fn encoded_length(prefix: &[u8]) -> Result<usize> {
        let mut reader = Reader::new(prefix, "descriptor");
        ensure!(reader.take(4)? == MAGIC, "a descriptor does not start with HRRY");
        check_version(reader.read::<[u8; 2]>()?[0])?;
        let length = reader.read::<u32>()? as usize;
        check_length(length)?;
        Ok(length)
    }

    /// Decodes the descriptor at the start of `bytes`.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let bytes = Reader::new(bytes, "descriptor").take(Self::encoded_length(bytes)?)?;
        let version_minor = bytes[5];
        let reader = &mut Reader::new(&bytes[PREFIX_LENGTH..], "descriptor");
        let flags = DescriptorFlags(reader.read()?);
        ensure!(flags.0 < 1 << 5, "reserved descriptor flags are set");
        let [type_tag, layout_tag] = reader.read::<[u8; 2]>()?;
        let rank = reader.read::<u32>()? as usize;
        check_rank(rank)?;
        let has = |flag| flags.contains(flag);
        let mut descriptor = Self {
            version_minor,
            element_type: ElementType::from_tag(type_tag)?,
            shape: Shape::new(reader.read_many(rank)?)?,
            byte_offset: reader.read()?,
            layout: layout_codec::decode(reader, layout_tag, rank, 0)?,
            buffers: (0..reader.read::<u8>()?)
                .map(|_| BufferHandle::decode(reader))
                .collect::<Result<_>>()?,
            quantization: has(DescriptorFlags::HAS_QUANTIZATION)
                .then(|| Quantization::decode(reader.sized()?))
                .transpose()?,
            shard: has(DescriptorFlags::HAS_SHARD)
                .then(|| ShardDescriptor::decode(reader, rank))
                .transpose()?,
            statistics: has(DescriptorFlags::HAS_STATISTICS)
                .then(|| Statistics::decode(reader))
                .transpose()?,
            extension_type: has(DescriptorFlags::HAS_EXTENSION_TYPE)
                .then(|| ExtensionTypeDescriptor::decode(reader))
                .transpose()?,
            composite_member: has(DescriptorFlags::HAS_COMPOSITE_MEMBER)
                .then(|| CompositeMemberDescriptor::decode(reader))
                .transpose()?,
            verbatim: None,
        }
        .validated()?;
        let extra = reader.remaining();
        ensure!(
            extra == 0 || version_minor > DESCRIPTOR_VERSION_MINOR,
            "a descriptor has {extra} bytes past its last section"
        );
        if extra > 0 || (descriptor.quantization.is_some() && descriptor.encode()? != bytes) {
            descriptor.verbatim = Some(bytes.to_vec());
        }
        Ok(descriptor)
    }

    /// The bytes on the wire. A decoded descriptor gives back the bytes that it came from.
    pub fn encode(&self) -> Result<Vec<u8>> {
        if let Some(bytes) = &self.verbatim {
            return Ok(bytes.clone());
        }
        let mut out = Vec::with_capacity(160);
        out.put(MAGIC);
        out.put([DESCRIPTOR_VERSION_MAJOR, self.version_minor]);
        out.put([0, self.flags().0]);
        out.put([self.element_type.tag(), self.layout.tag()]);
        out.put(self.shape.rank() as u32);
        out.put_many(&self.shape);
        out.put(self.byte_offset);
        layout_codec::encode(&self.layout, self.shape.rank(), &mut out)?;
        out.put(self.buffers.len() as u8);
        self.buffers.iter().for_each(|buffer| buffer.encode(&mut out));
        if let Some(quantization) = &self.quantization {
            out.put_sized(&quantization.encode())?;
        }
        self.shard.iter().for_each(|section| section.encode(&mut out));
        out.extend(self.statistics.iter().flat_map(Statistics::encode));
        self.extension_type.iter().for_each(|section| section.encode(&mut out));
        self.composite_member.iter().for_each(|section| section.encode(&mut out));
        check_length(out.len())?;
        let length = out.len() as u32;
        out[6..PREFIX_LENGTH].copy_from_slice(&length.to_le_bytes());
        Ok(out)
    }

    fn validated(self) -> Result<Self> {
        use LayoutDescriptor::*;
        let layout = self.layout.name();
        ensure!(
            matches!(ElementType::from_tag(self.element_type.tag())?, ElementType::Extension(_))
                == self.extension_type.is_some(),
            "an extension type section goes with a private element type, and only with one"
        );
        self.layout.validate(&self.shape)?;
        self.validate_buffers()?;
        let indexed = self.layout.buffer_count() != 1;
        ensure!(!indexed || self.byte_offset == 0, "the {layout} layout cannot have a byte offset");
        if let Composite { .. } = self.layout {
            ensure!(self.quantization.is_none(), "a composite head cannot be quantized");
            ensure!(
                self.composite_member.is_none(),
                "a composite cannot be a member of an overlay"
            );
        }
        if let Some(shard) = &self.shard {
            let splittable = !matches!(self.layout, Csf { .. } | BlockPaged(_));
            ensure!(splittable, "the {layout} layout cannot be a shard");
            shard.validate(&self.shape)?;
        }
        self.quantization.iter().try_for_each(|section| section.validate(&self))?;
        self.statistics.iter().try_for_each(Statistics::validate)?;
        self.extension_type.iter().try_for_each(ExtensionTypeDescriptor::validate)?;
        Ok(self)
    }

    fn validate_buffers(&self) -> Result<()> {
        let (own, found) = (self.layout.buffer_count(), self.buffers.len());
        let most = match (&self.layout, &self.quantization) {
            (LayoutDescriptor::Private { .. }, _) | (_, Some(Quantization::Private { .. })) => 255,
            (_, Some(scheme)) if scheme.parameter_buffers().is_some() => own + 2,
            _ => own,
        };
        let layout = self.layout.name();
        ensure!((own..=most).contains(&found), "this {layout} tensor cannot have {found} buffers");
        let Some(first) = self.buffers.first() else { return Ok(()) };
        let place = |buffer: &BufferHandle| (buffer.device(), buffer.memory_class());
        let together = self.buffers.iter().all(|buffer| place(buffer) == place(first));
        ensure!(together, "the buffers differ in device or memory class");
        let offset = self.byte_offset;
        ensure!(
            offset <= first.byte_size(),
            "byte offset {offset} lies past the end of the buffer"
        );
        Ok(())
    }
}

fn check_version(major: u8) -> Result<()> {
    match major {
        DESCRIPTOR_VERSION_MAJOR => Ok(()),
        _ => Err(unsupported!("descriptor version {major} is not supported")),
    }
}

fn check_length(length: usize) -> Result<()> {
    ensure!(
        (20..=MAX_DESCRIPTOR_BYTES).contains(&length),
        "a descriptor takes 20 to {MAX_DESCRIPTOR_BYTES} bytes, not {length}"
    );
    Ok(())
}
