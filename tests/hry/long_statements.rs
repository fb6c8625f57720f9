//! A long or deep statement is answered or refused, and never overflows the stack.

use std::fs;

use crate::support::{Sandbox, json_rows, succeeded};

fn with_statement(statement: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.query("COPY (SELECT value AS x FROM range(100)) TO 't.hry'");
    fs::write(sandbox.path("query.sql"), statement).unwrap();
    sandbox
}

#[track_caller]
fn answer(statement: &str) -> Vec<String> {
    let output = with_statement(statement).output(&["sql", "--format", "json", "-f", "query.sql"]);
    json_rows(&succeeded(output))
}

/// `count` copies of `term`, with 0, 2, 4 and so on in place of `#`.
fn chain(term: &str, operator: &str, count: usize) -> String {
    let terms = (0..count).map(|index| term.replace('#', &(2 * index).to_string()));
    terms.collect::<Vec<_>>().join(operator)
}

#[test]
fn ten_thousand_terms_are_answered() {
    for condition in [
        chain("x = #", " OR ", 10_000),
        chain("x <> #", " AND ", 10_000),
        format!("NOT ({})", chain("x >= 50 + #", " OR ", 10_000)),
    ] {
        assert_eq!(answer(&format!("SELECT count(*) FROM 't.hry' WHERE {condition}")), ["50"]);
    }
}

#[test]
fn statements_near_the_limit_of_depth_are_answered() {
    let sum = chain("x", " + ", 990);
    assert_eq!(answer(&format!("SELECT {sum} AS total FROM 't.hry' WHERE x = 2")), ["1980"]);
    let union = chain("SELECT # AS x", " UNION ALL ", 990);
    assert_eq!(answer(&format!("SELECT max(x) FROM ({union})")), ["1978"]);
}

#[test]
fn statements_past_the_limits_are_refused() {
    for statement in [
        format!("SELECT * FROM 't.hry' WHERE {}", chain("x = #", " OR ", 100_000)),
        format!("SELECT {} FROM 't.hry'", chain("x", " + ", 100_000)),
        format!("SELECT x{} FROM 't.hry'", "::int".repeat(100_000)),
        format!("SELECT {}1{}", "(".repeat(100_000), ")".repeat(100_000)),
        chain("SELECT #", " UNION ", 20_000),
    ] {
        with_statement(&statement).fails(&["sql", "-f", "query.sql"], &["limit"]);
    }
}
