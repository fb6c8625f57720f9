//! Subqueries as joins.
//!
//! DataFusion makes a join of a correlated subquery by pulling its conditions to the top. That is
//! fast, and right for the few shapes in [`simple`], which are left to it. Every other subquery is
//! computed once for each distinct combination of the outer columns that it uses, its [`domain`],
//! and the results are joined back to the outer rows. This is the method of Neumann and Kemper's
//! "Unnesting Arbitrary Queries".

mod domain;
mod nulls;
mod outer_types;
mod repeatable;
mod simple;

use std::sync::Arc;

use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{Result, not_impl_err};
use datafusion::functions_aggregate::expr_fn::{count, first_value};
use datafusion::logical_expr::{
    Expr, Filter, Join, JoinType, LogicalPlan, LogicalPlanBuilder, SubqueryAlias, ident, lit,
};
use datafusion::optimizer::rewrite_set_comparison::RewriteSetComparison;
use datafusion::optimizer::{OptimizerContext, OptimizerRule};

use self::domain::Domain;
pub(crate) use self::outer_types::OuterTypes;
use super::internal::Internal;
use super::{all_columns, map_named_expressions};

fn rows_of(subquery: &Expr) -> Option<&LogicalPlan> {
    match subquery {
        Expr::Exists(test) => Some(&test.subquery.subquery),
        Expr::InSubquery(test) => Some(&test.subquery.subquery),
        Expr::SetComparison(test) => Some(&test.subquery.subquery),
        Expr::ScalarSubquery(scalar) => Some(&scalar.subquery),
        _ => None,
    }
}

fn is_subquery(expr: &Expr) -> bool {
    rows_of(expr).is_some()
}

