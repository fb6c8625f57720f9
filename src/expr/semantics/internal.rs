//! The scalar functions that rewritten plans call. SQL cannot name them.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type};
use datafusion::common::{Result, ScalarValue, exec_err, internal_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};

use crate::expr::kernels::integers::{self, Arithmetic};
use crate::expr::kernels::texts::{self, Reading};
use crate::expr::kernels::time::{self, Rounding};
use crate::expr::kernels::{floats, intervals, ordering, sample_keys, structs};
use crate::mapping::values::rebased;

/// Each gives the type of its last argument, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Internal {
    /// The argument with one NaN and one zero.
    Canonical,
    /// The argument, whose form the optimizer can then neither use nor misuse.
    Opaque,
    /// A struct whose fields are null wherever it is.
    NullFields,
    /// Lists that start at the first of their values, which Arrow can cast to a fixed size.
    Rebased,
    /// An interval as whole days and less than a day.
    InDays,
    /// Bytes that are in the order of a struct or a list.
    OrderKey,
    /// The greatest or the least of the arguments, by those bytes.
    Extreme { is_max: bool },
    /// Text in the spelling that Arrow can cast.
    Respelled(Reading),
    /// The operation on all arguments, from left to right.
    Checked(Arithmetic),
    /// A timestamp in the coarser type of the second argument.
    RoundTime(Rounding),
    /// A number that looks random, made from a seed and a row's number.
    SampleKey,
    /// The second argument, unless the first counts more than one row.
    OnlyRow,
}

const NAMES: [(Internal, &str); 21] = [
    (Internal::OrderKey, "order_key"),
    (Internal::Extreme { is_max: true }, "keyed_greatest"),
    (Internal::Extreme { is_max: false }, "keyed_least"),
    (Internal::Respelled(Reading::Integer), "integer_text"),
    (Internal::Respelled(Reading::Clock), "clock_text"),
    (Internal::Respelled(Reading::Instant), "instant_text"),
    (Internal::Checked(Arithmetic::ShiftRight), "checked_shr"),
    (Internal::OnlyRow, "only_row"),
    (Internal::Canonical, "canonical"),
    (Internal::Opaque, "opaque"),
    (Internal::NullFields, "null_fields"),
    (Internal::Rebased, "rebased"),
    (Internal::InDays, "in_days"),
    (Internal::Checked(Arithmetic::Add), "checked_add"),
    (Internal::Checked(Arithmetic::Subtract), "checked_sub"),
    (Internal::Checked(Arithmetic::Multiply), "checked_mul"),
    (Internal::Checked(Arithmetic::ShiftLeft), "checked_shl"),
    (Internal::RoundTime(Rounding::Down), "time_floor"),
    (Internal::RoundTime(Rounding::Up), "time_ceil"),
    (Internal::RoundTime(Rounding::Exact), "time_exact"),
    (Internal::SampleKey, "sample_key"),
];

impl Internal {
    #[cfg(feature = "cluster")]
    pub fn named(name: &str) -> Option<Self> {
        NAMES.into_iter().find(|(_, known)| *known == name).map(|(function, _)| function)
    }

    pub fn of(function: &ScalarUDF) -> Option<Self> {
        function.inner().downcast_ref::<InternalFunction>().map(|ours| ours.kind)
    }

    pub fn udf(self) -> ScalarUDF {
        InternalFunction { kind: self, signature: Signature::variadic_any(Volatility::Immutable) }
            .into()
    }

    pub fn call(self, arguments: Vec<Expr>) -> Expr {
        self.udf().call(arguments)
    }

    pub fn is_outermost_in(self, expr: &Expr) -> bool {
        matches!(expr, Expr::ScalarFunction(call) if Self::of(&call.func) == Some(self))
    }

    /// Puts a call around `expr`, unless it has one.
    pub fn wrap(self, expr: &mut Expr) {
        if !self.is_outermost_in(expr) {
            *expr = self.call(vec![std::mem::take(expr)]);
        }
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct InternalFunction {
    kind: Internal,
    signature: Signature,
}

impl ScalarUDFImpl for InternalFunction {
    fn name(&self) -> &str {
        NAMES.iter().find(|(kind, _)| *kind == self.kind).map_or("", |(_, name)| name)
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[types.len() - 1].clone())
    }

    fn return_field_from_args(&self, args: ReturnFieldArgs) -> Result<FieldRef> {
        let fields = args.arg_fields;
        let nullable = match self.kind {
            Internal::RoundTime(_) => fields[0].is_nullable(),
            _ => fields.iter().any(|field| field.is_nullable()),
        };
        let last = match self.kind {
            Internal::OrderKey => Field::new("", DataType::Binary, true),
            _ => fields[fields.len() - 1].as_ref().clone(),
        };
        Ok(Arc::new(last.with_name(self.name()).with_nullable(nullable)))
    }

    fn invoke_with_args(&self, args: ScalarFunctionArgs) -> Result<ColumnarValue> {
        match (self.kind, &args.args[..]) {
            (Internal::Opaque, [value]) => Ok(value.clone()),
            (Internal::Canonical, [value]) => map_array(value, floats::canonical_array),
            (Internal::NullFields, [value]) => map_array(value, structs::null_fields),
            (Internal::InDays, [value]) => map_array(value, intervals::in_days),
            (Internal::Rebased, [value]) => map_array(value, |lists| Ok(rebased(lists)?)),
            (Internal::Checked(operation), [first, rest @ ..]) => rest
                .iter()
                .try_fold(first.clone(), |left, right| integers::evaluate(operation, &left, right)),
            (Internal::RoundTime(rounding), [value, _]) => {
                map_array(value, |array| time::round(array, args.return_type(), rounding))
            }
            (
                Internal::SampleKey,
                [ColumnarValue::Scalar(ScalarValue::UInt64(Some(seed))), rows],
            ) => map_array(rows, |rows| Ok(sample_keys::keys(*seed, rows))),
            (Internal::OrderKey, [value]) => {
                map_array(value, |values| Ok(Arc::new(ordering::order_keys(values)?)))
            }
            (Internal::Extreme { is_max }, values) => {
                Ok(ordering::extreme(&ColumnarValue::values_to_arrays(values)?, is_max)?.into())
            }
            (Internal::Respelled(reading), [value]) => {
                map_array(value, |texts| texts::respell(texts, reading))
            }
            (Internal::OnlyRow, [counts, value]) => {
                let counts = counts.to_array(args.number_rows)?;
                if arrow::compute::max(counts.as_primitive::<Int64Type>()) > Some(1) {
                    return exec_err!("a subquery that gives a value has more than one row");
                }
                Ok(value.clone())
            }
            _ => internal_err!("{} was given the wrong arguments", self.name()),
        }
    }
}

/// Applies `work` to an array, or to a scalar as an array of one.
pub(crate) fn map_array(
    value: &ColumnarValue,
    work: impl FnOnce(&ArrayRef) -> Result<ArrayRef>,
) -> Result<ColumnarValue> {
    Ok(match value {
        ColumnarValue::Array(array) => work(array)?.into(),
        ColumnarValue::Scalar(scalar) => {
            ScalarValue::try_from_array(&work(&scalar.to_array()?)?, 0)?.into()
        }
    })
}
