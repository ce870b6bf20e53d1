//! What a schedule comes to. The first fifth of the time is left out, since the cluster starts empty.

use std::collections::BTreeMap;

use peerq_gossip::WallTime;

use super::workload::{GPUS_PER_NODE, USERS};
use crate::replay::trace::{DAWN, Job};

/// The sum of any number of runs.
#[derive(Clone, Default)]
pub struct Score {
    /// In GPU-seconds, up to the last submit.
    capacity: f64,
    used_by: [f64; USERS],
    /// By a job's GPUs: the minutes waited, and the jobs.
    waits: BTreeMap<u32, (f64, u32)>,
}

#[derive(Default)]
pub struct Comparison {
    pub peerq: Score,
    pub ideal: Score,
    /// Of any user in any one seed, since errors of either sign would cancel in a sum.
    pub share_gap: f64,
}

impl Score {
    pub fn of(jobs: &[Job], starts: &[WallTime], nodes: usize) -> Self {
        let end = jobs.last().map_or(DAWN, |job| job.submitted);
        let begin = DAWN + end.since(DAWN) / 5;
        let capacity = end.since(begin).as_secs_f64() * nodes as f64 * f64::from(GPUS_PER_NODE);
        let mut score = Self { capacity, ..Self::default() };
        for (job, &start) in jobs.iter().zip(starts) {
            let counted = (start + job.run_time).min(end).since(start.max(begin));
            score.used_by[job.user] += counted.as_secs_f64() * f64::from(job.class.gpu_count());
            if job.submitted >= begin {
                score.add_waits(job.class.gpu_count(), (start.since(job.submitted).as_secs_f64() / 60.0, 1));
            }
        }
        score
    }

    pub fn add(&mut self, other: &Self) {
        self.capacity += other.capacity;
        self.used_by.iter_mut().zip(other.used_by).for_each(|(sum, more)| *sum += more);
        other.waits.iter().for_each(|(&gpus, &waits)| self.add_waits(gpus, waits));
    }

    pub fn utilisation_percent(&self) -> f64 {
        100.0 * self.used_by.iter().sum::<f64>() / self.capacity
    }

    pub fn mean_wait_minutes(&self) -> f64 {
        self.waits.values().map(|it| it.0).sum::<f64>() / self.waits.values().map(|it| f64::from(it.1)).sum::<f64>()
    }

    /// A job's GPUs and its mean wait in minutes, smallest first.
    pub fn waits_by_size(&self) -> impl DoubleEndedIterator<Item = (u32, f64)> {
        self.waits.iter().map(|(&gpus, &(minutes, jobs))| (gpus, minutes / f64::from(jobs)))
    }

    pub fn largest_wait_minutes(&self) -> f64 {
        self.waits_by_size().next_back().map_or(0.0, |(_, minutes)| minutes)
    }

    /// The most that any user's share of the GPU time differs between the two, in percentage points.
    pub fn share_gap(&self, other: &Self) -> f64 {
        let share = |of: &Self, user: usize| 100.0 * of.used_by[user] / of.used_by.iter().sum::<f64>();
        (0..USERS).map(|user| (share(self, user) - share(other, user)).abs()).fold(0.0, f64::max)
    }

    fn add_waits(&mut self, gpus: u32, (minutes, jobs): (f64, u32)) {
        let sum = self.waits.entry(gpus).or_default();
        *sum = (sum.0 + minutes, sum.1 + jobs);
    }
}
