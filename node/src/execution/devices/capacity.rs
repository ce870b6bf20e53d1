//! The cores, memory and scratch that a node offers.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use peerq_gpu::{Sources, Topology};
use peerq_model::{
    Allocation, Core, Error,
    text::{counted, size_text},
};
use peerq_supervisor::protocol::Binding;

use crate::config::{Config, Options};

pub struct Capacity {
    pub cpus: u32,
    pub mem_mib: u64,
    pub tmp_mib: u64,
    /// Empty where the node offers more than it has.
    pub cores: Vec<Core>,
    /// What that costs, for `status`.
    pub unenforced: Vec<String>,
    topology: Topology,
}

impl Capacity {
    pub fn find(options: &Options, config: &Config) -> Result<Self> {
        let topology = peerq_gpu::topology(&Sources::from_env())?;
        let all = topology.nodes.iter().flat_map(|numa| numa.cores.iter().map(|&id| Core { id, numa: numa.id }));
        let mut cores: Vec<Core> = all.collect();
        let (has_cpus, has_mib) = (cores.len() as u32, topology.memory_mib);
        let (cpus, mem_mib) = (options.cpus.unwrap_or(has_cpus), options.mem_mib.unwrap_or(has_mib));
        let keep = &config.keep;
        if keep.cpus >= cpus || keep.mem_mib >= mem_mib {
            let has = format!("{} and {}", counted(cpus, "core"), size_text(mem_mib));
            let error = Error::invalid(format!("[keep] leaves nothing for jobs: this node has {has}"));
            bail!(error.remedy("keep less, or `peerq drain` to run no jobs here"));
        }
        let mut unenforced = Vec::new();
        if cpus > has_cpus {
            unenforced.push(format!("Jobs are not bound to cores: the node offers {cpus} and has {has_cpus}."));
            cores.clear();
        } else {
            cores.drain(..keep.cpus as usize);
        }
        if mem_mib > has_mib {
            let (offered, has) = (size_text(mem_mib), size_text(has_mib));
            unenforced.push(format!("Jobs may together run out of memory: the node offers {offered} and has {has}."));
        }
        let free_scratch =
            nix::sys::statvfs::statvfs(&config.scratch).map(|it| (it.blocks_available() * it.fragment_size()) >> 20);
        let tmp_mib = config.scratch_mib.or(free_scratch.ok()).unwrap_or(0);
        Ok(Self { cpus: cpus - keep.cpus, mem_mib: mem_mib - keep.mem_mib, tmp_mib, cores, unenforced, topology })
    }

    /// Memory is tied to the cores' NUMA nodes only within the cores' share of those, so that tying it never kills a
    /// job that is within its limit.
    pub fn binding(&self, allocation: &Allocation) -> Option<Binding> {
        let cores: BTreeSet<u32> = allocation.cores.iter().copied().collect();
        let (mut memory_nodes, mut share_mib) = (Vec::new(), 0);
        for numa in &self.topology.nodes {
            let held = numa.cores.iter().filter(|core| cores.contains(core)).count() as u64;
            memory_nodes.extend((held > 0).then_some(numa.id));
            share_mib += numa.memory_mib.unwrap_or(0) * held / numa.cores.len().max(1) as u64;
        }
        if allocation.mem_mib > share_mib || memory_nodes.len() == self.topology.nodes.len() {
            memory_nodes.clear();
        }
        (!cores.is_empty()).then(|| Binding { cores: cores.into_iter().collect(), memory_nodes })
    }
}
