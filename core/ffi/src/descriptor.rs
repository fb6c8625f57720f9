//! Building, decoding and inspecting descriptors.

use std::sync::Arc;

use hry_core::descriptor::{
    DESCRIPTOR_VERSION_MAJOR, DESCRIPTOR_VERSION_MINOR, MemberRole, ShardDescriptor,
    TensorDescriptor,
};
use hry_core::layout::{Composition, LayoutDescriptor};
use hry_core::limits::MAX_RANK;
use hry_core::{BufferHandle, ElementType, Shape};

use crate::pointers::{HurrayIoSlice, array, free, hand_over, shared, store};
use crate::sections::{HurrayQuantization, HurrayStatistics};
use crate::status::{Failure, HurrayStatus, Result, guarded};
use crate::tags::*;

/// The members cover the head exactly once.
pub const HURRAY_COMPOSITION_PARTITION: u8 = 1;
/// Later members replace what lies under them.
pub const HURRAY_COMPOSITION_OVERLAY_REPLACE: u8 = 2;
/// Later members add to what lies under them.
pub const HURRAY_COMPOSITION_OVERLAY_ADD: u8 = 3;
/// The members are independent.
pub const HURRAY_COMPOSITION_GROUP: u8 = 4;

/// The first member of an overlay.
pub const HURRAY_ROLE_BASE: u8 = 1;
/// A later member of an overlay.
pub const HURRAY_ROLE_CORRECTION: u8 = 2;

const COMPOSITIONS: [(u8, Composition); 4] = [
    (HURRAY_COMPOSITION_PARTITION, Composition::Partition),
    (HURRAY_COMPOSITION_OVERLAY_REPLACE, Composition::OverlayReplace),
    (HURRAY_COMPOSITION_OVERLAY_ADD, Composition::OverlayAdd),
    (HURRAY_COMPOSITION_GROUP, Composition::Group),
];
const ROLES: [(u8, MemberRole); 2] =
    [(HURRAY_ROLE_BASE, MemberRole::Base), (HURRAY_ROLE_CORRECTION, MemberRole::Correction)];

/// The fields of a descriptor. Zeroed, with a type and a shape, it is a row-major tensor.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct HurrayDescriptorFields {
    /// A `HURRAY_TYPE_*` tag.
    pub element_type: u8,
    /// A `HURRAY_LAYOUT_*` tag, where 0 is row-major.
    pub layout: u8,
    /// For a composite: a `HURRAY_COMPOSITION_*` rule, or 0 to use `layout_fields`.
    pub composition: u8,
    /// For a member of an overlay: a `HURRAY_ROLE_*`.
    pub role: u8,
    /// For a composite: its direct members.
    pub member_count: u32,
    /// The number of dimensions.
    pub rank: usize,
    /// `rank` dimensions.
    pub shape: *const u64,
    /// For the strided layout: `rank` strides, in elements.
    pub strides: *const i64,
    /// For CSR and CSC: the stored entries.
    pub nnz: u64,
    /// For any other layout with fields: those, encoded as the specification has them.
    pub layout_fields: HurrayIoSlice,
    /// Where in buffer 0 the element at index zero lies.
    pub byte_offset: u64,
    /// The size of each buffer. Without any, a tensor has one that holds each element once.
    pub buffer_sizes: *const u64,
    /// The number of buffers.
    pub buffer_count: usize,
    /// For a shard: the `rank` dimensions of its parent.
    pub parent_shape: *const u64,
    /// For a shard: the `rank` indices of its first element in the parent.
    pub shard_offset: *const u64,
    /// The quantization section.
    pub quantization: HurrayQuantization,
    /// The statistics section.
    pub statistics: HurrayStatistics,
}

fn known<T: Copy>(names: &[(u8, T)], tag: u8, what: &str) -> Result<T> {
    let found = names.iter().find(|(known, _)| *known == tag);
    found.map(|(_, value)| *value).ok_or_else(|| Failure::invalid(format!("unknown {what} {tag}")))
}

fn tag_of<T: PartialEq>(names: &[(u8, T)], value: Option<T>) -> u8 {
    names.iter().find(|(_, known)| Some(known) == value.as_ref()).map_or(0, |(tag, _)| *tag)
}

impl HurrayDescriptorFields {
    unsafe fn layout(&self) -> Result<LayoutDescriptor> {
        let Self { rank, nnz, member_count, layout_fields, .. } = *self;
        for (field, is_set, needed, name) in [
            ("strides", !self.strides.is_null(), HURRAY_LAYOUT_STRIDED, "STRIDED"),
            ("composition", self.composition != 0, HURRAY_LAYOUT_COMPOSITE, "COMPOSITE"),
        ] {
            if is_set && self.layout != needed {
                return Err(Failure::invalid(format!(
                    "`{field}` needs the layout HURRAY_LAYOUT_{name}"
                )));
            }
        }
        Ok(match self.layout {
            0 | HURRAY_LAYOUT_ROW_MAJOR => LayoutDescriptor::RowMajor,
            HURRAY_LAYOUT_STRIDED => LayoutDescriptor::Strided {
                strides: unsafe { array(self.strides, rank, "strides") }?.to_vec(),
            },
            HURRAY_LAYOUT_CSR => LayoutDescriptor::Csr { nnz },
            HURRAY_LAYOUT_CSC => LayoutDescriptor::Csc { nnz },
            HURRAY_LAYOUT_COMPOSITE if self.composition != 0 => LayoutDescriptor::Composite {
                rule: known(&COMPOSITIONS, self.composition, "composition")?,
                member_count,
            },
            tag => LayoutDescriptor::from_fields(tag, rank, unsafe {
                array(layout_fields.ptr, layout_fields.len, "layout_fields")
            }?)?,
        })
    }

