//! A runner's side of its leases: renewing them, and freezing what it may no longer run.

use std::time::Duration;

use peerq_gossip::Time;

use super::Runner;
use crate::{
    Effect,
    breaks::Break,
    context::Context,
    model::{ClaimId, LedgerId, limits},
    wire::{Ask, Epoch, Mode, Sent},
};

const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

/// The steward counts a whole lease from no earlier than `sent`. A tenth less allows for clocks' different rates.
pub fn deadline(sent: Time, lease: Duration) -> Time {
    if Break::SkipFreeze.is_on() {
        return Time::NEVER;
    }
    sent + if Break::IgnoreClockDrift.is_on() { lease } else { lease / 10 * 9 }
}

/// Whether to obey an answer. An older one could pin an attempt that the ledger has since unpinned.
pub fn is_current<T: Ord>(stamp: T, latest: T) -> bool {
    stamp >= latest || Break::ObeyLatePin.is_on()
}

impl Runner {
    pub(super) fn shortest_lease(&self, ledger: LedgerId) -> Option<Duration> {
        self.running().filter(|attempt| attempt.job.ledger == ledger).map(|attempt| attempt.info.lease).min()
    }

    /// A short lease is renewed more often, so that it survives a lost message or two.
    pub(super) fn schedule_renewal(&mut self, ledger: LedgerId, lease: Duration, now: Time) {
        let due = now + RENEWAL_INTERVAL.min(lease.max(*limits::LEASE.start()) / 5);
        let link = self.links.entry(ledger).or_default();
        link.renew_at = Some(link.renew_at.map_or(due, |earlier| earlier.min(due)));
    }

    pub(super) fn renew(&mut self, ledger: LedgerId, ctx: &mut Context) {
        let shortest = self.shortest_lease(ledger);
        let Some(link) = self.links.get_mut(&ledger) else { return };
        let Some(lease) = link.renew_at.take_if(|due| ctx.now.time >= *due).and(shortest) else { return };
        link.failures += usize::from(std::mem::replace(&mut link.awaits_renewal, true));
        let failures = link.failures;
        let claims = self.running().filter(|attempt| attempt.job.ledger == ledger).map(|attempt| attempt.claim);
        ctx.ask(ledger, failures, Ask::Renew(ctx.sent_now(), claims.collect()));
        self.tell_ready(ledger, ctx);
        self.tell_started(ledger, ctx);
        self.schedule_renewal(ledger, lease, ctx.now.time);
    }

    pub(super) fn on_renewed(
        &mut self,
        ledger: LedgerId,
        (sent, stamp): (Sent, (Epoch, u64)),
        live: &[(ClaimId, Mode)],
        dead: &[ClaimId],
        ctx: &mut Context,
    ) {
        // An answer to an earlier generation may be about a clock that has since been reset.
        if sent.generation != ctx.gossip.me().generation || sent.at > ctx.now.time {
            return;
        }
        self.links.entry(ledger).or_default().awaits_renewal = false;
        for &(claim, mode) in live {
            let running = self.attempts.get_mut(&claim).filter(|it| it.job.ledger == ledger && it.outcome.is_none());
            let Some(attempt) = running.filter(|attempt| is_current(stamp, attempt.renewed)) else { continue };
            attempt.renewed = stamp;
            let freezes = attempt.info.freezes() && mode == Mode::Leased;
            if std::mem::replace(&mut attempt.freezes, freezes) != freezes {
                attempt.save(ctx);
            }
            let renewed = attempt.deadline.max(Some(deadline(sent.at, attempt.info.lease)));
            attempt.deadline = renewed.filter(|_| attempt.info.freezes() && mode != Mode::Pinned);
            attempt.is_frozen &= attempt.deadline.is_some_and(|deadline| ctx.now.time >= deadline);
            ctx.effects.push(match attempt.deadline {
                Some(deadline) if mode == Mode::Unpinning => Effect::Unpin(claim, deadline, stamp.0),
                deadline => Effect::Extend(claim, deadline),
            });
        }
        let ours = self.running().filter(|attempt| attempt.job.ledger == ledger && dead.contains(&attempt.claim));
        for claim in ours.map(|attempt| attempt.claim).collect::<Vec<_>>() {
            self.end_by(claim, Effect::Kill(claim), ctx);
        }
    }

    /// The daemon's own deadline would not do, as it ends with the daemon.
    pub(crate) fn on_unpinned(&self, claim: ClaimId, epoch: Epoch, ctx: &mut Context) {
        let Some(ledger) = self.attempts.get(&claim).map(|attempt| attempt.job.ledger) else { return };
        ctx.ask(ledger, self.links.get(&ledger).map_or(0, |link| link.failures), Ask::Unpinned(claim, epoch));
    }

    /// The supervisor does the same on its own clock, so that either of the two is enough.
    pub(super) fn freeze_overdue(&mut self, ctx: &mut Context) {
        for attempt in self.attempts.values_mut().filter(|attempt| attempt.outcome.is_none() && !attempt.is_frozen) {
            if attempt.deadline.is_some_and(|deadline| ctx.now.time >= deadline) {
                attempt.is_frozen = true;
                ctx.effects.push(Effect::Freeze(attempt.claim));
            }
        }
    }
}
