//! Columns of other formats as SQL shows them: in logical order, and without stale metadata.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, Int32Array, StructArray, make_array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use serde_json::{Map, Value};

use super::rows::{Shapes, TensorRows};
use super::sections::{COLUMNS_KEY, SECTION_KEYS};
use super::tensor_type::{
    TensorType, VARIABLE_SHAPE_TENSOR, item, map_children, permute, with_extension,
};
use crate::Result;
use crate::error::{Context, invalid};

pub(crate) fn logical_schema(stored: &Schema) -> Result<Schema> {
    let fields = stored.fields().iter().map(|field| logical_field(field).in_column(field.name()));
    let mut metadata = stored.metadata().clone();
    // These describe the file that the rows came from, and would be false of any other.
    metadata.retain(|key, _| key != COLUMNS_KEY && key != "content_defined_chunking");
    Ok(Schema::new_with_metadata(fields.collect::<Result<Vec<_>>>()?, metadata))
}

fn permutation(field: &Field) -> Result<Option<Vec<usize>>> {
    let tensor =
        match (field.extension_type_name(), field.extension_type_metadata(), field.data_type()) {
            (Some(VARIABLE_SHAPE_TENSOR), Some(json), DataType::Struct(parts))
                if !json.is_empty() =>
            {
                let Some(DataType::FixedSizeList(_, rank)) =
                    parts.get(1).map(|shape| shape.data_type())
                else {
                    return Err(invalid!("invalid {VARIABLE_SHAPE_TENSOR} column"));
                };
                let tensor: TensorType = serde_json::from_str(json)?;
                tensor.check_rank(*rank as usize)?;
                Some(tensor)
            }
            _ => TensorType::of(field)?,
        };
    Ok(tensor.and_then(|tensor| tensor.effective_permutation().map(<[_]>::to_vec)))
}

/// Whether the field, or one that it nests, is a tensor whose axes are stored in another order.
fn is_permuted(field: &Field) -> bool {
    let mut found = matches!(permutation(field), Ok(Some(_)));
    map_children(field.data_type(), |child| {
        found |= is_permuted(child);
        Arc::clone(child)
    });
    found
}

fn logical_field(stored: &Field) -> Result<Field> {
    let mut field = stored.clone();
    field.metadata_mut().retain(|key, _| !SECTION_KEYS.contains(&key.as_str()));
    if let Some(tensor) = TensorType::of(stored)? {
        // Writing the JSON again also mends what pyarrow would reject.
        return tensor.logical().label(field);
    }
    let Some(axes) = permutation(stored)? else {
        let mut failure = None;
        let logical = map_children(stored.data_type(), |child| match logical_field(child) {
            Ok(logical) if is_permuted(child) => logical.into(),
            other => {
                failure = failure.take().or(other.err());
                Arc::clone(child)
            }
        });
        return failure.map_or(Ok(field.with_data_type(logical)), Err);
    };
    let mut json: Map<String, Value> =
        serde_json::from_str(stored.extension_type_metadata().unwrap_or_default())?;
    json.retain(|key, value| !key.starts_with("permutation") && !value.is_null());
    for per_axis in
        json.values_mut().filter_map(Value::as_array_mut).filter(|list| list.len() == axes.len())
    {
        *per_axis = permute(per_axis, &axes);
    }
    Ok(with_extension(field, VARIABLE_SHAPE_TENSOR, Value::Object(json).to_string()))
}

pub(crate) fn logical_array(stored: &Field, array: ArrayRef) -> Result<ArrayRef> {
    let Some(axes) = permutation(stored)? else { return logical_children(stored, array) };
    let rows = TensorRows::new(stored, &array)?.transpose(&axes)?;
    let DataType::Struct(parts) = stored.data_type() else {
        return Ok(cast(&rows.to_array()?, stored.data_type())?);
    };
    let sizes = (0..rows.len()).flat_map(|row| rows.shapes.of_row(row)).map(|&size| size as i32);
    let shapes = FixedSizeListArray::try_new(
        item(DataType::Int32),
        axes.len() as i32,
        Arc::new(Int32Array::from_iter_values(sizes)),
        None,
    )?;
    let dimensions = rows.segments.iter().map(|segment| segment.len()).collect();
    let data = TensorRows { shapes: Shapes::Varying { rank: 1, dimensions }, nulls: None, ..rows }
        .to_array()?;
    let columns = vec![cast(&data, parts[0].data_type())?, cast(&shapes, parts[1].data_type())?];
    Ok(Arc::new(StructArray::try_new(parts.clone(), columns, array.as_struct().nulls().cloned())?))
}

fn logical_children(stored: &Field, array: ArrayRef) -> Result<ArrayRef> {
    if !is_permuted(stored) {
        return Ok(array);
    }
    let mut fields = Vec::new();
    map_children(stored.data_type(), |child| {
        fields.push(Arc::clone(child));
        Arc::clone(child)
    });
    let data = array.to_data();
    let mut children = Vec::new();
    for (field, child) in fields.iter().zip(data.child_data()) {
        children.push(logical_array(field, make_array(child.clone()))?.to_data());
    }
    let logical = logical_field(stored)?.data_type().clone();
    Ok(make_array(data.into_builder().data_type(logical).child_data(children).build()?))
}
