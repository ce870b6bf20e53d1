//! A job whose ledger has lost its latest entries, and so may have had attempts that it knows nothing of.

use peerq_gossip::WallTime;

use super::Job;
use crate::model::{Cause, Held};

impl Job {
    /// Later attempts take numbers above `highest`. A job that must not run twice waits for its owner's word.
    pub fn skip_attempts(&mut self, highest: u32, at: WallTime) {
        self.skipped_attempts = self.skipped_attempts.max(highest);
        if self.info.request.attached {
            self.finish_waiting(Cause::Lost.into(), at);
        } else if !self.info.may_rerun() {
            self.held.get_or_insert(Held::ByOwner);
            self.task_holds =
                self.task_holds.iter().filter(|(_, held)| held.is_some()).map(|(at, it)| (at.clone(), *it)).collect();
        }
    }
}
