//! How a steward answers runners' claims and endings.

use std::sync::Arc;

use peerq_gossip::NodeId;

use super::{
    chores::requested_changes,
    group::Raft,
    job::AttemptKey,
    state::{Change, LedgerState},
    steward::{Steward, propose},
};
use crate::{
    breaks::Break,
    context::Context,
    model::{ClaimId, Class},
    policy::Caps,
    wire::{REPORT_ITEMS, Report, Tell},
};

impl Steward {
    /// The claims in the log and the musters, each of which will take one task.
    pub fn open_claims(&self) -> impl Iterator<Item = &Arc<Class>> {
        self.logged_claims.iter().map(|(.., class)| class).chain(self.musters.classes())
    }

    /// `granting` is what the other ledgers that this node leads are about to grant.
    pub(super) fn on_report(
        &mut self,
        raft: &mut Raft,
        runner: NodeId,
        report: Report,
        granting: &[Arc<Class>],
        ctx: &mut Context,
    ) {
        let Report { endings, mut claims, answers_nudge, .. } = report;
        if endings.len().max(claims.len()) > REPORT_ITEMS {
            return;
        }
        if ctx.missing_cancels.delay_starts(ctx.now.time) {
            // The runner sends them again.
            claims.clear();
        }
        if !claims.is_empty() {
            // The ledger picks the task, and must not pick one that this node knows to be cancelled or held.
            requested_changes(&raft.store().state, ctx).into_iter().for_each(|change| _ = propose(raft, change, ctx));
        }
        let state = &raft.store().state;
        let (claims, settled) = self.sift(state, (runner, !endings.is_empty()), &claims, granting, ctx);
        if !settled.is_empty() {
            // Nothing would change, so this answer needs no entry.
            self.tell(state, runner, Tell::Answer(state.answer(runner, settled.into_iter(), Vec::new())), ctx);
        }
        if answers_nudge {
            self.musters.note_answer(runner);
        }
        if !endings.is_empty() || !claims.is_empty() {
            let pinned = self.duties.pins(state, ctx.now.time);
            let change = Change::Report { runner, endings, claims: claims.clone(), pinned };
            if let Some(entry) = propose(raft, change, ctx) {
                self.logged_claims.extend(claims.into_iter().map(|(claim, class)| (entry, (runner, claim), class)));
            }
        }
        self.settle_musters(raft, ctx);
    }

    pub(super) fn settle_musters(&mut self, raft: &mut Raft, ctx: &mut Context) {
        let (applied, pinned) = (raft.store().state.applied, self.duties.pins(&raft.store().state, ctx.now.time));
        let log = |class, parts| propose(raft, Change::Gang { class, parts, pinned }, ctx);
        for (runner, claim) in self.musters.settle((applied, ctx.now.time), log) {
            let state = &raft.store().state;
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

    /// Returns the claims to log, and those whose answer is known. The rest wait for an entry or a muster.
    fn sift(
        &mut self,
        state: &LedgerState,
        (runner, has_endings): (NodeId, bool),
        claims: &[(ClaimId, Arc<Class>)],
        granting: &[Arc<Class>],
        ctx: &Context,
    ) -> (Vec<(ClaimId, Arc<Class>)>, Vec<ClaimId>) {
        let (mut to_log, mut settled) = (Vec::new(), Vec::new());
        let mut caps = Caps::of(ctx.shared());
        let open: Vec<Arc<Class>> = if caps.apply() { self.open_claims().cloned().collect() } else { Vec::new() };
        open.iter().chain(granting).for_each(|class| caps.spend(class, 1));
        for (claim, class) in claims {
            let key: AttemptKey = (runner, *claim);
            let is_new = state.attempt(key).is_none();
            if is_new
                && (self.logged_claims.iter().any(|(_, logged, _)| *logged == key) || self.musters.enlist(key, class))
            {
                continue;
            }
            if is_new && !class.is_gang() && state.may_grant(class, runner, has_endings) && caps.check(class).is_ok() {
                caps.spend(class, 1);
                to_log.push((*claim, class.clone()));
            } else {
                settled.push(*claim);
            }
        }
        (to_log, settled)
    }
}
