//! The ledgers that this node keeps.
//!
//! A ledger is a Raft group that holds up to 1,024 jobs of one origin. It alone decides who may run a task, and how
//! the task ended.

mod arbiter;
pub(crate) mod consensus;
mod declines;
pub(crate) mod estimate;
mod group;
pub(crate) mod job;
mod job_changes;
mod keeper_pool;
mod nudges;
mod pending_gangs;
mod permits;
pub(crate) mod pins;
pub(crate) mod rebuild;
pub(crate) mod state;
pub mod steward;
mod unrenewed;
mod updates;
mod upkeep;

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use peerq_gossip::{NodeId, State, Time, codec::DecodeError, journal::Records};

pub use self::job::EXPIRY_MARGIN;
use self::{
    arbiter::Arbiter, consensus::log::Log, group::Group, keeper_pool::KeeperPool, nudges::Nudges, rebuild::Rebuilds,
    state::LedgerState,
};
use crate::{
    breaks::Break,
    context::Context,
    model::{JobInfo, JobKey, Keepers, LedgerId, PayloadRef, Positions},
    policy::keepers::{self, Availability, MAX_VOTERS},
    pruner::Pruner,
    replicated::shared::Fact,
    wire::{Ask, HeldAttempt, KeeperMessage, Message, SurveyReply, Tally},
};

