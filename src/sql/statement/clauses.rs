//! Refusing what DataFusion parses and then drops, where that changes the meaning of a statement.
//!
//! Hints that cannot change a result, such as `FOR UPDATE` or the length of a `VARCHAR`, stay.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion::common::{Result, not_impl_err, plan_err};
use datafusion::execution::SessionState;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, AssignmentTarget, ColumnDef, ColumnOption, DataType, Distinct, DuplicateTreatment,
    ExactNumberInfo, Expr, FromTable, Function, FunctionArg, FunctionArgExpr,
    FunctionArgumentClause, FunctionArguments, GroupByExpr, ObjectType, PipeOperator, Query,
    Select, SelectItem, Set, SetExpr, SetQuantifier, TableAlias, TableFactor, TableWithJoins,
    Value, VisitorMut,
};

use super::tree::{self, Failure, flow, is_number};

/// Aggregates that run as if `DISTINCT` were not there, by the start of their names.
const NEVER_DISTINCT: [&str; 5] = ["approx_percentile_cont", "corr", "covar", "nth_value", "regr_"];
const SKIP_NULLS: [&str; 6] =
    ["array_agg", "first_value", "lag", "last_value", "lead", "nth_value"];
/// Words of other dialects' joins, which the parser takes for an alias of the table before them.
const JOIN_WORDS: [&str; 3] = ["any", "positional", "paste"];

/// Fails with the name of the first clause that is there.
fn refuse<const N: usize>(clauses: [(bool, &str); N]) -> Result<()> {
    match clauses.into_iter().find(|(is_there, _)| *is_there) {
        Some((_, clause)) => not_impl_err!("{clause} is not supported"),
        None => Ok(()),
    }
}

pub(super) fn refuse_ignored(statement: &mut Statement, state: &SessionState) -> Result<()> {
    match tree::explained(statement) {
        Statement::CreateExternalTable(create) => {
            refuse([
                (!create.order_exprs.is_empty(), "WITH ORDER"),
                (create.unbounded, "UNBOUNDED"),
                (!create.constraints.is_empty(), "a table constraint"),
            ])?;
            check_columns(&create.columns)?;
            check_options(&create.options)?;
        }
        Statement::CopyTo(copy) => {
            if let Some(format) = &copy.stored_as
                && state.get_file_format_factory(format).is_none()
            {
                return plan_err!("STORED AS {format} names no known format");
            }
            check_options(&copy.options)?;
        }
        _ => {}
    }
    tree::visit(statement, &mut Checker(state))
}

fn check_options(options: &[(String, Value)]) -> Result<()> {
    let mut seen = HashSet::new();
    match options.iter().find(|(name, _)| !seen.insert(name.to_lowercase())) {
        Some((name, _)) => plan_err!("the option `{name}` is given twice; `;` separates columns"),
        None => Ok(()),
    }
}

fn check_columns(columns: &[ColumnDef]) -> Result<()> {
    for column in columns {
        check_type(&column.data_type)?;
        for option in column.options.iter().map(|definition| &definition.option) {
            use ColumnOption::{Comment, Default, NotNull, Null};
            // Nothing would enforce a key, and the optimizer would trust it.
            if !matches!(option, Null | NotNull | Default(_) | Comment(_)) {
                return not_impl_err!("{option} is not supported");
            }
        }
    }
    Ok(())
}

fn check_type(data_type: &DataType) -> Result<()> {
    let (DataType::Decimal(digits) | DataType::Numeric(digits)) = data_type else { return Ok(()) };
    let fits = match *digits {
        ExactNumberInfo::None => true,
        ExactNumberInfo::Precision(precision) => precision <= 76,
        ExactNumberInfo::PrecisionAndScale(precision, scale) => {
            precision <= 76 && scale.abs() <= 76
        }
    };
    refuse([(!fits, "a decimal of more than 76 digits")])
}

fn check_alias(alias: &TableAlias) -> Result<()> {
    let is_join_word = !alias.explicit
        && alias.name.quote_style.is_none()
        && JOIN_WORDS.contains(&tree::normalized(&alias.name).as_str());
    refuse([
        (is_join_word, &format!("{} JOIN", alias.name)),
        (
            alias.columns.iter().any(|column| column.data_type.is_some()),
            "a type in a table's alias",
        ),
    ])
}

/// The table of `UPDATE` or `DELETE` must be nothing but a name.
fn check_target(target: &TableWithJoins) -> Result<()> {
    let is_plain = matches!(target.relation, TableFactor::Table { args: None, sample: None, .. });
    refuse([(!is_plain || !target.joins.is_empty(), "changing a join, a sample or a subquery")])
}

