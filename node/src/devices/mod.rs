//! This node's hardware: what was found, declared and remembered, put together for the runner and for each job.

mod capacity;
mod checks;
mod known;
mod tenants;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use futures::future::join_all;
use peerq_gpu::{Driver, Fault, Monitor, Snapshot, Sources, Vendor};
use peerq_placement::{
    Attempt, Hold, Input, Peer, SettingKey,
    model::{ClaimId, Gpu, GpuId, GpuReading, GpuUsage, Hardware, Machine, Trouble},
};
use peerq_sizing::GpuSample;
use peerq_supervisor::protocol::Command;
use tokio::{sync::watch, time::timeout};

pub use self::{
    capacity::Capacity,
    checks::{check_driver, check_fault},
};
use self::{known::Known, tenants::Tenants};
use crate::{config::Config, node::Node, store::Store, supervision::Supervision};

const OUTDATED_SUPERVISOR: &str =
    "its supervisor is from an earlier release, so it takes no new job until those that run there have ended";
/// Live readings go to every node, so each node sends them less often as the cluster grows.
const READINGS_INTERVAL: Duration = Duration::from_millis(1500);
const READINGS_INTERVAL_PER_MEMBER: Duration = Duration::from_millis(30);
const NAME_WAIT: Duration = Duration::from_millis(200);
const LOOK_LIMIT: Duration = Duration::from_secs(10);

pub struct Devices {
    pub capacity: Capacity,
    monitor: Monitor,
    declared: Vec<peerq_gpu::Gpu>,
    /// Their device numbers.
    declared_devices: BTreeSet<u64>,
    /// Those found, and then those declared.
    present: Vec<peerq_gpu::Gpu>,
    snapshot: Option<Snapshot>,
    /// The GPUs and device files that there were when running jobs were last fenced.
    fenced: (Vec<String>, Vec<PathBuf>),
    known: Known,
    saved: Known,
    last_restore: Option<Instant>,
    tenants: Tenants,
    /// Ended attempts whose GPUs stay held until a round that began after this moment has looked at them.
    releasing: BTreeMap<ClaimId, Instant>,
    published: Option<Hardware>,
    next_readings: Instant,
}

impl Devices {
    pub fn start(
        capacity: Capacity,
        config: &Config,
        node: &str,
        store: &Store,
    ) -> Result<(Self, watch::Receiver<Option<Snapshot>>)> {
        let declared = config.gpus.iter().enumerate().map(|(index, gpu)| {
            peerq_gpu::Gpu::declared(format!("declared-{node}-{index}"), &gpu.kind, gpu.mem_mib, gpu.devices.clone())
        });
        let declared: Vec<_> = declared.collect();
        let files = config.gpus.iter().flat_map(|gpu| &gpu.devices);
        let (latest, snapshots) = watch::channel(None);
        let monitor = Monitor::start(Sources::from_env(), move |snapshot| drop(latest.send(Some(snapshot))));
        let known: Known = store.note(known::NOTE)?.unwrap_or_default();
        let devices = Self {
            capacity,
            monitor: monitor.context("cannot start the thread that watches GPUs")?,
            present: declared.clone(),
            declared_devices: files.filter_map(|file| Some(file.metadata().ok()?.rdev())).collect(),
            declared,
            snapshot: None,
            fenced: Default::default(),
            saved: known.clone(),
            known,
            last_restore: None,
            tenants: Tenants::default(),
            releasing: BTreeMap::new(),
            published: None,
            next_readings: Instant::now(),
        };
        Ok((devices, snapshots))
    }

    pub fn has_looked(&self) -> bool {
        self.snapshot.is_some()
    }

    pub fn snapshot(&self) -> Option<&Snapshot> {
        self.snapshot.as_ref()
    }

    pub fn uuids(&self, granted: &[GpuId]) -> Vec<String> {
        self.present.iter().map(|gpu| gpu.uuid.clone()).filter(|uuid| granted.contains(&GpuId::of(uuid))).collect()
    }

    /// Their places among this node's GPUs.
    pub fn indices(&self, granted: &[GpuId]) -> Vec<usize> {
        (0..self.present.len()).filter(|&index| granted.contains(&GpuId::of(&self.present[index].uuid))).collect()
    }

