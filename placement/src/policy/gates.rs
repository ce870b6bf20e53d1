//! Dependencies and `--begin`. They rest only on starts and final states, which gossip never takes back.

use std::ops::Range;

use peerq_gossip::WallTime;
use rangemap::RangeSet;

use crate::{
    Queue,
    model::{After, Dependency, Error, JobKey, JobRecord, JobState, Request, Summary, Unmet},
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
    for &dependency in request.after.iter().filter(|dependency| !dependency.is_settled) {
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

/// Judges one of a new job's dependencies by the record of a job that has left the queue.
pub fn settle_dependency(request: &mut Request, index: usize, other: &JobRecord) -> Result<(), Error> {
    let Some(dependency) = request.after.get_mut(index) else { return Ok(()) };
    (dependency.job, dependency.is_settled) = (Some(other.summary.key), true);
    let (dependency, all) = (*dependency, 0..u32::MAX);
    check_task_by_task(request, dependency, &other.summary)?;
    if let Some(reason) = why_never(dependency.after, &other.summary) {
        let reason = format!("it waited for job {} to {reason}", dependency.number);
        request.unmet = Some(Unmet { places: vec![all], reason });
    } else if dependency.after == After::EachOk && other.summary.state() != JobState::Completed {
        let completed =
            other.task_states().filter(|(places, state)| *state == JobState::Completed && !places.is_empty());
        let places = completed.map(|(places, _)| places).collect::<RangeSet<u32>>().gaps(&all).collect();
        request.unmet.get_or_insert(Unmet { places, reason: unmatched_task(dependency) });
    }
    Ok(())
}

pub fn check_task_by_task(request: &Request, dependency: Dependency, other: &Summary) -> Result<(), Error> {
    let spans = |request: &'_ Request| request.array.as_ref().map(|array| array.spans.clone());
    if dependency.after == After::EachOk && (request.array.is_none() || spans(request) != spans(&other.info.request)) {
        let number = dependency.number;
        let cause = format!("to follow job {number} task by task, both must be arrays of the same indices");
        return Err(Error::invalid(cause).remedy(format!("--after-ok {number}")));
    }
    Ok(())
}

/// Why a task that follows another array's never starts.
pub fn unmatched_task(dependency: Dependency) -> String {
    format!("it waited for the matching task of job {}, which did not complete", dependency.number)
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
