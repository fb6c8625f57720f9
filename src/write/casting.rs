//! `--cast` for Parquet and Arrow, with the rounding and the checks that it has for Hurray.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, RecordBatch, make_array};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use hry_core::Shape;
use hry_core::encode::Encoding;
use hry_core::values::ValueType;

use crate::error::{Context, ensure, invalid};
use crate::formats::{BatchWriter, tabular_writer};
use crate::mapping::tensor_type::{list_child, retyped, with_leaf};
use crate::mapping::values::{Numbers, cast, copy_of_valid, data_type, fixed_width_array};
use crate::store::{SpoolSpace, StagedFile};
use crate::table::{Saving, encode_tensor};
use crate::{Encodings, Format, Result};

struct Cast {
    column: usize,
    to: ValueType,
    saving: Saving,
}

pub(super) struct CastingWriter {
    writer: Box<dyn BatchWriter>,
    /// The columns once they are cast.
    schema: SchemaRef,
    casts: Vec<Cast>,
    space: Arc<SpoolSpace>,
    rows: u64,
}

/// The type that `encoding` casts to, if Arrow has it.
fn arrow_target(encoding: Encoding) -> Option<ValueType> {
    let Encoding::Cast(target) = encoding else { return None };
    target.value_type().filter(|value_type| value_type.element_type() == target)
}

impl CastingWriter {
    pub fn new(
        file: &StagedFile,
        format: Format,
        schema: &SchemaRef,
        encodings: &Encodings,
        space: &Arc<SpoolSpace>,
    ) -> Result<Self> {
        ensure!(
            encodings.iter().all(|encoding| arrow_target(encoding).is_some()),
            ".{} files cannot hold that type or quantization; write .hry",
            format.extension()
        );
        let mut fields = schema.fields().to_vec();
        let mut casts = Vec::new();
        for (column, field) in fields.iter_mut().enumerate() {
            let encoding = encodings.of_column(field).in_column(field.name())?;
            let Some(to) = encoding.and_then(|(encoding, _)| arrow_target(encoding)) else {
                continue;
            };
            let name = field.name().clone();
            let saving = Saving { name, bytes_before: 0, bytes_after: 0, loss: Default::default() };
            casts.push(Cast { column, to, saving });
            *field = retyped(field, with_leaf(field.data_type(), &data_type(to)));
        }
        let schema = Arc::new(Schema::new_with_metadata(fields, schema.metadata().clone()));
        let writer = tabular_writer(file, format, &schema)?;
        Ok(Self { writer, schema, casts, space: Arc::clone(space), rows: 0 })
    }
}

impl Cast {
    /// Casts the numbers in `array`, at any depth of lists.
    fn apply(&mut self, array: &ArrayRef, space: &Arc<SpoolSpace>) -> Result<ArrayRef> {
        if let DataType::ListView(item) | DataType::LargeListView(item) = array.data_type() {
            let lists = self.apply(&cast(array, &DataType::LargeList(Arc::clone(item)))?, space)?;
            return cast(&lists, &with_leaf(array.data_type(), &data_type(self.to)));
        }
        // What lies under a NULL need not fit the new type.
        let data = copy_of_valid(array)?.into_data();
        let to = with_leaf(data.data_type(), &data_type(self.to));
        if list_child(data.data_type()).is_some() {
            let items = self.apply(&make_array(data.child_data()[0].clone()), space);
            let items = items.map_err(|error| error.renumber_row(&|item| row_of(&data, item)))?;
            let lists = data.into_builder().data_type(to).child_data(vec![items.into_data()]);
            return Ok(make_array(lists.build()?));
        }
        let numbers = Numbers::of(&make_array(data.clone()))?;
        let width = numbers.value_type.width();
        let read = |range: Range<u64>| {
            let length = (range.end - range.start) as usize * width;
            let bytes = numbers.bytes.slice_with_length(range.start as usize * width, length);
            Ok(Numbers::new(numbers.value_type, bytes))
        };
        let encoding = (Encoding::Cast(self.to.element_type()), true);
        let encoded =
            encode_tensor(encoding, &Shape::new(vec![data.len() as u64])?, None, read, space);
        let encoded = encoded.map_err(|error| error.at_element(|element| element))?;
        let encoded = encoded.ok_or_else(|| invalid!("it cannot be cast"))?;
        let bytes = encoded.buffers[0].read(0..encoded.buffers[0].len())?;
        self.saving.bytes_before += numbers.bytes.len() as u64;
        self.saving.bytes_after += bytes.len() as u64;
        self.saving.loss.merge(&encoded.loss);
        fixed_width_array(to, data.len(), bytes, data.nulls().cloned())
    }
}

/// The list that holds an item.
fn row_of(lists: &ArrayData, item: u64) -> u64 {
    let rows_before = match lists.data_type() {
        DataType::FixedSizeList(_, size) => return item / *size as u64,
        DataType::List(_) => lists.buffer::<i32>(0).partition_point(|&start| start as u64 <= item),
        _ => lists.buffer::<i64>(0).partition_point(|&start| start as u64 <= item),
    };
    rows_before as u64 - 1
}

impl BatchWriter for CastingWriter {
    fn write(&mut self, batch: &RecordBatch, bytes: usize) -> Result<()> {
        if self.casts.is_empty() {
            return self.writer.write(batch, bytes);
        }
        let mut columns = batch.columns().to_vec();
        for cast in &mut self.casts {
            let values = cast.apply(&columns[cast.column], &self.space);
            let values = values.map_err(|error| error.renumber_row(&|row| self.rows + row));
            columns[cast.column] = values.in_column(&cast.saving.name)?;
        }
        self.rows += batch.num_rows() as u64;
        self.writer.write(&RecordBatch::try_new(Arc::clone(&self.schema), columns)?, bytes)
    }

    fn finish(self: Box<Self>, file: &StagedFile) -> Result<Vec<Saving>> {
        self.writer.finish(file)?;
        Ok(self.casts.into_iter().map(|cast| cast.saving).collect())
    }
}
