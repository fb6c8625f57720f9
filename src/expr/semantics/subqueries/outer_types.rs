//! The types of outer columns.
//!
//! A subquery notes them when it is planned. Coercion may then widen the column, as it does for a
//! `UNION` of `INT` and `BIGINT`, and the subquery would be coerced for the old type.

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{DFSchema, ExprSchema, Result};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::utils::merge_schema;
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;

use super::{has_expression, is_correlated, lateral_rows, rows_of};

/// Runs before type coercion.
#[derive(Debug)]
pub(crate) struct OuterTypes;

impl AnalyzerRule for OuterTypes {
    fn name(&self) -> &str {
        "hurray_outer_types"
    }

    fn analyze(&self, plan: LogicalPlan, config: &ConfigOptions) -> Result<LogicalPlan> {
        let coerced = |rows: &LogicalPlan| TypeCoercion::new().analyze(rows.clone(), config);
        let retype_node = |mut node: LogicalPlan| {
            if let LogicalPlan::Join(join) = &mut node
                && lateral_rows(&join.right)?.is_some()
            {
                let right = LogicalPlan::clone(&join.right);
                join.right = retype(right, coerced(&join.left)?.schema())?.data.into();
            }
            if !has_expression(&node, |expr| rows_of(expr).is_some_and(is_correlated))? {
                return Ok(Transformed::yes(node));
            }
            let inputs = node.inputs().into_iter().map(coerced).collect::<Result<Vec<_>>>()?;
            let outer = merge_schema(&inputs.iter().collect::<Vec<_>>());
            node.map_subqueries(|subquery| retype(subquery, &outer))
        };
        // Outer queries come first, so that a nearer column of the same name has the last word.
        Ok(plan.transform_down_with_subqueries(retype_node)?.data)
    }
}

fn retype(subquery: LogicalPlan, outer: &DFSchema) -> Result<Transformed<LogicalPlan>> {
    let retype_reference = |mut expr: Expr| {
        if let Expr::OuterReferenceColumn(field, column) = &mut expr
            && let Ok(actual) = outer.field_from_column(column)
            && actual.data_type() != field.data_type()
        {
            *field = Arc::clone(actual);
            return Ok(Transformed::yes(expr));
        }
        Ok(Transformed::no(expr))
    };
    subquery.transform_up_with_subqueries(|node| {
        node.map_expressions(|expr| expr.transform_up(retype_reference))
    })
}
