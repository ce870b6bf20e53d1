//! That nothing starts before its dependency, its time to begin or its release.

use peerq_model::{After, Cause, JobState};

use crate::sim::{Check, Rare, clients::Job, run::Run, world::World};

impl World {
    /// A script has started.
    pub(super) fn check_dependencies(&mut self, place: usize) {
        let Run { job, task, .. } = self.runs[place];
        for (after, other) in self.jobs[job].work.after.clone() {
            let is_met = match after {
                After::Start => !self.jobs[other].runs.is_empty(),
                After::StartOrEnd => !self.jobs[other].runs.is_empty() || !self.is_at_work(other),
                After::EachOk => self.has_completed(other, task),
                After::Ok => self.tasks_of(other).all(|task| self.has_completed(other, task)),
                After::NotOk | After::Any => !self.is_at_work(other),
            };
            // A ledger that was rebuilt knows less than happened.
            self.require(is_met || self.is_salvaged(other), Check::InOrder, |world| {
                format!("{} did not wait for {after:?} of {}", world.label(place), world.jobs[other].work.name)
            });
            self.jobs[other].is_taken_for_over |= !matches!(after, After::Start | After::EachOk);
            let (ours, theirs) = (&self.jobs[job], &self.jobs[other]);
            let states = [
                (ours.origin != theirs.origin, Rare::DependencyMet),
                (after == After::EachOk && theirs.ending.is_none(), Rare::TaskFollowed),
                (ours.work.request.name == theirs.work.request.name, Rare::SingletonFollowed),
            ];
            states.into_iter().filter(|(is_reached, _)| *is_reached).for_each(|(_, state)| self.note(state));
        }
        if let Some(begin) = self.jobs[job].work.request.begin {
            let unjumped = self.hosts.iter().map(|it| it.clock.read(self.now).wall.0 as i64 - it.clock.wall_offset_ms);
            let is_due = unjumped.max().is_some_and(|wall| wall + self.latest_wall_ms >= begin.0 as i64);
            self.note(Rare::Began);
            self.require(is_due, Check::InOrder, |world| format!("{} is early by every clock", world.label(place)));
        }
        if self.jobs[job].work.request.held {
            self.note(Rare::Released);
            let is_released = self.jobs[job].asked.release;
            self.require(is_released, Check::InOrder, |world| format!("{} was never released", world.label(place)));
        }
    }

    /// Once every job has ended, their outcomes must bear out what their dependents made of them.
    pub fn check_endings_of_dependents(&mut self) {
        let is_wrong = |job: &&Job| {
            let is_met = |&(after, other): &(After, usize)| {
                let ending = self.jobs[other].ending.as_ref().filter(|_| !self.is_salvaged(other))?;
                Some(match after {
                    After::Start => {
                        [JobState::Completed, JobState::Timeout].iter().any(|it| ending.finished.contains_key(it))
                    }
                    After::Ok | After::EachOk => ending.state() == JobState::Completed,
                    After::NotOk => ending.state() != JobState::Completed,
                    After::Any | After::StartOrEnd => true,
                })
            };
            let cause = job.ending.as_ref().and_then(|ending| ending.outcome.as_ref()).map(|outcome| &outcome.cause);
            let mut on_outcomes = job.work.after.iter().filter(|(after, _)| matches!(after, After::Ok | After::NotOk));
            match cause {
                Some(Cause::Unmet(_)) if self.has_lost_dependency(job) => false,
                Some(Cause::Unmet(_)) => job.work.after.iter().all(|it| is_met(it) == Some(true)),
                _ => !job.runs.is_empty() && on_outcomes.any(|it| is_met(it) == Some(false)),
            }
        };
        if let Some(job) = self.jobs.iter().find(is_wrong) {
            self.fail(Check::InOrder, format!("{} mistook the outcome of its dependency", job.work.name));
        }
    }

    fn tasks_of(&self, job: usize) -> impl Iterator<Item = Option<u32>> {
        let array = self.jobs[job].work.request.array.as_ref();
        (0..array.map_or(1, |array| array.count() as u32)).map(move |place| array?.index_at(place))
    }

    fn has_completed(&self, job: usize, task: Option<u32>) -> bool {
        let outcomes = self.jobs[job].runs.get(&task).into_iter().flatten().filter_map(|&run| self.runs[run].outcome());
        outcomes.map(|outcome| outcome.state()).any(|state| state == JobState::Completed)
    }

    fn is_at_work(&self, job: usize) -> bool {
        let mut scripts = self.jobs[job].runs.values().flatten().map(|&run| &self.runs[run]);
        scripts.any(|run| run.is_executing() && !self.jobs[job].may_be_left_running(run.task))
    }
}
