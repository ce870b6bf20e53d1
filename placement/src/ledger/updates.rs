//! How a steward answers runners' claims and endings.

use std::sync::Arc;

use peerq_gossip::NodeId;

use super::{
    consensus::Raft,
    job::AttemptKey,
    job_changes::requested_changes,
    permits::Verdict,
    state::{Change, LedgerState},
    steward::{Steward, propose},
};
use crate::{
    breaks::Break,
    context::Context,
    model::{ClaimId, Class},
    wire::{MAX_UPDATE_ITEMS, RunnerUpdate, Tell},
};

impl Steward {
    /// The claims in the log, those that wait for a permit, and the pending gangs, each of which will take one task.
    pub fn open_claims(&self) -> impl Iterator<Item = &Arc<Class>> {
        let waiting = self.permits.waiting.iter().map(|(_, class)| class);
        self.logged_claims.iter().map(|(.., class)| class).chain(waiting).chain(self.pending_gangs.classes())
    }

    pub(super) fn on_update(&mut self, raft: &mut Raft, runner: NodeId, update: RunnerUpdate, ctx: &mut Context) {
        let RunnerUpdate { endings, mut claims, answers_nudge, details, .. } = update;
        if endings.len().max(claims.len()).max(details.len()) > MAX_UPDATE_ITEMS {
            return;
        }
        if ctx.missing_cancels.delay_starts(ctx.now.time) {
            // The runner sends them again.
            claims.clear();
        }
        if !claims.is_empty() {
            // The ledger picks the task, and must not pick one that this node knows to be cancelled or held.
            requested_changes(raft.state(), ctx).into_iter().for_each(|change| _ = propose(raft, change, ctx));
        }
        let state = raft.state();
        let (claims, settled) = self.sort_claims(state, (runner, !endings.is_empty()), &claims, ctx);
        if !settled.is_empty() {
            // Nothing would change, so this answer needs no entry.
            self.tell(state, runner, Tell::Answer(state.answer(runner, settled.into_iter(), Vec::new())), ctx);
        }
        if answers_nudge {
            self.pending_gangs.note_answer(runner);
        }
        if !endings.is_empty() || !claims.is_empty() {
            let pinned = self.upkeep.pins(state, ctx.now.time);
            let change = Change::Update { runner, endings, claims: claims.clone(), pinned, details };
            if let Some(entry) = propose(raft, change, ctx) {
                self.logged_claims.extend(claims.into_iter().map(|(claim, class)| (entry, (runner, claim), class)));
            }
        }
        self.settle_gangs(raft, ctx);
    }

    pub(super) fn settle_gangs(&mut self, raft: &mut Raft, ctx: &mut Context) {
        let (applied, pinned) = (raft.state().applied, self.upkeep.pins(raft.state(), ctx.now.time));
        let log = |class, parts| {
            self.permits.take(&class, ctx).then(|| propose(raft, Change::Gang { class, parts, pinned }, ctx))?
        };
        for (runner, claim) in self.pending_gangs.settle((applied, ctx.now.time), log) {
            let state = raft.state();
            self.tell(state, runner, Tell::Answer(state.answer(runner, [claim].into_iter(), Vec::new())), ctx);
        }
    }

    pub(super) fn on_ready(&mut self, state: &LedgerState, runner: NodeId, claims: &[ClaimId], ctx: &mut Context) {
        for key in claims.iter().map(|&claim| (runner, claim)) {
            let Some((job, attempt)) = state.attempt(key).filter(|(job, it)| !job.is_halting(it.place)) else {
                continue;
            };
            let (is_news, parts) = (self.ready.insert(key), job.peers(attempt.place));
            let first = parts.first().filter(|first| is_news || **first == key);
            let are_all_ready = parts.iter().all(|part| self.ready.contains(part)) || Break::StartGangEarly.is_on();
            if let Some(&(node, claim)) = first.filter(|_| are_all_ready) {
                self.tell(state, node, Tell::Go(claim), ctx);
            }
        }
    }

    /// Returns the claims to log, and those whose answer is known. The rest wait for an entry, a permit or a gang.
    fn sort_claims(
        &mut self,
        state: &LedgerState,
        (runner, has_endings): (NodeId, bool),
        claims: &[(ClaimId, Arc<Class>)],
        ctx: &Context,
    ) -> (Vec<(ClaimId, Arc<Class>)>, Vec<ClaimId>) {
        let (mut to_log, mut settled) = (Vec::new(), Vec::new());
        for (claim, class) in claims {
            let key: AttemptKey = (runner, *claim);
            let is_new = state.attempt(key).is_none();
            if is_new
                && (self.logged_claims.iter().any(|(_, logged, _)| *logged == key)
                    || self.permits.waiting.iter().any(|(waiting, _)| *waiting == key)
                    || self.pending_gangs.add_claim(key, class))
            {
                continue;
            }
            let is_grantable = is_new && !class.is_gang() && state.may_grant(class, runner, has_endings);
            match if is_grantable { self.permits.judge(key, class, ctx) } else { Verdict::Deny } {
                Verdict::Log => to_log.push((*claim, class.clone())),
                Verdict::Wait => {}
                Verdict::Deny => settled.push(*claim),
            }
        }
        (to_log, settled)
    }
}
