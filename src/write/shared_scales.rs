//! `INSERT OVERWRITE` of a table from itself, where all rows of a part share their scales.
//!
//! Scales that are a row's own come out the same when they are chosen again. Shared ones depend on
//! the other rows of the part, so rows that are only kept would be rounded a second time. Instead,
//! each run of rows that an old part's scales hold exactly becomes a part with those scales.

use std::cell::OnceCell;

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use hry_core::Shape;
use hry_core::encode::{Encoder, Encoding};
use indexmap::IndexMap;
use itertools::Itertools;

use super::output::Output;
use super::version::TableVersion;
use crate::error::ensure;
use crate::mapping::rows::TensorRows;
use crate::mapping::values::Numbers;
use crate::table::KeptScales;
use crate::{Encodings, Result};

/// With more runs than this for each old part, the query has shuffled the rows of different parts.
const MAX_RUNS_PER_PART: usize = 16;

/// What some scales make of a row.
#[derive(Clone, Copy, PartialEq)]
enum Fit {
    /// It is NULL or all zeros, which any scales hold.
    Any,
    Exact,
    Rounded,
}

/// The scales of one column of an old part.
#[derive(PartialEq)]
struct OldScales {
    encoding: Encoding,
    scales: KeptScales,
}

impl OldScales {
    /// Gives `None` if the column no longer suits them.
    fn fits(&self, name: &str, batch: &RecordBatch) -> Option<Vec<Fit>> {
        let KeptScales::Shared(scales) = &self.scales else { return None };
        let (position, field) = batch.schema_ref().column_with_name(name)?;
        let rows = TensorRows::new(field, batch.column(position)).ok()?;
        let present: Vec<_> = (0..rows.len()).filter(|&row| rows.compact_len(row) > 0).collect();
        let mut fits = vec![Fit::Any; rows.len()];
        if rows.null_count() == rows.len() || present.is_empty() {
            return Some(fits);
        }
        let row_shape = rows.common_shape().ok()?;
        let shape = [&[present.len()], row_shape].concat().into_iter().map(|size| size as u64);
        let mut encoder =
            Encoder::new(self.encoding, Shape::new(shape.collect::<Vec<_>>()).ok()?).ok()?;
        encoder.keep(scales.iter().copied().map(Some).collect()).ok()?;

        let values = rows.compact_values().ok()?;
        let numbers = Numbers::of(&values).ok()?;
        let given = numbers.values().to_f64();
        let stored = encoder.encode(0, numbers.values()).ok()?.stored.values().to_f64();
        let length = given.len() / present.len();
        for (place, &row) in present.iter().enumerate().filter(|(_, row)| rows.is_valid(**row)) {
            let elements = (place * length..(place + 1) * length).filter(|&it| values.is_valid(it));
            if elements.clone().any(|element| given[element] != stored[element]) {
                fits[row] = Fit::Rounded;
            } else if elements.clone().any(|element| given[element] != 0.0) {
                fits[row] = Fit::Exact;
            }
        }
        Some(fits)
    }
}

/// For each row, the one of `old` that holds it, if any does. It stays `current` while that does.
fn choices(
    name: &str,
    old: &[OldScales],
    batch: &RecordBatch,
    mut current: Option<usize>,
) -> Vec<Option<usize>> {
    let rows = batch.num_rows();
    let all_fits = vec![OnceCell::new(); old.len()];
    let fit = |part: usize, row: usize| {
        let fits = all_fits[part].get_or_init(|| old[part].fits(name, batch));
        fits.as_ref().map_or(Fit::Rounded, |fits| fits[row])
    };
    let mut choices = Vec::with_capacity(rows);
    for row in 0..rows {
        if current.is_none_or(|part| fit(part, row) == Fit::Rounded) {
            // Where one old part ends, its next row alone rules out nearly all others.
            let may_hold = |part: usize| {
                current.is_none()
                    || old[part].fits(name, &batch.slice(row, 1)) == Some(vec![Fit::Exact])
            };
            let streak =
                |&part: &usize| (row..rows).take_while(|&it| fit(part, it) != Fit::Rounded).count();
            let holders = (0..old.len()).filter(|&it| may_hold(it) && fit(it, row) == Fit::Exact);
            current = holders.rev().max_by_key(streak);
        }
        choices.push(current);
    }
    choices
}

