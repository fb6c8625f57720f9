//! Making, removing and keeping up the vector indexes of a file or a directory.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, new_empty_array};
use hry_core::kernels::Metric;
use hry_core::search::MAX_DIMENSIONS;
use itertools::Itertools;

use crate::dataset::{self, Base, DataFiles, Dataset, IndexFiles};
use crate::error::{Context, ensure, invalid};
use crate::index::{
    Builder, FileEntry, Index, Segment, SegmentName, Vectors, max_segment_rows, training_rows,
};
use crate::runtime::retry::retrying;
use crate::runtime::workers::compute;
use crate::scan::{Fetch, Scan, Span};
use crate::store::{Location, Object, ReadOptions, StagedFile};
use crate::{Error, Format, Progress, Result, Storage};

/// Past this many segments that are not full, the smaller ones are built again as one.
const MAX_SMALL_SEGMENTS: usize = 4;
/// On an object store, the rows to train on come in runs, each of which is a request.
const REMOTE_SAMPLE_RUN: u64 = 16;
const SAMPLE_BYTES_AT_ONCE: usize = 8 << 20;

/// How to index.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct IndexOptions {
    /// The distance that searches will use. By default an index is made for cosines, and all are dropped.
    pub metric: Option<Metric>,
    /// The clients for object stores.
    pub storage: Storage,
    /// Shows how many rows are done, and cancels the work.
    pub progress: Progress,
}

/// What [`index`] did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Indexing {
    /// The rows that it indexed.
    pub rows_added: u64,
    /// The rows that the index covers now.
    pub rows: u64,
    /// The size of the index.
    pub bytes: u64,
}

/// Indexes the vectors in `column` of a file or a directory, or those that its index lacks.
///
/// The data files do not change.
pub fn index(path: &str, column: &str, options: &IndexOptions) -> Result<Indexing> {
    let attempt = || {
        let dataset = open(&options.storage, path)?;
        let indexer = Indexer {
            files: own_files(&dataset)?,
            column: position(&dataset, column)?,
            metric: options.metric.unwrap_or(Metric::Cosine),
            progress: &options.progress,
            dataset: &dataset,
        };
        indexer.run().in_column(column)
    };
    retrying(attempt).in_file(path)
}

/// Removes the index of `column`, and gives the number of its files.
pub fn drop_index(path: &str, column: &str, options: &IndexOptions) -> Result<usize> {
    let remove = || {
        let dataset = open(&options.storage, path)?;
        let files = own_files(&dataset)?;
        let is_meant = |name: &SegmentName| {
            name.is_on(column) && options.metric.is_none_or(|metric| metric == name.metric)
        };
        let objects = own_segments(files, is_meant)?;
        ensure!(!objects.is_empty(), "it has no such index on `{column}`");
        objects.iter().try_for_each(|object| object.location.delete())?;
        files.folder.remove_if_empty();
        Ok::<_, Error>(objects.len())
    };
    remove().in_file(path)
}

pub(super) fn refresh_directory(base: &Base, progress: &Progress) -> Result<()> {
    refresh(&IndexFiles::within(&base.storage, &base.root, None)?, &base.root, progress)
}

pub(super) fn refresh_file(storage: &Storage, file: &Location, progress: &Progress) -> Result<()> {
    refresh(&IndexFiles::beside(storage, file)?, file, progress)
}

/// After a write that has replaced files of `path`: indexes their successors, if they had an index,
/// and then removes the segments that have the old rows' codes.
///
/// In that order, a write that comes meanwhile or after a crash still finds what to keep up.
fn refresh(files: &IndexFiles, path: &Location, progress: &Progress) -> Result<()> {
    let storage = &files.storage;
    let attempt = || {
        let objects = match own_segments(files, |_| true) {
            // A user may be allowed to write a file, and not to list what is beside it.
            Err(_) if files.only_file.is_some() => Vec::new(),
            listed => listed?,
        };
        if objects.is_empty() {
            return Ok(());
        }
        let dataset = match open(storage, path.as_str()) {
            Err(error) if error.is_transient() => return Err(error),
            opened => opened.ok(),
        };
        for (name, objects) in objects.into_iter().into_group_map_by(|it| SegmentName::of(it)) {
            let outcome = dataset.as_ref().zip(name).and_then(|(dataset, name)| {
                let fields = dataset.schema.fields();
                let column = fields.iter().position(|field| name.is_on(field.name()))?;
                let indexer = Indexer { dataset, files, column, metric: name.metric, progress };
                Some(indexer.run_if_stale(&objects))
            });
            match outcome {
                Some(Ok(())) => {}
                Some(Err(error)) if error.is_transient() => return Err(error),
                Some(Err(_)) if progress.check().is_err() => return Err(Error::Cancelled),
                // The new files may lack the column, or hold something else in it.
                _ => objects.iter().try_for_each(|object| object.location.delete())?,
            }
        }
        Ok(())
    };
    retrying(attempt).map_err(|cause| Error::NotCleanedUp(cause.into()))
}

