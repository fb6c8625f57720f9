//! Reading the messages of an Arrow IPC file or stream.
//!
//! The readers of `arrow-ipc` allocate whatever a message claims. This one checks each message
//! first, and leaves only the decoding to that crate.

use std::collections::HashMap;
use std::io::{Read, Seek, SeekFrom};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::{Buffer, MutableBuffer};
use arrow::datatypes::SchemaRef;
use arrow::ipc::convert::fb_to_schema;
use arrow::ipc::reader::{read_dictionary, read_footer_length, read_record_batch};
use arrow::ipc::{self, Block, CompressionType, root_as_footer, root_as_message};
use hry_core::limits::check_expansion;

use super::claims::{FREE_DECOMPRESSED_BYTES, check_schema};
use super::codec::Codec;
use crate::error::{ensure, invalid};
use crate::store::{Source, SourceReader};
use crate::{Error, Result};

/// Comes before the length of a message.
const CONTINUATION: [u8; 4] = [0xFF; 4];
/// The length of the footer, and the magic.
const TRAILER_BYTES: u64 = 10;
/// A batch of NULLs stores nothing for its rows, but those who are given it allocate for each.
const MAX_BATCH_ROWS: usize = 1 << 22;

fn past_the_end() -> Error {
    invalid!("it is truncated or damaged: a message reaches past its end")
}

fn damaged() -> Error {
    invalid!("it is truncated or damaged: a message cannot be parsed")
}

/// A file that refuses to allocate for bytes that it does not have.
struct Input {
    reader: SourceReader,
    position: u64,
    size: u64,
}

impl Input {
    fn new(source: Arc<Source>) -> Self {
        Self { size: source.object().size, position: 0, reader: SourceReader::new(source) }
    }

    fn skip(&mut self, length: i64) -> Result<()> {
        let end = u64::try_from(length).ok().and_then(|length| self.position.checked_add(length));
        self.position = end.filter(|&end| end <= self.size).ok_or_else(past_the_end)?;
        Ok(())
    }

    fn read(&mut self, length: i64) -> Result<Buffer> {
        self.reader.seek(SeekFrom::Start(self.position))?;
        self.skip(length)?;
        let mut bytes = MutableBuffer::from_len_zeroed(length as usize);
        self.reader.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }

    /// The metadata of the message that starts here, or `None` at the end of a stream.
    fn read_metadata(&mut self) -> Result<Option<Buffer>> {
        while self.position < self.size {
            match bytemuck::pod_read_unaligned(&self.read(4)?) {
                CONTINUATION => {}
                [0, 0, 0, 0] => break,
                length => return self.read(i32::from_le_bytes(length).into()).map(Some),
            }
        }
        Ok(None)
    }

    fn read_footer(&mut self) -> Result<Buffer> {
        let end = self.size.checked_sub(TRAILER_BYTES).ok_or_else(past_the_end)?;
        self.position = end;
        let trailer = bytemuck::pod_read_unaligned(&self.read(TRAILER_BYTES as i64)?);
        let length = read_footer_length(trailer).map_err(|_| past_the_end())?;
        self.position = end.checked_sub(length as u64).ok_or_else(past_the_end)?;
        self.read(length as i64)
    }
}

fn parse(metadata: &[u8]) -> Result<ipc::Message<'_>> {
    root_as_message(metadata).map_err(|_| damaged())
}

/// Finds a stream that was cut short before any of its rows are used.
pub(super) fn check_stream_is_whole(source: &Arc<Source>) -> Result<()> {
    let mut input = Input::new(Arc::clone(source));
    while let Some(metadata) = input.read_metadata()? {
        input.skip(parse(&metadata)?.bodyLength())?;
    }
    Ok(())
}

pub(super) struct IpcReader {
    input: Input,
    /// Where the remaining messages of a file are. Those of a stream follow each other.
    blocks: Option<std::vec::IntoIter<Block>>,
    schema: SchemaRef,
    columns: Option<Vec<usize>>,
    dictionaries: HashMap<i64, ArrayRef>,
    /// The rows of the last message that have not been handed out.
    rest: Option<RecordBatch>,
}

/// The batches of a file or stream, with only the `columns` if there are any.
pub(super) fn reader(
    source: Arc<Source>,
    is_stream: bool,
    columns: Option<Vec<usize>>,
) -> Result<IpcReader> {
    let mut input = Input::new(source);
    let mut blocks = None;
    let schema = if is_stream {
        let metadata = input.read_metadata()?.ok_or_else(damaged)?;
        let message = parse(&metadata)?;
        input.skip(message.bodyLength())?;
        checked_schema(message.header_as_schema(), input.size)?
    } else {
        let footer = input.read_footer()?;
        let footer = root_as_footer(&footer).map_err(|_| damaged())?;
        blocks = Some(checked_blocks(footer, input.size)?.into_iter());
        checked_schema(footer.schema(), input.size)?
    };
    Ok(IpcReader { input, blocks, schema, columns, dictionaries: HashMap::new(), rest: None })
}

