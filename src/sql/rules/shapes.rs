//! Refusing to guess at shapes that SQL has dropped.
//!
//! A shape is field metadata, which `CASE`, casts and others drop, leaving what looks like a plain
//! list. Following where a list came from tells the two apart.

use arrow::datatypes::Field;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::config::ConfigOptions;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, WriteOp, lit};
use datafusion::optimizer::AnalyzerRule;

use crate::expr::functions::{self, needs_shape};
use crate::mapping::tensor_type::{declared_shape, has_lost_shape, list_child};

#[derive(Debug)]
pub(super) struct KeepShapes;

fn shape(field: &Field) -> Option<Vec<usize>> {
    declared_shape(field).ok().flatten()
}

/// Whether `field` is a list of tensors with several axes. Taking one out drops its shape.
fn holds_tensors(field: &Field) -> bool {
    list_child(field.data_type()).is_some_and(|item| {
        shape(item).map_or_else(|| holds_tensors(item), |shape| shape.len() > 1)
    })
}

/// Whether output `index` of `plan` is, or once was, a tensor with several axes.
fn has_axes(plan: &LogicalPlan, index: usize) -> bool {
    let (column, field) = (plan.schema().columns().swap_remove(index), plan.schema().field(index));
    if let Some(shape) = shape(field) {
        return shape.len() > 1;
    }
    if holds_tensors(field) {
        return true;
    }
    let inputs = plan.inputs();
    let by_name = || {
        inputs.iter().any(|input| {
            input
                .schema()
                .maybe_index_of_column(&column)
                .is_some_and(|index| has_axes(input, index))
        })
    };
    has_lost_shape(field)
        || field.data_type().is_nested()
            && match plan {
                LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_) => plan
                    .expressions()
                    .get(index)
                    .is_some_and(|expr| derives_from_axes(expr, &inputs)),
                LogicalPlan::Union(_) | LogicalPlan::SubqueryAlias(_) => {
                    inputs.iter().any(|input| has_axes(input, index))
                }
                LogicalPlan::Window(window) => {
                    by_name()
                        || window.window_expr.iter().any(|expr| {
                            expr.schema_name().to_string() == column.name
                                && derives_from_axes(expr, &inputs)
                        })
                }
                LogicalPlan::Unnest(unnest) => {
                    has_axes(&unnest.input, unnest.dependency_indices[index])
                }
                _ => by_name(),
            }
}

fn field_of(expr: &Expr, inputs: &[&LogicalPlan]) -> Option<arrow::datatypes::FieldRef> {
    inputs.iter().find_map(|input| Some(expr.to_field(input.schema()).ok()?.1))
}

fn derives_from_axes(expr: &Expr, inputs: &[&LogicalPlan]) -> bool {
    let field = field_of(expr, inputs);
    match expr {
        _ if field.as_ref().is_some_and(|field| !field.data_type().is_nested()) => false,
        Expr::Column(column) => inputs.iter().any(|input| {
            input.schema().maybe_index_of_column(column).is_some_and(|index| has_axes(input, index))
        }),
        Expr::ScalarSubquery(subquery) => has_axes(&subquery.subquery, 0),
        // What our functions give is what it seems to be.
        Expr::ScalarFunction(call) if needs_shape(&call.func, 0).is_some() => {
            field.and_then(|field| shape(&field)).is_some_and(|shape| shape.len() > 1)
        }
        _ => {
            let mut found = false;
            expr.apply_children(|child| {
                found |= derives_from_axes(child, inputs);
                Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue)
            })
            .is_ok_and(|_| found)
        }
    }
}

fn is_lost(expr: &Expr, inputs: &[&LogicalPlan]) -> bool {
    field_of(expr, inputs).is_none_or(|field| shape(&field).is_none())
        && derives_from_axes(expr, inputs)
}

