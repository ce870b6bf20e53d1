//! What the disks really hold of each ledger, and the checks on that.

use std::collections::{BTreeMap, BTreeSet};

use peerq_gossip::{NodeId, journal::Writes};
use peerq_model::{JobNumber, LedgerId, Position};
use peerq_placement::inspect::{self, Logged, REBUILD_GAP, Stored};

use super::{
    Check, Rare,
    host::Fate,
    world::{HostId, World, tell},
};

#[derive(Default)]
pub struct Ledger {
    /// Those on destroyed disks stay: the promise is that enough were written.
    copies: BTreeMap<HostId, Copy>,
    erased_on: BTreeSet<HostId>,
    acknowledged: BTreeMap<JobNumber, usize>,
    /// The newest voters that any disk has as committed, and the commit index there.
    voters: (u64, BTreeSet<NodeId>),
    was_voter: BTreeSet<NodeId>,
    /// Its outbox has let go of the records below this number.
    pub archived: u64,
    pub is_rebuilt: bool,
    pub is_pruned: bool,
}

#[derive(Default)]
struct Copy {
    snapshot_jobs: BTreeSet<JobNumber>,
    snapshot_voters: BTreeSet<NodeId>,
    job_entries: BTreeMap<u64, JobNumber>,
    logged_jobs: BTreeSet<(JobNumber, u64)>,
    vote_entries: BTreeMap<u64, (NodeId, bool)>,
    commit: u64,
}

impl Ledger {
    /// Past ones too.
    pub fn keepers(&self) -> impl Iterator<Item = HostId> {
        self.copies.keys().copied()
    }
}

impl Copy {
    fn holds(&self, job: JobNumber) -> bool {
        self.snapshot_jobs.contains(&job) || self.logged_jobs.range((job, 0)..=(job, u64::MAX)).next().is_some()
    }

    fn voters(&self) -> BTreeSet<NodeId> {
        let mut voters = self.snapshot_voters.clone();
        for (_, &(node, has_vote)) in self.vote_entries.range(..=self.commit) {
            _ = if has_vote { voters.insert(node) } else { voters.remove(&node) };
        }
        voters
    }

    /// Returns whether a job's entry was taken away.
    fn set_entry(&mut self, index: u64, logged: Option<Logged>) -> bool {
        let dropped = self.job_entries.remove(&index).is_some_and(|job| self.logged_jobs.remove(&(job, index)));
        self.vote_entries.remove(&index);
        match logged {
            Some(Logged::Job(job)) => _ = (self.job_entries.insert(index, job), self.logged_jobs.insert((job, index))),
            Some(Logged::Vote { node, has_vote }) => _ = self.vote_entries.insert(index, (node, has_vote)),
            None => {}
        }
        dropped
    }
}

impl World {
    /// A transaction has reached the host's disk.
    pub fn store(&mut self, host: HostId, writes: Writes) {
        // Each ledger written to, with whether a job may have left this disk.
        let mut touched: BTreeMap<LedgerId, bool> = BTreeMap::new();
        if self.hosts[host].fate != Fate::RolledBack {
            for (id, stored) in writes.iter().filter_map(|(key, value)| inspect::stored(key, value.as_deref())) {
                *touched.entry(id).or_default() |= self.note_stored(host, id, stored);
            }
        }
        for (id, may_have_dropped) in touched {
            if self.follow_voters(host, id) || may_have_dropped {
                let jobs: Vec<JobNumber> = self.referee.ledgers[&id].acknowledged.keys().copied().collect();
                jobs.into_iter().for_each(|job| self.check_copies(id, job));
            }
            let is_retired = !self.referee.ledgers[&id].erased_on.is_empty();
            let archived = self.peer(host).and_then(|peer| peer.ledgers().archived(id)).unwrap_or(0);
            self.check_archived(id, if is_retired { Position::END } else { archived });
        }
        for audit in self.referee.records.audits.iter_mut().filter(|it| it.host == host && !it.is_on_disk) {
            let text = audit.details.as_bytes();
            audit.is_on_disk = writes.values().flatten().any(|value| value.windows(text.len()).any(|it| it == text));
        }
        let pruned = writes.iter().filter_map(|(key, value)| inspect::pruned(key, value.as_deref()?));
        pruned.flatten().for_each(|ledgers| self.check_pruned(host, ledgers));
        self.hosts[host].store(writes);
    }

    pub fn check_acknowledgement(&mut self, job: usize, id: LedgerId, number: JobNumber) {
        let ledger = self.referee.ledgers.entry(id).or_default();
        ledger.acknowledged.insert(number, job);
        let holders = ledger.copies.iter().filter(|(_, copy)| copy.holds(number));
        self.jobs[job].holders.extend(holders.map(|(&host, _)| host));
        self.check_copies(id, number);
    }

    /// Whether the job's ledger was rebuilt by `forget`, which takes it outside the first two promises.
    pub fn is_salvaged(&self, job: usize) -> bool {
        self.jobs[job].key.and_then(|key| self.referee.ledgers.get(&key.ledger)).is_some_and(|ledger| ledger.is_rebuilt)
    }

