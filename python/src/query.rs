//! SQL statements.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use arrow::array::{RecordBatch, RecordBatchOptions};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::Statement;
use futures::{StreamExt, TryStreamExt, stream};
use hry::sql::{Batches, with_retries};
use pyo3::prelude::*;

use crate::capsules::{Capsule, export_schema};
use crate::errors::{Error, exception};
use crate::shared::Shared;
use crate::stream::Stream;

enum Started {
    /// A result of one batch is kept.
    Finished(Vec<RecordBatch>),
    /// A longer one goes on when it is first read, and runs again for each later reading.
    Running(Batches),
}

#[pyclass(frozen, module = "hry._hry")]
pub struct Query {
    frame: DataFrame,
    started: Mutex<Option<Started>>,
    shared: &'static Shared,
    process: u32,
}

/// A statement with effects runs now, once. Any other is only planned.
async fn prepare(
    context: &SessionContext,
    statement: Statement,
    parameters: HashMap<String, ScalarValue>,
) -> hry::Result<DataFrame> {
    let plan = hry::sql::plan(context, statement, parameters).await?;
    let has_effects =
        matches!(plan, LogicalPlan::Dml(_) | LogicalPlan::Copy(_) | LogicalPlan::Analyze(_));
    let frame = context.execute_logical_plan(plan).await?;
    Ok(if has_effects { context.read_batches(frame.collect().await?)? } else { frame })
}

impl Query {
    /// Of several statements, the last gives the result.
    pub fn new(
        py: Python,
        shared: &'static Shared,
        text: &str,
        parameters: HashMap<String, ScalarValue>,
    ) -> PyResult<Self> {
        let mut statements = hry::sql::parse(text).map_err(exception)?;
        let last = statements.pop().ok_or_else(|| Error::new_err("there is no statement"))?;
        for statement in statements {
            let parameters = parameters.clone();
            let run = move || prepare(shared.context(), statement.clone(), parameters.clone());
            shared.run(py, with_retries(run))?;
        }
        let begin = move || {
            let frame = prepare(shared.context(), last.clone(), parameters.clone());
            async {
                let frame = frame.await?;
                Ok((frame.clone(), start(frame).await?))
            }
        };
        let (frame, started) = shared.run(py, with_retries(begin))?;
        let started = Some(started).into();
        Ok(Self { frame, started, shared, process: std::process::id() })
    }
}

/// Runs a query up to its first batches. Most take all their time and meet all their errors there,
/// and only there can an exception be raised, rather than passed through Arrow as a message.
async fn start(frame: DataFrame) -> hry::Result<Started> {
    let promised = Arc::clone(frame.schema().inner());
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
    let mut batches: Batches = frame.execute_stream().await?.map(conform).boxed();
    let first: Vec<_> = batches.by_ref().take(2).try_collect().await?;
    Ok(match first.len() {
        2 => Started::Running(stream::iter(first).map(Ok).chain(batches).boxed()),
        _ => Started::Finished(first),
    })
}

#[pymethods]
impl Query {
    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> PyResult<Capsule<'py>> {
        export_schema(py, self.frame.schema().as_arrow())
    }

    fn scan(&self, py: Python) -> PyResult<Stream> {
        let kept = self.started.lock().ok().and_then(|mut started| match &*started {
            Some(Started::Finished(batches)) => Some(Started::Finished(batches.clone())),
            _ => started.take(),
        });
        if !matches!(kept, Some(Started::Finished(_))) && self.process != std::process::id() {
            // Its threads stayed behind, so even dropping it could wait for ever.
            std::mem::forget(kept);
            return Err(Error::new_err("a forked process must run the query itself"));
        }
        let batches =
            match kept.map_or_else(|| self.shared.run(py, start(self.frame.clone())), Ok)? {
                Started::Finished(batches) => stream::iter(batches).map(Ok).boxed(),
                Started::Running(batches) => batches,
            };
        Ok(Stream::new(self.shared, Arc::clone(self.frame.schema().inner()), batches))
    }
}
