//! Reading a list of numbers page by page, without visiting the levels of each element.

use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, BooleanBufferBuilder, FixedSizeListArray, make_array};
use arrow::buffer::{Buffer, MutableBuffer, NullBuffer};
use arrow::datatypes::{DataType, FieldRef};
use parquet::basic::{Encoding, Repetition, Type};
use parquet::column::page::Page;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::{ColumnDescPtr, ColumnDescriptor};

use super::chunks::Chunks;
use super::pages::Pages;
use super::row_limit::RowLimit;
use super::runs::{self, Run};
use super::sections::{Sections, level_bits, truncated};
use crate::Result;
use crate::error::ensure;
use crate::mapping::rows::{Shapes, TensorRows};
use crate::mapping::values::{fixed_width_array, value_type};
use crate::table::max_row_bytes;

/// The child of a list of numbers, and the bytes that Parquet stores each in.
pub(super) fn dense_child<'a>(
    data_type: &'a DataType,
    leaf: &ColumnDescriptor,
) -> Option<(&'a FieldRef, usize)> {
    let (DataType::List(child) | DataType::LargeList(child) | DataType::FixedSizeList(child, _)) =
        data_type
    else {
        return None;
    };
    let stored = match (leaf.physical_type(), value_type(child.data_type())?.width()) {
        (Type::FIXED_LEN_BYTE_ARRAY, 2) if leaf.type_length() == 2 => 2,
        (Type::INT32 | Type::FLOAT, ..=4) => 4,
        (Type::INT64 | Type::DOUBLE, 8) => 8,
        _ => return None,
    };
    (leaf.max_rep_level() == 1).then_some((child, stored))
}

/// This reader expands a page whole, and with runs a tiny page can hold all of a vast chunk.
fn has_small_pages(chunks: &Chunks, chunk: &ColumnChunkMetaData) -> Result<bool> {
    let max_values = max_row_bytes(chunks.file_size()) / 8;
    if chunk.num_values() as u64 <= max_values {
        return Ok(true);
    }
    // The file has under a bit for each value, so looking ahead costs little unless it is remote.
    if !chunks.can_reread(chunk.compressed_size() as u64) {
        return Ok(false);
    }
    let mut pages = Pages::new(chunks, chunk, None)?;
    while let Some(page) = pages.next_page()? {
        if u64::from(page.num_values()) > max_values {
            return Ok(false);
        }
    }
    Ok(true)
}

pub(super) struct DenseReader {
    pages: Pages,
    leaf: ColumnDescPtr,
    data_type: DataType,
    child: FieldRef,
    stored_width: usize,
    width: usize,
    /// The definition levels of an empty list, and of an element that is not null.
    levels: (u32, u32),
    dictionary: Vec<u8>,
    /// What is decoded but not yet taken. The last row may continue on the next page.
    starts: Vec<usize>,
    valid_rows: Vec<bool>,
    values: MutableBuffer,
    null_elements: Vec<usize>,
}

impl DenseReader {
    /// Gives `None` if the general reader has to do it.
    pub fn new(
        chunks: &Chunks,
        chunk: &ColumnChunkMetaData,
        data_type: &DataType,
    ) -> Result<Option<Self>> {
        use Encoding::*;
        let leaf = chunk.column_descr();
        let known = chunk
            .encodings()
            .all(|encoding| matches!(encoding, PLAIN | RLE | PLAIN_DICTIONARY | RLE_DICTIONARY));
        let Some((child, stored_width)) = dense_child(data_type, leaf).filter(|_| known) else {
            return Ok(None);
        };
        if !has_small_pages(chunks, chunk)? {
            return Ok(None);
        }
        let row_limit = RowLimit::new(chunk, Vec::new(), chunks.file_size());
        let defined = leaf.max_def_level() as u32;
        Ok(Some(Self {
            pages: Pages::new(chunks, chunk, row_limit)?,
            leaf: chunk.column_descr_ptr(),
            data_type: data_type.clone(),
            child: Arc::clone(child),
            stored_width,
            width: child.data_type().primitive_width().unwrap_or(stored_width),
            levels: (
                defined
                    - 1
                    - u32::from(
                        leaf.self_type().get_basic_info().repetition() == Repetition::OPTIONAL,
                    ),
                defined,
            ),
            dictionary: Vec::new(),
            starts: Vec::new(),
            valid_rows: Vec::new(),
            values: MutableBuffer::new(0),
            null_elements: Vec::new(),
        }))
    }

