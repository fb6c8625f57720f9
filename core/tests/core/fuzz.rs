//! Damaged descriptors, files and streams are refused or read, without a panic.

use hry_core::descriptor::TensorDescriptor;
use hry_core::file::TRAILER_LENGTH;
use hry_core::kernels::Detail;
use hry_core::values::{Decoder, check_buffer_sizes, row_window};
use hry_core::{Result, Tensor, crc32c};
use rand::prelude::*;

use crate::container::{
    footer, metadata, read_file, read_stream, samples, write_file, write_stream,
};
use crate::fuzzer::{fuzz, mutate, mutate_in_place};
use crate::generate::Owned;

fn seeds() -> Vec<Owned> {
    samples(&mut SmallRng::seed_from_u64(5), 1)
}

/// Decodes both ends, where a wrong bound would show, and all of a small tensor.
fn decode(tensor: Owned) -> Result<()> {
    let descriptor = tensor.descriptor().clone();
    let last_row = descriptor.shape().first().map_or(0..0, |&rows| rows.saturating_sub(1)..rows);
    if let Some(window) = row_window(&descriptor, last_row) {
        let pieces = window
            .ranges
            .iter()
            .zip(tensor.buffers())
            .map(|(range, bytes)| &bytes[range.start as usize..range.end as usize]);
        if let Ok(decoder) = Tensor::new(window.descriptor, pieces.collect()).and_then(Decoder::new)
        {
            decoder.decode(0..decoder.len().min(64));
        }
    }
    if let Ok(leaf) = Tensor::new(descriptor, tensor.buffers().iter().map(Vec::as_slice).collect())
    {
        check_buffer_sizes(&leaf)?;
    }
    let decoder = Decoder::new(tensor)?;
    let (len, count) = (decoder.len(), decoder.len().min(64));
    for range in [0..count, len - count..len] {
        assert_eq!(decoder.decode(range).values().len() as u64, count);
    }
    if len <= 4096 {
        assert_eq!(decoder.summarize(0..len, Detail::Full).count(), len);
        decoder.check_codes()?;
    }
    Ok(())
}

#[test]
fn descriptors() {
    let seeds = seeds();
    fuzz(30_000, |rng| {
        let [tensor, other] =
            [(); 2].map(|()| *seeds.choose(rng).unwrap().nodes().choose(rng).unwrap());
        let mut bytes = tensor.descriptor().encode().unwrap();
        mutate(rng, &mut bytes, &other.descriptor().encode().unwrap());
        let Ok(descriptor) = TensorDescriptor::decode(&bytes) else { return false };
        assert!(bytes.starts_with(&descriptor.encode().unwrap()));
        // The buffers are made to fit, so that the decoders are reached.
        let buffer = |(at, handle): (usize, &hry_core::BufferHandle)| {
            let mut bytes = tensor.buffers().get(at).cloned().unwrap_or_default();
            bytes.resize(handle.byte_size().min(1 << 16) as usize, 1);
            bytes
        };
        let buffers = descriptor.buffers().iter().enumerate().map(buffer).collect();
        Tensor::new(descriptor, buffers).and_then(decode).is_ok()
    });
}

#[test]
fn streams() {
    let streams: Vec<_> = seeds().chunks(1).map(write_stream).collect();
    fuzz(30_000, |rng| {
        let [mut bytes, other] = [(); 2].map(|()| streams.choose(rng).unwrap().clone());
        mutate(rng, &mut bytes, &other);
        read_stream(&bytes).is_ok_and(|tensors| tensors.into_iter().try_for_each(decode).is_ok())
    });
}

#[test]
fn containers() {
    let files: Vec<_> =
        seeds().chunks(2).map(|pair| write_file(pair, &metadata()).unwrap()).collect();
    fuzz(20_000, |rng| {
        let mut bytes = files.choose(rng).unwrap().clone();
        let (entries, trailer) = (footer(&bytes).unwrap().entries, bytes.len() - TRAILER_LENGTH);
        let [index, _, kv] =
            bytemuck::pod_read_unaligned::<[u64; 3]>(&bytes[trailer..][..24]).map(|at| at as usize);
        let descriptor = entries
            .choose(rng)
            .map(|entry| entry.descriptor.start as usize..entry.descriptor.end as usize);
        let parts = [
            0..64,
            descriptor.unwrap(),
            kv..index,
            index..trailer,
            index..trailer,
            trailer..bytes.len(),
        ];
        let part = parts.choose(rng).unwrap().clone();
        mutate_in_place(rng, &mut bytes[part]);
        let checksum = crc32c(&bytes[index..trailer]);
        bytes[trailer + 28..][..4].copy_from_slice(&checksum.to_le_bytes());
        read_file(&bytes).is_ok_and(|tensors| tensors.into_iter().try_for_each(decode).is_ok())
    });
}
