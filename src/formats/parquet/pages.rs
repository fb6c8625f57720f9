//! The decompressed pages of one column chunk, whose counts are checked before they are decoded.

use std::sync::Arc;

use parquet::basic::{Encoding, Type};
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use super::chunks::Chunks;
use super::deltas::Deltas;
use super::row_limit::RowLimit;
use super::sections::{Sections, truncated, value_bytes};
use super::stored_pages::StoredPages;
use crate::Result;
use crate::error::ensure;
use crate::table::max_row_bytes;

pub(super) struct Pages {
    reader: SerializedPageReader<StoredPages>,
    leaf: ColumnDescPtr,
    file_size: u64,
    /// Of the values that the footer counts.
    values_left: u64,
    row_limit: Option<RowLimit>,
    /// A page that has been read and checked, but not handed out.
    held: Option<Page>,
    /// The most that a string of the pages so far takes from the one before it.
    longest_prefix: u64,
}

impl Pages {
    pub fn new(
        chunks: &Chunks,
        chunk: &ColumnChunkMetaData,
        row_limit: Option<RowLimit>,
    ) -> Result<Self> {
        let stored = Arc::new(StoredPages::new(chunks, chunk));
        Ok(Self {
            // The count of rows matters only with a page index.
            reader: SerializedPageReader::new(stored, chunk, 0, None)?,
            leaf: chunk.column_descr_ptr(),
            file_size: chunks.file_size(),
            values_left: chunk.num_values().max(0) as u64,
            row_limit,
            held: None,
            longest_prefix: 0,
        })
    }

    pub fn next_page(&mut self) -> Result<Option<Page>> {
        if self.held.is_some() {
            return Ok(self.held.take());
        }
        let Some(page) = self.reader.get_next_page()? else { return Ok(None) };
        if page.is_dictionary_page() {
            self.check_dictionary(&page)?;
        } else {
            self.check_data(&page)?;
        }
        Ok(Some(page))
    }

    /// The length of the longest string in the dictionary, or 0. No page may have been taken yet.
    pub fn longest_entry(&mut self) -> Result<u64> {
        if self.leaf.physical_type() != Type::BYTE_ARRAY {
            return Ok(0);
        }
        self.held = self.next_page()?;
        let Some(Page::DictionaryPage { buf, .. }) = &self.held else { return Ok(0) };
        let mut entries = &buf[..];
        let mut longest = 0;
        while let Some((length, rest)) = entries.split_first_chunk() {
            let length = u32::from_le_bytes(*length);
            longest = longest.max(length);
            entries = rest.get(length as usize..).unwrap_or_default();
        }
        Ok(longest.into())
    }

    /// Reads all pages, to find the most that any string takes from the one before it.
    pub fn longest_prefix(mut self) -> Result<u64> {
        while self.next_page()?.is_some() {}
        Ok(self.longest_prefix)
    }

    fn check_dictionary(&self, page: &Page) -> Result<()> {
        let entry_bits = match self.leaf.physical_type() {
            Type::BOOLEAN => 1,
            Type::BYTE_ARRAY => 32,
            _ => 8 * value_bytes(&self.leaf),
        };
        let entries = u64::from(page.num_values());
        let bytes = page.buffer().len() as u64;
        ensure!(
            entries.saturating_mul(entry_bits) <= 8 * bytes,
            "a damaged Parquet dictionary of {bytes} bytes claims {entries} entries"
        );
        Ok(())
    }

    fn check_data(&mut self, page: &Page) -> Result<()> {
        let count = u64::from(page.num_values());
        ensure!(
            count <= self.values_left,
            "a damaged Parquet page claims {count} values, where its column has {} left",
            self.values_left
        );
        self.values_left -= count;
        if let Some(row_limit) = &mut self.row_limit {
            row_limit.check(page, &self.leaf)?;
        }
        // The lengths of a page's strings are decoded at once, to 4 bytes each.
        let max_lengths = count.min(max_row_bytes(self.file_size) / 4);
        let series = match page.encoding() {
            Encoding::DELTA_LENGTH_BYTE_ARRAY => 1,
            // Those of the prefixes, then those of the rest.
            Encoding::DELTA_BYTE_ARRAY => 2,
            _ => return Ok(()),
        };
        let mut values = Sections::of(page, &self.leaf)?.values;
        for index in 0..series {
            let Some(deltas) = Deltas::read(&mut values) else { break };
            ensure!(
                deltas.count <= max_lengths,
                "a damaged Parquet page of {} bytes claims {} strings",
                page.buffer().len(),
                deltas.count
            );
            let largest = deltas.largest(&mut values).ok_or_else(truncated)?;
            if series == 2 && index == 0 {
                self.longest_prefix = self.longest_prefix.max(largest);
            }
        }
        Ok(())
    }
}

impl Iterator for Pages {
    type Item = Result<Page, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}

impl PageReader for Pages {
    fn get_next_page(&mut self) -> Result<Option<Page>, ParquetError> {
        Ok(self.next_page()?)
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>, ParquetError> {
        let Some(page) = &self.held else { return self.reader.peek_next_page() };
        let is_dict = page.is_dictionary_page();
        let num_levels = (!is_dict).then_some(page.num_values() as usize);
        Ok(Some(PageMetadata { num_rows: None, num_levels, is_dict }))
    }

    fn skip_next_page(&mut self) -> Result<(), ParquetError> {
        self.get_next_page().map(drop)
    }

    fn at_record_boundary(&mut self) -> Result<bool, ParquetError> {
        self.reader.at_record_boundary()
    }
}