fn open(storage: &Storage, path: &str) -> Result<Arc<Dataset>> {
    let files = DataFiles::list(storage, path, &[Format::Hurray])?;
    Arc::new(dataset::open_rows(storage, path, &files, &[], None)?).with_footers()
}

fn own_files(dataset: &Dataset) -> Result<&IndexFiles> {
    let files = dataset.indexes.as_ref().filter(|files| files.is_own);
    files.ok_or_else(|| invalid!("an index belongs to one file or to a whole directory"))
}

fn position(dataset: &Dataset, column: &str) -> Result<usize> {
    dataset.schema.index_of(column).map_err(|_| invalid!("it has no column `{column}`"))
}

fn own_segments(
    files: &IndexFiles,
    is_meant: impl Fn(&SegmentName) -> bool,
) -> Result<Vec<Arc<Object>>> {
    let is_own = |name: SegmentName| name.is_for(files.only_file.as_deref()) && is_meant(&name);
    let mut objects = files.list()?;
    objects.retain(|object| SegmentName::of(object).is_some_and(is_own));
    Ok(objects)
}

/// Some rows of one of the dataset's files.
type Piece = (usize, Range<u64>);

struct Indexer<'a> {
    dataset: &'a Arc<Dataset>,
    files: &'a IndexFiles,
    column: usize,
    metric: Metric,
    progress: &'a Progress,
}

