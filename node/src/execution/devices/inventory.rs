//! The list of this node's GPUs, and what follows from it for the runner and for each job. It talks to no service.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    rc::Rc,
    time::Instant,
};

use peerq_gossip::{NodeId, WallTime};
use peerq_gpu::{Driver, Fault, Snapshot, Vendor};
use peerq_model::{Allocation, Gpu, GpuId, GpuReading, Hardware, Machine, Trouble};
use peerq_supervisor::protocol::Binding;
use serde::{Deserialize, Serialize};

use super::{capacity::Capacity, usage::GpuUsageTracker};
use crate::{config::Config, execution::supervisor::SupervisorStatus};

pub const KNOWN_NOTE: &str = "gpus";

/// What one attempt gets of this node's devices.
#[derive(Default)]
pub struct DeviceGrant {
    pub uuids: Vec<String>,
    /// Its GPUs' places among this node's.
    pub indices: Vec<usize>,
    /// `CUDA_VISIBLE_DEVICES` and the like.
    pub visible: Vec<(String, String)>,
    pub denied: Vec<PathBuf>,
    pub is_fenced: bool,
    pub binding: Option<Binding>,
}

pub struct Inventory {
    capacity: Capacity,
    config: Rc<Config>,
    can_lend_gpus: bool,
    declared: Vec<peerq_gpu::Gpu>,
    /// Their device numbers.
    declared_devices: BTreeSet<u64>,
    /// Those found, and then those declared.
    pub present: Vec<peerq_gpu::Gpu>,
    pub snapshot: Option<Rc<Snapshot>>,
    /// The GPUs and device files that there were when running jobs were last fenced.
    fenced: (Vec<String>, Vec<PathBuf>),
    pub known: KnownGpus,
    pub usage: GpuUsageTracker,
}

impl Inventory {
    pub fn new(capacity: Capacity, config: Rc<Config>, node: &str, can_lend_gpus: bool, known: KnownGpus) -> Self {
        let declared = config.gpus.iter().enumerate().map(|(index, gpu)| {
            peerq_gpu::Gpu::declared(format!("declared-{node}-{index}"), &gpu.kind, gpu.mem_mib, gpu.devices.clone())
        });
        let declared: Vec<_> = declared.collect();
        let files = config.gpus.iter().flat_map(|gpu| &gpu.devices);
        Self {
            declared_devices: files.filter_map(|file| Some(file.metadata().ok()?.rdev())).collect(),
            capacity,
            config,
            can_lend_gpus,
            present: declared.clone(),
            declared,
            snapshot: None,
            fenced: Default::default(),
            known,
            usage: GpuUsageTracker::default(),
        }
    }

    /// Returns whether a GPU or a device file has come or gone. The driver makes some files on first use.
    pub fn update(&mut self, snapshot: Snapshot) -> bool {
        let found = snapshot.gpus.iter().filter(|gpu| !self.is_declared(gpu));
        self.present = found.chain(&self.declared).cloned().collect();
        self.snapshot = Some(snapshot.into());
        let uuids = self.present.iter().map(|gpu| gpu.uuid.clone()).collect();
        let now = (uuids, self.denied(&[]).into_iter().filter(|file| file.exists()).collect());
        mem::replace(&mut self.fenced, now) != self.fenced
    }

    /// Those of these GPUs that are present.
    pub fn gpus(&self, wanted: &[GpuId]) -> impl Iterator<Item = &peerq_gpu::Gpu> {
        self.present.iter().filter(|gpu| wanted.contains(&GpuId::of(&gpu.uuid)))
    }

    pub fn uuids(&self, granted: &[GpuId]) -> Vec<String> {
        self.gpus(granted).map(|gpu| gpu.uuid.clone()).collect()
    }

