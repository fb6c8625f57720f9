//! Building Arrow arrays from the tensors of a column.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BooleanArray, FixedSizeListArray, Float64Array,
    LargeBinaryArray, NullArray, StructArray, make_array,
};
use arrow::buffer::{Buffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::compute::{TakeOptions, take};
use arrow::datatypes::DataType;
use hry_core::kernels::{Query, Screen};
use hry_core::values::{Decoder, ValueType, value_form};
use parking_lot::Mutex;

use super::reader::{is_plain, total};
use super::selection::{Selection, joined, scaled};
use super::storage::{ColumnStorage, Form, item_field, leaf_form, mismatch, stand_in};
use super::view::max_row_bytes;
use super::{BATCH_BYTES, MAX_BATCH_BYTES, Table, TensorReader, row_bytes};
use crate::error::{Context, ensure, invalid};
use crate::mapping::tensor_type::leaf_type;
use crate::mapping::values::{cast, fixed_width_array, value_type};
use crate::store::ReadOptions;
use crate::{Error, Result};

const MIN_SPANNED_ROW_BYTES: usize = 16 << 10;

/// A table opened for one scan.
pub(crate) struct TableReader {
    table: Arc<Table>,
    pub tensors: TensorReader,
    dictionaries: Mutex<HashMap<String, ArrayRef>>,
}

impl TableReader {
    pub fn open(table: &Arc<Table>, options: &ReadOptions) -> Result<Self> {
        Ok(Self {
            tensors: TensorReader::open(&table.file, options)?,
            table: Arc::clone(table),
            dictionaries: Mutex::default(),
        })
    }

    /// Fails with [`Error::BatchTooLarge`] if several rows turn out to hold too much.
    pub fn read(&self, column: usize, rows: &Selection) -> Result<ArrayRef> {
        let (field, storage) = (self.table.schema.field(column), &self.table.columns[column]);
        let level = Level { reader: self, may_split: rows.len() > 1 };
        // Picking from a narrow column is faster than reading many short runs of it.
        let is_free = || {
            self.table.is_one_tensor(column) && self.table.descriptor(column).is_some_and(is_plain)
        };
        let share = if !self.tensors.source.is_mapped() {
            2
        } else if is_free() {
            1 << 10
        } else {
            16
        };
        let read = match self.table.row_bytes(column) <= 64
            && rows.len() as u64 * share > rows.span.end - rows.span.start
        {
            true => match level.read(storage, field.data_type(), &joined([rows.span.clone()])) {
                Err(Error::BatchTooLarge) if rows.picked.is_some() => {
                    level.read(storage, field.data_type(), &rows.runs())
                }
                other => other.and_then(|array| rows.pick(array)),
            },
            false => level.read(storage, field.data_type(), &rows.runs()),
        };
        read.in_column(field.name())
    }

    /// The distinct values of a column that is stored as a dictionary, and each row's code.
    pub fn read_dictionary(
        &self,
        column: usize,
        rows: &Selection,
    ) -> Result<Option<(ArrayRef, ArrayRef)>> {
        let (field, storage) = (self.table.schema.field(column), &self.table.columns[column]);
        let (Form::Dictionary { codes, offsets, bytes, .. }, None) = (&storage.form, &rows.picked)
        else {
            return Ok(None);
        };
        let (level, runs) = (Level { reader: self, may_split: false }, rows.runs());
        let read = || {
            let codes = level.values(codes, &runs)?.into_array(level.nulls(storage, &runs)?)?;
            Ok::<_, Error>(Some((level.dictionary(offsets, bytes, field.data_type())?, codes)))
        };
        read().in_column(field.name())
    }

    /// The tensor that holds a column of numbers as `[rows, …]`, and the length of a row.
    fn dense(&self, column: usize) -> Option<(usize, u64)> {
        value_type(leaf_type(self.table.schema.field(column).data_type()))?;
        let (tensor, length) = self.table.columns[column].dense()?;
        Some((self.table.file.position(tensor).ok()?, length))
    }

    /// Whether [`Self::read_span`] fetches or decodes less than reading whole rows would.
    pub fn gains_from_spans(&self, column: usize) -> bool {
        let is_free =
            self.tensors.source.is_mapped() && self.table.descriptor(column).is_some_and(is_plain);
        // Between short rows, the gaps would be fetched anyway.
        !is_free
            && self.dense(column).is_some()
            && self.table.row_bytes(column) >= MIN_SPANNED_ROW_BYTES
    }

    /// The values at `span` within each row, end to end, and the rows that are null.
    pub fn read_span(
        &self,
        column: usize,
        rows: &Selection,
        span: Range<u64>,
    ) -> Result<(ArrayRef, Option<NullBuffer>)> {
        let field = self.table.schema.field(column);
        let (tensor, length) = self.dense(column).ok_or_else(|| mismatch(field.data_type()))?;
        let within = |row: u64| {
            row.saturating_mul(length).saturating_add(span.start)
                ..row.saturating_mul(length).saturating_add(span.end)
        };
        let values =
            self.tensors.values(tensor, &joined(rows.rows().map(within)))?.into_array(None)?;
        Ok((values, self.read_nulls(column, rows)?))
    }

    pub fn read_nulls(&self, column: usize, rows: &Selection) -> Result<Option<NullBuffer>> {
        Level { reader: self, may_split: false }.nulls(&self.table.columns[column], &rows.runs())
    }

    /// The bytes of `runs` of rows, in any order, of a column of numbers.
    pub fn copy_rows(&self, column: usize, runs: Vec<Range<u64>>) -> Result<Vec<u8>> {
        let (tensor, length) = self
            .dense(column)
            .ok_or_else(|| mismatch(self.table.schema.field(column).data_type()))?;
        self.tensors.copy_values(tensor, &scaled(&runs, length))
    }

    /// The bytes kept for `runs` of the column's null rows, counted among themselves, if any were.
    pub fn copy_under_nulls(
        &self,
        column: usize,
        runs: Vec<Range<u64>>,
        row_bytes: u64,
    ) -> Result<Option<Vec<u8>>> {
        let copy = |name: &String| {
            self.tensors.copy_values(self.table.file.position(name)?, &scaled(&runs, row_bytes))
        };
        self.table.columns[column].under_nulls.as_ref().map(copy).transpose()
    }

    /// The shape and the flat values of a column that is one tensor without nulls.
    pub fn read_tensor(&self, column: usize) -> Result<Option<(Vec<usize>, ArrayRef)>> {
        let Some((tensor, length)) =
            self.dense(column).filter(|_| self.table.is_one_tensor(column))
        else {
            return Ok(None);
        };
        let shape = value_form(self.tensors.descriptor(tensor)?)?.1;
        let values = self
            .tensors
            .values(tensor, &scaled(&Selection::all(0..self.table.rows).runs(), length))?;
        Ok(Some((shape.into_iter().map(|size| size as usize).collect(), values.into_array(None)?)))
    }

    /// Compares a dense column with `query` where it lies, without building its values. NaN stands
    /// for no result. Gives `None` if the column is not stored as vectors of the query's length.
    pub fn compare(
        &self,
        column: usize,
        rows: &Selection,
        query: &Query,
    ) -> Result<Option<Float64Array>> {
        let compare =
            |matrix: &Decoder, first, out: &mut _| query.compare_stored(matrix, first, out);
        let results = self.map_vectors(column, rows, query.dimensions(), compare)?;
        results
            .map(|results| Ok(Float64Array::new(results.into(), self.read_nulls(column, rows)?)))
            .transpose()
    }

    /// [`Screen::bounds`] of a dense column. Those of a null row are NaN.
    pub fn bound(
        &self,
        column: usize,
        rows: &Selection,
        screen: &Screen,
    ) -> Result<Option<Vec<[f64; 2]>>> {
        let sum = |matrix: &Decoder, first, out: &mut _| screen.sum_stored(matrix, first, out);
        let is_mapped = self.tensors.source.is_mapped();
        let step =
            if is_mapped { rows.len() } else { BATCH_BYTES / self.table.row_bytes(column).max(1) };
        let mut sums = Vec::new();
        for start in (0..rows.len()).step_by(step.max(1)) {
            let piece = rows.slice(start, step.clamp(1, rows.len() - start));
            let Some(more) = self.map_vectors(column, &piece, screen.dimensions(), sum)? else {
                return Ok(None);
            };
            if start == 0 {
                sums = more;
            } else {
                sums.extend(more);
            }
        }
        let mut bounds = screen.bounds(&sums);
        if let Some(nulls) = self.read_nulls(column, rows)? {
            (!nulls.inner()).set_indices().for_each(|row| bounds[row] = [f64::NAN; 2]);
        }
        Ok(Some(bounds))
    }

    /// A result for each row, if the column is stored as vectors of `length`. `fill` is given a
    /// matrix, and the first of its rows for which to set the results.
    fn map_vectors<T: Clone + Default>(
        &self,
        column: usize,
        rows: &Selection,
        length: usize,
        fill: impl Fn(&Decoder, u64, &mut [T]),
    ) -> Result<Option<Vec<T>>> {
        let Some((tensor, length)) =
            self.dense(column).filter(|&(_, stored)| stored == length as u64 && length > 0)
        else {
            return Ok(None);
        };
        let (mut results, mut filled) = (vec![T::default(); rows.len()], 0);
        self.tensors.with_decoders(tensor, &scaled(&rows.runs(), length), |matrix, run| {
            let count = ((run.end - run.start) / length) as usize;
            fill(matrix, run.start / length, &mut results[filled..filled + count]);
            filled += count;
        })?;
        Ok(Some(results))
    }
}

#[derive(Clone, Copy)]
struct Level<'a> {
    reader: &'a TableReader,
    may_split: bool,
}

