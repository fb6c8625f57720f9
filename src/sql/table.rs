//! A table that is read by position rather than by query.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use arrow::array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, new_empty_array};
use arrow::compute::{concat, concat_batches, nullif};
use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use futures::StreamExt;
use futures::stream::BoxStream;
use hry_core::kernels::Metric;
use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use super::provider::{HurrayTable, PREFERRED};
use crate::dataset::{self, Dataset, catalog};
use crate::dataset::{DataFiles, OpenFiles};
use crate::error::{Context, ensure, invalid};
use crate::index::Index;
use crate::mapping::rows::{Shapes, TensorRows};
use crate::mapping::size::batch_bytes;
use crate::runtime::Budget;
use crate::runtime::pipeline::Pipeline;
use crate::runtime::retry::retrying;
use crate::scan::{Fetch, Scan, threads};
use crate::store::ReadOptions;
use crate::{Result, Storage};

/// Batches that other threads read ahead. Any executor can poll them.
pub type Batches = BoxStream<'static, Result<RecordBatch>>;

/// The indexes that searches have found, by column and metric.
type FoundIndexes = HashMap<(usize, Metric), Arc<Index>>;

/// The files that a path named when it was opened, as one table in source order.
///
/// Every call but polling [`Batches`] blocks. `columns` are names, and none means all.
#[derive(Clone, Debug)]
pub struct Table {
    /// On an object store, it may be without its footers.
    pub(super) listed: Arc<Dataset>,
    opened: Arc<OnceLock<Arc<Dataset>>>,
    pub(super) indexes: Arc<Mutex<FoundIndexes>>,
}

pub(super) fn read_options() -> ReadOptions {
    ReadOptions { map_files: true, ..ReadOptions::default() }
}

impl Table {
    /// The rows of a file, directory or glob: of the tensors in `names`, or of all.
    pub fn open(path: &str, names: &[String], storage: &Storage) -> Result<Self> {
        retrying(|| {
            let files = DataFiles::list(storage, path, &PREFERRED)?;
            dataset::open_rows(storage, path, &files, names, None).map(Self::new)
        })
    }

    /// The catalog, which has a row for each tensor.
    pub fn catalog(path: &str, storage: &Storage) -> Result<Self> {
        let files = catalog::tensor_files(&OpenFiles::open(storage, path, &PREFERRED)?)?;
        Ok(Self::new(catalog::dataset(path, files, false)))
    }

    fn new(dataset: Dataset) -> Self {
        Self { listed: dataset.into(), opened: Arc::default(), indexes: Arc::default() }
    }

    pub(super) fn opened(&self) -> Result<&Arc<Dataset>> {
        if let Some(opened) = self.opened.get() {
            return Ok(opened);
        }
        let opened = self.listed.with_footers()?;
        Ok(self.opened.get_or_init(|| opened))
    }

    /// The schema of `columns`.
    pub fn schema(&self, columns: &[String]) -> Result<SchemaRef> {
        Ok(Arc::new(self.listed.schema.project(&self.positions(columns)?)?))
    }

    /// The number of rows. Arrow IPC files are read to count them.
    pub fn rows(&self) -> Result<u64> {
        let count = || {
            Scan::new(Arc::clone(&self.listed), Some(&[]))?
                .start(read_options())?
                .blocking()
                .map(|batch| Ok(batch?.num_rows() as u64))
                .sum()
        };
        self.listed.rows().map_or_else(count, Ok)
    }

    /// Whether its files are on an object store.
    pub fn is_remote(&self) -> bool {
        self.listed.is_remote()
    }

    /// The table for DataFusion, with projection and filter pushdown.
    pub fn provider(&self) -> Arc<dyn TableProvider> {
        HurrayTable::read_only(&self.listed)
    }

    pub(super) fn positions(&self, columns: &[String]) -> Result<Vec<usize>> {
        let Dataset { name, schema, .. } = &*self.listed;
        let position = |column: &String| {
            schema.index_of(column).map_err(|_| invalid!("it has no column `{column}`"))
        };
        match columns {
            [] => Ok((0..schema.fields().len()).collect()),
            _ => columns.iter().map(position).collect::<Result<_>>().in_file(name),
        }
    }

    fn start(&self, columns: &[usize]) -> Result<Pipeline<RecordBatch>> {
        Scan::new(Arc::clone(self.opened()?), Some(columns))?.start(read_options())
    }

    /// All rows, in batches of a few megabytes.
    pub fn scan(&self, columns: &[String]) -> Result<Batches> {
        Ok(self.start(&self.positions(columns)?)?.boxed())
    }

    fn fetcher(
        &self,
        columns: &[String],
    ) -> Result<impl Fn(&[u64]) -> Result<RecordBatch> + use<>> {
        if !self.opened()?.is_seekable() {
            return Err(invalid!("its format cannot be read by position; convert it to Hurray"))
                .in_file(&self.listed.name);
        }
        let (fetch, schema) =
            (Fetch::new(self.opened()?, self.positions(columns)?), self.schema(columns)?);
        Ok(move |rows: &[u64]| {
            let count = RecordBatchOptions::new().with_row_count(Some(rows.len()));
            Ok(RecordBatch::try_new_with_options(
                Arc::clone(&schema),
                fetch.read(rows, &read_options())?,
                &count,
            )?)
        })
    }

