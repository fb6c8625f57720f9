//! One file of an index.

use std::sync::Arc;

use arrow::buffer::Buffer;
use hry_core::descriptor::TensorDescriptor;
use hry_core::file::KvValue;
use hry_core::kernels::Metric;
use hry_core::search::{BLOCK_ROWS, Centroids, Layout, Precision, Space};
use hry_core::{ElementType, Shape, crc32c};
use serde::{Deserialize, Serialize};

use super::calibration::Calibration;
use crate::dataset::{INDEX_SUFFIX, index_tail_bytes};
use crate::error::{Context, ensure, invalid};
use crate::runtime::pipeline::without_panic;
use crate::store::{Ends, Object, ReadOptions, Source, StagedFile};
use crate::table::{Container, HurrayWriter, TensorFile, TensorReader};
use crate::{Progress, Result, Storage};

const VERSION: u32 = 1;
const HEADER_KEY: &str = "hry.index";
const MEAN_KEY: &str = "hry.index.mean";
const CENTROIDS_KEY: &str = "hry.index.centroids";
const BLOCKS_TENSOR: &str = "blocks";
/// The subject of a segment that covers the files of a directory.
const ALL_FILES: &str = "all";

/// What the name of a segment says, so that a search opens no others.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct SegmentName {
    subject: String,
    column: String,
    pub metric: Metric,
}

/// A name may hold any character, and a hash only safe ones.
fn hashed(name: &str) -> String {
    format!("{:08x}", crc32c(name.as_bytes()))
}

impl SegmentName {
    pub fn new(only_file: Option<&str>, column: &str, metric: Metric) -> Self {
        let subject = only_file.map_or(ALL_FILES.to_owned(), hashed);
        Self { subject, column: hashed(column), metric }
    }

    pub fn of(object: &Object) -> Option<Self> {
        let mut words = object.location.file_name().split('-');
        let subject = words.next()?.to_owned();
        let column = words.next()?.to_owned();
        Some(Self { subject, column, metric: words.next()?.parse().ok()? })
    }

    /// A name that no other file has.
    pub fn file_name(&self) -> String {
        let Self { subject, column, metric } = self;
        format!(
            "{subject}-{column}-{}-{}{INDEX_SUFFIX}",
            metric.name(),
            uuid::Uuid::new_v4().simple()
        )
    }

    /// Whether it was made for this file alone, or for a directory if there is none.
    pub fn is_for(&self, only_file: Option<&str>) -> bool {
        self.subject == only_file.map_or(ALL_FILES.to_owned(), hashed)
    }

    pub fn is_on(&self, column: &str) -> bool {
        self.column == hashed(column)
    }

    /// Whether it may cover this file, or some file of a directory if there is none.
    pub fn may_cover(&self, only_file: Option<&str>) -> bool {
        only_file.is_none() || self.is_for(only_file) || self.is_for(None)
    }
}

/// Some rows of one version of a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FileEntry {
    pub name: String,
    pub size: u64,
    /// Either of these shows that a file is the one that was indexed.
    pub fingerprint: String,
    pub content_hash: Option<String>,
    pub first_row: u64,
    pub rows: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Header {
    version: u32,
    pub column: String,
    metric: String,
    /// Rows are numbered through these, in order.
    pub files: Vec<FileEntry>,
    list_rows: Vec<u32>,
    pub(super) calibration: Calibration,
}

/// The lists of a segment, as they were built.
pub(super) struct Lists {
    pub space: Space,
    pub centroids: Centroids,
    pub rows: Vec<u32>,
    /// Where the blocks of each list start, and where the last end.
    pub starts: Vec<u64>,
}

impl Lists {
    pub fn new(space: Space, centroids: Centroids, rows: Vec<u32>) -> Self {
        let mut lists = Self { space, centroids, rows, starts: vec![0] };
        let block_bytes = lists.layout().block_bytes() as u64;
        let mut end = 0;
        for &rows in &lists.rows {
            end += u64::from(rows).div_ceil(BLOCK_ROWS as u64) * block_bytes;
            lists.starts.push(end);
        }
        lists
    }

    pub fn layout(&self) -> Layout {
        Layout { precision: Precision::Four, width: self.space.width() }
    }

