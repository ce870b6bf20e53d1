//! A runner's own share of history: its answers about it, and its pruning.
//!
//! An answer looks at a bounded number of rows and says where it stopped, so that it fits the time limit of a call however
//! long the history is.

use std::{cmp::Reverse, collections::BTreeMap, rc::Rc, time::Duration};

use peerq_api::history::{Cursor, Entry, Filter, Hours, PAGE_ENTRIES, UsageKey};
use peerq_gossip::WallTime;
use peerq_model::{ClaimId, Error, JobKey, JobState, Result};
use peerq_placement::Attempt;
use peerq_sizing::Trace;
use tokio::{task::yield_now, time::sleep};

use super::{hours, recorder::Recorder};
use crate::{
    cluster::calls::Page,
    core::{Core, clock},
    store::Store,
};

const ROWS_PER_ANSWER: usize = 20_000;
/// Of an array's tasks on one node, a report looks at this many, and is sent a few of them.
const MAX_TASKS_SEEN: usize = 20_000;
const MAX_TASKS_SENT: usize = 32;
pub const LATEST: Cursor = (WallTime(u64::MAX), u64::MAX);

/// Samples are far larger than entries, so only the latest attempts keep theirs.
const MAX_TRACES: usize = 20_000;
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// Rows read or removed between yields, so that a long history delays no lease.
const SLICE_ROWS: usize = 500;
const PRUNE_PAUSE: Duration = Duration::from_millis(20);

pub struct LocalHistory {
    pub core: Core,
    pub store: Rc<Store>,
    pub recorder: Rc<Recorder>,
}

impl LocalHistory {
    /// The attempts that have ended and are not in the store yet.
    fn unsaved(&self) -> Vec<Entry> {
        self.core.read(|peer| self.recorder.ended(peer.runner().unsaved()))
    }

    fn running(&self, is_wanted: impl Fn(&Attempt) -> bool) -> Vec<Entry> {
        self.core.read(|peer| {
            let machine = peer.gossip().state().machine(self.core.id());
            peer.runner().running().filter(|it| is_wanted(it)).map(|it| self.recorder.running(it, machine)).collect()
        })
    }

    /// Hands over the entries before a cursor, the latest first, until `visit` returns false or the answer has had its rows.
    /// Returns the cursor from which to go on.
    async fn scan(
        &self,
        since: WallTime,
        mut before: Cursor,
        mut visit: impl FnMut(Entry) -> bool,
    ) -> Result<Option<Cursor>> {
        let since = since.max(kept_since(&self.core));
        for _ in 0..ROWS_PER_ANSWER / SLICE_ROWS {
            let (mut slice, next) = self.store.entries_before(before, since, SLICE_ROWS).map_err(Error::failed)?;
            let is_in_slice =
                |it: &Entry| it.cursor() < before && it.ended >= since && next.is_none_or(|next| it.cursor() > next);
            slice.extend(self.unsaved().into_iter().filter(is_in_slice));
            slice.sort_by_key(|entry| Reverse(entry.cursor()));
            let wants_more = slice.into_iter().all(&mut visit);
            let Some(next) = next.filter(|_| wants_more) else { return Ok(None) };
            before = next;
            yield_now().await;
        }
        Ok(Some(before))
    }

    pub async fn list(&self, filter: &Filter, before: Cursor, count: usize) -> Result<Page<Entry>> {
        let mut found = Vec::new();
        let next = self.scan(filter.since, before.min((filter.until, 0)), |entry| {
            if !entry.is_placeholder && filter.admits(&entry.user, entry.account.as_deref()) {
                found.push(entry);
            }
            found.len() < count.min(PAGE_ENTRIES)
        });
        let next = next.await?;
        Ok((found, next))
    }

    pub async fn count(&self, before: Cursor) -> Result<Page<usize>> {
        let mut count = 0;
        let next = self.scan(WallTime(0), before, |entry| {
            count += usize::from(!entry.is_placeholder);
            true
        });
        let next = next.await?;
        Ok((vec![count], next))
    }

    pub async fn usage(&self, filter: &Filter, before: Cursor) -> Result<Page<(UsageKey, Hours)>> {
        let mut totals = hours::Totals::new();
        // What ends after the first slice is read has a later cursor than the rest, and so counts only here.
        self.running(|_| before == LATEST).iter().for_each(|entry| hours::count(&mut totals, entry, filter));
        let next = self.scan(filter.since, before, |entry| {
            hours::count(&mut totals, &entry, filter);
            true
        });
        let next = next.await?;
        Ok((totals.into_iter().collect(), next))
    }

    pub async fn runs(&self, job: JobKey, task: Option<u32>) -> Result<Page<(Entry, Trace)>> {
        let is_wanted = |its_job, its_task| its_job == job && (task.is_none() || its_task == task);
        let mut seen = self.running(|attempt| is_wanted(attempt.job, attempt.task));
        seen.extend(self.unsaved().into_iter().filter(|entry| is_wanted(entry.job, entry.task)));
        let (mut before, oldest) = (Some((task.unwrap_or(u32::MAX), LATEST)), kept_since(&self.core));
        for _ in 0..MAX_TASKS_SEEN / SLICE_ROWS {
            let Some(cursor) = before else { break };
            let slice = self.store.entries_of(job, task.unwrap_or(0), cursor, SLICE_ROWS);
            let (slice, next) = slice.map_err(Error::failed)?;
            seen.extend(slice.into_iter().filter(|entry| entry.ended >= oldest));
            before = next;
            yield_now().await;
        }
        seen.sort_by_key(|entry| (entry.attempt, entry.state.is_final()));
        let latest: BTreeMap<Option<u32>, &Entry> = seen.iter().map(|entry| (entry.task, entry)).collect();
        let trace = |entry: &Entry| self.recorder.trace(ClaimId(entry.serial));
        let chosen = representative(latest.into_values().collect()).into_iter().enumerate();
        let runs = chosen.map(|(place, it)| (it.clone(), if place == 0 { trace(it) } else { Trace::default() }));
        Ok((runs.collect(), None))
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

pub fn time_before(age: Duration) -> WallTime {
    WallTime(clock::wall().0.saturating_sub(age.as_millis().try_into().unwrap_or(u64::MAX)))
}

pub fn kept_since(core: &Core) -> WallTime {
    time_before(core.read(|peer| peer.gossip().state().settings.retention()))
}

/// Removes the history that is older than the cluster's retention.
pub async fn keep_pruning(core: Core, store: Rc<Store>) {
    let mut pause = Duration::ZERO;
    loop {
        sleep(std::mem::replace(&mut pause, PRUNE_INTERVAL)).await;
        // A node that was off may not have heard yet that history is now kept for longer.
        if core.read(|peer| !peer.gossip().has_caught_up() && peer.gossip().members().current().count() > 1) {
            continue;
        }
        loop {
            let pruned = store.prune_history(kept_since(&core), MAX_TRACES, SLICE_ROWS);
            if !pruned.inspect_err(|error| tracing::debug!("cannot prune history: {error}")).unwrap_or(false) {
                break;
            }
            sleep(PRUNE_PAUSE).await;
        }
        release_free_memory();
    }
}

/// glibc would otherwise keep what pruned jobs took for as long as the daemon runs.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches only memory that is already free.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
