//! A whole tensor to an array, and back.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, FixedSizeListArray};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, Field};
use hry_core::descriptor::TensorDescriptor;
use hry_core::encode::Packer;
use hry_core::layout::LayoutDescriptor;
use hry_core::values::{Decoder, ValueType, value_form};
use hry_core::{ElementType, Shape, Tensor};

use super::rows::TensorRows;
use super::sections;
use super::stored::{self, Named};
use super::tensor_type::{TensorType, permute};
use super::values::{self, Numbers};
use super::view::row_major_strides;
use crate::Result;
use crate::error::{Context, ensure, invalid};

/// What [`to_arrow`] makes of a tensor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Values in logical row-major order.
    #[default]
    Values,
    /// Values, left in their stored order if that is a permutation of the axes after the first.
    /// The field then has a `permutation`, which many engines ignore.
    Permuted,
    /// One row of [`STORED_TENSOR`](super::STORED_TENSOR), which works for any tensor.
    Raw,
}

/// The field of a tensor's values. A scalar is a column of one row.
pub(crate) fn value_field(name: &str, descriptor: &TensorDescriptor) -> Result<Field> {
    let (value_type, shape) = value_form(descriptor)?;
    let row: Vec<usize> =
        shape.iter().skip(descriptor.shape().rank().min(1)).map(|&size| size as usize).collect();
    match row.is_empty() {
        true => Ok(Field::new(name, values::data_type(value_type), false)),
        false => TensorType::new(row).field(name, values::data_type(value_type), false),
    }
}

/// Maps a tensor to an array, without a copy if its bytes are already what Arrow wants.
///
/// The field's metadata shows the descriptor's sections as JSON.
pub fn to_arrow(name: &str, tensor: &Tensor<Buffer>, mode: Mode) -> Result<(Field, ArrayRef)> {
    let map = || -> Result<_> {
        let descriptor = tensor.descriptor();
        Ok(match (mode, stored_order(descriptor)) {
            (Mode::Raw, _) => {
                let row = Named { name: name.to_owned(), tensor: tensor.clone() };
                (stored::field(name), stored::to_array(&[Some(row)])?)
            }
            (Mode::Permuted, Some(order)) => permuted(name, tensor, &order)?,
            _ => value_array(name, tensor)?,
        })
    };
    let (mut field, array) = map().in_tensor(name)?;
    field.metadata_mut().extend(sections::to_metadata(tensor.descriptor()));
    Ok((field, array))
}

/// All values of a tensor in row-major order.
pub(crate) fn flat_values(
    tensor: &Tensor<Buffer>,
    decoder: &Decoder,
    range: std::ops::Range<u64>,
) -> Numbers {
    match decoder.verbatim_range(range.clone()) {
        Some(bytes) => Numbers::new(
            decoder.value_type(),
            tensor.buffers()[0].slice_with_length(bytes.start, bytes.len()),
        ),
        None => decoder.decode(range).into(),
    }
}

fn value_array(name: &str, tensor: &Tensor<Buffer>) -> Result<(Field, ArrayRef)> {
    let field = value_field(name, tensor.descriptor())?;
    let decoder = Decoder::new(tensor.clone())?;
    let flat = flat_values(tensor, &decoder, 0..decoder.len()).into_array(None)?;
    let rows = tensor.descriptor().shape().first().map_or(1, |&rows| rows as usize);
    let array: ArrayRef = match field.data_type() {
        DataType::FixedSizeList(child, size) => Arc::new(FixedSizeListArray::try_new_with_length(
            Arc::clone(child),
            *size,
            flat,
            None,
            rows,
        )?),
        _ => flat,
    };
    Ok((field, array))
}

