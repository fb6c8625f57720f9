//! `TABLESAMPLE`.
//!
//! Each row gets a key that looks random, made from the seed and the row's number. A percentage
//! keeps the rows whose keys are below that share of all keys, and a number of rows keeps those with
//! the least keys. So a seed picks the same rows in every format, on any number of cores.

use datafusion::common::{Column, Result, not_impl_err, plan_datafusion_err, plan_err};
use datafusion::functions_window::expr_fn::row_number;
use datafusion::logical_expr::planner::{
    PlannedRelation, RelationPlanner, RelationPlannerContext, RelationPlanning,
};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, lit};
use datafusion::sql::sqlparser::ast::{
    TableFactor, TableSample, TableSampleKind, TableSampleMethod, TableSampleUnit,
};

use crate::expr::semantics::all_columns;
use crate::expr::semantics::internal::Internal;

const ROW_NUMBER: &str = "__sample_row";
const KEY: &str = "__sample_key";

enum Size {
    Percent(f64),
    Rows(usize),
}

fn size(sample: &TableSample) -> Result<Size> {
    let (Some(quantity), None, None) = (&sample.quantity, &sample.bucket, &sample.offset) else {
        return not_impl_err!(
            "TABLESAMPLE takes (n PERCENT) or (n ROWS), without BUCKET or OFFSET"
        );
    };
    let text = quantity.value.to_string();
    // The standard's methods take a percentage. A bare number counts rows, as in DuckDB.
    let has_method =
        matches!(sample.name, Some(TableSampleMethod::Bernoulli | TableSampleMethod::System));
    match quantity.unit {
        Some(TableSampleUnit::Rows) | None if !has_method || quantity.unit.is_some() => text
            .parse()
            .map(Size::Rows)
            .or(plan_err!("TABLESAMPLE takes a whole number of ROWS, or a PERCENT, not `{text}`")),
        _ => match text.parse() {
            Ok(percent) if (0.0..=100.0).contains(&percent) => Ok(Size::Percent(percent)),
            _ => plan_err!("TABLESAMPLE takes a percentage from 0 to 100, not `{text}`"),
        },
    }
}

fn seed(sample: &TableSample) -> Result<u64> {
    let Some(seed) = &sample.seed else { return Ok(rand::random()) };
    let text = seed.value.to_string();
    text.parse().map_err(|_| plan_datafusion_err!("REPEATABLE takes a whole number, not `{text}`"))
}

fn sampled(input: LogicalPlan, sample: &TableSample) -> Result<LogicalPlan> {
    let columns = all_columns(&input);
    let named = |name| Expr::Column(Column::from_name(name));
    let key = Internal::SampleKey.call(vec![lit(seed(sample)?), named(ROW_NUMBER)]);
    let numbered = LogicalPlanBuilder::from(input).window([row_number().alias(ROW_NUMBER)])?;
    let kept = match size(sample)? {
        Size::Percent(100.0) => numbered,
        Size::Percent(percent) => {
            numbered.filter(key.lt(lit((percent / 100.0 * u64::MAX as f64) as u64)))?
        }
        Size::Rows(rows) => numbered
            .project(columns.iter().cloned().chain([named(ROW_NUMBER), key.alias(KEY)]))?
            .sort([named(KEY).sort(true, false)])?
            .limit(0, Some(rows.min(i64::MAX as usize)))?
            .sort([named(ROW_NUMBER).sort(true, false)])?,
    };
    kept.project(columns)?.build()
}

#[derive(Debug)]
pub(super) struct SamplePlanner;

impl RelationPlanner for SamplePlanner {
    fn plan_relation(
        &self,
        mut relation: TableFactor,
        context: &mut dyn RelationPlannerContext,
    ) -> Result<RelationPlanning> {
        let (TableFactor::Table { sample, .. } | TableFactor::Derived { sample, .. }) =
            &mut relation
        else {
            return Ok(RelationPlanning::Original(relation.into()));
        };
        let Some(
            TableSampleKind::BeforeTableAlias(sample) | TableSampleKind::AfterTableAlias(sample),
        ) = sample.take()
        else {
            return Ok(RelationPlanning::Original(relation.into()));
        };
        let plan = sampled(context.plan(relation)?, &sample)?;
        Ok(RelationPlanning::Planned(PlannedRelation::new(plan, None).into()))
    }
}
