//! Statements that change the rows of a directory, in ways that DataFusion cannot plan.
//!
//! Each is planned as a query, with all that queries can do, and that plan is then given a sink.

mod query;

use std::sync::Arc;

use arrow::datatypes::{Field, Schema};
use datafusion::catalog::TableProvider;
use datafusion::common::{Result, TableReference, not_impl_err};
use datafusion::datasource::provider_as_source;
use datafusion::execution::SessionState;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{
    DmlStatement, ExprSchemable, LogicalPlan, LogicalPlanBuilder, WriteOp,
};
use datafusion::sql::parser::Statement;
use datafusion::sql::planner::object_name_to_table_reference;
use datafusion::sql::sqlparser::ast::{
    self, FromTable, Insert, ObjectName, TableFactor, TableObject,
};
use query::{Changes, EDITED};

use super::{names, tree};
use crate::expr::semantics::all_columns;
use crate::sql::exec::{Target, edit_target};
use crate::sql::provider::{AddressedTable, HurrayTable, reads_table};
use crate::write::{Action, Edit};

/// What takes the rows of a statement that has become a query.
pub(super) enum Sink {
    Edit {
        edit: Edit,
        is_declared: bool,
    },
    /// `INSERT OVERWRITE`, with the query's own columns.
    NewColumns(Arc<dyn TableProvider>),
}

/// The table that `name` means, if it is a file or directory of ours.
async fn our_table(
    state: &SessionState,
    name: &ObjectName,
) -> Result<Option<Arc<dyn TableProvider>>> {
    let name = object_name_to_table_reference(name.clone(), true)?;
    let table = state.schema_for_ref(name.clone())?.table(name.table()).await?;
    Ok(table.filter(|table| table.is::<HurrayTable>()))
}

fn edited_table(statement: &ast::Statement) -> Option<&TableFactor> {
    match statement {
        ast::Statement::Delete(delete) => match &delete.from {
            FromTable::WithFromKeyword(tables) | FromTable::WithoutKeyword(tables) => {
                tables.first().filter(|_| tables.len() == 1).map(|table| &table.relation)
            }
        },
        ast::Statement::Update(update) => Some(&update.table.relation),
        ast::Statement::Merge(merge) => Some(&merge.table),
        _ => None,
    }
}

/// Makes `statement` a query, if it needs a [`Sink`].
pub(super) async fn rewrite(
    statement: &mut Statement,
    state: &mut SessionState,
) -> Result<Option<Sink>> {
    let Statement::Statement(statement) = tree::explained(statement) else { return Ok(None) };
    if let ast::Statement::Insert(insert) = &**statement {
        let sink = with_new_columns(insert, state).await?;
        if let Some(source) = insert.source.clone().filter(|_| sink.is_some()) {
            **statement = ast::Statement::Query(source);
        }
        return Ok(sink);
    }
    let Some(target @ TableFactor::Table { name, args: None, sample: None, .. }) =
        edited_table(statement)
    else {
        return Ok(None);
    };
    let provider = our_table(state, name).await?;
    let Some(table) = provider.as_ref().and_then(|table| table.downcast_ref::<HurrayTable>())
    else {
        return Ok(None);
    };
    let version = Arc::new(table.version().await?);
    let columns = Arc::clone(&version.dataset.schema);
    state.register_udtf(EDITED, Arc::new(AddressedTable(Arc::clone(&version.dataset))));

    let mut changes = Changes::new(&columns);
    let query = match ast::Statement::clone(statement) {
        ast::Statement::Delete(delete) => changes.of_delete(target, delete)?,
        ast::Statement::Update(update) => changes.of_update(update)?,
        ast::Statement::Merge(merge) => changes.of_merge(merge)?,
        _ => return Ok(None),
    };
    **statement = ast::Statement::Query(query);
    let Changes { actions, reads_all, .. } = changes;
    for (column, field) in columns.fields().iter().enumerate() {
        if table.get_column_default(field.name()).is_some() && is_left_out(&actions, column) {
            return not_impl_err!("MERGE does not apply defaults; give `{}` a value", field.name());
        }
    }
    let edit = Edit { table: version, columns, actions, reads_all };
    Ok(Some(Sink::Edit { edit, is_declared: table.is_declared() }))
}

