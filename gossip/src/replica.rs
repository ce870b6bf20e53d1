//! Replicated state: an ordered map of small CRDTs, and the bookkeeping that tells which of them a peer lacks.
//!
//! Each node numbers its own writes. A replica holds an unbroken prefix of each author's writes, so one number per
//! author (a version vector) describes it. Only an author's latest write to a key is remembered, and a peer is sent
//! the key's merged value, which covers that write. So catching up costs no more than the state's size.
//!
//! A state may drop keys that another key's value covers. Their writes then count as writes to that key, so a peer that
//! lacks them is sent the cover, and nothing is remembered of the keys themselves.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    ops::Bound,
};

use crdts::{CmRDT, Dot, VClock};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

use crate::{
    NodeId,
    codec::{self, DecodeError},
    journal::{self, Journal, Records},
};

const FACTS: u8 = b'f';
const VERSIONS: u8 = b'v';
const SET_ASIDE: u8 = b'x';

/// Marks a stored value that holds a write of ours with no number yet. After a crash nobody would otherwise hear of it.
const UNPUBLISHED: u64 = 0;

/// A delta stops growing at this size, so that it never delays a heartbeat for long.
pub const PAGE_BYTES: usize = 192 << 10;

/// A map whose values merge: in any order, any number of times, to the same result.
pub trait State: Default {
    type Key: Ord + Clone + Serialize;
    type Fact: Serialize + DeserializeOwned;

    fn key(fact: &Self::Fact) -> Self::Key;
    /// Returns whether anything changed.
    fn merge(&mut self, fact: Self::Fact) -> bool;
    fn fact(&self, key: &Self::Key) -> Option<Self::Fact>;

    /// The key whose value has made this one void for good. That key has no cover itself.
    fn cover(&self, _: &Self::Key) -> Option<Self::Key> {
        None
    }

    /// The keys that have been dropped for a cover since the last call.
    fn take_covered(&mut self) -> Vec<Self::Key> {
        Vec::new()
    }
}

pub type Versions = VClock<NodeId>;

/// One author's writes numbered above `after` and up to `through`, less those that it has since overwritten.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Delta {
    pub author: NodeId,
    pub after: u64,
    pub through: u64,
    /// Encoded one by one, so that a fact from a newer release spoils only itself.
    pub facts: Vec<(u64, ByteBuf)>,
}

/// The delta follows writes that this replica lacks.
#[derive(Debug, PartialEq)]
pub struct Gap;

enum Write<K> {
    Applied(K),
    /// Not understood here, but kept and passed on.
    SetAside(ByteBuf),
}

type Dots = Vec<(NodeId, u64)>;

pub struct Replica<S: State> {
    pub state: S,
    me: NodeId,
    versions: Versions,
    digest: u64,
    writes: BTreeMap<NodeId, BTreeMap<u64, Write<S::Key>>>,
    dots: BTreeMap<S::Key, Dots>,
    set_aside: usize,
    unpublished: BTreeSet<S::Key>,
    /// Those of `unpublished` that are numbered first, in this order.
    ordered: Vec<S::Key>,
    /// See [`Self::write_hearsay`].
    hearsay: BTreeSet<S::Key>,
    is_hearsay_unsaved: bool,
    unsaved: BTreeSet<S::Key>,
    unsaved_authors: BTreeSet<NodeId>,
}

impl<S: State> Replica<S> {
    pub fn recover(me: NodeId, records: &Records) -> Result<Self, DecodeError> {
        let mut replica = Self {
            state: S::default(),
            me,
            versions: Versions::new(),
            digest: 0,
            writes: BTreeMap::new(),
            dots: BTreeMap::new(),
            set_aside: 0,
            unpublished: BTreeSet::new(),
            ordered: Vec::new(),
            hearsay: BTreeSet::new(),
            is_hearsay_unsaved: false,
            unsaved: BTreeSet::new(),
            unsaved_authors: BTreeSet::new(),
        };
        for (author, number) in journal::read_all(records, &[VERSIONS])? {
            replica.raise_version(author, number);
        }
        for (dots, fact) in journal::read_all::<(Dots, S::Fact)>(records, &[FACTS])? {
            let key = S::key(&fact);
            for (author, number) in dots {
                if number == UNPUBLISHED {
                    replica.write_again(key.clone());
                } else {
                    replica.note_write(author, number, &key);
                }
            }
            replica.merge(fact);
            replica.pass_to_cover(&key);
        }
        // After an upgrade these may make sense.
        for (author, number, bytes) in journal::read_all::<(NodeId, u64, ByteBuf)>(records, &[SET_ASIDE])? {
            replica.take_fact(author, number, bytes, &mut Journal::default());
        }
        Ok(replica)
    }

