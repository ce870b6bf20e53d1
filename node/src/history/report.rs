//! Puts together the evidence for a job's report, from what the nodes that ran it have said.

use std::time::Duration;

use peerq_api::history::{Entry, ReportData, Subject};
use peerq_gossip::NodeId;
use peerq_model::{Allocation, Error, Gpu, JobState, Load, Result, Summary};
use peerq_placement::{Peer, Shared, policy::Room};
use peerq_sizing::{Evidence, Run, Trace};

use super::entries;

/// Jobs count as alike if each is shorter than the first of these, and they were submitted within the second.
const SHORT_JOB: Duration = Duration::from_secs(30);
const SUBMIT_WINDOW: Duration = Duration::from_secs(600);

pub fn check_task(job: &Summary, task: Option<u32>) -> Result<()> {
    let (number, Some(task)) = (job.info.number, task) else { return Ok(()) };
    match &job.info.request.array {
        None => Err(Error::invalid(format!("job {number} is not an array")).remedy(format!("the id {number} alone"))),
        Some(array) if array.contains(task) => Ok(()),
        Some(array) => Err(Error::invalid(format!("job {number} has no task {task}: its tasks are {array}"))),
    }
}

pub fn assemble(
    peer: &Peer,
    job: &Summary,
    task: Option<u32>,
    job_state: JobState,
    found: &[(NodeId, Entry, Trace)],
    missing_nodes: Vec<String>,
) -> ReportData {
    let (info, class, shared) = (&job.info, job.class(), peer.gossip().state());
    let is_one_run = task.is_some() || info.request.array.is_none();
    let first = found.iter().map(|(_, entry, _)| entry).find(|entry| !entry.is_placeholder);
    let state = if task.is_some() { first.map_or(JobState::Pending, |entry| entry.state) } else { job_state };
    let machines = || peer.gossip().members().current().filter_map(|member| shared.machine(member.id()));
    let is_over_time =
        |entry: &Entry| entry.is_requeued && class.time_limit.is_some_and(|it| it.as_millis() <= entry.span_ms.into());
    let as_run = |(_, entry, trace): &(NodeId, Entry, Trace)| {
        // A later node of a multi-node job is stopped when the script ends, however that went.
        let leader = first
            .filter(|_| is_one_run && entry.is_placeholder && entry.state != JobState::OutOfMemory)
            .unwrap_or(entry);
        run(entry, if is_over_time(leader) { JobState::Timeout } else { leader.state }, trace.clone())
    };
    let started = job.started.filter(|_| waited_only_in_queue(job));
    let evidence = Evidence {
        runs: found.iter().map(as_run).collect(),
        nodes: class.nodes,
        tasks: if is_one_run { 1 } else { info.task_count() },
        time_limit_s: class.time_limit.map(|limit| limit.as_secs()),
        has_signal: info.request.warning.is_some(),
        is_resumed: is_one_run && first.is_some_and(|entry| entry.attempt > 1),
        waited_s: started.map_or(0.0, |it| it.since(info.submitted).as_secs_f64()),
        jobs_alike: jobs_alike(shared, job),
        max_cpus: machines().map(|machine| machine.cpus).max().unwrap_or(0),
        max_mem_mib: machines().map(|machine| machine.mem_mib).max().unwrap_or(0),
    };
    let mut nodes: Vec<NodeId> = found.iter().map(|(runner, ..)| *runner).collect();
    nodes.dedup();
    let subject = Subject {
        id: info.number.0,
        task,
        name: info.request.name.clone(),
        user: info.user.name.clone(),
        nodes: nodes.into_iter().map(|node| peer.gossip().members().name(node)).collect(),
        missing_nodes,
        gpu_type: info.needs().gpus.as_ref().map(|gpus| gpus.kinds.join("|")).filter(|kinds| !kinds.is_empty()),
    };
    ReportData { subject, state, evidence }
}

/// Without its runner, the totals in a job's outcome are still known.
pub fn from_summary(shared: &Shared, job: &Summary) -> Option<(NodeId, Entry, Trace)> {
    let (runner, usage) = (*job.nodes.last()?, job.outcome.as_ref()?.usage.as_ref()?);
    let (machine, needs) = (shared.machine(runner)?, job.info.needs());
    let (cpus, mem_mib) = Room::under("", machine, &Load::default()).size(needs);
    let share_mib = needs.gpus.as_ref().and_then(|gpus| gpus.share_mib);
    let gpus = usage.gpus.iter().map(|used| {
        let known = machine.gpus.iter().find(|gpu| gpu.uuid == used.uuid).cloned();
        known.unwrap_or_else(|| Gpu { uuid: used.uuid.clone(), ..Gpu::default() })
    });
    let entry =
        entries::summarised(job, Allocation { cpus, mem_mib, share_mib, ..Allocation::default() }, gpus.collect())?;
    Some((runner, entry, Trace::default()))
}

fn run(entry: &Entry, state: JobState, trace: Trace) -> Run {
    Run {
        state,
        seconds: entry.span_ms as f64 / 1e3,
        cpus: entry.cpus,
        mem_mib: entry.mem_mib,
        cpu_seconds: entry.cpu_ms.map(|ms| ms as f64 / 1e3),
        peak_mem_mib: entry.peak_mem_mib,
        read_bytes: entry.read_bytes,
        written_bytes: entry.written_bytes,
        gpus: entry.gpus.iter().map(|(_, gpu)| *gpu).collect(),
        trace,
    }
}

fn waited_only_in_queue(job: &Summary) -> bool {
    let request = &job.info.request;
    request.after.is_empty() && request.begin.is_none() && !request.held && !request.singleton && job.attempt <= 1
}

/// Only its own ledger is searched, which bounds the work and holds the jobs that were submitted around it.
fn jobs_alike(shared: &Shared, job: &Summary) -> u32 {
    let is_short = |job: &Summary| {
        job.info.request.array.is_none()
            && job.started.zip(job.ended).is_some_and(|(from, to)| to.since(from) < SHORT_JOB)
    };
    fn stem(job: &Summary) -> impl Iterator<Item = char> {
        job.info.request.name.chars().filter(|letter| !letter.is_ascii_digit())
    }
    let is_alike = |other: &Summary| {
        let apart = Duration::from_millis(other.info.submitted.0.abs_diff(job.info.submitted.0));
        is_short(other) && apart <= SUBMIT_WINDOW && other.info.user == job.info.user && stem(other).eq(stem(job))
    };
    if is_short(job) { shared.queue.all_in(job.key.ledger).filter(|other| is_alike(other)).count() as u32 } else { 0 }
}
