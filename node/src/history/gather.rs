//! Asks every node for its history, and says whose is missing.

use std::{cmp::Reverse, collections::BTreeMap, rc::Rc, time::Duration};

use futures::{Stream, StreamExt, stream};
use peerq_api::history::{Cursor, Entry, Filter, HistoryPage, PAGE_ENTRIES, ReportData, UsageTotals};
use peerq_gossip::{NodeId, WallTime};
use peerq_model::{Allocation, Cause, JobState, Result, Summary};
use peerq_sizing::Trace;

use super::{
    entries, hours,
    local::LATEST,
    report,
    retention::{kept_since, time_before},
};
use crate::{
    cluster::{
        calls::{Call, CountEntries, ListEntries, ListRuns, Page, SumUsage},
        rpc::Rpc,
    },
    core::Core,
};

const NODES_AT_ONCE: usize = 32;
/// A wider job is judged by its first so many nodes.
const MAX_RUNNERS: usize = 64;

pub struct History {
    core: Core,
    rpc: Rc<Rpc>,
}

impl History {
    pub fn new(core: Core, rpc: Rc<Rpc>) -> Self {
        Self { core, rpc }
    }

    /// Each node's items, up to `enough` of them, or `None` if it did not give them all.
    fn ask_each<'a, T: 'a, C: Call<Reply = Page<T>>>(
        &'a self,
        runners: Vec<NodeId>,
        (from, enough): (Cursor, usize),
        call: &'a impl Fn(Cursor) -> C,
    ) -> impl Stream<Item = (NodeId, Option<Vec<T>>)> + 'a {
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
        stream::iter(runners)
            .map(move |runner| async move { (runner, ask(runner).await) })
            .buffer_unordered(NODES_AT_ONCE)
    }

    pub async fn entries(&self, filter: &Filter, before: Option<Cursor>, count: usize) -> HistoryPage {
        let (before, count) = (before.unwrap_or(LATEST), count.min(PAGE_ENTRIES));
        let mut page = HistoryPage { entries: never_run(&self.core, filter, before, count), missing: Vec::new() };
        let call = |before| ListEntries { filter: filter.clone(), before, count };
        let mut answers = self.ask_each(runners(&self.core, filter), (before, count), &call);
        while let Some((runner, answer)) = answers.next().await {
            let name = self.core.name_of(runner);
            page.missing.extend(answer.is_none().then(|| name.clone()));
            page.entries.extend(answer.into_iter().flatten().map(|entry| (Some(name.clone()), entry)));
            page.entries.sort_by_key(|(_, entry)| Reverse(entry.cursor()));
            // Two nodes can give the same cursor, and the next page starts past it.
            let last = page.entries.get(count.saturating_sub(1)).map(|(_, entry)| entry.cursor());
            page.entries.retain(|(_, entry)| Some(entry.cursor()) >= last);
        }
        page.missing.sort();
        page
    }

    pub async fn usage(&self, filter: &Filter) -> UsageTotals {
        let (mut totals, mut missing) = (hours::Totals::new(), Vec::new());
        let call = |before| SumUsage { filter: filter.clone(), before };
        let mut answers = self.ask_each(runners(&self.core, filter), (LATEST, usize::MAX), &call);
        while let Some((runner, answer)) = answers.next().await {
            missing.extend(answer.is_none().then(|| self.core.name_of(runner)));
            answer.into_iter().flatten().for_each(|(key, hours)| *totals.entry(key).or_default() += hours);
        }
        missing.sort();
        UsageTotals { totals: totals.into_iter().collect(), missing, kept_since: kept_since(&self.core) }
    }

    /// How many of the cluster's entries are older than `age`, and the nodes that may have more and did not answer.
    pub async fn count_older(&self, age: Duration) -> (usize, Vec<String>) {
        let until = time_before(age);
        let (everyone, before) = (Filter { since: WallTime(0), until, user: None, account: None }, (until, u64::MAX));
        let (mut count, mut silent) = (never_run(&self.core, &everyone, before, usize::MAX).len(), Vec::new());
        let runners = self.core.read(|peer| {
            peer.gossip()
                .members()
                .current()
                .filter(|member| member.joined <= until)
                .map(|member| member.id())
                .collect()
        });
        let call = |before| CountEntries { before };
        let mut answers = self.ask_each(runners, (before, usize::MAX), &call);
        while let Some((runner, answer)) = answers.next().await {
            silent.extend(answer.is_none().then(|| self.core.name_of(runner)));
            count = answer.into_iter().flatten().fold(count, usize::saturating_add);
        }
        silent.sort();
        (count, silent)
    }

    /// `job_state` is the state that the job is shown with.
    pub async fn report_data(&self, job: &Summary, task: Option<u32>, job_state: JobState) -> Result<ReportData> {
        report::check_task(job, task)?;
        let (found, missing) = self.find_runs(job, task).await;
        Ok(self.core.read(|peer| report::assemble(peer, job, task, job_state, &found, missing)))
    }

    /// Each task's last attempt, in the order of the job's nodes; and the nodes that did not answer.
    async fn find_runs(&self, job: &Summary, task: Option<u32>) -> (Vec<(NodeId, Entry, Trace)>, Vec<NodeId>) {
        let is_single = job.info.request.array.is_none() && !job.class().is_gang();
        let skipped = if is_single { job.nodes.len().saturating_sub(1) } else { 0 };
        let runners =
            job.nodes.iter().copied().skip(skipped).take(if task.is_some() { usize::MAX } else { MAX_RUNNERS });
        let call = |_| ListRuns { job: job.key, task };
        let mut answers = self.ask_each(runners.collect(), (LATEST, 0), &call);
        let (mut found, mut missing, mut attempts) = (Vec::new(), Vec::new(), BTreeMap::new());
        while let Some((runner, answer)) = answers.next().await {
            missing.extend(answer.is_none().then_some(runner));
            for (entry, trace) in answer.into_iter().flatten() {
                attempts
                    .entry(entry.task)
                    .and_modify(|last: &mut u32| *last = entry.attempt.max(*last))
                    .or_insert(entry.attempt);
                found.push((runner, entry, trace));
            }
        }
        found.retain(|(_, entry, _)| attempts[&entry.task] == entry.attempt);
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
        found
            .filter(|entry| entry.cursor() < before)
            .take(count)
            .map(|entry| (None, Entry { attempt: 0, ..entry }))
            .collect()
    })
}
