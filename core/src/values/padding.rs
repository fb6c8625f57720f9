//! Whether a block-quantized tensor's partial blocks were padded.
//!
//! The specification asks for padding, which contradicts row-major addressing, and writers do
//! either. Only the bytes can tell.

use super::PIECE;
use super::addressing::{Addressing, strides};
use super::codes::Packed;
use crate::Result;
use crate::descriptor::TensorDescriptor;
use crate::error::invalid;
use crate::layout::LayoutDescriptor;

/// The shape with whole blocks, if the layout's addresses would depend on such padding.
pub(super) fn ambiguous_shape(descriptor: &TensorDescriptor) -> Option<Vec<u64>> {
    let parameters = descriptor.quantization()?.parameter_buffers()?;
    let (axis, shape) = (parameters.axis, descriptor.shape());
    let slower_axes = match descriptor.layout() {
        LayoutDescriptor::RowMajor => &shape[..axis],
        LayoutDescriptor::ColumnMajor => &shape[axis + 1..],
        _ => return None,
    };
    let mut padded = shape.to_vec();
    padded[axis] = shape[axis].checked_next_multiple_of(parameters.block_size?)?;
    let elements = crate::shape::checked_product(padded.iter().copied())?;
    let room = descriptor.buffers()[0].byte_size() - descriptor.byte_offset();
    let fits = crate::element::packed_size(elements, descriptor.element_type().bits()) <= room;
    (fits && padded != **shape && slower_axes.iter().any(|&size| size > 1)).then_some(padded)
}

/// The strides to read with if the tensor is padded, judged by which reading has zero padding.
pub(super) fn padded_strides(
    descriptor: &TensorDescriptor,
    data: Packed,
) -> Result<Option<Vec<i64>>> {
    let Some(padded) = ambiguous_shape(descriptor) else { return Ok(None) };
    let shape = descriptor.shape();
    let padded_strides = strides(descriptor.layout(), &padded);
    let count = |addressing: Option<&Addressing>, end: u64| -> usize {
        let (mut offsets, mut codes) = (Vec::new(), Vec::new());
        let nonzero = |start: u64| {
            let range = start..end.min(start + PIECE as u64);
            match addressing {
                Some(addressing) => addressing.locate(shape, &[], range, &mut offsets),
                None => offsets = (range.start as i64..range.end as i64).collect(),
            }
            data.gather(&offsets, &mut codes);
            codes.iter().filter(|&&code| code != 0).count()
        };
        (0..end).step_by(PIECE).map(nonzero).sum()
    };
    // A reading has zero padding if it sees every code that is not zero.
    let (elements, nonzero) = (shape.elements()?, count(None, padded.iter().product()));
    let as_plain = count(None, elements) == nonzero;
    let as_padded = count(Some(&Addressing::Strided(padded_strides.clone())), elements) == nonzero;
    let first_line = match descriptor.layout() {
        LayoutDescriptor::RowMajor => first_line(shape.iter().zip(&padded).rev()),
        _ => first_line(shape.iter().zip(&padded)),
    };
    match (as_plain, as_padded) {
        (true, false) => Ok(None),
        (false, true) => Ok(Some(padded_strides)),
        // The readings agree up to the first padding.
        (true, true) if count(None, first_line) == nonzero => Ok(None),
        _ => Err(invalid!("its bytes do not show whether its partial blocks are padded")),
    }
}

fn first_line<'a>(fastest_first: impl Iterator<Item = (&'a u64, &'a u64)>) -> u64 {
    let mut elements = 1;
    for (size, padded) in fastest_first {
        elements *= size;
        if size != padded {
            break;
        }
    }
    elements
}
