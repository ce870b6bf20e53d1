//! Decides when to sample, and joins both vendors' findings into a snapshot.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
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

type UuidSet = Mutex<BTreeSet<String>>;

/// Samples the machine's GPUs on a thread of its own until dropped.
///
/// No method waits for the driver, and neither does dropping, so a callback already under way may finish later.
pub struct Monitor {
    /// The GPUs whose faults the next round clears. The thread holds it weakly, and stops once it is gone.
    to_clear: Arc<UuidSet>,
    /// It has room for one request.
    refreshes: mpsc::SyncSender<()>,
}

impl Monitor {
    /// Starts the first round at once. The next follows every second, or every two while there is no GPU.
    /// `on_snapshot` runs on the monitor's thread, and no round begins until it returns.
    pub fn start(sources: Sources, mut on_snapshot: impl FnMut(Snapshot) + Send + 'static) -> io::Result<Self> {
        let (refreshes, requested) = mpsc::sync_channel(1);
        let monitor = Self { to_clear: Arc::default(), refreshes };
        let to_clear = Arc::downgrade(&monitor.to_clear);
        thread::Builder::new().name("gpu-monitor".into()).spawn(move || {
            let mut sampler = Sampler::new(sources);
            let take = |set: Arc<UuidSet>| mem::take(&mut *set.lock().unwrap_or_else(PoisonError::into_inner));
            // The clock is read first, so a round that begins after a request has seen that request.
            while let (began, Some(clear)) = (Instant::now(), to_clear.upgrade().map(take)) {
                clear.iter().for_each(|uuid| sampler.nvidia.clear_fault(uuid));
                let snapshot = sampler.round(began, &|| Instant::now() + DRIVER_TIMEOUT);
                let period = if snapshot.gpus.is_empty() { IDLE_PERIOD } else { PERIOD };
                if to_clear.strong_count() == 0 {
                    break;
                }
                on_snapshot(snapshot);
                thread::sleep(MIN_PAUSE);
                let _ = requested.recv_timeout(period.saturating_sub(began.elapsed()));
            }
        })?;
        Ok(monitor)
    }

    /// Asks for a round that begins after this call. Requests that pile up share one round.
    pub fn refresh(&self) {
        let _ = self.refreshes.try_send(());
    }

    /// Forgets the GPU's XID and accepts its ECC count as last read, in every snapshot that begins after this call.
    ///
    /// A fault of a whole GPU in MIG mode is cleared for all its instances by the UUID of any one. The parent's UUID
    /// also clears each instance's own. A GPU that is still lost or hung stays faulted.
    pub fn clear_fault(&self, uuid: &str) {
        self.to_clear.lock().unwrap_or_else(PoisonError::into_inner).insert(uuid.to_owned());
        self.refresh();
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
