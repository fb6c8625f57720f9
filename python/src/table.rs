//! Files opened as a table.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, StructArray};
use arrow::datatypes::UInt64Type;
use futures::{StreamExt, TryStreamExt, stream};
use hry::sql::SearchOptions;
use pyo3::prelude::*;

use crate::capsules::{Array, Capsule, export_schema, import_array};
use crate::errors::{Error, exception};
use crate::providers;
use crate::shared::Shared;
use crate::stream::Stream;

#[pyclass(frozen, module = "hry._hry")]
pub struct Table {
    pub table: hry::sql::Table,
    pub shared: &'static Shared,
}

#[pymethods]
impl Table {
    fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> PyResult<Capsule<'py>> {
        export_schema(py, &*self.table.schema(&[]).map_err(exception)?)
    }

    fn provider<'py>(&self, session: Bound<'py, PyAny>) -> PyResult<Capsule<'py>> {
        providers::table(self.table.provider(), self.shared, &session)
    }

    fn rows(&self, py: Python) -> PyResult<u64> {
        let table = self.table.clone();
        self.shared.read(py, move || table.rows())
    }

    /// Reading starts at the first batch, since consumers open streams just to see the schema.
    fn scan(&self, columns: Vec<String>) -> PyResult<Stream> {
        let (table, schema) = (self.table.clone(), self.table.schema(&columns).map_err(exception)?);
        Ok(Stream::new(
            self.shared,
            schema,
            stream::once(async move { table.scan(&columns) }).try_flatten().boxed(),
        ))
    }

    fn batches(
        &self,
        py: Python,
        size: usize,
        columns: Vec<String>,
        seed: Option<u64>,
    ) -> PyResult<Stream> {
        let (table, schema) = (self.table.clone(), self.table.schema(&columns).map_err(exception)?);
        Ok(Stream::new(
            self.shared,
            schema,
            self.shared.read(py, move || table.batches(size, &columns, seed))?,
        ))
    }

    fn take(&self, py: Python, positions: Bound<PyAny>, columns: Vec<String>) -> PyResult<Stream> {
        let positions = import_array(&positions)?.as_primitive_opt::<UInt64Type>().cloned();
        let (table, positions) =
            (self.table.clone(), positions.ok_or_else(|| Error::new_err("positions are uint64"))?);
        let batch: RecordBatch =
            self.shared.read(py, move || table.take(positions.values(), &columns))?;
        Ok(Stream::new(self.shared, batch.schema(), stream::iter([Ok(batch)]).boxed()))
    }

    /// `request` has `k`, the metric, the recall and the filter.
    fn search(
        &self,
        py: Python,
        column: &str,
        queries: Bound<PyAny>,
        request: (usize, String, f64, Option<String>),
        columns: Option<Vec<String>>,
    ) -> PyResult<Array> {
        let queries = import_array(&queries)?;
        let mut options = SearchOptions::default();
        let metric;
        (options.k, metric, options.recall, options.filter) = request;
        options.metric = metric.parse().map_err(exception)?;
        options.columns = columns;
        // Handing one query to another thread would take a good part of its time.
        let found = if queries.len() == 1 && !self.table.is_remote() {
            py.detach(|| self.table.search(column, &queries, &options)).map_err(exception)?
        } else {
            let table = self.table.clone();
            let column = column.to_owned();
            self.shared.read(py, move || table.search(&column, &queries, &options))?
        };
        Ok(Array(Arc::new(StructArray::from(found))))
    }

    fn values(&self, py: Python, column: String) -> PyResult<(Vec<usize>, Array)> {
        let table = self.table.clone();
        self.shared
            .read(py, move || table.values(&column))
            .map(|(shape, values)| (shape, Array(values)))
    }
}
