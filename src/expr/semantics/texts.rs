//! Casts of text that DuckDB reads and Arrow does not, or reads as another value.

use arrow::datatypes::DataType;
use datafusion::common::DFSchema;
use datafusion::logical_expr::{Cast, Expr, TryCast};

use super::internal::Internal;
use super::type_of;
use crate::expr::kernels::texts::Reading;
use crate::mapping::tensor_type::value_type_of;

pub(super) fn respell_before_cast(expr: &mut Expr, schema: &DFSchema) {
    let (Expr::Cast(Cast { expr: operand, field })
    | Expr::TryCast(TryCast { expr: operand, field })) = expr
    else {
        return;
    };
    let reading = match field.data_type() {
        DataType::Date32 | DataType::Timestamp(_, None) => Reading::Clock,
        DataType::Timestamp(_, Some(_)) => Reading::Instant,
        other if other.is_integer() => Reading::Integer,
        _ => return,
    };
    if value_type_of(&type_of(operand, schema)).is_string() {
        Internal::Respelled(reading).wrap(operand);
    }
}
