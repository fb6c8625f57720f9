//! The column chunks that we encode ourselves. They are ordinary Parquet.

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, UInt32Type};
use bytes::Bytes;
use hry_core::kernels::{Detail, Summary};
use hry_core::values::{ValueType, Values};
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::column::writer::ColumnCloseResult;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::statistics::Statistics;
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::types::ColumnDescPtr;

use super::dense_reader::dense_child;
use super::runs::{Levels, put_varint};
use crate::Result;
use crate::mapping::rows::TensorRows;
use crate::mapping::tensor_type::list_child;
use crate::mapping::values::Numbers;

/// Small enough for the copies that a page goes through to stay in the cache.
const PAGE_BYTES: usize = 256 << 10;

pub(super) type Chunk = (Bytes, ColumnCloseResult);

struct Pages {
    leaf: ColumnDescPtr,
    out: TrackedWrite<Vec<u8>>,
    repetitions: Levels,
    definitions: Levels,
    /// The levels and values of the open page.
    count: usize,
    values: Vec<u8>,
    /// The bytes of a code, if values are codes of a dictionary.
    code_width: Option<usize>,
    compresses: Option<bool>,
    first_data: i64,
    total: i64,
    nulls: u64,
    uncompressed: i64,
}

impl Pages {
    fn new(leaf: &ColumnDescPtr, capacity: usize) -> Self {
        let (repetitions, definitions, out) =
            (Levels::default(), Levels::default(), TrackedWrite::new(Vec::with_capacity(capacity)));
        Self {
            leaf: leaf.clone(),
            out,
            repetitions,
            definitions,
            count: 0,
            values: Vec::new(),
            code_width: None,
            compresses: None,
            first_data: 0,
            total: 0,
            nulls: 0,
            uncompressed: 0,
        }
    }

    fn write(&mut self, body: Vec<u8>, page: impl FnOnce(Bytes) -> Page) -> Result<()> {
        let (length, mut stored) = (body.len(), body);
        if self.compresses != Some(false) {
            let compressed =
                snap::raw::Encoder::new().compress_vec(&stored).map_err(std::io::Error::from)?;
            // A chunk has one codec, so its first page decides. Most floats do not compress.
            if *self.compresses.get_or_insert(compressed.len() < length - length / 16) {
                stored = compressed;
            }
        }
        let page = CompressedPage::new(page(stored.into()), length);
        self.uncompressed +=
            SerializedPageWriter::new(&mut self.out).write_page(page)?.uncompressed_size as i64;
        Ok(())
    }

    fn use_dictionary(&mut self, entries: &[u8], count: usize, code_width: usize) -> Result<()> {
        self.compresses = Some(true);
        self.write(entries.to_vec(), |buf| Page::DictionaryPage {
            buf,
            num_values: count as u32,
            encoding: Encoding::PLAIN,
            is_sorted: false,
        })?;
        (self.code_width, self.first_data) = (Some(code_width), self.out.bytes_written() as i64);
        Ok(())
    }

    /// Adds `count` levels that lie `missing` definitions short of a value.
    fn push(&mut self, starts_row: bool, missing: i16, count: usize) {
        self.repetitions.push(0, usize::from(starts_row));
        self.repetitions.push(1, count - usize::from(starts_row));
        self.definitions.push((self.leaf.max_def_level() - missing) as u8, count);
        self.count += count;
        self.nulls += if missing > 0 { count as u64 } else { 0 };
    }

    fn end_page(&mut self, if_over: usize) -> Result<()> {
        if self.count == 0 || self.values.len().max(self.count) < if_over {
            return Ok(());
        }
        let mut body = Vec::with_capacity(self.values.len() + 4096);
        for (levels, most) in [
            (&mut self.repetitions, self.leaf.max_rep_level()),
            (&mut self.definitions, self.leaf.max_def_level()),
        ] {
            let mut levels = std::mem::take(levels);
            if most > 0 {
                levels.drain_into(&mut body);
            }
        }
        if let Some(width) = self.code_width {
            // Codes of whole bytes are bit-packed as they stand.
            self.values.resize(self.values.len().next_multiple_of(8 * width), 0);
            body.push(8 * width as u8);
            put_varint(&mut body, self.values.len() / (8 * width) * 2 + 1);
        }
        body.append(&mut self.values);
        let (num_values, levels) = (std::mem::take(&mut self.count) as u32, Encoding::RLE);
        let encoding =
            if self.code_width.is_some() { Encoding::RLE_DICTIONARY } else { Encoding::PLAIN };
        self.total += i64::from(num_values);
        self.write(body, |buf| Page::DataPage {
            buf,
            num_values,
            encoding,
            def_level_encoding: levels,
            rep_level_encoding: levels,
            statistics: None,
        })
    }

