//! Keeping DataFusion from merging `IN` lists as if they were sets of distinct values.
//!
//! It takes `x IN (1, 2) AND x IN (3, 4)` for false, though it is NULL where `x` is, and does the
//! same to `x IN (a, b) AND x IN (c, d)`, though `a` may equal `c`.

use datafusion::common::ScalarValue;
use datafusion::common::tree_node::TreeNode;
use datafusion::logical_expr::{BinaryExpr, Expr, Operator};

use super::internal::Internal;

/// What `expr` tests, if the simplifier can make one list of it.
fn subject(expr: &Expr) -> Option<&Expr> {
    match expr {
        Expr::InList(list) => Some(&list.expr),
        Expr::Not(inner) => subject(inner),
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::Eq, right }) => {
            [left, right].into_iter().map(|side| &**side).find(|side| side.any_column_refs())
        }
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And | Operator::Or, right }) => {
            subject(right).filter(|&tested| subject(left) == Some(tested))
        }
        _ => None,
    }
}

fn is_negated(expr: &Expr) -> bool {
    match expr {
        Expr::InList(list) => list.negated,
        Expr::Not(_) => true,
        Expr::BinaryExpr(BinaryExpr { left, op: Operator::And | Operator::Or, right }) => {
            is_negated(left) || is_negated(right)
        }
        _ => false,
    }
}

fn is_known_value(item: &Expr) -> bool {
    let is_unknown = |expr: &Expr| {
        Ok(match expr {
            Expr::Literal(value, _) => value.is_null(),
            Expr::Cast(_) | Expr::Negative(_) => false,
            Expr::ScalarFunction(call) => Internal::of(&call.func).is_none(),
            _ => true,
        })
    };
    !item.exists(is_unknown).unwrap_or(true)
}

/// The simplifier takes a match with `.*` for false, not NULL, where the text is NULL. The lazy
/// `.*?` matches the same texts.
fn respell_wildcard(pattern: &mut Expr) {
    match pattern {
        Expr::Cast(cast) => respell_wildcard(&mut cast.expr),
        Expr::Literal(ScalarValue::Utf8(Some(text)), _) if text == ".*" => text.push('?'),
        _ => {}
    }
}

pub(super) fn hide_from_merging(expr: &mut Expr) {
    match expr {
        Expr::InList(list) if !list.list.iter().all(is_known_value) => Internal::Opaque.wrap(expr),
        Expr::ScalarFunction(call) if call.name() == "regexp_like" => {
            call.args.iter_mut().skip(1).for_each(respell_wildcard);
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let may_cancel = match op {
                Operator::And => true,
                Operator::Or => is_negated(right),
                // It also takes `x ^ x` for 0 where `x` is NULL.
                Operator::BitwiseXor => return Internal::Opaque.wrap(right),
                Operator::RegexMatch
                | Operator::RegexIMatch
                | Operator::RegexNotMatch
                | Operator::RegexNotIMatch => return respell_wildcard(right),
                _ => false,
            };
            if may_cancel && subject(right).is_some_and(|tested| subject(left) == Some(tested)) {
                Internal::Opaque.wrap(right);
            }
        }
        _ => {}
    }
}
