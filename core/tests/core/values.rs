//! Decoded values, against the model.

use std::ops::Range;

use hry_core::ElementType::{self, *};
use hry_core::descriptor::{MemberRole::*, TensorDescriptor};
use hry_core::layout::{Composition::*, KvRole, LayoutDescriptor as Layout, Paging, Tiling};
use hry_core::quantization::Quantization;
use hry_core::values::{Decoder, row_window};
use hry_core::{Result, Tensor};
use rand::prelude::*;

use crate::generate::{self, Case, LAYOUTS, Owned, head, member, pick};
use crate::model::{Number, assert_same, numbers};
use crate::placement::words;
use crate::shape_of;

/// Reads `case` in every way, and says whether that included a window of rows.
fn check(rng: &mut SmallRng, case: &Case) -> bool {
    let descriptor = case.tensor.descriptor();
    let expected = |range: Range<u64>| &case.values[range.start as usize..range.end as usize];
    let decoder =
        Decoder::new(case.tensor.clone()).unwrap_or_else(|error| panic!("{error}: {descriptor:?}"));
    let len = decoder.len();
    assert_same(decoder.decode(0..len).values(), &case.values, descriptor);
    assert!(descriptor.element_type() == Float8E8M0 || decoder.check_codes().is_ok());

    let [range, pieces, rows] = [len, len, descriptor.shape()[0]].map(|size| {
        let start = rng.random_range(0..size);
        start..rng.random_range(start..size) + 1
    });
    assert_same(
        decoder.decode(range.clone()).values(),
        expected(range.clone()),
        (range, descriptor),
    );
    let mut found = Vec::new();
    decoder.for_each_piece(pieces.clone(), 1, |piece| found.extend(numbers(piece)));
    assert!(found == expected(pieces.clone()), "pieces of {pieces:?} in {descriptor:?}");

    let Some(window) = row_window(descriptor, rows.clone()) else { return false };
    assert!((window.first_row..window.first_row + 8).contains(&rows.start));
    let buffers = case.tensor.buffers().iter().zip(&window.ranges);
    let buffers = buffers.map(|(bytes, range)| &bytes[range.start as usize..range.end as usize]);
    let part = Decoder::new(Tensor::new(window.descriptor, buffers.collect()).unwrap()).unwrap();
    let row = len / descriptor.shape()[0];
    let values = expected(window.first_row * row..rows.end * row);
    assert_same(part.decode(0..part.len()).values(), values, (rows, descriptor));
    true
}

#[test]
fn every_type_layout_scheme_and_composite_matches_the_model() {
    let rng = &mut SmallRng::seed_from_u64(1);
    let cases: Vec<_> = (0..2).flat_map(|_| generate::assortment(rng)).collect();
    let windows = cases.iter().filter(|case| check(rng, case)).count();
    assert!(windows > 80, "only {windows} tensors were read through a window");
}

#[test]
fn tensors_longer_than_one_piece_match_the_model() {
    let rng = &mut SmallRng::seed_from_u64(2);
    for forms in LAYOUTS.map(generate::forms) {
        for same_scheme in forms.chunk_by(|a, b| a.2 == b.2) {
            let form = pick(rng, same_scheme);
            let case = generate::any_shape(rng, form, true);
            check(rng, &case);
        }
    }
    let case = generate::composite(rng, Int16, &[257, 256], 1);
    check(rng, &case);
}

fn tensor(
    ty: ElementType,
    shape: &[u64],
    layout: Layout,
    buffers: Vec<Vec<u8>>,
    scheme: Option<Quantization>,
) -> Owned {
    let sizes: Vec<_> = buffers.iter().map(|bytes| bytes.len() as u64).collect();
    let descriptor = TensorDescriptor::host(ty, shape_of(shape), layout, &sizes, scheme);
    Tensor::new(descriptor.unwrap(), buffers).unwrap()
}

fn read(ty: ElementType, shape: &[u64], bytes: &[u8]) -> Vec<f64> {
    let decoder = Decoder::new(tensor(ty, shape, Layout::RowMajor, vec![bytes.to_vec()], None));
    decoder.map(|decoder| decoder.decode(0..decoder.len()).values().to_f64()).unwrap()
}

#[test]
fn scalars_empty_tensors_and_both_kinds_of_bool_have_values() {
    assert_eq!(read(Int4, &[], &[0x0F]), [-1.0]);
    assert!(read(Float32, &[3, 0], &[]).is_empty());
    assert_eq!(read(Bool, &[5], &[0x0D]), [1.0, 0.0, 1.0, 1.0, 0.0]);
    assert_eq!(read(Bool, &[5], &[1, 0, 1, 1, 0]), [1.0, 0.0, 1.0, 1.0, 0.0]);
}

#[test]
fn float128_rounds_to_even_at_the_ends_of_float64() {
    let cases: [(u128, u128, f64); 8] = [
        (16383, 1 << 59, 1.0),
        (16383, (1 << 59) + 1, 1f64.next_up()),
        (16383 + 1023, (1 << 112) - 1, f64::INFINITY),
        (16383 - 1075, 0, 0.0),
        (16383 - 1075, 1, f64::from_bits(1)),
        (16383 - 1074, 1 << 111, f64::from_bits(2)),
        (0x7FFF, 0, f64::INFINITY),
        (0x7FFF, 1, f64::NAN),
    ];
    for (exponent, fraction, expected) in cases {
        let found = read(Float128, &[], &((exponent << 112) | fraction).to_le_bytes());
        assert_eq!(Number::Real(found[0]), Number::Real(expected), "{exponent} {fraction:#x}");
    }
}

