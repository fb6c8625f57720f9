//! `DELETE`, `UPDATE` and `MERGE`: writing again the parts that hold the rows to change.
//!
//! A row stays in its place, unless its new values do not suit its part. That is so when it has
//! another partition key, or new values in a column whose scales all rows of the part share. It
//! then moves to the end of the table, as new rows do.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::{filter_record_batch, nullif};
use arrow::datatypes::{Schema, SchemaRef};
use itertools::Itertools;

use super::batch_spool::BatchSpool;
use super::changes::{Changes, actions, addresses};
use super::indexing;
use super::options::WriteOptions;
use super::output::Output;
use super::version::{StoredRows, TableVersion};
use crate::dataset::Transaction;
use crate::error::{Context, ensure};
use crate::formats::dictionary;
use crate::mapping::values::{cast, gather_rows};
use crate::table::KeptScales;
use crate::{Progress, Result};

/// Shorter runs of rows cost more to write one by one than to copy together.
const MIN_RUN_ROWS: usize = 256;

/// Gives a column of the table the values of a column of the changes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Assignment {
    pub column: usize,
    pub value: usize,
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    Delete,
    Update(Vec<Assignment>),
    /// The other columns are NULL.
    Insert(Vec<Assignment>),
}

#[derive(Clone, Debug)]
pub(crate) struct Edit {
    pub table: Arc<TableVersion>,
    /// The table's columns, with NULL allowed where the edit may put one.
    pub columns: SchemaRef,
    pub actions: Vec<Action>,
    /// Whether it acts on the absence of a row, so that any other write may change its outcome.
    pub reads_all: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Stays,
    Moves,
    Goes,
}

/// What changing the rows of one part has to know of it.
struct PartLayout {
    schema: SchemaRef,
    keys: Vec<usize>,
    scaled_by_row: Vec<usize>,
    /// The columns whose scales all rows share.
    scaled_together: Vec<usize>,
}

impl PartLayout {
    fn of(rows: &StoredRows) -> Result<Self> {
        let shared =
            rows.encodings.kept_scales.iter().filter(|(_, kept)| *kept != KeptScales::ByRow);
        Ok(Self {
            schema: Arc::clone(&rows.schema),
            keys: rows.keys.clone(),
            scaled_by_row: rows.scaled_by_row.clone(),
            scaled_together: shared
                .map(|(name, _)| rows.schema.index_of(name))
                .collect::<Result<_, _>>()?,
        })
    }
}

impl Edit {
    /// Applies `changes` in one commit, and gives the number of rows that they changed.
    pub fn run(
        &self,
        changes: &mut dyn Iterator<Item = Result<RecordBatch>>,
        options: WriteOptions,
        progress: &Progress,
    ) -> Result<u64> {
        let mut changes = Changes::new(changes);
        let mut transaction = self.table.begin(self.reads_all)?;
        let first_addresses = self.table.dataset.first_addresses();
        let mut count = 0;
        let mut next_file = 0;
        while let Some(address) = changes.next_address()? {
            let file = first_addresses.partition_point(|&first| first <= address) - 1;
            ensure!(file >= next_file, "the rows to change came out of order");
            next_file = file + 1;
            let part = Rewrite {
                edit: self,
                file,
                first_address: first_addresses[file],
                options: &options,
                progress,
            };
            count += part.run(&mut changes, &mut transaction)?;
        }

        let new_rows = changes.new_rows().map(|changes| self.new_rows(&changes?)).flatten_ok();
        let mut output = Output::to_parts(&mut transaction.parts, options.clone(), progress);
        count += output.write_table(&self.columns, new_rows)?;
        transaction.add()?;
        if count > 0 && transaction.leaves_nothing() {
            let mut output = Output::to_parts(&mut transaction.parts, options, progress);
            output.needs_file = true;
            output.write_table(&self.columns, std::iter::empty())?;
        }
        progress.check()?;
        transaction.commit()?;
        indexing::refresh_directory(&self.table.base, progress)?;
        Ok(count)
    }

    fn assigns(&self, column: usize) -> bool {
        let updates = |action: &Action| matches!(action, Action::Update(assignments) if assignments.iter().any(|it| it.column == column));
        self.actions.iter().any(updates)
    }

    fn values(&self, changes: &RecordBatch, assignment: Assignment) -> Result<ArrayRef> {
        let field = self.columns.field(assignment.column);
        cast(changes.column(assignment.value), field.data_type()).in_column(field.name())
    }

    /// A batch for each run of one action.
    fn new_rows(&self, changes: &RecordBatch) -> Result<Vec<RecordBatch>> {
        let mut batches = Vec::new();
        let mut start = 0;
        for run in actions(changes).values().chunk_by(PartialEq::eq) {
            let own = changes.slice(start, run.len());
            start += run.len();
            let Action::Insert(assignments) = &self.actions[run[0] as usize] else { continue };
            let column = |index: usize| match assignments.iter().find(|it| it.column == index) {
                Some(&assignment) => self.values(&own, assignment),
                None => Ok(new_null_array(self.columns.field(index).data_type(), run.len())),
            };
            let columns = (0..self.columns.fields().len()).map(column).collect::<Result<_>>()?;
            batches.push(RecordBatch::try_new(Arc::clone(&self.columns), columns)?);
        }
        Ok(batches)
    }

