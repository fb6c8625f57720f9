//! A scheduler and two executor processes give the answers of one process.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc;

use hyper::Method;

use crate::s3::server::{Fault, Server};
use crate::support::{HRY, Process, Sandbox, json_rows, succeeded};

struct Cluster {
    address: String,
    executors: Vec<Process>,
    _scheduler: Process,
}

impl Cluster {
    fn start(sandbox: &Sandbox) -> Self {
        Self::with_executors(sandbox, 2)
    }

    /// Executors name themselves to the store by their number. The scheduler has no credentials.
    fn with_executors(sandbox: &Sandbox, count: usize) -> Self {
        let mut command = sandbox.command(HRY, &["scheduler", "--bind", "127.0.0.1:0"]);
        let mut scheduler = Process(command.env("AWS_SECRET_ACCESS_KEY", "wrong").spawn().unwrap());
        let line =
            BufReader::new(scheduler.0.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
        let address = line.rsplit(' ').next().unwrap().to_owned();
        let executor = |number| {
            let mut command = sandbox.command(HRY, &["executor", "--scheduler", &address]);
            command
                .env("AWS_USER_AGENT", format!("executor-{number}"))
                .env("TMPDIR", sandbox.path("tmp/x").trim_end_matches('x'));
            Process(command.current_dir("/").stderr(Stdio::inherit()).spawn().unwrap())
        };
        Self { executors: (0..count).map(executor).collect(), address, _scheduler: scheduler }
    }

    fn command(&self, sandbox: &Sandbox, sql: &str) -> std::process::Command {
        sandbox.command(HRY, &["sql", "--format", "json", "--cluster", &self.address, sql])
    }

    #[track_caller]
    fn query(&self, sandbox: &Sandbox, sql: &str) -> Vec<String> {
        json_rows(&succeeded(self.command(sandbox, sql).output().unwrap()))
    }
}

/// 6,000 rows of `id`, `label` and a `[2, 64]` tensor `emb`, in a dozen parts.
fn write_dataset(sandbox: &Sandbox, destination: &str, more: &str) {
    sandbox.write_vectors("v.parquet", 0..6000);
    let rows =
        "SELECT id, 'c' || (id % 7) AS label, tensor_reshape(emb, [2, 64]) AS emb FROM 'v.parquet'";
    sandbox.run(&[
        "sql",
        &format!("COPY ({rows}) TO '{destination}' {more} OPTIONS (max_file_size '256KiB')"),
    ]);
}

#[test]
fn queries_give_the_answers_of_one_process() {
    let sandbox = Sandbox::new();
    write_dataset(&sandbox, "d/", "STORED AS HURRAY");
    write_dataset(&sandbox, "p/", "STORED AS PARQUET PARTITIONED BY (label)");
    sandbox.query("COPY (SELECT id FROM 'd/' WHERE id < 3) TO 'few.hry'");
    let cluster = Cluster::start(&sandbox);
    let vector = format!("{:?}", Vec::from_iter(0..128));
    for query in [
        "SELECT id, label FROM 'd/'",
        "SELECT id, label FROM 'p/' WHERE id % 5 = 0",
        "SELECT * FROM 'd/' WHERE id < 0",
        "SELECT count(*), min(id) FROM 'd/'",
        &format!(
            "SELECT id, emb, cosine_distance(emb, {vector}) AS d FROM 'd/' ORDER BY d, id LIMIT 10"
        ),
        "SELECT q.id, t.id AS other FROM (SELECT * FROM 'p/' WHERE id < 20) q LEFT JOIN 'd/' t NEAREST 3 BY DISTANCE array_distance(q.emb, t.emb) ORDER BY 1, 2",
        "SELECT count(*), sum(t.id) FROM 'p/' q JOIN 'd/' t ON array_distance(q.emb, t.emb) < 1 WHERE q.id < 50",
        "SELECT id FROM 'd/' ORDER BY array_distance(emb, (SELECT emb FROM 'd/' WHERE id = 3)), id LIMIT 5",
        "SELECT label, tensor_sum(tensor_avg(emb), 0), count(*) FROM 'd/' GROUP BY label ORDER BY label",
        "SELECT tensor_slice(tensor_avg(tensor_transpose(emb)), '3') FROM 'p/' WHERE label = 'c2'",
        "SELECT id FROM 'd/' WHERE tensor_max(tensor_slice(tensor_transpose(emb), ':2, 1')) = 5",
        "SELECT a.id, tensor_sum(tensor_sub(a.emb, b.emb), 1) FROM 'd/' a JOIN 'p/' b ON a.id = 2 * b.id WHERE b.label = 'c1' ORDER BY 1",
        "SELECT count(*) FROM 'd/' WHERE id NOT IN (SELECT id FROM 'p/' WHERE label <> 'c3')",
        "SELECT count(*), sum(id) FROM (SELECT id FROM 'd/' UNION ALL SELECT id FROM 'p/' WHERE id > 10)",
        "SELECT count(*) FROM (SELECT id FROM 'd/' LIMIT 700)",
        "SELECT count(*) FROM 'few.hry' b LEFT JOIN 'd/' a ON a.id < b.id",
        "SELECT count(*) FROM 'few.hry' b FULL JOIN 'd/' a ON a.id > b.id + 5998",
        "SELECT count(*) FROM 'few.hry' b WHERE EXISTS (SELECT 1 FROM 'd/' a WHERE a.id > b.id)",
        "SELECT count(*) FROM 'few.hry' b WHERE NOT EXISTS (SELECT 1 FROM 'd/' a WHERE a.id < b.id)",
        "SELECT count(*) FROM 'few.hry' b WHERE id = 1 OR EXISTS (SELECT 1 FROM 'd/' a WHERE a.id + 1 < b.id)",
        "SELECT count(*) FROM 'few.hry' b LEFT JOIN 'd/' a ON a.id = 3000 * b.id",
        "SELECT count(*) FROM 'few.hry' WHERE id NOT IN (SELECT nullif(id, 5000) FROM 'd/' WHERE id > 1)",
        "SELECT id, row_number() OVER (ORDER BY id DESC), sum(id) OVER (PARTITION BY label) FROM 'd/' ORDER BY 1",
        "SELECT count(DISTINCT label), count(DISTINCT id % 100), median(id) FROM 'd/'",
        "SELECT id FROM 'd/' ORDER BY label DESC LIMIT 5 OFFSET 900",
        "SELECT id, emb FROM 'd/' ORDER BY tensor_max(emb) LIMIT 3",
        "SELECT count(*), sum(id) FROM 'd/' TABLESAMPLE (10 PERCENT) REPEATABLE (1)",
        "SELECT id FROM 'd/' TABLESAMPLE (4 ROWS) REPEATABLE (2) ORDER BY id",
        "SELECT f, count(*), min(f), sum(id * 2 + 1) FROM (SELECT id, (id % 3 - 1) / 0.0 f FROM 'd/') GROUP BY f ORDER BY f",
        "SELECT count(s['a']) FROM (SELECT CASE WHEN id < 9 THEN {a: id} END s FROM 'd/')",
        "SELECT sum(id * 0.5) OVER (ORDER BY -id ROWS 2 PRECEDING) FROM 'd/' ORDER BY id LIMIT 4",
        "SELECT count(*) FROM 'd/' WHERE id % 7 <> 0 AND 14 / (id % 7) = 7",
        "SELECT max(to_timestamp(id) AT TIME ZONE 'Asia/Tokyo') FROM 'd/' WHERE to_timestamp(id) < now()",
        "SELECT file, name, shape, tensor_abs_max(tensor) FROM hurray_tensors('d/*.hry') WHERE name <> 'id'",
    ] {
        assert_eq!(cluster.query(&sandbox, query), sandbox.query(query), "{query}");
    }
    let output = cluster
        .command(&sandbox, "SELECT tensor_slice(tensor_values(emb), '500') FROM 'd/'")
        .output()
        .unwrap();
    assert!(String::from_utf8(output.stderr).unwrap().contains("index 500 is out of range"));
}

#[test]
fn writes_give_the_files_of_one_process() {
    let sandbox = Sandbox::new();
    write_dataset(&sandbox, "d/", "STORED AS HURRAY");
    let cluster = Cluster::start(&sandbox);
    for (query, target, more) in [
        ("SELECT * FROM 'd/'", "@/", "STORED AS PARQUET"),
        ("SELECT * FROM 'd/' WHERE id > 9", "@.hry", ""),
        ("SELECT * FROM 'd/' WHERE id < 0", "@-none/", "STORED AS HURRAY"),
        (
            "SELECT id, tensor_transpose(emb) AS t FROM 'd/' ORDER BY id DESC",
            "@-sorted/",
            "STORED AS HURRAY",
        ),
        (
            "SELECT * FROM 'd/'",
            "@-hive/",
            "STORED AS HURRAY PARTITIONED BY (label) OPTIONS (quantize 'emb=int8')",
        ),
    ] {
        let [shared, alone] = ["shared", "alone"].map(|name| target.replace('@', name));
        cluster.query(&sandbox, &format!("COPY ({query}) TO '{shared}' {more}"));
        sandbox.query(&format!("COPY ({query}) TO '{alone}' {more}"));
        let read = |path: &str| {
            succeeded(sandbox.output(&[
                "sql",
                "--format",
                "csv",
                &format!("SELECT * FROM '{path}'"),
            ]))
        };
        let types = |path: &str| {
            succeeded(sandbox.output(&["sql", &format!("SELECT * FROM '{path}' LIMIT 1")]))
        };
        assert!(
            read(&shared) == read(&alone) && types(&shared) == types(&alone),
            "{query} to {target}"
        );
    }
    assert!(sandbox.list("shared").len() > 1);

    let table = "CREATE EXTERNAL TABLE t STORED AS HURRAY LOCATION 'shared-hive/'";
    let doubled = cluster.query(
        &sandbox,
        &format!("{table}; INSERT INTO t SELECT * FROM 'd/'; SELECT count(id + 1) FROM t"),
    );
    assert_eq!(doubled, ["12000"]);

    let failing = "COPY (SELECT 1 / (id - 5990) FROM 'd/') TO 'shared/' STORED AS PARQUET OPTIONS (overwrite true)";
    assert!(!cluster.command(&sandbox, failing).output().unwrap().status.success());
    assert_eq!(sandbox.query("SELECT * FROM 'shared/'"), sandbox.query("SELECT * FROM 'd/'"));
}

#[test]
fn edits_give_the_table_of_one_process() {
    let sandbox = Sandbox::new();
    write_dataset(&sandbox, "ours/", "STORED AS HURRAY");
    write_dataset(&sandbox, "theirs/", "STORED AS HURRAY");
    let cluster = Cluster::start(&sandbox);
    for edit in [
        "DELETE FROM '@/' WHERE id % 1000 = 7",
        "UPDATE '@/' SET emb = tensor_mul(emb, 2) WHERE label = 'c3'",
        "MERGE INTO '@/' t USING (SELECT id + 5995 AS id FROM 'v.parquet' WHERE id < 6) s ON t.id = s.id
         WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT (id) VALUES (s.id)",
        "INSERT OVERWRITE '@/' SELECT * FROM '@/' WHERE id > 2",
    ] {
        let count = cluster.query(&sandbox, &edit.replace('@', "theirs"));
        assert_eq!(count, sandbox.query(&edit.replace('@', "ours")), "{edit}");
    }
    let rows = |table| sandbox.query(&format!("SELECT id, tensor_sum(emb) AS s FROM '{table}/'"));
    assert_eq!(rows("theirs"), rows("ours"));
}

#[test]
fn executors_read_each_row_once_with_their_own_credentials() {
    let mut sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox);
    write_dataset(&sandbox, "s3://bucket/d/", "STORED AS HURRAY");
    let (cluster, query) =
        (Cluster::start(&sandbox), "SELECT count(*), sum(tensor_sum(emb)) FROM 's3://bucket/d/'");
    let expected = sandbox.query(query);
    let mut seen = server.watch(|| assert_eq!(cluster.query(&sandbox, query), expected));
    seen.retain(|request| request.sent_bytes > 100 << 10);
    assert!(
        seen.iter().all(|request| request.header("user-agent").starts_with("executor")),
        "{seen:#?}"
    );
    let targets: std::collections::HashSet<_> =
        seen.iter().map(|request| &request.target).collect();
    assert!(targets.len() == seen.len() && seen.len() >= 12, "{seen:#?}");
}

