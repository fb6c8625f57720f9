//! Requests and bytes, counted at the server.

use std::sync::Arc;
use std::time::Duration;

use hry::core::descriptor::TensorDescriptor;
use hry::core::file::{FileWriter, Header};
use hry::core::{ElementType, Shape, Tensor};
use hyper::Method;
use object_store::ObjectStoreExt;

use super::backend::{KEY, SECRET};
use super::server::{Fault, Seen, Server};
use crate::support::{Sandbox, execute};

const TABLE: &str = "s3://bucket/t.hry";
const ROW_BYTES: usize = 512;
/// The most that opening a file reads.
const FOOTER_BYTES: usize = (256 << 10) + 64;

fn bytes(seen: &[Seen]) -> usize {
    seen.iter().map(|request| request.sent_bytes).sum()
}

fn with_table() -> (Sandbox, Server) {
    let mut sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox);
    sandbox.write_vectors("t.parquet", 0..10_000);
    sandbox.run(&["convert", "t.parquet", TABLE]);
    (sandbox, server)
}

/// Puts objects there without any of our code.
fn upload(server: &Server, objects: Vec<(String, Vec<u8>)>) {
    let store = object_store::aws::AmazonS3Builder::new()
        .with_endpoint(&server.url)
        .with_allow_http(true)
        .with_region("us-east-1")
        .with_access_key_id(KEY)
        .with_secret_access_key(SECRET)
        .with_bucket_name("bucket");
    let store = Arc::new(store.build().unwrap());
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        for (key, bytes) in objects {
            store.put(&key.into(), bytes.into()).await.unwrap();
        }
    });
}

/// A file without a manifest, of tensors `t0`, `t1`, … in which each row holds its own number.
fn foreign_file(tensors: usize, rows: u64, row_bytes: u64) -> Vec<u8> {
    let mut writer = FileWriter::new(Vec::new(), Header::default()).unwrap();
    let descriptor =
        TensorDescriptor::dense(ElementType::Uint8, Shape::new(vec![rows, row_bytes]).unwrap());
    let data = (0..rows * row_bytes).map(|at| (at / row_bytes) as u8).collect::<Vec<_>>();
    let tensor = Tensor::new(descriptor.unwrap(), vec![data]).unwrap();
    (0..tensors).for_each(|number| writer.write(&[&format!("t{number}")], &tensor).unwrap());
    writer.finish(&[]).unwrap()
}

#[test]
fn two_requests_together_answer_whatever_the_footer_can() {
    let (sandbox, server) = with_table();
    server.inject(|_| Fault::Delay(Duration::from_millis(300)));
    for (query, answer) in [
        ("SELECT count(*), min(id), max(id) FROM '@'", "10000|0|9999"),
        ("SELECT count(emb) FROM '@' WHERE id > 10000", "0"),
        (
            "SELECT shape, stats['value_max'] FROM hurray_tensors('@') WHERE name = 'emb'",
            "[10000,128]|96.0",
        ),
    ] {
        let seen = server.watch(|| assert_eq!(sandbox.query(&query.replace('@', TABLE)), [answer]));
        assert_eq!(seen.len(), 2, "{query}: {seen:#?}");
        assert!(seen.iter().any(|request| request.in_flight == 2), "{query}");
    }
}

#[test]
fn selective_queries_fetch_at_most_twice_what_they_need() {
    let (sandbox, server) = with_table();
    let ids = 8 * 10_000;
    for (query, answer, needed) in [
        ("SELECT sum(id) FROM '@'", "49995000", ids),
        ("SELECT count(tensor_sum(emb)) FROM '@' WHERE id % 100 = 7", "100", ids + 100 * ROW_BYTES),
        (
            "SELECT count(tensor_sum(emb)) FROM '@' WHERE id IN (9000, 9500)",
            "2",
            8 * 1808 + 2 * ROW_BYTES,
        ),
        (
            "SELECT emb[1] FROM (SELECT * FROM '@' ORDER BY id % 9973 DESC LIMIT 1)",
            "78.0",
            ids + ROW_BYTES,
        ),
    ] {
        let seen = server.watch(|| assert_eq!(sandbox.query(&query.replace('@', TABLE)), [answer]));
        assert!(bytes(&seen) <= 2 * needed + FOOTER_BYTES, "{query}: {} bytes", bytes(&seen));
    }
}

