//! One keeper's part in one ledger: elections, seeds, and applying what is committed.
//!
//! An idle ledger sends nothing. The nodes' own heartbeats say when a steward has failed or lost its majority, and
//! only then does anyone campaign or step down.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::{NodeId, Time, codec};

use super::{
    consensus::{Committed, Raft, log::Log},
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
const NO_QUORUM_RETRY: Duration = Duration::from_secs(3);
/// A steward that was asked for a heartbeat has this long to send one.
const HEARTBEAT_WAIT: Duration = Duration::from_secs(1);
/// A seed can be large, and every message to a blank keeper asks for it again.
const SEED_INTERVAL: Duration = Duration::from_millis(500);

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
    pub fn new(me: NodeId, log: Log) -> Result<Self, codec::DecodeError> {
        let raft = Raft::new(me, log)?;
        Ok(Self { raft, steward: None, halted: None, campaign_at: None, doubted_since: None, seeded: BTreeMap::new() })
    }

    pub fn state(&self) -> &LedgerState {
        self.raft.state()
    }

    /// A halted copy counts too: it cannot tell, and must not be rebuilt over.
    pub fn is_led(&self) -> bool {
        self.raft.leader().is_some() || self.halted.is_some()
    }

    /// The keepers as this copy has them, or as gossip does if that is newer.
    pub fn newest_keepers<'a>(&'a self, ctx: &'a Context) -> &'a Keepers {
        let newer = ctx.shared().ledger(self.state().id).filter(|fact| fact.version > self.state().applied);
        newer.map_or(&self.state().keepers, |fact| &fact.keepers)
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
            // A steward never asks for a heartbeat. One that has lost its vote cannot campaign, so this is all that it ever says.
            KeeperMessage::RequestHeartbeat if self.raft.leader() == Some(from) => self.forget_leader(),
            KeeperMessage::RequestHeartbeat => self.raft.send_heartbeats(),
            KeeperMessage::Seed(_) | KeeperMessage::Survey { .. } | KeeperMessage::Surveyed(..) => {}
        }
    }

    /// Asks the steward for a heartbeat, and gives up on it if none comes.
    pub fn doubt_leader(&mut self, ctx: &mut Context) {
        if let Some(leader) = self.raft.leader().filter(|&leader| leader != ctx.me) {
            self.doubted_since.get_or_insert(ctx.now.time);
            self.send(leader, KeeperMessage::RequestHeartbeat, ctx);
        }
    }

    pub fn step_down(&mut self) {
        self.raft.step_down();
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
        if let Some(leader) = self.raft.leader() {
            if !ctx.gossip.has_failed(leader) && self.doubted_since.is_none_or(|since| now < since + HEARTBEAT_WAIT) {
                self.campaign_at = None;
                return self.doubted_since.is_some();
            }
            self.forget_leader();
        }
        let (keepers, answers) = (&self.state().keepers, |node| ctx.gossip.answers(node));
        let has_quorum = keepers.has_majority(answers);
        let ahead = keepers.count_voters(|voter| voter < ctx.me && answers(voter));
        let due = self.campaign_at.get_or_insert(now + CAMPAIGN_STAGGER * ahead as u32);
        if has_quorum {
            *due = (*due).min(now + CAMPAIGN_RETRY);
        }
        if now >= *due {
            *due = now + ctx.jittered(if has_quorum { CAMPAIGN_RETRY } else { NO_QUORUM_RETRY });
            return self.look_for_steward(ctx) && has_quorum;
        }
        has_quorum
    }

    /// Stores, applies and sends whatever Raft has ready. The peer syncs its journal before any of it leaves.
    pub fn drain(&mut self, ctx: &mut Context) {
        let is_led = self.raft.leader().is_some();
        self.raft.log_mut().unrenewed.set_led(is_led, ctx.now.time);
        while self.halted.is_none() && self.raft.has_ready() {
            self.follow_role(ctx);
            let ready = self.raft.take_ready(&mut ctx.journal);
            for (to, bytes) in ready.messages {
                self.send(to, KeeperMessage::Raft(bytes.into()), ctx);
            }
            if let Err(cause) = ready.committed.iter().try_for_each(|entry| self.apply(entry, ctx)) {
                self.step_down();
                self.halted = Some(format!("an entry cannot be read: {cause}"));
                return;
            }
            self.raft.finish_ready(&mut ctx.journal);
            if let Some(steward) = &mut self.steward {
                steward.after_commits(&mut self.raft, ready.confirmed_round, ctx);
            }
        }
    }

    fn step(&mut self, from: NodeId, bytes: &[u8], ctx: &mut Context) {
        let Some(message) = self.raft.validate(from, bytes) else { return };
        let asks_for_vote = message.asks_for_vote();
        match self.raft.leader() {
            Some(leader) if asks_for_vote && leader == ctx.me => self.raft.send_heartbeats(),
            Some(leader) if asks_for_vote && (leader == from || ctx.gossip.has_failed(leader)) => self.forget_leader(),
            // An unticked follower would refuse votes for ever, so it checks that its steward still leads.
            Some(_) if asks_for_vote => self.doubt_leader(ctx),
            _ if message.is_from_leader() => self.doubted_since = None,
            _ => {}
        }
        self.raft.step(message);
    }

    fn forget_leader(&mut self) {
        self.raft.forget_leader();
        self.doubted_since = None;
    }

    /// Returns false for a node that gossip says is no longer a keeper.
    fn look_for_steward(&mut self, ctx: &mut Context) -> bool {
        let keepers = self.newest_keepers(ctx).clone();
        if keepers.voters.contains(&ctx.me) && self.raft.is_voter() {
            self.raft.campaign();
        } else if keepers.contains(ctx.me) {
            keepers.voters.iter().for_each(|&voter| self.send(voter, KeeperMessage::RequestHeartbeat, ctx));
        }
        keepers.voters.contains(&ctx.me)
    }

    fn follow_role(&mut self, ctx: &Context) {
        let leads_term = self.raft.is_leader().then_some(self.raft.term());
        if self.steward.as_ref().map(Steward::term) != leads_term {
            self.steward = leads_term.map(|term| Steward::new(term, ctx.now.time));
        }
    }

    fn apply(&mut self, entry: &Committed, ctx: &mut Context) -> Result<(), codec::DecodeError> {
        let ((index, term), change) = (entry.index_and_term(), entry.decode()?);
        let Log { state, unrenewed, .. } = self.raft.log_mut();
        if term != state.applied_term {
            unrenewed.begin_term(state.attempts().map(|(key, ..)| key), ctx.now.time);
        }
        if let Some(Entry { change: Change::Renewing(keys), .. }) = &change {
            unrenewed.remove(keys);
        }
        (state.applied, state.applied_term) = (index, term);
        let owed = change.and_then(|change| state.apply(change));
        if let Some((node, before)) = self.raft.apply_keeper_change(entry) {
            self.on_keepers_changed(node, &before, ctx);
        }
        if let Some(steward) = &mut self.steward {
            steward.on_applied(&self.raft, owed, ctx);
        }
        Ok(())
    }

    fn on_keepers_changed(&mut self, node: NodeId, before: &Keepers, ctx: &mut Context) {
        // A keeper that forgot this commit would restart among the wrong voters.
        ctx.journal.require_sync();
        if self.steward.is_some() && !self.raft.is_voter() {
            self.step_down();
        }
        if self.steward.is_some() && !before.contains(node) {
            self.seed(node, ctx);
        }
    }

    fn send(&self, to: NodeId, message: KeeperMessage, ctx: &mut Context) {
        if to != ctx.me {
            ctx.send(to, Message::Keeper(self.state().id, message));
        }
    }
}
