//! Sorting more rows than fit in memory, when their keys do.
//!
//! The keys alone are sorted first, which gives each row its rank. The rows are then dealt out by
//! rank to spools that each fit in memory, and each spool is put in order as it is read back.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt64Array};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef, UInt64Type};
use arrow::row::{RowConverter, SortField};

use super::batch_spool::BatchSpool;
use super::version::StoredRows;
use crate::expr::kernels::floats::canonical_array;
use crate::mapping::values::gather_rows;
use crate::runtime::Budget;
use crate::store::SpoolSpace;
use crate::{Progress, Result};

const BUCKET_BYTES: usize = 64 << 20;

/// The place of each row in the order of `keys`. NULL comes last, and ties keep their order.
fn ranks(files: &[StoredRows], keys: &[usize], progress: &Progress) -> Result<Vec<u64>> {
    let ascending = SortOptions { descending: false, nulls_first: false };
    let field = |&key: &usize| {
        SortField::new_with_options(files[0].schema.field(key).data_type().clone(), ascending)
    };
    let converter = RowConverter::new(keys.iter().map(field).collect())?;
    let mut rows = converter.empty_rows(0, 0);
    for file in files {
        for batch in file.read_columns(keys, &Budget::default())? {
            progress.check()?;
            let columns: Vec<_> =
                batch?.columns().iter().map(canonical_array).collect::<Result<_, _>>()?;
            converter.append(&mut rows, &columns)?;
        }
    }
    let mut order = Vec::from_iter(0..rows.num_rows());
    order.sort_by_key(|&row| rows.row(row));
    let mut ranks = vec![0; order.len()];
    order.into_iter().zip(0..).for_each(|(row, rank)| ranks[row] = rank);
    Ok(ranks)
}

/// The rows of `files`, which have one schema, in the order of `keys`.
pub(super) fn sorted(
    files: Vec<StoredRows>,
    keys: &[usize],
    row_bytes: usize,
    space: &Arc<SpoolSpace>,
    progress: &Progress,
) -> Result<impl Iterator<Item = Result<RecordBatch>> + use<>> {
    let ranks = ranks(&files, keys, progress)?;
    let bucket_rows = (BUCKET_BYTES / row_bytes.max(1)).max(1) as u64;
    let count = (ranks.len() as u64).div_ceil(bucket_rows);
    let mut buckets: Vec<_> = (0..count).map(|_| BatchSpool::new(space)).collect();
    let rank = Arc::new(Field::new("hry.rank", DataType::UInt64, false));
    let ranked: SchemaRef = Schema::new([&files[0].schema.fields()[..], &[rank]].concat()).into();

    let mut rest = &ranks[..];
    for file in files {
        for batch in file.read(&Budget::default())? {
            progress.check()?;
            let batch = batch?;
            let own = rest.split_off(..batch.num_rows()).unwrap_or_default();
            let own_ranks: ArrayRef = Arc::new(UInt64Array::from(own.to_vec()));
            let batch = RecordBatch::try_new(
                Arc::clone(&ranked),
                [batch.columns(), &[own_ranks]].concat(),
            )?;
            let bucket_of = |row: &u64| (own[*row as usize] / bucket_rows) as usize;
            let mut rows = Vec::from_iter(0..own.len() as u64);
            rows.sort_by_key(bucket_of);
            for share in rows.chunk_by(|a, b| bucket_of(a) == bucket_of(b)) {
                let taken = gathered(
                    std::slice::from_ref(&batch),
                    &Vec::from_iter(share.iter().map(|&row| (0, row as usize))),
                )?;
                buckets[bucket_of(&share[0])].push(&taken)?;
            }
        }
    }
    Ok(buckets.into_iter().map(move |bucket| in_order(bucket, &ranked, bucket_rows)))
}

/// The rows of a bucket by their ranks, which are still its last column.
fn in_order(bucket: BatchSpool, schema: &SchemaRef, bucket_rows: u64) -> Result<RecordBatch> {
    let batches: Vec<_> = bucket.into_batches(Arc::clone(schema)).collect::<Result<_>>()?;
    let mut places = vec![(0, 0); batches.iter().map(RecordBatch::num_rows).sum()];
    for (index, batch) in batches.iter().enumerate() {
        let ranks = batch.column(batch.num_columns() - 1).as_primitive::<UInt64Type>();
        for (row, rank) in ranks.values().iter().enumerate() {
            places[(rank % bucket_rows) as usize] = (index, row);
        }
    }
    gathered(&batches, &places)
}

fn gathered(batches: &[RecordBatch], places: &[(usize, usize)]) -> Result<RecordBatch> {
    let column = |index: usize| {
        gather_rows(&Vec::from_iter(batches.iter().map(|batch| &**batch.column(index))), places)
    };
    let columns = (0..batches[0].num_columns()).map(column).collect::<Result<_>>()?;
    Ok(RecordBatch::try_new(batches[0].schema(), columns)?)
}
