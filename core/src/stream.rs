//! The stream format: each descriptor followed by its buffers, with no names and no padding.

use std::io::{Read, Write};

use crate::descriptor::{PREFIX_LENGTH, TensorDescriptor};
use crate::error::ensure;
use crate::{Result, Tensor};

/// Writes a tensor and its members.
pub fn write_tensor<B: std::ops::Deref<Target = [u8]>>(
    out: &mut impl Write,
    tensor: &Tensor<B>,
) -> Result<()> {
    for node in tensor.nodes() {
        out.write_all(&node.descriptor().encode()?)?;
        node.buffers().iter().try_for_each(|buffer| out.write_all(buffer))?;
    }
    Ok(())
}

/// Reads the next tensor with its members, or `None` at the end of the stream.
pub fn read_tensor(input: &mut impl Read) -> Result<Option<Tensor<Vec<u8>>>> {
    let mut read_node = || -> Result<_> {
        let Some((descriptor, _)) = read_descriptor(input)? else { return Ok(None) };
        let mut buffers = vec![Vec::new(); descriptor.buffers().len()];
        for (buffer, handle) in buffers.iter_mut().zip(descriptor.buffers()) {
            read_exactly(input, handle.byte_size(), buffer)?;
        }
        Ok(Some((descriptor, buffers)))
    };
    Tensor::from_nodes(&mut std::iter::from_fn(|| read_node().transpose()))
}

/// Reads the next descriptor and gives it with its length, or `None` at the end of the stream.
pub fn read_descriptor(input: &mut impl Read) -> Result<Option<(TensorDescriptor, usize)>> {
    let mut bytes = Vec::new();
    if input.take(PREFIX_LENGTH as u64).read_to_end(&mut bytes)? == 0 {
        return Ok(None);
    }
    let length = TensorDescriptor::encoded_length(&bytes)?;
    read_exactly(input, (length - PREFIX_LENGTH) as u64, &mut bytes)?;
    Ok(Some((TensorDescriptor::decode(&bytes)?, length)))
}

/// Grows `out` as bytes arrive, so that a false length cannot allocate what is not there.
fn read_exactly(input: &mut impl Read, length: u64, out: &mut Vec<u8>) -> Result<()> {
    let read = input.take(length).read_to_end(out)?;
    ensure!(read as u64 == length, "the stream is truncated");
    Ok(())
}