    pub fn visible(&self, granted: &[String], others_denied: bool) -> Vec<(String, String)> {
        // Where a GPU has no file to deny, every job would be told of the same GPU 0.
        let is_fenced = others_denied && self.present.iter().all(|gpu| gpu.files().next().is_some());
        peerq_gpu::visible_devices(&self.present, granted, is_fenced)
    }

    pub fn denied(&self, granted: &[String]) -> Vec<PathBuf> {
        let strays = self.snapshot.iter().flat_map(|snapshot| {
            let replaced = snapshot.gpus.iter().filter(|gpu| self.is_declared(gpu)).flat_map(|gpu| gpu.files());
            snapshot.unlisted_files.iter().chain(replaced)
        });
        let strays = strays.filter(|file| !self.declares(file)).cloned();
        peerq_gpu::denied_files(&self.present, granted).into_iter().chain(strays).collect()
    }

    /// A GPU that is both declared and found counts once. The declaration stands, since a job may have held the GPU
    /// under it before the driver was there.
    fn is_declared(&self, found: &peerq_gpu::Gpu) -> bool {
        found.files().any(|file| self.declares(file))
    }

    fn declares(&self, file: &Path) -> bool {
        !self.declared_devices.is_empty() && file.metadata().is_ok_and(|it| self.declared_devices.contains(&it.rdev()))
    }

    /// Whether a GPU or a device file has come or gone since the last call. The driver makes some files on first use.
    fn take_change(&mut self) -> bool {
        let uuids = self.present.iter().map(|gpu| gpu.uuid.clone()).collect();
        let now = (uuids, self.denied(&[]).into_iter().filter(|file| file.exists()).collect());
        mem::replace(&mut self.fenced, now) != self.fenced
    }

    pub fn take_usage(&mut self, claim: ClaimId, peer: &Peer) -> Vec<GpuUsage> {
        let uuids = peer.runner().attempt(claim).map(|attempt| self.uuids(&attempt.allocation.gpus));
        uuids.unwrap_or_default().iter().map(|uuid| self.tenants.take_usage(claim, uuid)).collect()
    }

    /// The latest readings of an attempt's GPUs, in the order of its allocation.
    pub fn latest_of(&self, attempt: &Attempt) -> Vec<GpuSample> {
        attempt.allocation.gpus.iter().map(|&gpu| self.tenants.latest(attempt.claim, gpu)).collect()
    }

    fn hardware(&self, config: &Config, supervisor: &Supervision, can_lend_gpus: bool) -> Hardware {
        let place = |uuid: &String| self.present.iter().position(|gpu| gpu.uuid == *uuid).map(|place| place as u16);
        let present = self.present.iter().enumerate().map(|(index, gpu)| {
            let is_kept = config.keep.gpus.iter().any(|name| is_named(name, index, gpu));
            let passing = gpu.fault.as_ref().filter(|fault| !matches!(fault, Fault::Xid { .. })).map(Fault::to_string);
            let fault = self.known.xid(&gpu.uuid).or(passing).map(Trouble::Fault);
            let foreign = self.tenants.foreign(GpuId::of(&gpu.uuid)).map(Trouble::Foreign);
            let trouble = is_kept.then_some(Trouble::KeptForOwner).or(fault).or(foreign);
            Gpu { links: gpu.nvlink_peers.iter().filter_map(place).collect(), trouble, ..known::describe(gpu) }
        });
        let found = self.snapshot.as_ref().map_or(&[][..], |snapshot| &snapshot.gpus);
        let gpus: Vec<Gpu> = present.chain(self.known.missing(found)).collect();

        let mut problems: Vec<String> = self.snapshot.iter().flat_map(|snapshot| snapshot.problems.clone()).collect();
        problems.extend(match self.snapshot.as_ref().map(|snapshot| &snapshot.driver) {
            Some(Driver::Absent { nvidia_hardware: true }) => {
                Some("it has an NVIDIA GPU, and no driver is loaded".into())
            }
            Some(Driver::Failing { cause, .. }) => Some(cause.clone()),
            _ => None,
        });
        problems.extend(supervisor.trouble.clone());
        problems.extend(supervisor.is_outdated.then(|| OUTDATED_SUPERVISOR.into()));
        problems.extend(self.config_problems(config));
        let gaps = supervisor.not_enforced.iter().map(|gap| gap.what.clone());
        let mut unenforced: Vec<String> = gaps.chain(self.capacity.unenforced.clone()).collect();
        if self.declared.iter().any(|gpu| gpu.own_files.is_empty()) {
            unenforced.push("Declared GPUs that list no devices are not fenced.".into());
        }
        if !self.declared.is_empty() {
            unenforced.push("Shares of declared GPUs are not policed: no driver reports their memory.".into());
        }
        let Capacity { cpus, mem_mib, tmp_mib, .. } = self.capacity;
        Hardware {
            machine: Machine { can_lend_gpus, cpus, mem_mib, tmp_mib, gpus, unenforced, problems },
            cores: self.capacity.cores.clone(),
        }
    }