    pub fn grant(&self, allocation: &Allocation, is_fenced: bool) -> DeviceGrant {
        let uuids = self.uuids(&allocation.gpus);
        // Where a GPU has no file to deny, every job would be told of the same GPU 0.
        let hides_others = is_fenced && self.present.iter().all(|gpu| gpu.files().next().is_some());
        DeviceGrant {
            indices: (0..self.present.len()).filter(|&index| uuids.contains(&self.present[index].uuid)).collect(),
            visible: peerq_gpu::visible_devices(&self.present, &uuids, hides_others),
            denied: self.denied(&uuids),
            uuids,
            is_fenced,
            binding: self.capacity.binding(allocation),
        }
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

    pub fn hardware(&self, supervisor: &SupervisorStatus) -> Hardware {
        let place = |uuid: &String| self.present.iter().position(|gpu| gpu.uuid == *uuid).map(|place| place as u16);
        let present = self.present.iter().enumerate().map(|(index, gpu)| {
            let is_kept = self.config.keep.gpus.iter().any(|name| is_named(name, index, gpu));
            let transient =
                gpu.fault.as_ref().filter(|fault| !matches!(fault, Fault::Xid { .. })).map(Fault::to_string);
            let fault = self.known.xid(&gpu.uuid).or(transient).map(Trouble::Fault);
            let foreign = self.usage.foreign(GpuId::of(&gpu.uuid)).map(Trouble::Foreign);
            let trouble = is_kept.then_some(Trouble::KeptForOwner).or(fault).or(foreign);
            Gpu { links: gpu.nvlink_peers.iter().filter_map(place).collect(), trouble, ..describe(gpu) }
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
        problems.extend(self.config_problems());
        let gaps = supervisor.not_enforced.iter().map(|gap| gap.what.clone());
        let mut unenforced: Vec<String> = gaps.chain(self.capacity.unenforced.clone()).collect();
        if self.declared.iter().any(|gpu| gpu.own_files.is_empty()) {
            unenforced.push("Declared GPUs that list no devices are not fenced.".into());
        }
        if !self.declared.is_empty() {
            unenforced.push("Shares of declared GPUs are not policed: no driver reports their memory.".into());
        }
        let Capacity { cpus, mem_mib, tmp_mib, .. } = self.capacity;
        let machine = Machine {
            can_lend_gpus: self.can_lend_gpus,
            cpus,
            mem_mib,
            tmp_mib,
            gpus,
            unenforced,
            problems,
            capabilities: supervisor.capabilities.clone(),
            unknown: Default::default(),
        };
        Hardware { machine, cores: self.capacity.cores.clone() }
    }

    /// Where the config file disagrees with what was found.
    pub fn config_problems(&self) -> Vec<String> {
        let is_there = |name: &&String| self.present.iter().enumerate().any(|(index, gpu)| is_named(name, index, gpu));
        let absent = self.config.keep.gpus.iter().filter(|name| !is_there(name));
        let absent = absent.map(|name| format!("the config file keeps back GPU {name}, which is not there"));
        let doubled = self.snapshot.iter().flat_map(|snapshot| &snapshot.gpus).filter(|gpu| self.is_declared(gpu));
        let doubled = doubled.map(|peerq_gpu::Gpu { uuid, .. }| {
            format!("the config file declares {uuid}, which the driver finds, so its use and health are not monitored")
        });
        absent.chain(doubled).collect()
    }

    pub fn readings(&self) -> Vec<GpuReading> {
        let reading = |gpu: &peerq_gpu::Gpu| GpuReading {
            gpu: GpuId::of(&gpu.uuid),
            use_percent: gpu.reading.use_percent,
            used_mib: gpu.reading.memory_used_mib,
            unknown: Default::default(),
        };
        self.present.iter().filter(|gpu| gpu.vendor != Vendor::Declared).map(reading).collect()
    }
}

/// A card's UUID names all of its MIG instances.
fn is_named(name: &str, index: usize, gpu: &peerq_gpu::Gpu) -> bool {
    name.parse() == Ok(index) || gpu.mig_parent.iter().chain([&gpu.uuid]).any(|uuid| uuid.eq_ignore_ascii_case(name))
}

type Stamp = (WallTime, NodeId);

/// The GPUs that this node has had, kept across restarts, so that one that vanishes is named and a fatal error sticks.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KnownGpus(BTreeMap<String, KnownGpu>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct KnownGpu {
    gpu: Gpu,
    /// The UUID of the card that it is, or is part of.
    card: String,
    /// NVML tells of an XID once only.
    xid: Option<String>,
    /// An admin's last `undrain` of it.
    restored: Option<Stamp>,
}

impl KnownGpus {
    /// Returns the UUIDs of the GPUs that an admin has restored since the last call.
    pub fn update(
        &mut self,
        snapshot: &Snapshot,
        last_restore: Option<Instant>,
        restored: impl Fn(GpuId) -> Option<Stamp>,
    ) -> Vec<String> {
        let card = |gpu: &peerq_gpu::Gpu| gpu.mig_parent.clone().unwrap_or_else(|| gpu.uuid.clone());
        let cards: BTreeSet<String> = snapshot.gpus.iter().map(card).collect();
        let is_listed = |uuid: &String| snapshot.gpus.iter().any(|gpu| gpu.uuid == *uuid);
        // A card that is there in another MIG layout has lost nothing.
        self.0.retain(|uuid, known| is_listed(uuid) || !cards.contains(&known.card));
        // A round that began before a restore still carries the fault that it cleared.
        let is_fresh = last_restore.is_none_or(|restore| snapshot.began > restore);
        for found in &snapshot.gpus {
            let gpu = describe(found);
            let new = || KnownGpu { restored: restored(gpu.id()), gpu: gpu.clone(), card: card(found), xid: None };
            let known = self.0.entry(found.uuid.clone()).or_insert_with(new);
            known.gpu = gpu;
            if let Some(fault @ Fault::Xid { .. }) = found.fault.as_ref().filter(|_| is_fresh) {
                known.xid.get_or_insert(fault.to_string());
            }
        }
        let mut cleared = Vec::new();
        self.0.retain(|uuid, known| {
            let Some(stamp) = restored(known.gpu.id()).filter(|stamp| Some(*stamp) != known.restored) else {
                return true;
            };
            (known.restored, known.xid) = (Some(stamp), None);
            cleared.push(uuid.clone());
            is_listed(uuid)
        });
        cleared
    }

    fn xid(&self, uuid: &str) -> Option<String> {
        self.0.get(uuid)?.xid.clone()
    }

    fn missing(&self, found: &[peerq_gpu::Gpu]) -> impl Iterator<Item = Gpu> {
        let absent = self.0.values().filter(|known| found.iter().all(|gpu| gpu.uuid != known.gpu.uuid));
        absent.map(|known| Gpu { trouble: Some(Trouble::Missing), ..known.gpu.clone() })
    }
}

/// A GPU as the cluster is told of it, but for its links and its trouble.
fn describe(gpu: &peerq_gpu::Gpu) -> Gpu {
    // A declared GPU has only its type to show that it is a slice: `3g.20gb`.
    let is_profile = gpu.kind.split_once("g.").is_some_and(|(slices, _)| slices.parse::<u8>().is_ok());
    Gpu {
        uuid: gpu.uuid.clone(),
        kind: gpu.kind.clone(),
        model: gpu.model.clone(),
        mem_mib: gpu.memory_mib.unwrap_or(0),
        is_mig: gpu.mig_parent.is_some() || is_profile,
        numa: gpu.numa_node,
        ..Gpu::default()
    }
}
