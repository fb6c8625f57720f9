//! One file of any format, in the columns of its dataset.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Float64Array, RecordBatch, UInt32Array, UInt64Array};
use arrow::compute::take;
use arrow::datatypes::SchemaRef;
use hry_core::kernels::{Query, Screen};
use parking_lot::Mutex;

use super::fragment::{Fragment, OpenFragment, Rows, Visit};
use super::snapshot::Summary;
use crate::error::{Context, invalid};
use crate::expr::functions::Slice;
use crate::formats::{BatchFile, Content, OpenFile};
use crate::mapping::TensorType;
use crate::mapping::values::cast;
use crate::runtime::pipeline::without_panic;
use crate::store::{Object, ReadOptions};
use crate::table::{Selection, Table, TableReader, ZoneStats, row_bytes};
use crate::{Error, Format, Result, Storage};

#[derive(Debug)]
pub(super) enum RowSource {
    Table(Arc<Table>),
    Batches(Arc<dyn BatchFile>),
    Summary(UnopenedPart),
}

/// A part whose footer is read only if one of its columns is. Other formats than Hurray can then only
/// be counted.
#[derive(Debug)]
pub(super) struct UnopenedPart {
    summary: Summary,
    footer: Option<Arc<LazyFooter>>,
}

#[derive(Debug)]
struct LazyFooter {
    object: Arc<Object>,
    storage: Storage,
    rows: u64,
    table: Mutex<Option<Arc<Table>>>,
}

impl UnopenedPart {
    pub fn new(summary: Summary, object: &Arc<Object>, storage: &Storage) -> Self {
        let is_hurray = Format::of_extension(&object.location) == Some(Format::Hurray);
        let footer = is_hurray.then(|| LazyFooter {
            object: Arc::clone(object),
            storage: storage.clone(),
            rows: summary.rows,
            table: Mutex::default(),
        });
        Self { summary, footer: footer.map(Arc::new) }
    }
}

impl LazyFooter {
    fn table(&self) -> Result<Arc<Table>> {
        let mut known = self.table.lock();
        if let Some(table) = &*known {
            return Ok(Arc::clone(table));
        }
        let open = || without_panic(|| OpenFile::open(&self.object));
        let table = Table::new(self.storage.cached(&self.object, open)?.tensors()?, &[])?;
        if table.rows != self.rows {
            return Err(Error::Changed);
        }
        Ok(Arc::clone(known.insert(table.into())))
    }
}

impl RowSource {
    /// `names` picks tensors.
    pub fn of(file: &OpenFile, names: &[String]) -> Result<Self> {
        Ok(match &file.content {
            Content::Tensors(tensors) => {
                Self::Table(Table::new(tensors, names).in_file(&file.object.location)?.into())
            }
            Content::Batches(batches) => Self::Batches(Arc::clone(batches)),
        })
    }

    pub fn schema(&self) -> &SchemaRef {
        match self {
            Self::Table(table) => &table.schema,
            Self::Batches(file) => file.schema(),
            Self::Summary(part) => &part.summary.schema,
        }
    }

    pub fn rows(&self) -> Option<u64> {
        match self {
            Self::Table(table) => Some(table.rows),
            Self::Batches(file) => {
                file.knows_rows().then(|| file.zones().last().map_or(0, |zone| zone.end))
            }
            Self::Summary(part) => Some(part.summary.rows),
        }
    }

    pub fn has_shards(&self) -> bool {
        let Self::Table(table) = self else { return false };
        let columns = 0..table.schema.fields().len();
        columns.filter_map(|column| table.descriptor(column)).any(|tensor| tensor.shard().is_some())
    }
}

#[derive(Debug)]
pub(super) enum Origin {
    Stored(usize),
    /// A partition's value, or the null of a column that the file lacks.
    Constant(ArrayRef),
}

#[derive(Debug)]
struct Columns {
    schema: SchemaRef,
    origins: Vec<Origin>,
}

impl Columns {
    fn stored(&self, column: usize) -> Option<usize> {
        if let Origin::Stored(index) = self.origins[column] { Some(index) } else { None }
    }

