//! What a central scheduler would do now, worked out from the replicated state.
//!
//! Jobs take their turns in [`Order`]. One that fits starts on the best-fitting nodes. One that does not evicts what it
//! may, and the first few that are still blocked book the nodes that free soonest; later jobs start only where they
//! delay no booking. Every node computes the same plan from the same state and acts on its own part, so a booking is
//! no message and no record. Where states differ, runners and ledgers refuse what would clash.

mod blocked;
mod preempt;
mod site;

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use peerq_gossip::{Gossip, NodeId, WallTime};

pub use self::site::{Outlook, Site};
use self::{
    blocked::Blocked,
    preempt::{Cost, Victim},
};
use super::{Caps, Order, Room, Shortage, allows, gpus::suits};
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
    pub sites: Vec<Site<'a>>,
    pub caps: Caps<'a>,
    pub starts: Vec<Start<'a>>,
    /// By victim.
    pub evictions: Vec<(JobKey, Eviction)>,
    /// The node that plans for itself. It takes whatever fits, and nothing matters once it is full.
    own: Option<NodeId>,
    /// Tasks that open claims or nudges will take.
    spoken_for: Vec<(LedgerId, &'a Class, u32)>,
    has_preemptible: bool,
    blocked: Blocked,
    booked: BTreeSet<Booker>,
    booking_tries: usize,
}

/// The first blocked job of each kind books.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Booker {
    Gpu,
    /// Its GPUs are idle, and jobs with none would otherwise keep their cores for ever.
    GpuShortOfCores,
    Cpu,
}

