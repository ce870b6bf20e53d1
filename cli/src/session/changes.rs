//! Changes and signals for many jobs. Each command sends one request, and reports each job's result.

use std::process::ExitCode;

use anyhow::Result;
use peerq_api::{ClientError, JobChange, JobResult, Reply, Request};
use peerq_placement::model::{JobNumber, JobState, Reach};

use crate::{
    console::remark,
    home::{ANSWER_LIMIT, Daemon, unexpected},
};

impl Daemon {
    pub fn change_jobs(&self, changes: &[(JobNumber, JobChange)]) -> Result<Vec<JobResult>> {
        let request = Request::Change(changes.into());
        whole(self.persist(|| self.results(&request))?, changes.len())
    }

    /// It is never sent again after a lost reply, since a job may count its signals.
    pub fn signal_jobs(
        &self,
        targets: &[(JobNumber, Option<u32>)],
        signal: i32,
        reach: Reach,
    ) -> Result<Vec<JobResult>> {
        whole(self.results(&Request::Signal { targets: targets.into(), signal, reach })?, targets.len())
    }

    fn results(&self, request: &Request) -> Result<Vec<JobResult>, ClientError> {
        let (mut client, mut results) = (self.send(request)?, Vec::new());
        while let Reply::Results(page) = client.receive_within(ANSWER_LIMIT)? {
            results.extend(page);
        }
        Ok(results)
    }
}

fn whole(results: Vec<JobResult>, count: usize) -> Result<Vec<JobResult>> {
    if results.len() == count { Ok(results) } else { unexpected() }
}

/// Says what there is to say about one job, and returns whether the change was made.
pub fn report(job: JobNumber, result: &JobResult, is_cancel: bool) -> bool {
    match result {
        JobResult::Done => {}
        JobResult::Recorded if is_cancel => {
            remark(format_args!("the cancel of job {job} is recorded, and has yet to take effect"));
        }
        JobResult::Recorded => remark(format_args!("the change to job {job} is recorded, and has yet to take effect")),
        JobResult::Suspended(reason) => remark(format_args!("job {job} is suspended: {reason}")),
        JobResult::Ended(state) => remark(format_args!("job {job} has already ended, as {state}")),
        JobResult::Unknown(cause) | JobResult::Refused(cause) => remark(cause),
    }
    matches!(result, JobResult::Done | JobResult::Recorded | JobResult::Suspended(_))
}

/// Sends the changes of a native command. To cancel a job that has ended is no fault.
pub fn send(changes: impl Iterator<Item = (JobNumber, JobChange)>) -> Result<ExitCode> {
    let (changes, mut status): (Vec<_>, _) = (changes.collect(), ExitCode::SUCCESS);
    for (&(job, change), result) in changes.iter().zip(Daemon::find()?.change_jobs(&changes)?) {
        match (change, &result) {
            (JobChange::Cancel, JobResult::Ended(JobState::Cancelled)) => {}
            (JobChange::Cancel, JobResult::Ended(state)) => {
                remark(format_args!("job {job} had already ended, as {state}"));
            }
            _ if report(job, &result, matches!(change, JobChange::Cancel)) => {}
            _ => status = ExitCode::FAILURE,
        }
    }
    Ok(status)
}