fn check_statement(statement: &ast::Statement) -> Result<()> {
    match statement {
        ast::Statement::CreateTable(create) => {
            let options = create.columns.iter().flat_map(|column| &column.options);
            let has_not_null = options.clone().any(|given| given.option == ColumnOption::NotNull);
            refuse([
                (!create.constraints.is_empty(), "a table constraint"),
                (has_not_null && create.query.is_some(), "NOT NULL in CREATE TABLE … AS"),
            ])?;
            check_columns(&create.columns)
        }
        ast::Statement::Delete(delete) => {
            let (FromTable::WithFromKeyword(tables) | FromTable::WithoutKeyword(tables)) =
                &delete.from;
            refuse([(delete.limit.is_some(), "DELETE with LIMIT")])?;
            tables.iter().try_for_each(check_target)
        }
        ast::Statement::Update(update) => {
            let mut seen = HashSet::new();
            for assignment in &update.assignments {
                if let AssignmentTarget::ColumnName(name) = &assignment.target {
                    let column =
                        name.0.last().and_then(|part| part.as_ident()).map(tree::normalized);
                    refuse([
                        (name.0.len() > 1, "a qualified name after SET"),
                        (!seen.insert(column), "setting a column twice"),
                    ])?;
                }
            }
            check_target(&update.table)
        }
        ast::Statement::Drop {
            object_type, cascade, restrict, purge, temporary, table, ..
        } => {
            let has_dependents = matches!(object_type, ObjectType::Schema | ObjectType::Database);
            refuse([
                ((*cascade || *restrict) && !has_dependents, "CASCADE or RESTRICT on a table"),
                (*purge, "PURGE"),
                (*temporary, "DROP TEMPORARY"),
                (table.is_some(), "DROP … ON"),
            ])
        }
        ast::Statement::DropFunction(drop) => {
            refuse([(drop.func_desc.len() > 1, "dropping several functions at once")])
        }
        ast::Statement::CreateSchema { with, options, default_collate_spec, clone, .. } => {
            refuse([
                (clone.is_some(), "CLONE"),
                (with.is_some() || options.is_some(), "a schema with options"),
                (default_collate_spec.is_some(), "COLLATE"),
            ])
        }
        ast::Statement::Set(Set::SingleAssignment { variable, .. }) => {
            let name = variable.to_string().to_lowercase();
            let is_for_parser = matches!(
                name.strip_prefix("datafusion.sql_parser."),
                Some("dialect" | "recursion_limit")
            );
            refuse([(is_for_parser, &format!("setting {name}"))])
        }
        _ => Ok(()),
    }
}

fn check_query(query: &mut Query) -> Result<()> {
    if let Some(with) = &query.with {
        for table in &with.cte_tables {
            check_alias(&table.alias)?;
            let body = &table.query;
            if let (true, SetExpr::SetOperation { set_quantifier, .. }) =
                (with.recursive, &*body.body)
            {
                use SetQuantifier::{AllByName, ByName, DistinctByName};
                let has_more = body.with.is_some()
                    || body.order_by.is_some()
                    || body.limit_clause.is_some()
                    || body.fetch.is_some()
                    || !body.pipe_operators.is_empty();
                let by_name = matches!(set_quantifier, ByName | AllByName | DistinctByName);
                refuse([
                    (has_more, "WITH, ORDER BY or LIMIT in a table of WITH RECURSIVE"),
                    (by_name, "UNION BY NAME in a table of WITH RECURSIVE"),
                ])?;
            }
        }
    }
    let sorts_groups = query.pipe_operators.iter().any(|operator| {
        let PipeOperator::Aggregate { full_table_exprs, group_by_expr } = operator else {
            return false;
        };
        let mut keys = full_table_exprs.iter().chain(group_by_expr);
        keys.any(|key| key.order_by != Default::default() || is_number(&key.expr.expr))
    });
    let is_set_operation = matches!(*query.body, SetExpr::SetOperation { .. });
    let has_into = tree::selects(&mut query.body).iter().any(|select| select.into.is_some());
    refuse([
        (query.for_clause.is_some(), "FOR JSON, XML or BROWSE"),
        (query.settings.is_some(), "SETTINGS"),
        (query.format_clause.is_some(), "FORMAT"),
        (sorts_groups, "an order or a position in |> AGGREGATE"),
        (is_set_operation && has_into, "INTO in a set operation"),
    ])
}

fn check_select(select: &Select) -> Result<()> {
    let (GroupByExpr::All(modifiers) | GroupByExpr::Expressions(_, modifiers)) = &select.group_by;
    let has_pattern = select.projection.iter().any(|item| match item {
        SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) => {
            options.opt_ilike.is_some()
        }
        _ => false,
    });
    let by_position =
        matches!(&select.distinct, Some(Distinct::On(keys)) if keys.iter().any(is_number));
    refuse([
        (select.prewhere.is_some(), "PREWHERE"),
        (!select.connect_by.is_empty(), "CONNECT BY"),
        (!modifiers.is_empty(), "a modifier after GROUP BY, rather than GROUP BY ROLLUP (…),"),
        (select.projection.is_empty(), "SELECT without columns"),
        (has_pattern, "* ILIKE"),
        (by_position, "a position in DISTINCT ON"),
    ])
}