/// Whether any part of the node's own expressions `matches`.
fn has_expression(node: &LogicalPlan, matches: impl Fn(&Expr) -> bool) -> Result<bool> {
    let search = node.apply_expressions(|expr| {
        let is_found = expr.exists(|part| Ok(matches(part)))?;
        Ok(if is_found { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    })?;
    Ok(search == TreeNodeRecursion::Stop)
}

fn is_correlated(plan: &LogicalPlan) -> bool {
    plan.exists(|node| Ok(node.contains_outer_reference())).unwrap_or(true)
}

/// Turns into joins all the subqueries that DataFusion would refuse or answer wrongly.
pub(super) fn unnest(plan: LogicalPlan) -> Result<LogicalPlan> {
    let has_subquery = |node: &LogicalPlan| {
        Ok(matches!(node, LogicalPlan::Subquery(_)) || has_expression(node, is_subquery)?)
    };
    if !plan.exists(has_subquery)? {
        return Ok(plan);
    }
    // `ANY` and `ALL` become `EXISTS`.
    let plan = RewriteSetComparison::new().rewrite(plan, &OptimizerContext::new())?.data;
    let mut unnester = Unnester::default();
    Ok(plan.transform_up_with_subqueries(|node| unnester.node(node).map(Transformed::yes))?.data)
}

#[derive(Default)]
struct Unnester {
    names_made: usize,
}

impl Unnester {
    fn new_name(&mut self) -> String {
        self.names_made += 1;
        format!("__subquery_{}", self.names_made)
    }

    /// Rewrites one node, whose inputs and subqueries are done.
    fn node(&mut self, node: LogicalPlan) -> Result<LogicalPlan> {
        let node = match node {
            LogicalPlan::Join(join) => self.join(join)?,
            other => other,
        };
        if !has_expression(&node, is_subquery)? {
            return Ok(node);
        }
        let node = nulls::spell_out_nulls(node)?;
        let keeps_columns = match node {
            LogicalPlan::Join(join) => return self.outer_join(join),
            LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_) => false,
            LogicalPlan::Filter(_) | LogicalPlan::Sort(_) | LogicalPlan::Window(_) => true,
            _ => return Ok(node),
        };
        let place = simple::Place::of(&node);
        let columns = all_columns(&node);
        let outer = node.inputs()[0].clone();
        let mut joined = None;
        let mut replace = |expr: Expr| {
            if !is_subquery(&expr) || simple::is_simple(&expr, place, outer.schema()) {
                return Ok(Transformed::no(expr));
            }
            let rows = joined.take().unwrap_or_else(|| outer.clone());
            let (rows, value) = self.attach(expr, &outer, rows)?;
            joined = Some(rows);
            Ok(Transformed::yes(value))
        };
        let node = map_named_expressions(node, |expr| Ok(expr.transform_up(&mut replace)?.data))?;
        let Some(joined) = joined else { return Ok(node) };
        let node = node.with_new_exprs(node.expressions(), vec![joined])?;
        if keeps_columns {
            LogicalPlanBuilder::from(node).project(columns)?.build()
        } else {
            Ok(node)
        }
    }

    /// Joins the results of `subquery` to `rows`, which are those of `outer` with more columns.
    /// Gives the joined rows, and the expression that has the subquery's value there.
    fn attach(
        &mut self,
        subquery: Expr,
        outer: &LogicalPlan,
        rows: LogicalPlan,
    ) -> Result<(LogicalPlan, Expr)> {
        let Some(inner) = rows_of(&subquery) else { return Ok((rows, subquery)) };
        let name = self.new_name();
        let domain = Domain::new(&name, inner, outer)?;
        let results = LogicalPlanBuilder::from(domain.evaluate(inner)?);
        let first_column = || all_columns(inner).remove(0);
        let value = format!("{name}_value");
        let matches = format!("{name}_matches");
        let is_found = |negated| {
            if negated { ident(&matches).is_null() } else { ident(&matches).is_not_null() }
        };

        let mut keys = domain.columns();
        let mut aggregates = vec![count(lit(1)).alias(&matches)];
        let mut conditions = domain.matches_outer_row();
        let (results, answer) = match &subquery {
            Expr::InSubquery(test) => {
                let columns = keys.iter().cloned().chain([first_column().alias(&value)]);
                let results = results.project(columns)?;
                keys.push(ident(&value));
                conditions.push(Expr::clone(&test.expr).eq(ident(&value)));
                (results, is_found(test.negated))
            }
            Expr::Exists(test) if keys.is_empty() => {
                let has_rows = ident(&matches).gt(lit(0i64));
                (results.limit(0, Some(1))?, if test.negated { !has_rows } else { has_rows })
            }
            Expr::Exists(test) => (results, is_found(test.negated)),
            _ => {
                aggregates.push(first_value(first_column(), Vec::new()).alias(&value));
                (results, Internal::OnlyRow.call(vec![ident(&matches), ident(&value)]))
            }
        };
        let results = results.aggregate(keys, aggregates)?.build()?;
        conditions.push(lit(true));
        let rows = LogicalPlanBuilder::from(rows).join_on(results, JoinType::Left, conditions)?;
        Ok((rows.build()?, answer))
    }

    /// Unnests a `LATERAL` side, and moves a condition with a subquery to a filter.
    fn join(&mut self, mut join: Join) -> Result<LogicalPlan> {
        let has_subquery = |condition: &mut Expr| {
            join.join_type == JoinType::Inner
                && condition.exists(|part| Ok(is_subquery(part))).unwrap_or(true)
        };
        let condition = join.filter.take_if(has_subquery);
        let joined = match lateral_rows(&join.right)? {
            Some(inner) => self.lateral(join, &inner)?,
            None => LogicalPlan::Join(join),
        };
        Ok(match condition {
            Some(condition) => LogicalPlan::Filter(Filter::try_new(condition, joined.into())?),
            None => joined,
        })
    }

    /// Attaches each subquery of an outer join's condition to the side whose columns it uses.
    fn outer_join(&mut self, mut join: Join) -> Result<LogicalPlan> {
        let outer = [Arc::clone(&join.left), Arc::clone(&join.right)];
        let mut sides = outer.clone();
        let replace = |expr: Expr| {
            let Some(inner) = rows_of(&expr) else { return Ok(Transformed::no(expr)) };
            let references = inner.all_out_ref_exprs();
            let mut used = expr.column_refs();
            used.extend(references.iter().filter_map(|reference| match reference {
                Expr::OuterReferenceColumn(_, column) => Some(column),
                _ => None,
            }));
            let is_unused =
                |side: &LogicalPlan| !used.iter().any(|one| side.schema().has_column(one));
            let side = match outer.each_ref().map(|side| is_unused(side)) {
                [_, true] => 0,
                [true, false] => 1,
                [false, false] => {
                    return not_impl_err!(
                        "a subquery in ON cannot use both sides of an outer join"
                    );
                }
            };
            let (rows, value) =
                self.attach(expr, &outer[side], LogicalPlan::clone(&sides[side]))?;
            sides[side] = rows.into();
            Ok(Transformed::yes(value))
        };
        join.filter = Some(join.filter.unwrap_or(lit(true)).transform_up(replace)?.data);
        let [left, right] = sides;
        LogicalPlanBuilder::from(left)
            .join_on(Arc::unwrap_or_clone(right), join.join_type, domain::conditions(&join))?
            .project(join.schema.columns().into_iter().map(Expr::Column))?
            .build()
    }

    fn lateral(&mut self, join: Join, inner: &LogicalPlan) -> Result<LogicalPlan> {
        let domain = Domain::new(&self.new_name(), inner, &join.left)?;
        let mut conditions = domain.matches_outer_row();
        if !conditions.is_empty() && !domain::follows_left_rows(join.join_type) {
            return not_impl_err!("a {} join cannot be LATERAL", join.join_type);
        }
        conditions.extend(domain::conditions(&join));
        LogicalPlanBuilder::from(join.left)
            .join_on(domain.evaluate(inner)?, join.join_type, conditions)?
            .project(join.schema.columns().into_iter().map(Expr::Column))?
            .build()
    }
}

/// The rows of one side of a join, if it is `LATERAL`.
fn lateral_rows(side: &LogicalPlan) -> Result<Option<LogicalPlan>> {
    Ok(match side {
        LogicalPlan::Subquery(lateral) => Some(LogicalPlan::clone(&lateral.subquery)),
        LogicalPlan::SubqueryAlias(named) => lateral_rows(&named.input)?
            .map(|rows| SubqueryAlias::try_new(Arc::new(rows), named.alias.clone()))
            .transpose()?
            .map(LogicalPlan::SubqueryAlias),
        _ => None,
    })
}

/// Explains the subqueries that are still no joins after the optimizer.
pub(crate) fn refuse_leftovers(plan: &LogicalPlan) -> Result<()> {
    let is_leftover = |expr: &Expr| match expr {
        Expr::ScalarSubquery(subquery) => !subquery.outer_ref_columns.is_empty(),
        other => is_subquery(other),
    };
    plan.apply_with_subqueries(|node| {
        if has_expression(node, is_leftover)? {
            return not_impl_err!("this subquery cannot stand here; write it as a join");
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(())
}
