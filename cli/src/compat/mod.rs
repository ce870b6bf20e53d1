//! The commands of Slurm, PBS and LSF, which this binary becomes when it is started under their names.
//!
//! Each is a table of options, and a translation to the requests that Peerq's own commands send.

mod common;
mod directives;
mod lsf;
mod pbs;
mod slurm;
#[cfg(test)]
mod tests;

use std::{env, path::Path, process::ExitCode};

use anyhow::Result;

use self::{common::Command, slurm::UsageError};
pub use self::{directives::read_directives, slurm::import};
use crate::output::{remark, set_program_name};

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
    pbs::control::QDEL,
    pbs::control::QHOLD,
    pbs::control::QRLS,
    pbs::pbsnodes::COMMAND,
    lsf::bsub::COMMAND,
    lsf::bjobs::COMMAND,
    lsf::cluster_status::BHOSTS,
    lsf::cluster_status::BQUEUES,
    lsf::control::BSTOP,
    lsf::control::BRESUME,
    lsf::control::BKILL,
];

/// `None` if this process does not have the name of one of [`COMMANDS`].
pub fn run_if_named() -> Option<Result<ExitCode>> {
    let mut words = env::args_os();
    let name = words.next()?;
    let command = COMMANDS.iter().find(|command| Path::new(&name).file_name() == Some(command.name.as_ref()))?;
    set_program_name(command.name);
    let result = command.run(words.collect());
    if let Some(usage_error) = result.as_ref().err().and_then(anyhow::Error::downcast_ref::<UsageError>) {
        remark(format_args!("error: {usage_error}"));
        return Some(Ok(UsageError::STATUS.into()));
    }
    // Slurm's commands fail with "sbatch: error: ...", and scripts look for that.
    Some(if command.is_slurm() { result.map_err(|error| error.context("error")) } else { result })
}
