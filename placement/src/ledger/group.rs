//! One keeper's part in one ledger: the raft crate, driven without ticks.
//!
//! An idle ledger sends nothing. The nodes' own heartbeats say when a steward has failed or lost its majority, and
//! only then does anyone campaign or step down.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::{NodeId, Time, codec};
use protobuf::Message as _;
use raft::{
    Config, INVALID_ID, RawNode, StateRole,
    eraftpb::{self, ConfChange, EntryType, MessageType},
};

use super::{
    guard,
    log::Log,
    state::{Change, Entry, LedgerState},
    steward::Steward,
};
use crate::{
    breaks::Break,
    context::Context,
    model::Keepers,
    wire::{KeeperMessage, Message},
};

/// Keepers campaign in turn, this far apart, so that they seldom split the vote.
const CAMPAIGN_STAGGER: Duration = Duration::from_millis(100);
const CAMPAIGN_RETRY: Duration = Duration::from_millis(400);
/// The pace where no majority answers, so that an election could hardly succeed.
const HOPELESS_RETRY: Duration = Duration::from_secs(3);
/// A steward that was asked for a heartbeat has this long to send one.
const DOUBT: Duration = Duration::from_secs(1);
/// A seed can be large, and every message to a blank keeper asks for it again.
const SEED_INTERVAL: Duration = Duration::from_millis(500);

pub type Raft = RawNode<Log>;

pub struct Group {
    pub raft: Raft,
    pub steward: Option<Steward>,
    /// A committed entry that this release cannot read. Skipping it would make keepers disagree.
    pub halted: Option<String>,
    campaign_at: Option<Time>,
    doubted_since: Option<Time>,
    seeded: BTreeMap<NodeId, Time>,
}

impl Group {
    pub fn new(me: NodeId, log: Log) -> Result<Self, raft::Error> {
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
        let raft = RawNode::new(&config, log, &slog::Logger::root(slog::Discard, slog::o!()))?;
        Ok(Self { raft, steward: None, halted: None, campaign_at: None, doubted_since: None, seeded: BTreeMap::new() })
    }

    pub fn state(&self) -> &LedgerState {
        &self.raft.store().state
    }

    pub fn leader(&self) -> Option<NodeId> {
        Some(NodeId(self.raft.raft.leader_id)).filter(|leader| leader.0 != INVALID_ID)
    }

    /// A halted copy counts too: it cannot tell, and must not be rebuilt over.
    pub fn is_led(&self) -> bool {
        self.leader().is_some() || self.halted.is_some()
    }

    /// The keepers as this copy has them, or as gossip does if that is newer.
    pub fn newest_keepers<'a>(&'a self, ctx: &'a Context) -> &'a Keepers {
        let newer = ctx.shared().ledger(self.state().id).filter(|fact| fact.version > self.state().applied);
        newer.map_or(&self.state().keepers, |fact| &fact.keepers)
    }

    /// Takes the first term without an election. Nobody can dispute it: all others start from a seed of that term.
    pub fn lead_first_term(&mut self) {
        self.raft.raft.become_candidate();
        self.raft.raft.become_leader();
        self.raft.raft.bcast_append();
    }

    pub fn seed(&mut self, keeper: NodeId, ctx: &mut Context) {
        let is_due = self.seeded.get(&keeper).is_none_or(|last| ctx.now.time.since(*last) >= SEED_INTERVAL);
        if is_due && keeper != ctx.me && self.state().keepers.contains(keeper) {
            self.seeded.insert(keeper, ctx.now.time);
            self.send(keeper, KeeperMessage::Seed(codec::encode(self.state()).into()), ctx);
        }
    }

    pub fn receive(&mut self, from: NodeId, message: KeeperMessage, ctx: &mut Context) {
        match message {
            _ if self.halted.is_some() => {}
            KeeperMessage::Raft(bytes) => self.step(from, &bytes, ctx),
            KeeperMessage::Blank => self.seed(from, ctx),
            // A steward pokes nobody. One that has lost its vote cannot campaign, so this is all that it ever says.
            KeeperMessage::Poke if self.leader() == Some(from) => self.forget_leader(),
            KeeperMessage::Poke => self.raft.ping(),
            KeeperMessage::Seed(_) | KeeperMessage::Survey { .. } | KeeperMessage::Surveyed(..) => {}
        }
    }

