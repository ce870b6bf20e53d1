//! That the records say what happened, once, and that the holders come to have them all.

use std::{collections::BTreeMap, ops::Range};

use peerq_gossip::Removal;
use peerq_model::{AttemptRecord, Cause, JobState, OnLost, Position, Positions, Record};
use peerq_placement::{COPIES, Peer};

use crate::sim::{
    Check, Rare, Violation,
    action::Action,
    archive::{Archive, Subject},
    clients::Job,
    host::Fate,
    run::Run,
    verdict::Sighting,
    world::{HostId, MS, Micros, SECOND, World},
};

/// The time that the sixth promise states.
const LIMIT: Micros = 30 * SECOND;

/// For each user: attempts, core-milliseconds and GPU-milliseconds.
type Usage = BTreeMap<String, [u64; 3]>;

impl World {
    /// A record has been read for the first time.
    pub(super) fn check_new_record(&mut self, position: Position, record: &Record) {
        let is_repeat = self.referee.records.subjects[&Subject::of(position, record)].len() > 1;
        let is_salvaged = self.is_rebuilt(position);
        let (is_true, may_repeat) = match record {
            // Which job an attempt was of is in doubt once a ledger has lost entries.
            _ if is_salvaged => (true, true),
            Record::Attempt(attempt) => {
                let Some(job) = self.job_named(&String::from_utf8_lossy(attempt.label.workdir.get(1..).unwrap_or(&[])))
                else {
                    return self.fail(Check::OneRecord, format!("{attempt:?} is of no job"));
                };
                self.check_retries(job, attempt);
                // A ledger cannot tell the report of a race's loser from a repeated one.
                (self.is_true(job, attempt), self.jobs[job].work.request.on_lost == Some(OnLost::Race))
            }
            Record::Job(record) => {
                let payload = self.job_of(&record.summary.info.request).map(|job| self.jobs[job].work.payload());
                (payload.is_some() && payload == record.payload && record.summary.state().is_final(), false)
            }
            Record::Audit(_) => (true, false),
        };
        if is_repeat {
            self.note(Rare::RepeatedRecord);
        }
        self.require(is_true, Check::OneRecord, |_| format!("{record:?} is not what happened"));
        self.require(!is_repeat || may_repeat, Check::OneRecord, |_| format!("{record:?} is a second record"));
    }

    /// A node that lacks nothing, as far as it knows, must have a record of every job that it shows as ended.
    pub fn check_complete_nodes(&mut self) {
        let missing = self.peers().find_map(|(host, peer)| {
            let is_idle = self.hosts[host].daemon.as_ref().is_some_and(|daemon| daemon.has_read_its_inputs());
            let mut ended = peer.gossip().state().queue.all().filter(|job| job.state().is_final());
            let is_complete = is_idle && lacks_nothing(peer) && peer.archive().lost_before().is_none();
            let is_missing = |key| self.hosts[host].archive.record_of(Subject::Job(key)).is_none();
            Some((host, is_complete.then(|| ended.find(|job| is_missing(job.key)))??.key))
        });
        if let Some((host, key)) = missing {
            self.fail(Check::Remembered, format!("{} calls itself complete, without {key:?}", self.name(host)));
        }
    }

    /// For a healed cluster in which every job has ended.
    pub fn check_records(&mut self) -> Result<(), Violation> {
        self.pass_until(LIMIT, |world| world.misplaced().is_none())?;
        let trouble = self.misplaced().or_else(|| self.holders().into_iter().find_map(|it| self.forgotten_by(it)));
        trouble.into_iter().for_each(|trouble| self.fail(Check::Remembered, trouble));
        if self.peers().any(|(_, peer)| peer.archive().lost_before().is_some()) {
            self.note(Rare::LostRecords);
            let has_cause = self.referee.records.has_lost_a_copy || self.hosts.iter().any(|it| it.fate == Fate::Gone);
            self.require(has_cause, Check::Remembered, |_| "records are called lost, and no disk was".into());
        }
        self.referee.verdict()
    }

