//! The shard section: where a tensor lies in a larger one.

use crate::error::ensure;
use crate::wire::{Put, Reader};
use crate::{Result, Shape};

/// The place of a tensor within its parent.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct ShardDescriptor {
    /// The parent's dimensions.
    pub parent_shape: Vec<u64>,
    /// The parent's index of this tensor's first element.
    pub offset: Vec<u64>,
}

impl ShardDescriptor {
    pub(super) fn decode(reader: &mut Reader, rank: usize) -> Result<Self> {
        Ok(Self { parent_shape: reader.read_many(rank)?, offset: reader.read_many(rank)? })
    }

    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_many(&self.parent_shape);
        out.put_many(&self.offset);
    }

    pub(super) fn validate(&self, shape: &Shape) -> Result<()> {
        let Self { parent_shape, offset } = self;
        let inside = |axis: usize| {
            offset[axis].checked_add(shape[axis]).is_some_and(|end| end <= parent_shape[axis])
        };
        let rank = shape.rank();
        ensure!(
            parent_shape.len() == rank && offset.len() == rank && (0..rank).all(inside),
            "a shard of shape {shape} at {offset:?} lies outside its parent {parent_shape:?}"
        );
        ensure!(!parent_shape.contains(&crate::DYNAMIC_DIMENSION), "a shard's parent is dynamic");
        Ok(())
    }
}