/// For each column, which of its old scales some rows get.
type Choice = Vec<Option<usize>>;

pub(super) struct SharedScales {
    columns: IndexMap<String, Vec<OldScales>>,
    max_runs: usize,
}

impl SharedScales {
    pub fn of(table: &TableVersion) -> Result<Self> {
        let mut columns = IndexMap::<String, Vec<OldScales>>::new();
        for file in 0..table.dataset.fragments.len() {
            let stored = table.stored_rows(file, &table.dataset.schema)?;
            for (name, scales) in stored.encodings.kept_scales.clone() {
                let encoding = stored.encodings.of_column(stored.schema.field_with_name(&name)?)?;
                if let (Some((encoding, _)), KeptScales::Shared(_)) = (encoding, &scales) {
                    let old = OldScales { encoding, scales };
                    let known = columns.entry(name).or_default();
                    if !known.contains(&old) {
                        known.push(old);
                    }
                }
            }
        }
        Ok(Self { columns, max_runs: MAX_RUNS_PER_PART * table.dataset.fragments.len().max(1) })
    }

    /// Cuts a batch into runs of one choice. `last` is that of the row before.
    fn runs(&self, batch: &RecordBatch, last: &mut Choice) -> Vec<(Choice, RecordBatch)> {
        let columns = self.columns.iter().zip(&*last);
        let by_column: Vec<_> =
            columns.map(|((name, old), &last)| choices(name, old, batch, last)).collect();
        let is_alike = |&a: &usize, &b: &usize| by_column.iter().all(|rows| rows[a] == rows[b]);
        let mut runs = Vec::new();
        for run in Vec::from_iter(0..batch.num_rows()).chunk_by(is_alike) {
            *last = by_column.iter().map(|rows| rows[run[0]]).collect();
            runs.push((last.clone(), batch.slice(run[0], run.len())));
        }
        runs
    }

    /// `usual` with the chosen scales.
    fn encodings(&self, choice: &Choice, usual: &Encodings) -> Encodings {
        let mut encodings = usual.clone();
        for ((name, old), part) in self.columns.iter().zip(choice) {
            let Some(OldScales { encoding, scales }) = part.map(|it| &old[it]) else { continue };
            let pattern = glob::Pattern::escape(name);
            encodings.rules.retain(|(known, _)| known != name && *known != pattern);
            encodings.push(pattern, *encoding);
            encodings.kept_scales.push((name.clone(), scales.clone()));
        }
        encodings
    }

    /// [`Output::write_table`], without rounding the old rows again.
    pub fn write_table(
        mut self,
        output: &mut Output,
        schema: &SchemaRef,
        batches: impl Iterator<Item = Result<RecordBatch>>,
    ) -> Result<u64> {
        self.columns.retain(|name, _| schema.index_of(name).is_ok());
        let usual = output.options.encodings.clone();
        let mut last = vec![None; self.columns.len()];
        let mut runs = batches.map_ok(|batch| self.runs(&batch, &mut last)).flatten_ok().peekable();
        let mut rows = 0;
        for count in 1.. {
            ensure!(
                count <= self.max_runs,
                "all rows of each of its parts share their scales, so mixing them with other rows would quantize them again; keep their order, use UPDATE, or COPY them to a new directory"
            );
            let first = runs.peek().and_then(|run| run.as_ref().ok());
            let choice = first.map(|run| run.0.clone()).unwrap_or_default();
            let run = runs.peeking_take_while(|run| run.as_ref().map_or(true, |it| it.0 == choice));
            output.options.encodings = self.encodings(&choice, &usual);
            rows += output.write_table(schema, run.map_ok(|(_, batch)| batch))?;
            if runs.peek().is_none() {
                break;
            }
        }
        Ok(rows)
    }
}