    /// Destroys and forgets these hosts, after which the holders' sums must be what they were.
    pub fn check_usage(&mut self, victims: &[HostId]) -> Result<(), Violation> {
        self.check_records()?;
        let (holders, by) = (self.holders(), self.members().find(|host| !victims.contains(host)));
        let Some(by) = by.filter(|_| holders.iter().any(|holder| !victims.contains(holder))) else { return Ok(()) };
        let before = usage(&self.hosts[holders[0]].archive);
        victims.iter().for_each(|&host| self.act(Action::Destroy(host)));
        let delay = self.dice.span(MS..5 * SECOND);
        self.pass(delay)?;
        victims.iter().for_each(|&host| self.act(Action::Remove { by, host, removal: Removal::Forgotten }));
        self.pass(SECOND)?;
        self.check_records()?;
        for holder in self.holders() {
            let after = usage(&self.hosts[holder].archive);
            self.require(after == before, Check::Remembered, |world| {
                format!("usage was {before:?}, and on {} it is now {after:?}", world.name(holder))
            });
        }
        if !before.is_empty() && victims.iter().any(|victim| holders.contains(victim)) {
            self.note(Rare::HolderForgotten);
        }
        self.referee.verdict()
    }

    /// As the first member that runs sees them.
    pub fn holders(&self) -> Vec<HostId> {
        let holders = self.peers().next().into_iter().flat_map(|(_, peer)| peer.record_holders());
        holders.filter_map(|node| self.by_id.get(&node).copied()).collect()
    }

    /// An attempt whose runner fell silent is recorded as lost, whatever became of it.
    fn is_true(&self, job: usize, record: &AttemptRecord) -> bool {
        let is_lost = record.outcome.cause == Cause::Lost;
        let run = self.referee.launches.get(&(record.runner, record.claim)).map(|&run| &self.runs[run]);
        let Some(run) = run else { return record.outcome.exit_code.is_none() };
        let details = &record.details;
        let has_completed = |outcome: &peerq_model::Outcome| outcome.state() == JobState::Completed;
        let is_as_reported = (details.cpus, details.mem_mib) == (run.allocation.cpus, run.allocation.mem_mib)
            && run.outcome().is_some_and(|real| {
                real.exit_code == record.outcome.exit_code && (has_completed(real) || !has_completed(&record.outcome))
            });
        (run.job, run.task, run.attempt, run.is_placeholder)
            == (job, details.task, details.attempt, details.is_placeholder)
            && details.gpus.len() == run.allocation.gpus.len()
            && (is_lost || is_as_reported)
    }

    /// The other parts of a multi-node attempt, and the rivals in a race, may decide that a failure does not count.
    fn check_retries(&mut self, job: usize, record: &AttemptRecord) {
        // A job whose ledger was lost may start afresh in another.
        if self.is_salvaged(job) {
            return;
        }
        let Job { work, failures, .. } = &mut self.jobs[job];
        let request = &work.request;
        if record.outcome.state() == JobState::Failed
            && !request.class.is_gang()
            && request.on_lost != Some(OnLost::Race)
        {
            let failures = failures.entry(record.details.task).or_default();
            *failures += 1;
            if *failures > request.retries + 1 {
                let what = format!("{} has {} retries, and failed {failures} times", work.name, request.retries);
                self.fail(Check::Retries, what);
            }
        }
    }

    /// What has yet to be copied or dropped.
    fn misplaced(&self) -> Option<String> {
        let (holders, everything) = (self.holders(), Position::range(0, 0..0).start..Position::from_bytes([255; 16]));
        self.peers().find_map(|(host, peer)| {
            let (archive, is_holder) = (&self.hosts[host].archive, holders.contains(&host));
            let trouble = if !peer.record_holders().into_iter().eq(holders.iter().map(|&it| self.hosts[it].id))
                || holders.len() != COPIES.min(self.members().count())
                || !holders.iter().all(|&holder| self.hosts[holder].is_member())
            {
                format!("has {:?} as the holders", peer.record_holders())
            } else if is_holder && !lacks_nothing(peer) {
                format!("lacks {:?}", peer.archive().lacks(&peer.expected_records()))
            } else if let Some((position, _)) = peer.unarchived(&kept_streams(peer, &everything)).records.first() {
                format!("still has {position:?} in an outbox")
            } else if !is_holder && !archive.rows().is_empty() {
                format!("is no holder, and has {} records", archive.rows().len())
            } else if is_holder && archive.rows() != self.hosts[holders[0]].archive.rows() {
                let (own, other) = (archive.rows(), self.hosts[holders[0]].archive.rows());
                let at = own.keys().chain(other.keys()).find(|at| own.get(at) != other.get(at))?;
                format!("has {:?} at {at:?}, and {} has {:?}", own.get(at), self.name(holders[0]), other.get(at))
            } else {
                return None;
            };
            Some(format!("{} {trouble}", self.name(host)))
        })
    }

