//! The commands that act on jobs: `cancel`, `signal`, `hold`, `release`, `suspend`, `resume` and `requeue`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use peerq_api::{JobChange, JobResult};
use peerq_model::{Error, JobNumber, JobState, Reach};

use crate::{
    client::Daemon,
    output::{remark, report_change, success_if},
    spec::{JobRef, Selection, parse_id, parse_job_ref, parse_selection, parse_signal},
};

#[derive(Args)]
pub struct Jobs {
    #[arg(required = true, value_name = "ID", value_parser = parse_id)]
    ids: Vec<JobNumber>,
}

#[derive(Args)]
pub struct Tasks {
    /// A job, or tasks of an array as ID_INDEX or ID_FIRST-LAST
    #[arg(required = true, value_name = "ID", value_parser = parse_selection)]
    pub ids: Vec<Selection>,
}

impl Jobs {
    pub fn change(self, change: JobChange) -> Result<ExitCode> {
        send(self.ids.into_iter().map(|id| (id, change)))
    }
}

impl Tasks {
    pub fn change(self, change: JobChange) -> Result<ExitCode> {
        send(self.ids.into_iter().map(|id| id.narrow(change)).collect::<Result<Vec<_>, _>>()?.into_iter())
    }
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
