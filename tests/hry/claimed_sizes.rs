//! Parquet and Arrow files that claim more than they hold, and valid ones that expand a lot.
//!
//! The files are read in this process, whose allocator aborts on any huge request.

use std::fs;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, DictionaryArray, FixedSizeListArray, Int32Array, Int64Array, ListArray,
    NullArray, RecordBatch, StringArray, StructArray, new_null_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Schema};
use arrow::ipc::CompressionType;
use arrow::ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use hry::Storage;
use hry::sql::Table;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::arrow::{ARROW_SCHEMA_META_KEY, ArrowWriter, encode_arrow_schema};
use parquet::basic::{Compression, Encoding};
use parquet::column::page::{CompressedPage, Page, PageWriter};
use parquet::file::metadata::{
    ColumnChunkMetaData, FileMetaData, KeyValue, ParquetMetaData, ParquetMetaDataWriter,
    RowGroupMetaData,
};
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};
use parquet::file::writer::{SerializedPageWriter, TrackedWrite};
use parquet::schema::parser::parse_message_type;
use parquet::schema::types::SchemaDescriptor;

use crate::support::{Sandbox, table};

const VAST: u32 = 2_000_000_000;

/// Shows each batch of a file to `visit`, and counts the rows.
fn scan(file: &[u8], mut visit: impl FnMut(&RecordBatch)) -> hry::Result<usize> {
    let sandbox = Sandbox::new();
    let path = sandbox.path("file");
    fs::write(&path, file).unwrap();
    let table = Table::open(&path, &[], &Storage::default())?;
    let mut rows = 0;
    for batch in futures::executor::block_on_stream(table.scan(&[])?) {
        let batch = batch?;
        visit(&batch);
        rows += batch.num_rows();
    }
    Ok(rows)
}

#[track_caller]
fn refused(file: &[u8], mention: &str) {
    let error = scan(file, |_| ()).unwrap_err().to_string();
    assert!(error.contains(mention), "`{mention}` is not in: {error}");
    assert_eq!(error.lines().count(), 1, "{error}");
}

fn varint(mut value: u32) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

