//! Operators that mean something else to those who bring their queries from other engines.

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result, plan_err};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, RawBinaryExpr};
use datafusion::logical_expr::{Expr, ExprSchemable, cast};
use datafusion::sql::sqlparser::ast::BinaryOperator;

/// `<=>` is the cosine distance in DuckDB and pgvector, and an equality in DataFusion. A search
/// that is ordered by it would give arbitrary rows.
#[derive(Debug)]
pub(super) struct NoSpaceshipOnVectors;

impl ExprPlanner for NoSpaceshipOnVectors {
    fn plan_binary_op(
        &self,
        expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        use DataType::*;
        let is_vector = |side: &Expr| matches!(side.get_type(schema), Ok(List(item) | LargeList(item) | FixedSizeList(item, _)) if item.data_type().is_floating());
        if expr.op == BinaryOperator::Spaceship && (is_vector(&expr.left) || is_vector(&expr.right))
        {
            return plan_err!(
                "`<=>` on vectors is ambiguous; write cosine_distance(a, b), or a IS NOT DISTINCT FROM b"
            );
        }
        Ok(PlannerResult::Original(expr))
    }
}

/// DataFusion subtracts instants only if they are labelled with the same zone.
#[derive(Debug)]
pub(super) struct InstantsInOneZone;

impl ExprPlanner for InstantsInOneZone {
    fn plan_binary_op(
        &self,
        mut expr: RawBinaryExpr,
        schema: &DFSchema,
    ) -> Result<PlannerResult<RawBinaryExpr>> {
        if expr.op == BinaryOperator::Minus
            && let Ok(DataType::Timestamp(unit, Some(own))) = expr.right.get_type(schema)
            && let Ok(DataType::Timestamp(_, Some(zone))) = expr.left.get_type(schema)
            && own != zone
        {
            expr.right = cast(expr.right, DataType::Timestamp(unit, Some(zone)));
        }
        Ok(PlannerResult::Original(expr))
    }
}
