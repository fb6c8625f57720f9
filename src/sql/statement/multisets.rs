//! `INTERSECT ALL` and `EXCEPT ALL`.
//!
//! DataFusion plans them as joins that ask only whether the other side has a row, not how often.
//! Numbering the copies of each row, and joining on that number too, makes them count.

use std::sync::Arc;

use datafusion::common::{Column, JoinType, NullEquality, Result};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{
    Distinct, Expr, ExprFunctionExt, Join, LogicalPlan, LogicalPlanBuilder,
};

use crate::expr::semantics::all_columns;

const COPY_NUMBERS: [&str; 2] = ["__left_copy", "__right_copy"];

fn numbered(side: Arc<LogicalPlan>, name: &str) -> Result<Arc<LogicalPlan>> {
    let number = row_number().partition_by(all_columns(&side)).build()?.alias(name);
    Ok(LogicalPlanBuilder::from(side).window([number])?.build()?.into())
}

/// Before the optimizer has run, only set operations join on equal NULLs.
pub(super) fn count_duplicates(plan: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Join(join) = &plan else { return Ok(plan) };
    let is_set_operation = matches!(join.join_type, JoinType::LeftSemi | JoinType::LeftAnti)
        && join.null_equality == NullEquality::NullEqualsNull;
    let is_done = join.schema.has_column_with_unqualified_name(COPY_NUMBERS[0]);
    if !is_set_operation || is_done || matches!(*join.left, LogicalPlan::Distinct(Distinct::All(_)))
    {
        return Ok(plan);
    }
    let [left, right] = COPY_NUMBERS.map(|name| Expr::Column(Column::from_name(name)));
    let counted = Join::try_new(
        numbered(Arc::clone(&join.left), COPY_NUMBERS[0])?,
        numbered(Arc::clone(&join.right), COPY_NUMBERS[1])?,
        join.on.iter().cloned().chain([(left, right)]).collect(),
        None,
        join.join_type,
        join.join_constraint,
        join.null_equality,
        false,
    )?;
    LogicalPlanBuilder::from(LogicalPlan::Join(counted)).project(all_columns(&plan))?.build()
}
