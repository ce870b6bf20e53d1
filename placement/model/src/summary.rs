//! What a ledger tells the rest of the cluster. Only committed state is told, versioned by its log index.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use peerq_gossip::{NodeId, WallTime, codec::Unknown};
use serde::{Deserialize, Serialize};

use crate::{Canceller, ClaimId, Class, Held, JobInfo, JobKey, JobState, LedgerId, Outcome, TaskGroups};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub key: JobKey,
    pub version: u64,
    pub info: Arc<JobInfo>,
    pub waiting: u32,
    /// How many of the waiting tasks may start now.
    pub claimable: u32,
    /// How many of them wait for a dependency, or for their time to begin.
    pub gated: u32,
    pub held: Option<Held>,
    pub running: u32,
    /// The parts of multi-node attempts that must stop, because another part has ended.
    pub halting: Vec<(NodeId, ClaimId)>,
    pub finished: BTreeMap<JobState, u32>,
    /// The first few.
    pub live: Vec<LiveAttempt>,
    /// The first few ranges of places whose tasks ended without completing.
    pub unsuccessful: Vec<(u32, u32)>,
    /// Every node that ran an attempt; for a single task the latest comes last, and a multi-node one has only its latest.
    pub nodes: Vec<NodeId>,
    /// The highest attempt number granted.
    pub attempt: u32,
    pub declined_by: BTreeSet<NodeId>,
    pub last_decline: Option<(NodeId, String)>,
    pub cancelled: bool,
    /// Its script is known to have started. Unless another job waits for that, it is known only once an attempt ends.
    pub has_run: bool,
    /// Its ending is known only from gossip, as after `forget`, so its tasks' states may stay incomplete.
    pub pages_are_lost: bool,
    pub started: Option<WallTime>,
    pub ended: Option<WallTime>,
    /// That of the first task that did not complete, or else of the latest to end.
    pub outcome: Option<Outcome>,
    /// The cores and MiB of memory that the latest attempt to end had on its first node.
    pub given: Option<(u32, u64)>,
    /// Who cancelled it, or some of its tasks, if that was not its owner. Only the first few are named.
    pub cancellers: Vec<Canceller>,
    /// All its records so far have lower numbers than this, in its ledger's stream.
    pub records: u64,
    pub groups: Option<Box<TaskGroups>>,
    /// How often it has been declined.
    pub declines: u32,
    /// Nodes that have declined it, and until when it preempts nothing there. A retry does not clear them.
    pub spared: BTreeMap<NodeId, WallTime>,
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveAttempt {
    pub runner: NodeId,
    pub claim: ClaimId,
    pub place: u32,
    pub number: u32,
    /// It is never frozen, and never retried until its runner reports.
    pub pinned: bool,
    /// Under `race`: its runner fell silent, and the task was put back in line.
    pub overtaken: bool,
    pub since: WallTime,
    /// The first version of its job that had it.
    pub version: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keepers {
    pub voters: BTreeSet<NodeId>,
    /// They hold a copy, and no vote.
    pub learners: BTreeSet<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LedgerFact {
    pub id: LedgerId,
    pub version: u64,
    pub origin: NodeId,
    pub keepers: Keepers,
    pub steward: NodeId,
    /// The tombstone: the ledger is over for good, and had this many jobs.
    pub retired_with: Option<u16>,
    pub unknown: Unknown,
}

impl Summary {
    /// As it would be if it had just been submitted, and waited only for room.
    pub fn of_new_job(key: JobKey, info: Arc<JobInfo>) -> Self {
        Self {
            key,
            version: 0,
            waiting: info.task_count(),
            claimable: info.task_count(),
            info,
            gated: 0,
            held: None,
            running: 0,
            halting: Vec::new(),
            finished: BTreeMap::new(),
            live: Vec::new(),
            unsuccessful: Vec::new(),
            nodes: Vec::new(),
            attempt: 0,
            declined_by: BTreeSet::new(),
            last_decline: None,
            cancelled: false,
            has_run: false,
            pages_are_lost: false,
            started: None,
            ended: None,
            outcome: None,
            given: None,
            cancellers: Vec::new(),
            records: 0,
            groups: None,
            declines: 0,
            spared: BTreeMap::new(),
            unknown: Unknown::NONE,
        }
    }

    /// The job as if it had this class alone.
    pub fn in_class(&self, class: Arc<Class>, claimable: u32) -> Self {
        let info = self.info.with_class(class, self.info.request.layout).into();
        Self { info, claimable, groups: None, ..self.clone() }
    }

    pub fn class(&self) -> &Arc<Class> {
        &self.info.request.class
    }

    pub fn state(&self) -> JobState {
        match &self.outcome {
            _ if self.running > 0 => JobState::Running,
            Some(outcome) if self.waiting == 0 => outcome.state(),
            _ => JobState::Pending,
        }
    }

    pub fn cancelled_by(&self, task: Option<u32>) -> Option<String> {
        Canceller::find(&self.cancellers, task).map(Into::into)
    }

    /// Whether it may lack a place where another job of its class has one.
    pub fn avoids_nodes(&self) -> bool {
        !self.declined_by.is_empty() || !self.spared.is_empty()
    }

    pub fn spares(&self, node: NodeId, now: WallTime) -> bool {
        self.spared.get(&node).is_some_and(|until| now < *until)
    }

    pub fn is_declined_and_idle(&self) -> bool {
        self.waiting > 0 && self.running == 0 && !self.declined_by.is_empty()
    }
}

impl Keepers {
    pub fn all(&self) -> impl Iterator<Item = NodeId> {
        self.voters.iter().chain(&self.learners).copied()
    }

    pub fn contains(&self, node: NodeId) -> bool {
        self.voters.contains(&node) || self.learners.contains(&node)
    }

    pub fn majority(&self) -> usize {
        self.voters.len() / 2 + 1
    }

    pub fn count_voters(&self, holds: impl Fn(NodeId) -> bool) -> usize {
        self.voters.iter().filter(|&&voter| holds(voter)).count()
    }

    pub fn has_majority(&self, holds: impl Fn(NodeId) -> bool) -> bool {
        self.count_voters(holds) >= self.majority()
    }
}
