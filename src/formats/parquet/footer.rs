//! Reading a Parquet footer as other readers understand it.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef, Schema};
use base64::prelude::{BASE64_STANDARD, Engine};
use hry_core::limits::check_expansion;
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::errors::ParquetError;
use parquet::file::metadata::{FileMetaData, ParquetMetaData, ParquetMetaDataReader};

use super::chunks::shared;
use super::thrift;
use crate::error::{ensure, invalid};
use crate::formats::claims::check_schema;
use crate::mapping::tensor_type::{list_child, map_children, retyped};
use crate::store::Ends;
use crate::store::Source;
use crate::{Error, Result};

/// The length of the footer, and the magic.
const TRAILER_BYTES: usize = 8;

fn unreadable(error: ParquetError) -> Error {
    invalid!("the parquet crate cannot read it, or it is truncated: {error}")
}

pub(super) fn read(source: &Source, mut ends: Ends) -> Result<ArrowReaderMetadata> {
    let metadata = Arc::new(with_true_row_count(parse(source, &mut ends)?));
    check_row_groups(&metadata, source.object().size)?;
    let read = ArrowReaderMetadata::try_new(Arc::clone(&metadata), ArrowReaderOptions::new())
        .map_err(unreadable)?;
    check_schema(read.schema(), source.object().size)?;
    let Some(written) = written_schema(metadata.file_metadata()) else { return Ok(read) };
    let fields = read
        .schema()
        .fields()
        .iter()
        .zip(written.fields())
        .map(|(field, written)| with_written_zones(field, written));
    let schema =
        Schema::new_with_metadata(fields.collect::<Vec<_>>(), read.schema().metadata().clone());
    if schema == **read.schema() {
        return Ok(read);
    }
    ArrowReaderMetadata::try_new(metadata, ArrowReaderOptions::new().with_schema(schema.into()))
        .map_err(unreadable)
}

fn parse(source: &Source, ends: &mut Ends) -> Result<ParquetMetaData> {
    let size = source.object().size;
    // If there is no such length, the crate says what is wrong.
    if let Some(length) = length_with_trailer(&ends.tail).filter(|&length| length as u64 <= size) {
        if length > ends.tail.len() {
            ends.extend_to(source, size - length as u64)?;
        }
        thrift::check_footer(&ends.tail[ends.tail.len() - length..])?;
    }
    let mut reader = ParquetMetaDataReader::new();
    reader.try_parse_sized(&shared(ends.tail.clone()), size).map_err(unreadable)?;
    Ok(reader.finish()?)
}

fn length_with_trailer(tail: &[u8]) -> Option<usize> {
    let length = tail.strip_suffix(b"PAR1")?.last_chunk()?;
    Some(u32::from_le_bytes(*length) as usize + TRAILER_BYTES)
}

/// Every row has a value, or a NULL, in every leaf.
fn check_row_groups(metadata: &ParquetMetaData, file_size: u64) -> Result<()> {
    for group in metadata.row_groups() {
        let rows = group.num_rows();
        let values = group.columns().iter().map(|chunk| chunk.num_values()).min().unwrap_or(rows);
        ensure!(
            (0..=values).contains(&rows),
            "it is damaged: a row group claims {rows} rows, and a column of it {values} values"
        );
        // Chunks that overlap would each be read into memory. Old writers' lengths are a little off.
        let lengths = group.columns().iter().map(|chunk| chunk.compressed_size().max(0) as u64);
        let bytes = lengths.fold(0, u64::saturating_add);
        ensure!(bytes / 2 <= file_size, "it is damaged: a row group claims {bytes} bytes");
    }
    Ok(check_expansion(file_size, metadata.file_metadata().num_rows() as u64, "rows")?)
}

/// Some writers leave the file's count at 0, and the reader would then read no rows.
fn with_true_row_count(metadata: ParquetMetaData) -> ParquetMetaData {
    let (file, groups) = (metadata.file_metadata(), metadata.row_groups());
    let rows = groups.iter().map(|group| group.num_rows()).fold(0, i64::saturating_add);
    if rows == file.num_rows() {
        return metadata;
    }
    let (writer, entries) =
        (file.created_by().map(String::from), file.key_value_metadata().cloned());
    let file = FileMetaData::new(
        file.version(),
        rows,
        writer,
        entries,
        file.schema_descr_ptr(),
        file.column_orders().cloned(),
    );
    ParquetMetaData::new(file, groups.to_vec())
}

fn written_schema(file: &FileMetaData) -> Option<Schema> {
    let entry =
        file.key_value_metadata()?.iter().find(|entry| entry.key == ARROW_SCHEMA_META_KEY)?;
    arrow::ipc::convert::try_schema_from_ipc_buffer(
        &BASE64_STANDARD.decode(entry.value.as_ref()?).ok()?,
    )
    .ok()
}

/// The `parquet` crate forgets a time zone if the writer had to change the unit, as for seconds.
fn with_written_zones(field: &FieldRef, written: &FieldRef) -> FieldRef {
    let data_type = match (field.data_type(), written.data_type()) {
        (DataType::Timestamp(unit, Some(_)), DataType::Timestamp(_, zone @ Some(_))) => {
            DataType::Timestamp(*unit, zone.clone())
        }
        (read, written) => {
            let mut children = match written {
                DataType::Struct(fields) => fields.iter().collect(),
                DataType::Map(entries, _) => vec![entries],
                _ => Vec::from_iter(list_child(written)),
            }
            .into_iter();
            map_children(read, |child| {
                children
                    .next()
                    .map_or_else(|| Arc::clone(child), |written| with_written_zones(child, written))
            })
        }
    };
    retyped(field, data_type)
}
