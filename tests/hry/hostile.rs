//! Files that claim too much, change underfoot, or hold text that would act.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;

use arrow::array::{Int64Array, StringArray};
use hry::core::descriptor::TensorDescriptor;
use hry::core::file::{FileWriter, Header, KvValue};
use hry::core::layout::LayoutDescriptor;
use hry::core::{ElementType, Shape, Tensor};

use crate::support::{HRY, Sandbox, succeeded, table};

fn write_tensor(path: &str, name: &str, shape: &[u64], layout: LayoutDescriptor, sizes: &[u64]) {
    let descriptor = TensorDescriptor::host(
        ElementType::Float32,
        Shape::new(shape.to_vec()).unwrap(),
        layout,
        sizes,
        None,
    );
    let tensor = Tensor::new(
        descriptor.unwrap(),
        sizes.iter().map(|&size| vec![0; size as usize]).collect(),
    );
    let mut writer =
        FileWriter::new(File::create(path).unwrap(), Header { has_kv: true, ..Header::default() })
            .unwrap();
    writer.write(&[name], &tensor.unwrap()).unwrap();
    writer.finish(&[(name.into(), KvValue::String(name.into()))]).unwrap();
}

#[test]
fn tiny_files_that_claim_vast_tensors_are_refused_under_a_memory_cap() {
    let sandbox = Sandbox::new();
    let layouts = [
        (LayoutDescriptor::Strided { strides: vec![0, 0] }, &[4][..]),
        (LayoutDescriptor::Coo { nnz: 1, sorted: true }, &[4, 16]),
    ];
    for (layout, sizes) in layouts {
        for shape in
            [[1 << 30, 1 << 30], [1 << 60, 1], [1 << 20, 1 << 20], [2, 1 << 30], [1 << 8, 1 << 24]]
        {
            write_tensor(&sandbox.path("t.hry"), "t", &shape, layout.clone(), sizes);
            assert_eq!(sandbox.query("SELECT count(*) FROM hurray_tensors('t.hry')"), ["1"]);
            for arguments in [
                &["sql", "SELECT max(tensor_sum(t)) FROM 't.hry'"][..],
                &["sql", "SELECT tensor_sum(tensor) FROM hurray_tensors('t.hry')"],
                &["sql", "SELECT tensor_values(tensor) FROM hurray_tensors('t.hry')"],
                &["convert", "t.hry", "t.npy"],
                &["convert", "t.hry", "t.safetensors"],
            ] {
                let capped = [
                    &["-c", "ulimit -d 1500000; ulimit -t 20; exec \"$0\" \"$@\"", HRY],
                    arguments,
                ]
                .concat();
                sandbox.command_fails(
                    sandbox.command("/bin/sh", &capped),
                    &["`t`"][..usize::from(shape[0] < 1 << 30)],
                );
            }
        }
    }
}

#[test]
fn a_file_that_is_truncated_during_a_scan_fails_the_query() {
    let sandbox = Sandbox::new();
    sandbox.write_vectors("t.parquet", 0..20_000);
    sandbox.run(&["convert", "t.parquet", "t.hry"]);
    let mut query = sandbox
        .command(HRY, &["sql", "--format", "json", "SELECT * FROM 't.hry'"])
        .spawn()
        .unwrap();
    // The query now waits for the pipe, with most of its rows still in the file.
    query.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    File::options().write(true).open(sandbox.path("t.hry")).unwrap().set_len(8192).unwrap();
    let output = query.wait_with_output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!((output.status.code(), error.lines().count()), (Some(1), 1), "{error}");
    assert!(error.contains("truncated") || error.contains("changed"), "{error}");
}

#[test]
fn a_table_refuses_a_file_that_was_edited_since_it_was_opened() {
    let sandbox = Sandbox::new();
    sandbox.write_vectors("t.parquet", 0..40_000);
    sandbox.run(&["convert", "t.parquet", "t.hry"]);
    let table = hry::sql::Table::open(&sandbox.path("t.hry"), &[], &Default::default()).unwrap();
    table.take(&[39_999], &[]).unwrap();
    File::options().write(true).open(sandbox.path("t.hry")).unwrap().set_len(8192).unwrap();
    assert!(table.take(&[39_999], &[]).unwrap_err().to_string().contains("changed"));
}

