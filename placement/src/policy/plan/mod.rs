//! What a central scheduler would do now, worked out from the replicated state.
//!
//! Jobs take their turns in [`Order`]. One that fits starts on the best-fitting nodes. One that does not evicts what it
//! may, and the first few that are still blocked book the nodes that free soonest; later jobs start only where they
//! delay no booking. Every node computes the same plan from the same state and acts on its own part, so a booking is
//! no message and no record. Where states differ, runners and ledgers refuse what would clash.

mod blocked;
mod preempt;
mod target;

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use peerq_gossip::{Gossip, NodeId, WallTime};

pub use self::target::{EndEstimate, TargetNode};
use self::{
    blocked::Blocked,
    preempt::{Cost, Victim},
};
use super::{Caps, Order, Room, Shortage, allows, gpus::suits, nodes::choose_nodes, removed_rule};
use crate::{
    Shared,
    breaks::Break,
    model::{Allocation, Class, Eviction, JobKey, LedgerId, Summary, Tenant},
};

/// Each of these bounds the work of one plan. What starts changes the state, and so leads to the next plan.
const MAX_STARTS: usize = 1024;
const MAX_BOOKING_TRIES: usize = 16;

pub struct Start<'a> {
    pub job: &'a Summary,
    pub parts: Vec<(NodeId, Allocation)>,
    pub gpu_kind: Option<&'a str>,
}

pub struct Planner<'a> {
    pub shared: &'a Shared,
    pub now: WallTime,
    pub targets: Vec<TargetNode<'a>>,
    pub caps: Caps<'a>,
    pub starts: Vec<Start<'a>>,
    /// By victim.
    pub evictions: Vec<(JobKey, Eviction)>,
    /// The node that plans for itself. It takes whatever fits, and nothing matters once it is full.
    own: Option<NodeId>,
    /// Tasks that open claims or nudges will take.
    in_flight: Vec<(LedgerId, &'a Class, u32)>,
    /// How many tasks have a place, of each job that has several classes.
    placed: BTreeMap<JobKey, u32>,
    has_preemptible: bool,
    blocked: Blocked,
    booked: BTreeSet<BookingKind>,
    booking_tries: usize,
}

/// The first blocked job of each kind books.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum BookingKind {
    Gpu,
    /// Its GPUs are idle, and jobs with none would otherwise keep their cores for ever.
    GpuShortOfCores,
    Cpu,
}

/// The members that are up and take jobs, as gossip has them.
pub fn open_targets(gossip: &Gossip<Shared>) -> impl Iterator<Item = TargetNode<'_>> {
    let shared = gossip.state();
    gossip.members().current().filter_map(|member| {
        let node = member.id();
        let is_usable = gossip.is_up(node) && !gossip.has_failed(node) && !gossip.cannot_write(node);
        let load = shared.load(node).filter(|load| load.closed.is_none() && is_usable)?;
        Some(TargetNode::new(node, &member.profile.name, (shared.machine(node)?, load), shared.settings.window(node)))
    })
}

/// Whether the job's ledger could grant it now.
pub fn is_grantable(gossip: &Gossip<Shared>, job: &Summary) -> bool {
    // A tombstone can overtake the last summary of a job.
    let ledger = gossip.state().ledger(job.key.ledger).filter(|ledger| ledger.retired_with.is_none());
    ledger.is_some_and(|ledger| ledger.keepers.has_majority(|voter| gossip.is_up(voter)))
        && !gossip.state().queue.is_cancel_requested(job.key)
        && !gossip.state().queue.is_hold_requested(job.key)
}

impl<'a> Planner<'a> {
    pub fn new(shared: &'a Shared, now: WallTime, targets: Vec<TargetNode<'a>>, own: Option<NodeId>) -> Self {
        let has_preemptible = shared.queue.has_preemptible_running();
        let (starts, evictions, in_flight, placed, blocked, booked) = Default::default();
        let caps = Caps::of(shared, now);
        Self {
            shared,
            now,
            targets,
            caps,
            starts,
            evictions,
            own,
            in_flight,
            placed,
            has_preemptible,
            blocked,
            booked,
            booking_tries: 0,
        }
    }

    pub fn note_in_flight(&mut self, ledger: LedgerId, class: &'a Arc<Class>, tasks: u32) {
        self.caps.spend(class, tasks);
        match self.in_flight.iter_mut().find(|(of, known, _)| *of == ledger && *known == &**class) {
            Some((.., count)) => *count = count.saturating_add(tasks),
            None => self.in_flight.push((ledger, class, tasks)),
        }
    }

    /// Whether the class could start or evict, were it first in line. It is far cheaper to learn than a plan.
    pub fn may_start(&self, class: &Class) -> bool {
        let mut roomy = self.targets.iter().filter(|target| target.room.fit(&class.needs).is_ok());
        self.has_preemptible || roomy.nth(class.nodes.saturating_sub(1) as usize).is_some()
    }

