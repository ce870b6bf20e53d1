//! Follows each running attempt's use over time. One that is over within a round is never looked at.

use std::{
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use nix::time::{ClockId, clock_gettime};
use peerq_gossip::WallTime;
use peerq_model::ClaimId;
use peerq_placement::{Attempt, Runner};
use peerq_supervisor::{UsageSampler, protocol::Handle};
use tokio::{task::spawn_blocking, time::sleep};

use super::recorder::Recorder;
use crate::{
    core::{Core, clock},
    execution::{Devices, Supervisor},
};

/// A young attempt is read often, so that a run of 10 s says enough. Later, the pause is a hundredth of its age.
const FASTEST: Duration = Duration::from_millis(100);
const SLOWEST: Duration = Duration::from_secs(1);
const FIRST_READING: Duration = Duration::from_millis(250);
/// A round rests this many times as long as it worked, which keeps sampling under 2% of one core.
const REST_FACTOR: u32 = 50;
/// What a crash of the daemon can lose.
const SAVE_INTERVAL: Duration = Duration::from_secs(300);

pub async fn keep_sampling(core: Core, supervisor: Rc<Supervisor>, devices: Rc<Devices>, recorder: Rc<Recorder>) {
    let (mut gauges, mut saved) = (BTreeMap::<ClaimId, UsageSampler>::new(), Instant::now());
    loop {
        core.wait_until(SLOWEST, || !supervisor.handles().is_empty()).await;
        sleep(FASTEST).await;
        let due = core.read(|peer| {
            let runner = peer.runner();
            recorder.forget_ended(runner);
            gauges.retain(|claim, _| runner.attempt(*claim).is_some_and(|it| it.outcome.is_none()));
            runner.running().filter(|it| it.pause.is_some()).for_each(|it| recorder.note_pause(it.claim));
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
                    recorder.add(claim, age(attempt, when), reading, devices.latest_of(attempt));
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
        let Some(age) = runner.attempt(claim).filter(|it| is_awake(it)).map(|it| age(it, now)) else { return false };
        // The difference, since the wall clock may have been set back.
        recorder.sampled_age(claim).map_or(age >= FIRST_READING, |last| age.abs_diff(last) >= (age / 100).min(SLOWEST))
    };
    supervisor.handles().iter().filter(|(claim, _)| is_due(**claim)).map(|(claim, it)| (*claim, it.clone())).collect()
}

/// A frozen thread reads as if it waited for storage.
fn is_awake(attempt: &Attempt) -> bool {
    attempt.outcome.is_none() && attempt.pause.is_none() && !attempt.is_frozen
}

fn age(attempt: &Attempt, now: WallTime) -> Duration {
    attempt.tenure(None, now).span
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Into::into).unwrap_or_default()
}
