//! Where a record stands among all of a cluster's, so that two nodes can tell exactly which records one of them lacks.

use std::ops::Range;

use peerq_gossip::NodeId;
use rangemap::RangeSet;
use serde::{Deserialize, Serialize};

use crate::LedgerId;

/// A stream of records, and a number in it. Each ledger has a stream, and so has each node, for its audit records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub stream: u64,
    pub number: u64,
}

/// A set of positions, most of which have no record. A stream that has ended is taken whole, and one start of a node
/// numbers its ledgers in a row, so even years of records come to few ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Range<Position>>", into = "Vec<Range<Position>>")]
pub struct Positions(RangeSet<Position>);

impl Position {
    /// As the end of a range of numbers, this takes in the rest of the stream.
    pub const END: u64 = u64::MAX;

    /// Sorts as positions do.
    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.stream) << 64 | u128::from(self.number)).to_be_bytes()
    }

    pub fn from_bytes(bytes: [u8; 16]) -> Self {
        let whole = u128::from_be_bytes(bytes);
        Self { stream: (whole >> 64) as u64, number: whole as u64 }
    }

    #[must_use]
    pub fn next(self) -> Self {
        Self::from_bytes(u128::from_be_bytes(self.to_bytes()).saturating_add(1).to_be_bytes())
    }

    pub fn range(stream: u64, numbers: Range<u64>) -> Range<Self> {
        let end = Self { stream, number: numbers.end };
        Self { stream, number: numbers.start }..if numbers.end == Self::END { end.next() } else { end }
    }

    pub fn of_ledgers(first: LedgerId, last: LedgerId) -> Range<Self> {
        Self { stream: first.0, number: 0 }..Self::range(last.0, 0..Self::END).end
    }

    pub fn stream_of(node: NodeId) -> u64 {
        node.0
    }
}

impl Positions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<Position>> {
        self.0.iter().cloned()
    }

    pub fn contains(&self, position: Position) -> bool {
        self.0.contains(&position)
    }

    pub fn insert(&mut self, range: Range<Position>) {
        if !range.is_empty() {
            self.0.insert(range);
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.extend(other.ranges());
    }

    pub fn remove(&mut self, other: &Self) {
        other.ranges().for_each(|range| self.0.remove(range));
    }

    #[must_use]
    pub fn without(&self, other: &Self) -> Self {
        self.0.iter().flat_map(|range| other.0.gaps(range)).collect()
    }

    /// Its cost follows the size of `self`, so that should be the smaller.
    #[must_use]
    pub fn within(&self, other: &Self) -> Self {
        self.without(&self.without(other))
    }

    /// These, and all that follow them in their streams.
    #[must_use]
    pub fn to_stream_ends(&self) -> Self {
        let end = |range: &Range<Position>| Position::range(range.start.stream, 0..Position::END).end.max(range.end);
        self.ranges().map(|range| range.start..end(&range)).collect()
    }

    /// Those that come before `end`.
    #[must_use]
    pub fn before(&self, end: Position) -> Self {
        self.ranges().map(|range| range.start..range.end.min(end)).collect()
    }
}

impl Extend<Range<Position>> for Positions {
    fn extend<I: IntoIterator<Item = Range<Position>>>(&mut self, ranges: I) {
        ranges.into_iter().for_each(|range| self.insert(range));
    }
}

impl FromIterator<Range<Position>> for Positions {
    fn from_iter<I: IntoIterator<Item = Range<Position>>>(ranges: I) -> Self {
        let mut all = Self::default();
        all.extend(ranges);
        all
    }
}

impl From<Range<Position>> for Positions {
    fn from(range: Range<Position>) -> Self {
        [range].into_iter().collect()
    }
}

/// A damaged message may have ranges that go backwards, on which the set's own decoding would panic.
impl From<Vec<Range<Position>>> for Positions {
    fn from(ranges: Vec<Range<Position>>) -> Self {
        ranges.into_iter().collect()
    }
}

impl From<Positions> for Vec<Range<Position>> {
    fn from(positions: Positions) -> Self {
        positions.ranges().collect()
    }
}

#[cfg(test)]
mod tests {
    use peerq_gossip::codec;
    use proptest::prelude::*;

    use super::*;

    fn sets() -> impl Strategy<Value = Positions> {
        let ranges = prop::collection::vec((0..3u64, 0..6u64, prop_oneof![0..6u64, Just(Position::END)]), 0..5);
        ranges.prop_map(|all| all.into_iter().map(|(stream, from, to)| Position::range(stream, from..to)).collect())
    }

    #[test]
    fn ledgers_in_a_row_take_one_range_once_they_have_ended() {
        let all: Positions = (5..9).map(|stream| Position::range(stream, 0..Position::END)).collect();
        assert_eq!(all, Position::of_ledgers(LedgerId(5), LedgerId(8)).into());
    }

    proptest! {
        #[test]
        fn set_operations_agree_with_membership(a in sets(), b in sets(), stream in 0..3u64, number in 0..7u64) {
            let at = Position { stream, number };
            prop_assert_eq!(a.without(&b).contains(at), a.contains(at) && !b.contains(at));
            prop_assert_eq!(a.within(&b).contains(at), a.contains(at) && b.contains(at));
            prop_assert_eq!(codec::decode::<Positions>(&codec::encode(&a)).unwrap(), a);
        }
    }
}
