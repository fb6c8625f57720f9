//! Many writers change one directory at once, while some are killed and requests fail.
//!
//! Each writer has rows of its own, in parts that it shares with the others, and keeps a plain model
//! of them. Every table that a reader sees must hold, for each writer, a state that the writer's
//! rows had during that reading. `HRY_RACE_SECONDS` and `HRY_RACE_SEED` set the length and the seed.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use hyper::Method;
use parking_lot::Mutex;
use rand::prelude::*;

use crate::s3::server::{Fault, Server};
use crate::support::{HRY, Sandbox, json_rows};

const WRITERS: usize = 16;
const READERS: usize = 2;
const KEYS: i64 = 12;

/// One writer's value for each key.
type Rows = BTreeMap<i64, i64>;

/// What a writer's rows have been. The last may be one that a statement is still making.
#[derive(Default)]
struct History {
    states: Vec<Rows>,
    /// The first of `states` that the table may still hold.
    settled: usize,
}

struct Race<'a> {
    sandbox: &'a Sandbox,
    table: &'a str,
    histories: Vec<Mutex<History>>,
    end: Instant,
    commits: AtomicUsize,
    readings: AtomicUsize,
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

impl Race<'_> {
    /// The arguments of a command, and the writer's rows after it.
    fn operation(&self, writer: usize, rows: &Rows, rng: &mut SmallRng) -> (Vec<String>, Rows) {
        let table = self.table;
        let low = rng.random_range(0..KEYS);
        let keys = low..low + rng.random_range(1..4);
        let own = format!("writer = {writer} AND key >= {} AND key < {}", keys.start, keys.end);
        let value = rng.random_range(0..1000);
        let values = |keys: &mut dyn Iterator<Item = i64>| {
            keys.map(|key| format!("({writer}, {key}, {value}, {})", key % 2))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let mut after = rows.clone();
        let statement = match rng.random_range(0..20) {
            0..7 if keys.clone().any(|key| !rows.contains_key(&key)) => {
                let new = keys.filter(|key| !rows.contains_key(key));
                after.extend(new.clone().map(|key| (key, value)));
                format!("INSERT INTO '{table}' VALUES {}", values(&mut new.clone()))
            }
            0..10 => {
                after.retain(|key, _| !keys.contains(key));
                format!("DELETE FROM '{table}' WHERE {own}")
            }
            10..14 => {
                after.range_mut(keys).for_each(|(_, value)| *value += 1);
                format!("UPDATE '{table}' SET value = value + 1, half = 1 - half WHERE {own}")
            }
            14..17 => {
                after.extend(keys.clone().map(|key| (key, value)));
                format!(
                    "MERGE INTO '{table}' t USING (VALUES {}) s(writer, key, value, half)
                     ON t.writer = s.writer AND t.key = s.key
                     WHEN MATCHED THEN UPDATE SET value = s.value
                     WHEN NOT MATCHED THEN INSERT VALUES (s.writer, s.key, s.value, s.half)",
                    values(&mut keys.clone())
                )
            }
            17 => {
                after.retain(|key, _| !keys.contains(key));
                format!("INSERT OVERWRITE '{table}' SELECT * FROM '{table}' WHERE NOT ({own})")
            }
            _ => return (vec!["compact".to_owned(), table.to_owned()], after),
        };
        (vec!["sql".to_owned(), statement], after)
    }

    /// Every writer's rows, unless the reading was overtaken after its first row.
    fn read(&self) -> Option<Vec<Rows>> {
        let query = format!("SELECT writer, key, value FROM '{}' WHERE writer >= 0", self.table);
        let output = self.sandbox.output(&["sql", "--format", "json", &query]);
        if !output.status.success() {
            let error = String::from_utf8_lossy(&output.stderr);
            assert!(error.contains("a write has removed it"), "{error}");
            return None;
        }
        let mut all = vec![Rows::new(); WRITERS];
        for row in json_rows(&output.stdout) {
            let numbers: Vec<i64> = row.split('|').map(|text| text.parse().unwrap()).collect();
            let earlier = all[numbers[0] as usize].insert(numbers[1], numbers[2]);
            assert_eq!(earlier, None, "{row} is there twice");
        }
        Some(all)
    }

    fn read_whole(&self) -> Vec<Rows> {
        std::iter::repeat_with(|| self.read()).flatten().next().unwrap()
    }

    fn write(&self, writer: usize, mut rng: SmallRng) {
        let mut rows = Rows::new();
        while Instant::now() < self.end {
            let (arguments, after) = self.operation(writer, &rows, &mut rng);
            self.histories[writer].lock().states.push(after.clone());
            let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
            let mut child = self.sandbox.command(HRY, &arguments).spawn().unwrap();
            let is_killed = rng.random_bool(0.2);
            if is_killed {
                std::thread::sleep(Duration::from_millis(rng.random_range(0..1500)));
                child.kill().unwrap();
            }
            let output = child.wait_with_output().unwrap();
            let error = String::from_utf8_lossy(&output.stderr);
            if output.status.success() {
                self.commits.fetch_add(1, Relaxed);
                rows = after;
            } else if is_killed {
                // A request that was sent may still be on its way.
                std::thread::sleep(Duration::from_secs(1));
                let found = self.read_whole().swap_remove(writer);
                assert!(
                    found == rows || found == after,
                    "{arguments:?} made {found:?} of {rows:?}"
                );
                rows = found;
            } else {
                assert!(
                    error.contains("conflicts") || error.contains("has removed it"),
                    "{arguments:?}: {error}"
                );
            }
            let mut history = self.histories[writer].lock();
            history.states.pop();
            history.states.push(rows.clone());
            history.settled = history.states.len() - 1;
        }
    }

    fn check_readings(&self) {
        while Instant::now() < self.end {
            let earliest: Vec<_> =
                self.histories.iter().map(|history| history.lock().settled).collect();
            let Some(found) = self.read() else { continue };
            for ((rows, history), earliest) in found.iter().zip(&self.histories).zip(earliest) {
                let possible = history.lock().states[earliest..].to_vec();
                assert!(possible.contains(rows), "read {rows:?}, which is none of {possible:?}");
            }
            self.readings.fetch_add(1, Relaxed);
        }
    }
}

