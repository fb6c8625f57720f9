//! Resolving the names of columns where DataFusion would fail, or pick the wrong one.
//!
//! - It lowercases a name without quotes, so `userId` is not found. Here such a name is put in
//!   quotes, in the spelling of the only column that it can mean.
//! - After `RIGHT JOIN … USING (id)` or `FULL JOIN`, it takes `id` from one side, where it may be
//!   NULL. Here `USING` becomes `ON`, and `id` becomes `coalesce(a.id, b.id)`.
//!
//! This needs the tables' columns, and so opens them once more. A statement is therefore resolved
//! only if it has such a join, a `* REPLACE` or an alias within a sort key, or
//! if DataFusion fails to plan it.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::FieldRef;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DataFusionError, Result, plan_err};
use datafusion::execution::SessionState;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{
    self, AccessExpr, AssignmentTarget, BinaryOperator, Expr, FromTable, Ident, JoinConstraint,
    OrderBy, OrderByKind, Query, Select, SelectItem, SelectItemQualifiedWildcardKind, SetExpr,
    TableAlias, TableFactor, TableObject, TableWithJoins, Value, VisitMut, VisitorMut,
    WildcardAdditionalOptions,
};

use super::scope::{Column, Merge, Scope, excluded_names, last_ident, respell, respell_fields};
use super::tree::{self, Failure, JoinKind, flow, normalized, quoted};
use super::{second_try, sort_keys};

pub(super) async fn plan(state: &SessionState, mut statement: Statement) -> Result<LogicalPlan> {
    let mut survey = Survey::default();
    tree::visit(&mut statement, &mut survey)?;
    if !survey.must_resolve {
        match state.statement_to_plan(statement.clone()).await {
            // A file that cannot be opened would only fail again.
            Err(error) if !matches!(error.find_root(), DataFusionError::External(_)) => {}
            Ok(plan) if has_unknown_sort_key(&plan)? => {}
            planned => return planned,
        }
    }
    let aggregates = state.aggregate_functions().keys().cloned().collect();
    let mut resolver = Resolver { aggregates, ..Resolver::default() };
    for (key, table) in survey.tables {
        let query = ast::Statement::Query(tree::select_all(|own| *own = table)?);
        // The name may be that of a table of `WITH`. Any other failure shows in the real planning.
        if let Ok(plan) = state.statement_to_plan(Statement::Statement(query.into())).await {
            let column = |field: &FieldRef| Column {
                field: Some(Arc::clone(field)),
                ..Column::named(field.name().clone())
            };
            resolver.tables.insert(key, plan.schema().fields().iter().map(column).collect());
        }
    }
    resolver.statement(&mut statement)?;
    match state.statement_to_plan(statement.clone()).await {
        Err(error) if second_try::may_help(&error) => {
            second_try::plan(state, statement).await.or(Err(error))
        }
        planned => planned,
    }
}

