//! The tensor functions.
//!
//! Each is written once, for rows of tensors. The catalog's stored tensors go through the same code
//! one at a time, and the planner learns a result's type by running the function on no rows.

mod arithmetic;
mod average;
#[cfg(feature = "cluster")]
pub(crate) mod binding;
pub(crate) mod distance;
mod operand;
mod reduce;
mod shape;
mod slice;
mod timezone;

use std::hash::BuildHasher;
use std::sync::Arc;

use arithmetic::Operator;
use arrow::array::{ArrayRef, new_empty_array};
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::ScalarValue;
use datafusion::logical_expr::simplify::{ExprSimplifyResult, SimplifyContext};
use datafusion::logical_expr::{
    AggregateUDF, ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility,
};
use hry_core::kernels::{Metric, Reduction};
use operand::{Operand, Output};
pub(crate) use slice::Slice;
pub(crate) use timezone::timezone;

use crate::error::{Context, ensure, invalid};
use crate::mapping::stored;
use crate::mapping::values::Numbers;
use crate::{Error, Result};

const MAX_NAMED_VALUES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Operation {
    Distance(Metric),
    Reduce(Reduction),
    /// Everything that the reductions of a stored tensor need, from one pass.
    Summary,
    Arithmetic(Operator),
    Shape,
    Values,
    Reshape,
    Slice,
    Transpose,
    Cast,
}

const FUNCTIONS: [(&str, Operation); 25] = {
    use Operation::*;
    [
        ("cosine_distance", Distance(Metric::Cosine)),
        ("inner_product", Distance(Metric::InnerProduct)),
        ("array_distance", Distance(Metric::Euclidean)),
        ("tensor_sum", Reduce(Reduction::Sum)),
        ("tensor_mean", Reduce(Reduction::Mean)),
        ("tensor_std", Reduce(Reduction::Std)),
        ("tensor_min", Reduce(Reduction::Min)),
        ("tensor_max", Reduce(Reduction::Max)),
        ("tensor_abs_max", Reduce(Reduction::AbsMax)),
        ("tensor_argmax", Reduce(Reduction::ArgMax)),
        ("tensor_norm", Reduce(Reduction::Norm)),
        ("tensor_nnz", Reduce(Reduction::Nnz)),
        ("tensor_has_nan", Reduce(Reduction::HasNan)),
        ("tensor_has_inf", Reduce(Reduction::HasInf)),
        ("tensor_summary", Summary),
        ("tensor_add", Arithmetic(Operator::Add)),
        ("tensor_sub", Arithmetic(Operator::Subtract)),
        ("tensor_mul", Arithmetic(Operator::Multiply)),
        ("tensor_div", Arithmetic(Operator::Divide)),
        ("tensor_shape", Shape),
        ("tensor_values", Values),
        ("tensor_reshape", Reshape),
        ("tensor_slice", Slice),
        ("tensor_transpose", Transpose),
        ("tensor_cast", Cast),
    ]
};

/// The scalar functions that [`register`](crate::sql::register) adds.
pub fn scalar_functions() -> impl Iterator<Item = ScalarUDF> {
    FUNCTIONS.into_iter().map(|(_, operation)| udf(operation))
}

/// The aggregate `tensor_avg`.
pub fn tensor_avg() -> AggregateUDF {
    average::TensorAverage::default().into()
}

pub(crate) fn is_tensor_avg(function: &AggregateUDF) -> bool {
    function.inner().is::<average::TensorAverage>()
}

pub(crate) fn reshape() -> ScalarUDF {
    udf(Operation::Reshape)
}

fn udf(operation: Operation) -> ScalarUDF {
    let name = FUNCTIONS.iter().find(|(_, known)| *known == operation).map_or("", |(name, _)| name);
    let aliases = match operation {
        Operation::Distance(Metric::InnerProduct) => vec!["dot_product".into()],
        Operation::Distance(Metric::Euclidean) => vec!["list_distance".into()],
        _ => Vec::new(),
    };
    TensorFunction {
        name,
        operation,
        aliases,
        signature: Signature::variadic_any(Volatility::Immutable),
        bound: Vec::new(),
    }
    .into()
}