/// A tensor of `length` bytes, with the layout's index buffers.
fn open(
    shape: &[u64],
    layout: Layout,
    length: usize,
    tables: &[&[u64]],
) -> Result<Decoder<'static>> {
    let mut buffers = vec![vec![1; length]];
    buffers.extend(tables.iter().map(|table| words(table.iter().copied())));
    Decoder::new(tensor(Uint8, shape, layout, buffers, None))
}

fn nf4(codes: Vec<u8>, scales: &[f32]) -> Result<Decoder<'static>> {
    let scheme = Quantization::Nf4 { axis: 1, block_size: 8, scale_buffer: 1 };
    let buffers = vec![codes, scales.iter().flat_map(|scale| scale.to_le_bytes()).collect()];
    Decoder::new(tensor(Uint4, &[2, 10], Layout::RowMajor, buffers, Some(scheme)))
}

fn tiles(size: u64, inner: Layout) -> Layout {
    let (outer, inner) = (Box::new(Layout::RowMajor), Box::new(inner));
    Layout::Tiled(Tiling { tile_shape: vec![size; 2], outer, inner })
}

const COO: Layout = Layout::Coo { nnz: 2, sorted: true };
const CSR: Layout = Layout::Csr { nnz: 2 };
const PAGES: Layout = Layout::BlockPaged(Paging {
    page_size: 2,
    num_pages: 2,
    num_seqs: 2,
    kv_role: KvRole::Key,
    layer_index: None,
    wide_indices: true,
});

fn pair() -> Owned {
    tensor(Uint8, &[2], Layout::RowMajor, vec![vec![1, 2]], None)
}

fn partition(ty: ElementType, size: u64, starts: [u64; 2]) -> Result<Owned> {
    head(ty, &[size], Partition, starts.map(|at| member(&pair(), &[size], &[at], None)).into())
}

fn nested(levels: u32) -> Result<Owned> {
    (0..levels).try_fold(pair(), |inner, _| head(Uint8, &[2], Group, vec![inner]))
}

rejections! {
    short_buffer: open(&[2, 3], Layout::RowMajor, 5, &[]) => "too short";
    backward_overrun: open(&[2], Layout::Strided { strides: vec![-1] }, 2, &[]) => "too short";
    huge_stride: open(&[3], Layout::Strided { strides: vec![i64::MAX] }, 3, &[]) => "too short";
    huge_broadcast:
        open(&[1 << 40], Layout::Strided { strides: vec![0] }, 1, &[]) => "would expand";
    overflowing_shape: open(&[1 << 40, 1 << 40], Layout::RowMajor, 1, &[]) => "too many";
    dynamic_shape: open(&[u64::MAX], Layout::RowMajor, 1, &[]) => "dynamic";
    morton_overrun: open(&[8, 2], Layout::Morton { bits: vec![3, 1] }, 16, &[]) => "too short";
    colliding_tiles:
        open(&[3, 3], tiles(3, tiles(2, Layout::RowMajor)), 16, &[]) => "do not divide";
    coordinate_out_of_range: open(&[4], COO, 2, &[&[0, 4]]) => "out of range";
    repeated_coordinate: open(&[4], COO, 2, &[&[1, 1]]) => "same coordinates";
    falsely_sorted: open(&[4], COO, 2, &[&[2, 1]]) => "declared sorted";
    missing_coordinate: open(&[4], COO, 2, &[&[1]]) => "too short";
    missing_sparse_value: open(&[4], COO, 1, &[&[1, 2]]) => "too short";
    falling_pointers: open(&[2, 2], CSR, 2, &[&[0, 1], &[0, 3, 2]]) => "do not rise";
    pointers_short_of_nnz: open(&[2, 2], CSR, 2, &[&[0, 1], &[0, 1, 1]]) => "count 1 entries";
    unsorted_columns: open(&[2, 2], CSR, 2, &[&[1, 0], &[0, 2, 2]]) => "not sorted";
    page_outside_the_pool: open(&[4, 1, 1], PAGES, 4, &[&[0, 2], &[0, 1, 2]]) => "outside the pool";
    ragged_sequences: open(&[3, 1, 1], PAGES, 4, &[&[0, 1], &[0, 1, 2]]) => "no values";
    missing_scale: nf4(vec![1; 10], &[1.0; 3]) => "too short";
    negative_nf4_scale: nf4(vec![1; 10], &[-1.0; 4]).unwrap().check_codes() => "invalid scale";
    undecidable_padding: nf4(vec![1; 16], &[1.0; 4]) => "padded";
    partition_with_a_gap: partition(Uint8, 5, [0, 3]) => "gap";
    partition_with_an_overlap: partition(Uint8, 4, [0, 1]) => "overlap";
    member_of_another_type: partition(Int8, 4, [0, 2]) => "does not decode";
    member_without_a_shard: head(Uint8, &[2], Partition, vec![pair()]) => "no shard";
    overlay_without_a_base:
        head(Uint8, &[2], OverlayAdd, vec![member(&pair(), &[2], &[0], Some(Correction))])
        => "role";
    base_smaller_than_the_head:
        head(Uint8, &[3], OverlayAdd, vec![member(&pair(), &[3], &[0], Some(Base))]) => "span";
    values_of_a_group: Decoder::new(nested(8).unwrap()) => "no values";
    nine_levels: nested(9) => "deeper";
}