    fn read(
        &self,
        column: usize,
        rows: usize,
        stored: impl FnOnce(usize) -> Result<ArrayRef>,
    ) -> Result<ArrayRef> {
        let field = self.schema.field(column);
        let array = match &self.origins[column] {
            Origin::Stored(index) => stored(*index)?,
            Origin::Constant(value) => repeat(value, rows)?,
        };
        if array.data_type() == field.data_type() {
            return Ok(array);
        }
        cast(&array, field.data_type()).in_column(field.name())
    }
}

fn repeat(value: &ArrayRef, count: usize) -> Result<ArrayRef> {
    Ok(take(value, &UInt32Array::from_value(0, count), None)?)
}

#[derive(Debug)]
pub(super) struct FileFragment {
    object: Arc<Object>,
    source: RowSource,
    columns: Arc<Columns>,
}

impl FileFragment {
    pub fn new(
        object: Arc<Object>,
        source: RowSource,
        schema: SchemaRef,
        origins: Vec<Origin>,
    ) -> Self {
        Self { object, source, columns: Arc::new(Columns { schema, origins }) }
    }
}

impl Fragment for FileFragment {
    fn object(&self) -> &Arc<Object> {
        &self.object
    }

    fn zones(&self) -> Vec<Range<u64>> {
        match &self.source {
            RowSource::Table(table) => table.zones(),
            RowSource::Batches(file) => file.zones(),
            RowSource::Summary(part) => std::iter::once(0..part.summary.rows).collect(),
        }
    }

    fn rows(&self) -> Option<u64> {
        self.source.rows()
    }

    fn zone_stats(&self, column: usize) -> Option<ZoneStats> {
        match (&self.columns.origins[column], &self.source) {
            (Origin::Stored(index), RowSource::Table(table)) => table.zone_stats(*index),
            (Origin::Stored(index), RowSource::Batches(file)) => file.zone_stats(*index),
            (Origin::Stored(_), RowSource::Summary(_)) => None,
            (Origin::Constant(value), _) => {
                let zones =
                    self.rows().filter(|_| !value.data_type().is_nested()).map(|_| self.zones())?;
                let nulls = zones
                    .iter()
                    .map(|zone| (zone.end - zone.start) * value.logical_null_count() as u64);
                let bounds = repeat(value, zones.len()).ok()?;
                Some(ZoneStats {
                    min: Arc::clone(&bounds),
                    max: bounds,
                    nulls: UInt64Array::from_iter_values(nulls),
                    exact: true,
                })
            }
        }
    }

    fn is_sorted(&self, column: usize) -> bool {
        matches!((&self.source, self.columns.stored(column)), (RowSource::Table(table), Some(index)) if table.is_sorted(index))
    }

    fn is_seekable(&self) -> bool {
        matches!(
            self.source,
            RowSource::Table(_) | RowSource::Summary(UnopenedPart { footer: Some(_), .. })
        )
    }

    fn content_hash(&self) -> Option<String> {
        let table = match &self.source {
            RowSource::Table(table) => Arc::clone(table),
            RowSource::Summary(part) => part.footer.as_ref()?.table().ok()?,
            RowSource::Batches(_) => return None,
        };
        table.file.content_hash().map(str::to_owned)
    }

    fn row_bytes(&self, column: usize) -> usize {
        match (self.columns.stored(column), &self.source) {
            (Some(index), RowSource::Table(table)) => table.row_bytes(index),
            (Some(index), RowSource::Batches(file)) => file.row_bytes(index),
            _ => row_bytes(self.columns.schema.field(column).data_type()),
        }
    }

    fn open(&self, options: &ReadOptions) -> Result<Box<dyn OpenFragment>> {
        let columns = Arc::clone(&self.columns);
        Ok(match &self.source {
            RowSource::Table(table) => {
                Box::new(OpenTable { reader: TableReader::open(table, options)?, columns })
            }
            RowSource::Batches(file) => {
                Box::new(OpenBatches { file: Arc::clone(file), options: options.clone(), columns })
            }
            RowSource::Summary(part) => Box::new(Unopened {
                footer: part.footer.clone(),
                options: options.clone(),
                columns,
            }),
        })
    }
}

struct Unopened {
    footer: Option<Arc<LazyFooter>>,
    options: ReadOptions,
    columns: Arc<Columns>,
}

