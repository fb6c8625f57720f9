//! The command line: arguments in, the library's results out.

mod args;
#[cfg(feature = "cluster")]
mod cluster;
mod files;
mod output;
mod shell;
mod signals;
mod sql;
mod terminal;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use args::{Arguments, Command};
use clap::{CommandFactory, Parser};
use hry::Error;
use signals::interrupted;
use terminal::{printable, say};

const WRONG_USAGE: u8 = 2;
/// What a shell reports for a process that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

pub fn main() -> ExitCode {
    // The library turns a decoder's panic into an error, which is then the one line to show.
    std::panic::set_hook(Box::new(|panic| {
        if std::thread::current().name() == Some("main") {
            say!("hry: {panic}");
        }
    }));
    signals::explain_bus_errors();
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(help) if !help.use_stderr() => help.exit(),
        // It quotes arguments, which a shell's glob may have taken from anyone's file names.
        Err(error) => {
            error.to_string().lines().for_each(|line| say!("{}", printable(line)));
            return WRONG_USAGE.into();
        }
    };
    let outcome = match arguments.command {
        Command::Convert(arguments) => files::convert(&arguments),
        Command::Compact(arguments) => files::compact(arguments),
        Command::Index(arguments) => files::index(arguments),
        Command::Sql(arguments) => sql::run(arguments),
        Command::Inspect { path } => files::inspect(&path),
        Command::Verify { path } => files::verify(&path),
        #[cfg(feature = "cluster")]
        Command::Scheduler { bind, advertise } => cluster::scheduler(&bind, advertise.as_deref()),
        #[cfg(feature = "cluster")]
        Command::Executor { scheduler, bind, advertise } => {
            cluster::executor(&scheduler, bind, advertise.as_deref())
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "hry", &mut script);
            std::io::stdout().write_all(&script).map_err(Error::from)
        }
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if matches!(error.root(), Error::Io(cause) if cause.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    report(&error);
    if matches!(error.root(), Error::Cancelled) { INTERRUPTED.into() } else { ExitCode::FAILURE }
}

fn report(error: &Error) {
    let line = error.to_string().lines().map(str::trim).collect::<Vec<_>>().join(" ");
    // Before DataFusion names a call with the wrong types, it has an "internal error" for each
    // signature that did not fit.
    let start = line.find("Internal error").and(line.find("No function matches"));
    say!("hry: {}", printable(&line[start.unwrap_or(0)..]));
}
