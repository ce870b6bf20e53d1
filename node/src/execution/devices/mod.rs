//! This node's hardware: what was found, declared and remembered, put together for the runner and for each job.

mod capacity;
mod checks;
mod inventory;
mod usage;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures::future::join_all;
use peerq_gpu::{Monitor, Snapshot, Sources, Vendor};
use peerq_model::{Allocation, ClaimId, Error, GpuId, GpuUsage, Hardware, Result, SettingKey};
use peerq_placement::{Attempt, Hold, Input};
use peerq_sizing::GpuSample;
use peerq_supervisor::protocol::Command;
use tokio::{
    sync::watch::{self, Receiver},
    task::spawn_local,
    time::timeout,
};

use self::inventory::{Inventory, KNOWN_NOTE};
use crate::{config::Config, core::Core, execution::supervisor::Supervisor, store::Store, system::users::Users};

pub use capacity::Capacity;
pub use checks::{check_driver, check_fault};
pub use inventory::{DeviceGrant, KnownGpus};

/// Live readings go to every node, so each node sends them less often as the cluster grows.
const READINGS_INTERVAL: Duration = Duration::from_millis(1500);
const READINGS_INTERVAL_PER_MEMBER: Duration = Duration::from_millis(30);
const NAME_WAIT: Duration = Duration::from_millis(200);
const SCAN_LIMIT: Duration = Duration::from_secs(10);

/// Follows the GPU driver, and tells the runner and the supervisor what changes.
pub struct Devices {
    core: Core,
    supervisor: Rc<Supervisor>,
    monitor: Monitor,
    inventory: RefCell<Inventory>,
    /// Ended attempts whose GPUs stay held until a scan that began after this moment has looked at them.
    releasing: RefCell<BTreeMap<ClaimId, Instant>>,
    published: RefCell<Option<Hardware>>,
}

impl Devices {
    /// Starts the thread that scans the GPUs, and the task that follows it.
    pub fn start(
        core: Core,
        supervisor: Rc<Supervisor>,
        store: Rc<Store>,
        users: Rc<Users>,
        (capacity, config): (Capacity, Rc<Config>),
        can_lend_gpus: bool,
    ) -> anyhow::Result<Rc<Self>> {
        let (latest, snapshots) = watch::channel(None);
        let monitor = Monitor::start(Sources::from_env(), move |snapshot| drop(latest.send(Some(snapshot))));
        let monitor = monitor.context("cannot start the thread that watches GPUs")?;
        let known = store.note(KNOWN_NOTE)?.unwrap_or_default();
        let inventory = Inventory::new(capacity, config, core.name(), can_lend_gpus, known).into();
        let (releasing, published) = Default::default();
        let devices = Rc::new(Self { core, supervisor, monitor, inventory, releasing, published });
        spawn_local(devices.clone().follow(snapshots, store, users));
        Ok(devices)
    }

    /// `None` until the first scan has ended.
    pub fn snapshot(&self) -> Option<Rc<Snapshot>> {
        self.inventory.borrow().snapshot.clone()
    }

    pub fn config_problems(&self) -> Vec<String> {
        self.inventory.borrow().config_problems()
    }

    pub fn grant(&self, allocation: &Allocation) -> DeviceGrant {
        let is_fenced = self.supervisor.fences_devices();
        self.inventory.borrow().grant(allocation, is_fenced)
    }

    /// The device files that are closed to whoever holds only these GPUs.
    pub fn denied(&self, held: &[GpuId]) -> Vec<PathBuf> {
        let inventory = self.inventory.borrow();
        inventory.denied(&inventory.uuids(held))
    }

    /// The latest readings of an attempt's GPUs, in the order of its allocation.
    pub fn latest_of(&self, attempt: &Attempt) -> Vec<GpuSample> {
        attempt.allocation.gpus.iter().map(|&gpu| self.inventory.borrow().usage.latest(attempt.claim, gpu)).collect()
    }

    pub fn take_usage(&self, claim: ClaimId) -> Vec<GpuUsage> {
        let held = self.held_by(claim);
        let mut inventory = self.inventory.borrow_mut();
        inventory.uuids(&held).iter().map(|uuid| inventory.usage.take_usage(claim, uuid)).collect()
    }

    /// Closes to each running job the GPUs that have appeared since it started.
    pub fn fence_running_jobs(&self) {
        let deny = |Attempt { claim, allocation, .. }: &Attempt| {
            // While one of its own GPUs is not listed, that one's files cannot be told from the others'.
            let are_listed = self.inventory.borrow().gpus(&allocation.gpus).count() == allocation.gpus.len();
            are_listed.then(|| Command::Deny { run: claim.0, devices: self.denied(&allocation.gpus) })
        };
        self.core.read(|peer| self.supervisor.send(peer.runner().running().filter_map(deny)));
    }

