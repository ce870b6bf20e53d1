//! `peerq`: the node, its supervisor and every client command, in one binary.
//!
//! Imports run one way: `commands`, `compat`, `session`, `client`, and then `spec` and `output`.

mod client;
mod commands;
mod compat;
mod output;
mod session;
mod spec;

use std::process::ExitCode;

fn main() -> ExitCode {
    match compat::run_if_named().or_else(commands::run_if_remote_shell).unwrap_or_else(commands::run) {
        Ok(status) => status,
        Err(error) if output::is_closed_pipe(&error) => output::CLOSED_PIPE.into(),
        Err(error) => {
            output::print_error(&error);
            ExitCode::FAILURE
        }
    }
}
