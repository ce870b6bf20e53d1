//! The fields of a node that `sinfo` and `scontrol` both print.

use itertools::Itertools;
use peerq_api::{GpuState, GpuView, NodeState, NodeView, units::fold_hosts};
use peerq_model::{Array, Result, Span};

use super::{
    format::{host_order, size},
    tres::Tres,
};
use crate::client::Daemon;

pub struct Host {
    pub node: NodeView,
    gpus: Vec<GpuView>,
}

pub fn hosts(daemon: &Daemon) -> Result<Vec<Host>> {
    let mut gpus = daemon.gpus()?;
    gpus.retain(|gpu| !matches!(gpu.state, GpuState::Missing | GpuState::Kept));
    let host = |node: NodeView| Host { gpus: gpus.extract_if(.., |gpu| gpu.node == node.name).collect(), node };
    let mut hosts: Vec<Host> = daemon.nodes()?.into_iter().map(host).collect();
    hosts.sort_by_cached_key(|host| host_order(&host.node.name));
    Ok(hosts)
}

/// Clients take a type to be one word, and the commands that submit read `_` as `-`.
pub fn gpu_type(kind: &str) -> String {
    kind.replace('-', "_")
}

/// `gpu:TYPE:COUNT(IDX:0-1)` for each type, counting those that a job holds.
pub fn gres_used<'a>(gpus: impl Iterator<Item = &'a GpuView>) -> String {
    by_type(gpus, |gpus| {
        let held = gpus.iter().filter(|gpu| !gpu.holders.is_empty()).map(|gpu| gpu.index as u32);
        let held = Array::joining(held.map(|index| Span { first: index, last: index, step: 1 }).collect(), None);
        if held.count() == 0 { "0(IDX:N/A)".into() } else { format!("{}(IDX:{held})", held.count()) }
    })
}

/// `gpu:TYPE:COUNT` for each type.
pub fn gres<'a>(gpus: impl Iterator<Item = &'a GpuView>) -> String {
    by_type(gpus, |gpus| gpus.len().to_string())
}

fn by_type<'a>(gpus: impl Iterator<Item = &'a GpuView>, spell: impl Fn(Vec<&GpuView>) -> String) -> String {
    let gpus = gpus.collect_vec();
    let of_kind = |kind: &str| gpus.iter().copied().filter(|gpu| gpu.kind == kind).collect();
    gpus.iter().map(|gpu| &gpu.kind).unique().map(|it| format!("gpu:{}:{}", gpu_type(it), spell(of_kind(it)))).join(",")
}

/// What these nodes have together, as `scontrol` writes it for a partition.
pub fn total_tres(hosts: &[&Host]) -> Tres {
    let sum = |amount: fn(&Host) -> u64| hosts.iter().map(|host| amount(host)).fold(0, u64::saturating_add);
    Tres {
        cpus: sum(|host| host.node.cpus.into()),
        mem_mib: Some(sum(|host| host.node.mem_mib)),
        nodes: hosts.len() as u64,
        gpus: sum(|host| host.gpus.len() as u64),
    }
}

pub fn names(hosts: &[&Host]) -> String {
    fold_hosts(&hosts.iter().map(|host| &host.node.name).collect_vec())
}

impl Host {
    /// Slurm's long and short names for it.
    pub fn state(&self) -> (&'static str, &'static str) {
        let node = &self.node;
        match node.state {
            NodeState::Up if node.used_cpus == 0 => ("idle", "idle"),
            NodeState::Up if node.free_cpus == 0 => ("allocated", "alloc"),
            NodeState::Up => ("mixed", "mix"),
            NodeState::Down => ("down*", "down*"),
            NodeState::Starting => ("unknown", "unk"),
            _ if node.jobs > 0 => ("draining", "drng"),
            _ => ("drained", "drain"),
        }
    }

    /// Allocated, idle, other and total.
    pub fn cpus(&self) -> [u32; 4] {
        let NodeView { cpus, free_cpus, used_cpus, .. } = self.node;
        [used_cpus, free_cpus, cpus.saturating_sub(used_cpus + free_cpus), cpus]
    }

    /// Its base state, and the flags that go with it.
    pub fn flags(&self) -> Vec<String> {
        let flags = match self.state().0 {
            "drained" => "idle+drain",
            "draining" if self.node.used_cpus >= self.node.cpus => "allocated+drain",
            "draining" => "mixed+drain",
            "down*" => "down+not_responding",
            state => state,
        };
        flags.split('+').map(str::to_uppercase).collect()
    }

    /// Whether it counts as allocated, idle or other, and then 1 for the total.
    pub fn counts(&self) -> [u32; 4] {
        match self.state().1 {
            "mix" | "alloc" | "drng" => [1, 0, 0, 1],
            "idle" => [0, 1, 0, 1],
            _ => [0, 0, 1, 1],
        }
    }

    /// What it has, and what jobs hold of that.
    pub fn tres(&self) -> [String; 2] {
        let text = |cpus: u32, mib: u64, gpus: usize| match (cpus, gpus) {
            (0, 0) => String::new(),
            (_, 0) => format!("cpu={cpus},mem={}", size(mib)),
            _ => format!("cpu={cpus},mem={},gres/gpu={gpus}", size(mib)),
        };
        let (node, held) = (&self.node, self.gpus.iter().filter(|gpu| !gpu.holders.is_empty()).count());
        [text(node.cpus, node.mem_mib, self.gpus.len()), text(node.used_cpus, node.used_mem_mib, held)]
    }

    pub fn address(&self) -> String {
        self.node.addresses.first().and_then(|it| it.rsplit_once(':')).map_or("", |it| it.0).into()
    }

    /// What no job has reserved.
    pub fn free_mem_mib(&self) -> u64 {
        self.node.mem_mib.saturating_sub(self.node.used_mem_mib)
    }

    pub fn gres(&self) -> String {
        gres(self.gpus.iter())
    }

    pub fn gres_used(&self) -> String {
        if self.gpus.is_empty() { "gpu:0".into() } else { gres_used(self.gpus.iter()) }
    }

    pub fn features(&self) -> String {
        self.node.features.join(",")
    }
}