    /// Where the config file disagrees with what was found.
    pub fn config_problems(&self, config: &Config) -> Vec<String> {
        let is_there = |name: &&String| self.present.iter().enumerate().any(|(index, gpu)| is_named(name, index, gpu));
        let absent = config.keep.gpus.iter().filter(|name| !is_there(name));
        let absent = absent.map(|name| format!("the config file keeps back GPU {name}, which is not there"));
        let doubled = self.snapshot.iter().flat_map(|snapshot| &snapshot.gpus).filter(|gpu| self.is_declared(gpu));
        let doubled = doubled
            .map(|gpu| format!("the config file declares {}, which the driver finds, so it goes unwatched", gpu.uuid));
        absent.chain(doubled).collect()
    }

    fn remember(&mut self, snapshot: &Snapshot, node: &Node) {
        let peer = node.peer.borrow();
        let settings = &peer.gossip().state().settings;
        let restored = |gpu| {
            let is_drained = settings.drain_reason(node.id, Some(gpu)).is_some();
            settings.stamp(&SettingKey::Drain(node.id, Some(gpu))).filter(|_| !is_drained)
        };
        for uuid in self.known.update(snapshot, self.last_restore, restored) {
            self.monitor.clear_fault(&uuid);
            self.last_restore = Some(Instant::now());
        }
        if self.known != self.saved && node.store.borrow().set_note(known::NOTE, &self.known).is_ok() {
            self.saved = self.known.clone();
        }
    }

    fn readings_if_due(&mut self, peer: &Peer) -> Option<Vec<GpuReading>> {
        let members = peer.gossip().members().current().count() as u32;
        let interval = READINGS_INTERVAL.max(READINGS_INTERVAL_PER_MEMBER * members);
        (Instant::now() >= self.next_readings).then(|| self.next_readings = Instant::now() + interval)?;
        let reading = |gpu: &peerq_gpu::Gpu| GpuReading {
            gpu: GpuId::of(&gpu.uuid),
            use_percent: gpu.reading.use_percent,
            used_mib: gpu.reading.memory_used_mib,
        };
        Some(self.present.iter().filter(|gpu| gpu.vendor != Vendor::Declared).map(reading).collect())
    }
}

/// A card's UUID names all of its MIG instances.
fn is_named(name: &str, index: usize, gpu: &peerq_gpu::Gpu) -> bool {
    name.parse() == Ok(index) || gpu.mig_parent.iter().chain([&gpu.uuid]).any(|uuid| uuid.eq_ignore_ascii_case(name))
}

/// Closes to each running job the GPUs that have appeared since it started.
pub fn fence_running_jobs(node: &Node) {
    let (devices, peer, mut supervisor) = (node.devices.borrow(), node.peer.borrow(), node.supervisor.borrow_mut());
    for attempt in peer.runner().running() {
        let uuids = devices.uuids(&attempt.allocation.gpus);
        // While one of its own GPUs is not listed, that one's files cannot be told from the others'.
        if uuids.len() == attempt.allocation.gpus.len() {
            supervisor.order(&Command::Deny { run: attempt.claim.0, devices: devices.denied(&uuids) });
        }
    }
    supervisor.flush();
}

