//! A tensor as a table of `observation_id`, `sample_id` and `data`.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, RecordBatch, StringArray};
use arrow::buffer::{Buffer, NullBuffer};
use arrow::datatypes::{DataType, Field, Schema};
use serde::{Deserialize, Serialize};

use super::{NdTensorDType, NdTensorInput};
use crate::Result;
use crate::error::{Context, ensure, invalid};
use crate::mapping::TensorType;
use crate::mapping::import::{logical_array, logical_schema};
use crate::mapping::rows::TensorRows;
use crate::mapping::tensor_type::{item, leaf_type, list_size};
use crate::mapping::values::{Numbers, cast, data_type};

/// The schema metadata that holds a [`Header`] as JSON.
const HEADER_KEY: &str = "hry.observations";
pub(super) const COLUMNS: [&str; 3] = ["observation_id", "sample_id", "data"];

/// What stays true of a tensor whichever of its rows a query keeps, unlike its fingerprint.
#[derive(Serialize, Deserialize)]
struct Header {
    tensor_id: String,
    representation_id: String,
    container: String,
    has_sample_ids: bool,
    has_row_presence: bool,
}

pub(super) fn texts(array: &ArrayRef) -> Result<Vec<String>> {
    ensure!(array.logical_null_count() == 0, "an id is null");
    Ok(cast(array, &DataType::LargeUtf8)?
        .as_string::<i64>()
        .iter()
        .flatten()
        .map(String::from)
        .collect())
}

impl NdTensorInput {
    /// The tensor as a table, in which `data` is null and zeroed where a row is absent.
    pub fn to_record_batch(&self) -> Result<RecordBatch> {
        self.validate()?;
        self.batch_of(0..self.shape[0])
    }

    pub(super) fn batch_of(&self, rows: std::ops::Range<usize>) -> Result<RecordBatch> {
        let (value_type, row_shape, width) =
            (self.dtype.value_type(), &self.shape[1..], self.row_bytes());
        let size = list_size(row_shape).map_err(|cause| invalid!("shape: {cause}"))?;
        let nulls =
            self.row_presence.as_ref().map(|presence| NullBuffer::from(&presence[rows.clone()]));
        let mut bytes = arrow::buffer::MutableBuffer::new(0);
        bytes.extend_from_slice(&self.data[rows.start * width..rows.end * width]);
        zero_absent(&mut bytes, width, nulls.as_ref());
        let values = Numbers::new(value_type, Buffer::from(bytes));
        let (field, data): (_, ArrayRef) = match row_shape {
            [] => (Field::new(COLUMNS[2], data_type(value_type), true), values.into_array(nulls)?),
            _ => (
                TensorType::new(row_shape.to_vec()).field(
                    COLUMNS[2],
                    data_type(value_type),
                    true,
                )?,
                Arc::new(FixedSizeListArray::try_new_with_length(
                    item(data_type(value_type)),
                    size,
                    values.into_array(None)?,
                    nulls,
                    rows.len(),
                )?),
            ),
        };
        let ids = |ids: &[String]| StringArray::from_iter_values(&ids[rows.clone()]);
        let samples =
            self.sample_ids.as_deref().map_or_else(|| StringArray::new_null(rows.len()), ids);
        let header = Header {
            tensor_id: self.tensor_id.clone(),
            representation_id: self.representation_id.clone(),
            container: self.container.clone(),
            has_sample_ids: self.sample_ids.is_some(),
            has_row_presence: self.row_presence.is_some(),
        };
        let fields = vec![
            Field::new(COLUMNS[0], DataType::Utf8, false),
            Field::new(COLUMNS[1], DataType::Utf8, true),
            field,
        ];
        let schema = Schema::new_with_metadata(
            fields,
            [(HEADER_KEY.into(), serde_json::to_string(&header)?)].into(),
        );
        Ok(RecordBatch::try_new(
            schema.into(),
            vec![Arc::new(ids(&self.observation_ids)), Arc::new(samples), data],
        )?)
    }

    /// A tensor without rows, of the kind that a table with `schema` holds.
    pub(super) fn empty(schema: &Schema) -> Result<Self> {
        let json = schema.metadata().get(HEADER_KEY).ok_or_else(|| {
            invalid!("it is no table of observations: it lacks the metadata {HEADER_KEY}")
        })?;
        let Header { tensor_id, representation_id, container, has_sample_ids, has_row_presence } =
            serde_json::from_str(json)?;
        let field = schema.field_with_name(COLUMNS[2])?;
        let row_shape = TensorType::of(field)?.map(|tensor| tensor.shape);
        ensure!(
            row_shape.is_some() || !field.data_type().is_nested(),
            "column `data` has lost its shape; restore it with tensor_reshape"
        );
        let element = leaf_type(field.data_type());
        let dtype =
            NdTensorDType::ALL.into_iter().find(|dtype| data_type(dtype.value_type()) == *element);
        Ok(Self {
            tensor_id,
            representation_id,
            container,
            dtype: dtype.ok_or_else(|| invalid!("column `data` cannot hold {element}"))?,
            shape: [vec![0], row_shape.unwrap_or_default()].concat(),
            observation_ids: Vec::new(),
            sample_ids: has_sample_ids.then(Vec::new),
            data: Vec::new(),
            row_presence: has_row_presence.then(Vec::new),
        })
    }

    /// The tensor in a table like that of [`Self::to_record_batch`]. Absent rows are zeros.
    pub fn from_record_batch(batch: &RecordBatch) -> Result<Self> {
        let (given, schema) = (batch.schema(), logical_schema(&batch.schema())?);
        let mut tensor = Self::empty(&schema)?;
        let [ids, samples, data] = COLUMNS.map(|name| {
            batch.column_by_name(name).ok_or_else(|| invalid!("it has no column `{name}`"))
        });
        (tensor.shape[0], tensor.observation_ids) =
            (batch.num_rows(), texts(ids?).in_column(COLUMNS[0])?);
        let samples = samples?;
        if tensor.sample_ids.is_some() || samples.logical_null_count() < samples.len() {
            tensor.sample_ids = Some(texts(samples).in_column(COLUMNS[1])?);
        }
        let data = logical_array(given.field_with_name(COLUMNS[2])?, Arc::clone(data?))?;
        let rows = TensorRows::new(schema.field_with_name(COLUMNS[2])?, &data)?;
        ensure!(
            rows.clone().masking_null_elements().null_count() == rows.null_count(),
            "column `data` has a null element"
        );
        tensor.data = Numbers::of(&rows.compact_values()?)?.bytes.to_vec();
        let width = tensor.row_bytes();
        zero_absent(&mut tensor.data, width, rows.nulls.as_ref());
        if tensor.row_presence.is_some() || rows.null_count() > 0 {
            tensor.row_presence = Some((0..rows.len()).map(|row| rows.is_valid(row)).collect());
        }
        tensor.validate().map(|()| tensor)
    }
}

fn zero_absent(bytes: &mut [u8], width: usize, presence: Option<&NullBuffer>) {
    for absent in presence.map(|presence| !presence.inner()).iter() {
        absent.set_slices().for_each(|(start, end)| bytes[start * width..end * width].fill(0));
    }
}
