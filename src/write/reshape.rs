//! Making tensor columns, on request, from vectors as other tools store them.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Float64Array, RecordBatch, RecordBatchOptions, UInt8Array,
    new_empty_array,
};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Float64Type, Int64Type, Schema, SchemaRef};

use crate::Result;
use crate::error::{Context, ensure, invalid};
use crate::mapping::rows::{Shapes, TensorRows};
use crate::mapping::tensor_type::{
    EXTENSION_METADATA, EXTENSION_NAME, has_lost_shape, item, list_size,
};
use crate::mapping::values::{value_bytes, value_type};

pub(super) struct Reshape {
    input: SchemaRef,
    pub schema: SchemaRef,
    shapes: Vec<(usize, Vec<usize>)>,
}

impl Reshape {
    pub fn new(input: &SchemaRef, shapes: &[(String, Vec<usize>)]) -> Result<Self> {
        let mut fields: Vec<Field> =
            input.fields().iter().map(|field| Field::clone(field)).collect();
        // Other readers reject a tensor type without its shape.
        for field in fields.iter_mut().filter(|field| has_lost_shape(field)) {
            field
                .metadata_mut()
                .retain(|key, _| key != EXTENSION_NAME && key != EXTENSION_METADATA);
        }
        let (input, mut found) = (
            Arc::new(Schema::new_with_metadata(fields.clone(), input.metadata().clone())),
            Vec::new(),
        );
        for (name, shape) in shapes {
            let index = input
                .index_of(name)
                .map_err(|_| invalid!("there is no column `{name}` to give a shape"))?;
            let field = &mut fields[index];
            let tensor = to_tensors(field, &new_empty_array(field.data_type()), shape)
                .and_then(|rows| rows.field(name))
                .in_column(name)?;
            field.metadata_mut().extend(tensor.metadata().clone());
            field.set_data_type(tensor.data_type().clone());
            found.push((index, shape.clone()));
        }
        Ok(Self {
            schema: Arc::new(Schema::new_with_metadata(fields, input.metadata().clone())),
            input,
            shapes: found,
        })
    }

    pub fn apply(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        let mut columns = batch.columns().to_vec();
        for (index, shape) in &self.shapes {
            let field = self.input.field(*index);
            columns[*index] = to_tensors(field, batch.column(*index), shape)
                .and_then(|rows| rows.to_array())
                .in_column(field.name())?;
        }
        Ok(RecordBatch::try_new_with_options(
            Arc::clone(&self.schema),
            columns,
            &RecordBatchOptions::new().with_row_count(Some(batch.num_rows())),
        )?)
    }
}

fn to_tensors(field: &Field, array: &ArrayRef, shape: &[usize]) -> Result<TensorRows> {
    let (size, nulls) = (list_size(shape)? as usize, array.nulls().cloned());
    let rows = match array.data_type() {
        &DataType::FixedSizeBinary(width) => {
            let bytes = Arc::new(UInt8Array::new(value_bytes(array, width as usize).into(), None));
            TensorRows::compact(bytes, array.len(), Shapes::Fixed(vec![width as usize]), nulls)
        }
        DataType::Struct(parts)
            if parts.iter().map(|part| part.name()).eq(["type", "size", "indices", "values"]) =>
        {
            TensorRows::compact(
                spark_vectors(array, size)?,
                array.len(),
                Shapes::Fixed(vec![size]),
                nulls,
            )
        }
        _ => TensorRows::new(field, array)?,
    };
    ensure!(
        value_type(rows.values.data_type()).is_some() && rows.shapes.rank() > 0,
        "{} cannot be made into tensors",
        array.data_type()
    );
    // Nested lists have a shape of their own, which must not be silently reinterpreted.
    let nested =
        matches!(rows.shapes, Shapes::Varying { rank, .. } if rank == shape.len() && rank > 1);
    if let Some(row) = rows.valid_rows().find(|&row| nested && rows.shapes.of_row(row) != shape) {
        return Err(invalid!("its shape is {:?}, not {shape:?}", rows.shapes.of_row(row))
            .at_row(row as u64));
    }
    TensorRows { dim_names: None, ..rows }.reshape(shape.to_vec())
}

/// Spark's vector is dense if its `type` is 1, and sparse if it is 0.
fn spark_vectors(array: &ArrayRef, size: usize) -> Result<ArrayRef> {
    let parts = array.as_struct().columns();
    let (kinds, sizes) = (cast(&parts[0], &DataType::Int64)?, cast(&parts[1], &DataType::Int64)?);
    let indices = cast(&parts[2], &DataType::List(item(DataType::Int64)))?;
    let values = cast(&parts[3], &DataType::List(item(DataType::Float64)))?;
    let mut out = vec![0.0; array.len() * size];
    for row in (0..array.len()).filter(|&row| array.is_valid(row)) {
        let (indices, values) =
            (indices.as_list::<i32>().value(row), values.as_list::<i32>().value(row));
        let (indices, values) = (
            indices.as_primitive::<Int64Type>().values(),
            values.as_primitive::<Float64Type>().values(),
        );
        let (dense, out) =
            (kinds.as_primitive::<Int64Type>().value(row) == 1, &mut out[row * size..][..size]);
        let length =
            if dense { values.len() as i64 } else { sizes.as_primitive::<Int64Type>().value(row) };
        let mut fill = || {
            ensure!(length == size as i64, "the shape takes {size} values, but it has {length}");
            ensure!(
                dense
                    || (indices.len() == values.len()
                        && indices.iter().all(|index| (0..length).contains(index))),
                "its sparse indices are invalid"
            );
            values.iter().enumerate().for_each(|(entry, &value)| {
                out[if dense { entry } else { indices[entry] as usize }] = value
            });
            Ok(())
        };
        fill().map_err(|error: crate::Error| error.at_row(row as u64))?;
    }
    Ok(Arc::new(Float64Array::from(out)))
}
