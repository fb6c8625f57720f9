//! The query that finds what `DELETE`, `UPDATE` or `MERGE` changes.
//!
//! It gives each affected row's address, the number of the action to take, and the new values:
//!
//! ```sql
//! UPDATE t SET x = x + 1 WHERE id = 7
//! SELECT __address, 0, x + 1 FROM __edited() AS t WHERE id = 7 ORDER BY __address
//! ```

use arrow::datatypes::{FieldRef, Schema};
use datafusion::common::{Result, not_impl_err, plan_datafusion_err, plan_err};
use datafusion::sql::sqlparser::ast::{
    self, AssignmentTarget, BinaryOperator, Delete, Expr, Ident, Join, JoinConstraint,
    JoinOperator, Merge, MergeAction, MergeClause, MergeClauseKind, MergeInsertKind, ObjectName,
    Query, SelectItem, SetExpr, TableFactor, TableWithJoins, Update, UpdateTableFromKind, Value,
};

use crate::sql::provider::ADDRESS;
use crate::sql::statement::scope::pick;
use crate::sql::statement::{long_numbers, merge_stars, tree};
use crate::write::{Action, Assignment};

/// The table function that stands for the edited table.
pub(super) const EDITED: &str = "__edited";
/// Numbers the source's rows, so that new rows keep their order.
const SOURCE_ROW: &str = "__source_row";
/// The columns before the values.
const LEADING_COLUMNS: usize = 2;

pub(super) struct Changes<'a> {
    columns: &'a Schema,
    pub actions: Vec<Action>,
    values: Vec<Expr>,
    /// See [`crate::write::Edit::reads_all`].
    pub reads_all: bool,
}

fn name(name: &str) -> Expr {
    Expr::Identifier(Ident::new(name))
}

fn number(number: usize) -> Expr {
    Expr::value(Value::Number(number.to_string(), false))
}

fn and(left: Expr, right: Expr) -> Expr {
    Expr::BinaryOp { left: left.into(), op: BinaryOperator::And, right: right.into() }
}

/// The first table of `query`, which is a plain `SELECT`.
fn first_table(query: &mut Query) -> &mut TableFactor {
    &mut tree::selects(&mut query.body).swap_remove(0).from[0].relation
}

/// The name by which expressions know a table, if it has one.
fn known_as(table: &TableFactor) -> Option<Ident> {
    match table {
        TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. }
        | TableFactor::Function { alias: Some(alias), .. } => Some(alias.name.clone()),
        TableFactor::Table { name, .. } => name.0.last()?.as_ident().cloned(),
        _ => None,
    }
}

fn renamed(mut table: TableFactor, name: Option<Ident>) -> TableFactor {
    if let TableFactor::Table { alias, .. } | TableFactor::Derived { alias, .. } = &mut table {
        *alias = name.map(|name| tree::alias(&tree::normalized(&name)));
    }
    table
}

fn edited(target: &TableFactor) -> Result<TableFactor> {
    let mut query = tree::parse_query(&format!("SELECT * FROM {EDITED}()"))?;
    Ok(renamed(first_table(&mut query).clone(), known_as(target)))
}

fn alone(relation: TableFactor) -> TableWithJoins {
    TableWithJoins { relation, joins: Vec::new() }
}

impl<'a> Changes<'a> {
    pub fn new(columns: &'a Schema) -> Self {
        Self { columns, actions: Vec::new(), values: Vec::new(), reads_all: false }
    }

    fn column(&self, name: &ObjectName) -> Result<usize> {
        let fields = self.columns.fields().iter().enumerate();
        let ident = name.0.last().and_then(|part| part.as_ident());
        let found = ident.and_then(|ident| pick(ident, fields, |(_, field)| field.name()));
        found
            .map(|(column, _)| column)
            .ok_or_else(|| plan_datafusion_err!("the table has no column {name}"))
    }

