//! Files and streams, whole and damaged.

use std::ops::Range;

use hry_core::descriptor::TensorDescriptor;
use hry_core::file::{FileWriter, Footer, Header, KvSection, KvValue, Step, TRAILER_LENGTH};
use hry_core::{ElementType, Error, Result, Tensor, crc32c, crc32c_append, stream};
use rand::prelude::*;

use crate::generate::{Owned, assortment};
use crate::{assert_fails, shape_of};

pub fn samples(rng: &mut SmallRng, step: usize) -> Vec<Owned> {
    assortment(rng).into_iter().step_by(step).map(|case| case.tensor).collect()
}

fn bytes_tensor() -> Owned {
    let descriptor = TensorDescriptor::dense(ElementType::Uint8, shape_of(&[3])).unwrap();
    Tensor::new(descriptor, vec![vec![1, 2, 3]]).unwrap()
}

pub fn metadata() -> KvSection {
    let scalars = [
        KvValue::String("größe".into()),
        KvValue::Int64(i64::MIN),
        KvValue::Uint64(u64::MAX),
        KvValue::Float64(-0.5),
        KvValue::Bool(true),
        KvValue::Bytes(vec![0, 255]),
    ];
    let values = scalars.into_iter().flat_map(|item| {
        let array =
            |length| KvValue::Array { item_tag: item.tag(), items: vec![item.clone(); length] };
        [array(0), array(2), item]
    });
    values.enumerate().map(|(at, value)| (format!("k{at}"), value)).collect()
}

pub fn write_file(tensors: &[Owned], kv: &[(String, KvValue)]) -> Result<Vec<u8>> {
    let header = Header { has_kv: !kv.is_empty(), ..Header::default() };
    let mut writer = FileWriter::new(Vec::new(), header)?;
    for (at, tensor) in tensors.iter().enumerate() {
        let names: Vec<_> = (0..tensor.nodes().len()).map(|node| format!("t{at}.{node}")).collect();
        writer.write(&names.iter().map(String::as_str).collect::<Vec<_>>(), tensor)?;
    }
    writer.finish(kv)
}

pub fn footer(file: &[u8]) -> Result<Footer> {
    match Footer::parse(file.len() as u64, file, file)? {
        Step::Done(footer) => Ok(footer),
        Step::Need(range) => panic!("{range:?} is needed beyond the whole file"),
    }
}

pub fn read_file(file: &[u8]) -> Result<Vec<Owned>> {
    let Footer { header, entries, .. } = footer(file)?;
    let slice = |range: Range<u64>| file[range.start as usize..range.end as usize].to_vec();
    let mut nodes = entries.iter().map(|entry| -> Result<(TensorDescriptor, Vec<Vec<u8>>)> {
        let descriptor = entry.decode_descriptor(&slice(entry.descriptor.clone()))?;
        let ranges = entry.buffer_ranges(&descriptor, header.alignment)?;
        Ok((descriptor, ranges.into_iter().map(slice).collect()))
    });
    std::iter::from_fn(|| Tensor::from_nodes(&mut nodes).transpose()).collect()
}

pub fn write_stream(tensors: &[Owned]) -> Vec<u8> {
    let mut bytes = Vec::new();
    tensors.iter().for_each(|tensor| stream::write_tensor(&mut bytes, tensor).unwrap());
    bytes
}

pub fn read_stream(mut bytes: &[u8]) -> Result<Vec<Owned>> {
    std::iter::from_fn(|| stream::read_tensor(&mut bytes).transpose()).collect()
}