fn of_footer(footer: &[u8]) -> Vec<u8> {
    [b"PAR1", footer, &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat()
}

/// A Parquet file of one leaf, whose numbers need not be true.
struct Claims {
    column: &'static str,
    arrow_type: Option<DataType>,
    compression: Compression,
    rows: i64,
    values: i64,
    page_bytes: u32,
    chunk_bytes: i64,
}

const ONE_NUMBER: Claims = Claims {
    column: "required int32 x;",
    arrow_type: None,
    compression: Compression::UNCOMPRESSED,
    rows: 1,
    values: 1,
    page_bytes: 100,
    chunk_bytes: 100,
};

const LIST: &str = "optional group x (LIST) { repeated group list { optional int32 element; } }";

impl Claims {
    fn file(self, page: Page) -> Vec<u8> {
        let mut pages = TrackedWrite::new(Vec::new());
        let page = CompressedPage::new(page, self.page_bytes as usize);
        SerializedPageWriter::new(&mut pages).write_page(page).unwrap();
        let pages = pages.into_inner().unwrap();
        let schema = parse_message_type(&format!("message m {{ {} }}", self.column)).unwrap();
        let schema = Arc::new(SchemaDescriptor::new(schema.into()));
        let chunk = ColumnChunkMetaData::builder(schema.column(0))
            .set_compression(self.compression)
            .set_num_values(self.values)
            .set_data_page_offset(4)
            .set_total_compressed_size(pages.len() as i64)
            .set_total_uncompressed_size(self.chunk_bytes);
        let group = RowGroupMetaData::builder(Arc::clone(&schema))
            .set_num_rows(self.rows)
            .add_column_metadata(chunk.build().unwrap());
        let entries = self.arrow_type.map(|data_type| {
            let schema = Schema::new(vec![Field::new("x", data_type, true)]);
            vec![KeyValue::new(ARROW_SCHEMA_META_KEY.into(), encode_arrow_schema(&schema))]
        });
        let metadata = FileMetaData::new(1, self.rows, None, entries, schema, None);
        let metadata = ParquetMetaData::new(metadata, vec![group.build().unwrap()]);
        let mut footer = Vec::new();
        ParquetMetaDataWriter::new(&mut footer, &metadata).finish().unwrap();
        [&b"PAR1"[..], &pages, &footer].concat()
    }
}

fn data_page(num_values: u32, encoding: Encoding, bytes: Vec<u8>) -> Page {
    Page::DataPage {
        buf: bytes.into(),
        num_values,
        encoding,
        def_level_encoding: Encoding::RLE,
        rep_level_encoding: Encoding::RLE,
        statistics: None,
    }
}

fn one_number() -> Page {
    data_page(1, Encoding::PLAIN, vec![0; 4])
}

/// One row of `items` levels, which are all defined up to `definition`.
fn one_list(items: u32, definition: u8) -> Page {
    let run = |count: u32, level: u8| [varint(2 * count), vec![level]].concat();
    let section = |runs: Vec<u8>| [&(runs.len() as u32).to_le_bytes()[..], &runs].concat();
    let repetitions = section([run(1, 0), run(items - 1, 1)].concat());
    data_page(items, Encoding::PLAIN, [repetitions, section(run(items, definition))].concat())
}

fn fixed_list(size: i32) -> DataType {
    DataType::new_fixed_size_list(DataType::Int32, size, true)
}

#[test]
fn counts_in_a_parquet_footer_are_checked() {
    let root = |children: u32| [&b"\x48\x01m\x15"[..], &varint(2 * children), &[0]].concat();
    let one_element = b"\x15\x02\x19\x1c";
    refused(&of_footer(&[&one_element[..], &root(VAST)].concat()), "2000000000 fields");
    let groups = [&one_element[..], &root(0), b"\x16\x00\x19\xfc", &varint(VAST)].concat();
    refused(&of_footer(&groups), "2000000000 items");
    let deep = [&b"\x15\x02\x19\xfc"[..], &varint(100_001), &root(1).repeat(100_000), &root(0)];
    refused(&of_footer(&deep.concat()), "nested");

    assert_eq!(scan(&ONE_NUMBER.file(one_number()), |_| ()).unwrap(), 1);
    refused(&Claims { rows: 1 << 29, ..ONE_NUMBER }.file(one_number()), "a row group claims");
    refused(&Claims { rows: 1 << 40, values: 1 << 40, ..ONE_NUMBER }.file(one_number()), "limit");
}

fn codecs() -> [Compression; 6] {
    [
        Compression::SNAPPY,
        Compression::LZ4,
        Compression::LZ4_RAW,
        Compression::GZIP(Default::default()),
        Compression::ZSTD(Default::default()),
        Compression::BROTLI(Default::default()),
    ]
}

#[test]
fn a_page_cannot_claim_more_than_its_codec_or_its_footer_allows() {
    for compression in codecs() {
        for column in [ONE_NUMBER.column, LIST] {
            let claims = || Claims { column, compression, page_bytes: VAST, ..ONE_NUMBER };
            let agreeing = Claims { chunk_bytes: VAST.into(), ..claims() };
            refused(&agreeing.file(one_number()), "claims to hold");
            let large_page = data_page(1, Encoding::PLAIN, vec![0; 2 << 20]);
            refused(&claims().file(large_page), "claims to hold");
        }
    }
}

#[test]
fn counts_in_a_page_are_checked() {
    let text = || Claims { column: "required binary x;", ..ONE_NUMBER };
    let dictionary = || Page::DictionaryPage {
        buf: vec![0; 8].into(),
        num_values: VAST,
        encoding: Encoding::PLAIN,
        is_sorted: false,
    };
    refused(&ONE_NUMBER.file(dictionary()), "2000000000 entries");
    refused(&text().file(dictionary()), "2000000000 entries");
    refused(&Claims { column: LIST, ..ONE_NUMBER }.file(one_list(VAST, 2)), "2000000000 values");

    let deltas = |count: u32| [varint(128), varint(4), varint(count), varint(0)].concat();
    let lengths = |values| data_page(values, Encoding::DELTA_LENGTH_BYTE_ARRAY, deltas(VAST));
    refused(&text().file(lengths(1)), "2000000000 strings");
    refused(&Claims { values: VAST.into(), ..text() }.file(lengths(VAST)), "2000000000 strings");
    let block = [vec![0, 1, 9, 9, 9], vec![0; 4]].concat();
    let suffixes = [deltas(2), block, deltas(VAST)].concat();
    let page = data_page(2, Encoding::DELTA_BYTE_ARRAY, suffixes);
    refused(&Claims { values: 2, ..text() }.file(page), "2000000000 strings");
}

#[test]
fn a_parquet_row_cannot_be_vast() {
    let list = || Claims { column: LIST, ..ONE_NUMBER };
    refused(&Claims { values: VAST.into(), ..list() }.file(one_list(VAST, 2)), "past the limit");
    let padded = Claims { arrow_type: Some(fixed_list(VAST as i32)), ..list() };
    refused(&padded.file(one_list(1, 0)), "past the limit");
    let wide = Claims { column: "optional fixed_len_byte_array(2000000000) x;", ..ONE_NUMBER };
    refused(&wide.file(one_number()), "past the limit");

    // A thousand NULL items, each of which is within the limit.
    let nested = |size| Claims {
        column: "optional group x (LIST) { repeated group list { optional group element (LIST) {
            repeated group list { optional int32 element; } } } }",
        arrow_type: Some(DataType::new_list(fixed_list(size), true)),
        values: 1000,
        ..ONE_NUMBER
    };
    refused(&nested(1 << 20).file(one_list(1000, 2)), "past the limit");
    assert_eq!(scan(&nested(16).file(one_list(1000, 2)), |_| ()).unwrap(), 1);
}

