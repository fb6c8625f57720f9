//! NumPy's `.npy` and `.npz`.

use std::io::{self, Read, Seek, Write};
use std::sync::Arc;

use hry_core::descriptor::TensorDescriptor;
use hry_core::layout::LayoutDescriptor;
use hry_core::values::value_form;
use hry_core::{ElementType, Shape};
use npyz::{DType, NpyHeader, Order, WriterBuilder};
use zip::write::SimpleFileOptions;

use crate::Result;
use crate::error::{Context, ensure, invalid};
use crate::store::{Object, Source, SourceReader};
use crate::table::{Placed, TensorFile, TensorReader};

const TYPES: [(&str, ElementType); 14] = {
    use ElementType::*;
    [
        ("b1", Bool),
        ("i1", Int8),
        ("u1", Uint8),
        ("i2", Int16),
        ("u2", Uint16),
        ("i4", Int32),
        ("u4", Uint32),
        ("i8", Int64),
        ("u8", Uint64),
        ("f2", Float16),
        ("f4", Float32),
        ("f8", Float64),
        ("c8", Complex64),
        ("c16", Complex128),
    ]
};

/// NumPy's own limit.
const MAX_HEADER_BYTES: u64 = 10_000;

/// `npyz` would allocate any length that a header claims, and follow its brackets to any depth.
fn bounded_header(mut input: impl Read) -> Result<Vec<u8>> {
    let mut header = vec![0; 12];
    input.read_exact(&mut header)?;
    let length = &header[8..if header[6] == 1 { 10 } else { 12 }];
    let end = 8
        + length.len() as u64
        + length.iter().rev().fold(0, |length, &byte| length << 8 | u64::from(byte));
    ensure!(
        end <= MAX_HEADER_BYTES,
        "its header is damaged, or past the limit of {MAX_HEADER_BYTES} bytes"
    );
    input.take(end.saturating_sub(12)).read_to_end(&mut header)?;
    let brackets = header[12..].iter().filter(|byte| b"([{".contains(byte)).count();
    ensure!(brackets <= 8, "Hurray has no type for NumPy's structured arrays");
    Ok(header)
}

/// Reads a header. It gives the width of the numbers to reverse if they are big-endian.
fn read_header(input: impl Read) -> Result<(TensorDescriptor, Option<usize>)> {
    let header = NpyHeader::from_reader(&bounded_header(input)?[..])?;
    let descr = header.dtype().descr();
    let code = descr.trim_matches('\'');
    let known = TYPES.iter().find(|(known, _)| code.get(1..) == Some(known));
    let stored = known.ok_or_else(|| invalid!("Hurray has no type for NumPy's {descr}"))?.1;
    let shape = Shape::new(header.shape().to_vec())?;
    let width = stored.bits().div_ceil(8) as usize;
    let fortran = header.order() == Order::Fortran && shape.rank() > 1;
    let layout = if fortran { LayoutDescriptor::ColumnMajor } else { LayoutDescriptor::RowMajor };
    let size = shape.elements()? * width as u64;
    let swap = code.starts_with('>').then_some(width / (1 + usize::from(stored.is_complex())));
    Ok((TensorDescriptor::host(stored, shape, layout, &[size], None)?, swap))
}

/// Appends an array to `copy` in a form that Hurray can describe.
fn normalize(mut input: impl Read, copy: &mut std::fs::File) -> Result<Placed> {
    let (mut descriptor, swap) = read_header(&mut input)?;
    let start = copy.seek(io::SeekFrom::End(0))?.next_multiple_of(64);
    copy.set_len(start)?;
    copy.seek(io::SeekFrom::Start(start))?;
    let (stored, mut left) = (descriptor.element_type(), descriptor.byte_size());
    let (mut packer, mut piece) = (hry_core::encode::Packer::new(stored), Vec::new());
    while left > 0 {
        piece.resize(left.min(1 << 20) as usize, 0);
        input
            .read_exact(&mut piece)
            .map_err(|error| invalid!("the array is truncated or damaged: {error}"))?;
        left -= piece.len() as u64;
        swap.iter().for_each(|&width| piece.chunks_exact_mut(width).for_each(<[u8]>::reverse));
        if stored == ElementType::Bool {
            piece.iter_mut().for_each(|flag| *flag = u8::from(*flag != 0));
        }
        piece = packer.push(piece);
        copy.write_all(&piece)?;
    }
    copy.write_all(&packer.finish())?;
    // Reading to the end makes a zip entry check its checksum.
    io::copy(&mut input, &mut io::sink())?;
    let size = stored.buffer_size(descriptor.shape().elements()?);
    descriptor = TensorDescriptor::host(
        stored,
        descriptor.shape().clone(),
        descriptor.layout().clone(),
        &[size],
        None,
    )?;
    Ok(Placed::end_to_end(descriptor, start))
}