fn race(sandbox: &Sandbox, table: &str) {
    let seed = setting("HRY_RACE_SEED", 1);
    let first = "SELECT -1 AS writer, 0 AS key, 0 AS value, 0 AS half";
    sandbox.query(&format!("COPY ({first}) TO '{table}' STORED AS HURRAY PARTITIONED BY (half)"));
    let history = || Mutex::new(History { states: vec![Rows::new()], settled: 0 });
    let race = &Race {
        sandbox,
        table,
        histories: std::iter::repeat_with(history).take(WRITERS).collect(),
        end: Instant::now() + Duration::from_secs(setting("HRY_RACE_SECONDS", 8)),
        commits: 0.into(),
        readings: 0.into(),
    };
    std::thread::scope(|scope| {
        for writer in 0..WRITERS {
            scope.spawn(move || {
                race.write(writer, SmallRng::seed_from_u64(seed << 8 | writer as u64))
            });
        }
        for _ in 0..READERS {
            scope.spawn(|| race.check_readings());
        }
    });
    let expected: Vec<_> =
        race.histories.iter().map(|it| it.lock().states.last().cloned().unwrap()).collect();
    assert_eq!(race.read_whole(), expected);
    sandbox.run(&["compact", table]);
    assert_eq!(race.read_whole(), expected);
    println!("{} commits, {} readings", race.commits.load(Relaxed), race.readings.load(Relaxed));
    assert!(race.commits.load(Relaxed) > 0);
}

#[test]
fn on_disk() {
    let sandbox = Sandbox::new();
    race(&sandbox, "d/");
    for partition in sandbox.list("d").iter().filter(|name| name.starts_with("half=")) {
        let files = sandbox.list(&format!("d/{partition}"));
        assert_eq!(files.len(), 1, "{partition} has leftovers: {files:?}");
    }
}

#[test]
fn on_s3() {
    let mut sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox);
    let mut rng = SmallRng::seed_from_u64(setting("HRY_RACE_SEED", 1));
    server.inject(move |request| match rng.random_range(0..100) {
        0 => Fault::Status(503, "SlowDown"),
        1 | 2 => Fault::StatusAfter(500, "InternalError"),
        3 => Fault::Delay(Duration::from_millis(100)),
        4 if request.method == Method::PUT && !request.header("if-none-match").is_empty() => {
            Fault::Status(409, "ConditionalRequestConflict")
        }
        _ => Fault::None,
    });
    race(&sandbox, "s3://bucket/d/");
}
