//! Why a task does not start, when it should, and what would start it now, as far as gossip can tell.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use peerq_gossip::{Gossip, NodeId, WallTime};

use super::{
    Cap, EndEstimate, Gate, Order, Planner, Shortage, TargetNode, able_nodes, gate, gpus::suits, is_grantable,
    open_targets, removed_rule,
};
use crate::{
    Queue, Shared,
    model::{Class, Held, JobKey, RuleKind, Summary, Tenant},
};

/// Tasks ahead times nodes. A forecast that would take more work than this is not made.
const FORECAST_WORK: usize = 50_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Obstacle {
    Held(Held),
    Gate(Gate),
    /// The array's `%N`, or its suspension.
    OwnTasks,
    Cap(Cap),
    /// Its partition, QOS or account is no longer there.
    Removed(RuleKind, String),
    /// The nodes that could have run it have left, or shrunk.
    NoAbleNode,
    /// The nodes that could run it have declined it, and are asked again later.
    Declined,
    /// These nodes could run it, and are down or take no jobs.
    Unavailable(Vec<NodeId>),
    /// The node that comes closest lacks this, for these tenants hold it.
    Short(Shortage, NodeId, Vec<Tenant>),
    /// There is room, which this job has booked from this time on.
    Booked(JobKey, WallTime),
    /// There is room, but the job would not end before this node's maintenance.
    Window(NodeId, WallTime),
    /// It needs one type of GPU on all its nodes, and the free ones differ.
    MixedGpus,
    None,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Remedy {
    TimeLimit(Duration),
    AnyNode,
    GpuKind(String),
    MixGpus,
    Memory(u64),
    Cpus(u32),
    Gpus(u32),
    Nodes(u32),
}

pub struct WaitAnalysis<'a> {
    gossip: &'a Gossip<Shared>,
    planner: Planner<'a>,
    /// The jobs that have their turns first.
    pub ahead: Vec<&'a Summary>,
}

impl<'a> WaitAnalysis<'a> {
    /// Plans up to this job's turn. Without one it plans for all, which serves a whole list nearly as well.
    pub fn new(gossip: &'a Gossip<Shared>, now: WallTime, until: Option<&Summary>) -> Self {
        let mut planner = Planner::new(gossip.state(), now, open_targets(gossip).collect(), None);
        let is_ahead = |other: &Summary| until.is_none_or(|job| job.key != other.key);
        planner.run_while(|_, other| is_ahead(other), |other| is_grantable(gossip, other));
        let ahead = until.filter(|job| job.claimable > 0).map(|job| {
            let ahead = Order::new(gossip.state(), now).take_while(|other| is_ahead(other));
            let (mut seen, has_gpus) = (BTreeSet::new(), job.class().needs.gpus.is_some());
            ahead.filter(|other| other.class().needs.gpus.is_some() == has_gpus && seen.insert(other.key)).collect()
        });
        Self { gossip, planner, ahead: ahead.unwrap_or_default() }
    }

