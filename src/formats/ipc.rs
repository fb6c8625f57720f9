//! Arrow IPC files and streams.

use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions, RecordBatchReader};
use arrow::datatypes::{DataType, Schema, SchemaRef};
use arrow::ipc::reader::{FileReader, StreamReader};
use arrow::ipc::writer::{DictionaryHandling, FileWriter, IpcWriteOptions};
use arrow::ipc::{root_as_footer, root_as_message};

use super::{BatchFile, Batches};
use crate::Result;
use crate::error::{Context, invalid};
use crate::mapping::import::{logical_array, logical_schema};
use crate::store::{Object, ReadOptions, Source, SourceReader, StagedWriter};
use crate::table::{ZoneStats, row_bytes};

pub(super) const FILE_MAGIC: &[u8] = b"ARROW1";
/// Comes before the length of a message.
const CONTINUATION: i64 = -1;

#[derive(Debug)]
pub(crate) struct IpcFile {
    object: Arc<Object>,
    is_stream: bool,
    schema: SchemaRef,
}

fn reader(
    source: Arc<Source>,
    is_stream: bool,
    columns: Option<Vec<usize>>,
) -> Result<Box<dyn RecordBatchReader>> {
    let input = SourceReader::new(source);
    Ok(if is_stream {
        Box::new(StreamReader::try_new(input, columns)?)
    } else {
        Box::new(FileReader::try_new(input, columns)?)
    })
}

/// `arrow-ipc` allocates whatever length a message claims, so all are checked against the file first.
fn check_lengths(source: &Arc<Source>, is_stream: bool) -> Result<()> {
    let (size, mut input) = (source.object().size, SourceReader::new(Arc::clone(source)));
    let damaged = || invalid!("it is truncated or damaged: a message reaches past its end");
    let end_of = |start: u64, length: i64| {
        u64::try_from(length)
            .ok()
            .and_then(|length| start.checked_add(length))
            .filter(|&end| end <= size)
            .ok_or_else(damaged)
    };
    let mut read = |start: u64, length: i64| {
        let mut bytes = vec![0; (end_of(start, length)? - start) as usize];
        input.seek(SeekFrom::Start(start))?;
        input.read_exact(&mut bytes)?;
        Ok::<_, crate::Error>(bytes)
    };
    let number =
        |bytes: Vec<u8>| i64::from(i32::from_le_bytes(bytemuck::pod_read_unaligned(&bytes)));
    if !is_stream {
        let end = size.checked_sub(4 + FILE_MAGIC.len() as u64).ok_or_else(damaged)?;
        let length = number(read(end, 4)?);
        let footer = read(end.checked_add_signed(-length).ok_or_else(damaged)?, length)?;
        let footer = root_as_footer(&footer).map_err(|_| damaged())?;
        let mut blocks =
            [footer.dictionaries(), footer.recordBatches()].into_iter().flatten().flatten();
        return blocks.try_for_each(|block| {
            end_of(end_of(0, block.metaDataLength().into())?, block.bodyLength()).map(drop)
        });
    }
    let mut at = 0;
    while at < size {
        let length = number(read(at, 4)?);
        at += 4;
        match length {
            CONTINUATION => {}
            0 => break,
            _ => {
                let body = root_as_message(&read(at, length)?).map_err(|_| damaged())?.bodyLength();
                at = end_of(end_of(at, length)?, body)?;
            }
        }
    }
    Ok(())
}

impl IpcFile {
    pub fn open(source: &Arc<Source>, head: &[u8]) -> Result<Self> {
        let is_stream = !head.starts_with(FILE_MAGIC);
        check_lengths(source, is_stream)?;
        let schema = logical_schema(&reader(Arc::clone(source), is_stream, None)?.schema())?.into();
        Ok(Self { object: Arc::clone(source.object()), is_stream, schema })
    }
}

/// A batch as it is stored, in the types and order of `schema`.
pub(super) fn logical_batch(stored: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let columns = stored.schema_ref().fields().iter().zip(stored.columns());
    let columns = columns
        .map(|(field, array)| logical_array(field, Arc::clone(array)).in_column(field.name()));
    let options = RecordBatchOptions::new().with_row_count(Some(stored.num_rows()));
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        columns.collect::<Result<_>>()?,
        &options,
    )?)
}

impl BatchFile for IpcFile {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn zones(&self) -> Vec<Range<u64>> {
        std::iter::once(0..1).collect()
    }

    fn knows_rows(&self) -> bool {
        false
    }

    fn zone_stats(&self, _: usize) -> Option<ZoneStats> {
        None
    }

    fn row_bytes(&self, column: usize) -> usize {
        row_bytes(self.schema.field(column).data_type())
    }

    fn read(&self, _: usize, columns: &[usize], options: &ReadOptions) -> Result<Batches> {
        let source =
            Source::open(&self.object, &ReadOptions { map_files: false, ..options.clone() })?;
        let schema = Arc::new(self.schema.project(columns)?);
        let batches = reader(source.into(), self.is_stream, Some(columns.to_vec()))?;
        Ok(Box::new(batches.map(move |batch| logical_batch(&batch?, &schema))))
    }
}

/// Writes an IPC file. Such a file cannot replace a dictionary, so each grows as batches come.
pub(crate) struct IpcWriter {
    writer: FileWriter<StagedWriter>,
    /// The entries so far of each dictionary column.
    entries: Vec<Option<arrow::array::ArrayRef>>,
}

impl IpcWriter {
    pub fn new(out: StagedWriter, schema: &Schema) -> Result<Self> {
        let options =
            IpcWriteOptions::default().with_dictionary_handling(DictionaryHandling::Delta);
        Ok(Self {
            writer: FileWriter::try_new_with_options(out, schema, options)?,
            entries: vec![None; schema.fields().len()],
        })
    }

    pub fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        let mut columns = batch.columns().to_vec();
        for (array, entries) in columns.iter_mut().zip(&mut self.entries) {
            if matches!(array.data_type(), DataType::Dictionary(..)) {
                *array = super::dictionary::extend(entries, array)?;
            }
        }
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(self.writer.write(&RecordBatch::try_new_with_options(
            batch.schema(),
            columns,
            &options,
        )?)?)
    }

    pub fn finish(mut self) -> Result<()> {
        Ok(self.writer.finish()?)
    }
}
