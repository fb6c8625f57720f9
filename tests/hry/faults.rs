//! Whatever stops a write, a reader gets the old data or the new.

use std::time::Instant;

use crate::support::{HRY, Sandbox, succeeded};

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

        let found = sandbox.query(&read);
        assert!(
            found == new || (found == old && !finished),
            "{signal} at step {step} left {found:?}"
        );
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
