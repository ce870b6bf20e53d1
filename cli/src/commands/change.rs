//! The commands that act on jobs: `cancel`, `signal`, `hold`, `release`, `suspend`, `resume`, `requeue` and `update`.

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{ArgGroup, Args};
use peerq_api::{JobChange, JobResult, units::parse_time_limit};
use peerq_model::{Error, JobNumber, JobState, Reach};

use super::job_options::priority;
use crate::{
    client::Daemon,
    output::{remark, report_change, success_if},
    spec::{JobRef, parse_id, parse_job_ref, parse_signal},
};

#[derive(Args)]
pub struct Jobs {
    #[arg(required = true, value_name = "ID", value_parser = parse_id)]
    ids: Vec<JobNumber>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("changes").required(true).multiple(true).args(["priority", "time"])))]
pub struct Update {
    #[command(flatten)]
    jobs: Jobs,
    /// A new priority, for a job that waits
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = priority())]
    priority: Option<i16>,
    /// A new time limit, counted from the job's start, or `none`
    #[arg(long, short = 't', value_parser = parse_limit, allow_hyphen_values = true)]
    time: Option<Limit>,
}

#[derive(Clone, Copy)]
struct Limit(Option<Duration>);

impl Jobs {
    pub fn change(self, change: JobChange) -> Result<ExitCode> {
        send(self.ids.into_iter().map(|id| (id, change)))
    }
}

impl Update {
    pub fn run(self) -> Result<ExitCode> {
        let changes = [self.priority.map(JobChange::Priority), self.time.map(|limit| JobChange::TimeLimit(limit.0))];
        send(self.jobs.ids.into_iter().flat_map(|id| changes.into_iter().flatten().map(move |change| (id, change))))
    }
}

fn parse_limit(text: &str) -> Result<Limit, Error> {
    (!text.eq_ignore_ascii_case("none")).then(|| parse_time_limit(text)).transpose().map(Limit)
}

/// It is not an error to cancel a job that has ended.
pub fn send(changes: impl Iterator<Item = (JobNumber, JobChange)>) -> Result<ExitCode> {
    let (changes, mut status): (Vec<_>, _) = (changes.collect(), ExitCode::SUCCESS);
    for (&(job, change), result) in changes.iter().zip(Daemon::find()?.change_jobs(&changes)?) {
        match (change, &result) {
            (JobChange::Cancel | JobChange::CancelTasks(..), JobResult::Ended(JobState::Cancelled)) => {}
            (JobChange::Cancel | JobChange::CancelTasks(..), JobResult::Ended(state)) => {
                remark(format_args!("job {job} had already ended, as {state}"));
            }
            (JobChange::Requeue(task), JobResult::Ended(state)) => {
                let remedy = format!("`peerq rerun {}`, which makes a new job of it", JobRef(job, task));
                remark(Error::invalid(format!("job {job} has already ended, as {state}")).remedy(remedy));
                status = ExitCode::FAILURE;
            }
            _ if report_change(job, &result, matches!(change, JobChange::Cancel)) => {}
            _ => status = ExitCode::FAILURE,
        }
    }
    Ok(status)
}

#[derive(Args)]
pub struct Signal {
    /// Send it to every process on every node, and not only to the first process
    #[arg(long, short)]
    all: bool,
    /// A name such as USR1, or a number
    #[arg(value_parser = parse_signal)]
    signal: i32,
    /// A job, or one task of an array as ID_INDEX
    #[arg(required = true, value_name = "ID", value_parser = parse_job_ref)]
    ids: Vec<JobRef>,
}

impl Signal {
    pub fn run(self) -> Result<ExitCode> {
        let reach = if self.all { Reach::All } else { Reach::First };
        let targets: Vec<_> = self.ids.iter().map(|&JobRef(job, task)| (job, task)).collect();
        let results = Daemon::find()?.signal_jobs(&targets, self.signal, reach)?;
        let failures = targets.iter().zip(&results).filter(|((job, _), result)| !report_change(*job, result, false));
        Ok(success_if(failures.count() == 0))
    }
}
