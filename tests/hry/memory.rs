//! Wide rows and memory limits.

use datafusion::execution::memory_pool::MemoryLimit;

use crate::support::{Sandbox, json_rows, succeeded};

#[test]
fn sorts_and_joins_spill_under_a_memory_limit() {
    let sandbox = Sandbox::new();
    let ones = format!("tensor_reshape([{}], [256])", ["1.0"; 256].join(","));
    let rows = format!("SELECT value id, tensor_mul({ones}, value) v FROM range(20000)");
    sandbox.query(&format!("COPY ({rows}) TO 't.hry'"));
    // Each side of the join, and the sort, holds 40 MB.
    let sql = "COPY (SELECT * FROM 't.hry' ORDER BY id * 7919 % 20000) TO 'shuffled.hry';
        SELECT count(*), max(array_distance(a.v, b.v)) FROM 't.hry' a JOIN 'shuffled.hry' b USING (id)";
    let output = sandbox.output(&["sql", "--format", "json", "--memory-limit", "16MiB", sql]);
    assert_eq!(json_rows(&succeeded(output)), ["20000|0.0"]);
}

#[tokio::test]
async fn batches_of_wide_rows_stay_small_through_joins_and_filters() {
    let sandbox = Sandbox::new();
    let ones = format!("tensor_reshape([{}], [4096])", ["1.0"; 4096].join(","));
    sandbox.query(&format!("COPY (SELECT value id, {ones} v FROM range(2)) TO 't.hry'"));
    let sql = format!(
        "SELECT v FROM '{}' JOIN range(2000) ON id = value % 2 WHERE tensor_max(v) + value > 0",
        sandbox.path("t.hry")
    );
    let batches = hry::sql::session().sql(&sql).await.unwrap().collect().await.unwrap();
    let rows: Vec<_> = batches.iter().map(|batch| batch.num_rows()).collect();
    assert_eq!(rows.iter().sum::<usize>(), 2000);
    assert!(rows.iter().all(|rows| rows * 4096 * 8 <= 16 << 20), "{rows:?}");
}

#[test]
fn a_session_has_a_limit_by_default() {
    let limit = hry::sql::session().runtime_env().memory_pool.memory_limit();
    assert!(matches!(limit, MemoryLimit::Finite(bytes) if bytes > 0));
}

#[test]
fn a_window_past_the_limit_fails_with_a_message() {
    let window =
        "SELECT max(total - value) FROM (SELECT *, sum(value) OVER () total FROM range(5000000))";
    Sandbox::new().fails(&["sql", "--memory-limit", "8MiB", window], &["memory"]);
}
