//! What ran on this node and what it used, and the gathering of that from every node.
//!
//! None of it is gossiped. An attempt's entry is stored in the same commit as its ending, so it costs no sync of its own.

mod entries;
mod hours;
mod local;
mod recorder;
mod report;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use futures::{StreamExt, stream};
use peerq_api::history::{Cursor, Entry, Filter, HistoryPage, PAGE_ENTRIES, ReportData, UsageTotals};
use peerq_gossip::{Member, NodeId, WallTime};
use peerq_model::{Allocation, Cause, JobState, Result, Summary};
use peerq_sizing::Trace;

use self::local::{LATEST, kept_since, time_before};
use crate::{
    cluster::{
        calls::{Call, CountEntries, ListEntries, ListRuns, Page, SumUsage},
        rpc::Rpc,
    },
    core::Core,
};

pub use entries::Series;
pub use local::{LocalHistory, keep_pruning};
pub use recorder::{Recorder, keep_sampling};

const NODES_AT_ONCE: usize = 32;
/// A wider job is judged by its first so many nodes.
const MAX_RUNNERS: usize = 64;

/// Asks every node for its history, and says whose is missing.
pub struct History {
    core: Core,
    rpc: Rc<Rpc>,
}

impl History {
    pub fn new(core: Core, rpc: Rc<Rpc>) -> Self {
        Self { core, rpc }
    }

    /// Passes on each node's items, up to `enough` of them. Returns the names of the nodes that did not give them all.
    async fn ask_each<T, C: Call<Reply = Page<T>>>(
        &self,
        runners: Vec<NodeId>,
        (from, enough): (Cursor, usize),
        call: &impl Fn(Cursor) -> C,
        mut on_answer: impl FnMut(NodeId, Vec<T>),
    ) -> Vec<String> {
        let ask = move |runner: NodeId| async move {
            let is_there = self.core.read(|peer| peer.gossip().members().is_current(runner));
            let (mut all, mut before) = (Vec::new(), is_there.then_some(from)?);
            loop {
                let (items, next) = self.rpc.call(runner, call(before)).await.ok()?;
                all.extend(items);
                match next {
                    Some(next) if next < before && all.len() < enough => before = next,
                    _ => return Some(all),
                }
            }
        };
        let asking = stream::iter(runners).map(move |runner| async move { (runner, ask(runner).await) });
        let (mut answers, mut missing) = (asking.buffer_unordered(NODES_AT_ONCE), Vec::new());
        while let Some((runner, answer)) = answers.next().await {
            missing.extend(answer.is_none().then(|| self.core.name_of(runner)));
            on_answer(runner, answer.unwrap_or_default());
        }
        missing.sort();
        missing
    }

    pub async fn entries(&self, filter: &Filter, before: Option<Cursor>, count: usize) -> HistoryPage {
        let (before, count) = (before.unwrap_or(LATEST), count.min(PAGE_ENTRIES));
        let mut entries = never_run(&self.core, filter, before, count);
        let call = |before| ListEntries { filter: filter.clone(), before, count };
        let add = |runner, found: Vec<Entry>| {
            let name = self.core.name_of(runner);
            entries.extend(found.into_iter().map(|entry| (Some(name.clone()), entry)));
            entries.sort_by_key(|(_, entry)| Reverse(entry.cursor()));
            // Two nodes can give the same cursor, and the next page starts past it.
            let last = entries.get(count.saturating_sub(1)).map(|(_, entry)| entry.cursor());
            entries.retain(|(_, entry)| Some(entry.cursor()) >= last);
        };
        let missing = self.ask_each(runners(&self.core, filter), (before, count), &call, add).await;
        HistoryPage { entries, missing }
    }

    pub async fn usage(&self, filter: &Filter) -> UsageTotals {
        let mut totals = hours::Totals::new();
        let call = |before| SumUsage { filter: filter.clone(), before };
        let add = |_, sums: Vec<_>| sums.into_iter().for_each(|(key, hours)| *totals.entry(key).or_default() += hours);
        let missing = self.ask_each(runners(&self.core, filter), (LATEST, usize::MAX), &call, add).await;
        UsageTotals { totals: totals.into_iter().collect(), missing, kept_since: kept_since(&self.core) }
    }

