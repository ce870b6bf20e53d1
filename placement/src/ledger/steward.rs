//! The keeper that leads a ledger: it answers origins and runners, and tells gossip what was committed.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    sync::Arc,
    time::Duration,
};

use peerq_gossip::{NodeId, Time};

use super::{
    consensus::{Raft, log::Log},
    declines::Declines,
    job::AttemptKey,
    pending_gangs::PendingGangs,
    permits::Permits,
    pins::Pins,
    state::{Change, Entry, LedgerState, OwedReply, Renewal},
    upkeep::Upkeep,
};
use crate::{
    breaks::Break,
    context::Context,
    model::{ClaimId, Class, JobKey, JobNumber, LedgerFact},
    replicated::shared::Fact,
    wire::{Answer, Ask, Epoch, Message, Sent, Tell},
};

/// How long a submit that only a lone voter holds waits for a learner's copy.
pub const SECOND_COPY_WAIT: Duration = Duration::from_millis(500);
/// Requests that may wait for a round, and rounds that may be open. Past either, the asker has to ask again.
const MAX_UNCONFIRMED: usize = 4096;
const MAX_ROUNDS: usize = 256;

/// A request that is answered only once a majority has confirmed this term, in a round begun after it arrived.
enum Unconfirmed {
    Probe(NodeId, Sent),
    Renew(NodeId, Sent, Vec<ClaimId>),
}

/// Requests that are answered together.
struct Round {
    /// Numbered here, because a reused number and a late reply would let a deposed steward confirm.
    number: u64,
    /// The entry that must be applied first.
    entry: u64,
    requests: Vec<Unconfirmed>,
}

struct Acknowledgement {
    origin: NodeId,
    number: JobNumber,
    entry: u64,
    latest: Time,
}

#[derive(Default)]
pub struct Steward {
    term: u64,
    /// Whether an entry of this term has committed. Until then the state may be behind, and nothing is done.
    is_ready: bool,
    pub(super) elected: Time,
    /// When each attempt was last mentioned by its runner, or else granted.
    pub(super) heard: BTreeMap<AttemptKey, Time>,
    /// Attempts whose expiry is in the log and not yet applied. No lease is renewed for them.
    pub(super) expiring: BTreeSet<AttemptKey>,
    pub(super) pins: Pins,
    /// The latest epoch that each pinned attempt's runner has repeated.
    pub(super) unpinned: BTreeMap<AttemptKey, Epoch>,
    pub(super) upkeep: Upkeep,
    pub(super) declines: Declines,
    /// The keeper through which an asker last spoke, where that was not direct.
    relays: BTreeMap<NodeId, NodeId>,
    unconfirmed: Vec<Unconfirmed>,
    rounds: VecDeque<Round>,
    rounds_begun: u64,
    rounds_confirmed: u64,
    acknowledgements: Vec<Acknowledgement>,
    /// Submits in the log that are not yet applied, by entry. Logging a resent one again would slow a slow ledger more.
    logged_submits: VecDeque<(u64, JobNumber)>,
    /// Claims in the log that are not yet applied, by entry.
    pub(super) logged_claims: VecDeque<(u64, AttemptKey, Arc<Class>)>,
    pub(super) pending_gangs: PendingGangs,
    pub(super) permits: Permits,
    /// The parts of multi-node attempts whose runners have said that they are ready.
    pub(super) ready: BTreeSet<AttemptKey>,
}

impl Steward {
    pub fn new(term: u64, now: Time) -> Self {
        Self { term, elected: now, pins: Pins::new(term), ..Self::default() }
    }

    pub fn term(&self) -> u64 {
        self.term
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready
    }

    /// Whether someone waits on the other keepers.
    pub fn is_waiting(&self) -> bool {
        !self.rounds.is_empty() || !self.acknowledgements.is_empty()
    }

