//! The records that a ledger makes as its attempts and jobs end. Every keeper makes the same ones, with the same numbers.

use std::{collections::BTreeMap, mem};

use peerq_gossip::WallTime;

use super::{
    AttemptKey, LedgerState,
    records::{MAX_BYTES, Pending, Records},
};
use crate::{
    model::{
        AttemptDetails, AttemptRecord, Cause, GpuUse, JobKey, JobLabel, JobRecord, LiveAttempt, OnLost, Outcome,
        Position, Positions, Record, Summary, TaskPage,
    },
    outbox::Outbox,
};

impl LedgerState {
    /// False for a ledger from format 1, until its first steward since has said so in the log. Each keeper was migrated
    /// at a different entry, so they could not otherwise agree on the numbers.
    pub fn is_recording(&self) -> bool {
        self.records.is_some()
    }

    /// Whether it will never make another record.
    pub fn has_ended(&self) -> bool {
        self.closed && self.index.unfinished.is_empty()
    }

    /// Everything below this number is in three archives.
    pub fn archived_below(&self) -> u64 {
        self.records.as_ref().map_or(0, |records| records.outbox.first())
    }

    pub fn unarchived_positions(&self) -> Positions {
        let end = |outbox: &Outbox<_>| if self.has_ended() { Position::END } else { outbox.next() };
        self.records.as_ref().map(|it| it.outbox.positions(self.id.0, end(&it.outbox))).unwrap_or_default()
    }

    /// The positions of the records that wait for an archive, each with a way to make the record.
    pub fn unarchived(&self) -> impl Iterator<Item = (Position, impl FnOnce() -> Option<Record>)> {
        let items = self.records.iter().flat_map(|records| records.outbox.items());
        items.map(|(number, pending)| (Position { stream: self.id.0, number }, || self.expand(pending)))
    }

    pub(super) fn is_backlogged(&self) -> bool {
        self.records.as_ref().is_some_and(|records| records.bytes >= MAX_BYTES)
    }

    pub(super) fn start_recording(&mut self) {
        if self.records.is_none() {
            self.records = Some(Records::default());
            for index in 0..self.job_count() {
                self.jobs[usize::from(index)].version = self.applied;
                self.index.changed.insert(index);
                self.index.touched.insert(index);
            }
        }
    }

    pub(super) fn mark_archived(&mut self, below: u64) {
        let has_ended = self.has_ended();
        if let Some(Records { outbox, bytes, .. }) = &mut self.records {
            outbox.remove_below(if has_ended { below } else { below.min(outbox.next()) });
            *bytes = outbox.items().map(|(_, record)| record.bytes()).sum();
        }
    }

    /// Entries were lost. Gossip has seen the numbers below `known` in use.
    pub(super) fn skip_records(&mut self, known: u64, now: WallTime) {
        self.records.iter_mut().for_each(|records| records.outbox.skip(known, now));
    }

    pub(super) fn note_estimate(&mut self, key: AttemptKey, details: AttemptDetails) {
        if let Some((records, &index)) = self.records.as_mut().zip(self.index.live.get(&key)) {
            records.estimates.insert(key, (index, details));
        }
    }

    /// Takes a runner's report, before the attempt is ended by it.
    pub(super) fn record_attempt(&mut self, key: AttemptKey, outcome: &Outcome, told: Option<(u16, AttemptDetails)>) {
        let (is_live, has_ended) = (self.index.live.get(&key).copied(), self.has_ended());
        let Some(records) = &mut self.records else { return };
        records.estimates.remove(&key);
        records.rivals.remove(&key);
        let Some((index, mut details)) = told.filter(|_| !outcome.cause.nothing_ran()) else { return };
        let Some(job) = self.jobs.get_mut(usize::from(index)) else { return };
        let outcome = if is_live == Some(index) {
            let place = job.attempts.get(&key).map(|live| live.place);
            for rival in job.racing_attempts().filter(|&rival| rival != key) {
                if let Some(live) = job.attempts.get(&rival).filter(|live| Some(live.place) == place) {
                    records.rivals.insert(rival, (index, rival_of(&details, live)));
                }
            }
            job.take_details(&mut details);
            let halt = job.halted_for(key).filter(|_| outcome.cause == Cause::Cancelled);
            Outcome { cause: halt.unwrap_or(&outcome.cause).clone(), ..outcome.clone() }
        } else if job.info.on_lost == OnLost::Race && !has_ended {
            // The loser of a race. If this is only a repeated report, its first record counts.
            Outcome { usage: outcome.usage.clone(), ..Cause::Lost.into() }
        } else {
            return;
        };
        records.push(Pending::Attempt(index, key, (outcome, details).into()));
    }