#[test]
fn a_tiny_page_of_very_many_rows_is_not_expanded_whole() {
    let rows = 1 << 28;
    let nulls = [&6u32.to_le_bytes()[..], &varint(2 * rows), &[0]].concat();
    let claims = Claims { column: LIST, rows: rows.into(), values: rows.into(), ..ONE_NUMBER };
    let sandbox = Sandbox::new();
    let path = sandbox.path("file");
    fs::write(&path, claims.file(data_page(rows, Encoding::PLAIN, nulls.repeat(2)))).unwrap();
    let table = Table::open(&path, &[], &Storage::default()).unwrap();
    let mut batches = futures::executor::block_on_stream(table.scan(&[]).unwrap());
    let first = batches.next().unwrap().unwrap();
    assert_eq!(first.column(0).null_count(), first.num_rows());
}

fn arrow_files(column: ArrayRef, compression: Option<CompressionType>) -> [Vec<u8>; 2] {
    let batch = table(vec![("x", column)]);
    let schema = batch.schema();
    let options = IpcWriteOptions::default().try_with_compression(compression).unwrap();
    let mut file = FileWriter::try_new_with_options(Vec::new(), &schema, options.clone()).unwrap();
    let mut stream = StreamWriter::try_new_with_options(Vec::new(), &schema, options).unwrap();
    file.write(&batch).unwrap();
    stream.write(&batch).unwrap();
    [file.into_inner().unwrap(), stream.into_inner().unwrap()]
}

/// `file` with every `old` number made `new`.
fn replaced(mut file: Vec<u8>, old: u64, new: u64) -> Vec<u8> {
    while let Some(at) = file.windows(8).position(|bytes| bytes == old.to_le_bytes()) {
        file[at..at + 8].copy_from_slice(&new.to_le_bytes());
    }
    file
}

#[test]
fn an_arrow_buffer_cannot_claim_more_than_it_holds() {
    let numbers = Arc::new(Int64Array::from_iter_values((0..100_001).map(|n| n * n % 65_521)));
    let dictionary = Arc::new(DictionaryArray::new(Int32Array::from(vec![0]), numbers.clone()));
    for codec in [CompressionType::LZ4_FRAME, CompressionType::ZSTD] {
        for column in [numbers.clone() as ArrayRef, dictionary.clone()] {
            for file in arrow_files(column, Some(codec)) {
                refused(&replaced(file, 800_008, VAST.into()), "claims to hold");
            }
        }
    }
}

#[test]
fn arrow_lengths_and_widths_are_checked() {
    for file in arrow_files(Arc::new(NullArray::new(12_345)), None) {
        refused(&replaced(file.clone(), 12_345, 1 << 40), "past the limit");
        let many = replaced(file, 12_345, 1 << 25);
        assert_eq!(scan(&many, |batch| assert!(batch.num_rows() <= 1 << 22)).unwrap(), 1 << 25);
    }
    let vast = fixed_list(VAST as i32);
    let hollow = DataType::new_fixed_size_list(fixed_list(0), VAST as i32, true);
    let listed = DataType::new_list(vast.clone(), true);
    for data_type in [vast, hollow, listed, DataType::FixedSizeBinary(VAST as i32)] {
        for file in arrow_files(new_null_array(&data_type, 0), None) {
            refused(&file, "past the limit");
        }
    }
}

