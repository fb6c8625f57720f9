//! `[LEFT] JOIN t [EXACT | APPROX] NEAREST k BY {DISTANCE | SIMILARITY} expr`.
//!
//! The parser lacks it, so it is respelled as `ON __nearest(k, 'exact', 'distance') = expr`, and such
//! a join is replaced once it is planned.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{JoinType, Result, ScalarValue, plan_err};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::utils::{find_aggregate_exprs, find_window_exprs};
use datafusion::logical_expr::{
    BinaryExpr, Expr, ExprFunctionExt, ExprSchemable, Join, LogicalPlan, LogicalPlanBuilder,
    Operator, ScalarUDF, Volatility, create_udf, ident, lit,
};
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan};
use hry_core::kernels::Metric;

use super::node::{NearestJoin, distance_between};
use super::spec::{Goal, JoinSpec};
use crate::expr::semantics::all_columns;
use crate::mapping::tensor_type::{declared_shape, list_child};

const MARK: &str = "__nearest";

/// The function that the respelled condition calls. It is never run.
pub(in crate::sql) fn mark() -> ScalarUDF {
    let refuse = Arc::new(|_: &[_]| {
        plan_err!("NEAREST must be the whole condition of a JOIN or a LEFT JOIN")
    });
    let arguments = vec![DataType::Int64, DataType::Utf8, DataType::Utf8];
    create_udf(MARK, arguments, DataType::Float64, Volatility::Volatile, refuse)
}

fn word(token: &Token) -> Option<String> {
    let Token::Word(word) = token else { return None };
    word.quote_style.is_none().then(|| word.value.to_lowercase())
}

pub(in crate::sql) fn respell(tokens: &mut Vec<TokenWithSpan>) {
    let is_nearest = |token: &Token| matches!(token, Token::Word(it) if it.value.eq_ignore_ascii_case("nearest"));
    for position in (0..tokens.len()).rev() {
        if !is_nearest(&tokens[position].token) {
            continue;
        }
        let is_written = |index: &usize| !matches!(tokens[*index].token, Token::Whitespace(_));
        let after: Vec<_> = (position + 1..tokens.len()).filter(is_written).take(3).collect();
        let word_at = |index: usize| word(&tokens[index].token).unwrap_or_default();
        let (count, last) = match after[..] {
            [count, by, last] if word_at(by) == "by" => (tokens[count].token.clone(), last),
            [by, last, ..] if word_at(by) == "by" => (Token::Number("1".into(), false), last),
            _ => continue,
        };
        let ranking = word_at(last);
        if !["distance", "similarity"].contains(&ranking.as_str()) {
            continue;
        }
        let before = (0..position)
            .rfind(is_written)
            .filter(|&index| ["exact", "approx"].contains(&word_at(index).as_str()));
        let mode = before.map_or("exact".to_owned(), word_at);
        let condition = [
            Token::make_keyword("ON"),
            Token::make_word(MARK, None),
            Token::LParen,
            count,
            Token::Comma,
            Token::SingleQuotedString(mode),
            Token::Comma,
            Token::SingleQuotedString(ranking),
            Token::RParen,
            Token::Eq,
        ];
        let span = tokens[position].span;
        tokens.splice(
            before.unwrap_or(position)..=last,
            condition.map(|it| TokenWithSpan::new(it, span)),
        );
    }
}

fn is_mark(expr: &Expr) -> bool {
    matches!(expr, Expr::ScalarFunction(call) if call.name() == MARK)
}

/// Replaces one node, if it is such a join.
pub(in crate::sql) fn plan_join(node: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Join(join @ Join { filter: Some(condition), .. }) = &node else {
        return Ok(Transformed::no(node));
    };
    if !condition.exists(|part| Ok(is_mark(part)))? {
        return Ok(Transformed::no(node));
    }
    let (
        Expr::BinaryExpr(BinaryExpr { left: mark, op: Operator::Eq, right: key }),
        JoinType::Inner | JoinType::Left,
    ) = (condition, join.join_type)
    else {
        return plan_err!("NEAREST must be the whole condition of a JOIN or a LEFT JOIN");
    };
    let Expr::ScalarFunction(mark) = &**mark else { return Ok(Transformed::no(node)) };
    let Some(&ScalarValue::Int64(Some(k @ 1..))) = mark.args[0].as_literal() else {
        return plan_err!("NEAREST takes a number of rows, from 1 up");
    };
    if !find_aggregate_exprs([&**key]).is_empty() || !find_window_exprs([&**key]).is_empty() {
        return plan_err!(
            "NEAREST ranks pairs of rows, so its key cannot be an aggregate or a window"
        );
    }
    let is_approximate = mark.args[1] == lit("approx");
    let is_similarity = mark.args[2] == lit("similarity");

    let sides = [&*join.left, &*join.right];
    let plan = match distance_between(key, sides) {
        Some((metric, vectors))
            if is_similarity == (metric == Metric::InnerProduct)
                && have_one_shape(&vectors, sides) =>
        {
            let goal = Goal::Nearest { k: k as usize, is_approximate };
            let spec = JoinSpec { metric, goal, keeps_unmatched: join.join_type == JoinType::Left };
            NearestJoin::plan(sides, vectors, spec)?
        }
        _ => rank_all_pairs(join, key, k as u64, is_similarity)?,
    };
    Ok(Transformed::yes(plan))
}

/// Whether equal lengths are enough. Two shapes of more than one axis must be compared too.
fn have_one_shape(vectors: &[Expr; 2], sides: [&LogicalPlan; 2]) -> bool {
    let shape = |side: usize| {
        let (_, field) = vectors[side].to_field(sides[side].schema()).ok()?;
        let is_flat = list_child(field.data_type()).is_some_and(|it| !it.data_type().is_nested());
        declared_shape(&field).ok()?.or(is_flat.then(|| vec![0]))
    };
    let shapes = [shape(0), shape(1)];
    shapes.iter().flatten().any(|shape| shape.len() == 1)
        || (shapes[0].is_some() && shapes[0] == shapes[1])
}

/// The same join for any other key, by sorting each left row's pairs.
fn rank_all_pairs(join: &Join, key: &Expr, k: u64, is_descending: bool) -> Result<LogicalPlan> {
    let numbered = |side: &Arc<LogicalPlan>, name: &str| {
        LogicalPlanBuilder::from(Arc::clone(side)).window([row_number().alias(name)])
    };
    let order =
        vec![key.clone().sort(!is_descending, false), ident("__right_row").sort(true, false)];
    let rank = row_number().partition_by(vec![ident("__left_row")]).order_by(order).build()?;
    let right = numbered(&join.right, "__right_row")?.build()?;
    numbered(&join.left, "__left_row")?
        .join_on(right, join.join_type, [key.clone().is_not_null()])?
        .window([rank.alias("__rank")])?
        .filter(ident("__rank").lt_eq(lit(k)))?
        .project(all_columns(&LogicalPlan::Join(join.clone())))?
        .build()
}
