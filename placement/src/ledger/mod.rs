//! The ledgers that this node keeps.
//!
//! A ledger is a Raft group that holds up to 1,024 jobs of one origin. It alone decides who may run a task, and how
//! the task ended.

mod chores;
mod declines;
mod duties;
mod group;
mod guard;
pub(crate) mod job;
pub(crate) mod log;
mod musters;
mod nudges;
pub(crate) mod pins;
pub(crate) mod rebuild;
mod reports;
mod roster;
pub(crate) mod state;
mod steward;
mod unrenewed;

use std::{collections::BTreeMap, mem, time::Duration};

use peerq_gossip::{NodeId, State, Time, codec::DecodeError, journal::Records};

pub use self::duties::EXPIRY_MARGIN;
use self::{group::Group, log::Log, nudges::Nudges, rebuild::Rebuilds, roster::Roster, state::LedgerState};
use crate::{
    breaks::Break,
    context::Context,
    model::{Keepers, LedgerId},
    policy::keepers::{self, MAX_VOTERS, Standing},
    pruner::Pruner,
    shared::Fact,
    wire::{Ask, Holding, KeeperMessage, Message, Witness},
};

/// How often a ledger that has something unsettled is looked at. A settled one waits for the next round of pings.
const RESTLESS_INTERVAL: Duration = Duration::from_millis(100);

pub struct Ledgers {
    groups: BTreeMap<LedgerId, Group>,
    roster: Roster,
    nudges: Nudges,
    rebuilds: Rebuilds,
    next_upkeep: Time,
    /// Whether tasks or room may have appeared since the last nudges.
    should_nudge: bool,
    asked: Vec<LedgerId>,
    /// How many ledgers this start has opened.
    opened: u64,
    pruner: Pruner,
}

impl Ledgers {
    pub(crate) fn recover(me: NodeId, records: &Records) -> Result<Self, DecodeError> {
        let mut groups = BTreeMap::new();
        for log in Log::recover_all(records)? {
            let id = log.state.id;
            groups.insert(id, Group::new(me, log).map_err(|error| DecodeError::Damaged(error.to_string()))?);
        }
        Ok(Self {
            groups,
            roster: Roster::default(),
            nudges: Nudges::default(),
            rebuilds: Rebuilds::default(),
            next_upkeep: Time::default(),
            should_nudge: false,
            asked: Vec::new(),
            opened: 0,
            pruner: Pruner::default(),
        })
    }

    /// Only writes to the journal, for the next recovery to read.
    pub(crate) fn skip_attempts(mut self, highest: u32, ctx: &mut Context) {
        let entry = state::Entry { at: ctx.now.wall, change: state::Change::SkipAttempts(highest) };
        self.groups.values_mut().for_each(|group| group.raft.mut_store().append_alone(&entry, &mut ctx.journal));
    }

    pub fn kept(&self) -> impl Iterator<Item = (LedgerId, &Keepers)> {
        self.groups.iter().map(|(id, group)| (*id, &group.state().keepers))
    }

    pub(crate) fn kept_bytes(&self) -> usize {
        self.groups.values().map(|group| group.state().kept_bytes()).sum()
    }

    pub fn halted(&self) -> impl Iterator<Item = &str> {
        self.groups.values().filter_map(|group| group.halted.as_deref())
    }

    /// Whether this node still has a vote that it could hand to another.
    pub(crate) fn has_vote_to_give_up(&self, ctx: &Context) -> bool {
        let is_movable = |keepers: &Keepers| {
            let has_preemptor = self.roster.candidates(keepers, ctx).iter().any(|it| it.standing == Standing::Answers);
            keepers.voters.contains(&ctx.me) && has_preemptor && keepers.has_majority(|voter| ctx.gossip.answers(voter))
        };
        self.groups.values().any(|group| is_movable(group.newest_keepers(ctx)))
    }

    /// Whether any ledger counts on this node, even one that it has no copy of yet.
    pub(crate) fn has_vote(&self, ctx: &Context) -> bool {
        let unseeded =
            ctx.shared().open_ledgers().filter(|fact| !self.groups.contains_key(&fact.id)).map(|fact| &fact.keepers);
        let kept = self.groups.values().map(|group| group.newest_keepers(ctx));
        kept.chain(unseeded).any(|keepers| keepers.voters.contains(&ctx.me))
    }

