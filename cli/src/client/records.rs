//! The calls that list jobs and read the cluster's records, a page at a time.

use std::{collections::HashMap, hash::Hash, rc::Rc};

use itertools::Itertools;
use peerq_api::{
    ClientError, EndedJobs, JobView, Listed, RunningView, UsageView,
    history::{Cursor, Entry, FILTER_IDS, Filter, PAGE_ENTRIES, Page},
    request::{GetHistory, ListCommands, ListJobs, ListRunning},
};
use peerq_gossip::WallTime;
use peerq_model::{Cause, Error, JobNumber, JobState, Result, StepRecord, Used, limits};

use super::{
    calls::USER_NAME,
    daemon::{ANSWER_LIMIT, Daemon},
};
use crate::{output::Gaps, spec::matches_pattern};

/// How many ended jobs a list has, unless it is told otherwise.
pub const LISTED_JOBS: usize = 10_000;
/// The most that it can be told to have.
pub const MAX_LISTED: usize = 1_000_000;

/// By job and task.
pub type LastAttempts = HashMap<(u64, Option<u32>), Rc<LastAttempt>>;
pub type AllAttempts = HashMap<(u64, Option<u32>), Vec<Rc<LastAttempt>>>;

/// How the latest attempt of a job or task went. It is small, as an array may have a million.
#[derive(Default)]
pub struct LastAttempt {
    pub number: u32,
    pub state: JobState,
    /// It was stopped so as to go on later.
    pub is_requeued: bool,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// The first is where the script ran.
    pub nodes: Vec<String>,
    pub partition: Option<String>,
    pub time_limit_s: Option<Option<u64>>,
    pub started_ms: u64,
    pub ended_ms: u64,
    pub cpus: u32,
    pub mem_mib: u64,
    pub gpus: u32,
    /// The cores, MiB and GPUs of all its nodes.
    pub given: [u64; 3],
    pub suspended_ms: u64,
    /// On its first node.
    pub usage: Option<UsageView>,
    /// The mean use in percent and the peak MiB of that node's GPUs, each added up.
    pub gpu_use: Option<(u32, u64)>,
    /// The processor time and peak memory on its other nodes, each added up.
    pub elsewhere: Used,
    pub cancelled_by: Option<String>,
    /// The parts of its steps, each with the name of its node.
    pub steps: Vec<(String, StepRecord)>,
    /// The numbers of those that have not ended on every node.
    pub running_steps: Vec<u32>,
}

impl Daemon {
    /// Oldest first.
    pub fn unfinished_jobs(&self) -> Result<Vec<JobView>> {
        Ok(self.jobs(&ListJobs { filter: Filter::default(), ended: EndedJobs::None, latest: None, is_brief: false })?.0)
    }

    /// Oldest first.
    pub fn jobs(&self, request: &ListJobs) -> Result<(Vec<JobView>, Listed)> {
        let mut jobs = Vec::new();
        let listed = self.for_each_page(request, |page| {
            jobs.extend(page);
            Ok::<_, Error>(())
        })?;
        Ok((jobs, listed))
    }

    /// Takes each page while the node makes the next.
    pub fn for_each_page<E: From<ClientError>>(
        &self,
        request: &ListJobs,
        take: impl FnMut(Vec<JobView>) -> Result<(), E>,
    ) -> Result<Listed, E> {
        self.send(request)?.try_receive_each(Some(ANSWER_LIMIT), take)
    }

    /// This user's jobs whose names fit a pattern, oldest first. If the queue has none, the latest in the records.
    pub fn own_jobs_named(&self, pattern: &str) -> Result<Vec<JobView>> {
        let filter = Filter { users: vec![USER_NAME.clone()], names: vec![pattern.into()], ..Filter::default() };
        // The node also takes `?` to be wild, so it may send more.
        let list = |ended, latest| {
            self.jobs(&ListJobs { filter: filter.clone(), ended, latest, is_brief: false }).map(|(mut jobs, listed)| {
                jobs.retain(|job| matches_pattern(pattern, &job.name));
                (jobs, listed)
            })
        };
        let (recent, _) = list(EndedJobs::Recent, None)?;
        if !recent.is_empty() {
            return Ok(recent);
        }
        let (recorded, listed) = list(EndedJobs::All, Some(limits::DEPENDENCIES))?;
        listed.incomplete.map_or(Ok(recorded), Err)
    }

