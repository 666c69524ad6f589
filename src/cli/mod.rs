//! Flags, progress bars and exit codes.

mod commands;
mod flags;
mod paths;
mod terminal;

use clap::Parser;
use flags::Cli;
use std::io::Write;
use std::process::ExitCode;
use terminal::Terminal;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let terminal = Terminal::install(cli.quiet, cli.verbose);
    let outcome = commands::run(cli.command, &terminal);
    terminal.clear();
    match outcome.and_then(|text| print(&text)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            match error.downcast_ref() {
                Some(tchpress::Error::ModelFormat { path, reason, python, .. }) => {
                    tracing::error!("{}: {reason}:", path.display());
                    writeln!(std::io::stderr(), "\n{python}").unwrap_or_default();
                }
                _ => tracing::error!("{error}"),
            }
            ExitCode::FAILURE
        }
    }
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
