//! Reads one card and its units. Any call in here may hang.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::caps::Caps;
use super::health::Xid;
use super::links::Links;
use super::raw::{self, Events, is_missing};
use crate::files::{self, MIB};
use crate::{Gpu, PciAddress, Process, Sources, Vendor, kind, snapshot::percent};

/// Real cards hold seven instances at most, so a count above this is garbage.
const MAX_INSTANCES: u32 = 64;
/// Links take dozens of calls to read, and change only while the fabric starts or fails.
const LINKS_PERIOD: Duration = Duration::from_secs(30);

pub struct Card {
    pub uuid: String,
    pub pci: PciAddress,
    pub mig: bool,
    pub links: Links,
    /// The uncorrectable errors of a card in MIG mode. A whole card's are on its unit.
    pub ecc_errors: Option<u64>,
    pub units: Vec<Unit>,
    pub problems: Vec<String>,
}

pub struct Unit {
    pub gpu: Gpu,
    pub instance: Option<Instance>,
    pub ecc_errors: Option<u64>,
}

/// A MIG device: a compute instance, within the GPU instance that owns its memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instance {
    pub gpu: u32,
    pub compute: u32,
}

/// What never changes while NVML stays open.
#[derive(Clone)]
struct Identity {
    uuid: String,
    model: String,
    pci: PciAddress,
    minor: u32,
    numa_node: Option<u32>,
}

/// Reads the card at one index, round after round.
pub struct Reader {
    nvml: Arc<Nvml>,
    sources: Arc<Sources>,
    index: u32,
    identity: Option<Identity>,
    events: Option<Events>,
    links: Option<(Instant, Links)>,
    caps: Caps,
    /// Each unit's size as last read, so that one failed call does not change the inventory.
    sizes_mib: BTreeMap<String, u64>,
}

/// Collects the failures that cost a reading but leave the card usable.
#[derive(Default)]
struct Problems(Vec<String>);

impl Problems {
    fn tolerate<T>(&mut self, what: &str, result: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
        match result {
            Ok(value) => return Ok(Some(value)),
            Err(error @ (NvmlError::GpuLost | NvmlError::ResetRequired)) => return Err(error),
            Err(error) if is_unsupported(&error) => {}
            Err(error) => self.add(format!("cannot read its {what}: {error}")),
        }
        Ok(None)
    }

    fn add(&mut self, problem: String) {
        if !self.0.contains(&problem) {
            self.0.push(problem);
        }
    }
}

fn is_unsupported(error: &NvmlError) -> bool {
    matches!(error, NvmlError::NotSupported | NvmlError::VgpuEccNotSupported) || is_missing(error)
}

impl Reader {
    pub fn new(nvml: Arc<Nvml>, sources: Arc<Sources>, index: u32) -> Self {
        let (caps, sizes_mib) = Default::default();
        Self { nvml, sources, index, identity: None, events: None, links: None, caps, sizes_mib }
    }

    pub fn sample(&mut self, xids: &Sender<Xid>) -> Result<Card, NvmlError> {
        // A second try keeps an instance that is destroyed between two calls from faulting its siblings.
        self.read(xids).or_else(|_| self.read(xids))
    }

    fn read(&mut self, xids: &Sender<Xid>) -> Result<Card, NvmlError> {
        let mut problems = Problems::default();
        // Events come first, because a card that has just died answers nothing else.
        if let Some(Err(error)) = self.events.as_ref().map(Events::drain) {
            self.events = None;
            problems.tolerate::<()>("XID events", Err(error))?;
        }
        let nvml = self.nvml.clone();
        let device = nvml.device_by_index(self.index)?;
        let identity = self.identity.clone().map_or_else(|| self.identify(&device), Ok)?;
        self.identity = Some(identity.clone());
        if self.events.is_none() {
            let events = Events::watch(nvml.clone(), &device, &identity.uuid, xids.clone());
            self.events = problems.tolerate("XID events", events)?;
        }
        if self.links.as_ref().is_none_or(|(read, _)| read.elapsed() > LINKS_PERIOD) {
            self.links = Some((Instant::now(), Links::read(&device, &self.sources)));
        }
        let mig = match device.mig_mode() {
            Err(error) if is_unsupported(&error) => false,
            mode => mode?.current == 1,
        };
        let (units, ecc_errors) = if mig {
            (self.instances(&device, &identity, &mut problems)?, ecc_errors(&device, &mut problems)?)
        } else {
            (vec![self.whole(&device, &identity, &mut problems)?], None)
        };
        self.sizes_mib = units.iter().filter_map(|unit| Some((unit.gpu.uuid.clone(), unit.gpu.memory_mib?))).collect();
        let links = self.links.as_ref().map(|(_, links)| links.clone()).unwrap_or_default();
        Ok(Card { uuid: identity.uuid, pci: identity.pci, mig, links, ecc_errors, units, problems: problems.0 })
    }

    fn identify(&self, device: &Device) -> Result<Identity, NvmlError> {
        let pci = PciAddress::parse(&device.pci_info()?.bus_id).ok_or(NvmlError::GetPciInfoFailed)?;
        Ok(Identity {
            uuid: files::printable(&device.uuid()?),
            model: files::printable(&device.name()?),
            pci,
            minor: device.minor_number()?,
            numa_node: pci.numa_node(&self.sources),
        })
    }

