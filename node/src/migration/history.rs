//! Under format 1, each runner had a row for each attempt that had run on it.

use peerq_gossip::{NodeId, WallTime, codec::Unknown};
use peerq_model::{
    AttemptDetails, AttemptRecord, Cause, ClaimId, GpuUse, JobKey, JobLabel, JobNumber, JobState, Outcome, Used,
};
use peerq_placement::Queue;
use serde::{Deserialize, Serialize};

use crate::{history::Series, store::Store};

#[derive(Serialize, Deserialize)]
pub struct HistoryRow {
    job: JobKey,
    claim: ClaimId,
    number: JobNumber,
    task: Option<u32>,
    attempt: u32,
    name: String,
    user: String,
    account: Option<String>,
    partition: Option<String>,
    node_count: u32,
    is_placeholder: bool,
    state: JobState,
    is_requeued: bool,
    exit_code: Option<i32>,
    started: WallTime,
    ended: WallTime,
    span_ms: u64,
    cpus: u32,
    mem_mib: u64,
    cpu_ms: Option<u64>,
    peak_mem_mib: Option<u64>,
    read_bytes: Option<u64>,
    written_bytes: Option<u64>,
    gpus: Vec<(String, GpuUse)>,
}

impl HistoryRow {
    /// The row has no reason and no folder. They are taken from the store and the queue, where those still have them.
    pub fn into_record(self, runner: NodeId, store: &Store, queue: &Queue) -> AttemptRecord {
        let noted = store.attempt(self.job, self.task, self.attempt).filter(|noted| noted.claim == self.claim);
        let outcome = noted.map_or_else(|| self.outcome(), |noted| noted.outcome);
        let request = queue.get(self.job).map(|job| &job.info.request);
        let Self { job, claim, number, name, user, account, partition, node_count, .. } = self;
        let (workdir, submit_dir) = request.map(|it| (it.workdir.clone(), it.submit_dir.clone())).unwrap_or_default();
        let Self { cpu_ms, peak_mem_mib, read_bytes, written_bytes, .. } = self;
        let unknown = Unknown::NONE;
        AttemptRecord {
            job,
            label: JobLabel { number, name, user, account, partition, node_count, workdir, submit_dir, unknown },
            runner,
            claim,
            outcome,
            details: AttemptDetails {
                task: self.task,
                attempt: self.attempt,
                started: self.started,
                ended: self.ended,
                span_ms: self.span_ms,
                cpus: self.cpus,
                mem_mib: self.mem_mib,
                used: Used { cpu_ms, peak_mem_mib, read_bytes, written_bytes },
                gpus: self.gpus,
                is_placeholder: self.is_placeholder,
                samples: store.trace::<Series>(claim).map(|it| it.recorded_samples()).unwrap_or_default().into(),
                ..AttemptDetails::default()
            },
            unknown: Unknown::NONE,
        }
    }

    /// One that gives the row's state and exit code.
    fn outcome(&self) -> Outcome {
        let cause = match self.state {
            JobState::Completed | JobState::Failed => Cause::Exited,
            JobState::Cancelled if self.is_requeued => Cause::Requeued("it was requeued".into()),
            JobState::Cancelled => Cause::Cancelled,
            JobState::Timeout => Cause::TimeLimit,
            JobState::OutOfMemory => Cause::OutOfMemory { limit_mib: self.mem_mib, peak_mib: self.peak_mem_mib },
            JobState::Lost | JobState::Pending | JobState::Running | JobState::Suspended => Cause::Lost,
        };
        let outcome = Outcome { exit_code: self.exit_code, ..cause.into() };
        if outcome.state() == JobState::Completed && self.state == JobState::Failed {
            // It exited with 0 only because it was told to stop.
            return Outcome { cause: Cause::Policy("it was ended by Peerq".into()), ..outcome };
        }
        outcome
    }
}
