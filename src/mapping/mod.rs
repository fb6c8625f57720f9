//! One tensor as one Arrow array and field, and back.
//!
//! A tensor's axis 0 becomes the rows. What remains is a scalar or an `arrow.fixed_shape_tensor`.
//!
//! ```
//! use arrow::buffer::Buffer;
//! use hry::core::{ElementType, Shape, Tensor, descriptor::TensorDescriptor};
//! use hry::mapping::{self, Mode, TensorType};
//!
//! let descriptor = TensorDescriptor::dense(ElementType::Float32, Shape::new(vec![2, 3])?)?;
//! let tensor = Tensor::new(descriptor, vec![Buffer::from_vec(vec![1f32, 2., 3., 4., 5., 6.])])?;
//!
//! let (field, array) = mapping::to_arrow("weights", &tensor, Mode::Values)?;
//! assert_eq!(array.len(), 2);
//! assert_eq!(TensorType::of(&field)?.unwrap().shape, [3]);
//!
//! // Neither direction copied the data.
//! let back = mapping::from_arrow(&field, &array)?;
//! assert_eq!(back.buffers()[0].as_ptr(), tensor.buffers()[0].as_ptr());
//! # Ok::<(), hry::Error>(())
//! ```

pub(crate) mod import;
pub(crate) mod rows;
pub(crate) mod sections;
pub(crate) mod size;
pub(crate) mod stored;
mod tensor;
pub(crate) mod tensor_type;
pub(crate) mod values;
pub(crate) mod view;

pub use sections::{DESCRIPTOR_KEY, QUANTIZATION_KEY, STATISTICS_KEY};
pub use stored::STORED_TENSOR;
pub use tensor::{Mode, from_arrow, to_arrow};
pub(crate) use tensor::{dense_tensor, flat_values, value_field};
pub use tensor_type::{FIXED_SHAPE_TENSOR, TensorType};
