//! A table that can only be inserted into, which is how a logical plan gets a sink of ours.

use std::fmt;
use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::{Result, plan_err};
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{Expr, TableType};
use datafusion::physical_plan::ExecutionPlan;

type Plan = Arc<dyn ExecutionPlan>;

pub(crate) struct Target {
    schema: SchemaRef,
    add_sink: Box<dyn Fn(Plan) -> Result<Plan> + Send + Sync>,
}

impl Target {
    pub fn new(
        schema: SchemaRef,
        add_sink: impl Fn(Plan) -> Result<Plan> + Send + Sync + 'static,
    ) -> Self {
        Self { schema, add_sink: Box::new(add_sink) }
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Target").field("schema", &self.schema).finish_non_exhaustive()
    }
}

#[async_trait]
impl TableProvider for Target {
    fn schema(&self) -> SchemaRef {
        Arc::clone(&self.schema)
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _: &dyn Session,
        _: Option<&Vec<usize>>,
        _: &[Expr],
        _: Option<usize>,
    ) -> Result<Plan> {
        plan_err!("the destination of a write cannot be read")
    }

    async fn insert_into(&self, _: &dyn Session, input: Plan, _: InsertOp) -> Result<Plan> {
        (self.add_sink)(input)
    }
}
