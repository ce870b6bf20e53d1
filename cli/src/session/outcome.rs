//! What to print, and how to exit, once a job has ended or been changed.

use std::process::ExitCode;

use nix::libc::SIGPIPE;
use peerq_api::{JobResult, JobView};
use peerq_model::{JobNumber, JobState};

use crate::output::{exit_code, remark};

/// The command's own status, but never success for a job that Peerq had to end.
pub fn report_end(job: &JobView) -> ExitCode {
    let is_own_exit =
        job.state == JobState::Failed && job.exit_code.is_some_and(|code| code < 128 || code == 128 + SIGPIPE);
    if let Some(reason) = job.reason.as_ref().filter(|_| !is_own_exit) {
        remark(format_args!("job {} ended as {}: {reason}", job.id, job.state));
    }
    match job.state {
        JobState::Completed => ExitCode::SUCCESS,
        _ => exit_code(job.exit_code.filter(|code| *code != 0).unwrap_or(1)),
    }
}

/// Prints what came of a change to one job, and returns whether the change was made.
pub fn report_change(job: JobNumber, result: &JobResult, is_cancel: bool) -> bool {
    match result {
        JobResult::Done => {}
        JobResult::Recorded if is_cancel => {
            remark(format_args!("the cancel of job {job} is recorded, and has yet to take effect"));
        }
        JobResult::Recorded => remark(format_args!("the change to job {job} is recorded, and has yet to take effect")),
        JobResult::Suspended(reason) => remark(format_args!("job {job} is suspended: {reason}")),
        JobResult::Ended(state) => remark(format_args!("job {job} has already ended, as {state}")),
        JobResult::Refused(error) => remark(error),
    }
    matches!(result, JobResult::Done | JobResult::Recorded | JobResult::Suspended(_))
}
