//! Keeping credentials out of `EXPLAIN`, error messages and the shell's history.

use datafusion::sql::parser::Statement;
use datafusion::sql::sqlparser::ast::Value;

use crate::Result;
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

/// Refuses URLs that hold credentials, and hides those in options that `EXPLAIN` would show.
pub(super) fn protect(statement: &mut Statement, is_shown: bool) -> Result<()> {
    let options = match statement {
        Statement::Explain(explain) => {
            return protect(&mut explain.statement, !explain.options.analyze);
        }
        Statement::CreateExternalTable(create) => {
            create.locations.iter().try_for_each(|location| refuse_secrets(location))?;
            &mut create.options
        }
        Statement::CopyTo(copy) => {
            refuse_secrets(&copy.target)?;
            &mut copy.options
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
