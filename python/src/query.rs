//! SQL statements.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::Statement;
use futures::{StreamExt, TryStreamExt, stream};
use pyo3::prelude::*;

use crate::capsules::{Capsule, export_schema};
use crate::engine::{Shared, panicked};
use crate::errors::{Error, exception};
use crate::stream::Stream;

/// A plan that runs each time it is read.
#[pyclass(frozen, module = "hry._hry")]
pub struct Query {
    frame: DataFrame,
    shared: &'static Shared,
}

/// A statement with effects runs now, once. Any other is only planned.
async fn prepare(
    context: &SessionContext,
    statement: Statement,
    parameters: HashMap<String, ScalarValue>,
) -> datafusion::error::Result<DataFrame> {
    let plan = hry::sql::plan(context, statement, parameters).await?;
    let has_effects =
        matches!(plan, LogicalPlan::Dml(_) | LogicalPlan::Copy(_) | LogicalPlan::Analyze(_));
    let frame = context.execute_logical_plan(plan).await?;
    if has_effects { context.read_batches(frame.collect().await?) } else { Ok(frame) }
}

impl Query {
    /// Of several statements, the last gives the result.
    pub fn new(
        py: Python,
        shared: &'static Shared,
        text: &str,
        parameters: HashMap<String, ScalarValue>,
    ) -> PyResult<Self> {
        let mut last = None;
        for statement in hry::sql::parse(text).map_err(exception)? {
            let parameters = parameters.clone();
            let mut task = shared
                .runtime
                .spawn(async { prepare(shared.context(), statement, parameters).await });
            last = Some(
                shared
                    .wait(py, &mut task)
                    .inspect_err(|_| task.abort())?
                    .map_err(panicked)?
                    .map_err(exception)?,
            );
        }
        Ok(Self { frame: last.ok_or_else(|| Error::new_err("there is no statement"))?, shared })
    }
}

#[pymethods]
impl Query {
    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> PyResult<Capsule<'py>> {
        export_schema(py, self.frame.schema().as_arrow())
    }

    fn scan(&self) -> Stream {
        let (frame, schema) = (self.frame.clone(), Arc::clone(self.frame.schema().inner()));
        let promised = Arc::clone(&schema);
        // The optimizer may arrive at other types than those that were promised, such as for a union.
        let conform = move |batch: datafusion::error::Result<RecordBatch>| {
            let batch = batch?;
            let columns = batch
                .columns()
                .iter()
                .zip(promised.fields())
                .map(|(array, field)| arrow::compute::cast(array, field.data_type()));
            let rows = RecordBatchOptions::new().with_row_count(Some(batch.num_rows()));
            Ok(RecordBatch::try_new_with_options(
                Arc::clone(&promised),
                columns.collect::<Result<_, _>>()?,
                &rows,
            )?)
        };
        Stream::new(
            self.shared,
            schema,
            stream::once(frame.execute_stream()).try_flatten().map(conform).boxed(),
        )
    }
}
