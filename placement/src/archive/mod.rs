//! Keeping every record on three nodes. This decides what is copied where, and the node's archive does the copying.
//!
//! A record starts in an outbox: its ledger's, or for an audit record its node's. It is *offered* until three archives
//! have it. Three *holders* should each have every record. A holder *pulls* what gossip shows that it lacks, and any other
//! node offers what it has to the holders, and then drops it.

mod offers;
mod repair;
mod roster;
mod search;

use std::{collections::BTreeSet, mem, time::Duration};

use peerq_gossip::{
    Gossip, NodeId, Time, WallTime,
    codec::{self, DecodeError},
    journal::{self, Records, Writes},
};

pub use self::roster::COPIES;
use self::{offers::Offers, repair::Repair, roster::Roster};
use crate::{
    ArchiveEvent, ArchiveTask, Effect, Ledgers, Shared,
    breaks::Break,
    context::Context,
    model::{AuditRecord, Position, Positions, Record, RecordBatch},
    outbox::Outbox,
    replicated::shared::{ArchiveFact, Fact, SingleWriter},
};

const OWN_STREAM: u8 = b'A';
const MIGRATED: u8 = b'M';

/// A job's first record waits this long, so that copying it does not delay whoever waits for the job.
const FIRST_OFFER_DELAY: Duration = Duration::from_millis(20);
const BUSY_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_INTERVAL: Duration = Duration::from_millis(500);
/// Audit records that may wait for an archive. So many wait only if no node can store any.
const MAX_WAITING_AUDITS: usize = 10_000;
const BATCH_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Archive {
    roster: Roster,
    offers: Offers,
    repair: Repair,
    audits: Outbox<AuditRecord>,
    migrated_records: u64,
    is_leaving: bool,
    is_disk_full: bool,
    next_look: Time,
    /// Whether the next look is worth waking the node for.
    is_busy: bool,
    facts_written: u64,
}

/// The journal's records for a node whose archive already has the first `count` records of its own stream.
pub fn own_stream_after(count: u64) -> Writes {
    let audits = codec::encode(&Outbox::<AuditRecord>::starting_at(count));
    [(vec![OWN_STREAM], Some(audits)), (vec![OWN_STREAM, MIGRATED], Some(codec::encode(&count)))].into()
}

impl Archive {
    pub(crate) fn recover(records: &Records) -> Result<Self, DecodeError> {
        let audits = journal::read(records, &[OWN_STREAM])?.unwrap_or_default();
        let migrated_records = journal::read(records, &[OWN_STREAM, MIGRATED])?.unwrap_or_default();
        Ok(Self { audits, migrated_records, repair: Repair::recover(records)?, ..Self::default() })
    }

    /// Those of these positions that the archive does not cover, and that have not been given up as lost.
    pub fn lacks(&self, positions: &Positions) -> Positions {
        self.repair.lacks(positions)
    }

    /// Whether all of these have been given up as lost.
    pub fn is_lost(&self, positions: &Positions) -> bool {
        self.repair.is_lost(positions)
    }

    /// Some records from before this time are on no member.
    pub fn lost_before(&self) -> Option<WallTime> {
        self.repair.lost_before()
    }

    pub fn takes_offers(&self) -> bool {
        !self.is_leaving
    }

    pub(crate) fn holders(&self) -> &[NodeId] {
        &self.roster.holders
    }

    /// The nodes that are up, in the order in which they are likely to have every record.
    pub(crate) fn sources(&self, gossip: &Gossip<Shared>) -> Vec<NodeId> {
        let mut up: Vec<NodeId> = self.roster.all().filter(|&node| gossip.is_up(node)).collect();
        up.sort_by_key(|&node| !gossip.state().has_all_records(node));
        up
    }

    /// The holders that are up, and lack records.
    pub(crate) fn copying(&self, gossip: &Gossip<Shared>) -> BTreeSet<NodeId> {
        let holders =
            self.holders().iter().copied().filter(|&node| gossip.is_up(node) && !gossip.state().has_all_records(node));
        holders.filter(|_| !gossip.state().expected_records().is_empty()).collect()
    }

