//! When a steward pins attempts, and how it takes pins back.
//!
//! The ledger may unpin an attempt only once its runner has a deadline for it again, and will never drop that on an
//! older word. So the steward's answers carry an epoch, which the runner repeats when its supervisor has the deadline.

use std::time::Duration;

use peerq_gossip::Time;

use crate::{
    breaks::Break,
    model::Keepers,
    wire::{Epoch, Mode},
};

/// How long a ledger goes without a voter to spare before it pins. Shorter pins on every restart; longer risks a freeze
/// when a second keeper goes.
const PIN_AFTER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub struct Pins {
    epoch: Epoch,
    is_lifting: bool,
}

impl Pins {
    pub fn new(term: u64) -> Self {
        Self { epoch: Epoch { term, count: 0 }, is_lifting: false }
    }

    pub fn epoch(self) -> Epoch {
        self.epoch
    }

    pub fn is_lifting(self) -> bool {
        self.is_lifting
    }

    /// It must not be called while an unpinning is in the log and not applied: an answer could pin that attempt again.
    pub fn set_lifting(&mut self, is_lifting: bool) {
        let is_lifting = is_lifting && !Break::KeepPins.is_on();
        self.epoch.count += u64::from(self.is_lifting != is_lifting);
        self.is_lifting = is_lifting;
    }

    pub fn mode(self, is_pinned: bool) -> Mode {
        match (is_pinned, self.is_lifting) {
            (false, _) => Mode::Leased,
            (true, false) => Mode::Pinned,
            (true, true) => Mode::Unpinning,
        }
    }

    /// Whether a pinned attempt may be unpinned, given the epoch that its runner has repeated.
    pub fn may_unpin(self, repeated: Option<Epoch>) -> bool {
        self.is_lifting && (repeated == Some(self.epoch) || Break::UnpinUnasked.is_on())
    }
}

/// Whether the loss of one more node would stop the ledger, and so freeze healthy jobs, and that is not about to pass.
pub fn are_needed(keepers: &Keepers, bare_since: Option<Time>, now: Time) -> bool {
    // A former voter stays a learner, so with fewer than three keepers no other voter is on its way back.
    (keepers.voters.len() == 1 && keepers.all().count() < 3) || bare_since.is_some_and(|it| now.since(it) >= PIN_AFTER)
}
