//! What `examples/composite.c` wrote, as the public reader and SQL see it.

use crate::support::Sandbox;

#[tokio::test]
#[ignore = "needs HRY_C_EXAMPLE, the file that core/ffi/tests/run.sh leaves"]
async fn the_partition_reads_back() {
    let path = std::env::var("HRY_C_EXAMPLE").unwrap();
    let file = tokio::fs::File::open(&path).await.unwrap();
    let mut reader = hurray_io::file::FileReader::open(file).await.unwrap();
    assert_eq!(reader.read_composite("weight").await.unwrap().members.len(), 2);
    let bottom = reader.read_tensor("weight.bottom").await.unwrap().buffers.concat();
    assert_eq!(bottom, [7f32, 8., 9., 10., 11., 12.].map(f32::to_le_bytes).concat());

    let sandbox = Sandbox::new();
    sandbox.run(&["verify", &path]);
    let rows = sandbox.query(&format!("SELECT weight FROM '{path}'"));
    assert_eq!(rows, ["[1.0,2.0,3.0]", "[4.0,5.0,6.0]", "[7.0,8.0,9.0]", "[10.0,11.0,12.0]"]);
}
