//! Refusing a row of lists that would expand far beyond its file.
//!
//! A few bytes of levels can stand for billions of items, and a NULL item of a fixed-size type is
//! padded to its full size. Only a chunk that could hold such a row has its levels added up.

use arrow::datatypes::{DataType, Field};
use parquet::basic::Encoding;
use parquet::column::page::Page;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::schema::types::ColumnDescriptor;

use super::runs::{self, Run};
use super::sections::value_bytes;
use super::sections::{Sections, level_bits};
use crate::Result;
use crate::error::ensure;
use crate::formats::claims::null_bytes;
use crate::mapping::tensor_type::list_child;
use crate::table::max_row_bytes;

/// What an item is padded to, by its definition level.
pub(super) type Padding = Vec<u64>;

/// The padding of each leaf of a column.
pub(super) fn paddings(column: &Field) -> Vec<Padding> {
    let mut leaves = Vec::new();
    add_paddings(column, Vec::new(), None, &mut leaves);
    leaves
}

/// From `item_level` on, a level means that the nearest list of varying size has an item.
fn add_paddings(
    field: &Field,
    mut padding: Padding,
    mut item_level: Option<usize>,
    leaves: &mut Vec<Padding>,
) {
    if field.is_nullable() {
        padding.push(0);
    }
    let data_type = field.data_type();
    if let DataType::Struct(fields) = data_type {
        for field in fields {
            add_paddings(field, padding.clone(), item_level, leaves);
        }
        return;
    }
    let item = match data_type {
        DataType::Map(entries, _) => Some(entries),
        other => list_child(other),
    };
    let Some(item) = item else { return leaves.push(padding) };
    if !matches!(data_type, DataType::FixedSizeList(..)) {
        item_level = Some(padding.len() + 1);
    } else if let Some(item_level) = item_level {
        for bytes in &mut padding[item_level..] {
            *bytes = null_bytes(data_type).max(*bytes);
        }
    }
    // The level of an empty list.
    padding.push(0);
    add_paddings(item, padding, item_level, leaves);
}

pub(super) struct RowLimit {
    padding: Padding,
    file_size: u64,
    /// Of the last row so far, which may continue on the next page.
    row_bytes: u64,
}

impl RowLimit {
    /// Gives `None` if no row of the chunk can be past the limit.
    pub fn new(chunk: &ColumnChunkMetaData, padding: Padding, file_size: u64) -> Option<Self> {
        let leaf = chunk.column_descr();
        let largest_item = padding.iter().copied().fold(value_bytes(leaf), u64::max);
        let chunk_bytes = largest_item.saturating_mul(chunk.num_values() as u64);
        let is_needed = leaf.max_rep_level() > 0 && chunk_bytes > max_row_bytes(file_size);
        is_needed.then_some(Self { padding, file_size, row_bytes: 0 })
    }

    pub fn check(&mut self, page: &Page, leaf: &ColumnDescriptor) -> Result<()> {
        if let Page::DataPage { rep_level_encoding, def_level_encoding, .. } = *page
            && [rep_level_encoding, def_level_encoding] != [Encoding::RLE; 2]
        {
            // The old encoding has no runs, so its levels take room in the file.
            return Ok(());
        }
        let sections = Sections::of(page, leaf)?;
        let count = page.num_values() as usize;
        let repetitions = level_runs(sections.repetitions, leaf.max_rep_level(), count)?;
        let definitions = level_runs(sections.definitions, leaf.max_def_level(), count)?;
        let mut repetitions = repetitions.into_iter().peekable();
        let mut definitions = definitions.into_iter().peekable();
        while let Some(repetition) = repetitions.peek_mut()
            && let Some(definition) = definitions.peek_mut()
        {
            let items = repetition.count.min(definition.count);
            let padding = self.padding.get(definition.level as usize).copied().unwrap_or(0);
            let item_bytes = padding.max(value_bytes(leaf));
            self.row_bytes = match repetition.level {
                0 => item_bytes,
                _ => self.row_bytes.saturating_add(item_bytes.saturating_mul(items.into())),
            };
            check_row(self.row_bytes, self.file_size)?;
            repetition.count -= items;
            definition.count -= items;
            repetitions.next_if(|run| run.count == 0);
            definitions.next_if(|run| run.count == 0);
        }
        Ok(())
    }
}

pub(super) fn check_row(bytes: u64, file_size: u64) -> Result<()> {
    ensure!(
        bytes <= max_row_bytes(file_size),
        "a row would take {bytes} bytes or more, past the limit for a file of {file_size}"
    );
    Ok(())
}

struct LevelRun {
    level: u32,
    count: u32,
}

fn level_runs(bytes: &[u8], max_level: i16, count: usize) -> Result<Vec<LevelRun>> {
    let mut found = Vec::new();
    runs::decode(bytes, level_bits(max_level), count, |run| match run {
        Run::Repeated(_, 0) => {}
        Run::Repeated(level, count) => found.push(LevelRun { level, count: count as u32 }),
        Run::Literal(levels) => found.extend(
            levels
                .chunk_by(|a, b| a == b)
                .map(|same| LevelRun { level: same[0], count: same.len() as u32 }),
        ),
    })?;
    Ok(found)
}
