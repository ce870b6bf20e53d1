//! The daemon's side of its archive: the calls that copy records from one node to another, and what can befall them.

use std::rc::Rc;

use peerq_gossip::codec;
use peerq_model::{Position, Positions, RecordBatch};
use peerq_placement::{ArchiveEvent, ArchiveTask, Input, OfferError};

use super::{
    Rare,
    archive::Batch,
    world::{Event, HostId, MS, Micros, SECOND, World, tell},
};

/// A caller gives up after this long without a word.
const PATIENCE: Micros = 5 * SECOND;

/// An offer takes all the steps: the callee reads from the caller, and stores. A pull begins with reading.
pub struct Call {
    /// Each with the life of its daemon, since a call does not outlast either.
    caller: (HostId, u64),
    callee: (HostId, u64),
    is_offer: bool,
    positions: Positions,
    step: Step,
}

enum Step {
    Consider,
    Read(Positions),
    Store(Batch),
    Answer(ArchiveEvent),
}

impl Call {
    /// The host that takes the present step.
    fn actor(&self) -> (HostId, u64) {
        match (&self.step, self.is_offer) {
            (Step::Consider | Step::Store(_), true) | (Step::Read(_), false) => self.callee,
            _ => self.caller,
        }
    }
}

impl World {
    pub fn perform_archive_task(&mut self, host: HostId, task: ArchiveTask) {
        let (node, step, positions) = match task {
            ArchiveTask::Offer(to, positions) => (to, Step::Consider, positions),
            ArchiveTask::Pull(from, positions) => (from, Step::Read(positions.clone()), positions),
            ArchiveTask::Drop(positions) => return self.drop_records(host, &positions),
        };
        let Some(&callee) = self.by_id.get(&node) else { return };
        let [caller, callee] = [host, callee].map(|host| (host, self.hosts[host].life));
        self.pass_on(host, Call { caller, callee, is_offer: matches!(step, Step::Consider), positions, step });
    }

    pub fn advance_call(&mut self, mut call: Box<Call>) {
        let (host, life) = call.actor();
        let Some(daemon) = self.hosts[host].daemon.as_ref().filter(|_| self.hosts[host].life == life) else {
            return self.break_off(*call);
        };
        match daemon.busy_until().filter(|&until| until >= self.now) {
            Some(until) if until > self.now + PATIENCE && host != call.caller.0 => return self.break_off(*call),
            Some(until) => return self.at(until + 1, Event::Call(call)),
            None => {}
        }
        let callee = self.hosts[call.callee.0].id;
        let refusal = Step::Answer(ArchiveEvent::Offered(callee, Err(OfferError::Refused)));
        let takes_offers = daemon.peer.archive().takes_offers();
        if matches!(call.step, Step::Consider) && call.caller.0 != host {
            self.input(host, Input::Archive(ArchiveEvent::OfferedBy(self.hosts[call.caller.0].id)));
        }
        call.step = match call.step {
            Step::Consider if !takes_offers => refusal,
            Step::Consider => match call.positions.without(&self.hosts[host].archive.coverage) {
                lacking if lacking.is_empty() => {
                    Step::Answer(ArchiveEvent::Offered(callee, Ok(call.positions.clone())))
                }
                lacking => Step::Read(lacking),
            },
            Step::Read(wanted) => Step::Store(self.read_records(host, &wanted)),
            Step::Store(batch) => {
                let is_stored = self.store_records(host, &batch);
                let covered = call.positions.within(&self.hosts[host].archive.coverage);
                match (call.is_offer, is_stored) {
                    (true, true) => Step::Answer(ArchiveEvent::Offered(callee, Ok(covered))),
                    (true, false) => refusal,
                    (false, _) => {
                        Step::Answer(ArchiveEvent::Pulled(callee, is_stored.then(|| !batch.positions.is_empty())))
                    }
                }
            }
            Step::Answer(event) => {
                if let (ArchiveEvent::Offered(_, answer), Some(daemon)) = (&event, &mut self.hosts[host].daemon) {
                    daemon.refusers.retain(|&other| other != callee);
                    daemon.refusers.extend((*answer == Err(OfferError::Refused)).then_some(callee));
                }
                return self.input(host, Input::Archive(event));
            }
        };
        self.pass_on(host, *call);
    }

