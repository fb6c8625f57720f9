//! Flat Arrow arrays as the kernels' values, and back.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BooleanArray, MutableArrayData, make_array,
};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use hry_core::values::{ValueBuffer, ValueType, Values};

use super::tensor_type::contains_type;
use crate::Result;
use crate::error::invalid;

const TYPES: [(ValueType, DataType); 12] = [
    (ValueType::F32, DataType::Float32),
    (ValueType::F64, DataType::Float64),
    (ValueType::F16, DataType::Float16),
    (ValueType::I64, DataType::Int64),
    (ValueType::I32, DataType::Int32),
    (ValueType::I16, DataType::Int16),
    (ValueType::I8, DataType::Int8),
    (ValueType::U64, DataType::UInt64),
    (ValueType::U32, DataType::UInt32),
    (ValueType::U16, DataType::UInt16),
    (ValueType::U8, DataType::UInt8),
    (ValueType::Bool, DataType::Boolean),
];

pub(crate) fn data_type(value_type: ValueType) -> DataType {
    TYPES.into_iter().find(|pair| pair.0 == value_type).map_or(DataType::Null, |pair| pair.1)
}

/// The value type of a plain number or boolean.
pub(crate) fn value_type(data_type: &DataType) -> Option<ValueType> {
    TYPES.into_iter().find(|pair| pair.1 == *data_type).map(|pair| pair.0)
}

/// A cast that fails where Arrow's own would give null.
pub(crate) fn cast(array: &dyn Array, data_type: &DataType) -> Result<ArrayRef> {
    let options = CastOptions { safe: false, ..CastOptions::default() };
    if fixes_list_size(array.data_type(), data_type) {
        return Ok(cast_with_options(&rebased(array)?, data_type, &options)?);
    }
    Ok(cast_with_options(array, data_type, &options)?)
}

/// Whether a cast may turn lists into fixed-size lists. Arrow then takes the values from the start
/// of their buffer, also for a slice, so its operand must be [`rebased`].
pub(crate) fn fixes_list_size(from: &DataType, to: &DataType) -> bool {
    from != to
        && contains_type(to, &|part| matches!(part, DataType::FixedSizeList(..)))
        && contains_type(from, &|part| matches!(part, DataType::List(_) | DataType::LargeList(_)))
}

/// `array`, with lists that start at the first of their values.
pub(crate) fn rebased(array: &dyn Array) -> Result<ArrayRef> {
    let data = array.to_data();
    if !has_late_start(&data) {
        return Ok(make_array(data));
    }
    let mut copy = MutableArrayData::new(vec![&data], false, data.len());
    copy.try_extend(0, 0, data.len())?;
    Ok(make_array(copy.freeze()))
}

fn has_late_start(data: &ArrayData) -> bool {
    let starts_late = match data.data_type() {
        DataType::List(_) => data.buffer::<i32>(0).first().is_some_and(|&start| start > 0),
        DataType::LargeList(_) => data.buffer::<i64>(0).first().is_some_and(|&start| start > 0),
        _ => false,
    };
    starts_late || data.child_data().iter().any(has_late_start)
}

/// Some runs of rows, in buffers of their own.
pub(crate) fn copy_runs(
    array: &dyn Array,
    runs: impl IntoIterator<Item = std::ops::Range<usize>>,
) -> Result<ArrayRef> {
    let data = array.to_data();
    let mut copy = arrow::array::MutableArrayData::new(vec![&data], false, 0);
    runs.into_iter().try_for_each(|run| copy.try_extend(0, run.start, run.end))?;
    Ok(make_array(copy.freeze()))
}

/// The rows of `array` in buffers of their own, with zeros or nothing for each NULL.
pub(crate) fn copy_of_valid(array: &dyn Array) -> Result<ArrayRef> {
    let data = array.to_data();
    let mut copy = MutableArrayData::new(vec![&data], data.null_count() > 0, data.len());
    let runs: Vec<_> = match data.nulls() {
        Some(nulls) => nulls.valid_slices().collect(),
        None => vec![(0, data.len())],
    };
    for (start, end) in runs.into_iter().chain([(data.len(), data.len())]) {
        if start > copy.len() {
            copy.try_extend_nulls(start - copy.len())?;
        }
        copy.try_extend(0, start, end)?;
    }
    Ok(make_array(copy.freeze()))
}

/// The rows at `places`, each of which is an array's position and a row of it.
pub(crate) fn gather_rows(arrays: &[&dyn Array], places: &[(usize, usize)]) -> Result<ArrayRef> {
    if !matches!(arrays[0].data_type(), DataType::FixedSizeList(..)) {
        return Ok(arrow::compute::interleave(arrays, places)?);
    }
    // `interleave` would go element by element.
    let data: Vec<_> = arrays.iter().map(|array| array.to_data()).collect();
    let mut copy = arrow::array::MutableArrayData::new(data.iter().collect(), false, places.len());
    places.iter().try_for_each(|&(array, row)| copy.try_extend(array, row, row + 1))?;
    Ok(make_array(copy.freeze()))
}

/// The bytes of a fixed-width array's values, without a copy.
pub(crate) fn value_bytes(array: &dyn Array, width: usize) -> Buffer {
    let data = array.to_data();
    data.buffers()[0].slice_with_length(data.offset() * width, data.len() * width)
}

/// Values in a buffer that is aligned for them. Booleans take a byte each.
#[derive(Clone, Debug)]
pub(crate) struct Numbers {
    pub value_type: ValueType,
    pub bytes: Buffer,
}

impl Numbers {
    /// `bytes` is copied if it is not aligned.
    pub fn new(value_type: ValueType, bytes: Buffer) -> Self {
        let aligned = bytes.as_ptr().addr().is_multiple_of(value_type.width());
        Self {
            value_type,
            bytes: if aligned { bytes } else { Buffer::from_slice_ref(bytes.as_slice()) },
        }
    }

    pub fn of(array: &dyn Array) -> Result<Self> {
        let found = array.data_type();
        let value_type =
            value_type(found).ok_or_else(|| invalid!("expected numbers, found {found}"))?;
        Ok(match array.as_boolean_opt() {
            Some(flags) => Self::new(
                value_type,
                flags.values().iter().map(u8::from).collect::<Vec<_>>().into(),
            ),
            None => Self::new(value_type, value_bytes(array, value_type.width())),
        })
    }

    pub fn values(&self) -> Values<'_> {
        Values::new(self.value_type, &self.bytes).expect("the constructor aligns the buffer")
    }

    pub fn into_array(self, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let len = self.values().len();
        if self.value_type == ValueType::Bool {
            let flags = BooleanBuffer::collect_bool(len, |index| self.bytes[index] != 0);
            return Ok(Arc::new(BooleanArray::new(flags, nulls)));
        }
        fixed_width_array(data_type(self.value_type), len, self.bytes, nulls)
    }
}

impl From<ValueBuffer> for Numbers {
    fn from(values: ValueBuffer) -> Self {
        let (value_type, length) = (values.values().value_type(), values.as_ref().len());
        Self {
            value_type,
            bytes: Buffer::from_vec(values.into_words()).slice_with_length(0, length),
        }
    }
}

pub(crate) fn fixed_width_array(
    data_type: DataType,
    len: usize,
    bytes: Buffer,
    nulls: Option<NullBuffer>,
) -> Result<ArrayRef> {
    let data = ArrayData::builder(data_type).len(len).add_buffer(bytes).nulls(nulls);
    Ok(make_array(data.align_buffers(true).build()?))
}
