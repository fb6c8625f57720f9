//! One tensor to an Arrow array and back, through the public API.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::buffer::Buffer;
use arrow::datatypes::{DataType, Float32Type};
use hry::core::descriptor::TensorDescriptor;
use hry::core::layout::LayoutDescriptor;
use hry::core::{ElementType, Shape, Tensor};
use hry::mapping::{Mode, TensorType, from_arrow, to_arrow};

/// A `[2, 3, 4, 5]` tensor in which each value is its own position in the buffer.
fn counting(layout: LayoutDescriptor) -> Tensor<Buffer> {
    let shape = Shape::new(vec![2, 3, 4, 5]).unwrap();
    let descriptor =
        TensorDescriptor::host(ElementType::Float32, shape, layout, &[480], None).unwrap();
    let values: Vec<f32> = (0..120u8).map(f32::from).collect();
    Tensor::new(descriptor, vec![Buffer::from_vec(values)]).unwrap()
}

fn floats(array: &ArrayRef) -> &Buffer {
    array.as_fixed_size_list().values().as_primitive::<Float32Type>().values().inner()
}

#[test]
fn a_row_major_tensor_is_not_copied() {
    let tensor = counting(LayoutDescriptor::RowMajor);
    let (field, array) = to_arrow("t", &tensor, Mode::Values).unwrap();
    assert_eq!(TensorType::of(&field).unwrap(), Some(TensorType::new(vec![3, 4, 5])));
    assert_eq!(floats(&array).as_ptr(), tensor.buffers()[0].as_ptr());
    assert_eq!(from_arrow(&field, &array).unwrap(), tensor);

    let second_row = from_arrow(&field, &array.slice(1, 1)).unwrap();
    assert_eq!(second_row.descriptor().shape().to_vec(), [1, 3, 4, 5]);
    assert_eq!(second_row.buffers()[0].as_ptr(), tensor.buffers()[0].slice(240).as_ptr());
}

#[test]
fn a_permuted_tensor_is_transposed_or_labelled() {
    // A rotation of three axes is not its own inverse, so the direction of `permutation` shows.
    let tensor = counting(LayoutDescriptor::Strided { strides: vec![60, 1, 15, 3] });
    let position = |n: u8| n / 60 * 60 + n / 20 % 3 + n / 5 % 4 * 15 + n % 5 * 3;
    let transposed: Vec<f32> = (0..120).map(position).map(f32::from).collect();

    let (field, array) = to_arrow("t", &tensor, Mode::Values).unwrap();
    assert_eq!(TensorType::of(&field).unwrap(), Some(TensorType::new(vec![3, 4, 5])));
    assert_eq!(floats(&array).typed_data::<f32>().to_vec(), transposed);

    let (field, array) = to_arrow("t", &tensor, Mode::Permuted).unwrap();
    let stored = TensorType { permutation: Some(vec![2, 0, 1]), ..TensorType::new(vec![4, 5, 3]) };
    assert_eq!(TensorType::of(&field).unwrap(), Some(stored));
    assert_eq!(floats(&array).as_ptr(), tensor.buffers()[0].as_ptr());
    assert_eq!(from_arrow(&field, &array).unwrap(), tensor);
}

#[test]
fn raw_mode_keeps_the_descriptor_and_bytes() {
    let tensor = counting(LayoutDescriptor::ColumnMajor);
    let (field, array) = to_arrow("t", &tensor, Mode::Raw).unwrap();
    assert!(matches!(array.data_type(), DataType::Struct(_)));
    assert_eq!(array.len(), 1);
    assert_eq!(from_arrow(&field, &array).unwrap(), tensor);
}