    fn whole(&self, device: &Device, card: &Identity, problems: &mut Problems) -> Result<Unit, NvmlError> {
        let mut unit = self.unit(device, card, card.uuid.clone(), problems)?;
        let gpu = &mut unit.gpu;
        gpu.kind = kind::of_model(&card.model, gpu.memory_mib);
        gpu.own_files.push(self.sources.dev.join(format!("nvidia{}", card.minor)));
        gpu.reading.use_percent =
            problems.tolerate("use", device.utilization_rates())?.and_then(|rates| percent(rates.gpu));
        Ok(unit)
    }

    fn instances(&mut self, parent: &Device, card: &Identity, problems: &mut Problems) -> Result<Vec<Unit>, NvmlError> {
        let mut devices = BTreeMap::new();
        // The count is of places for an instance, and any of them may be empty.
        for place in 0..parent.mig_device_count()?.min(MAX_INSTANCES) {
            match parent.mig_device_by_index(place) {
                Ok(device) => drop(devices.insert(raw::instance(&device)?, device)),
                Err(NvmlError::NotFound) => {}
                Err(error) => return Err(error),
            }
        }
        if devices.is_empty() {
            problems.add(
                "MIG mode is on but there are no instances; create some with nvidia-smi mig, or turn it off".into(),
            );
        }

        let mut units = Vec::new();
        for (&instance, device) in &devices {
            let mut unit = self.unit(device, card, files::printable(&device.uuid()?), problems)?;
            unit.instance = Some(instance);
            let gpu = &mut unit.gpu;
            gpu.mig_parent = Some(card.uuid.clone());
            if let Ok(name) = device.name() {
                gpu.model = files::printable(&name);
            }
            gpu.kind = kind::mig_profile(&gpu.model).map_or_else(|| profile_from_sizes(device), Ok)?;
            gpu.shared_files.push(self.sources.dev.join(format!("nvidia{}", card.minor)));
            match self.caps.files(&self.sources, card.minor, instance) {
                Some([gpu_instance, compute_instance]) => {
                    let split = devices.keys().any(|other| other.gpu == instance.gpu && *other != instance);
                    if split { &mut gpu.shared_files } else { &mut gpu.own_files }.push(gpu_instance);
                    gpu.own_files.push(compute_instance);
                }
                None => problems.add(format!("mig-minors does not list {}, so it cannot be fenced", gpu.uuid)),
            }
            units.push(unit);
        }
        Ok(units)
    }

    /// The part that is the same for a whole card and an instance.
    fn unit(&self, device: &Device, card: &Identity, uuid: String, problems: &mut Problems) -> Result<Unit, NvmlError> {
        let mut gpu = Gpu { uuid, vendor: Vendor::Nvidia, model: card.model.clone(), ..Gpu::default() };
        (gpu.pci, gpu.numa_node) = (Some(card.pci), card.numa_node);
        let memory = problems.tolerate("memory", raw::memory(device))?;
        gpu.memory_mib = memory.map(|(total, _)| total / MIB).or(self.sizes_mib.get(&gpu.uuid).copied());
        gpu.reading.memory_used_mib = memory.filter(|(total, used)| used <= total).map(|(_, used)| used / MIB);
        gpu.reading.processes = self.processes(device, problems)?;
        Ok(Unit { gpu, instance: None, ecc_errors: ecc_errors(device, problems)? })
    }

    fn processes(&self, device: &Device, problems: &mut Problems) -> Result<Option<Vec<Process>>, NvmlError> {
        let compute = raw::or_older(device.running_compute_processes(), || device.running_compute_processes_v2());
        let Some(compute) = problems.tolerate("processes", compute)? else { return Ok(None) };
        // Those that only draw hold nothing, so the list still serves without them.
        let graphics = raw::or_older(device.running_graphics_processes(), || device.running_graphics_processes_v2());
        let graphics = problems.tolerate("graphics processes", graphics)?.unwrap_or_default();

        let mut processes = BTreeMap::new();
        for (found, computes) in compute.iter().map(|p| (p, true)).chain(graphics.iter().map(|p| (p, false))) {
            let memory_mib = match found.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some(bytes / MIB),
                UsedGpuMemory::Unavailable => None,
            };
            processes
                .entry(found.pid)
                .or_insert_with(|| Process::look_up(&self.sources, found.pid, memory_mib, computes));
        }
        Ok(Some(processes.into_values().collect()))
    }
}

/// Counts since the driver loaded. The lifetime count would drain a card for errors that a reset has repaired.
fn ecc_errors(device: &Device, problems: &mut Problems) -> Result<Option<u64>, NvmlError> {
    problems.tolerate("ECC counter", device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile))
}

/// Older drivers leave the profile out of an instance's name.
fn profile_from_sizes(device: &Device) -> Result<String, NvmlError> {
    let sizes = device.attributes()?;
    let (slices, compute_slices) = (sizes.gpu_instance_slice_count, sizes.compute_instance_slice_count);
    let profile = format!("{slices}g.{}gb", sizes.memory_size_mb.div_ceil(1024));
    Ok(if compute_slices == slices { profile } else { format!("{compute_slices}c.{profile}") })
}
