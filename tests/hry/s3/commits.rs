//! Writes whose last request fails, stalls or races.

use std::sync::mpsc;

use hyper::Method;

use super::server::{Fault, Seen, Server};
use crate::support::{HRY, Sandbox, succeeded};

const ROWS: &str = "SELECT x FROM 's3://bucket/d/'";

fn is_commit(request: &Seen) -> bool {
    request.method == Method::PUT && request.target.ends_with(".json") && request.received_bytes > 0
}

fn insert(value: u32) -> String {
    format!("INSERT INTO 's3://bucket/d/' VALUES ({value})")
}

fn with_table() -> (Sandbox, Server) {
    let mut sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox);
    sandbox.query("COPY (SELECT 0 AS x) TO 's3://bucket/d/' STORED AS HURRAY");
    (sandbox, server)
}

/// Gives `fault` to the first request that `matches`.
fn once(server: &Server, matches: fn(&Seen) -> bool, fault: Fault) {
    let mut fault = Some(fault);
    server.inject(move |request| fault.take_if(|_| matches(request)).unwrap_or(Fault::None));
}

#[test]
fn a_commit_whose_reply_is_lost_or_contested_counts_once() {
    let (sandbox, server) = with_table();
    let faults = [
        Fault::StatusAfter(500, "InternalError"),
        Fault::StatusAfter(400, "RequestTimeout"),
        Fault::Status(409, "ConditionalRequestConflict"),
    ];
    for (value, fault) in (1..).zip(faults) {
        once(&server, is_commit, fault);
        sandbox.query(&insert(value));
    }
    assert_eq!(sandbox.query(ROWS), ["0", "1", "2", "3"]);
}

#[test]
fn a_file_whose_reply_is_lost_is_not_taken_for_another() {
    let (sandbox, server) = with_table();
    once(
        &server,
        |request| request.method == Method::PUT,
        Fault::StatusAfter(500, "InternalError"),
    );
    sandbox.query("COPY (SELECT 7 AS x) TO 's3://bucket/small.hry'");
    let completes =
        |request: &Seen| request.method == Method::POST && request.target.contains("uploadId");
    once(&server, completes, Fault::StatusAfter(500, "InternalError"));
    let seen = server.watch(|| {
        drop(sandbox.query("COPY (SELECT * FROM range(1200000)) TO 's3://bucket/large.hry'"))
    });
    assert!(seen.iter().filter(|it| completes(it)).all(|it| it.header("if-none-match") == "*"));
    assert_eq!(sandbox.query("SELECT count(*) FROM 's3://bucket/large.hry'"), ["1200000"]);
}

#[test]
fn parts_stay_while_the_outcome_is_unknown() {
    let (sandbox, server) = with_table();
    let mut is_down = false;
    server.inject(move |request| match is_down {
        true => Fault::Status(400, "Unreachable"),
        false => {
            is_down = is_commit(request);
            if is_down { Fault::StatusAfter(400, "Unreachable") } else { Fault::None }
        }
    });
    sandbox.fails(&["sql", &insert(1)], &["may or may not"]);
    server.inject(|_| Fault::None);
    assert_eq!(sandbox.query(ROWS), ["0", "1"]);
}

/// Runs `meanwhile` when `statement` is about to commit, and gives the statement's output.
fn overtaken(
    sandbox: &Sandbox,
    server: &Server,
    statement: &str,
    meanwhile: impl FnOnce(),
) -> std::process::Output {
    let (reached, wait) = mpsc::channel();
    let (go_on, held) = tokio::sync::oneshot::channel();
    let mut held = Some(held);
    server.inject(move |request| match held.take_if(|_| is_commit(request)) {
        Some(held) => reached.send(()).map_or(Fault::None, |()| Fault::Hold(held)),
        None => Fault::None,
    });
    let child = sandbox.command(HRY, &["sql", statement]).spawn().unwrap();
    wait.recv().unwrap();
    meanwhile();
    go_on.send(()).unwrap();
    child.wait_with_output().unwrap()
}

#[test]
fn a_stalled_write_does_not_commit_on_a_trimmed_number() {
    let (sandbox, server) = with_table();
    let trim = || {
        sandbox.query(&insert(2));
        std::thread::sleep(std::time::Duration::from_secs(11));
        sandbox.query(&vec![insert(3); 40].join(";"));
        std::thread::sleep(std::time::Duration::from_secs(11));
        let seen = server.watch(|| drop(sandbox.query(&[insert(3), insert(3)].join(";"))));
        assert!(seen.iter().any(|request| request.target.ends_with("?delete")));
    };
    succeeded(overtaken(&sandbox, &server, &insert(1), trim));
    assert_eq!(sandbox.query("SELECT count(*), sum(x) FROM 's3://bucket/d/'"), ["45|129"]);
}

#[test]
fn a_write_whose_parts_were_cleared_runs_again() {
    let (sandbox, server) = with_table();
    let compact = || sandbox.run(&["compact", "s3://bucket/d/"]);
    succeeded(overtaken(&sandbox, &server, &insert(1), compact));
    assert_eq!(sandbox.query(ROWS), ["0", "1"]);
}

#[test]
fn an_overwrite_from_the_table_itself_loses_no_insert() {
    let (sandbox, server) = with_table();
    let overwrite = "INSERT OVERWRITE 's3://bucket/d/' SELECT x + 10 FROM 's3://bucket/d/'";
    succeeded(overtaken(&sandbox, &server, overwrite, || drop(sandbox.query(&insert(1)))));
    assert_eq!(sandbox.query(ROWS), ["10", "11"]);
}

#[test]
fn a_snapshot_answers_a_count_and_an_append_takes_few_requests() {
    let (sandbox, server) = with_table();
    sandbox.query(&vec![insert(1); 9].join(";"));
    let count = || assert_eq!(sandbox.query("SELECT count(*) FROM 's3://bucket/d/'"), ["10"]);
    assert_eq!(server.watch(count).len(), ["list", "snapshot"].len());
    let seen = server.watch(|| drop(sandbox.query(&insert(1))));
    assert_eq!(seen.len(), ["list", "snapshot", "part", "commit"].len(), "{seen:#?}");
}
