//! A field of a NULL struct or map is NULL. Arrow leaves any value there, and DataFusion reads it.

use std::sync::Arc;

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Projection};

use super::all_columns;
use super::internal::Internal;
use crate::mapping::tensor_type::value_type_of;

fn may_hide_values(expr: &Expr, schema: &DFSchema) -> bool {
    expr.to_field(schema).is_ok_and(|(_, field)| {
        field.is_nullable()
            && matches!(value_type_of(field.data_type()), DataType::Struct(_) | DataType::Map(..))
    })
}

/// Takes a path of fields one step at a time, masking at each.
pub(super) fn mask_field_access(expr: &mut Expr, schema: &DFSchema) -> Result<()> {
    let Expr::ScalarFunction(call) = expr else { return Ok(()) };
    if call.name() != "get_field" {
        return Ok(());
    }
    let get_field = Arc::clone(&call.func);
    let mut path = std::mem::take(&mut call.args).into_iter();
    let mut value = path.next().unwrap_or_default();
    for name in path {
        if may_hide_values(&value, schema) {
            Internal::NullFields.wrap(&mut value);
        }
        value = get_field.call(vec![value, name]);
    }
    *expr = value;
    Ok(())
}

/// `unnest` of a struct gives its fields as they lie.
pub(super) fn mask_before_unnest(mut plan: LogicalPlan) -> Result<LogicalPlan> {
    let LogicalPlan::Unnest(unnest) = &mut plan else { return Ok(plan) };
    if unnest.struct_type_columns.is_empty() {
        return Ok(plan);
    }
    let input = Arc::clone(&unnest.input);
    let mut columns = all_columns(&input);
    for &index in &unnest.struct_type_columns {
        let (relation, name) = columns[index].qualified_name();
        let masked = Internal::NullFields.call(vec![std::mem::take(&mut columns[index])]);
        columns[index] = masked.alias_qualified(relation, name);
    }
    unnest.input = LogicalPlan::Projection(Projection::try_new(columns, input)?).into();
    Ok(plan)
}
