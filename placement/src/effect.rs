//! What a peer asks its driver to do.

use std::{sync::Arc, time::Duration};

use peerq_gossip::{NodeId, Time};

use crate::{
    archive_tasks::ArchiveTask,
    model::{Allocation, ClaimId, JobInfo, JobKey, PayloadRef, Reach, Submitted, Token},
    wire::{Epoch, Message},
};

#[derive(Debug)]
pub enum Effect {
    Send(NodeId, Message),
    Broadcast(Message),
    /// Fetches the attempt's payload, and unpacks its files. It is answered with [`crate::Input::Staged`].
    Stage(Box<Launch>),
    Launch(Box<Launch>),
    /// A new deadline, which thaws the attempt if it is still ahead.
    Extend(ClaimId, Option<Time>),
    /// As `Extend`, for an attempt that had no deadline. It is repeated until it is answered.
    Unpin(ClaimId, Time, Epoch),
    Freeze(ClaimId),
    /// TERM, and later KILL, with a line for its output. It then ends as cancelled.
    Stop(ClaimId, Option<String>),
    Signal {
        claim: ClaimId,
        signal: i32,
        reach: Reach,
    },
    /// A new time limit.
    Limit(ClaimId, Option<Duration>),
    /// With `lends`, its GPUs are to be freed if they can be. These two are repeated until they are answered.
    Suspend {
        claim: ClaimId,
        lends: bool,
    },
    Resume(ClaimId),
    /// Whether the suspended attempt's clock runs, from now until it is resumed.
    Park(ClaimId, bool),
    /// The attempt has no right to run: KILL at once.
    Kill(ClaimId),
    /// The attempt's ending is on disk.
    Forget(ClaimId),
    Submitted(Token, Submitted),
    JobChanged(JobKey),
    Archive(ArchiveTask),
    /// That node says that this one's store is a copy or an old snapshot. It must not go on under its key.
    RolledBack(NodeId),
}

/// An attempt for the node to start.
#[derive(Clone, Debug)]
pub struct Launch {
    pub claim: ClaimId,
    pub job: JobKey,
    pub info: Arc<JobInfo>,
    pub payload: Arc<PayloadRef>,
    pub task: Option<u32>,
    pub attempt: u32,
    pub allocation: Allocation,
    /// Past this it must not start or run. `None` for an attempt that is never frozen.
    pub deadline: Option<Time>,
    /// Every part of a multi-node attempt, the first of which runs the script. Empty for one node.
    pub peers: Vec<(NodeId, ClaimId)>,
    /// It only holds this node for the ranks of such an attempt.
    pub is_placeholder: bool,
}
