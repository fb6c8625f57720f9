//! The end of a plan that gives the changes of `DELETE`, `UPDATE` or `MERGE`.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType};

use super::cancel::consume;
use super::sink::unmapped;
use super::target::Target;
use crate::error::Context;
use crate::sql::HurrayOptions;
use crate::write::Edit;

#[derive(Debug)]
struct EditSink {
    edit: Edit,
    schema: SchemaRef,
}

/// A table that takes changes with `schema` as rows that are inserted.
pub(crate) fn edit_target(edit: Edit, schema: SchemaRef) -> Target {
    Target::new(schema, move |input| {
        let sink = EditSink { edit: edit.clone(), schema: input.schema() };
        Ok(Arc::new(DataSinkExec::new(unmapped(input)?, Arc::new(sink), None)))
    })
}

impl DisplayAs for EditSink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "HurrayEdit({})", self.edit.table.dataset.name)
    }
}

#[async_trait]
impl DataSink for EditSink {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    async fn write_all(
        &self,
        data: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        let edit = self.edit.clone();
        let options = HurrayOptions::writing(context, &edit.table.options);
        consume(data, move |changes, progress| {
            edit.run(changes, options, progress).in_file(&edit.table.dataset.name)
        })
        .await
    }
}
