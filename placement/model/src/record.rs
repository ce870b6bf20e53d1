//! What the cluster remembers, for the whole retention: each ended attempt, each ended job, and what admins did.

use std::ops::Range;

use peerq_gossip::{NodeId, WallTime, codec::Unknown};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{
    Allocation, ClaimId, Gpu, JobInfo, JobKey, JobNumber, JobState, Outcome, PayloadRef, Position, Positions, Summary,
    TaskPage, User,
};

/// A GPU that reads less than this is doing nothing. An open context alone can show a few percent.
pub const IDLE_PERCENT: u8 = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Record {
    Attempt(Box<AttemptRecord>),
    Job(Box<JobRecord>),
    Audit(Box<AuditRecord>),
}

/// All the records that there are at some positions, in order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RecordBatch {
    pub positions: Positions,
    pub records: Vec<(Position, Record)>,
}

/// One attempt on one node. Of two records with the same runner and claim, the one at the lower position counts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AttemptRecord {
    pub job: JobKey,
    pub label: JobLabel,
    pub runner: NodeId,
    pub claim: ClaimId,
    pub outcome: Outcome,
    pub details: AttemptDetails,
    pub unknown: Unknown,
}

/// What an attempt's record repeats of its job, which may not have ended yet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobLabel {
    pub number: JobNumber,
    pub name: String,
    pub user: String,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub node_count: u32,
    /// Where it ran, and where it was submitted if that differs.
    pub workdir: ByteBuf,
    pub submit_dir: Option<ByteBuf>,
    pub unknown: Unknown,
}

/// What an attempt was given on one node, and what it used. Unlike its [`Outcome`], this is never gossiped.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AttemptDetails {
    pub task: Option<u32>,
    pub attempt: u32,
    pub started: WallTime,
    pub ended: WallTime,
    /// Without the time that it spent suspended.
    pub span_ms: u64,
    pub cpus: u32,
    pub mem_mib: u64,
    pub used: Used,
    /// With their types.
    pub gpus: Vec<(String, GpuUse)>,
    /// It only held one of the later nodes of a multi-node job.
    pub is_placeholder: bool,
    pub steps: Vec<StepRecord>,
    /// How many more steps there were than are listed.
    pub more_steps: u32,
    /// The last lines of its output, if it did not complete. Only the owner and admins may see them.
    pub tail: ByteBuf,
    /// Who its runner knew to have cancelled it, if that was not its owner.
    pub cancelled_by: Option<String>,
    /// Its samples, merged into a few and encoded, so that it can be sized without its runner.
    pub samples: ByteBuf,
    /// These two may differ between a job's tasks, and between their attempts. `Some(None)` is no limit.
    pub partition: Option<String>,
    pub time_limit_s: Option<Option<u64>>,
    pub unknown: Unknown,
}

/// A reading that could not be taken is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Used {
    pub cpu_ms: Option<u64>,
    pub peak_mem_mib: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuUse {
    /// The GPU's size.
    pub mem_mib: u64,
    pub share_mib: Option<u64>,
    pub mig: bool,
    pub mean_use_percent: Option<f32>,
    pub peak_use_percent: Option<u8>,
    pub peak_mem_mib: Option<u64>,
}

/// One step's part on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepRecord {
    /// As in `SLURM_STEP_ID`. The parts of one step have the same number.
    pub number: u32,
    pub name: String,
    pub started: WallTime,
    pub ended: WallTime,
    pub ranks: u32,
    pub cpus: u32,
    pub gpus: u32,
    /// The highest of its ranks', as a shell gives it. `None` if the step was cut short.
    pub exit_code: Option<i32>,
    pub used: Used,
    /// The signal that killed the rank whose exit code that is.
    pub signal: Option<i32>,
    pub unknown: Unknown,
}

/// A job that has ended. Of two records of one job, the one at the lower position counts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub summary: Summary,
    /// The states of an array's tasks.
    pub pages: Vec<TaskPage>,
    /// `None` where it was lost, or where the job ended under format 1. Only the owner and admins may see it.
    pub payload: Option<PayloadRef>,
    /// The nodes that stored the job, and so keep its environment and files for a while if it did not complete.
    pub keepers: Vec<NodeId>,
    pub unknown: Unknown,
}

/// Something that an admin did, or that anyone did to another person's job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AuditRecord {
    pub time: WallTime,
    pub user: User,
    /// The name of the node that took the request.
    pub node: String,
    /// The command's verb, such as `cancel` or `set user`.
    pub action: String,
    /// What it was done to, and with which values. It never holds a secret.
    pub details: String,
    pub jobs: Vec<JobNumber>,
    /// Whose jobs they are.
    pub owner: Option<User>,
    pub unknown: Unknown,
}

impl Record {
    /// The time from which its retention counts.
    pub fn time(&self) -> WallTime {
        match self {
            Self::Attempt(attempt) => attempt.details.ended,
            Self::Job(job) => job.summary.ended.unwrap_or(job.summary.info.submitted),
            Self::Audit(audit) => audit.time,
        }
    }
}

impl JobLabel {
    pub fn of(JobInfo { number, user, request, .. }: &JobInfo) -> Self {
        Self {
            number: *number,
            name: request.name.clone(),
            user: user.name.clone(),
            account: request.class.payer.account.clone(),
            partition: request.class.partition.clone(),
            node_count: request.class.nodes,
            workdir: request.workdir.clone(),
            submit_dir: request.submit_dir.clone(),
            unknown: Unknown::NONE,
        }
    }
}

impl AttemptDetails {
    /// What was given, with nothing measured. `gpus` are all of the node's.
    pub fn given(allocation: &Allocation, gpus: &[Gpu]) -> Self {
        let Allocation { cpus, mem_mib, share_mib, .. } = *allocation;
        let described = |&id| {
            let gpu = gpus.iter().find(|gpu| gpu.id() == id).cloned().unwrap_or_default();
            (gpu.kind, GpuUse { mem_mib: gpu.mem_mib, share_mib, mig: gpu.is_mig, ..GpuUse::default() })
        };
        Self { cpus, mem_mib, gpus: allocation.gpus.iter().map(described).collect(), ..Self::default() }
    }
}

impl GpuUse {
    /// One whose use cannot be read is never called idle.
    pub fn is_idle(&self) -> bool {
        self.peak_use_percent.is_some_and(|peak| peak < IDLE_PERCENT)
    }
}

impl JobRecord {
    /// The states of an array's tasks, by place. After `forget`, some may be left out.
    pub fn task_states(&self) -> impl Iterator<Item = (Range<u32>, JobState)> {
        self.pages.iter().flat_map(TaskPage::states)
    }
}