    fn assign(
        &mut self,
        values: impl IntoIterator<Item = (usize, Expr)>,
    ) -> Result<Vec<Assignment>> {
        let mut assignments: Vec<Assignment> = Vec::new();
        for (column, mut value) in values {
            if assignments.iter().any(|earlier| earlier.column == column) {
                return plan_err!(
                    "the column `{}` is given two values",
                    self.columns.field(column).name()
                );
            }
            long_numbers::keep_in_value(&mut value);
            assignments.push(Assignment { column, value: LEADING_COLUMNS + self.values.len() });
            self.values.push(value);
        }
        Ok(assignments)
    }

    fn add_update(&mut self, assignments: Vec<ast::Assignment>) -> Result<()> {
        let mut values = Vec::new();
        for ast::Assignment { target, value } in assignments {
            let AssignmentTarget::ColumnName(name) = target else {
                return not_impl_err!("SET takes one column at a time");
            };
            values.push((self.column(&name)?, value));
        }
        let assignments = self.assign(values)?;
        self.actions.push(Action::Update(assignments));
        Ok(())
    }

    fn query(
        &mut self,
        action: Expr,
        from: Vec<TableWithJoins>,
        filter: Option<Expr>,
        order: &str,
    ) -> Result<Box<Query>> {
        let mut query =
            tree::parse_query(&format!("SELECT {ADDRESS} AS __row FROM t ORDER BY {order}"))?;
        if let SetExpr::Select(select) = &mut *query.body {
            let outputs = [action].into_iter().chain(std::mem::take(&mut self.values)).enumerate();
            select.projection.extend(outputs.map(|(index, expr)| SelectItem::ExprWithAlias {
                expr,
                alias: Ident::new(format!("__change_{index}")),
            }));
            select.from = from;
            select.selection = filter;
        }
        Ok(query)
    }

    pub fn of_delete(&mut self, target: &TableFactor, delete: Delete) -> Result<Box<Query>> {
        let has_more = delete.returning.is_some() || delete.output.is_some();
        if has_more || !delete.order_by.is_empty() || !delete.tables.is_empty() {
            return not_impl_err!("DELETE takes only USING and WHERE");
        }
        self.actions.push(Action::Delete);
        let from = [vec![alone(edited(target)?)], delete.using.unwrap_or_default()].concat();
        self.query(number(0), from, delete.selection, "__row")
    }

    pub fn of_update(&mut self, update: Update) -> Result<Box<Query>> {
        let has_more = update.returning.is_some() || update.output.is_some() || update.or.is_some();
        if has_more || !update.order_by.is_empty() || update.limit.is_some() {
            return not_impl_err!("UPDATE takes only SET, FROM and WHERE");
        }
        self.add_update(update.assignments)?;
        let mut from = vec![alone(edited(&update.table.relation)?)];
        if let Some(UpdateTableFromKind::BeforeSet(more) | UpdateTableFromKind::AfterSet(more)) =
            update.from
        {
            from.extend(more);
        }
        self.query(number(0), from, update.selection, "__row")
    }

    /// Gives each column the source's column of the same name.
    fn assign_all(&mut self, source: Option<&Ident>) -> Result<Vec<Assignment>> {
        let Some(source) = source else { return plan_err!("give the source of MERGE a name") };
        let value = |field: &FieldRef| {
            Expr::CompoundIdentifier(vec![source.clone(), tree::quoted(field.name())])
        };
        self.assign(self.columns.fields().iter().map(value).enumerate())
    }