const NASTY: &str = "../../x\",\n\u{1b}]0;title\u{7}\u{9b}31m";

#[test]
fn names_and_values_stay_text() {
    let sandbox = Sandbox::new();
    write_tensor(&sandbox.path("t.hry"), NASTY, &[1], LayoutDescriptor::RowMajor, &[4]);
    let both = "SELECT name, value FROM hurray_tensors('t.hry'), hurray_metadata('t.hry')";
    assert_eq!(sandbox.query(both), [format!("{NASTY}|{NASTY}")]);
    let quoted = format!("\"{}\"", NASTY.replace('"', "\"\""));
    let csv = succeeded(sandbox.output(&["sql", "--format", "csv", both]));
    assert_eq!(String::from_utf8(csv).unwrap(), format!("name,value\n{quoted},{quoted}\n"));

    for arguments in [
        &["inspect", "t.hry"][..],
        &["sql", both],
        &["sql", "SELECT * FROM 't.hry'"],
        &["sql", "SELECT y FROM 't.hry'"],
    ] {
        let output = sandbox.output(arguments);
        let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            shown.contains("title")
                && !shown.contains(|letter: char| letter.is_control() && letter != '\n'),
            "{shown}"
        );
    }
    sandbox.fails(&["convert", "t.hry", "t.npz"], &["t.npz", "outside"]);
}

#[test]
fn partitions_stay_inside_their_directory() {
    let sandbox = Sandbox::new();
    let values = ["..", "../../up", "/root", ".", "", "a=b", "_hidden", NASTY];
    let batch = table(vec![
        ("n", Arc::new(Int64Array::from_iter_values(0..8))),
        ("../k", Arc::new(StringArray::from(values.to_vec()))),
    ]);
    sandbox.write_parquet("in/t.parquet", &batch, 8);
    sandbox.run(&["convert", "in/t.parquet", "deep/er/out", "--partition-by", "../k"]);
    assert_eq!(
        (sandbox.list("deep"), sandbox.list("deep/er")),
        (vec!["er".to_owned()], vec!["out".to_owned()])
    );
    assert_eq!(sandbox.list("deep/er/out").len(), values.len() + ["_hry"].len());
    assert_eq!(sandbox.query("SELECT \"../k\" FROM 'deep/er/out' ORDER BY n"), values);
}

#[test]
fn an_offset_that_claims_vast_lists_is_refused() {
    let sandbox = Sandbox::new();
    sandbox.query("COPY (SELECT * FROM (VALUES ([[1.5]]), ([[2.5], [3.5]])) t(v)) TO 't.hry'");
    let mut bytes = std::fs::read(sandbox.path("t.hry")).unwrap();
    let offsets = [0u64, 1, 3].map(u64::to_le_bytes).concat();
    let at = bytes.windows(offsets.len()).position(|window| window == offsets).unwrap();
    bytes[at + 16..at + 24].copy_from_slice(&(1u64 << 40).to_le_bytes());
    std::fs::write(sandbox.path("t.hry"), bytes).unwrap();
    let unchecked = "SET hurray.verify_checksums = false; SELECT * FROM 't.hry'";
    sandbox.fails(&["sql", unchecked], &["`v`", "past the limit"]);
}

#[test]
fn numpy_headers_of_vast_length_or_depth_are_refused() {
    let sandbox = Sandbox::new();
    let deep = [&b"\x93NUMPY\x01\x00\x00\x20"[..], &[b'('; 0x2000]].concat();
    for (bytes, cause) in
        [(&b"\x93NUMPY\x02\x00\xff\xff\xff\xff"[..], "limit"), (&deep, "structured")]
    {
        std::fs::write(sandbox.path("t.npy"), bytes).unwrap();
        sandbox.fails(&["inspect", "t.npy"], &["t.npy", cause]);
    }
}
