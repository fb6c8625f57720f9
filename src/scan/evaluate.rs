//! Evaluating expressions on selected rows, reading only the columns that they use.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BooleanArray, RecordBatch, RecordBatchOptions, UInt64Array,
    new_null_array,
};
use arrow::compute::{cast, concat, take};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use datafusion::common::tree_node::Transformed;
use datafusion::physical_expr::expressions::{CaseExpr, Column, Literal};
use datafusion::physical_expr::utils::collect_columns;
use datafusion::physical_expr::{PhysicalExpr, ScalarFunctionExpr};
use datafusion::physical_expr_common::physical_expr::is_volatile;
use hry_core::kernels::Query;

use crate::Result;
use crate::dataset::Rows;
use crate::expr::functions::{Slice, distance, is_slice};
use crate::table::Selection;

pub(crate) type Expr = Arc<dyn PhysicalExpr>;

enum Input {
    Column(usize),
    /// A row's number in the dataset, which stands for the column after the last.
    Address,
    /// A function of a column and a constant, which the file may compute in place.
    Fused {
        column: usize,
        call: Call,
        plain: Box<Evaluator>,
    },
}

pub(super) enum Call {
    Distance(Query),
    Slice(Slice),
}

pub(super) struct Evaluator {
    inputs: Vec<Input>,
    /// The schema of the inputs, which `exprs` refer to.
    schema: SchemaRef,
    exprs: Vec<Expr>,
    fuse: bool,
}

fn batch(schema: &SchemaRef, arrays: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    Ok(RecordBatch::try_new_with_options(
        Arc::clone(schema),
        arrays,
        &RecordBatchOptions::new().with_row_count(Some(rows)),
    )?)
}

/// The column and prepared constant of a slice, or of a distance in either order.
pub(super) fn fusable(expr: &Expr) -> Option<(usize, Call)> {
    let call = expr.downcast_ref::<ScalarFunctionExpr>()?;
    let [first, second] = call.args() else { return None };
    if is_slice(call.fun()) {
        let slice = second.downcast_ref::<Literal>()?.value().try_as_str()??.parse().ok()?;
        return Some((first.downcast_ref::<Column>()?.index(), Call::Slice(slice)));
    }
    let metric = distance::metric_of(call.fun())?;
    let (column, constant) = [(first, second), (second, first)]
        .into_iter()
        .find_map(|(a, b)| Some((a.downcast_ref::<Column>()?, b)))?;
    if !collect_columns(constant).is_empty() || is_volatile(constant) {
        return None;
    }
    let vector = constant
        .evaluate(&batch(&Arc::new(Schema::empty()), Vec::new(), 1).ok()?)
        .ok()?
        .into_array(1)
        .ok()?;
    Some((
        column.index(),
        Call::Distance(distance::flat_query(
            metric,
            &*constant.return_field(&Schema::empty()).ok()?,
            &vector,
        )?),
    ))
}

/// Offers each part of `expr` to `replace`, from the root down. A fused call is computed for every
/// row, so none may be taken from the branches of a `CASE`.
fn replace_inputs(
    expr: Expr,
    may_fuse: bool,
    replace: &mut impl FnMut(Expr, bool) -> datafusion::common::Result<Transformed<Expr>>,
) -> Result<Expr> {
    let Transformed { data: expr, transformed, .. } = replace(expr, may_fuse)?;
    if transformed {
        return Ok(expr);
    }
    let is_guard = expr.is::<CaseExpr>();
    let mut children = Vec::new();
    for (index, child) in expr.children().into_iter().enumerate() {
        let is_always_computed = !is_guard || index == 0;
        children.push(replace_inputs(Arc::clone(child), may_fuse && is_always_computed, replace)?);
    }
    Ok(if children.is_empty() { expr } else { expr.with_new_children(children)? })
}

impl Evaluator {
    pub fn new(exprs: &[Expr], table: &Schema, fuse: bool) -> Result<Self> {
        let (mut inputs, mut fields): (Vec<Input>, Vec<FieldRef>) = Default::default();
        let mut places = std::collections::HashMap::new();
        let mut rewrite = |expr: Expr, may_fuse: bool| {
            let place = if let Some((column, call)) = may_fuse.then(|| fusable(&expr)).flatten() {
                fields.push(expr.return_field(table)?.as_ref().clone().with_nullable(true).into());
                inputs.push(Input::Fused {
                    column,
                    call,
                    plain: Self::new(&[expr], table, false)?.into(),
                });
                inputs.len() - 1
            } else if let Some(column) = expr.downcast_ref::<Column>().map(Column::index) {
                *places.entry(column).or_insert_with(|| {
                    inputs.push(if column < table.fields().len() {
                        Input::Column(column)
                    } else {
                        Input::Address
                    });
                    fields.push(table.fields().get(column).cloned().unwrap_or_else(address_field));
                    inputs.len() - 1
                })
            } else {
                return Ok(Transformed::no(expr));
            };
            Ok(Transformed::yes(Arc::new(Column::new(fields[place].name(), place)) as Expr))
        };
        let exprs = exprs
            .iter()
            .map(|expr| replace_inputs(Arc::clone(expr), fuse, &mut rewrite))
            .collect::<Result<_>>()?;
        Ok(Self { inputs, schema: Arc::new(Schema::new(fields)), exprs, fuse })
    }