    /// Tells the runner what the node has, if that has changed. Nothing is told before the first scan for GPUs, since a
    /// job that started then would not be fenced from them.
    pub fn publish_hardware(&self) {
        let status = self.supervisor.status();
        let hardware = self.inventory.borrow().hardware(&status);
        if self.snapshot().is_some() && self.published.borrow().as_ref() != Some(&hardware) {
            self.published.replace(Some(hardware.clone()));
            self.core.send(Input::Hardware(hardware));
        }
    }

    /// An attempt's processes are gone. Its GPUs stay held until the driver has been asked what is left on them.
    pub fn release(&self, claim: ClaimId) -> Option<Hold> {
        let held = self.held_by(claim);
        self.inventory.borrow().gpus(&held).find(|gpu| gpu.vendor != Vendor::Declared)?;
        self.releasing.borrow_mut().insert(claim, Instant::now());
        self.monitor.refresh();
        Some(Hold::Cleaning)
    }

    /// These GPUs, as the driver has them after this call.
    pub async fn rescan(&self, wanted: &[GpuId]) -> Result<Vec<peerq_gpu::Gpu>> {
        let since = Instant::now();
        self.monitor.refresh();
        let has_scanned =
            self.core.wait_until(SCAN_LIMIT, || self.snapshot().is_some_and(|it| it.began >= since)).await;
        let found: Vec<_> = self.inventory.borrow().gpus(wanted).cloned().collect();
        let found = (has_scanned && found.len() == wanted.len()).then_some(found);
        found.ok_or_else(|| Error::failed("the driver does not list the job's GPUs"))
    }

    fn held_by(&self, claim: ClaimId) -> Vec<GpuId> {
        self.core.read(|peer| peer.runner().attempt(claim).map(|it| it.allocation.gpus.clone())).unwrap_or_default()
    }

    async fn follow(self: Rc<Self>, mut snapshots: Receiver<Option<Snapshot>>, store: Rc<Store>, users: Rc<Users>) {
        let (mut saved, mut last_restore, mut next_readings) =
            (self.inventory.borrow().known.clone(), None, Instant::now());
        while snapshots.changed().await.is_ok() {
            let Some(snapshot) = snapshots.borrow_and_update().clone() else { continue };
            let processes = snapshot.gpus.iter().flat_map(|gpu| gpu.reading.processes.iter().flatten());
            let owners: BTreeSet<u32> = processes.filter_map(|process| process.uid).collect();
            // Without their names, the owners of foreign processes are shown by number.
            drop(timeout(NAME_WAIT, join_all(owners.iter().map(|&uid| users.with_uid(uid)))).await);
            let known = self.update_known(&snapshot, &mut last_restore);
            if known != saved && store.set_note(KNOWN_NOTE, &known).is_ok() {
                saved = known;
            }
            self.on_snapshot(snapshot, &users);
            if Instant::now() >= next_readings {
                let members = self.core.read(|peer| peer.gossip().members().current().count()) as u32;
                next_readings = Instant::now() + READINGS_INTERVAL.max(READINGS_INTERVAL_PER_MEMBER * members);
                let readings = self.inventory.borrow().readings();
                if self.core.read(|peer| peer.gossip().state().readings(self.core.id()) != readings) {
                    self.core.send(Input::Readings(readings));
                }
            }
        }
    }

    /// Notes new GPUs and faults, and clears the faults of those that an admin has restored.
    fn update_known(&self, snapshot: &Snapshot, last_restore: &mut Option<Instant>) -> KnownGpus {
        let id = self.core.id();
        let cleared = self.core.read(|peer| {
            let settings = &peer.gossip().state().settings;
            let restored = |gpu| {
                let is_drained = settings.drain_reason(id, Some(gpu)).is_some();
                settings.stamp(&SettingKey::Drain(id, Some(gpu))).filter(|_| !is_drained)
            };
            self.inventory.borrow_mut().known.update(snapshot, *last_restore, restored)
        });
        for uuid in cleared {
            self.monitor.clear_fault(&uuid);
            *last_restore = Some(Instant::now());
        }
        self.inventory.borrow().known.clone()
    }

    fn on_snapshot(&self, snapshot: Snapshot, users: &Users) {
        let (began, handles) = (snapshot.began, self.supervisor.handles());
        let has_changed = self.inventory.borrow_mut().update(snapshot);
        let commands = self.core.read(|peer| {
            let Inventory { usage, present, .. } = &mut *self.inventory.borrow_mut();
            usage.sample(present, peer.runner(), &handles, users)
        });
        self.supervisor.send(commands);
        if has_changed {
            self.fence_running_jobs();
        }
        // The hardware goes first, so that a GPU with something left on it is never free, even for a moment.
        self.publish_hardware();
        self.core.notify_change();
        let released: Vec<_> = self.releasing.borrow_mut().extract_if(.., |_, since| began >= *since).collect();
        released.into_iter().for_each(|(claim, _)| self.core.send(Input::Held(claim, None)));
    }
}
