//! What a write to a directory replaces, what it leaves, and what readers see of it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use crate::support::{GOLDEN_V1, Sandbox};

const SNAPSHOT_V1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/golden/snapshot-v1");

fn copy_directory(from: &str, to: &str) {
    for entry in walkdir::WalkDir::new(from).into_iter().map(Result::unwrap) {
        let target = Path::new(to).join(entry.path().strip_prefix(from).unwrap());
        if entry.file_type().is_dir() {
            fs::create_dir_all(target).unwrap();
        } else {
            fs::copy(entry.path(), target).unwrap();
        }
    }
}

fn parts(sandbox: &Sandbox, directory: &str) -> Vec<String> {
    let names = sandbox.list(directory).into_iter().filter(|name| name.starts_with("part-"));
    names.map(|name| format!("{directory}/{name}")).collect()
}

fn with_rows(values: &str, destination: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.query(&format!("COPY (SELECT unnest({values}) AS x) TO 'x.parquet'"));
    sandbox.run(&["convert", "x.parquet", destination]);
    sandbox
}

#[test]
fn overwriting_removes_only_our_own_parts() {
    let sandbox = with_rows("[1, 2]", "d/");
    fs::write(sandbox.path("d/notes.txt"), "keep").unwrap();
    sandbox.run(&["convert", "x.parquet", "d/", "--overwrite", "--to", "parquet"]);
    assert_eq!(sandbox.query("SELECT x FROM 'd/'"), ["1", "2"]);
    assert_eq!(sandbox.list("d").len(), ["_hry", "notes.txt", "the part"].len());
    sandbox.fails(&["convert", "d/", "d/", "--overwrite"], &["delete the source"]);

    fs::copy(sandbox.path("x.parquet"), sandbox.path("d/theirs.parquet")).unwrap();
    sandbox.fails(&["convert", "x.parquet", "d/", "--overwrite"], &["theirs.parquet"]);
    // Neither a dataset below nor the source is this directory's own.
    sandbox.fails(&["convert", "x.parquet", ".", "--overwrite"], &["x.parquet", "d/part-"]);
}

#[test]
fn nothing_is_removed_through_a_link() {
    let sandbox = with_rows("[1, 2]", "raw/");
    sandbox.run(&["convert", "x.parquet", "out/"]);
    symlink("../raw", sandbox.path("out/raw")).unwrap();
    assert_eq!(sandbox.query("SELECT count(*) FROM 'out/'"), ["4"]);
    sandbox.fails(&["convert", "x.parquet", "out/", "--overwrite"], &["raw/part-"]);
    sandbox.fails(&["sql", "DELETE FROM 'out/' WHERE x = 1"], &["raw/part-", "link"]);
}

#[test]
fn a_write_that_would_make_a_directory_unreadable_is_refused() {
    let sandbox = with_rows("[1, 2]", "d/");
    sandbox.fails(&["convert", "x.parquet", "d/", "--append", "--to", "parquet"], &[".hry"]);
    sandbox
        .fails(&["convert", "x.parquet", "d/", "--append", "--partition-by", "x"], &["partition"]);
    sandbox.fails(&["convert", "x.parquet", "d/more.parquet"], &["dataset of .hry"]);
    sandbox.query("COPY (SELECT 'text' AS x) TO 'text.parquet'");
    sandbox.fails(&["convert", "text.parquet", "d/", "--append"], &["`x`", "the new rows"]);
    sandbox.fails(&["convert", "x.parquet", "x.hry", "--append"], &["hry convert x.hry x/"]);
}

#[test]
fn parts_that_no_snapshot_names_are_hidden_and_then_cleared() {
    let sandbox = Sandbox::new();
    sandbox.query("COPY (SELECT 1 AS x, 'a' AS k) TO 'd/' STORED AS HURRAY PARTITIONED BY (k)");
    let part = parts(&sandbox, "d/k=a").remove(0);
    fs::copy(sandbox.path(&part), sandbox.path(&part.replace("000000.hry", "000001.hry"))).unwrap();
    for path in ["d/", "d/k=a/", "d/*/*.hry", "d/k=a/*.hry", "./"] {
        assert_eq!(sandbox.query(&format!("SELECT count(*) FROM '{path}'")), ["1"], "{path}");
    }
    sandbox.run(&["compact", "d/"]);
    assert_eq!(parts(&sandbox, "d/k=a"), [part]);
}

#[test]
fn files_that_others_add_are_read_after_the_parts() {
    let sandbox = with_rows("[1, 2]", "d/");
    sandbox.query("COPY (SELECT 3::BIGINT AS x) TO 'other/' STORED AS HURRAY");
    let part = parts(&sandbox, "other").remove(0);
    fs::copy(sandbox.path(&part), sandbox.path(&part.replace("other", "d"))).unwrap();
    sandbox.query("INSERT INTO 'd/' VALUES (4); COPY (SELECT 5::BIGINT AS x) TO 'd/a.hry'");
    sandbox.run(&["compact", "d/"]);
    assert_eq!(sandbox.query("SELECT x FROM 'd/'"), ["1", "2", "3", "4", "5"]);
    fs::remove_file(sandbox.path("d/a.hry")).unwrap();
    assert_eq!(sandbox.query("SELECT count(*) FROM 'd/'"), ["4"]);
}

#[test]
fn a_file_that_an_edit_replaced_can_be_put_back() {
    let sandbox = with_rows("[1, 2]", "unused/");
    fs::copy(sandbox.path("x.parquet"), sandbox.path("d/x.parquet")).unwrap();
    assert_eq!(sandbox.query("DELETE FROM 'd/' WHERE x = 1"), ["1"]);
    fs::copy(sandbox.path("x.parquet"), sandbox.path("d/x.parquet")).unwrap();
    assert_eq!(sandbox.query("SELECT x FROM 'd/'"), ["2", "1", "2"]);
}