    fn add_clause(&mut self, action: MergeAction, source: Option<&Ident>) -> Result<()> {
        match action {
            MergeAction::Update(update) if merge_stars::is_star(&update) => {
                let assignments = self.assign_all(source)?;
                self.actions.push(Action::Update(assignments));
            }
            MergeAction::Insert(insert)
                if insert.kind == MergeInsertKind::Row
                    && insert.columns.is_empty()
                    && insert.insert_predicate.is_none() =>
            {
                let assignments = self.assign_all(source)?;
                self.actions.push(Action::Insert(assignments));
            }
            MergeAction::Delete { .. } => self.actions.push(Action::Delete),
            MergeAction::Update(update)
                if update.update_predicate.is_none() && update.delete_predicate.is_none() =>
            {
                self.add_update(update.assignments)?;
            }
            MergeAction::Insert(insert) if insert.insert_predicate.is_none() => {
                let mut columns: Vec<_> =
                    insert.columns.iter().map(|name| self.column(name)).collect::<Result<_>>()?;
                if columns.is_empty() {
                    columns.extend(0..self.columns.fields().len());
                }
                let row = match insert.kind {
                    MergeInsertKind::Values(mut values) if values.rows.len() == 1 => {
                        values.rows.remove(0).content
                    }
                    _ => return not_impl_err!("INSERT in MERGE takes one row of VALUES"),
                };
                if row.len() != columns.len() {
                    return plan_err!(
                        "INSERT has {} values for {} columns",
                        row.len(),
                        columns.len()
                    );
                }
                let assignments = self.assign(columns.into_iter().zip(row))?;
                self.actions.push(Action::Insert(assignments));
            }
            _ => {
                return not_impl_err!(
                    "a clause of MERGE takes its condition after AND, not after WHERE"
                );
            }
        }
        Ok(())
    }

    pub fn of_merge(&mut self, merge: Merge) -> Result<Box<Query>> {
        if merge.output.is_some() || merge.clauses.is_empty() {
            return not_impl_err!("MERGE takes one or more WHEN clauses, and no RETURNING");
        }
        let has = |kinds: &[MergeClauseKind]| {
            merge.clauses.iter().any(|it| kinds.contains(&it.clause_kind))
        };
        let adds_rows = has(&[MergeClauseKind::NotMatched, MergeClauseKind::NotMatchedByTarget]);
        let finds_unmatched = has(&[MergeClauseKind::NotMatchedBySource]);
        self.reads_all = adds_rows || finds_unmatched;
        let on = JoinConstraint::On(*merge.on);
        let join_operator = match (adds_rows, finds_unmatched) {
            (false, false) => JoinOperator::Inner(on),
            (true, false) => JoinOperator::LeftOuter(on),
            (false, true) => JoinOperator::RightOuter(on),
            (true, true) => JoinOperator::FullOuter(on),
        };

        let source_name = known_as(&merge.source);
        let has_several = merge.clauses.len() > 1;
        let mut conditions: Vec<Expr> = Vec::new();
        for MergeClause { clause_kind, predicate, action, .. } in merge.clauses {
            let kind = match clause_kind {
                MergeClauseKind::Matched => and(
                    Expr::IsNotNull(name(ADDRESS).into()),
                    Expr::IsNotNull(name(SOURCE_ROW).into()),
                ),
                MergeClauseKind::NotMatchedBySource => Expr::IsNull(name(SOURCE_ROW).into()),
                _ => Expr::IsNull(name(ADDRESS).into()),
            };
            let condition = predicate.into_iter().fold(kind, and);
            let first_value = self.values.len();
            self.add_clause(action, source_name.as_ref())?;
            // A value that may fail is computed only for the rows of its own clause.
            let is_computed = |value: &&mut Expr| {
                !matches!(value, Expr::Identifier(_) | Expr::CompoundIdentifier(_) | Expr::Value(_))
            };
            for value in
                self.values[first_value..].iter_mut().filter(|it| has_several && is_computed(it))
            {
                let earlier = conditions.iter().map(|it| (it.clone(), Expr::value(Value::Null)));
                *value =
                    tree::case(earlier.chain([(condition.clone(), tree::take(value))]).collect());
            }
            conditions.push(condition);
        }
        let action = tree::case(conditions.into_iter().zip((0..).map(number)).collect());

        let mut numbered =
            tree::parse_query(&format!("SELECT *, row_number() OVER () AS {SOURCE_ROW} FROM t"))?;
        *first_table(&mut numbered) = merge.source;
        let source =
            TableFactor::Derived { lateral: false, subquery: numbered, alias: None, sample: None };
        let target = Join { relation: edited(&merge.table)?, global: false, join_operator };
        let from =
            vec![TableWithJoins { relation: renamed(source, source_name), joins: vec![target] }];
        let filter = Expr::IsNotNull(action.clone().into());
        self.query(action, from, Some(filter), &format!("__row NULLS LAST, {SOURCE_ROW}"))
    }
}
