//! Each fault ends in the right answer, or in an error that names the object and the cause.

use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use hyper::Method;

use super::server::{Fault, Seen, Server};
use crate::support::{HRY, Process, Sandbox};

const TABLE: &str = "s3://bucket/t.hry";

fn sums(table: &str) -> String {
    format!("SELECT sum(id), sum(tensor_sum(emb)) FROM '{table}'")
}

fn with_rows(rows: i64) -> (Sandbox, Server) {
    let mut sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox);
    sandbox.write_vectors("t.parquet", 0..rows);
    sandbox.run(&["convert", "t.parquet", "t.hry"]);
    (sandbox, server)
}

fn is_part(request: &Seen) -> bool {
    request.method == Method::PUT && request.target.contains("partNumber")
}

fn is_abort(request: &Seen) -> bool {
    request.method == Method::DELETE && request.target.contains("uploadId")
}

#[test]
fn passing_faults_change_no_answer() {
    let (sandbox, server) = with_rows(3000);
    let expected = sandbox.query(&sums("t.hry"));
    let faults: [fn() -> Fault; 4] = [
        || Fault::Status(500, "InternalError"),
        || Fault::Status(503, "SlowDown"),
        || Fault::Reset(0.5),
        || Fault::Trickle(Duration::from_millis(20)),
    ];
    for (number, fault) in faults.into_iter().enumerate() {
        // Each kind of request fails the first time that it comes.
        let mut known = std::collections::HashSet::new();
        server.inject(move |request| {
            let end = request.header("range").rsplit('-').next().unwrap().to_owned();
            let is_new = known.insert((request.method.clone(), request.target.clone(), end));
            if is_new { fault() } else { Fault::None }
        });
        let directory = format!("s3://bucket/{number}/");
        sandbox.run(&["convert", "t.parquet", &directory]);
        assert_eq!(sandbox.query(&sums(&directory)), expected, "fault {number}");
    }
}

#[test]
fn a_body_that_keeps_breaking_is_resumed_while_it_advances() {
    let (sandbox, server) = with_rows(14_000);
    sandbox.run(&["convert", "t.hry", TABLE]);
    server.inject(|request| {
        let bounds = request.header("range").trim_start_matches("bytes=").split_once('-');
        match bounds
            .and_then(|(start, end)| Some(end.parse::<f64>().ok()? - start.parse::<f64>().ok()?))
        {
            Some(length) if length > 8e5 => Fault::Reset(7e5 / length),
            _ => Fault::None,
        }
    });
    assert_eq!(sandbox.query(&sums(TABLE)), sandbox.query(&sums("t.hry")));
}

#[test]
fn lasting_faults_name_the_object_and_the_cause() {
    let (mut sandbox, server) = with_rows(3000);
    sandbox.run(&["convert", "t.hry", TABLE]);
    let query = ["sql", &sums(TABLE)];
    server.inject(|_| Fault::Status(503, "SlowDown"));
    sandbox.fails(&query, &[TABLE, "503", "SlowDown"]);
    server.inject(|request| {
        if request.header("if-match").is_empty() { Fault::None } else { Fault::Reset(0.0) }
    });
    sandbox.fails(&query, &[TABLE, "body"]);
    server.inject(|request| {
        if request.method == Method::GET { Fault::None } else { Fault::Status(403, "AccessDenied") }
    });
    sandbox.fails(&["convert", "t.hry", "s3://bucket/u.hry"], &["s3://bucket/u.hry", "403"]);

    server.inject(|_| Fault::None);
    for path in ["s3://absent/t.hry", "s3://absent/t/"] {
        sandbox.fails(&["sql", &sums(path)], &[path, "NoSuchBucket"]);
        sandbox.fails(&["convert", "t.hry", path], &[path, "NoSuchBucket"]);
    }
    sandbox.env.push(("AWS_SECRET_ACCESS_KEY", "wrong".into()));
    sandbox.fails(&query, &[TABLE, "403", "SignatureDoesNotMatch"]);
}

