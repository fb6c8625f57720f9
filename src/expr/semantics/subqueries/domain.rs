//! Computing a correlated subquery for all outer rows at once.
//!
//! The domain is the table of the distinct outer values that the subquery uses. It is joined to the
//! subquery's tables, and each operator above them then works within each of its rows: groups gain
//! its columns as keys, windows as partitions, and joins as conditions.

use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Column, NullEquality, Result, ScalarValue, not_impl_err};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::{
    Aggregate, Distinct, DistinctOn, Expr, ExprFunctionExt, ExprSchemable, FetchType, Join,
    JoinType, Limit, LogicalPlan, LogicalPlanBuilder, Operator, Projection, SkipType, SortExpr,
    binary_expr, ident, lit, when,
};

use super::repeatable::covering_rows;
use crate::expr::kernels::floats::has_floats;
use crate::expr::semantics::{all_columns, map_named_expressions, type_of};

/// The aggregates that give 0 for no rows. All others give NULL.
const COUNTS: [&str; 3] = ["approx_distinct", "count", "regr_count"];

struct OuterValue {
    /// The column that the subquery names.
    column: Column,
    /// That column, in the type that the subquery expects.
    value: Expr,
    /// Its name in the domain.
    name: String,
}

pub(super) struct Domain {
    values: Vec<OuterValue>,
    rows: LogicalPlan,
}

/// Whether each row of such a join comes from a row of its left side.
pub(super) fn follows_left_rows(join_type: JoinType) -> bool {
    use JoinType::{Inner, Left, LeftAnti, LeftSemi};
    matches!(join_type, Inner | Left | LeftSemi | LeftAnti)
}

/// All that a pair of rows must meet. There is always something, as an outer join needs.
pub(super) fn conditions(join: &Join) -> Vec<Expr> {
    let operator = match join.null_equality {
        NullEquality::NullEqualsNull => Operator::IsNotDistinctFrom,
        NullEquality::NullEqualsNothing => Operator::Eq,
    };
    let keys = join.on.iter().cloned().map(|(left, right)| binary_expr(left, operator, right));
    keys.chain([join.filter.clone().unwrap_or(lit(true))]).collect()
}

fn is_same(left: Expr, right: Expr) -> Expr {
    binary_expr(left, Operator::IsNotDistinctFrom, right)
}

impl Domain {
    /// The values of `outer` that `inner` uses, in columns whose names start with `prefix`.
    pub fn new(prefix: &str, inner: &LogicalPlan, outer: &LogicalPlan) -> Result<Self> {
        let mut values: Vec<OuterValue> = Vec::new();
        for reference in inner.all_out_ref_exprs() {
            // The others belong to a query further out, which has a domain of its own.
            if let Expr::OuterReferenceColumn(field, column) = reference
                && outer.schema().has_column(&column)
                && values.iter().all(|known| known.column != column)
            {
                let value =
                    Expr::Column(column.clone()).cast_to(field.data_type(), outer.schema())?;
                values.push(OuterValue {
                    column,
                    value,
                    name: format!("{prefix}_{}", values.len()),
                });
            }
        }
        if values.is_empty() {
            return Ok(Self { values, rows: LogicalPlanBuilder::empty(true).build()? });
        }
        let uses_floats = values.iter().any(|one| has_floats(&type_of(&one.value, outer.schema())));
        let rows = LogicalPlanBuilder::from(covering_rows(outer, uses_floats)?)
            .project(values.iter().map(|one| one.value.clone().alias(&one.name)))?
            .distinct()?
            .build()?;
        Ok(Self { values, rows })
    }

    pub fn columns(&self) -> Vec<Expr> {
        self.values.iter().map(|one| ident(&one.name)).collect()
    }

    /// The conditions that pair an outer row with its results.
    pub fn matches_outer_row(&self) -> Vec<Expr> {
        self.values.iter().map(|one| is_same(one.value.clone(), ident(&one.name))).collect()
    }

    /// The rows of `plan` for each row of the domain, whose columns come last.
    pub fn evaluate(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        if self.values.is_empty() {
            return Ok(plan.clone());
        }
        let rows = if self.is_used_by(plan) {
            self.evaluate_node(self.bind(plan.clone())?)?
        } else {
            LogicalPlanBuilder::from(plan.clone()).cross_join(self.rows.clone())?
        };
        rows.project(all_columns(plan).into_iter().chain(self.columns()))?.build()
    }

    fn name_of(&self, expr: &Expr) -> Option<&str> {
        let Expr::OuterReferenceColumn(_, column) = expr else { return None };
        self.values.iter().find(|one| one.column == *column).map(|one| one.name.as_str())
    }

