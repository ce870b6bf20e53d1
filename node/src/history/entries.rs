//! Makes entries of history, from an attempt's outcome and samples or from what gossip says of a job.

use std::time::Duration;

use peerq_api::history::Entry;
use peerq_gossip::WallTime;
use peerq_model::{Allocation, AttemptRecord, Cause, Gpu, GpuUsage, JobKey, JobState, Outcome, Summary, Tenure};
use peerq_sizing::{GpuSample, GpuUse, Sample, Trace};
use peerq_supervisor::UsageSample;
use serde::{Deserialize, Serialize};

/// An attempt's samples, with the counters from which the next one starts.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Series {
    pub trace: Trace,
    /// How long the attempt had run at the last reading.
    pub age: Duration,
    pub cpu_time: Duration,
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// It has been paused since. A checkpoint copies on the job's own threads, and that is none of the job's work.
    #[serde(skip)]
    pub was_paused: bool,
}

impl Series {
    pub fn add(&mut self, age: Duration, reading: UsageSample, gpus: Vec<GpuSample>) {
        let span = age.saturating_sub(self.age);
        let moved = reading.read_bytes.saturating_sub(self.read_bytes) as f32
            + reading.written_bytes.saturating_sub(self.written_bytes) as f32;
        if std::mem::take(&mut self.was_paused) {
            self.trace.prolong(span.as_millis() as u64);
        } else if !span.is_zero() {
            self.trace.push(Sample {
                span_ms: span.as_millis() as u64,
                cpus: reading.cpu_time.saturating_sub(self.cpu_time).div_duration_f32(span),
                runnable: reading.runnable as f32,
                blocked: reading.blocked as f32,
                io_mib_per_s: moved / (1 << 20) as f32 / span.as_secs_f32(),
                mem_mib: reading.held_bytes.div_ceil(1 << 20),
                gpus,
            });
        }
        (self.age, self.cpu_time) = (age, reading.cpu_time);
        (self.read_bytes, self.written_bytes) = (reading.read_bytes, reading.written_bytes);
    }
}

/// A final job as its summary tells it, which has no samples and nothing of earlier attempts.
pub fn summarised(job: &Summary, allocation: Allocation, gpus: Vec<Gpu>) -> Option<Entry> {
    let (ended, serial) = (job.ended?, serial(job.key));
    let started = job.started.unwrap_or(ended);
    let tenure = Tenure { info: job.info.clone(), allocation, gpus, span: ended.since(started) };
    Some(Entry {
        attempt: job.attempt,
        ..measured((job.key, serial), &tenure, (started, ended), job.outcome.as_ref(), None)
    })
}

/// Stands in for a claim, in the entry of a job that is known only from gossip.
pub fn serial(job: JobKey) -> u64 {
    job.ledger.0 ^ u64::from(job.index)
}

pub fn ended(record: &AttemptRecord, series: Option<&Series>) -> Option<Entry> {
    let AttemptRecord { claim, job, task, attempt, started, ended, is_placeholder, ref outcome, .. } = *record;
    let tenure = record.tenure.as_ref().filter(|_| !outcome.cause.nothing_ran())?;
    let entry = measured((job, claim.0), tenure, (started, ended), Some(outcome), series);
    Some(Entry { task, attempt, is_placeholder, ..entry })
}

/// The outcome's totals come first. Samples stand in for them while it runs, and if it was lost.
pub fn measured(
    (job, serial): (JobKey, u64),
    Tenure { info, allocation, gpus, span }: &Tenure,
    (started, ended): (WallTime, WallTime),
    outcome: Option<&Outcome>,
    series: Option<&Series>,
) -> Entry {
    let (class, usage) = (&info.request.class, outcome.and_then(|outcome| outcome.usage.as_deref()));
    let whole = series.map(|series| series.trace.whole());
    let gpu_use = |(index, gpu): (usize, &Gpu)| {
        let sampled = whole.as_ref().and_then(|whole| whole.gpus.get(index)).copied().unwrap_or_default();
        let total = usage.and_then(|usage| usage.gpus.iter().find(|it| it.uuid == gpu.uuid));
        (gpu.kind.clone(), gpu_use(gpu, allocation.share_mib, sampled, total))
    };
    Entry {
        job,
        serial,
        id: info.number.0,
        task: None,
        attempt: 0,
        name: info.request.name.clone(),
        user: info.user.name.clone(),
        account: class.payer.account.clone(),
        partition: class.partition.clone(),
        node_count: class.nodes,
        is_placeholder: false,
        state: outcome.map_or(JobState::Running, Outcome::state),
        is_requeued: outcome.is_some_and(|outcome| matches!(outcome.cause, Cause::Requeued(_))),
        exit_code: outcome.and_then(|outcome| outcome.exit_code),
        started,
        ended,
        span_ms: span.as_millis() as u64,
        cpus: allocation.cpus,
        mem_mib: allocation.mem_mib,
        cpu_ms: usage.and_then(|it| it.cpu_time).or(series.map(|it| it.cpu_time)).map(|time| time.as_millis() as u64),
        peak_mem_mib: usage.and_then(|it| it.peak_mem_mib).max(whole.as_ref().map(|whole| whole.mem_mib)),
        read_bytes: usage.and_then(|it| it.read_bytes).or(series.map(|it| it.read_bytes)),
        written_bytes: usage.and_then(|it| it.written_bytes).or(series.map(|it| it.written_bytes)),
        gpus: gpus.iter().enumerate().map(gpu_use).collect(),
    }
}

/// Samples come first here, since they outlast a restart of the daemon.
fn gpu_use(gpu: &Gpu, share_mib: Option<u64>, sampled: GpuSample, total: Option<&GpuUsage>) -> GpuUse {
    GpuUse {
        mem_mib: gpu.mem_mib,
        share_mib,
        mig: gpu.is_mig,
        mean_use_percent: sampled.use_percent.or(total.and_then(|it| it.mean_use_percent).map(Into::into)),
        peak_use_percent: sampled.peak_percent,
        peak_mem_mib: sampled.mem_mib.max(total.and_then(|it| it.peak_mem_mib)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_time_spent_during_a_pause_is_in_no_sample() {
        let mut series = Series::default();
        for (age_s, cpu_s, was_paused) in [(1, 1, false), (2, 16, true), (3, 17, false)] {
            series.was_paused = was_paused;
            let reading = UsageSample { cpu_time: Duration::from_secs(cpu_s), ..UsageSample::default() };
            series.add(Duration::from_secs(age_s), reading, Vec::new());
        }
        assert_eq!((series.trace.seconds(), series.trace.whole().cpus), (3.0, 1.0));
    }
}
