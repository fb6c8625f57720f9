//! Many files as one table.

use std::fs;

use hry::core::descriptor::{ShardDescriptor, TensorDescriptor};
use hry::core::file::{FileWriter, Header};
use hry::core::{ElementType, Shape, Tensor};

use crate::support::{Sandbox, execute};

#[tokio::test(flavor = "multi_thread")]
async fn new_files_show_up_in_the_next_query() {
    let sandbox = Sandbox::new();
    let context = hry::sql::session();
    sandbox.run(&["sql", "COPY (SELECT 1 AS n) TO 'd/a.hry'"]);
    execute(
        &context,
        &format!("CREATE EXTERNAL TABLE t STORED AS HURRAY LOCATION '{}/'", sandbox.path("d")),
    )
    .await;
    assert_eq!(execute(&context, "SELECT sum(n) FROM t").await, ["1"]);
    sandbox.run(&["sql", "COPY (SELECT 2 AS n) TO 'd/b.hry'"]);
    assert_eq!(execute(&context, "SELECT sum(n) FROM t").await, ["3"]);
}

#[test]
fn columns_are_matched_by_name() {
    let sandbox = Sandbox::new();
    sandbox.run(&["sql", "COPY (SELECT 1 AS n, 10 AS m) TO 'd/first.hry'"]);
    sandbox.run(&["sql", "COPY (SELECT 'x' AS s, 2 AS n) TO 'd/second.hry'"]);
    let select = "SELECT n, coalesce(m, -1), coalesce(s, '-') FROM read_hurray('d') ORDER BY n";
    assert_eq!(sandbox.query(select), ["1|10|-", "2|-1|x"]);
    sandbox.run(&["sql", "COPY (SELECT 'ten' AS m) TO 'd/third.hry'"]);
    sandbox.fails(&["sql", select], &["first.hry", "third.hry"]);
}

#[test]
fn partition_keys_keep_their_type_and_position() {
    let sandbox = Sandbox::new();
    let rows = "SELECT * FROM (VALUES ('007', 1), ('a/b %', 2), ('007', 3)) v(k, n)";
    sandbox.run(&["sql", &format!("COPY ({rows}) TO 'd/' STORED AS HURRAY PARTITIONED BY (k)")]);
    assert_eq!(sandbox.list("d"), ["_hry", "k=007", "k=a%2Fb%20%25"]);
    assert_eq!(
        sandbox.query("SELECT * FROM read_hurray('d') ORDER BY n"),
        ["007|1", "a/b %|2", "007|3"]
    );
}

/// Writes elements `offset` and `offset + 1` of the vector 0, 1, ..., 5.
fn write_shard(path: &str, offset: u64) {
    let shard = ShardDescriptor { parent_shape: vec![6], offset: vec![offset] };
    let dense = TensorDescriptor::dense(ElementType::Int64, Shape::new(vec![2]).unwrap()).unwrap();
    let bytes = [offset.to_le_bytes(), (offset + 1).to_le_bytes()].concat();
    let tensor = Tensor::new(dense.with_shard(Some(shard)).unwrap(), vec![bytes]).unwrap();
    let mut writer = FileWriter::new(Vec::<u8>::new(), Header::default()).unwrap();
    writer.write(&["x"], &tensor).unwrap();
    fs::write(path, writer.finish(&[]).unwrap()).unwrap();
}

#[test]
fn shards_are_read_in_offset_order_and_must_cover_their_parent() {
    let sandbox = Sandbox::new();
    for (name, offset) in [("d/a.hry", 4), ("d/b.hry", 0), ("d/c.hry", 2)] {
        write_shard(&sandbox.path(name), offset);
    }
    sandbox.run(&["convert", "d", "whole.hry"]);
    assert_eq!(sandbox.query("SELECT x FROM 'whole.hry'"), ["0", "1", "2", "3", "4", "5"]);

    let select = ["sql", "SELECT x FROM read_hurray('d')"];
    write_shard(&sandbox.path("d/d.hry"), 1);
    sandbox.fails(&select, &["overlap"]);
    for name in ["d/c.hry", "d/d.hry"] {
        fs::remove_file(sandbox.path(name)).unwrap();
    }
    sandbox.fails(&select, &["gap"]);
}
