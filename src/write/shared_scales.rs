//! `INSERT OVERWRITE` of a table from itself, where all rows of a part share their scales.
//!
//! Scales that are a row's own come out the same when they are chosen again. Shared ones depend on
//! the other rows of the part, so rows that are only kept would be rounded a second time. Instead,
//! each run of rows that an old part's scales hold exactly becomes a part with those scales.

use arrow::array::{Array, RecordBatch};
use arrow::datatypes::SchemaRef;
use hry_core::Shape;
use hry_core::encode::{Encoder, Encoding, Scheme};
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

pub(super) fn shares_scales(encoding: Encoding) -> bool {
    let Encoding::Quantize(spec) = encoding else { return false };
    spec.scheme == Scheme::PerTensor || (spec.scheme == Scheme::PerChannel && spec.axis > Some(0))
}

/// One column of an old part.
#[derive(PartialEq)]
struct ScaledColumn {
    name: String,
    encoding: Encoding,
    scales: KeptScales,
}

impl ScaledColumn {
    /// How many of the first rows get their own values back under these scales.
    fn exact_rows(&self, batch: &RecordBatch) -> Option<usize> {
        let KeptScales::Shared(scales) = &self.scales else { return None };
        let (position, field) = batch.schema_ref().column_with_name(&self.name)?;
        let rows = TensorRows::new(field, batch.column(position)).ok()?;
        let present: Vec<_> = (0..rows.len()).filter(|&row| rows.compact_len(row) > 0).collect();
        if rows.null_count() == rows.len() {
            return Some(rows.len());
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
        let row_of = |element: usize| present[element / (given.len() / present.len())];
        let differs = |&element: &usize| {
            given[element] != stored[element]
                && values.is_valid(element)
                && rows.is_valid(row_of(element))
        };
        Some((0..given.len()).find(differs).map_or(rows.len(), row_of))
    }
}

pub(super) struct SharedScales {
    parts: Vec<Vec<ScaledColumn>>,
    max_runs: usize,
}

impl SharedScales {
    pub fn of(table: &TableVersion) -> Result<Self> {
        let mut parts = Vec::new();
        for file in 0..table.dataset.fragments.len() {
            let stored = table.stored_rows(file, &table.dataset.schema)?;
            let mut columns = Vec::new();
            for (name, scales) in stored.encodings.kept_scales.clone() {
                let encoding = stored.encodings.of_column(stored.schema.field_with_name(&name)?)?;
                if let (Some((encoding, _)), KeptScales::Shared(_)) = (encoding, &scales) {
                    columns.push(ScaledColumn { name, encoding, scales });
                }
            }
            if !columns.is_empty() && !parts.contains(&columns) {
                parts.push(columns);
            }
        }
        Ok(Self { parts, max_runs: MAX_RUNS_PER_PART * table.dataset.fragments.len() })
    }

    fn exact_rows(&self, part: usize, batch: &RecordBatch) -> usize {
        let counts = self.parts[part].iter().map(|column| column.exact_rows(batch).unwrap_or(0));
        counts.min().unwrap_or(0)
    }

    /// Cuts a batch into runs, each with the old part whose scales hold it, if any do.
    fn runs(&self, mut batch: RecordBatch) -> Result<Vec<(Option<usize>, RecordBatch)>> {
        let mut runs = Vec::new();
        while batch.num_rows() > 0 {
            let candidates =
                (0..self.parts.len()).filter(|&part| self.exact_rows(part, &batch.slice(0, 1)) > 0);
            let best = candidates.rev().map(|part| (part, self.exact_rows(part, &batch)));
            let best = best.max_by_key(|(_, rows)| *rows).filter(|(_, rows)| *rows > 0);
            let rows = best.map_or(batch.num_rows(), |(_, rows)| rows);
            runs.push((best.map(|(part, _)| part), batch.slice(0, rows)));
            self.check_runs(runs.len())?;
            batch = batch.slice(rows, batch.num_rows() - rows);
        }
        Ok(runs)
    }

    fn check_runs(&self, count: usize) -> Result<()> {
        ensure!(
            count <= self.max_runs,
            "its parts have different scales for all their rows, so mixing the rows would quantize them again; keep their order, or COPY them to a new directory"
        );
        Ok(())
    }

    /// `usual` with the scales of an old part.
    fn encodings(&self, part: Option<usize>, usual: &Encodings) -> Encodings {
        let mut encodings = usual.clone();
        for ScaledColumn { name, encoding, scales } in
            part.into_iter().flat_map(|it| &self.parts[it])
        {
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
        for columns in &mut self.parts {
            columns.retain(|column| schema.index_of(&column.name).is_ok());
        }
        let usual = output.options.encodings.clone();
        let mut runs = batches.map(|batch| self.runs(batch?)).flatten_ok().peekable();
        let mut rows = 0;
        for count in 1.. {
            self.check_runs(count)?;
            let part = runs.peek().and_then(|run| run.as_ref().ok()?.0);
            let run = runs.peeking_take_while(|run| run.as_ref().map_or(true, |run| run.0 == part));
            output.options.encodings = self.encodings(part, &usual);
            rows += output.write_table(schema, run.map_ok(|(_, batch)| batch))?;
            if runs.peek().is_none() {
                break;
            }
        }
        Ok(rows)
    }
}