    fn note_stored(&mut self, host: HostId, id: LedgerId, stored: Stored) -> bool {
        let ledger = self.referee.ledgers.entry(id).or_default();
        let (is_known, is_revived) = (ledger.copies.contains_key(&host), ledger.erased_on.contains(&host));
        let copy = ledger.copies.entry(host).or_default();
        match stored {
            Stored::Entry(index, logged) => return copy.set_entry(index, logged),
            Stored::Commit(commit) => copy.commit = copy.commit.max(commit),
            Stored::Erased => {
                if ledger.erased_on.insert(host) && ledger.erased_on.len() == 1 {
                    tell!(self, host, "erases {id:?}, which has retired");
                    self.note(Rare::Retired);
                    let is_its_job = |job: &usize| self.jobs[*job].key.is_some_and(|key| key.ledger == id);
                    (0..self.jobs.len()).find(is_its_job).into_iter().for_each(|job| self.look_for_rebuild(job));
                }
            }
            Stored::Snapshot { index, keepers, jobs } => {
                let is_compaction = is_known && index <= copy.commit && !copy.snapshot_voters.is_empty();
                (copy.snapshot_jobs, copy.snapshot_voters) = (jobs.into_iter().collect(), keepers.voters);
                copy.commit = copy.commit.max(index);
                if index / REBUILD_GAP > ledger.voters.0 / REBUILD_GAP {
                    self.check_rebuild(host, id);
                } else if is_compaction {
                    self.note(Rare::Compacted);
                }
                self.require(!is_revived, Check::StaysRetired, |world| {
                    format!("{} keeps {id:?} again, after it retired", world.name(host))
                });
                return true;
            }
        }
        false
    }

    pub fn check_rebuild(&mut self, host: HostId, id: LedgerId) {
        let is_gone = |host: &HostId| self.hosts[*host].fate == Fate::Gone;
        let Some(ledger) = self.referee.ledgers.get_mut(&id) else { return };
        let has_no_copy = ledger.copies.keys().all(|keeper| *keeper == host || is_gone(keeper))
            && ledger.copies.get(&host).is_none_or(|copy| copy.job_entries.is_empty());
        let has_lost_voter = ledger.was_voter.iter().filter_map(|voter| self.by_id.get(voter)).any(is_gone);
        ledger.is_rebuilt = true;
        tell!(self, host, "rebuilds {id:?}");
        self.note(Rare::Rebuilt);
        let supervisors = self.hosts.iter().flat_map(|host| host.supervisor.held.values());
        if supervisors.map(|&run| &self.runs[run]).any(|run| run.key.ledger == id && run.outcome().is_none()) {
            self.note(Rare::RebuiltUnderRun);
        }
        self.require(has_lost_voter || has_no_copy, Check::Durable, |_| {
            format!("{id:?} was rebuilt, and had lost no voter")
        });
    }

    /// Returns whether the voters changed.
    fn follow_voters(&mut self, host: HostId, id: LedgerId) -> bool {
        let Some(ledger) = self.referee.ledgers.get_mut(&id) else { return false };
        let copy = &ledger.copies[&host];
        if copy.commit <= ledger.voters.0 {
            return false;
        }
        let (_, before) = std::mem::replace(&mut ledger.voters, (copy.commit, copy.voters()));
        if before == ledger.voters.1 {
            return false;
        }
        ledger.was_voter.extend(&ledger.voters.1);
        let voters = ledger.voters.1.clone();
        let is_off = |node| {
            self.by_id.get(node).is_some_and(|&it| self.hosts[it].is_member() && self.hosts[it].is_long_off(self.now))
        };
        if before.difference(&voters).any(is_off) {
            self.note(Rare::KeeperReplaced);
        }
        tell!(self, host, "has {:?} as the voters of {id:?}", self.voters_of(id));
        true
    }

    pub fn voters_of(&self, id: LedgerId) -> BTreeSet<&str> {
        let voters = self.referee.ledgers.get(&id).into_iter().flat_map(|ledger| &ledger.voters.1);
        voters.filter_map(|voter| Some(self.name(*self.by_id.get(voter)?))).collect()
    }

    /// Every majority of the voters must include one that has the job on its disk.
    fn check_copies(&mut self, id: LedgerId, job: JobNumber) {
        let ledger = &self.referee.ledgers[&id];
        let voters = &ledger.voters.1;
        let holders =
            ledger.copies.iter().filter(|(host, copy)| voters.contains(&self.hosts[**host].id) && copy.holds(job));
        let (holders, voters) = (holders.count(), voters.len());
        if ledger.erased_on.is_empty() && !ledger.is_rebuilt && holders < voters.div_ceil(2).max(1) {
            let name = &self.jobs[ledger.acknowledged[&job]].work.name;
            self.fail(
                Check::Durable,
                format!("{name} was acknowledged, and is on the disks of {holders} of {voters} voters"),
            );
        }
    }
}
