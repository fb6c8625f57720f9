//! `hry sql`.

use std::io::IsTerminal;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::execution::memory_pool::FairSpillPool;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::LogicalPlan;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use futures::TryStreamExt;
use hry::{Error, Result, Storage};
use tokio::runtime::{Builder, Runtime};

use super::args::{OutputFormat, Sql};
use super::output::Printer;
use super::{interrupted, shell, terminal};

/// How long an interrupted write may take to remove what it wrote.
const CLEAN_UP: Duration = Duration::from_secs(10);

pub struct Runner<'a> {
    arguments: &'a Sql,
    context: SessionContext,
    runtime: &'a Runtime,
}

fn session(arguments: &Sql) -> Result<SessionContext> {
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

pub fn run(arguments: &Sql) -> Result<()> {
    if arguments.format == OutputFormat::Arrow {
        terminal::refuse_binary()?;
    }
    // Planning recurses, so its threads get the stack that a main thread has.
    let runtime = Builder::new_multi_thread().thread_stack_size(8 << 20).enable_all().build()?;
    let runner = Runner { arguments, context: session(arguments)?, runtime: &runtime };
    let outcome = run_input(&runner);
    // Unmapping files would only delay the exit.
    std::mem::forget(runner);
    runtime.shutdown_timeout(CLEAN_UP);
    outcome
}

fn run_input(runner: &Runner) -> Result<()> {
    let arguments = runner.arguments;
    let script = match (&arguments.query, &arguments.file) {
        (Some(query), _) => query.clone(),
        (_, Some(file)) => std::fs::read_to_string(file).map_err(|error| Error::File {
            file: file.display().to_string(),
            cause: Box::new(error.into()),
        })?,
        _ if std::io::stdin().is_terminal() => return shell::run(runner),
        _ => std::io::read_to_string(std::io::stdin())?,
    };
    runner.run(script.trim_start_matches('\u{feff}'))
}

impl Runner<'_> {
    /// Runs each statement of `script`, until one fails or is interrupted.
    pub fn run(&self, script: &str) -> Result<()> {
        let start = Instant::now();
        let statements = hry::sql::parse(script)?;
        let parsing = start.elapsed() / statements.len().max(1) as u32;
        let all = async {
            for statement in statements {
                let start = Instant::now();
                self.execute(statement).await?;
                if self.arguments.timing {
                    eprintln!("Elapsed: {:.3} ms", (parsing + start.elapsed()).as_secs_f64() * 1e3);
                }
            }
            Ok(())
        };
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                signal = interrupted() => Err(signal.map_or_else(Error::from, |()| Error::Cancelled)),
                outcome = all => outcome,
            }
        })
    }

    async fn execute(&self, statement: Statement) -> Result<()> {
        // Table functions block while they open files, which must not keep Ctrl-C from being seen.
        let context = self.context.clone();
        let planning =
            tokio::spawn(
                async move { hry::sql::plan(&context, statement, Default::default()).await },
            );
        let plan = planning.await.map_err(|panic| Error::External(panic.into()))??;
        let silent =
            matches!(plan, LogicalPlan::Ddl(_) | LogicalPlan::Dml(_) | LogicalPlan::Copy(_));
        let mut batches = self.context.execute_logical_plan(plan).await?.execute_stream().await?;
        // Nothing is printed for a query that fails at once.
        let mut next = batches.try_next().await?;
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
