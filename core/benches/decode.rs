//! Decodes every type, layout and scheme on one core, beside a copy of the same values.

use std::hint::black_box;
use std::time::Instant;

use hry_core::ElementType::{self, *};
use hry_core::descriptor::TensorDescriptor;
use hry_core::encode::{Encoder, Encoding};
use hry_core::kernels::{Metric, Query, Screen};
use hry_core::layout::{KvRole, LayoutDescriptor as Layout, Paging, Tiling};
use hry_core::values::{Decoder, ValueBuffer};
use hry_core::{Result, Shape, Tensor};
use rand::prelude::*;

const SIDE: u64 = 2048;
const VALUES: u64 = SIDE * SIDE;

/// The least of several times, in nanoseconds for each value.
fn time(mut work: impl FnMut()) -> f64 {
    let once = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64() * 1e9 / VALUES as f64
    };
    (0..7).map(once).fold(f64::INFINITY, f64::min)
}

/// Bytes that are finite, ordinary numbers in every type.
fn filler(size: u64) -> Vec<u8> {
    let mut rng = SmallRng::seed_from_u64(0);
    (0..size).map(|_| rng.random_range(0x38..0x42)).collect()
}

fn words(values: impl Iterator<Item = u64>) -> Vec<u8> {
    values.flat_map(u64::to_le_bytes).collect()
}

fn report(name: &str, descriptor: TensorDescriptor, buffers: Vec<Vec<u8>>) -> Result<()> {
    let decoder = Decoder::new(Tensor::new(descriptor, buffers)?)?;
    let mut out = ValueBuffer::zeroed(decoder.value_type(), decoder.len() as usize);
    let decoding = time(|| decoder.read(0, black_box(out.bytes_mut())));
    let source = out.clone();
    let copying = time(|| black_box(out.bytes_mut()).copy_from_slice(source.as_ref()));
    let summarizing = time(|| {
        _ = black_box(decoder.summarize(0..decoder.len(), hry_core::kernels::Detail::Full))
    });
    let query = Query::new(Metric::Cosine, (&[1f32; SIDE as usize][..]).into());
    let (screen, mut sums) = (
        Screen::new(&query).expect("the query is ordinary"),
        vec![[0.0; 2]; (decoder.len() / SIDE) as usize],
    );
    let searching = time(|| screen.sum_stored(&decoder, 0, black_box(&mut sums)));
    println!("| {name} | {decoding:.2} | {copying:.2} | {summarizing:.2} | {searching:.2} |");
    Ok(())
}

fn report_layout(layout: Layout, shape: &[u64], buffers: Vec<Vec<u8>>) -> Result<()> {
    let sizes: Vec<_> = buffers.iter().map(|buffer| buffer.len() as u64).collect();
    report(
        layout.name(),
        TensorDescriptor::host(Float32, Shape::new(shape.to_vec())?, layout, &sizes, None)?,
        buffers,
    )
}

fn main() -> Result<()> {
    println!(
        "| Nanoseconds for each element | Decode | Copy | Statistics | Search |\n|---|--:|--:|--:|--:|"
    );
    let square = Shape::new(vec![SIDE, SIDE])?;
    let filled = |descriptor: &TensorDescriptor| {
        descriptor.buffers().iter().map(|handle| filler(handle.byte_size())).collect()
    };
    for element in ElementType::ALL {
        let descriptor = TensorDescriptor::dense(element, square.clone())?;
        report(element.name(), descriptor.clone(), filled(&descriptor))?;
    }
    for scheme in [
        "int8",
        "int4",
        "nf4",
        "mxfp4",
        "mxfp8",
        "per_block_affine:uint8",
        "per_channel_affine:int8:axis=1",
    ] {
        let descriptor =
            Encoder::new(Encoding::Quantize(scheme.parse()?), square.clone())?.descriptor()?;
        report(&format!("quantized {scheme}"), descriptor.clone(), filled(&descriptor))?;
    }
    let tiling = Tiling {
        tile_shape: vec![64, 64],
        outer: Layout::RowMajor.into(),
        inner: Layout::RowMajor.into(),
    };
    let padded = Layout::Strided { strides: vec![SIDE as i64 + 8, 1] };
    for layout in [
        Layout::ColumnMajor,
        padded,
        Layout::Tiled(tiling),
        Layout::Morton { bits: vec![11, 11] },
        Layout::Hilbert { order: 11 },
    ] {
        report_layout(layout, &square, vec![filler(4 * SIDE * (SIDE + 8))])?;
    }
    let paging = Paging {
        page_size: 16,
        num_pages: SIDE / 16,
        num_seqs: 1,
        kv_role: KvRole::Key,
        layer_index: None,
        wide_indices: true,
    };
    report_layout(
        Layout::BlockPaged(paging),
        &[SIDE, 16, SIDE / 16],
        vec![filler(4 * VALUES), words((0..SIDE / 16).rev()), words([0, SIDE / 16].into_iter())],
    )?;
    // One value in 16 is stored.
    let (nnz, per_line) = (VALUES / 16, SIDE / 16);
    let compressed = vec![
        filler(4 * nnz),
        words((0..nnz).map(|at| at % per_line * 16)),
        words((0..=SIDE).map(|line| line * per_line)),
    ];
    report_layout(Layout::Csr { nnz }, &square, compressed.clone())?;
    report_layout(Layout::Csc { nnz }, &square, compressed)?;
    let coordinates = words((0..nnz).flat_map(|at| [at / per_line, at % per_line * 16]));
    report_layout(Layout::Coo { nnz, sorted: true }, &square, vec![filler(4 * nnz), coordinates])
}
