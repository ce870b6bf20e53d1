//! Dependencies and `--begin`. They rest only on starts and final states, which gossip never takes back.

use std::ops::Range;

use peerq_gossip::WallTime;

use crate::{
    Queue,
    model::{After, Dependency, JobKey, JobState, Request, Summary},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gate {
    Open,
    Awaits(Dependency),
    Begins(WallTime),
    Never(String),
    /// All else is met, and each task now waits for its like in this array.
    TaskByTask(JobKey, Dependency),
}

pub fn gate(request: &Request, queue: &Queue, now: WallTime) -> Gate {
    let mut gate = request.begin.filter(|begin| now < *begin).map_or(Gate::Open, Gate::Begins);
    for &dependency in &request.after {
        // A job is kept while any is known to wait for it, so this takes a partition or a very close race.
        if dependency.job.is_some_and(|job| queue.is_pruned(job.ledger)) {
            if dependency.after == After::Any {
                continue;
            }
            return Gate::Never(format!("it waited for job {}, whose outcome is no longer kept", dependency.number));
        }
        let other = dependency.job.and_then(|job| queue.get(job));
        match (other, other.map_or(Ok(false), |other| is_met(dependency.after, other))) {
            (_, Err(reason)) => return Gate::Never(format!("it waited for job {} to {reason}", dependency.number)),
            (Some(other), Ok(_)) if dependency.after == After::EachOk => {
                if gate == Gate::Open {
                    gate = Gate::TaskByTask(other.key, dependency);
                }
            }
            (_, Ok(false)) => gate = Gate::Awaits(dependency),
            (_, Ok(true)) => {}
        }
    }
    gate
}

/// The tasks of an array, among these places, that have ended, and whether each run of them completed.
pub fn ended_tasks(queue: &Queue, array: JobKey, places: Range<u32>) -> Vec<(Range<u32>, bool)> {
    let summary = queue.get(array).filter(|job| job.state().is_final());
    if summary.is_some_and(|job| job.state() == JobState::Completed) {
        return vec![(places, true)];
    }
    // After `forget` the last pages can be lost. A task that is not known to have completed then counts as not.
    let is_settled = |state: JobState| state.is_final() || summary.is_some_and(|job| job.pages_are_lost);
    let known = queue.task_states(array, places.clone()).filter(|(_, state)| is_settled(*state));
    let ended: Vec<_> = known.map(|(run, state)| (run, state == JobState::Completed)).collect();
    if ended.is_empty() && summary.is_some_and(|job| job.pages_are_lost) { vec![(places, false)] } else { ended }
}

fn is_met(after: After, other: &Summary) -> Result<bool, String> {
    let state = other.state();
    let has_failure = other.finished.keys().any(|state| *state != JobState::Completed);
    match after {
        After::Start if other.has_run || !state.is_final() => Ok(other.has_run),
        After::Start if state == JobState::Lost => Err("start, and that was lost with no word of a start".into()),
        After::Start => Err("start, and that never did".into()),
        After::Ok if has_failure && state.is_final() => Err(format!("complete, and that ended as {state}")),
        After::Ok if has_failure => Err("complete, and one of its tasks did not".into()),
        After::NotOk if state == JobState::Completed => Err("fail, and that completed".into()),
        After::Ok | After::NotOk | After::Any | After::EachOk => Ok(state.is_final()),
    }
}