    /// The latest attempt to end of each of these jobs and tasks. An array stands for all its tasks.
    pub fn last_attempts(
        &self,
        jobs: &[(JobNumber, Option<u32>)],
        since: WallTime,
        gaps: &mut Gaps,
    ) -> Result<LastAttempts> {
        let filter = |jobs: &[_]| Filter { jobs: jobs.into(), since, ..Filter::default() };
        self.last_attempts_matching(jobs.chunks(FILTER_IDS).map(filter), gaps)
    }

    /// Of each job and task, the latest attempt that one of these filters admits.
    pub fn last_attempts_matching(
        &self,
        filters: impl Iterator<Item = Filter>,
        gaps: &mut Gaps,
    ) -> Result<LastAttempts> {
        self.gather_attempts(filters, |entry| (entry.id, entry.task), gaps)
    }

    /// Every attempt of these jobs that has ended, by job and task, and then in order.
    pub fn all_attempts(&self, jobs: &[JobNumber], gaps: &mut Gaps) -> Result<AllAttempts> {
        let filter = |jobs: &[_]| Filter { jobs: jobs.iter().map(|job| (*job, None)).collect(), ..Filter::default() };
        let key = |entry: &Entry| ((entry.id, entry.task), entry.attempt);
        let all = self.gather_attempts(jobs.chunks(FILTER_IDS).map(filter), key, gaps)?;
        Ok(all.into_iter().sorted_by_key(|(key, _)| *key).map(|((task, _), attempt)| (task, attempt)).into_group_map())
    }

    /// Joins the entries that have the same key.
    fn gather_attempts<K: Eq + Hash>(
        &self,
        filters: impl Iterator<Item = Filter>,
        key: fn(&Entry) -> K,
        gaps: &mut Gaps,
    ) -> Result<HashMap<K, Rc<LastAttempt>>> {
        let mut attempts: HashMap<_, LastAttempt> = HashMap::new();
        for filter in filters {
            let filter = Filter { has_placeholders: true, ..filter };
            let ask = |before, count| self.call_cluster(&GetHistory { filter: filter.clone(), before, count });
            for_each_entry(usize::MAX, gaps, ask, |(node, entry)| {
                if let Some(node) = node {
                    attempts.entry(key(&entry)).or_default().add(node, entry);
                }
            })?;
        }
        Ok(attempts.into_iter().map(|(key, last)| (key, last.into())).collect())
    }

    /// The attempts of these jobs that run, as they are now. Also returns the nodes that did not answer.
    pub fn running_attempts(&self, jobs: &[JobNumber]) -> Result<(LastAttempts, Vec<String>)> {
        let (mut attempts, mut silent) = (HashMap::<_, LastAttempt>::new(), Vec::new());
        for jobs in jobs.chunks(FILTER_IDS) {
            let mut client = self.send(&ListRunning { jobs: jobs.into() })?;
            silent.extend(client.receive_each(Some(ANSWER_LIMIT), |page| {
                for RunningView { node, mut entry, running_steps } in page {
                    let (last, number) = (attempts.entry((entry.id, entry.task)).or_default(), entry.attempt);
                    let running: Vec<u32> = running_steps.iter().map(|step| step.number).collect();
                    entry.steps.extend(running_steps);
                    last.add(node, entry);
                    last.running_steps.extend(running.into_iter().filter(|_| last.number == number));
                }
            })?);
        }
        Ok((attempts.into_iter().map(|(task, last)| (task, last.into())).collect(), silent))
    }

    /// By job, of those whose commands this user may see.
    pub fn commands(&self, jobs: &[JobNumber], gaps: &mut Gaps) -> Result<HashMap<u64, Vec<String>>> {
        let mut commands = HashMap::new();
        for jobs in jobs.chunks(FILTER_IDS) {
            let mut client = self.send(&ListCommands { jobs: jobs.into() })?;
            gaps.add_reason(client.receive_each(Some(ANSWER_LIMIT), |it| _ = commands.insert(it.job, it.words))?);
        }
        Ok(commands)
    }
}

