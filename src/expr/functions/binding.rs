//! Functions that carry their arguments' fields. A serialized plan keeps the types of computed
//! columns but not their metadata, which is where a tensor's shape is.

use std::sync::Arc;

use arrow::datatypes::FieldRef;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{
    AggregateUDF, Expr, ExprSchemable, LogicalPlan, ScalarUDF, WindowFunctionDefinition,
};

use super::average::TensorAverage;
use super::{TensorFunction, is_tensor_avg};

pub(crate) fn scalar_fields(function: &ScalarUDF) -> &[FieldRef] {
    function.inner().downcast_ref::<TensorFunction>().map_or(&[], |ours| &ours.bound)
}

pub(crate) fn aggregate_fields(function: &AggregateUDF) -> &[FieldRef] {
    function.inner().downcast_ref::<TensorAverage>().map_or(&[], |ours| ours.bound.as_slice())
}

/// Our function `name` for arguments with the fields `bound`.
pub(crate) fn scalar(name: &str, bound: Vec<FieldRef>) -> Option<Arc<ScalarUDF>> {
    let function = super::scalar_functions().find(|function| function.name() == name)?;
    let unbound = function.inner().downcast_ref::<TensorFunction>()?.clone();
    Some(Arc::new(TensorFunction { bound, ..unbound }.into()))
}

pub(crate) fn aggregate(bound: Vec<FieldRef>) -> Arc<AggregateUDF> {
    Arc::new(TensorAverage { bound: bound.into_iter().next(), ..TensorAverage::default() }.into())
}

/// Binds every call of our functions in `plan`.
pub(crate) fn bind(plan: LogicalPlan) -> Result<LogicalPlan> {
    let bind_node = |node: LogicalPlan| {
        let schema = match &node {
            LogicalPlan::TableScan(scan) => {
                DFSchema::try_from_qualified_schema(scan.table_name.clone(), &scan.source.schema())?
            }
            _ => merge_schema(&node.inputs()),
        };
        node.map_expressions(|expr| expr.transform_up(|expr| bind_call(expr, &schema)))
    };
    Ok(plan.transform_up_with_subqueries(bind_node)?.data)
}

fn bind_call(mut expr: Expr, schema: &DFSchema) -> Result<Transformed<Expr>> {
    let fields = |arguments: &[Expr]| {
        arguments
            .iter()
            .map(|argument| Ok(argument.to_field(schema)?.1))
            .collect::<Result<Vec<_>>>()
    };
    match &mut expr {
        Expr::ScalarFunction(call) if call.func.inner().is::<TensorFunction>() => {
            call.func =
                scalar(call.name(), fields(&call.args)?).unwrap_or_else(|| Arc::clone(&call.func));
        }
        Expr::AggregateFunction(call) if is_tensor_avg(&call.func) => {
            call.func = aggregate(fields(&call.params.args)?)
        }
        Expr::WindowFunction(call) if matches!(&call.fun, WindowFunctionDefinition::AggregateUDF(function) if is_tensor_avg(function)) =>
        {
            call.fun =
                WindowFunctionDefinition::AggregateUDF(aggregate(fields(&call.params.args)?));
        }
        _ => return Ok(Transformed::no(expr)),
    }
    Ok(Transformed::yes(expr))
}
