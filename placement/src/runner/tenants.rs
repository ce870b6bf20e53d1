//! What occupies this node, as its own plans and the rest of the cluster see it.

use std::time::Duration;

use peerq_gossip::WallTime;

use super::{Attempt, Hold, Runner, Stage};
use crate::{
    breaks::Break,
    context::Context,
    model::{Allocation, Load, Tenancy, Tenant},
};

/// Past this many tenants like ones are merged, which keeps a load small and makes estimates a little late.
const MAX_UNMERGED_TENANTS: usize = 32;
const LEAST_CLOCK_JUMP: Duration = Duration::from_secs(60);

impl Attempt {
    /// What it is on now. A suspended attempt keeps its memory and scratch.
    pub(super) fn occupying(&self) -> Allocation {
        let own = self.allocation.clone();
        match self.vacancy() {
            None => own,
            Some(is_off_gpus) => {
                Allocation { cpus: 0, cores: Vec::new(), gpus: if is_off_gpus { Vec::new() } else { own.gpus }, ..own }
            }
        }
    }

    /// What no new job may have. One that waits to resume takes back what it lent as each borrower ends.
    fn withholding(&self) -> Allocation {
        if self.wants_to_resume && self.outcome.is_none() { self.allocation.clone() } else { self.occupying() }
    }

    /// Its start, moved on by the time that it has spent suspended.
    pub(super) fn running_since(&self, now: WallTime) -> WallTime {
        self.started + self.paused_for + self.suspended_since().map_or_else(Default::default, |since| now.since(since))
    }

    pub fn is_parked(&self) -> bool {
        self.outcome.is_none() && self.pause.as_ref().is_some_and(|pause| pause.is_parked)
    }

    /// Since when its clock has stood still. A suspension that was only ordered stops no clock, since the attempt may
    /// run on for long.
    pub(super) fn suspended_since(&self) -> Option<WallTime> {
        self.pause
            .as_ref()
            .filter(|pause| pause.stage != Stage::Suspending && !pause.is_parked)
            .map(|pause| pause.since)
    }

    fn tenant(&self) -> Tenant {
        let tenancy = match (&self.hold, self.pause.as_ref().map(|pause| &pause.stage)) {
            (Some(Hold::Quarantine(reason)), _) => Tenancy::Quarantined(reason.clone()),
            (Some(Hold::Cleaning), _) => Tenancy::Cleaning,
            (None, Some(Stage::Suspended(held))) => Tenancy::Suspended(held.clone()),
            (None, _) => Tenancy::Running,
        };
        let held = Tenant::reserving(&self.withholding(), &self.info.request.class, self.started + self.paused_for);
        let is_parked = self.is_parked();
        let ends = held.ends.filter(|_| tenancy == Tenancy::Running || is_parked);
        Tenant { job: Some(self.job), task: self.task, attempt: self.number, ends, tenancy, is_parked, ..held }
    }
}

impl Runner {
    /// Moves the starts of running attempts along with a clock that was set, so that nobody is charged for the jump.
    pub(crate) fn follow_clock(&mut self, expected: WallTime, ctx: &mut Context) {
        let now = ctx.now.wall;
        if now.since(expected).max(expected.since(now)) < LEAST_CLOCK_JUMP {
            return;
        }
        let moved = |time: WallTime| WallTime(time.0.saturating_add(now.0).saturating_sub(expected.0));
        for attempt in self.attempts.values_mut().filter(|attempt| attempt.outcome.is_none()) {
            attempt.started = moved(attempt.started);
            attempt.pause.iter_mut().for_each(|pause| pause.since = moved(pause.since));
            attempt.save(ctx);
            self.inventory.is_stale = true;
        }
    }

    pub(super) fn allocations(&self) -> impl Iterator<Item = Allocation> {
        let held = self.attempts().filter(|attempt| attempt.holds_resources()).map(Attempt::withholding);
        self.claims.values().map(|claim| claim.allocation.clone()).chain(held)
    }

    pub(super) fn load(&self, ctx: &Context) -> Load {
        let claims = self.claims.values().filter(|_| !Break::ReuseReservation.is_on());
        let reserved = claims.map(|claim| (Tenant::reserving(&claim.allocation, &claim.class, claim.since), false));
        let held = self.attempts().filter(|attempt| attempt.holds_resources());
        let held = held.map(|attempt| (attempt.tenant(), attempt.info.request.class.preemptible));
        let (mut tenants, is_crowded) =
            (Vec::<Tenant>::new(), self.claims.len() + self.attempts.len() > MAX_UNMERGED_TENANTS);
        for (tenant, may_be_evicted) in reserved.chain(held) {
            let is_like = |other: &&mut Tenant| {
                (other.job, &other.tenancy) == (tenant.job, &tenant.tenancy) && other.gpus.is_empty()
            };
            match (is_crowded && tenant.gpus.is_empty() && !may_be_evicted)
                .then(|| tenants.iter_mut().find(is_like))
                .flatten()
            {
                Some(like) => merge(like, &tenant),
                None => tenants.push(tenant),
            }
        }
        Load { tenants, closed: self.inventory.closed(ctx), unknown: Default::default() }
    }
}

fn merge(into: &mut Tenant, other: &Tenant) {
    into.count += other.count;
    into.cpus += other.cpus;
    into.mem_mib += other.mem_mib;
    into.tmp_mib += other.tmp_mib;
    into.ends = into.ends.zip(other.ends).map(|(one, other)| one.max(other));
}