    /// Asks the steward for a heartbeat, and gives up on it if none comes.
    pub fn doubt_leader(&mut self, ctx: &mut Context) {
        if let Some(leader) = self.leader().filter(|&leader| leader != ctx.me) {
            self.doubted_since.get_or_insert(ctx.now.time);
            self.send(leader, KeeperMessage::Poke, ctx);
        }
    }

    pub fn step_down(&mut self) {
        let term = self.raft.raft.term;
        self.raft.raft.become_follower(term, INVALID_ID);
        self.steward = None;
    }

    /// Follows the health of the other keepers. Returns whether to look again soon.
    pub fn watch_steward(&mut self, ctx: &mut Context) -> bool {
        let now = ctx.now.time;
        if self.steward.is_some() {
            if self.state().keepers.has_majority(|voter| !ctx.gossip.has_failed(voter))
                || Break::RenewWithoutQuorum.is_on()
            {
                return false;
            }
            self.step_down();
        }
        if let Some(leader) = self.leader() {
            if !ctx.gossip.has_failed(leader) && self.doubted_since.is_none_or(|since| now < since + DOUBT) {
                self.campaign_at = None;
                return self.doubted_since.is_some();
            }
            self.forget_leader();
        }
        let (keepers, answers) = (&self.state().keepers, |node| ctx.gossip.answers(node));
        let has_hope = keepers.has_majority(answers);
        let ahead = keepers.count_voters(|voter| voter < ctx.me && answers(voter));
        let due = self.campaign_at.get_or_insert(now + CAMPAIGN_STAGGER * ahead as u32);
        if has_hope {
            *due = (*due).min(now + CAMPAIGN_RETRY);
        }
        if now >= *due {
            *due = now + ctx.jittered(if has_hope { CAMPAIGN_RETRY } else { HOPELESS_RETRY });
            return self.look_for_steward(ctx) && has_hope;
        }
        has_hope
    }

    /// Stores, applies and sends whatever Raft has ready. The peer syncs its journal before any of it leaves.
    pub fn drain(&mut self, ctx: &mut Context) {
        let is_led = self.leader().is_some();
        self.raft.mut_store().unrenewed.set_led(is_led, ctx.now.time);
        while self.halted.is_none() && self.raft.has_ready() {
            self.follow_role(ctx);
            let mut ready = self.raft.ready();
            if !ready.snapshot().is_empty() {
                let state = LedgerState::decode(&ready.snapshot().data).expect("the guard decoded this snapshot");
                self.raft.mut_store().restore(state, &mut ctx.journal);
            }
            self.raft.mut_store().append(ready.take_entries(), &mut ctx.journal);
            if let Some(hard) = ready.hs() {
                self.raft.mut_store().set_hard_state(hard.clone(), &mut ctx.journal);
            }
            if ready.must_sync() {
                ctx.journal.require_sync();
            }
            let (mut committed, confirmed) = (ready.take_committed_entries(), ready.take_read_states());
            let mut messages = [ready.take_messages(), ready.take_persisted_messages()].concat();
            let mut rest = self.raft.advance_append(ready);
            if let Some(commit) = rest.commit_index() {
                self.raft.mut_store().set_commit(commit, &mut ctx.journal);
            }
            committed.append(&mut rest.take_committed_entries());
            messages.append(&mut rest.take_messages());
            for message in messages {
                let bytes = message.write_to_bytes().expect("a Raft message encodes into memory");
                self.send(NodeId(message.to), KeeperMessage::Raft(bytes.into()), ctx);
            }
            if let Err(cause) = committed.iter().try_for_each(|entry| self.apply(entry, ctx)) {
                self.step_down();
                self.halted = Some(format!("an entry cannot be read: {cause}"));
                return;
            }
            self.raft.advance_apply();
            self.raft.mut_store().compact_if_due(&mut ctx.journal);
            if let Some(steward) = &mut self.steward {
                steward.after_commits(&mut self.raft, &confirmed, ctx);
            }
        }
    }

