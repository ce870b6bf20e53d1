//! `qalter`

use std::process::ExitCode;

use anyhow::Result;
use peerq_api::JobChange;

use super::{
    job_id::{UNKNOWN_JOB, parse_job},
    qsub::Qsub,
};
use crate::compat::common::{
    Action, Args, Command, JobControl, OptionsOf, Stdout, Style, Syntax, is_unknown_job, reject,
};

pub const QALTER: Command = Command::new("qalter", "ID...", &SYNTAX, main);

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-a=, -A=, -h=, -l=, -N=, -p=, -W="],
    ignored: "-c=, -R=",
    refused: &[(
        "-e=, -j=, -k=, -m=, -M=, -o=, -P=, -r=, -S=, -u=",
        "it cannot change once the job is submitted; delete the job, and submit it again",
    )],
};

fn main(args: &Args, _: &mut Stdout) -> Result<ExitCode> {
    let options = args.each().map(|(name, _, value)| (name, value));
    let options = Vec::from_iter(options.filter(|(name, _)| !["-c", "-h", "-R"].contains(name)));
    let hold = match args.value("-h") {
        Some("n") => Some(JobChange::Release),
        Some(kinds) if !kinds.is_empty() && kinds.chars().all(|kind| "uos".contains(kind)) => Some(JobChange::Hold),
        Some(kinds) => reject!("-h cannot be {kinds:?}", remedy = "u to hold the job, or n to release it"),
        None => None,
    };
    if (options.is_empty() && hold.is_none()) || args.operands.is_empty() {
        reject!("give a change and a job", remedy = "`qalter -l walltime=2:00:00 ID`");
    }
    let ids: Vec<_> = args.operands.iter().map(|word| parse_job(word)).collect::<Result<_, _>>()?;
    let mut control = JobControl::new()?;
    let mut is_unknown =
        !options.is_empty() && control.update(&ids, OptionsOf::Pbs, |spec| Ok(Qsub::alter(spec, &options)?))?;
    // A job is not released to run as it was, if it could not be changed.
    if let Some(change) = hold.filter(|_| control.status(1) == ExitCode::SUCCESS) {
        for (&id, result) in ids.iter().zip(control.apply(&ids, Action::Change(change))?) {
            control.report(id, &result, false);
            is_unknown |= is_unknown_job(&result);
        }
    }
    Ok(control.status(if is_unknown { UNKNOWN_JOB } else { 1 }))
}
