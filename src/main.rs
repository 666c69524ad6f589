//! The `tchpress` command.

fn main() -> std::process::ExitCode {
    tchpress::run_command_line()
}
