//! The one adapter around the raft crate, which is driven without ticks. Nothing outside this folder names that crate
//! or its protobuf encoding, so a new version, or another crate, needs changes only here.

mod in_flight;
pub mod log;
mod validate;

use std::mem;

use peerq_gossip::{
    NodeId,
    codec::{self, DecodeError},
    journal::Journal,
};
use protobuf::Message as _;
use raft::{
    Config, INVALID_ID, ProgressState, RawNode, SnapshotStatus, StateRole,
    eraftpb::{self, ConfChange, ConfChangeType, EntryType, MessageType},
};

use self::{in_flight::InFlight, log::Log};
use super::state::{Entry, LedgerState};
use crate::{breaks::Break, model::Keepers, policy::keepers::KeeperChange};

/// The crate's own messages, for the simulator to describe and to garble.
#[cfg(feature = "chaos")]
pub mod raft_messages {
    pub use protobuf::{Message as Protobuf, ProtobufEnum};
    pub use raft::eraftpb::{ConfChange, ConfChangeType, Entry, EntryType, Message, MessageType};
}

/// A busy ledger always has a few entries in flight, so "caught up" allows for them.
const CAUGHT_UP_ENTRIES: u64 = 16;

pub struct Raft(RawNode<Log>, InFlight);

/// A peer's message that has passed the checks.
pub struct Incoming(eraftpb::Message);

pub struct Committed(eraftpb::Entry);

/// What is left to do once a batch is in the journal.
pub struct Ready {
    pub messages: Vec<(NodeId, Vec<u8>)>,
    pub committed: Vec<Committed>,
    /// The highest round that a majority has just confirmed, or zero.
    pub confirmed_round: u64,
}

/// Another keeper, as its leader sees it.
pub struct Follower {
    /// It lacks an entry, or the news that one is committed.
    pub is_lagging: bool,
    /// It is near enough to the end of the log to be given a vote.
    pub is_caught_up: bool,
    pub awaits_snapshot: bool,
}

impl Raft {
    pub fn new(me: NodeId, log: Log) -> Result<Self, DecodeError> {
        let config = Config {
            id: me.0,
            applied: log.state.applied,
            pre_vote: true,
            check_quorum: true,
            max_size_per_msg: 256 << 10,
            max_uncommitted_size: 32 << 20,
            // Followers have no use for a commit until the next append or heartbeat brings it.
            skip_bcast_commit: true,
            // The crate's own batching has been seen to make committed entries diverge.
            batch_append: false,
            ..Config::default()
        };
        let node = RawNode::new(&config, log, &slog::Logger::root(slog::Discard, slog::o!()));
        node.map(|node| Self(node, InFlight::default())).map_err(|error| DecodeError::Damaged(error.to_string()))
    }

    pub fn log(&self) -> &Log {
        self.0.store()
    }

    pub fn log_mut(&mut self) -> &mut Log {
        self.0.mut_store()
    }

    pub fn state(&self) -> &LedgerState {
        &self.log().state
    }

    pub fn term(&self) -> u64 {
        self.0.raft.term
    }

    /// The term and index of the last entry.
    pub fn last_entry(&self) -> (u64, u64) {
        (self.0.raft.raft_log.last_term(), self.0.raft.raft_log.last_index())
    }

    pub fn leader(&self) -> Option<NodeId> {
        Some(NodeId(self.0.raft.leader_id)).filter(|leader| leader.0 != INVALID_ID)
    }

    pub fn is_leader(&self) -> bool {
        self.0.raft.state == StateRole::Leader
    }

    pub fn is_voter(&self) -> bool {
        self.0.raft.promotable()
    }

    /// Takes the first term without an election. Nobody can dispute it: all others start from a seed of that term.
    pub fn lead_first_term(&mut self) {
        self.0.raft.become_candidate();
        self.0.raft.become_leader();
        self.0.raft.bcast_append();
    }

    /// Only for a voter: the crate would let a learner win.
    pub fn campaign(&mut self) {
        drop(self.0.campaign());
    }

    pub fn step_down(&mut self) {
        self.0.raft.become_follower(self.0.raft.term, INVALID_ID);
    }

    /// Without ticks, a follower that has a leader refuses votes for ever.
    pub fn forget_leader(&mut self) {
        self.0.raft.leader_id = INVALID_ID;
    }

    /// Does nothing on a follower.
    pub fn send_heartbeats(&mut self) {
        self.0.ping();
    }

    pub fn validate(&self, from: NodeId, bytes: &[u8]) -> Option<Incoming> {
        validate::validate(&self.0.raft, from, bytes).map(Incoming)
    }

    pub fn step(&mut self, message: Incoming) {
        self.1.on_received(&message.0);
        // The only error is a message from a node that is no longer a keeper.
        drop(self.0.step(message.0));
    }

    /// Returns the entry's index, unless Raft refuses it: during a handover, or with too much uncommitted.
    pub fn propose(&mut self, entry: &Entry) -> Option<u64> {
        self.0.propose(Vec::new(), codec::encode(entry)).ok()?;
        Some(self.0.raft.raft_log.last_index())
    }

    /// Asks a majority to confirm that this node still leads. A number must not be used twice in a term.
    pub fn begin_round(&mut self, number: u64) {
        self.0.read_index(number.to_be_bytes().to_vec());
    }

    /// How many keepers are known to have the entry.
    pub fn copies_of(&self, index: u64) -> usize {
        self.0.raft.prs().iter().filter(|(_, progress)| progress.matched >= index).count()
    }

