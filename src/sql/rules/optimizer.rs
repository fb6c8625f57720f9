//! Holding back those of DataFusion's logical rules that change answers, and a last step after all.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::common::{NullEquality, Result, not_impl_err};
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::logical_expr::{DmlStatement, LogicalPlan, LogicalPlanBuilder, WriteOp, lit};
use datafusion::optimizer::extract_equijoin_predicate::ExtractEquijoinPredicate;
use datafusion::optimizer::{ApplyOrder, OptimizerConfig, OptimizerContext, OptimizerRule};
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};

use super::Plan;
use crate::expr::semantics::{guards, subqueries};
use crate::sql::nearest::{NearestJoinPlanner, has_nearest_join, threshold};

type Rule = Arc<dyn OptimizerRule + Send + Sync>;

const REMOVED: [&str; 3] = [
    // These move the fields of structs below projections that rename, and below outer joins.
    "extract_leaf_expressions",
    "push_down_leaf_projections",
    // It gives `x` and `CAST(x AS INT)` one name.
    "eliminate_group_by_constant",
];

pub(super) fn install(builder: &mut SessionStateBuilder) {
    let rules = &mut builder.optimizer().get_or_insert_default().rules;
    rules.retain(|rule| !REMOVED.contains(&rule.name()));
    for rule in rules {
        let restraint = match rule.name() {
            "simplify_expressions" => Restraint::NotWhilePreparing,
            "extract_equijoin_predicate" => Restraint::NoEqualNulls,
            _ => continue,
        };
        *rule = Arc::new(Restrained { rule: Arc::clone(rule), restraint });
    }
    // `x IS TRUE` is never NULL, but its physical form says that it may be.
    let config = builder.config().get_or_insert_default();
    config.options_mut().execution.skip_physical_aggregate_schema_check = true;
    let planner = builder.query_planner();
    *planner = Some(Arc::new(Finishing(planner.take())));
}

#[derive(Debug)]
enum Restraint {
    /// `PREPARE` optimizes a plan that was not analyzed, in which constants would still wrap.
    NotWhilePreparing,
    /// Whether NULLs match is one flag for all keys of a join, and later rules add keys to a join
    /// and carry the flag to others. So `IS NOT DISTINCT FROM` becomes a key only at the end.
    NoEqualNulls,
}

#[derive(Debug)]
struct Restrained {
    rule: Rule,
    restraint: Restraint,
}

fn matches_nulls(plan: &LogicalPlan) -> bool {
    matches!(plan, LogicalPlan::Join(join) if join.null_equality == NullEquality::NullEqualsNull)
}

impl OptimizerRule for Restrained {
    fn name(&self) -> &str {
        self.rule.name()
    }

    fn apply_order(&self) -> Option<ApplyOrder> {
        self.rule.apply_order()
    }

    fn rewrite(
        &self,
        plan: LogicalPlan,
        config: &dyn OptimizerConfig,
    ) -> Result<Transformed<LogicalPlan>> {
        match self.restraint {
            Restraint::NotWhilePreparing if config.query_execution_start_time().is_none() => {
                Ok(Transformed::no(plan))
            }
            Restraint::NoEqualNulls if matches!(plan, LogicalPlan::Join(_)) => {
                let rewritten = self.rule.rewrite(plan.clone(), config)?;
                Ok(if matches_nulls(&rewritten.data) { Transformed::no(plan) } else { rewritten })
            }
            _ => self.rule.rewrite(plan, config),
        }
    }
}

/// DataFusion gives `DELETE` and `UPDATE` the filters that it finds in their input, and changes all
/// rows if the optimizer has turned those into anything else.
fn check_changed_rows(plan: LogicalPlan) -> Result<Transformed<LogicalPlan>> {
    let LogicalPlan::Dml(DmlStatement { op: WriteOp::Delete | WriteOp::Update, input, .. }) = &plan
    else {
        return Ok(Transformed::no(plan));
    };
    let mut has_rows = true;
    input.apply(|node| {
        match node {
            LogicalPlan::EmptyRelation(_) => has_rows = false,
            LogicalPlan::Filter(_)
            | LogicalPlan::Projection(_)
            | LogicalPlan::SubqueryAlias(_)
            | LogicalPlan::TableScan(_) => {}
            _ => return not_impl_err!("a subquery cannot choose the rows to change in memory"),
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    if has_rows {
        return Ok(Transformed::no(plan));
    }
    Ok(Transformed::yes(
        LogicalPlanBuilder::empty(true).project([lit(0u64).alias("count")])?.build()?,
    ))
}

/// What must wait until the optimizer is done.
pub(crate) fn finish_logical_plan(plan: &LogicalPlan) -> Result<LogicalPlan> {
    if !matches!(plan, LogicalPlan::Explain(_)) {
        subqueries::refuse_leftovers(plan)?;
    }
    let context = OptimizerContext::new();
    let finish_node = |node| {
        let node = ExtractEquijoinPredicate::new().rewrite(node, &context)?;
        node.transform_data(threshold::plan_join)?.transform_data(check_changed_rows)
    };
    guards::short_circuit(plan.clone().transform_up_with_subqueries(finish_node)?.data)
}

/// Finishes a logical plan, and passes it to the planner that the session had.
#[derive(Debug)]
struct Finishing(Option<Arc<dyn QueryPlanner + Send + Sync>>);

#[async_trait]
impl QueryPlanner for Finishing {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        let plan = finish_logical_plan(plan)?;
        match &self.0 {
            Some(planner) if !has_nearest_join(&plan)? => {
                planner.create_physical_plan(&plan, session).await
            }
            _ => physical_planner().create_physical_plan(&plan, session).await,
        }
    }
}

/// DataFusion's own, which also knows our logical nodes.
pub(crate) fn physical_planner() -> DefaultPhysicalPlanner {
    DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(NearestJoinPlanner)])
}