    fn is_used_by(&self, plan: &LogicalPlan) -> bool {
        plan.all_out_ref_exprs().iter().any(|reference| self.name_of(reference).is_some())
    }

    /// Makes the expressions of one node use the domain's columns.
    fn bind(&self, node: LogicalPlan) -> Result<LogicalPlan> {
        let bind_part = |part: Expr| {
            Ok(match self.name_of(&part) {
                Some(name) => Transformed::yes(ident(name)),
                None => Transformed::no(part),
            })
        };
        map_named_expressions(node, |expr| Ok(expr.transform_up(bind_part)?.data))
    }

    fn input(&self, plan: &LogicalPlan) -> Result<LogicalPlanBuilder> {
        self.evaluate(plan).map(LogicalPlanBuilder::from)
    }

    fn evaluate_node(&self, node: LogicalPlan) -> Result<LogicalPlanBuilder> {
        match node {
            LogicalPlan::Filter(filter) => self.input(&filter.input)?.filter(filter.predicate),
            LogicalPlan::Projection(projection) => {
                self.project(self.evaluate(&projection.input)?, projection.expr)
            }
            LogicalPlan::SubqueryAlias(alias) => {
                let renamed = all_columns(&alias.input).into_iter().zip(alias.schema.columns());
                let renamed = renamed.map(|(old, new)| old.alias_qualified(new.relation, new.name));
                self.project(self.evaluate(&alias.input)?, renamed.collect())
            }
            LogicalPlan::Sort(sort) => match sort.fetch {
                Some(fetch) => self.take(&sort.input, &sort.expr, 0, Some(fetch)),
                None => self.input(&sort.input),
            },
            LogicalPlan::Limit(limit) => self.limit(limit),
            LogicalPlan::Aggregate(aggregate) => self.aggregate(aggregate),
            LogicalPlan::Distinct(Distinct::All(input)) => self.input(&input)?.distinct(),
            LogicalPlan::Distinct(Distinct::On(distinct)) => self.distinct_on(distinct),
            LogicalPlan::Window(window) => {
                let calls = window.window_expr.into_iter().map(|call| self.partitioned(call));
                self.input(&window.input)?.window(calls.collect::<Result<Vec<_>>>()?)
            }
            LogicalPlan::Unnest(unnest) => self
                .input(&unnest.input)?
                .unnest_columns_with_options(unnest.exec_columns, unnest.options),
            LogicalPlan::Join(join) => self.join(join),
            LogicalPlan::Union(union) => {
                let mut rows = self.input(&union.inputs[0])?;
                for branch in &union.inputs[1..] {
                    rows = rows.union(self.evaluate(branch)?)?;
                }
                let renamed = rows.schema().columns().into_iter().zip(union.schema.columns());
                let renamed = renamed
                    .map(|(old, new)| Expr::Column(old).alias_qualified(new.relation, new.name));
                self.project(rows.build()?, renamed.collect())
            }
            _ => not_impl_err!("a subquery cannot use an outer column in VALUES or WITH RECURSIVE"),
        }
    }

    fn project(&self, input: LogicalPlan, mut values: Vec<Expr>) -> Result<LogicalPlanBuilder> {
        values.extend(self.columns());
        Ok(LogicalPlan::Projection(Projection::try_new(values, input.into())?).into())
    }

    /// A window call that stays within one row of the domain, under its old name.
    fn partitioned(&self, call: Expr) -> Result<Expr> {
        let name = call.schema_name().to_string();
        let Expr::WindowFunction(mut call) = call.unalias_nested().data else {
            return not_impl_err!("a subquery cannot use an outer column below {name}");
        };
        call.params.partition_by.extend(self.columns());
        Ok(Expr::WindowFunction(call).alias(name))
    }

    fn limit(&self, limit: Limit) -> Result<LogicalPlanBuilder> {
        let (SkipType::Literal(skip), FetchType::Literal(fetch)) =
            (limit.get_skip_type()?, limit.get_fetch_type()?)
        else {
            return not_impl_err!("the LIMIT and OFFSET of a correlated subquery must be numbers");
        };
        match &*limit.input {
            // The sort that decides may lie below, by keys that this leaves out.
            LogicalPlan::Projection(projection) => {
                let limit = LogicalPlan::Limit(Limit { input: projection.input.clone(), ..limit });
                let mut projection = projection.clone();
                projection.input = limit.into();
                self.input(&LogicalPlan::Projection(projection))
            }
            LogicalPlan::Sort(sort) if sort.fetch.is_none() => {
                let keys = self.bind(LogicalPlan::clone(&limit.input))?.expressions();
                let keys = sort.expr.iter().zip(keys).map(|(key, bound)| key.with_expr(bound));
                self.take(&sort.input, &keys.collect::<Vec<_>>(), skip, fetch)
            }
            other => self.take(other, &[], skip, fetch),
        }
    }

