//! How attempts and jobs end.

use std::{fmt, time::Duration};

use peerq_gossip::{WallTime, codec::Unknown};
use serde::{Deserialize, Serialize};

use crate::{ClaimId, JobKey};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    #[default]
    Pending,
    Running,
    Suspended,
    Completed,
    Failed,
    Cancelled,
    Timeout,
    OutOfMemory,
    Lost,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Exited,
    Signal(i32),
    Cancelled,
    TimeLimit,
    OutOfMemory {
        limit_mib: u64,
        peak_mib: Option<u64>,
    },
    /// Peerq ended it, for this reason.
    Policy(String),
    /// It may have run in part, and runs no more.
    Lost,
    /// The node lacks something that the job needs. Nothing ran.
    Declined(String),
    /// The node could not start it. Nothing ran.
    NodeFault(String),
    /// The grant came too late. Nothing ran.
    Unstarted,
    /// It was stopped so as to go on later, for this reason.
    Requeued(String),
    /// It depends on something that will never happen.
    Unmet(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outcome {
    pub cause: Cause,
    /// As a shell gives it: 128 plus the number of a fatal signal.
    pub exit_code: Option<i32>,
    pub usage: Option<Box<Usage>>,
    pub unknown: Unknown,
}

/// What an attempt used. A reading that could not be taken is `None`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_time: Option<Duration>,
    /// Without page cache.
    pub peak_mem_mib: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    pub gpus: Vec<GpuUsage>,
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuUsage {
    pub uuid: String,
    pub mean_use_percent: Option<u8>,
    pub peak_mem_mib: Option<u64>,
}

/// A runner's own note of an attempt that ran on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndedAttempt {
    pub claim: ClaimId,
    pub job: JobKey,
    pub task: Option<u32>,
    pub attempt: u32,
    pub started: WallTime,
    pub ended: WallTime,
    pub outcome: Outcome,
    /// It only held a later node of a multi-node job, and has no output.
    pub is_placeholder: bool,
}

impl JobState {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Suspended)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Suspended => "suspended",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Timeout => "timeout",
            Self::OutOfMemory => "out_of_memory",
            Self::Lost => "lost",
        })
    }
}

impl Cause {
    pub fn nothing_ran(&self) -> bool {
        matches!(self, Self::Declined(_) | Self::NodeFault(_) | Self::Unstarted)
    }
}

impl From<Cause> for Outcome {
    fn from(cause: Cause) -> Self {
        Self { cause, exit_code: None, usage: None, unknown: Unknown::NONE }
    }
}

impl Outcome {
    /// The state of a task whose last attempt ended so.
    pub fn state(&self) -> JobState {
        match self.cause {
            Cause::Exited if self.exit_code == Some(0) => JobState::Completed,
            Cause::Cancelled | Cause::Requeued(_) | Cause::Unmet(_) => JobState::Cancelled,
            Cause::TimeLimit => JobState::Timeout,
            Cause::OutOfMemory { .. } => JobState::OutOfMemory,
            Cause::Lost | Cause::Unstarted => JobState::Lost,
            Cause::Exited | Cause::Signal(_) | Cause::Policy(_) | Cause::Declined(_) | Cause::NodeFault(_) => {
                JobState::Failed
            }
        }
    }
}
