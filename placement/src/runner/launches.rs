//! From a grant to its launch. An attempt waits for its payload, and the first node of a multi-node attempt also waits
//! until every other is ready, so that the script starts on all its nodes or on none.

use super::Runner;
use crate::{
    Effect,
    context::Context,
    model::{Cause, ClaimId, LedgerId},
    wire::Ask,
};

impl Runner {
    /// Goes with each renewal too, since a new steward knows nothing of it.
    pub(super) fn tell_ready(&self, ledger: LedgerId, ctx: &mut Context) {
        let ready = self
            .running()
            .filter(|it| (it.awaits_peers && !it.awaits_payload) || (it.is_placeholder() && it.has_started));
        let claims: Vec<ClaimId> = ready.filter(|it| it.job.ledger == ledger).map(|it| it.claim).collect();
        if !claims.is_empty() {
            ctx.ask(ledger, self.links.get(&ledger).map_or(0, |link| link.failures), Ask::Ready(claims));
        }
    }

    pub(super) fn on_go(&mut self, ledger: LedgerId, claim: ClaimId, ctx: &mut Context) {
        if let Some(attempt) = self.attempts.get_mut(&claim).filter(|it| it.job.ledger == ledger) {
            attempt.awaits_peers = false;
            self.launch_if_ready(claim, ctx);
        }
    }

    pub(crate) fn on_staged(&mut self, claim: ClaimId, result: Result<(), Cause>, ctx: &mut Context) {
        let Some(attempt) = self.attempts.get_mut(&claim).filter(|it| it.launch.is_some()) else { return };
        if let Err(cause) = result {
            return self.on_ended(claim, cause.into(), None, ctx);
        }
        attempt.awaits_payload = false;
        let ledger = attempt.job.ledger;
        if attempt.awaits_peers { self.tell_ready(ledger, ctx) } else { self.launch_if_ready(claim, ctx) }
    }

    pub(super) fn launch_if_ready(&mut self, claim: ClaimId, ctx: &mut Context) {
        let attempt = self.attempts.get_mut(&claim).filter(|it| !it.awaits_payload && !it.awaits_peers);
        let Some((mut launch, attempt)) = attempt.and_then(|attempt| Some((attempt.launch.take()?, attempt))) else {
            return;
        };
        let is_late = attempt.deadline.is_some_and(|deadline| ctx.now.time >= deadline);
        let is_held = ctx.shared().queue.is_task_held(attempt.job, attempt.task);
        if is_late || is_held || !self.inventory.can_start(&attempt.allocation, ctx) {
            return self.on_ended(claim, Cause::Unstarted.into(), None, ctx);
        }
        (launch.deadline, attempt.is_launched, attempt.started) = (attempt.deadline, true, ctx.now.wall);
        attempt.save(ctx);
        ctx.journal.require_sync();
        ctx.effects.push(Effect::Launch(launch));
        self.inventory.is_stale = true;
    }

    /// Has the supervisor end an attempt, unless that has not been launched yet.
    pub(super) fn end_by(&mut self, claim: ClaimId, order: Effect, ctx: &mut Context) {
        match self.attempts.get(&claim) {
            Some(attempt) if !attempt.is_launched => self.on_ended(claim, Cause::Unstarted.into(), None, ctx),
            _ => ctx.effects.push(order),
        }
    }
}
