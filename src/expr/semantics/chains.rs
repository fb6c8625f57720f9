//! Keeping long chains of `AND` and `OR` shallow.
//!
//! The optimizer takes a chain apart and joins its terms again, each a level deeper than the last.
//! Thousands of levels would overflow the stack.

use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use super::internal::Internal;

const MAX_VISIBLE_TERMS: usize = 512;

fn visible_terms(expr: &Expr) -> usize {
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And | Operator::Or, right }) => {
            visible_terms(left) + visible_terms(right)
        }
        Expr::Not(inner) => visible_terms(inner),
        _ => 1,
    }
}

/// Makes one term of a chain that has too many.
pub(super) fn hide_if_long(expr: &mut Expr) {
    if visible_terms(expr) > MAX_VISIBLE_TERMS {
        Internal::Opaque.wrap(expr);
    }
}