impl Level<'_> {
    fn values(&self, tensor: &str, runs: &[Range<u64>]) -> Result<crate::mapping::values::Numbers> {
        self.reader.tensors.values(self.reader.table.file.position(tensor)?, runs)
    }

    fn flags(&self, tensor: &str, runs: &[Range<u64>]) -> Result<arrow::buffer::BooleanBuffer> {
        self.reader.tensors.flags(self.reader.table.file.position(tensor)?, runs)
    }

    fn nulls(&self, storage: &ColumnStorage, runs: &[Range<u64>]) -> Result<Option<NullBuffer>> {
        let validity =
            storage.validity.as_ref().map(|tensor| self.flags(tensor, runs)).transpose()?;
        Ok(validity.map(NullBuffer::new).filter(|nulls| nulls.null_count() > 0))
    }

    fn read(
        &self,
        storage: &ColumnStorage,
        data_type: &DataType,
        runs: &[Range<u64>],
    ) -> Result<ArrayRef> {
        if let Some(stored) = stand_in(data_type) {
            return self.finish(&self.read(storage, &stored, runs)?, data_type);
        }
        let (len, nulls) = (total(runs) as usize, self.nulls(storage, runs)?);
        Ok(match (&storage.form, data_type) {
            (Form::Null, DataType::Null) => Arc::new(NullArray::new(len)),
            (Form::Values { tensor, .. }, DataType::Boolean) => {
                Arc::new(BooleanArray::new(self.flags(tensor, runs)?, nulls))
            }
            (Form::Values { tensor, .. }, _) => {
                let (value_type, lanes) =
                    leaf_form(data_type).ok_or_else(|| mismatch(data_type))?;
                let values = self.values(tensor, &scaled(runs, lanes as u64))?;
                ensure!(values.value_type == value_type, "{}", mismatch(data_type));
                fixed_width_array(data_type.clone(), len, values.bytes, nulls)?
            }
            (Form::Bytes { offsets, bytes }, _) => {
                self.bytes(offsets, bytes, data_type, runs, nulls)?
            }
            (Form::Dictionary { codes, offsets, bytes, .. }, _) => {
                let codes = self.values(codes, runs)?.into_array(nulls)?;
                self.look_up(self.dictionary(offsets, bytes, data_type)?, &codes, data_type)?
            }
            (Form::FixedList { length, item }, DataType::FixedSizeList(child, size))
                if *size as u64 == *length =>
            {
                let items = self.read(item, child.data_type(), &scaled(runs, *length))?;
                Arc::new(FixedSizeListArray::try_new_with_length(
                    Arc::clone(child),
                    *size,
                    items,
                    nulls,
                    len,
                )?)
            }
            (Form::FixedList { length, item }, _) => {
                let rows = runs.iter().cloned().flatten();
                let extents =
                    rows.map(|row| row.saturating_mul(*length)..(row + 1).saturating_mul(*length));
                self.list(item, data_type, Extents::new(extents, nulls)?)?
            }
            (Form::List { offsets, item }, _) => {
                self.list(item, data_type, self.extents(offsets, runs, nulls)?)?
            }
            (Form::Struct { fields }, DataType::Struct(types)) => {
                let children = fields
                    .iter()
                    .zip(types)
                    .map(|(field, of)| self.read(field, of.data_type(), runs));
                Arc::new(StructArray::try_new_with_length(
                    types.clone(),
                    children.collect::<Result<_>>()?,
                    nulls,
                    len,
                )?)
            }
            _ => return Err(mismatch(data_type)),
        })
    }

    fn extents(
        &self,
        offsets: &str,
        runs: &[Range<u64>],
        nulls: Option<NullBuffer>,
    ) -> Result<Extents> {
        let bounds: Vec<_> = runs.iter().map(|run| run.start..run.end.saturating_add(1)).collect();
        let values = self.values(offsets, &bounds)?;
        ensure!(values.value_type == ValueType::I64, "tensor `{offsets}` does not hold offsets");
        let values = ScalarBuffer::<u64>::from(values.bytes);
        let mut rest = &values[..];
        let per_run =
            bounds.iter().filter_map(|run| rest.split_off(..(run.end - run.start) as usize));
        Extents::new(per_run.flat_map(|run| run.windows(2).map(|pair| pair[0]..pair[1])), nulls)
    }

    /// Casts to the column's type. Fewer rows may fit a dictionary whose keys are narrow.
    fn finish(&self, array: &dyn Array, data_type: &DataType) -> Result<ArrayRef> {
        let may_fit = self.may_split && matches!(data_type, DataType::Dictionary(..));
        cast(array, data_type).map_err(|error| if may_fit { Error::BatchTooLarge } else { error })
    }

    fn check_size(&self, bytes: u64) -> Result<()> {
        if self.may_split && bytes > MAX_BATCH_BYTES { Err(Error::BatchTooLarge) } else { Ok(()) }
    }

    fn bytes(
        &self,
        offsets: &str,
        bytes: &str,
        data_type: &DataType,
        runs: &[Range<u64>],
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef> {
        let extents = self.extents(offsets, runs, nulls)?;
        self.check_size(total(&extents.runs))?;
        let data = self.values(bytes, &extents.runs)?;
        ensure!(data.value_type == ValueType::U8, "tensor `{bytes}` does not hold bytes");
        let array = LargeBinaryArray::try_new(
            OffsetBuffer::new(extents.offsets.into()),
            data.bytes,
            extents.nulls,
        )?;
        let is_text = data_type.is_string()
            || matches!(data_type, DataType::Dictionary(_, values) if values.is_string());
        if is_text {
            self.finish(&cast(&array, &DataType::LargeUtf8)?, data_type)
        } else {
            self.finish(&array, data_type)
        }
    }

    fn dictionary(&self, offsets: &str, bytes: &str, data_type: &DataType) -> Result<ArrayRef> {
        let mut dictionaries = self.reader.dictionaries.lock();
        if !dictionaries.contains_key(offsets) {
            let position = self.reader.table.file.position(offsets)?;
            let entries =
                self.reader.tensors.descriptor(position)?.shape().elements()?.saturating_sub(1);
            let entry_type =
                if let DataType::Dictionary(_, values) = data_type { values } else { data_type };
            let entries = Self { may_split: false, ..*self }.bytes(
                offsets,
                bytes,
                entry_type,
                &Selection::all(0..entries).runs(),
                None,
            )?;
            dictionaries.insert(offsets.to_owned(), entries);
        }
        Ok(Arc::clone(&dictionaries[offsets]))
    }

    fn look_up(
        &self,
        entries: ArrayRef,
        codes: &ArrayRef,
        data_type: &DataType,
    ) -> Result<ArrayRef> {
        ensure!(codes.data_type().is_unsigned_integer(), "{}", mismatch(data_type));
        if let DataType::Dictionary(key_type, _) = data_type
            && let Ok(keys) = cast(codes, key_type)
        {
            let keys = keys.to_data().into_builder().data_type(data_type.clone());
            return Ok(make_array(keys.child_data(vec![entries.to_data()]).build()?));
        }
        // Long entries that repeat can be far larger in memory than in the file.
        let entry_bytes = entries.to_data().get_slice_memory_size()? as u64;
        if entry_bytes * codes.len() as u64 > MAX_BATCH_BYTES && self.may_split {
            let lengths =
                cast(&arrow::compute::kernels::length::length(&entries)?, &DataType::UInt64)?;
            let longest =
                arrow::compute::max(lengths.as_primitive::<arrow::datatypes::UInt64Type>())
                    .unwrap_or(0);
            self.check_size(longest * codes.len() as u64)?;
        }
        let any = || take(&entries, codes, Some(TakeOptions { check_bounds: true }));
        self.finish(&super::labels::expand(&entries, codes).map_or_else(any, Ok)?, data_type)
    }

    fn list(
        &self,
        item: &ColumnStorage,
        data_type: &DataType,
        Extents { offsets, runs, nulls }: Extents,
    ) -> Result<ArrayRef> {
        let item_type = item_field(data_type)?.data_type();
        let (count, size) = (total(&runs), self.reader.table.file.object.size);
        self.check_size(count.saturating_mul(row_bytes(item_type) as u64))?;
        // Items such as lists of one length are counted off before any tensor is asked for them.
        ensure!(
            count <= max_row_bytes(size) / 8,
            "its lists claim {count} items, past the limit for a file of {size} bytes"
        );
        let items = self.read(item, item_type, &runs)?;
        let len = offsets.len() - 1;
        let offsets: Buffer = match data_type {
            DataType::LargeList(_) => offsets.into(),
            DataType::List(_) | DataType::Map(..) if i32::try_from(items.len()).is_ok() => {
                offsets.into_iter().map(|offset| offset as i32).collect::<Vec<_>>().into()
            }
            _ => return Err(mismatch(data_type)),
        };
        let data = ArrayData::builder(data_type.clone()).len(len).add_buffer(offsets).nulls(nulls);
        Ok(make_array(data.child_data(vec![items.to_data()]).build()?))
    }
}

/// Which items some lists or strings hold. A null holds none, whatever is stored for it.
struct Extents {
    offsets: Vec<i64>,
    runs: Vec<Range<u64>>,
    nulls: Option<NullBuffer>,
}

impl Extents {
    fn new(extents: impl Iterator<Item = Range<u64>>, nulls: Option<NullBuffer>) -> Result<Self> {
        let (mut offsets, mut end, mut last, mut rising) = (vec![0], 0, 0, true);
        let runs = joined(extents.enumerate().map(|(slot, extent)| {
            rising &= last <= extent.start && extent.start <= extent.end && extent.end < 1 << 56;
            last = extent.end;
            let extent = if rising && nulls.as_ref().is_none_or(|nulls| nulls.is_valid(slot)) {
                extent
            } else {
                0..0
            };
            end += (extent.end - extent.start) as i64;
            offsets.push(end);
            extent
        }));
        if rising {
            Ok(Self { offsets, runs, nulls })
        } else {
            Err(invalid!("its offsets do not rise"))
        }
    }
}
