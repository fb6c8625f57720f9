//! The end of a plan that writes a table: `COPY … TO` or `INSERT`.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::sink::{DataSink, DataSinkExec};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::{DisplayAs, DisplayFormatType, ExecutionPlan};

use super::cancel::consume;
use super::scan::ScanExec;
use crate::scan::Scan;
use crate::sql::HurrayOptions;
use crate::store::Object;
use crate::write::{Destination, WriteMode};

#[derive(Clone, Debug)]
pub(crate) struct TableSink {
    pub schema: SchemaRef,
    pub destination: Destination,
    pub sources: Vec<Arc<Object>>,
}

/// `plan` with scans that read their files rather than map them.
pub(super) fn unmapped(plan: Arc<dyn ExecutionPlan>) -> Result<Arc<dyn ExecutionPlan>> {
    let unmap = |node: Arc<dyn ExecutionPlan>| {
        let Some(ScanExec { scan, .. }) = node.downcast_ref() else {
            return Ok(Transformed::no(node));
        };
        Ok(Transformed::yes(ScanExec::plan(Scan { may_map_files: false, ..scan.clone() })))
    };
    Ok(plan.transform_up(unmap)?.data)
}

impl TableSink {
    pub fn plan(
        mut input: Arc<dyn ExecutionPlan>,
        schema: SchemaRef,
        mut destination: Destination,
        mut sources: Vec<Arc<Object>>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        if destination.mode == WriteMode::ReplaceRows {
            input = unmapped(input)?;
        }
        let collect = |node: &Arc<dyn ExecutionPlan>| {
            if let Some(ScanExec { scan, .. }) = node.downcast_ref() {
                let objects = scan.dataset.objects();
                let is_own = |object: &Arc<Object>| destination.location.contains(&object.location);
                if destination.mode == WriteMode::ReplaceRows && objects.iter().any(is_own) {
                    let read = destination.read_revision.get_or_insert(u64::MAX);
                    *read = scan.dataset.revision.min(*read);
                }
                sources.extend(objects);
            }
            Ok(TreeNodeRecursion::Continue)
        };
        input.apply(collect)?;
        Ok(Arc::new(DataSinkExec::new(
            input,
            Arc::new(Self { schema, destination, sources }),
            None,
        )))
    }
}

impl DisplayAs for TableSink {
    fn fmt_as(&self, _: DisplayFormatType, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "HurraySink({})", self.destination.location)
    }
}

#[async_trait]
impl DataSink for TableSink {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    async fn write_all(
        &self,
        data: SendableRecordBatchStream,
        context: &Arc<TaskContext>,
    ) -> Result<u64> {
        let Self { schema, mut destination, sources } = self.clone();
        destination.options = HurrayOptions::writing(context, &destination.options);
        consume(data, move |batches, progress| {
            Ok(destination.write_table(&schema, batches, &sources, progress)?.rows)
        })
        .await
    }
}