    pub fn on_ask(&mut self, raft: &mut Raft, (through, asker): (NodeId, NodeId), ask: Ask, ctx: &mut Context) {
        if through == asker {
            self.relays.remove(&asker);
        } else {
            self.relays.insert(asker, through);
        }
        let state = raft.state();
        match ask {
            _ if self.unconfirmed.len() >= MAX_UNCONFIRMED => {}
            Ask::Probe(sent) => self.unconfirmed.push(Unconfirmed::Probe(asker, sent)),
            Ask::Renew(sent, claims) => {
                self.heard.extend(claims.iter().map(|&claim| ((asker, claim), ctx.now.time)));
                if Break::RenewWithoutQuorum.is_on() && self.is_ready {
                    return self.confirm(raft.log(), Unconfirmed::Renew(asker, sent, claims), ctx);
                }
                self.unconfirmed.push(Unconfirmed::Renew(asker, sent, claims));
            }
            _ if !self.is_ready => {}
            Ask::Submit(info, _) if state.closed || state.numbered(info.number).is_some() => {
                self.on_applied(raft, Some(OwedReply::Submit { origin: asker, number: info.number }), ctx);
                self.acknowledge(raft, ctx);
            }
            Ask::Submit(info, _) if self.logged_submits.iter().any(|(_, number)| *number == info.number) => {}
            Ask::Submit(info, payload) => {
                if info.origin == asker && info.request.check().is_ok() {
                    let number = info.number;
                    self.declines.note_submit(number, ctx.now.time);
                    self.logged_submits
                        .extend(propose(raft, Change::submit(info, payload), ctx).map(|it| (it, number)));
                }
            }
            Ask::Update(update) => self.on_update(raft, asker, update, ctx),
            Ask::Ready(claims) => self.on_ready(state, asker, &claims, ctx),
            Ask::Unpinned(claim, epoch) => {
                if epoch == self.pins.epoch() && state.attempt((asker, claim)).is_some() {
                    self.unpinned.insert((asker, claim), epoch);
                }
            }
            Ask::Started(claims) => {
                let is_news = |key: &AttemptKey| state.attempt(*key).is_some_and(|(job, _)| !job.has_run);
                let keys: Vec<AttemptKey> = claims.into_iter().map(|claim| (asker, claim)).filter(is_news).collect();
                if !keys.is_empty() {
                    propose(raft, Change::Started(keys), ctx);
                }
            }
        }
    }

    /// Starts one round for all the requests that have arrived since the last.
    pub fn begin_round(&mut self, raft: &mut Raft, ctx: &Context) {
        if !self.is_ready || self.unconfirmed.is_empty() || self.rounds.len() >= MAX_ROUNDS {
            return;
        }
        let (requests, Log { state, unrenewed, .. }) = (mem::take(&mut self.unconfirmed), raft.log());
        let mut firsts = BTreeSet::new();
        for request in &requests {
            if let Unconfirmed::Renew(runner, _, claims) = request {
                let keys = claims.iter().map(|&claim| (*runner, claim));
                firsts.extend(keys.filter(|&key| unrenewed.contains(key) && state.attempt(key).is_some()));
            }
        }
        let entry = (!firsts.is_empty()).then(|| propose(raft, Change::Renewing(Vec::from_iter(firsts)), ctx));
        self.rounds_begun += 1;
        self.rounds.push_back(Round { number: self.rounds_begun, entry: entry.flatten().unwrap_or(0), requests });
        raft.begin_round(self.rounds_begun);
    }

    pub fn on_applied(&mut self, raft: &Raft, owed: Option<OwedReply>, ctx: &mut Context) {
        let state = raft.state();
        while self.logged_claims.pop_front_if(|(entry, ..)| *entry <= state.applied).is_some() {}
        while self.logged_submits.pop_front_if(|(entry, _)| *entry <= state.applied).is_some() {}
        self.pending_gangs.forget_applied(state.applied);
        match owed {
            // An earlier steward's entry. Whoever waits for it asks again.
            _ if state.applied_term != self.term => {}
            None => {}
            Some(OwedReply::Submit { origin, number }) => {
                let latest = ctx.now.time + SECOND_COPY_WAIT;
                self.acknowledgements.push(Acknowledgement { origin, number, entry: state.applied, latest });
            }
            Some(OwedReply::Answer(runner, answer)) => self.answer(state, runner, answer, ctx),
            Some(OwedReply::Answers(answers)) => {
                answers.into_iter().for_each(|(runner, it)| self.answer(state, runner, it, ctx))
            }
            Some(OwedReply::Settled(keys)) => keys.iter().for_each(|key| _ = self.expiring.remove(key)),
        }
    }

    pub fn after_commits(&mut self, raft: &mut Raft, confirmed_round: u64, ctx: &mut Context) {
        if raft.state().applied_term != self.term {
            return;
        }
        let is_new = !mem::replace(&mut self.is_ready, true);
        if is_new && !raft.state().is_recording() {
            propose(raft, Change::StartRecording, ctx);
        }
        ctx.has_new_records |= !raft.state().unarchived_positions().is_empty();
        announce(&mut raft.log_mut().state, is_new, ctx);
        self.acknowledge(raft, ctx);
        self.rounds_confirmed = self.rounds_confirmed.max(confirmed_round);
        let (latest, applied) = (self.rounds_confirmed, raft.state().applied);
        while let Some(round) = self.rounds.pop_front_if(|round| round.number <= latest && round.entry <= applied) {
            round.requests.into_iter().for_each(|request| self.confirm(raft.log(), request, ctx));
        }
    }

