//! Cancels and amendments of many jobs at once, such that the end of one does not start another.
//!
//! Two rules give that. The edits are written in an order in which those that free something come last, and gossip
//! delivers each node's writes in order. And a node that sees a job end by a cancel that it has not heard of starts
//! nothing until it has, since the other edits come with that cancel.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use peerq_gossip::Time;

use crate::{
    Queue,
    model::{Amendment, Cause, JobKey, JobState, Summary},
};

/// How long starts wait for a cancel that gossip has yet to bring. It may have been lost with the node that wrote it.
const MAX_CANCEL_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobEdit {
    Cancel,
    Amend(Amendment),
}

/// The jobs that this node has seen cancelled without having the cancel itself.
#[derive(Default)]
pub struct MissingCancels {
    jobs: BTreeSet<JobKey>,
    until: Time,
}

/// Puts first the edits that free nothing, and last those that only stop running tasks. Within each group the newest
/// job comes first, since it may depend on an older one. Edits of one job that are in one group keep their order.
pub fn sort_edits(edits: &mut [(JobKey, JobEdit)], queue: &Queue) {
    edits.sort_by_cached_key(|(key, edit)| {
        queue.get(*key).map(|job| (edit.group(job, queue), Reverse((job.info.submitted, job.key))))
    });
}

impl JobEdit {
    fn group(&self, job: &Summary, queue: &Queue) -> u8 {
        let (has_waiting, has_running) = match *self {
            Self::Cancel | Self::Amend(Amendment::Suspend(true) | Amendment::AdminSuspend(true)) => {
                (job.waiting > 0, job.running > 0)
            }
            Self::Amend(Amendment::CancelTasks(first, last)) => {
                let places = job.info.request.array.as_ref().map_or(0..0, |array| array.places(first, last));
                let mut states = queue.task_states(job.key, places.clone());
                (queue.has_pending_task(job.key, places), states.any(|(_, state)| state == JobState::Running))
            }
            Self::Amend(Amendment::Evict(_)) => (false, true),
            Self::Amend(_) => return 0,
        };
        match (has_waiting, has_running) {
            (_, false) => 1,
            (true, true) => 2,
            (false, true) => 3,
        }
    }
}

impl MissingCancels {
    /// Takes note of the jobs whose summaries have changed, and forgets those whose cancels have arrived.
    pub(crate) fn update(&mut self, changed: &BTreeSet<JobKey>, queue: &Queue, now: Time) {
        // An attached job also ends as cancelled when its client goes, and nobody writes a cancel for that.
        let was_stopped = |job: &Summary| {
            !job.info.request.attached && job.outcome.as_ref().is_some_and(|it| it.cause == Cause::Cancelled)
        };
        let is_missing = |&key: &JobKey| {
            queue.get(key).is_some_and(|job| job.cancelled || was_stopped(job)) && !queue.has_cancel(key)
        };
        self.jobs.retain(|key| now < self.until && is_missing(key));
        if self.jobs.is_empty() {
            self.until = now + MAX_CANCEL_WAIT;
        }
        self.jobs.extend(changed.iter().copied().filter(is_missing));
    }

    pub(crate) fn delay_starts(&self, now: Time) -> bool {
        !self.jobs.is_empty() && now < self.until
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{ledger::job::Job, model::LedgerId, testing};

    fn summary(index: u16, waiting: u32, running: u32) -> Summary {
        let key = JobKey { ledger: LedgerId(u64::from(index % 3)), index };
        let job = Job::new(testing::job_info(index.into(), Some(9)).into(), testing::payload(), 1);
        Summary { waiting, running, ..job.summary(key) }
    }

    #[test]
    fn starts_wait_for_a_missing_cancel_but_not_for_ever() {
        let (mut queue, mut missing, now) = (Queue::default(), MissingCancels::default(), Time::default());
        let job = Summary { outcome: Some(Cause::Cancelled.into()), ..summary(1, 0, 0) };
        let key = job.key;
        queue.merge(job.into());
        missing.update(&[key].into(), &queue, now);
        assert!(missing.delay_starts(now) && !missing.delay_starts(now + MAX_CANCEL_WAIT));
        queue.request_cancel(key);
        missing.update(&BTreeSet::new(), &queue, now);
        assert!(!missing.delay_starts(now));
    }

    proptest! {
        #[test]
        fn no_running_job_is_cancelled_before_a_waiting_one(are_running: Vec<bool>) {
            let (mut queue, mut edits) = (Queue::default(), Vec::new());
            for (index, is_running) in (0..).zip(are_running) {
                let job = summary(index, (!is_running).into(), is_running.into());
                edits.push((job.key, JobEdit::Cancel));
                queue.merge(job.into());
            }
            sort_edits(&mut edits, &queue);
            prop_assert!(edits.iter().map(|(key, _)| (queue.get(*key).unwrap().running, Reverse(key.index))).is_sorted());
        }
    }
}
