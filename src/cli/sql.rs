//! `hry sql`.

use std::io::IsTerminal;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::dml::InsertOp;
use datafusion::logical_expr::{LogicalPlan, WriteOp};
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use futures::TryStreamExt;
use hry::{Error, Result, Storage};
use tokio::runtime::{Builder, Runtime};

use super::args::{OutputFormat, Sql};
use super::output::Printer;
use super::terminal::say;
use super::{interrupted, shell, terminal};

/// How long an interrupted statement may take to remove what it wrote. A query has only spilled,
/// and may be in a loop that never looks up.
const WRITE_CLEAN_UP: Duration = Duration::from_secs(10);
const QUERY_CLEAN_UP: Duration = Duration::from_millis(500);

pub struct Runner {
    session: Arc<Session>,
    runtime: Runtime,
}

struct Session {
    arguments: Sql,
    context: SessionContext,
    is_writing: AtomicBool,
}

fn context(arguments: &Sql) -> Result<SessionContext> {
    #[cfg(feature = "cluster")]
    if let Some(scheduler) = &arguments.cluster {
        return Ok(hry::cluster::session(scheduler, &Storage::default()));
    }
    let mut environment = RuntimeEnvBuilder::new();
    if let Some(limit) = arguments.memory_limit {
        environment = environment.with_memory_pool(Arc::new(FairSpillPool::new(limit.0 as usize)));
    }
    Ok(hry::sql::session_with(environment.build_arc()?, &Storage::default()))
}

pub fn runtime() -> Result<Runtime> {
    Ok(Builder::new_multi_thread().thread_stack_size(hry::sql::STACK_BYTES).enable_all().build()?)
}

pub fn run(arguments: Sql) -> Result<()> {
    if arguments.format == OutputFormat::Arrow {
        terminal::refuse_binary()?;
    }
    let script = read_script(&arguments)?;
    let session = Session { context: context(&arguments)?, arguments, is_writing: false.into() };
    let mut runner = Runner { session: session.into(), runtime: runtime()? };
    let outcome = match script {
        Some(script) => runner.run(&script, interrupted()),
        // Listening for a request to terminate would leave an idle shell deaf to it.
        None => shell::run(|statement| runner.run(statement, tokio::signal::ctrl_c())),
    };
    // Unmapping files would only delay the exit.
    std::mem::forget(runner.session);
    runner.runtime.shutdown_timeout(WRITE_CLEAN_UP);
    outcome
}

/// `None` calls for the shell.
fn read_script(arguments: &Sql) -> Result<Option<String>> {
    let text = match (&arguments.query, &arguments.file) {
        (Some(query), _) => return Ok(Some(query.clone())),
        (_, Some(file)) if file != "-" => std::fs::read_to_string(file).map_err(|error| {
            Error::File { file: file.display().to_string(), cause: Box::new(error.into()) }
        })?,
        (_, None) if std::io::stdin().is_terminal() => return Ok(None),
        _ => std::io::read_to_string(std::io::stdin())?,
    };
    // Only a line feed ends a comment, which could otherwise swallow the script.
    if !text.trim_end().contains('\n') && text.trim_end().contains('\r') {
        return Err(Error::Invalid(
            "the script's lines end in carriage returns; save it with line feeds".into(),
        ));
    }
    Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
}

impl Runner {
    /// Runs each statement of `script`, until one fails or `signal` comes.
    pub fn run(
        &mut self,
        script: &str,
        signal: impl Future<Output = std::io::Result<()>>,
    ) -> Result<()> {
        let work = Arc::clone(&self.session).run(script.to_owned());
        // A query can keep all of its runtime's threads busy, so signals have one of their own.
        let outcome = Builder::new_current_thread().enable_all().build()?.block_on(async {
            tokio::select! {
                biased;
                signal = signal => signal.map(|()| None),
                outcome = async { self.runtime.spawn(work).await } => Ok(Some(outcome)),
            }
        })?;
        let Some(outcome) = outcome else {
            let patience =
                if self.session.is_writing.load(Relaxed) { WRITE_CLEAN_UP } else { QUERY_CLEAN_UP };
            std::mem::replace(&mut self.runtime, runtime()?).shutdown_timeout(patience);
            return Err(Error::Cancelled);
        };
        outcome.map_err(|panic| Error::External(panic.into()))?
    }
}

impl Session {
    async fn run(self: Arc<Self>, script: String) -> Result<()> {
        let start = Instant::now();
        let statements = hry::sql::parse(&script)?;
        let parsing = start.elapsed() / statements.len().max(1) as u32;
        for statement in statements {
            let start = Instant::now();
            self.execute(statement).await?;
            if self.arguments.timing {
                say!("Elapsed: {:.3} ms", (parsing + start.elapsed()).as_secs_f64() * 1e3);
            }
        }
        Ok(())
    }

    /// Runs a statement up to its first batch. Also says whether it prints nothing.
    async fn start(
        &self,
        statement: Statement,
    ) -> Result<(SendableRecordBatchStream, Option<RecordBatch>, bool)> {
        let plan = hry::sql::plan(&self.context, statement, Default::default()).await?;
        let silent = match &plan {
            LogicalPlan::Dml(change) => {
                matches!(change.op, WriteOp::Insert(InsertOp::Append | InsertOp::Overwrite))
            }
            other => matches!(other, LogicalPlan::Ddl(_) | LogicalPlan::Copy(_)),
        };
        let is_writing = silent || matches!(plan, LogicalPlan::Dml(_) | LogicalPlan::Analyze(_));
        self.is_writing.store(is_writing, Relaxed);
        let mut batches = self.context.execute_logical_plan(plan).await?.execute_stream().await?;
        let first = batches.try_next().await?;
        Ok((batches, first, silent))
    }

    async fn execute(&self, statement: Statement) -> Result<()> {
        // Nothing is printed for a query that fails at once, so it can also be run again.
        let (mut batches, mut next, silent) =
            hry::sql::with_retries(|| self.start(statement.clone())).await?;
        let printed = !silent && !batches.schema().fields().is_empty();
        let mut printer = printed
            .then(|| Printer::new(self.arguments.format, terminal::stdout(), batches.schema()))
            .transpose()?;
        while let Some(batch) = next {
            printer.iter_mut().try_for_each(|printer| printer.print(&batch))?;
            next = batches.try_next().await?;
        }
        printer.map_or(Ok(()), Printer::finish)
    }
}
