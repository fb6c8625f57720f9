//! The tags of the specification, spelled out because the header generator reads no macros.

#![expect(missing_docs, reason = "each constant is its name in the specification")]

pub const HURRAY_TYPE_FLOAT16: u8 = 0x01;
pub const HURRAY_TYPE_BFLOAT16: u8 = 0x02;
pub const HURRAY_TYPE_FLOAT32: u8 = 0x03;
pub const HURRAY_TYPE_FLOAT64: u8 = 0x04;
pub const HURRAY_TYPE_INT8: u8 = 0x10;
pub const HURRAY_TYPE_UINT8: u8 = 0x11;
pub const HURRAY_TYPE_INT16: u8 = 0x12;
pub const HURRAY_TYPE_UINT16: u8 = 0x13;
pub const HURRAY_TYPE_INT32: u8 = 0x14;
pub const HURRAY_TYPE_UINT32: u8 = 0x15;
pub const HURRAY_TYPE_INT64: u8 = 0x16;
pub const HURRAY_TYPE_UINT64: u8 = 0x17;
pub const HURRAY_TYPE_BOOL: u8 = 0x20;
pub const HURRAY_TYPE_FLOAT8_E4M3: u8 = 0x40;
pub const HURRAY_TYPE_FLOAT8_E5M2: u8 = 0x41;
pub const HURRAY_TYPE_FLOAT8_E8M0: u8 = 0x42;
pub const HURRAY_TYPE_FLOAT4_E2M1: u8 = 0x43;
pub const HURRAY_TYPE_FLOAT6_E2M3: u8 = 0x44;
pub const HURRAY_TYPE_FLOAT6_E3M2: u8 = 0x45;
pub const HURRAY_TYPE_FLOAT128: u8 = 0x46;
pub const HURRAY_TYPE_INT4: u8 = 0x48;
pub const HURRAY_TYPE_UINT4: u8 = 0x49;
pub const HURRAY_TYPE_INT2: u8 = 0x4A;
pub const HURRAY_TYPE_UINT2: u8 = 0x4B;
pub const HURRAY_TYPE_COMPLEX64: u8 = 0x50;
pub const HURRAY_TYPE_COMPLEX128: u8 = 0x51;

pub const HURRAY_LAYOUT_ROW_MAJOR: u8 = 0x01;
pub const HURRAY_LAYOUT_COLUMN_MAJOR: u8 = 0x02;
pub const HURRAY_LAYOUT_STRIDED: u8 = 0x03;
pub const HURRAY_LAYOUT_TILED: u8 = 0x04;
pub const HURRAY_LAYOUT_MORTON: u8 = 0x05;
pub const HURRAY_LAYOUT_COO: u8 = 0x06;
pub const HURRAY_LAYOUT_CSR: u8 = 0x07;
pub const HURRAY_LAYOUT_CSC: u8 = 0x08;
pub const HURRAY_LAYOUT_CSF: u8 = 0x09;
pub const HURRAY_LAYOUT_BLOCK_PAGED: u8 = 0x0A;
pub const HURRAY_LAYOUT_COMPOSITE: u8 = 0x0B;
pub const HURRAY_LAYOUT_HILBERT: u8 = 0x40;

pub const HURRAY_QUANTIZATION_PER_TENSOR_AFFINE: u8 = 1;
pub const HURRAY_QUANTIZATION_PER_CHANNEL_AFFINE: u8 = 2;
pub const HURRAY_QUANTIZATION_PER_BLOCK_AFFINE: u8 = 3;
pub const HURRAY_QUANTIZATION_NF4: u8 = 4;
pub const HURRAY_QUANTIZATION_MXFP: u8 = 5;

pub const HURRAY_STATISTICS_NNZ: u32 = 1;
pub const HURRAY_STATISTICS_SPARSITY: u32 = 2;
pub const HURRAY_STATISTICS_VALUE_RANGE: u32 = 4;
pub const HURRAY_STATISTICS_VALUE_STATS: u32 = 8;
pub const HURRAY_STATISTICS_NM_SPARSITY: u32 = 16;
pub const HURRAY_STATISTICS_NAN_INF: u32 = 32;

pub const HURRAY_KV_STRING: u8 = 1;
pub const HURRAY_KV_INT64: u8 = 2;
pub const HURRAY_KV_UINT64: u8 = 3;
pub const HURRAY_KV_FLOAT64: u8 = 4;
pub const HURRAY_KV_BOOL: u8 = 5;
pub const HURRAY_KV_BYTES: u8 = 6;
pub const HURRAY_KV_ARRAY: u8 = 7;