    /// The rows at `positions`, in that order. Only they are read.
    pub fn take(&self, positions: &[u64], columns: &[String]) -> Result<RecordBatch> {
        let (fetch, rows) = (self.fetcher(columns)?, self.rows()?);
        match positions.iter().find(|&&position| position >= rows) {
            Some(position) => Err(invalid!("it has {rows} rows, and so no row {position}"))
                .in_file(&self.listed.name),
            None => fetch(positions),
        }
    }

    /// Every row once, `size` at a time: in order, or shuffled by `seed`.
    pub fn batches(&self, size: usize, columns: &[String], seed: Option<u64>) -> Result<Batches> {
        ensure!(size > 0, "a batch needs at least one row");
        let Some(seed) = seed else {
            return Ok(resized(self.scan(columns)?, self.schema(columns)?, size));
        };
        let (fetch, mut order) = (self.fetcher(columns)?, Vec::from_iter(0..self.rows()?));
        order.shuffle(&mut SmallRng::seed_from_u64(seed));
        let batches = Pipeline::spawn(
            order.len().div_ceil(size),
            threads(&self.listed),
            &Budget::default(),
            move |batch, emit| {
                let batch = fetch(order.chunks(size).nth(batch).unwrap_or_default())?;
                let bytes = batch_bytes(&batch);
                emit(batch, bytes)
            },
        )?;
        Ok(batches.boxed())
    }

    /// A whole column as one array: its shape, with the rows first, and its values in row-major
    /// order. Those of a null row are null. A plain tensor in one local file is not copied.
    pub fn values(&self, column: &str) -> Result<(Vec<usize>, ArrayRef)> {
        let position = self.positions(&[column.to_owned()])?[0];
        let read = || match self.stored_values(position)? {
            Some(whole) => Ok(whole),
            None => self.scanned_values(position),
        };
        read().in_column(column).in_file(&self.listed.name)
    }

    fn stored_values(&self, column: usize) -> Result<Option<(Vec<usize>, ArrayRef)>> {
        let ([fragment], mut found) = (&self.opened()?.fragments[..], None) else {
            return Ok(None);
        };
        if fragment.is_seekable() {
            // PyTorch writes to arrays that are marked read-only.
            fragment.open(&ReadOptions { map_privately: true, ..read_options() })?.visit(
                0..0,
                &[column],
                &mut |rows, _| rows.read_tensor(column).map(|whole| found = whole),
            )?;
        }
        Ok(found)
    }

    fn scanned_values(&self, column: usize) -> Result<(Vec<usize>, ArrayRef)> {
        let field = self.listed.schema.field(column);
        let empty = TensorRows::new(field, &new_empty_array(field.data_type()))?;
        let (mut pieces, mut count, mut shape) =
            (Vec::new(), 0, empty.common_shape().ok().map(<[_]>::to_vec));
        for batch in self.start(&[column])?.blocking() {
            let rows = TensorRows::new(field, batch?.column(0))
                .map_err(|error| error.renumber_row(&|row| count as u64 + row))?;
            for row in rows.valid_rows() {
                let (own, first) = (
                    rows.shapes.of_row(row),
                    &*shape.get_or_insert_with(|| rows.shapes.of_row(row).to_vec()),
                );
                if own != first {
                    return Err(invalid!("its shape is {own:?}, not {first:?}")
                        .at_row((count + row) as u64));
                }
            }
            count += rows.len();
            pieces.push(rows);
        }
        let shape = shape.unwrap_or_else(|| vec![0; empty.shapes.rank()]);
        let (size, mut flat) = (shape.iter().product(), vec![empty.values]);
        for rows in pieces {
            let rows = TensorRows { shapes: Shapes::Fixed(shape.clone()), ..rows };
            let (values, absent) = (
                rows.compact_values()?,
                rows.nulls.as_ref().map(|nulls| !nulls.expand(size).inner()),
            );
            flat.push(
                absent.map_or(Ok(Arc::clone(&values)), |absent| nullif(&values, &absent.into()))?,
            );
        }
        Ok((
            [&[count], &shape[..]].concat(),
            concat(&flat.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>())?,
        ))
    }
}

/// The same rows, `size` in every batch but the last. Only batches that span two are copied.
fn resized(batches: Batches, schema: SchemaRef, size: usize) -> Batches {
    let next = move |(mut batches, mut rest): (Batches, RecordBatch)| async move {
        let (mut pieces, mut missing) = (Vec::new(), size);
        loop {
            let taken = missing.min(rest.num_rows());
            pieces.extend(Some(rest.slice(0, taken)).filter(|_| taken > 0));
            (rest, missing) = (rest.slice(taken, rest.num_rows() - taken), missing - taken);
            match if missing > 0 { batches.next().await } else { None } {
                Some(batch) => rest = batch?,
                None if pieces.is_empty() => return Ok(None),
                None => {
                    return Ok(Some((concat_batches(&rest.schema(), &pieces)?, (batches, rest))));
                }
            }
        }
    };
    futures::stream::try_unfold((batches.fuse().boxed(), RecordBatch::new_empty(schema)), next)
        .boxed()
}
