//! What a job's owner, an admin or a dependency changes after the submit.

use std::{ops::Range, sync::Arc, time::Duration};

use peerq_gossip::WallTime;

use super::{Job, task_set::TaskSet};
use crate::{
    model::{Amendment, Canceller, Cause, Class, Topic, limits},
    replicated::queue::Amended,
};

impl Job {
    /// Whether the ledger has yet to commit this. Evictions are between gossip and the runners alone.
    pub fn lacks(&self, amended: &Amended) -> bool {
        !self.is_final()
            && !matches!(amended.val, Amendment::Evict(_))
            && self.amendments.get(&amended.val.topic()).is_none_or(|taken| taken.marker < amended.marker)
    }

    pub fn amend(&mut self, amended: &Amended, at: WallTime) {
        if !self.lacks(amended) {
            return;
        }
        self.amendments.insert(amended.val.topic(), amended.clone());
        match amended.val {
            Amendment::Hold(held) => self.held = held,
            Amendment::Suspend(is_suspended) => self.is_suspended = is_suspended,
            Amendment::Priority { priority, is_raised } => {
                let class = self.class_mut();
                (class.priority, class.is_raised) = (priority, is_raised);
            }
            Amendment::TimeLimit(limit) => self.class_mut().time_limit = limit,
            Amendment::CancelTasks(first, last) => {
                let places = self.info.request.array.as_ref().map_or(0..0, |array| array.places(first, last));
                self.cancelled_tasks.add(places.clone());
                self.finish_waiting_in(places, &Cause::Cancelled.into(), at);
            }
            Amendment::Evict(_) => {}
            Amendment::CancelledBy(ref canceller) => self.note_canceller(canceller.clone()),
            Amendment::Retry(_) => self.declined_by.clear(),
        }
    }

    /// The tasks that were cancelled before are not theirs.
    pub(super) fn note_canceller(&mut self, Canceller { user, tasks }: Canceller) {
        let mut new = Vec::from_iter((tasks.is_none() && !self.cancelled).then_some(None));
        if let Some(array) = self.info.request.array.as_ref().filter(|_| !self.cancelled) {
            let (mut left, (first, last)) = (TaskSet::default(), tasks.unwrap_or((0, u32::MAX)));
            left.add(array.places(first, last));
            let named = self.cancellers.iter().filter_map(|it| it.tasks).map(|(first, last)| array.places(first, last));
            self.cancelled_tasks.ranges().chain(named).for_each(|places| drop(left.take(places)));
            let indices = |places: Range<u32>| array.index_at(places.start).zip(array.index_at(places.end - 1));
            new.extend(left.ranges().filter_map(indices).map(Some));
        }
        new.retain(|tasks| self.cancellers.iter().all(|known| known.tasks != *tasks));
        self.cancellers.extend(new.into_iter().map(|tasks| Canceller { user: user.clone(), tasks }));
        self.cancellers.truncate(limits::CANCELLERS);
    }

    pub fn is_held(&self) -> bool {
        self.held.is_some()
    }

    /// Whether an attempt has ended that was not declined or given back.
    pub fn has_ever_run(&self) -> bool {
        self.highest_attempt > 0
    }

    pub fn progress(&self) -> u32 {
        self.counts.values().fold(self.highest_attempt, |sum, count| sum.wrapping_add(*count))
    }

    /// For how long every node had been declining it at its last retry, unless a task has run since.
    pub fn declined_for(&self) -> Duration {
        match self.amendments.get(&Topic::Retry).map(|amended| &amended.val) {
            Some(Amendment::Retry(retry)) if retry.progress == self.progress() => retry.declined_for,
            _ => Duration::ZERO,
        }
    }

    pub fn amendments(&self) -> impl Iterator<Item = &Amended> {
        self.amendments.values()
    }

    pub fn gated(&self) -> impl Iterator<Item = Range<u32>> {
        self.gated.ranges()
    }

    /// Lets these gated tasks start or, with a reason, ends them.
    pub fn open_gate(&mut self, places: Range<u32>, unmet: Option<&str>, at: WallTime) {
        for places in self.gated.take(places) {
            match unmet {
                None => self.fresh.add(places),
                Some(reason) => self.record(places, Cause::Unmet(reason.into()).into(), at),
            }
        }
    }

    fn class_mut(&mut self) -> &mut Class {
        Arc::make_mut(&mut Arc::make_mut(&mut self.info).request.class)
    }
}