impl Indexer<'_> {
    fn name(&self) -> &str {
        self.dataset.schema.field(self.column).name()
    }

    fn run_if_stale(&self, objects: &[Arc<Object>]) -> Result<()> {
        let opened = objects.iter().map(|object| Segment::open(&self.files.storage, object));
        let is_current = opened.collect::<Result<_>>().is_ok_and(|segments| {
            Index::of(self.dataset, segments).segments.iter().all(|coverage| coverage.is_whole())
        });
        if is_current { Ok(()) } else { self.run().map(drop) }
    }

    fn run(&self) -> Result<Indexing> {
        ensure!(
            self.dataset.is_seekable(),
            "rows of Parquet and Arrow files cannot be fetched one by one; convert them to Hurray"
        );
        let first_file = self.dataset.fragments.first().map(|fragment| &fragment.object().location);
        let only_file = first_file.filter(|_| self.files.only_file.is_some());
        ensure!(
            only_file
                .is_none_or(|file| dataset::settings_around(&self.files.storage, file).is_none()),
            "it lies in a dataset; index that directory"
        );
        let dimensions = self.dimensions()?;
        let max_rows = max_segment_rows(dimensions);
        let objects =
            own_segments(self.files, |name| name.is_on(self.name()) && name.metric == self.metric)?;
        let kept = self.segments_to_keep(&objects, max_rows);
        let segments = self.plan(&kept.covered_rows, max_rows);
        let rows_added = segments.iter().flatten().map(|(_, rows)| rows.end - rows.start).sum();
        self.progress.expect(rows_added);

        let kept: Vec<_> = kept.segments.iter().map(|it| &it.segment.file.object).collect();
        let mut bytes = kept.iter().map(|object| object.size).sum();
        for pieces in segments {
            bytes += self.build(&pieces, dimensions)?;
        }
        for object in objects {
            if kept.iter().all(|kept| kept.location.as_str() != object.location.as_str()) {
                object.location.delete()?;
            }
        }
        Ok(Indexing { rows_added, rows: self.dataset.rows().unwrap_or(0), bytes })
    }

    fn vectors(&self, array: &ArrayRef) -> Result<Vectors> {
        Vectors::new(self.dataset.schema.field(self.column), array)
    }

    /// The length of the first vector.
    fn dimensions(&self) -> Result<usize> {
        let all = Scan::new(Arc::clone(self.dataset), Some(&[self.column]))?;
        self.vectors(&new_empty_array(all.schema.field(0).data_type()))?;
        for scan in [Scan { limit: Some(16), ..all.clone() }, all] {
            for batch in scan.start(ReadOptions::default())?.blocking() {
                if let Some(length) = self.vectors(batch?.column(0))?.dimensions() {
                    ensure!(
                        (1..=MAX_DIMENSIONS).contains(&length),
                        "an index takes vectors of 1 to {MAX_DIMENSIONS} values, not {length}"
                    );
                    return Ok(length);
                }
            }
        }
        Ok(1)
    }

    /// Those that are sound and whose files are all unchanged, unless too many of them are small.
    fn segments_to_keep(&self, objects: &[Arc<Object>], max_rows: u64) -> Index {
        let opened =
            objects.iter().filter_map(|object| Segment::open(&self.files.storage, object).ok());
        let mut segments: Vec<_> =
            opened.filter(|segment| segment.verify(&Progress::default()).is_ok()).collect();
        loop {
            let index = Index::of(self.dataset, segments.clone());
            let whole = index.segments.iter().filter(|coverage| coverage.is_whole());
            let mut sound: Vec<_> = whole.map(|coverage| Arc::clone(&coverage.segment)).collect();
            let large = sound.iter().filter(|segment| segment.rows() > max_rows / 2).count();
            if sound.len() - large >= MAX_SMALL_SEGMENTS
                && Some(index.rows()) != self.dataset.rows()
            {
                // The largest of the small ones stays, unless the others together have overtaken it.
                let others: u64 = sound[large + 1..].iter().map(|segment| segment.rows()).sum();
                sound.truncate(large + usize::from(sound[large].rows() > others));
            }
            if sound.len() == segments.len() {
                return index;
            }
            segments = sound;
        }
    }

    /// Deals the rows that are not covered into segments of equal size.
    fn plan(&self, covered_rows: &[u64], max_rows: u64) -> Vec<Vec<Piece>> {
        let ends = self.dataset.fragments.iter().map(|fragment| fragment.rows().unwrap_or(0));
        let uncovered: Vec<_> =
            covered_rows.iter().zip(ends).map(|(&start, end)| start..end).collect();
        let total: u64 = uncovered.iter().map(|rows| rows.end - rows.start).sum();
        let size = total.div_ceil(total.div_ceil(max_rows).max(1));
        let mut segments: Vec<Vec<Piece>> = Vec::new();
        let mut room = 0;
        for (fragment, mut rows) in uncovered.into_iter().enumerate() {
            while !rows.is_empty() {
                if room == 0 {
                    segments.push(Vec::new());
                    room = size;
                }
                let taken = room.min(rows.end - rows.start);
                let last = segments.len() - 1;
                segments[last].push((fragment, rows.start..rows.start + taken));
                rows.start += taken;
                room -= taken;
            }
        }
        segments
    }

    fn sample(&self, pieces: &[Piece], rows: u64, dimensions: usize) -> Result<Vec<Vectors>> {
        let run = if self.dataset.is_remote() { REMOTE_SAMPLE_RUN } else { 1 };
        let mut numbers = training_rows(rows, dimensions, run).into_iter().peekable();
        let first_addresses = self.dataset.first_addresses();
        let mut addresses = Vec::new();
        let mut first_number = 0;
        for (fragment, rows) in pieces {
            let end = first_number + rows.end - rows.start;
            let own = numbers.peeking_take_while(|&number| number < end);
            addresses.extend(
                own.map(|number| first_addresses[*fragment] + rows.start + number - first_number),
            );
            first_number = end;
        }
        let fetch = Fetch::new(self.dataset, vec![self.column]);
        let chunks: Vec<_> = addresses.chunks(SAMPLE_BYTES_AT_ONCE / 4 / dimensions + 1).collect();
        let read =
            |chunk: usize| self.vectors(&fetch.read(chunks[chunk], &ReadOptions::default())?[0]);
        compute(chunks.len(), read)?.into_iter().collect()
    }

    /// Publishes one segment, and gives its size.
    fn build(&self, pieces: &[Piece], dimensions: usize) -> Result<u64> {
        let rows = pieces.iter().map(|(_, rows)| rows.end - rows.start).sum();
        let sample = self.sample(pieces, rows, dimensions)?;
        let mut builder = Builder::train(self.metric, dimensions, rows, sample, self.progress)?;
        let nothing = |first_address| Span { rows: 0..0, first_address };
        let mut spans: Vec<_> = self.dataset.first_addresses().into_iter().map(nothing).collect();
        pieces.iter().for_each(|(fragment, rows)| spans[*fragment].rows = rows.clone());
        let scan = Scan {
            spans: Some(spans),
            ..Scan::new(Arc::clone(self.dataset), Some(&[self.column]))?
        };
        for batch in scan.start(ReadOptions::default())?.blocking() {
            let vectors = self.vectors(batch?.column(0))?;
            builder.add(&vectors)?;
            self.progress.advance(vectors.len() as u64)?;
        }

        let name = SegmentName::new(self.files.only_file.as_deref(), self.name(), self.metric);
        let location = self.files.folder.join(&name.file_name())?;
        let scratch = location.scratch_directory();
        let file = StagedFile::create(location.clone(), true, &scratch, self.progress.clone())?;
        let entry = |(fragment, rows): &Piece| {
            FileEntry::new(&*self.dataset.fragments[*fragment], rows.start, rows.end - rows.start)
        };
        builder.finish(&file, self.name(), pieces.iter().map(entry).collect())?;
        let size = file.size()?;
        file.publish()?;
        // An edit that came meanwhile could not remove the codes of the rows that it deleted.
        for (fragment, _) in pieces {
            if !self.dataset.fragments[*fragment].object().is_current()? {
                location.delete()?;
                return Err(Error::Removed);
            }
        }
        Ok(size)
    }
}