    pub(crate) fn witness(&mut self, ledger: LedgerId, holdings: Vec<Holding>, ctx: &mut Context) -> Witness {
        self.groups.get_mut(&ledger).into_iter().for_each(|group| group.doubt_leader(ctx));
        rebuild::witness(ledger, self.groups.get(&ledger), holdings, ctx)
    }

    /// Opens a ledger with a full set of keepers, from the nodes that answer now.
    pub(crate) fn open(&mut self, ctx: &mut Context) -> LedgerId {
        let alone = Keepers { voters: [ctx.me].into(), ..Keepers::default() };
        let mut keepers = keepers::choose(&Keepers::default(), &self.roster.candidates(&alone, ctx), ctx.me);
        if keepers.voters.is_empty() {
            keepers = alone;
        } else if !keepers.contains(ctx.me) {
            keepers.learners.insert(ctx.me);
        }
        let leads = keepers.voters.contains(&ctx.me);
        let steward = keepers.voters.first().copied().filter(|_| !leads).unwrap_or(ctx.me);
        // Ids run on from a random one, so that one range can name all of a start's ledgers once they are pruned.
        self.opened += 1;
        let id = LedgerId(ctx.gossip.me().boot.wrapping_add(self.opened));
        let state = LedgerState::genesis(id, ctx.me, keepers.clone(), ctx.now.wall);
        ctx.gossip.write(Fact::Ledger(steward::fact(&state, steward)));
        let log = Log::create(state, u64::from(!leads), &mut ctx.journal);
        let mut group = Group::new(ctx.me, log).expect("a new ledger's keepers are sound");
        keepers.all().for_each(|keeper| group.seed(keeper, ctx));
        if leads {
            group.lead_first_term();
        }
        group.drain(ctx);
        self.groups.insert(id, group);
        self.look_soon(ctx.now.time);
        id
    }

    pub(crate) fn on_message(&mut self, from: NodeId, ledger: LedgerId, message: KeeperMessage, ctx: &mut Context) {
        self.look_soon(ctx.now.time);
        match (self.groups.get_mut(&ledger), message) {
            (_, KeeperMessage::Surveyed(sent, witness)) => {
                if self.rebuilds.on_answer((from, ledger, sent), witness, &mut self.groups, ctx) {
                    self.look_now();
                }
            }
            (Some(group), message) => {
                let applied = group.state().applied;
                group.receive(from, message, ctx);
                group.drain(ctx);
                if group.steward.is_some() {
                    self.should_nudge |= group.state().applied != applied;
                    self.asked.push(ledger);
                }
            }
            // The tombstone keeps a late seed from bringing the ledger back.
            (None, _) if ctx.shared().is_retired(ledger) && !Break::ReviveRetiredLedger.is_on() => {}
            (None, KeeperMessage::Seed(bytes)) => self.take_seed(ledger, &bytes, ctx),
            (None, KeeperMessage::Blank) => {}
            (None, _) => ctx.send(from, Message::Keeper(ledger, KeeperMessage::Blank)),
        }
    }

    pub(crate) fn on_ask(&mut self, from: NodeId, ledger: LedgerId, asker: NodeId, mut ask: Ask, ctx: &mut Context) {
        let others =
            self.groups.iter().filter(|(id, _)| **id != ledger).filter_map(|(_, group)| group.steward.as_ref());
        let granting: Vec<_> = others.flat_map(|steward| steward.open_claims()).cloned().collect();
        let Some(group) = self.groups.get_mut(&ledger) else { return };
        let Some(steward) = &mut group.steward else {
            // Passed on once only, so that two keepers who disagree cannot loop.
            if let Some(leader) = group.leader().filter(|&leader| from == asker && leader != ctx.me) {
                ctx.send(leader, Message::Ask { ledger, asker, ask });
            }
            return;
        };
        if let Ask::Report(report) = &mut ask {
            self.should_nudge = true;
            if let Some(load) = report.load.take() {
                ctx.gossip.state_mut().merge(Fact::Load(asker, load));
            }
            if report.answers_nudge {
                self.nudges.answered(asker, ledger, !report.claims.is_empty(), ctx.now.time);
            }
        }
        steward.on_ask(&mut group.raft, (from, asker), ask, &granting, ctx);
        group.drain(ctx);
        self.asked.push(ledger);
        self.look_soon(ctx.now.time);
    }

