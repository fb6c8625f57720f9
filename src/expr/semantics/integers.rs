//! Integer arithmetic that fails where DataFusion's would wrap.

use datafusion::common::{DFSchema, Result, ScalarValue};
use datafusion::logical_expr::{BinaryExpr, Expr, ExprSchemable, Operator, lit};

use super::internal::Internal;
use super::type_of;
use crate::expr::kernels::integers::Arithmetic;
use crate::mapping::tensor_type::value_type_of;

pub(super) fn checked(expr: Expr, schema: &DFSchema) -> Result<Expr> {
    let is_integer = |operand: &Expr| value_type_of(&type_of(operand, schema)).is_integer();
    match expr {
        Expr::Negative(operand) if is_integer(&operand) => {
            let zero = lit(ScalarValue::new_zero(&type_of(&operand, schema))?);
            Ok(Internal::Checked(Arithmetic::Subtract).call(vec![zero, *operand]))
        }
        Expr::BinaryExpr(BinaryExpr { left, op, right }) => {
            let operation = match op {
                Operator::Plus => Some(Arithmetic::Add),
                Operator::Minus => Some(Arithmetic::Subtract),
                Operator::Multiply => Some(Arithmetic::Multiply),
                Operator::BitwiseShiftLeft => Some(Arithmetic::ShiftLeft),
                Operator::BitwiseShiftRight => Some(Arithmetic::ShiftRight),
                _ => None,
            };
            let Some(operation) = operation.filter(|_| is_integer(&right) && is_integer(&left))
            else {
                return Ok(Expr::BinaryExpr(BinaryExpr { left, op, right }));
            };
            let plain = value_type_of(&type_of(&right, schema)).clone();
            let function = Internal::Checked(operation);
            // A chain becomes one call, since planning nested calls takes cubic time.
            let mut operands = match left.cast_to(&plain, schema)? {
                Expr::ScalarFunction(call) if Internal::of(&call.func) == Some(function) => {
                    call.args
                }
                left => vec![left],
            };
            operands.push(right.cast_to(&plain, schema)?);
            Ok(function.call(operands))
        }
        other => Ok(other),
    }
}
