//! `peerq run` and `peerq attach`

use std::{ffi::OsString, process::ExitCode, time::Duration};

use anyhow::{Result, bail};
use clap::Args;
use peerq_api::{Reply, Request, units::parse_duration};
use peerq_placement::model::JobNumber;
use peerq_supervisor::Session;

use super::submit::SubmittedJob;
use crate::{
    attached::{Attached, terminal_size},
    console::remark,
    home::{Daemon, unexpected},
    ids::parse_id,
    job_options::JobOptions,
    spec::{JobSpec, Program},
};

#[derive(Args)]
#[command(override_usage = "peerq run [OPTIONS] -- COMMAND...")]
pub struct Run {
    #[command(flatten)]
    options: JobOptions,
    /// If this client goes away, hold the job that long for `peerq attach`. Enter, ~ and . leave it on purpose
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    keep: Option<Duration>,
    /// Give the job pipes, even where this is a terminal
    #[arg(long)]
    no_terminal: bool,
    /// The command and its arguments
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    words: Vec<OsString>,
}

#[derive(Args)]
pub struct Attach {
    /// A job of `peerq run --keep`
    #[arg(value_parser = parse_id)]
    id: JobNumber,
}

impl Run {
    pub fn run(self) -> Result<ExitCode> {
        let mut spec = self.options.apply(JobSpec::default())?;
        (spec.request.keep, spec.request.terminal) = (self.keep, terminal_size().filter(|_| !self.no_terminal));
        spec.attach(Program::command(self.words)?, |_| Ok(()), |_, _| {})
    }
}

impl Attach {
    pub fn run(self) -> Result<ExitCode> {
        let (daemon, number) = (Daemon::find()?, self.id);
        let Reply::Job(job) = daemon.ask(&Request::Show(number))? else { return unexpected() };
        let Some(keep) = job.keep_s.map(Duration::from_secs) else {
            bail!(
                "job {number} was not run with --keep\ntry: `peerq exec {number} -- bash`, or `peerq logs -f {number}`"
            );
        };
        if job.state.is_final() {
            bail!("job {number} has already ended, as {}\ntry: `peerq why {number}`", job.state);
        }
        let sent = SubmittedJob { client: daemon.send(&Request::Wait(number))?, daemon, number, is_confirmed: true };
        let mut attached = Attached::new(sent, Session::new()?, job.has_terminal, Some(keep));
        attached.has_started = true;
        attached.run(|node| remark(format_args!("attached to job {number} on {node}; Enter, ~ and . leave it running")))
    }
}
