//! Fields that are NULL wherever their struct is.

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StructArray, UInt64Array};
use arrow::compute::{nullif, take};
use arrow::datatypes::DataType;
use datafusion::common::Result;
use std::sync::Arc;

pub(crate) fn null_fields(array: &ArrayRef) -> Result<ArrayRef> {
    if let Some(dictionary) = array.as_any_dictionary_opt() {
        return Ok(dictionary.with_values(null_fields(dictionary.values())?));
    }
    if array.as_map_opt().is_some_and(|maps| maps.null_count() > 0) {
        // Taking a null leaves its entries behind.
        return Ok(take(array, &UInt64Array::from_iter_values(0..array.len() as u64), None)?);
    }
    let Some(parent) = array.as_struct_opt().filter(|parent| parent.null_count() > 0) else {
        return Ok(Arc::clone(array));
    };
    let (fields, children, nulls) = parent.clone().into_parts();
    let is_null = nulls.as_ref().map(|nulls| BooleanArray::from(!nulls.inner()));
    let mask = |child: ArrayRef| match (child.data_type(), &is_null) {
        // These types have no validity bitmap.
        (DataType::Null | DataType::Union(..) | DataType::RunEndEncoded(..), _) | (_, None) => {
            Ok(child)
        }
        (_, Some(is_null)) => nullif(&child, is_null),
    };
    let children = children.into_iter().map(mask).collect::<Result<_, _>>()?;
    Ok(Arc::new(StructArray::try_new_with_length(fields, children, nulls, parent.len())?))
}