    fn finish(
        mut self,
        rows: usize,
        statistics: impl FnOnce(Option<u64>) -> Option<Statistics>,
    ) -> Result<Chunk> {
        self.end_page(0)?;
        let bytes = Bytes::from(self.out.into_inner()?);
        let encodings = [Encoding::PLAIN, Encoding::RLE]
            .into_iter()
            .chain(self.code_width.map(|_| Encoding::RLE_DICTIONARY));
        let mut metadata = ColumnChunkMetaData::builder(self.leaf)
            .set_compression(if self.compresses == Some(true) {
                Compression::SNAPPY
            } else {
                Compression::UNCOMPRESSED
            })
            .set_encodings(encodings.collect())
            .set_num_values(self.total)
            .set_total_compressed_size(bytes.len() as i64)
            .set_total_uncompressed_size(self.uncompressed)
            .set_dictionary_page_offset(self.code_width.map(|_| 0))
            .set_data_page_offset(self.first_data);
        if let Some(statistics) = statistics(Some(self.nulls)) {
            metadata = metadata.set_statistics(statistics);
        }
        let (bytes_written, rows_written) = (bytes.len() as u64, rows as u64);
        let result = ColumnCloseResult {
            bytes_written,
            rows_written,
            metadata: metadata.build()?,
            bloom_filter: None,
            column_index: None,
            offset_index: None,
        };
        Ok((bytes, result))
    }
}

fn put_binary(out: &mut Vec<u8>, value: &[u8]) {
    out.extend((value.len() as u32).to_le_bytes());
    out.extend_from_slice(value);
}

/// A list of bytes or floats that has no null elements. Wider integers gain more from the
/// general writer's dictionaries than they lose to its levels.
pub(super) fn dense(leaf: &ColumnDescPtr, arrays: &[ArrayRef]) -> Result<Option<Chunk>> {
    use DataType::*;
    let Some((child, _)) = dense_child(arrays[0].data_type(), leaf) else { return Ok(None) };
    let Some(value_type) = crate::mapping::values::value_type(child.data_type())
        .filter(|ty| ty.is_float() || ty.width() == 1)
    else {
        return Ok(None);
    };
    let plain = arrow::datatypes::Field::new("", arrays[0].data_type().clone(), true);
    let lists =
        arrays.iter().map(|array| TensorRows::new(&plain, array)).collect::<Result<Vec<_>>>()?;
    if lists.iter().any(|lists| {
        lists.values.null_count() > 0
            && lists.clone().masking_null_elements().null_count() > lists.null_count()
    }) {
        return Ok(None);
    }
    let (width, empty) = (value_type.width(), 1 + i16::from(child.is_nullable()));
    let bytes: usize = lists
        .iter()
        .flat_map(|lists| &lists.segments)
        .map(|segment| segment.len() * width + 8)
        .sum();
    let (mut pages, mut summary) = (Pages::new(leaf, bytes + bytes / 64), Summary::default());
    if width == 1 {
        // Parquet stores bytes as 32-bit integers. As codes of this dictionary they stay bytes.
        let widen = |code: u8| {
            if *child.data_type() == Int8 { code.cast_signed().into() } else { i32::from(code) }
        };
        pages.use_dictionary(
            bytemuck::cast_slice(&(0..=255).map(widen).collect::<Vec<_>>()),
            256,
            1,
        )?;
    }
    let mut summarize = |pages: &Pages| match Values::new(value_type, &pages.values) {
        Some(values) => summary.merge(&Summary::of(values, Detail::Basic)),
        None => summary.merge(&Summary::of(
            Numbers::new(value_type, pages.values[..].into()).values(),
            Detail::Basic,
        )),
    };
    for lists in &lists {
        let values = Numbers::of(&lists.values)?.bytes;
        for (row, segment) in lists.segments.iter().enumerate() {
            if !lists.is_valid(row) || segment.is_empty() {
                pages.push(true, empty + i16::from(!lists.is_valid(row)), 1);
            }
            // Only a very large row is split between pages.
            let row_bytes = if lists.is_valid(row) {
                &values[segment.start * width..segment.end * width]
            } else {
                &[]
            };
            for (index, piece) in row_bytes.chunks(64 << 20).enumerate() {
                pages.push(index == 0, 0, piece.len() / width);
                pages.values.extend_from_slice(piece);
                if pages.values.len().max(pages.count) >= PAGE_BYTES {
                    summarize(&pages);
                    pages.end_page(0)?;
                }
            }
        }
    }
    summarize(&pages);
    // A zero bound is written so as to include both zeros, as the format asks.
    let range = summary.range().filter(|_| !summary.has_nan());
    let (min, max) =
        range.map(|(min, max)| (if min == 0.0 { -0.0 } else { min }, max + 0.0)).unzip();
    let half =
        |bound: f64| bytes::Bytes::from(half::f16::from_f64(bound).to_le_bytes().to_vec()).into();
    let statistics = |nulls| match value_type {
        ValueType::F64 => Statistics::double(min, max, None, nulls, false),
        ValueType::F32 => Statistics::float(
            min.map(|min| min as f32),
            max.map(|max| max as f32),
            None,
            nulls,
            false,
        ),
        ValueType::F16 => Statistics::fixed_len_byte_array(
            min.map(half).map(from_bytes),
            max.map(half).map(from_bytes),
            None,
            nulls,
            false,
        ),
        _ => Statistics::int32(
            min.map(|min| min as i32),
            max.map(|max| max as i32),
            None,
            nulls,
            false,
        ),
    };
    pages
        .finish(arrays.iter().map(|array| array.len()).sum(), |nulls| Some(statistics(nulls)))
        .map(Some)
}