    unsafe fn build(&self) -> Result<TensorDescriptor> {
        if self.rank > MAX_RANK {
            return Err(Failure::invalid(format!(
                "rank {} is past the limit of {MAX_RANK}",
                self.rank
            )));
        }
        let dimensions =
            |first, what| unsafe { array(first, self.rank, what) }.map(<[u64]>::to_vec);
        let (element_type, layout) =
            (ElementType::from_tag(self.element_type)?, unsafe { self.layout() }?);
        let shape = Shape::new(dimensions(self.shape, "shape")?)?;
        let buffers = match unsafe { array(self.buffer_sizes, self.buffer_count, "buffer_sizes") }?
        {
            [] if layout.composition().is_none() => {
                vec![BufferHandle::host(element_type.buffer_size(shape.elements()?))]
            }
            sizes => sizes.iter().copied().map(BufferHandle::host).collect(),
        };
        let shard = match self.parent_shape.is_null() && self.shard_offset.is_null() {
            true => None,
            false => Some(ShardDescriptor {
                parent_shape: dimensions(self.parent_shape, "parent_shape")?,
                offset: dimensions(self.shard_offset, "shard_offset")?,
            }),
        };
        let descriptor = TensorDescriptor::new(
            DESCRIPTOR_VERSION_MAJOR,
            DESCRIPTOR_VERSION_MINOR,
            element_type,
            shape,
            self.byte_offset,
            layout,
            buffers,
            self.quantization.to_section()?,
            shard,
            self.statistics.to_section(),
            None,
        )?;
        Ok(if self.role == 0 {
            descriptor
        } else {
            descriptor.with_role(known(&ROLES, self.role, "role")?)?
        })
    }
}

/// A validated descriptor, which never changes.
pub struct HurrayDescriptor {
    pub(crate) inner: Arc<TensorDescriptor>,
    // What the accessors lend out.
    encoded: Vec<u8>,
    layout_fields: Vec<u8>,
    buffer_sizes: Vec<u64>,
}

impl HurrayDescriptor {
    pub(crate) fn new(inner: TensorDescriptor) -> Result<Self> {
        Ok(Self {
            encoded: inner.encode()?,
            layout_fields: inner.layout().to_fields(inner.shape().rank())?,
            buffer_sizes: inner.buffers().iter().map(BufferHandle::byte_size).collect(),
            inner: inner.into(),
        })
    }

    fn fields(&self) -> HurrayDescriptorFields {
        let (inner, layout) = (&self.inner, self.inner.layout());
        HurrayDescriptorFields {
            element_type: inner.element_type().tag(),
            layout: layout.tag(),
            composition: tag_of(&COMPOSITIONS, layout.composition()),
            role: tag_of(&ROLES, inner.composite_member().map(|member| member.role)),
            member_count: layout.member_count() as u32,
            rank: inner.shape().rank(),
            shape: inner.shape().as_ptr(),
            strides: if let LayoutDescriptor::Strided { strides } = layout {
                strides.as_ptr()
            } else {
                std::ptr::null()
            },
            nnz: layout.nnz().unwrap_or(0),
            layout_fields: self.layout_fields[..].into(),
            byte_offset: inner.byte_offset(),
            buffer_sizes: self.buffer_sizes.as_ptr(),
            buffer_count: self.buffer_sizes.len(),
            parent_shape: inner
                .shard()
                .map(|shard| shard.parent_shape.as_ptr())
                .unwrap_or_default(),
            shard_offset: inner.shard().map(|shard| shard.offset.as_ptr()).unwrap_or_default(),
            quantization: inner.quantization().map(Into::into).unwrap_or_default(),
            statistics: inner.statistics().map(Into::into).unwrap_or_default(),
        }
    }
}

/// Validates `fields` and makes a descriptor of them, for buffers in host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_descriptor_new(
    fields: *const HurrayDescriptorFields,
    out: *mut *mut HurrayDescriptor,
) -> HurrayStatus {
    guarded(|| unsafe {
        hand_over(out, || HurrayDescriptor::new(shared(fields, "fields")?.build()?))
    })
}

/// Decodes and validates the descriptor at the start of `bytes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_descriptor_decode(
    bytes: *const u8,
    len: usize,
    out: *mut *mut HurrayDescriptor,
) -> HurrayStatus {
    guarded(|| unsafe {
        hand_over(out, || {
            HurrayDescriptor::new(TensorDescriptor::decode(array(bytes, len, "bytes")?)?)
        })
    })
}

/// Gives the bytes on the wire, which live as long as the descriptor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_descriptor_encode(
    descriptor: *const HurrayDescriptor,
    out: *mut HurrayIoSlice,
) -> HurrayStatus {
    guarded(|| unsafe { store(out, || Ok(shared(descriptor, "descriptor")?.encoded[..].into())) })
}

/// Gives the fields, whose pointers live as long as the descriptor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_descriptor_fields(
    descriptor: *const HurrayDescriptor,
    out: *mut HurrayDescriptorFields,
) -> HurrayStatus {
    guarded(|| unsafe { store(out, || Ok(shared(descriptor, "descriptor")?.fields())) })
}

/// Frees a descriptor that was made or decoded. Null is ignored.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn hurray_descriptor_free(descriptor: *mut HurrayDescriptor) {
    unsafe { free(descriptor) }
}