    /// How many of the cluster's entries are older than `age`, and the nodes that may have more and did not answer.
    pub async fn count_older(&self, age: Duration) -> (usize, Vec<String>) {
        let until = time_before(age);
        let (everyone, before) = (Filter { since: WallTime(0), until, user: None, account: None }, (until, u64::MAX));
        let mut count = never_run(&self.core, &everyone, before, usize::MAX).len();
        let is_old = |member: &&Member| member.joined <= until;
        let runners = self.core.read(|peer| peer.gossip().members().current().filter(is_old).map(Member::id).collect());
        let add = |_, counts: Vec<usize>| count = counts.into_iter().fold(count, usize::saturating_add);
        let silent = self.ask_each(runners, (before, usize::MAX), &|before| CountEntries { before }, add).await;
        (count, silent)
    }

    /// `job_state` is the state that the job is shown with.
    pub async fn report_data(&self, job: &Summary, task: Option<u32>, job_state: JobState) -> Result<ReportData> {
        report::check_task(job, task)?;
        let (found, missing) = self.find_runs(job, task).await;
        Ok(self.core.read(|peer| report::assemble(peer, job, task, job_state, &found, missing)))
    }

    /// Each task's last attempt, in the order of the job's nodes; and the nodes that did not answer.
    async fn find_runs(&self, job: &Summary, task: Option<u32>) -> (Vec<(NodeId, Entry, Trace)>, Vec<String>) {
        let is_single = job.info.request.array.is_none() && !job.class().is_gang();
        let skipped = if is_single { job.nodes.len().saturating_sub(1) } else { 0 };
        let runners =
            job.nodes.iter().copied().skip(skipped).take(if task.is_some() { usize::MAX } else { MAX_RUNNERS });
        let (call, mut found) = (|_| ListRuns { job: job.key, task }, Vec::<(NodeId, Entry, Trace)>::new());
        let add = |runner, runs: Vec<_>| found.extend(runs.into_iter().map(|(entry, trace)| (runner, entry, trace)));
        let missing = self.ask_each(runners.collect(), (LATEST, 0), &call, add).await;
        let attempts: BTreeSet<_> = found.iter().map(|(_, entry, _)| (entry.task, entry.attempt)).collect();
        let last_attempts = BTreeMap::from_iter(attempts);
        found.retain(|(_, entry, _)| last_attempts[&entry.task] == entry.attempt);
        found.sort_by_key(|(runner, ..)| job.nodes.iter().position(|other| other == runner));
        if found.is_empty() && is_single {
            found.extend(self.core.read(|peer| report::from_summary(peer.gossip().state(), job)));
        }
        (found, missing)
    }
}

/// Every member, and each former one that ran something in the range: its history has gone with it.
fn runners(core: &Core, filter: &Filter) -> Vec<NodeId> {
    let since = filter.since.max(kept_since(core));
    core.read(|peer| {
        let members = peer.gossip().members();
        let mut runners: Vec<NodeId> = members.current().map(|member| member.id()).collect();
        if members.ever().count() > runners.len() {
            let is_in_range =
                |job: &Summary| job.ended.is_none_or(|ended| ended >= since) && job.info.submitted < filter.until;
            let jobs = peer.gossip().state().queue.all().filter(|job| is_in_range(job));
            runners.extend(jobs.flat_map(|job| &job.nodes).filter(|&&runner| !members.is_current(runner)));
            // Who ran the jobs that have been pruned is not known.
            let pruned = peer.gossip().state().queue.pruned_through().filter(|&through| through >= since);
            runners.extend(members.ever().filter(|it| Some(it.joined) <= pruned).map(|member| member.id()));
            runners.sort_unstable();
            runners.dedup();
        }
        runners
    })
}

/// Jobs that ended without running are in no runner's history.
fn never_run(core: &Core, filter: &Filter, before: Cursor, count: usize) -> Vec<(Option<String>, Entry)> {
    let range = filter.since.max(kept_since(core))..filter.until;
    let is_wanted = |job: &Summary| {
        let is_unrun = |cause: &Cause| job.nodes.is_empty() || (cause.nothing_ran() && !job.has_run);
        job.ended.is_some_and(|ended| range.contains(&ended) && ended <= before.0)
            && job.outcome.as_ref().is_some_and(|outcome| is_unrun(&outcome.cause))
            && filter.admits(&job.info.user.name, job.class().payer.account.as_deref())
    };
    core.read(|peer| {
        let jobs = peer.gossip().state().queue.all().filter(|job| is_wanted(job));
        let mut jobs: Vec<_> = jobs.map(|job| (Reverse((job.ended, entries::serial(job.key))), job)).collect();
        jobs.sort_unstable_by_key(|(cursor, _)| *cursor);
        let found = jobs.into_iter().filter_map(|(_, job)| entries::summarised(job, Allocation::default(), Vec::new()));
        let found = found.filter(|entry| entry.cursor() < before).take(count);
        found.map(|entry| (None, Entry { attempt: 0, ..entry })).collect()
    })
}
