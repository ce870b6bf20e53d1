//! A job whose ledger has lost its latest entries, and so may have had attempts that it knows nothing of.

use peerq_gossip::WallTime;

use super::Job;
use crate::model::{Cause, Held};

/// No task has this place. The stored layout of a job is fixed, so its entry in `requeues` counts the skipped numbers.
const SKIPPED: u32 = u32::MAX;

impl Job {
    /// Later attempts take numbers above `highest`. A job that must not run twice waits for its owner's word.
    pub fn skip_attempts(&mut self, highest: u32, at: WallTime) {
        self.requeues.insert(SKIPPED, highest.max(self.skipped_attempts()));
        if self.info.request.attached {
            self.finish_waiting(Cause::Lost.into(), at);
        } else if !self.info.may_rerun() {
            self.held.get_or_insert(Held::ByOwner);
        }
    }

    pub(super) fn skipped_attempts(&self) -> u32 {
        self.requeues.get(&SKIPPED).copied().unwrap_or(0)
    }
}