/// An `ORDER BY` by a column that does not exist gets through planning, and fails only later.
fn has_unknown_sort_key(plan: &LogicalPlan) -> Result<bool> {
    let mut found = false;
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::Sort(sort) = node {
            let mut columns = sort.expr.iter().flat_map(|key| key.expr.column_refs());
            found |= columns.any(|column| !sort.input.schema().has_column(column));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(found)
}

/// A named table or a table function, without what does not change its columns.
fn bare_table(table: &TableFactor) -> Option<TableFactor> {
    let mut table = matches!(table, TableFactor::Table { .. }).then(|| table.clone())?;
    if let TableFactor::Table { alias, sample, .. } = &mut table {
        *alias = None;
        *sample = None;
    }
    Some(table)
}

/// Whether a join of a kind that `counts` has `USING` or `NATURAL`.
fn has_using(tables: &mut [TableWithJoins], counts: fn(JoinKind) -> bool) -> bool {
    let mut found = false;
    for table in tables {
        tree::for_each_join(table, &mut |operator| {
            found |= tree::join_parts(operator).is_some_and(|(kind, constraint)| {
                counts(kind)
                    && matches!(constraint, JoinConstraint::Using(_) | JoinConstraint::Natural)
            });
        });
    }
    found
}

fn is_outer(kind: JoinKind) -> bool {
    matches!(kind, JoinKind::Left | JoinKind::Right | JoinKind::Full)
}

/// Finds the tables of a statement, and whether DataFusion would get its names wrong in silence.
#[derive(Default)]
struct Survey {
    tables: HashMap<String, TableFactor>,
    must_resolve: bool,
}

impl VisitorMut for Survey {
    type Break = Failure;

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Failure> {
        self.tables.extend(bare_table(table).map(|table| (table.to_string(), table)));
        ControlFlow::Continue(())
    }

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<Failure> {
        let ast::Statement::Insert(insert) = statement else { return ControlFlow::Continue(()) };
        let TableObject::TableName(name) = &insert.table else { return ControlFlow::Continue(()) };
        flow(tree::select_all_from(name.clone()).and_then(|mut query| tree::walk(&mut query, self)))
    }

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Failure> {
        if let (SetExpr::Select(select), Some(order)) = (&*query.body, &mut query.order_by) {
            self.must_resolve |= sort_keys::use_alias(select, order, |_| true);
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Failure> {
        let replaces = select.projection.iter().any(|item| match item {
            SelectItem::Wildcard(options) | SelectItem::QualifiedWildcard(_, options) => {
                options.opt_replace.is_some()
            }
            _ => false,
        });
        self.must_resolve |= replaces || has_using(&mut select.from, is_outer);
        ControlFlow::Continue(())
    }
}

#[derive(Default)]
struct Resolver {
    /// The columns of each named table, by its text.
    tables: HashMap<String, Vec<Column>>,
    /// The tables of each enclosing `WITH`.
    common_tables: Vec<(String, Vec<Column>)>,
    /// What an expression can name. Later scopes hide earlier ones.
    scopes: Vec<Scope>,
    /// How far a walk is inside subqueries, which were resolved when it met them.
    subquery_depth: usize,
    generated_names: usize,
    aggregates: HashSet<String>,
}

/// The columns under the names that an alias gives them.
fn renamed(mut columns: Vec<Column>, alias: &TableAlias) -> Vec<Column> {
    for (position, given) in alias.columns.iter().enumerate() {
        match columns.get_mut(position) {
            Some(column) => column.name = normalized(&given.name),
            None => columns.push(Column::named(normalized(&given.name))),
        }
    }
    columns
}

fn respell_in(scope: &Scope, ident: &mut Ident) {
    if let Some(column) = scope.find(ident) {
        respell(ident, &column.name);
    }
}

impl Resolver {
    fn statement(&mut self, statement: &mut Statement) -> Result<()> {
        match tree::explained(statement) {
            Statement::CopyTo(copy) => {
                let CopyToSource::Query(query) = &mut copy.source else { return Ok(()) };
                let outputs = Scope::of_table(None, self.query(query)?);
                for key in &mut copy.partitioned_by {
                    let exact = outputs.find(&quoted(key));
                    if let Some(column) = exact.or_else(|| outputs.find(&Ident::new(&*key))) {
                        key.clone_from(&column.name);
                    }
                }
                Ok(())
            }
            Statement::Statement(statement) => {
                self.target(statement)?;
                tree::walk(statement, self)
            }
            _ => Ok(()),
        }
    }

    /// Resolves the columns that a statement changes.
    fn target(&mut self, statement: &mut ast::Statement) -> Result<()> {
        match statement {
            ast::Statement::Insert(insert) => {
                let columns = self.tables.get(&insert.table.to_string()).cloned();
                let scope = Scope::of_table(None, columns.unwrap_or_default());
                let names = insert.columns.iter_mut().filter_map(last_ident);
                names.for_each(|name| respell_in(&scope, name));
            }
            ast::Statement::Update(update) => {
                let scope = self.from(std::slice::from_mut(&mut update.table))?;
                for assignment in &mut update.assignments {
                    if let AssignmentTarget::ColumnName(name) = &mut assignment.target {
                        last_ident(name).into_iter().for_each(|name| respell_in(&scope, name));
                    }
                }
                self.scopes.push(scope);
            }
            ast::Statement::Delete(delete) => {
                let (FromTable::WithFromKeyword(tables) | FromTable::WithoutKeyword(tables)) =
                    &mut delete.from;
                let scope = self.from(tables)?;
                self.scopes.push(scope);
            }
            _ => {}
        }
        Ok(())
    }

    /// Resolves a query, and gives its columns. One that is computed and has no alias is left out.
    fn query(&mut self, query: &mut Query) -> Result<Vec<Column>> {
        let outer_tables = self.common_tables.len();
        for table in query.with.iter_mut().flat_map(|with| &mut with.cte_tables) {
            let columns = renamed(self.query(&mut table.query)?, &table.alias);
            self.common_tables.push((normalized(&table.alias.name), columns));
        }
        let columns = self.body(&mut query.body, query.order_by.as_mut())?;
        self.common_tables.truncate(outer_tables);
        Ok(columns)
    }

    fn body(&mut self, body: &mut SetExpr, order: Option<&mut OrderBy>) -> Result<Vec<Column>> {
        let columns = match body {
            SetExpr::Select(select) => return self.select(select, order),
            SetExpr::Query(query) => self.query(query)?,
            SetExpr::SetOperation { left, right, .. } => {
                let columns = self.body(left, None)?;
                self.body(right, None)?;
                columns
            }
            SetExpr::Values(values) => {
                tree::walk(values, self)?;
                let width = values.rows.first().map_or(0, |row| row.content.len());
                (1..=width).map(|number| Column::named(format!("column{number}"))).collect()
            }
            _ => Vec::new(),
        };
        if let Some(order) = order {
            self.within(Scope::of_table(None, columns.clone()), order)?;
        }
        Ok(columns)
    }

    fn within(&mut self, scope: Scope, node: &mut impl VisitMut) -> Result<()> {
        self.scopes.push(scope);
        let outcome = tree::walk(node, self);
        self.scopes.pop();
        outcome
    }

    fn select(
        &mut self,
        select: &mut Select,
        mut order: Option<&mut OrderBy>,
    ) -> Result<Vec<Column>> {
        let inputs = self.from(&mut select.from)?;
        self.scopes.push(inputs.clone());
        tree::walk(&mut select.selection, self)?;
        let mut columns = Vec::new();
        for item in std::mem::take(&mut select.projection) {
            select.projection.extend(self.select_item(item, &inputs, &mut columns)?);
        }

        // The later clauses see the aliases too, though only `ORDER BY name` prefers them.
        let outputs = Scope::of_table(None, columns.clone());
        self.scopes.insert(self.scopes.len() - 1, outputs.clone());
        tree::walk(&mut select.distinct, self)?;
        tree::walk(&mut select.group_by, self)?;
        tree::walk(&mut select.having, self)?;
        tree::walk(&mut select.qualify, self)?;
        if let Some(OrderBy { kind: OrderByKind::Expressions(keys), .. }) = &mut order {
            for key in keys {
                match &mut key.expr {
                    Expr::Identifier(name) if outputs.find(name).is_some() => {
                        respell_in(&outputs, name)
                    }
                    other => tree::walk(other, self)?,
                }
            }
        }
        if let Some(order) = order
            && sort_keys::use_alias(select, order, |name| inputs.find(name).is_some())
        {
            let is_aggregate = |expr: &Expr| {
                matches!(expr, Expr::Function(call) if call.over.is_none()
                    && self.aggregates.contains(&call.name.to_string().to_lowercase()))
            };
            sort_keys::move_into_select(select, order, &inputs, is_aggregate)?;
        }
        self.scopes.truncate(self.scopes.len() - 2);
        Ok(columns)
    }

    /// Resolves one item of a select list, which may become several, and adds its `columns`.
    fn select_item(
        &mut self,
        mut item: SelectItem,
        inputs: &Scope,
        columns: &mut Vec<Column>,
    ) -> Result<Vec<SelectItem>> {
        let source = match &item {
            SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => match expr {
                Expr::Identifier(name) => inputs.find(name),
                Expr::CompoundIdentifier(names) if names.len() == 2 => {
                    inputs.find_in(&names[0], &names[1])
                }
                _ => None,
            },
            _ => None,
        };
        tree::walk(&mut item, self)?;
        match &mut item {
            SelectItem::UnnamedExpr(expr) => {
                columns.extend(source.cloned());
                if let Some(Column { name, merge: Merge::Into(_), .. }) = source
                    && matches!(expr, Expr::Nested(_))
                {
                    item =
                        SelectItem::ExprWithAlias { expr: tree::take(expr), alias: quoted(name) };
                }
            }
            SelectItem::ExprWithAlias { alias, .. } => {
                let field = source.and_then(|source| source.field.clone());
                columns.push(Column { field, ..Column::named(normalized(alias)) });
            }
            SelectItem::Wildcard(options) => {
                let visible = inputs.columns.iter().filter(|column| column.is_visible());
                columns.extend(wildcard(visible.cloned().collect(), options)?);
                if inputs.columns.iter().any(|column| !column.is_visible()) {
                    return Ok(inputs.spell_wildcard(options));
                }
            }
            SelectItem::QualifiedWildcard(
                SelectItemQualifiedWildcardKind::ObjectName(name),
                options,
            ) => {
                let table = last_ident(name).map(|name| normalized(name));
                let own = inputs.columns.iter().filter(|column| column.table == table);
                columns.extend(wildcard(own.cloned().collect(), options)?);
            }
            _ => {}
        }
        Ok(vec![item])
    }

    fn from(&mut self, tables: &mut [TableWithJoins]) -> Result<Scope> {
        // The two sides may spell a column in different cases, which only `ON` can say.
        let merges = has_using(tables, |kind| is_outer(kind) || matches!(kind, JoinKind::Inner));
        let mut scope = Scope::default();
        for table in tables {
            // A lateral subquery sees the tables before it.
            self.scopes.push(scope.clone());
            scope.extend(self.joined(table, merges)?);
            self.scopes.pop();
        }
        Ok(scope)
    }

    /// With `merges`, every `USING` and `NATURAL` becomes `ON`.
    fn joined(&mut self, table: &mut TableWithJoins, merges: bool) -> Result<Scope> {
        let mut left = self.table(&mut table.relation, merges)?;
        for join in &mut table.joins {
            self.scopes.push(left.clone());
            let mut right = self.table(&mut join.relation, merges)?;
            self.scopes.pop();
            let Some((kind, constraint)) = tree::join_parts(&mut join.join_operator) else {
                left.extend(right);
                continue;
            };
            let keys = match constraint {
                JoinConstraint::Natural => Some(left.shared_names(&right)),
                JoinConstraint::Using(names) => {
                    let mut written = Vec::new();
                    for name in names.iter_mut().filter_map(last_ident) {
                        written.push(name.clone());
                        respell_in(&left, name);
                    }
                    Some(written)
                }
                JoinConstraint::On(condition) => {
                    let mut both = left.clone();
                    both.extend(right.clone());
                    self.within(both, condition)?;
                    None
                }
                JoinConstraint::None => None,
            };
            if let Some(keys) = keys.filter(|_| merges) {
                let mut condition = Expr::value(Value::Boolean(true));
                for key in &keys {
                    let equal = left.merge(&mut right, key, kind)?.into();
                    condition = Expr::BinaryOp {
                        left: condition.into(),
                        op: BinaryOperator::And,
                        right: equal,
                    };
                }
                *constraint = JoinConstraint::On(condition);
            }
            match kind {
                JoinKind::OnlyLeft => {}
                JoinKind::OnlyRight => left = right,
                _ => left.extend(right),
            }
        }
        Ok(left)
    }

    /// With `needs_name`, a table that has none is given one.
    fn table(&mut self, table: &mut TableFactor, needs_name: bool) -> Result<Scope> {
        let known = bare_table(table).and_then(|bare| self.tables.get(&bare.to_string()).cloned());
        let (columns, own_name, alias) = match table {
            TableFactor::Table { name, alias, args, .. } => {
                let own_name =
                    last_ident(name).filter(|_| args.is_none()).map(|name| normalized(name));
                let common =
                    self.common_tables.iter().rfind(|(name, _)| Some(name) == own_name.as_ref());
                (
                    common.map(|(_, columns)| columns.clone()).or(known).unwrap_or_default(),
                    own_name,
                    alias,
                )
            }
            TableFactor::Derived { subquery, alias, .. } => (self.query(subquery)?, None, alias),
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let scope = self.joined(table_with_joins, needs_name)?;
                if alias.is_none() {
                    return Ok(scope);
                }
                (scope.columns, None, alias)
            }
            TableFactor::UNNEST { array_exprs, alias, .. } => {
                tree::walk(array_exprs, self)?;
                (Vec::new(), None, alias)
            }
            TableFactor::Function { alias, .. } => (Vec::new(), None, alias),
            _ => return Ok(Scope::default()),
        };
        if needs_name && own_name.is_none() && alias.is_none() {
            self.generated_names += 1;
            *alias = Some(tree::alias(&format!("__table_{}", self.generated_names)));
        }
        Ok(match alias {
            Some(alias) => Scope::of_table(Some(normalized(&alias.name)), renamed(columns, alias)),
            None => Scope::of_table(own_name, columns),
        })
    }

    /// Respells `table.column.field…` or `column.field…`. Gives the value of a merged column.
    fn path(&self, mut names: Vec<&mut Ident>) -> Option<Expr> {
        for scope in self.scopes.iter().rev() {
            let qualified = names.get(1).and_then(|name| scope.find_in(names[0], name));
            let Some(column) = qualified.or_else(|| scope.find(names[0])) else { continue };
            let is_bare = names.len() == 1;
            let mut rest = names.drain(usize::from(qualified.is_some())..);
            respell(rest.next()?, &column.name);
            respell_fields(column.field.as_ref(), rest);
            return match &column.merge {
                Merge::Into(value) if is_bare => Some(Expr::Nested(value.clone())),
                _ => None,
            };
        }
        None
    }
}

/// Resolves the options of a `*` over `columns`, and gives those that it leaves.
fn wildcard(columns: Vec<Column>, options: &mut WildcardAdditionalOptions) -> Result<Vec<Column>> {
    let mut scope = Scope::of_table(None, columns);
    let mut replaced = Vec::new();
    for item in options.opt_replace.iter_mut().flat_map(|replace| &mut replace.items) {
        // DataFusion compares the name as it is written, and does nothing if no column has it.
        match scope.find(&item.column_name) {
            Some(column) if !replaced.contains(&column.name) => {
                item.column_name = quoted(&column.name);
                replaced.push(column.name.clone());
            }
            None if scope.columns.is_empty() => {}
            _ => {
                return plan_err!(
                    "REPLACE must name each column once, but has {}",
                    item.column_name
                );
            }
        }
    }
    for name in excluded_names(options) {
        respell_in(&scope, name);
        scope.columns.retain(|column| column.name != normalized(name));
    }
    Ok(scope.columns)
}

impl VisitorMut for Resolver {
    type Break = Failure;

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Failure> {
        if self.subquery_depth == 0 {
            flow(self.query(query).map(drop))?;
        }
        self.subquery_depth += 1;
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, _: &mut Query) -> ControlFlow<Failure> {
        self.subquery_depth -= 1;
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<Failure> {
        let names = match expr {
            _ if self.subquery_depth > 0 => Vec::new(),
            Expr::Identifier(name) => vec![name],
            Expr::CompoundIdentifier(names) => names.iter_mut().collect(),
            Expr::CompoundFieldAccess { root, access_chain } => {
                let fields = access_chain.iter_mut().map_while(|access| match access {
                    AccessExpr::Dot(field) => Some(field),
                    AccessExpr::Subscript(_) => None,
                });
                fn ident(expr: &mut Expr) -> Option<&mut Ident> {
                    if let Expr::Identifier(name) = expr { Some(name) } else { None }
                }
                let names: Vec<_> =
                    [&mut **root].into_iter().chain(fields).map_while(ident).collect();
                if names.len() > 1 { names } else { Vec::new() }
            }
            _ => Vec::new(),
        };
        if !names.is_empty()
            && let Some(merged) = self.path(names)
        {
            *expr = merged;
        }
        ControlFlow::Continue(())
    }
}