    pub fn follower(&self, node: NodeId) -> Option<Follower> {
        let (progress, log) = (self.0.raft.prs().get(node.0)?, &self.0.raft.raft_log);
        let has_all = progress.matched >= log.last_index();
        let is_near = progress.matched >= log.committed.saturating_sub(CAUGHT_UP_ENTRIES);
        Some(Follower {
            is_lagging: !has_all || progress.committed_index < log.committed,
            // Raft goes on probing a follower that was away until there is an entry to send it.
            is_caught_up: (has_all && !Break::OverlookIdleLearner.is_on())
                || (is_near && progress.state == ProgressState::Replicate),
            awaits_snapshot: progress.state == ProgressState::Snapshot,
        })
    }

    /// Until it is told, the crate sends that follower nothing more.
    pub fn report_lost_snapshot(&mut self, follower: NodeId) {
        self.0.report_snapshot(follower.0, SnapshotStatus::Failure);
    }

    pub fn report_unreachable(&mut self, follower: NodeId) {
        self.0.report_unreachable(follower.0);
    }

    pub fn abort_handover(&mut self) {
        self.0.raft.abort_leader_transfer();
    }

    /// While this holds, a further change would be dropped in silence.
    pub fn is_changing_keepers(&self) -> bool {
        self.0.raft.has_pending_conf() || self.0.raft.lead_transferee.is_some()
    }

    /// It may be refused, and is then for the caller to try again.
    pub fn propose_keeper_change(&mut self, change: KeeperChange) {
        let (change_type, NodeId(node_id)) = match change {
            KeeperChange::HandOver(node) => return self.0.transfer_leader(node.0),
            KeeperChange::MakeLearner(node) => (ConfChangeType::AddLearnerNode, node),
            KeeperChange::Promote(node) => (ConfChangeType::AddNode, node),
            KeeperChange::Remove(node) => (ConfChangeType::RemoveNode, node),
        };
        drop(self.0.propose_conf_change(Vec::new(), ConfChange { change_type, node_id, ..ConfChange::default() }));
    }

    /// If the entry changes the keepers, returns the node that it names and the keepers as they were. A change that
    /// makes no sense is skipped, by every keeper alike.
    pub fn apply_keeper_change(&mut self, Committed(entry): &Committed) -> Option<(NodeId, Keepers)> {
        let data = (entry.entry_type == EntryType::EntryConfChange).then_some(&entry.data)?;
        let change = ConfChange::parse_from_bytes(data).ok()?;
        let result = self.0.apply_conf_change(&change).ok()?;
        let nodes = |ids: &[u64]| ids.iter().copied().map(NodeId).collect();
        let keepers = Keepers { voters: nodes(&result.voters), learners: nodes(&result.learners) };
        Some((NodeId(change.node_id), mem::replace(&mut self.log_mut().state.keepers, keepers)))
    }

    pub fn has_ready(&self) -> bool {
        self.0.has_ready()
    }

    /// Writes the next batch to the journal. The caller applies its entries, and then calls [`Self::finish_ready`].
    pub fn take_ready(&mut self, journal: &mut Journal) -> Ready {
        let mut ready = self.0.ready();
        if !ready.snapshot().is_empty() {
            let state = LedgerState::decode(&ready.snapshot().data).expect("this snapshot was validated");
            self.log_mut().restore(state, journal);
        }
        self.log_mut().append(ready.take_entries(), journal);
        if let Some(hard) = ready.hs() {
            self.log_mut().set_hard_state(hard.clone(), journal);
        }
        if ready.must_sync() {
            journal.require_sync();
        }
        let (committed, reads) = (ready.take_committed_entries(), ready.take_read_states());
        let messages = ready.take_messages().into_iter().chain(ready.take_persisted_messages());
        let mut rest = self.0.advance_append(ready);
        if let Some(commit) = rest.commit_index() {
            self.log_mut().set_commit(commit, journal);
        }
        let encode = |it: eraftpb::Message| (NodeId(it.to), it.write_to_bytes().expect("it encodes into memory"));
        let rounds = reads.into_iter().filter_map(|read| read.request_ctx.try_into().ok().map(u64::from_be_bytes));
        Ready {
            messages: messages.chain(rest.take_messages()).map(|it| encode(self.1.without_repeats(it))).collect(),
            committed: committed.into_iter().chain(rest.take_committed_entries()).map(Committed).collect(),
            confirmed_round: rounds.max().unwrap_or(0),
        }
    }

    pub fn finish_ready(&mut self, journal: &mut Journal) {
        self.0.advance_apply();
        self.log_mut().compact_if_due(journal);
    }
}

impl Incoming {
    pub fn asks_for_vote(&self) -> bool {
        matches!(self.0.msg_type, MessageType::MsgRequestPreVote | MessageType::MsgRequestVote)
    }

    pub fn is_from_leader(&self) -> bool {
        matches!(self.0.msg_type, MessageType::MsgAppend | MessageType::MsgHeartbeat)
    }
}

impl Committed {
    pub fn index_and_term(&self) -> (u64, u64) {
        (self.0.index, self.0.term)
    }

    /// `None` for an entry of Raft's own.
    pub fn decode(&self) -> Result<Option<Entry>, DecodeError> {
        let is_ours = self.0.entry_type == EntryType::EntryNormal && !self.0.data.is_empty();
        is_ours.then(|| codec::decode_whole(&self.0.data)).transpose()
    }
}
