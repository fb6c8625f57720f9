//! Hive partitions. Rows wait in one spool for each partition, and partitions are then written in
//! turn, so memory and open files do not grow with their number.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;
use arrow::datatypes::SchemaRef;
use arrow::row::{RowConverter, SortField};
use indexmap::IndexMap;

use super::batch_spool::BatchSpool;
use crate::Result;
use crate::dataset::hive;
use crate::error::{Context, invalid};
use crate::mapping::size::batch_bytes;
use crate::store::SpoolSpace;

/// Rows are gathered to this size before they are dealt out, so that shares are not tiny.
const GATHERED_BYTES: usize = 32 << 20;

struct Partition {
    directory: String,
    /// The gathered rows that are this partition's, by batch and row.
    rows: Vec<(usize, usize)>,
    spool: BatchSpool,
}

impl Partition {
    fn take(&mut self, gathered: &[&RecordBatch]) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        self.spool.push(&interleave_record_batch(gathered, &std::mem::take(&mut self.rows))?)
    }
}

/// The columns of a part, and the directory and the rows of each partition. With `has_typed_keys`,
/// the parts record the types of the keys in `names`.
pub(super) fn split(
    schema: &SchemaRef,
    names: &[String],
    has_typed_keys: bool,
    batches: impl Iterator<Item = Result<RecordBatch>>,
    space: &Arc<SpoolSpace>,
) -> Result<(SchemaRef, Vec<(String, BatchSpool)>)> {
    let key = |name: &String| {
        schema.index_of(name).map_err(|_| invalid!("there is no column `{name}` to partition by"))
    };
    let keys = names.iter().map(key).collect::<Result<Vec<_>>>()?;
    let others: Vec<_> =
        (0..schema.fields().len()).filter(|column| !keys.contains(column)).collect();
    let mut part_schema = hive::part_schema(schema, &keys)?;
    if !has_typed_keys {
        part_schema.metadata = hive::without_keys(&part_schema.metadata);
    }
    let part_schema = Arc::new(part_schema);
    let bare = Arc::new(arrow::datatypes::Schema::new(part_schema.fields().clone()));
    let converter = RowConverter::new(
        keys.iter().map(|&key| SortField::new(schema.field(key).data_type().clone())).collect(),
    )?;

    let (mut partitions, mut gathered, mut bytes) =
        (IndexMap::<Box<[u8]>, Partition>::new(), Vec::new(), 0);
    let mut batches = batches.peekable();
    while let Some(batch) = batches.next().transpose()? {
        for (row, key) in
            converter.convert_columns(batch.project(&keys)?.columns())?.iter().enumerate()
        {
            if !partitions.contains_key(key.as_ref()) {
                let name = |&key: &usize| {
                    hive::directory(schema.field(key), &batch.column(key).slice(row, 1))
                        .in_column(schema.field(key).name())
                };
                let (directory, spool) =
                    (keys.iter().map(name).collect::<Result<_>>()?, BatchSpool::new(space));
                partitions
                    .insert(key.as_ref().into(), Partition { directory, rows: Vec::new(), spool });
            }
            partitions[key.as_ref()].rows.push((gathered.len(), row));
        }
        bytes += batch_bytes(&batch) + 16 * batch.num_rows();
        gathered.push(RecordBatch::try_new(
            Arc::clone(&bare),
            batch.project(&others)?.columns().to_vec(),
        )?);
        if bytes >= GATHERED_BYTES || batches.peek().is_none() {
            let all: Vec<_> = gathered.iter().collect();
            partitions.values_mut().try_for_each(|partition| partition.take(&all))?;
            (gathered, bytes) = (Vec::new(), 0);
        }
    }
    Ok((part_schema, partitions.into_values().map(|one| (one.directory, one.spool)).collect()))
}
