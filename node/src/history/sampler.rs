//! Follows each running attempt's use over time. One that is over within a round is never looked at.

use std::{
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use nix::time::{ClockId, clock_gettime};
use peerq_gossip::WallTime;
use peerq_placement::{Attempt, model::ClaimId};
use peerq_sizing::{Sample, Trace};
use peerq_supervisor::{Gauge, Reading, protocol::Handle};
use serde::{Deserialize, Serialize};
use tokio::{task::spawn_blocking, time::sleep};

use super::Additions;
use crate::{clock, node::Node};

/// A young attempt is read often, so that a run of 10 s says enough. Later, the pause is a hundredth of its age.
const FASTEST: Duration = Duration::from_millis(100);
const SLOWEST: Duration = Duration::from_secs(1);
const FIRST_READING: Duration = Duration::from_millis(250);
/// A round rests this many times as long as it worked, which keeps sampling under 2% of one core.
const REST_FACTOR: u32 = 50;
/// What a crash of the daemon can lose.
const SAVE_INTERVAL: Duration = Duration::from_secs(300);

/// An attempt's samples, with the counters from which the next one starts.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Series {
    pub trace: Trace,
    /// How long the attempt had run at the last reading.
    age: Duration,
    pub(super) cpu_time: Duration,
    pub(super) read_bytes: u64,
    pub(super) written_bytes: u64,
    /// It has been paused since. A checkpoint copies on the job's own threads, and that is none of the job's work.
    #[serde(skip)]
    was_paused: bool,
}

#[derive(Default)]
pub struct Sampler {
    series: BTreeMap<ClaimId, Series>,
}

impl Sampler {
    pub(super) fn series(&self, claim: ClaimId) -> Option<&Series> {
        self.series.get(&claim)
    }

    /// An earlier daemon may have begun it.
    fn resume_series(&mut self, node: &Node, claim: ClaimId) -> &mut Series {
        self.series.entry(claim).or_insert_with(|| node.store.borrow().trace(claim).unwrap_or_default())
    }
}

impl Series {
    fn add(&mut self, age: Duration, reading: Reading, gpus: Vec<peerq_sizing::GpuSample>) {
        let span = age.saturating_sub(self.age);
        let moved = reading.read_bytes.saturating_sub(self.read_bytes) as f32
            + reading.written_bytes.saturating_sub(self.written_bytes) as f32;
        if std::mem::take(&mut self.was_paused) {
            self.trace.prolong(span.as_millis() as u64);
        } else if !span.is_zero() {
            self.trace.push(Sample {
                span_ms: span.as_millis() as u64,
                cpus: reading.cpu_time.saturating_sub(self.cpu_time).div_duration_f32(span),
                runnable: reading.runnable as f32,
                blocked: reading.blocked as f32,
                io_mib_per_s: moved / (1 << 20) as f32 / span.as_secs_f32(),
                mem_mib: reading.held_bytes.div_ceil(1 << 20),
                gpus,
            });
        }
        (self.age, self.cpu_time) = (age, reading.cpu_time);
        (self.read_bytes, self.written_bytes) = (reading.read_bytes, reading.written_bytes);
    }
}

pub(super) async fn keep_sampling(node: Rc<Node>) {
    let (mut gauges, mut saved) = (BTreeMap::<ClaimId, Gauge>::new(), Instant::now());
    loop {
        if node.supervisor.borrow().handles.is_empty() {
            node.until(SLOWEST, || !node.supervisor.borrow().handles.is_empty()).await;
        }
        sleep(FASTEST).await;
        forget_ended(&node, &mut gauges);
        note_pauses(&node);
        let due = due(&node);
        if due.is_empty() {
            continue;
        }
        let round = spawn_blocking(move || {
            let began = thread_time();
            let read = |(claim, handle)| Some((claim, gauges.entry(claim).or_default().read(&handle)?, clock::wall()));
            let readings: Vec<_> = due.into_iter().filter_map(read).collect();
            (gauges, readings, thread_time().saturating_sub(began))
        });
        let (readings, worked);
        (gauges, readings, worked) = round.await.unwrap_or_default();
        readings.into_iter().for_each(|(claim, reading, when)| record(&node, claim, reading, when));
        if saved.elapsed() >= SAVE_INTERVAL {
            saved = Instant::now();
            save_traces(&node);
        }
        sleep((worked * REST_FACTOR).saturating_sub(FASTEST)).await;
    }
}