    /// Plans the jobs that `is_open` lets in, until nothing more could start.
    pub fn run(&mut self, is_open: impl Fn(&Summary) -> bool) {
        if self.can_place_more() {
            self.run_while(|planner, _| planner.can_place_more(), is_open);
        }
    }

    pub fn run_while(
        &mut self,
        mut goes_on: impl FnMut(&Self, &'a Summary) -> bool,
        is_open: impl Fn(&Summary) -> bool,
    ) {
        let (mut order, mut blocked) = (Order::new(self.shared, self.now), 0);
        while let Some(job) = order.next().filter(|job| goes_on(self, job)) {
            // The next job of the class may still have a node that this one was declined by.
            if is_open(job) && !self.place(job) && !job.avoids_nodes() {
                order.skip_class();
                blocked += 1;
            }
            if blocked == 2048 && Break::CutPlanShort.is_on() {
                return;
            }
        }
    }

    /// The best nodes for one task now, as places in `targets`.
    pub fn fit_now(&self, job: &Summary, class: &Class) -> Option<(Option<&'a str>, Vec<usize>)> {
        let is_foreign = |target: &TargetNode| !class.is_gang() && Some(target.node) != self.own;
        let (kind, chosen) = self.choose(job, class, |target, kind| {
            Some(((is_foreign(target), target.fit_now(class, kind, self.now)?), ()))
        })?;
        Some((kind, chosen.into_iter().map(|(_, place, ())| place).collect()))
    }

    /// The nodes that free soonest, and when the last of them does.
    pub fn opening(
        &self,
        job: &Summary,
        estimate: EndEstimate,
        earliest: impl Fn(&TargetNode) -> WallTime,
    ) -> Option<(WallTime, Option<&'a str>, Vec<usize>)> {
        let class = job.class();
        let (kind, chosen) = self
            .choose(job, class, |target, kind| Some((target.opening(class, kind, estimate, earliest(target))?, ())))?;
        Some((chosen.last()?.0, kind, chosen.into_iter().map(|(_, place, ())| place).collect()))
    }

    pub fn may_use(&self, job: &Summary, class: &Class, target: &TargetNode) -> bool {
        !job.declined_by.contains(&target.node) && allows(&self.shared.settings, class, (target.name, target.machine))
    }

    fn can_place_more(&self) -> bool {
        let has_room = |target: &TargetNode| target.room.cpus > 0 && self.own.is_none_or(|own| own == target.node);
        let may_evict = self.has_preemptible && self.own.is_none();
        self.starts.len() + self.evictions.len() < MAX_STARTS && (may_evict || self.targets.iter().any(has_room))
    }

    /// Returns whether every waiting task found a place.
    fn place(&mut self, job: &'a Summary) -> bool {
        let queue = &self.shared.queue;
        if queue.in_each_class(job.key).len() < 2 {
            return self.place_tasks(job, job.claimable) == job.claimable;
        }
        let placed = self.placed.get(&job.key).copied().unwrap_or(0);
        let left = queue.get(job.key).map_or(0, |whole| whole.claimable).saturating_sub(placed).min(job.claimable);
        let more = self.place_tasks(job, left);
        self.placed.insert(job.key, placed + more);
        more == left
    }

    /// Returns how many of them found a place.
    fn place_tasks(&mut self, job: &'a Summary, tasks: u32) -> u32 {
        let class = &**job.class();
        // It must not pass for blocked, since classes that differ only in their account stand for each other there.
        if removed_rule(&self.shared.settings, class).is_some() {
            return 0;
        }
        let in_flight = self.in_flight.iter_mut().find(|(of, known, _)| *of == job.key.ledger && *known == class);
        let covered = in_flight.map_or(0, |(.., count)| {
            let covered = tasks.min(*count);
            *count -= covered;
            covered
        });
        for placed in covered..tasks {
            if self.caps.check(class).is_err() || self.starts.len() + self.evictions.len() >= MAX_STARTS {
                return placed;
            }
            if let Some(may_book) = self.blocked.look_up(class) {
                may_book.then(|| self.book(job));
                return placed;
            }
            if !self.start(job) && !self.evict_for(job) {
                self.note_blocked(job);
                self.book(job);
                return placed;
            }
            self.blocked.forget_hopes();
            self.caps.spend(class, 1);
        }
        tasks
    }

    fn note_blocked(&mut self, job: &Summary) {
        // Nodes that declined this job may still take others of its class.
        if !job.avoids_nodes() {
            let mut blocked = std::mem::take(&mut self.blocked);
            blocked.note(job.class(), |form| self.fit_now(job, form).is_some() || self.victims(job, form).is_some());
            self.blocked = blocked;
        }
    }

    fn start(&mut self, job: &'a Summary) -> bool {
        let Some((gpu_kind, places)) = self.fit_now(job, job.class()) else { return false };
        let start_on = |place: usize| {
            let target = &mut self.targets[place];
            Some((target.node, target.start(job.class(), Some(job.key), gpu_kind, self.now)?))
        };
        let parts = places.into_iter().filter_map(start_on).collect();
        self.starts.push(Start { job, parts, gpu_kind });
        true
    }

    /// The best nodes for one task once the tenants named with them have gone.
    fn victims(&self, job: &Summary, class: &Class) -> Option<Selection<'a, Cost, Vec<Victim>>> {
        let (shared, now) = (self.shared, self.now);
        let victims_on = |target: &TargetNode, kind: Option<&str>| {
            if !target.ends_before_window(class, now)
                || job.spares(target.node, now)
                || target.booking_against(class, kind, now).is_some_and(|it| it.at > now)
            {
                return None;
            }
            let is_free = target
                .room_at(WallTime(0), EndEstimate { now, waited: Default::default() })
                .of_kind(kind)
                .fit(&class.needs)
                .is_ok();
            if is_free { Some(((0, 0), Vec::new())) } else { preempt::victims(target, class, kind, shared, now) }
        };
        self.has_preemptible.then(|| self.choose(job, class, victims_on)).flatten()
    }

