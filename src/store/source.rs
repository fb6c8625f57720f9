//! Reading ranges of one version of a file.

use std::fs::File;
use std::io::{self, BufRead, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use arrow::buffer::{Buffer, MutableBuffer};
use bytes::Bytes;
use memmap2::{Mmap, MmapOptions};

use super::location::Place;
use super::remote::{Remote, SMALL_REQUESTS_IN_FLIGHT};
use super::{HotRanges, Object, ranges};
use crate::error::ensure;
use crate::runtime::Budget;
use crate::{Error, Result};

/// Smaller files are read faster than they are mapped.
const MIN_MAPPED_BYTES: u64 = 256 << 10;
/// Only larger mappings are kept, since a process may have only so many.
const MIN_KEPT_BYTES: u64 = 16 << 20;
/// The alignment that the widest Arrow type needs.
const ALIGNMENT: u64 = 16;

/// How files are read.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReadOptions {
    pub map_files: bool,
    /// Map afresh and copy on write, for a consumer that may change what it is given.
    pub map_privately: bool,
    pub checksums: Verification,
    pub counters: Arc<Counters>,
    pub budget: Budget,
    /// Where to look for remote ranges first, and to keep them.
    pub hot_ranges: Option<HotRanges>,
}

/// When the blocks that are read have their checksums checked.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Verification {
    /// Unless this process has checked them in this version of the file.
    #[default]
    Once,
    /// Whatever was checked before.
    Again,
    Never,
}

#[derive(Debug, Default)]
pub(crate) struct Counters {
    pub bytes: AtomicU64,
    pub requests: AtomicU64,
}

#[derive(Debug)]
enum Access {
    Local { file: Arc<File>, mapping: Option<Bytes> },
    Remote(Remote),
}

/// An open file.
#[derive(Debug)]
pub(crate) struct Source {
    object: Arc<Object>,
    access: Access,
    counters: Arc<Counters>,
    hot_ranges: Option<HotRanges>,
}

/// A file that was listed, and is then not found, was removed.
pub(super) fn gone(error: Error) -> Error {
    if matches!(error, Error::NotFound) { Error::Removed } else { error }
}

impl Source {
    pub fn open(object: &Arc<Object>, options: &ReadOptions) -> Result<Self> {
        let local = |file: Arc<File>| -> Result<_> {
            if !object.version.describes(&file)? {
                return Err(Error::Changed);
            }
            let mapping = match object.mapping.get() {
                _ if !options.map_files || object.size < MIN_MAPPED_BYTES => None,
                _ if options.map_privately => Some(map(&file, true)?),
                Some(kept) => Some(kept.clone()),
                None if object.size < MIN_KEPT_BYTES => Some(map(&file, false)?),
                None => Some(
                    map(&file, false)
                        .map(|mapping| object.mapping.get_or_init(|| mapping).clone())?,
                ),
            };
            Ok(Access::Local { file, mapping })
        };
        let access = match &object.location.place {
            Place::Local(path) => {
                local(File::open(path).map_err(|error| gone(error.into()))?.into())?
            }
            Place::Temporary(file) => local(Arc::clone(file))?,
            Place::Remote(remote) => Access::Remote(remote.clone()),
            Place::Pipe => return Err(crate::Error::NotFound),
        };
        Ok(Self {
            object: Arc::clone(object),
            access,
            counters: Arc::clone(&options.counters),
            hot_ranges: options.hot_ranges.clone().filter(|_| object.location.is_remote()),
        })
    }

    pub fn object(&self) -> &Arc<Object> {
        &self.object
    }

    pub fn is_mapped(&self) -> bool {
        matches!(self.access, Access::Local { mapping: Some(_), .. })
    }

    /// Fails if a local file was edited in place since it was listed.
    pub fn check_unchanged(&self) -> Result<()> {
        match &self.access {
            Access::Local { file, .. } if !self.object.version.describes(file)? => {
                Err(Error::Changed)
            }
            _ => Ok(()),
        }
    }

    /// Counts bytes that were taken from a mapping without a call to [`Self::read`].
    pub fn count_mapped(&self, bytes: u64) {
        self.counters.bytes.fetch_add(bytes, Relaxed);
    }

    /// A range of a mapped file, which costs nothing until it is used.
    pub fn mapped(&self, range: Range<u64>) -> Option<Buffer> {
        let Access::Local { mapping: Some(mapping), .. } = &self.access else { return None };
        let range = range.start as usize..range.end as usize;
        mapping.get(range.clone()).map(|_| mapping.slice(range).into())
    }

    pub fn read_one(&self, range: Range<u64>) -> Result<Buffer> {
        Ok(self.read(&[range])?.remove(0))
    }

    /// Reads `ranges` together, fetching at most twice their bytes. Each result is aligned in
    /// memory as it is in the file.
    pub fn read(&self, ranges: &[Range<u64>]) -> Result<Vec<Buffer>> {
        self.read_bridging(ranges, if self.object.location.is_remote() { 0 } else { 4096 })
    }

