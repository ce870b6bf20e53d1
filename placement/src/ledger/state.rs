//! What a ledger's log adds up to. Every keeper applies the same entries, and reaches the same state.
//!
//! Tasks are picked here, as an entry is applied, so a steward never has to guess at what its log will decide.

mod recording;
mod records;
mod salvage;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use peerq_gossip::{
    NodeId, WallTime,
    codec::{self, DecodeError},
};
use serde::{Deserialize, Serialize};

use self::records::Records;
use super::{
    job::{AttemptKey, Job},
    pins::Pins,
};
use crate::{
    model::{
        AttemptDetails, Cause, ClaimId, Class, JobInfo, JobKey, JobNumber, Keepers, LedgerId, LiveAttempt, Outcome,
        PayloadRef, Summary, TaskPage, limits,
    },
    replicated::queue::Amended,
    wire::{Answer, Grant, GrantedJob, Mode},
};

/// No honest log index or term comes near this, and the raft crate's sums overflow not far above it.
pub const HIGHEST_INDEX: u64 = 1 << 62;

/// Here and below, only the migration chooses another `P`, since format 1 stored whole payloads.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry<P = PayloadRef> {
    pub at: WallTime,
    pub change: Change<P>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Change<P = PayloadRef> {
    /// With its [`ledger_bytes`], which decide when the ledger closes and which another release would count differently.
    Submit(Arc<JobInfo>, Arc<P>, usize),
    Update {
        runner: NodeId,
        endings: Vec<(ClaimId, Outcome)>,
        claims: Vec<(ClaimId, Arc<Class>)>,
        pinned: bool,
        /// Of the endings that ran, each with its job's index.
        details: BTreeMap<ClaimId, (u16, AttemptDetails)>,
    },
    Cancel(Vec<u16>),
    /// Their runners were silent for a whole lease.
    Expire(Vec<AttemptKey>),
    /// Their runners are gone for good.
    Forget(Vec<AttemptKey>),
    Pin(Vec<AttemptKey>),
    /// Every node that could run the job has declined it, just after its submit.
    GiveUp(u16, String),
    Close,
    /// One claim from each node of a multi-node attempt. All are granted, or none.
    Gang {
        class: Arc<Class>,
        parts: Vec<AttemptKey>,
        pinned: bool,
    },
    Amend(Vec<(u16, Amended)>),
    Open(Vec<Opening>),
    /// Their scripts have started.
    Started(Vec<AttemptKey>),
    /// Their runners have deadlines for them again.
    Unpin(Vec<AttemptKey>),
    /// This term's steward is about to renew their leases, for the first time.
    Renewing(Vec<AttemptKey>),
    /// Entries were lost, which may have granted attempts with numbers up to this.
    SkipAttempts(u32),
    /// Entries were lost, which may have made records.
    SkipRecords,
    StartRecording,
    /// Goes before these attempts are expired or forgotten.
    Estimate(Vec<(AttemptKey, AttemptDetails)>),
    /// Its records below this number are in three archives.
    Archived(u64),
}

/// Lets gated tasks start or, with a reason, ends them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opening {
    pub index: u16,
    pub places: Range<u32>,
    pub unmet: Option<String>,
    /// It is void if the job's [`Job::gate_revision`] has changed since.
    pub revision: u32,
}

