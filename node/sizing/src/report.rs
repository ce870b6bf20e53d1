//! What a job asked for and what it used, its bottleneck, and the advice. This is also the JSON of `peerq report`.

use std::ops::RangeInclusive;

use serde::Serialize;

use crate::{Bottleneck, Estimate, Evidence, GpuUse, Reasons, Run, Sample, Size, advice::Advice, findings::findings};

/// How many times the measured work the next run may be.
pub const SCALES: RangeInclusive<f64> = 0.001..=1e6;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Report {
    pub bottleneck: Bottleneck,
    /// The readings that show it.
    pub evidence: String,
    pub findings: Vec<String>,
    pub node_count: u32,
    pub task_count: u32,
    /// The tasks or nodes that were measured.
    pub runs_measured: usize,
    pub asked: Size,
    pub used: Used,
    /// Without page cache, and of whichever task or node took most.
    pub peak_mem_mib: Option<u64>,
    pub gpus: Vec<GpuReport>,
    pub suggest: Size,
    pub reasons: Reasons,
    pub estimate: Option<Estimate>,
    /// Of its first node, or of its longest task.
    pub samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Used {
    pub seconds: Option<f64>,
    pub mean_cpus: Option<f64>,
    pub peak_cpus: Option<f32>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct GpuReport {
    /// Its node's place in the job, and its own among the job's GPUs there.
    pub node_rank: usize,
    pub index: usize,
    pub idle: bool,
    #[serde(flatten)]
    pub usage: GpuUse,
}

impl Report {
    /// `scale` is how many times as much steady work the next run has.
    pub fn of(evidence: &Evidence, scale: f64) -> Self {
        let (bottleneck, text) = Bottleneck::of(evidence);
        let (advice, lead) = (Advice::of(evidence, scale), evidence.lead());
        let nodes: Vec<&Run> =
            if evidence.is_gang() { evidence.runs.iter().collect() } else { lead.into_iter().collect() };
        let gpus = nodes.iter().enumerate().flat_map(|(node_rank, run)| {
            let is_idle = |usage: GpuUse| usage.is_idle() && run.has_data();
            let gpus = run.gpus.iter().copied().enumerate();
            gpus.map(move |(index, usage)| GpuReport { node_rank, index, idle: is_idle(usage), usage })
        });
        let used = lead.map(|lead| Used {
            seconds: Some(evidence.longest_s()),
            mean_cpus: lead.mean_cpus(),
            peak_cpus: lead.trace.peak_cpus(),
            read_bytes: lead.read_bytes,
            written_bytes: lead.written_bytes,
        });
        Self {
            bottleneck,
            evidence: text,
            findings: findings(evidence, bottleneck, scale),
            node_count: evidence.nodes,
            task_count: evidence.tasks,
            runs_measured: evidence.runs.len(),
            asked: Size::asked(evidence),
            used: used.unwrap_or_default(),
            peak_mem_mib: evidence.peak_mem_mib(),
            gpus: gpus.collect(),
            suggest: advice.size,
            reasons: advice.reasons,
            estimate: advice.estimate,
            samples: lead.map(|lead| lead.trace.samples.clone()).unwrap_or_default(),
        }
    }

    pub fn has_advice(&self) -> bool {
        self.suggest != Size::default()
    }
}