impl OpenFragment for Unopened {
    fn visit(&self, rows: Range<u64>, columns: &[usize], visit: Visit) -> Result<()> {
        let Some(footer) = self.footer.as_ref().filter(|_| !columns.is_empty()) else {
            return visit(self, rows);
        };
        let reader = TableReader::open(&footer.table()?, &self.options)?;
        OpenTable { reader, columns: Arc::clone(&self.columns) }.visit(rows, columns, visit)
    }
}

impl Rows for Unopened {
    fn read(&self, _: usize, _: &Selection) -> Result<ArrayRef> {
        Err(invalid!("its footer has not been read"))
    }
}

struct OpenTable {
    reader: TableReader,
    columns: Arc<Columns>,
}

impl OpenFragment for OpenTable {
    fn visit(&self, rows: Range<u64>, _: &[usize], visit: Visit) -> Result<()> {
        visit(self, rows)?;
        self.reader.tensors.source.check_unchanged()
    }
}

impl Rows for OpenTable {
    fn read(&self, column: usize, rows: &Selection) -> Result<ArrayRef> {
        self.columns.read(column, rows.len(), |index| self.reader.read(index, rows))
    }

    fn read_dictionary(
        &self,
        column: usize,
        rows: &Selection,
    ) -> Result<Option<(ArrayRef, ArrayRef)>> {
        self.columns
            .stored(column)
            .map_or(Ok(None), |index| self.reader.read_dictionary(index, rows))
    }

    fn compare(
        &self,
        column: usize,
        rows: &Selection,
        query: &Query,
    ) -> Result<Option<Float64Array>> {
        self.columns
            .stored(column)
            .map_or(Ok(None), |index| self.reader.compare(index, rows, query))
    }

    fn bound(
        &self,
        column: usize,
        rows: &Selection,
        screen: &Screen,
    ) -> Result<Option<Vec<[f64; 2]>>> {
        self.columns.stored(column).map_or(Ok(None), |index| self.reader.bound(index, rows, screen))
    }

    fn read_slice(
        &self,
        column: usize,
        rows: &Selection,
        slice: &Slice,
    ) -> Result<Option<ArrayRef>> {
        let (Some(index), Some(tensor)) =
            (self.columns.stored(column), TensorType::of(self.columns.schema.field(column))?)
        else {
            return Ok(None);
        };
        if !self.reader.gains_from_spans(index) || !slice.narrows(&tensor.shape) {
            return Ok(None);
        }
        slice
            .of_span(&tensor.shape, rows.len(), |span| self.reader.read_span(index, rows, span))?
            .to_array()
            .map(Some)
    }

    fn read_tensor(&self, column: usize) -> Result<Option<(Vec<usize>, ArrayRef)>> {
        self.columns.stored(column).map_or(Ok(None), |index| self.reader.read_tensor(index))
    }
}

struct OpenBatches {
    file: Arc<dyn BatchFile>,
    options: ReadOptions,
    columns: Arc<Columns>,
}

impl OpenFragment for OpenBatches {
    fn visit(&self, rows: Range<u64>, columns: &[usize], visit: Visit) -> Result<()> {
        let mut stored: Vec<_> =
            columns.iter().filter_map(|&column| self.columns.stored(column)).collect();
        stored.sort_unstable();
        let zone = self
            .file
            .zones()
            .iter()
            .position(|zone| *zone == rows)
            .ok_or_else(|| invalid!("rows {rows:?} are no row group"))?;
        let mut start = rows.start;
        for batch in self.file.read(zone, &stored, &self.options)? {
            let batch = batch.map_err(|error| error.renumber_row(&|row| start + row))?;
            let span = start..start + batch.num_rows() as u64;
            visit(
                &Decoded { columns: &self.columns, stored: &stored, batch, start },
                span.clone(),
            )?;
            start = span.end;
        }
        Ok(())
    }
}

struct Decoded<'a> {
    columns: &'a Columns,
    stored: &'a [usize],
    batch: RecordBatch,
    start: u64,
}

impl Rows for Decoded<'_> {
    fn read(&self, column: usize, rows: &Selection) -> Result<ArrayRef> {
        self.columns.read(column, rows.len(), |index| {
            let array = self.batch.column(self.stored.partition_point(|&stored| stored < index));
            rows.pick(array.slice(
                (rows.span.start - self.start) as usize,
                (rows.span.end - rows.span.start) as usize,
            ))
        })
    }
}