    /// The next `rows` rows. `expected_bytes` is a hint of their size.
    pub fn next(&mut self, rows: usize, expected_bytes: usize) -> Result<ArrayRef> {
        self.values.reserve(
            expected_bytes.saturating_add(2 << 20).saturating_sub(self.values.len()).min(32 << 20),
        );
        while self.starts.len() <= rows
            && let Some(page) = self.pages.next_page()?
        {
            self.decode(page)?;
        }
        ensure!(self.starts.len() >= rows, "a Parquet column has fewer rows than its row group");
        let end = self.starts.get(rows).copied().unwrap_or(self.values.len() / self.width);
        let mut rest = MutableBuffer::new(0);
        rest.extend_from_slice(&self.values[end * self.width..]);
        let values = Buffer::from(std::mem::replace(&mut self.values, rest))
            .slice_with_length(0, end * self.width);
        let offsets: Vec<usize> = self.starts.drain(..rows).chain([end]).collect();
        let nulls = Some(NullBuffer::from_iter(self.valid_rows.drain(..rows)))
            .filter(|nulls| nulls.null_count() > 0);
        let missing = self.null_elements.partition_point(|&element| element < end);
        let element_nulls = (missing > 0).then(|| {
            let mut valid = BooleanBufferBuilder::new(end);
            valid.append_n(end, true);
            self.null_elements.drain(..missing).for_each(|element| valid.set_bit(element, false));
            NullBuffer::new(valid.finish())
        });
        self.starts.iter_mut().chain(&mut self.null_elements).for_each(|element| *element -= end);
        let values = fixed_width_array(self.child.data_type().clone(), end, values, element_nulls)?;
        let offsets: Buffer = match self.data_type {
            DataType::FixedSizeList(_, size) => {
                let segments = offsets.windows(2).map(|pair| pair[0]..pair[1]).collect();
                let lists = TensorRows {
                    values,
                    segments,
                    shapes: Shapes::Varying { rank: 0, dimensions: Vec::new() },
                    nulls,
                    dim_names: None,
                };
                let lists = lists.reshape(vec![size as usize])?;
                return Ok(Arc::new(FixedSizeListArray::try_new_with_length(
                    Arc::clone(&self.child),
                    size,
                    lists.compact_values()?,
                    lists.nulls,
                    rows,
                )?));
            }
            DataType::LargeList(_) => offsets.iter().map(|&offset| offset as i64).collect(),
            _ => offsets.iter().map(|&offset| offset as i32).collect(),
        };
        let data =
            ArrayData::builder(self.data_type.clone()).len(rows).add_buffer(offsets).nulls(nulls);
        Ok(make_array(data.child_data(vec![values.to_data()]).build()?))
    }

