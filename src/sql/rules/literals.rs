//! A list of numbers as one literal, rather than as a call with hundreds of arguments that every
//! pass of the planner would walk.

use std::sync::Arc;

use arrow::array::ListArray;
use arrow::datatypes::{Float64Type, Int64Type};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult};
use datafusion::logical_expr::{Expr, lit};

#[derive(Debug)]
pub(super) struct NumberLists;

impl ExprPlanner for NumberLists {
    fn plan_array_literal(
        &self,
        exprs: Vec<Expr>,
        _: &DFSchema,
    ) -> Result<PlannerResult<Vec<Expr>>> {
        let integer = |expr: &Expr| {
            if let ScalarValue::Int64(number @ Some(_)) = expr.as_literal()? {
                Some(*number)
            } else {
                None
            }
        };
        let float = |expr: &Expr| match expr.as_literal()? {
            ScalarValue::Float64(number @ Some(_)) => Some(*number),
            _ => Some(integer(expr)?.map(|number| number as f64)),
        };
        let list = match (
            exprs.iter().map(integer).collect::<Option<Vec<_>>>(),
            exprs.iter().map(float).collect::<Option<Vec<_>>>(),
        ) {
            (Some(numbers), _) if !exprs.is_empty() => {
                ListArray::from_iter_primitive::<Int64Type, _, _>([Some(numbers)])
            }
            (None, Some(numbers)) => {
                ListArray::from_iter_primitive::<Float64Type, _, _>([Some(numbers)])
            }
            _ => return Ok(PlannerResult::Original(exprs)),
        };
        Ok(PlannerResult::Planned(lit(ScalarValue::List(Arc::new(list)))))
    }
}
