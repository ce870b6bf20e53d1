//! An attempt's life on its runner, from the start record to the ledger's acknowledgement of its ending.

use std::{collections::BTreeSet, mem, time::Duration};

use peerq_gossip::journal;

use super::{
    Attempt, Hold, Runner, leases,
    state::{ATTEMPTS, Claim},
};
use crate::{
    Effect, Launch,
    context::Context,
    model::{Cause, ClaimId, EndedAttempt, JobKey, Keepers, LedgerFact, LedgerId, Outcome},
    replicated::shared::Fact,
    wire::{Ask, Grant, GrantedJob, HeldAttempt},
};

impl Attempt {
    pub fn is_placeholder(&self) -> bool {
        self.is_placeholder
    }

    pub fn is_launched(&self) -> bool {
        self.is_launched
    }

    pub(super) fn holds_resources(&self) -> bool {
        self.outcome.is_none() || self.hold.is_some()
    }

    pub(super) fn save(&self, ctx: &mut Context) {
        ctx.journal.put(journal::key(ATTEMPTS, &[self.claim.0]), self);
    }
}

impl Runner {
    pub(super) fn start(&mut self, claim: Claim, job: &GrantedJob, grant: &Grant, version: u64, ctx: &mut Context) {
        let (key, info) = (JobKey { ledger: claim.ledger, index: job.index }, &job.info);
        let freezes = info.freezes() && !grant.pinned;
        let is_first = grant.peers.first() == Some(&(ctx.me, grant.claim));
        let mut attempt = Attempt {
            claim: grant.claim,
            job: key,
            task: info.task_at(grant.place),
            number: grant.attempt,
            allocation: claim.allocation,
            started: ctx.now.wall,
            outcome: None,
            info: info.clone(),
            peers: grant.peers.clone(),
            pause: None,
            is_placeholder: !grant.peers.is_empty() && !is_first,
            version,
            freezes,
            is_launched: false,
            paused_for: Duration::ZERO,
            requeue: None,
            observed: None,
            awaits_payload: false,
            awaits_peers: is_first,
            launch: None,
            has_started: false,
            was_warned: false,
            wants_to_resume: false,
            stop_at: None,
            is_stopping: false,
            deadline: freezes.then(|| leases::deadline(claim.sent, info.lease)),
            renewed: Default::default(),
            is_frozen: false,
            hold: None,
            is_reported: false,
            is_acknowledged: false,
        };
        let is_in_time = attempt.deadline.is_none_or(|deadline| ctx.now.time < deadline);
        let can_start = is_in_time && self.inventory.can_start(&attempt.allocation, ctx);
        let launch = Box::new(Launch {
            claim: grant.claim,
            job: key,
            info: info.clone(),
            payload: job.payload.clone(),
            task: attempt.task,
            attempt: grant.attempt,
            allocation: attempt.allocation.clone(),
            deadline: attempt.deadline,
            peers: grant.peers.clone(),
            is_placeholder: attempt.is_placeholder,
        });
        let is_cancelled = ctx.shared().queue.is_task_cancelled(key, attempt.task);
        let hang = self.repeated_hang(&attempt);
        if is_cancelled || !can_start || ctx.shared().queue.is_task_held(key, attempt.task) || hang.is_some() {
            self.attempts.insert(grant.claim, attempt);
            let cause = (is_cancelled && grant.peers.is_empty()).then_some(Cause::Cancelled).or(hang);
            let cause = cause.unwrap_or(Cause::Unstarted);
            return self.on_ended(grant.claim, cause.into(), None, ctx);
        }
        attempt.awaits_payload = !(ctx.is_staged)(&launch);
        let is_waiting = attempt.awaits_payload || is_first;
        if is_waiting {
            ctx.effects.extend(attempt.awaits_payload.then(|| Effect::Stage(launch.clone())));
            // This need not be synced: a claim that a restart finds no record of is given back, as this one would be.
            attempt.save(ctx);
        }
        attempt.launch = Some(launch);
        self.attempts.insert(grant.claim, attempt);
        self.schedule_renewal(key.ledger, info.lease, ctx.now.time);
        if is_waiting {
            // An order to stop can overtake the grant. A launched attempt follows its orders once it has started.
            self.follow_orders(key, ctx);
            self.tell_ready(key.ledger, ctx);
        }
        self.launch_if_ready(grant.claim, ctx);
    }