#[test]
fn the_most_compressible_files_are_read() {
    let rows = 1_200_000;
    let zeros: ArrayRef = Arc::new(Int64Array::from(vec![0; rows]));
    for codec in [CompressionType::LZ4_FRAME, CompressionType::ZSTD] {
        for file in arrow_files(Arc::clone(&zeros), Some(codec)) {
            assert_eq!(scan(&file, |_| ()).unwrap(), rows);
        }
    }
    let batch = table(vec![("x", Arc::new(StringArray::from(vec!["\0".repeat(9 << 20)])))]);
    for compression in codecs() {
        for version in [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0] {
            let properties = WriterProperties::builder()
                .set_compression(compression)
                .set_writer_version(version)
                .set_dictionary_enabled(false);
            assert_eq!(scan(&parquet_file(&batch, properties.build()), |_| ()).unwrap(), 1);
        }
    }
}

/// Without the Arrow schema, so that a dictionary is read as plain strings.
fn parquet_file(batch: &RecordBatch, properties: WriterProperties) -> Vec<u8> {
    let options =
        ArrowWriterOptions::new().with_properties(properties).with_skip_arrow_metadata(true);
    let mut writer =
        ArrowWriter::try_new_with_options(Vec::new(), batch.schema(), options).unwrap();
    writer.write(batch).unwrap();
    writer.into_inner().unwrap()
}

fn strings_in(array: &ArrayRef) -> Vec<&str> {
    match array.data_type() {
        DataType::List(_) => strings_in(array.as_list::<i32>().values()),
        DataType::Struct(_) => strings_in(array.as_struct().column(0)),
        _ => array.as_string::<i32>().iter().flatten().collect(),
    }
}

#[test]
fn repeated_long_strings_come_in_small_batches() {
    const LONG: usize = 100_000;
    let entries = Arc::new(StringArray::from(vec!["x".repeat(LONG), "y".into()]));
    // The first 400 strings are long, and the average is not.
    let keys = Int32Array::from_iter_values((0..40_000).map(|row| i32::from(row >= 400)));
    let flat: ArrayRef = Arc::new(DictionaryArray::new(keys, entries));
    let item = Arc::new(Field::new("item", flat.data_type().clone(), true));
    let offsets = OffsetBuffer::from_lengths([4; 10_000]);
    let columns: [ArrayRef; 4] = [
        Arc::new(ListArray::new(Arc::clone(&item), offsets, Arc::clone(&flat), None)),
        Arc::new(FixedSizeListArray::new(Arc::clone(&item), 10, Arc::clone(&flat), None)),
        Arc::new(StructArray::from(vec![(item, Arc::clone(&flat))])),
        flat,
    ];
    for column in columns {
        let ids = Arc::new(Int64Array::from_iter_values(0..column.len() as i64));
        let batch = table(vec![("x", column), ("id", ids)]);
        let properties =
            WriterProperties::builder().set_statistics_enabled(EnabledStatistics::None);
        let mut lengths = Vec::new();
        let mut next_id = 0;
        let visit = |batch: &RecordBatch| {
            assert!(batch.column(0).get_buffer_memory_size() <= 16 << 20);
            lengths.extend(strings_in(batch.column(0)).into_iter().map(str::len));
            let ids = next_id..next_id + batch.num_rows() as i64;
            next_id = ids.end;
            assert_eq!(batch.column(1).as_primitive(), &Int64Array::from_iter_values(ids));
        };
        assert_eq!(
            scan(&parquet_file(&batch, properties.build()), visit).unwrap(),
            batch.num_rows()
        );
        assert!(lengths == [vec![LONG; 400], vec![1; 39_600]].concat());
    }
}

#[test]
fn strings_that_share_long_prefixes_come_in_small_batches() {
    let long = "x".repeat(100_000);
    let strings = (0..40_000).map(|row| if row < 400 { &long[..] } else { "y" });
    let batch = table(vec![("x", Arc::new(StringArray::from_iter_values(strings)))]);
    let properties = WriterProperties::builder()
        .set_statistics_enabled(EnabledStatistics::None)
        .set_dictionary_enabled(false)
        .set_encoding(Encoding::DELTA_BYTE_ARRAY);
    let mut bytes = 0;
    let visit = |batch: &RecordBatch| {
        assert!(batch.column(0).get_buffer_memory_size() <= 32 << 20);
        bytes += strings_in(batch.column(0)).into_iter().map(str::len).sum::<usize>();
    };
    assert_eq!(scan(&parquet_file(&batch, properties.build()), visit).unwrap(), 40_000);
    assert_eq!(bytes, 400 * long.len() + 39_600);
}
