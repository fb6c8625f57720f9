//! The interactive shell.

use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use hry::{Error, Result};
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::terminal::say;

/// Whether the text ends with a semicolon that is not in a string or comment.
fn is_complete(text: &str) -> bool {
    let tokens = Tokenizer::new(&GenericDialect, text).tokenize().unwrap_or_default();
    tokens.iter().rfind(|token| !matches!(token, Token::Whitespace(_))) == Some(&Token::SemiColon)
}

fn is_farewell(line: &str) -> bool {
    matches!(
        line.to_lowercase().trim().trim_end_matches(';'),
        "exit" | "quit" | ".exit" | ".quit" | "\\q"
    )
}

/// Gives each complete statement to `execute`.
pub fn run(mut execute: impl FnMut(&str) -> Result<()>) -> Result<()> {
    let external = |error: ReadlineError| Error::External(error.into());
    let (mut editor, mut statement) = (DefaultEditor::new().map_err(external)?, String::new());
    // History is a convenience, so the shell works without a place for it.
    let history = std::env::home_dir().map(|home| home.join(".hry_history"));
    history.iter().for_each(|path| drop(editor.load_history(path)));
    say!("hry {}. End a statement with a semicolon; Ctrl-D quits.", env!("CARGO_PKG_VERSION"));
    loop {
        match editor.readline(if statement.is_empty() { "hry> " } else { "...> " }) {
            Ok(line) if line.trim().is_empty() && statement.is_empty() => {}
            Ok(line) if statement.is_empty() && is_farewell(&line) => return Ok(()),
            Ok(line) => statement += &(line + "\n"),
            Err(ReadlineError::Interrupted) => statement.clear(),
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(external(error)),
        }
        if is_complete(&statement) {
            if !hry::sql::may_hold_secret(&statement)
                && editor.add_history_entry(statement.trim_end()).is_ok()
            {
                history.iter().for_each(|path| drop(editor.append_history(path)));
            }
            execute(&std::mem::take(&mut statement)).unwrap_or_else(|error| super::report(&error));
        }
    }
}
