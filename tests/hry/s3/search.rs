//! What a search with an index asks of the store.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::server::{Fault, Server};
use crate::support::Sandbox;

/// Long enough that the requests of one round all come before the first is answered.
const DELAY: Duration = Duration::from_millis(700);
const ROWS: usize = 20_000;
const ROW_BYTES: usize = 512;

/// The longest chain of requests in which each came after the one before was answered.
fn rounds(arrivals: &[Instant]) -> usize {
    let mut last: Option<Instant> = None;
    let starts_round = |&&arrival: &&Instant| {
        let is_later = last.is_none_or(|last| arrival >= last + DELAY);
        last = if is_later { Some(arrival) } else { last };
        is_later
    };
    arrivals.iter().filter(starts_round).count()
}

#[test]
fn a_first_search_takes_five_rounds_and_a_second_fetches_nothing() {
    let mut sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox);
    // Each four rows are near one another.
    sandbox.run(&[
        "sql",
        &format!(
            "COPY (
              SELECT value / 128 AS id,
                array_agg((sin(shared * sqrt(shared)) + sin(value * sqrt(value)) / 9)::FLOAT ORDER BY value) AS emb
              FROM (SELECT value, value / 512 * 128 + value % 128 AS shared FROM range({ROWS} * 128))
              GROUP BY 1 ORDER BY 1
            ) TO 't.hry'"
        ),
    ]);
    let table = "s3://bucket/d/";
    sandbox.run(&["convert", "t.hry", table, "--to", "hry", "--max-file-size", "100KiB"]);
    sandbox.run(&["index", table, "emb"]);
    let query = &sandbox.query("SELECT emb FROM 't.hry' WHERE id = 77")[0];
    let top =
        |path| format!("SELECT id FROM '{path}' ORDER BY cosine_distance(emb, {query}) LIMIT 3");

    for recall in ["0.9", "1"] {
        let statement = format!("SET hurray.recall = {recall}; {}", top(table));
        let arrivals = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&arrivals);
        server.inject(move |_| {
            log.lock().push(Instant::now());
            Fault::Delay(DELAY)
        });
        let mut found = Vec::new();
        let once = server.watch(|| found = sandbox.query(&statement));
        assert_eq!(found[0], "77");
        assert!(recall != "1" || found == sandbox.query(&top("t.hry")));
        let arrivals = arrivals.lock().clone();
        let trace = once.iter().zip(&arrivals).map(|(seen, &arrival)| {
            format!("{:?} {} {}", arrival - arrivals[0], seen.target, seen.header("range"))
        });
        assert!(rounds(&arrivals) <= 5, "{:#?}", Vec::from_iter(trace));

        server.inject(|_| Fault::None);
        let twice = server.watch(|| drop(sandbox.query(&format!("{statement}; {}", top(table)))));
        let [once, twice] = [once, twice].map(|seen| {
            let ranges = seen.iter().filter(|request| !request.header("range").is_empty());
            ranges.map(|request| request.sent_bytes).sum::<usize>()
        });
        assert!(twice < once + ROW_BYTES, "{twice} after {once}");
    }
}
