//! The seeded jobs that both schedulers are given.

use std::{f64::consts::TAU, time::Duration};

use peerq_gossip::Random;
use peerq_model::{Class, GpuNeeds, Needs, Payer};
use rand::{Rng, SeedableRng, seq::IndexedRandom};

use crate::replay::trace::{DAWN, Job};

pub const GPUS_PER_NODE: u32 = 8;
pub const USERS: usize = 20;
const LOAD: f64 = 0.9;

/// Nodes, GPUs on each, and how many jobs in a hundred.
const SHAPES: [(u32, u32, u32); 6] = [(1, 1, 75), (1, 2, 10), (1, 4, 7), (1, 8, 5), (2, 8, 2), (4, 8, 1)];
const MEDIAN_MINUTES: f64 = 30.0;
/// The standard deviation of the logarithm of run times. The longest tenth of the jobs do half of the work.
const SPREAD: f64 = 1.4;
const LONGEST_MINUTES: f64 = 720.0;
/// People round their guesses up.
const LIMIT_MINUTES: [u64; 8] = [30, 60, 120, 240, 480, 720, 1440, 2880];

#[derive(Clone, Copy)]
pub struct Recipe {
    pub nodes: usize,
    pub jobs: usize,
    /// The share of jobs that have no time limit.
    pub unlimited: f64,
}

impl Job {
    pub fn gpus_per_node(&self) -> u32 {
        self.class.gpu_count() / self.class.nodes
    }
}

/// In order of submission. Recipes that differ only in `unlimited` give the same jobs, but for their limits.
pub fn generate(seed: u64, recipe: Recipe) -> Vec<Job> {
    let mut random = Random::seed_from_u64(seed);
    let users: Vec<usize> = (0..USERS).collect();
    let mut clock = 0.0;
    let mut draw = |_| {
        let &(nodes, gpus, _) = SHAPES.choose_weighted(&mut random, |shape| shape.2).expect("positive weights");
        // By Zipf's law: the busiest user submits twenty times as much as the quietest.
        let &user = users.choose_weighted(&mut random, |user| 1.0 / (user + 1) as f64).expect("positive weights");
        let normal = (2.0 * exponential(&mut random)).sqrt() * (TAU * random.random::<f64>()).cos();
        let minutes = (MEDIAN_MINUTES * (SPREAD * normal).exp()).clamp(1.0, LONGEST_MINUTES);
        let guess = minutes * random.random_range(1.2..4.0);
        let limit = LIMIT_MINUTES.into_iter().find(|&limit| limit as f64 >= guess);
        let has_limit = random.random::<f64>() >= recipe.unlimited;
        let class = Class {
            nodes,
            needs: Needs { gpus: Some(GpuNeeds { count: gpus, ..GpuNeeds::default() }), ..Needs::default() },
            time_limit: limit.filter(|_| has_limit).map(|minutes| Duration::from_secs(minutes * 60)),
            payer: Payer { user: format!("user{user}"), account: None },
            ..Class::default()
        };
        clock += exponential(&mut random);
        let run_time = Duration::from_millis((minutes * 60_000.0) as u64);
        (clock, Job { user, class: class.into(), submitted: DAWN, run_time })
    };
    let drawn: Vec<(f64, Job)> = (0..recipe.jobs).map(&mut draw).collect();
    let work: Duration = drawn.iter().map(|(_, job)| job.run_time * job.class.gpu_count()).sum();
    let span = work.div_f64(LOAD * recipe.nodes as f64 * f64::from(GPUS_PER_NODE));
    drawn.into_iter().map(|(at, job)| Job { submitted: DAWN + span.mul_f64(at / clock), ..job }).collect()
}

fn exponential(random: &mut Random) -> f64 {
    -(1.0 - random.random::<f64>()).ln()
}
