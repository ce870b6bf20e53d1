//! Data goes to stdout and remarks to stderr. Neither may panic when its reader has gone, as `println!` does.

use std::{
    fmt::Display,
    io::{self, BufWriter, IsTerminal, Write},
    process::ExitCode,
    sync::OnceLock,
};

use anyhow::Result;
use clap::Args;
use itertools::Itertools;
use nix::libc::SIGPIPE;
use peerq_api::{JobResult, JobView, text::printable};
use peerq_model::{JobNumber, JobState};
use serde::Serialize;

/// What a shell reports for a command whose reader has gone.
pub const CLOSED_PIPE: u8 = 141;

static PROGRAM_NAME: OnceLock<&str> = OnceLock::new();

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `data` as JSON, or as `render` puts it for people.
    pub fn print<T: Serialize + ?Sized, D: Display>(self, data: &T, render: impl FnOnce(&T) -> D) -> Result<ExitCode> {
        let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
        if self.json {
            serde_json::to_writer(&mut out, data).map_err(io::Error::from)?;
            out.write_all(b"\n")?;
        } else {
            write!(out, "{}", render(data))?;
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

pub fn say(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

/// Prints a user's file exactly, except that a terminal gets none of its control characters but newlines and tabs.
pub fn print_bytes(bytes: &[u8]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if out.is_terminal() {
        let safe = |line: &str| line.split('\t').map(printable).join("\t");
        out.write_all(String::from_utf8_lossy(bytes).split('\n').map(safe).join("\n").as_bytes())?;
    } else {
        out.write_all(bytes)?;
    }
    out.flush()
}

/// Remarks begin with this name from now on, and not with `peerq`.
pub fn set_program_name(name: &'static str) {
    PROGRAM_NAME.get_or_init(|| name);
}

/// A remark may quote other people's text, so it is made safe for the terminal.
pub fn remark(text: impl Display) {
    let text = text.to_string();
    let lines: Vec<_> = text.lines().map(printable).collect();
    let program = PROGRAM_NAME.get().unwrap_or(&"peerq");
    drop(io::stderr().write_all(format!("{program}: {}\n", lines.join("\n")).as_bytes()));
}

/// Prints its context and cause on one line, and its remedy on the next.
pub fn print_error(error: &anyhow::Error) {
    remark(format_args!("{error:#}"));
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

pub fn success_if(has_succeeded: bool) -> ExitCode {
    if has_succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub fn exit_code(code: i32) -> ExitCode {
    u8::try_from(code).unwrap_or(u8::MAX).into()
}

/// The command's own status, but never success for a job that Peerq had to end.
pub fn report_end(job: &JobView) -> ExitCode {
    let is_own_exit =
        job.state == JobState::Failed && job.exit_code.is_some_and(|code| code < 128 || code == 128 + SIGPIPE);
    if let Some(reason) = job.reason.as_ref().filter(|_| !is_own_exit) {
        remark(format_args!("job {} ended as {}: {reason}", job.id, job.state));
    }
    match job.state {
        JobState::Completed => ExitCode::SUCCESS,
        _ => exit_code(job.exit_code.filter(|code| *code != 0).unwrap_or(1)),
    }
}

/// Prints what came of a change to one job, and returns whether the change was made.
pub fn report_change(job: JobNumber, result: &JobResult, is_cancel: bool) -> bool {
    match result {
        JobResult::Done => {}
        JobResult::Recorded if is_cancel => {
            remark(format_args!("the cancel of job {job} is recorded, and has yet to take effect"));
        }
        JobResult::Recorded => remark(format_args!("the change to job {job} is recorded, and has yet to take effect")),
        JobResult::Suspended(reason) => remark(format_args!("job {job} is suspended: {reason}")),
        JobResult::Ended(state) => remark(format_args!("job {job} has already ended, as {state}")),
        JobResult::Refused(error) => remark(error),
    }
    matches!(result, JobResult::Done | JobResult::Recorded | JobResult::Suspended(_))
}
