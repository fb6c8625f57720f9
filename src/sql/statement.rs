//! From text to plans, with parameters bound and secrets kept out of `EXPLAIN`.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion::common::{DataFusionError, Result, ScalarValue};
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::{CopyToSource, DFParser, Statement};
use datafusion::sql::sqlparser::ast::{Expr, Value, visit_expressions_mut};

use crate::error::invalid;
use crate::store::refuse_secrets;

/// What the names of options that hold credentials contain.
const SECRET_WORDS: [&str; 6] = ["secret", "token", "key", "sas", "service_account", "proxy"];

fn is_secret(name: &str) -> bool {
    SECRET_WORDS.iter().any(|word| name.to_lowercase().contains(word))
}

/// Whether a script may hold a credential, in its options, a setting or a URL.
pub fn may_hold_secret(script: &str) -> bool {
    let script = script.to_lowercase();
    let after = |word| script.split_once(word).is_some_and(|(_, rest)| is_secret(rest));
    after("options")
        || (after("set") && script.split([' ', '\n', ';']).any(|word| word == "set"))
        || script.split(['\'', '"']).any(|text| refuse_secrets(text).is_err())
}

/// Splits a script into statements. An error does not quote what may be a credential.
pub fn parse(script: &str) -> crate::Result<Vec<Statement>> {
    let describe = |error: DataFusionError| {
        let cause = match error.find_root() {
            DataFusionError::SQL(cause, _) => cause.to_string(),
            other => other.to_string(),
        };
        match cause.split_once(", found: ").filter(|_| may_hold_secret(script)) {
            Some((expected, found)) => {
                invalid!("{expected}{}", found.rfind(" at Line: ").map_or("", |at| &found[at..]))
            }
            None => invalid!("{cause}"),
        }
    };
    Ok(DFParser::parse_sql(script).map_err(describe)?.into())
}

/// Plans `statement`, giving each `$name` its value in `parameters`.
///
/// Unlike DataFusion's own planning, it lets a string or integer parameter stand wherever a literal
/// must, such as in `read_hurray($path)`, and `EXPLAIN` shows no credentials from `OPTIONS`.
pub async fn plan(
    context: &SessionContext,
    mut statement: Statement,
    parameters: HashMap<String, ScalarValue>,
) -> Result<LogicalPlan> {
    prepare(&mut statement, &parameters, false)?;
    let plan = context.state().statement_to_plan(statement).await?;
    if parameters.is_empty() { Ok(plan) } else { plan.with_param_values(parameters) }
}

fn prepare(
    statement: &mut Statement,
    parameters: &HashMap<String, ScalarValue>,
    is_shown: bool,
) -> Result<()> {
    // The value becomes a node of the syntax tree, and is never parsed.
    let bind = |expr: &mut Expr| {
        if let Expr::Value(literal) = expr
            && let Value::Placeholder(name) = &literal.value
        {
            match name.strip_prefix('$').and_then(|name| parameters.get(name)) {
                Some(ScalarValue::Utf8(Some(text))) => {
                    literal.value = Value::SingleQuotedString(text.clone())
                }
                Some(ScalarValue::Int64(Some(number))) => {
                    literal.value = Value::Number(number.to_string(), false)
                }
                _ => {}
            }
        }
        ControlFlow::<()>::Continue(())
    };
    let options = match statement {
        Statement::Explain(explain) => {
            return prepare(&mut explain.statement, parameters, !explain.options.analyze);
        }
        Statement::CreateExternalTable(create) => {
            create.locations.iter().try_for_each(|location| refuse_secrets(location))?;
            &mut create.options
        }
        Statement::CopyTo(copy) => {
            refuse_secrets(&copy.target)?;
            if let CopyToSource::Query(query) = &mut copy.source {
                let _ = visit_expressions_mut(query, bind);
            }
            &mut copy.options
        }
        Statement::Statement(statement) => {
            let _ = visit_expressions_mut(statement, bind);
            return Ok(());
        }
        _ => return Ok(()),
    };
    for (name, value) in options {
        if is_shown && is_secret(name) {
            *value = Value::SingleQuotedString("hidden".into());
        }
    }
    Ok(())
}
