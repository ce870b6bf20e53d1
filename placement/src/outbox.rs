//! The records of one stream that are not yet known to be in three archives.

use std::{collections::BTreeMap, ops::Range};

use peerq_gossip::WallTime;
use serde::{Deserialize, Serialize};

use crate::model::{Position, Positions};

/// No stream gets near this, however often it skips.
const HIGHEST_NUMBER: u64 = 1 << 63;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outbox<T> {
    /// Everything below this has been archived.
    first: u64,
    next: u64,
    items: BTreeMap<u64, T>,
    /// Numbers that went to records which this copy has lost. Only an archive can say what they hold.
    lost: Vec<Range<u64>>,
}

impl<T> Outbox<T> {
    pub fn starting_at(number: u64) -> Self {
        Self { first: number, next: number, items: BTreeMap::new(), lost: Vec::new() }
    }

    pub fn first(&self) -> u64 {
        self.first
    }

    pub fn next(&self) -> u64 {
        self.next
    }

    pub fn items(&self) -> impl ExactSizeIterator<Item = (u64, &T)> {
        self.items.iter().map(|(number, item)| (*number, item))
    }

    pub fn push(&mut self, item: T) {
        self.items.insert(self.next, item);
        self.next = self.next.saturating_add(1);
    }

    /// The positions that this outbox can vouch for, up to the number `end`.
    pub fn positions(&self, stream: u64, end: u64) -> Positions {
        if self.first >= end {
            return Positions::default();
        }
        let lost = self.lost.iter().map(|numbers| Position::range(stream, numbers.clone())).collect();
        Positions::from(Position::range(stream, self.first..end)).without(&lost)
    }

    pub fn remove_below(&mut self, number: u64) {
        self.first = self.first.max(number);
        self.items = self.items.split_off(&self.first);
        self.lost.retain(|numbers| numbers.end > number);
    }

    /// Goes on past any number that lost writes may have used. Those below `known` are known to have been.
    pub fn skip(&mut self, known: u64, now: WallTime) {
        self.lost.extend((self.next < known).then_some(self.next..known));
        // The time keeps apart two recoveries from one copy.
        let next = self.next.max(known).saturating_add(1 << 32).max(now.0.saturating_mul(1 << 16));
        self.next = self.next.max(next.min(HIGHEST_NUMBER));
    }
}

impl<T> Default for Outbox<T> {
    fn default() -> Self {
        Self::starting_at(0)
    }
}