#[test]
fn a_slice_fetches_only_its_span() {
    let mut sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox);
    upload(&server, vec![("f.hry".into(), foreign_file(1, 64, 64 << 10))]);
    for (query, answer, needed) in [
        (
            "SELECT tensor_sum(tensor_slice(tensor, '3:5, :10')) FROM hurray_tensors('s3://bucket/f.hry')",
            "70.0",
            2 << 16,
        ),
        (
            "SELECT sum(tensor_sum(tensor_slice(t0, '-100::2'))) FROM 's3://bucket/f.hry'",
            "100800",
            64 * 100,
        ),
    ] {
        let seen = server.watch(|| assert_eq!(sandbox.query(query), [answer]));
        assert!(bytes(&seen) <= 2 * needed + FOOTER_BYTES, "{query}: {} bytes", bytes(&seen));
    }
}

#[test]
fn foreign_descriptors_are_fetched_merged_and_after_name_filters() {
    let mut sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox);
    upload(&server, vec![("f.hry".into(), foreign_file(300, 2, 8))]);
    let requests = |columns: &str, filter: &str, answer: &str| {
        let query =
            format!("SELECT {columns} FROM hurray_tensors('s3://bucket/f.hry') WHERE {filter}");
        server.watch(|| assert_eq!(sandbox.query(&query), [answer]))
    };
    assert_eq!(requests("count(name)", "true", "300").len(), 2);
    assert_eq!(requests("sum(elements)", "true", "4800").len(), 3);
    let one = requests("elements", "bytes > 0 AND name = 't7'", "16");
    assert_eq!(one.len(), 3);
    assert!(bytes(&one) < FOOTER_BYTES + 200, "{}", bytes(&one));
}

#[test]
fn footers_are_cached_until_the_object_changes() {
    let (sandbox, server) = with_table();
    let (context, runtime) = (
        hry::sql::session_with(Arc::default(), &server.storage()),
        tokio::runtime::Runtime::new().unwrap(),
    );
    let count = || runtime.block_on(execute(&context, &format!("SELECT count(*) FROM '{TABLE}'")));
    assert_eq!(count(), ["10000"]);
    let again = server.watch(|| assert_eq!(count(), ["10000"]));
    assert_eq!(again.iter().map(|request| &request.method).collect::<Vec<_>>(), [Method::HEAD]);

    sandbox.write_vectors("t.parquet", 0..5);
    sandbox.run(&["convert", "t.parquet", TABLE, "--overwrite"]);
    assert_eq!(count(), ["5"]);
}

#[test]
fn many_files_are_listed_in_pages_and_opened_together() {
    let mut sandbox = Sandbox::new();
    let server = Server::start(&mut sandbox);
    sandbox.write_vectors("t.parquet", 0..1);
    sandbox.run(&["convert", "t.parquet", "t.hry"]);
    let file = std::fs::read(sandbox.path("t.hry")).unwrap();
    upload(&server, (0..1010).map(|number| (format!("many/{number}.hry"), file.clone())).collect());

    server.inject(|_| Fault::Delay(Duration::from_millis(200)));
    let query =
        "SELECT count(DISTINCT file), sum(elements) FROM hurray_tensors('s3://bucket/many/')";
    let seen = server.watch(|| assert_eq!(sandbox.query(query), ["1010|130290"]));
    assert!(seen.iter().any(|request| request.target.contains("continuation-token")));
    // A small file takes one request. The others list the files and any pending writes.
    assert_eq!(seen.len(), 1010 + 3);
    assert!(seen.iter().any(|request| request.in_flight >= 32));
}