    pub fn versions(&self) -> &Versions {
        &self.versions
    }

    /// Equal on two replicas that hold the same writes, and almost never otherwise.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub fn set_aside(&self) -> usize {
        self.set_aside
    }

    /// Takes effect here at once, and reaches others through [`Self::publish`].
    pub fn write(&mut self, fact: S::Fact) -> bool {
        let key = S::key(&fact);
        let changed = self.merge(fact);
        if changed {
            self.hearsay.remove(&key);
            self.unpublished.insert(key);
        }
        changed
    }

    /// Takes a fact that others have most likely published. It is stored with the next [`Self::publish`], and becomes a
    /// write of ours only if gossip has not brought the same by [`Self::adopt_hearsay`] or a restart.
    pub fn write_hearsay(&mut self, fact: S::Fact) {
        let key = S::key(&fact);
        if self.merge(fact) {
            self.hearsay.insert(key);
            self.is_hearsay_unsaved = true;
        }
    }

    pub fn adopt_hearsay(&mut self) {
        self.unpublished.extend(mem::take(&mut self.hearsay));
    }

    /// Passes on a fact that came by another route than gossip, whose author is yet to publish it.
    pub fn write_again(&mut self, key: S::Key) {
        self.unpublished.insert(key);
    }

    /// Publishes a key such that whoever has it also has those of earlier calls.
    pub fn write_in_order(&mut self, key: S::Key) {
        self.unpublished.insert(key.clone());
        self.ordered.push(key);
    }

    pub fn has_unpublished(&self) -> bool {
        !self.unpublished.is_empty()
    }

    pub fn has_unsaved(&self) -> bool {
        !self.unsaved_authors.is_empty() || !self.unsaved.is_empty()
    }

    /// Numbers this node's new writes. They are synced before they are sent, so that no number is used twice.
    pub fn publish(&mut self, journal: &mut Journal) -> Vec<Delta> {
        let mut sent = self.versions.get(&self.me);
        let mut ordered = mem::take(&mut self.ordered);
        ordered.retain(|key| self.unpublished.remove(key));
        for key in ordered.into_iter().chain(mem::take(&mut self.unpublished)) {
            if !self.pass_to_cover(&key) {
                let number = self.versions.inc(self.me).counter;
                self.note_write(self.me, number, &key);
                self.raise_version(self.me, number);
                self.save_fact(&key, journal);
            }
        }
        if mem::take(&mut self.is_hearsay_unsaved) {
            self.hearsay.iter().for_each(|key| self.save_fact(key, journal));
        }
        self.save_version(self.me, journal);
        journal.require_sync();
        std::iter::from_fn(|| {
            let (delta, _) = self.page(self.me, sent, PAGE_BYTES)?;
            sent = delta.through;
            Some(delta)
        })
        .collect()
    }

    pub fn apply(&mut self, delta: Delta, journal: &mut Journal) -> Result<(), Gap> {
        let held = self.versions.get(&delta.author);
        if delta.through <= held || delta.author == self.me {
            return Ok(());
        }
        if delta.after > held {
            return Err(Gap);
        }
        for (number, bytes) in delta.facts {
            if number > held && number <= delta.through {
                self.take_fact(delta.author, number, bytes, journal);
            }
        }
        self.raise_version(delta.author, delta.through);
        self.unsaved_authors.insert(delta.author);
        Ok(())
    }

    /// A page of what a replica at `theirs` lacks, and whether there is more.
    pub fn missing_from(&self, theirs: &Versions) -> (Vec<Delta>, bool) {
        let mut deltas = Vec::new();
        let mut room = PAGE_BYTES;
        for dot in self.versions.iter() {
            let Some((delta, bytes)) = self.page(*dot.actor, theirs.get(dot.actor), room) else { continue };
            deltas.push(delta);
            room = room.saturating_sub(bytes);
            if room == 0 {
                return (deltas, true);
            }
        }
        (deltas, false)
    }

    /// Writes what came from others. Losing it costs only a catch-up, so it need not be synced at once.
    pub fn save(&mut self, journal: &mut Journal) {
        mem::take(&mut self.unsaved).iter().for_each(|key| self.save_fact(key, journal));
        mem::take(&mut self.unsaved_authors).into_iter().for_each(|author| self.save_version(author, journal));
    }

    fn merge(&mut self, fact: S::Fact) -> bool {
        let changed = self.state.merge(fact);
        self.state.take_covered().iter().for_each(|key| _ = self.pass_to_cover(key));
        changed
    }

    /// Returns whether the key has a cover.
    fn pass_to_cover(&mut self, key: &S::Key) -> bool {
        let Some(cover) = self.state.cover(key) else { return false };
        for (author, number) in self.dots.remove(key).unwrap_or_default() {
            self.writes.entry(author).or_default().remove(&number);
            self.note_write(author, number, &cover);
        }
        self.unpublished.remove(key);
        self.unsaved.extend([key.clone(), cover]);
        true
    }

    fn raise_version(&mut self, author: NodeId, number: u64) {
        let gain = number.saturating_sub(self.versions.get(&author));
        self.digest = self.digest.wrapping_add((author.0 | 1).wrapping_mul(gain));
        self.versions.apply(Dot::new(author, number));
    }

    fn page(&self, author: NodeId, after: u64, room: usize) -> Option<(Delta, usize)> {
        let held = self.versions.get(&author);
        if held <= after {
            return None;
        }
        let mut delta = Delta { author, after, through: held, facts: Vec::new() };
        let mut size = 0;
        let range = (Bound::Excluded(after), Bound::Included(held));
        for (&number, write) in self.writes.get(&author).into_iter().flat_map(|writes| writes.range(range)) {
            let bytes = match write {
                Write::Applied(key) => self.state.fact(key).map(|fact| codec::encode(&fact).into()),
                Write::SetAside(bytes) => Some(bytes.clone()),
            };
            let Some(bytes): Option<ByteBuf> = bytes else { continue };
            size += bytes.len();
            delta.facts.push((number, bytes));
            if size >= room {
                delta.through = number;
                break;
            }
        }
        Some((delta, size))
    }

    fn take_fact(&mut self, author: NodeId, number: u64, bytes: ByteBuf, journal: &mut Journal) {
        if let Ok(fact) = codec::decode_whole(&bytes) {
            let key = S::key(&fact);
            self.merge(fact);
            let key = self.state.cover(&key).unwrap_or(key);
            if self.hearsay.contains(&key) && self.state.fact(&key).is_some_and(|held| codec::encode(&held) == *bytes) {
                self.hearsay.remove(&key);
            }
            self.note_write(author, number, &key);
            self.unsaved.insert(key);
        } else {
            journal.put(journal::key(SET_ASIDE, &[author.0, number]), &(author, number, &bytes));
            let earlier = self.writes.entry(author).or_default().insert(number, Write::SetAside(bytes));
            self.set_aside += usize::from(earlier.is_none());
        }
    }

    fn note_write(&mut self, author: NodeId, number: u64, key: &S::Key) {
        let writes = self.writes.entry(author).or_default();
        let dots = self.dots.entry(key.clone()).or_default();
        match dots.iter_mut().find(|(writer, _)| *writer == author) {
            Some((_, latest)) if *latest > number => return,
            Some((_, latest)) => drop(writes.remove(&mem::replace(latest, number))),
            None => {
                dots.reserve_exact(1);
                dots.push((author, number));
            }
        }
        writes.insert(number, Write::Applied(key.clone()));
    }

    fn save_fact(&self, key: &S::Key, journal: &mut Journal) {
        let record = record_key(key);
        if let Some(fact) = self.state.fact(key) {
            let is_pending = self.unpublished.contains(key) || self.hearsay.contains(key);
            let dots = self.dots.get(key).into_iter().flatten().copied();
            journal.put(record, &(dots.chain(is_pending.then_some((self.me, UNPUBLISHED))).collect::<Dots>(), fact));
        } else if self.state.cover(key).is_some() {
            journal.delete(record);
        }
    }

    fn save_version(&self, author: NodeId, journal: &mut Journal) {
        journal.put(journal::key(VERSIONS, &[author.0]), &(author, self.versions.get(&author)));
    }
}

/// Where a fact is stored. The format's number gives way to the space's.
pub fn record_key(key: &impl Serialize) -> Vec<u8> {
    let mut record = codec::encode(key);
    record[0] = FACTS;
    record
}

pub fn stored_fact<S: State>(key: &[u8], value: &[u8]) -> Option<S::Fact> {
    key.starts_with(&[FACTS]).then(|| codec::decode::<(Dots, S::Fact)>(value).ok()).flatten().map(|(_, fact)| fact)
}

#[cfg(test)]
mod tests;