    fn evict_for(&mut self, job: &'a Summary) -> bool {
        let (class, now) = (job.class(), self.now);
        let Some((kind, chosen)) = self.victims(job, class) else { return false };
        for (_, place, victims) in chosen {
            let target = &mut self.targets[place];
            for victim in victims.iter().filter(|victim| !victim.is_leaving) {
                let Tenant { job: key, task, attempt, .. } = *target.tenants[victim.place];
                let eviction = Eviction {
                    task,
                    attempt,
                    preemptor: Some(job.key),
                    suspends: victim.suspends,
                    declines: job.declines,
                };
                self.evictions.extend(key.map(|key| (key, eviction)));
            }
            let mut tenants = preempt::remaining(target, &victims);
            let mut room = Room::among(target.name, target.machine, tenants.iter());
            tenants.extend(room.take_of_kind(&class.needs, kind).map(|taken| Tenant::reserving(&taken, class, now)));
            target.tenants = tenants.into_iter().map(Cow::Owned).collect();
            target.book(job.key, now, room);
        }
        true
    }

    fn book(&mut self, job: &Summary) {
        let class = job.class();
        let lacks_only_cores = |target: &TargetNode| {
            matches!(target.room.fit(&class.needs), Err(Shortage::Cpus | Shortage::Memory))
                && self.may_use(job, class, target)
        };
        let booking_kind = match class.needs.gpus {
            _ if self.booking_tries >= MAX_BOOKING_TRIES => return,
            None => BookingKind::Cpu,
            Some(_) if self.booked.contains(&BookingKind::Gpu) && self.targets.iter().any(lacks_only_cores) => {
                BookingKind::GpuShortOfCores
            }
            Some(_) => BookingKind::Gpu,
        };
        if self.booked.contains(&booking_kind) {
            return;
        }
        self.booking_tries += 1;
        let estimate = EndEstimate { now: self.now, waited: self.now.since(job.info.submitted) };
        let Some((at, kind, places)) = self.opening(job, estimate, |_| estimate.now) else { return };
        self.booked.insert(booking_kind);
        for place in places {
            let target = &mut self.targets[place];
            let mut room = target.room_at(at, estimate);
            room.take_of_kind(&class.needs, kind);
            target.book(job.key, at, room);
        }
    }

    /// As many nodes as the class has nodes, of the least rank and with one type of GPU. They come best first.
    fn choose<R: Ord + Copy, T>(
        &self,
        job: &Summary,
        class: &Class,
        rank: impl Fn(&TargetNode, Option<&str>) -> Option<(R, T)>,
    ) -> Option<Selection<'a, R, T>> {
        let mut kinds = BTreeSet::from([None]);
        if let Some(wanted) = class.needs.gpus.as_ref().filter(|_| class.is_gang() && !class.mixes_gpus) {
            let gpus = self.targets.iter().flat_map(|target| &target.machine.gpus);
            kinds = gpus.filter(|gpu| suits(wanted, gpu)).map(|gpu| Some(gpu.kind.as_str())).collect();
        }
        let of_kind = |kind| {
            let usable = self.targets.iter().enumerate().filter(|(_, target)| self.may_use(job, class, target));
            let mut ranked: Vec<(R, usize, T)> = usable
                .filter_map(|(place, target)| rank(target, kind).map(|(rank, found)| (rank, place, found)))
                .collect();
            // Among equals the origin comes first: the job's files are sure to be there.
            ranked.sort_by_key(|(rank, place, _)| (*rank, self.targets[*place].node.0.wrapping_sub(job.info.origin.0)));
            let node = |(_, place, _): &(R, usize, T)| (self.targets[*place].name, self.targets[*place].machine);
            Some((kind, choose_nodes(&self.shared.settings, class, ranked, node)?))
        };
        kinds.into_iter().filter_map(of_kind).min_by_key(|(_, ranked)| ranked.last().map(|(rank, ..)| *rank))
    }
}

type Selection<'a, R, T> = (Option<&'a str>, Vec<(R, usize, T)>);

#[cfg(test)]
mod tests;
