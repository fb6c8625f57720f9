//! The rows of a join by distance, a group of left rows at a time.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::compute::concat_batches;
use arrow::datatypes::{Field, Schema, SchemaRef};
use datafusion::physical_expr::expressions::Column;
use hry_core::kernels::Query;
use itertools::Itertools;
use parking_lot::Mutex;

use super::spec::{Goal, JoinSpec};
use crate::dataset::{self, OpenFiles};
use crate::index::Vectors;
use crate::mapping::size::batch_bytes;
use crate::mapping::values::gather_rows;
use crate::runtime::pipeline::Emit;
use crate::scan::{Blocked, Match, Nearest, Scan, queries_of};
use crate::sql::HurrayOptions;
use crate::store::{ReadOptions, SpoolSpace, StagedFile};
use crate::table::TableWriter;
use crate::write::WriteOptions;
use crate::{Encodings, Progress, Result};

/// The left rows that search the right side together, as batches of the session's size in bytes.
const GROUP_BATCHES: usize = 2;
/// The matches that a group may have.
const GROUP_MATCHES: usize = 1 << 21;
/// The pairs of one step of a join on a threshold, if all of them are near.
const STEP_PAIRS: usize = 1 << 23;
/// That of `APPROX NEAREST`, unless the session has set a lower one.
const DEFAULT_APPROXIMATE_RECALL: f64 = 0.95;

pub(super) struct Joiner {
    pub spec: JoinSpec,
    pub schema: SchemaRef,
    pub batch_size: usize,
    pub settings: HurrayOptions,
    pub options: ReadOptions,
}

/// A scan of `batches`, which are first written to a temporary file.
pub(super) fn spooled(
    schema: &Schema,
    batches: impl Iterator<Item = Result<RecordBatch>>,
    options: &WriteOptions,
) -> Result<Scan> {
    // Two columns of a join may have one name.
    let numbered = |(position, field): (usize, &Arc<Field>)| {
        Field::clone(field).with_name(position.to_string())
    };
    let schema =
        Arc::new(Schema::new(Vec::from_iter(schema.fields().iter().enumerate().map(numbered))));
    let directory = options.temp_dir.clone().unwrap_or_else(std::env::temp_dir);
    let file = StagedFile::intermediate(&directory, Progress::default())?;
    let space = SpoolSpace::new(directory, &options.budget);
    let mut writer = TableWriter::new(&file, schema, &Encodings::default(), &space)?;
    for batch in batches {
        writer.write(&batch?)?;
    }
    writer.finish(&file)?;
    let files = OpenFiles::of_object(&file.to_object("the right side of a join".to_owned())?)?;
    Scan::new(dataset::rows("", &files, &[], None)?.into(), None)
}

fn vectors_of(batch: &RecordBatch) -> Result<Vectors> {
    let last = batch.num_columns() - 1;
    Vectors::new(batch.schema_ref().field(last), batch.column(last))
}

/// The columns before the vector, at `rows`. `None` gives NULLs.
fn gathered(
    columns: &[ArrayRef],
    rows: impl Iterator<Item = Option<usize>>,
) -> Result<Vec<ArrayRef>> {
    let places: Vec<_> = rows.map(|row| row.map_or((1, 0), |row| (0, row))).collect();
    let sources = 1 + usize::from(places.contains(&(1, 0)));
    let gather = |array: &ArrayRef| {
        gather_rows(&[&**array, &new_null_array(array.data_type(), 1)][..sources], &places)
    };
    columns.iter().map(gather).collect()
}

fn without_vector(batch: &RecordBatch) -> &[ArrayRef] {
    &batch.columns()[..batch.num_columns() - 1]
}

impl Joiner {
    pub fn run(
        &self,
        left: impl Iterator<Item = Result<RecordBatch>>,
        right: &Scan,
        emit: Emit<RecordBatch>,
    ) -> Result<()> {
        let max_rows = match self.spec.goal {
            Goal::Nearest { k, .. } => (GROUP_MATCHES / k).max(1),
            Goal::Within(_) => GROUP_MATCHES,
        };
        let mut waiting: Vec<RecordBatch> = Vec::new();
        let mut bytes = 0;
        let mut left = left.peekable();
        while let Some(batch) = left.next().transpose()? {
            bytes += batch_bytes(&batch) + 256 * batch.num_rows();
            waiting.push(batch);
            if bytes < GROUP_BATCHES * self.settings.batch_bytes && left.peek().is_some() {
                continue;
            }
            let rows = concat_batches(waiting[0].schema_ref(), &waiting)?;
            waiting.clear();
            bytes = 0;
            for start in (0..rows.num_rows()).step_by(max_rows) {
                let group = rows.slice(start, max_rows.min(rows.num_rows() - start));
                match self.spec.goal {
                    Goal::Nearest { k, is_approximate } => {
                        self.nearest(&group, right, k, is_approximate, emit)?
                    }
                    Goal::Within(threshold) => self.within(&group, right, threshold, emit)?,
                }
            }
        }
        Ok(())
    }

