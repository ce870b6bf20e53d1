//! The GPUs that this node has had, kept across restarts, so that one that vanishes is named and a fatal error sticks.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use peerq_gossip::{NodeId, WallTime};
use peerq_gpu::{Fault, Snapshot};
use peerq_model::{Gpu, GpuId, Trouble};
use serde::{Deserialize, Serialize};

pub const NOTE: &str = "gpus";

type Stamp = (WallTime, NodeId);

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

    pub fn xid(&self, uuid: &str) -> Option<String> {
        self.0.get(uuid)?.xid.clone()
    }

    pub fn missing(&self, found: &[peerq_gpu::Gpu]) -> impl Iterator<Item = Gpu> {
        let absent = self.0.values().filter(|known| found.iter().all(|gpu| gpu.uuid != known.gpu.uuid));
        absent.map(|known| Gpu { trouble: Some(Trouble::Missing), ..known.gpu.clone() })
    }
}

/// A GPU as the cluster is told of it, but for its links and its trouble.
pub fn describe(gpu: &peerq_gpu::Gpu) -> Gpu {
    // A declared GPU has only its type to show that it is a slice: `3g.20gb`.
    let is_profile = gpu.kind.split_once("g.").is_some_and(|(slices, _)| slices.parse::<u8>().is_ok());
    Gpu {
        uuid: gpu.uuid.clone(),
        kind: gpu.kind.clone(),
        model: gpu.model.clone(),
        mem_mib: gpu.memory_mib.unwrap_or(0),
        is_mig: gpu.mig_parent.is_some() || is_profile,
        numa: gpu.numa_node,
        links: Vec::new(),
        trouble: None,
        unknown: Default::default(),
    }
}