#[test]
fn a_replaced_file_that_is_still_there_stays_hidden_in_a_copy() {
    let sandbox = with_rows("[1, 2]", "unused/");
    fs::copy(sandbox.path("x.parquet"), sandbox.path("d/x.parquet")).unwrap();
    sandbox.query("DELETE FROM 'd/' WHERE x = 1");
    // This is what a kill right after the commit leaves.
    let write = &parts(&sandbox, "d")[0]["d/part-".len()..][..25];
    fs::write(sandbox.path(&format!("d/_hry/{write}.removing")), "").unwrap();
    fs::copy(sandbox.path("x.parquet"), sandbox.path("d/x.parquet")).unwrap();
    assert_eq!(sandbox.query("SELECT x FROM 'd/'"), ["2"]);
    sandbox.run(&["compact", "d/"]);
    assert_eq!(sandbox.list("d").len(), ["_hry", "the part"].len());
    assert!(sandbox.list("d/_hry").iter().all(|name| !name.ends_with(".removing")));
}

#[test]
fn a_missing_part_is_an_error() {
    let sandbox = with_rows("[1, 2]", "d/");
    sandbox.query("INSERT INTO 'd/' VALUES (3)");
    let part = parts(&sandbox, "d").remove(0);
    fs::remove_file(sandbox.path(&part)).unwrap();
    sandbox.fails(&["sql", "SELECT count(*) FROM 'd/'"], &[&part, "missing"]);
    sandbox.run(&["convert", "x.parquet", "d/", "--overwrite"]);
    assert_eq!(sandbox.query("SELECT x FROM 'd/'"), ["1", "2"]);
}

#[test]
fn a_glob_takes_directories_that_are_named_like_files() {
    let sandbox = Sandbox::new();
    sandbox.write_vectors("d/a.parquet", 0..1);
    sandbox.write_vectors("d/b.parquet/part-0.parquet", 1..2);
    sandbox.write_vectors("d/c/other.parquet", 2..3);
    assert_eq!(sandbox.query("SELECT id FROM 'd/*.parquet'"), ["0", "1"]);
}

#[test]
fn a_directory_without_snapshots_reads_the_same_and_takes_writes() {
    let sandbox = Sandbox::new();
    copy_directory(&format!("{GOLDEN_V1}/partitioned"), &sandbox.path("d"));
    let part = parts(&sandbox, "d/label=a").remove(0);
    let write = "1798862986223999-i0123456789ab";
    let pending = format!("d/label=a/part-{write}-000000.hry");
    fs::copy(sandbox.path(&part), sandbox.path(&pending)).unwrap();
    fs::write(sandbox.path(&format!("d/_hry_pending/{write}")), "").unwrap();
    let count = "SELECT count(*) FROM 'd/'";
    assert_eq!(sandbox.query(count), ["40"]);
    assert_eq!(sandbox.query("SELECT count(*) FROM 'd/label=a/'"), ["14"]);

    sandbox.query("INSERT INTO 'd/' SELECT id + 100, label, image FROM 'd/' WHERE id = 0");
    assert_eq!(sandbox.query("DELETE FROM 'd/' WHERE id = 3"), ["1"]);
    assert_eq!(
        sandbox.query("SELECT id FROM 'd/' WHERE label = 'a' AND id % 100 < 7"),
        ["0", "6", "100"]
    );
    assert!(!Path::new(&sandbox.path(&pending)).exists());
    assert_eq!(sandbox.query(count), ["40"]);
}

#[test]
fn an_unfinished_overwrite_without_snapshots_is_an_error_until_it_is_repeated() {
    let sandbox = with_rows("[1, 2]", "unused/");
    copy_directory(&format!("{GOLDEN_V1}/partitioned"), &sandbox.path("d"));
    fs::write(sandbox.path("d/_hry_pending/1798862986223999-c0123456789ab"), "").unwrap();
    sandbox.fails(&["sql", "SELECT count(*) FROM 'd/'"], &["unfinished"]);
    sandbox.fails(&["convert", "x.parquet", "d/", "--append"], &["unfinished"]);
    sandbox.run(&["convert", "x.parquet", "d/", "--overwrite"]);
    assert_eq!(sandbox.query("SELECT x FROM 'd/'"), ["1", "2"]);
    assert_eq!(sandbox.list("d").len(), ["_hry", "the part"].len());
}

#[test]
fn snapshots_of_version_1_are_read_and_followed() {
    let sandbox = Sandbox::new();
    copy_directory(SNAPSHOT_V1, &sandbox.path("d"));
    let rows = "SELECT id, k, emb FROM 'd/'";
    assert_eq!(sandbox.query(rows), ["0|0|[127.0,0.0]", "4|0|[127.0,4.0]", "1|1|[127.0,1.0]"]);
    sandbox.query("INSERT INTO 'd/' VALUES (5, 1, [127.0, 5.2])");
    assert_eq!(sandbox.query(rows)[3], "5|1|[127.0,5.0]");
}

#[test]
fn a_snapshot_that_is_damaged_or_of_a_later_version_is_refused() {
    let sandbox = with_rows("[1]", "d/");
    let path = sandbox.path("d/_hry/00000000000000000001.json");
    let json = fs::read_to_string(&path).unwrap();
    for (changed, cause) in [
        (json.replace("\"version\":1", "\"version\":2"), "upgrade"),
        (json.replace("\"path\":\"", "\"path\":\"../"), "not below"),
        (json[..json.len() / 2].to_owned(), "JSON"),
    ] {
        fs::write(&path, changed).unwrap();
        sandbox.fails(&["sql", "SELECT * FROM 'd/'"], &["00000000000000000001.json", cause]);
    }
}
