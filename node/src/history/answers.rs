//! A runner's answers about its own share of history.
//!
//! Each looks at a bounded number of rows and says where it stopped, so that it fits the time limit of a call however
//! long the history is.

use std::{cmp::Reverse, collections::BTreeMap, io};

use peerq_api::history::{Entry, Filter, Hours, Mark, PAGE_ENTRIES, UsageKey};
use peerq_gossip::WallTime;
use peerq_net::write_frame;
use peerq_placement::model::{ClaimId, JobKey, JobState};
use peerq_sizing::Trace;
use serde::{Deserialize, Serialize};
use tokio::task::yield_now;

use super::{SLICE_ROWS, entries, hours, kept_since, sampler::Series};
use crate::{calls::Pipe, node::Node};

const ROWS_PER_ANSWER: usize = 20_000;
/// Of an array's tasks on one node, a report looks at this many, and is sent a few of them.
const MAX_TASKS_SEEN: usize = 20_000;
const MAX_TASKS_SENT: usize = 32;
pub const LATEST: Mark = (WallTime(u64::MAX), u64::MAX);

/// Each is answered by a [`Share`] of what it names.
#[derive(Serialize, Deserialize)]
pub enum Question {
    /// [`Entry`], the latest first.
    Entries { filter: Filter, before: Mark, count: usize },
    /// `(UsageKey, Hours)`.
    Usage { filter: Filter, before: Mark },
    /// `(Entry, Trace)`, for the last attempt of each task.
    Runs { job: JobKey, task: Option<u32> },
    /// `usize`, which counts entries.
    Count { before: Mark },
}

/// With the mark from which to ask again, if there may be more.
pub type Share<T> = Result<(Vec<T>, Option<Mark>), String>;

pub async fn answer(node: &Node, question: Question, stream: &mut impl Pipe) -> io::Result<()> {
    match question {
        Question::Entries { filter, before, count } => {
            write_frame(stream, &list(node, &filter, before, count).await).await
        }
        Question::Usage { filter, before } => write_frame(stream, &add_up(node, &filter, before).await).await,
        Question::Runs { job, task } => write_frame(stream, &runs(node, job, task).await).await,
        Question::Count { before } => write_frame(stream, &count(node, before).await).await,
    }
}

/// Hands over the entries before a mark, the latest first, until `visit` returns false or the answer has had its rows.
/// Returns the mark from which to go on.
async fn scan(
    node: &Node,
    since: WallTime,
    mut before: Mark,
    mut visit: impl FnMut(Entry) -> bool,
) -> Result<Option<Mark>, String> {
    let since = since.max(kept_since(node));
    for _ in 0..ROWS_PER_ANSWER / SLICE_ROWS {
        let (mut slice, next) =
            node.store.borrow().entries_before(before, since, SLICE_ROWS).map_err(|it| it.to_string())?;
        let is_in_slice =
            |it: &Entry| it.mark() < before && it.ended >= since && next.is_none_or(|next| it.mark() > next);
        slice.extend(entries::unsaved(node).into_iter().filter(is_in_slice));
        slice.sort_by_key(|entry| Reverse(entry.mark()));
        let wants_more = slice.into_iter().all(&mut visit);
        let Some(next) = next.filter(|_| wants_more) else { return Ok(None) };
        before = next;
        yield_now().await;
    }
    Ok(Some(before))
}

async fn list(node: &Node, filter: &Filter, before: Mark, count: usize) -> Share<Entry> {
    let mut found = Vec::new();
    let next = scan(node, filter.since, before.min((filter.until, 0)), |entry| {
        if !entry.is_placeholder && filter.admits(&entry.user, entry.account.as_deref()) {
            found.push(entry);
        }
        found.len() < count.min(PAGE_ENTRIES)
    });
    let next = next.await?;
    Ok((found, next))
}

async fn count(node: &Node, before: Mark) -> Share<usize> {
    let mut count = 0;
    let next = scan(node, WallTime(0), before, |entry| {
        count += usize::from(!entry.is_placeholder);
        true
    });
    let next = next.await?;
    Ok((vec![count], next))
}

async fn add_up(node: &Node, filter: &Filter, before: Mark) -> Share<(UsageKey, Hours)> {
    let mut totals = hours::Totals::new();
    // What ends after the first slice is read has a later mark than the rest, and so counts only here.
    entries::running(node, |_| before == LATEST).iter().for_each(|entry| hours::count(&mut totals, entry, filter));
    let next = scan(node, filter.since, before, |entry| {
        hours::count(&mut totals, &entry, filter);
        true
    });
    let next = next.await?;
    Ok((totals.into_iter().collect(), next))
}

async fn runs(node: &Node, job: JobKey, task: Option<u32>) -> Share<(Entry, Trace)> {
    let is_wanted = |its_job, its_task| its_job == job && (task.is_none() || its_task == task);
    let mut seen = entries::running(node, |attempt| is_wanted(attempt.job, attempt.task));
    seen.extend(entries::unsaved(node).into_iter().filter(|entry| is_wanted(entry.job, entry.task)));
    let (mut before, oldest) = (Some((task.unwrap_or(u32::MAX), LATEST)), kept_since(node));
    for _ in 0..MAX_TASKS_SEEN / SLICE_ROWS {
        let Some(mark) = before else { break };
        let slice = node.store.borrow().entries_of(job, task.unwrap_or(0), mark, SLICE_ROWS);
        let (slice, next) = slice.map_err(|error| error.to_string())?;
        seen.extend(slice.into_iter().filter(|entry| entry.ended >= oldest));
        before = next;
        yield_now().await;
    }
    seen.sort_by_key(|entry| (entry.attempt, entry.state.is_final()));
    let latest: BTreeMap<Option<u32>, &Entry> = seen.iter().map(|entry| (entry.task, entry)).collect();
    let trace = |entry: &Entry| {
        let (claim, sampler) = (ClaimId(entry.serial), node.sampler.borrow());
        let series: Option<Series> = sampler.series(claim).cloned().or_else(|| node.store.borrow().trace(claim));
        series.unwrap_or_default().trace
    };
    let chosen = telling(latest.into_values().collect()).into_iter().enumerate();
    Ok((chosen.map(|(place, it)| (it.clone(), if place == 0 { trace(it) } else { Trace::default() })).collect(), None))
}

/// The longest task first, then those that set the advice, and then an even choice of the rest for their spread.
fn telling(tasks: Vec<&Entry>) -> Vec<&Entry> {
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