    /// Of a job with several classes, that of the first which has a chance, and the job as that class sees it.
    pub fn obstacle<'j>(&self, job: &'j Summary) -> (Obstacle, &'j Summary)
    where
        'a: 'j,
    {
        let Planner { shared, now, ref caps, ref starts, .. } = self.planner;
        if let Some(obstacle) = own_obstacle(job, &shared.queue, now) {
            return (obstacle, job);
        } else if starts.iter().any(|start| start.job.key == job.key) {
            return (Obstacle::None, job);
        }
        let of_class = |job: &'j Summary| match removed_rule(&shared.settings, job.class()) {
            Some((kind, name)) => (Obstacle::Removed(kind, name.into()), job),
            None => (caps.check(job.class()).map_or_else(Obstacle::Cap, |()| self.lack_of_room(job)), job),
        };
        let each = shared.queue.in_each_class(job.key).iter().filter(|_| job.groups.is_some()).map(|job| of_class(job));
        let rank = |(obstacle, _): &(Obstacle, _)| match obstacle {
            Obstacle::None => 0,
            Obstacle::NoAbleNode | Obstacle::Unavailable(_) => 2,
            Obstacle::Removed(..) => 3,
            _ => 1,
        };
        each.min_by_key(rank).unwrap_or_else(|| of_class(job))
    }

    /// When and where it starts if every job ahead and running takes its whole time limit. `None` if one that matters
    /// has none.
    pub fn start(&self, job: &Summary) -> Option<(WallTime, Vec<NodeId>)> {
        self.forecast(&self.ahead, Some(job)).remove(&job.key)
    }

    /// As [`Self::start`], for the first task of each job of a line, and then of `last`.
    pub fn forecast(&self, line: &[&Summary], last: Option<&Summary>) -> BTreeMap<JobKey, (WallTime, Vec<NodeId>)> {
        let (shared, now) = (self.planner.shared, self.planner.now);
        let (mut future, estimate) = (
            Planner::new(shared, now, open_targets(self.gossip).collect(), None),
            EndEstimate { now, waited: Duration::ZERO },
        );
        let mut clocks: BTreeMap<NodeId, WallTime> = BTreeMap::new();
        let mut starts = BTreeMap::new();
        let tasks = line.iter().flat_map(|other| std::iter::repeat_n(*other, other.claimable as usize));
        let tasks =
            tasks.filter(|other| self.planner.caps.check(other.class()).is_ok() && is_grantable(self.gossip, other));
        for task in tasks.chain(last).take(FORECAST_WORK / future.targets.len().max(1)) {
            let opening = future.opening(task, estimate, |target| clocks.get(&target.node).copied().unwrap_or(now));
            let Some((at, kind, places)) = opening else { continue };
            starts.entry(task.key).or_insert_with(|| (at, places.iter().map(|&it| future.targets[it].node).collect()));
            for place in places {
                let target = &mut future.targets[place];
                let taken = target.room_at(at, estimate).take_of_kind(&task.class().needs, kind);
                target.tenants.retain(|tenant| estimate.end_of(tenant).is_none_or(|end| end > at));
                target.tenants.extend(taken.map(|taken| Cow::Owned(Tenant::reserving(&taken, task.class(), at))));
                clocks.insert(target.node, at);
            }
        }
        starts
    }

    /// The least change to the request with which it would start now.
    pub fn remedy(&self, job: &Summary) -> Option<Remedy> {
        let (planner, needs) = (&self.planner, &job.class().needs);
        let targets = || planner.targets.iter();
        // Fewer GPUs, or others, would not get an exclusive job a whole node.
        let asked_gpus = needs.gpus.as_ref().filter(|_| needs.all_gpus.is_none()).map_or(0, |gpus| gpus.count);
        let gaps = targets().flat_map(|target| target.bookings.iter().map(|booking| booking.at).chain(target.window));
        // A gap shrinks while its advice is read.
        let gaps = gaps.map(|end| Remedy::TimeLimit(Duration::from_secs(end.since(planner.now).as_secs() * 9 / 10)));
        let kinds = targets().flat_map(|target| &target.machine.gpus).filter(|_| asked_gpus > 0);
        let mut remedies =
            largest_first(gaps, |remedy| if let Remedy::TimeLimit(gap) = remedy { gap.as_secs() } else { 0 });
        remedies.extend([Remedy::AnyNode, Remedy::MixGpus]);
        remedies.extend(kinds.map(|gpu| &gpu.kind).collect::<BTreeSet<_>>().into_iter().cloned().map(Remedy::GpuKind));
        remedies.extend(
            largest_first(targets().map(|target| target.room.mem_mib), |mib| *mib).into_iter().map(Remedy::Memory),
        );
        remedies.extend(
            largest_first(targets().map(|target| target.room.cpus), |cpus| (*cpus).into())
                .into_iter()
                .map(Remedy::Cpus),
        );
        remedies.extend((1..asked_gpus).rev().map(Remedy::Gpus));
        remedies.extend((1..job.class().nodes).rev().filter(|_| job.running == 0).map(Remedy::Nodes));
        remedies.into_iter().filter(|_| job.claimable > 0).find(|remedy| {
            let class = remedy.applied_to(job.class());
            planner.caps.check(&class).is_ok() && planner.fit_now(job, &class).is_some()
        })
    }

    fn lack_of_room(&self, job: &Summary) -> Obstacle {
        let (class, now) = (job.class(), self.planner.now);
        let able: Vec<NodeId> = willing_nodes(self.gossip, class, &job.declined_by).collect();
        let open: Vec<&TargetNode> = self.planner.targets.iter().filter(|target| able.contains(&target.node)).collect();
        if able.len() < class.nodes as usize {
            return if job.declined_by.is_empty() { Obstacle::NoAbleNode } else { Obstacle::Declined };
        } else if open.len() < class.nodes as usize {
            return Obstacle::Unavailable(
                able.into_iter().filter(|&node| open.iter().all(|it| it.node != node)).collect(),
            );
        } else if self.planner.fit_now(job, class).is_some() {
            return Obstacle::None;
        }
        let blocked = || open.iter().filter(|target| target.fit_now(class, None, now).is_none());
        let with_room = || blocked().filter(|target| target.room.fit(&class.needs).is_ok());
        let booked =
            with_room().find_map(|target| target.booking_against(class, None, now).filter(|it| it.job != job.key));
        let window = with_room().find_map(|target| Some(Obstacle::Window(target.node, target.window?)));
        let estimate = EndEstimate { now, waited: Duration::ZERO };
        let short = blocked().filter_map(|target| Some((target, target.room.fit(&class.needs).err()?)));
        let soonest = |target: &TargetNode| target.opening(class, None, estimate, now).unwrap_or(WallTime(u64::MAX));
        let closest = short.min_by_key(|(target, shortage)| (soonest(target), std::cmp::Reverse(*shortage)));
        let short =
            closest.map(|(target, shortage)| Obstacle::Short(shortage, target.node, holders(target, class, shortage)));
        booked.map(|it| Obstacle::Booked(it.job, it.at)).or(window).or(short).unwrap_or(Obstacle::MixedGpus)
    }
}

