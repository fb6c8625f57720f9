//! The descriptor codec, against the specification's example and the public release.

use hry_core::descriptor::{
    ExtensionTypeDescriptor, ShardDescriptor, Statistics, StatisticsMask, TensorDescriptor,
};
use hry_core::layout::{Composition, LayoutDescriptor};
use hry_core::quantization::Quantization;
use hry_core::{
    BufferHandle, DeviceTag, ElementType, MIN_BUFFER_ALIGNMENT, MemoryClass, Result, Shape,
    SyncMode,
};
use rand::prelude::*;

use crate::{generate, shape_of};

#[rustfmt::skip]
const EXAMPLE: [u8; 61] = [
    0x48, 0x52, 0x52, 0x59, 1, 0, 0x3D, 0, 0, 0, // magic, version, length
    0, 0, 0, 0, 0x03, 0x01, 2, 0, 0, 0,          // flags, type, layout, rank
    3, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0,
    0, 0, 0, 0, 0, 0, 0, 0, 1,                   // byte offset, buffer count
    0xC0, 0, 0, 0, 0, 0, 0, 0, 0x40, 0, 0, 0, 0, 0, 0, 0,
];

#[test]
#[rustfmt::skip]
fn the_worked_example_has_its_61_bytes() {
    let shape = Shape::new(vec![3, 4]).unwrap();
    let buffer = BufferHandle::new(
        192, MIN_BUFFER_ALIGNMENT, DeviceTag::Cpu, SyncMode::ProducerSynced,
    ).unwrap();
    let desc = TensorDescriptor::new(
        1, 0, ElementType::Float32, shape, 0, LayoutDescriptor::RowMajor, vec![buffer],
        None, None, None, None,
    ).unwrap();
    assert_eq!(desc.encode().unwrap(), EXAMPLE);
    assert_eq!(TensorDescriptor::decode(&EXAMPLE).unwrap(), desc);
}

fn assert_round_trip(descriptor: &TensorDescriptor) {
    let bytes = descriptor.encode().unwrap();
    assert_eq!(&TensorDescriptor::decode(&bytes).unwrap(), descriptor);
    let theirs = hurray_core::descriptor::TensorDescriptor::decode(&bytes)
        .unwrap_or_else(|error| panic!("{error}: {descriptor:?}"));
    assert_eq!(theirs.encode().unwrap(), bytes, "{descriptor:?}");
}

#[test]
fn every_layout_and_scheme_round_trips() {
    for case in generate::assortment(&mut SmallRng::seed_from_u64(3)) {
        case.tensor.nodes().iter().for_each(|node| assert_round_trip(node.descriptor()));
    }
}

#[test]
fn private_tags_devices_and_all_sections_round_trip() -> Result<()> {
    let buffer = BufferHandle::new(64, 256, DeviceTag::Cuda, SyncMode::Event)?;
    let statistics = Statistics {
        mask: StatisticsMask(0x3F),
        nnz: 3,
        sparsity_ratio: 0.25,
        value_min: -2.0,
        value_max: 1.0,
        value_abs_max: 2.0,
        value_mean: 0.5,
        value_stddev: 1.5,
        nm_n: 2,
        nm_m: 4,
        has_nan: false,
        has_inf: true,
    };
    let private = TensorDescriptor::new(
        1,
        0,
        ElementType::Extension(0xF1),
        shape_of(&[4]),
        8,
        LayoutDescriptor::Private { tag: 0xF2, id: 7, data: vec![1, 2, 3] },
        vec![buffer.with_memory_class(MemoryClass::Unified)?],
        Some(Quantization::Private { bytes: vec![0xF3, 1, 0, 0, 9] }),
        Some(ShardDescriptor { parent_shape: vec![9], offset: vec![5] }),
        Some(statistics),
        Some(ExtensionTypeDescriptor { bit_width: 4, is_signed: true, ..Default::default() }),
    )?;
    assert_round_trip(&private.with_role(hry_core::descriptor::MemberRole::Base)?);
    let group = LayoutDescriptor::Composite { rule: Composition::Group, member_count: 2 };
    assert_round_trip(&TensorDescriptor::host(
        ElementType::Bool,
        shape_of(&[1]),
        group,
        &[],
        None,
    )?);
    Ok(())
}

/// Decodes the example, followed by one spare byte, with some bytes changed.
fn patched(changes: &[(usize, u8)]) -> Result<TensorDescriptor> {
    let mut bytes = [&EXAMPLE[..], &[0xAB]].concat();
    changes.iter().for_each(|&(at, byte)| bytes[at] = byte);
    TensorDescriptor::decode(&bytes)
}

#[test]
fn additions_of_a_later_minor_version_are_kept() {
    let bytes = patched(&[(5, 1), (6, 62)]).unwrap().encode().unwrap();
    assert_eq!((bytes.len(), bytes[5], bytes[61]), (62, 1, 0xAB));
}

fn quantized(ty: ElementType, buffers: usize, scheme: Quantization) -> Result<TensorDescriptor> {
    TensorDescriptor::host(
        ty,
        shape_of(&[24]),
        LayoutDescriptor::RowMajor,
        &[64; 2][..buffers],
        Some(scheme),
    )
}

fn affine(scale: f32, zero_point: i32) -> Result<TensorDescriptor> {
    quantized(ElementType::Uint8, 1, Quantization::PerTensorAffine { scale, zero_point })
}

fn mxfp(ty: ElementType, axis: u32, scale_buffer: u32) -> Result<TensorDescriptor> {
    quantized(ty, 2, Quantization::Mxfp { axis, block_size: 16, scale_buffer })
}

rejections! {
    wrong_magic: patched(&[(0, b'X')]) => "HRRY";
    later_major_version: patched(&[(4, 2)]) => "version 2";
    length_below_the_header: patched(&[(6, 19)]) => "not 19";
    truncated: TensorDescriptor::decode(&EXAMPLE[..60]) => "truncated";
    trailing_byte: patched(&[(6, 62)]) => "past its last section";
    reserved_flag: patched(&[(10, 0x20)]) => "flags";
    reserved_type: patched(&[(14, 0x47)]) => "unknown element type";
    private_type_without_its_section: patched(&[(14, 0xF0)]) => "extension type";
    reserved_layout: patched(&[(15, 0x0C)]) => "unknown layout";
    rank_65: patched(&[(16, 65)]) => "rank 65";
    offset_past_the_buffer: patched(&[(36, 193)]) => "byte offset";
    no_buffers: patched(&[(44, 0)]) => "0 buffers";
    small_alignment: patched(&[(53, 32)]) => "alignment";
    event_on_the_cpu: patched(&[(58, 1)]) => "sync mode";
    reserved_handle_byte: patched(&[(60, 1)]) => "reserved";
    shard_outside_its_parent: patched(&[]).unwrap().with_shard(Some(
        ShardDescriptor { parent_shape: vec![3, 4], offset: vec![u64::MAX, 0] }
    )) => "outside its parent";
    zero_scale: affine(0.0, 0) => "scale";
    zero_point_out_of_range: affine(1.0, 256) => "zero point";
    wrong_storage: mxfp(ElementType::Uint8, 0, 1) => "cannot be stored";
    missing_axis: mxfp(ElementType::Int8, 1, 1) => "axis 1";
    scales_in_the_data_buffer: mxfp(ElementType::Int8, 0, 0) => "buffer 0";
    partial_mxfp_block: mxfp(ElementType::Int8, 0, 1) => "cannot split";
}
