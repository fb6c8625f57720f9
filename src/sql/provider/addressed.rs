//! A table with one more column, which says where each row is.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::Result;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableType};
use datafusion::physical_plan::ExecutionPlan;

use super::{plan_scan, pushdown_of};
use crate::dataset::Dataset;
use crate::scan::Scan;

/// The name of that column, which comes last.
pub(in crate::sql) const ADDRESS: &str = "__address";

#[derive(Clone, Debug)]
pub(in crate::sql) struct AddressedTable(pub Arc<Dataset>);

/// It is also a table function that gives itself, which needs no place in a catalog.
impl TableFunctionImpl for AddressedTable {
    fn call_with_args(&self, _: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        Ok(Arc::new(self.clone()))
    }
}

#[async_trait]
impl TableProvider for AddressedTable {
    fn schema(&self) -> SchemaRef {
        let address = Arc::new(Field::new(ADDRESS, DataType::UInt64, false));
        let fields = [&self.0.schema.fields()[..], &[address]].concat();
        Schema::new_with_metadata(fields, self.0.schema.metadata.clone()).into()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        pushdown_of(filters)
    }

    async fn scan(
        &self,
        state: &dyn Session,
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        _: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let mut scan = Scan::new(Arc::clone(&self.0), None)?.with_address();
        scan.schema = self.schema();
        if let Some(columns) = projection {
            scan.exprs = columns.iter().map(|&column| Arc::clone(&scan.exprs[column])).collect();
            scan.schema = scan.schema.project(columns)?.into();
        }
        plan_scan(scan, state, self.schema(), filters)
    }
}
