//! Samples the running attempts, and stores each attempt's samples in the commit that ends it.

use std::{
    cell::{RefCell, RefMut},
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use nix::time::{ClockId, clock_gettime};
use peerq_gossip::codec;
use peerq_model::{ClaimId, EndedAttempt, Error, Result};
use peerq_placement::{Attempt, Batch, HighWater, Input, Runner};
use peerq_sizing::Trace;
use peerq_supervisor::{UsageSampler, protocol::Handle};
use tokio::{task::spawn_blocking, time::sleep};

use super::Series;
use crate::{
    core::{Core, Journal, clock},
    execution::{Devices, Supervisor},
    store::Store,
};

/// A young attempt is read often, so that a run of 10 s says enough. Later, the pause is a hundredth of its age.
const FASTEST: Duration = Duration::from_millis(100);
const SLOWEST: Duration = Duration::from_secs(1);
const FIRST_READING: Duration = Duration::from_millis(250);
/// A round rests this many times as long as it worked, which keeps sampling under 2% of one core.
const REST_FACTOR: u32 = 50;
/// What a crash of the daemon can lose.
const SAVE_INTERVAL: Duration = Duration::from_secs(300);

pub struct Recorder {
    store: Rc<Store>,
    series: RefCell<BTreeMap<ClaimId, Series>>,
}

impl Journal for Recorder {
    fn commit(&self, batch: &Batch) -> Result<()> {
        let trace = |it: &EndedAttempt| Some((it.claim, it.ended, codec::encode(self.series.borrow().get(&it.claim)?)));
        let traces = batch.attempts.iter().filter_map(trace);
        self.store.commit(batch, &Vec::from_iter(traces)).map_err(Error::failed)
    }

    fn raise_high_water(&self, high_water: HighWater) {
        self.store.raise_high_water(high_water);
    }
}

impl Recorder {
    pub fn new(store: Rc<Store>) -> Self {
        Self { store, series: RefCell::default() }
    }

    /// Stores the samples of the running attempts, so that they outlast a restart of the daemon.
    pub fn save_traces(&self) {
        let now = clock::wall();
        let traces: Vec<_> = self.series.borrow().iter().map(|(claim, it)| (*claim, now, codec::encode(it))).collect();
        if !traces.is_empty()
            && let Err(error) = self.store.commit_traces(&traces)
        {
            tracing::debug!("cannot store samples: {error}");
        }
    }

    /// Tells the peer what the last daemon had sampled, in case an attempt has ended since.
    pub fn restore(&self, core: &Core) {
        for claim in core.read(|peer| Vec::from_iter(peer.runner().running().map(|attempt| attempt.claim))) {
            if let Some(series) = self.store.trace::<Series>(claim) {
                core.send(Input::Observed(claim, series.observation()));
            }
        }
    }

    pub(super) fn trace(&self, claim: ClaimId) -> Trace {
        let live = self.series.borrow().get(&claim).cloned();
        live.or_else(|| self.store.trace(claim)).unwrap_or_default().trace
    }

    /// Drops the samples of attempts whose endings are stored.
    fn forget_ended(&self, runner: &Runner) {
        self.series.borrow_mut().retain(|&claim, _| {
            runner.attempt(claim).is_some_and(|it| it.outcome.is_none())
                || runner.unsaved().iter().any(|it| it.claim == claim)
        });
    }

    /// An earlier daemon may have begun it.
    fn series_of(&self, claim: ClaimId) -> RefMut<'_, Series> {
        RefMut::map(self.series.borrow_mut(), |all| {
            all.entry(claim).or_insert_with(|| self.store.trace(claim).unwrap_or_default())
        })
    }
}

/// Follows each running attempt's use over time. One that is over within a round is never looked at.
pub async fn keep_sampling(core: Core, supervisor: Rc<Supervisor>, devices: Rc<Devices>, recorder: Rc<Recorder>) {
    let (mut gauges, mut saved) = (BTreeMap::<ClaimId, UsageSampler>::new(), Instant::now());
    loop {
        core.wait_until(SLOWEST, || !supervisor.handles().is_empty()).await;
        sleep(FASTEST).await;
        let due = core.read(|peer| {
            let runner = peer.runner();
            recorder.forget_ended(runner);
            gauges.retain(|claim, _| runner.attempt(*claim).is_some_and(|it| it.outcome.is_none()));
            runner
                .running()
                .filter(|it| it.pause.is_some())
                .for_each(|it| recorder.series_of(it.claim).was_paused = true);
            due(runner, &supervisor, &recorder)
        });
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
        core.read(|peer| {
            for (claim, reading, when) in readings {
                // The cgroup of an attempt that ended during the round may already be another's.
                let is_live = |attempt: &&Attempt| is_awake(attempt) && supervisor.handles().contains_key(&claim);
                if let Some(attempt) = peer.runner().attempt(claim).filter(is_live) {
                    let mut series = recorder.series_of(claim);
                    series.add(attempt.span(when), reading, devices.latest_of(attempt));
                    core.send(Input::Observed(claim, series.observation()));
                }
            }
        });
        if saved.elapsed() >= SAVE_INTERVAL {
            saved = Instant::now();
            recorder.save_traces();
        }
        sleep((worked * REST_FACTOR).saturating_sub(FASTEST)).await;
    }
}

fn due(runner: &Runner, supervisor: &Supervisor, recorder: &Recorder) -> Vec<(ClaimId, Handle)> {
    let now = clock::wall();
    let is_due = |claim: ClaimId| {
        let Some(age) = runner.attempt(claim).filter(|it| is_awake(it)).map(|it| it.span(now)) else { return false };
        let last = recorder.series.borrow().get(&claim).map(|series| series.age);
        // The difference, since the wall clock may have been set back.
        last.map_or(age >= FIRST_READING, |last| age.abs_diff(last) >= (age / 100).min(SLOWEST))
    };
    supervisor.handles().iter().filter(|(claim, _)| is_due(**claim)).map(|(claim, it)| (*claim, it.clone())).collect()
}

/// A frozen thread reads as if it waited for storage.
fn is_awake(attempt: &Attempt) -> bool {
    attempt.outcome.is_none() && attempt.pause.is_none() && !attempt.is_frozen
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Into::into).unwrap_or_default()
}
