//! A central scheduler that knows everything at once: Peerq's priorities, best fit, and EASY backfill.
//!
//! It shares the order of the queue with Peerq, and none of the planning.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::WallTime;
use peerq_model::{Payer, Spent};
use peerq_placement::{
    Settings,
    policy::{Meter, SortKey},
};

use super::workload::GPUS_PER_NODE;
use crate::replay::trace::Job;

/// EASY needs an end for every job.
const NO_LIMIT: Duration = Duration::from_secs(365 * 86_400);

struct Running<'a> {
    job: &'a Job,
    since: WallTime,
    nodes: Vec<usize>,
}

/// What is kept for the first job that does not fit.
struct Reservation {
    at: WallTime,
    /// On each of its nodes, the GPUs that will be free then beside it.
    spare: BTreeMap<usize, u32>,
}

struct Central<'a> {
    now: WallTime,
    settings: Settings,
    free: Vec<u32>,
    running: Vec<Running<'a>>,
    spent: BTreeMap<&'a Payer, Spent>,
}

/// When each job starts.
pub fn schedule(jobs: &[Job], nodes: usize) -> Vec<WallTime> {
    let (settings, running, spent) = Default::default();
    let mut central = Central { now: WallTime(0), settings, free: vec![GPUS_PER_NODE; nodes], running, spent };
    let (mut starts, mut waiting) = (vec![WallTime(0); jobs.len()], Vec::new());
    let mut arrivals = (0..jobs.len()).peekable();
    loop {
        let ends = central.running.iter().map(|it| it.since + it.job.run_time);
        let Some(now) = ends.chain(arrivals.peek().map(|&next| jobs[next].submitted)).min() else { return starts };
        central.advance(now);
        waiting.extend(std::iter::from_fn(|| arrivals.next_if(|&next| jobs[next].submitted <= now)));
        central.sort(&mut waiting, jobs);
        let mut reservation = None;
        waiting.retain(|&index| {
            let has_started = central.start(&jobs[index], reservation.as_mut());
            if has_started {
                starts[index] = now;
            } else {
                reservation.get_or_insert_with(|| central.reserve(&jobs[index]));
            }
            !has_started
        });
    }
}

impl<'a> Central<'a> {
    fn advance(&mut self, now: WallTime) {
        self.now = now;
        let meter = Meter::new(&self.settings, now);
        for Running { job, since, nodes } in self.running.extract_if(.., |it| it.since + it.job.run_time <= now) {
            nodes.into_iter().for_each(|node| self.free[node] += job.gpus_per_node());
            let earlier = self.spent.get(&job.class.payer).map_or(0.0, |spent| meter.left_of(*spent));
            let units = earlier + meter.accrued(job.class.gpu_count().into(), since);
            self.spent.insert(&job.class.payer, Spent { units, as_of: now });
        }
    }

    fn sort(&self, waiting: &mut [usize], jobs: &[Job]) {
        let meter = Meter::new(&self.settings, self.now);
        let mut usage: BTreeMap<&Payer, f64> = self.spent.iter().map(|(&who, it)| (who, meter.left_of(*it))).collect();
        for Running { job, since, .. } in &self.running {
            *usage.entry(&job.class.payer).or_default() += meter.accrued(job.class.gpu_count().into(), *since);
        }
        let payers: Vec<&Payer> = waiting.iter().map(|&index| &jobs[index].class.payer).collect();
        let head_starts = meter.head_starts(&payers, &usage);
        waiting.sort_by_cached_key(|&index| {
            let Job { class, submitted, .. } = &jobs[index];
            SortKey::of(class, &self.settings, [*submitted, *submitted, self.now], head_starts[&class.payer])
        });
    }

    fn start(&mut self, job: &'a Job, reservation: Option<&mut Reservation>) -> bool {
        let (wanted, count) = (job.gpus_per_node(), job.class.nodes as usize);
        let mut spare = reservation.filter(|it| limit_end(job, self.now) > it.at).map(|it| &mut it.spare);
        let fits = |node: &usize| {
            self.free[*node] >= wanted && spare.as_ref().and_then(|it| it.get(node)).is_none_or(|left| *left >= wanted)
        };
        let mut nodes: Vec<usize> = (0..self.free.len()).filter(fits).collect();
        if nodes.len() < count {
            return false;
        }
        nodes.sort_by_key(|&node| self.free[node]);
        nodes.truncate(count);
        for node in &nodes {
            self.free[*node] -= wanted;
            spare.as_mut().and_then(|it| it.get_mut(node)).into_iter().for_each(|left| *left -= wanted);
        }
        self.running.push(Running { job, since: self.now, nodes });
        true
    }

    /// Lets the running jobs reach their limits in turn, until enough nodes have room.
    fn reserve(&self, job: &Job) -> Reservation {
        let mut ends: Vec<&Running> = self.running.iter().collect();
        ends.sort_by_key(|it| limit_end(it.job, it.since));
        let mut free = self.free.clone();
        for ending in ends {
            ending.nodes.iter().for_each(|&node| free[node] += ending.job.gpus_per_node());
            let room =
                free.iter().enumerate().filter_map(|(node, it)| Some((node, it.checked_sub(job.gpus_per_node())?)));
            let spare: BTreeMap<usize, u32> = room.take(job.class.nodes as usize).collect();
            if spare.len() == job.class.nodes as usize {
                return Reservation { at: limit_end(ending.job, ending.since), spare };
            }
        }
        unreachable!("every job fits the empty cluster");
    }
}

fn limit_end(job: &Job, start: WallTime) -> WallTime {
    start + job.class.time_limit.unwrap_or(NO_LIMIT)
}
