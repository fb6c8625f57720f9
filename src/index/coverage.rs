//! Which rows of a dataset, as it is now, each segment speaks for.

use std::collections::HashMap;
use std::sync::Arc;

use hry_core::kernels::Metric;

use super::segment::{FileEntry, Segment, SegmentName};
use crate::dataset::{Dataset, Fragment};
use crate::runtime::workers::concurrently;
use crate::store::Object;

/// One entry of a segment's files.
#[derive(Clone, Copy)]
struct CoveredFile {
    /// The segment's number for its first row.
    first_number: u64,
    /// That row's address, unless the file is gone or changed, or another segment covers it.
    first_address: Option<u64>,
}

pub(crate) struct Coverage {
    pub segment: Arc<Segment>,
    files: Vec<CoveredFile>,
    /// The rows that it speaks for.
    pub rows: u64,
}

impl Coverage {
    /// The address of the row that the segment gave this number.
    pub fn address(&self, number: u32) -> Option<u64> {
        let number = u64::from(number);
        let file = self.files
            [self.files.partition_point(|file| file.first_number <= number).checked_sub(1)?];
        Some(file.first_address? + number - file.first_number)
    }

    pub fn is_whole(&self) -> bool {
        self.rows == self.segment.rows()
    }
}

/// The segments of one column and metric.
pub(crate) struct Index {
    pub segments: Vec<Coverage>,
    /// For each fragment, how many of its first rows they cover.
    pub covered_rows: Vec<u64>,
}

impl FileEntry {
    pub fn new(fragment: &dyn Fragment, first_row: u64, rows: u64) -> Self {
        let object = fragment.object();
        Self {
            name: object.location.file_name().to_owned(),
            size: object.size,
            fingerprint: object.fingerprint(),
            content_hash: fragment.content_hash(),
            first_row,
            rows,
        }
    }

    fn is_of(&self, fragment: &dyn Fragment) -> bool {
        let is_same = self.fingerprint == fragment.object().fingerprint()
            || (self.content_hash.is_some() && self.content_hash == fragment.content_hash());
        is_same
            && fragment.is_seekable()
            && fragment.rows() >= self.first_row.checked_add(self.rows)
    }
}

impl Index {
    /// Opens those of `objects` that are on this column. One that cannot be read is left out.
    pub fn open(
        dataset: &Dataset,
        objects: &[Arc<Object>],
        column: usize,
        metric: Metric,
    ) -> Option<Self> {
        let files = dataset.indexes.as_ref()?;
        let column = dataset.schema.field(column).name();
        let is_wanted = |object: &&Arc<Object>| {
            SegmentName::of(object).is_some_and(|name| {
                name.is_on(column)
                    && name.metric == metric
                    && name.may_cover(files.only_file.as_deref())
            })
        };
        let objects: Vec<_> = objects.iter().filter(is_wanted).collect();
        let open = |position: usize| Segment::open(&files.storage, objects[position]).ok();
        let opened = if dataset.is_remote() {
            concurrently(objects.len(), open)
        } else {
            (0..objects.len()).map(open).collect()
        };
        let suits = |segment: &Arc<Segment>| {
            segment.header.column == *column && segment.space().metric() == metric
        };
        Some(Self::of(dataset, opened.into_iter().flatten().filter(suits).collect()))
    }

    pub fn of(dataset: &Dataset, mut segments: Vec<Arc<Segment>>) -> Self {
        segments.sort_by_key(|segment| std::cmp::Reverse(segment.rows()));
        let mut namesakes: HashMap<_, Vec<_>> = HashMap::new();
        for (position, fragment) in dataset.fragments.iter().enumerate() {
            let object = fragment.object();
            namesakes.entry((object.location.file_name(), object.size)).or_default().push(position);
        }

        let mut entries = Vec::new();
        let mut coverages = Vec::new();
        for (position, segment) in segments.iter().enumerate() {
            let mut files = Vec::new();
            let mut first_number = 0;
            for entry in &segment.header.files {
                entries.push((position, files.len(), entry));
                files.push(CoveredFile { first_number, first_address: None });
                first_number += entry.rows;
            }
            coverages.push(Coverage { segment: Arc::clone(segment), files, rows: 0 });
        }

        entries.sort_by_key(|(.., entry)| entry.first_row);
        let candidates = |entry: &FileEntry| {
            let found = namesakes.get(&(entry.name.as_str(), entry.size));
            found.cloned().unwrap_or_default()
        };
        if dataset.unread_footers.is_some() {
            // A copy of a dataset is known by its footers, which are better fetched together.
            let is_copy = |entry: &FileEntry, &fragment: &usize| {
                dataset.fragments[fragment].object().fingerprint() != entry.fingerprint
            };
            let copies = entries.iter().flat_map(|(.., entry)| {
                candidates(entry).into_iter().filter(move |fragment| is_copy(entry, fragment))
            });
            let copies: Vec<_> = copies.collect();
            concurrently(copies.len(), |copy| dataset.fragments[copies[copy]].content_hash());
        }
        let first_addresses = dataset.first_addresses();
        let mut covered_rows = vec![0; dataset.fragments.len()];
        for (segment, file, entry) in entries {
            let continues = |&fragment: &usize| {
                covered_rows[fragment] == entry.first_row
                    && entry.is_of(&*dataset.fragments[fragment])
            };
            if let Some(fragment) = candidates(entry).into_iter().find(continues) {
                covered_rows[fragment] += entry.rows;
                coverages[segment].rows += entry.rows;
                coverages[segment].files[file].first_address =
                    Some(first_addresses[fragment] + entry.first_row);
            }
        }
        Self { segments: coverages, covered_rows }
    }

    pub fn rows(&self) -> u64 {
        self.covered_rows.iter().sum()
    }
}

impl std::fmt::Debug for Index {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Index").field("covered_rows", &self.covered_rows).finish_non_exhaustive()
    }
}
