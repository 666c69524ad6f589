//! The `tchpress` command. It uses only the library's public interface.

mod cli;

fn main() -> std::process::ExitCode {
    cli::main()
}
