//! Keeping wide rows within memory, and within Arrow's 32-bit offsets.

use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::execution::TaskContext;
use datafusion::physical_expr::expressions::{CastExpr, Column};
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_plan::ExecutionPlanProperties;
use datafusion::physical_plan::execution_plan::{ChildrenPropertiesMode, ReplaceChildrenOptions};
use datafusion::physical_plan::filter::FilterExec;
use datafusion::physical_plan::joins::{HashJoinExec, NestedLoopJoinExec};
use datafusion::physical_plan::projection::ProjectionExec;
use datafusion::physical_plan::repartition::RepartitionExec;
use datafusion::physical_plan::sorts::sort::SortExec;
use datafusion::physical_plan::statistics::{StatisticsArgs, StatisticsContext};
use futures::{StreamExt, TryStreamExt};

use super::{Passthrough, Plan, Purpose};
use crate::expr::semantics::internal::Internal;
use crate::mapping::tensor_type::retyped;
use crate::mapping::values::fixes_list_size;
use crate::sql::HurrayOptions;
use crate::sql::exec::ScanExec;
use crate::table::row_bytes;

#[derive(Debug)]
pub(super) struct WideRows;

/// The widest row in the plan. Scans also know the width of strings and lists.
fn widest(plan: &Plan) -> Result<usize> {
    let (mut fixed, mut scanned) = (0, 0usize);
    plan.apply(|node| {
        fixed = node
            .schema()
            .fields()
            .iter()
            .map(|field| row_bytes(field.data_type()))
            .fold(0, usize::saturating_add)
            .max(fixed);
        if let Some(scan) = node.downcast_ref::<ScanExec>() {
            let columns = (0..scan.scan.exprs.len()).filter_map(|index| scan.source_column(index));
            scanned = columns
                .map(|column| scan.scan.dataset.row_bytes(column))
                .fold(scanned, usize::saturating_add);
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(fixed.max(scanned))
}

fn recast(input: Plan, types: impl Iterator<Item = FieldRef>) -> Result<Plan> {
    let schema = input.schema();
    let mut outputs = Vec::new();
    for (index, target) in types.enumerate() {
        let source = schema.field(index);
        let mut value: Arc<dyn PhysicalExpr> = Arc::new(Column::new(source.name(), index));
        if fixes_list_size(source.data_type(), target.data_type()) {
            let rebased = Internal::Rebased.udf().into();
            value = Arc::new(ScalarFunctionExpr::try_new(
                rebased,
                vec![value],
                &schema,
                Arc::default(),
            )?);
        }
        if source.data_type() != target.data_type() {
            value = Arc::new(CastExpr::new_with_target_field(value, Arc::clone(&target), None));
        }
        outputs.push((value, target.name().clone()));
    }
    Ok(Arc::new(ProjectionExec::try_new(outputs, input)?))
}

/// The elements in a row of the largest fixed-size list in `data_type`.
fn elements(data_type: &DataType) -> usize {
    match data_type {
        DataType::FixedSizeList(item, size) => *size as usize * elements(item.data_type()).max(1),
        DataType::Struct(fields) => {
            fields.iter().map(|field| elements(field.data_type())).max().unwrap_or(0)
        }
        _ => 0,
    }
}

/// A join gathers its whole left side into one batch, and `take` on a fixed-size list wraps past
/// 2³² elements. Such lists cross the join as large lists; where they cannot, it fails instead.
fn protect_join(join: Plan) -> Result<Transformed<Plan>> {
    let left = match join.children().first() {
        Some(&left) if join.is::<HashJoinExec>() || join.is::<NestedLoopJoinExec>() => {
            Arc::clone(left)
        }
        _ => return Ok(Transformed::no(join)),
    };
    let widest = |plan: &Plan| {
        plan.schema().fields().iter().map(|field| elements(field.data_type())).max().unwrap_or(0)
    };
    if widest(&left) == 0 {
        return Ok(Transformed::no(join));
    }
    let rows = StatisticsContext::new().compute(left.as_ref(), &StatisticsArgs::new())?.num_rows;
    if rows.is_exact() == Some(true)
        && rows
            .get_value()
            .is_some_and(|rows| rows.saturating_mul(widest(&left)) <= i32::MAX as usize)
    {
        return Ok(Transformed::no(join));
    }
    // Columns that the join itself looks at must keep their type.
    let mut compared = Vec::new();
    let filter = match join.downcast_ref::<HashJoinExec>() {
        Some(hash) => {
            compared.extend(
                hash.on()
                    .iter()
                    .flat_map(|(key, _)| datafusion::physical_expr::utils::collect_columns(key))
                    .map(|column| column.index()),
            );
            hash.filter()
        }
        None => join.downcast_ref::<NestedLoopJoinExec>().and_then(NestedLoopJoinExec::filter),
    };
    compared.extend(
        filter
            .iter()
            .flat_map(|filter| filter.column_indices())
            .filter(|at| at.side == datafusion::common::JoinSide::Left)
            .map(|at| at.index),
    );
    let schema = left.schema();
    let large = schema.fields().iter().enumerate().map(|(index, field)| {
        if compared.contains(&index) { Arc::clone(field) } else { as_large_list(field) }
    });
    let left = recast(left, large)?;
    let most_rows = i32::MAX as usize / widest(&left).max(1);
    let left = limit_rows(left, most_rows);
    let children = vec![left, Arc::clone(join.children()[1])];
    with_recast_children(join, children)
}

/// Fails once `input` has given more than `most_rows`.
pub(crate) fn limit_rows(input: Plan, most_rows: usize) -> Plan {
    Passthrough::plan(Purpose::RowLimit(most_rows), input, move |input, partition, context| {
        let mut seen = 0;
        let check = move |batch: arrow::array::RecordBatch| {
            seen += batch.num_rows();
            let advice = "a join would hold more than 2³¹ tensor elements in one array; join on keys first, or filter the smaller side";
            std::future::ready(if seen <= most_rows {
                Ok(batch)
            } else {
                datafusion::common::exec_err!("{advice}")
            })
        };
        Ok(input.execute(partition, context)?.and_then(check).boxed())
    })
}

/// `take` also loses the length of a fixed-size list of size 0, so such lists are large lists
/// wherever rows are sorted, joined or dealt out.
fn protect_empty_lists(node: Plan) -> Result<Transformed<Plan>> {
    let is_empty = |field: &FieldRef| matches!(field.data_type(), DataType::FixedSizeList(_, 0));
    let takes = node.is::<SortExec>()
        || node.is::<HashJoinExec>()
        || node.is::<NestedLoopJoinExec>()
        || node.is::<RepartitionExec>();
    if !takes || !node.schema().fields().iter().any(is_empty) {
        return Ok(Transformed::no(node));
    }
    let widen = |child: &Plan| {
        recast(
            Arc::clone(child),
            child.schema().fields().iter().map(|field| {
                if is_empty(field) { as_large_list(field) } else { Arc::clone(field) }
            }),
        )
    };
    let children = node.children().into_iter().map(widen).collect::<Result<_>>()?;
    with_recast_children(node, children)
}

fn as_large_list(field: &FieldRef) -> FieldRef {
    match field.data_type() {
        DataType::FixedSizeList(item, _) => retyped(field, DataType::LargeList(Arc::clone(item))),
        _ => Arc::clone(field),
    }
}

/// `node` over children of other types, with its output cast back.
fn with_recast_children(node: Plan, children: Vec<Plan>) -> Result<Transformed<Plan>> {
    let output = node.schema();
    let node = node.replace_children(
        children,
        ReplaceChildrenOptions::new(ChildrenPropertiesMode::Recompute),
    )?;
    Ok(Transformed::yes(recast(node, output.fields().iter().cloned())?))
}

impl PhysicalOptimizerRule for WideRows {
    fn name(&self) -> &str {
        "hurray_wide_rows"
    }

    fn schema_check(&self) -> bool {
        false
    }

    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        let batch_bytes = HurrayOptions::of(config).batch_bytes;
        let batch_size = (batch_bytes / widest(&plan)?.max(1)).max(1);
        let plan = plan.transform_up(protect_join)?.data.transform_up(protect_empty_lists)?.data;
        if batch_size >= usize::from(config.execution.batch_size)
            || plan.output_partitioning().partition_count() == 0
        {
            return Ok(plan);
        }
        // Filters fix their batch size when they are planned; other nodes ask the task's context.
        let plan = plan
            .transform_up(|node| match node.downcast_ref::<FilterExec>() {
                Some(filter) => {
                    Ok(Transformed::yes(Arc::new(filter.with_batch_size(batch_size)?) as Plan))
                }
                None => Ok(Transformed::no(node)),
            })?
            .data;
        Ok(Passthrough::plan(
            Purpose::BatchSize(batch_size),
            plan,
            move |input, partition, context| {
                let narrowed = TaskContext::new(
                    context.task_id(),
                    context.session_id(),
                    context.session_config().clone().with_batch_size(batch_size),
                    context.scalar_functions().clone(),
                    context.higher_order_functions().clone(),
                    context.aggregate_functions().clone(),
                    context.window_functions().clone(),
                    context.runtime_env(),
                );
                Ok(input.execute(partition, narrowed.into())?.boxed())
            },
        ))
    }
}
