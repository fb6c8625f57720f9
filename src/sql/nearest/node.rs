//! A join by distance in a logical plan.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DFSchema, DFSchemaRef, FunctionalDependencies, JoinType, Result};
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{
    Expr, Extension, LogicalPlan, LogicalPlanBuilder, UserDefinedLogicalNode,
    UserDefinedLogicalNodeCore, build_join_schema, ident,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_planner::{ExtensionPlanner, PhysicalPlanner};
use hry_core::kernels::Metric;

use super::exec::NearestJoinExec;
use super::spec::JoinSpec;
use crate::expr::functions::distance::metric_of;
use crate::expr::semantics::all_columns;

/// The last column of the left input and of the right.
const KEYS: [&str; 2] = ["__query", "__vector"];

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct NearestJoin {
    inputs: [LogicalPlan; 2],
    spec: JoinSpec,
    schema: DFSchemaRef,
}

impl PartialOrd for NearestJoin {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        self.inputs.partial_cmp(&other.inputs).filter(|order| order.is_ne() || self == other)
    }
}

fn without_key(input: &LogicalPlan) -> Result<DFSchema> {
    let fields = input.schema().iter().take(input.schema().fields().len() - 1);
    let fields = fields.map(|(qualifier, field)| (qualifier.cloned(), Arc::clone(field)));
    DFSchema::new_with_metadata(fields.collect(), input.schema().metadata().clone())
}

/// If `expr` is a distance between the two sides, its metric and each side's vector.
pub(super) fn distance_between(
    expr: &Expr,
    sides: [&LogicalPlan; 2],
) -> Option<(Metric, [Expr; 2])> {
    let Expr::ScalarFunction(call) = expr else { return None };
    let [first, second] = &call.args[..] else { return None };
    let is_of = |vector: &Expr, side: &LogicalPlan| {
        let columns = vector.column_refs();
        !columns.is_empty() && columns.into_iter().all(|column| side.schema().has_column(column))
    };
    let mut orders = [[first, second], [second, first]].into_iter();
    let vectors = orders.find(|[left, right]| is_of(left, sides[0]) && is_of(right, sides[1]))?;
    Some((metric_of(&call.func)?, vectors.map(Expr::clone)))
}

impl NearestJoin {
    /// A plan with the columns of both `sides`.
    pub fn plan(
        sides: [&LogicalPlan; 2],
        vectors: [Expr; 2],
        spec: JoinSpec,
    ) -> Result<LogicalPlan> {
        let with_key = |side: usize| {
            let columns = all_columns(sides[side])
                .into_iter()
                .chain([vectors[side].clone().alias(KEYS[side])]);
            LogicalPlanBuilder::from(sides[side].clone()).project(columns)?.build()
        };
        let node = Arc::new(Self::new([with_key(0)?, with_key(1)?], spec)?);
        Ok(LogicalPlan::Extension(Extension { node }))
    }

    fn new(inputs: [LogicalPlan; 2], spec: JoinSpec) -> Result<Self> {
        let join_type = if spec.keeps_unmatched { JoinType::Left } else { JoinType::Inner };
        let schema =
            build_join_schema(&without_key(&inputs[0])?, &without_key(&inputs[1])?, &join_type)?;
        // A key of one side is no key of the pairs.
        let schema = schema.with_functional_dependencies(FunctionalDependencies::empty())?;
        Ok(Self { inputs, spec, schema: schema.into() })
    }
}

impl UserDefinedLogicalNodeCore for NearestJoin {
    fn name(&self) -> &str {
        "NearestJoin"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        KEYS.map(ident).into()
    }

    fn fmt_for_explain(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "NearestJoin: {}", self.spec)
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Self::new([inputs.remove(0), inputs.remove(0)], self.spec)
    }

    fn necessary_children_exprs(&self, outputs: &[usize]) -> Option<Vec<Vec<usize>>> {
        let [left_key, right_key] =
            self.inputs.each_ref().map(|input| input.schema().fields().len() - 1);
        let left = outputs.iter().copied().filter(|&output| output < left_key);
        let right = outputs.iter().filter_map(|output| output.checked_sub(left_key));
        Some(vec![left.chain([left_key]).collect(), right.chain([right_key]).collect()])
    }
}

pub(crate) fn has_nearest_join(plan: &LogicalPlan) -> Result<bool> {
    let search = plan.apply_with_subqueries(|node| {
        let is_ours =
            matches!(node, LogicalPlan::Extension(it) if it.node.as_any().is::<NearestJoin>());
        Ok(if is_ours { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    })?;
    Ok(search == TreeNodeRecursion::Stop)
}

pub(crate) struct NearestJoinPlanner;

#[async_trait]
impl ExtensionPlanner for NearestJoinPlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        node: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Arc<dyn ExecutionPlan>],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Arc<dyn ExecutionPlan>>> {
        let join = node.as_any().downcast_ref::<NearestJoin>();
        Ok(join.map(|join| NearestJoinExec::plan(inputs.to_vec(), join.spec)))
    }
}
