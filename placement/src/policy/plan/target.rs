//! One node as a plan sees it: what is free now, and what is promised for later.

use std::{borrow::Cow, cmp::Reverse, time::Duration};

use peerq_gossip::{NodeId, WallTime};

use crate::{
    model::{Allocation, Class, JobKey, Load, Machine, Tenancy, Tenant},
    policy::{Fit, Room},
};

/// Stands in for a missing time limit, only to compare nodes. So jobs with none gather on the same ones.
const NO_LIMIT: Duration = Duration::from_secs(365 * 86_400);
/// Such a job is expected to go on for this many times its age. Run times have heavy tails, and a booking waits for the
/// last of several. Less keeps short jobs out of gaps that they would have fitted.
const REMAINING_AGES: u32 = 4;
/// About as long as a job for whole nodes waits. One with less than this left is taken to be no obstacle to it.
const SOON: Duration = Duration::from_secs(30 * 60);
/// For choosing a node, a job with no time limit has its age and this much left.
const DEFAULT_LIFE: Duration = Duration::from_secs(2 * 3600);

#[derive(Clone)]
pub struct TargetNode<'a> {
    pub node: NodeId,
    pub name: &'a str,
    pub machine: &'a Machine,
    /// With those that the plan starts, and without those that it evicts.
    pub tenants: Vec<Cow<'a, Tenant>>,
    pub room: Room<'a>,
    pub bookings: Vec<Booking<'a>>,
    /// Maintenance begins then.
    pub window: Option<WallTime>,
}

/// A blocked job's place in line on a node.
#[derive(Clone)]
pub struct Booking<'a> {
    pub job: JobKey,
    pub at: WallTime,
    /// What will be free then, beside that job.
    room: Room<'a>,
}

/// How well a node suits a task; the least is best. Nearly all waiting is for whole nodes, so a task keeps off those
/// whose GPUs may soon all be free. Among equal fits, jobs that end together share a node, for the same reason.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Match {
    odds_against_emptying: Reverse<u32>,
    fit: Fit,
    /// How long the task may outlast all that is there.
    overhang: Duration,
    empty_at: WallTime,
}

/// When a job that has waited for `waited` may count on tenants to be gone.
#[derive(Clone, Copy)]
pub struct EndEstimate {
    pub now: WallTime,
    pub waited: Duration,
}

impl EndEstimate {
    /// A job with no time limit is waited for only until it is half as old as the wait. So nothing stays idle behind
    /// one for longer than the blocked job had waited already, and yet a stream of them starves nobody: in the end the
    /// wait outgrows them all.
    pub fn end_of(self, tenant: &Tenant) -> Option<WallTime> {
        let age = self.now.since(tenant.since);
        match tenant.tenancy {
            Tenancy::Cleaning => Some(self.now),
            Tenancy::Suspended(_) | Tenancy::Quarantined(_) if !tenant.is_parked => None,
            _ => tenant
                .ends
                .map(|ends| ends.max(self.now))
                .or((age < self.waited / 2).then(|| self.now + age * REMAINING_AGES)),
        }
    }
}

impl<'a> TargetNode<'a> {
    pub fn new(
        node: NodeId,
        name: &'a str,
        (machine, load): (&'a Machine, &'a Load),
        window: Option<WallTime>,
    ) -> Self {
        let (tenants, room) = (load.tenants.iter().map(Cow::Borrowed).collect(), Room::under(name, machine, load));
        Self { node, name, machine, tenants, room, bookings: Vec::new(), window }
    }

    pub fn ends_before_window(&self, class: &Class, start: WallTime) -> bool {
        self.window.is_none_or(|window| ends_by(class, start, window))
    }

    /// The booking that a start now would delay.
    pub fn booking_against(&self, class: &Class, kind: Option<&str>, now: WallTime) -> Option<&Booking<'a>> {
        self.bookings.iter().find(|it| !ends_by(class, now, it.at) && it.room.of_kind(kind).fit(&class.needs).is_err())
    }

    pub fn fit_now(&self, class: &Class, kind: Option<&str>, now: WallTime) -> Option<Match> {
        let fit = self.room.of_kind(kind).fit(&class.needs).ok()?;
        (self.ends_before_window(class, now) && self.booking_against(class, kind, now).is_none()).then(|| {
            let ends = self.tenants.iter().map(|tenant| tenant.ends.unwrap_or(tenant.since + NO_LIMIT));
            let empty_at = ends.fold(now, WallTime::max);
            let takes_whole_gpus = class.needs.gpus.as_ref().is_some_and(|gpus| gpus.share_mib.is_none());
            let odds_against_emptying = Reverse(if takes_whole_gpus { self.odds_against_emptying(now) } else { 0 });
            Match {
                odds_against_emptying,
                fit,
                overhang: (now + class.time_limit.unwrap_or(NO_LIMIT)).since(empty_at),
                empty_at,
            }
        })
    }

    /// That all its GPUs are free [`SOON`], as a power of two. A job may end at any time before its limit, and so
    /// multiplies them by the number of such spans that it has left. Whole powers leave ties for the fit to settle.
    fn odds_against_emptying(&self, now: WallTime) -> u32 {
        let left = |tenant: &Tenant| tenant.ends.map_or(now.since(tenant.since) + DEFAULT_LIFE, |ends| ends.since(now));
        let staying = self.tenants.iter().filter(|it| !it.gpus.is_empty() && it.tenancy != Tenancy::Cleaning);
        staying.map(|tenant| (left(tenant).as_secs() / SOON.as_secs()).max(1).ilog2()).sum()
    }

    pub fn start(
        &mut self,
        class: &Class,
        job: Option<JobKey>,
        kind: Option<&str>,
        now: WallTime,
    ) -> Option<Allocation> {
        let allocation = self.room.take_of_kind(&class.needs, kind)?;
        for booking in self.bookings.iter_mut().filter(|booking| !ends_by(class, now, booking.at)) {
            booking.room.take_of_kind(&class.needs, kind);
        }
        self.tenants.push(Cow::Owned(Tenant { job, ..Tenant::reserving(&allocation, class, now) }));
        Some(allocation)
    }

    /// The first time, from `earliest` on, at which the class fits.
    pub fn opening(
        &self,
        class: &Class,
        kind: Option<&str>,
        estimate: EndEstimate,
        earliest: WallTime,
    ) -> Option<WallTime> {
        let mut times: Vec<WallTime> = self.tenants.iter().filter_map(|tenant| estimate.end_of(tenant)).collect();
        times.retain(|time| *time > earliest);
        times.push(earliest);
        times.sort_unstable();
        let first = times.partition_point(|&at| self.room_at(at, estimate).of_kind(kind).fit(&class.needs).is_err());
        times.get(first).copied().filter(|&at| self.ends_before_window(class, at))
    }

    pub fn room_at(&self, at: WallTime, estimate: EndEstimate) -> Room<'a> {
        let staying = self.tenants.iter().filter(|tenant| estimate.end_of(tenant).is_none_or(|end| end > at));
        Room::among(self.name, self.machine, staying.map(|tenant| &**tenant))
    }

    pub fn book(&mut self, job: JobKey, at: WallTime, room: Room<'a>) {
        self.bookings.push(Booking { job, at, room });
    }
}

fn ends_by(class: &Class, start: WallTime, latest: WallTime) -> bool {
    class.time_limit.is_some_and(|limit| start + limit <= latest)
}
