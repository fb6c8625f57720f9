//! Checking everything that a file says against what it holds.

use std::collections::HashSet;
use std::sync::Arc;

use hry_core::descriptor::{Statistic, TensorDescriptor};
use hry_core::kernels::Summary;
use hry_core::values::{has_bytewise_size, value_form};

use super::reader::is_plain;
use super::{BATCH_BYTES, Selection, Table, TableReader, TensorFile, TensorReader};
use crate::error::{Context, ensure};
use crate::runtime::pipeline::map_in_order;
use crate::runtime::workers::cores;
use crate::store::{ReadOptions, Verification};
use crate::{Error, Progress, Result};

/// Declared means and deviations may have been summed in `float32`.
const TOLERANCE: f64 = 1e-4;

/// Checks structure, checksums, invariants and declared statistics, and returns any warnings.
pub(crate) fn verify(file: &Arc<TensorFile>, progress: &Progress) -> Result<Vec<String>> {
    let options = ReadOptions { checksums: Verification::Again, ..ReadOptions::default() };
    let reader = Arc::new(TensorReader::open(file, &options)?);
    let mut warnings = Vec::new();
    if file.has_own_manifest() {
        check_copies(&reader)?;
    } else if file.table_manifest().is_some() {
        warnings
            .push("another program saved it again, so it has no checksums or zone maps".to_owned());
    }
    let table = file.table_manifest().map(|_| Table::new(file, &[]).map(Arc::new)).transpose()?;
    let nullable =
        table.iter().flat_map(|table| &table.columns).filter(|column| column.has_nulls());
    let has_fillers: HashSet<String> =
        nullable.flat_map(|column| column.tensors()).map(String::from).collect();
    file.describe_all(&reader.source)?;
    progress.expect(file.roots().map(|tensor| file.footprint(tensor)).sum());
    let progress = progress.clone();
    let found = map_in_order((0..file.len()).collect(), cores(), move |&tensor| {
        let name = reader.file.name(tensor);
        let warning = check_tensor(&reader, tensor, has_fillers.contains(name)).in_tensor(name)?;
        progress.advance(reader.descriptor(tensor)?.byte_size())?;
        Ok(warning.map(|warning| format!("tensor `{name}`: {warning}")))
    })?;
    warnings.extend(found.into_iter().flatten());
    if let Some(table) = table {
        check_columns(&table)?;
    }
    Ok(warnings)
}

fn check_copies(reader: &TensorReader) -> Result<()> {
    let file = &reader.file;

    for (tensor, entry) in file.index.iter().enumerate() {
        let same = *reader.source.read_one(entry.descriptor.clone())?
            == *reader.descriptor(tensor)?.encode()?;
        ensure!(
            same,
            "the descriptor of tensor `{}` differs from its copy in the manifest",
            entry.name
        );
    }
    Ok(())
}

fn check_tensor(reader: &TensorReader, tensor: usize, has_fillers: bool) -> Result<Option<String>> {
    let descriptor = reader.descriptor(tensor)?;
    let unchecked = |cause: &dyn std::fmt::Display| {
        (0..descriptor.buffers().len())
            .try_for_each(|buffer| reader.copy_buffer(tensor, buffer, &mut std::io::sink()))?;
        let is_head = descriptor.layout().composition().is_some();
        Ok((!is_head).then(|| format!("its values were not checked: {cause}")))
    };
    let value_type = match value_form(descriptor) {
        Ok((value_type, _)) => value_type,
        Err(cause) => return unchecked(&cause),
    };
    if !is_plain(descriptor) {
        match reader.decoder(tensor) {
            Err(error)
                if matches!(error.root(), Error::Format(hry_core::Error::Unsupported(_))) =>
            {
                return unchecked(error.root());
            }
            decoder => decoder?.check_codes()?,
        }
    }
    let summary = reader.summarize(tensor)?;
    check_statistics(descriptor, &summary, value_type, has_fillers)?;
    Ok(has_bytewise_size(descriptor)
        .then(|| "it has one byte for each boolean, not one bit".to_owned()))
}

fn check_statistics(
    descriptor: &TensorDescriptor,
    summary: &Summary,
    value_type: hry_core::values::ValueType,
    has_fillers: bool,
) -> Result<()> {
    // The specification does not say what the statistics of complex numbers are.
    let Some(declared) =
        descriptor.statistics().filter(|_| !descriptor.element_type().is_complex())
    else {
        return Ok(());
    };
    let actual = summary.statistics(value_type);
    let slack = TOLERANCE * (actual.value_mean.abs() + actual.value_stddev);
    for ((name, declared, is_declared), (_, actual, is_known)) in
        declared.fields().into_iter().zip(actual.fields())
    {
        let agrees = match (declared, actual) {
            _ if !is_declared || !is_known => true,
            // A sparse layout may count the zeros that it stores.
            (Statistic::Count(count), _) if descriptor.layout().nnz() == Some(count) => true,
            (Statistic::Real(_), _)
                if has_fillers
                    || (name == "sparsity_ratio" && descriptor.layout().nnz().is_some()) =>
            {
                true
            }
            (Statistic::Real(declared), Statistic::Real(actual)) => {
                let slack = if matches!(name, "value_mean" | "value_stddev") {
                    slack
                } else {
                    1e-6 * actual.abs()
                };
                declared == actual || (declared - actual).abs() <= slack
            }
            _ => declared == actual,
        };
        let [declared, actual] = [declared, actual].map(|value| serde_json::json!(value));
        ensure!(agrees, "its statistics declare {name} = {declared}, but the data has {actual}");
    }
    Ok(())
}

/// Reads every column with companions, which checks offsets, codes and UTF-8.
fn check_columns(table: &Arc<Table>) -> Result<()> {
    let reader = TableReader::open(table, &ReadOptions::default())?;
    for column in (0..table.columns.len()).filter(|&column| !table.is_one_tensor(column)) {
        let step = (BATCH_BYTES / table.row_bytes(column).max(1)).max(1);
        for start in (0..table.rows).step_by(step) {
            Selection::all(start..table.rows.min(start + step as u64))
                .in_pieces(&mut |rows| reader.read(column, &rows).map(drop))?;
        }
    }
    Ok(())
}
