//! AMD GPUs, through sysfs.
//!
//! The compute driver, kfd, decides what is a GPU: an adapter that it does not list cannot run a job. Its topology
//! is plain kernel memory, while amdgpu's own files ask the hardware and can hang, so those are read in a [`Worker`].

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Instant};

use crate::files::{self, MIB};
use crate::{Fault, Gpu, PciAddress, Process, Snapshot, Sources, Utilization, Vendor};
use crate::{kind, snapshot::percent, worker::Worker};

/// Only some server boards have a product name. These PCI device ids, as libdrm's `amdgpu.ids` gives them, name the
/// common ones that may lack it.
const MODELS: [(u32, &str); 9] = [
    (0x738c, "AMD Instinct MI100"),
    (0x7408, "AMD Instinct MI250X"),
    // Some MI250X boards have this id too.
    (0x740c, "AMD Instinct MI250"),
    (0x740f, "AMD Instinct MI210"),
    (0x74a0, "AMD Instinct MI300A"),
    (0x74a1, "AMD Instinct MI300X"),
    (0x74a2, "AMD Instinct MI308X"),
    (0x74a5, "AMD Instinct MI325X"),
    (0x74b5, "AMD Instinct MI300X VF"),
];

pub struct Amd {
    sources: Arc<Sources>,
    /// By kfd node, which is the order that ROCm numbers GPUs in.
    states: BTreeMap<u32, GpuState>,
}

#[derive(Default)]
struct GpuState {
    gpu_id: u32,
    worker: Worker<Option<Gpu>>,
    /// Kept because amdgpu's files cannot be read during a reset, and a GPU's identity must not change with that.
    known: Option<Gpu>,
}

impl Amd {
    pub fn new(sources: Arc<Sources>) -> Self {
        Self { sources, states: BTreeMap::new() }
    }

    /// Starts reading every GPU that kfd lists now.
    pub fn start(&mut self) {
        let nodes = self.sources.sys.join("class/kfd/kfd/topology/nodes");
        let mut listed = BTreeMap::new();
        for node in files::numbered(&nodes, "").unwrap_or_default() {
            // A CPU has id 0, and a GPU that our own cgroup is denied has no readable id.
            if let Some(gpu_id @ 1..) = files::number::<u32>(nodes.join(format!("{node}/gpu_id"))) {
                listed.insert(node, gpu_id);
            }
        }
        self.states.retain(|node, state| listed.contains_key(node) || state.worker.is_busy());
        for (&node, &gpu_id) in &listed {
            let state = self.states.entry(node).or_default();
            if state.gpu_id != gpu_id {
                (state.gpu_id, state.known) = (gpu_id, None);
            }
            let (sources, known, folder) = (self.sources.clone(), state.known.clone(), nodes.join(node.to_string()));
            state.worker.start(move || {
                let node = Node::read(&sources, folder)?;
                let gpu = known.filter(|gpu| gpu.pci == Some(node.pci)).unwrap_or_else(|| node.identify(&sources));
                Some(Gpu { reading: node.reading(&sources, gpu_id), ..gpu })
            });
        }
        // A GPU that is no longer listed is kept while its thread is stuck, so that no second thread is started for it.
        self.states.iter_mut().filter(|(node, _)| !listed.contains_key(node)).for_each(|(_, state)| state.gpu_id = 0);
    }

    /// Adds what the reads found.
    pub fn finish(&mut self, deadline: Instant, snapshot: &mut Snapshot) {
        for (number, (node, state)) in (0..).zip(self.states.iter_mut().filter(|(_, state)| state.gpu_id != 0)) {
            let fault = match state.worker.wait(deadline) {
                Some(Some(gpu)) => {
                    state.known = Some(gpu);
                    None
                }
                Some(None) => Some(Fault::Unreadable { cause: "kfd does not give its address or render node".into() }),
                None => Some(Fault::Unresponsive),
            };
            if let Some(fault) = &fault {
                snapshot.problems.push(format!("the AMD GPU at kfd node {node} is not used: {fault}"));
            }
            let Some(mut gpu) = state.known.clone() else { continue };
            if fault.is_some() {
                gpu.reading = Utilization::default();
            }
            // The partitions of one board can share its id.
            if snapshot.gpus.iter().any(|other| other.uuid == gpu.uuid) {
                gpu.uuid = format!("{}-{node}", gpu.uuid);
            }
            snapshot.gpus.push(Gpu { number: Some(number), fault, ..gpu });
        }
    }
}