#[test]
fn a_server_that_never_answers_is_given_up_on() {
    let (mut sandbox, server) = with_rows(1);
    sandbox.env.push(("AWS_TIMEOUT", "100ms".into()));
    server.inject(|_| Fault::Never);
    sandbox.fails(&["sql", &sums(TABLE)], &[TABLE, "timed out"]);
}

#[test]
fn an_object_that_is_replaced_during_a_query_is_never_mixed() {
    let (sandbox, server) = with_rows(3000);
    sandbox.write_vectors("u.parquet", 5000..8000);
    for path in [TABLE, "s3://bucket/"] {
        server.inject(|_| Fault::None);
        sandbox.run(&["convert", "t.parquet", TABLE, "--overwrite"]);
        let (reached, wait) = mpsc::channel();
        server.inject(move |request| {
            match request.header("range").starts_with("bytes=4096-") && reached.send(()).is_ok() {
                true => Fault::Delay(Duration::from_secs(5)),
                false => Fault::None,
            }
        });
        let query = sandbox.command(HRY, &["sql", &sums(path)]).spawn().unwrap();
        wait.recv().unwrap();
        sandbox.run(&["convert", "u.parquet", TABLE, "--overwrite"]);
        let output = query.wait_with_output().unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(
            output.stdout.is_empty() && error.contains("t.hry") && error.contains("changed"),
            "{error}"
        );
    }
}

#[test]
fn uploads_have_equal_parts_and_are_aborted_when_they_fail_or_are_interrupted() {
    let (sandbox, server) = with_rows(36_000);
    let mut parts = server.watch(|| sandbox.run(&["convert", "t.hry", "s3://bucket/whole.hry"]));
    parts.retain(is_part);
    let mut sizes: Vec<_> = parts.iter().map(|part| part.received_bytes).collect();
    sizes.sort_unstable();
    assert_eq!(sizes[1..], [8 << 20, 8 << 20]);

    server.inject(|request| {
        if request.target.contains("partNumber=2") {
            Fault::Status(403, "AccessDenied")
        } else {
            Fault::None
        }
    });
    let seen =
        server.watch(|| sandbox.fails(&["convert", "t.hry", TABLE], &[TABLE, "AccessDenied"]));
    assert!(seen.iter().any(is_abort));

    let copy = "COPY (SELECT * FROM 't.hry') TO 's3://bucket/copied.hry'";
    let convert = ["convert", "t.hry", "s3://bucket/converted.hry"];
    for (arguments, name) in [(&convert[..], "converted.hry"), (&["sql", copy], "copied.hry")] {
        let (reached, wait) = mpsc::channel();
        // A part of the upload before may still arrive.
        server.inject(move |request| {
            let is_own = is_part(request) && request.target.contains(name);
            if is_own && reached.send(()).is_ok() { Fault::Never } else { Fault::None }
        });
        let seen = server.watch(|| {
            let mut writer = Process(sandbox.command(HRY, arguments).spawn().unwrap());
            wait.recv().unwrap();
            assert!(
                Command::new("kill")
                    .args(["-INT", &writer.0.id().to_string()])
                    .status()
                    .unwrap()
                    .success()
            );
            assert_eq!(writer.0.wait().unwrap().code(), Some(130));
        });
        assert!(seen.iter().any(is_abort), "{arguments:?}");
        sandbox.fails(&["inspect", &format!("s3://bucket/{name}")], &["no such file"]);
    }
    sandbox.fails(&["inspect", TABLE], &["no such file"]);
}

#[test]
fn a_source_is_never_replaced_under_another_spelling() {
    let mut sandbox = Sandbox::new();
    let _server = Server::start(&mut sandbox);
    sandbox.write_vectors("v.parquet", 0..50);
    sandbox.run(&["convert", "v.parquet", "s3://bucket/d/"]);
    for source in ["s3a://bucket/d/", "s3://bucket//d"] {
        let copy = format!(
            "COPY (SELECT * FROM '{source}' LIMIT 3) TO 's3://bucket/d/' STORED AS HURRAY OPTIONS (overwrite true)"
        );
        sandbox.fails(&["sql", &copy], &["source"]);
    }
    assert_eq!(sandbox.query("SELECT count(*) FROM 's3://bucket/d/'"), ["50"]);
}
