//! That each position has one record for good, and that no record is let go of before enough disks have it.

use std::{collections::BTreeSet, rc::Rc};

use peerq_model::{LedgerId, Position, Positions};
use peerq_placement::COPIES;

use crate::sim::{
    Check, Rare,
    archive::{Batch, Subject},
    host::Fate,
    verdict::Sighting,
    world::{HostId, Micros, World},
};

impl World {
    /// The host has read this from an outbox or from its archive.
    pub fn check_batch(&mut self, host: HostId, batch: &Batch) {
        for &(position, ref record) in &batch.records {
            let (records, subject) = (&mut self.referee.records, Subject::of(position, record));
            let (was_called_empty, is_new) = (records.read.contains(position), !records.seen.contains_key(&position));
            let new = || Sighting { record: record.clone(), since: self.now, disks: BTreeSet::new() };
            let first = records.seen.entry(position).or_insert_with(new).record.clone();
            records.subjects.entry(subject).or_default().insert(position);
            let is_same = Rc::ptr_eq(&first, record) || first == *record;
            self.require(is_same, Check::OneRecord, |_| format!("{position:?} has both {first:?} and {record:?}"));
            if is_new {
                let is_salvaged = self.is_rebuilt(position);
                self.require(!was_called_empty || is_salvaged, Check::OneRecord, |_| {
                    format!("{position:?} was said to be empty, and has {record:?}")
                });
                self.check_new_record(position, record);
            }
        }
        let (records, has) = (&self.referee.records, BTreeSet::from_iter(batch.records.iter().map(|(at, _)| *at)));
        let mut known = batch.positions.ranges().flat_map(|range| records.seen.range(range));
        let omitted = known.find(|&(&at, _)| !has.contains(&at) && !self.has_rival(at) && !self.is_rebuilt(at));
        if let Some((position, sighting)) = omitted {
            let what = format!("{} vouches for {position:?} without {:?}", self.name(host), sighting.record);
            self.fail(Check::OneRecord, what);
        }
        self.referee.records.read.add(&batch.positions);
    }

    pub fn note_copies(&mut self, host: HostId, batch: &Batch) {
        for (position, _) in &batch.records {
            self.referee.records.seen.get_mut(position).map(|sighting| sighting.disks.insert(host));
        }
    }

    /// A node needs fewer copies only while it knows of fewer nodes that could take one.
    pub fn note_takers(&mut self, id: HostId) {
        let host = &mut self.hosts[id];
        let Some(daemon) = &host.daemon else { return };
        let gossip = daemon.peer.gossip();
        let takes = |node: &_| gossip.is_up(*node) && !gossip.cannot_write(*node) && !daemon.refusers.contains(node);
        let others = gossip.members().current().map(|member| member.id());
        let takers = others.filter(|&node| node != host.id || daemon.peer.archive().takes_offers()).filter(takes);
        if let Some(last) = host.last_with_takers.get_mut(takers.take(COPIES).count()) {
            *last = Some(self.now);
        }
    }

    /// The ledger no longer has its records below this number.
    pub fn check_archived(&mut self, id: LedgerId, below: u64) {
        let Some(ledger) = self.referee.ledgers.get_mut(&id).filter(|it| it.archived < below) else { return };
        let released = Position::range(id.0, std::mem::replace(&mut ledger.archived, below)..below);
        let (keepers, is_rebuilt) = (Vec::from_iter(ledger.keepers()), ledger.is_rebuilt);
        let unread = Positions::from(released.clone()).without(&self.referee.records.read);
        self.require(unread.is_empty() || is_rebuilt, Check::RecordCopies, |_| {
            format!("{id:?} has let go of {unread:?}, which no archive has read")
        });
        for position in Vec::from_iter(self.referee.records.seen.range(released).map(|(position, _)| *position)) {
            let Sighting { since, ref disks, .. } = self.referee.records.seen[&position];
            // It went with the keeper that was destroyed, so the rebuilt ledger never had it.
            if is_rebuilt && (disks.is_empty() || disks.iter().any(|&host| self.hosts[host].fate == Fate::Gone)) {
                continue;
            }
            let needed = keepers.iter().map(|&keeper| self.copies_needed(keeper, since)).min().unwrap_or(COPIES);
            if needed < COPIES.min(self.members().count()) {
                self.note(Rare::FewCopies);
            }
            self.check_record_copies(position, needed, &format!("{id:?} has let go of it"));
        }
    }

    pub fn check_dropped_records(&mut self, host: HostId, positions: &[Position]) {
        if !positions.is_empty() {
            self.note(Rare::DroppedRecords);
        }
        self.give_up(host, positions, COPIES, "dropped it");
    }

    /// The host leaves, as it was asked to at that time.
    pub fn check_handed_over(&mut self, host: HostId, since: Micros) {
        let positions = Vec::from_iter(self.hosts[host].archive.rows().keys().copied());
        if !positions.is_empty() {
            self.note(Rare::HandedOver);
        }
        self.give_up(host, &positions, self.copies_needed(host, since), "left with it");
    }

    pub(super) fn is_rebuilt(&self, position: Position) -> bool {
        self.referee.ledgers.get(&LedgerId(position.stream)).is_some_and(|ledger| ledger.is_rebuilt)
    }

    /// Whether another position has a record of the same thing, so that an archive keeps only one of them.
    fn has_rival(&self, position: Position) -> bool {
        let records = &self.referee.records;
        records.subjects[&Subject::of(position, &records.seen[&position].record)].len() > 1
    }

    fn copies_needed(&self, host: HostId, since: Micros) -> usize {
        self.hosts[host].last_with_takers.iter().position(|&last| last >= Some(since)).unwrap_or(COPIES).max(1)
    }

    fn give_up(&mut self, host: HostId, positions: &[Position], needed: usize, how: &str) {
        let cause = format!("{} has {how}", self.name(host));
        for &position in positions {
            self.referee.records.seen.get_mut(&position).map(|sighting| sighting.disks.remove(&host));
            self.check_record_copies(position, needed, &cause);
        }
    }

    /// Copies that were destroyed or damaged since count: the promise is that enough were written.
    fn check_record_copies(&mut self, position: Position, needed: usize, cause: &str) {
        let copies = self.referee.records.seen[&position].disks.len();
        self.require(copies >= needed || self.has_rival(position), Check::RecordCopies, |_| {
            format!("the record at {position:?} is on {copies} disks and not {needed}, and {cause}")
        });
    }
}