/// Stores the samples of the running attempts, so that they outlast a restart of the daemon.
pub fn save_traces(node: &Node) {
    let (sampler, now) = (node.sampler.borrow(), clock::wall());
    let traces = sampler.series.iter().map(|(claim, series)| (*claim, now, series)).collect();
    if !sampler.series.is_empty()
        && let Err(error) = node.store.borrow_mut().commit_history(&Additions { entries: Vec::new(), traces })
    {
        tracing::debug!("cannot store samples: {error}");
    }
}

fn forget_ended(node: &Node, gauges: &mut BTreeMap<ClaimId, Gauge>) {
    let peer = node.peer.borrow();
    let is_running = |claim: &ClaimId| peer.runner().attempt(*claim).is_some_and(|it| it.outcome.is_none());
    let is_unsaved = |claim: &ClaimId| peer.runner().unsaved().iter().any(|record| record.claim == *claim);
    node.sampler.borrow_mut().series.retain(|claim, _| is_running(claim) || is_unsaved(claim));
    gauges.retain(|claim, _| is_running(claim));
}

fn note_pauses(node: &Node) {
    let (peer, mut sampler) = (node.peer.borrow(), node.sampler.borrow_mut());
    for attempt in peer.runner().running().filter(|attempt| attempt.pause.is_some()) {
        sampler.resume_series(node, attempt.claim).was_paused = true;
    }
}

/// A frozen thread reads as if it waited for storage.
fn is_awake(attempt: &Attempt) -> bool {
    attempt.outcome.is_none() && attempt.pause.is_none() && !attempt.is_frozen
}

fn age(attempt: &Attempt, now: WallTime) -> Duration {
    attempt.tenure(None, now).span
}

fn due(node: &Node) -> Vec<(ClaimId, Handle)> {
    let (peer, supervisor, sampler, now) =
        (node.peer.borrow(), node.supervisor.borrow(), node.sampler.borrow(), clock::wall());
    let is_due = |claim: ClaimId| {
        let Some(age) = peer.runner().attempt(claim).filter(|it| is_awake(it)).map(|it| age(it, now)) else {
            return false;
        };
        // The difference, since the wall clock may have been set back.
        sampler
            .series(claim)
            .map_or(age >= FIRST_READING, |series| age.abs_diff(series.age) >= (age / 100).min(SLOWEST))
    };
    supervisor.handles.iter().filter(|(claim, _)| is_due(**claim)).map(|(claim, it)| (*claim, it.clone())).collect()
}

fn record(node: &Node, claim: ClaimId, reading: Reading, when: WallTime) {
    let (peer, devices, mut sampler) = (node.peer.borrow(), node.devices.borrow(), node.sampler.borrow_mut());
    // The cgroup of an attempt that ended during the round may already be another's.
    let is_live = |attempt: &&Attempt| is_awake(attempt) && node.supervisor.borrow().handles.contains_key(&claim);
    let Some(attempt) = peer.runner().attempt(claim).filter(is_live) else { return };
    sampler.resume_series(node, claim).add(age(attempt, when), reading, devices.latest_of(attempt));
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Into::into).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_spent_during_a_pause_is_in_no_sample() {
        let mut series = Series::default();
        for (age_s, cpu_s, was_paused) in [(1, 1, false), (2, 16, true), (3, 17, false)] {
            series.was_paused = was_paused;
            let reading = Reading { cpu_time: Duration::from_secs(cpu_s), ..Reading::default() };
            series.add(Duration::from_secs(age_s), reading, Vec::new());
        }
        assert_eq!((series.trace.seconds(), series.trace.whole().cpus), (3.0, 1.0));
    }
}