    fn step(&mut self, from: NodeId, bytes: &[u8], ctx: &mut Context) {
        let Some(message) = guard::admit(&self.raft.raft, from, bytes) else { return };
        let asks_for_vote = matches!(message.msg_type, MessageType::MsgRequestPreVote | MessageType::MsgRequestVote);
        match self.leader() {
            Some(leader) if asks_for_vote && leader == ctx.me => self.raft.ping(),
            Some(leader) if asks_for_vote && (leader == from || ctx.gossip.has_failed(leader)) => self.forget_leader(),
            // An unticked follower would refuse votes for ever, so it checks that its steward still leads.
            Some(_) if asks_for_vote => self.doubt_leader(ctx),
            _ if matches!(message.msg_type, MessageType::MsgAppend | MessageType::MsgHeartbeat) => {
                self.doubted_since = None;
            }
            _ => {}
        }
        // The only error is a message from a node that is no longer a keeper.
        drop(self.raft.step(message));
    }

    fn forget_leader(&mut self) {
        self.raft.raft.leader_id = INVALID_ID;
        self.doubted_since = None;
    }

    /// Returns false for a node that gossip says is no longer a keeper.
    fn look_for_steward(&mut self, ctx: &mut Context) -> bool {
        let keepers = self.newest_keepers(ctx).clone();
        if keepers.voters.contains(&ctx.me) && self.raft.raft.promotable() {
            drop(self.raft.campaign());
        } else if keepers.contains(ctx.me) {
            keepers.voters.iter().for_each(|&voter| self.send(voter, KeeperMessage::Poke, ctx));
        }
        keepers.voters.contains(&ctx.me)
    }

    fn follow_role(&mut self, ctx: &Context) {
        let leads_term = (self.raft.raft.state == StateRole::Leader).then_some(self.raft.raft.term);
        if self.steward.as_ref().map(Steward::term) != leads_term {
            self.steward = leads_term.map(|term| Steward::new(term, ctx.now.time));
        }
    }

    fn apply(&mut self, entry: &eraftpb::Entry, ctx: &mut Context) -> Result<(), codec::DecodeError> {
        let is_change = entry.entry_type == EntryType::EntryNormal && !entry.data.is_empty();
        let change: Option<Entry> = is_change.then(|| codec::decode(&entry.data)).transpose()?;
        let Log { state, unrenewed, .. } = self.raft.mut_store();
        if entry.term != state.applied_term {
            unrenewed.begin_term(state.attempts().map(|(key, ..)| key), ctx.now.time);
        }
        if let Some(Entry { change: Change::Renewing(keys), .. }) = &change {
            unrenewed.remove(keys);
        }
        (state.applied, state.applied_term) = (entry.index, entry.term);
        let owed = change.and_then(|change| state.apply(change));
        if entry.entry_type == EntryType::EntryConfChange {
            self.change_keepers(&entry.data, ctx);
        }
        if let Some(steward) = &mut self.steward {
            steward.on_applied(&self.raft, owed, ctx);
        }
        Ok(())
    }

    /// A change that makes no sense is skipped, by every keeper alike.
    fn change_keepers(&mut self, bytes: &[u8], ctx: &mut Context) {
        let Ok(change) = ConfChange::parse_from_bytes(bytes) else { return };
        let Ok(result) = self.raft.apply_conf_change(&change) else { return };
        let nodes = |ids: &[u64]| ids.iter().copied().map(NodeId).collect();
        let keepers = Keepers { voters: nodes(&result.voters), learners: nodes(&result.learners) };
        let before = std::mem::replace(&mut self.raft.mut_store().state.keepers, keepers);
        // A keeper that forgot this commit would restart among the wrong voters.
        ctx.journal.require_sync();
        if self.steward.is_some() && !self.raft.raft.promotable() {
            self.step_down();
        }
        if self.steward.is_some() && !before.contains(NodeId(change.node_id)) {
            self.seed(NodeId(change.node_id), ctx);
        }
    }

    fn send(&self, to: NodeId, message: KeeperMessage, ctx: &mut Context) {
        if to != ctx.me {
            ctx.send(to, Message::Keeper(self.state().id, message));
        }
    }
}
