//! How a tensor's elements are arranged in its buffers.

use serde::Serialize;

use crate::error::{ensure, invalid};
use crate::limits::{MAX_MEMBERS, MAX_TILE_DEPTH};
use crate::wire::{is_private, tags};
use crate::{DYNAMIC_DIMENSION, Result, Shape};

/// A layout and its parameters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "name", rename_all = "snake_case")]
pub enum LayoutDescriptor {
    /// The last axis varies fastest.
    RowMajor,
    /// The first axis varies fastest.
    ColumnMajor,
    /// Each axis has a stride of its own.
    Strided {
        /// In elements; may be zero or negative.
        strides: Vec<i64>,
    },
    /// Equal tiles, padded at the edges.
    Tiled(Tiling),
    /// The Z-order curve.
    Morton {
        /// Index bits per axis.
        bits: Vec<u32>,
    },
    /// Sparse: values and their coordinates.
    Coo {
        /// Stored entries.
        nnz: u64,
        /// Whether entries are in row-major order.
        sorted: bool,
    },
    /// Sparse matrix: values, columns and row pointers.
    Csr {
        /// Stored entries.
        nnz: u64,
    },
    /// Sparse matrix: values, rows and column pointers.
    Csc {
        /// Stored entries.
        nnz: u64,
    },
    /// Sparse: a tree with one level per axis.
    Csf {
        /// Stored entries.
        nnz: u64,
        /// The axis at each level.
        mode_order: Vec<u32>,
    },
    /// Rows in pages of a shared pool.
    BlockPaged(Paging),
    /// A head without data, made of the tensors that follow it.
    Composite {
        /// How the members combine.
        rule: Composition,
        /// Direct members.
        member_count: u32,
    },
    /// The Hilbert curve.
    Hilbert {
        /// Every dimension is two to this power.
        order: u32,
    },
    /// A layout whose meaning is agreed out of band.
    Private {
        /// From `0xF0` to `0xFE`.
        tag: u8,
        /// The implementation's identifier.
        id: u64,
        /// Opaque parameters.
        data: Vec<u8>,
    },
}

/// The parameters of a tiled layout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Tiling {
    /// The size of a tile along each axis.
    pub tile_shape: Vec<u64>,
    /// The order of tiles: row-major, column-major, or strided in units of tiles.
    pub outer: Box<LayoutDescriptor>,
    /// The order within a tile: one of the same three, or tiled again.
    pub inner: Box<LayoutDescriptor>,
}

/// The parameters of a block-paged layout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Paging {
    /// Rows per page.
    pub page_size: u32,
    /// Pages in the pool.
    pub num_pages: u64,
    /// Sequences in the batch.
    pub num_seqs: u32,
    /// Which half of an attention cache this is.
    pub kv_role: KvRole,
    /// The transformer layer, if the tensor belongs to one.
    pub layer_index: Option<u32>,
    /// Whether the block table and sequence pointers are `uint64` rather than `uint32`.
    pub wide_indices: bool,
}

tags! {
    /// What a block-paged tensor holds.
    KvRole, "KV role" {
        /// Attention keys.
        Key = 0,
        /// Attention values.
        Value = 1,
        /// Both, or something else.
        Fused = 2,
    }
}

/// How the members of a composite combine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Composition {
    /// They cover the head exactly once.
    Partition,
    /// Later members replace what lies under them.
    OverlayReplace,
    /// Later members add to what lies under them.
    OverlayAdd,
    /// They are independent, and the head has no values.
    Group,
    /// A rule from `0xF0` to `0xFE`, and its combine operation.
    Private(u8, u8),
}

impl Composition {
    /// `partition`, `overlay_replace`, `overlay_add`, `group` or `private`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Partition => "partition",
            Self::OverlayReplace => "overlay_replace",
            Self::OverlayAdd => "overlay_add",
            Self::Group => "group",
            Self::Private(..) => "private",
        }
    }

    /// Whether the first member is a base and the others are corrections.
    pub fn is_overlay(self) -> bool {
        matches!(self, Self::OverlayReplace | Self::OverlayAdd)
    }

    /// Whether the members merge into one tensor.
    pub fn merges(self) -> bool {
        self == Self::Partition || self.is_overlay()
    }
}

impl LayoutDescriptor {
    fn identity(&self) -> (u8, &'static str) {
        match self {
            Self::RowMajor => (0x01, "row_major"),
            Self::ColumnMajor => (0x02, "column_major"),
            Self::Strided { .. } => (0x03, "strided"),
            Self::Tiled(_) => (0x04, "tiled"),
            Self::Morton { .. } => (0x05, "morton"),
            Self::Coo { .. } => (0x06, "coo"),
            Self::Csr { .. } => (0x07, "csr"),
            Self::Csc { .. } => (0x08, "csc"),
            Self::Csf { .. } => (0x09, "csf"),
            Self::BlockPaged(_) => (0x0A, "block_paged"),
            Self::Composite { .. } => (0x0B, "composite"),
            Self::Hilbert { .. } => (0x40, "hilbert"),
            Self::Private { tag, .. } => (*tag, "private"),
        }
    }

