//! What a step's client learns of its job, and the share of that job that it asks for.

use std::sync::Arc;

use peerq_model::{ClaimId, Error, JobInfo, JobNumber};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Names the running attempt that a step belongs to.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum AttemptRef {
    /// An attempt on this node.
    Claim(ClaimId),
    /// An attempt on any node. One that runs here is found without asking another.
    Job(JobNumber, Option<u32>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepContext {
    pub info: Arc<JobInfo>,
    pub task: Option<u32>,
    pub nodes: Vec<String>,
    /// `cpus` and `gpus` are what the job has on each node.
    pub cpus: u32,
    pub gpus: u32,
    /// The dialect's variables that are the same on every node. One without a value is not to be inherited.
    pub variables: Vec<(String, Option<ByteBuf>)>,
}

/// A step's share of one of its job's nodes. Nodes and GPUs are named by their indexes in the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepSlot {
    pub node: u32,
    pub cpus: u32,
    pub gpus: Vec<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SlotRequest {
    New {
        among: Vec<u32>,
        /// Cores and GPUs, for each node that it wants.
        needs: Vec<(u32, u32)>,
        /// It neither waits for other steps nor makes them wait.
        overlaps: bool,
    },
    /// Tells a daemon that has restarted what the step holds.
    Again(Vec<StepSlot>),
}

/// The step slots are held until the connection closes.
#[derive(Debug, Serialize, Deserialize)]
pub enum SlotReply {
    Waiting,
    Granted { step: u32, slots: Vec<StepSlot> },
    Refused(Error),
}