/// The axes from slowest to fastest, if the tensor is dense in that order and rows are slowest.
fn stored_order(descriptor: &TensorDescriptor) -> Option<Vec<usize>> {
    let LayoutDescriptor::Strided { strides } = descriptor.layout() else { return None };
    let mut order: Vec<usize> = (0..strides.len()).collect();
    order[1..].sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
    descriptor.shape().elements().ok()?;
    let shape: Vec<usize> =
        permute(descriptor.shape(), &order).into_iter().map(|size| size as usize).collect();
    let dense = order
        .iter()
        .zip(row_major_strides(&shape))
        .all(|(&axis, stride)| descriptor.shape()[axis] == 1 || strides[axis] == stride as i64);
    let plain = descriptor.quantization().is_none() && !descriptor.element_type().is_complex();
    (dense && plain && !order.is_sorted()).then_some(order)
}

fn permuted(name: &str, tensor: &Tensor<Buffer>, order: &[usize]) -> Result<(Field, ArrayRef)> {
    let descriptor = tensor.descriptor();
    let bytes = tensor.buffers()[0].slice(descriptor.byte_offset() as usize);
    let shape = Shape::new(permute(descriptor.shape(), order))?;
    let as_stored = TensorDescriptor::host(
        descriptor.element_type(),
        shape,
        LayoutDescriptor::RowMajor,
        &[bytes.len() as u64],
        None,
    )?;
    let (field, array) = value_array(name, &Tensor::new(as_stored, vec![bytes])?)?;
    let mut inverse: Vec<usize> = (0..order.len() - 1).collect();
    inverse.sort_by_key(|&stored| order[stored + 1]);
    let tensor_type =
        TensorType { permutation: Some(inverse), ..TensorType::of(&field)?.unwrap_or_default() };
    Ok((tensor_type.label(field)?, array))
}

/// Maps an array without nulls to a tensor whose axis 0 is its rows, without a copy unless it
/// holds booleans. A `permutation` becomes strides.
///
/// One row of [`STORED_TENSOR`](super::STORED_TENSOR) gives back the tensor that it holds.
pub fn from_arrow(field: &Field, array: &ArrayRef) -> Result<Tensor<Buffer>> {
    let map = || {
        if stored::is_stored(array.data_type()) {
            let row = <[_; 1]>::try_from(stored::from_array(array)?).ok().and_then(|[row]| row);
            return row
                .map(|row| row.tensor)
                .ok_or_else(|| invalid!("expected exactly one stored tensor"));
        }
        let rows = TensorRows::new(field, array)?.masking_null_elements();
        ensure!(rows.null_count() == 0, "a tensor cannot hold nulls");
        let shape: Vec<usize> = [&[rows.len()], rows.common_shape()?].concat();
        let tensor = dense_tensor(&rows.compact_values()?, &shape)?;
        let tensor_type = TensorType::of(field)?.unwrap_or_default();
        let Some(axes) = tensor_type.effective_permutation() else { return Ok(tensor) };
        let order: Vec<usize> = [0].into_iter().chain(axes.iter().map(|axis| axis + 1)).collect();
        let strides = permute(&row_major_strides(&shape), &order)
            .into_iter()
            .map(|stride| stride as i64)
            .collect();
        let (stored, layout) = (tensor.descriptor(), LayoutDescriptor::Strided { strides });
        let shape = Shape::new(permute(stored.shape(), &order))?;
        let descriptor = TensorDescriptor::host(
            stored.element_type(),
            shape,
            layout,
            &[stored.byte_size()],
            None,
        )?;
        Ok(Tensor::new(descriptor, tensor.buffers().to_vec())?)
    };
    map().in_column(field.name())
}

/// A row-major tensor of the values of a flat array.
pub(crate) fn dense_tensor(flat: &dyn Array, shape: &[usize]) -> Result<Tensor<Buffer>> {
    let Numbers { value_type, mut bytes } = Numbers::of(flat)?;
    if value_type == ValueType::Bool {
        let mut packer = Packer::new(ElementType::Bool);
        bytes = [packer.push(bytes.to_vec()), packer.finish()].concat().into();
    }
    let shape = Shape::new(shape.iter().map(|&size| size as u64).collect())?;
    Ok(Tensor::new(TensorDescriptor::dense(value_type.element_type(), shape)?, vec![bytes])?)
}