/// A union takes one branch's shape for all, or none.
fn check_union(plan: &LogicalPlan) -> Result<()> {
    let LogicalPlan::Union(union) = plan else { return Ok(()) };
    for (index, field) in union.schema.fields().iter().enumerate() {
        let branches = union.inputs.iter().filter_map(|input| input.schema().fields().get(index));
        let mut shapes: Vec<_> = branches
            .filter(|field| !field.data_type().is_null())
            .map(|field| shape(field))
            .collect();
        shapes.dedup();
        if shapes.len() > 1 && shapes.iter().flatten().any(|shape| shape.len() > 1) {
            let found: Vec<_> = shapes
                .iter()
                .map(|shape| shape.as_ref().map_or("no shape".into(), |shape| format!("{shape:?}")))
                .collect();
            return plan_err!(
                "the branches of a union give `{}` {}; make them agree with tensor_reshape or tensor_values",
                field.name(),
                found.join(" and ")
            );
        }
    }
    Ok(())
}

fn check_insert(plan: &LogicalPlan) -> Result<()> {
    let LogicalPlan::Dml(insert) = plan else { return Ok(()) };
    let (LogicalPlan::Projection(values), WriteOp::Insert(_)) = (&*insert.input, &insert.op) else {
        return Ok(());
    };
    for (mut expr, target) in values.expr.iter().zip(insert.target.schema().fields()) {
        while let Expr::Alias(datafusion::logical_expr::expr::Alias { expr: inner, .. })
        | Expr::Cast(datafusion::logical_expr::Cast { expr: inner, .. }) = expr
        {
            expr = inner;
        }
        let (name, Some(expected), inputs) = (target.name(), shape(target), [&*values.input])
        else {
            continue;
        };
        match field_of(expr, &inputs).and_then(|field| shape(&field)) {
            Some(found) if found != expected => {
                return plan_err!(
                    "column `{name}` holds tensors of shape {expected:?}, not {found:?}"
                );
            }
            None if is_lost(expr, &inputs) => {
                return plan_err!(
                    "SQL has dropped the shape of what goes into `{name}`; restore it with tensor_reshape"
                );
            }
            _ => {}
        }
    }
    Ok(())
}

impl AnalyzerRule for KeepShapes {
    fn name(&self) -> &str {
        "hurray_keep_shapes"
    }

    fn analyze(&self, plan: LogicalPlan, _: &ConfigOptions) -> Result<LogicalPlan> {
        let rewrite = |plan: LogicalPlan| {
            check_insert(&plan)?;
            check_union(&plan)?;
            let (inputs, mut has_subquery) = (plan.inputs(), false);
            plan.apply_expressions(|expr| {
                expr.apply(|expr| {
                    has_subquery |= matches!(expr, Expr::ScalarSubquery(subquery) if shape(subquery.subquery.schema().field(0)).is_some());
                    let call = match expr {
                        Expr::ScalarFunction(call) if needs_shape(&call.func, call.args.len()) == Some(true) => Some((call.func.name(), &call.args)),
                        Expr::AggregateFunction(call) if call.func.name() == "tensor_avg" => Some((call.func.name(), &call.params.args)),
                        _ => None,
                    };
                    match call.filter(|(_, args)| args.iter().any(|arg| is_lost(arg, &inputs))) {
                        Some((name, _)) => plan_err!("{name} needs a shape that SQL has dropped; restore it with tensor_reshape"),
                        None => Ok(datafusion::common::tree_node::TreeNodeRecursion::Continue),
                    }
                })
            })?;
            if !has_subquery {
                return Ok(Transformed::no(plan));
            }
            // A scalar subquery has its shape while it is planned, but not when it runs.
            let names = datafusion::logical_expr::expr_rewriter::NamePreserver::new(&plan);
            plan.map_expressions(|expr| {
                let name = names.save(&expr);
                let restore = |expr: Expr| {
                    let Expr::ScalarSubquery(subquery) = &expr else {
                        return Ok(Transformed::no(expr));
                    };
                    let Some(shape) = shape(subquery.subquery.schema().field(0)) else {
                        return Ok(Transformed::no(expr));
                    };
                    let sizes: Vec<_> =
                        shape.into_iter().map(|size| ScalarValue::from(size as i64)).collect();
                    let shape = ScalarValue::List(ScalarValue::new_list_nullable(
                        &sizes,
                        &arrow::datatypes::DataType::Int64,
                    ));
                    Ok(Transformed::yes(functions::reshape().call(vec![expr, lit(shape)])))
                };
                Ok(expr.transform_up(restore)?.update_data(|expr| name.restore(expr)))
            })
        };
        Ok(plan.transform_up_with_subqueries(rewrite)?.data)
    }
}
