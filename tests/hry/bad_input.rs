//! Bad input gives one line that names the place and the cause, and changes no file.

use std::fs;
use std::sync::Arc;

use arrow::array::ListArray;
use arrow::datatypes::Float32Type;

use crate::support::{SENTENCES, Sandbox, table};

#[test]
fn unreadable_sources() {
    let sandbox = Sandbox::new();
    sandbox.run(&["convert", SENTENCES, "whole.hry"]);
    let whole = fs::read(sandbox.path("whole.hry")).unwrap();
    fs::write(sandbox.path("cut.hry"), &whole[..whole.len() / 2]).unwrap();
    fs::write(sandbox.path("foreign.hry"), "some text\n".repeat(100)).unwrap();
    for (source, cause) in [
        ("absent.hry", "no such file"),
        ("cut.hry", "truncated"),
        ("foreign.hry", "not a Hurray file"),
        ("nope://bucket/x.hry", "scheme"),
    ] {
        sandbox.fails(&["convert", source, "out.parquet"], &[source, cause]);
        sandbox.fails(&["sql", &format!("SELECT * FROM '{source}'")], &[source, cause]);
        sandbox.fails(&["inspect", source], &[source, cause]);
    }
}

#[test]
fn an_existing_destination_is_replaced_only_on_request() {
    let sandbox = Sandbox::new();
    sandbox.run(&["convert", SENTENCES, "out.hry"]);
    sandbox.run(&["convert", SENTENCES, "parts"]);
    sandbox.fails(&["convert", SENTENCES, "parts"], &["parts", "--overwrite"]);
    let copy = "COPY (SELECT 7 AS n) TO 'out.hry'";
    sandbox.fails(&["sql", copy], &["out.hry", "already exists"]);
    sandbox.run(&["sql", &format!("{copy} OPTIONS (overwrite 'true')")]);
    assert_eq!(sandbox.query("SELECT n FROM 'out.hry'"), ["7"]);
}

#[test]
fn a_value_that_does_not_fit_is_named_by_its_row() {
    let sandbox = Sandbox::new();
    // The bad row is late, so its number must count from the file and not from its batch.
    let write = |name: &str, bad: Vec<f32>| {
        let row = |row: usize| if row == 9000 { bad.clone() } else { vec![1.0; 6] };
        let rows = (0..9100).map(|index| Some(row(index).into_iter().map(Some)));
        let lists = ListArray::from_iter_primitive::<Float32Type, _, _>(rows);
        sandbox.write_parquet(name, &table(vec![("v", Arc::new(lists))]), 4000);
    };
    write("short.parquet", vec![1.0; 5]);
    write("nan.parquet", vec![1.0, 2.0, f32::NAN, 4.0, 5.0, 6.0]);
    for destination in ["out.hry", "parts"] {
        let args = ["convert", "short.parquet", destination, "--shape", "v=2,3"];
        sandbox.fails(&args, &["short.parquet", "`v`", "row 9000"]);
        sandbox.fails(
            &["convert", "nan.parquet", destination, "--quantize", "v=int8"],
            &["`v`", "row 9000", "NaN"],
        );
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    let sandbox = Sandbox::new();
    for args in [
        vec!["frobnicate"],
        vec!["convert", "only.hry"],
        vec!["sql", "--format", "xml", "SELECT 1"],
    ] {
        assert_eq!(sandbox.output(&args).status.code(), Some(2), "{args:?}");
    }
}

#[test]
fn a_flipped_data_bit_is_caught() {
    let sandbox = Sandbox::new();
    sandbox.write_vectors("x.parquet", 0..1000);
    sandbox.run(&["convert", "x.parquet", "x.hry"]);
    let scan = ["sql", "SELECT sum(tensor_sum(emb)) FROM 'x.hry'"];
    sandbox.run(&scan);

    // The vectors fill nearly all of the file.
    let mut bytes = fs::read(sandbox.path("x.hry")).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(sandbox.path("x.hry"), bytes).unwrap();
    sandbox.fails(&["verify", "x.hry"], &["x.hry", "checksum"]);
    sandbox.fails(&["convert", "x.hry", "out.parquet"], &["x.hry", "checksum"]);
    sandbox.fails(&scan, &["x.hry", "checksum"]);
}

#[test]
fn tensor_shapes_are_never_relabelled_or_guessed() {
    let sandbox = Sandbox::new();
    let copy = |file: &str, shape: &str| {
        let select = "SELECT 0 AS id, [1.0, 2.0, 3.0, 4.0, 5.0, 6.0] AS m";
        sandbox.run(&["sql", &format!("COPY ({select}) TO '{file}' OPTIONS (shape 'm={shape}')")]);
    };
    copy("t/first.hry", "2,3");
    copy("wide.hry", "2,3");
    copy("tall.hry", "3,2");
    let insert =
        "CREATE EXTERNAL TABLE t STORED AS HURRAY LOCATION 't/'; INSERT INTO t SELECT * FROM";
    sandbox.fails(&["sql", &format!("{insert} 'tall.hry'")], &["[3, 2]", "[2, 3]"]);
    sandbox.run(&["sql", &format!("{insert} 'wide.hry'")]);
    assert_eq!(sandbox.query("SELECT tensor_shape(m) FROM read_hurray('t/')"), ["[2,3]", "[2,3]"]);

    let case =
        "SELECT tensor_shape(CASE WHEN id = 0 THEN m ELSE tensor_add(m, m) END) FROM 'wide.hry'";
    sandbox.fails(&["sql", case], &["tensor_reshape"]);
}

#[test]
fn what_would_silently_lose_something_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.write_vectors("v.parquet", 0..5);
    sandbox.fails(&["convert", "v.parquet", "v.csv"], &[".csv"]);
    sandbox.fails(
        &["sql", "--format", "json", "SELECT * FROM (SELECT 1 id) a, (SELECT 2 id) b"],
        &["`id`"],
    );
    std::fs::write(sandbox.path("old.sql"), "-- count\rSELECT 1\r").unwrap();
    sandbox.fails(&["sql", "-f", "old.sql"], &["carriage returns"]);
}
