//! A ledger's log, in memory for the raft crate and in the journal for the disk.

use std::collections::VecDeque;

use peerq_gossip::{
    codec::{self, DecodeError},
    journal::{self, Journal, Records},
};
use raft::{
    GetEntriesContext, RaftState, Storage, StorageError,
    eraftpb::{ConfState, Entry, EntryType, HardState, Snapshot},
};
use serde_bytes::{ByteBuf, Bytes};

use crate::{
    ledger::{
        state::{self, LedgerState},
        unrenewed::Unrenewed,
    },
    model::{Keepers, LedgerId},
};

pub const SNAPSHOTS: u8 = b'S';
pub const LOGS: u8 = b'L';

/// The log is folded into a snapshot when it outgrows both this and the last snapshot, which bounds the rewriting.
const COMPACT_AT_BYTES: usize = 256 << 10;
/// What an entry costs beyond its data, in memory and on disk.
const ENTRY_OVERHEAD_BYTES: usize = 100;
/// Entries kept in memory after a snapshot, so that a keeper that lags a little is not sent the whole of it.
const TAIL_ENTRIES: u64 = 64;
const TAIL_BYTES: usize = 2 << 20;

/// Index, term, whether it changes the keepers, and data.
pub type StoredEntry<B> = (u64, u64, bool, B);

pub struct Log {
    pub state: LedgerState,
    /// As of the same entry as `state`.
    pub unrenewed: Unrenewed,
    hard: HardState,
    /// The index and term just before `entries`.
    base: (u64, u64),
    entries: VecDeque<Entry>,
    /// The disk has a snapshot through this index, and the entries after it.
    snapshot_index: u64,
    snapshot_bytes: usize,
    is_snapshot_closed: bool,
    bytes_since_snapshot: usize,
}

impl Log {
    pub fn create(state: LedgerState, term: u64, journal: &mut Journal) -> Self {
        let mut log = Self::at(state, 0);
        log.save_snapshot(journal);
        log.set_hard_state(HardState { term, ..log.hard.clone() }, journal);
        journal.require_sync();
        log
    }

    pub fn recover_all(records: &Records) -> Result<Vec<Self>, DecodeError> {
        let snapshots = records.range(vec![SNAPSHOTS]..vec![SNAPSHOTS + 1]);
        snapshots.map(|(_, bytes)| Self::at(LedgerState::decode(bytes)?, bytes.len()).with_entries(records)).collect()
    }

    fn at(state: LedgerState, snapshot_bytes: usize) -> Self {
        Self {
            hard: HardState { commit: state.applied, ..HardState::default() },
            base: (state.applied, state.applied_term),
            entries: VecDeque::new(),
            snapshot_index: state.applied,
            snapshot_bytes,
            is_snapshot_closed: state.closed,
            bytes_since_snapshot: 0,
            unrenewed: Unrenewed::default(),
            state,
        }
    }

    fn with_entries(mut self, records: &Records) -> Result<Self, DecodeError> {
        let damaged = || DecodeError::Damaged("part of a ledger's log is missing".into());
        let id = self.state.id;
        for (_, bytes) in records.range(entry_key(id, 0)..hard_state_key(id)) {
            let (index, term, changes_keepers, data): StoredEntry<ByteBuf> = codec::decode(bytes)?;
            if index != self.last() + 1 {
                return Err(damaged());
            }
            let entry_type = if changes_keepers { EntryType::EntryConfChange } else { EntryType::EntryNormal };
            self.bytes_since_snapshot += data.len() + ENTRY_OVERHEAD_BYTES;
            self.entries.push_back(Entry { index, term, entry_type, data: data.into_vec().into(), ..Entry::default() });
        }
        let (term, vote, commit): (u64, u64, u64) = journal::read(records, &hard_state_key(id))?.ok_or_else(damaged)?;
        self.hard = HardState { term, vote, commit: commit.max(self.state.applied), ..HardState::default() };
        if self.hard.commit > self.last() { Err(damaged()) } else { Ok(self) }
    }

    pub(super) fn set_hard_state(&mut self, hard: HardState, journal: &mut Journal) {
        journal.put(hard_state_key(self.state.id), &(hard.term, hard.vote, hard.commit));
        self.hard = hard;
    }

    pub(super) fn set_commit(&mut self, commit: u64, journal: &mut Journal) {
        self.set_hard_state(HardState { commit, ..self.hard.clone() }, journal);
    }

    pub(super) fn append(&mut self, entries: Vec<Entry>, journal: &mut Journal) {
        let Some(first) = entries.first() else { return };
        self.delete_entries(first.index, journal);
        self.entries.truncate((first.index - self.base.0 - 1) as usize);
        for entry in entries {
            let changes_keepers = entry.entry_type == EntryType::EntryConfChange;
            let stored: StoredEntry<&Bytes> = (entry.index, entry.term, changes_keepers, Bytes::new(&entry.data));
            journal.put(entry_key(self.state.id, entry.index), &stored);
            self.bytes_since_snapshot += entry.data.len() + ENTRY_OVERHEAD_BYTES;
            self.entries.push_back(entry);
        }
    }

