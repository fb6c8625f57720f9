//! Planning again, in other words, what DataFusion refuses for no good reason.
//!
//! - It names a cast after its operand, and so takes `min(t), min(CAST(t AS DATE))` for two results
//!   with one name. Each cast is put inside a call that has a fuller name, which is then taken out.
//! - Its `coalesce` does not read a string as a date, though its `CASE` does.

use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::datatypes::{DataType, FieldRef};
use datafusion::common::tree_node::Transformed;
use datafusion::common::{DataFusionError, Result, SchemaError, internal_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDFImpl,
    Signature, Volatility,
};
use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::{self, VisitorMut};

use super::tree::{self, Failure};
use crate::expr::semantics::rewrite_expressions;

const NAME: &str = "__named_cast";

pub(super) fn may_help(error: &DataFusionError) -> bool {
    match error.find_root() {
        DataFusionError::SchemaError(cause, _) => {
            !matches!(**cause, SchemaError::FieldNotFound { .. })
        }
        other => matches!(other, DataFusionError::Plan(_)),
    }
}

pub(super) async fn plan(state: &SessionState, mut statement: Statement) -> Result<LogicalPlan> {
    let mut state = state.clone();
    state.register_udf(Arc::new(NamedCast(Signature::any(1, Volatility::Immutable)).into()))?;
    tree::visit(&mut statement, &mut Reword)?;
    let unwrap = |expr, _: &_| match expr {
        Expr::ScalarFunction(mut call) if call.name() == NAME => Ok(call.args.remove(0)),
        other => Ok(other),
    };
    let unwrap_node = |node| rewrite_expressions(node, unwrap).map(Transformed::yes);
    Ok(state.statement_to_plan(statement).await?.transform_up_with_subqueries(unwrap_node)?.data)
}

struct Reword;

impl VisitorMut for Reword {
    type Break = Failure;

    fn post_visit_expr(&mut self, expr: &mut ast::Expr) -> ControlFlow<Failure> {
        if matches!(expr, ast::Expr::Cast { expr: operand, .. } if !matches!(**operand, ast::Expr::Value(_)))
        {
            *expr = tree::call(NAME, [tree::take(expr)]);
        }
        if let Some(case) = coalesce_as_case(expr) {
            *expr = case;
        }
        ControlFlow::Continue(())
    }
}

fn coalesce_as_case(expr: &ast::Expr) -> Option<ast::Expr> {
    let ast::Expr::Function(call) = expr else { return None };
    let ast::FunctionArguments::List(list) = &call.args else { return None };
    let name = call.name.to_string().to_lowercase();
    let branch = |argument: &ast::FunctionArg| match argument {
        ast::FunctionArg::Unnamed(ast::FunctionArgExpr::Expr(value)) => {
            Some((ast::Expr::IsNotNull(value.clone().into()), value.clone()))
        }
        _ => None,
    };
    let branches: Vec<_> = list.args.iter().map(branch).collect::<Option<_>>()?;
    let ends_with_literal = matches!(branches.last(), Some((_, ast::Expr::Value(_))));
    (ends_with_literal && ["coalesce", "ifnull", "nvl"].contains(&name.as_str()))
        .then(|| tree::case(branches))
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct NamedCast(Signature);

impl ScalarUDFImpl for NamedCast {
    fn name(&self) -> &str {
        NAME
    }

    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        Ok(arguments[0].to_string())
    }

    fn signature(&self) -> &Signature {
        &self.0
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn return_field_from_args(&self, arguments: ReturnFieldArgs) -> Result<FieldRef> {
        Ok(Arc::clone(&arguments.arg_fields[0]))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        internal_err!("{NAME} is only for planning")
    }
}
