//! A directory to run `hry` in, small tables, and results in a form that compares exactly.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, Float32Array, Int64Array, RecordBatch,
};
use arrow::datatypes::{DataType, Field, Float64Type};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::prelude::SessionContext;
use parquet::arrow::ArrowWriter;
use serde_json::{Map, Value};
use tempfile::TempDir;

pub const HRY: &str = env!("CARGO_BIN_EXE_hry");
pub const GOLDEN_V1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/golden/v1");
pub const GOLDEN: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/golden/v2");
pub const SENTENCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/sentences.parquet");

/// A temporary working directory, and the whole environment of the commands run in it.
pub struct Sandbox {
    directory: TempDir,
    pub env: Vec<(&'static str, String)>,
}

impl Sandbox {
    pub fn new() -> Self {
        let env = vec![("AWS_EC2_METADATA_DISABLED", "true".to_owned())];
        Self { directory: TempDir::with_prefix("hry-").unwrap(), env }
    }

    /// The absolute path of `name`, whose parent is created.
    pub fn path(&self, name: &str) -> String {
        let path = self.directory.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path.to_str().unwrap().to_owned()
    }

    pub fn command(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        // Nothing is inherited, so the caller's credentials and proxies are never used.
        command.env_clear().envs(self.env.clone()).current_dir(self.directory.path()).args(args);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn output(&self, args: &[&str]) -> Output {
        self.command(HRY, args).output().unwrap()
    }

    #[track_caller]
    pub fn run(&self, args: &[&str]) {
        succeeded(self.output(args));
    }

    /// The rows of `sql`, each as its values joined by `|`.
    #[track_caller]
    pub fn query(&self, sql: &str) -> Vec<String> {
        json_rows(&succeeded(self.output(&["sql", "--format", "json", sql])))
    }

    #[track_caller]
    pub fn fails(&self, args: &[&str], mentions: &[&str]) {
        self.command_fails(self.command(HRY, args), mentions);
    }

    /// Expects status 1, one line that has all of `mentions`, and no change to any file.
    #[track_caller]
    pub fn command_fails(&self, mut command: Command, mentions: &[&str]) {
        let before = self.contents();
        let output = command.output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{command:?}: {error}");
        assert_eq!(error.lines().count(), 1, "{error}");
        for mention in mentions {
            assert!(error.contains(*mention), "`{mention}` is not in: {error}");
        }
        assert_eq!(self.contents(), before, "{command:?} left changes behind");
    }

    /// Every directory, and every file with its checksum.
    fn contents(&self) -> BTreeMap<PathBuf, Option<u32>> {
        let mut contents = BTreeMap::new();
        for entry in walkdir::WalkDir::new(self.directory.path()) {
            let path = entry.unwrap().into_path();
            let checksum = path.is_file().then(|| hry::core::crc32c(&fs::read(&path).unwrap()));
            contents.insert(path, checksum);
        }
        contents
    }

    /// The sorted names of the entries of a directory.
    pub fn list(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.directory.path().join(directory)).unwrap();
        let mut names: Vec<String> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    /// Writes `batch` without any of our code, in row groups of `group_rows`.
    pub fn write_parquet(&self, name: &str, batch: &RecordBatch, group_rows: usize) {
        let mut writer =
            ArrowWriter::try_new(File::create(self.path(name)).unwrap(), batch.schema(), None)
                .unwrap();
        for start in (0..batch.num_rows()).step_by(group_rows) {
            writer.write(&batch.slice(start, group_rows.min(batch.num_rows() - start))).unwrap();
            writer.flush().unwrap();
        }
        writer.close().unwrap();
    }

    /// Writes `id` and a vector `emb` of small whole numbers, whose sums are exact in any order.
    pub fn write_vectors(&self, name: &str, ids: Range<i64>) {
        let values = ids.clone().flat_map(|id| (0..128).map(move |lane| ((id + lane) % 97) as f32));
        let item = Arc::new(Field::new("item", DataType::Float32, true));
        let emb = FixedSizeListArray::new(
            item,
            128,
            Arc::new(Float32Array::from_iter_values(values)),
            None,
        );
        let batch = table(vec![
            ("id", Arc::new(Int64Array::from_iter_values(ids))),
            ("emb", Arc::new(emb)),
        ]);
        self.write_parquet(name, &batch, 500);
    }
}

/// The standard output of a command that must have succeeded.
#[track_caller]
pub fn succeeded(output: Output) -> Vec<u8> {
    assert!(
        output.status.success(),
        "{}: {}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    output.stdout
}

pub fn json_rows(output: &[u8]) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let row = |line: &str| {
        let object: Map<String, Value> = serde_json::from_str(line).unwrap();
        object.values().map(text).collect::<Vec<_>>().join("|")
    };
    std::str::from_utf8(output).unwrap().lines().map(row).collect()
}

pub fn table(columns: Vec<(&str, ArrayRef)>) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(
        columns.into_iter().map(|(name, array)| (name, array, true)),
    )
    .unwrap()
}

/// Rows as text, in which dictionary codes do not show and the sign of a NaN does.
pub fn rows_of(batches: &[RecordBatch]) -> Vec<String> {
    let options = FormatOptions::new().with_null("<null>");
    let cell = |array: &ArrayRef, row: usize| match array.as_primitive_opt::<Float64Type>() {
        Some(floats) if floats.is_valid(row) && floats.value(row).is_nan() => {
            format!("NaN {:x}", floats.value(row).to_bits())
        }
        _ => ArrayFormatter::try_new(array.as_ref(), &options)
            .unwrap()
            .value(row)
            .try_to_string()
            .unwrap(),
    };
    let mut rows = Vec::new();
    for batch in batches {
        for row in 0..batch.num_rows() {
            rows.push(
                batch.columns().iter().map(|array| cell(array, row)).collect::<Vec<_>>().join("|"),
            );
        }
    }
    rows
}

/// Runs one statement in this process.
pub async fn execute(context: &SessionContext, sql: &str) -> Vec<String> {
    let frame = context.sql(sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"));
    rows_of(&frame.collect().await.unwrap_or_else(|error| panic!("{sql}: {error}")))
}

/// A child process that does not outlive its test.
pub struct Process(pub std::process::Child);

impl Drop for Process {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}
