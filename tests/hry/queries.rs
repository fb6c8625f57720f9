//! Pruning and pushdown never change an answer: an in-memory table is the oracle.

use std::sync::Arc;

use arrow::array::{Float64Array, Int64Array, RecordBatch, StringArray};
use datafusion::prelude::SessionContext;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::support::{Sandbox, execute, table};

const ROWS: i64 = 40_000;
const ZONE: i64 = 8192;
/// From here on, a float cannot tell neighbouring integers apart.
const BIG: i64 = 1 << 53;

/// Strings that differ only after the prefix that statistics keep.
fn long_string(number: i64) -> String {
    format!("{}{number:03}", "é".repeat(70))
}

/// Each zone has a range of its own and a rare outlier, so that a wrong bound loses rows.
fn awkward_table(rng: &mut StdRng) -> RecordBatch {
    let float = |row: i64| match (row / ZONE, rng.random_bool(0.002)) {
        (0, false) => Some(1.0),
        (0, true) => Some(f64::NAN),
        (1, false) => Some(rng.random_range(2.0..3.0)),
        (1, true) => Some(-f64::NAN),
        (2, false) => Some(0.0),
        (2, true) => Some(-0.0),
        (3, _) => None,
        (_, false) => rng.random_bool(0.9).then(|| rng.random_range(-9.0..-1.0)),
        (_, true) => Some(f64::INFINITY),
    };
    let x: Float64Array = (0..ROWS).map(float).collect();
    let big: Int64Array =
        (0..ROWS).map(|row| rng.random_bool(0.95).then_some(BIG + row / ZONE)).collect();
    let s: StringArray =
        (0..ROWS).map(|row| rng.random_bool(0.95).then(|| long_string(row / 100))).collect();
    let id = Int64Array::from_iter_values(0..ROWS);
    table(vec![
        ("id", Arc::new(id)),
        ("x", Arc::new(x)),
        ("big", Arc::new(big)),
        ("s", Arc::new(s)),
    ])
}

fn random_predicate(rng: &mut StdRng) -> String {
    let column = *["id", "x", "x", "big", "s"].choose(rng).unwrap();
    let operator = *["=", "<>", "<", "<=", ">", ">=", "IN", "NOT IN"].choose(rng).unwrap();
    // Short lists become comparisons, and long ones a set.
    let count: usize = if operator.ends_with("IN") { *[2, 12].choose(rng).unwrap() } else { 1 };
    let floats = ["NaN", "-NaN", "0.0", "-0.0", "1.0", "2.5", "-5", "inf"];
    let mut literals = Vec::new();
    for _ in 0..count {
        literals.push(match column {
            "id" => (rng.random_range(0..5i64) * ZONE + rng.random_range(-1..2i64)).to_string(),
            "x" => format!("CAST('{}' AS DOUBLE)", floats.choose(rng).unwrap()),
            "big" => (BIG + rng.random_range(0..6i64)).to_string(),
            _ => format!("'{}'", long_string(rng.random_range(0..400))),
        });
    }
    format!("{column} {operator} ({})", literals.join(", "))
}

