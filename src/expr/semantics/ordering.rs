//! One order for structs and lists, in which a NULL inside is greater than any value.
//!
//! DataFusion has several: its comparisons put that NULL first, its sorts last in both directions,
//! and its aggregates skip it. Here such values are ordered by their bytes in Arrow's row format.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef};
use arrow::datatypes::DataType;
use arrow::row::{RowConverter, SortField};
use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::expr_rewriter::NamePreserver;
use datafusion::logical_expr::function::AccumulatorArgs;
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, BinaryExpr, Distinct, Expr, LogicalPlan, LogicalPlanBuilder,
    Operator, Signature, SortExpr, Volatility, ident,
};

use super::internal::Internal;
use super::{all_columns, type_of};
use crate::expr::kernels::intervals::INTERVAL;
use crate::expr::kernels::ordering::order_keys;

/// Whether `min`, `max`, `least` and `greatest` of this type must go by [`order_keys`].
pub(super) fn has_own_order(data_type: &DataType) -> bool {
    *data_type == INTERVAL || is_composite(data_type)
}

fn is_composite(data_type: &DataType) -> bool {
    data_type.is_nested() && RowConverter::supports_fields(&[SortField::new(data_type.clone())])
}

fn by_key<'a>(operands: impl IntoIterator<Item = &'a mut Expr>, schema: &DFSchema) {
    for operand in operands {
        if is_composite(&type_of(operand, schema)) {
            Internal::OrderKey.wrap(operand);
        }
    }
}

fn sort_by_key(keys: &mut Vec<SortExpr>, schema: &DFSchema) {
    // A repeated key decides nothing, and makes the accumulators panic.
    let mut seen = Vec::new();
    keys.retain(|key| {
        let is_new = !seen.contains(&key.expr);
        seen.push(key.expr.clone());
        is_new
    });
    by_key(keys.iter_mut().map(|key| &mut key.expr), schema);
}

pub(super) fn order_operands(expr: &mut Expr, schema: &DFSchema) {
    use Operator::{Gt, GtEq, Lt, LtEq};
    match expr {
        Expr::BinaryExpr(BinaryExpr { left, op: Lt | LtEq | Gt | GtEq, right }) => {
            by_key([&mut **left, right], schema);
        }
        Expr::Between(between) => {
            by_key([&mut *between.expr, &mut between.low, &mut between.high], schema);
        }
        Expr::ScalarFunction(call)
            if matches!(call.name(), "greatest" | "least")
                && has_own_order(&type_of(&call.args[0], schema)) =>
        {
            call.func = Internal::Extreme { is_max: call.name() == "greatest" }.udf().into();
        }
        Expr::AggregateFunction(call) if !call.params.distinct => {
            sort_by_key(&mut call.params.order_by, schema);
        }
        Expr::WindowFunction(call) => sort_by_key(&mut call.params.order_by, schema),
        _ => {}
    }
}

pub(super) fn order_rows(mut plan: LogicalPlan) -> Result<LogicalPlan> {
    match &mut plan {
        LogicalPlan::Aggregate(_) => return project_sort_keys(plan),
        LogicalPlan::Sort(sort) => sort_by_key(&mut sort.expr, sort.input.schema()),
        LogicalPlan::Distinct(Distinct::On(distinct)) => {
            if let Some(keys) = &mut distinct.sort_expr {
                sort_by_key(keys, distinct.input.schema());
                by_key(&mut distinct.on_expr, distinct.input.schema());
            }
        }
        _ => {}
    }
    Ok(plan)
}

/// Makes columns of the computed keys in `array_agg(x ORDER BY …)`. For some expressions, the planner
/// does not see that its own sort gives the order that it asked for.
fn project_sort_keys(mut plan: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Aggregate(aggregate) = &mut plan else { return Ok(plan) };
    let mut columns = all_columns(&aggregate.input);
    let width = columns.len();
    for written in &mut aggregate.aggr_expr {
        let Expr::AggregateFunction(mut call) = written.clone().unalias() else { continue };
        if call.params.distinct || call.params.order_by.is_empty() {
            continue;
        }
        for key in call.params.order_by.iter_mut().map(|key| &mut key.expr) {
            if !matches!(key, Expr::Column(_)) && !call.params.args.contains(key) {
                let name = format!("__sort_key_{}", columns.len());
                columns.push(std::mem::replace(key, ident(&name)).alias(name));
            }
        }
        *written = NamePreserver::new_for_projection()
            .save(written)
            .restore(Expr::AggregateFunction(call));
    }
    if columns.len() > width {
        let input = LogicalPlanBuilder::from(Arc::clone(&aggregate.input));
        aggregate.input = input.project(columns)?.build()?.into();
    }
    Ok(plan)
}

/// `min` or `max` by [`order_keys`].
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct KeyedExtreme {
    is_max: bool,
    signature: Signature,
}

impl KeyedExtreme {
    pub fn new(is_max: bool) -> Self {
        Self { is_max, signature: Signature::any(1, Volatility::Immutable) }
    }

    fn leaders(
        &self,
        arguments: AccumulatorArgs,
        is_sliding: bool,
    ) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Leaders {
            is_max: self.is_max,
            is_sliding,
            null: ScalarValue::try_new_null(arguments.return_type())?,
            candidates: VecDeque::new(),
            rows_added: 0,
            rows_retracted: 0,
        }))
    }
}

impl AggregateUDFImpl for KeyedExtreme {
    fn name(&self) -> &str {
        if self.is_max { "keyed_max" } else { "keyed_min" }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }

    fn accumulator(&self, arguments: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        self.leaders(arguments, false)
    }

    fn create_sliding_accumulator(
        &self,
        arguments: AccumulatorArgs,
    ) -> Result<Box<dyn Accumulator>> {
        self.leaders(arguments, true)
    }
}

#[derive(Debug)]
struct Candidate {
    row: usize,
    key: Box<[u8]>,
    value: ScalarValue,
}

/// The best value so far. In a sliding window, also those that would follow it when it leaves.
#[derive(Debug)]
struct Leaders {
    is_max: bool,
    is_sliding: bool,
    null: ScalarValue,
    candidates: VecDeque<Candidate>,
    rows_added: usize,
    rows_retracted: usize,
}

impl Accumulator for Leaders {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        let values = &arguments[0];
        for (index, key) in order_keys(values)?.iter().enumerate() {
            let Some(key) = key else { continue };
            let is_beaten =
                |last: &Candidate| (*key > *last.key) == self.is_max && *key != *last.key;
            while self.candidates.back().is_some_and(is_beaten) {
                self.candidates.pop_back();
            }
            if self.is_sliding || self.candidates.is_empty() {
                let value = ScalarValue::try_from_array(values, index)?.compacted();
                let row = self.rows_added + index;
                self.candidates.push_back(Candidate { row, key: key.into(), value });
            }
        }
        self.rows_added += values.len();
        Ok(())
    }

    fn retract_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.rows_retracted += arguments[0].len();
        while self.candidates.front().is_some_and(|first| first.row < self.rows_retracted) {
            self.candidates.pop_front();
        }
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        self.is_sliding
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(self.candidates.front().map_or(&self.null, |best| &best.value).clone())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.update_batch(states)
    }

    fn size(&self) -> usize {
        let held = self.candidates.iter().map(|one| one.key.len() + one.value.size());
        size_of_val(self) + held.sum::<usize>()
    }
}
