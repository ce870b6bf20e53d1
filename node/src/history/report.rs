//! Puts together the evidence for a job's report, from its records and from the nodes that ran it.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

use futures::future::join_all;
use peerq_api::history::{Entry, Incomplete, ReportData, Subject};
use peerq_gossip::{NodeId, codec};
use peerq_model::{
    AttemptDetails, AttemptRecord, ClaimId, Error, GpuUse, JobState, Load, Result, Summary, Used, text::listed,
};
use peerq_placement::{Peer, Shared, policy::Room};
use peerq_sizing::{Evidence, Run, Trace};
use serde_bytes::ByteBuf;

use super::{History, entries};
use crate::cluster::calls::history::GetTrace;

/// A wider job is judged by its first so many nodes.
const MAX_RUNNERS: usize = 64;
/// Of an array's tasks, a report looks at the latest so many, and takes a few of those on each node.
const MAX_TASKS_SEEN: usize = 20_000;
const MAX_TASKS_SENT: usize = 32;
/// Jobs count as alike if each is shorter than the first of these, and they were submitted within the second.
const SHORT_JOB: Duration = Duration::from_secs(30);
const SUBMIT_WINDOW: Duration = Duration::from_secs(600);

struct Attempts {
    /// Each task's last attempt, on all its nodes.
    latest: Vec<Entry>,
    /// What their records have of their samples.
    samples: BTreeMap<(NodeId, ClaimId), ByteBuf>,
    /// The nodes that still run some, and did not answer.
    silent: Vec<NodeId>,
    incomplete: Option<Incomplete>,
}

impl History {
    /// `job_state` is the state that the job, or the task, is shown with.
    pub async fn report_data(&self, job: &Summary, task: Option<u32>, job_state: JobState) -> Result<ReportData> {
        check_task(job, task)?;
        let Attempts { latest, samples, mut silent, mut incomplete } = self.last_attempts(job, task).await;
        if !silent.is_empty() {
            let nodes = Vec::from_iter(silent.iter().map(|&node| self.core.name_of(node)));
            let reason =
                Error::unavailable(format!("what still runs on {} is left out, as no answer came", listed(&nodes)));
            incomplete
                .get_or_insert(Incomplete { reason: reason.remedy("again once `peerq nodes` shows it up"), nodes });
        }
        let of_runner = async |runner: NodeId| {
            let chosen =
                representative(latest.iter().filter(|it| it.ran_as.is_some_and(|it| it.0 == runner)).collect());
            let (_, claim) = chosen.first()?.ran_as?;
            let is_there = self.core.read(|peer| peer.gossip().members().is_current(runner));
            let whole = match is_there && !silent.contains(&runner) {
                true => self.rpc.call_unless_down(runner, GetTrace { claim }).await.ok(),
                false => None,
            };
            let recorded = samples.get(&(runner, claim)).and_then(|bytes| codec::decode::<Trace>(bytes).ok());
            let is_silent = whole.is_none();
            Some((runner, chosen, whole.filter(|it| it.readings > 0).or(recorded), is_silent))
        };
        let ran: BTreeSet<NodeId> = latest.iter().filter_map(|entry| Some(entry.ran_as?.0)).collect();
        let mut runners = Vec::from_iter(ran);
        runners.sort_by_key(|runner| job.nodes.iter().position(|other| other == runner));
        let mut found = Vec::new();
        for (runner, chosen, mut trace, is_silent) in
            join_all(runners.into_iter().take(MAX_RUNNERS).map(of_runner)).await.into_iter().flatten()
        {
            silent.extend(is_silent.then_some(runner));
            found.extend(chosen.into_iter().map(|entry| (runner, entry.clone(), trace.take().unwrap_or_default())));
        }
        if found.is_empty() && job.info.request.array.is_none() && !job.class().is_gang() {
            found.extend(self.core.read(|peer| from_summary(peer.gossip().state(), job)));
        }
        let missing = BTreeSet::from_iter(silent.into_iter().map(|node| self.core.name_of(node)));
        let data = self.core.read(|peer| assemble(peer, job, task, job_state, &found, Vec::from_iter(missing)));
        Ok(ReportData { incomplete, ..data })
    }