    pub fn columns(&self) -> impl Iterator<Item = usize> + '_ {
        self.inputs.iter().filter_map(|input| match input {
            Input::Column(column) | Input::Fused { column, .. } => Some(*column),
            Input::Address => None,
        })
    }

    /// `first_address` is that of the file's first row.
    pub fn evaluate(
        &self,
        rows: &dyn Rows,
        selection: &Selection,
        first_address: u64,
    ) -> Result<Vec<ArrayRef>> {
        let read = |input: &Input| -> Result<ArrayRef> {
            Ok(match input {
                Input::Column(column) => rows.read(*column, selection)?,
                Input::Address => Arc::new(UInt64Array::from_iter_values(
                    selection.rows().map(|row| first_address + row),
                )),
                Input::Fused { column, call, plain } => {
                    let fused = match call {
                        Call::Distance(query) => {
                            rows.compare(*column, selection, query)?.map(distance::without_nan)
                        }
                        Call::Slice(slice) => rows.read_slice(*column, selection, slice)?,
                    };
                    match fused {
                        Some(array) => array,
                        None => plain.evaluate(rows, selection, first_address)?.remove(0),
                    }
                }
            })
        };
        self.apply(self.inputs.iter().map(read).collect::<Result<_>>()?, selection.len())
    }

    fn apply(&self, inputs: Vec<ArrayRef>, rows: usize) -> Result<Vec<ArrayRef>> {
        let batch = batch(&self.schema, inputs, rows)?;
        self.exprs.iter().map(|expr| Ok(expr.evaluate(&batch)?.into_array(rows)?)).collect()
    }

    /// The selected rows for which the one expression is true.
    pub fn filter(
        &self,
        rows: &dyn Rows,
        selection: &Selection,
        first_address: u64,
    ) -> Result<Selection> {
        let keep = match self.filter_by_dictionary(rows, selection)? {
            Some(keep) => keep,
            None => self.evaluate(rows, selection, first_address)?.remove(0),
        };
        selection.filter(cast(&keep, &DataType::Boolean)?.as_boolean())
    }

    /// Tests each distinct value once.
    fn filter_by_dictionary(
        &self,
        rows: &dyn Rows,
        selection: &Selection,
    ) -> Result<Option<ArrayRef>> {
        let ([Input::Column(column)], false) =
            (&self.inputs[..], !self.fuse || is_volatile(&self.exprs[0]))
        else {
            return Ok(None);
        };
        let Some((entries, codes)) = rows.read_dictionary(*column, selection)? else {
            return Ok(None);
        };
        let has_null = codes.null_count() > 0;
        let tested = concat(&[&entries, &new_null_array(entries.data_type(), has_null.into())])?;
        let test =
            || self.apply(vec![cast(&tested, self.schema.field(0).data_type())?], tested.len());
        // An entry may fail the expression although no row here has it.
        let Some(verdicts) = (tested.len() <= selection.len()).then(test).and_then(Result::ok)
        else {
            return Ok(None);
        };
        let Some(verdicts) = verdicts[0].as_boolean_opt() else { return Ok(None) };
        let verdicts: Vec<bool> = verdicts.iter().map(|verdict| verdict == Some(true)).collect();
        let keep = match codes.as_primitive_opt::<arrow::datatypes::UInt8Type>() {
            Some(codes)
                if entries.len()
                    > codes.values().iter().fold(0, |most, &code| code.max(most)).into() =>
            {
                let table: [bool; 256] =
                    std::array::from_fn(|code| verdicts.get(code) == Some(&true));
                BooleanArray::from_unary(codes, |code| table[usize::from(code)])
            }
            _ => {
                let options = arrow::compute::TakeOptions { check_bounds: true };
                take(
                    &BooleanArray::from(verdicts[..entries.len()].to_vec()),
                    &codes,
                    Some(options),
                )?
                .as_boolean()
                .clone()
            }
        };
        Ok(Some(match keep.nulls().filter(|_| has_null && verdicts[entries.len()]) {
            Some(nulls) => Arc::new(BooleanArray::from(keep.values() | &!nulls.inner())),
            None => Arc::new(keep),
        }))
    }
}

pub(crate) fn address_field() -> FieldRef {
    Field::new("hry.address", DataType::UInt64, false).into()
}
