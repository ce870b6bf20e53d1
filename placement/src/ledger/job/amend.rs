//! What a job's owner, an admin or a dependency changes after the submit.

use std::{ops::Range, sync::Arc, time::Duration};

use peerq_gossip::WallTime;

use super::{
    Job,
    task_set::{ALL, TaskSet},
};
use crate::{
    model::{Amendment, Canceller, Cause, Dependencies, Held, Paths, Request, TaskChange, Topic, Unmet, limits},
    replicated::queue::{Amended, holds_by_task},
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
            Amendment::Hold(_) | Amendment::Priority { .. } | Amendment::TimeLimit(_) | Amendment::OfTasks(..) => {
                self.change_tasks(&amended.val);
            }
            Amendment::Suspend(is_suspended) => self.is_suspended = is_suspended,
            Amendment::AdminSuspend(is_suspended) => self.is_suspended_by_admin = is_suspended,
            Amendment::Name(ref name) => {
                let has_files = self.has_ever_run() || !self.attempts.is_empty();
                let request = self.request_mut();
                let earlier = std::mem::replace(&mut request.name, name.clone());
                request.name_in_files = request.name_in_files.take().or(has_files.then_some(earlier));
                self.task_labels.names.clear();
            }
            Amendment::Comment(ref comment) => {
                self.request_mut().comment = comment.clone();
                self.task_labels.comments.clear();
            }
            Amendment::Paths(_) if self.has_ever_run() || !self.attempts.is_empty() => {}
            Amendment::Paths(ref paths) => self.request_mut().set_paths(Paths::clone(paths)),
            Amendment::MaxRunning(most) => self.request_mut().array.iter_mut().for_each(|it| it.max_running = most),
            Amendment::Dependencies(ref dependencies) => {
                let request = self.request_mut();
                Dependencies {
                    after: request.after,
                    needs_one_dependency: request.needs_one_dependency,
                    singleton: request.singleton,
                    unmet: request.unmet,
                } = Dependencies::clone(dependencies);
                self.close_gate();
                self.end_unmet(at);
            }
            Amendment::Begin(begin) => {
                // What it has waited for already may have left the queue since.
                let has_waited = self.gated.count() == 0;
                let request = self.request_mut();
                request.after.iter_mut().for_each(|dependency| dependency.is_settled |= has_waited);
                request.begin = begin;
                self.close_gate();
            }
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

    fn change_tasks(&mut self, amendment: &Amendment) {
        let Some((tasks, change)) = amendment.task_change() else { return };
        let places = self.info.places(tasks);
        match change {
            TaskChange::Hold(held) => {
                if amendment.topic() == Topic::Hold {
                    self.held = held;
                }
                if held.is_none() {
                    self.declined_between.clear();
                }
                // Runners read the holds from gossip, so here too the later write wins, whichever came first.
                let since = self.amendments.get(&Topic::Hold).map(|whole| whole.marker);
                let later = self.amendments.range(Topic::FIRST_OF_TASKS..).map(|(_, it)| it);
                let holds = holds_by_task(later.filter(|it| Some(it.marker) > since));
                let holds = holds.into_iter().map(|(tasks, held)| (self.info.places(tasks.into_inner()), held));
                self.task_holds = holds.filter(|(places, _)| !places.is_empty()).collect();
            }
            _ if places.is_empty() => {}
            TaskChange::Priority { priority, is_raised } => {
                self.edit_classes(places, |class| {
                    if !class.has_fixed_priority {
                        (class.priority, class.is_raised) = (priority, is_raised);
                    }
                });
            }
            TaskChange::AdminPriority(priority) => self.edit_classes(places, |class| class.fix_priority(priority)),
            TaskChange::CheckedTimeLimit { limit, version } => self.set_checked_limit(places, limit, version),
            TaskChange::TimeLimit(limit) => self.edit_classes(places, |class| class.time_limit = limit),
            TaskChange::Terms { terms, keeps_time_limit } => self.replace_terms(places, &terms, keeps_time_limit),
            // The node that took the update has checked this, unless others raced it.
            _ if self.task_labels.bytes() >= 2 * limits::TASK_LABEL_BYTES => {}
            TaskChange::Name(name) => drop(self.task_labels.names.insert(tasks.0, name)),
            TaskChange::Comment(comment) => drop(self.task_labels.comments.insert(tasks.0, comment)),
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
        self.held.is_some() || self.task_holds.iter().any(|(_, held)| *held == Some(Held::ByAdmin))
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
                None => {
                    self.fresh.add(places.clone());
                    for (place, number) in Vec::from_iter(self.gated_again.extract_if(places, |_, _| true)) {
                        self.fresh.take(place..place + 1);
                        self.again.insert(place, number);
                    }
                }
                Some(reason) => self.record(places, Cause::Unmet(reason.into()).into(), at),
            }
        }
    }

    /// Ends the tasks whose dependency was already known to have failed.
    pub fn end_unmet(&mut self, at: WallTime) {
        let request = &self.info.request;
        if let Some(Unmet { places, reason }) = request.unmet.clone().filter(|_| !request.outlives_dependency) {
            places.into_iter().for_each(|places| self.open_gate(places, Some(&reason), at));
        }
    }

    /// Has every waiting task judged again.
    fn close_gate(&mut self) {
        self.gate_revision = self.gate_revision.wrapping_add(1);
        let again = std::mem::take(&mut self.again);
        let waiting = self.fresh.take(ALL).into_iter().chain(again.keys().map(|&at| at..at.saturating_add(1)));
        waiting.for_each(|places| self.gated.add(places));
        self.gated_again.extend(again);
    }

    fn request_mut(&mut self) -> &mut Request {
        &mut Arc::make_mut(&mut self.info).request
    }
}
