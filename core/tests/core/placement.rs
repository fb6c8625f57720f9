//! Random parameters and index buffers for each layout.

use std::ops::Range;

use hry_core::layout::{KvRole, LayoutDescriptor as Layout, Paging, Tiling};
use rand::prelude::*;

use crate::generate::pick;
use crate::model::{indices, offset, zip_with};

pub struct Placement {
    pub layout: Layout,
    /// Where each element is stored, unless a sparse layout leaves it out.
    pub offsets: Vec<Option<i64>>,
    /// The offsets that buffer 0 must have room for.
    pub span: Range<i64>,
    /// The layout's other buffers.
    pub tables: Vec<Vec<u8>>,
}

pub fn words(numbers: impl IntoIterator<Item = u64>) -> Vec<u8> {
    numbers.into_iter().flat_map(u64::to_le_bytes).collect()
}

pub fn dense(rng: &mut SmallRng, name: &str, shape: &[u64], axis: usize, block: u64) -> Placement {
    let bits = shape.iter().fold(2, |most: u64, &size| most.max(size)).next_power_of_two().ilog2();
    let mut padded = shape.to_vec();
    let layout = match name {
        "tiled" => {
            let tiling = tiling(rng, shape, 2);
            padded = zip_with(shape, &tiling.tile_shape, u64::next_multiple_of);
            Layout::Tiled(tiling)
        }
        "morton" => Layout::Morton { bits: vec![bits; shape.len()] },
        "hilbert" => Layout::Hilbert { order: bits },
        _ => linear(rng, name, shape),
    };
    // Some writers pad partial blocks, and some do not.
    if name.ends_with("major") && rng.random_bool(0.5) {
        padded[axis] = padded[axis].next_multiple_of(block);
    }
    let locate = |part: &[u64]| -> Vec<i64> {
        indices(part).iter().map(|index| offset(&layout, &padded, index)).collect()
    };
    let offsets = locate(shape);
    let room = if padded == shape { offsets.clone() } else { locate(&padded) };
    let span = room.into_iter().fold(0..0i64, |span, at| span.start.min(at)..span.end.max(at + 1));
    Placement { layout, offsets: offsets.into_iter().map(Some).collect(), span, tables: Vec::new() }
}

fn linear(rng: &mut SmallRng, name: &str, shape: &[u64]) -> Layout {
    match name {
        "row_major" => Layout::RowMajor,
        "column_major" => Layout::ColumnMajor,
        _ => {
            let (mut strides, mut next) = (vec![0; shape.len()], 1i64);
            let mut axes: Vec<usize> = (0..shape.len()).rev().collect();
            if rng.random_bool(0.5) {
                axes.shuffle(rng);
            }
            for axis in axes {
                next += rng.random_range(0..2i64);
                strides[axis] = next * pick(rng, &[1i64, 1, 1, -1, 0]);
                next *= shape[axis] as i64;
            }
            Layout::Strided { strides }
        }
    }
}

fn tiling(rng: &mut SmallRng, shape: &[u64], depth: u32) -> Tiling {
    let [outer, inner] = [(); 2].map(|()| pick(rng, &["row_major", "column_major", "strided"]));
    let mut tile_shape: Vec<u64> = shape.iter().map(|_| rng.random_range(1..=3)).collect();
    let inner = if depth > 1 && rng.random_bool(0.5) {
        let nested = tiling(rng, &tile_shape, depth - 1);
        tile_shape = zip_with(&tile_shape, &nested.tile_shape, u64::next_multiple_of);
        Layout::Tiled(nested)
    } else {
        linear(rng, inner, &tile_shape)
    };
    let outer = linear(rng, outer, &zip_with(shape, &tile_shape, u64::div_ceil));
    Tiling { tile_shape, outer: Box::new(outer), inner: Box::new(inner) }
}

