//! The metadata view: one row for each entry of a KV section.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::{DataType, Field, Schema};

use super::fragment::{Dataset, Fragment, OpenFragment, Rows, View, Visit};
use crate::Result;
use crate::mapping::sections;
use crate::store::{Object, ReadOptions};
use crate::table::{Selection, TensorFile};

const COLUMNS: [&str; 4] = ["file", "key", "type", "value"];

pub(crate) fn dataset(name: &str, files: &[Arc<TensorFile>]) -> Dataset {
    let fields = COLUMNS.map(|name| Field::new(name, DataType::Utf8, false));
    Dataset {
        name: name.to_owned(),
        view: View::Metadata,
        revision: 0,
        unread_footers: None,
        indexes: None,
        schema: Schema::new(fields.to_vec()).into(),
        fragments: files.iter().map(|file| Box::new(Entries(Arc::clone(file))) as _).collect(),
    }
}

#[derive(Clone, Debug)]
struct Entries(Arc<TensorFile>);

impl Fragment for Entries {
    fn object(&self) -> &Arc<Object> {
        &self.0.object
    }

    fn zones(&self) -> Vec<Range<u64>> {
        std::iter::once(0..self.0.kv.len() as u64).collect()
    }

    fn is_seekable(&self) -> bool {
        true
    }

    fn row_bytes(&self, _: usize) -> usize {
        32
    }

    fn open(&self, _: &ReadOptions) -> Result<Box<dyn OpenFragment>> {
        Ok(Box::new(self.clone()))
    }
}

impl OpenFragment for Entries {
    fn visit(&self, rows: Range<u64>, _: &[usize], visit: Visit) -> Result<()> {
        visit(self, rows)
    }
}

impl Rows for Entries {
    fn read(&self, column: usize, rows: &Selection) -> Result<ArrayRef> {
        let text = |row: u64| {
            let (key, value) = &self.0.kv[row as usize];
            match COLUMNS[column] {
                "file" => self.0.object.location.to_string(),
                "key" => key.clone(),
                "type" => sections::kv_type(value),
                _ => sections::kv_text(value),
            }
        };
        Ok(Arc::new(StringArray::from_iter_values(rows.rows().map(text).collect::<Vec<_>>())))
    }
}
