//! Planning `*` over thousands of columns.
//!
//! DataFusion's SQL planner formats every pair of names in a select list. But a statement names
//! few columns, and the others only pass through. So while it is planned, each run of those is one
//! placeholder column, and afterwards the placeholders are expanded.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::common::tree_node::Transformed;
use datafusion::common::{Column, Result, ScalarValue};
use datafusion::execution::SessionState;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{Expr, LogicalPlan, Projection, lit};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{
    self, Distinct, GroupByExpr, JoinConstraint, OrderByKind, Query, Select, SelectItem, SetExpr,
    TableFactor, VisitorMut,
};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use parking_lot::Mutex;

use super::tree::{self, Failure, is_number};
use crate::expr::semantics::all_columns;

/// With fewer columns, planning takes milliseconds.
const MIN_COLUMNS: usize = 300;

#[derive(Debug)]
pub(super) struct Placeholders {
    /// Every word of the statement, in lower case.
    words: HashSet<String>,
    /// The columns that each placeholder stands for.
    runs: Mutex<HashMap<String, Vec<String>>>,
}

impl Placeholders {
    /// Makes `state` plan with placeholders, if the statement has a `*` and can have them.
    pub fn install(
        state: &mut SessionState,
        statement: &mut Statement,
    ) -> Result<Option<Arc<Self>>> {
        let mut survey = Survey::default();
        tree::visit(statement, &mut survey)?;
        // In a subquery, DataFusion renames the columns that both sides of a join have.
        if !survey.has_wildcard || survey.counts_columns || (survey.has_join && survey.selects > 1)
        {
            return Ok(None);
        }
        let text = match tree::explained(statement) {
            Statement::CopyTo(copy) => {
                let keys = copy.partitioned_by.iter().map(|key| tree::quoted(key).to_string());
                keys.chain([copy.source.to_string()]).collect::<Vec<_>>().join(" ")
            }
            other => other.to_string(),
        };
        let Ok(tokens) = Tokenizer::new(&GenericDialect, &text).tokenize() else { return Ok(None) };
        let word = |token| {
            if let Token::Word(word) = token { Some(word.value.to_lowercase()) } else { None }
        };
        let this = Arc::new(Self {
            words: tokens.into_iter().filter_map(word).collect(),
            runs: Mutex::default(),
        });
        state.register_relation_planner(this.clone())?;
        Ok(Some(this))
    }

    fn narrow(&self, table: LogicalPlan) -> Result<LogicalPlan> {
        let is_named = |column: &Column| self.words.contains(&column.name.to_lowercase());
        let mut runs = self.runs.lock();
        let mut outputs = Vec::new();
        for run in table.schema().columns().chunk_by(|a, b| !is_named(a) && !is_named(b)) {
            if is_named(&run[0]) {
                outputs.push(run[0].clone().into());
                continue;
            }
            let name = format!("__columns_{}", runs.len());
            outputs.push(lit(ScalarValue::Null).alias_qualified(run[0].relation.clone(), &name));
            runs.insert(name, run.iter().map(|column| column.name.clone()).collect());
        }
        Projection::try_new(outputs, table.into()).map(LogicalPlan::Projection)
    }

    pub fn expand(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let runs = self.runs.lock();
        if runs.is_empty() {
            return Ok(plan);
        }
        let expand_node = |node: LogicalPlan| {
            let LogicalPlan::Projection(projection) = node else {
                return node.recompute_schema().map(Transformed::yes);
            };
            let mut outputs = Vec::new();
            for output in projection.expr {
                match &output {
                    Expr::Alias(alias) if runs.contains_key(&alias.name) => {
                        return Ok(Transformed::yes(Arc::unwrap_or_clone(projection.input)));
                    }
                    Expr::Column(column) if runs.contains_key(&column.name) => {
                        let real = |name| Expr::Column(Column::new(column.relation.clone(), name));
                        outputs.extend(runs[&column.name].iter().map(real));
                    }
                    _ => outputs.push(output),
                }
            }
            // Each later pass would look up every column again.
            if outputs == all_columns(&projection.input) {
                return Ok(Transformed::yes(Arc::unwrap_or_clone(projection.input)));
            }
            Ok(Transformed::yes(LogicalPlan::Projection(Projection::try_new(
                outputs,
                projection.input,
            )?)))
        };
        Ok(plan.transform_up_with_subqueries(expand_node)?.data)
    }
}

impl RelationPlanner for Placeholders {
    fn plan_relation(
        &self,
        mut relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        // The hint, which changes nothing else, keeps the table from coming here again.
        let seen = tree::call("hry_placeholders", []);
        match &mut relation {
            TableFactor::Table { with_hints, .. } if !with_hints.contains(&seen) => {
                with_hints.push(seen)
            }
            _ => return Ok(RelationPlanning::Original(relation.into())),
        }
        let mut table = context.plan(relation)?;
        if table.schema().fields().len() >= MIN_COLUMNS {
            table = self.narrow(table)?;
        }
        Ok(RelationPlanning::Planned(PlannedRelation::new(table, None).into()))
    }
}

#[derive(Default)]
struct Survey {
    has_wildcard: bool,
    /// Whether the meaning depends on columns' positions, or on names that are not written.
    counts_columns: bool,
    has_join: bool,
    selects: usize,
}

impl VisitorMut for Survey {
    type Break = Failure;

    fn pre_visit_statement(&mut self, statement: &mut ast::Statement) -> ControlFlow<Failure> {
        self.counts_columns |= match statement {
            ast::Statement::Query(_) => false,
            ast::Statement::CreateTable(create) => !create.columns.is_empty(),
            ast::Statement::CreateView(create) => !create.columns.is_empty(),
            _ => true,
        };
        ControlFlow::Continue(())
    }

    fn pre_visit_query(&mut self, query: &mut Query) -> ControlFlow<Failure> {
        let sorts_by_position = query.order_by.as_ref().is_some_and(|order| match &order.kind {
            OrderByKind::Expressions(keys) => keys.iter().any(|key| is_number(&key.expr)),
            OrderByKind::All(_) => true,
        });
        let mut common_tables = query.with.iter().flat_map(|with| &with.cte_tables);
        self.counts_columns |= sorts_by_position
            || common_tables.any(|table| !table.alias.columns.is_empty())
            || matches!(*query.body, SetExpr::SetOperation { .. })
            || !query.pipe_operators.is_empty();
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> ControlFlow<Failure> {
        let is_wildcard = |item: &SelectItem| {
            matches!(item, SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..))
        };
        let has_wildcard = select.projection.iter().any(is_wildcard);
        let is_grouped =
            !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
        self.counts_columns |=
            has_wildcard && (is_grouped || matches!(select.distinct, Some(Distinct::On(_))));
        self.has_wildcard |= has_wildcard;
        self.has_join |= select.from.len() > 1;
        self.selects += 1;
        for table in &mut select.from {
            tree::for_each_join(table, &mut |operator| {
                self.has_join = true;
                self.counts_columns |=
                    matches!(tree::join_parts(operator), Some((_, JoinConstraint::Natural)));
            });
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> ControlFlow<Failure> {
        if let TableFactor::Table { alias: Some(alias), .. }
        | TableFactor::Derived { alias: Some(alias), .. } = table
        {
            self.counts_columns |= !alias.columns.is_empty();
        }
        ControlFlow::Continue(())
    }
}
