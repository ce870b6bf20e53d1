//! That a job fails for its declines only if it is new, and is held for them only after an hour.

use peerq_model::{Held, Summary, limits};

use crate::sim::{
    Check, Rare,
    world::{Micros, World},
};

impl World {
    pub(super) fn check_giving_up(&mut self, place: usize) {
        self.note(Rare::GaveUp);
        let job = &self.jobs[place];
        // Its ledger had it before its client was told, and that steward's clock may be slow.
        let latest =
            job.acknowledged_at.map(|when| when + limits::FAIL_DECLINED_WITHIN.as_micros() as Micros * 11 / 10);
        let was_new = job.declined_at.values().min().is_some_and(|&first| latest.is_none_or(|latest| first <= latest));
        self.require(
            (was_new && job.runs.values().all(Vec::is_empty)) || self.is_salvaged(place),
            Check::OneOutcome,
            |world| format!("{} failed for its declines, though it had waited or run", world.jobs[place].work.name),
        );
    }

    pub(super) fn check_hold(&mut self, place: usize, summary: &Summary) {
        if summary.held != Some(Held::Declined) {
            return;
        }
        self.note(Rare::HeldForDeclines);
        let soonest = limits::HOLD_DECLINED_AFTER.as_micros() as Micros * 9 / 10;
        let is_due = self.jobs[place].declined_at.values().any(|first| self.now >= first + soonest);
        self.require(is_due, Check::OneOutcome, |world| {
            format!("{} was held before an hour of declines", world.jobs[place].work.name)
        });
    }
}
