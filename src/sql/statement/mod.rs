//! From text to plans.
//!
//! Some of DataFusion's faults can be seen only in the syntax tree, or before types are coerced, so
//! [`plan`] mends a statement on its way:
//!
//! 1. [`syntax`] spells out what DataFusion would misread, and [`clauses`] refuses what it would
//!    drop.
//! 2. [`names`] finds columns whose case differs, and the merged columns of outer joins.
//! 3. After DataFusion has planned it, [`comparisons`], [`multisets`] and [`zones`] give numbers,
//!    `EXCEPT ALL` and time zones the meanings that they have in DuckDB.

mod clauses;
mod comparisons;
mod edits;
mod long_numbers;
mod merge_stars;
mod multisets;
mod names;
mod operands;
mod order_by_all;
mod parse;
mod saved;
mod scope;
mod second_try;
mod secrets;
mod sort_keys;
mod syntax;
mod tree;
mod wide_tables;
mod windows;
mod zones;

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{CreateView, DdlStatement, LogicalPlan};
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{Value, ValueWithSpan, VisitorMut};
pub use parse::{STACK_BYTES, parse};
pub(super) use saved::SavedStatements;
pub use secrets::may_hold_secret;
pub(super) use syntax::ValuesPlanner;

use super::nearest;
use super::provider::with_lasting_tables;

/// Plans `statement` as `hry sql` does, giving each `$name` its value in `parameters`.
///
/// Unlike DataFusion's own planning, it refuses clauses that would be ignored, finds columns whose
/// names differ only in case, and reads times in the session's zone. A string or integer parameter
/// can stand wherever a literal must, such as in `read_hurray($path)`, and `EXPLAIN` shows no
/// credentials from `OPTIONS`.
pub async fn plan(
    context: &SessionContext,
    mut statement: Statement,
    parameters: HashMap<String, ScalarValue>,
) -> Result<LogicalPlan> {
    let mut state = context.state();
    let zone = &mut state.config_mut().options_mut().execution.time_zone;
    let zone = zone.get_or_insert_with(|| super::DEFAULT_ZONE.to_owned()).clone();

    secrets::protect(&mut statement, false)?;
    if !parameters.is_empty() {
        tree::visit(&mut statement, &mut BindParameters(&parameters))?;
    }
    let saved = SavedStatements::of(&state);
    saved.spell_out(&mut statement)?;
    saved.refresh_views(context, &state, &statement, 0).await?;
    let as_written = saved::is_recorded(&statement).then(|| statement.clone());

    windows::inline(&mut statement)?;
    syntax::rewrite(&mut statement)?;
    clauses::refuse_ignored(&mut statement, &state)?;

    let sink = edits::rewrite(&mut statement, &mut state).await?;
    let placeholders = wide_tables::Placeholders::install(&mut state, &mut statement)?;
    let mut plan = names::plan(&state, statement).await?;
    if let Some(placeholders) = placeholders {
        plan = placeholders.expand(plan)?;
    }
    if !parameters.is_empty() {
        plan = plan.with_param_values(parameters)?;
    }
    if let LogicalPlan::Ddl(DdlStatement::CreateView(CreateView { input, .. })) = &mut plan {
        *input = with_lasting_tables(LogicalPlan::clone(input))?.into();
    }
    let spell_out = |node| {
        let node = nearest::syntax::plan_join(order_by_all::expand(node))?.data;
        multisets::count_duplicates(node).map(Transformed::yes)
    };
    let mut plan = comparisons::align_all(plan)?.transform_up_with_subqueries(spell_out)?.data;
    if let Some(sink) = sink {
        plan = sink.attach(plan)?;
    }
    let plan = zones::in_session_zone(plan, &zone, state.config_options())?;
    if let Some(statement) = as_written {
        saved.record(&state, statement, &plan).await?;
    }
    Ok(plan)
}

/// A value becomes a node of the syntax tree, and is never parsed.
struct BindParameters<'a>(&'a HashMap<String, ScalarValue>);

impl VisitorMut for BindParameters<'_> {
    type Break = tree::Failure;

    fn pre_visit_value(&mut self, literal: &mut ValueWithSpan) -> ControlFlow<Self::Break> {
        if let Value::Placeholder(name) = &literal.value {
            match name.strip_prefix('$').and_then(|name| self.0.get(name)) {
                Some(ScalarValue::Utf8(Some(text))) => {
                    literal.value = Value::SingleQuotedString(text.clone());
                }
                Some(ScalarValue::Int64(Some(number))) => {
                    literal.value = Value::Number(number.to_string(), false);
                }
                _ => {}
            }
        }
        ControlFlow::Continue(())
    }
}
