//! Spelling out syntax that DataFusion would misread or refuse.

use std::ops::ControlFlow;

use datafusion::common::{DFSchema, Result, not_impl_err, plan_err};
use datafusion::logical_expr::LogicalPlanBuilder;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{
    self, BinaryOperator, DataType, Distinct, ExactNumberInfo, Expr, Function, Ident, JoinOperator,
    LimitClause, ObjectName, Query, Select, SelectFlavor, SelectItem, Set, SetExpr, TableFactor,
    Value, VisitorMut, WindowFrameBound, WindowSpec, WindowType,
};

use super::tree::{self, Failure, flow};
use super::{long_numbers, order_by_all};
use crate::sql::provider::bare_path;

/// DataFusion gives these as unsigned, so that `rank() … - 1` would be a decimal, and a difference
/// of two could overflow.
const UNSIGNED_FUNCTIONS: [&str; 12] = [
    "approx_distinct",
    "array_length",
    "array_ndims",
    "array_position",
    "cardinality",
    "dense_rank",
    "list_length",
    "list_position",
    "ntile",
    "rank",
    "regr_count",
    "row_number",
];

pub(super) fn rewrite(statement: &mut Statement) -> Result<()> {
    let partition_keys = match tree::explained(statement) {
        Statement::CopyTo(copy) => {
            if let CopyToSource::Relation(name) = &copy.source {
                copy.source = CopyToSource::Query(tree::select_all_from(name.clone())?);
            }
            &mut copy.partitioned_by[..]
        }
        Statement::CreateExternalTable(create) => {
            create.columns.iter_mut().for_each(|column| widen_float(&mut column.data_type));
            &mut create.table_partition_cols
        }
        _ => &mut [],
    };
    partition_keys.iter_mut().for_each(unquote);
    tree::visit(statement, &mut Rewriter)
}

/// DataFusion keeps the quotes of a partition key as part of its name.
fn unquote(name: &mut String) {
    for quote in ["\"", "`"] {
        if let Some(inner) = name.strip_prefix(quote).and_then(|rest| rest.strip_suffix(quote)) {
            *name = inner.replace(&quote.repeat(2), quote);
            return;
        }
    }
}

/// `FLOAT(53)` asks for 53 bits.
fn widen_float(data_type: &mut DataType) {
    if matches!(data_type, DataType::Float(ExactNumberInfo::Precision(25..))) {
        *data_type = DataType::Double(ExactNumberInfo::None);
    }
}

fn text(value: &str) -> Box<Expr> {
    Expr::value(Value::SingleQuotedString(value.to_owned())).into()
}

fn is_values(query: &Query) -> bool {
    matches!(*query.body, SetExpr::Values(_))
}

/// What `x = ANY(list)` is if nothing matches. DataFusion always says false.
fn null_if_it_has_one(list: &Expr) -> Expr {
    let null = || Expr::value(Value::Null);
    let has_null = Expr::IsNotNull(tree::call("array_position", [list.clone(), null()]).into());
    Expr::BinaryOp { left: has_null.into(), op: BinaryOperator::And, right: null().into() }
}

/// `FETCH FIRST n ROWS ONLY` is the standard's `LIMIT`.
fn fetch_as_limit(query: &mut Query) -> Result<()> {
    let Some(fetch) = query.fetch.take() else { return Ok(()) };
    if fetch.percent || fetch.with_ties {
        return not_impl_err!("FETCH with PERCENT or WITH TIES is not supported");
    }
    let none = LimitClause::LimitOffset { limit: None, offset: None, limit_by: Vec::new() };
    match query.limit_clause.get_or_insert(none) {
        LimitClause::LimitOffset { limit: limit @ None, .. } => {
            *limit = Some(
                fetch.quantity.unwrap_or_else(|| Expr::value(Value::Number("1".into(), false))),
            );
            Ok(())
        }
        _ => plan_err!("a query cannot have both LIMIT and FETCH"),
    }
}

/// In a frame, DataFusion takes `INTERVAL '1' DAY` but not `INTERVAL 1 DAY`.
fn quote_frame_intervals(call: &mut Function) {
    let Some(WindowType::WindowSpec(WindowSpec { window_frame: Some(frame), .. })) = &mut call.over
    else {
        return;
    };
    for bound in frame.end_bound.iter_mut().chain([&mut frame.start_bound]) {
        if let WindowFrameBound::Preceding(Some(offset)) | WindowFrameBound::Following(Some(offset)) =
            bound
            && let Expr::Interval(interval) = &mut **offset
            && tree::is_number(&interval.value)
        {
            interval.value = text(&interval.value.to_string());
        }
    }
}

/// A sliding `bit_xor` gives 0 once the last value has left its frame.
fn null_without_values(call: &Function) -> Expr {
    let count = Function { name: vec![Ident::new("count")].into(), ..call.clone() };
    let has_values = tree::cast(Expr::Function(count), DataType::Boolean);
    tree::case(vec![(has_values, Expr::Function(call.clone()))])
}

struct Rewriter;