fn check_table(table: &TableFactor) -> Result<()> {
    let alias = match table {
        TableFactor::Table { name, alias, args, with_ordinality, partitions, .. } => {
            refuse([
                (!partitions.is_empty(), "PARTITION after a table, rather than a filter,"),
                (*with_ordinality, "WITH ORDINALITY"),
                (args.as_ref().is_some_and(|args| args.settings.is_some()), "SETTINGS"),
                (args.is_some() && name.0.len() > 1, "a qualified table function"),
            ])?;
            alias
        }
        TableFactor::Function { name, alias, args, with_ordinality, .. } => {
            refuse([
                (*with_ordinality, "WITH ORDINALITY"),
                (
                    args.iter().any(|arg| !matches!(arg, FunctionArg::Unnamed(_))),
                    "a named argument",
                ),
                (name.0.len() > 1, "a qualified table function"),
            ])?;
            alias
        }
        TableFactor::Derived { alias, .. }
        | TableFactor::NestedJoin { alias, .. }
        | TableFactor::UNNEST { alias, .. } => alias,
        _ => &None,
    };
    alias.iter().try_for_each(check_alias)
}

fn check_call(call: &Function, state: &SessionState) -> Result<()> {
    let name = call.name.to_string().to_lowercase();
    let FunctionArguments::List(list) = &call.args else { return Ok(()) };
    let is_distinct = list.duplicate_treatment == Some(DuplicateTreatment::Distinct);
    let mut order = Vec::new();
    let mut treats_nulls = call.null_treatment.is_some();
    for clause in &list.clauses {
        match clause {
            FunctionArgumentClause::OrderBy(keys) => order.extend(keys),
            FunctionArgumentClause::IgnoreOrRespectNulls(_) => treats_nulls = true,
            _ => {}
        }
    }
    let has = |kind: fn(&FunctionArgExpr) -> bool| {
        list.args.iter().any(|arg| matches!(arg, FunctionArg::Unnamed(arg) if kind(arg)))
    };
    let is_scalar = state.scalar_functions().contains_key(&name)
        || state.higher_order_functions().contains_key(&name)
        || name == "unnest";
    let is_window_only = call.over.is_some() && state.window_functions().contains_key(&name);
    let has_modifier =
        call.over.is_some() || call.filter.is_some() || !call.within_group.is_empty();
    let ignores_distinct = is_scalar
        || is_window_only
        || NEVER_DISTINCT.iter().any(|start| name.starts_with(start))
        || has(|arg| *arg == FunctionArgExpr::Wildcard);
    let is_percentile = name.contains("percentile") || name.contains("quantile");
    let ignores_order = is_scalar || name == "any_value" || (is_percentile && list.args.len() > 1);
    let has_null_offset = matches!(&name[..], "lag" | "lead")
        && list.args.get(1).is_some_and(|offset| offset.to_string() == "NULL");
    let checked = refuse([
        (call.parameters != FunctionArguments::None, "a second list of arguments"),
        (is_scalar && has_modifier, "OVER, FILTER or WITHIN GROUP"),
        (name == "grouping" && call.filter.is_some(), "FILTER"),
        (is_distinct && ignores_distinct, "DISTINCT"),
        (treats_nulls && !SKIP_NULLS.contains(&name.as_str()), "IGNORE NULLS or RESPECT NULLS"),
        (!order.is_empty() && ignores_order, "ORDER BY"),
        (order.iter().any(|key| is_number(&key.expr)), "ORDER BY a position"),
        (has_null_offset, "an offset of NULL"),
        (has(|arg| matches!(arg, FunctionArgExpr::QualifiedWildcard(_))), "a table's *"),
    ]);
    checked.or_else(|error| not_impl_err!("{name}: {}", error.message()))
}

fn check_expression(expr: &Expr, state: &SessionState) -> Result<()> {
    match expr {
        Expr::Function(call) => check_call(call, state),
        Expr::Cast { data_type, .. } => check_type(data_type),
        Expr::TypedString(literal) => check_type(&literal.data_type),
        Expr::Trim { trim_characters: Some(characters), .. } => {
            refuse([(characters.len() > 1, "trim with more than two arguments")])
        }
        _ => Ok(()),
    }
}

struct Checker<'a>(&'a SessionState);

impl VisitorMut for Checker<'_> {
    type Break = Failure;

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<Failure> {
        flow(check_statement(statement))
    }

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Failure> {
        flow(check_query(query))
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Failure> {
        flow(check_select(select))
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Failure> {
        flow(check_table(table))
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Failure> {
        flow(check_expression(expr, self.0))
    }
}