    pub fn bytes(&self) -> u64 {
        self.starts[self.rows.len()]
    }

    pub fn range(&self, list: usize) -> std::ops::Range<u64> {
        self.starts[list]..self.starts[list + 1]
    }

    pub fn write(
        &self,
        file: &StagedFile,
        column: &str,
        files: Vec<FileEntry>,
        calibration: Calibration,
        blocks: &[u8],
    ) -> Result<()> {
        let header = Header {
            version: VERSION,
            column: column.to_owned(),
            metric: self.space.metric().name().to_owned(),
            files,
            list_rows: self.rows.clone(),
            calibration,
        };
        let mean = self.space.mean().iter().flat_map(|value| value.to_le_bytes()).collect();
        let kv = vec![
            (HEADER_KEY.to_owned(), KvValue::String(serde_json::to_string(&header)?)),
            (MEAN_KEY.to_owned(), KvValue::Bytes(mean)),
            (CENTROIDS_KEY.to_owned(), KvValue::Bytes(self.centroids.bytes().to_vec())),
        ];
        let mut writer = HurrayWriter::new(file, Container { kv, ..Container::default() })?;
        let block_bytes = self.layout().block_bytes() as u64;
        let shape = Shape::new(vec![self.bytes() / block_bytes, block_bytes])?;
        let descriptor = TensorDescriptor::dense(ElementType::Uint8, shape)?;
        writer.add(BLOCKS_TENSOR, &descriptor, |_, out| Ok(out.write_all(blocks)?))?;
        writer.finish()
    }
}

pub(crate) struct Segment {
    pub file: Arc<TensorFile>,
    pub header: Header,
    pub(super) lists: Lists,
}

impl Segment {
    pub fn open(storage: &Storage, object: &Arc<Object>) -> Result<Arc<Self>> {
        let parse = || {
            let source = Source::open(object, &ReadOptions::default())?;
            let ends = Ends::read_long(&source, index_tail_bytes(object))?;
            let segment = Self::of_file(TensorFile::open(&source, ends)?)?;
            let memory = segment.file.memory() + 8 * segment.lists.centroids.bytes().len();
            Ok((segment, memory))
        };
        storage.cached(object, || without_panic(parse)).in_file(&object.location)
    }

    fn of_file(file: TensorFile) -> Result<Self> {
        let damaged = || invalid!("it is no index, or a damaged one");
        ensure!(file.has_own_manifest(), "{}", damaged());
        let entry = |key: &str| file.kv.iter().find(|(own, _)| own == key).map(|(_, value)| value);
        let (
            Some(KvValue::String(header)),
            Some(KvValue::Bytes(mean)),
            Some(KvValue::Bytes(centroids)),
        ) = (entry(HEADER_KEY), entry(MEAN_KEY), entry(CENTROIDS_KEY))
        else {
            return Err(damaged());
        };
        let header: Header = serde_json::from_str(header)?;
        ensure!(header.version == VERSION, "it is an index of version {}", header.version);
        let mean: Vec<_> = mean.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
        let space = Space::new(header.metric.parse()?, &mean);
        let centroids = Centroids::from_bytes(&space, centroids.clone());
        let lists = Lists::new(space, centroids, header.list_rows.clone());
        let is_whole = lists.centroids.count() == lists.rows.len()
            && file.len() == 1
            && file.known(0).is_some_and(|blocks| blocks.descriptor.byte_size() == lists.bytes());
        ensure!(is_whole, "{}", damaged());
        Ok(Self { file: file.into(), header, lists })
    }

    pub fn space(&self) -> &Space {
        &self.lists.space
    }

    /// The rows of its files, those without a vector included.
    pub fn rows(&self) -> u64 {
        self.header.files.iter().map(|file| file.rows).sum()
    }

    /// Checks all of its checksums.
    pub fn verify(&self, progress: &Progress) -> Result<()> {
        crate::table::verify(&self.file, progress).map(drop)
    }

    /// The blocks of each of `lists`.
    pub(super) fn read(&self, reader: &TensorReader, lists: &[usize]) -> Result<Vec<Buffer>> {
        let requests: Vec<_> = lists.iter().map(|&list| (0, self.lists.range(list))).collect();
        reader.bytes(0, &requests)
    }
}