    /// Reads small, scattered `ranges`, preferring few requests to few bytes.
    pub fn read_scattered(&self, ranges: &[Range<u64>]) -> Result<Vec<Buffer>> {
        self.read_bridging(ranges, if self.object.location.is_remote() { 256 << 10 } else { 4096 })
    }

    fn read_bridging(&self, wanted: &[Range<u64>], free_gap: u64) -> Result<Vec<Buffer>> {
        let inside = |range: &Range<u64>| range.start <= range.end && range.end <= self.object.size;
        ensure!(
            wanted.iter().all(inside),
            "the file is truncated: it refers to bytes past its end"
        );
        if self.is_mapped() {
            self.count_mapped(wanted.iter().map(|range| range.end - range.start).sum());
            return wanted
                .iter()
                .map(|range| self.mapped(range.clone()).ok_or(Error::Changed))
                .collect();
        }
        let Some(hot) = &self.hot_ranges else { return self.fetch(wanted, free_gap) };
        let kept = hot.get(&self.object, wanted);
        let missing = wanted.iter().zip(&kept).filter(|(_, kept)| kept.is_none());
        let missing: Vec<_> = missing.map(|(range, _)| range.clone()).collect();
        let mut fetched = self.fetch(&missing, free_gap)?.into_iter();
        Ok(kept.into_iter().filter_map(|kept| kept.or_else(|| fetched.next())).collect())
    }

    fn fetch(&self, wanted: &[Range<u64>], free_gap: u64) -> Result<Vec<Buffer>> {
        // A search sends its requests all at once, so fewer of them would save no time.
        let is_search = self.hot_ranges.is_some() && wanted.len() <= SMALL_REQUESTS_IN_FLIGHT;
        let mut planned = if is_search {
            ranges::touching(wanted, free_gap)
        } else {
            ranges::plan(wanted, free_gap)
        };
        planned.iter_mut().for_each(|range| range.start -= range.start % ALIGNMENT);
        self.counters
            .bytes
            .fetch_add(planned.iter().map(|range| range.end - range.start).sum(), Relaxed);
        self.counters.requests.fetch_add(Remote::request_count(&planned) as u64, Relaxed);
        let fetched = match &self.access {
            _ if planned.is_empty() => Vec::new(),
            Access::Remote(remote) => {
                remote.clone().read(planned.clone(), Arc::clone(&self.object))?
            }
            Access::Local { file, .. } => {
                planned.iter().map(|range| read_at(file, range)).collect::<Result<_>>()?
            }
        };
        if let Some(hot) = &self.hot_ranges {
            hot.insert(
                &self.object,
                planned.iter().map(|range| range.start).zip(fetched.iter().cloned()),
            );
        }
        let cut = |range: &Range<u64>| {
            if range.is_empty() {
                return MutableBuffer::new(0).into();
            }
            let index = planned.partition_point(|fetched| fetched.end < range.end);
            fetched[index].slice_with_length(
                (range.start - planned[index].start) as usize,
                (range.end - range.start) as usize,
            )
        };
        Ok(wanted.iter().map(cut).collect())
    }
}

fn read_at(file: &File, range: &Range<u64>) -> Result<Buffer> {
    let mut buffer = MutableBuffer::from_len_zeroed((range.end - range.start) as usize);
    match file.read_exact_at(&mut buffer, range.start) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(Error::Changed),
        other => Ok(other.map(|()| buffer.into())?),
    }
}

#[expect(unsafe_code, reason = "mapping gives Arrow the file's bytes without a copy")]
fn map(file: &File, privately: bool) -> Result<Bytes> {
    // SAFETY: no mapping writes to the file, and our writers replace files instead of editing them.
    // If another program edits one, the scan fails when it checks the file again at its end;
    // callers who cannot accept even that turn mapping off.
    Ok(match privately {
        true => Bytes::from_owner(unsafe { MmapOptions::new().no_reserve_swap().map_copy(file) }?),
        false => Bytes::from_owner(unsafe { Mmap::map(file) }?),
    })
}

/// Reads a file in order, a window at a time, for libraries that want a reader.
pub(crate) struct SourceReader {
    source: Arc<Source>,
    position: u64,
    window_bytes: u64,
    window: (u64, Buffer),
}

impl SourceReader {
    pub fn new(source: Arc<Source>) -> Self {
        let window_bytes = if source.object.location.is_remote() { 4 << 20 } else { 64 << 10 };
        Self { source, position: 0, window_bytes, window: (0, Buffer::default()) }
    }
}

impl BufRead for SourceReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let (start, size) = (self.position, self.source.object.size);
        if start >= size {
            return Ok(&[]);
        }
        if !(self.window.0..self.window.0 + self.window.1.len() as u64).contains(&start) {
            self.window =
                (start, self.source.read_one(start..size.min(start + self.window_bytes))?);
        }
        Ok(&self.window.1[(start - self.window.0) as usize..])
    }

    fn consume(&mut self, amount: usize) {
        self.position += amount as u64;
    }
}

impl Read for SourceReader {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let read = self.fill_buf()?.read(out)?;
        self.consume(read);
        Ok(read)
    }
}

impl Seek for SourceReader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = super::seek_target(to, self.position, || Ok(self.source.object.size))?;
        Ok(self.position)
    }
}