    /// Whether an audit record, such as that of a shutdown, is still on its way to another node that could take it.
    pub(crate) fn has_audit_to_pass_on(&self, ctx: &Context) -> bool {
        let (waiting, others) =
            (self.audit_positions(ctx), self.offers.receivers(&self.roster, Some(ctx.me), ctx).nodes);
        let has_them = |node: &NodeId| self.offers.confirmed_by(&[*node], &waiting) == waiting;
        ctx.can_keep() && others.iter().any(|&node| self.offers.is_sound(node)) && !others.iter().any(has_them)
    }

    pub(crate) fn is_handed_over(&self, ctx: &Context) -> bool {
        let receivers = self.offers.receivers(&self.roster, Some(ctx.me), ctx);
        let is_safe =
            |positions: &Positions| self.offers.is_safe(&receivers, positions) || Break::LeaveWithRecords.is_on();
        self.is_leaving && self.repair.coverage.as_ref().is_some_and(is_safe) && is_safe(&self.audit_positions(ctx))
    }

    pub(crate) fn on_event(&mut self, event: ArchiveEvent, ctx: &Context) {
        let (now, coverage) = (ctx.now.time, &mut self.repair.coverage);
        match event {
            ArchiveEvent::Loaded(positions) => *coverage = Some(positions),
            ArchiveEvent::Stored(positions) => coverage.iter_mut().for_each(|it| it.add(&positions)),
            ArchiveEvent::Removed(positions) => coverage.iter_mut().for_each(|it| it.remove(&positions)),
            ArchiveEvent::Offered(from, answer) => self.offers.on_answer(from, answer, now),
            ArchiveEvent::OfferedBy(_) if self.roster.holders.contains(&ctx.me) => return,
            ArchiveEvent::OfferedBy(from) => self.offers.doubt(from),
            ArchiveEvent::Pulled(from, had_any) => self.repair.on_pulled(from, had_any),
            ArchiveEvent::Needed(positions) => self.repair.on_needed(&positions, now),
            ArchiveEvent::DiskFull(is_full) => self.is_disk_full = is_full,
            ArchiveEvent::Leaving(is_leaving) => {
                // This node's own archive must not count as a copy once it is going.
                self.is_leaving = is_leaving;
                self.offers.forget(ctx.me);
            }
        }
        self.next_look = now;
    }

    pub(crate) fn audit(&mut self, record: AuditRecord, ctx: &mut Context) {
        if self.audits.items().len() >= MAX_WAITING_AUDITS {
            return tracing::warn!("no node stores audit records, so this one is dropped: {record:?}");
        }
        self.audits.push(record);
        self.save_audits(ctx);
        ctx.journal.require_sync();
        self.next_look = ctx.now.time;
    }

    /// The store has lost its latest writes.
    pub(crate) fn skip_records(&mut self, ctx: &mut Context) {
        self.audits.skip(0, ctx.now.wall);
        self.save_audits(ctx);
    }

    /// One batch of the records at these positions that are still in this node's outboxes.
    pub(crate) fn unarchived(&self, wanted: &Positions, ledgers: &Ledgers, ctx: &Context) -> RecordBatch {
        let (mut batch, mut bytes) = (RecordBatch::default(), 0);
        // What is not on disk could still be lost, and its positions be used again.
        if !ctx.can_keep() {
            return batch;
        }
        let mut add = |has: Positions, records: &mut dyn Iterator<Item = (Position, Record)>| {
            let mut positions = if bytes < BATCH_BYTES { has.within(wanted) } else { Positions::default() };
            while let Some((position, record)) = (!positions.is_empty()).then(|| records.next()).flatten() {
                if bytes >= BATCH_BYTES {
                    positions = positions.before(position);
                    break;
                }
                bytes += codec::encode(&record).len();
                batch.records.push((position, record));
            }
            batch.positions.add(&positions);
        };
        let stream = Position::stream_of(ctx.me);
        let audits = self.audits.items().map(|(number, audit)| (Position { stream, number }, audit));
        let audits = audits.filter(|(position, _)| wanted.contains(*position));
        add(self.audit_positions(ctx), &mut audits.map(|(at, audit)| (at, Record::Audit(audit.clone().into()))));
        for state in ledgers.states() {
            let records = state.unarchived().filter(|(position, _)| wanted.contains(*position));
            add(state.unarchived_positions(), &mut records.filter_map(|(at, make)| Some((at, make()?))));
        }
        batch.records.sort_by_key(|(position, _)| *position);
        batch
    }