    fn decode(&mut self, page: Page) -> Result<()> {
        if page.is_dictionary_page() {
            let entries = page.buffer().chunks_exact(self.stored_width);
            self.dictionary = entries.flat_map(|value| &value[..self.width]).copied().collect();
            return Ok(());
        }
        let count = page.num_values() as usize;
        let Sections { repetitions, definitions, values } = Sections::of(&page, &self.leaf)?;
        let (empty, defined) = self.levels;
        // The levels at which a row starts, and those that are not a value.
        let (mut row_levels, mut gaps, mut at) = (Vec::new(), Vec::new(), 0);
        runs::decode(repetitions, 1, count, |run| {
            for_each_other(run, 1, &mut at, |level, _| row_levels.push(level))
        })?;
        at = 0;
        let bits = level_bits(self.leaf.max_def_level());
        runs::decode(definitions, bits, count, |run| {
            for_each_other(run, defined, &mut at, |level, value| gaps.push((level, value)))
        })?;

        let first = self.values.len() / self.width;
        let (mut nulls_before, mut absent, mut later_gaps) =
            (self.null_elements.len(), 0, gaps.iter().peekable());
        for level in row_levels.into_iter().chain([count]) {
            while let Some(&(gap, value)) = later_gaps.next_if(|gap| gap.0 < level) {
                if value > empty {
                    self.null_elements.push(first + gap - absent)
                } else {
                    absent += 1
                }
            }
            if level < count {
                self.starts.push(first + level - absent);
                self.valid_rows
                    .push(later_gaps.peek().is_none_or(|gap| gap.0 != level || gap.1 >= empty));
            }
        }
        self.append_values(values, page.encoding(), count - gaps.len())?;
        // Null elements take no room in the page, so the values after each move up.
        let width = self.width;
        if nulls_before < self.null_elements.len() {
            let packed = self.values[first * width..].to_vec();
            self.values.truncate(first * width);
            let mut rest = &packed[..];
            while let Some(&null) = self.null_elements.get(nulls_before) {
                self.values.extend_from_slice(
                    rest.split_off(..null * width - self.values.len()).ok_or_else(truncated)?,
                );
                self.values.resize(self.values.len() + width, 0);
                nulls_before += 1;
            }
            self.values.extend_from_slice(rest);
        }
        Ok(())
    }

    fn append_values(&mut self, body: &[u8], encoding: Encoding, count: usize) -> Result<()> {
        let start = self.values.len();
        if count == 0 {
            return Ok(());
        }
        if encoding == Encoding::PLAIN {
            let plain = body.get(..count * self.stored_width).ok_or_else(truncated)?;
            match (self.width, self.stored_width) {
                (1, _) => self.values.extend(plain.as_chunks::<4>().0.iter().map(|value| value[0])),
                (2, 4) => self.values.extend(
                    plain.as_chunks::<4>().0.iter().map(|value| u32::from_le_bytes(*value) as u16),
                ),
                _ => self.values.extend_from_slice(plain),
            }
            return Ok(());
        }
        let by_dictionary =
            matches!(encoding, Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY);
        ensure!(
            by_dictionary && !body.is_empty(),
            "a Parquet page has an encoding that its column does not declare"
        );
        self.values.resize(start + count * self.width, 0);
        let look_up = match self.width {
            1 => look_up::<1>,
            2 => look_up::<2>,
            4 => look_up::<4>,
            _ => look_up::<8>,
        };
        look_up(body, &self.dictionary, &mut self.values[start..])
    }
}

/// Calls `visit` with the position and value of each level that is not `usual`.
fn for_each_other(run: Run, usual: u32, at: &mut usize, mut visit: impl FnMut(usize, u32)) {
    match run {
        Run::Repeated(value, count) => {
            (*at..*at + if value == usual { 0 } else { count })
                .for_each(|level| visit(level, value));
            *at += count;
        }
        Run::Literal(values) => {
            values
                .iter()
                .zip(*at..)
                .filter(|(value, _)| **value != usual)
                .for_each(|(&value, level)| visit(level, value));
            *at += values.len();
        }
    }
}

fn look_up<const WIDTH: usize>(body: &[u8], dictionary: &[u8], out: &mut [u8]) -> Result<()> {
    let (entries, mut out, mut known) =
        (dictionary.as_chunks::<WIDTH>().0, out.as_chunks_mut::<WIDTH>().0, true);
    let mut entry = |code: u32| {
        entries.get(code as usize).copied().unwrap_or_else(|| {
            known = false;
            [0; WIDTH]
        })
    };
    runs::decode(&body[1..], body[0].into(), out.len(), |run| match run {
        Run::Repeated(code, count) => {
            out.split_off_mut(..count).into_iter().for_each(|out| out.fill(entry(code)))
        }
        Run::Literal(codes) => {
            let out = out.split_off_mut(..codes.len()).unwrap_or_default();
            out.iter_mut().zip(codes).for_each(|(out, &code)| *out = entry(code));
        }
    })?;
    ensure!(known, "a Parquet page refers past the end of its dictionary");
    Ok(())
}
