//! Cancels, signals and changes, as the requests that the native verbs send.

use std::process::ExitCode;

use anyhow::Result;
use peerq_api::{JobChange, JobResult};
use peerq_placement::model::Reach;

use super::rows::Row;
use crate::{changes::report, console::remark, home::Home, ids::Selection};

#[derive(Clone, Copy)]
pub enum Deed {
    Signal(i32, Reach),
    Change(JobChange),
}

/// One refusal does not spare the other jobs.
pub struct Steering {
    pub home: Home,
    has_failed: bool,
}

impl Deed {
    pub const CANCEL: Self = Self::Change(JobChange::Cancel);

    pub fn is_cancel(self) -> bool {
        matches!(self, Self::Change(JobChange::Cancel))
    }
}

impl Steering {
    pub fn new() -> Result<Self> {
        Ok(Self { home: Home::find()?, has_failed: false })
    }

    pub fn fail(&mut self, cause: impl std::fmt::Display) {
        remark(cause);
        self.has_failed = true;
    }

    pub fn status(&self, on_failure: u8) -> ExitCode {
        if self.has_failed { on_failure.into() } else { ExitCode::SUCCESS }
    }

    /// Does the deed to all of them in one request, and returns the result of each.
    pub fn apply(&self, ids: &[Selection], deed: Deed) -> Result<Vec<JobResult>> {
        match deed {
            Deed::Change(change) => self.change(&ids.iter().map(|&id| (id, change)).collect::<Vec<_>>()),
            Deed::Signal(signal, reach) => self.signal(ids, signal, reach),
        }
    }

    pub fn change(&self, changes: &[(Selection, JobChange)]) -> Result<Vec<JobResult>> {
        let narrow = |&(id @ Selection(job, tasks), change): &(Selection, JobChange)| match (change, tasks) {
            (JobChange::Cancel, _) => Ok(id.cancel()),
            (_, None) => Ok((job, change)),
            (JobChange::Requeue(_), Some((first, last))) if first == last => Ok((job, JobChange::Requeue(Some(first)))),
            _ => Err(format!("that works only on the whole of array {job}\ntry: the id {job} alone")),
        };
        let narrowed: Vec<_> = changes.iter().map(narrow).collect();
        let mut results = self.home.change_jobs(&narrowed.iter().flatten().copied().collect::<Vec<_>>())?.into_iter();
        Ok(narrowed.into_iter().filter_map(|it| it.err().map(JobResult::Refused).or_else(|| results.next())).collect())
    }

    /// Returns whether it was done. To cancel a job that has ended is no fault.
    pub fn report(&mut self, Selection(job, _): Selection, result: &JobResult, is_cancel: bool) -> bool {
        let is_done = match result {
            JobResult::Ended(_) if is_cancel => true,
            JobResult::Suspended(_) => true,
            _ => report(job, result, is_cancel),
        };
        self.has_failed |= !is_done;
        is_done
    }

    /// Drops the jobs that are in no partition, unless the cluster has none and so every name stands for all jobs.
    pub fn keep_partitioned(&self, rows: &mut Vec<Row>) -> Result<()> {
        if self.home.queues()?.iter().any(|queue| queue.is_partition()) {
            rows.retain(|row| row.job.partition.is_some());
        }
        Ok(())
    }

    fn signal(&self, ids: &[Selection], signal: i32, reach: Reach) -> Result<Vec<JobResult>> {
        let targets_of = |&id @ Selection(job, tasks): &Selection| match tasks {
            Some((first, last)) if first < last => {
                Ok(self.home.rows_of(id)?.iter().filter(|row| row.is_live()).map(|row| (job, row.task())).collect())
            }
            _ => Ok(vec![(job, tasks.map(|(task, _)| task))]),
        };
        let targets: Vec<Vec<_>> = ids.iter().map(targets_of).collect::<Result<_>>()?;
        let mut results = self.home.signal_jobs(&targets.concat(), signal, reach)?.into_iter();
        let first_failure = |first, next| if first == JobResult::Done { next } else { first };
        Ok(targets
            .iter()
            .map(|of_id| results.by_ref().take(of_id.len()).fold(JobResult::Done, first_failure))
            .collect())
    }
}
