//! What one sampling round found.

use std::{path::PathBuf, time::Instant};

use peerq_model::text::counted;

use crate::{PciAddress, Process};

/// The machine's GPUs as of one sampling round.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    /// Every reading was taken after this moment.
    pub began: Instant,
    /// The state of NVIDIA's driver. It says nothing about AMD GPUs.
    pub driver: Driver,
    /// One entry per schedulable unit, in PCI order.
    pub gpus: Vec<Gpu>,
    /// Whatever else an admin should hear, in plain words. The text stays the same while its cause lasts.
    pub problems: Vec<String>,
    /// Device files of NVIDIA GPUs that are missing from `gpus`, such as one in MIG mode with no instances. Deny
    /// these to every job as well as [`denied_files`](crate::denied_files), or they would shift its numbering.
    pub unlisted_files: Vec<PathBuf>,
}

/// The state of NVIDIA's driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Driver {
    /// No driver is loaded. That is a fault only if the PCI bus holds an NVIDIA GPU all the same.
    Absent { nvidia_hardware: bool },
    /// The driver answers.
    Loaded { version: String },
    /// The driver is there, but hangs or returns errors.
    Failing { cause: String, remedy: String },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Vendor {
    Nvidia,
    Amd,
    /// Named in a config file, not found by a driver.
    #[default]
    Declared,
}

/// One schedulable unit: a whole GPU or a MIG instance.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Gpu {
    pub uuid: String,
    pub vendor: Vendor,
    /// The name as the driver gives it.
    pub model: String,
    /// The type as people write it: `a100-80gb`, `rtx-4090`, `mi250x`, or a MIG profile such as `3g.20gb`.
    pub kind: String,
    /// `None` if the driver has never said, as for a GPU that shares the machine's memory.
    pub memory_mib: Option<u64>,
    /// For a MIG instance, the UUID of the GPU that it is part of.
    pub mig_parent: Option<String>,
    pub pci: Option<PciAddress>,
    /// What CUDA or ROCm calls this GPU when none is hidden. `None` for MIG instances and declared GPUs, and while
    /// a lost or unidentified GPU makes the numbering uncertain.
    pub number: Option<u32>,
    pub numa_node: Option<u32>,
    /// UUIDs of the GPUs that NVLink reaches, directly or through a switch, in PCI order.
    pub nvlink_peers: Vec<String>,
    /// Device files that belong to this unit alone. The driver makes some on first use, so they may not exist yet.
    pub own_files: Vec<PathBuf>,
    /// Device files that it shares with other instances on the same GPU. Files that every GPU needs, such as
    /// `nvidiactl` and `kfd`, are in neither list.
    pub shared_files: Vec<PathBuf>,
    /// Why it should get no new job.
    pub fault: Option<Fault>,
    pub reading: Utilization,
}

impl Gpu {
    /// A GPU that a config file declares. It never has readings or faults.
    pub fn declared(uuid: impl Into<String>, kind: impl Into<String>, memory_mib: u64, files: Vec<PathBuf>) -> Self {
        let model = kind.into();
        let kind = model.to_lowercase();
        Self { uuid: uuid.into(), model, kind, memory_mib: Some(memory_mib), own_files: files, ..Self::default() }
    }

    /// Every device file of its own or shared with siblings.
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.own_files.iter().chain(&self.shared_files)
    }
}

/// A GPU's live use. `None` means that the driver did not say.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Utilization {
    /// NVML does not measure this for MIG instances.
    pub use_percent: Option<u8>,
    pub memory_used_mib: Option<u64>,
    /// Each process once, by rising pid.
    pub processes: Option<Vec<Process>>,
}

/// Why a GPU is out of service. `Display` gives the cause in plain words.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The first fatal XID. It stays until [`Monitor::clear_fault`](crate::Monitor::clear_fault).
    #[error("XID {number}: {meaning}")]
    Xid { number: u64, meaning: &'static str },
    /// Uncorrectable errors beyond those accepted. It stays until cleared, or until a reset zeroes the counter.
    #[error("{}", counted(*errors, "uncorrectable ECC error"))]
    Ecc { errors: u64 },
    /// It stays while NVML calls the GPU lost.
    #[error("it has fallen off the bus")]
    OffTheBus,
    /// A call about this GPU has not returned. It ends when the GPU answers in time.
    #[error("it does not answer the driver")]
    Unresponsive,
    /// The driver cannot describe this GPU. It ends when the driver can.
    #[error("the driver cannot read it: {cause}")]
    Unreadable { cause: String },
}

/// Drops a value that is no percentage, such as a driver's marker for "not available".
pub(crate) fn percent(value: u32) -> Option<u8> {
    u8::try_from(value).ok().filter(|value| *value <= 100)
}
