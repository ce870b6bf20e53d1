//! What a runner tells the ledger of an attempt for its record: what it was given, and what it used.

use peerq_gossip::WallTime;

use super::{Attempt, Runner};
use crate::model::{AttemptDetails, ClaimId, GpuId, GpuUse, Machine, StepRecord, Usage, Used, limits};

/// Something that the node has seen of a running attempt.
#[derive(Debug)]
pub enum Observation {
    /// What its samples come to so far, with its GPUs in the order of its allocation, and the few that its record keeps.
    Samples(Used, Vec<GpuUse>, Vec<u8>),
    /// With how many more there were.
    Steps(Vec<StepRecord>, u32),
    Tail(Vec<u8>),
}

impl Runner {
    pub(crate) fn on_observed(&mut self, claim: ClaimId, observation: Observation) {
        let Some(attempt) = self.attempts.get_mut(&claim).filter(|attempt| attempt.outcome.is_none()) else { return };
        let observed = attempt.observed.get_or_insert_default();
        match observation {
            Observation::Samples(used, gpus, samples) => {
                observed.samples = samples.into();
                (observed.used, observed.gpus) = (used, gpus.into_iter().map(|it| (String::new(), it)).collect());
            }
            Observation::Steps(mut steps, more) => {
                let over = steps.drain(steps.len().min(limits::RECORDED_STEPS)..).count();
                (observed.steps, observed.more_steps) = (steps, more.saturating_add(over as u32));
            }
            Observation::Tail(tail) => {
                observed.tail = tail[tail.len().saturating_sub(limits::TAIL_BYTES)..].to_vec().into();
            }
        }
    }
}

impl Attempt {
    /// A running attempt is described as if it ended `now`.
    pub fn details(&self, machine: Option<&Machine>, now: WallTime) -> AttemptDetails {
        match &self.observed {
            Some(whole) if self.outcome.is_some() => AttemptDetails::clone(whole),
            _ => self.describe(machine, None, now),
        }
    }

    /// How long it has run, without the time that it spent suspended.
    pub fn span(&self, now: WallTime) -> std::time::Duration {
        now.since(self.running_since(now))
    }

    /// The totals in `usage` come first, and samples stand in for them while it runs or if it was lost. For GPUs it is
    /// the other way round, since only their samples outlast a restart of the daemon.
    pub(super) fn describe(&self, machine: Option<&Machine>, usage: Option<&Usage>, now: WallTime) -> AttemptDetails {
        let observed = self.observed.as_deref().cloned().unwrap_or_default();
        let mut given = AttemptDetails::given(&self.allocation, machine.map_or(&[], |machine| &machine.gpus));
        for (index, ((_, gpu), id)) in given.gpus.iter_mut().zip(&self.allocation.gpus).enumerate() {
            let sampled = observed.gpus.get(index).map(|(_, gpu)| *gpu).unwrap_or_default();
            let total = usage.and_then(|usage| usage.gpus.iter().find(|it| GpuId::of(&it.uuid) == *id));
            gpu.mean_use_percent =
                sampled.mean_use_percent.or(total.and_then(|it| it.mean_use_percent).map(Into::into));
            gpu.peak_use_percent = sampled.peak_use_percent;
            gpu.peak_mem_mib = sampled.peak_mem_mib.max(total.and_then(|it| it.peak_mem_mib));
        }
        let sampled = observed.used;
        AttemptDetails {
            task: self.task,
            attempt: self.number,
            started: self.started,
            ended: now,
            span_ms: self.span(now).as_millis() as u64,
            cpus: given.cpus,
            mem_mib: given.mem_mib,
            gpus: given.gpus,
            used: Used {
                cpu_ms: usage.and_then(|it| it.cpu_time).map(|time| time.as_millis() as u64).or(sampled.cpu_ms),
                peak_mem_mib: usage.and_then(|it| it.peak_mem_mib).max(sampled.peak_mem_mib),
                read_bytes: usage.and_then(|it| it.read_bytes).or(sampled.read_bytes),
                written_bytes: usage.and_then(|it| it.written_bytes).or(sampled.written_bytes),
            },
            is_placeholder: self.is_placeholder,
            partition: self.info.request.class.partition.clone(),
            time_limit_s: Some(self.info.request.class.time_limit.map(|limit| limit.as_secs())),
            ..observed
        }
    }
}
