//! Rebuilding a ledger whose majority was forgotten.
//!
//! Those who have a copy ask every remaining member how far its log goes, and which of the ledger's attempts it has.
//! Nothing is rebuilt, and so no job moves, until all have answered. Then the node with the best log adds what the
//! runners and gossip know, and starts again as the only voter.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use peerq_gossip::{NodeId, Time};

use super::{
    consensus::{Raft, log::Log},
    group::Group,
    state::{HIGHEST_INDEX, LedgerState},
};
use crate::{
    context::Context,
    model::{Keepers, LedgerId},
    wire::{HeldAttempt, KeeperMessage, Message, Sent, SurveyReply},
};

/// A rebuilt log goes on this far past the best index and term that survived, and so past any that were lost. A
/// summary's version therefore never goes backwards.
pub const REBUILD_GAP: u64 = 1 << 32;

/// How long a ledger goes without a steward first. An election that can succeed takes far less.
const REBUILD_AFTER: Duration = Duration::from_secs(3);
const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
/// An older answer is not believed, since its sender may have elected a steward since.
const ANSWER_LIFETIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Rebuilds(BTreeMap<LedgerId, Survey>);

struct Survey {
    next_round: Time,
    /// With when each was asked for.
    answers: BTreeMap<NodeId, (Time, SurveyReply)>,
}

type Groups = BTreeMap<LedgerId, Group>;

impl Rebuilds {
    pub fn advance(&mut self, groups: &Groups, ctx: &mut Context) {
        let now = ctx.now.time;
        let mut suspects = suspects(groups, ctx);
        self.0.retain(|ledger, _| suspects.contains_key(ledger));
        while let Some((ledger, gone)) = suspects.pop_first() {
            let survey =
                self.0.entry(ledger).or_insert(Survey { next_round: now + REBUILD_AFTER, answers: BTreeMap::new() });
            let members: Vec<NodeId> = ctx.gossip.members().current().map(|member| member.id()).collect();
            if now >= survey.next_round && members.iter().all(|&member| ctx.gossip.is_up(member)) {
                survey.next_round = now + SURVEY_INTERVAL;
                let is_heard = |node| survey.answers.get(node).is_some_and(|(at, _)| now.since(*at) < ANSWER_LIFETIME);
                let unheard = members.iter().filter(|node| !survey.answers.is_empty() && !is_heard(node));
                unheard.for_each(|&node| ctx.gossip.probe(node));
                let question = KeeperMessage::Survey { sent: ctx.sent_now(), gone };
                members.into_iter().for_each(|member| ctx.send(member, Message::Keeper(ledger, question.clone())));
            }
        }
    }

    /// A seed shows that the ledger has a steward. With it, this node would have the best log of any earlier answer.
    pub fn call_off(&mut self, ledger: LedgerId) {
        self.0.remove(&ledger);
    }

    /// Returns whether the ledger was rebuilt.
    pub fn on_answer(
        &mut self,
        (from, ledger, sent): (NodeId, LedgerId, Sent),
        survey_reply: SurveyReply,
        groups: &mut Groups,
        ctx: &mut Context,
    ) -> bool {
        let Some(survey) = self.0.get_mut(&ledger).filter(|_| sent.generation == ctx.gossip.me().generation) else {
            return false;
        };
        if survey.answers.get(&from).is_none_or(|(asked, _)| *asked <= sent.at) {
            survey.answers.insert(from, (sent.at, survey_reply));
        }
        let Some(state) = survey.rebuilt(ledger, groups.get(&ledger), ctx) else { return false };
        tracing::warn!("ledger {ledger:?} lost its majority, and was rebuilt from the best surviving log");
        groups.get(&ledger).into_iter().for_each(|old| old.raft.log().erase(&mut ctx.journal));
        let term = state.applied_term;
        let log = Log::create(state, term, &mut ctx.journal);
        groups.insert(ledger, Group::new(ctx.me, log).expect("one voter is a sound set of keepers"));
        self.0.remove(&ledger);
        true
    }
}

