//! Searches and slices that are computed in place give what plain evaluation gives.

use std::fs;
use std::sync::Arc;

use arrow::array::{FixedSizeListArray, Float64Array, Int64Array};
use arrow::datatypes::{DataType, Field};
use datafusion::datasource::MemTable;
use datafusion::prelude::SessionContext;
use hry::core::descriptor::{Statistics, StatisticsMask, TensorDescriptor};
use hry::core::file::{FileWriter, Footer, Header, Step};
use hry::core::{ElementType, Shape, Tensor};
use rand::prelude::*;

use crate::support::{Sandbox, execute, table};

/// Near-duplicates that `f32` sums cannot tell apart, among vectors of every magnitude and oddity.
fn awkward_vectors(
    rng: &mut SmallRng,
    rows: usize,
    query: &[f64],
    extreme: f64,
) -> FixedSizeListArray {
    let mut values = Vec::new();
    for _ in 0..rows {
        let (noise, scale) = match rng.random_range(0..200) {
            0..4 => (1e-7, 1.0),
            4 => (0.0, 1.0),
            5 => (0.0, 0.0),
            6 => (0.01, extreme),
            7 => (0.01, -1.0 / extreme),
            8 if extreme > 1e5 => (f64::NAN, 1.0),
            _ => (9.0, 1.0),
        };
        values.extend(
            query.iter().map(|value| scale * (value + noise * rng.random_range(-1.0..1.0))),
        );
    }
    let nulls = (0..rows).map(|_| rng.random_bool(0.999)).collect();
    let item = Arc::new(Field::new("item", DataType::Float64, true));
    FixedSizeListArray::new(
        item,
        query.len() as i32,
        Arc::new(Float64Array::from(values)),
        Some(nulls),
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn the_nearest_rows_are_those_of_an_in_memory_table() {
    let (sandbox, rng) = (Sandbox::new(), &mut SmallRng::seed_from_u64(4));
    for (number, (length, extreme, options)) in [
        (3, 1e200, "overwrite true"),
        (100, 1e30, "cast 'v=float32'"),
        (83, 1e30, "cast 'v=bfloat16'"),
        (64, 1e3, "cast 'v=float16'"),
        (100, 1e4, "quantize 'v=int8'"),
        (3000, 1e4, "quantize 'v=int8'"),
        (128, 1e4, "quantize 'v=nf4'"),
        (96, 1e4, "quantize 'v=per_channel_affine:int4'"),
    ]
    .into_iter()
    .enumerate()
    {
        let (context, path, rows) = (
            hry::sql::session(),
            sandbox.path(&format!("{number}.hry")),
            20_000usize.min(600_000 / length),
        );
        let query: Vec<f64> = (0..length).map(|_| rng.random_range(-1.0..1.0)).collect();
        let vectors = awkward_vectors(rng, rows, &query, extreme);
        context
            .register_batch(
                "source",
                table(vec![
                    ("id", Arc::new(Int64Array::from_iter_values(0..rows as i64))),
                    ("v", Arc::new(vectors)),
                ]),
            )
            .unwrap();
        execute(&context, &format!("COPY source TO '{path}' OPTIONS ({options})")).await;
        let stored =
            context.sql(&format!("SELECT * FROM '{path}'")).await.unwrap().collect().await.unwrap();
        context
            .register_table(
                "memory",
                Arc::new(MemTable::try_new(stored[0].schema(), vec![stored]).unwrap()),
            )
            .unwrap();

        for function in ["cosine_distance", "inner_product", "array_distance"] {
            let order = ["", "DESC", "DESC NULLS LAST", "NULLS FIRST"];
            for (order, rest) in order.into_iter().zip(["10", "300", "7 OFFSET 40", "1"]) {
                let filter = ["true", "id % 3 = 1"].choose(rng).unwrap();
                let sql = format!(
                    "SELECT id, {function}(v, {query:?}) AS d FROM @ WHERE {filter} ORDER BY d {order}, id DESC LIMIT {rest}"
                );
                let (expected, on_file) = (
                    execute(&context, &sql.replace('@', "memory")).await,
                    sql.replace('@', &format!("'{path}'")),
                );
                assert_eq!(
                    execute(&context, &on_file).await,
                    expected,
                    "{options}: {function} {order}"
                );
                assert!(
                    execute(&context, &format!("EXPLAIN {on_file}"))
                        .await
                        .concat()
                        .contains("top=")
                );
            }
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn slices_that_read_only_their_span_are_those_of_whole_rows() {
    let (sandbox, context) = (Sandbox::new(), hry::sql::session());
    let rows = "SELECT tensor_reshape(CASE WHEN value <> 3 THEN range(value, value + 6000) END, [60, 100]) AS t FROM range(9)";
    let path = sandbox.path("t.hry");
    execute(&context, "SET hurray.map_files = false").await;
    execute(&context, &format!("COPY ({rows}) TO '{path}'")).await;
    for slice in ["7", "-1, 5", "3:9:2, ::-40", "20:4:-7, 1:3", "9:9", "..., 4"] {
        for sql in [
            format!("SELECT tensor_slice(t, '{slice}') FROM '{path}'"),
            format!(
                "SELECT tensor_values(tensor_slice(tensor, '2, {slice}')) FROM hurray_tensors('{path}') WHERE name = 't'"
            ),
        ] {
            let mut answers = Vec::new();
            for pushdown in [true, false] {
                execute(&context, &format!("SET hurray.pushdown = {pushdown}")).await;
                answers.push(execute(&context, &sql).await);
            }
            assert_eq!(answers[0], answers[1], "{sql}");
        }
    }
}

#[tokio::test]
async fn false_statistics_and_stale_manifests_answer_nothing() {
    let (sandbox, context) = (Sandbox::new(), SessionContext::new());
    hry::sql::register(&context);
    sandbox.write_parquet(
        "t.parquet",
        &table(vec![("x", Arc::new(Int64Array::from(vec![1, 2, 3])))]),
        3,
    );
    sandbox.run(&["convert", "t.parquet", "t.hry"]);
    let ours = fs::read(sandbox.path("t.hry")).unwrap();
    let Step::Done(Footer { kv, .. }) = Footer::parse(ours.len() as u64, &ours, &ours).unwrap()
    else {
        panic!()
    };

    // Another program saves other values, with the old statistics and, in turn, the old manifest.
    let statistics = Statistics {
        mask: StatisticsMask::VALUE_RANGE,
        value_min: 1.0,
        value_max: 3.0,
        value_abs_max: 3.0,
        ..Default::default()
    };
    let descriptor = TensorDescriptor::dense(ElementType::Int64, Shape::new(vec![3]).unwrap())
        .unwrap()
        .with_statistics(Some(statistics));
    let tensor =
        Tensor::new(descriptor.unwrap(), vec![[90i64, -5, 2].map(i64::to_le_bytes).concat()])
            .unwrap();
    for kv in [&kv[..], &[]] {
        let path = sandbox.path(&format!("{}.hry", kv.len()));
        let mut writer = FileWriter::new(
            fs::File::create(&path).unwrap(),
            Header { has_kv: true, ..Header::default() },
        )
        .unwrap();
        writer.write(&["x"], &tensor).unwrap();
        writer.finish(kv).unwrap();
        for (query, answer) in [
            ("SELECT min(x), max(x) FROM @", "-5|90"),
            ("SELECT x FROM @ WHERE x > 50", "90"),
            ("SELECT x FROM @ WHERE x IN (-5, 70, 71, 72)", "-5"),
            ("SELECT x FROM @ ORDER BY x LIMIT 1", "-5"),
        ] {
            assert_eq!(
                execute(&context, &query.replace('@', &format!("'{path}'"))).await,
                [answer]
            );
        }
    }
}