/// The tensor is named after the file.
pub(super) fn open_npy(source: &Arc<Source>) -> Result<TensorFile> {
    let (object, mut input) = (source.object(), SourceReader::new(Arc::clone(source)));
    let file_name = object.location.file_name();
    let name = file_name.rsplit_once('.').map_or(file_name, |(stem, _)| stem).to_owned();
    let (descriptor, swap) = read_header(&mut input)?;
    let start = input.stream_position()?;
    ensure!(descriptor.byte_size() <= object.size - start, "the file is truncated");
    if swap.is_none() && descriptor.element_type() != ElementType::Bool {
        return TensorFile::from_parts(
            object,
            vec![(name, Placed::end_to_end(descriptor, start))],
            Vec::new(),
        );
    }
    let mut copy = tempfile::tempfile()?;
    let placed = normalize(SourceReader::new(Arc::clone(source)), &mut copy)?;
    TensorFile::from_parts(
        &Object::temporary(object.location.to_string(), copy)?,
        vec![(name, placed)],
        Vec::new(),
    )
}

/// The arrays are unpacked into a temporary file.
pub(super) fn open_npz(source: &Arc<Source>) -> Result<TensorFile> {
    let mut archive =
        zip::ZipArchive::new(SourceReader::new(Arc::clone(source))).map_err(io::Error::from)?;
    let (mut copy, mut tensors) = (tempfile::tempfile()?, Vec::new());
    for index in 0..archive.len() {
        let entry = archive.by_index(index).map_err(io::Error::from)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
        let placed = normalize(entry, &mut copy).in_tensor(&name)?;
        tensors.push((name, placed));
    }
    TensorFile::from_parts(
        &Object::temporary(source.object().location.to_string(), copy)?,
        tensors,
        Vec::new(),
    )
}

/// Writes a tensor's values in row-major order.
pub(crate) fn write_npy(
    mut out: &mut dyn Write,
    reader: &TensorReader,
    tensor: usize,
) -> Result<()> {
    let descriptor = reader.descriptor(tensor)?;
    let value_type = value_form(descriptor).in_tensor(reader.file.name(tensor))?.0;
    let stored = Some(descriptor.element_type())
        .filter(|stored| stored.is_complex())
        .unwrap_or(value_type.element_type());
    let code = TYPES.iter().find(|(_, known)| *known == stored).map_or("", |(code, _)| code);
    let order = if stored.bits() <= 8 { '|' } else { '<' };
    let dtype =
        DType::new_scalar(format!("{order}{code}").parse().map_err(|error| invalid!("{error}"))?);
    npyz::WriteOptions::new_header_only()
        .dtype(dtype)
        .shape(descriptor.shape())
        .writer(&mut out)
        .write_header_only()?;
    reader.for_each_piece(tensor, |values| Ok(out.write_all(&values.bytes)?))
}

pub(crate) fn write_npz(
    out: &mut (impl Write + Seek),
    tensors: &[(Arc<TensorReader>, usize)],
) -> Result<()> {
    let mut archive = zip::ZipWriter::new(out);
    let options = SimpleFileOptions::default()
        .compression_method(zip::CompressionMethod::Stored)
        .large_file(true);
    for (reader, tensor) in tensors {
        let name = reader.file.name(*tensor);
        let escapes =
            name.starts_with(['/', '\\']) || name.split(['/', '\\']).any(|part| part == "..");
        ensure!(
            !escapes,
            "unpacking it would put tensor `{name}` outside its folder; write .hry or .safetensors"
        );
        archive.start_file(format!("{name}.npy"), options).map_err(io::Error::from)?;
        write_npy(&mut archive, reader, *tensor)?;
    }
    Ok(archive.finish().map(drop).map_err(io::Error::from)?)
}