    /// `rows` with their new values, and what becomes of each. Also counts the changed ones.
    fn apply(
        &self,
        layout: &PartLayout,
        rows: &RecordBatch,
        first_address: u64,
        changes: &RecordBatch,
    ) -> Result<(RecordBatch, Vec<Fate>, u64)> {
        // For each row, its action and its place among the changes.
        let mut wanted = vec![None; rows.num_rows()];
        let numbered =
            addresses(changes).values().iter().zip(actions(changes).values()).enumerate();
        for (change, (address, &action)) in numbered {
            let earlier =
                wanted[(address - first_address) as usize].replace((action as usize, change));
            ensure!(
                earlier.is_none() || matches!(self.actions[..], [Action::Delete]),
                "several source rows would change the same row; make the source's keys unique"
            );
        }

        let mut columns = rows.columns().to_vec();
        let mut fates = vec![Fate::Stays; rows.num_rows()];
        for (number, action) in self.actions.iter().enumerate() {
            let own = wanted.iter().map(|wanted| wanted.filter(|it| it.0 == number).map(|it| it.1));
            let own: Vec<Option<usize>> = own.collect();
            let is_own = BooleanArray::from_iter(own.iter().map(|change| Some(change.is_some())));
            let assignments = match action {
                _ if is_own.true_count() == 0 => continue,
                Action::Update(assignments) => assignments,
                _ => {
                    mark(&mut fates, &is_own, Fate::Goes);
                    continue;
                }
            };
            let picks =
                own.iter().enumerate().map(|(row, change)| change.map_or((0, row), |it| (1, it)));
            let picks: Vec<_> = picks.collect();
            for &assignment @ Assignment { column, .. } in assignments {
                let values = self.values(changes, assignment)?;
                let updated = if self.columns.field(column).dict_is_ordered() == Some(true) {
                    dictionary::gather_in_order(&columns[column], &values, &picks)?
                } else {
                    gather_rows(&[&columns[column], &values], &picks)?
                };
                if layout.keys.contains(&column) {
                    mark(&mut fates, &distinct(&columns[column], &updated)?, Fate::Moves);
                }
                if layout.scaled_together.contains(&column) {
                    mark(&mut fates, &is_own, Fate::Moves);
                }
                if let Some(position) = layout.scaled_by_row.iter().position(|&it| it == column) {
                    let scales = &mut columns[self.columns.fields().len() + position];
                    *scales = nullif(scales, &is_own)?;
                }
                columns[column] = updated;
            }
        }
        let count = wanted.iter().flatten().count() as u64;
        Ok((RecordBatch::try_new(Arc::clone(&layout.schema), columns)?, fates, count))
    }
}

fn mark(fates: &mut [Fate], rows: &BooleanArray, fate: Fate) {
    rows.values().set_indices().for_each(|row| fates[row] = fate);
}

/// The rows with one fate. A few long runs of them are passed on without a copy.
fn with_fate(rows: &RecordBatch, fates: &[Fate], fate: Fate) -> Result<Vec<RecordBatch>> {
    let mask = BooleanBuffer::collect_bool(fates.len(), |row| fates[row] == fate);
    let runs = mask.set_slices().count();
    if runs * MIN_RUN_ROWS > mask.count_set_bits() {
        return Ok(vec![filter_record_batch(rows, &mask.into())?]);
    }
    Ok(mask.set_slices().map(|(start, end)| rows.slice(start, end - start)).collect())
}

/// The edit of one file.
struct Rewrite<'a> {
    edit: &'a Edit,
    file: usize,
    first_address: u64,
    options: &'a WriteOptions,
    progress: &'a Progress,
}

impl Rewrite<'_> {
    /// Gives the number of rows that it changed.
    fn run(&self, changes: &mut Changes, transaction: &mut Transaction) -> Result<u64> {
        let Self { edit, progress, .. } = *self;
        let rows = edit.table.stored_rows(self.file, &edit.columns)?;
        let file = rows.file.clone();
        ensure!(
            edit.table.base.can_remove(&file),
            "{} is behind a symbolic link, or a part of another dataset; change it in its own directory",
            file.path
        );
        let layout = PartLayout::of(&rows)?;
        let place = rows.place()?;
        let mut options =
            WriteOptions { encodings: rows.encodings.clone(), ..self.options.clone() };
        let one_part = WriteOptions { max_file_size: u64::MAX, ..options.clone() };
        let mut output = Output::to_parts(&mut transaction.parts, one_part, progress);
        // Even without rows, it keeps that column in the table.
        output.needs_file = rows.has_rare_column;

        let mut moved = BatchSpool::new(&output.space);
        let mut address = self.first_address;
        let mut count = 0;
        let staying = rows.read(&self.options.budget)?.map(|batch| {
            let batch = batch?;
            let start = address;
            address += batch.num_rows() as u64;
            let Some(changes) = changes.take(start, address)? else { return Ok(vec![batch]) };
            let (batch, fates, changed) = edit.apply(&layout, &batch, start, &changes)?;
            count += changed;
            with_fate(&batch, &fates, Fate::Moves)?.iter().try_for_each(|rows| moved.push(rows))?;
            with_fate(&batch, &fates, Fate::Stays)
        });
        place.write(&mut output, staying.flatten_ok())?;
        transaction.rewrite(vec![file])?;

        let keeps_scales =
            |schema: &Schema, name: &str| !schema.index_of(name).is_ok_and(|it| edit.assigns(it));
        let kept = &mut options.encodings.kept_scales;
        kept.retain(|(name, kept)| {
            *kept == KeptScales::ByRow || keeps_scales(&layout.schema, name)
        });
        let mut output = Output::to_parts(&mut transaction.parts, options, progress);
        output.write_table(&layout.schema, moved.into_batches(Arc::clone(&layout.schema)))?;
        transaction.add()?;
        Ok(count)
    }
}