/// The latest entries, oldest first, and whether there are earlier ones. `ask` takes a cursor and a count.
pub fn latest_entries<T>(
    limit: usize,
    gaps: &mut Gaps,
    ask: impl Fn(Option<Cursor>, usize) -> Result<Page<T>, ClientError>,
) -> Result<(Vec<T>, bool)> {
    let mut entries = Vec::new();
    // One more than the limit shows whether anything is left out.
    for_each_entry(limit + 1, gaps, ask, |entry| entries.push(entry))?;
    let has_earlier = entries.len() > limit;
    entries.truncate(limit);
    entries.reverse();
    Ok((entries, has_earlier))
}

fn for_each_entry<T>(
    mut wanted: usize,
    gaps: &mut Gaps,
    ask: impl Fn(Option<Cursor>, usize) -> Result<Page<T>, ClientError>,
    mut take: impl FnMut(T),
) -> Result<()> {
    let mut before = None;
    loop {
        let page = ask(before, wanted.min(PAGE_ENTRIES))?;
        (before, wanted) = (page.next, wanted.saturating_sub(page.entries.len()));
        gaps.add(page.incomplete);
        page.entries.into_iter().for_each(&mut take);
        if before.is_none() || wanted == 0 {
            return Ok(());
        }
    }
}

impl LastAttempt {
    /// The entries of a task's attempts, and of each attempt's nodes, may come in any order.
    fn add(&mut self, node: String, entry: Entry) {
        if entry.attempt < self.number {
            return;
        } else if entry.attempt > self.number {
            let (started_ms, ended_ms) = (entry.started.0, entry.ended.0);
            *self = Self { number: entry.attempt, started_ms, ended_ms, ..Self::default() };
        }
        self.steps.extend(entry.steps.into_iter().map(|part| (node.clone(), part)));
        let here = [entry.cpus.into(), entry.mem_mib, entry.gpus.len() as u64];
        self.given = [0, 1, 2].map(|part| self.given[part].saturating_add(here[part]));
        if entry.is_placeholder {
            let add = |sum: Option<u64>, more: Option<u64>| sum.into_iter().chain(more).reduce(u64::saturating_add);
            self.elsewhere.cpu_ms = add(self.elsewhere.cpu_ms, entry.cpu_ms);
            self.elsewhere.peak_mem_mib = add(self.elsewhere.peak_mem_mib, entry.peak_mem_mib);
            return self.nodes.push(node);
        }
        (self.is_requeued, self.partition, self.time_limit_s) =
            (entry.is_requeued, entry.partition, entry.time_limit_s);
        self.suspended_ms = entry.ended.0.saturating_sub(entry.started.0).saturating_sub(entry.span_ms);
        let read = entry.gpus.iter().filter_map(|(_, gpu)| Some((gpu.mean_use_percent? as u32, gpu.peak_mem_mib?)));
        self.gpu_use = read.reduce(|sum, gpu| (sum.0.saturating_add(gpu.0), sum.1.saturating_add(gpu.1)));
        self.nodes.insert(0, node);
        self.gpus = entry.gpus.len() as u32;
        let Entry { state, exit_code, cpus, mem_mib, cpu_ms, peak_mem_mib, read_bytes, written_bytes, .. } = entry;
        (self.state, self.exit_code, self.cpus, self.mem_mib) = (state, exit_code, cpus, mem_mib);
        (self.started_ms, self.ended_ms, self.cancelled_by) = (entry.started.0, entry.ended.0, entry.cancelled_by);
        self.usage = Some(UsageView { cpu_time_ms: cpu_ms, peak_mem_mib, read_bytes, written_bytes, gpus: Vec::new() });
        self.signal = match entry.cause {
            Some(Cause::Signal(number)) => Some(number),
            Some(Cause::Exited) => None,
            _ => exit_code.filter(|code| *code > 128).map(|code| code - 128),
        };
    }
}
