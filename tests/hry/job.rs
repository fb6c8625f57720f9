//! The README's job: convert embeddings, search them, and convert them back.

use std::fs::File;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Float32Type, Int64Type};
use datafusion::prelude::SessionContext;
use hry::mapping::TensorType;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use crate::s3::server::Server;
use crate::support::{HRY, SENTENCES, Sandbox, execute, rows_of, succeeded};

const NEAREST: [&str; 5] = ["0", "1", "2", "9", "8"];

fn nearest(table: &str) -> String {
    format!(
        "SELECT id FROM {table} ORDER BY cosine_distance(emb, (SELECT emb FROM {table} WHERE id = 0)) LIMIT 5"
    )
}

fn read_parquet(path: &str) -> Vec<RecordBatch> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap())
        .unwrap()
        .build()
        .unwrap();
    reader.map(Result::unwrap).collect()
}

fn whole_job(sandbox: &Sandbox, root: &str) {
    let source = read_parquet(SENTENCES);
    let rows = source[0].num_rows();
    let [file, parts, export] =
        ["s.hry", "parts/", "back.parquet"].map(|name| format!("{root}{name}"));

    sandbox.run(&["convert", SENTENCES, &file]);
    sandbox.run(&["convert", SENTENCES, &parts]);
    for table in [
        format!("'{file}'"),
        format!("read_hurray('{parts}')"),
        format!("read_hurray('{parts}*.hry')"),
    ] {
        assert_eq!(sandbox.query(&nearest(&table)), NEAREST, "{table}");
    }
    sandbox.fails(&["convert", SENTENCES, &file], &["s.hry", "already exists"]);
    sandbox.run(&["verify", &file]);
    assert!(
        String::from_utf8(succeeded(sandbox.output(&["inspect", &file])))
            .unwrap()
            .contains("float32")
    );

    let tensors =
        format!("SELECT dtype, shape, layout FROM hurray_tensors('{file}') WHERE name = 'emb'");
    assert_eq!(sandbox.query(&tensors), [format!("float32|[{rows},384]|row_major")]);
    // The manifest is our own bookkeeping, not an entry of the user's.
    assert_eq!(sandbox.query(&format!("SELECT count(*) FROM hurray_metadata('{file}')")), ["0"]);

    sandbox.run(&["convert", &parts, &export]);
    sandbox.run(&["convert", &export, "again.hry"]);
    sandbox.run(&["convert", "again.hry", "again.parquet"]);
    let back = read_parquet(&sandbox.path("again.parquet"));
    assert_eq!(rows_of(&back), rows_of(&source));
    assert_eq!(TensorType::of(back[0].schema().field(3)).unwrap().unwrap().shape, [384]);

    let create = format!("CREATE EXTERNAL TABLE t STORED AS HURRAY LOCATION '{parts}'");
    sandbox
        .run(&["sql", &format!("{create}; INSERT INTO t SELECT * FROM '{export}' WHERE id < 7")]);
    assert_eq!(
        sandbox.query(&format!("{create}; SELECT count(*) FROM t")),
        [(rows + 7).to_string()]
    );
}

#[test]
fn on_disk() {
    whole_job(&Sandbox::new(), "");
}

#[test]
fn on_s3() {
    let mut sandbox = Sandbox::new();
    let _server = Server::start(&mut sandbox);
    whole_job(&sandbox, "s3://bucket/data/");
    sandbox.fails(
        &["convert", "s3://bucket/absent.hry", "out.parquet"],
        &["s3://bucket/absent.hry", "no such file"],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn in_a_callers_own_context() {
    let sandbox = Sandbox::new();
    sandbox.run(&["convert", SENTENCES, "s.hry"]);
    let context = SessionContext::new();
    hry::sql::register(&context);
    assert_eq!(
        execute(&context, &nearest(&format!("read_hurray('{}')", sandbox.path("s.hry")))).await,
        NEAREST
    );
}

#[tokio::test]
async fn the_public_reader_sees_one_tensor_per_numeric_column() {
    let sandbox = Sandbox::new();
    sandbox.run(&["convert", SENTENCES, "s.hry"]);
    let file = tokio::fs::File::open(sandbox.path("s.hry")).await.unwrap();
    let mut reader = hurray_io::file::FileReader::open(file).await.unwrap();

    let source = read_parquet(SENTENCES).remove(0);
    let rows = source.num_rows() as u64;
    let ids = source.column(0).as_primitive::<Int64Type>().values().inner();
    let emb = source
        .column(3)
        .as_fixed_size_list()
        .values()
        .as_primitive::<Float32Type>()
        .values()
        .inner();
    for (name, shape, bytes) in [("id", vec![rows], ids), ("emb", vec![rows, 384], emb)] {
        let tensor = reader.read_tensor(name).await.unwrap();
        assert_eq!(tensor.descriptor.shape.dims().to_vec(), shape);
        assert_eq!(tensor.buffers.concat(), bytes.to_vec(), "{name}");
    }
}

#[test]
fn a_stream_goes_through_a_pipe() {
    let sandbox = Sandbox::new();
    sandbox.write_vectors("x.parquet", 0..1000);
    sandbox.run(&["convert", "x.parquet", "x.hry"]);
    let mut sender =
        sandbox.command(HRY, &["convert", "x.hry", "-", "--to", "hrrys"]).spawn().unwrap();
    let pipe = sender.stdout.take().unwrap();
    let received = sandbox.command(HRY, &["convert", "-", "y.hry"]).stdin(pipe).output();
    let sent = sender.wait_with_output();
    succeeded(received.unwrap());
    succeeded(sent.unwrap());

    // A stream has no names, so its tensors are told apart by shape.
    let sums = |file: &str| {
        sandbox.query(&format!(
            "SELECT shape, tensor_sum(tensor) FROM hurray_tensors('{file}') ORDER BY 2"
        ))
    };
    let expected = sums("x.hry");
    assert_eq!(expected.len(), 2);
    assert_eq!(sums("y.hry"), expected);
}
