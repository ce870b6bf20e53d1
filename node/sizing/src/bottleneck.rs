//! What held a job back, and the readings that show it.

use peerq_model::{
    JobState,
    text::{counted, size_text},
};
use serde::Serialize;

use crate::{
    Evidence, IDLE_PERCENT, Run, Sample,
    evidence::{MIN_READINGS, MIN_SECONDS},
    phases::{IDLE_THREADS, Phases},
    text::{percent, time_text},
};

/// This near its limit, a job loses its page cache, and a little more would kill it.
const TIGHT_MEMORY: f64 = 0.9;
pub(crate) const BUSY_GPU_PERCENT: f64 = 70.0;
/// So many short jobs or tasks are a pattern.
pub(crate) const MANY_SHORT_JOBS: u32 = 20;
/// Time in I/O is seen only now and then, so less than this may be one chance reading.
const MIN_BLOCKED: f32 = 0.04;
/// A job that queues for a core after each write is hardly ever seen waiting for storage. Its traffic still shows.
const HEAVY_IO_MIB_PER_S: f32 = 20.0;
const LIGHT_CPUS: f32 = 0.1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bottleneck {
    Cpu,
    Gpu,
    Memory,
    Io,
    Scheduling,
    /// It used none of the GPUs that it held.
    IdleGpu,
    /// It mostly slept.
    Waiting,
    NotEnoughData,
}

impl Bottleneck {
    pub fn title(self) -> &'static str {
        match self {
            Self::Cpu => "CPU",
            Self::Gpu => "GPU",
            Self::Memory => "memory",
            Self::Io => "I/O",
            Self::Scheduling => "scheduling",
            Self::IdleGpu => "not the GPUs, which sat idle",
            Self::Waiting => "something outside the job",
            Self::NotEnoughData => "not enough data",
        }
    }

    pub(crate) fn of(evidence: &Evidence) -> (Self, String) {
        if let Some(run) = evidence.ended_as(JobState::OutOfMemory) {
            return (Self::Memory, format!("it was killed at its limit of {}", size_text(run.mem_mib)));
        }
        let Some(lead) = evidence.lead().filter(|lead| lead.has_data()) else { return Self::of_short(evidence) };
        let tight = evidence.runs.iter().filter_map(|run| Some((run.peak_mem_mib?, run.mem_mib)));
        if let Some((peak, limit)) = tight.filter(|&(peak, limit)| peak as f64 >= TIGHT_MEMORY * limit as f64).max() {
            let part = percent(peak as f64 / limit.max(1) as f64);
            return (Self::Memory, format!("its peak of {} is {part} of its limit", size_text(peak)));
        }
        let steady = Phases::steady_mean(lead);
        let (on_host, host_text) = Self::on_host(lead, &steady);
        if !lead.gpus.is_empty() && evidence.gpus_in_use() == 0 {
            let held = counted(lead.gpus.len(), "GPU");
            return (Self::IdleGpu, format!("it held {held}, and no reading reached {IDLE_PERCENT}%; {host_text}"));
        }
        match lead.gpu_percent(steady.gpus.iter().map(|gpu| gpu.use_percent)) {
            Some(busy) if busy >= BUSY_GPU_PERCENT => {
                (Self::Gpu, format!("after start-up, the GPUs that it used were {busy:.0}% busy"))
            }
            Some(busy) => (on_host, format!("{host_text}, while the GPUs that it used were only {busy:.0}% busy")),
            None if lead.gpus_in_use() > 0 => {
                let text = format!("the use of its GPUs cannot be read, so they may be the limit; {host_text}");
                (if on_host == Self::Io { on_host } else { Self::NotEnoughData }, text)
            }
            None => (on_host, host_text),
        }
    }

    fn of_short(evidence: &Evidence) -> (Self, String) {
        let Some(lead) = evidence.lead() else { return (Self::NotEnoughData, "no run of it was measured".into()) };
        let longest = time_text(evidence.longest_s());
        let is_tiny = evidence.longest_s() < MIN_SECONDS && evidence.runs.iter().any(|run| run.state.is_final());
        if is_tiny && evidence.jobs_alike >= MANY_SHORT_JOBS {
            let alike = format!("{} short jobs that were submitted one by one", evidence.jobs_alike);
            (Self::Scheduling, format!("it ran for {longest}, as one of {alike}"))
        } else if is_tiny && evidence.tasks >= MANY_SHORT_JOBS {
            (Self::Scheduling, format!("it has {} tasks, and the longest that was seen took {longest}", evidence.tasks))
        } else {
            let (readings, span) = (counted(lead.trace.readings, "reading"), time_text(lead.seconds));
            let need = format!("advice needs at least {MIN_READINGS} readings over {MIN_SECONDS}s");
            (Self::NotEnoughData, format!("it has {readings} from a run of {span}, and {need}"))
        }
    }

    /// Time spent waiting for a core counts for neither side, so a crowded machine gives the same verdict.
    fn on_host(run: &Run, steady: &Sample) -> (Self, String) {
        let Sample { cpus, blocked, io_mib_per_s, .. } = *steady;
        let used = format!("{cpus:.1} of {}", counted(run.cpus, "core"));
        let rate = format!("{io_mib_per_s:.0}M a second");
        if blocked >= cpus.max(MIN_BLOCKED) && steady.demand() + f64::from(blocked) >= IDLE_THREADS {
            let part = percent((blocked / (blocked + cpus)).into());
            (Self::Io, format!("it spent {part} of its working time waiting for storage, at {rate}"))
        } else if io_mib_per_s >= HEAVY_IO_MIB_PER_S && cpus < LIGHT_CPUS {
            (Self::Io, format!("it used {used}, and read and wrote {rate}"))
        } else if steady.demand() < IDLE_THREADS || (steady.demand() < 0.5 && f64::from(cpus) < IDLE_THREADS / 2.0) {
            (Self::Waiting, format!("it used {used} and mostly slept, as on a network, a lock or a timer"))
        } else if steady.demand() > f64::from(cpus) * 1.25 + 0.1 {
            (Self::Cpu, format!("it used {used}, and could have kept {:.1} busy", steady.demand()))
        } else {
            (Self::Cpu, format!("it used {used}"))
        }
    }
}
