//! What the rest of the cluster is told of a job.

use std::{collections::BTreeSet, ops::RangeInclusive};

use super::Job;
use crate::model::{JobKey, JobState, PAGE_TASKS, Summary, TaskPage, limits};

/// A summary lists this many attempts and failed ranges, so that its size does not grow with the array.
const LISTED: usize = 16;

impl Job {
    pub fn summary(&self, key: JobKey) -> Summary {
        let live = || self.attempts.values().filter(|attempt| !attempt.overtaken);
        let mut nodes = self.nodes.clone();
        live().for_each(|attempt| self.add_nodes(&mut nodes, attempt));
        let unsuccessful = self.finished.iter().filter(|(_, state)| **state != JobState::Completed);
        let halting = self.attempts.iter().filter(|(_, attempt)| self.is_halting(attempt.place));
        // The wait doubles with each preemption that ends in a decline, so a long outage costs others little work.
        let spared = (self.declined_between.iter())
            .map(|(&node, &(first, last))| (node, last + last.since(first).max(limits::SPARE_AFTER_DECLINE)));
        Summary {
            key,
            version: self.version,
            info: self.info.clone(),
            waiting: self.waiting(),
            claimable: self.claimable(),
            gated: self.gated.count(),
            held: self.whole_hold(),
            running: self.running(),
            halting: halting.map(|(part, _)| *part).collect(),
            finished: self.counts.clone(),
            live: live().take(LISTED).cloned().collect(),
            unsuccessful: unsuccessful.take(LISTED).map(|(places, _)| (places.start, places.end - 1)).collect(),
            nodes,
            attempt: live().map(|attempt| attempt.number).fold(self.highest_attempt, u32::max),
            declined_by: self.declined_by.clone(),
            last_decline: self.last_decline.clone(),
            cancelled: self.cancelled,
            has_run: self.has_run,
            pages_are_lost: self.pages_are_lost,
            started: match live().map(|attempt| attempt.since).min() {
                Some(since) if self.info.request.array.is_none() => Some(since),
                since => self.started.or(since),
            },
            ended: self.ended,
            outcome: self.outcome.clone(),
            given: self.given,
            cancellers: self.cancellers.clone(),
            records: self.records,
            groups: self.groups(),
            declines: self.declines,
            spared: spared.collect(),
            unknown: Default::default(),
        }
    }

    /// The pages of an array that have changed since this was last called, or else `all` that ever could have.
    pub fn take_pages(&mut self, job: JobKey, all: bool) -> Vec<TaskPage> {
        let changed = std::mem::take(&mut self.changed_pages);
        if all { self.pages(job, self.all_pages()) } else { self.pages(job, changed) }
    }

    pub fn all_pages(&self) -> RangeInclusive<u16> {
        0..=TaskPage::of(self.info.task_count().saturating_sub(1))
    }

    pub fn pages(&self, job: JobKey, pages: impl IntoIterator<Item = u16>) -> Vec<TaskPage> {
        if self.info.request.array.is_none() || self.pages_are_lost {
            return Vec::new();
        }
        let (version, unknown) = (self.version, Default::default);
        pages
            .into_iter()
            .map(|page| TaskPage { job, page, version, runs: self.runs_of(page), unknown: unknown() })
            .collect()
    }

    /// Pending tasks at the page's end are left out.
    fn runs_of(&self, page: u16) -> Vec<(u16, JobState)> {
        let start = u32::from(page) * PAGE_TASKS;
        let places = start..start + PAGE_TASKS;
        let live = self.attempts.values().filter(|attempt| !attempt.overtaken).map(|attempt| attempt.place);
        let live: BTreeSet<u32> = live.filter(|place| places.contains(place)).collect();
        let ended = self
            .finished
            .overlapping(&places)
            .map(|(run, state)| (run.start.max(start), run.end.min(places.end), *state));
        let mut known: Vec<_> =
            ended.chain(live.into_iter().map(|place| (place, place + 1, JobState::Running))).collect();
        known.sort_unstable();
        let (mut runs, mut next) = (Vec::new(), start);
        for (first, end, state) in known {
            for (count, state) in
                [(first.saturating_sub(next), JobState::Pending), (end.saturating_sub(first.max(next)), state)]
            {
                match runs.last_mut() {
                    Some((sum, last)) if *last == state => *sum += count as u16,
                    _ if count > 0 => runs.push((count as u16, state)),
                    _ => {}
                }
            }
            next = next.max(end);
        }
        runs
    }
}
