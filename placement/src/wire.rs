//! The messages between nodes. Any of them may be lost, late or repeated.

use std::{collections::BTreeMap, sync::Arc};

use peerq_gossip::{NodeId, Time};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{
    model::{AttemptDetails, ClaimId, Class, JobInfo, JobNumber, LedgerId, Load, Outcome, PayloadRef, Summary},
    replicated::shared::SingleWriter,
};

/// The most claims, and the most endings, in one update.
pub const MAX_UPDATE_ITEMS: usize = 256;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    Gossip(peerq_gossip::Message),
    Keeper(LedgerId, KeeperMessage),
    /// For a ledger's steward. Any keeper passes it on.
    Ask {
        ledger: LedgerId,
        asker: NodeId,
        ask: Ask,
    },
    /// From a ledger's steward, by the route that the asker last used.
    Tell {
        ledger: LedgerId,
        asker: NodeId,
        tell: Tell,
    },
    /// One of the others, encoded, for a member to pass on where the direct link is down.
    Relay {
        from: NodeId,
        to: NodeId,
        message: ByteBuf,
    },
    /// From a ledger's steward, for the arbiter of caps.
    Tally(LedgerId, Tally),
    /// The answer to the tally with this stamp: how many of each class that it wanted may start.
    Permits(LedgerId, (u64, u64), Vec<u32>),
}

/// The tasks of one ledger that caps count, by class.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tally {
    /// The steward's term, and a count of its tallies.
    pub stamp: (u64, u64),
    /// Those that run, or whose claims are in the log.
    pub held: BTreeMap<Arc<Class>, u32>,
    pub wanted: Vec<(Arc<Class>, u32)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum KeeperMessage {
    /// The raft crate's own message, as protobuf.
    Raft(ByteBuf),
    /// The sender has no state for this ledger, and so takes no part in it.
    Blank,
    /// Committed state, for a keeper that has none.
    Seed(ByteBuf),
    /// Asks the steward for a heartbeat.
    RequestHeartbeat,
    /// Asks a member what it has of a ledger that may have lost its majority with these nodes.
    Survey {
        sent: Sent,
        gone: Vec<NodeId>,
    },
    Surveyed(Sent, SurveyReply),
}

/// What one member has of a ledger.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SurveyReply {
    /// The term and index of its last entry.
    pub log: Option<(u64, u64)>,
    pub term: u64,
    pub is_led: bool,
    /// Whether, as it sees them, no majority of the voters is left.
    pub is_stuck: bool,
    /// Equal on members that have the same summaries of the ledger's jobs.
    pub summaries: u64,
    pub holdings: Vec<HeldAttempt>,
}

/// An attempt that a runner has, and whose ending the ledger has not acknowledged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HeldAttempt {
    pub claim: ClaimId,
    pub index: u16,
    pub task: Option<u32>,
    pub number: u32,
    pub freezes: bool,
    pub is_running: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Ask {
    /// Asks whether the ledger has a quorum now.
    Probe(Sent),
    Submit(Arc<JobInfo>, Arc<PayloadRef>),
    Update(RunnerUpdate),
    Renew(Sent, Vec<ClaimId>),
    /// These parts of multi-node attempts are ready for their scripts to start.
    Ready(Vec<ClaimId>),
    /// These attempts' scripts have started, and some job waits for that.
    Started(Vec<ClaimId>),
    /// The attempt has its deadline again, and its runner obeys no pin from before this epoch.
    Unpinned(ClaimId, Epoch),
}

/// When a request was sent, by the asker's clock. The answer repeats it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sent {
    pub generation: u32,
    pub at: Time,
}

/// A runner's endings and claims travel together, and are committed as one entry.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunnerUpdate {
    pub endings: Vec<(ClaimId, Outcome)>,
    pub claims: Vec<(ClaimId, Arc<Class>)>,
    /// Fresher than gossip, so that the steward does not nudge a node that has just filled up.
    pub load: Option<SingleWriter<Load>>,
    pub answers_nudge: bool,
    /// Of the endings that ran, each with its job's index.
    pub details: BTreeMap<ClaimId, (u16, AttemptDetails)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Tell {
    Probed {
        sent: Sent,
        is_open: bool,
    },
    Accepted {
        summary: Arc<Summary>,
        copies: usize,
    },
    /// The ledger does not have this job, and never will.
    Full(JobNumber),
    Nudge(Vec<Invitation>),
    Answer(Answer),
    Renewed {
        sent: Sent,
        /// With the log index, which puts a ledger's answers in order.
        stamp: (Epoch, u64),
        live: Vec<(ClaimId, Mode)>,
        dead: Vec<ClaimId>,
    },
    /// These attempts have gone unmentioned. The runner ends those that it does not have.
    Check(Vec<ClaimId>),
    /// Every node of this multi-node attempt is ready, so its first may start the script.
    Go(ClaimId),
}

/// A span of one steward's term in which it either upholds pins or lifts them. Later ones are greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch {
    pub term: u64,
    pub count: u64,
}

/// How a live attempt is to go on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Mode {
    Leased,
    Pinned,
    /// As `Leased`, and the runner must say so before the ledger can count on it.
    Unpinning,
}

/// Asks for this many claims of a class.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Invitation {
    pub class: Arc<Class>,
    pub count: u32,
    /// The one type of GPU that all nodes of a multi-node attempt reserve.
    pub gpu_kind: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    /// The log index that this answer reflects.
    pub version: u64,
    pub ended: Vec<ClaimId>,
    pub denied: Vec<ClaimId>,
    pub granted: Vec<GrantedJob>,
}

/// A job travels once, however many of its tasks are granted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrantedJob {
    pub index: u16,
    pub info: Arc<JobInfo>,
    pub payload: Arc<PayloadRef>,
    pub grants: Vec<Grant>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub claim: ClaimId,
    pub place: u32,
    pub attempt: u32,
    pub pinned: bool,
    /// Every part of a multi-node attempt, the first of which runs the script.
    pub peers: Vec<(NodeId, ClaimId)>,
}
