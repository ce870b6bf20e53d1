//! How long each held GPU of the cluster has been idle, as this node has seen it in gossip.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use peerq_api::GpuView;
use peerq_model::{GpuId, JobKey, Tenancy};
use peerq_placement::Peer;
use peerq_sizing::IDLE_PERCENT;

pub const INTERVAL: Duration = Duration::from_secs(1);
/// Every job starts with its GPUs idle, and pauses between steps.
const MIN_IDLE: Duration = Duration::from_secs(10);

type Holder = (Option<JobKey>, Option<u32>);

/// By the node's name and the GPU.
#[derive(Default)]
pub struct IdleGpus(HashMap<(String, u64), (Holder, Instant)>);

impl IdleGpus {
    pub fn update(&mut self, peer: &Peer) {
        let (gossip, earlier) = (peer.gossip(), std::mem::take(&mut self.0));
        for member in gossip.members().current().filter(|member| gossip.is_up(member.id())) {
            let Some(load) = gossip.state().load(member.id()) else { continue };
            let readings = gossip.state().readings(member.id()).iter();
            for reading in readings.filter(|reading| reading.use_percent.is_some_and(|it| it < IDLE_PERCENT)) {
                let Some(tenant) = load.holders(reading.gpu).find(|it| it.tenancy == Tenancy::Running) else {
                    continue;
                };
                let (key, holder) = ((member.profile.name.clone(), reading.gpu.0), (tenant.job, tenant.task));
                let known = earlier.get(&key).copied().filter(|(former, _)| *former == holder);
                self.0.insert(key, known.unwrap_or((holder, Instant::now())));
            }
        }
    }

    pub fn seconds(&self, gpu: &GpuView) -> Option<u64> {
        let (_, since) = self.0.get(&(gpu.node.clone(), GpuId::of(&gpu.uuid).0))?;
        let is_still_idle = !gpu.holders.is_empty() && gpu.use_percent.is_some_and(|it| it < IDLE_PERCENT);
        Some(since.elapsed()).filter(|idle| is_still_idle && *idle >= MIN_IDLE).map(|idle| idle.as_secs())
    }
}