    /// The runners are asked first, so that an attempt which ends meanwhile is in one of the two answers.
    async fn last_attempts(&self, job: &Summary, task: Option<u32>) -> Attempts {
        let has_all_listed = job.running as usize <= job.live.len() && !job.class().is_gang();
        let others = job.nodes.iter().copied().filter(|_| job.running > 0 && !has_all_listed);
        let runners = job.live.iter().map(|live| live.runner).chain(others);
        let runners = runners.take(if task.is_some() { usize::MAX } else { MAX_RUNNERS }).collect();
        let (mut all, mut incomplete, mut from) = (BTreeMap::new(), None, None);
        let mut samples = BTreeMap::new();
        let silent = self.ask_runners(runners, Some(job.key), |entry, _| drop(all.insert(entry.ran_as, entry))).await;
        while job.attempt > 0 && all.len() < MAX_TASKS_SEEN {
            match self.attempts_before(job, task, from).await {
                Ok(mut page) => {
                    let taken = |it: &mut AttemptRecord| ((it.runner, it.claim), mem::take(&mut it.details.samples));
                    samples.extend(page.entries.iter_mut().map(taken));
                    all.extend(page.entries.into_iter().map(entries::of_attempt).map(|entry| (entry.ran_as, entry)));
                    (from, incomplete) = (page.next, incomplete.or(page.incomplete));
                }
                Err(reason) => (from, incomplete) = (None, Some(Incomplete { reason, nodes: Vec::new() })),
            }
            if from.is_none() {
                break;
            }
        }
        let mut all = Vec::from_iter(all.into_values().filter(|entry| task.is_none() || entry.task == task));
        all.sort_by_key(|entry| (entry.task, entry.attempt));
        let last: BTreeMap<_, _> = all.iter().map(|entry| (entry.task, entry.attempt)).collect();
        all.retain(|entry| last[&entry.task] == entry.attempt);
        Attempts { latest: all, samples, silent, incomplete }
    }
}

/// The longest task first, then those that set the advice, and then an even choice of the rest for their spread.
fn representative(tasks: Vec<&Entry>) -> Vec<&Entry> {
    let top = |key: fn(&Entry) -> u64| tasks.iter().copied().max_by_key(|entry| key(entry));
    let ended_as = |state| tasks.iter().copied().find(|entry| entry.state == state);
    let extremes = [
        top(|entry| entry.span_ms),
        top(|entry| entry.peak_mem_mib.unwrap_or(0)),
        top(|entry| entry.cpu_ms.unwrap_or(0).saturating_mul(100) / entry.span_ms.max(1000)),
        top(|entry| {
            entry.gpus.iter().filter(|(_, gpu)| gpu.peak_use_percent.is_some() && !gpu.is_idle()).count() as u64
        }),
        ended_as(JobState::OutOfMemory),
        ended_as(JobState::Timeout),
        ended_as(JobState::Completed),
    ];
    let rest = tasks.iter().copied().step_by(tasks.len().div_ceil(MAX_TASKS_SENT).max(1));
    let mut chosen: Vec<&Entry> = Vec::new();
    for entry in extremes.into_iter().flatten().chain(rest) {
        if chosen.iter().all(|other| other.task != entry.task) {
            chosen.push(entry);
        }
    }
    chosen
}

fn check_task(job: &Summary, task: Option<u32>) -> Result<()> {
    let (number, Some(task)) = (job.info.number, task) else { return Ok(()) };
    match &job.info.request.array {
        None => Err(Error::invalid(format!("job {number} is not an array")).remedy(format!("the id {number} alone"))),
        Some(array) if array.contains(task) => Ok(()),
        Some(array) => Err(Error::invalid(format!("job {number} has no task {task}: its tasks are {array}"))),
    }
}

fn assemble(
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
    let unrun = if job_state.is_final() { job_state } else { JobState::Pending };
    let state = if task.is_some() { first.map_or(unrun, |entry| entry.state) } else { job_state };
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
    ReportData { subject, state, evidence, incomplete: None }
}

/// Without its attempt's record, the totals in a job's outcome are still known.
fn from_summary(shared: &Shared, job: &Summary) -> Option<(NodeId, Entry, Trace)> {
    let (runner, usage) = (*job.nodes.last()?, job.outcome.as_ref()?.usage.as_ref()?);
    let (machine, needs) = (shared.machine(runner)?, job.info.needs());
    let (cpus, mem_mib) = job.given.unwrap_or_else(|| Room::under("", machine, &Load::default()).size(needs));
    let share_mib = needs.gpus.as_ref().and_then(|gpus| gpus.share_mib);
    let gpus = usage.gpus.iter().map(|used| {
        let gpu = machine.gpus.iter().find(|gpu| gpu.uuid == used.uuid).cloned().unwrap_or_default();
        let (mean_use_percent, peak_mem_mib) = (used.mean_use_percent.map(Into::into), used.peak_mem_mib);
        let given = GpuUse { mem_mib: gpu.mem_mib, share_mib, mig: gpu.is_mig, ..GpuUse::default() };
        (gpu.kind, GpuUse { mean_use_percent, peak_mem_mib, ..given })
    });
    let (cpu_ms, peak_mem_mib) = (usage.cpu_time.map(|time| time.as_millis() as u64), usage.peak_mem_mib);
    let used = Used { cpu_ms, peak_mem_mib, read_bytes: usage.read_bytes, written_bytes: usage.written_bytes };
    let details =
        AttemptDetails { attempt: job.attempt, cpus, mem_mib, used, gpus: gpus.collect(), ..AttemptDetails::default() };
    Some((runner, entries::of_summary(job, details), Trace::default()))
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