/// How often a ledger that has something unsettled is looked at. A settled one waits for the next round of pings.
const UNSETTLED_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Ledgers {
    groups: BTreeMap<LedgerId, Group>,
    keeper_pool: KeeperPool,
    nudges: Nudges,
    arbiter: Arbiter,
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
        let groups = Log::recover_all(records)?.into_iter().map(|log| Ok((log.state.id, Group::new(me, log)?)));
        Ok(Self { groups: groups.collect::<Result<_, DecodeError>>()?, ..Self::default() })
    }

    /// Only writes to the journal, for the next recovery to read.
    pub(crate) fn append_alone(&mut self, change: state::Change, ctx: &mut Context) {
        let entry = state::Entry { at: ctx.now.wall, change };
        self.groups.values_mut().for_each(|group| group.raft.log_mut().append_alone(&entry, &mut ctx.journal));
    }

    pub fn kept(&self) -> impl Iterator<Item = (LedgerId, &Keepers)> {
        self.groups.iter().map(|(id, group)| (*id, &group.state().keepers))
    }

    /// It rises with every change to this node's copy of the ledger.
    pub fn applied(&self, ledger: LedgerId) -> Option<u64> {
        Some(self.groups.get(&ledger)?.state().applied)
    }

    /// Of the ledger's unfinished jobs.
    pub fn payloads(&self, ledger: LedgerId) -> impl Iterator<Item = (JobKey, &Arc<JobInfo>, &Arc<PayloadRef>)> {
        let jobs = self.groups.get(&ledger).into_iter().flat_map(|group| group.state().unfinished());
        jobs.filter_map(move |(index, job)| Some((JobKey { ledger, index }, &job.info, job.payload.as_ref()?)))
    }

    pub fn payload(&self, job: JobKey) -> Option<&Arc<PayloadRef>> {
        self.groups.get(&job.ledger)?.state().job(job.index)?.payload.as_ref()
    }

    /// The ledger's records below this number are in three archives.
    pub fn archived(&self, ledger: LedgerId) -> Option<u64> {
        Some(self.groups.get(&ledger)?.state().archived_below())
    }

    pub(crate) fn logged_payloads(&self) -> impl Iterator<Item = (u32, Arc<PayloadRef>)> {
        let entries = self.groups.values().flat_map(|group| group.raft.log().unapplied());
        entries.filter_map(|(_, entry)| match entry?.change {
            state::Change::Submit(info, payload, _) => Some((info.user.uid, payload)),
            _ => None,
        })
    }

    pub(crate) fn states(&self) -> impl Iterator<Item = &LedgerState> {
        self.groups.values().map(Group::state)
    }

    /// The positions of the records that this node, as steward, has to get archived.
    pub(crate) fn unarchived_positions(&self) -> Positions {
        let led = self.groups.values().filter(|group| group.steward.as_ref().is_some_and(|it| it.is_ready()));
        let mut all = Positions::default();
        led.for_each(|group| all.add(&group.state().unarchived_positions()));
        all
    }

    /// `safe_below` says up to which number a ledger's waiting records have been archived.
    pub(crate) fn mark_archived(&mut self, safe_below: impl Fn(&Positions) -> Option<u64>, ctx: &mut Context) {
        for group in self.groups.values_mut() {
            let Some(steward) = group.steward.as_mut().filter(|steward| steward.is_ready()) else { continue };
            if let Some(below) = safe_below(&group.raft.state().unarchived_positions()) {
                steward.mark_archived(&mut group.raft, below, ctx);
                group.drain(ctx);
                self.next_upkeep = self.next_upkeep.min(ctx.now.time + UNSETTLED_INTERVAL);
            }
        }
    }

    pub fn halted(&self) -> impl Iterator<Item = &str> {
        self.groups.values().filter_map(|group| group.halted.as_deref())
    }

    /// Whether this node still has a vote that it could hand to another.
    pub(crate) fn has_vote_to_give_up(&self, ctx: &Context) -> bool {
        let is_movable = |keepers: &Keepers| {
            let has_successor =
                self.keeper_pool.candidates(keepers, ctx).iter().any(|it| it.availability == Availability::Answers);
            keepers.voters.contains(&ctx.me) && has_successor && keepers.has_majority(|voter| ctx.gossip.answers(voter))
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

    pub(crate) fn survey_reply(
        &mut self,
        ledger: LedgerId,
        holdings: Vec<HeldAttempt>,
        ctx: &mut Context,
    ) -> SurveyReply {
        self.groups.get_mut(&ledger).into_iter().for_each(|group| group.doubt_leader(ctx));
        rebuild::survey_reply(ledger, self.groups.get(&ledger), holdings, ctx)
    }

    /// A full set of keepers for a new ledger, from the nodes that answer now.
    pub(crate) fn new_keepers(&self, ctx: &Context) -> Keepers {
        let alone = Keepers { voters: [ctx.me].into(), ..Keepers::default() };
        let mut keepers = keepers::choose(&Keepers::default(), &self.keeper_pool.candidates(&alone, ctx), ctx.me);
        if keepers.voters.is_empty() {
            keepers = alone;
        } else if !keepers.contains(ctx.me) {
            keepers.learners.insert(ctx.me);
        }
        keepers
    }

    pub(crate) fn open(&mut self, ctx: &mut Context) -> LedgerId {
        let keepers = self.new_keepers(ctx);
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
            group.raft.lead_first_term();
        }
        group.drain(ctx);
        self.groups.insert(id, group);
        self.look_soon(ctx.now.time);
        id
    }

    pub(crate) fn on_message(&mut self, from: NodeId, ledger: LedgerId, message: KeeperMessage, ctx: &mut Context) {
        self.look_soon(ctx.now.time);
        match (self.groups.get_mut(&ledger), message) {
            (_, KeeperMessage::Surveyed(sent, survey_reply)) => {
                if self.rebuilds.on_answer((from, ledger, sent), survey_reply, &mut self.groups, ctx) {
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
        let Some(group) = self.groups.get_mut(&ledger) else { return };
        let Some(steward) = &mut group.steward else {
            // Passed on once only, so that two keepers who disagree cannot loop.
            if let Some(leader) = group.raft.leader().filter(|&leader| from == asker && leader != ctx.me) {
                ctx.send(leader, Message::Ask { ledger, asker, ask });
            }
            return;
        };
        if let Ask::Update(update) = &mut ask {
            self.should_nudge = true;
            if let Some(load) = update.load.take() {
                ctx.gossip.state_mut().merge(Fact::Load(asker, load));
            }
            if update.answers_nudge {
                self.nudges.answered(asker, ledger, !update.claims.is_empty(), ctx.now.time);
            }
        }
        steward.on_ask(&mut group.raft, (from, asker), ask, ctx);
        group.drain(ctx);
        self.asked.push(ledger);
        self.look_soon(ctx.now.time);
    }

    pub(crate) fn on_tally(&mut self, from: NodeId, ledger: LedgerId, tally: Tally, ctx: &mut Context) {
        self.arbiter.on_tally(from, ledger, tally, ctx);
    }

    pub(crate) fn on_permits(&mut self, ledger: LedgerId, stamp: (u64, u64), granted: &[u32], ctx: &mut Context) {
        let Some(group) = self.groups.get_mut(&ledger) else { return };
        let Some(steward) = &mut group.steward else { return };
        self.should_nudge |= !steward.permits.waiting.is_empty();
        steward.on_permits(&mut group.raft, stamp, if self.arbiter.is_settled(ctx) { granted } else { &[] }, ctx);
        group.drain(ctx);
        self.asked.push(ledger);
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
        if self.arbiter.chosen.is_some() != ctx.shared().settings.has_caps() {
            self.arbiter.choose(ctx);
        }
        for ledger in mem::take(&mut self.asked) {
            let Some(group) = self.groups.get_mut(&ledger) else { continue };
            group.steward.iter_mut().for_each(|steward| {
                steward.begin_round(&mut group.raft, ctx);
                steward.acknowledge(&group.raft, ctx);
                steward.send_tally(&mut group.raft, self.arbiter.chosen, ctx);
                self.should_nudge |= steward.permits.forget_refusals(ctx.now.time);
                if !steward.permits.is_idle() {
                    self.next_upkeep = self.next_upkeep.min(ctx.now.time + UNSETTLED_INTERVAL);
                }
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
        self.next_upkeep = self.next_upkeep.min(now + UNSETTLED_INTERVAL);
    }

    fn upkeep(&mut self, ctx: &mut Context) {
        self.keeper_pool.update(ctx);
        self.arbiter.choose(ctx);
        ctx.absence.update(&ctx.gossip, ctx.now.time);
        let mut is_unsettled = false;
        for (id, group) in self.groups.iter_mut().filter(|(_, group)| group.halted.is_none()) {
            group.drain(ctx);
            is_unsettled |= group.watch_steward(ctx);
            group.drain(ctx);
            if let Some(steward) = &mut group.steward {
                is_unsettled |= steward.do_upkeep(&mut group.raft, &self.keeper_pool, ctx);
                group.drain(ctx);
                self.asked.push(*id);
            }
        }
        self.erase_retired(ctx);
        self.pruner.advance(ctx);
        self.rebuilds.advance(&self.groups, ctx);
        let other_keepers =
            self.groups.values().flat_map(|group| group.state().keepers.all().chain(group.raft.leader()));
        let is_short =
            self.groups.values().any(|it| it.steward.is_some() && it.state().keepers.voters.len() < MAX_VOTERS);
        let recruits = if is_short { keeper_pool::recruits(ctx) } else { Vec::new() };
        ctx.gossip.watch_also(other_keepers.chain(recruits).collect());
        // Renewals bring an upkeep ten times a second, and change no plan.
        self.should_nudge |= !self.nudges.is_idle();
        self.next_upkeep = if is_unsettled { ctx.now.time + UNSETTLED_INTERVAL } else { Time::NEVER };
    }

    /// The tombstone and the outcomes reach the disk in the transaction that erases the log.
    fn erase_retired(&mut self, ctx: &mut Context) {
        let retired: Vec<_> = self.groups.extract_if(.., |id, _| ctx.shared().is_history(*id)).collect();
        for (_, group) in retired {
            group.raft.log().erase(&mut ctx.journal);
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
