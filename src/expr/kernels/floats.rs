//! Floats with one NaN and one zero.

use crate::mapping::tensor_type::contains_type;
use arrow::array::{Array, ArrayRef, AsArray, make_array};
use arrow::datatypes::{ArrowPrimitiveType, DataType, Float16Type, Float32Type, Float64Type};
use datafusion::common::Result;
use half::f16;
use std::sync::Arc;

pub(crate) trait Float: Copy {
    fn canonical(self) -> Self;
    fn is_canonical(self) -> bool;
}

macro_rules! float {
    ($float:ty, $zero:expr) => {
        impl Float for $float {
            fn canonical(self) -> Self {
                // Adding zero turns the negative zero into the positive.
                if self.is_nan() { Self::NAN } else { self + $zero }
            }

            fn is_canonical(self) -> bool {
                self.to_bits() == self.canonical().to_bits()
            }
        }
    };
}

float!(f16, f16::ZERO);
float!(f32, 0.0);
float!(f64, 0.0);

pub(crate) fn has_floats(data_type: &DataType) -> bool {
    contains_type(data_type, &DataType::is_floating)
}

pub(crate) fn canonical_array(array: &ArrayRef) -> Result<ArrayRef> {
    fn flat<T: ArrowPrimitiveType<Native: Float>>(array: &ArrayRef) -> ArrayRef {
        let floats = array.as_primitive::<T>();
        // Without an early exit, the test is vectorized.
        if floats.values().iter().fold(true, |all, value| all & value.is_canonical()) {
            return Arc::clone(array);
        }
        Arc::new(floats.unary::<_, T>(Float::canonical))
    }
    Ok(match array.data_type() {
        DataType::Float16 => flat::<Float16Type>(array),
        DataType::Float32 => flat::<Float32Type>(array),
        DataType::Float64 => flat::<Float64Type>(array),
        nested if has_floats(nested) => {
            let data = array.to_data();
            let child =
                |child: &_| Ok(canonical_array(&make_array(Clone::clone(child)))?.to_data());
            let children = data.child_data().iter().map(child).collect::<Result<_>>()?;
            make_array(data.into_builder().child_data(children).build()?)
        }
        _ => Arc::clone(array),
    })
}
