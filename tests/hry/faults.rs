//! Whatever stops a write, a reader gets the old data, the new data, or word that it is unfinished.

use std::fs;
use std::time::Instant;

use crate::support::{HRY, Sandbox, json_rows, succeeded};

const CREATE: &str = "CREATE EXTERNAL TABLE t STORED AS HURRAY LOCATION 'out/'";

fn summary(table: &str) -> String {
    format!("SELECT count(*), sum(id), sum(tensor_sum(emb)) FROM {table}")
}

fn with_sources() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write_vectors("old.parquet", 0..10);
    sandbox.write_vectors("new.parquet", 10..4010);
    sandbox
}

fn interrupt_overwrites(sandbox: &Sandbox, destination: &str, options: &[&str]) {
    let [old, new] =
        ["'old.parquet'", "'new.parquet'"].map(|source| sandbox.query(&summary(source)));
    let read = summary(&format!("read_hurray('{destination}')"));
    let convert = [&["convert", "new.parquet", destination, "--overwrite"][..], options].concat();
    // One whole run tells how to spread the signals over a run on this machine.
    let start = Instant::now();
    sandbox.run(&convert);
    let whole = start.elapsed();

    for step in 1..=8u32 {
        let signal = if step.is_multiple_of(2) { "INT" } else { "KILL" };
        sandbox.run(&["convert", "old.parquet", destination, "--overwrite"]);
        let child = sandbox.command(HRY, &convert).spawn().unwrap();
        std::thread::sleep(whole * step / 9);
        // The id stays the child's until it is waited for, even if it has exited.
        let sent = sandbox
            .command("/bin/sh", &["-c", &format!("kill -s {signal} {}", child.id())])
            .output();
        let finished = child.wait_with_output().unwrap().status.success();
        succeeded(sent.unwrap());

        let output = sandbox.output(&["sql", "--format", "json", &read]);
        if output.status.success() {
            let found = json_rows(&output.stdout);
            assert!(
                found == new || (found == old && !finished),
                "{signal} at step {step} left {found:?}"
            );
        } else {
            let error = String::from_utf8_lossy(&output.stderr);
            assert!(!finished && error.contains("unfinished"), "{signal} at step {step}: {error}");
        }
        sandbox.run(&convert);
        assert_eq!(sandbox.query(&read), new, "{signal} at step {step}");
    }
}

#[test]
fn signals_during_a_directory_overwrite() {
    interrupt_overwrites(&with_sources(), "out", &["--max-file-size", "256KiB"]);
}

#[test]
fn signals_during_a_file_overwrite() {
    interrupt_overwrites(&with_sources(), "out.hry", &[]);
}

#[test]
fn signals_during_a_directory_overwrite_on_s3() {
    let mut sandbox = with_sources();
    let _server = crate::s3::server::Server::start(&mut sandbox);
    interrupt_overwrites(&sandbox, "s3://bucket/out/", &["--max-file-size", "256KiB"]);
}

#[test]
fn a_full_disk_leaves_the_old_data() {
    let sandbox = with_sources();
    for destination in ["out.hry", "out"] {
        sandbox.run(&["convert", "old.parquet", destination]);
        // With the signal ignored, a write past the size limit fails as one to a full disk does.
        let script = format!(
            "trap '' XFSZ; ulimit -f 200; exec \"$0\" convert new.parquet {destination} --overwrite"
        );
        sandbox
            .command_fails(sandbox.command("/bin/sh", &["-c", &script, HRY]), &["File too large"]);
    }
}

#[test]
fn concurrent_inserts_all_land_whole() {
    let sandbox = with_sources();
    sandbox.run(&["convert", "old.parquet", "out"]);
    let insert = format!("{CREATE}; INSERT INTO t SELECT * FROM 'new.parquet'");
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| sandbox.run(&["sql", &insert]));
        }
    });
    let copies =
        "SELECT n, count(*) FROM (SELECT count(*) AS n FROM t GROUP BY id) GROUP BY n ORDER BY n";
    assert_eq!(sandbox.query(&format!("{CREATE}; {copies}")), ["1|10", "3|4000"]);
}

#[test]
fn overwriting_spares_other_files_and_the_source() {
    let sandbox = Sandbox::new();
    sandbox.write_vectors("out/source.parquet", 0..10);
    fs::write(sandbox.path("out/notes.txt"), "keep").unwrap();
    sandbox.run(&["sql", "COPY (SELECT 1 AS n) TO 'out/stale.hry'"]);
    sandbox.run(&["convert", "out/source.parquet", "out", "--overwrite"]);
    let mut others = sandbox.list("out");
    others.retain(|name| !name.starts_with("part-"));
    assert_eq!(others, ["notes.txt", "source.parquet"]);
    assert_eq!(sandbox.query("SELECT count(*) FROM read_hurray('out/*.hry')"), ["10"]);

    sandbox.fails(
        &["convert", "out/source.parquet", "out", "--to", "parquet", "--overwrite"],
        &["delete the source"],
    );
}

#[test]
fn markers_hide_an_insert_and_block_a_conversion() {
    let sandbox = Sandbox::new();
    sandbox.write_vectors("x.parquet", 0..10);
    sandbox.run(&["convert", "x.parquet", "out"]);
    sandbox.run(&["sql", &format!("{CREATE}; INSERT INTO t SELECT * FROM 'x.parquet'")]);
    let count = "SELECT count(*) FROM read_hurray('out')";
    assert_eq!(sandbox.query(count), ["20"]);

    // Parts are named `part-<id>-<number>`, and ids start with the time.
    let parts = sandbox.list("out");
    let mark = |part: &str| {
        fs::write(sandbox.path(&format!("out/_hry_pending/{}", &part[5..35])), "").unwrap()
    };
    mark(&parts[parts.len() - 1]);
    assert_eq!(sandbox.query(count), ["10"]);
    mark(&parts[0]);
    sandbox.fails(&["sql", count], &["out", "unfinished"]);

    sandbox.run(&["convert", "x.parquet", "out"]);
    assert_eq!(sandbox.query(count), ["10"]);
    assert_eq!(sandbox.list("out").len(), 1);
}
