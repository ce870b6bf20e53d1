//! Adding to a surviving log what gossip and the runners know of the entries that were lost.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use peerq_gossip::{NodeId, WallTime};

use super::{Entry, Job, LedgerState};
use crate::{
    Queue,
    model::{Cause, JobInfo, JobKey, JobNumber, OnLost, Request, Summary, User, limits},
    wire::HeldAttempt,
};

impl LedgerState {
    /// The state as it would be if these entries were committed. A lost leader may have replaced any that gossip does not
    /// confirm, and used their records' numbers, so those records get new ones.
    pub(crate) fn with_entries(
        &self,
        entries: impl Iterator<Item = ((u64, u64), Option<Entry>)>,
        queue: &Queue,
        at: WallTime,
    ) -> Self {
        let apply = |state: &mut Self, (index_and_term, entry): &((u64, u64), Option<Entry>)| {
            (state.applied, state.applied_term) = *index_and_term;
            entry.clone().and_then(|entry| state.apply(entry));
        };
        let (entries, mut trial, mut state, mut confirmed) = (Vec::from_iter(entries), self.clone(), self.clone(), 0);
        trial.take_changed();
        for (count, entry) in (1..).zip(&entries) {
            apply(&mut trial, entry);
            let mut changed = trial.take_changed().into_iter().filter_map(|index| trial.summary(index));
            if changed.any(|summary| queue.get(summary.key) == Some(&summary)) {
                confirmed = count;
            }
        }
        entries[..confirmed].iter().for_each(|entry| apply(&mut state, entry));
        if confirmed < entries.len() {
            state.skip_records(queue.records_of(self.id), at);
        }
        entries[confirmed..].iter().for_each(|entry| apply(&mut state, entry));
        state
    }

    /// `holdings` has an entry for every remaining member.
    pub(crate) fn salvage(&mut self, queue: &Queue, holdings: &BTreeMap<NodeId, &[HeldAttempt]>, at: WallTime) {
        let was_recording = self.is_recording();
        self.start_recording();
        let recorded: Vec<bool> = self.jobs.iter().map(|job| was_recording && job.is_final()).collect();
        let told = queue.all_in(self.id).map(|summary| usize::from(summary.key.index) + 1).max().unwrap_or(0);
        while self.jobs.len() < told.min(limits::LEDGER_JOBS) {
            let summary = queue.get(JobKey { ledger: self.id, index: self.job_count() });
            let info = summary.map_or_else(|| self.unknown_job(at), |summary| summary.info.clone());
            self.jobs.push(Job::without_payload(info));
        }
        let mut held: Vec<(NodeId, &HeldAttempt)> =
            holdings.iter().flat_map(|(&runner, held)| held.iter().map(move |holding| (runner, holding))).collect();
        // Of a task's attempts the latest is adopted last, and so stands.
        held.sort_by_key(|(_, holding)| (holding.number, holding.is_running));
        let known = [self.last_claims.clone(), self.last_gang_claims.clone()];
        for (runner, holding) in held {
            let Some(job) = self.jobs.get_mut(usize::from(holding.index)) else { continue };
            let is_gang = job.info.request.class.is_gang();
            if let Some(attempt) = job.attempts.get_mut(&(runner, holding.claim)) {
                attempt.pinned |= !holding.freezes && job.info.freezes();
            } else if known[usize::from(is_gang)].get(&runner) < Some(&holding.claim) {
                job.adopt(runner, holding, at);
                let last_claims = if is_gang { &mut self.last_gang_claims } else { &mut self.last_claims };
                let last = last_claims.entry(runner).or_insert(holding.claim);
                *last = holding.claim.max(*last);
            }
        }
        for (index, job) in (0..).zip(&mut self.jobs) {
            // Such an attempt may have run to its end. Left alone, its runner would call it unstarted.
            let is_over = |&(runner, claim): &_| {
                holdings.get(&runner).is_some_and(|held| held.iter().all(|it| it.claim != claim))
            };
            let over: Vec<_> = job.attempts.keys().copied().filter(is_over).collect();
            over.into_iter().for_each(|key| job.end(key, Cause::Lost.into(), at));
            // An earlier rebuild, which was lost in its turn, raised the versions of jobs that it left as they were.
            let is_same =
                |told: &Summary| job.is_final() && *told == Summary { version: told.version, ..job.summary(told.key) };
            let newer =
                queue.get(JobKey { ledger: self.id, index }).filter(|it| it.version > job.version && !is_same(it));
            match newer {
                Some(summary) if summary.state().is_final() => job.end_as(summary, at),
                _ if job.payload.is_none() || (newer.is_some() && !job.info.may_rerun()) => {
                    job.finish_waiting(Cause::Lost.into(), at);
                }
                _ => {}
            }
            job.version = self.applied;
        }
        self.closed = true;
        self.build_index();
        self.skip_records(queue.records_of(self.id), at);
        self.index.touched = (0..self.job_count()).filter(|&it| recorded.get(usize::from(it)) != Some(&true)).collect();
        self.record_endings();
    }

    /// Holds the place of a job of which nothing survives, since later jobs are known by theirs.
    fn unknown_job(&self, at: WallTime) -> Arc<JobInfo> {
        Arc::new(JobInfo {
            number: JobNumber(0),
            origin: self.origin,
            user: User { name: "nobody".into(), uid: 65_534 },
            submitted: at,
            lease: Duration::ZERO,
            on_lost: OnLost::Retry,
            request: Request { name: "(record lost)".into(), ..Request::default() },
            unknown: Default::default(),
        })
    }
}
