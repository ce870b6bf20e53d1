//! `bmod`

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use peerq_api::JobChange;

use super::{
    bjobs::{FAILURE, parse_jobs},
    bsub::duration,
};
use crate::compat::common::{Args, Command, JobControl, Stdout, Style, Syntax, priority, reject, time_limit};

pub const BMOD: Command = Command::new("bmod", "ID", &SYNTAX, main);

const SYNTAX: Syntax = Syntax {
    style: Style::SingleDash,
    supported: &["-sp=, -spn, -W=, -Wn"],
    ignored: "-g=, -gn, -G=, -Gn, -We=, -Wen",
    refused: &[(
        "-b=, -bn, -e=, -gpu=, -J=, -m=, -M=, -n=, -o=, -P=, -q=, -R=, -w=, -wn, -x, -Z=",
        "it cannot change once the job is submitted; kill the job, and submit it again",
    )],
};

fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let mut changes = Vec::new();
    for (name, _, value) in args.each() {
        changes.push(match name {
            "-sp" => JobChange::Priority(priority(value)?),
            "-spn" => JobChange::Priority(0),
            "-W" => JobChange::TimeLimit(time_limit(duration(value)?)?),
            "-Wn" => JobChange::TimeLimit(None),
            _ => continue,
        });
    }
    if args.each().next().is_none() || args.operands.is_empty() {
        reject!("give a change and a job", remedy = "`bmod -W 2:00 ID`");
    }
    let mut control = JobControl::new()?;
    control.alter(&parse_jobs(&args.operands)?, &changes)?;
    let status = control.status(FAILURE);
    if status == ExitCode::SUCCESS && !changes.is_empty() {
        args.operands.iter().try_for_each(|id| writeln!(out, "Parameters of job <{id}> are being changed"))?;
    }
    Ok(status)
}
