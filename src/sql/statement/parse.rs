//! Parsing, and keeping the syntax tree shallow enough for every recursive step that follows.

use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, plan_err};
use datafusion::sql::parser::{DFParserBuilder, Statement};
use datafusion::sql::sqlparser::ast::{
    BinaryOperator, Expr, Query, Select, SetExpr, UnaryOperator, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::ParserError;
use datafusion::sql::sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::merge_stars;
use super::secrets::may_hold_secret;
use super::tree::{self, Failure, flow};
use crate::error::invalid;
use crate::sql::nearest;

/// The stack that a thread needs to plan and run any statement that [`parse`] accepts. Only the
/// pages that it touches cost memory.
pub const STACK_BYTES: usize = 32 << 20;
/// The operators, or the `UNION`s, that may enclose one another.
const MAX_DEPTH: usize = 1_000;
/// The terms of one chain of `AND` and `OR`.
const MAX_TERMS: usize = 20_000;
/// Dropping a tree takes a frame for each level, and each level takes a token.
const STACK_BYTES_PER_TOKEN: usize = 256;

/// Splits a script into statements. An error does not quote what may be a credential.
pub fn parse(script: &str) -> crate::Result<Vec<Statement>> {
    let describe = |error: DataFusionError| {
        let cause = match error.find_root() {
            DataFusionError::SQL(cause, _) => cause.to_string(),
            other => other.to_string(),
        };
        match cause.split_once(", found: ").filter(|_| may_hold_secret(script)) {
            Some((expected, found)) => {
                invalid!("{expected}{}", found.rfind(" at Line: ").map_or("", |at| &found[at..]))
            }
            None => invalid!("{cause}"),
        }
    };
    let tokens = Tokenizer::new(&GenericDialect, script).tokenize_with_location();
    let mut tokens =
        join_digit_groups(tokens.map_err(|error| describe(ParserError::from(error).into()))?);
    merge_stars::respell(&mut tokens);
    nearest::syntax::respell(&mut tokens);
    let stack = tokens.len() * STACK_BYTES_PER_TOKEN + (256 << 10);
    let statements = stacker::maybe_grow(stack, 2 * stack, || {
        let mut statements = Vec::from(DFParserBuilder::new(tokens).build()?.parse_statements()?);
        for statement in &mut statements {
            tree::visit(statement, &mut Balance { is_balanced: Vec::new() })?;
        }
        Ok(statements)
    });
    statements.map_err(describe)
}

/// `1_000` is one number, not 1 under the name `_000`.
fn join_digit_groups(mut tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    tokens.dedup_by(|next, last| match (&mut last.token, &next.token) {
        (Token::Number(digits, _), Token::Word(word)) if word.value.starts_with('_') => {
            // Anything but digits makes a number that is then refused.
            digits.push_str(&word.value.replace('_', ""));
            true
        }
        _ => false,
    });
    tokens
}

fn is_connective(expr: &Expr) -> bool {
    matches!(expr, Expr::BinaryOp { op: BinaryOperator::And | BinaryOperator::Or, .. })
}

/// The terms of a chain of `AND` and `OR`, as they were written.
struct Chain {
    first: Expr,
    rest: Vec<(BinaryOperator, Expr)>,
}

impl Chain {
    /// The parser lets `IS DISTINCT FROM` take all that follows, so terms are also found in there.
    fn of(mut expr: Expr) -> Self {
        let mut later = Vec::new();
        while is_connective(&expr)
            && let Expr::BinaryOp { left, op, right } = expr
        {
            later.push((op, *right));
            expr = *left;
        }
        let mut rest = Vec::new();
        if let Expr::IsDistinctFrom(_, operand)
        | Expr::IsNotDistinctFrom(_, operand)
        | Expr::UnaryOp { op: UnaryOperator::Not, expr: operand } = &mut expr
        {
            let inner = Self::of(tree::take(operand));
            **operand = inner.first;
            rest = inner.rest;
        }
        for (operator, term) in later.into_iter().rev() {
            let inner = Self::of(term);
            rest.push((operator, inner.first));
            rest.extend(inner.rest);
        }
        Self { first: expr, rest }
    }

    fn into_tree(self) -> Expr {
        let mut alternatives = Vec::new();
        let mut conditions = vec![self.first];
        for (operator, term) in self.rest {
            if operator == BinaryOperator::Or {
                alternatives.push(balanced(std::mem::take(&mut conditions), &BinaryOperator::And));
            }
            conditions.push(term);
        }
        alternatives.push(balanced(conditions, &BinaryOperator::And));
        balanced(alternatives, &BinaryOperator::Or)
    }
}

fn balanced(mut terms: Vec<Expr>, operator: &BinaryOperator) -> Expr {
    if terms.len() == 1 {
        return terms.remove(0);
    }
    let right = balanced(terms.split_off(terms.len().div_ceil(2)), operator).into();
    Expr::BinaryOp { left: balanced(terms, operator).into(), op: operator.clone(), right }
}

fn too_deep() -> datafusion::common::Result<()> {
    plan_err!("the statement nests more than {MAX_DEPTH} operators, which is the limit")
}

/// Rebuilds each chain as a balanced tree, and refuses what is still too deep.
struct Balance {
    /// For each enclosing expression, whether it is a link of a chain that was rebuilt.
    is_balanced: Vec<bool>,
}

impl VisitorMut for Balance {
    type Break = Failure;

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Failure> {
        if self.is_balanced.len() >= MAX_DEPTH {
            return flow(too_deep());
        }
        let may_start_chain = is_connective(expr)
            || matches!(expr, Expr::IsDistinctFrom(..) | Expr::IsNotDistinctFrom(..))
            || matches!(expr, Expr::UnaryOp { op: UnaryOperator::Not, .. });
        if may_start_chain && self.is_balanced.last() != Some(&true) {
            let chain = Chain::of(tree::take(expr));
            if chain.rest.len() >= MAX_TERMS {
                return flow(plan_err!(
                    "more than {MAX_TERMS} terms are joined by AND or OR, which is the limit; use IN or a join"
                ));
            }
            *expr = chain.into_tree();
        }
        self.is_balanced.push(is_connective(expr));
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, _: &mut Expr) -> ControlFlow<Failure> {
        self.is_balanced.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Failure> {
        let mut body = &*query.body;
        let mut operations = 0;
        while let SetExpr::SetOperation { left, .. } = body {
            body = left;
            operations += 1;
        }
        let tables = |select: &&mut Select| -> usize {
            select.from.iter().map(|table| 1 + table.joins.len()).sum()
        };
        let most_tables = tree::selects(&mut query.body).iter().map(tables).max().unwrap_or(0);
        if operations.max(most_tables) > MAX_DEPTH {
            return flow(too_deep());
        }
        ControlFlow::Continue(())
    }
}
