//! `bpeek`, which is `peerq logs` under LSF's headings.

use std::process::ExitCode;

use anyhow::Result;

use super::bjobs::{FAILURE, admits, parse_jobs};
use crate::{
    client::Daemon,
    compat::common::{Args, Command, Stdout, Style, Syntax, own_command, reject, rows_of, unfinished_rows},
    output::{exit_code, remark, say},
    spec::JobRef,
};

pub const BPEEK: Command = Command::new("bpeek", "[ID]", &SYNTAX, main);

const SYNTAX: Syntax =
    Syntax { style: Style::SingleDash, supported: &["-f, -J=, -m=, -q="], ignored: "", refused: &[] };

/// Without an id, it takes the latest of the user's running jobs that fits the filters.
fn main(args: &Args, _: &mut Stdout) -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    let row = match parse_jobs(&args.operands)?[..] {
        [] => unfinished_rows(&daemon)?.into_iter().rfind(|row| row.is_live() && admits(args, row)),
        [id] => rows_of(&daemon, id)?.into_iter().next(),
        _ => reject!("only one job's output can be shown", remedy = "one id"),
    };
    let Some(row) = row.and_then(|row| row.each().next()) else {
        remark("No matching job found");
        return Ok(FAILURE.into());
    };
    if row.job.attempt == 0 {
        remark(format_args!("Job <{}> : Not yet started", row.job.id));
        return Ok(FAILURE.into());
    }
    let (id, follows) = (JobRef(row.number(), row.task()).to_string(), args.has("-f"));
    let streams = [("stdout", follows.then_some("--follow")), ("stderr", Some("--errors"))];
    for (stream, option) in streams.into_iter().take(if row.job.error.is_some() { 2 } else { 1 }) {
        say(format_args!("<< output from {stream} >>"))?;
        let status = own_command("peerq")?.arg("logs").args(option).arg(&id).status()?;
        if !status.success() {
            return Ok(exit_code(status.code().unwrap_or(1)));
        }
    }
    Ok(ExitCode::SUCCESS)
}