impl IpcReader {
    pub fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    /// The metadata and the body of the next message.
    fn next_message(&mut self) -> Result<Option<(Buffer, Buffer)>> {
        let Some(blocks) = &mut self.blocks else {
            let Some(metadata) = self.input.read_metadata()? else { return Ok(None) };
            let body = self.input.read(parse(&metadata)?.bodyLength())?;
            return Ok(Some((metadata, body)));
        };
        let Some(block) = blocks.next() else { return Ok(None) };
        self.input.position = block.offset() as u64;
        let prefixed = self.input.read(block.metaDataLength().into())?;
        let prefix = if prefixed.starts_with(&CONTINUATION) { 8 } else { 4 };
        ensure!(prefix <= prefixed.len(), "{}", damaged());
        Ok(Some((prefixed.slice(prefix), self.input.read(block.bodyLength())?)))
    }

    fn next_stored_batch(&mut self) -> Result<Option<RecordBatch>> {
        while let Some((metadata, body)) = self.next_message()? {
            let message = parse(&metadata)?;
            let version = message.version();
            if let Some(dictionary) = message.header_as_dictionary_batch() {
                check_batch(dictionary.data().ok_or_else(damaged)?, &body, self.input.size)?;
                read_dictionary(&body, dictionary, &self.schema, &mut self.dictionaries, &version)?;
                continue;
            }
            let batch = message.header_as_record_batch().ok_or_else(damaged)?;
            check_batch(batch, &body, self.input.size)?;
            let columns = self.columns.as_deref();
            let dictionaries = &self.dictionaries;
            let batch =
                read_record_batch(&body, batch, self.schema(), dictionaries, columns, &version)?;
            return Ok(Some(batch));
        }
        Ok(None)
    }

    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        if self.rest.is_none() {
            self.rest = self.next_stored_batch()?;
        }
        let Some(batch) = self.rest.take() else { return Ok(None) };
        if batch.num_rows() <= MAX_BATCH_ROWS {
            return Ok(Some(batch));
        }
        self.rest = Some(batch.slice(MAX_BATCH_ROWS, batch.num_rows() - MAX_BATCH_ROWS));
        Ok(Some(batch.slice(0, MAX_BATCH_ROWS)))
    }
}

impl Iterator for IpcReader {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_batch().transpose()
    }
}

fn checked_schema(schema: Option<ipc::Schema>, file_size: u64) -> Result<SchemaRef> {
    let schema = schema.ok_or_else(|| invalid!("it is damaged: it has no schema"))?;
    ensure!(schema.endianness().equals_to_target_endianness(), "its byte order is not supported");
    let schema = fb_to_schema(schema);
    check_schema(&schema, file_size)?;
    Ok(schema.into())
}

/// The dictionaries, then the batches. Their total is checked, since they could overlap.
fn checked_blocks(footer: ipc::Footer, file_size: u64) -> Result<Vec<Block>> {
    let batches = footer.recordBatches().ok_or_else(damaged)?;
    let blocks: Vec<Block> =
        footer.dictionaries().into_iter().flatten().chain(batches).copied().collect();
    let lengths =
        blocks.iter().flat_map(|block| [block.metaDataLength().into(), block.bodyLength()]);
    let total = lengths.map(i64::cast_unsigned).fold(0, u64::saturating_add);
    ensure!(total <= file_size, "{}", past_the_end());
    Ok(blocks)
}

fn check_batch(batch: ipc::RecordBatch, body: &[u8], file_size: u64) -> Result<()> {
    // `arrow-ipc` compares a length with its buffers, but NULLs and unread columns give it none.
    check_expansion(file_size, batch.length() as u64, "rows")?;
    for (index, node) in batch.nodes().into_iter().flatten().enumerate() {
        check_expansion(file_size, node.length() as u64, "values")?;
        ensure!(
            index > 0 || node.length() == batch.length(),
            "it is damaged: a batch claims {} rows, and its first column {}",
            batch.length(),
            node.length()
        );
    }
    let codec = batch.compression().map(|compression| match compression.codec() {
        CompressionType::ZSTD => Codec::Zstd,
        _ => Codec::Lz4,
    });
    let mut total = 0;
    for buffer in batch.buffers().into_iter().flatten() {
        let start = buffer.offset() as usize;
        let stored = body.get(start..start.saturating_add(buffer.length() as usize));
        let Some(stored) = stored else {
            return Err(invalid!("it is damaged: a buffer lies outside its message"));
        };
        total += stored.len();
        ensure!(total <= body.len(), "it is damaged: the buffers of a message overlap");
        if let Some(codec) = codec {
            check_compressed(stored, codec)?;
        }
    }
    Ok(())
}

/// A compressed buffer starts with its full length, which is -1 if it was left as it is.
fn check_compressed(stored: &[u8], codec: Codec) -> Result<()> {
    let Some((claimed, compressed)) = stored.split_first_chunk() else { return Ok(()) };
    let claimed = i64::from_le_bytes(*claimed).max(0) as u64;
    ensure!(
        claimed <= FREE_DECOMPRESSED_BYTES || claimed <= codec.capacity(compressed),
        "it is damaged: a buffer of {} bytes claims to hold {claimed}",
        compressed.len()
    );
    Ok(())
}