pub fn sparse(rng: &mut SmallRng, name: &str, shape: &[u64]) -> Placement {
    let mut order: Vec<usize> = (0..shape.len()).collect();
    match name {
        "csc" => order.reverse(),
        "csf" => order.shuffle(rng),
        _ => {}
    }
    let (all, density) = (indices(shape), pick(rng, &[0.0, 0.1, 0.3, 0.3, 0.6, 1.0]));
    let key = |at: usize| (order.iter().map(|&axis| all[at][axis]).collect::<Vec<u64>>(), at);
    let mut entries: Vec<_> =
        (0..all.len()).filter(|_| rng.random_bool(density)).map(key).collect();
    entries.sort();
    let sorted = name != "coo" || rng.random_bool(0.5);
    if !sorted {
        entries.shuffle(rng);
    }
    let mut offsets = vec![None; all.len()];
    for (slot, (_, at)) in entries.iter().enumerate() {
        offsets[*at] = Some(slot as i64);
    }
    let keys: Vec<Vec<u64>> = entries.into_iter().map(|entry| entry.0).collect();
    let nnz = keys.len() as u64;
    let compressed = || {
        let before = |line: u64| keys.partition_point(|key| key[0] < line) as u64;
        vec![words(keys.iter().map(|key| key[1])), words((0..=shape[order[0]]).map(before))]
    };
    let (layout, tables) = match name {
        "coo" => (Layout::Coo { nnz, sorted }, vec![words(keys.concat())]),
        "csr" => (Layout::Csr { nnz }, compressed()),
        "csc" => (Layout::Csc { nnz }, compressed()),
        _ => {
            let mode_order = order.iter().map(|&axis| axis as u32).collect();
            (Layout::Csf { nnz, mode_order }, fibers(&keys, shape.len()))
        }
    };
    Placement { layout, offsets, span: 0..nnz as i64, tables }
}

/// The pointers and coordinates of each level of the tree over sorted `keys`.
fn fibers(keys: &[Vec<u64>], rank: usize) -> Vec<Vec<u8>> {
    let mut parents: Vec<&[u64]> = vec![&[]];
    let mut tables = Vec::new();
    for level in 0..rank {
        let mut nodes: Vec<&[u64]> = keys.iter().map(|key| &key[..=level]).collect();
        nodes.dedup();
        let end = |parent: &[u64]| nodes.partition_point(|node| node[..level] <= *parent) as u64;
        tables.push(words(std::iter::once(0).chain(parents.into_iter().map(end))));
        tables.push(words(nodes.iter().map(|node| node[level])));
        parents = nodes;
    }
    tables
}

pub fn paged(rng: &mut SmallRng, shape: &[u64], block: u64) -> Placement {
    let size = if block > 1 { block } else { rng.random_range(1..=5u64) };
    let (pages, row) = (shape[0].div_ceil(size), shape[1] * shape[2]);
    let table: Vec<u64> = (0..pages).map(|_| rng.random_range(0..=pages)).collect();
    let slot = |token: u64| table[(token / size) as usize] * size + token % size;
    let offsets =
        (0..shape[0] * row).map(|at| Some((slot(at / row) * row + at % row) as i64)).collect();
    // Two sequences have a dense view only if every page is full.
    let pointers = vec![0, if shape[0].is_multiple_of(size) { pages / 2 } else { 0 }, pages];
    let wide_indices = rng.random_bool(0.5);
    let tables = [table, pointers].map(|numbers| match wide_indices {
        true => words(numbers),
        false => numbers.into_iter().flat_map(|number| (number as u32).to_le_bytes()).collect(),
    });
    let layout = Layout::BlockPaged(Paging {
        page_size: size as u32,
        num_pages: pages + 1,
        num_seqs: 2,
        kv_role: pick(rng, &[KvRole::Key, KvRole::Value, KvRole::Fused]),
        layer_index: pick(rng, &[None, Some(3)]),
        wide_indices,
    });
    Placement { layout, offsets, span: 0..((pages + 1) * size * row) as i64, tables: tables.into() }
}
