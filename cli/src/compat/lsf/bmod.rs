//! `bmod`

use std::{io::Write, process::ExitCode};

use anyhow::Result;

use super::{
    bjobs::{FAILURE, parse_jobs},
    bsub::Bsub,
};
use crate::compat::common::{Args, Command, JobControl, OptionsOf, Stdout, Style, Syntax, reject};

pub const BMOD: Command = Command::new("bmod", "ID", &SYNTAX, main);

const SYNTAX: Syntax = Syntax {
    style: Style::SingleDash,
    supported: &["-b=, -bn, -gpu=, -J=, -m=, -M=, -mn, -n=, -P=, -q=, -R=, -sp=, -spn, -w=, -W=, -wn, -Wn, -x, -xn"],
    ignored: "-g=, -gn, -G=, -Gn, -We=, -Wen",
    refused: &[("-e=, -o=, -Z=", "it cannot change once the job is submitted; kill the job, and submit it again")],
};

fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let options = args.each().map(|(name, _, value)| (name, value));
    let changes = Vec::from_iter(options.filter(|(name, _)| SYNTAX.find_supported(name).is_some()));
    if args.each().next().is_none() || args.operands.is_empty() {
        reject!("give a change and a job", remedy = "`bmod -W 2:00 ID`");
    }
    let mut control = JobControl::new()?;
    control.update(&parse_jobs(&args.operands)?, OptionsOf::Lsf, |spec| Ok(Bsub::modify(spec, &changes)?))?;
    let status = control.status(FAILURE);
    if status == ExitCode::SUCCESS && !changes.is_empty() {
        args.operands.iter().try_for_each(|id| writeln!(out, "Parameters of job <{id}> are being changed"))?;
    }
    Ok(status)
}
