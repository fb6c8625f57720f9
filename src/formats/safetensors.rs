//! safetensors files, whose header the `safetensors` crate reads, checks and writes.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Write;
use std::sync::Arc;

use hry_core::descriptor::TensorDescriptor;
use hry_core::file::{KvSection, KvValue};
use hry_core::layout::LayoutDescriptor;
use hry_core::{ElementType, Shape};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::error::{Context, ensure, invalid};
use crate::mapping::sections;
use crate::store::{Object, ReadOptions, Source};
use crate::table::{Placed, TensorFile, TensorReader};
use crate::{Error, Result};

pub(crate) const INDEX_SUFFIX: &str = ".safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

const TYPES: [(Dtype, ElementType); 20] = {
    use ElementType::*;
    [
        (Dtype::BOOL, Bool),
        (Dtype::F4, Float4E2M1),
        (Dtype::F6_E2M3, Float6E2M3),
        (Dtype::F6_E3M2, Float6E3M2),
        (Dtype::U8, Uint8),
        (Dtype::I8, Int8),
        (Dtype::F8_E5M2, Float8E5M2),
        (Dtype::F8_E4M3, Float8E4M3),
        (Dtype::F8_E8M0, Float8E8M0),
        (Dtype::I16, Int16),
        (Dtype::U16, Uint16),
        (Dtype::F16, Float16),
        (Dtype::BF16, BFloat16),
        (Dtype::I32, Int32),
        (Dtype::U32, Uint32),
        (Dtype::F32, Float32),
        (Dtype::C64, Complex64),
        (Dtype::F64, Float64),
        (Dtype::I64, Int64),
        (Dtype::U64, Uint64),
    ]
};

pub(super) fn open(source: &Source, head: &[u8]) -> Result<TensorFile> {
    let length = bytemuck::pod_read_unaligned::<u64>(&head[..8]);
    ensure!(
        length <= MAX_HEADER_BYTES,
        "its header has {length} bytes, past the limit of {MAX_HEADER_BYTES}"
    );
    let start = 8 + length;
    let header: Metadata = serde_json::from_slice(&source.read_one(8..start)?)?;
    ensure!(
        header.data_len() as u64 == source.object().size - start,
        "the file is truncated, or longer than its header says"
    );
    let place = |info: &TensorInfo| -> Result<Placed> {
        let known = TYPES.iter().find(|(dtype, _)| *dtype == info.dtype);
        let stored = known.ok_or_else(|| invalid!("Hurray has no type for {}", info.dtype))?.1;
        let shape = Shape::new(info.shape.iter().map(|&size| size as u64).collect())?;
        let (first, end) = info.data_offsets;
        let descriptor = TensorDescriptor::host(
            stored,
            shape,
            LayoutDescriptor::RowMajor,
            &[(end - first) as u64],
            None,
        )?;
        Ok(Placed::end_to_end(descriptor, start + first as u64))
    };
    let mut infos: Vec<_> = header.tensors().into_iter().collect();
    infos.sort_by(|a, b| (a.1.data_offsets, &a.0).cmp(&(b.1.data_offsets, &b.0)));
    let tensors = infos
        .into_iter()
        .map(|(name, info)| place(info).in_tensor(&name).map(|placed| (name, placed)));
    let kv: BTreeMap<_, _> = header.metadata().clone().into_iter().flatten().collect();
    let kv = kv.into_iter().map(|(key, text)| (key, KvValue::String(text))).collect();
    TensorFile::from_parts(source.object(), tensors.collect::<Result<_>>()?, kv)
}

/// The files that the index of a sharded checkpoint names.
pub(crate) fn shards(index: &Arc<Object>) -> Result<Vec<(String, Arc<Object>)>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }
    let json = Source::open(index, &ReadOptions::default())?.read_one(0..index.size)?;
    let names: BTreeSet<_> =
        serde_json::from_slice::<Index>(&json)?.weight_map.into_values().collect();
    ensure!(!names.is_empty(), "it names no files");
    let shard = |name: String| {
        ensure!(!name.contains('/'), "it names `{name}`, which is not beside it");
        let location = index.location.parent().join(&name)?;
        Ok((name, location.stat()?.ok_or(Error::NotFound).in_file(&location)?))
    };
    names.into_iter().map(shard).collect()
}

/// Writes each tensor as it is stored if the format has that form, and otherwise as values.
pub(crate) fn write(
    out: &mut dyn Write,
    tensors: &[(Arc<TensorReader>, usize)],
    kv: &KvSection,
) -> Result<()> {
    let mut plans = Vec::new();
    for (reader, tensor) in tensors {
        let (name, descriptor) = (reader.file.name(*tensor), reader.descriptor(*tensor)?);
        let dtype =
            |stored| TYPES.iter().find(|(_, known)| *known == stored).map(|(dtype, _)| *dtype);
        let (value_type, value_shape) = hry_core::values::value_form(descriptor).in_tensor(name)?;
        let stored = descriptor.element_type();
        let (as_stored, whole_bytes) = (
            dtype(stored),
            descriptor.shape().elements()? * u64::from(stored.bits()) == 8 * descriptor.byte_size(),
        );
        let verbatim = *descriptor.layout() == LayoutDescriptor::RowMajor
            && (descriptor.quantization(), descriptor.byte_offset()) == (None, 0)
            && as_stored.is_some()
            && whole_bytes
            && stored != ElementType::Bool;
        let (dtype, shape) =
            match as_stored.filter(|_| verbatim || stored == ElementType::Complex64) {
                Some(dtype) => (dtype, descriptor.shape().to_vec()),
                None => (dtype(value_type.element_type()).unwrap_or(Dtype::F64), value_shape),
            };
        ensure!(name != "__metadata__", "safetensors reserves the name `{name}`");
        plans.push((name, dtype, shape, verbatim, reader, *tensor));
    }
    // Wider types first keep every tensor aligned, since the format allows no padding.
    plans.sort_by_key(|plan| std::cmp::Reverse(plan.1.bitsize()));
    let mut end = 0;
    let infos = plans.iter().map(|(name, dtype, shape, ..)| {
        let (start, shape) = (end, shape.iter().map(|&size| size as usize).collect::<Vec<_>>());
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        ((*name).to_owned(), TensorInfo { dtype: *dtype, shape, data_offsets: (start, end) })
    });
    let metadata = (!kv.is_empty())
        .then(|| kv.iter().map(|(key, value)| (key.clone(), sections::kv_text(value))).collect());
    let mut header = serde_json::to_vec(
        &Metadata::new(metadata, infos.collect()).map_err(|error| invalid!("{error}"))?,
    )?;
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    plans.into_iter().try_for_each(|(.., verbatim, reader, tensor)| match verbatim {
        true => reader.copy_buffer(tensor, 0, out),
        false => reader.for_each_piece(tensor, |values| Ok(out.write_all(&values.bytes)?)),
    })
}
