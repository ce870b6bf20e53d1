//! Makes entries of history: of attempts that have ended or still run, and of jobs that are known only from gossip.

use peerq_api::history::Entry;
use peerq_gossip::WallTime;
use peerq_model::{
    Allocation, AttemptRecord, Cause, Gpu, GpuUsage, JobKey, JobState, Machine, Outcome, Summary, Tenure,
};
use peerq_placement::Attempt;
use peerq_sizing::{GpuSample, GpuUse};

use super::series::Series;
use crate::core::clock;

/// An attempt that runs now, as if it had just ended.
pub fn running(attempt: &Attempt, machine: Option<&Machine>, series: Option<&Series>) -> Entry {
    let (id, now) = ((attempt.job, attempt.claim.0), clock::wall());
    let entry = measured(id, &attempt.tenure(machine, now), (attempt.started, now), None, series);
    Entry { task: attempt.task, attempt: attempt.number, is_placeholder: attempt.is_placeholder(), ..entry }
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
fn measured(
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
