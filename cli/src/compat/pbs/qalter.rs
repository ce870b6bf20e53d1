//! `qalter`

use std::process::ExitCode;

use anyhow::Result;
use peerq_api::JobChange;

use super::{
    job_id::{UNKNOWN_JOB, parse_job},
    resources::duration,
};
use crate::compat::common::{
    Args, Command, JobControl, Stdout, Style, Syntax, is_unknown_job, priority, reject, time_limit,
};

pub const QALTER: Command = Command::new("qalter", "ID...", &SYNTAX, main);

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-h=, -l=, -p="],
    ignored: "-c=, -R=",
    refused: &[(
        "-a=, -A=, -e=, -j=, -k=, -m=, -M=, -N=, -o=, -P=, -r=, -S=, -u=, -W=",
        "it cannot change once the job is submitted; delete the job, and submit it again",
    )],
};

fn main(args: &Args, _: &mut Stdout) -> Result<ExitCode> {
    let mut changes = Vec::new();
    for resource in args.list("-l") {
        match resource.split_once('=') {
            Some(("walltime", time)) => changes.push(JobChange::TimeLimit(time_limit(duration(time)?)?)),
            _ => reject!("-l {resource} cannot change", remedy = "-l walltime=TIME, or submit the job again"),
        }
    }
    changes.extend(args.value("-p").map(priority).transpose()?.map(JobChange::Priority));
    changes.extend(match args.value("-h") {
        Some("n") => Some(JobChange::Release),
        Some(kinds) if !kinds.is_empty() && kinds.chars().all(|kind| "uos".contains(kind)) => Some(JobChange::Hold),
        Some(kinds) => reject!("-h cannot be {kinds:?}", remedy = "u to hold the job, or n to release it"),
        None => None,
    });
    if changes.is_empty() || args.operands.is_empty() {
        reject!("give a change and a job", remedy = "`qalter -l walltime=2:00:00 ID`");
    }
    let ids: Vec<_> = args.operands.iter().map(|word| parse_job(word)).collect::<Result<_, _>>()?;
    let mut control = JobControl::new()?;
    let is_unknown = control.alter(&ids, &changes)?.iter().any(|(_, result)| is_unknown_job(result));
    Ok(control.status(if is_unknown { UNKNOWN_JOB } else { 1 }))
}