    pub(crate) fn on_started(&mut self, claim: ClaimId, ctx: &mut Context) {
        let Some(attempt) = self.attempts.get_mut(&claim).filter(|attempt| attempt.outcome.is_none()) else { return };
        attempt.has_started = true;
        self.hangs.note_start(attempt);
        let (job, is_placeholder) = (attempt.job, attempt.is_placeholder());
        if is_placeholder {
            self.tell_ready(job.ledger, ctx);
        } else if ctx.shared().queue.is_start_awaited(job) {
            self.tell_started(job.ledger, ctx);
        }
        self.follow_orders(job, ctx);
    }

    /// A grant is no start, as it may be declined. Only a start that another job waits for is worth an entry.
    pub(super) fn tell_started(&self, ledger: LedgerId, ctx: &mut Context) {
        let started = self.running().filter(|it| it.job.ledger == ledger && it.has_started && !it.is_placeholder);
        let awaited = started.filter(|attempt| ctx.shared().queue.is_start_awaited(attempt.job));
        let claims: Vec<ClaimId> = awaited.map(|attempt| attempt.claim).collect();
        if !claims.is_empty() {
            ctx.ask(ledger, self.links.get(&ledger).map_or(0, |link| link.failures), Ask::Started(claims));
        }
    }

    /// The ending need not be synced before it is reported: the supervisor keeps it until it is.
    pub(crate) fn on_ended(&mut self, claim: ClaimId, outcome: Outcome, hold: Option<Hold>, ctx: &mut Context) {
        // Nobody knows when a lost attempt ended, so it keeps what it was last counted as.
        if !outcome.cause.nothing_ran() && outcome.cause != Cause::Lost {
            self.count_gpu_time(Some(claim), ctx);
        }
        let Some(attempt) = self.attempts.get_mut(&claim).filter(|attempt| attempt.outcome.is_none()) else {
            if self.unsaved.iter().all(|record| record.claim != claim) {
                ctx.effects.push(Effect::Forget(claim));
            }
            return self.on_hold(claim, hold, ctx);
        };
        self.inventory.note_launch(attempt, &outcome.cause, ctx.now.time);
        self.hangs.note_ending(attempt, &outcome.cause, ctx.now);
        let Attempt { job, task, number, started, is_placeholder, .. } = *attempt;
        let (outcome, ended) = (attempt.interpret(outcome, ctx), ctx.now.wall);
        if !outcome.cause.nothing_ran() {
            self.inventory.charge(attempt, ctx);
        }
        // The gossiped inventory is there at once after a restart, before the hardware has been looked at.
        let mut details = attempt.describe(ctx.shared().machine(ctx.me), outcome.usage.as_deref(), ended);
        details.cancelled_by = ctx.shared().queue.cancelled_by(job, task).filter(|_| outcome.cause == Cause::Cancelled);
        attempt.observed = (!outcome.cause.nothing_ran()).then(|| details.into());
        (attempt.outcome, attempt.launch) = (Some(outcome.clone()), None);
        attempt.save(ctx);
        self.unsaved.push(EndedAttempt { claim, job, task, attempt: number, started, ended, outcome, is_placeholder });
        self.links.entry(job.ledger).or_default().has_news = true;
        self.on_hold(claim, hold, ctx);
    }

    pub(crate) fn on_hold(&mut self, claim: ClaimId, hold: Option<Hold>, ctx: &mut Context) {
        let Some(attempt) = self.attempts.get_mut(&claim).filter(|attempt| attempt.outcome.is_some()) else { return };
        if hold.is_none() {
            self.scan.look_now();
        }
        attempt.hold = hold;
        self.inventory.is_stale = true;
        self.remove_if_done(claim, ctx);
    }

    /// A supervisor has connected, and holds these runs. Whatever else was started here is gone.
    pub(crate) fn on_supervised(&mut self, held: &BTreeSet<ClaimId>, ctx: &mut Context) {
        // A launch that has not left yet goes to this supervisor. Calling it lost would run its task twice.
        let is_on_its_way = |claim: &ClaimId| {
            ctx.effects.iter().any(|it| matches!(it, Effect::Launch(launch) if launch.claim == *claim))
        };
        let missing =
            self.attempts().filter(|it| !held.contains(&it.claim) && !is_on_its_way(&it.claim) && it.launch.is_none());
        let missing: Vec<_> =
            missing.map(|it| (it.claim, if it.is_launched { Cause::Lost } else { Cause::Unstarted })).collect();
        let last_seen = self.last_seen.take();
        for (claim, cause) in missing {
            // Nobody is charged for the time that the machine was off. A pause already covers it.
            if let Some((attempt, seen)) =
                self.attempts.get_mut(&claim).filter(|it| it.suspended_since().is_none()).zip(last_seen)
            {
                attempt.paused_for += ctx.now.wall.since(seen.max(attempt.running_since(ctx.now.wall)));
            }
            self.on_ended(claim, cause.into(), None, ctx);
        }
        ctx.effects.extend(held.iter().filter(|claim| !self.attempts.contains_key(claim)).map(|&it| Effect::Kill(it)));
        self.repeat_orders(ctx);
        self.set_supervised(true);
    }

