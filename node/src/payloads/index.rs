//! Which blobs are on this node's disk, and why each stays there.
//!
//! A blob stays while it is pinned, while it is promised, or until its own time. A piece also stays while a manifest on
//! this disk lists it, which only [`super::sweep`] finds out, since the lists would not fit in memory.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    ops::RangeInclusive,
    rc::Rc,
};

use peerq_gossip::WallTime;
use peerq_model::{BlobId, BlobRef};
use tokio::time::Instant;

use crate::cluster::calls::payloads::{BlobKey, BlobKind};

const BLOCK_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
pub struct Entry {
    pub kept_until: WallTime,
    /// Somebody was told that it is here, and has until then to make a job of it.
    pub promised_until: Instant,
    /// When it last matched its hash. `None` until this daemon has checked and synced it.
    pub verified: Option<Instant>,
}

#[derive(Default)]
pub struct Index {
    entries: BTreeMap<BlobKey, Entry>,
    /// A blob that is not here yet may be pinned too.
    pins: BTreeMap<BlobKey, u32>,
    /// The entries without a pin, apart from pieces, in the order in which their time is up.
    unpinned: BTreeSet<(WallTime, BlobKey)>,
    /// By user: the cost of their blobs, and of those that are being written.
    usage: BTreeMap<u32, u64>,
    reserved: u64,
    /// Their files do not have their new times yet.
    pub retimed: BTreeSet<BlobKey>,
    /// Some of these users' pieces may be of no more use.
    pub unswept: BTreeSet<u32>,
    /// These users have lost a blob to damage.
    pub damaged: BTreeSet<u32>,
}

/// Keeps blobs from being erased, until it is dropped.
pub struct Pin {
    index: Rc<RefCell<Index>>,
    keys: Vec<BlobKey>,
}

/// Counts bytes that are about to be written as used, until it is dropped.
pub struct Reservation {
    index: Rc<RefCell<Index>>,
    uid: u32,
    bytes: u64,
}

/// What a blob takes of the disk, and so of its owner's quota.
pub fn cost(key: BlobKey) -> u64 {
    u64::from(key.blob.bytes).max(1).next_multiple_of(BLOCK_BYTES)
}

impl Index {
    pub fn get(&self, key: BlobKey) -> Option<&Entry> {
        self.entries.get(&key)
    }

    pub fn all(&self) -> impl Iterator<Item = (BlobKey, &Entry)> {
        self.entries.iter().map(|(key, entry)| (*key, entry))
    }

    pub fn of_kind(&self, uid: u32, kind: BlobKind) -> impl Iterator<Item = (BlobKey, &Entry)> {
        self.entries.range(keys_of(uid, kind)).map(|(key, entry)| (*key, entry))
    }

    /// The next key in a round of all of them.
    pub fn after(&self, key: Option<BlobKey>) -> Option<BlobKey> {
        let later = key.and_then(|key| self.entries.range(key..).find(|(other, _)| **other != key));
        later.or(self.entries.first_key_value()).map(|(key, _)| *key)
    }

    pub fn unpinned(&self) -> impl DoubleEndedIterator<Item = (WallTime, BlobKey)> {
        self.unpinned.iter().copied()
    }

    pub fn users(&self) -> Vec<u32> {
        self.usage.keys().copied().collect()
    }

    pub fn usage(&self, uid: u32) -> u64 {
        self.usage.get(&uid).copied().unwrap_or(0)
    }

    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    pub fn is_pinned(&self, key: BlobKey) -> bool {
        self.pins.contains_key(&key)
    }

    /// Whether it is here, and neither pinned nor promised at that time.
    pub fn is_free(&self, key: BlobKey, at: Instant) -> bool {
        self.get(key).is_some_and(|entry| entry.promised_until <= at) && !self.is_pinned(key)
    }

    pub fn insert(&mut self, key: BlobKey, entry: Entry) {
        self.remove(key);
        self.entries.insert(key, entry);
        *self.usage.entry(key.uid).or_default() += cost(key);
        self.list_if_unpinned(key);
    }

    pub fn remove(&mut self, key: BlobKey) {
        self.unlist(key);
        if self.entries.remove(&key).is_some() {
            *self.usage.entry(key.uid).or_default() -= cost(key);
        }
    }

    pub fn promise(&mut self, key: BlobKey, until: Instant) {
        self.entries.entry(key).and_modify(|entry| entry.promised_until = until);
    }

    pub fn note_verified(&mut self, key: BlobKey) {
        self.entries.entry(key).and_modify(|entry| entry.verified = Some(Instant::now()));
    }

    pub fn set_kept_until(&mut self, key: BlobKey, time: WallTime) {
        self.unlist(key);
        if let Some(entry) = self.entries.get_mut(&key) {
            entry.kept_until = time;
            self.retimed.insert(key);
        }
        self.list_if_unpinned(key);
    }

    fn unlist(&mut self, key: BlobKey) {
        if let Some(entry) = self.entries.get(&key) {
            self.unpinned.remove(&(entry.kept_until, key));
        }
    }

    fn list_if_unpinned(&mut self, key: BlobKey) {
        match self.entries.get(&key).filter(|_| !self.pins.contains_key(&key)) {
            Some(_) if key.kind == BlobKind::Piece => drop(self.unswept.insert(key.uid)),
            Some(entry) => drop(self.unpinned.insert((entry.kept_until, key))),
            None => {}
        }
    }
}

impl Pin {
    pub fn new(index: Rc<RefCell<Index>>) -> Self {
        Self { index, keys: Vec::new() }
    }

    pub fn add(&mut self, key: BlobKey) {
        let mut index = self.index.borrow_mut();
        index.unlist(key);
        *index.pins.entry(key).or_default() += 1;
        self.keys.push(key);
    }

    pub fn keys(&self) -> &[BlobKey] {
        &self.keys
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut index = self.index.borrow_mut();
        for &key in &self.keys {
            if index.pins.get(&key).is_some_and(|&count| count > 1) {
                index.pins.entry(key).and_modify(|count| *count -= 1);
            } else {
                index.pins.remove(&key);
                index.list_if_unpinned(key);
            }
        }
    }
}

impl Reservation {
    pub fn new(index: Rc<RefCell<Index>>, uid: u32, bytes: u64) -> Self {
        *index.borrow_mut().usage.entry(uid).or_default() += bytes;
        index.borrow_mut().reserved += bytes;
        Self { index, uid, bytes }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut index = self.index.borrow_mut();
        *index.usage.entry(self.uid).or_default() -= self.bytes;
        index.reserved -= self.bytes;
    }
}

fn keys_of(uid: u32, kind: BlobKind) -> RangeInclusive<BlobKey> {
    let key = |byte, bytes| BlobKey { uid, kind, blob: BlobRef { id: BlobId([byte; 32]), bytes } };
    key(0, 0)..=key(u8::MAX, u32::MAX)
}
