//! The commands of Slurm, PBS and LSF, which this binary becomes when it is started under their names.
//!
//! Each is a table of options, and a translation to the requests that Peerq's own commands send.

mod common;
mod lsf;
mod pbs;
mod slurm;
#[cfg(test)]
mod tests;

use std::{env, path::Path, process::ExitCode};

use anyhow::Result;
use peerq_model::Dialect;

use self::{
    common::{Command, Header, PREFIXES},
    lsf::{bjobs, bsub, cluster_status},
    pbs::{pbsnodes, qstat, qsub},
    slurm::{
        sacct, sacctmgr, salloc, sbatch, scancel, scontrol, seff, sinfo, sprio, squeue, sreport, srun, sshare, sstat,
    },
};
pub use self::{
    common::{JobRow, expand_arrays, with_attempts},
    slurm::import,
};
use crate::{
    output::{is_closed_pipe, remark, set_program_name},
    spec::{JobSpec, Program},
};

pub const COMMANDS: &[Command] = &[
    Command::raw("sbatch", "[SCRIPT [ARGS]...]", || sbatch::SYNTAX.names(), sbatch::main),
    Command::raw("srun", "COMMAND [ARGS]...", || srun::SYNTAX.names(), srun::main),
    Command::raw("salloc", "[COMMAND [ARGS]...]", || salloc::SYNTAX.names(), salloc::main),
    Command::new("scancel", "[ID[_INDEX]]...", &scancel::SYNTAX, scancel::main),
    Command::new("squeue", "", &squeue::SYNTAX, squeue::main),
    Command::new("sinfo", "", &sinfo::SYNTAX, sinfo::main),
    Command::new("sacct", "", &sacct::SYNTAX, sacct::main),
    Command::new("scontrol", scontrol::VERBS, &scontrol::SYNTAX, scontrol::main),
    Command::new("sacctmgr", sacctmgr::OPERANDS, &sacctmgr::SYNTAX, sacctmgr::main),
    Command::new("sshare", "", &sshare::SYNTAX, sshare::main),
    Command::new("sstat", "", &sstat::SYNTAX, sstat::main),
    Command::new("seff", "ID[_INDEX]", &seff::SYNTAX, seff::main),
    Command::new("sprio", "", &sprio::SYNTAX, sprio::main),
    Command::new("sreport", sreport::OPERANDS, &sreport::SYNTAX, sreport::main),
    Command::raw("qsub", "[SCRIPT | -- COMMAND...]", || qsub::SYNTAX.names(), qsub::main),
    Command::new("qstat", "[ID... | QUEUE...]", &qstat::SYNTAX, qstat::main),
    pbs::control::QDEL,
    pbs::control::QHOLD,
    pbs::control::QRLS,
    pbs::control::QSIG,
    pbs::control::QRERUN,
    pbs::qalter::QALTER,
    pbs::qselect::QSELECT,
    pbs::pbsdsh::PBSDSH,
    pbs::pbsdsh::PBS_TMRSH,
    Command::new("pbsnodes", "[NODE]...", &pbsnodes::SYNTAX, pbsnodes::main),
    Command::raw("bsub", "[COMMAND... | SCRIPT | < SCRIPT]", || bsub::SYNTAX.names(), bsub::main),
    Command::new("bjobs", "[ID]...", &bjobs::SYNTAX, bjobs::main),
    Command::new("bhosts", "[HOST]...", &cluster_status::BHOSTS_SYNTAX, cluster_status::hosts),
    Command::new("bqueues", "[QUEUE]...", &cluster_status::BQUEUES_SYNTAX, cluster_status::queues),
    lsf::control::BSTOP,
    lsf::control::BRESUME,
    lsf::control::BKILL,
    lsf::control::BREQUEUE,
    lsf::bmod::BMOD,
    lsf::bpeek::BPEEK,
    lsf::bwait::BWAIT,
    lsf::blaunch::BLAUNCH,
];

/// `None` if this process does not have the name of one of [`COMMANDS`].
pub fn run_if_named() -> Option<Result<ExitCode>> {
    let mut words = env::args_os();
    let name = words.next()?;
    let command = COMMANDS.iter().find(|command| Path::new(&name).file_name() == Some(command.name.as_ref()))?;
    set_program_name(command.name);
    let result = command.run(words.collect());
    if let Some(usage_error) = result.as_ref().err().and_then(anyhow::Error::downcast_ref::<sbatch::UsageError>) {
        remark(format_args!("error: {usage_error}"));
        return Some(Ok(ExitCode::from(255)));
    }
    let options = match command.name {
        "sbatch" | "srun" | "salloc" => Some(common::OptionsOf::Slurm),
        "qsub" => Some(common::OptionsOf::Pbs),
        "bsub" => Some(common::OptionsOf::Lsf),
        _ => None,
    };
    let result = result.map_err(|error| match options.filter(|_| !is_closed_pipe(&error)) {
        Some(options) => anyhow::Error::msg(common::advice::reword(&format!("{error:#}"), options)),
        None => error,
    });
    // Slurm's commands fail with "sbatch: error: ...", and scripts look for that.
    Some(if command.is_slurm() { result.map_err(|error| error.context("error")) } else { result })
}

/// What a script's directives ask for, as the command of their own dialect would read them.
pub fn read_directives(program: &Program) -> peerq_model::Result<JobSpec> {
    let headers = PREFIXES.map(|(dialect, _)| Header::of(dialect, program.text(), &program.source));
    let chosen = headers.iter().find(|it| it.has_directives()).or(headers.iter().find(|it| it.is_present()));
    let mut spec = match chosen.map(|header| (header.dialect, header)) {
        Some((Dialect::Slurm, _)) => {
            let mut sbatch = sbatch::read(program, None)?;
            if sbatch.is_test {
                sbatch.spec.diagnostics.refuse("#SBATCH --test-only", "take the line out, and use --dry-run");
            }
            return Ok(sbatch.spec);
        }
        Some((Dialect::Pbs, header)) => qsub::Qsub::read_all(JobSpec::of(Dialect::Pbs), header, None)?.spec,
        Some((Dialect::Lsf, header)) => bsub::Bsub::read_all(JobSpec::of(Dialect::Lsf), header, None)?,
        _ => JobSpec::default(),
    };
    for header in headers.iter().filter(|header| header.dialect != spec.request.dialect) {
        header.warn(&mut spec.diagnostics);
        header.warn_unread(&mut spec.diagnostics);
    }
    Ok(spec)
}
