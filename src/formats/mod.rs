//! The codecs of single files, and how a file's format is recognised.

mod claims;
mod codec;
pub(crate) mod dictionary;
pub(crate) mod ipc;
mod ipc_reader;
mod ipc_writer;
pub(crate) mod numpy;
pub(crate) mod parquet;
pub(crate) mod safetensors;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;

use crate::error::{Context, invalid};
use crate::store::{Ends, Location, Object, ReadOptions, Source, StagedFile};
use crate::table::{Saving, TableWriter, TensorFile, ZoneStats};
use crate::{Error, Result};

/// A file format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A Hurray file, `.hry` or `.hrry`.
    Hurray,
    /// A Hurray stream, `.hrrys`.
    Stream,
    /// Apache Parquet.
    Parquet,
    /// Arrow IPC. Files and streams are read, and files are written.
    Arrow,
    /// `.safetensors`
    Safetensors,
    /// One NumPy array.
    Npy,
    /// A zip file of NumPy arrays.
    Npz,
}

/// Each format's names. The first is the extension that we write.
const NAMES: [(Format, &[&str]); 7] = [
    (Format::Hurray, &["hry", "hrry", "hurray"]),
    (Format::Stream, &["hrrys", "stream"]),
    (Format::Parquet, &["parquet", "parq", "pq"]),
    (Format::Arrow, &["arrow", "arrows", "feather", "ipc"]),
    (Format::Safetensors, &["safetensors"]),
    (Format::Npy, &["npy"]),
    (Format::Npz, &["npz"]),
];

impl Format {
    /// The extension that files of this format are written with.
    pub fn extension(self) -> &'static str {
        NAMES.iter().find(|(format, _)| *format == self).map_or("", |(_, names)| names[0])
    }

    pub(crate) fn of_extension(location: &Location) -> Option<Self> {
        location.extension()?.parse().ok()
    }

    pub(crate) fn is_hurray(self) -> bool {
        matches!(self, Self::Hurray | Self::Stream)
    }

    /// Files of one family can be read as one table.
    pub(crate) fn family(self) -> Self {
        if self.is_hurray() { Self::Hurray } else { self }
    }

    /// Whether the format holds batches of rows rather than tensors.
    pub(crate) fn is_tabular(self) -> bool {
        matches!(self, Self::Parquet | Self::Arrow)
    }

    fn of_magic(head: &[u8]) -> Option<Self> {
        let magics: [(&[u8], _); 7] = [
            (&hry_core::file::FILE_MAGIC, Self::Hurray),
            (&hry_core::descriptor::MAGIC, Self::Stream),
            (b"PAR1", Self::Parquet),
            (ipc::FILE_MAGIC, Self::Arrow),
            (&[0xFF; 4], Self::Arrow),
            (b"\x93NUMPY", Self::Npy),
            (b"PK", Self::Npz),
        ];
        let by_magic = magics.into_iter().find(|(magic, _)| head.starts_with(magic));
        // The length that opens a safetensors file can look like any short magic.
        if head.get(4..9) == Some(b"\0\0\0\0{") {
            Some(Self::Safetensors)
        } else {
            by_magic.map(|(_, format)| format)
        }
    }

    /// The format of a file in a directory: by its extension, or else by its first bytes.
    pub(crate) fn of_listed(object: &Arc<Object>) -> Result<Option<Self>> {
        if let Some(format) = Self::of_extension(&object.location) {
            return Ok(Some(format));
        }
        let head = Source::open(object, &ReadOptions::default())
            .and_then(|source| source.read_one(0..object.size.min(16)));
        Ok(Self::of_magic(&head.in_file(&object.location)?)
            .filter(|format| matches!(format, Self::Hurray | Self::Parquet)))
    }
}

impl FromStr for Format {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = NAMES
            .iter()
            .find(|(_, names)| names.iter().any(|known| known.eq_ignore_ascii_case(name)));
        known.map(|(format, _)| *format).ok_or_else(|| {
            invalid!(
                "unknown format `{name}`; use one of {}",
                NAMES.map(|(_, names)| names[0]).join(", ")
            )
        })
    }
}

pub(crate) type Batches = Box<dyn Iterator<Item = Result<RecordBatch>>>;

