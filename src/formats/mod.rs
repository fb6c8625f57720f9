//! The codecs of single files, and how a file's format is recognised.

mod claims;
mod codec;
mod dictionary;
pub(crate) mod ipc;
mod ipc_reader;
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
use crate::pipeline::{cores, map_in_order, without_panic};
use crate::store::{Ends, Location, Object, REMOTE_OPENS, ReadOptions, Source};
use crate::table::{TensorFile, ZoneStats};
use crate::{Error, Result, Storage};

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
    /// The `columns`, which ascend, of one zone.
    fn read(&self, zone: usize, columns: &[usize], options: &ReadOptions) -> Result<Batches>;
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
    fn open(object: &Arc<Object>) -> Result<(Self, usize)> {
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

/// How many files like `first` to open at once.
pub(crate) fn opening_threads(first: Option<&Arc<Object>>) -> usize {
    if first.is_some_and(|object| object.location.is_remote()) { REMOTE_OPENS } else { cores() }
}

/// The files that a path names, in natural order.
#[derive(Debug)]
pub(crate) struct OpenFiles {
    /// Each with its path below the directory or the fixed part of the glob.
    pub files: Vec<(String, Arc<OpenFile>)>,
    pub is_file: bool,
}

impl OpenFiles {
    /// Opens the files of one format: the first of `preferred` that is there, or else the only one.
    pub fn open(storage: &Storage, path: &str, preferred: &[Format]) -> Result<Self> {
        let listing = storage.list(path)?;
        let threads = opening_threads(listing.files.first().map(|file| &file.1));
        let (mut files, mut is_file) = (listing.files, listing.is_file);
        if is_file && path.ends_with(safetensors::INDEX_SUFFIX) {
            (files, is_file) = (safetensors::shards(&files[0].1).in_file(path)?, false);
        } else if !is_file {
            let formats =
                map_in_order(files.clone(), threads, |(_, object)| Format::of_listed(object))?;
            let family = |format: Format| if format.is_hurray() { Format::Hurray } else { format };
            let mut found: Vec<_> = files
                .into_iter()
                .zip(formats)
                .filter_map(|(file, format)| Some((file, family(format?))))
                .collect();
            if let Some(wanted) =
                preferred.iter().find(|wanted| found.iter().any(|(_, format)| format == *wanted))
            {
                found.retain(|(_, format)| format == wanted);
            }
            let check = || {
                found.first().ok_or(Error::NoFiles)?;
                if let Some(((other, _), _)) =
                    found.iter().find(|(_, format)| *format != found[0].1)
                {
                    return Err(invalid!(
                        "it mixes formats, as in {} and {other}; pick one with a glob",
                        found[0].0.0
                    ));
                }
                Ok(())
            };
            check().in_file(path)?;
            files = found.into_iter().map(|(file, _)| file).collect();
        }
        Self::of_objects(storage, files, is_file)
    }

    /// Opens files that were listed before.
    pub fn of_objects(
        storage: &Storage,
        files: Vec<(String, Arc<Object>)>,
        is_file: bool,
    ) -> Result<Self> {
        let (storage, threads) =
            (storage.clone(), opening_threads(files.first().map(|file| &file.1)));
        let files = map_in_order(files, threads, move |(relative, object)| {
            let file = storage
                .cached(object, || without_panic(|| OpenFile::open(object)))
                .in_file(&object.location)?;
            Ok((relative.clone(), file))
        })?;
        Ok(Self { files, is_file })
    }

    /// One file that has no path.
    pub fn of_object(object: &Arc<Object>) -> Result<Self> {
        Ok(Self { files: vec![(String::new(), OpenFile::open(object)?.0.into())], is_file: true })
    }

    pub fn objects(&self) -> Vec<Arc<Object>> {
        self.files.iter().map(|(_, file)| Arc::clone(&file.object)).collect()
    }
}