    /// Starts whose records did not reach the disk are given back, and nothing more is claimed.
    pub(crate) fn on_disk_failure(&mut self, unlaunched: &[ClaimId], ctx: &mut Context) {
        unlaunched.iter().for_each(|&claim| self.on_ended(claim, Cause::Unstarted.into(), None, ctx));
        self.claims.clear();
        self.withdraw_orders(ctx);
        self.refresh();
    }

    /// Lists a ledger's attempts for whoever rebuilds it. Open claims are dropped, so that no late grant adds one.
    pub(crate) fn declare(&mut self, ledger: LedgerId) -> Vec<HeldAttempt> {
        self.drop_claims(ledger);
        let holding = |attempt: &Attempt| {
            let Attempt { claim, task, number, freezes, .. } = *attempt;
            HeldAttempt {
                claim,
                index: attempt.job.index,
                task,
                number,
                freezes,
                is_running: attempt.outcome.is_none(),
            }
        };
        self.attempts()
            .filter(|attempt| attempt.job.ledger == ledger && !attempt.is_acknowledged)
            .map(holding)
            .collect()
    }

    /// A ledger can grant and then be destroyed before gossip has spread word of it. Nobody would ever wind it up.
    pub(super) fn make_known(&self, id: LedgerId, ctx: &mut Context) {
        if ctx.shared().ledger(id).is_some() {
            return;
        }
        let mut origins = self.attempts().filter(|attempt| attempt.job.ledger == id).map(|attempt| attempt.info.origin);
        if let Some(origin) = origins.find(|&origin| ctx.gossip.members().is_gone(origin)) {
            // Any real word of the ledger outranks this.
            let fact = LedgerFact {
                id,
                version: 0,
                origin,
                keepers: Keepers::default(),
                steward: origin,
                retired_with: None,
                unknown: Default::default(),
            };
            ctx.gossip.write(Fact::Ledger(fact));
        }
    }

    pub(crate) fn on_synced(&mut self, effects: &mut Vec<Effect>) {
        effects.extend(mem::take(&mut self.unsaved).into_iter().map(|record| Effect::Forget(record.claim)));
    }

    pub(super) fn on_acknowledged(&mut self, ledger: LedgerId, claim: ClaimId, ctx: &mut Context) {
        let ended =
            self.attempts.get_mut(&claim).filter(|attempt| attempt.job.ledger == ledger && attempt.outcome.is_some());
        ended.into_iter().for_each(|attempt| attempt.is_acknowledged = true);
        self.remove_if_done(claim, ctx);
    }

    /// Every job of a retired ledger is final, so nothing of it may run, and nobody is left to report to.
    pub(super) fn wind_up(&mut self, ledger: LedgerId, ctx: &mut Context) {
        self.links.remove(&ledger);
        self.drop_claims(ledger);
        let claims: Vec<ClaimId> = self.attempts().filter(|it| it.job.ledger == ledger).map(|it| it.claim).collect();
        claims.into_iter().for_each(|claim| self.on_acknowledged(ledger, claim, ctx));
        let running: Vec<ClaimId> = self.running().filter(|it| it.job.ledger == ledger).map(|it| it.claim).collect();
        running.into_iter().for_each(|claim| self.end_by(claim, Effect::Kill(claim), ctx));
        if let Some(lease) = self.shortest_lease(ledger) {
            // The kill is repeated at this pace, in case the supervisor was away.
            self.schedule_renewal(ledger, lease, ctx.now.time);
        }
    }

    fn drop_claims(&mut self, ledger: LedgerId) {
        if self.claims.extract_if(.., |_, claim| claim.ledger == ledger).count() > 0 {
            self.refresh();
        }
    }

    fn remove_if_done(&mut self, claim: ClaimId, ctx: &mut Context) {
        if self.attempts.get(&claim).is_some_and(|attempt| attempt.is_acknowledged && !attempt.holds_resources()) {
            self.attempts.remove(&claim);
            ctx.journal.delete(journal::key(ATTEMPTS, &[claim.0]));
        }
    }
}