/// The members that are up and take jobs, as gossip has them.
pub fn open_sites(gossip: &Gossip<Shared>) -> impl Iterator<Item = Site<'_>> {
    let shared = gossip.state();
    gossip.members().current().filter_map(|member| {
        let node = member.id();
        let is_usable = gossip.is_up(node) && !gossip.has_failed(node) && !gossip.cannot_write(node);
        let load = shared.load(node).filter(|load| load.closed.is_none() && is_usable)?;
        Some(Site::new(node, &member.profile.name, (shared.machine(node)?, load), shared.settings.window(node)))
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
    pub fn new(shared: &'a Shared, now: WallTime, sites: Vec<Site<'a>>, own: Option<NodeId>) -> Self {
        let has_preemptible = shared.queue.has_preemptible_running();
        let (starts, evictions, spoken_for, blocked, booked) = Default::default();
        let caps = Caps::of(shared);
        Self {
            shared,
            now,
            sites,
            caps,
            starts,
            evictions,
            own,
            spoken_for,
            has_preemptible,
            blocked,
            booked,
            booking_tries: 0,
        }
    }

    pub fn note_spoken_for(&mut self, ledger: LedgerId, class: &'a Arc<Class>, tasks: u32) {
        self.caps.spend(class, tasks);
        match self.spoken_for.iter_mut().find(|(of, known, _)| *of == ledger && *known == &**class) {
            Some((.., count)) => *count = count.saturating_add(tasks),
            None => self.spoken_for.push((ledger, class, tasks)),
        }
    }

    /// Whether the class could start or evict, were it first in line. It is far cheaper to learn than a plan.
    pub fn has_hope_of(&self, class: &Class) -> bool {
        let mut roomy = self.sites.iter().filter(|site| site.room.fit(&class.needs).is_ok());
        self.has_preemptible || roomy.nth(class.nodes.saturating_sub(1) as usize).is_some()
    }

    /// Plans the jobs that `is_open` lets in, until nothing more could start.
    pub fn run(&mut self, is_open: impl Fn(&Summary) -> bool) {
        if self.has_use() {
            self.run_while(|planner, _| planner.has_use(), is_open);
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
            if is_open(job) && !self.place(job) && job.declined_by.is_empty() {
                order.skip_class();
                blocked += 1;
            }
            if blocked == 2048 && Break::CutPlanShort.is_on() {
                return;
            }
        }
    }

    /// The best nodes for one task now, as places in `sites`.
    pub fn fit_now(&self, job: &Summary, class: &Class) -> Option<(Option<&'a str>, Vec<usize>)> {
        let is_foreign = |site: &Site| !class.is_gang() && Some(site.node) != self.own;
        let (kind, chosen) =
            self.choose(job, class, |site, kind| Some(((is_foreign(site), site.fit_now(class, kind, self.now)?), ())))?;
        Some((kind, chosen.into_iter().map(|(_, place, ())| place).collect()))
    }

    /// The nodes that free soonest, and when the last of them does.
    pub fn opening(
        &self,
        job: &Summary,
        outlook: Outlook,
        earliest: impl Fn(&Site) -> WallTime,
    ) -> Option<(WallTime, Option<&'a str>, Vec<usize>)> {
        let class = job.class();
        let (kind, chosen) =
            self.choose(job, class, |site, kind| Some((site.opening(class, kind, outlook, earliest(site))?, ())))?;
        Some((chosen.last()?.0, kind, chosen.into_iter().map(|(_, place, ())| place).collect()))
    }

    pub fn may_use(&self, job: &Summary, class: &Class, site: &Site) -> bool {
        !job.declined_by.contains(&site.node) && allows(&self.shared.settings, class, site.name)
    }

    fn has_use(&self) -> bool {
        let has_room = |site: &Site| site.room.cpus > 0 && self.own.is_none_or(|own| own == site.node);
        let may_evict = self.has_preemptible && self.own.is_none();
        self.starts.len() + self.evictions.len() < MAX_STARTS && (may_evict || self.sites.iter().any(has_room))
    }

    /// Returns whether every waiting task found a place.
    fn place(&mut self, job: &'a Summary) -> bool {
        let class = &**job.class();
        let spoken_for = self.spoken_for.iter_mut().find(|(of, known, _)| *of == job.key.ledger && *known == class);
        let covered = spoken_for.map_or(0, |(.., count)| {
            let covered = job.claimable.min(*count);
            *count -= covered;
            covered
        });
        for _ in covered..job.claimable {
            if self.caps.check(class).is_err() || self.starts.len() + self.evictions.len() >= MAX_STARTS {
                return false;
            }
            if let Some(may_book) = self.blocked.look_up(class) {
                may_book.then(|| self.book(job));
                return false;
            }
            if !self.start(job) && !self.evict_for(job) {
                self.note_blocked(job);
                self.book(job);
                return false;
            }
            self.blocked.forget_hopes();
            self.caps.spend(class, 1);
        }
        true
    }

    fn note_blocked(&mut self, job: &Summary) {
        // Nodes that declined this job may still take its like.
        if job.declined_by.is_empty() {
            let mut blocked = std::mem::take(&mut self.blocked);
            blocked.note(job.class(), |form| self.fit_now(job, form).is_some() || self.victims(job, form).is_some());
            self.blocked = blocked;
        }
    }

    fn start(&mut self, job: &'a Summary) -> bool {
        let Some((gpu_kind, places)) = self.fit_now(job, job.class()) else { return false };
        let start_on = |place: usize| {
            let site = &mut self.sites[place];
            Some((site.node, site.start(job.class(), Some(job.key), gpu_kind, self.now)?))
        };
        let parts = places.into_iter().filter_map(start_on).collect();
        self.starts.push(Start { job, parts, gpu_kind });
        true
    }

    /// The best nodes for one task once the tenants named with them have gone.
    fn victims(&self, job: &Summary, class: &Class) -> Option<Choice<'a, Cost, Vec<Victim>>> {
        let (shared, now) = (self.shared, self.now);
        let victims_on = |site: &Site, kind: Option<&str>| {
            if !site.ends_before_window(class, now)
                || site.booking_against(class, kind, now).is_some_and(|it| it.at > now)
            {
                return None;
            }
            let is_free = site
                .room_at(WallTime(0), Outlook { now, waited: Default::default() })
                .of_kind(kind)
                .fit(&class.needs)
                .is_ok();
            if is_free { Some(((0, 0), Vec::new())) } else { preempt::victims(site, class, kind, shared, now) }
        };
        self.has_preemptible.then(|| self.choose(job, class, victims_on)).flatten()
    }

    fn evict_for(&mut self, job: &'a Summary) -> bool {
        let (class, now) = (job.class(), self.now);
        let Some((kind, chosen)) = self.victims(job, class) else { return false };
        for (_, place, victims) in chosen {
            let site = &mut self.sites[place];
            for victim in victims.iter().filter(|victim| !victim.is_leaving) {
                let Tenant { job: key, task, attempt, .. } = *site.tenants[victim.place];
                let eviction = Eviction { task, attempt, preemptor: Some(job.key), suspends: victim.suspends };
                self.evictions.extend(key.map(|key| (key, eviction)));
            }
            let mut tenants = preempt::remaining(site, &victims);
            let mut room = Room::among(site.name, site.machine, tenants.iter());
            tenants.extend(room.take_of_kind(&class.needs, kind).map(|taken| Tenant::reserving(&taken, class, now)));
            site.tenants = tenants.into_iter().map(Cow::Owned).collect();
            site.book(job.key, now, room);
        }
        true
    }

    fn book(&mut self, job: &Summary) {
        let class = job.class();
        let lacks_only_cores = |site: &Site| {
            matches!(site.room.fit(&class.needs), Err(Shortage::Cpus | Shortage::Memory))
                && self.may_use(job, class, site)
        };
        let booker = match class.needs.gpus {
            _ if self.booking_tries >= MAX_BOOKING_TRIES => return,
            None => Booker::Cpu,
            Some(_) if self.booked.contains(&Booker::Gpu) && self.sites.iter().any(lacks_only_cores) => {
                Booker::GpuShortOfCores
            }
            Some(_) => Booker::Gpu,
        };
        if self.booked.contains(&booker) {
            return;
        }
        self.booking_tries += 1;
        let outlook = Outlook { now: self.now, waited: self.now.since(job.info.submitted) };
        let Some((at, kind, places)) = self.opening(job, outlook, |_| outlook.now) else { return };
        self.booked.insert(booker);
        for place in places {
            let site = &mut self.sites[place];
            let mut room = site.room_at(at, outlook);
            room.take_of_kind(&class.needs, kind);
            site.book(job.key, at, room);
        }
    }

    /// As many sites as the class has nodes, of the least rank and with one type of GPU. They come best first.
    fn choose<R: Ord + Copy, T>(
        &self,
        job: &Summary,
        class: &Class,
        rank: impl Fn(&Site, Option<&str>) -> Option<(R, T)>,
    ) -> Option<Choice<'a, R, T>> {
        let mut kinds = BTreeSet::from([None]);
        if let Some(wanted) = class.needs.gpus.as_ref().filter(|_| class.is_gang() && !class.mixes_gpus) {
            let gpus = self.sites.iter().flat_map(|site| &site.machine.gpus);
            kinds = gpus.filter(|gpu| suits(wanted, gpu)).map(|gpu| Some(gpu.kind.as_str())).collect();
        }
        let of_kind = |kind| {
            let usable = self.sites.iter().enumerate().filter(|(_, site)| self.may_use(job, class, site));
            let mut ranked: Vec<(R, usize, T)> =
                usable.filter_map(|(place, site)| rank(site, kind).map(|(rank, found)| (rank, place, found))).collect();
            // Among equals the origin comes first: the job's files are sure to be there.
            ranked.sort_by_key(|(rank, place, _)| (*rank, self.sites[*place].node.0.wrapping_sub(job.info.origin.0)));
            ranked.truncate(class.nodes as usize);
            (ranked.len() == class.nodes.max(1) as usize).then_some((kind, ranked))
        };
        kinds.into_iter().filter_map(of_kind).min_by_key(|(_, ranked)| ranked.last().map(|(rank, ..)| *rank))
    }
}

type Choice<'a, R, T> = (Option<&'a str>, Vec<(R, usize, T)>);

#[cfg(test)]
mod tests;
