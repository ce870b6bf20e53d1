//! The options of `submit`, `run` and `rerun`, which override a script's directives, or what an earlier job asked for.

mod resources;
mod scheduling;

use std::{ffi::OsString, os::unix::ffi::OsStringExt, path::PathBuf, time::Duration};

use anyhow::Result;
use clap::{Args, ValueEnum};
use peerq_api::units::{parse_array, parse_duration, parse_time_limit};
use peerq_model::{Array, OnLost, Warning, limits};

pub use self::{
    resources::{Resources, cpu_count},
    scheduling::Scheduling,
};
use super::report::Advice;
use crate::spec::{JobSpec, parse_grace, parse_warning};

#[derive(Args)]
pub struct JobOptions {
    /// The job's name [default: the script's or command's]
    #[arg(long, short = 'J', alias = "job-name", allow_hyphen_values = true)]
    name: Option<String>,
    #[command(flatten)]
    resources: Resources,
    /// Time limit, such as 90s, 10m, 2h or 1-12:00:00 [default: none]
    #[arg(long, short = 't', value_parser = parse_time_limit, allow_hyphen_values = true)]
    time: Option<Duration>,
    /// Output file; %j is the id, %a the array index, %x the name [default for submit: slurm-%j.out]
    #[arg(long, short = 'o', value_name = "PATH")]
    output: Option<OsString>,
    /// A file for stderr alone, named as for --output [default: with the output]
    #[arg(long, short = 'e', value_name = "PATH")]
    error: Option<OsString>,
    /// A file for stdin, named as for --output
    #[arg(long, value_name = "PATH")]
    input: Option<OsString>,
    /// Append to the output and error files, instead of emptying them
    #[arg(long)]
    append: bool,
    /// Send this file or folder with the job, except what .gitignore lists; `peerq fetch` brings the results back
    #[arg(long, value_name = "PATH")]
    send: Vec<PathBuf>,
    /// A note that `peerq show` prints
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    comment: Option<String>,
    /// Run once for each index, at most N at a time: 1-100, 1-100%8, 0-90:10 or 1,5,9
    #[arg(long, short = 'a', value_name = "RANGE[%N]", value_parser = parse_array, allow_hyphen_values = true)]
    array: Option<Array>,
    /// How long the job's node may be unreachable before the job counts as lost [default: 30s to 5m, by its time limit]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    lease: Option<Duration>,
    /// What happens when the job's node cannot be reached [default: retry]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    on_lost: Option<LostMode>,
    /// Never freeze the job, and never run it again
    #[arg(long)]
    no_requeue: bool,
    /// Send a signal before the time limit or a preemption, such as USR1@120 (seconds); all:USR1@120 for every process
    #[arg(long, value_name = "SIGNAL[@TIME]", value_parser = parse_warning)]
    signal: Option<Warning>,
    /// The time between TERM and KILL, if it is to be shorter than the cluster's [default: 30s, unless an admin has set it]
    #[arg(long, value_name = "TIME", value_parser = parse_grace, allow_hyphen_values = true)]
    grace: Option<Duration>,
    /// When its time is up, queue it again under the same id
    #[arg(long)]
    requeue: bool,
    /// Run a task that exits with an error or dies of a signal again, up to N times [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true,
          value_parser = clap::value_parser!(u32).range(0..=i64::from(limits::RETRIES)))]
    retries: Option<u32>,
    #[command(flatten)]
    advice: Advice,
    #[command(flatten)]
    scheduling: Scheduling,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LostMode {
    /// Freeze it there, then run it elsewhere
    Retry,
    /// Let it run, and wait for its node
    Wait,
    /// Let it run, and start it elsewhere too
    Race,
}

impl From<LostMode> for OnLost {
    fn from(mode: LostMode) -> Self {
        match mode {
            LostMode::Retry => Self::Retry,
            LostMode::Wait => Self::Wait,
            LostMode::Race => Self::Race,
        }
    }
}

impl JobOptions {
    /// Changes only what was given.
    pub fn apply(self, mut spec: JobSpec) -> Result<JobSpec> {
        self.advice.apply(&mut spec)?;
        self.resources.apply(&mut spec)?;
        let class = spec.class();
        class.time_limit = self.time.or(class.time_limit.take());

        let (request, path) = (&mut spec.request, |path: OsString| path.into_vec().into());
        spec.name = self.name.or(spec.name.take());
        request.output = self.output.map(path).or(request.output.take());
        request.error = self.error.map(path).or(request.error.take());
        request.input = self.input.map(path).or(request.input.take());
        request.comment = self.comment.or(request.comment.take());
        request.array = self.array.or(request.array.take());
        request.warning = self.signal.or(request.warning.take());
        request.grace = self.grace.or(request.grace);
        request.append_output |= self.append;
        request.append_error |= self.append;
        request.lease = self.lease.or(request.lease);
        request.on_lost = self.on_lost.map(Into::into).or(request.on_lost);
        // An option replaces what was said earlier and would contradict it.
        let may_run_again = self.requeue || self.retries.is_some_and(|retries| retries > 0);
        request.no_requeue = self.no_requeue || (request.no_requeue && !may_run_again);
        request.requeue = self.requeue || (request.requeue && !self.no_requeue);
        request.retries = self.retries.unwrap_or(if self.no_requeue { 0 } else { request.retries });
        spec.send_paths = self.send;
        self.scheduling.apply(&mut spec);
        Ok(spec)
    }
}
