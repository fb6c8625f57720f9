//! Walking and building syntax trees.

use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result};
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::helpers::attached_token::AttachedToken;
use datafusion::sql::sqlparser::ast::{
    CaseWhen, CastKind, DataType, Expr, Function, FunctionArg, FunctionArgExpr,
    FunctionArgumentList, FunctionArguments, Ident, JoinConstraint, JoinOperator, ObjectName,
    Query, Select, SetExpr, TableAlias, TableFactor, TableWithJoins, Value, VisitMut, VisitorMut,
    visit_expressions,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::parser::Parser;

/// What ends a walk. It is boxed, since a walk keeps one on the stack for each level.
pub(super) type Failure = Box<DataFusionError>;

pub(super) fn flow(outcome: Result<()>) -> ControlFlow<Failure> {
    outcome.map_or_else(|error| ControlFlow::Break(error.into()), ControlFlow::Continue)
}

pub(super) fn walk(
    node: &mut impl VisitMut,
    visitor: &mut impl VisitorMut<Break = Failure>,
) -> Result<()> {
    node.visit(visitor).break_value().map_or(Ok(()), |error| Err(*error))
}

/// Walks a statement, whether it is one of DataFusion's own or not.
pub(super) fn visit(
    statement: &mut Statement,
    visitor: &mut impl VisitorMut<Break = Failure>,
) -> Result<()> {
    match explained(statement) {
        Statement::Statement(statement) => walk(statement, visitor),
        Statement::CreateExternalTable(create) => walk(&mut create.columns, visitor),
        Statement::CopyTo(copy) => match &mut copy.source {
            CopyToSource::Query(query) => walk(query, visitor),
            CopyToSource::Relation(_) => Ok(()),
        },
        Statement::Explain(_) | Statement::Reset(_) => Ok(()),
    }
}

/// The statement without any `EXPLAIN` before it.
pub(super) fn explained(statement: &mut Statement) -> &mut Statement {
    match statement {
        Statement::Explain(explain) => explained(&mut explain.statement),
        other => other,
    }
}

/// The name that DataFusion reads.
pub(super) fn normalized(ident: &Ident) -> String {
    match ident.quote_style {
        Some(_) => ident.value.clone(),
        None => ident.value.to_ascii_lowercase(),
    }
}

pub(super) fn quoted(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

pub(super) fn alias(name: &str) -> TableAlias {
    TableAlias { explicit: true, name: quoted(name), columns: Vec::new(), at: None }
}

fn null() -> Expr {
    Expr::value(Value::Null)
}

pub(super) fn take(expr: &mut Expr) -> Expr {
    std::mem::replace(expr, null())
}

pub(super) fn cast(value: Expr, data_type: DataType) -> Expr {
    Expr::Cast { kind: CastKind::Cast, expr: value.into(), data_type, array: false, format: None }
}

/// `CASE WHEN … THEN … END`.
pub(super) fn case(branches: Vec<(Expr, Expr)>) -> Expr {
    let when = |(condition, result)| CaseWhen { condition, result };
    Expr::Case {
        case_token: AttachedToken::empty(),
        end_token: AttachedToken::empty(),
        operand: None,
        conditions: branches.into_iter().map(when).collect(),
        else_result: None,
    }
}

pub(super) fn call(name: &str, arguments: impl IntoIterator<Item = Expr>) -> Expr {
    let unnamed = |argument| FunctionArg::Unnamed(FunctionArgExpr::Expr(argument));
    Expr::Function(Function {
        name: ObjectName::from(vec![Ident::new(name)]),
        uses_odbc_syntax: false,
        parameters: FunctionArguments::None,
        args: FunctionArguments::List(FunctionArgumentList {
            duplicate_treatment: None,
            args: arguments.into_iter().map(unnamed).collect(),
            clauses: Vec::new(),
        }),
        filter: None,
        null_treatment: None,
        over: None,
        within_group: Vec::new(),
    })
}

/// For the frame of a query, which has none of the user's text.
pub(super) fn parse_query(text: &str) -> Result<Box<Query>> {
    Ok(Parser::new(&GenericDialect).try_with_sql(text)?.parse_query()?)
}

/// `SELECT * FROM name`, and the place of that table, for `change` to put another.
pub(super) fn select_all(change: impl FnOnce(&mut TableFactor)) -> Result<Box<Query>> {
    let mut query = parse_query("SELECT * FROM t")?;
    if let SetExpr::Select(select) = &mut *query.body {
        change(&mut select.from[0].relation);
    }
    Ok(query)
}

pub(super) fn select_all_from(name: ObjectName) -> Result<Box<Query>> {
    select_all(|table| {
        if let TableFactor::Table { name: own, .. } = table {
            *own = name;
        }
    })
}

/// Turns `query` into `SELECT * FROM (query)`.
pub(super) fn nest(query: &mut Query) -> Result<()> {
    let subquery = Box::new(query.clone());
    let derived = TableFactor::Derived { lateral: false, subquery, alias: None, sample: None };
    *query = *select_all(|table| *table = derived)?;
    Ok(())
}

/// The `SELECT`s that a query's body joins with `UNION` and the like, less those in parentheses.
pub(super) fn selects(body: &mut SetExpr) -> Vec<&mut Select> {
    let mut found = Vec::new();
    let mut pending = vec![body];
    while let Some(body) = pending.pop() {
        match body {
            SetExpr::Select(select) => found.push(&mut **select),
            SetExpr::SetOperation { left, right, .. } => pending.extend([&mut **right, left]),
            _ => {}
        }
    }
    found
}

/// Calls `visit` for each join of `table`, and of those that it has in parentheses.
pub(super) fn for_each_join(table: &mut TableWithJoins, visit: &mut impl FnMut(&mut JoinOperator)) {
    table.joins.iter_mut().for_each(|join| visit(&mut join.join_operator));
    let joined = table.joins.iter_mut().map(|join| &mut join.relation);
    for relation in joined.chain([&mut table.relation]) {
        if let TableFactor::NestedJoin { table_with_joins, .. } = relation {
            for_each_join(table_with_joins, visit);
        }
    }
}

/// Which sides of a join give rows that the other does not match, or any columns at all.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum JoinKind {
    Inner,
    Left,
    Right,
    Full,
    OnlyLeft,
    OnlyRight,
}

pub(super) fn join_parts(operator: &mut JoinOperator) -> Option<(JoinKind, &mut JoinConstraint)> {
    use JoinOperator::*;
    Some(match operator {
        Join(on) | Inner(on) | CrossJoin(on) | StraightJoin(on) => (JoinKind::Inner, on),
        Left(on) | LeftOuter(on) => (JoinKind::Left, on),
        Right(on) | RightOuter(on) => (JoinKind::Right, on),
        FullOuter(on) => (JoinKind::Full, on),
        Semi(on) | Anti(on) | LeftSemi(on) | LeftAnti(on) => (JoinKind::OnlyLeft, on),
        RightSemi(on) | RightAnti(on) => (JoinKind::OnlyRight, on),
        _ => return None,
    })
}

pub(super) fn has_subquery(expr: &Expr) -> bool {
    let stop_at_subquery = |expr: &Expr| match expr {
        Expr::Subquery(_) | Expr::InSubquery { .. } | Expr::Exists { .. } => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    visit_expressions(expr, stop_at_subquery).is_break()
}

pub(super) fn is_number(expr: &Expr) -> bool {
    matches!(expr, Expr::Value(literal) if matches!(literal.value, Value::Number(..)))
}