    pub(crate) fn advance(&mut self, ledgers: &mut Ledgers, ctx: &mut Context) {
        let now = ctx.now.time;
        if mem::take(&mut ctx.has_new_records) && !mem::replace(&mut self.is_busy, true) {
            self.next_look = now + FIRST_OFFER_DELAY;
        }
        if now < self.next_look && !self.roster.is_stale(ctx) {
            return;
        }
        self.roster.update(ctx);
        let is_holder = self.holders().contains(&ctx.me) && !self.is_leaving;
        self.repair.advance(is_holder, &self.roster, ctx);
        let is_offering = ctx.can_keep() && self.offer(is_holder, ledgers, ctx);
        self.publish(ctx);
        self.is_busy = is_offering || self.repair.is_busy();
        self.next_look = now + if self.is_busy { BUSY_INTERVAL } else { IDLE_INTERVAL };
    }

    pub(crate) fn next_deadline(&self) -> Time {
        if self.is_busy { self.next_look } else { Time::NEVER }
    }

    /// Returns whether any record is on its way.
    fn offer(&mut self, is_holder: bool, ledgers: &mut Ledgers, ctx: &mut Context) -> bool {
        let receivers = self.offers.receivers(&self.roster, self.is_leaving.then_some(ctx.me), ctx);
        ledgers.mark_archived(|positions| self.offers.safe_below(&receivers, positions), ctx);
        if let Some(below) = self.offers.safe_below(&receivers, &self.audit_positions(ctx)) {
            self.audits.remove_below(below);
            self.save_audits(ctx);
        }
        if !is_holder && !self.is_leaving {
            self.drop_confirmed(ctx);
        }
        let (mut new, none) = (ledgers.unarchived_positions(), Positions::default());
        new.add(&self.audit_positions(ctx));
        let stored = if is_holder { self.repair.unannounced() } else { self.repair.coverage.as_ref() }.unwrap_or(&none);
        let mut is_offering = !new.is_empty();
        for &node in &receivers.nodes {
            let takes_stored = node != ctx.me && (self.is_leaving || self.roster.holders.contains(&node));
            is_offering |= self.offers.offer(node, &[&new, if takes_stored { stored } else { &none }], ctx);
        }
        new.add(stored);
        self.offers.retain(&new, ctx);
        is_offering
    }

    fn drop_confirmed(&mut self, ctx: &mut Context) {
        let holders = if Break::DropUnconfirmedRecords.is_on() { &[] } else { &self.roster.holders[..] };
        let Some(coverage) = self.repair.coverage.as_mut().filter(|_| self.roster.holders.len() == COPIES) else {
            return;
        };
        let spare = self.offers.confirmed_by(holders, coverage);
        if !spare.is_empty() {
            coverage.remove(&spare);
            ctx.effects.push(Effect::Archive(ArchiveTask::Drop(spare)));
        }
    }

    fn publish(&mut self, ctx: &mut Context) {
        let told = ctx.shared().archive(ctx.me).cloned().unwrap_or_default();
        let (own_records, is_complete) = (self.audits.next(), self.repair.is_complete(ctx.now.time));
        let fact = ArchiveFact {
            own_records,
            migrated_records: self.migrated_records,
            is_complete,
            is_disk_full: self.is_disk_full,
            ..ArchiveFact::default()
        };
        if fact != told && ctx.can_keep() {
            self.facts_written += 1;
            let marker = (ctx.gossip.me().generation, self.facts_written);
            ctx.gossip.write(Fact::Archive(ctx.me, SingleWriter { val: fact.into(), marker }));
        }
    }

    fn audit_positions(&self, ctx: &Context) -> Positions {
        self.audits.positions(Position::stream_of(ctx.me), self.audits.next())
    }

    fn save_audits(&self, ctx: &mut Context) {
        ctx.journal.put(vec![OWN_STREAM], &self.audits);
    }
}
