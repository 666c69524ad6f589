//! Flags, progress bars and exit codes.

mod commands;
mod flags;
mod paths;
mod setup;
mod terminal;

use crate::views::printable;
use crate::{libtorch, ranks};
use clap::Parser;
use clap::error::ErrorKind;
use flags::Cli;
use std::io::Write;
use std::process::ExitCode;
use terminal::Terminal;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The whole of the binary. It is no part of the library's promised interface.
pub fn run_command_line() -> ExitCode {
    libtorch::load_cuda_only_on_request();
    let cli = match Cli::try_parse() {
        Err(error) if error.kind() == ErrorKind::DisplayVersion => {
            return exit_code(print(&version()));
        }
        // clap quotes the argument at fault as it is, escape codes and all.
        Err(error)
            if std::env::args_os()
                .any(|word| word.to_string_lossy().contains(char::is_control)) =>
        {
            let lines: Vec<String> = error.to_string().lines().map(printable).collect();
            writeln!(std::io::stderr(), "{}", lines.join("\n")).unwrap_or_default();
            return ExitCode::from(error.exit_code() as u8);
        }
        other => other.unwrap_or_else(|error| error.exit()),
    };
    ranks::run_job(|ranks| {
        let is_follower = ranks.as_ref().is_ok_and(|ranks| !ranks.is_first());
        let terminal = Terminal::install(cli.quiet || is_follower && !cli.verbose, cli.verbose);
        let outcome = ranks
            .map_err(Into::into)
            .and_then(|ranks| commands::run(cli.command, ranks, &terminal));
        terminal.clear();
        exit_code(outcome.and_then(|text| if is_follower { Ok(()) } else { print(&text) }))
    })
}

fn version() -> String {
    let cuda = match libtorch::cuda_devices() {
        None => "without CUDA".to_owned(),
        Some(1) => "with CUDA, which sees 1 device".to_owned(),
        Some(count) => format!("with CUDA, which sees {count} devices"),
    };
    let mpi = if cfg!(feature = "mpi") { "with" } else { "without" };
    format!(
        "tchpress {}, {mpi} MPI\nlibtorch {}, {cuda}",
        env!("CARGO_PKG_VERSION"),
        libtorch::version()
    )
}

fn exit_code(outcome: Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    match error.downcast_ref() {
        Some(crate::Error::ModelFormat { path, reason, python, .. }) => {
            tracing::error!("{}: {reason}:", path.display());
            writeln!(std::io::stderr(), "\n{python}").unwrap_or_default();
        }
        _ => tracing::error!("{error}"),
    }
    ExitCode::FAILURE
}

fn print(text: &str) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        // A reader such as `head` may leave early.
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(format!("the result cannot be printed: {error}").into())
        }
        _ => Ok(()),
    }
}
