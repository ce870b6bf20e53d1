//! The commands of Slurm, PBS and LSF, which this binary becomes when it is started under their names.
//!
//! Each is a table of options, and a translation to the requests that the native verbs send.

mod header;
mod lsf;
mod pbs;
mod rows;
mod slurm;
mod steering;
mod syntax;
#[cfg(test)]
mod tests;
mod values;

use std::{env, ffi::OsString, path::Path, process::ExitCode};

use anyhow::{Error, Result};
use peerq_model::RELEASE;
use peerq_placement::model::Dialect;

use self::{
    header::{Header, MARKS},
    syntax::Listed,
};
use crate::{
    console::{self, say},
    spec::{JobSpec, Work},
};

const NO_DISPLAY: &str = "X11 is not forwarded; `peerq forward` brings a job's port to this machine";
/// The Slurm whose commands these follow. Clients choose their options by it.
const SLURM_RELEASE: &str = "22.05.8";

pub struct Command {
    pub name: &'static str,
    /// What follows the options.
    operands: &'static str,
    syntax: &'static dyn Listed,
    /// Takes the words after the command's name.
    main: fn(Vec<OsString>) -> Result<ExitCode>,
}

pub const COMMANDS: &[Command] = &[
    slurm::sbatch::COMMAND,
    slurm::srun::COMMAND,
    slurm::salloc::COMMAND,
    slurm::scancel::COMMAND,
    slurm::squeue::COMMAND,
    slurm::sinfo::COMMAND,
    slurm::sacct::COMMAND,
    slurm::scontrol::COMMAND,
    slurm::sacctmgr::COMMAND,
    slurm::sshare::COMMAND,
    pbs::qsub::COMMAND,
    pbs::qstat::COMMAND,
    pbs::steer::QDEL,
    pbs::steer::QHOLD,
    pbs::steer::QRLS,
    pbs::pbsnodes::COMMAND,
    lsf::bsub::COMMAND,
    lsf::bjobs::COMMAND,
    lsf::places::BHOSTS,
    lsf::places::BQUEUES,
    lsf::steer::BSTOP,
    lsf::steer::BRESUME,
    lsf::steer::BKILL,
];

/// `None` if this process does not have the name of one of [`COMMANDS`].
pub fn run_if_named() -> Option<Result<ExitCode>> {
    let mut words = env::args_os();
    let called = words.next()?;
    let command = COMMANDS.iter().find(|command| Path::new(&called).file_name() == Some(command.name.as_ref()))?;
    console::speak_as(command.name);
    let result = command.run(words.collect());
    if let Some(misuse) = result.as_ref().err().and_then(Error::downcast_ref::<slurm::Misuse>) {
        console::remark(format_args!("error: {misuse}"));
        return Some(Ok(slurm::Misuse::STATUS.into()));
    }
    // Slurm's commands fail with "sbatch: error: ...", and scripts look for that.
    Some(if command.is_slurms() { result.map_err(|error| error.context("error")) } else { result })
}

impl Command {
    fn is_slurms(&self) -> bool {
        self.name.starts_with('s')
    }

    fn run(&self, words: Vec<OsString>) -> Result<ExitCode> {
        let listing = || self.syntax.listing();
        let is_free = |option| !listing().iter().flatten().any(|names| names.split(' ').any(|name| name == option));
        match words.first().and_then(|word| word.to_str()) {
            Some(option @ ("--help" | "--usage" | "-h")) if is_free(option) => {
                say(format_args!("Usage: {} [OPTIONS] {}\n\nPeerq answers to this name.", self.name, self.operands))?;
                for (title, names) in ["Options", "Accepted, with no effect", "Refused"].into_iter().zip(listing()) {
                    if !names.is_empty() {
                        say(format_args!("\n{title}:\n  {}", names.join("\n  ")))?;
                    }
                }
            }
            Some(option @ ("--version" | "-V")) if is_free(option) && self.is_slurms() => {
                say(format_args!("slurm {SLURM_RELEASE} (Peerq {RELEASE})"))?
            }
            Some(option @ ("--version" | "-V")) if is_free(option) => say(format_args!("Peerq {RELEASE}"))?,
            _ => return (self.main)(words),
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// What a script's directives ask for, as the command of their own dialect would read them.
pub fn read_directives(work: &Work) -> Result<JobSpec> {
    let headers = MARKS.map(|(dialect, _)| Header::of(dialect, work.text(), &work.source));
    let chosen = headers.iter().find(|it| it.has_directives()).or(headers.iter().find(|it| it.is_present()));
    let mut spec = match chosen.map(|header| (header.dialect, header)) {
        Some((Dialect::Slurm, _)) => {
            let mut sbatch = slurm::sbatch::read(work, None).map_err(Error::msg)?;
            if sbatch.is_test {
                sbatch.spec.notes.refuse("#SBATCH --test-only", "take the line out, and use --dry-run");
            }
            return Ok(sbatch.spec);
        }
        Some((Dialect::Pbs, header)) => pbs::Qsub::read_all(JobSpec::of(Dialect::Pbs), header, None).map(|it| it.spec),
        Some((Dialect::Lsf, header)) => lsf::Bsub::read_all(JobSpec::of(Dialect::Lsf), header, None),
        _ => Ok(JobSpec::default()),
    }
    .map_err(Error::msg)?;
    for header in headers.iter().filter(|header| header.dialect != spec.request.dialect) {
        header.warn(&mut spec.notes);
        header.warn_unread(&mut spec.notes);
    }
    Ok(spec)
}

/// `qsub` and `bsub` read only their own lines, so a script without any may have gone to the wrong command.
fn warn_of_other_headers(own: &Header, work: &Work, spec: &mut JobSpec) {
    for (dialect, _) in MARKS.into_iter().filter(|(dialect, _)| *dialect != own.dialect && !own.has_directives()) {
        Header::of(dialect, work.text(), &work.source).warn_unread(&mut spec.notes);
    }
}
