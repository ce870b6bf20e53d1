//! What a runner knows of each attempt that it has started.

use std::{sync::Arc, time::Duration};

use peerq_gossip::{NodeId, Time, WallTime};
use serde::{Deserialize, Serialize};

use crate::{
    Epoch, Launch,
    model::{Allocation, AttemptDetails, ClaimId, JobInfo, JobKey, Outcome},
};

/// Why an ended attempt's resources are not free yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hold {
    /// Routine, and brief.
    Cleaning,
    Quarantine(String),
}

/// An attempt that was started here. The fields that are not skipped are its record on disk.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    pub claim: ClaimId,
    pub job: JobKey,
    pub task: Option<u32>,
    pub number: u32,
    pub allocation: Allocation,
    pub started: WallTime,
    pub outcome: Option<Outcome>,
    pub info: Arc<JobInfo>,
    /// As in [`Launch`].
    pub peers: Vec<(NodeId, ClaimId)>,
    pub pause: Option<Pause>,
    pub(super) is_placeholder: bool,
    /// The ledger's version that `info` is from.
    pub(super) version: u64,
    pub(super) freezes: bool,
    /// False while it waits for its payload, or for the other nodes of a multi-node attempt.
    pub(super) is_launched: bool,
    pub(super) paused_for: Duration,
    pub(super) requeue: Option<Requeue>,
    /// What has been observed of it so far. Once it has ended, this is the whole of its record.
    pub(super) observed: Option<Box<AttemptDetails>>,
    #[serde(skip)]
    pub(super) awaits_payload: bool,
    #[serde(skip)]
    pub(super) awaits_peers: bool,
    #[serde(skip)]
    pub(super) launch: Option<Box<Launch>>,
    #[serde(skip)]
    pub(super) has_started: bool,
    #[serde(skip)]
    pub(super) was_warned: bool,
    #[serde(skip)]
    pub(super) wants_to_resume: bool,
    /// When a preemption's notice is up.
    #[serde(skip)]
    pub(super) stop_at: Option<Time>,
    #[serde(skip)]
    pub(super) is_stopping: bool,
    /// After a restart only the supervisor knows it, until the next renewal.
    #[serde(skip)]
    pub(super) deadline: Option<Time>,
    /// The stamp of the latest answer that it has obeyed. A restart ignores all earlier ones anyway.
    #[serde(skip)]
    pub(super) renewed: (Epoch, u64),
    #[serde(skip)]
    pub is_frozen: bool,
    #[serde(skip)]
    pub(super) hold: Option<Hold>,
    #[serde(skip)]
    pub(super) is_reported: bool,
    #[serde(skip)]
    pub(super) is_acknowledged: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pause {
    pub since: WallTime,
    pub stage: Stage,
    /// As in [`crate::model::Tenant`].
    pub is_parked: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Suspending,
    /// With why its GPUs stay held, if they do.
    Suspended(Option<String>),
    Resuming,
}

/// An attempt that is being stopped so as to run again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Requeue {
    pub(super) reason: String,
    pub(super) is_preemption: bool,
}