#[tokio::test(flavor = "multi_thread")]
async fn files_answer_as_memory_does() {
    let mut rng = StdRng::seed_from_u64(1);
    let sandbox = Sandbox::new();
    let batch = awkward_table(&mut rng);
    sandbox.write_parquet("t.parquet", &batch, ZONE as usize);
    // The oracle has none of our optimizer rules.
    let (oracle, context) = (SessionContext::new(), hry::sql::session());
    oracle.register_batch("memory", batch.clone()).unwrap();
    context.register_batch("memory", batch).unwrap();
    execute(&context, &format!("COPY memory TO '{}'", sandbox.path("t.hry"))).await;

    let fixed = [
        "SELECT count(*), count(x), count(s), min(x), max(x), min(big), max(big), min(s), max(s) FROM @",
        "SELECT * FROM @ WHERE id IN (0, 8191, 8192, 20000, 39999, 40000) ORDER BY id",
        "SELECT * FROM @ ORDER BY x NULLS LAST, id LIMIT 40",
        "SELECT * FROM @ ORDER BY x DESC NULLS LAST, id LIMIT 60",
        "SELECT * FROM @ ORDER BY x NULLS FIRST, id DESC LIMIT 5",
        "SELECT * FROM @ ORDER BY big DESC NULLS LAST, id LIMIT 5",
        "SELECT * FROM @ WHERE x > 0 ORDER BY s DESC NULLS LAST, id LIMIT 5",
        "SELECT * FROM @ ORDER BY id DESC LIMIT 5 OFFSET 3",
        "SELECT big, count(x), min(id), max(s) FROM @ GROUP BY big ORDER BY big",
        "SELECT a.id, b.x, b.s FROM @ a JOIN @ b ON a.id + 16000 = b.id WHERE a.id % 997 = 0 ORDER BY a.id",
        "SELECT count(*), sum(b.id) FROM @ a JOIN @ b ON a.big = b.big WHERE a.id IN (9000, 9001)",
        "SELECT count(*), sum(b.id) FROM (VALUES (CAST('NaN' AS DOUBLE))) a(x) JOIN @ b ON a.x = b.x",
    ];
    let mut queries = Vec::from(fixed.map(str::to_owned));
    let mut predicates =
        Vec::from(["x > 5", "x < -100", "x <> 1", "x = 0", "x IS NULL"].map(str::to_owned));
    for _ in 0..20 {
        let [a, b, c] = [(); 3].map(|()| random_predicate(&mut rng));
        predicates
            .extend([a, format!("{b} {} {c}", ["AND", "OR", "AND NOT"].choose(&mut rng).unwrap())]);
    }
    queries.extend(
        predicates
            .iter()
            .map(|predicate| format!("SELECT count(*), sum(id) FROM @ WHERE {predicate}")),
    );

    for query in queries {
        let expected = execute(&oracle, &query.replace('@', "memory")).await;
        for (file, pushdown) in [("t.hry", true), ("t.hry", false), ("t.parquet", true)] {
            execute(&context, &format!("SET hurray.pushdown = {pushdown}")).await;
            let sql = query.replace('@', &format!("'{}'", sandbox.path(file)));
            assert_eq!(execute(&context, &sql).await, expected, "{sql}");
        }
    }
}

#[test]
fn equal_parquet_bounds_do_not_hide_a_nan() {
    let sandbox = Sandbox::new();
    sandbox.write_parquet(
        "x.parquet",
        &table(vec![("x", Arc::new(Float64Array::from(vec![1.0, f64::NAN])))]),
        2,
    );
    sandbox.run(&["sql", "COPY (SELECT * FROM 'x.parquet') TO 'y.hry'"]);
    for file in ["x.parquet", "y.hry"] {
        assert_eq!(sandbox.query(&format!("SELECT x FROM '{file}'")), ["1.0", "NaN"], "{file}");
        assert_eq!(
            sandbox.query(&format!("SELECT x FROM '{file}' WHERE x > 5")),
            ["NaN"],
            "{file}"
        );
    }
}

#[test]
fn searches_as_other_engines_spell_them_never_give_arbitrary_rows() {
    let sandbox = Sandbox::new();
    sandbox.query(
        "COPY (SELECT * FROM (VALUES (1, NULL), (2, [1.0]), (3, [2.0])) t(id, v)) TO 't.hry'",
    );
    assert_eq!(
        sandbox.query("SELECT id FROM 't.hry' ORDER BY inner_product(v, [1]) DESC LIMIT 1"),
        ["3"]
    );
    sandbox.fails(
        &["sql", "SELECT id FROM 't.hry' ORDER BY v <=> [1.0] LIMIT 1"],
        &["cosine_distance"],
    );
}