    fn emit(
        &self,
        left: Vec<ArrayRef>,
        right: Vec<ArrayRef>,
        rows: usize,
        emit: Emit<RecordBatch>,
    ) -> Result<()> {
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        let batch = RecordBatch::try_new_with_options(
            Arc::clone(&self.schema),
            [left, right].concat(),
            &options,
        )?;
        let bytes = batch_bytes(&batch);
        emit(batch, bytes)
    }

    fn nearest(
        &self,
        left: &RecordBatch,
        right: &Scan,
        k: usize,
        is_approximate: bool,
        emit: Emit<RecordBatch>,
    ) -> Result<()> {
        let mut outputs = right.clone();
        let key =
            outputs.exprs.pop().and_then(|key| key.downcast_ref().map(Column::index)).unwrap_or(0);
        outputs.schema = right.schema.project(&Vec::from_iter(0..outputs.exprs.len()))?.into();
        outputs.filters.clear();
        let recall = match self.settings.recall.0 {
            _ if !is_approximate => 1.0,
            1.0 => DEFAULT_APPROXIMATE_RECALL,
            lower => lower,
        };
        let metric = self.spec.metric;
        let index = right.index(key, metric);
        let later_columns = outputs.output_columns();
        let nearest =
            Nearest { rows: right.clone(), column: key, metric, k, recall, index, later_columns };
        let matches = nearest.run(&queries_of(&vectors_of(left)?, metric), &self.options)?;

        let mut pairs: Vec<(usize, Option<u64>)> = Vec::new();
        for (row, own) in matches.into_iter().enumerate() {
            pairs.extend((own.is_empty() && self.spec.keeps_unmatched).then_some((row, None)));
            pairs.extend(own.into_iter().map(|Match { address, .. }| (row, Some(address))));
        }
        let options = outputs.for_search(&self.options);
        for pairs in pairs.chunks(self.batch_size) {
            let addresses: Vec<_> = pairs.iter().filter_map(|(_, address)| *address).collect();
            let mut found = outputs.take(&addresses, &options)?;
            if addresses.len() < pairs.len() {
                let mut positions = 0..;
                found = gathered(
                    &found,
                    pairs.iter().map(|(_, address)| address.and_then(|_| positions.next())),
                )?;
            }
            let own = gathered(without_vector(left), pairs.iter().map(|(row, _)| Some(*row)))?;
            self.emit(own, found, pairs.len(), emit)?;
        }
        Ok(())
    }

    fn within(
        &self,
        left: &RecordBatch,
        right: &Scan,
        threshold: f64,
        emit: Emit<RecordBatch>,
    ) -> Result<()> {
        let queries = queries_of(&vectors_of(left)?, self.spec.metric);
        let present =
            queries.iter().enumerate().filter_map(|(row, query)| Some((row, query.as_ref()?)));
        let (left_rows, queries): (Vec<usize>, Vec<&Query>) = present.unzip();
        if queries.is_empty() {
            return Ok(());
        }
        let blocked = Blocked::new(&queries)?;
        for batch in right.clone().start(self.options.clone())?.blocking() {
            let batch = batch?;
            let chunks = blocked.encode(&vectors_of(&batch)?)?;
            let step = (STEP_PAIRS / batch.num_rows().max(1)).max(1);
            for start in (0..queries.len()).step_by(step) {
                let own = start..queries.len().min(start + step);
                let found: Vec<Mutex<Vec<u32>>> = own.clone().map(|_| Mutex::default()).collect();
                let offer = |query: usize, row: usize| {
                    found[query - start].lock().push(row as u32);
                    threshold
                };
                right.metrics.rows_bounded.add(own.len() * batch.num_rows());
                right.metrics.rows_computed.add(blocked.screen(
                    &chunks,
                    own.clone(),
                    |_| threshold,
                    offer,
                )?);
                let pairs = left_rows[own].iter().zip(found).flat_map(|(&left_row, rows)| {
                    rows.into_inner().into_iter().map(move |row| (left_row, row as usize))
                });
                for pairs in &pairs.chunks(self.batch_size) {
                    let pairs: Vec<_> = pairs.collect();
                    let own =
                        gathered(without_vector(left), pairs.iter().map(|pair| Some(pair.0)))?;
                    let others =
                        gathered(without_vector(&batch), pairs.iter().map(|pair| Some(pair.1)))?;
                    self.emit(own, others, pairs.len(), emit)?;
                }
            }
            // This fails once the query is dropped, even if no pair is ever found.
            emit(RecordBatch::new_empty(Arc::clone(&self.schema)), 0)?;
        }
        Ok(())
    }
}
