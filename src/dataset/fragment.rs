//! Files as the scan sees them, whatever their format.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, Float64Array};
use arrow::datatypes::SchemaRef;
use hry_core::kernels::{Query, Screen};

use super::index_files::IndexFiles;
use crate::expr::functions::Slice;
use crate::store::{Object, ReadOptions};
use crate::table::{Selection, ZoneStats};
use crate::{Result, Storage};

/// Files seen through one schema.
#[derive(Debug)]
pub(crate) struct Dataset {
    pub name: String,
    pub schema: SchemaRef,
    pub fragments: Vec<Box<dyn Fragment>>,
    pub view: View,
    /// The number of the snapshot that the files were read by, or 0.
    pub revision: u64,
    /// Set while only a snapshot has described the files, which says too little to prune by. See [`Self::with_footers`].
    pub unread_footers: Option<Storage>,
    pub indexes: Option<IndexFiles>,
}

/// What a dataset shows of its files.
#[derive(Debug)]
#[cfg_attr(not(feature = "cluster"), expect(dead_code, reason = "only executors open it again"))]
pub(crate) enum View {
    /// The rows of the tensors in `names`, or of all. Each file has its path below the dataset.
    Rows {
        names: Vec<String>,
        relative_paths: Vec<String>,
    },
    Catalog,
    Metadata,
}

/// One file of a dataset. Columns are numbered as in the dataset's schema.
pub(crate) trait Fragment: fmt::Debug + Send + Sync {
    fn object(&self) -> &Arc<Object>;
    /// The ranges of rows that are pruned as one.
    fn zones(&self) -> Vec<Range<u64>>;
    fn rows(&self) -> Option<u64> {
        Some(self.zones().last().map_or(0, |zone| zone.end))
    }
    fn zone_stats(&self, _column: usize) -> Option<ZoneStats> {
        None
    }
    fn is_sorted(&self, _column: usize) -> bool {
        false
    }
    /// See [`crate::table::TensorFile::content_hash`].
    fn content_hash(&self) -> Option<String> {
        None
    }
    /// Whether any rows can be read alone. If not, a zone is read whole.
    fn is_seekable(&self) -> bool;
    /// About how many bytes a row of `column` takes once it is read.
    fn row_bytes(&self, column: usize) -> usize;
    /// Splits `rows` into pieces of about `step` rows, or fewer if `columns` make some rows large.
    fn split(&self, rows: Range<u64>, step: u64, _columns: &[usize]) -> Vec<Range<u64>> {
        rows.clone().step_by(step as usize).map(|start| start..rows.end.min(start + step)).collect()
    }
    fn open(&self, options: &ReadOptions) -> Result<Box<dyn OpenFragment>>;
}

pub(crate) type Visit<'a> = &'a mut dyn FnMut(&dyn Rows, Range<u64>) -> Result<()>;

pub(crate) trait OpenFragment: Send + Sync {
    /// Offers `rows`, in one or more pieces from which `columns` can be read.
    fn visit(&self, rows: Range<u64>, columns: &[usize], visit: Visit) -> Result<()>;
}

/// Rows whose columns are read only when they are asked for.
pub(crate) trait Rows {
    fn read(&self, column: usize, rows: &Selection) -> Result<ArrayRef>;
    /// The column's distinct values and each row's code, if that is how it is stored.
    fn read_dictionary(
        &self,
        _column: usize,
        _rows: &Selection,
    ) -> Result<Option<(ArrayRef, ArrayRef)>> {
        Ok(None)
    }
    /// The column's distances from `query`, if they can be had without reading it into an array.
    fn compare(
        &self,
        _column: usize,
        _rows: &Selection,
        _query: &Query,
    ) -> Result<Option<Float64Array>> {
        Ok(None)
    }
    /// [`Screen::bounds`] of the column's rows, if reading some of them again costs little.
    fn bound(
        &self,
        _column: usize,
        _rows: &Selection,
        _screen: &Screen,
    ) -> Result<Option<Vec<[f64; 2]>>> {
        Ok(None)
    }
    /// A slice of each of the column's tensors, if that takes less than reading them whole.
    fn read_slice(
        &self,
        _column: usize,
        _rows: &Selection,
        _slice: &Slice,
    ) -> Result<Option<ArrayRef>> {
        Ok(None)
    }
    /// All values of the column, flat and without a copy where they allow it, if it is one tensor.
    fn read_tensor(&self, _column: usize) -> Result<Option<(Vec<usize>, ArrayRef)>> {
        Ok(None)
    }
}

impl Dataset {
    pub fn objects(&self) -> Vec<Arc<Object>> {
        self.fragments.iter().map(|fragment| Arc::clone(fragment.object())).collect()
    }

    pub fn rows(&self) -> Option<u64> {
        self.fragments.iter().map(|fragment| fragment.rows()).sum()
    }

    /// The address of each file's first row. Addresses ascend, and are the rows' numbers in the
    /// dataset if every file says how many rows it has.
    pub fn first_addresses(&self) -> Vec<u64> {
        const MOST_UNCOUNTED_ROWS: u64 = 1 << 40;
        let mut next = 0;
        let first = |rows: Option<u64>| {
            let first = next;
            next += rows.unwrap_or(MOST_UNCOUNTED_ROWS);
            first
        };
        self.fragments.iter().map(|fragment| fragment.rows()).map(first).collect()
    }

    pub fn is_seekable(&self) -> bool {
        self.fragments.iter().all(|fragment| fragment.is_seekable())
    }

    pub fn is_remote(&self) -> bool {
        self.fragments.first().is_some_and(|fragment| fragment.object().location.is_remote())
    }

    pub fn row_bytes(&self, column: usize) -> usize {
        self.fragments.iter().map(|fragment| fragment.row_bytes(column)).max().unwrap_or(0)
    }
}
