//! `salloc`

use std::{
    env,
    ffi::OsString,
    os::unix::process::ExitStatusExt,
    process::{self, ExitCode},
    sync::mpsc,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Error, Result, bail};
use nix::{
    libc,
    sys::signal::{SigSet, Signal},
};
use peerq_api::{Reply, Request, Within};
use peerq_placement::model::{Dialect, JobNumber, JobState};

use super::{
    Misuse,
    allocating::{self, FOR_JOB},
};
use crate::{
    allocation::Allocation,
    console::remark,
    dialects::{
        Command,
        syntax::{Given, Style, Syntax},
    },
    home::unexpected,
    job_options::parse_signal,
    spec::{JobSpec, Work},
    steps::{Job, spawn},
    verbs::submit,
};

pub const COMMAND: Command = Command { name: "salloc", operands: "[COMMAND [ARGS]...]", syntax: &SYNTAX, main };

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    works: &[FOR_JOB, "-D --chdir=, -I --immediate?, -K --kill-command?, --no-shell, -Q --quiet"],
    idle: "--acctg-freq=, --bell, --no-bell, --cluster-constraint=, -M --cluster --clusters=, --contiguous, \
           --cores-per-socket=, --delay-boot=, -m --distribution=, -B --extra-node-info=, --get-user-env?, \
           --gpu-bind=, --gres-flags=, --hint=, --mail-type=, --mail-user=, --mcs-label=, --mem-bind=, --network=, \
           --ntasks-per-core=, --ntasks-per-socket=, -s --oversubscribe, --prefer=, --profile=, --sockets-per-node=, \
           --spread-job, --switches=, --threads-per-core=, --time-min=, --use-min-nodes, -v --verbose, \
           --wait-all-nodes=, --wckey=",
    refused: super::refusals::BY_SALLOC,
};

/// These describe a batch script's own process.
const NOT_FOR_SHELL: [&str; 5] = ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS", "PEERQ_CLAIM"];
const LOOK_PAUSE: Duration = Duration::from_millis(100);

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let (given, words) = SYNTAX.read_before_command(words).map_err(Misuse::of)?;
    let mut job = allocating::read_job(&given, allocating::variables("SALLOC"))?;
    job.finish();
    let (mut spec, is_shell) = (job.spec, words.is_empty());
    let tell = |news: &str, number: JobNumber| (!given.has("--quiet")).then(|| remark(format_args!("{news} {number}")));
    if let Some(dir) = given.value("--chdir") {
        env::set_current_dir(dir).with_context(|| format!("cannot enter the folder {dir}"))?;
    }
    if given.has("--no-shell") {
        tell("Granted job allocation", hold_alone(spec, &given)?);
        return Ok(ExitCode::SUCCESS);
    }
    let name = if is_shell { "interactive".into() } else { allocating::name_of(&words)? };
    let words = if is_shell { Work::shell().words } else { words };
    let default_signal = if is_shell { libc::SIGHUP } else { libc::SIGTERM };
    let named = |name: &str| if name.is_empty() { Ok(default_signal) } else { parse_signal(name).map_err(Error::msg) };
    let signal = given.value("--kill-command").map(named).transpose()?;

    let (told, limit) = (std::mem::take(&mut spec.export.set), allocating::seconds(&given, "--immediate", "1")?);
    let (tell_ended, news) = mpsc::channel();
    let on_end = tell_ended.clone();
    let submission = spec.submission(Work::nothing(name))?;
    let allocation = Allocation::obtain(submission, limit, !given.has("--quiet"), move || drop(on_end.send(None)))?;
    let number = allocation.number;
    tell("Granted job allocation", number);

    let job = Job::find(Within::Job(number, None), Some(Dialect::Slurm))?;
    let environment = job.with_variables(env::vars_os().chain(told.into_iter().map(|(name, it)| (name.into(), it))));
    let mut command = process::Command::new(&words[0]);
    command.args(&words[1..]).env_clear().envs(environment);
    NOT_FOR_SHELL.into_iter().for_each(|name| _ = command.env_remove(name));
    let mut child = command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
    // The terminal's keys are meant for the command, which decides whether they end it.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTTOU]).thread_block()?;
    let pid = child.id() as i32;
    spawn(move || drop(tell_ended.send(Some(child.wait()))))?;
    let status = loop {
        match news.recv()? {
            Some(status) => break status?,
            None => remark(format_args!("Job allocation {number} has been revoked.")),
        }
        if let Some(signal) = signal {
            // SAFETY: this takes no pointer.
            unsafe { libc::kill(pid, signal) };
        }
    };
    tell("Relinquishing job allocation", number);
    allocation.release(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
}

/// The job stays until it is cancelled, or its time is up.
fn hold_alone(mut spec: JobSpec, given: &Given) -> Result<JobNumber> {
    spec.request.no_requeue = true;
    let limit = allocating::seconds(given, "--immediate", "1")?;
    let (sent, began) = (submit::send(spec.submission(Work::nothing("no-shell".into()))?)?, Instant::now());
    loop {
        let Reply::Job(job) = sent.home.persist(|| sent.home.ask(&Request::Show(sent.number)))? else {
            return unexpected();
        };
        if job.state.is_final() {
            bail!("job {} ended as {} before it was granted: {}", job.id, job.state, job.reason.unwrap_or_default());
        } else if job.state == JobState::Running
            && sent.home.ask(&Request::StepContext(Within::Job(sent.number, None), None)).is_ok()
        {
            return Ok(sent.number);
        } else if job.state == JobState::Pending && limit.is_some_and(|limit| began.elapsed() >= limit) {
            return Allocation::give_up(&sent.home, sent.number);
        }
        sleep(LOOK_PAUSE);
    }
}
