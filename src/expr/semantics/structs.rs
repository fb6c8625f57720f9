//! A field of a NULL struct or map is NULL. Arrow leaves any value there, and DataFusion reads it.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, StructArray, UInt64Array};
use arrow::compute::{nullif, take};
use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, Projection};

use super::all_columns;
use super::internal::Internal;
use crate::mapping::tensor_type::value_type_of;

pub(super) fn null_fields(array: &ArrayRef) -> Result<ArrayRef> {
    if let Some(dictionary) = array.as_any_dictionary_opt() {
        return Ok(dictionary.with_values(null_fields(dictionary.values())?));
    }
    if array.as_map_opt().is_some_and(|maps| maps.null_count() > 0) {
        // Taking a null leaves its entries behind.
        return Ok(take(array, &UInt64Array::from_iter_values(0..array.len() as u64), None)?);
    }
    let Some(parent) = array.as_struct_opt().filter(|parent| parent.null_count() > 0) else {
        return Ok(Arc::clone(array));
    };
    let (fields, children, nulls) = parent.clone().into_parts();
    let is_null = nulls.as_ref().map(|nulls| BooleanArray::from(!nulls.inner()));
    let mask = |child: ArrayRef| match (child.data_type(), &is_null) {
        // These types have no validity bitmap.
        (DataType::Null | DataType::Union(..) | DataType::RunEndEncoded(..), _) | (_, None) => {
            Ok(child)
        }
        (_, Some(is_null)) => nullif(&child, is_null),
    };
    let children = children.into_iter().map(mask).collect::<Result<_, _>>()?;
    Ok(Arc::new(StructArray::try_new_with_length(fields, children, nulls, parent.len())?))
}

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
