//! Files of each manifest version, which every later release must read. They are never rewritten.

use std::fs;

use hry::Storage;
use hry::convert::verify;
use hry::observations::Store;
use rand::prelude::*;

use crate::fuzz::with_manifest;
use crate::support::{GOLDEN, GOLDEN_V1, Sandbox};

fn assert_reads_as_its_source(folder: &str) {
    let sandbox = Sandbox::new();
    for (file, query) in [
        ("table.hry", "SELECT * FROM @"),
        ("table.hry", "SELECT min(id), max(id), count(label), count(image) FROM @"),
        ("table.hry", "SELECT id FROM @ WHERE id IN (3, 4) OR label = 'b'"),
        ("partitioned", "SELECT id, label, image FROM @ ORDER BY id"),
        // These values are exact in bfloat16.
        ("narrow.hry", "SELECT id, image FROM @"),
    ] {
        let read = |name: &str| sandbox.query(&query.replace('@', &format!("'{folder}/{name}'")));
        assert_eq!(read(file), read("source.parquet"), "{query} on {file}");
    }
    let metadata = format!("SELECT key, value FROM hurray_metadata('{folder}/checkpoint.hry')");
    assert_eq!(sandbox.query(&metadata), ["format|np"]);
    let tensors = format!(
        "SELECT name, tensor_values(tensor) FROM hurray_tensors('{folder}/checkpoint.hry')"
    );
    assert_eq!(sandbox.query(&tensors), ["bias|[0.5,-1.0]", "weight|[0.0,1.0,2.0,3.0,4.0,5.0]"]);

    let tensor = Store::open(folder, &Storage::default()).unwrap().tensor("observations").unwrap();
    assert_eq!(
        tensor.read().unwrap().fingerprint(),
        "2f3550054c722c7b20424e6b351527ceb5303317e07b849270f15b7039bb7111"
    );
    let verified = verify(folder, &Storage::default(), &Default::default()).unwrap();
    assert!(verified.iter().all(|file| file.has_checksums && file.warnings.is_empty()));
}

#[test]
fn version_1_reads_as_its_source_does() {
    assert_reads_as_its_source(GOLDEN_V1);
}

#[test]
fn version_2_reads_as_its_source_does() {
    assert_reads_as_its_source(GOLDEN);
}

#[test]
fn damaged_data_is_noticed_in_every_version() {
    let sandbox = Sandbox::new();
    let ids: Vec<u8> = (0..40i64).flat_map(i64::to_le_bytes).collect();
    for folder in [GOLDEN_V1, GOLDEN] {
        let mut bytes = fs::read(format!("{folder}/table.hry")).unwrap();
        let at = bytes.windows(ids.len()).position(|window| window == ids).unwrap();
        bytes[at] ^= 1;
        fs::write(sandbox.path("t.hry"), bytes).unwrap();
        sandbox.fails(&["sql", "SELECT id FROM 't.hry'"], &["t.hry", "checksum"]);
    }
}

#[test]
fn a_later_version_is_refused() {
    let (sandbox, file) = (Sandbox::new(), fs::read(format!("{GOLDEN}/table.hry")).unwrap());
    assert!(with_manifest(&file, |_, _| {}) == file);
    fs::write(sandbox.path("t.hry"), with_manifest(&file, |version, _| *version = 3)).unwrap();
    sandbox.fails(&["sql", "SELECT * FROM 't.hry'"], &["t.hry", "version 3", "upgrade"]);
}

#[test]
fn verify_notices_any_flipped_bit_that_changes_a_value() {
    let (sandbox, rng) = (Sandbox::new(), &mut SmallRng::seed_from_u64(2));
    let path = sandbox.path("t.hry");
    let contents = || {
        let open = |table: hry::Result<hry::sql::Table>| {
            futures::executor::block_on_stream(table.ok()?.scan(&[]).ok()?)
                .collect::<Result<Vec<_>, _>>()
                .ok()
        };
        let (storage, kv) = (
            Storage::default(),
            hry::convert::inspect(&path, &Storage::default()).unwrap().remove(0).kv,
        );
        (
            open(hry::sql::Table::open(&path, &[], &storage)),
            open(hry::sql::Table::catalog(&path, &storage)),
            kv,
        )
    };
    for name in ["narrow.hry", "checkpoint.hry"] {
        let mut bytes = fs::read(format!("{GOLDEN}/{name}")).unwrap();
        fs::write(&path, &bytes).unwrap();
        let (expected, mut noticed) = (contents(), 0);
        let is_near_content = |at: &usize| {
            bytes[at.saturating_sub(40)..bytes.len().min(at + 8)].iter().any(|&byte| byte != 0)
        };
        for at in Vec::from_iter((0..bytes.len()).filter(is_near_content)) {
            let bit = 1 << rng.random_range(0..8);
            bytes[at] ^= bit;
            fs::write(&path, &bytes).unwrap();
            match verify(&path, &Storage::default(), &Default::default()) {
                Ok(_) => assert!(contents() == expected, "bit {bit} of byte {at} of {name}"),
                Err(_) => noticed += 1,
            }
            bytes[at] ^= bit;
        }
        assert!(noticed > 500, "{noticed}");
    }
}

#[test]
fn an_index_of_version_1_is_used_and_finds_the_rows_of_a_scan() {
    let sandbox = Sandbox::new();
    let table = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/golden/index-v1/t.hry");
    sandbox.run(&["verify", table]);
    for id in [0, 99, 399] {
        let query = &sandbox.query(&format!("SELECT emb FROM '{table}' WHERE id = {id}"))[0];
        for key in
            ["cosine_distance(emb, @)", "array_distance(emb, @)", "inner_product(emb, @) DESC"]
        {
            let top =
                format!("SELECT id FROM '{table}' ORDER BY {} LIMIT 5", key.replace('@', query));
            let scanned = sandbox.query(&format!("SET hurray.pushdown = false; {top}"));
            assert_eq!(sandbox.query(&top), scanned);
            assert!(
                sandbox
                    .query(&format!("EXPLAIN ANALYZE {top}"))
                    .concat()
                    .contains("indexes_used=1")
            );
        }
    }
}