fn from_bytes(bytes: parquet::data_type::ByteArray) -> parquet::data_type::FixedLenByteArray {
    bytes.into()
}

/// A dictionary of strings, with its entries in their given order, which categories depend on.
pub(super) fn categories(
    leaf: &ColumnDescPtr,
    arrays: &[ArrayRef],
    ordered: bool,
) -> Result<Option<Chunk>> {
    let DataType::Dictionary(_, values) = arrays[0].data_type() else { return Ok(None) };
    if !values.is_string()
        || arrays.iter().any(|array| array.as_any_dictionary().values().null_count() > 0)
    {
        return Ok(None);
    }
    let wide = DataType::Dictionary(DataType::UInt32.into(), DataType::LargeUtf8.into());
    let whole = arrays.iter().map(|array| Ok(cast(array, &wide)?)).collect::<Result<Vec<_>>>()?;
    // Entries that no row uses are dropped, unless the order means something: readers join the
    // dictionaries of row groups by first appearance, which keeps it only if each has them all.
    let mut order = indexmap::IndexMap::<&str, Option<u32>>::new();
    let mut places = Vec::new();
    for array in whole.iter().map(|array| array.as_dictionary::<UInt32Type>()) {
        let entries = array.values().as_string::<i64>().iter().flatten();
        let positions: Vec<_> = entries.map(|entry| order.insert_full(entry, None).0).collect();
        places.extend(array.keys().iter().map(|key| key.map(|key| positions[key as usize])));
    }
    places.iter().flatten().for_each(|&place| order[place] = Some(0));
    let used: Vec<&str> =
        order.iter().filter(|(_, code)| code.is_some()).map(|(entry, _)| *entry).collect();
    let (mut entries, mut count) = (Vec::new(), 0);
    for (entry, code) in order.iter_mut().filter(|(_, code)| ordered || code.is_some()) {
        put_binary(&mut entries, entry.as_bytes());
        *code = Some(count);
        count += 1;
    }
    let (mut pages, width) = (
        Pages::new(leaf, 0),
        if count <= 256 {
            1
        } else if count <= 1 << 16 {
            2
        } else {
            4
        },
    );
    pages.use_dictionary(&entries, count as usize, width)?;
    for code in places.iter().map(|place| place.and_then(|place| order[place])) {
        pages.push(true, code.is_none().into(), 1);
        pages
            .values
            .extend(code.iter().flat_map(|code| code.to_le_bytes().into_iter().take(width)));
        pages.end_page(PAGE_BYTES)?;
    }

    let bounds = used
        .iter()
        .copied()
        .min()
        .zip(used.iter().copied().max())
        .filter(|(min, max)| min.len().max(max.len()) <= 1024);
    let (min, max) = bounds.map(|(min, max)| (min.into(), max.into())).unzip();
    pages
        .finish(places.len(), |nulls| Some(Statistics::byte_array(min, max, None, nulls, false)))
        .map(Some)
}

/// The `buffers` of stored tensors. A row spans pages, so it may exceed a page's 2 GiB.
pub(super) fn stored_buffers(leaf: &ColumnDescPtr, arrays: &[ArrayRef]) -> Result<Chunk> {
    let mut pages = Pages::new(leaf, 0);
    for tensors in arrays.iter().map(|array| array.as_struct()) {
        let lists = tensors.columns()[tensors.num_columns() - 1].as_list::<i32>();
        let empty =
            1 + i16::from(list_child(lists.data_type()).is_some_and(|child| child.is_nullable()));
        for row in 0..tensors.len() {
            let pieces = lists.value(row);
            let pieces =
                pieces.as_binary_view().iter().flatten().flat_map(|piece| piece.chunks(4 << 20));
            let mut starts_row = true;
            for piece in pieces.filter(|_| tensors.is_valid(row)) {
                pages.push(std::mem::take(&mut starts_row), 0, 1);
                put_binary(&mut pages.values, piece);
                pages.end_page(PAGE_BYTES)?;
            }
            if starts_row {
                pages.push(
                    true,
                    if tensors.is_valid(row) { empty } else { leaf.max_def_level() },
                    1,
                );
            }
        }
    }
    pages.finish(arrays.iter().map(|array| array.len()).sum(), |_| None)
}