    /// A record may be missing only if every copy of it was lost and the holder says so, or if its ledger lost entries.
    fn forgotten_by(&self, holder: HostId) -> Option<String> {
        let (archive, records) = (&self.hosts[holder].archive, &self.referee.records);
        let admits_loss = self.peer(holder).is_some_and(|peer| peer.archive().lost_before().is_some());
        let is_excused = |subject| admits_loss && records.subjects.contains_key(&subject);
        let ended = |job: usize| self.jobs[job].ending.as_ref().filter(|_| !self.is_salvaged(job));
        let job =
            (0..self.jobs.len()).filter_map(ended).find(|ending| match archive.record_of(Subject::Job(ending.key)) {
                Some(Record::Job(record)) => {
                    (&record.summary.outcome, &record.summary.finished) != (&ending.outcome, &ending.finished)
                }
                _ => !is_excused(Subject::Job(ending.key)) && !self.has_left_no_trace(ending.key.ledger),
            });
        let is_missing = |&place: &usize| {
            let Run { host, claim, job, clock_start, key, .. } = self.runs[place];
            let subject = Subject::Attempt(self.hosts[host].id, claim);
            let is_due = clock_start.is_some() && ended(job).is_some() && !self.has_left_no_trace(key.ledger);
            is_due && archive.record_of(subject).is_none() && !is_excused(subject)
        };
        let listed = |details: &str| {
            archive
                .rows()
                .values()
                .filter(|it| matches!(&***it, Record::Audit(audit) if audit.details == details))
                .count()
        };
        let audit = records.audits.iter().find(|audit| {
            // Those that took over a leaver's record may all have lost it before anyone else heard of it.
            let is_destroyed = records.seen.values().any(|Sighting { record, disks, .. }| {
                matches!(&**record, Record::Audit(it) if it.details == audit.details)
                    && !disks.is_empty()
                    && disks.iter().all(|&host| self.hosts[host].fate == Fate::Gone)
            });
            let host = &self.hosts[audit.host];
            let is_due =
                audit.is_on_disk && (host.is_member() || (host.has_left && !is_destroyed && !records.has_lost_a_copy));
            !(usize::from(is_due && !admits_loss)..=1).contains(&listed(&audit.details))
        });
        let what = job
            .map(|ending| format!("the job in {}", String::from_utf8_lossy(&ending.info.request.workdir)))
            .or_else(|| (0..self.runs.len()).find(is_missing).map(|run| self.label(run)))
            .or_else(|| audit.map(|audit| audit.details.clone()))?;
        Some(format!("{} does not have the one true record of {what}", self.name(holder)))
    }

    /// Every node that knew of the ledger was destroyed.
    fn has_left_no_trace(&self, id: peerq_model::LedgerId) -> bool {
        self.peers().map(|(_, peer)| peer.gossip().state()).all(|it| it.ledger(id).is_none() && !it.is_retired(id))
    }
}

/// A node that was taken off a ledger keeps its old copy until the ledger retires, and nobody waits for that.
fn kept_streams(peer: &Peer, everything: &Range<Position>) -> Positions {
    let former = peer.gossip().state().open_ledgers().filter(|it| !it.keepers.contains(peer.gossip().me().id()));
    Positions::from(everything.clone()).without(&former.map(|it| Position::of_ledgers(it.id, it.id)).collect())
}

fn lacks_nothing(peer: &Peer) -> bool {
    peer.archive().lacks(&peer.expected_records()).is_empty()
}

fn usage(archive: &Archive) -> Usage {
    let mut usage = Usage::new();
    for record in archive.rows().values() {
        let Record::Attempt(attempt) = &**record else { continue };
        let (sums, details) = (usage.entry(attempt.label.user.clone()).or_default(), &attempt.details);
        let [cores, gpus] = [details.cpus.into(), details.gpus.len() as u64].map(|count| count * details.span_ms);
        *sums = [sums[0] + 1, sums[1] + cores, sums[2] + gpus];
    }
    usage
}