impl VisitorMut for Rewriter {
    type Break = Failure;

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<Failure> {
        match statement {
            ast::Statement::CreateTable(create) => {
                create.columns.iter_mut().for_each(|column| widen_float(&mut column.data_type));
            }
            ast::Statement::Insert(insert) => long_numbers::keep_in_values(insert),
            ast::Statement::Set(Set::SetTimeZone { local: false, value }) => {
                *statement = ast::Statement::Set(Set::SingleAssignment {
                    scope: None,
                    hivevar: false,
                    variable: vec![Ident::new("timezone")].into(),
                    values: vec![value.clone()],
                });
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Failure> {
        if let TableFactor::Table { name, alias: alias @ None, .. } = table {
            *alias = bare_path(name).map(tree::alias);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_relation(&mut self, name: &mut ObjectName) -> ControlFlow<Failure> {
        if let Some(word) = bare_path(name) {
            *name = vec![Ident::with_quote('\'', format!("./{word}"))].into();
        }
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &mut Query) -> ControlFlow<Failure> {
        for table in query.with.iter_mut().flat_map(|with| &mut with.cte_tables) {
            if is_values(&table.query) {
                flow(tree::nest(&mut table.query))?;
            }
        }
        flow(fetch_as_limit(query))?;
        order_by_all::mark(query);
        // An outer `ORDER BY` would replace the one by which `DISTINCT ON` picks its rows.
        if let SetExpr::Query(inner) = &mut *query.body
            && let SetExpr::Select(select) = &*inner.body
            && matches!(select.distinct, Some(Distinct::On(_)))
        {
            flow(tree::nest(inner))?;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Failure> {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.flavor = SelectFlavor::Standard;
            select.projection = vec![SelectItem::Wildcard(Default::default())];
        }
        for table in &mut select.from {
            tree::for_each_join(table, &mut |operator| match operator {
                JoinOperator::Semi(on) => *operator = JoinOperator::LeftSemi(on.clone()),
                JoinOperator::Anti(on) => *operator = JoinOperator::LeftAnti(on.clone()),
                _ => {}
            });
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Failure> {
        long_numbers::keep_in_operands(expr);
        match expr {
            Expr::AnyOp { compare_op: BinaryOperator::Eq, right: list, .. }
                if !matches!(**list, Expr::Subquery(_)) =>
            {
                let right = null_if_it_has_one(list).into();
                let left = tree::take(expr).into();
                *expr = Expr::Nested(Expr::BinaryOp { left, op: BinaryOperator::Or, right }.into());
            }
            Expr::Cast { data_type, .. } => widen_float(data_type),
            Expr::Function(call) => {
                quote_frame_intervals(call);
                let name = call.name.to_string().to_lowercase();
                if UNSIGNED_FUNCTIONS.contains(&name.as_str()) {
                    *expr = tree::cast(tree::take(expr), DataType::BigInt(None));
                } else if name == "bit_xor" && call.over.is_some() {
                    *expr = null_without_values(call);
                }
            }
            Expr::AtTimeZone { timestamp, time_zone } => {
                *expr = tree::call("timezone", [tree::take(time_zone), tree::take(timestamp)]);
            }
            // The pattern must match all of the text.
            Expr::SimilarTo { pattern, .. } => {
                let op = BinaryOperator::StringConcat;
                let right = tree::take(pattern).into();
                let left = Expr::BinaryOp { left: text("^(?:"), op: op.clone(), right }.into();
                **pattern = Expr::BinaryOp { left, op, right: text(")$") };
            }
            // In brackets, a subquery would not see the tables of `WITH`.
            Expr::Array(array) if array.elem.iter().any(tree::has_subquery) => {
                *expr = tree::call("make_array", std::mem::take(&mut array.elem));
            }
            Expr::InSubquery { subquery, .. } | Expr::Subquery(subquery) if is_values(subquery) => {
                flow(tree::nest(subquery))?;
            }
            _ => {}
        }
        ControlFlow::Continue(())
    }
}

/// Plans `FROM (VALUES …)`. Anywhere in an `INSERT`, DataFusion would cast it to the target's types.
#[derive(Debug)]
pub(crate) struct ValuesPlanner;

impl RelationPlanner for ValuesPlanner {
    fn plan_relation(
        &self,
        relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        if let TableFactor::Derived { subquery, alias, sample: None, .. } = &relation
            && let Query { with: None, order_by: None, limit_clause: None, fetch: None, .. } =
                **subquery
            && subquery.pipe_operators.is_empty()
            && let SetExpr::Values(values) = &*subquery.body
        {
            let no_columns = DFSchema::empty();
            let mut rows = Vec::new();
            for row in &values.rows {
                let cells =
                    row.content.iter().map(|cell| context.sql_to_expr(cell.clone(), &no_columns));
                rows.push(cells.collect::<Result<_>>()?);
            }
            let plan = LogicalPlanBuilder::values(rows)?.build()?;
            return Ok(RelationPlanning::Planned(PlannedRelation::new(plan, alias.clone()).into()));
        }
        Ok(RelationPlanning::Original(relation.into()))
    }
}
