//! Writing an Arrow IPC file.
//!
//! IPC writes buffers as they are in memory, which may still hold what a query has removed: values
//! under NULLs, the unused bytes of string views, and unused entries of dictionaries. Each batch is
//! therefore copied without those. A file cannot replace a dictionary, so each grows as batches come.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, RecordBatchOptions, make_array};
use arrow::datatypes::{DataType, SchemaRef};
use arrow::ipc::writer::{DictionaryHandling, FileWriter, IpcWriteOptions};

use super::{BatchWriter, dictionary};
use crate::Result;
use crate::error::{Context, invalid};
use crate::mapping::values::{cast, copy_of_valid};
use crate::store::{StagedFile, StagedWriter};
use crate::table::Saving;

pub(super) struct IpcWriter {
    writer: FileWriter<StagedWriter>,
    schema: SchemaRef,
    /// The entries so far of each dictionary, by the positions of its column and its children.
    entries: HashMap<Vec<usize>, Option<ArrayRef>>,
}

impl IpcWriter {
    pub fn new(out: StagedWriter, schema: &SchemaRef) -> Result<Self> {
        let options =
            IpcWriteOptions::default().with_dictionary_handling(DictionaryHandling::Delta);
        let writer = FileWriter::try_new_with_options(out, schema, options)?;
        Ok(Self { writer, schema: Arc::clone(schema), entries: HashMap::new() })
    }

    /// `array` with nothing in its buffers but its values.
    fn scrubbed(&mut self, array: &ArrayRef, path: &[usize]) -> Result<ArrayRef> {
        let data_type = array.data_type();
        let mut by_way_of =
            |plain: &DataType| cast(&self.scrubbed(&cast(array, plain)?, path)?, data_type);
        match data_type {
            _ if array.null_count() == 0 && data_type.is_primitive() => {
                return Ok(Arc::clone(array));
            }
            DataType::Dictionary(..) => {
                let rekeyed =
                    dictionary::extend(self.entries.entry(path.to_vec()).or_default(), array)?;
                let keys = copy_of_valid(rekeyed.as_any_dictionary().keys())?.into_data();
                let entries = rekeyed.to_data().child_data().to_vec();
                let parts = keys.into_builder().data_type(data_type.clone()).child_data(entries);
                return Ok(make_array(parts.build()?));
            }
            DataType::RunEndEncoded(_, values) => return by_way_of(values.data_type()),
            DataType::ListView(item) | DataType::LargeListView(item) => {
                return by_way_of(&DataType::LargeList(Arc::clone(item)));
            }
            DataType::Union(..) => return Err(invalid!("the type {data_type} cannot be stored")),
            _ => {}
        }
        let is_dense = matches!(data_type, DataType::FixedSizeList(..) | DataType::Struct(_));
        let copy = if is_dense && array.null_count() == 0 {
            Arc::clone(array)
        } else {
            copy_of_valid(array)?
        };
        match data_type {
            DataType::Utf8View => return Ok(Arc::new(copy.as_string_view().gc())),
            DataType::BinaryView => return Ok(Arc::new(copy.as_binary_view().gc())),
            _ => {}
        }
        let data = copy.into_data();
        let mut children = Vec::new();
        for (position, child) in data.child_data().iter().enumerate() {
            let path = [path, &[position]].concat();
            children.push(self.scrubbed(&make_array(child.clone()), &path)?.into_data());
        }
        Ok(make_array(data.into_builder().child_data(children).build()?))
    }
}

impl BatchWriter for IpcWriter {
    fn write(&mut self, batch: &RecordBatch, _: usize) -> Result<()> {
        let schema = Arc::clone(&self.schema);
        let mut columns = Vec::new();
        for (position, (array, field)) in batch.columns().iter().zip(schema.fields()).enumerate() {
            let array =
                cast(array, field.data_type()).and_then(|it| self.scrubbed(&it, &[position]));
            columns.push(array.in_column(field.name())?);
        }
        let options = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
        Ok(self.writer.write(&RecordBatch::try_new_with_options(schema, columns, &options)?)?)
    }

    fn finish(mut self: Box<Self>, _: &StagedFile) -> Result<Vec<Saving>> {
        self.writer.finish()?;
        Ok(Vec::new())
    }
}
