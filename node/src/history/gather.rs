//! Asks every node for its share of history, and says whose is missing.

use std::{cmp::Reverse, rc::Rc, time::Duration};

use futures::{Stream, StreamExt, stream};
use peerq_api::history::{Entry, Filter, HistoryPage, Hours, Mark, PAGE_ENTRIES, UsageKey, UsageTotals};
use peerq_gossip::{NodeId, WallTime};
use peerq_placement::model::{Allocation, Cause, Summary};
use serde::de::DeserializeOwned;

use super::{
    answers::{LATEST, Question, Share},
    entries, hours, kept_since,
};
use crate::{
    calls::{self, Call},
    clock,
    node::Node,
};

const NODES_AT_ONCE: usize = 32;

/// Each node's items, up to `enough` of them, or `None` if it did not give them all.
pub(super) fn ask_each<'a, T: DeserializeOwned + 'a>(
    node: &'a Rc<Node>,
    runners: Vec<NodeId>,
    (from, enough): (Mark, usize),
    question: &'a impl Fn(Mark) -> Question,
) -> impl Stream<Item = (NodeId, Option<Vec<T>>)> + 'a {
    let ask = move |runner: NodeId| async move {
        let is_there = node.peer.borrow().gossip().members().is_current(runner);
        let (mut all, mut before) = (Vec::new(), is_there.then_some(from)?);
        loop {
            let share = calls::call::<Share<T>>(node, runner, &Call::History(question(before))).await;
            let (items, next) = share.ok()?.0.ok()?;
            all.extend(items);
            match next {
                Some(next) if next < before && all.len() < enough => before = next,
                _ => return Some(all),
            }
        }
    };
    stream::iter(runners).map(move |runner| async move { (runner, ask(runner).await) }).buffer_unordered(NODES_AT_ONCE)
}

pub async fn history(node: &Rc<Node>, filter: &Filter, before: Option<Mark>, count: usize) -> HistoryPage {
    let (before, count) = (before.unwrap_or(LATEST), count.min(PAGE_ENTRIES));
    let mut page = HistoryPage { entries: never_run(node, filter, before, count), missing: Vec::new() };
    let question = |before| Question::Entries { filter: filter.clone(), before, count };
    let mut shares = ask_each::<Entry>(node, runners(node, filter), (before, count), &question);
    while let Some((runner, share)) = shares.next().await {
        let name = node.name_of(runner);
        page.missing.extend(share.is_none().then(|| name.clone()));
        page.entries.extend(share.into_iter().flatten().map(|entry| (Some(name.clone()), entry)));
        page.entries.sort_by_key(|(_, entry)| Reverse(entry.mark()));
        // Two nodes can give the same mark, and the next page starts past it.
        let last = page.entries.get(count.saturating_sub(1)).map(|(_, entry)| entry.mark());
        page.entries.retain(|(_, entry)| Some(entry.mark()) >= last);
    }
    page.missing.sort();
    page
}

pub async fn usage(node: &Rc<Node>, filter: &Filter) -> UsageTotals {
    let (mut totals, mut missing) = (hours::Totals::new(), Vec::new());
    let question = |before| Question::Usage { filter: filter.clone(), before };
    let mut shares = ask_each::<(UsageKey, Hours)>(node, runners(node, filter), (LATEST, usize::MAX), &question);
    while let Some((runner, share)) = shares.next().await {
        missing.extend(share.is_none().then(|| node.name_of(runner)));
        share.into_iter().flatten().for_each(|(key, hours)| *totals.entry(key).or_default() += hours);
    }
    missing.sort();
    UsageTotals { totals: totals.into_iter().collect(), missing, kept_since: kept_since(node) }
}

/// How many of the cluster's entries are older than `age`, and the nodes that may have more and did not answer.
pub async fn count_older(node: &Rc<Node>, age: Duration) -> (usize, Vec<String>) {
    let until = WallTime(clock::wall().0.saturating_sub(age.as_millis().try_into().unwrap_or(u64::MAX)));
    let (everyone, before) = (Filter { since: WallTime(0), until, user: None, account: None }, (until, u64::MAX));
    let (mut count, mut silent) = (never_run(node, &everyone, before, usize::MAX).len(), Vec::new());
    let runners = {
        let peer = node.peer.borrow();
        peer.gossip().members().current().filter(|member| member.joined <= until).map(|member| member.id()).collect()
    };
    let question = |before| Question::Count { before };
    let mut shares = ask_each::<usize>(node, runners, (before, usize::MAX), &question);
    while let Some((runner, share)) = shares.next().await {
        silent.extend(share.is_none().then(|| node.name_of(runner)));
        count = share.into_iter().flatten().fold(count, usize::saturating_add);
    }
    silent.sort();
    (count, silent)
}

/// Every member, and each former one that ran something in the range: its share has gone with it.
fn runners(node: &Node, filter: &Filter) -> Vec<NodeId> {
    let (peer, since) = (node.peer.borrow(), filter.since.max(kept_since(node)));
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
}

/// Jobs that ended without running are in no runner's share.
fn never_run(node: &Node, filter: &Filter, before: Mark, count: usize) -> Vec<(Option<String>, Entry)> {
    let (peer, range) = (node.peer.borrow(), filter.since.max(kept_since(node))..filter.until);
    let is_wanted = |job: &Summary| {
        let is_unrun = |cause: &Cause| job.nodes.is_empty() || (cause.nothing_ran() && !job.has_run);
        job.ended.is_some_and(|ended| range.contains(&ended) && ended <= before.0)
            && job.outcome.as_ref().is_some_and(|outcome| is_unrun(&outcome.cause))
            && filter.admits(&job.info.user.name, job.class().payer.account.as_deref())
    };
    let jobs = peer.gossip().state().queue.all().filter(|job| is_wanted(job));
    let mut jobs: Vec<_> = jobs.map(|job| (Reverse((job.ended, entries::serial(job.key))), job)).collect();
    jobs.sort_unstable_by_key(|(mark, _)| *mark);
    let found = jobs.into_iter().filter_map(|(_, job)| entries::summarised(job, Allocation::default(), Vec::new()));
    found.filter(|entry| entry.mark() < before).take(count).map(|entry| (None, Entry { attempt: 0, ..entry })).collect()
}