    /// Records what the last entry has ended, the attempts before their jobs.
    pub(super) fn record_endings(&mut self) {
        let (touched, has_ended) = (mem::take(&mut self.index.touched), self.has_ended());
        let Some(records) = self.records.as_mut().filter(|_| !touched.is_empty() || has_ended) else { return };
        let mut lost =
            BTreeMap::from_iter(records.estimates.extract_if(.., |key, _| !self.index.live.contains_key(key)));
        records.rivals.retain(|key, _| !lost.contains_key(key));
        lost.extend(records.rivals.extract_if(.., |_, _| has_ended));
        for (key, (index, mut details)) in lost {
            self.jobs.get_mut(usize::from(index)).into_iter().for_each(|job| job.take_details(&mut details));
            records.push(Pending::Attempt(index, key, (Cause::Lost.into(), details).into()));
        }
        for index in touched {
            let job = &mut self.jobs[usize::from(index)];
            if job.is_final() {
                records.push(Pending::Job(index, self.keepers.all().collect()));
            }
            job.records = records.outbox.next();
        }
    }

    fn expand(&self, pending: &Pending) -> Option<Record> {
        let (Pending::Job(index, _) | Pending::Attempt(index, ..)) = *pending;
        let (job, key) = (self.job(index)?, JobKey { ledger: self.id, index });
        Some(match pending {
            Pending::Job(_, keepers) => Record::Job(Box::new(JobRecord {
                // A rebuild raises the versions, and must not change a record.
                summary: Summary { version: 0, ..job.summary(key) },
                pages: job
                    .pages(key, job.all_pages())
                    .into_iter()
                    .map(|page| TaskPage { version: 0, ..page })
                    .collect(),
                payload: job.payload.as_deref().cloned(),
                keepers: keepers.clone(),
                unknown: Default::default(),
            })),
            &Pending::Attempt(_, (runner, claim), ref ending) => Record::Attempt(Box::new(AttemptRecord {
                job: key,
                label: JobLabel {
                    name: job.own_name(ending.1.task).unwrap_or(&job.info.request.name).clone(),
                    partition: ending.1.partition.clone().or(job.info.request.class.partition.clone()),
                    ..JobLabel::of(&job.info)
                },
                runner,
                claim,
                outcome: ending.0.clone(),
                details: ending.1.clone(),
                unknown: Default::default(),
            })),
        })
    }
}

/// It counts as having been given the same as the attempt that it raced, until that one ended.
fn rival_of(ended: &AttemptDetails, rival: &LiveAttempt) -> AttemptDetails {
    let given = |(kind, gpu): &(String, GpuUse)| {
        (kind.clone(), GpuUse { mean_use_percent: None, peak_use_percent: None, peak_mem_mib: None, ..*gpu })
    };
    AttemptDetails {
        task: ended.task,
        attempt: rival.number,
        started: rival.since,
        ended: ended.ended.max(rival.since),
        span_ms: ended.ended.since(rival.since).as_millis() as u64,
        cpus: ended.cpus,
        mem_mib: ended.mem_mib,
        gpus: ended.gpus.iter().map(given).collect(),
        ..AttemptDetails::default()
    }
}
