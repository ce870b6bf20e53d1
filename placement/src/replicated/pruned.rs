//! The set of ledgers whose jobs the queue has dropped. It only grows, and takes the place of their tombstones.
//!
//! One start of an origin numbers its ledgers in a row, so the set comes to about one range for each start.

use std::ops::RangeInclusive;

use peerq_gossip::WallTime;
use rangemap::RangeInclusiveSet;
use serde::{Deserialize, Serialize};

use crate::model::LedgerId;

/// The pruned ledgers whose ids differ only in their last 16 bits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pruned {
    pub block: u64,
    /// The first and last of each run. After a [`Self::union`] they are in order, and apart.
    runs: Vec<(u16, u16)>,
    /// The latest of any of their jobs.
    pub last_ending: Option<WallTime>,
}

impl Pruned {
    pub fn of(ledger: LedgerId, last_ending: Option<WallTime>) -> Self {
        Self { block: Self::block_of(ledger), runs: vec![(ledger.0 as u16, ledger.0 as u16)], last_ending }
    }

    pub fn block_of(ledger: LedgerId) -> u64 {
        ledger.0 >> u16::BITS
    }

    pub fn contains(&self, ledger: LedgerId) -> bool {
        let run = self.runs.get(self.runs.partition_point(|&(_, last)| last < ledger.0 as u16));
        run.is_some_and(|&(first, _)| first <= ledger.0 as u16)
    }

    pub fn ledgers(&self) -> impl Iterator<Item = RangeInclusive<LedgerId>> {
        let id = |low: u16| LedgerId(self.block << u16::BITS | u64::from(low));
        self.sound_runs().map(move |run| id(*run.start())..=id(*run.end()))
    }

    pub fn union(&self, other: Option<&Self>) -> Self {
        let both = || other.into_iter().chain([self]);
        let runs: RangeInclusiveSet<u16> = both().flat_map(Self::sound_runs).collect();
        let runs = runs.into_iter().map(RangeInclusive::into_inner).collect();
        Self { block: self.block, runs, last_ending: both().filter_map(|it| it.last_ending).max() }
    }

    /// A damaged message may have a run that goes backwards, or a block that no id is in.
    fn sound_runs(&self) -> impl Iterator<Item = RangeInclusive<u16>> {
        let is_block = self.block <= Self::block_of(LedgerId(u64::MAX));
        self.runs.iter().map(|&(first, last)| first..=last).filter(move |run| is_block && !run.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_union_has_just_the_ledgers_of_its_parts_in_the_fewest_runs(
            parts in prop::collection::vec(prop::collection::vec((0..24u16, 0..24u16), 0..3), 1..5),
        ) {
            let top = |low: u16| u16::MAX - 23 + low;
            let part = |runs: &Vec<(u16, u16)>| {
                Pruned { block: 0, runs: runs.iter().map(|&(a, b)| (top(a), top(b))).collect(), last_ending: None }
            };
            let all = parts.iter().fold(None, |all, runs| Some(part(runs).union(all.as_ref()))).unwrap();
            for low in 0..24 {
                let is_named = parts.iter().flatten().any(|&(first, last)| (first..=last).contains(&low));
                prop_assert_eq!(all.contains(LedgerId(top(low).into())), is_named);
            }
            prop_assert!(all.runs.windows(2).all(|pair| pair[1].0 - pair[0].1 > 1));
        }
    }
}