    /// Something that stewards act on has changed: a node's health, a cancel, a decline or a tombstone.
    pub(crate) fn look_now(&mut self) {
        (self.next_upkeep, self.should_nudge) = (Time::default(), true);
    }

    pub(crate) fn plan_again(&mut self) {
        self.should_nudge = true;
    }

    /// A keeper that cannot write can promise nothing, so the others must go on without it.
    pub(crate) fn on_disk_failure(&mut self) {
        self.groups.values_mut().for_each(Group::step_down);
        // The latest outcomes may be out of view until then, and their time in the queue has not begun.
        self.pruner = Pruner::default();
    }

    pub(crate) fn advance(&mut self, ctx: &mut Context) {
        if ctx.now.time >= self.next_upkeep {
            self.upkeep(ctx);
        }
        for ledger in mem::take(&mut self.asked) {
            let Some(group) = self.groups.get_mut(&ledger) else { continue };
            group.steward.iter_mut().for_each(|steward| {
                steward.begin_round(&mut group.raft, ctx);
                steward.acknowledge(&group.raft, ctx);
            });
            group.drain(ctx);
        }
        if mem::take(&mut self.should_nudge) {
            self.nudges.send(&mut self.groups, ctx);
            if !self.nudges.is_idle() {
                self.look_soon(ctx.now.time);
            }
        }
    }

    pub(crate) fn next_deadline(&self) -> Time {
        self.next_upkeep
    }

    fn look_soon(&mut self, now: Time) {
        self.next_upkeep = self.next_upkeep.min(now + RESTLESS_INTERVAL);
    }

    fn upkeep(&mut self, ctx: &mut Context) {
        self.roster.update(ctx);
        let mut is_restless = false;
        for (id, group) in self.groups.iter_mut().filter(|(_, group)| group.halted.is_none()) {
            group.drain(ctx);
            is_restless |= group.watch_steward(ctx);
            group.drain(ctx);
            if let Some(steward) = &mut group.steward {
                is_restless |= steward.do_duties(&mut group.raft, &self.roster, ctx);
                group.drain(ctx);
                self.asked.push(*id);
            }
        }
        self.erase_retired(ctx);
        self.pruner.advance(ctx);
        self.rebuilds.advance(&self.groups, ctx);
        let fellows = self.groups.values().flat_map(|group| group.state().keepers.all().chain(group.leader()));
        let is_short =
            self.groups.values().any(|it| it.steward.is_some() && it.state().keepers.voters.len() < MAX_VOTERS);
        let recruits = if is_short { roster::recruits(ctx) } else { Vec::new() };
        ctx.gossip.watch_also(fellows.chain(recruits).collect());
        // Renewals bring an upkeep ten times a second, and change no plan.
        self.should_nudge |= !self.nudges.is_idle();
        self.next_upkeep = if is_restless { ctx.now.time + RESTLESS_INTERVAL } else { Time::NEVER };
    }

    /// The tombstone and the outcomes reach the disk in the transaction that erases the log.
    fn erase_retired(&mut self, ctx: &mut Context) {
        let retired: Vec<_> = self.groups.extract_if(.., |id, _| ctx.shared().is_history(*id)).collect();
        for (_, group) in retired {
            group.raft.store().erase(&mut ctx.journal);
            ctx.gossip.save(&mut ctx.journal);
            ctx.gossip.hurry();
        }
    }

    /// Committed state is safe to take from any keeper: a node that had none has promised nothing in this ledger.
    fn take_seed(&mut self, ledger: LedgerId, bytes: &[u8], ctx: &mut Context) {
        let Some(state) = LedgerState::from_peer(bytes) else { return };
        if state.id == ledger && state.keepers.contains(ctx.me) {
            let term = state.applied_term;
            let group = Group::new(ctx.me, Log::create(state, term, &mut ctx.journal));
            self.rebuilds.call_off(ledger);
            self.groups.insert(ledger, group.expect("a decoded ledger's keepers are sound"));
        }
    }
}