/// A GPU in kfd's topology.
struct Node {
    folder: PathBuf,
    properties: String,
    pci: PciAddress,
    render_minor: u32,
    /// amdgpu's folder for the same GPU.
    device: PathBuf,
}

impl Node {
    fn read(sources: &Sources, folder: PathBuf) -> Option<Self> {
        let properties = files::text(folder.join("properties"))?;
        let [bus, slot] = files::field::<u16>(&properties, "location_id")?.to_be_bytes();
        let domain = files::field(&properties, "domain").unwrap_or(0);
        let pci = PciAddress { domain, bus, device: slot >> 3, function: slot & 7 };
        let render_minor = files::field(&properties, "drm_render_minor")?;
        let device = sources.sys.join(format!("class/drm/renderD{render_minor}/device"));
        Some(Self { folder, properties, pci, render_minor, device })
    }

    fn identify(&self, sources: &Sources) -> Gpu {
        // kfd gives in decimal the id that amdgpu gives in hex. Many desktop cards have none.
        let unique_id = files::field::<u64>(&self.properties, "unique_id")
            .filter(|id| *id != 0)
            .or_else(|| u64::from_str_radix(&files::text(self.device.join("unique_id"))?, 16).ok())
            .filter(|id| *id != 0);
        let uuid = unique_id.map_or_else(|| format!("AMD-{}", self.pci), |id| format!("GPU-{id:016x}"));
        // kfd's figure comes first because it is a partition's own share, where amdgpu's is the whole board's.
        let memory_mib = files::text(self.folder.join("mem_banks/0/properties"))
            .and_then(|bank| files::field::<u64>(&bank, "size_in_bytes"))
            .or_else(|| files::number(self.device.join("mem_info_vram_total")))
            .map(|bytes| bytes / MIB);
        let model = self.model();
        let kind = kind::of_model(&model, memory_mib);
        let cards = files::numbered(self.device.join("drm"), "card").unwrap_or_default();
        let mut own_files = vec![sources.dev.join(format!("dri/renderD{}", self.render_minor))];
        own_files.extend(cards.iter().map(|card| sources.dev.join(format!("dri/card{card}"))));
        let numa_node = files::number(self.device.join("numa_node"))
            .or_else(|| PciAddress { function: 0, ..self.pci }.numa_node(sources));
        let (vendor, pci) = (Vendor::Amd, Some(self.pci));
        Gpu { uuid, vendor, model, kind, memory_mib, pci, numa_node, own_files, ..Gpu::default() }
    }

    /// Falls back on the architecture, such as `gfx1100`, which is how ROCm's users tell cards apart.
    fn model(&self) -> String {
        if let Some(name) = files::text(self.device.join("product_name")).filter(|name| !name.is_empty()) {
            return files::printable(&name);
        }
        let device_id = files::field(&self.properties, "device_id");
        if let Some((_, name)) = MODELS.iter().find(|(id, _)| Some(*id) == device_id) {
            return (*name).to_owned();
        }
        match files::field::<u32>(&self.properties, "gfx_target_version") {
            Some(target @ 1..) => format!("AMD gfx{}{:x}{:x}", target / 10_000, target / 100 % 100, target % 100),
            _ => "AMD GPU".to_owned(),
        }
    }

    fn reading(&self, sources: &Sources, gpu_id: u32) -> Utilization {
        Utilization {
            use_percent: files::number(self.device.join("gpu_busy_percent")).and_then(percent),
            memory_used_mib: files::number::<u64>(self.device.join("mem_info_vram_used")).map(|bytes| bytes / MIB),
            processes: processes(sources, gpu_id),
        }
    }
}

/// A ROCm process has a `vram_` file for every GPU that it can see, so only memory or a queue shows real use.
fn processes(sources: &Sources, gpu_id: u32) -> Option<Vec<Process>> {
    let all = sources.sys.join("class/kfd/kfd/proc");
    let on_this_gpu = |pid: u32| {
        let folder = all.join(pid.to_string());
        let bytes = files::number::<u64>(folder.join(format!("vram_{gpu_id}")));
        let has_queue = || {
            let queues = files::numbered(folder.join("queues"), "").unwrap_or_default();
            queues.iter().any(|queue| files::number(folder.join(format!("queues/{queue}/gpuid"))) == Some(gpu_id))
        };
        (bytes > Some(0) || has_queue()).then(|| Process::look_up(sources, pid, bytes.map(|bytes| bytes / MIB), true))
    };
    Some(files::numbered(&all, "")?.into_iter().filter_map(on_this_gpu).collect())
}