/// A file whose rows are decoded in order, a zone at a time.
pub(crate) trait BatchFile: fmt::Debug + Send + Sync {
    fn schema(&self) -> &SchemaRef;
    fn zones(&self) -> Vec<Range<u64>>;
    /// Whether the zones give the true number of rows.
    fn knows_rows(&self) -> bool;
    fn zone_stats(&self, column: usize) -> Option<ZoneStats>;
    fn row_bytes(&self, column: usize) -> usize;
    /// A column that can hold values which its Arrow type cannot.
    fn inexact_column(&self) -> Option<String> {
        None
    }
    /// The `columns`, which ascend, of one zone.
    fn read(&self, zone: usize, columns: &[usize], options: &ReadOptions) -> Result<Batches>;
}

/// Writes the rows of one file.
pub(crate) trait BatchWriter {
    /// `bytes` is the size of the batch's values.
    fn write(&mut self, batch: &RecordBatch, bytes: usize) -> Result<()>;
    /// Completes `file`, and says what casting and quantizing saved.
    fn finish(self: Box<Self>, file: &StagedFile) -> Result<Vec<Saving>>;
}

impl BatchWriter for TableWriter {
    fn write(&mut self, batch: &RecordBatch, _: usize) -> Result<()> {
        TableWriter::write(self, batch)
    }

    fn finish(self: Box<Self>, file: &StagedFile) -> Result<Vec<Saving>> {
        TableWriter::finish(*self, file)
    }
}

/// A writer of Parquet or Arrow, which hold the types that they are given.
pub(crate) fn tabular_writer(
    file: &StagedFile,
    format: Format,
    schema: &SchemaRef,
) -> Result<Box<dyn BatchWriter>> {
    Ok(match format {
        Format::Arrow => Box::new(ipc_writer::IpcWriter::new(file.writer(0)?, schema)?),
        _ => Box::new(parquet::ParquetWriter::new(file.writer(0)?, schema)?),
    })
}

#[derive(Debug)]
pub(crate) enum Content {
    Tensors(Arc<TensorFile>),
    Batches(Arc<dyn BatchFile>),
}

/// A file whose footer has been read.
#[derive(Debug)]
pub(crate) struct OpenFile {
    pub object: Arc<Object>,
    pub format: Format,
    pub content: Content,
}

impl OpenFile {
    /// Also gives the memory that the footer takes.
    pub fn open(object: &Arc<Object>) -> Result<(Self, usize)> {
        let source = Arc::new(Source::open(object, &ReadOptions::default())?);
        let ends = Ends::read(&source)?;
        let format = match (Format::of_magic(&ends.head), Format::of_extension(&object.location)) {
            (Some(format), _) => format,
            (None, Some(Format::Stream)) if object.size == 0 => Format::Stream,
            _ if object.size == 0 => return Err(invalid!("the file is empty")),
            _ => {
                return Err(invalid!(
                    "it is not a Hurray file, nor Parquet, Arrow, safetensors or NumPy"
                ));
            }
        };
        let tensors = |file: TensorFile| (file.memory(), Content::Tensors(file.into()));
        let (memory, content) = match format {
            Format::Hurray => tensors(TensorFile::open(&source, ends)?),
            Format::Stream => tensors(TensorFile::open_stream(&source)?),
            Format::Safetensors => tensors(safetensors::open(&source, &ends.head)?),
            Format::Npy => tensors(numpy::open_npy(&source)?),
            Format::Npz => tensors(numpy::open_npz(&source)?),
            Format::Arrow => {
                (0, Content::Batches(Arc::new(ipc::IpcFile::open(&source, &ends.head)?)))
            }
            Format::Parquet => {
                let file = parquet::ParquetFile::open(&source, ends)?;
                (file.memory(), Content::Batches(Arc::new(file)))
            }
        };
        Ok((Self { object: Arc::clone(object), format, content }, memory))
    }

    pub fn tensors(&self) -> Result<&Arc<TensorFile>> {
        match &self.content {
            Content::Tensors(file) => Ok(file),
            Content::Batches(_) => {
                Err(invalid!("it is a .{} file, not a file of tensors", self.format.extension()))
            }
        }
        .in_file(&self.object.location)
    }
}
