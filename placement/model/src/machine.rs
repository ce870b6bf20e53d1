//! What a node has, which changes rarely.

use std::collections::BTreeSet;

use peerq_gossip::codec::Unknown;
use serde::{Deserialize, Serialize};

use crate::{GpuId, Needs};

/// What a node offers to jobs, after what it keeps back for its owner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    pub cpus: u32,
    pub mem_mib: u64,
    pub tmp_mib: u64,
    pub gpus: Vec<Gpu>,
    /// Whether it has the tool that moves a suspended job off its GPUs.
    pub can_lend_gpus: bool,
    /// The limits that this node cannot enforce, each as a sentence.
    pub unenforced: Vec<String>,
    /// What is wrong with it, beyond any one GPU.
    pub problems: Vec<String>,
    /// Those of [`crate::CAPABILITIES`] that both its daemon and its supervisor have.
    pub capabilities: BTreeSet<String>,
    pub unknown: Unknown,
}

/// A whole GPU, or one MIG instance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    /// Its type, such as `a100-80gb` or `3g.20gb`.
    pub kind: String,
    pub model: String,
    pub mem_mib: u64,
    pub is_mig: bool,
    pub numa: Option<u32>,
    /// Its NVLink peers, by their places in [`Machine::gpus`].
    pub links: Vec<u16>,
    pub trouble: Option<Trouble>,
    pub unknown: Unknown,
}

/// Why a GPU takes no new job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trouble {
    Fault(String),
    /// It was here, and is no longer found.
    Missing,
    /// A process outside any job holds it.
    Foreign(String),
    Drained(String),
    KeptForOwner,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Core {
    pub id: u32,
    pub numa: u32,
}

/// What a runner knows of its own machine.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Hardware {
    pub machine: Machine,
    /// The cores that jobs are bound to. Empty where the node offers more than it has.
    pub cores: Vec<Core>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuReading {
    pub gpu: GpuId,
    pub use_percent: Option<u8>,
    pub used_mib: Option<u64>,
    pub unknown: Unknown,
}

/// The resources that one attempt holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allocation {
    pub cpus: u32,
    /// Empty if it is not bound to cores.
    pub cores: Vec<u32>,
    pub mem_mib: u64,
    pub tmp_mib: u64,
    pub gpus: Vec<GpuId>,
    pub share_mib: Option<u64>,
}

impl Machine {
    /// The first thing that a job needs and that this node's release cannot do.
    pub fn lacks<'a>(&self, needs: &'a Needs) -> Option<&'a str> {
        needs.capabilities.iter().find(|name| !self.capabilities.contains(*name)).map(String::as_str)
    }
}

impl Gpu {
    pub fn id(&self) -> GpuId {
        GpuId::of(&self.uuid)
    }

    pub fn is_offered(&self) -> bool {
        self.trouble != Some(Trouble::KeptForOwner)
    }
}

/// Whether `typed` is a run of whole words of the GPU's type or model, in any case and with any separators. So
/// `A100` and `a100_80gb` match `a100-80gb`, and `a10` does not.
pub fn kind_matches(typed: &str, gpu: &Gpu) -> bool {
    let wanted = words(typed).concat();
    let has_run = |name: &str| {
        let words = words(name);
        (0..words.len()).any(|first| (first..words.len()).any(|last| words[first..=last].concat() == wanted))
    };
    // A MIG instance bears its parent's model, and is not what someone who names that model wants.
    has_run(&gpu.kind) || (!gpu.is_mig && has_run(&gpu.model))
}

fn words(name: &str) -> Vec<String> {
    name.split(['-', '_', ' ']).filter(|word| !word.is_empty()).map(str::to_lowercase).collect()
}