    pub fn acknowledge(&mut self, raft: &Raft, ctx: &mut Context) {
        let state = raft.state();
        for waiting in mem::take(&mut self.acknowledgements) {
            let Some(summary) = state.numbered(waiting.number).and_then(|index| state.summary(index)) else {
                self.tell(state, waiting.origin, Tell::Full(waiting.number), ctx);
                continue;
            };
            let copies = raft.copies_of(waiting.entry).max(state.keepers.majority());
            let expects_copy = state.keepers.learners.iter().any(|&learner| !ctx.gossip.has_failed(learner));
            if copies < 2 && expects_copy && ctx.now.time < waiting.latest {
                self.acknowledgements.push(waiting);
            } else {
                self.tell(state, waiting.origin, Tell::Accepted { summary, copies }, ctx);
            }
        }
    }

    pub fn tell(&self, state: &LedgerState, asker: NodeId, tell: Tell, ctx: &mut Context) {
        let relay = self.relays.get(&asker).copied().filter(|&keeper| !ctx.gossip.has_failed(keeper));
        ctx.send(relay.unwrap_or(asker), Message::Tell { ledger: state.id, asker, tell });
    }

    fn answer(&mut self, state: &LedgerState, runner: NodeId, answer: Answer, ctx: &mut Context) {
        let grants = answer.granted.iter().flat_map(|job| &job.grants);
        self.heard.extend(grants.map(|grant| ((runner, grant.claim), ctx.now.time)));
        answer.ended.iter().for_each(|&claim| _ = self.heard.remove(&(runner, claim)));
        self.tell(state, runner, Tell::Answer(answer), ctx);
    }

    fn confirm(&self, Log { state, unrenewed, .. }: &Log, request: Unconfirmed, ctx: &mut Context) {
        match request {
            Unconfirmed::Probe(origin, sent) => {
                self.tell(state, origin, Tell::Probed { sent, is_open: !state.closed }, ctx)
            }
            Unconfirmed::Renew(runner, sent, claims) => {
                let (mut live, mut dead) = (Vec::new(), Vec::new());
                for claim in claims {
                    match state.renewal((runner, claim), self.expiring.contains(&(runner, claim)), self.pins) {
                        Renewal::Live(_) if unrenewed.contains((runner, claim)) => {}
                        Renewal::Live(mode) => live.push((claim, mode)),
                        Renewal::Expiring => {}
                        Renewal::Dead => dead.push(claim),
                    }
                }
                let stamp = (self.pins.epoch(), state.applied);
                self.tell(state, runner, Tell::Renewed { sent, stamp, live, dead }, ctx);
            }
        }
    }
}

pub fn propose(raft: &mut Raft, change: Change, ctx: &Context) -> Option<u64> {
    raft.propose(&Entry { at: ctx.now.wall, change })
}

pub fn fact(state: &LedgerState, steward: NodeId) -> LedgerFact {
    let LedgerState { id, origin, .. } = *state;
    LedgerFact {
        id,
        version: state.applied,
        origin,
        keepers: state.keepers.clone(),
        steward,
        retired_with: None,
        unknown: Default::default(),
    }
}

/// A new steward goes over every job, since the last may have died before it told anyone.
fn announce(state: &mut LedgerState, is_new_steward: bool, ctx: &mut Context) {
    let mut changed = state.take_changed();
    if is_new_steward {
        changed.extend(0..state.job_count());
        // If gossip has lost one with its writer, runners would not follow it, and a later change might not outrank it.
        for (index, amended) in state.unfinished().flat_map(|(index, job)| job.amendments().map(move |it| (index, it)))
        {
            ctx.gossip.write(Fact::Amendment(JobKey { ledger: state.id, index }, amended.clone()));
        }
    }
    for index in changed {
        for page in state.take_pages(index, is_new_steward) {
            if ctx.shared().queue.page(page.job, page.page).map_or(&[][..], |told| &told.runs) != page.runs {
                ctx.gossip.write(Fact::Tasks(page.into()));
            }
        }
        let told = ctx.shared().queue.get(JobKey { ledger: state.id, index }).cloned();
        let is_news = told.as_ref().map(|told| told.version) < state.job(index).map(|job| job.version);
        if let Some(summary) = is_news.then(|| state.summary(index)).flatten() {
            // With more voters an entry is on this disk before any other can help to commit it.
            if state.keepers.voters.len() == 1 {
                ctx.unsynced.note(summary.key, told);
            }
            ctx.gossip.write(Fact::Job(summary));
        }
    }
    if is_new_steward || ctx.shared().ledger(state.id).is_none_or(|told| told.keepers != state.keepers) {
        ctx.gossip.write(Fact::Ledger(fact(state, ctx.me)));
    }
}
