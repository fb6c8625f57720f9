//! What indexes a file or a directory has, and whether they are sound.

use std::sync::Arc;

use hry_core::kernels::Metric;
use itertools::Itertools;

use crate::dataset::{self, DataFiles};
use crate::error::Context;
use crate::index::{Index, Segment, SegmentName};
use crate::store::Object;
use crate::{Format, Progress, Result, Storage};

/// The index of one column for one metric.
#[derive(Debug)]
#[non_exhaustive]
pub struct IndexSummary {
    /// The column.
    pub column: String,
    /// The metric.
    pub metric: Metric,
    /// The rows that it covers. Those of files that came or changed later are scanned.
    pub rows: u64,
    /// All rows.
    pub table_rows: u64,
    /// Its size.
    pub bytes: u64,
}

fn index_objects(files: &DataFiles) -> Vec<Arc<Object>> {
    let Some(indexes) = &files.listing.indexes else { return Vec::new() };
    // A user who may not list the folder has no use of an index in it.
    let mut objects = indexes.listed.clone().or_else(|| indexes.list().ok()).unwrap_or_default();
    let only_file = indexes.only_file.as_deref();
    objects.retain(|object| SegmentName::of(object).is_some_and(|name| name.may_cover(only_file)));
    objects
}

/// The indexes that searches of `path` can use. Files that cannot be opened are left out.
pub fn indexes(path: &str, storage: &Storage) -> Result<Vec<IndexSummary>> {
    let files = DataFiles::list(storage, path, &[Format::Hurray])?;
    let objects = index_objects(&files);
    let segments = objects.iter().filter_map(|object| Segment::open(storage, object).ok());
    let by_subject =
        segments.into_group_map_by(|it| (it.header.column.clone(), it.space().metric()));
    let Some(Ok(dataset)) =
        (!by_subject.is_empty()).then(|| dataset::open_rows(storage, path, &files, &[], None))
    else {
        return Ok(Vec::new());
    };
    let summarize = |((column, metric), segments): (_, Vec<Arc<Segment>>)| IndexSummary {
        column,
        metric,
        bytes: segments.iter().map(|segment| segment.file.object.size).sum(),
        rows: Index::of(&dataset, segments).rows(),
        table_rows: dataset.rows().unwrap_or(0),
    };
    Ok(by_subject
        .into_iter()
        .map(summarize)
        .sorted_by_key(|it| (it.column.clone(), it.metric.name()))
        .collect())
}

/// Checks each file of those indexes, and gives their names.
pub(super) fn verify(path: &str, storage: &Storage, progress: &Progress) -> Result<Vec<String>> {
    let check = |object: &Arc<Object>| {
        Segment::open(storage, object)?.verify(progress).in_file(&object.location)?;
        Ok(object.location.to_string())
    };
    index_objects(&DataFiles::list(storage, path, &[Format::Hurray])?).iter().map(check).collect()
}
