//! All that is known of how a job ran.

use peerq_model::{GpuUse, JobState};
use serde::{Deserialize, Serialize};

use crate::Trace;

/// No advice is given on less data than this.
pub(crate) const MIN_SECONDS: f64 = 5.0;
pub(crate) const MIN_READINGS: u64 = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Evidence {
    /// One for each node of a multi-node job, the first node's first; or some of an array's tasks.
    pub runs: Vec<Run>,
    pub nodes: u32,
    /// The tasks of the array, or 1.
    pub tasks: u32,
    pub time_limit_s: Option<u64>,
    /// Whether it asked for a signal before its time limit.
    pub has_signal: bool,
    /// An earlier attempt may have done part of the work.
    pub is_resumed: bool,
    pub waited_s: f64,
    /// Short jobs that its user submitted one by one at about the same time, under about the same name.
    pub jobs_alike: u32,
    /// The most that any node has.
    pub max_cpus: u32,
    pub max_mem_mib: u64,
}

/// One attempt on one node. A reading that could not be taken is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub state: JobState,
    /// Without the time that it spent suspended.
    pub seconds: f64,
    /// What it was given.
    pub cpus: u32,
    pub mem_mib: u64,
    pub cpu_seconds: Option<f64>,
    pub peak_mem_mib: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    pub gpus: Vec<GpuUse>,
    pub trace: Trace,
}

impl Run {
    pub(crate) fn has_data(&self) -> bool {
        self.trace.seconds() >= MIN_SECONDS && self.trace.readings >= MIN_READINGS
    }

    pub(crate) fn mean_cpus(&self) -> Option<f64> {
        let sampled = || (!self.trace.samples.is_empty()).then(|| self.trace.whole().cpus.into());
        let mean = self.cpu_seconds.filter(|_| self.seconds > 0.0).map(|used| used / self.seconds);
        // The total holds the copying for a checkpoint too, during which the job's clock stands still.
        mean.filter(|mean| !self.has_data() || self.trace.peak_cpus() >= Some(*mean as f32)).or_else(sampled)
    }

    pub(crate) fn gpus_in_use(&self) -> u32 {
        self.gpus.iter().filter(|gpu| !gpu.is_idle()).count() as u32
    }

    pub(crate) fn mean_gpu_percent(&self) -> Option<f64> {
        self.gpu_percent(self.gpus.iter().map(|gpu| gpu.mean_use_percent))
    }

    /// The mean use of the GPUs that it used at all, if that could be read.
    pub(crate) fn gpu_percent(&self, gpus: impl Iterator<Item = Option<f32>>) -> Option<f64> {
        let used: Vec<f32> = gpus.zip(&self.gpus).filter(|(_, gpu)| !gpu.is_idle()).filter_map(|it| it.0).collect();
        (!used.is_empty()).then(|| f64::from(used.iter().sum::<f32>()) / used.len() as f64)
    }
}

impl Evidence {
    pub(crate) fn is_gang(&self) -> bool {
        self.nodes > 1 && self.tasks <= 1
    }

    /// The run that stands for the job: its first node's, or its longest task with enough samples.
    pub(crate) fn lead(&self) -> Option<&Run> {
        if self.is_gang() {
            return self.runs.first();
        }
        self.runs.iter().max_by(|a, b| a.has_data().cmp(&b.has_data()).then(a.seconds.total_cmp(&b.seconds)))
    }

    pub(crate) fn ended_as(&self, state: JobState) -> Option<&Run> {
        self.runs.iter().find(|run| run.state == state)
    }

    pub(crate) fn peak_mem_mib(&self) -> Option<u64> {
        self.runs.iter().filter_map(|run| run.peak_mem_mib).max()
    }

    pub(crate) fn longest_s(&self) -> f64 {
        self.runs.iter().map(|run| run.seconds).fold(0.0, f64::max)
    }

    pub(crate) fn gpus_in_use(&self) -> u32 {
        self.runs.iter().map(Run::gpus_in_use).max().unwrap_or(0)
    }
}
