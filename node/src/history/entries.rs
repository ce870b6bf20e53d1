//! Makes the entries that clients see, which have nothing private, from records and from attempts that still run.

use peerq_api::history::{Entry, cursor_of};
use peerq_gossip::NodeId;
use peerq_model::{
    AttemptDetails, AttemptRecord, Cause, ClaimId, JobKey, JobLabel, JobState, Outcome, Record, Summary, Used,
};

/// Keeps the attempts of one runner in the order of their claims.
pub fn serial(runner: NodeId, claim: ClaimId) -> u64 {
    runner.0.wrapping_add(claim.0) & i64::MAX.cast_unsigned()
}

pub fn of_record(record: Record) -> Option<Entry> {
    match record {
        Record::Attempt(attempt) => Some(of_attempt(*attempt)),
        Record::Job(job) => has_never_run(&job.summary).then(|| of_summary(&job.summary, AttemptDetails::default())),
        Record::Audit(_) => None,
    }
}

pub fn of_attempt(AttemptRecord { job, label, runner, claim, outcome, details, .. }: AttemptRecord) -> Entry {
    new(job, label, Some((runner, claim)), Some(&outcome), details)
}

/// An ended job as one entry. Of `details`, only the times are taken from the job.
pub fn of_summary(job: &Summary, details: AttemptDetails) -> Entry {
    let ended = job.ended.unwrap_or(job.info.submitted);
    let (started, cancelled_by) = (job.started.unwrap_or(ended), job.cancelled_by(None));
    let span_ms = ended.since(started).as_millis() as u64;
    let details = AttemptDetails { started, ended, span_ms, cancelled_by, ..details };
    Entry { serial: cursor_of(job).1, ..new(job.key, JobLabel::of(&job.info), None, job.outcome.as_ref(), details) }
}

/// Such a job has no attempt's record, so it is an entry itself.
pub fn has_never_run(job: &Summary) -> bool {
    let is_unrun = |outcome: &Outcome| job.nodes.is_empty() || (outcome.cause.nothing_ran() && !job.has_run);
    job.given.is_none() && job.outcome.as_ref().is_some_and(is_unrun)
}

/// Without an outcome, it still runs.
pub fn new(
    job: JobKey,
    label: JobLabel,
    ran_as: Option<(NodeId, ClaimId)>,
    outcome: Option<&Outcome>,
    details: AttemptDetails,
) -> Entry {
    let JobLabel { number, name, user, account, partition, node_count, workdir, submit_dir, .. } = label;
    let AttemptDetails { task, attempt, started, ended, span_ms, cpus, mem_mib, gpus, steps, .. } = details;
    let Used { cpu_ms, peak_mem_mib, read_bytes, written_bytes } = details.used;
    Entry {
        job,
        serial: ran_as.map_or(0, |(runner, claim)| serial(runner, claim)),
        id: number.0,
        task,
        attempt,
        name,
        user,
        account,
        partition,
        node_count,
        is_placeholder: details.is_placeholder,
        state: outcome.map_or(JobState::Running, Outcome::state),
        is_requeued: outcome.is_some_and(|outcome| matches!(outcome.cause, Cause::Requeued(_))),
        exit_code: outcome.and_then(|outcome| outcome.exit_code),
        started,
        ended,
        span_ms,
        cpus,
        mem_mib,
        cpu_ms,
        peak_mem_mib,
        read_bytes,
        written_bytes,
        gpus,
        ran_as,
        cause: outcome.map(|outcome| outcome.cause.clone()),
        cancelled_by: details.cancelled_by,
        workdir,
        submit_dir,
        steps,
        more_steps: details.more_steps,
        time_limit_s: details.time_limit_s,
    }
}
