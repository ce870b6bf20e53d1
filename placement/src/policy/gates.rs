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
    /// All else is met, and each task now waits for the task of the same index in this array.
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
        if let Some(reason) = other.and_then(|other| why_never(dependency.after, other)) {
            return Gate::Never(format!("it waited for job {} to {reason}", dependency.number));
        }
        match other {
            Some(other) if dependency.after == After::EachOk => {
                if gate == Gate::Open {
                    gate = Gate::TaskByTask(other.key, dependency);
                }
            }
            Some(other) if other.state().is_final() || (dependency.after == After::Start && other.has_run) => {}
            _ => gate = Gate::Awaits(dependency),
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

/// Why the dependency can no longer be met, in words that follow "it waited for job N to".
fn why_never(after: After, other: &Summary) -> Option<String> {
    let state = other.state();
    let has_failure = other.finished.keys().any(|state| *state != JobState::Completed);
    Some(match after {
        After::Start if other.has_run || !state.is_final() => return None,
        After::Start if state == JobState::Lost => "start, but that job was lost before any start was recorded".into(),
        After::Start => "start, but that job ended without starting".into(),
        After::Ok if has_failure && state.is_final() => format!("complete, but that job ended as {state}"),
        After::Ok if has_failure => "complete, but one of that job's tasks did not".into(),
        After::NotOk if state == JobState::Completed => "fail, but that job completed".into(),
        After::Ok | After::NotOk | After::Any | After::EachOk => return None,
    })
}
