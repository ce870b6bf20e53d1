//! Cancels, signals or changes many jobs at once.

use std::process::ExitCode;

use peerq_api::{JobChange, JobResult};
use peerq_model::{Error, ErrorKind, Reach, Result};

use super::{
    advice::{OptionsOf, reword},
    job_row::{JobRow, rows_of},
};
use crate::{
    client::Daemon,
    output::{remark, report_change},
    session,
    spec::{JobSpec, Selection},
};

#[derive(Clone, Copy)]
pub enum Action {
    Signal(i32, Reach),
    Change(JobChange),
}

/// A failure on one job does not stop the action on the others.
pub struct JobControl {
    pub daemon: Daemon,
    has_failed: bool,
}

impl Action {
    pub const CANCEL: Self = Self::Change(JobChange::Cancel);

    pub fn is_cancel(self) -> bool {
        matches!(self, Self::Change(JobChange::Cancel))
    }
}

/// A denied or unanswered request is not this, and must be reported as what it is.
pub fn is_unknown_job(result: &JobResult) -> bool {
    matches!(result, JobResult::Refused(error) if error.kind == ErrorKind::UnknownJob)
}

impl JobControl {
    pub fn new() -> Result<Self> {
        Ok(Self { daemon: Daemon::find()?, has_failed: false })
    }

    pub fn fail(&mut self, cause: impl std::fmt::Display) {
        remark(cause);
        self.has_failed = true;
    }

    pub fn status(&self, on_failure: u8) -> ExitCode {
        if self.has_failed { on_failure.into() } else { ExitCode::SUCCESS }
    }

    /// Applies the action to all of them in one request, and returns the result of each.
    pub fn apply(&self, ids: &[Selection], action: Action) -> Result<Vec<JobResult>> {
        match action {
            Action::Change(change) => self.change(&ids.iter().map(|&id| (id, change)).collect::<Vec<_>>()),
            Action::Signal(signal, reach) => self.signal(ids, signal, reach),
        }
    }

    pub fn change(&self, changes: &[(Selection, JobChange)]) -> Result<Vec<JobResult>> {
        let narrowed: Vec<_> = changes.iter().map(|(id, change)| id.narrow(*change)).collect();
        let mut results = self.daemon.change_jobs(&narrowed.iter().flatten().copied().collect::<Vec<_>>())?.into_iter();
        Ok(narrowed.into_iter().filter_map(|it| it.err().map(JobResult::Refused).or_else(|| results.next())).collect())
    }

    /// Changes what the jobs ask for, and reports each that fails. Returns whether any of them is unknown.
    pub fn update(
        &mut self,
        ids: &[Selection],
        options: OptionsOf,
        change: impl Fn(JobSpec) -> anyhow::Result<JobSpec>,
    ) -> anyhow::Result<bool> {
        let mut has_unknown = false;
        for (&id, result) in ids.iter().zip(session::update(&self.daemon, ids, change)?) {
            match result.and_then(|it| if let JobResult::Refused(error) = it { Err(error.into()) } else { Ok(it) }) {
                Ok(result) => _ = self.report(id, &result, false),
                Err(error) => {
                    has_unknown |= error.downcast_ref().is_some_and(|it: &Error| it.kind == ErrorKind::UnknownJob);
                    self.fail(reword(&format!("{error:#}"), options));
                }
            }
        }
        Ok(has_unknown)
    }

    /// Returns whether it succeeded. Cancelling a job that has already ended is not an error.
    pub fn report(&mut self, Selection(job, _): Selection, result: &JobResult, is_cancel: bool) -> bool {
        let is_done = match result {
            JobResult::Ended(_) if is_cancel => true,
            JobResult::Suspended(_) => true,
            _ => report_change(job, result, is_cancel),
        };
        self.has_failed |= !is_done;
        is_done
    }

    /// Drops the jobs that are in no partition, unless the cluster has none and so every name stands for all jobs.
    pub fn keep_partitioned(&self, rows: &mut Vec<JobRow>) -> Result<()> {
        if self.daemon.queues()?.iter().any(|queue| queue.is_partition) {
            rows.retain(|row| row.job.partition.is_some());
        }
        Ok(())
    }

    fn signal(&self, ids: &[Selection], signal: i32, reach: Reach) -> Result<Vec<JobResult>> {
        let targets_of = |&id @ Selection(job, tasks): &Selection| match tasks {
            Some((first, last)) if first < last => {
                Ok(rows_of(&self.daemon, id)?.iter().filter(|row| row.is_live()).map(|row| (job, row.task())).collect())
            }
            _ => Ok(vec![(job, tasks.map(|(task, _)| task))]),
        };
        let targets: Vec<Vec<_>> = ids.iter().map(targets_of).collect::<Result<_>>()?;
        let mut results = self.daemon.signal_jobs(&targets.concat(), signal, reach)?.into_iter();
        let first_failure = |first, next| if first == JobResult::Done { next } else { first };
        let result_of = |of_id: &Vec<_>| results.by_ref().take(of_id.len()).fold(JobResult::Done, first_failure);
        Ok(targets.iter().map(result_of).collect())
    }
}