/// Tells the runner what the node has, if that has changed. Nothing is told before the first look for GPUs, since a
/// job that started then would not be fenced from them.
pub fn publish_hardware(node: &Node) {
    let mut devices = node.devices.borrow_mut();
    let can_lend_gpus = node.suspensions.borrow().can_lend_gpus();
    let hardware = devices.hardware(&node.config, &node.supervisor.borrow(), can_lend_gpus);
    if devices.has_looked() && devices.published.as_ref() != Some(&hardware) {
        devices.published = Some(hardware.clone());
        node.give(Input::Hardware(hardware));
    }
}

/// An attempt's processes are gone. Its GPUs stay held until the driver has been asked what is left on them.
pub fn release(node: &Node, claim: ClaimId) -> Option<Hold> {
    let (mut devices, peer) = (node.devices.borrow_mut(), node.peer.borrow());
    let held = &peer.runner().attempt(claim)?.allocation.gpus;
    devices.present.iter().find(|gpu| gpu.vendor != Vendor::Declared && held.contains(&GpuId::of(&gpu.uuid)))?;
    devices.releasing.insert(claim, Instant::now());
    devices.monitor.refresh();
    Some(Hold::Cleaning)
}

/// These GPUs, as the driver has them after this call.
pub async fn look_afresh(node: &Node, wanted: &[GpuId]) -> Result<Vec<peerq_gpu::Gpu>, String> {
    let since = Instant::now();
    node.devices.borrow().monitor.refresh();
    let has_looked = node.until(LOOK_LIMIT, || node.devices.borrow().snapshot().is_some_and(|it| it.began >= since));
    let has_looked = has_looked.await;
    let devices = node.devices.borrow();
    let found: Vec<_> = devices.present.iter().filter(|gpu| wanted.contains(&GpuId::of(&gpu.uuid))).cloned().collect();
    (has_looked && found.len() == wanted.len()).then_some(found).ok_or("the driver does not list the job's GPUs".into())
}

pub async fn follow(node: Rc<Node>, mut snapshots: watch::Receiver<Option<Snapshot>>) {
    while snapshots.changed().await.is_ok() {
        let Some(snapshot) = snapshots.borrow_and_update().clone() else { continue };
        let processes = snapshot.gpus.iter().flat_map(|gpu| gpu.reading.processes.iter().flatten());
        let owners: BTreeSet<u32> = processes.filter_map(|process| process.uid).collect();
        let lookups = join_all(owners.into_iter().map(|uid| node.users.with_uid(uid)));
        // Without their names, the owners of foreign processes are shown by number.
        drop(timeout(NAME_WAIT, lookups).await);
        on_snapshot(&node, snapshot);
    }
}

fn on_snapshot(node: &Node, snapshot: Snapshot) {
    let (readings, released, has_changed) = {
        let (devices, peer) = (&mut *node.devices.borrow_mut(), node.peer.borrow());
        let mut supervisor = node.supervisor.borrow_mut();
        devices.remember(&snapshot, node);
        let found = snapshot.gpus.iter().filter(|gpu| !devices.is_declared(gpu));
        devices.present = found.chain(&devices.declared).cloned().collect();
        for command in devices.tenants.sample(&devices.present, peer.runner(), &supervisor.handles, &node.users) {
            supervisor.order(&command);
        }
        supervisor.flush();
        let released: Vec<_> = devices.releasing.extract_if(.., |_, since| snapshot.began >= *since).collect();
        devices.snapshot = Some(snapshot);
        (devices.readings_if_due(&peer), released, devices.take_change())
    };
    if has_changed {
        fence_running_jobs(node);
    }
    // The hardware goes first, so that a GPU with something left on it is never free, even for a moment.
    publish_hardware(node);
    node.announce_change();
    released.into_iter().for_each(|(claim, _)| node.give(Input::Held(claim, None)));
    if let Some(readings) =
        readings.filter(|readings| node.peer.borrow().gossip().state().readings(node.id) != *readings)
    {
        node.give(Input::Readings(readings));
    }
}
