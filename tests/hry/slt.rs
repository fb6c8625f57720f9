//! Runs the files in `tests/slt/`, each in a session and a directory of its own.
//!
//! `@DIR@` stands for that directory and `@FIXTURES@` for the fixtures. `HRY_SLT` picks the files
//! whose names contain it.

use std::path::Path;

use arrow::array::RecordBatch;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::prelude::SessionContext;
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};
use tempfile::TempDir;
use tokio::runtime::Builder;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

struct Session {
    context: SessionContext,
    directory: TempDir,
}

impl Session {
    fn new() -> Self {
        Self { context: hry::sql::session(), directory: TempDir::with_prefix("hry-").unwrap() }
    }

    async fn execute(&self, script: &str) -> hry::Result<Vec<RecordBatch>> {
        let mut batches = Vec::new();
        for statement in hry::sql::parse(script)? {
            let plan = hry::sql::plan(&self.context, statement, Default::default()).await?;
            batches = self.context.execute_logical_plan(plan).await?.collect().await?;
        }
        Ok(batches)
    }
}

#[async_trait::async_trait]
impl AsyncDB for Session {
    type Error = hry::Error;
    type ColumnType = DefaultColumnType;

    async fn shutdown(&mut self) {}

    async fn run(&mut self, sql: &str) -> hry::Result<DBOutput<DefaultColumnType>> {
        let directory = self.directory.path().to_str().unwrap();
        let sql =
            sql.replace("@DIR@", directory).replace("@FIXTURES@", &format!("{ROOT}/fixtures"));
        let batches = self.execute(&sql).await?;
        let options = FormatOptions::new().with_null("NULL");
        let mut rows = Vec::new();
        for batch in batches {
            let columns =
                batch.columns().iter().map(|array| ArrayFormatter::try_new(array, &options));
            let columns: Vec<_> = columns.collect::<Result<_, _>>()?;
            for row in 0..batch.num_rows() {
                let cell = |column: &ArrayFormatter| match column.value(row).to_string() {
                    text if text.is_empty() => "(empty)".to_owned(),
                    text => text.replace(directory, "@DIR@"),
                };
                rows.push(columns.iter().map(cell).collect::<Vec<_>>());
            }
        }
        let types = vec![DefaultColumnType::Any; rows.first().map_or(0, Vec::len)];
        Ok(DBOutput::Rows { types, rows })
    }
}

/// The failures of one file. It goes on after one, so that a run shows them all.
fn run_file(path: &Path) -> Vec<String> {
    let mut runner = Runner::new(|| async { Ok(Session::new()) });
    let records = sqllogictest::parse_file(path).unwrap();
    let runtime = Builder::new_multi_thread().enable_all().build().unwrap();
    let failures =
        records.into_iter().filter_map(|record| runtime.block_on(runner.run_async(record)).err());
    failures.map(|failure| failure.display(false).to_string()).collect()
}

#[test]
fn sql_behaves_as_the_files_say() {
    let wanted = std::env::var("HRY_SLT").unwrap_or_default();
    let files: Vec<_> = glob::glob(&format!("{ROOT}/tests/slt/*{wanted}*.slt").replace("**", "*"))
        .unwrap()
        .map(Result::unwrap)
        .collect();
    assert!(!files.is_empty());
    let run_all = move || files.iter().flat_map(|path| run_file(path)).collect::<Vec<_>>();
    let thread = std::thread::Builder::new().stack_size(hry::sql::STACK_BYTES).spawn(run_all);
    let failures = thread.unwrap().join().unwrap();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_function_has_a_test() {
    let files = glob::glob(&format!("{ROOT}/tests/slt/*.slt")).unwrap();
    let text: String = files.map(|path| std::fs::read_to_string(path.unwrap()).unwrap()).collect();
    let mut names = vec![hry::sql::tensor_avg().name().to_owned()];
    for function in hry::sql::scalar_functions() {
        names.push(function.name().to_owned());
        names.extend_from_slice(function.aliases());
    }
    names.retain(|name| !text.contains(&format!("{name}(")));
    assert_eq!(names, [""; 0]);
}