/// What the steward owes somebody once an entry is applied.
pub enum OwedReply {
    Submit {
        origin: NodeId,
        number: JobNumber,
    },
    Answer(NodeId, Answer),
    Answers(Vec<(NodeId, Answer)>),
    /// These attempts' fates are settled, one way or the other.
    Settled(Vec<AttemptKey>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Renewal {
    Live(Mode),
    /// It stays frozen. A kill would be early: an election may lose the expiry, and the attempt then thaws.
    Expiring,
    Dead,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LedgerState<P = PayloadRef> {
    pub id: LedgerId,
    pub origin: NodeId,
    pub applied: u64,
    pub applied_term: u64,
    pub keepers: Keepers,
    pub closed: bool,
    pub last_submit: WallTime,
    submitted_bytes: usize,
    jobs: Vec<Job<P>>,
    /// Each runner's highest claim so far. No claim at or below it is granted, so none is granted twice.
    last_claims: BTreeMap<NodeId, ClaimId>,
    /// The same for parts of multi-node attempts, which wait for each other while later claims pass.
    last_gang_claims: BTreeMap<NodeId, ClaimId>,
    records: Option<Records>,
    #[serde(skip)]
    index: Index,
}

#[derive(Clone, Debug, Default)]
struct Index {
    numbers: BTreeMap<JobNumber, u16>,
    claimable: BTreeMap<Arc<Class>, BTreeSet<u16>>,
    live: BTreeMap<AttemptKey, u16>,
    unfinished: BTreeSet<u16>,
    /// Waiting jobs that some node has declined.
    declined: BTreeSet<u16>,
    gated: BTreeSet<u16>,
    /// The jobs to gossip again.
    changed: BTreeSet<u16>,
    /// The jobs that the entry being applied has changed.
    touched: BTreeSet<u16>,
}

impl Change {
    pub fn submit(info: Arc<JobInfo>, payload: Arc<PayloadRef>) -> Self {
        let bytes = ledger_bytes(&info, &payload);
        Self::Submit(info, payload, bytes)
    }
}

impl<P> LedgerState<P> {
    pub fn payloads(&self) -> impl Iterator<Item = (&JobInfo, &P)> {
        self.jobs.iter().filter_map(|job| Some((&*job.info, job.payload.as_deref()?)))
    }
}

impl LedgerState {
    /// A ledger begins as a snapshot at index 1, so that a joiner is always sent the right voters.
    pub fn genesis(id: LedgerId, origin: NodeId, keepers: Keepers, now: WallTime) -> Self {
        Self {
            id,
            origin,
            applied: 1,
            applied_term: 1,
            keepers,
            closed: false,
            last_submit: now,
            submitted_bytes: 0,
            jobs: Vec::new(),
            last_claims: BTreeMap::new(),
            last_gang_claims: BTreeMap::new(),
            records: Some(Records::default()),
            index: Index::default(),
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let mut state: Self = codec::decode_whole(bytes)?;
        let Keepers { voters, learners } = &state.keepers;
        let sound = !voters.is_empty()
            && voters.is_disjoint(learners)
            && !state.keepers.contains(NodeId(0))
            && [state.applied, state.applied_term].iter().all(|number| (1..2 * HIGHEST_INDEX).contains(number))
            && state.jobs.len() <= limits::LEDGER_JOBS;
        if !sound {
            return Err(DecodeError::Damaged("a ledger's snapshot contradicts itself".into()));
        }
        state.build_index();
        Ok(state)
    }

    /// Stricter than [`Self::decode`], so that a log that goes on from here can still be read from the disk.
    pub fn from_peer(bytes: &[u8]) -> Option<Self> {
        Self::decode(bytes).ok().filter(|state| state.applied.max(state.applied_term) < HIGHEST_INDEX)
    }

    pub fn job_count(&self) -> u16 {
        self.jobs.len() as u16
    }

    pub fn job(&self, index: u16) -> Option<&Job> {
        self.jobs.get(usize::from(index))
    }

    pub fn summary(&self, index: u16) -> Option<Arc<Summary>> {
        Some(Arc::new(self.job(index)?.summary(JobKey { ledger: self.id, index })))
    }

    pub fn numbered(&self, number: JobNumber) -> Option<u16> {
        self.index.numbers.get(&number).copied()
    }

    pub fn unfinished(&self) -> impl Iterator<Item = (u16, &Job)> {
        self.with_jobs(&self.index.unfinished)
    }

    pub fn declined(&self) -> impl Iterator<Item = (u16, &Job)> {
        self.with_jobs(&self.index.declined)
    }

    pub fn gated(&self) -> impl Iterator<Item = (u16, &Job)> {
        self.with_jobs(&self.index.gated)
    }

    pub fn has_claimable(&self) -> bool {
        !self.index.claimable.is_empty()
    }

    pub fn claimable_classes(&self) -> impl Iterator<Item = &Class> {
        self.index.claimable.keys().map(|class| &**class)
    }

    /// Whether a claim could be granted, if it came in one entry with these endings.
    pub fn may_grant(&self, class: &Class, runner: NodeId, has_endings: bool) -> bool {
        has_endings || self.open_to(class, Some(runner)).next().is_some()
    }

    pub fn attempt(&self, key: AttemptKey) -> Option<(&Job, &LiveAttempt)> {
        let job = self.job(*self.index.live.get(&key)?)?;
        Some((job, job.attempts.get(&key)?))
    }

    pub fn job_of(&self, key: AttemptKey) -> Option<u16> {
        self.index.live.get(&key).copied()
    }

    pub fn attempts(&self) -> impl Iterator<Item = (AttemptKey, &Job, &LiveAttempt)> {
        self.index.live.keys().filter_map(|&key| self.attempt(key).map(|(job, attempt)| (key, job, attempt)))
    }

    pub fn take_pages(&mut self, index: u16, all: bool) -> Vec<TaskPage> {
        let key = JobKey { ledger: self.id, index };
        self.jobs.get_mut(usize::from(index)).map_or_else(Vec::new, |job| job.take_pages(key, all))
    }

    pub fn take_changed(&mut self) -> BTreeSet<u16> {
        std::mem::take(&mut self.index.changed)
    }

    /// The answer to these claims and endings, as things stand. A repeated claim so gets the same grant.
    pub fn answer(&self, runner: NodeId, claims: impl Iterator<Item = ClaimId>, ended: Vec<ClaimId>) -> Answer {
        let mut answer = Answer { version: self.applied, ended, ..Answer::default() };
        let mut granted: BTreeMap<_, GrantedJob> = BTreeMap::new();
        for claim in claims {
            let found = self.index.live.get(&(runner, claim)).zip(self.attempt((runner, claim)));
            let Some((&index, (job @ Job { payload: Some(payload), .. }, attempt))) = found else {
                answer.denied.push(claim);
                continue;
            };
            let (place, peers) = (attempt.place, job.peers(attempt.place).into());
            let new = || GrantedJob { index, info: job.info_at(place), payload: payload.clone(), grants: Vec::new() };
            let grant = Grant { claim, place, attempt: attempt.number, pinned: attempt.pinned, peers };
            granted
                .entry((index, job.granted(place), job.own_name(job.info.task_at(place))))
                .or_insert_with(new)
                .grants
                .push(grant);
        }
        answer.granted = granted.into_values().collect();
        answer
    }

    /// What to answer a runner that renews the attempt, where `is_expiring` says that its expiry is in the log.
    pub fn renewal(&self, key: AttemptKey, is_expiring: bool, pins: Pins) -> Renewal {
        match self.attempt(key) {
            Some(_) if is_expiring => Renewal::Expiring,
            Some((_, attempt)) => Renewal::Live(pins.mode(attempt.pinned)),
            None => Renewal::Dead,
        }
    }

    /// Applies the entry at index [`Self::applied`].
    pub fn apply(&mut self, entry: Entry) -> Option<OwedReply> {
        let owed = self.apply_change(entry);
        self.record_endings();
        owed
    }

    fn apply_change(&mut self, Entry { at, change }: Entry) -> Option<OwedReply> {
        match change {
            Change::Submit(info, payload, bytes) => {
                let owed = OwedReply::Submit { origin: info.origin, number: info.number };
                self.submit(info, payload, bytes, at);
                return Some(owed);
            }
            Change::Update { runner, endings, claims, pinned, mut details } => {
                let ended = endings.iter().map(|(claim, _)| *claim).collect();
                for (claim, outcome) in endings {
                    self.record_attempt((runner, claim), &outcome, details.remove(&claim));
                    self.change_attempt((runner, claim), |job| job.end((runner, claim), outcome, at));
                }
                claims.iter().for_each(|(claim, class)| self.claim((runner, *claim), class, pinned, at));
                return Some(OwedReply::Answer(
                    runner,
                    self.answer(runner, claims.iter().map(|(claim, _)| *claim), ended),
                ));
            }
            Change::Expire(keys) => {
                keys.iter().for_each(|&key| self.change_attempt(key, |job| job.expire(key, at)));
                return Some(OwedReply::Settled(keys));
            }
            Change::Forget(keys) => {
                keys.iter().for_each(|&key| self.change_attempt(key, |job| job.end(key, Cause::Lost.into(), at)));
                return Some(OwedReply::Settled(keys));
            }
            Change::Pin(keys) => keys.into_iter().for_each(|key| self.set_pinned(key, true)),
            Change::Unpin(keys) => keys.into_iter().for_each(|key| self.set_pinned(key, false)),
            Change::Renewing(_) => {}
            Change::Cancel(jobs) => jobs.into_iter().for_each(|index| self.change_job(index, |job| job.cancel(at))),
            Change::GiveUp(index, reason) => {
                self.change_job(index, |job| job.finish_waiting(Cause::Declined(reason).into(), at));
            }
            Change::Started(keys) => {
                keys.into_iter().for_each(|key| self.change_attempt(key, |job| job.has_run = true))
            }
            Change::SkipAttempts(highest) => {
                (0..self.job_count()).for_each(|index| self.change_job(index, |job| job.skip_attempts(highest, at)))
            }
            Change::SkipRecords => self.skip_records(0, at),
            Change::StartRecording => self.start_recording(),
            Change::Estimate(all) => all.into_iter().for_each(|(key, details)| self.note_estimate(key, details)),
            Change::Archived(below) => self.mark_archived(below),
            Change::Close => self.closed = true,
            Change::Gang { class, parts, pinned } => {
                self.claim_gang(&class, &parts, pinned, at);
                let answer =
                    |&(runner, claim): &AttemptKey| (runner, self.answer(runner, [claim].into_iter(), Vec::new()));
                return Some(OwedReply::Answers(parts.iter().map(answer).collect()));
            }
            Change::Amend(amendments) => {
                amendments.iter().for_each(|(index, amended)| self.change_job(*index, |job| job.amend(amended, at)));
            }
            Change::Open(openings) => openings.into_iter().for_each(|Opening { index, places, unmet, revision }| {
                if self.job(index).is_some_and(|job| job.gate_revision == revision) {
                    self.change_job(index, |job| job.open_gate(places, unmet.as_deref(), at));
                }
            }),
        }
        None
    }

    fn submit(&mut self, info: Arc<JobInfo>, payload: Arc<PayloadRef>, bytes: usize, at: WallTime) {
        if self.closed || self.numbered(info.number).is_some() || self.jobs.len() >= limits::LEDGER_JOBS {
            return;
        }
        let index = self.job_count();
        self.last_submit = at;
        self.submitted_bytes = self.submitted_bytes.saturating_add(bytes);
        self.index.numbers.insert(info.number, index);
        let has_unmet = info.request.unmet.is_some();
        self.jobs.push(Job::new(info, payload, self.applied));
        self.closed = self.jobs.len() >= limits::LEDGER_JOBS || self.submitted_bytes >= limits::LEDGER_BYTES;
        self.reindex(index);
        if has_unmet {
            self.change_job(index, |job| job.end_unmet(at));
        }
    }

    fn claim(&mut self, key: AttemptKey, class: &Class, pinned: bool, at: WallTime) {
        let (runner, claim) = key;
        if self.last_claims.get(&runner) >= Some(&claim) || class.is_gang() || self.index.live.contains_key(&key) {
            return;
        }
        self.last_claims.insert(runner, claim);
        let Some(index) = self.open_to(class, Some(runner)).map(|(index, _)| index).next() else { return };
        self.index.live.insert(key, index);
        self.change_job(index, |job| job.grant(key, class, pinned, at));
    }

    fn claim_gang(&mut self, class: &Class, parts: &[AttemptKey], pinned: bool, at: WallTime) {
        let runners: BTreeSet<NodeId> = parts.iter().map(|(runner, _)| *runner).collect();
        let is_new = |key @ (runner, claim): &AttemptKey| {
            self.last_gang_claims.get(runner) < Some(claim) && !self.index.live.contains_key(key)
        };
        if !class.is_gang() || [parts.len(), runners.len()] != [class.nodes as usize; 2] || !parts.iter().all(is_new) {
            return;
        }
        self.last_gang_claims.extend(parts.iter().copied());
        let found = self.open_to(class, None).find(|(_, job)| job.declined_by.is_disjoint(&runners));
        let Some((index, _)) = found else { return };
        self.index.live.extend(parts.iter().map(|&key| (key, index)));
        self.change_job(index, |job| job.grant_gang(parts, class, pinned, at));
    }

    fn set_pinned(&mut self, key: AttemptKey, pinned: bool) {
        self.change_attempt(key, |job| job.attempts.get_mut(&key).into_iter().for_each(|it| it.pinned = pinned));
    }

    fn open_to(&self, class: &Class, runner: Option<NodeId>) -> impl Iterator<Item = (u16, &Job)> {
        let jobs = self.index.claimable.get(class).filter(|_| !self.is_backlogged());
        let jobs = jobs.into_iter().flat_map(|jobs| self.with_jobs(jobs));
        jobs.filter(move |(_, job)| runner.is_none_or(|runner| !job.declined_by.contains(&runner)))
    }

    fn with_jobs<'a>(&'a self, indices: &'a BTreeSet<u16>) -> impl Iterator<Item = (u16, &'a Job)> {
        indices.iter().filter_map(|&index| Some((index, self.job(index)?)))
    }

    fn change_attempt(&mut self, key: AttemptKey, change: impl FnOnce(&mut Job)) {
        let Some(&index) = self.index.live.get(&key) else { return };
        self.change_job(index, change);
        if self.attempt(key).is_none() {
            self.index.live.remove(&key);
        }
    }

    fn change_job(&mut self, index: u16, change: impl FnOnce(&mut Job)) {
        let Some(job) = self.jobs.get_mut(usize::from(index)).filter(|job| !job.is_final()) else { return };
        // Only a race ends attempts other than the one that an entry names.
        let racing: Vec<AttemptKey> = job.racing_attempts().collect();
        let before = job.claimable_classes();
        job.version = self.applied;
        change(job);
        self.index.touched.insert(index);
        for class in before {
            if self.index.claimable.get_mut(&class).is_some_and(|line| line.remove(&index) && line.is_empty()) {
                self.index.claimable.remove(&class);
            }
        }
        for key in racing.into_iter().filter(|key| !job.attempts.contains_key(key)) {
            self.index.live.remove(&key);
        }
        self.reindex(index);
    }

    fn build_index(&mut self) {
        self.index = Index::default();
        for index in 0..self.job_count() {
            let job = &self.jobs[usize::from(index)];
            self.index.numbers.insert(job.info.number, index);
            self.index.live.extend(job.attempts.keys().map(|&key| (key, index)));
            self.reindex(index);
        }
    }

    fn reindex(&mut self, index: u16) {
        let job = &self.jobs[usize::from(index)];
        let set = |members: &mut BTreeSet<u16>, belongs: bool| {
            if belongs { members.insert(index) } else { members.remove(&index) }
        };
        for class in job.claimable_classes() {
            self.index.claimable.entry(class).or_default().insert(index);
        }
        set(&mut self.index.unfinished, !job.is_final());
        set(&mut self.index.declined, job.waiting() > 0 && !job.declined_by.is_empty());
        set(&mut self.index.gated, job.gated().next().is_some());
        self.index.changed.insert(index);
    }
}

/// How much of a ledger's room a job takes.
pub fn ledger_bytes(info: &JobInfo, payload: &PayloadRef) -> usize {
    codec::encode(&(info, payload)).len()
}

#[cfg(test)]
mod tests;