    /// Adds an entry behind Raft's back, which is sound only where no other node has a copy of the log.
    pub fn append_alone(&mut self, entry: &state::Entry, journal: &mut Journal) {
        let term = self.entries.back().map_or(self.base.1, |last| last.term);
        let data = codec::encode(entry).into();
        self.append(vec![Entry { index: self.last() + 1, term, data, ..Entry::default() }], journal);
    }

    /// Replaces the whole log with the steward's snapshot.
    pub(super) fn restore(&mut self, state: LedgerState, journal: &mut Journal) {
        self.delete_entries(self.snapshot_index + 1, journal);
        *self = Self { hard: self.hard.clone(), ..Self::at(state, 0) };
        self.save_snapshot(journal);
    }

    pub(super) fn compact_if_due(&mut self, journal: &mut Journal) {
        let applied = self.state.applied;
        // A closed ledger may wait for days, and its submits need not be held twice meanwhile.
        let has_just_closed = self.state.closed && !self.is_snapshot_closed;
        let max_bytes = COMPACT_AT_BYTES.max(if has_just_closed { 0 } else { self.snapshot_bytes });
        if self.bytes_since_snapshot < max_bytes || applied == self.snapshot_index {
            return;
        }
        (self.snapshot_index + 1..=applied).for_each(|index| journal.delete(entry_key(self.state.id, index)));
        self.save_snapshot(journal);
        let mut bytes: usize = self.entries.iter().map(|entry| entry.data.len()).sum();
        let is_spare = |entry: &Entry, bytes: usize| {
            entry.index + TAIL_ENTRIES <= applied || (entry.index <= applied && bytes > TAIL_BYTES)
        };
        while let Some(entry) = self.entries.pop_front_if(|entry| is_spare(entry, bytes)) {
            bytes -= entry.data.len();
            self.base = (entry.index, entry.term);
        }
    }

    /// Each with its index and term. One that changes only the keepers, or cannot be read, is `None`.
    pub fn unapplied(&self) -> impl Iterator<Item = ((u64, u64), Option<state::Entry>)> {
        self.entries.iter().filter(|entry| entry.index > self.state.applied).map(|entry| {
            let data = (entry.entry_type == EntryType::EntryNormal).then_some(&entry.data);
            ((entry.index, entry.term), data.and_then(|data| codec::decode_whole(data).ok()))
        })
    }

    pub fn erase(&self, journal: &mut Journal) {
        self.delete_entries(self.snapshot_index + 1, journal);
        journal.delete(hard_state_key(self.state.id));
        journal.delete(journal::key(SNAPSHOTS, &[self.state.id.0]));
    }

    fn save_snapshot(&mut self, journal: &mut Journal) {
        self.snapshot_bytes = journal.put(journal::key(SNAPSHOTS, &[self.state.id.0]), &self.state);
        (self.snapshot_index, self.is_snapshot_closed) = (self.state.applied, self.state.closed);
        self.bytes_since_snapshot = 0;
    }

    fn delete_entries(&self, from: u64, journal: &mut Journal) {
        (from..=self.last()).for_each(|index| journal.delete(entry_key(self.state.id, index)));
    }

    fn last(&self) -> u64 {
        self.base.0 + self.entries.len() as u64
    }
}

impl Storage for Log {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(RaftState::new(self.hard.clone(), conf_state(&self.state.keepers)))
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_bytes: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        if low <= self.base.0 {
            return Err(StorageError::Compacted.into());
        }
        if high > self.last() + 1 || low > high {
            return Err(StorageError::Unavailable.into());
        }
        let (mut bytes, max_bytes) = (0, max_bytes.into().unwrap_or(u64::MAX));
        let wanted = self.entries.range((low - self.base.0 - 1) as usize..(high - self.base.0 - 1) as usize);
        let fitting = wanted.take_while(|entry| {
            bytes += entry.data.len() as u64;
            entry.index == low || bytes <= max_bytes
        });
        Ok(fitting.cloned().collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index.checked_sub(self.base.0) {
            None => Err(StorageError::Compacted.into()),
            Some(0) => Ok(self.base.1),
            Some(after) => Ok(self.entries.get(after as usize - 1).ok_or(StorageError::Unavailable)?.term),
        }
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.last())
    }

    /// Made afresh, because a snapshot must name the keeper that it is for.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        Ok(snapshot_of(&self.state))
    }
}

pub(super) fn snapshot_of(state: &LedgerState) -> Snapshot {
    let mut snapshot = Snapshot { data: codec::encode(state).into(), ..Snapshot::default() };
    let metadata = snapshot.mut_metadata();
    (metadata.index, metadata.term) = (state.applied, state.applied_term);
    metadata.set_conf_state(conf_state(&state.keepers));
    snapshot
}

fn conf_state(keepers: &Keepers) -> ConfState {
    ConfState::from((keepers.voters.iter().map(|node| node.0), keepers.learners.iter().map(|node| node.0)))
}

fn entry_key(ledger: LedgerId, index: u64) -> Vec<u8> {
    journal::key(LOGS, &[ledger.0, index])
}

/// It sorts just after the newest entry, so that one page of the store takes both writes.
fn hard_state_key(ledger: LedgerId) -> Vec<u8> {
    entry_key(ledger, u64::MAX)
}