    /// The tag on the wire.
    pub fn tag(&self) -> u8 {
        self.identity().0
    }

    /// The name in snake case, such as `row_major`.
    pub fn name(&self) -> &'static str {
        self.identity().1
    }

    /// The stored entries of a sparse layout.
    pub fn nnz(&self) -> Option<u64> {
        match *self {
            Self::Coo { nnz, .. }
            | Self::Csr { nnz }
            | Self::Csc { nnz }
            | Self::Csf { nnz, .. } => Some(nnz),
            _ => None,
        }
    }

    /// The rule of a composite head.
    pub fn composition(&self) -> Option<Composition> {
        match *self {
            Self::Composite { rule, .. } => Some(rule),
            _ => None,
        }
    }

    /// How many tensors follow this one as its direct members.
    pub fn member_count(&self) -> usize {
        match *self {
            Self::Composite { member_count, .. } => member_count as usize,
            _ => 0,
        }
    }

    /// The buffers that the layout itself takes, before those of quantization.
    pub(crate) fn buffer_count(&self) -> usize {
        match self {
            Self::Composite { .. } => 0,
            Self::Coo { .. } => 2,
            Self::Csr { .. } | Self::Csc { .. } | Self::BlockPaged(_) => 3,
            Self::Csf { mode_order, .. } => 2 * mode_order.len() + 1,
            _ => 1,
        }
    }

    pub(crate) fn validate(&self, shape: &Shape) -> Result<()> {
        let (rank, name) = (shape.rank(), self.name());
        let rank_fits = match self {
            Self::RowMajor | Self::Composite { .. } | Self::Private { .. } => true,
            Self::Csr { .. } | Self::Csc { .. } => rank == 2,
            Self::Csf { .. } => rank >= 3,
            Self::BlockPaged(_) => rank == 3,
            Self::Hilbert { .. } => rank >= 2,
            _ => rank >= 1,
        };
        ensure!(rank_fits, "the {name} layout cannot have rank {rank}");
        match self {
            Self::Strided { strides } => ensure!(strides.len() == rank, "expected {rank} strides"),
            Self::Tiled(tiling) => tiling.validate(shape, 1)?,
            Self::Morton { bits } => {
                let holds = |(&bits, &size): (&u32, &u64)| {
                    bits > 0 && (bits >= 64 || size == DYNAMIC_DIMENSION || size <= 1 << bits)
                };
                let fits = bits.len() == rank && bits.iter().zip(shape.iter()).all(holds);
                ensure!(fits, "Morton bits {bits:?} do not cover shape {shape}");
            }
            Self::Hilbert { order } => {
                let fits = (1..64).contains(order) && shape.iter().all(|&size| size == 1 << order);
                ensure!(fits, "a Hilbert curve of order {order} does not have shape {shape}");
            }
            Self::Csf { mode_order, .. } => {
                let complete = (0..rank as u32).all(|axis| mode_order.contains(&axis));
                ensure!(complete && mode_order.len() == rank, "{mode_order:?} is no order of axes");
            }
            Self::BlockPaged(paging) => ensure!(paging.page_size > 0, "the page size is 0"),
            &Self::Composite { rule, member_count } => {
                ensure!(member_count != u32::MAX, "open composites are reserved");
                ensure!(
                    !rule.merges() || member_count <= MAX_MEMBERS,
                    "{member_count} members are past the limit of {MAX_MEMBERS}"
                );
                ensure!(member_count > 0 || !rule.is_overlay(), "an overlay needs a base");
                if let Composition::Private(tag, _) = rule {
                    ensure!(is_private(tag), "unknown composition rule {tag:#04x}");
                }
            }
            Self::Private { tag, .. } => ensure!(is_private(*tag), "unknown layout {tag:#04x}"),
            _ => {}
        }
        Ok(())
    }
}

impl Tiling {
    fn validate(&self, shape: &Shape, depth: usize) -> Result<()> {
        use LayoutDescriptor::*;
        check_tile_depth(depth)?;
        let tile = &self.tile_shape;
        ensure!(tile.len() == shape.rank() && !tile.contains(&0), "invalid tile shape {tile:?}");
        for (layout, may_nest) in [(&*self.outer, false), (&*self.inner, true)] {
            match layout {
                RowMajor | ColumnMajor | Strided { .. } => layout.validate(shape)?,
                Tiled(inner) if may_nest => inner.validate(shape, depth + 1)?,
                _ => return Err(invalid!("tiles cannot be ordered as {}", layout.name())),
            }
        }
        Ok(())
    }
}

pub(crate) fn check_tile_depth(depth: usize) -> Result<()> {
    ensure!(depth <= MAX_TILE_DEPTH, "tiles nest deeper than the limit of {MAX_TILE_DEPTH}");
    Ok(())
}