/// For one of our functions, whether a call with `arguments` arguments needs its tensor's shape.
pub(crate) fn needs_shape(function: &ScalarUDF, arguments: usize) -> Option<bool> {
    Some(match function.inner().downcast_ref::<TensorFunction>()?.operation {
        Operation::Shape
        | Operation::Slice
        | Operation::Transpose
        | Operation::Arithmetic(_)
        | Operation::Cast => true,
        Operation::Reduce(_) => arguments > 1,
        Operation::Distance(_) | Operation::Summary | Operation::Values | Operation::Reshape => {
            false
        }
    })
}

pub(crate) fn is_slice(function: &ScalarUDF) -> bool {
    function
        .inner()
        .downcast_ref::<TensorFunction>()
        .is_some_and(|ours| ours.operation == Operation::Slice)
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct TensorFunction {
    name: &'static str,
    operation: Operation,
    aliases: Vec<String>,
    signature: Signature,
    /// The arguments' fields, for a plan whose own have lost their metadata.
    bound: Vec<FieldRef>,
}

/// An argument's field and its values: one for each row, or one for all.
struct Argument {
    field: FieldRef,
    array: ArrayRef,
}

impl TensorFunction {
    /// `parameter` is the constant that follows the tensor.
    fn call(&self, arguments: &[Argument], parameter: Option<&ScalarValue>) -> Result<Output> {
        let counts = match self.operation {
            Operation::Reduce(_) | Operation::Transpose => 1..=2,
            Operation::Summary | Operation::Shape | Operation::Values => 1..=1,
            _ => 2..=2,
        };
        ensure!(counts.contains(&arguments.len()), "it cannot take {} arguments", arguments.len());
        let constant = || {
            parameter
                .filter(|value| !value.is_null())
                .ok_or_else(|| invalid!("its second argument must be a literal"))
        };
        let optional = || (arguments.len() > 1).then(constant).transpose();
        let operand = |index: usize| {
            Operand::new(
                self.bound.get(index).unwrap_or(&arguments[index].field),
                &arguments[index].array,
            )
        };
        match self.operation {
            Operation::Distance(metric) => distance::call(metric, operand(0)?, operand(1)?),
            Operation::Reduce(reduction) if reduce::is_summary(arguments[0].array.data_type()) => {
                reduce::pick(reduction, &arguments[0].array)
            }
            Operation::Reduce(reduction) => reduce::call(reduction, operand(0)?, optional()?),
            Operation::Summary => reduce::summarize(operand(0)?).map(Output::Plain),
            Operation::Arithmetic(operator) => arithmetic::call(operator, operand(0)?, operand(1)?),
            Operation::Shape => shape::shape(operand(0)?),
            Operation::Values => shape::values(operand(0)?),
            Operation::Reshape => shape::reshape(operand(0)?, constant()?),
            Operation::Slice => slice::call(operand(0)?, &text(constant()?)?.parse()?),
            Operation::Transpose => shape::transpose(operand(0)?, optional()?),
            Operation::Cast => shape::cast(operand(0)?, text(constant()?)?.parse()?),
        }
    }

    fn named<T>(&self, result: Result<T>) -> datafusion::common::Result<T> {
        Ok(result.wrap(|cause| Error::Function { function: self.name, cause })?)
    }
}

fn text(value: &ScalarValue) -> Result<&str> {
    value.try_as_str().flatten().ok_or_else(|| invalid!("its second argument must be a string"))
}

impl ScalarUDFImpl for TensorFunction {
    fn name(&self) -> &str {
        self.name
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    /// A long vector is named by its hash. The planner asks for names often, and printing hundreds
    /// of numbers each time would cost more than a selective query does.
    fn schema_name(&self, args: &[Expr]) -> datafusion::common::Result<String> {
        let name = |arg: &Expr| match arg.as_literal() {
            Some(ScalarValue::List(list))
                if list.values().len() > MAX_NAMED_VALUES
                    && let Ok(numbers) = Numbers::of(list.values())
                    && list.values().null_count() == 0 =>
            {
                format!(
                    "List(#{:016x})",
                    foldhash::quality::FixedState::default()
                        .hash_one((numbers.value_type, numbers.bytes.as_slice()))
                )
            }
            _ => arg.schema_name().to_string(),
        };
        Ok(format!("{}({})", self.name, args.iter().map(name).collect::<Vec<_>>().join(",")))
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> datafusion::common::Result<DataType> {
        datafusion::common::internal_err!(
            "the type of {} depends on its arguments' fields",
            self.name
        )
    }

    fn return_field_from_args(
        &self,
        args: ReturnFieldArgs,
    ) -> datafusion::common::Result<FieldRef> {
        // The planner asks often, and this is the function whose planning time shows.
        if matches!(self.operation, Operation::Distance(_)) && args.arg_fields.len() == 2 {
            return Ok(Field::new(self.name, DataType::Float64, true).into());
        }
        let empty = |field: &FieldRef| Argument {
            field: Arc::clone(field),
            array: new_empty_array(field.data_type()),
        };
        let arguments: Vec<_> = args.arg_fields.iter().map(empty).collect();
        let output = self.call(&arguments, args.scalar_arguments.get(1).copied().flatten());
        self.named(output.and_then(|output| output.field(self.name))).map(Arc::new)
    }

    fn invoke_with_args(
        &self,
        args: ScalarFunctionArgs,
    ) -> datafusion::common::Result<ColumnarValue> {
        let constant = args.args.iter().all(|value| matches!(value, ColumnarValue::Scalar(_)));
        let argument = |(value, field): (&ColumnarValue, &FieldRef)| {
            let array = match value {
                ColumnarValue::Array(array) => Arc::clone(array),
                ColumnarValue::Scalar(scalar) => scalar.to_array()?,
            };
            Ok(Argument { field: Arc::clone(field), array })
        };
        let arguments = args
            .args
            .iter()
            .zip(&args.arg_fields)
            .map(argument)
            .collect::<datafusion::common::Result<Vec<_>>>()?;
        if arguments.iter().any(|argument| argument.array.is_empty()) {
            return Ok(ColumnarValue::Array(new_empty_array(args.return_type())));
        }
        // Planning made sure of a literal, which DataFusion's C interface repeats for each row.
        let takes_parameter =
            !matches!(self.operation, Operation::Distance(_) | Operation::Arithmetic(_));
        let parameter = arguments.get(1).filter(|_| takes_parameter);
        let parameter =
            parameter.map(|second| ScalarValue::try_from_array(&second.array, 0)).transpose()?;
        let array =
            self.named(self.call(&arguments, parameter.as_ref()).and_then(Output::into_array))?;
        Ok(if constant {
            ColumnarValue::Scalar(ScalarValue::try_from_array(&array, 0)?)
        } else {
            ColumnarValue::Array(array)
        })
    }

    /// Reductions of one stored tensor become picks from one summary, which is then computed once.
    fn simplify(
        &self,
        args: Vec<Expr>,
        info: &SimplifyContext,
    ) -> datafusion::common::Result<ExprSimplifyResult> {
        Ok(match (self.operation, &args[..]) {
            (Operation::Reduce(reduction), [tensor])
                if reduction != Reduction::ArgMax
                    && stored::is_stored(&info.get_data_type(tensor)?) =>
            {
                ExprSimplifyResult::Simplified(
                    udf(self.operation).call(vec![udf(Operation::Summary).call(args)]),
                )
            }
            _ => ExprSimplifyResult::Original(args),
        })
    }
}
