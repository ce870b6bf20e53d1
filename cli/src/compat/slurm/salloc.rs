//! `salloc`

use std::{
    env,
    ffi::OsString,
    os::unix::process::ExitStatusExt,
    process::{self, ExitCode},
    sync::mpsc,
};

use anyhow::{Context, Result};
use nix::{
    libc,
    sys::signal::{SigSet, Signal},
};
use peerq_api::AttemptRef;
use peerq_model::{Dialect, JobNumber};

use super::{
    allocation::{self, JOB_OPTIONS},
    refused_options,
    sbatch::UsageError,
};
use crate::{
    compat::common::{Style, Syntax},
    output::remark,
    session::{
        Allocation,
        steps::{RunningJob, spawn},
    },
    spec::{Program, parse_signal},
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &[JOB_OPTIONS, "-D --chdir=, -I --immediate?, -K --kill-command?, --no-shell, -Q --quiet"],
    ignored: "--acctg-freq=, --bell, --no-bell, --cluster-constraint=, -M --cluster --clusters=, --contiguous, \
        --cores-per-socket=, --delay-boot=, -B --extra-node-info=, --get-user-env?, \
        --gpu-bind=, --gres-flags=, --hint=, --mail-type=, --mail-user=, --mcs-label=, --mem-bind=, --network=, \
        --ntasks-per-core=, --ntasks-per-socket=, -s --oversubscribe, --prefer=, --profile=, --sockets-per-node=, \
        --spread-job, --switches=, --threads-per-core=, --time-min=, --use-min-nodes, -v --verbose, \
        --wait-all-nodes=, --wckey=",
    refused: refused_options::BY_SALLOC,
};

/// These describe a batch script's own process.
const NOT_FOR_SHELL: [&str; 5] = ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "PEERQ_CLAIM"];

pub fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let (args, words) = SYNTAX.read_before_command(words).map_err(UsageError)?;
    let mut job = allocation::read_job(&args, allocation::variables("SALLOC"))?;
    job.finish();
    let (mut spec, is_shell) = (job.spec, words.is_empty());
    let announce = |text: &str, job: JobNumber| (!args.has("--quiet")).then(|| remark(format_args!("{text} {job}")));
    if let Some(dir) = args.value("--chdir") {
        env::set_current_dir(dir).with_context(|| format!("cannot enter the folder {dir}"))?;
    }
    let limit = allocation::seconds(&args, "--immediate", "1")?;
    if args.has("--no-shell") {
        announce("Granted job allocation", Allocation::acquire_detached(spec, "no-shell".into(), limit)?);
        return Ok(ExitCode::SUCCESS);
    }
    let name = if is_shell { "interactive".into() } else { allocation::name_of(&words)? };
    let words = if is_shell { Program::shell().words } else { words };
    let default_signal = if is_shell { libc::SIGHUP } else { libc::SIGTERM };
    let named = |name: &str| if name.is_empty() { Ok(default_signal) } else { parse_signal(name) };
    let signal = args.value("--kill-command").map(named).transpose()?;

    let variables = std::mem::take(&mut spec.export.set).into_iter().map(|(name, value)| (name.into(), value));
    let (sender, events) = mpsc::channel();
    let on_end = sender.clone();
    let allocation = Allocation::acquire(spec, name, limit, !args.has("--quiet"), move || drop(on_end.send(None)))?;
    let number = allocation.number;
    announce("Granted job allocation", number);

    let job = RunningJob::find(AttemptRef::Job(number, None), Some(Dialect::Slurm))?;
    let environment = job.with_variables(env::vars_os().chain(variables));
    let mut command = process::Command::new(&words[0]);
    command.args(&words[1..]).env_clear().envs(environment);
    NOT_FOR_SHELL.into_iter().for_each(|name| _ = command.env_remove(name));
    let mut child = command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
    // The terminal's keys are meant for the command, which decides whether they end it.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTTOU]).thread_block()?;
    let pid = child.id() as i32;
    spawn(move || drop(sender.send(Some(child.wait()))))?;
    let status = loop {
        match events.recv()? {
            Some(status) => break status?,
            None => remark(format_args!("Job allocation {number} has been revoked.")),
        }
        if let Some(signal) = signal {
            // SAFETY: this takes no pointer.
            unsafe { libc::kill(pid, signal) };
        }
    };
    announce("Relinquishing job allocation", number);
    allocation.release(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
}
