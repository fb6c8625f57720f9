//! Which bytes a range of rows needs.

use std::ops::Range;

use super::{addressing, has_bytewise_size, padding};
use crate::descriptor::TensorDescriptor;
use crate::element::packed_size;
use crate::layout::LayoutDescriptor;
use crate::shape::checked_product;
use crate::{ElementType, Shape};

/// Some rows of a tensor, as a smaller tensor.
#[derive(Debug)]
pub struct RowWindow {
    /// The row of the whole tensor at which the window starts: the nearest on a byte boundary.
    pub first_row: u64,
    /// Describes the window.
    pub descriptor: TensorDescriptor,
    /// The bytes that it takes from each buffer of the whole tensor.
    pub ranges: Vec<Range<u64>>,
}

/// A window that includes `rows`, or `None` if reading any row needs the whole tensor.
pub fn row_window(tensor: &TensorDescriptor, rows: Range<u64>) -> Option<RowWindow> {
    let (shape, layout, bits) = (tensor.shape(), tensor.layout(), tensor.element_type().bits());
    let linear = matches!(layout, LayoutDescriptor::RowMajor | LayoutDescriptor::Strided { .. });
    let unambiguous = !has_bytewise_size(tensor) && padding::ambiguous_shape(tensor).is_none();
    if !linear || !unambiguous || shape.elements().ok()? == 0 || shape.is_empty() || rows.is_empty()
    {
        return None;
    }
    rows.end.le(&shape[0]).then_some(())?;
    let strides: Vec<u64> = addressing::strides(layout, shape)
        .into_iter()
        .map(u64::try_from)
        .collect::<Result<_, _>>()
        .ok()?;
    let row_extent = (1..shape.rank())
        .try_fold(1u64, |extent, axis| {
            extent.checked_add(strides[axis].checked_mul(shape[axis] - 1)?)
        })
        .filter(|&extent| extent <= strides[0])?;
    let row_bits = strides[0].checked_mul(bits.into())?;
    let first_row = rows.start - rows.start % (8 >> row_bits.trailing_zeros().min(3));
    let bytes_before =
        |elements: u64| tensor.byte_offset().checked_add(packed_size(elements, bits));
    let end = strides[0].checked_mul(rows.end - 1)?.checked_add(row_extent)?;

    let mut ranges: Vec<_> = tensor.buffers().iter().map(|handle| 0..handle.byte_size()).collect();
    ranges[0] = bytes_before(strides[0] * first_row)?..bytes_before(end)?;
    if let Some(parameters) = tensor.quantization().and_then(|scheme| scheme.parameter_buffers()) {
        let axis = parameters.axis;
        let per_row = match parameters.block_size {
            _ if parameters.zero_points == Some(parameters.scales) => return None,
            Some(_) if axis == 0 => return None,
            Some(block) => {
                let others =
                    (1..shape.rank()).filter(|&other| other != axis).map(|other| shape[other]);
                Some(checked_product(others)? * shape[axis].div_ceil(block))
            }
            None => (axis == 0).then_some(1),
        };
        let arrays = [
            (Some(parameters.scales), parameters.scale_type),
            (parameters.zero_points, ElementType::Int32),
        ];
        for (buffer, ty) in arrays {
            if let Some((buffer, per_row)) = buffer.zip(per_row) {
                ranges[buffer] =
                    ty.buffer_size(first_row * per_row)..ty.buffer_size(rows.end * per_row);
            }
        }
    }
    // A short buffer is left to the decoder of the whole tensor, which says what is wrong.
    if ranges.iter().zip(tensor.buffers()).any(|(range, handle)| range.end > handle.byte_size()) {
        return None;
    }
    let mut window_shape = shape.to_vec();
    window_shape[0] = rows.end - first_row;
    let descriptor = TensorDescriptor::host(
        tensor.element_type(),
        Shape::new(window_shape).ok()?,
        // Explicit strides keep a small window from being taken for padded blocks.
        LayoutDescriptor::Strided { strides: addressing::strides(layout, shape) },
        &ranges.iter().map(|range| range.end - range.start).collect::<Vec<_>>(),
        tensor.quantization().cloned(),
    );
    Some(RowWindow { first_row, descriptor: descriptor.ok()?, ranges })
}