#[test]
fn a_killed_executor_leaves_no_duplicates() {
    let mut sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox);
    write_dataset(&sandbox, "s3://bucket/d/", "STORED AS HURRAY");
    let mut cluster = Cluster::start(&sandbox);
    // The first executor to have published a part is killed before it can report it.
    let ((stuck, wait), mut victim) = (mpsc::channel(), None);
    server.inject(move |request| {
        let agent = request
            .header("user-agent")
            .strip_prefix("executor-")
            .map(|number| number.parse::<usize>().unwrap());
        match (agent, victim) {
            (Some(agent), None) if request.method == Method::PUT => victim = Some(agent),
            (Some(agent), Some(known)) if agent == known && request.method == Method::PUT => {
                stuck.send(agent).ok();
                return Fault::Never;
            }
            _ => {}
        }
        Fault::None
    });
    let copy = "COPY (SELECT * FROM 's3://bucket/d/') TO 's3://bucket/out/' STORED AS HURRAY
        OPTIONS (max_file_size '256KiB')";
    let client = cluster.command(&sandbox, copy).spawn().unwrap();
    drop(cluster.executors.remove(wait.recv().unwrap()));
    succeeded(client.wait_with_output().unwrap());
    assert_eq!(
        sandbox.query("SELECT id FROM 's3://bucket/out/'"),
        Vec::from_iter((0..6000).map(|id| id.to_string()))
    );
}

#[test]
fn an_absent_scheduler_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write_vectors("v.parquet", 0..5);
    // A bound socket that does not listen refuses connections, and keeps the port ours.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    sandbox.fails(
        &["sql", "--cluster", &address, "SELECT * FROM 'v.parquet'"],
        &[&address, "refused"],
    );
}

#[test]
fn a_cluster_without_an_executor_says_so() {
    let sandbox = Sandbox::new();
    sandbox.write_vectors("v.parquet", 0..5);
    let cluster = Cluster::with_executors(&sandbox, 0);
    let query = cluster.command(&sandbox, "SELECT sum(id) FROM 'v.parquet'");
    sandbox.command_fails(query, &["no executor"]);
}