#[test]
fn files_and_streams_give_back_what_was_written() -> Result<()> {
    let tensors = samples(&mut SmallRng::seed_from_u64(4), 11);
    assert!(read_stream(&write_stream(&tensors))? == tensors);
    let file = write_file(&tensors, &metadata())?;
    assert!(read_file(&file)? == tensors);
    let Footer { entries, kv, .. } = footer(&file)?;
    assert_eq!((kv, entries[0].name.as_str()), (metadata(), "t0.0"));
    for entry in entries {
        assert!(entry.descriptor.start.is_multiple_of(8));
        assert!(entry.data.is_empty() || entry.data.start.is_multiple_of(4096));
    }
    assert!(read_file(&write_file(&[], &[])?)?.is_empty());
    Ok(())
}

#[test]
fn a_short_tail_asks_for_what_is_missing() -> Result<()> {
    let file = write_file(&[bytes_tensor()], &metadata())?;
    let size = file.len() as u64;
    let parse = |start: u64| Footer::parse(size, &file[..64], &file[start as usize..]);
    let Step::Need(trailer) = parse(size - 3)? else { panic!("three bytes were enough") };
    assert_eq!(trailer, size - 40..size - 3);
    let Step::Need(rest) = parse(trailer.start)? else { panic!("the trailer was enough") };
    assert_eq!(rest, 8192..trailer.start);
    let Step::Done(found) = parse(rest.start)? else { panic!("the footer was not enough") };
    assert_eq!(found, footer(&file)?);
    Ok(())
}

#[test]
fn truncation_is_noticed_at_any_length() {
    let tensors = [bytes_tensor()];
    let (file, stream) = (write_file(&tensors, &[]).unwrap(), write_stream(&tensors));
    (8..file.len()).for_each(|length| assert_fails(read_file(&file[..length]), "truncated"));
    (1..stream.len()).for_each(|length| assert_fails(read_stream(&stream[..length]), "truncated"));
}

/// Parses a file of two tensors after `edit` has changed the second entry of its index.
fn with_entry(fix_checksum: bool, edit: fn(&mut [u8])) -> Result<Footer> {
    const ENTRY: usize = 2 + "t1.0".len() + 32;
    let mut file = write_file(&[bytes_tensor(), bytes_tensor()], &[])?;
    let trailer = file.len() - TRAILER_LENGTH;
    edit(&mut file[trailer - ENTRY..trailer]);
    if fix_checksum {
        let checksum = crc32c(&file[trailer - 2 * ENTRY - 8..trailer]);
        file[trailer + 28..][..4].copy_from_slice(&checksum.to_le_bytes());
    }
    footer(&file)
}

fn finish_after(fill: fn() -> Result<u64>) -> Result<Vec<u8>> {
    let mut writer = FileWriter::new(Vec::new(), Header::default())?;
    assert!(writer.write_with("a", bytes_tensor().descriptor().clone(), |_, _| fill()).is_err());
    writer.finish(&[])
}

rejections! {
    foreign_file: footer(&[b'P'; 200]) => "not a Hurray file";
    damaged_index: with_entry(false, |entry| entry[2] = b'u') => "checksum";
    repeated_name: with_entry(true, |entry| entry[3] = b'0') => "twice";
    descriptor_inside_other_data: with_entry(true, |entry| entry[7] = 0x10) => "overlaps";
    data_past_the_end: with_entry(true, |entry| entry[26..34].fill(0xFF)) => "past the end";
    repeated_key: write_file(&[], &[metadata(), metadata()].concat()) => "twice";
    finish_after_a_short_buffer: finish_after(|| Ok(0)) => "earlier write failed";
    finish_after_a_failed_write:
        finish_after(|| Err(Error::Io(std::io::Error::other("full")))) => "earlier write failed";
}

#[test]
fn checksums_continue_from_any_split() {
    assert_eq!(crc32c(b"123456789"), 0xE306_9283);
    let bytes: Vec<u8> = (0..1000u32).map(|at| (at * at % 251) as u8).collect();
    for (front, back) in [0, 1, 9, 500, 1000].map(|at| bytes.split_at(at)) {
        assert_eq!(crc32c_append(crc32c(front), back), crc32c(&bytes));
    }
}
