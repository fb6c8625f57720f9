//! `ORDER BY ALL`, whose keys are known only when the select list is planned.

use datafusion::logical_expr::{LogicalPlan, lit};
use datafusion::sql::sqlparser::ast::{Expr, OrderBy, OrderByExpr, OrderByKind, Query, Value};

use crate::expr::semantics::all_columns;

/// The key that stands for all columns until then.
const MARK: &str = "\0all";

/// The parser takes that `ALL` for a column.
pub(super) fn mark(query: &mut Query) {
    if let Some(OrderBy { kind: OrderByKind::Expressions(keys), .. }) = &mut query.order_by
        && let [OrderByExpr { expr: key, .. }] = &mut keys[..]
        && let Expr::Identifier(word) = key
        && word.quote_style.is_none()
        && word.value.eq_ignore_ascii_case("all")
    {
        *key = Expr::value(Value::SingleQuotedString(MARK.to_owned()));
    }
}

pub(super) fn expand(mut node: LogicalPlan) -> LogicalPlan {
    if let LogicalPlan::Sort(sort) = &mut node
        && let [key] = &sort.expr[..]
        && key.expr == lit(MARK)
    {
        let keys = all_columns(&sort.input).into_iter().map(|column| key.with_expr(column));
        sort.expr = keys.collect();
    }
    node
}