/// Whether some new rows get no value for `column`.
fn is_left_out(actions: &[Action], column: usize) -> bool {
    let leaves_out = |action: &Action| matches!(action, Action::Insert(assignments) if assignments.iter().all(|it| it.column != column));
    actions.iter().any(leaves_out)
}

/// A directory that is overwritten from itself, with more or fewer columns, takes those.
async fn with_new_columns(insert: &Insert, state: &SessionState) -> Result<Option<Sink>> {
    let (TableObject::TableName(name), Some(source)) = (&insert.table, &insert.source) else {
        return Ok(None);
    };
    let has_more =
        insert.partitioned.is_some() || insert.on.is_some() || insert.returning.is_some();
    if !insert.overwrite || !insert.columns.is_empty() || has_more {
        return Ok(None);
    }
    let Some(provider) = our_table(state, name).await? else { return Ok(None) };
    let Some(table) = provider.downcast_ref::<HurrayTable>().filter(|table| !table.is_declared())
    else {
        return Ok(None);
    };
    let query = Statement::Statement(ast::Statement::Query(source.clone()).into());
    let Ok(rows) = names::plan(state, query).await else { return Ok(None) };
    let has_other_columns = rows.schema().fields().len() != table.schema().fields().len();
    let is_wanted = has_other_columns && reads_table(&rows, table.path())?;
    Ok(is_wanted.then(|| Sink::NewColumns(Arc::clone(&provider))))
}

impl Sink {
    /// Ends the query in `plan`, which may be under `EXPLAIN`.
    pub fn attach(self, mut plan: LogicalPlan) -> Result<LogicalPlan> {
        let query = match &mut plan {
            LogicalPlan::Explain(explain) => &mut explain.plan,
            LogicalPlan::Analyze(analyze) => &mut analyze.input,
            _ => return self.take(plan),
        };
        *query = self.take(LogicalPlan::clone(query))?.into();
        Ok(plan)
    }

    fn take(self, rows: LogicalPlan) -> Result<LogicalPlan> {
        let (name, target, operation, rows): (String, Arc<dyn TableProvider>, _, _) = match self {
            Self::NewColumns(provider) => {
                let Some(table) = provider.downcast_ref::<HurrayTable>() else { return Ok(rows) };
                let target = table.with_columns(Arc::clone(rows.schema().inner()));
                (table.path().to_owned(), Arc::new(target), InsertOp::Overwrite, rows)
            }
            Self::Edit { edit, is_declared } => {
                let name = edit.table.dataset.name.clone();
                let (sink, rows) = typed(edit, is_declared, rows)?;
                (name, Arc::new(sink), InsertOp::Replace, rows)
            }
        };
        let name = TableReference::bare(name);
        let operation = WriteOp::Insert(operation);
        Ok(LogicalPlan::Dml(DmlStatement::new(
            name,
            provider_as_source(target),
            operation,
            rows.into(),
        )))
    }
}

/// Casts the new values to the types of their columns, and lets those hold any NULLs that come.
fn typed(mut edit: Edit, is_declared: bool, changes: LogicalPlan) -> Result<(Target, LogicalPlan)> {
    let mut outputs = all_columns(&changes);
    let mut wanted: Vec<_> =
        changes.schema().fields().iter().map(|field| Field::clone(field)).collect();
    let mut columns: Vec<_> =
        edit.columns.fields().iter().map(|field| Field::clone(field)).collect();
    let assignments = edit.actions.iter().flat_map(|action| match action {
        Action::Delete => &[][..],
        Action::Update(assignments) | Action::Insert(assignments) => assignments,
    });
    for assignment in assignments {
        let column = &mut columns[assignment.column];
        let given = changes.schema().field(assignment.value);
        let value = std::mem::take(&mut outputs[assignment.value]);
        outputs[assignment.value] =
            value.cast_to(column.data_type(), changes.schema())?.alias(given.name());
        wanted[assignment.value] = column.clone().with_nullable(true);
        column.set_nullable(column.is_nullable() || (given.is_nullable() && !is_declared));
    }
    for (index, column) in columns.iter_mut().enumerate().filter(|_| !is_declared) {
        column.set_nullable(column.is_nullable() || is_left_out(&edit.actions, index));
    }
    edit.columns = Schema::new_with_metadata(columns, edit.columns.metadata.clone()).into();
    let changes = LogicalPlanBuilder::from(changes).project(outputs)?.build()?;
    Ok((edit_target(edit, Schema::new(wanted).into()), changes))
}
