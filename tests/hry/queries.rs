//! Queries that need more than SQL to set up or to check.

use std::sync::Arc;

use arrow::array::Float64Array;

use crate::support::{Sandbox, table};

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

#[test]
fn a_bare_name_is_a_table_and_never_a_folder() {
    let sandbox = Sandbox::new();
    sandbox.query("COPY (SELECT 1 AS x) TO 'train/' STORED AS HURRAY");
    sandbox.fails(&["sql", "SELECT * FROM train"], &["train", "not found"]);
    sandbox.fails(&["sql", "INSERT INTO train VALUES (2)"], &["train", "not found"]);
    let scratch = "CREATE TABLE IF NOT EXISTS train (x BIGINT);
        INSERT INTO train VALUES (7); SELECT x FROM train";
    assert_eq!(sandbox.query(scratch), ["7"]);
    assert_eq!(sandbox.query("SELECT x FROM 'train'"), ["1"]);
}