    /// One row of the host's archive fails its checksum.
    pub fn damage_record(&mut self, host: HostId) {
        let rows = Vec::from_iter(self.hosts[host].archive.rows().keys().copied());
        if !rows.is_empty() {
            let position: Position = self.dice.pick(&rows);
            tell!(self, host, "finds its record at {position:?} damaged");
            self.note(Rare::DamagedRecord);
            // As a node does, for a second record of the same thing that it may have passed over.
            let sound = rows.iter().filter(|&&other| other != position).map(|&other| other..other.next()).collect();
            let positions = Positions::from(position..position.next()).to_stream_ends().without(&sound);
            self.hosts[host].archive.remove(&positions);
            self.referee.records.has_lost_a_copy = true;
            self.input(host, Input::Archive(ArchiveEvent::Removed(positions)));
        }
    }

    fn read_records(&mut self, host: HostId, wanted: &Positions) -> Batch {
        let RecordBatch { positions, records } = self.peer(host).map(|it| it.unarchived(wanted)).unwrap_or_default();
        let batch = if positions.is_empty() {
            self.hosts[host].archive.read(wanted)
        } else {
            Batch { positions, records: records.into_iter().map(|(at, record)| (at, Rc::new(record))).collect() }
        };
        self.check_batch(host, &batch);
        batch
    }

    fn store_records(&mut self, host: HostId, batch: &Batch) -> bool {
        if batch.positions.is_empty() {
            return true;
        }
        if self.hosts[host].is_disk_full {
            self.note(Rare::RecordsRefused);
            return false;
        }
        tell!(self, host, "archives {} records, at {}", batch.records.len(), describe(&batch.positions));
        self.hosts[host].archive.store(batch);
        self.note_copies(host, batch);
        self.input(host, Input::Archive(ArchiveEvent::Stored(batch.positions.clone())));
        true
    }

    fn drop_records(&mut self, host: HostId, positions: &Positions) {
        let dropped = self.hosts[host].archive.remove(positions);
        tell!(self, host, "drops {} records, at {}", dropped.len(), describe(positions));
        self.check_dropped_records(host, &dropped);
    }

    /// A call goes through another member if it has to, and resends what is lost.
    fn pass_on(&mut self, from: HostId, call: Call) {
        let (to, weather) = (call.actor().0, self.net.weather);
        let sync = if matches!(call.step, Step::Store(_)) { self.dice.span(100..weather.slowest_sync) } else { 100 };
        if from == to {
            return self.at(self.now + sync, Event::Call(call.into()));
        }
        let is_linked =
            |a, b| [(a, b), (b, a)].iter().all(|&(a, b)| self.knows(a, b) && !self.net.links.is_down(a, b, self.now));
        let has_way =
            is_linked(from, to) || (0..self.hosts.len()).any(|via| is_linked(from, via) && is_linked(via, to));
        let bytes = match &call.step {
            Step::Store(batch) if !self.net.links.throttles.is_empty() => {
                batch.records.iter().map(|(_, record)| codec::encode(&**record).len()).sum()
            }
            _ => 100,
        };
        let is_sent = has_way && !self.dice.chance(weather.loss / 4.0);
        let sent = is_sent.then(|| self.net.links.queue(from, to, bytes, self.now)).flatten();
        let Some(sent) = sent.filter(|&sent| sent <= self.now + PATIENCE) else {
            return self.break_off(call);
        };
        let straggle = if self.dice.chance(weather.straggle) { self.dice.span(20 * MS..PATIENCE) } else { 0 };
        let when = sent + self.dice.between(100..300 + weather.jitter) + straggle + sync;
        self.at(when, Event::Call(call.into()));
    }

    fn break_off(&mut self, mut call: Call) {
        let (caller, life) = call.caller;
        if self.hosts[caller].life != life || self.hosts[caller].daemon.is_none() {
            return;
        }
        tell!(self, caller, "has a call to {} break off", self.name(call.callee.0));
        self.note(Rare::BrokenCall);
        let callee = self.hosts[call.callee.0].id;
        call.step = Step::Answer(if call.is_offer {
            ArchiveEvent::Offered(callee, Err(OfferError::Unanswered))
        } else {
            ArchiveEvent::Pulled(callee, None)
        });
        let when = self.now + self.dice.span(10 * MS..PATIENCE);
        self.at(when, Event::Call(call.into()));
    }
}

/// A stream is named as its ledger is.
fn describe(positions: &Positions) -> String {
    let name = |Position { stream, number }| format!("L{:04x}:{number}", stream & 0xffff);
    Vec::from_iter(positions.ranges().map(|range| format!("{}..{}", name(range.start), name(range.end)))).join(" ")
}