    /// For each row of the domain, `fetch` rows of `input` after the first `skip`.
    fn take(
        &self,
        input: &LogicalPlan,
        order: &[SortExpr],
        skip: usize,
        fetch: Option<usize>,
    ) -> Result<LogicalPlanBuilder> {
        const POSITION: &str = "__position";
        let position =
            row_number().partition_by(self.columns()).order_by(order.to_vec()).build()?;
        let last = fetch.map_or(u64::MAX, |fetch| skip.saturating_add(fetch) as u64);
        self.input(input)?
            .window([position.alias(POSITION)])?
            .filter(ident(POSITION).gt(lit(skip as u64)).and(ident(POSITION).lt_eq(lit(last))))
    }

    fn distinct_on(&self, distinct: DistinctOn) -> Result<LogicalPlanBuilder> {
        let keys = self.columns().into_iter().chain(distinct.on_expr).collect();
        let values = distinct.select_expr.into_iter().chain(self.columns()).collect();
        let order = distinct.sort_expr.map(|order| {
            self.columns().into_iter().map(|key| key.sort(true, true)).chain(order).collect()
        });
        self.input(&distinct.input)?.distinct_on(keys, values, order)
    }

    fn aggregate(&self, aggregate: Aggregate) -> Result<LogicalPlanBuilder> {
        if aggregate.group_expr.iter().any(|key| matches!(key, Expr::GroupingSet(_))) {
            return not_impl_err!("a subquery cannot use an outer column below grouping sets");
        }
        let keys = aggregate.group_expr.iter().cloned().chain(self.columns());
        let groups = self.input(&aggregate.input)?.aggregate(keys, aggregate.aggr_expr.clone())?;
        if !aggregate.group_expr.is_empty() {
            return Ok(groups);
        }
        // Without GROUP BY there is a result even where no row matched.
        let (groups, is_own_group) = self.set_apart(groups.build()?)?;
        let mut values = Vec::new();
        for (call, (qualifier, field)) in
            aggregate.aggr_expr.into_iter().zip(aggregate.schema.iter())
        {
            let mut value = Expr::Column((qualifier, field).into());
            if matches!(call.unalias_nested().data, Expr::AggregateFunction(call) if COUNTS.contains(&call.func.name()))
            {
                let zero = lit(ScalarValue::new_zero(field.data_type())?);
                value = when(value.clone().is_null(), zero).otherwise(value)?.alias(field.name());
            }
            values.push(value);
        }
        let rows = LogicalPlanBuilder::from(self.rows.clone());
        self.project(rows.join_on(groups, JoinType::Left, is_own_group)?.build()?, values)
    }

    fn twin(name: &str) -> String {
        format!("{name}_right")
    }

    /// Renames the domain's columns in the right side of a join, and gives the conditions that tie
    /// them to those of the left.
    fn set_apart(&self, right: LogicalPlan) -> Result<(LogicalPlan, Vec<Expr>)> {
        let own = self.columns();
        let kept = all_columns(&right).into_iter().filter(|column| !own.contains(column));
        let names = self.values.iter().map(|one| one.name.as_str());
        let twins = names.clone().map(|name| ident(name).alias(Self::twin(name)));
        let right = LogicalPlanBuilder::from(right).project(kept.chain(twins))?.build()?;
        Ok((right, names.map(|name| is_same(ident(name), ident(Self::twin(name)))).collect()))
    }

    fn join(&self, join: Join) -> Result<LogicalPlanBuilder> {
        let left = self.input(&join.left)?;
        let mut conditions = conditions(&join);
        if follows_left_rows(join.join_type) && !self.is_used_by(&join.right) {
            return left.join_on(LogicalPlan::clone(&join.right), join.join_type, conditions);
        }
        let (right, ties) = self.set_apart(self.evaluate(&join.right)?)?;
        conditions.extend(ties);
        let rows = left.join_on(right, join.join_type, conditions)?;
        if follows_left_rows(join.join_type) {
            return Ok(rows);
        }
        let mut values: Vec<_> = join.schema.columns().into_iter().map(Expr::Column).collect();
        for OuterValue { name, .. } in &self.values {
            let mut value = ident(Self::twin(name));
            if join.join_type == JoinType::Full {
                value = when(ident(name).is_not_null(), ident(name)).otherwise(value)?;
            }
            values.push(value.alias(name));
        }
        rows.project(values)
    }
}
