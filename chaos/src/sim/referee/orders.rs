//! That a run is stopped, suspended or requeued only for a cause, and that what was asked for it is done.

use peerq_model::{Amendment, Cause, JobState, Topic};

use crate::sim::{
    Check, Rare, Violation,
    run::{Run, Suspension},
    world::{SECOND, World},
};

impl World {
    pub fn check_stop(&mut self, place: usize) {
        let (run, job) = (&self.runs[place], &self.jobs[self.runs[place].job]);
        if job.is_task_cancelled(run.task) {
            self.note(if job.is_cancelled { Rare::Stopped } else { Rare::TaskCancelled });
        } else if self.has_lost_a_part(place) {
            match self.script_of(place) {
                None => self.note(Rare::GangCalledOff),
                Some(script) if script == place => self.note(Rare::GangHalted),
                Some(_) => {}
            }
        } else if !job.asked.requeues.contains(&(run.task, run.attempt)) {
            self.check_preemption(place, Rare::PreemptedByRequeue, "stopped");
        }
    }

    pub fn check_suspension(&mut self, place: usize) {
        if !self.jobs[self.runs[place].job].asked.suspension {
            self.check_preemption(place, Rare::PreemptedBySuspension, "suspended");
        }
    }

    pub fn check_notice(&mut self, place: usize) {
        self.check_preemption(place, Rare::PreemptionNotice, "signalled");
    }

    /// Every attempt comes to be suspended if its job is, to have its job's time limit, and to have a running
    /// clock if it keeps GPUs through its owner's suspension.
    pub fn check_orders(&mut self) -> Result<(), Violation> {
        self.pass_until(10 * SECOND, |world| world.disagreement().is_none())?;
        self.pass_until(10 * SECOND, |world| world.disobedient().is_none())?;
        if let Some(run) = self.disobedient() {
            self.fail(Check::Obeyed, format!("{} goes on as if nothing had been asked", self.label(run)));
        }
        self.referee.verdict()
    }

    pub(super) fn has_opted_in(&self, job: usize) -> bool {
        let class = &self.jobs[job].work.request.class;
        class.preemptible || self.referee.rules.was_ever_preemptible(class.partition.as_deref())
    }

    /// Whether it ended in a way that lets its task run again though nothing was lost.
    pub(super) fn may_be_requeued(&self, place: usize) -> bool {
        let (run, job) = (&self.runs[place], &self.jobs[self.runs[place].job]);
        let has_completed = run.outcome().is_some_and(|outcome| outcome.state() == JobState::Completed);
        let ran_out_of_time = run.ended_by(&Cause::TimeLimit) || (run.was_warned && !has_completed);
        let may_have_had_notice = run.stopped_for.is_some() || run.warning.is_some();
        job.asked.requeues.contains(&(run.task, run.attempt))
            || (job.work.request.requeue && ran_out_of_time)
            || (self.has_opted_in(run.job) && may_have_had_notice)
    }

    fn check_preemption(&mut self, place: usize, state: Rare, how: &str) {
        self.note(state);
        self.require(self.has_opted_in(self.runs[place].job), Check::OptedIn, |world| {
            format!("{} was {how} unasked, and is not preemptible", world.label(place))
        });
    }

    fn disobedient(&self) -> Option<usize> {
        let is_disobedient = |run: &Run| {
            let queue = &self.peer(run.host)?.gossip().state().queue;
            let has_limit = match queue.amendment(run.key, Topic::TimeLimit).map(|asked| &asked.val) {
                None => true,
                Some(Amendment::TimeLimit(limit)) => *limit == run.time_limit,
                // An owner's gives no time to an attempt that started after its check.
                Some(_) => queue.get(run.key)?.class_of(run.task).time_limit == run.time_limit,
            };
            let is_as_asked = run.is_suspended() || !queue.is_suspend_requested(run.key);
            let holds_gpus =
                matches!(run.suspension, Some(Suspension::Suspended { .. })) && !run.occupying().gpus.is_empty();
            let has_clock = run.is_parked || !(holds_gpus && queue.is_suspended_by_owner(run.key));
            Some(run.outcome().is_none() && run.stopped_for.is_none() && !(has_limit && is_as_asked && has_clock))
        };
        let mut held = self.members().flat_map(|host| self.hosts[host].supervisor.held.values().copied());
        held.find(|&run| is_disobedient(&self.runs[run]) == Some(true))
    }
}