impl Survey {
    /// The new state, if everyone has answered, the ledger is beyond saving otherwise, and this node is the one to act.
    fn rebuilt(&self, ledger: LedgerId, group: Option<&Group>, ctx: &Context) -> Option<LedgerState> {
        let fresh = |node| self.answers.get(&node).filter(|(asked, _)| ctx.now.time.since(*asked) < ANSWER_LIFETIME);
        let members = ctx.gossip.members().current().map(|member| Some((member.id(), &fresh(member.id())?.1)));
        let answers: BTreeMap<NodeId, &SurveyReply> = members.collect::<Option<_>>()?;
        let own = survey_reply(ledger, group, Vec::new(), ctx);
        let (&best, told) = answers.iter().max_by_key(|(node, survey_reply)| (survey_reply.log, Reverse(**node)))?;
        let is_agreed =
            answers.values().all(|survey_reply| !survey_reply.is_led && survey_reply.summaries == own.summaries);
        let is_stuck = answers.values().any(|survey_reply| survey_reply.is_stuck) || own.log.is_none();
        if best != ctx.me || told.log != own.log || own.is_led || !is_agreed || !is_stuck {
            return None;
        }
        let fact = ctx.shared().ledger(ledger);
        let alone = Keepers { voters: [ctx.me].into(), ..Keepers::default() };
        let mut state = match group {
            Some(group) => group.state().with_entries(group.raft.log().unapplied(), &ctx.shared().queue, ctx.now.wall),
            None => LedgerState::genesis(ledger, fact?.origin, alone.clone(), ctx.now.wall),
        };
        let versions = ctx.shared().queue.all_in(ledger).map(|summary| summary.version);
        let index =
            versions.chain(fact.map(|fact| fact.version)).fold(state.applied, u64::max).saturating_add(REBUILD_GAP);
        let term = answers
            .values()
            .map(|survey_reply| survey_reply.term)
            .fold(state.applied_term, u64::max)
            .saturating_add(REBUILD_GAP);
        if index.max(term) >= HIGHEST_INDEX {
            return None;
        }
        (state.applied, state.applied_term, state.keepers) = (index, term, alone);
        let holdings = answers.iter().map(|(&runner, survey_reply)| (runner, &survey_reply.holdings[..])).collect();
        state.salvage(&ctx.shared().queue, &holdings, ctx.now.wall);
        Some(state)
    }
}

/// This node's answer to a survey.
pub fn survey_reply(ledger: LedgerId, group: Option<&Group>, holdings: Vec<HeldAttempt>, ctx: &Context) -> SurveyReply {
    let mix = |sum: u64, part: u64| (sum ^ part).wrapping_mul(0x100_0000_01b3);
    let parts = ctx.shared().queue.all_in(ledger).flat_map(|summary| [summary.key.index.into(), summary.version]);
    let raft = group.map(|group| &group.raft);
    SurveyReply {
        log: raft.map(Raft::last_entry),
        term: raft.map_or(0, Raft::term),
        is_led: group.is_some_and(Group::is_led) || ctx.shared().is_retired(ledger),
        is_stuck: views(ledger, group, ctx).any(|keepers| {
            keepers.count_voters(|voter| ctx.gossip.members().is_gone(voter))
                > keepers.voters.len().saturating_sub(keepers.majority())
        }),
        summaries: parts.fold(1, mix),
        holdings,
    }
}

/// The ledgers with no steward that this node should ask about, each with its voters that are gone.
fn suspects(groups: &Groups, ctx: &Context) -> BTreeMap<LedgerId, Vec<NodeId>> {
    let members = ctx.gossip.members();
    if !members.has_removals() {
        return BTreeMap::new();
    }
    // Where no copy survives somebody must still end the jobs, and the first member does.
    let is_first = members.current().next().is_some_and(|first| first.id() == ctx.me);
    let told = ctx.shared().open_ledgers().map(|fact| fact.id).filter(|_| is_first);
    let ledgers: BTreeSet<LedgerId> = groups.keys().copied().chain(told).collect();
    let suspect = |ledger| {
        let group = groups.get(&ledger);
        let voters = views(ledger, group, ctx).flat_map(|keepers| keepers.voters.iter().copied());
        // One that was never led may have had its only copy on its origin.
        let unled = ctx.shared().ledger(ledger).filter(|fact| fact.version <= 1).map(|fact| fact.origin);
        let gone: BTreeSet<NodeId> = voters.chain(unled).filter(|&node| ctx.gossip.members().is_gone(node)).collect();
        let is_settled = gone.is_empty() || group.is_some_and(Group::is_led) || ctx.shared().is_retired(ledger);
        (!is_settled).then(|| (ledger, gone.into_iter().collect()))
    };
    ledgers.into_iter().filter_map(suspect).collect()
}

/// The keepers as gossip has them, and as this node's own copy does unless that is a former keeper's.
fn views<'a>(ledger: LedgerId, group: Option<&'a Group>, ctx: &'a Context) -> impl Iterator<Item = &'a Keepers> {
    let fact = ctx.shared().ledger(ledger);
    let counts =
        |state: &&LedgerState| fact.is_none_or(|fact| fact.version <= state.applied || fact.keepers.contains(ctx.me));
    let own = group.map(Group::state).filter(counts).map(|state| &state.keepers);
    own.into_iter().chain(fact.map(|fact| &fact.keepers))
}
