//! Decides when to sample, and joins both vendors' findings into a snapshot.

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use crate::{Snapshot, Sources, amd::Amd, nvidia::Nvidia, worker::Worker};

/// Shorter costs more CPU. Longer misses more peaks, and leaves a bad GPU in service for longer.
const PERIOD: Duration = Duration::from_secs(1);
/// With no GPU to read, this is only how late a new driver is noticed.
const IDLE_PERIOD: Duration = Duration::from_secs(2);
/// The least pause between rounds, so that a stream of refreshes cannot keep a core busy.
const MIN_PAUSE: Duration = Duration::from_millis(10);
/// Shorter takes a busy driver for a hung one. Longer delays the neighbours' readings when a hang begins.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(3);

/// Samples the machine's GPUs on a thread of its own until dropped.
///
/// No method waits for the driver, and neither does dropping, so a callback already under way may finish later.
pub struct Monitor {
    mailbox: Arc<Mailbox>,
}

#[derive(Default)]
struct Mailbox {
    requests: Mutex<Requests>,
    arrived: Condvar,
}

#[derive(Default)]
struct Requests {
    refresh: bool,
    stop: bool,
    clear: BTreeSet<String>,
}

impl Monitor {
    /// Starts the first round at once. The next follows every second, or every two while there is no GPU.
    /// `on_snapshot` runs on the monitor's thread, and no round begins until it returns.
    pub fn start(sources: Sources, mut on_snapshot: impl FnMut(Snapshot) + Send + 'static) -> io::Result<Self> {
        let mailbox = Arc::new(Mailbox::default());
        let monitor = Self { mailbox: mailbox.clone() };
        thread::Builder::new().name("gpu-monitor".into()).spawn(move || {
            let mut sampler = Sampler::new(sources);
            let mut pause = Duration::ZERO;
            while let Some((began, clear)) = mailbox.next_round(pause) {
                clear.iter().for_each(|uuid| sampler.nvidia.clear_fault(uuid));
                let snapshot = sampler.round(began, &|| Instant::now() + DRIVER_TIMEOUT);
                let period = if snapshot.gpus.is_empty() { IDLE_PERIOD } else { PERIOD };
                if mailbox.lock().stop {
                    break;
                }
                on_snapshot(snapshot);
                thread::sleep(MIN_PAUSE);
                pause = period.saturating_sub(began.elapsed());
            }
        })?;
        Ok(monitor)
    }

    /// Asks for a round that begins after this call. Requests that pile up share one round.
    pub fn refresh(&self) {
        self.mailbox.post(|requests| requests.refresh = true);
    }

    /// Forgets the GPU's XID and accepts its ECC count as last read, in every snapshot that begins after this call.
    ///
    /// A fault of a whole GPU in MIG mode is cleared for all its instances by the UUID of any one. The parent's UUID
    /// also clears each instance's own. A GPU that is still lost or hung stays faulted.
    pub fn clear_fault(&self, uuid: &str) {
        self.mailbox.post(|requests| {
            requests.clear.insert(uuid.to_owned());
            requests.refresh = true;
        });
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.mailbox.post(|requests| requests.stop = true);
    }
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Requests> {
        self.requests.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, change: impl FnOnce(&mut Requests)) {
        change(&mut self.lock());
        self.arrived.notify_one();
    }

    /// Waits for the next round, and gives its start and the faults to clear first. `None` means stop.
    fn next_round(&self, pause: Duration) -> Option<(Instant, BTreeSet<String>)> {
        let waited =
            self.arrived.wait_timeout_while(self.lock(), pause, |requests| !requests.refresh && !requests.stop);
        let (mut requests, _) = waited.unwrap_or_else(PoisonError::into_inner);
        requests.refresh = false;
        // The clock is read under the lock, so a round that begins after a request has seen that request.
        (!requests.stop).then(|| (Instant::now(), mem::take(&mut requests.clear)))
    }
}

/// Takes one snapshot, giving the drivers `timeout` in all. It cannot see XIDs that came before it.
pub fn probe(sources: &Sources, timeout: Duration) -> Snapshot {
    let began = Instant::now();
    // The cap keeps "forever" from overflowing the clock.
    let deadline = began + timeout.min(Duration::from_secs(86_400));
    let mut sampler = Sampler::new(sources.clone());
    let snapshot = sampler.round(began, &|| deadline);
    // Closing NVML can hang like any other call.
    let mut closing = Worker::default();
    closing.start(move || drop(sampler));
    closing.wait(deadline);
    snapshot
}

struct Sampler {
    nvidia: Nvidia,
    amd: Amd,
}

impl Sampler {
    fn new(sources: Sources) -> Self {
        let sources = Arc::new(sources);
        Self { nvidia: Nvidia::new(sources.clone()), amd: Amd::new(sources) }
    }

    /// `deadline` is asked afresh for each step that can hang.
    fn round(&mut self, began: Instant, deadline: &dyn Fn() -> Instant) -> Snapshot {
        self.amd.start();
        let amd_deadline = deadline();
        let mut snapshot = self.nvidia.round(began, deadline);
        self.amd.finish(amd_deadline, &mut snapshot);

        // The sort is stable, so the instances of one GPU keep their order.
        snapshot.gpus.sort_by_key(|gpu| gpu.pci);
        let mut seen = BTreeSet::new();
        snapshot.gpus.retain(|gpu| {
            let first = seen.insert(gpu.uuid.clone());
            if !first {
                snapshot.problems.push(format!("the driver lists {} more than once; it is counted once", gpu.uuid));
            }
            first
        });
        snapshot
    }
}
