//! The text of views and prepared statements, which are planned again when they are used.
//!
//! DataFusion keeps only their plans. A view then reads a table that has since been replaced, and
//! `EXECUTE` casts each value to a type that was guessed without it, so that 5.5 becomes 5.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::{Arc, Weak};

use datafusion::catalog::TableProvider;
use datafusion::common::{Result, TableReference, plan_err};
use datafusion::datasource::ViewTable;
use datafusion::execution::SessionState;
use datafusion::logical_expr::{CreateView, DdlStatement, LogicalPlan};
use datafusion::optimizer::AnalyzerRule;
use datafusion::optimizer::analyzer::type_coercion::TypeCoercion;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, DataType, Expr, Value, visit_expressions_mut};
use parking_lot::Mutex;

use super::tree;

/// Views of views that go deeper than this refer to themselves.
const MAX_VIEW_DEPTH: usize = 64;

#[derive(Clone)]
struct Prepared {
    statement: ast::Statement,
    types: Vec<DataType>,
}

#[derive(Clone)]
struct View {
    creation: Statement,
    /// The tables and views that it was planned on.
    sources: Vec<(TableReference, Weak<dyn TableProvider>)>,
}

/// Kept in the configuration of a session.
#[derive(Default)]
pub(crate) struct SavedStatements {
    prepared: Mutex<HashMap<String, Prepared>>,
    /// By the definition that each one's table shows.
    views: Mutex<HashMap<String, View>>,
}

/// The table or view of that name, unless it is a path.
async fn registered(state: &SessionState, name: &TableReference) -> Option<Arc<dyn TableProvider>> {
    let schema = state.schema_for_ref(name.clone()).ok()?;
    schema.table_exist(name.table()).then_some(())?;
    schema.table(name.table()).await.ok()?
}

impl SavedStatements {
    pub(super) fn of(state: &SessionState) -> Arc<Self> {
        state.config().get_extension().unwrap_or_default()
    }

    /// Turns `EXECUTE` into the statement that was prepared, with the values in place.
    pub(super) fn spell_out(&self, statement: &mut Statement) -> Result<()> {
        let Statement::Statement(statement) = tree::explained(statement) else { return Ok(()) };
        let ast::Statement::Execute { name: Some(name), parameters, .. } = &**statement else {
            return Ok(());
        };
        let Some(mut prepared) =
            self.prepared.lock().get(&name.to_string().to_lowercase()).cloned()
        else {
            return Ok(());
        };
        let mut expected = prepared.types.len();
        let _ = visit_expressions_mut(&mut prepared.statement, |expr| {
            if let Expr::Value(literal) = expr
                && let Value::Placeholder(name) = &literal.value
                && let Some(Ok(position @ 1..)) = name.strip_prefix('$').map(str::parse::<usize>)
            {
                expected = expected.max(position);
                if let Some(value) = parameters.get(position - 1).cloned() {
                    *expr = match prepared.types.get(position - 1) {
                        Some(data_type) => tree::cast(value, data_type.clone()),
                        None => Expr::Nested(value.into()),
                    };
                }
            }
            ControlFlow::<()>::Continue(())
        });
        if parameters.len() != expected {
            return plan_err!("{name} takes {expected} parameters, but got {}", parameters.len());
        }
        **statement = prepared.statement;
        Ok(())
    }

    /// Notes what `statement`, which was planned as `plan`, creates or removes.
    pub(super) async fn record(
        &self,
        state: &SessionState,
        statement: Statement,
        plan: &LogicalPlan,
    ) -> Result<()> {
        if let LogicalPlan::Ddl(DdlStatement::CreateView(CreateView {
            definition: Some(text),
            ..
        })) = plan
        {
            let mut sources = Vec::new();
            for name in sources_of(state, &statement)? {
                if let Some(source) = registered(state, &name).await {
                    sources.push((name, Arc::downgrade(&source)));
                }
            }
            self.views.lock().insert(text.clone(), View { creation: statement, sources });
            return Ok(());
        }
        let Statement::Statement(statement) = statement else { return Ok(()) };
        let mut prepared = self.prepared.lock();
        match *statement {
            ast::Statement::Prepare { name, data_types, statement } => {
                let new = Prepared { statement: *statement, types: data_types };
                prepared.entry(name.to_string().to_lowercase()).or_insert(new);
            }
            ast::Statement::Deallocate { name, .. } => {
                prepared.remove(&name.to_string().to_lowercase());
            }
            _ => {}
        }
        Ok(())
    }

    /// Plans again the views that `statement` reads, if their sources were replaced or dropped.
    pub(super) async fn refresh_views(
        &self,
        context: &SessionContext,
        state: &SessionState,
        statement: &Statement,
        depth: usize,
    ) -> Result<()> {
        if self.views.lock().is_empty() {
            return Ok(());
        }
        for name in sources_of(state, statement)? {
            let Some(table) = registered(state, &name).await else { continue };
            let saved = |text| self.views.lock().get(text).cloned();
            let Some(view) = table.get_table_definition().and_then(saved) else { continue };
            if depth == MAX_VIEW_DEPTH {
                return plan_err!("the view {name} is defined by itself");
            }
            Box::pin(self.refresh_views(context, state, &view.creation, depth + 1)).await?;
            let mut is_stale = false;
            for (source, planned) in &view.sources {
                let current = registered(state, source).await;
                is_stale |= current.is_none_or(|table| !Arc::downgrade(&table).ptr_eq(planned));
            }
            if is_stale
                && let LogicalPlan::Ddl(DdlStatement::CreateView(fresh)) =
                    Box::pin(super::plan(context, view.creation, HashMap::new())).await?
            {
                let rows = TypeCoercion::new()
                    .analyze(Arc::unwrap_or_clone(fresh.input), state.config_options())?;
                context.deregister_table(name.clone())?;
                context.register_table(name, Arc::new(ViewTable::new(rows, fresh.definition)))?;
            }
        }
        Ok(())
    }
}

/// Whether [`SavedStatements::record`] needs the statement.
pub(super) fn is_recorded(statement: &Statement) -> bool {
    use ast::Statement::{CreateView, Deallocate, Prepare};
    matches!(statement, Statement::Statement(statement)
        if matches!(**statement, CreateView(_) | Prepare { .. } | Deallocate { .. }))
}

/// The tables that a statement reads, without the view that it may create.
fn sources_of(state: &SessionState, statement: &Statement) -> Result<Vec<TableReference>> {
    if let Statement::Statement(inner) = statement
        && let ast::Statement::CreateView(view) = &**inner
    {
        let query = Statement::Statement(ast::Statement::Query(view.query.clone()).into());
        return state.resolve_table_references(&query);
    }
    state.resolve_table_references(statement)
}
