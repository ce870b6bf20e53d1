//! The users, each on a machine of their own, who submit jobs all through the faults and ask after other people's.

use std::{
    collections::VecDeque,
    sync::{
        Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    thread::sleep,
    time::Duration,
};

use anyhow::Result;
use peerq_gossip::Random;
use rand::{Rng, SeedableRng};

use super::lab::{Client, GPUS, now};
use crate::check::{Answer, Job, Mode, Reply, Submit};

/// With the jobs below, this keeps a sound cluster about half full, which leaves room for retries.
const PAUSE_MS: std::ops::Range<u64> = 200..2400;

#[derive(Default)]
pub struct Clients {
    told: Mutex<Told>,
    acknowledged: Condvar,
    is_open: AtomicBool,
}

#[derive(Default)]
pub struct Told {
    pub submits: Vec<Submit>,
    pub answers: Vec<Answer>,
    /// The jobs whose ending nobody has heard yet, by label and id.
    open: VecDeque<(String, u64)>,
}

impl Clients {
    /// One user's work in one round, which lasts until [`Self::set_open`] ends it. Labels begin with `prefix`.
    pub fn work(&self, client: &Client, prefix: &str, seed: u64) -> Result<()> {
        let mut random = Random::seed_from_u64(seed);
        for count in (1..).take_while(|_| self.is_open.load(Ordering::Relaxed)) {
            self.submit(client, some_job(&format!("{prefix}-{count}"), &mut random))?;
            sleep(Duration::from_millis(random.random_range(PAUSE_MS)));
            // Two for each submit, or the line of open jobs would only grow.
            self.ask_after_a_job(client);
            self.ask_after_a_job(client);
        }
        Ok(())
    }

    pub fn submit(&self, client: &Client, job: Job) -> Result<()> {
        let sent = now();
        let reply = client.submit(&job, &[])?;
        if let Reply::Acknowledged(id) = reply {
            self.acknowledged.notify_all();
            self.told().open.push_back((job.label.clone(), id));
        }
        self.told().submits.push(Submit { job, machine: client.name.clone(), sent, reply });
        Ok(())
    }

    pub fn set_open(&self, is_open: bool) {
        self.is_open.store(is_open, Ordering::Relaxed);
    }

    pub fn await_acknowledgement(&self, limit: Duration) {
        drop(self.acknowledged.wait_timeout(self.told(), limit));
    }

    pub fn told(&self) -> MutexGuard<'_, Told> {
        self.told.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn ask_after_a_job(&self, client: &Client) {
        let Some((label, id)) = self.told().open.pop_front() else { return };
        match client.ending(id) {
            Ok(Some(state)) => {
                self.told().answers.push(Answer { label, machine: client.name.clone(), heard: now(), state })
            }
            _ => self.told().open.push_back((label, id)),
        }
    }
}

/// Most are brief, so that a fault often meets a start or an ending. The rest outlast their leases several times.
fn some_job(label: &str, random: &mut Random) -> Job {
    let is_long = random.random_bool(0.2);
    let array = random.random_bool(if is_long { 0.1 } else { 0.25 }).then(|| random.random_range(2..=4));
    Job {
        label: label.into(),
        array,
        max_at_once: array.and(random.random_bool(0.5).then(|| random.random_range(1..=2))),
        cores: if random.random_bool(0.1) { 2 } else { 1 },
        gpus: match random.random_range(0..20) {
            0 => GPUS,
            1..=7 => 1,
            _ => 0,
        },
        mode: match random.random_range(0..10) {
            0 => Mode::Wait,
            1 => Mode::NoRequeue,
            2 | 3 => Mode::Race,
            _ => Mode::Retry,
        },
        lease_s: random.random_range(2..=4),
        beats: if is_long { random.random_range(30..130) } else { random.random_range(0..6) },
        is_held: false,
    }
}
