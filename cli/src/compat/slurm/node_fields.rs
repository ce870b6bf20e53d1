//! The fields of a node that `sinfo` and `scontrol` both print.

use itertools::Itertools;
use peerq_api::{GpuState, GpuView, NodeState, NodeView};
use peerq_model::{Array, Result, Span};

use super::format::or_null;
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

/// Puts `n2` before `n10`.
pub fn host_order(name: &str) -> (String, usize, String) {
    (name.trim_end_matches(|letter: char| letter.is_ascii_digit()).into(), name.len(), name.into())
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

    pub fn gpu_counts(&self) -> (usize, usize) {
        (self.gpus.len(), self.gpus.iter().filter(|gpu| !gpu.holders.is_empty()).count())
    }

    fn kinds(&self, spell: impl Fn(Vec<&GpuView>) -> String) -> String {
        let of_kind = |kind: &str| self.gpus.iter().filter(|gpu| gpu.kind == kind).collect();
        self.gpus.iter().map(|gpu| &gpu.kind).unique().map(|it| format!("gpu:{it}:{}", spell(of_kind(it)))).join(",")
    }

    pub fn gres(&self) -> String {
        or_null(Some(self.kinds(|gpus| gpus.len().to_string())))
    }

    pub fn gres_used(&self) -> String {
        let used = self.kinds(|gpus| {
            let held = gpus.iter().filter(|gpu| !gpu.holders.is_empty()).map(|gpu| gpu.index as u32);
            let held = Array::joining(held.map(|index| Span { first: index, last: index, step: 1 }).collect(), None);
            if held.count() == 0 { "0(IDX:N/A)".into() } else { format!("{}(IDX:{held})", held.count()) }
        });
        if used.is_empty() { "gpu:0".into() } else { used }
    }

    pub fn features(&self) -> String {
        or_null(Some(self.node.features.join(",")))
    }
}