/// The nodes that could run a job of this class, less those that have declined it.
pub fn willing_nodes<'a>(
    gossip: &'a Gossip<Shared>,
    class: &'a Class,
    declined_by: &'a BTreeSet<NodeId>,
) -> impl Iterator<Item = NodeId> {
    able_nodes(gossip, class).filter(|node| !declined_by.contains(node))
}

/// What keeps a job waiting however much room there is.
pub fn own_obstacle(job: &Summary, queue: &Queue, now: WallTime) -> Option<Obstacle> {
    match job.held {
        Some(held) => Some(Obstacle::Held(held)),
        None if job.claimable > 0 => None,
        None if job.gated > 0 => Some(Obstacle::Gate(gate(&job.info, queue, now))),
        None => Some(Obstacle::OwnTasks),
    }
}

impl Remedy {
    fn applied_to(&self, class: &Class) -> Class {
        let mut class = if let Self::Cpus(_) = self { class.as_asked() } else { class.clone() };
        let gpus = class.needs.gpus.as_mut();
        match self {
            Self::TimeLimit(limit) => class.time_limit = Some(*limit),
            Self::AnyNode => {
                (class.needs.on, class.needs.not_on, class.needs.features, class.node_set) = Default::default()
            }
            Self::MixGpus => class.mixes_gpus = true,
            Self::GpuKind(kind) => {
                gpus.into_iter().for_each(|gpus| (gpus.kinds, gpus.whole_only) = (vec![kind.clone()], false))
            }
            Self::Memory(mib) => class.needs.mem_mib = Some(*mib),
            Self::Cpus(cpus) => (class.needs.cpus, class.needs.exclusive) = (Some(*cpus), false),
            Self::Gpus(count) => gpus.into_iter().for_each(|gpus| gpus.count = *count),
            Self::Nodes(nodes) => class.nodes = *nodes,
        }
        class
    }
}

/// Without repeats, and without those of size zero.
fn largest_first<T>(items: impl Iterator<Item = T>, size: impl Fn(&T) -> u64) -> Vec<T> {
    let by_size: BTreeMap<u64, T> = items.map(|item| (size(&item), item)).filter(|(size, _)| *size > 0).collect();
    by_size.into_values().rev().collect()
}

/// Soonest to end first.
fn holders(target: &TargetNode, class: &Class, shortage: Shortage) -> Vec<Tenant> {
    let holds = |tenant: &&Cow<Tenant>| match (shortage, &class.needs.gpus) {
        (Shortage::Gpus, Some(wanted)) => {
            target.machine.gpus.iter().any(|gpu| tenant.gpus.contains(&gpu.id()) && suits(wanted, gpu))
        }
        (Shortage::Cpus, _) => tenant.cpus > 0,
        (Shortage::Scratch, _) => tenant.tmp_mib > 0,
        _ => true,
    };
    let mut tenants: Vec<Tenant> = target.tenants.iter().filter(holds).map(|tenant| Tenant::clone(tenant)).collect();
    tenants.sort_by_key(|tenant| tenant.ends.unwrap_or(WallTime(u64::MAX)));
    tenants
}
