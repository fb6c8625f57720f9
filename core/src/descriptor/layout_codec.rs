//! The layout-specific fields of a descriptor.

use crate::Result;
use crate::error::{ensure, invalid};
use crate::layout::{Composition, KvRole, LayoutDescriptor, Paging, Tiling, check_tile_depth};
use crate::wire::{Put, Reader};

const NO_LAYER: u32 = u32::MAX;

impl LayoutDescriptor {
    /// The layout with `tag`, from its fields as they are on the wire.
    pub fn from_fields(tag: u8, rank: usize, fields: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(fields, "layout");
        let layout = decode(&mut reader, tag, rank, 0)?;
        ensure!(reader.remaining() == 0, "the {} layout has too many fields", layout.name());
        Ok(layout)
    }

    /// The layout's fields as they are on the wire.
    pub fn to_fields(&self, rank: usize) -> Result<Vec<u8>> {
        let mut fields = Vec::new();
        encode(self, rank, &mut fields).map(|()| fields)
    }
}

pub(super) fn decode(
    reader: &mut Reader,
    tag: u8,
    rank: usize,
    depth: usize,
) -> Result<LayoutDescriptor> {
    use LayoutDescriptor::*;
    let (layout, reserved) = match tag {
        0x01 => (RowMajor, 0),
        0x02 => (ColumnMajor, 0),
        0x03 => (Strided { strides: reader.read_many(rank)? }, 0),
        0x04 => {
            check_tile_depth(depth + 1)?;
            let tile_shape = reader.read_many(rank)?;
            let [outer, inner] = reader.read::<[u8; 2]>()?;
            reader.reserved(2)?;
            let outer = Box::new(decode(reader, outer, rank, depth + 1)?);
            let inner = Box::new(decode(reader, inner, rank, depth + 1)?);
            (Tiled(Tiling { tile_shape, outer, inner }), 0)
        }
        0x05 => (Morton { bits: reader.read_many(rank)? }, 0),
        0x06 => (Coo { nnz: reader.read()?, sorted: reader.boolean("is_sorted")? }, 7),
        0x07 => (Csr { nnz: reader.read()? }, 8),
        0x08 => (Csc { nnz: reader.read()? }, 8),
        0x09 => (Csf { nnz: reader.read()?, mode_order: reader.read_many(rank)? }, 8),
        0x0A => (BlockPaged(decode_paging(reader)?), 6),
        0x0B => {
            let rule = match reader.read::<[u8; 2]>()? {
                [1, 0] => Composition::Partition,
                [2, 1] => Composition::OverlayReplace,
                [2, 2] => Composition::OverlayAdd,
                [3, 0] => Composition::Group,
                [rule @ 0xF0..=0xFE, op] => Composition::Private(rule, op),
                [rule, op] => {
                    return Err(invalid!("unknown composition rule {rule}, operation {op}"));
                }
            };
            reader.reserved(2)?;
            (Composite { rule, member_count: reader.read()? }, 0)
        }
        0x40 => {
            let [order, curve_rank] = reader.read::<[u32; 2]>()?;
            ensure!(
                curve_rank as usize == rank,
                "a Hilbert curve of rank {curve_rank} in rank {rank}"
            );
            (Hilbert { order }, 0)
        }
        0xF0..=0xFE => (Private { tag, id: reader.read()?, data: reader.sized()?.to_vec() }, 0),
        _ => return Err(invalid!("unknown layout {tag:#04x}")),
    };
    reader.reserved(reserved)?;
    Ok(layout)
}

fn decode_paging(reader: &mut Reader) -> Result<Paging> {
    let (page_size, num_pages) = (reader.read()?, reader.read()?);
    ensure!(reader.read::<u32>()? == 0, "only axis 0 can be paged");
    Ok(Paging {
        page_size,
        num_pages,
        num_seqs: reader.read()?,
        kv_role: KvRole::from_tag(reader.read()?)?,
        layer_index: Some(reader.read()?).filter(|&layer| layer != NO_LAYER),
        wide_indices: reader.boolean("block_table_index_type")?,
    })
}

pub(super) fn encode(layout: &LayoutDescriptor, rank: usize, out: &mut Vec<u8>) -> Result<()> {
    use LayoutDescriptor::*;
    match layout {
        RowMajor | ColumnMajor => {}
        Strided { strides } => out.put_many(strides),
        Tiled(Tiling { tile_shape, outer, inner }) => {
            out.put_many(tile_shape);
            out.put([outer.tag(), inner.tag(), 0, 0]);
            encode(outer, rank, out)?;
            encode(inner, rank, out)?;
        }
        Morton { bits } => out.put_many(bits),
        Coo { nnz, sorted } => out.put([*nnz, u64::from(*sorted)]),
        Csr { nnz } | Csc { nnz } => out.put([*nnz, 0]),
        Csf { nnz, mode_order } => {
            out.put(*nnz);
            out.put_many(mode_order);
            out.put(0u64);
        }
        BlockPaged(paging) => {
            out.put(paging.page_size);
            out.put(paging.num_pages);
            out.put([0, paging.num_seqs]);
            out.put(paging.kv_role.tag());
            out.put(paging.layer_index.unwrap_or(NO_LAYER));
            out.put([u8::from(paging.wide_indices), 0, 0, 0, 0, 0, 0]);
        }
        Composite { rule, member_count } => {
            out.put(match *rule {
                Composition::Partition => [1, 0, 0, 0],
                Composition::OverlayReplace => [2, 1, 0, 0],
                Composition::OverlayAdd => [2, 2, 0, 0],
                Composition::Group => [3, 0, 0, 0],
                Composition::Private(rule, op) => [rule, op, 0, 0],
            });
            out.put(*member_count);
        }
        Hilbert { order } => out.put([*order, rank as u32]),
        Private { id, data, .. } => {
            out.put(*id);
            out.put_sized(data)?;
        }
    }
    Ok(())
}
