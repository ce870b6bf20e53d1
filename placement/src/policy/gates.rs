//! Dependencies and `--begin`. They rest only on starts and final states, which gossip never takes back.

use std::{ops::Range, time::Duration};

use peerq_gossip::WallTime;
use rangemap::RangeSet;

use crate::{
    Queue,
    model::{After, Array, Dependency, Error, ErrorKind, JobInfo, JobRecord, JobState, Request, Summary, Unmet},
};

const ALL: Range<u32> = 0..u32::MAX;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Gate {
    Open,
    Awaits(Dependency),
    Begins(WallTime),
    Never(String),
    /// All else is met, and each task now waits for the task of the same index in one array or more.
    TaskByTask(Dependency),
}

/// The states of another job's tasks in some places. Those that are left out are pending, or not known yet.
type States<'a> = &'a dyn Fn(Range<u32>) -> Vec<(Range<u32>, JobState)>;

pub fn gate(info: &JobInfo, queue: &Queue, now: WallTime) -> Gate {
    let request = &info.request;
    if let Some(unmet) = request.unmet.as_ref().filter(|unmet| unmet.places.first() == Some(&ALL)) {
        return Gate::Never(unmet.reason.clone());
    }
    let each = request.after.iter().filter(|it| !it.is_settled).map(|&it| gate_of(request, it, queue, now));
    let begin = request.begin.map(|at| Gate::Begins(at).at(now));
    let gate =
        if request.needs_one_dependency { each.min_by_key(Gate::distance) } else { each.max_by_key(Gate::distance) };
    let gate = gate.into_iter().chain(begin).max_by_key(Gate::distance).unwrap_or(Gate::Open);
    // A later job of its name may have started meanwhile. Only those that run count, as they cannot wait for it in turn.
    let others = queue.running().filter(|job| job.info.number != info.number && are_namesakes(info, &job.info));
    others
        .take(usize::from(request.singleton && gate == Gate::Open))
        .next()
        .map_or(gate, |job| Gate::Awaits(on_namesake(job)))
}

/// What one of the request's dependencies comes to by itself.
pub fn gate_of(request: &Request, dependency: Dependency, queue: &Queue, now: WallTime) -> Gate {
    match &request.unmet {
        _ if !dependency.is_settled => judge_queued(request, dependency, queue).at(now),
        unmet => unmet.as_ref().map_or(Gate::Open, |unmet| Gate::Never(unmet.reason.clone())),
    }
}

/// For [`Gate::TaskByTask`]: those of these places that may start, and those that never will, each with the reason.
pub fn task_gates(request: &Request, queue: &Queue, places: Range<u32>) -> Vec<(Range<u32>, Option<String>)> {
    let (mut open, mut gates) = (RangeSet::from_iter([places.clone()]), Vec::new());
    for &dependency in request.after.iter().filter(|it| !it.is_settled && it.after == After::EachOk) {
        let Some(other) = dependency.job.and_then(|job| queue.get(job)) else { return gates };
        let Some((own, theirs)) = arrays(request, other) else { continue };
        let states = |places| queue.task_states(other.key, places).collect();
        let [met, unmet] = follow(own, (other, theirs), &states, places.clone());
        gates.extend(unmet.into_iter().map(|places| (places, Some(unmatched_task(dependency)))));
        open = &open & &met;
    }
    gates.extend(open.into_iter().map(|places| (places, None)));
    gates
}

/// Judges the dependencies at these indices by the records of their jobs, which have left the queue.
pub fn settle_dependencies(request: &mut Request, records: &[(usize, &JobRecord)]) -> Result<(), Error> {
    let (mut is_one_met, mut unmet) = (false, None::<(RangeSet<u32>, String)>);
    for &(index, record) in records {
        let (other, Some(dependency)) = (&record.summary, request.after.get_mut(index)) else { continue };
        (dependency.job, dependency.is_settled) = (Some(other.key), true);
        let dependency = *dependency;
        check_subject(dependency, other)?;
        let states = |places: Range<u32>| {
            let clipped =
                record.task_states().map(|(run, it)| (run.start.max(places.start)..run.end.min(places.end), it));
            clipped.filter(|(run, _)| !run.is_empty()).collect()
        };
        let (places, reason) = match (judge(request, dependency, other, &states), arrays(request, other)) {
            (Gate::Never(reason), _) => (vec![ALL], reason),
            (Gate::TaskByTask(_), Some((own, theirs))) => {
                let all = 0..own.count().min(u32::MAX.into()) as u32;
                let [met, _] = follow(own, (other, theirs), &states, all.clone());
                (met.gaps(&all).collect(), unmatched_task(dependency))
            }
            (Gate::Awaits(_), _) => (vec![ALL], no_longer_kept(dependency)),
            (gate, _) => {
                request.begin = request.begin.max(if let Gate::Begins(at) = gate { Some(at) } else { None });
                is_one_met = true;
                continue;
            }
        };
        if !places.is_empty() {
            unmet.get_or_insert((RangeSet::new(), reason)).0.extend(places);
        }
    }
    if request.needs_one_dependency && is_one_met {
        request.after.iter_mut().for_each(|dependency| dependency.is_settled = true);
    }
    let has_another_way = request.needs_one_dependency && (is_one_met || request.after.iter().any(|it| !it.is_settled));
    request.unmet = unmet
        .filter(|_| !has_another_way)
        .map(|(places, reason)| Unmet { places: places.into_iter().collect(), reason });
    Ok(())
}

pub fn check_dependencies(request: &Request, queue: &Queue) -> Result<(), Error> {
    request.after.iter().filter(|dependency| !dependency.is_settled).try_for_each(|&dependency| {
        let unknown = || {
            let cause = format!("there is no job {} to depend on", dependency.number);
            Error::new(ErrorKind::UnknownJob, cause).remedy("`peerq jobs --all`")
        };
        check_subject(dependency, dependency.job.and_then(|job| queue.get(job)).ok_or_else(unknown)?)
    })
}

/// The other unfinished jobs of that user and name, for which a singleton waits.
pub fn namesakes<'a>(info: &'a JobInfo, queue: &'a Queue) -> impl Iterator<Item = (WallTime, Dependency)> {
    let others = queue.unfinished().filter(|job| job.info.number != info.number);
    others.filter(|job| are_namesakes(info, &job.info)).map(|job| (job.info.submitted, on_namesake(job)))
}

pub fn are_namesakes(one: &JobInfo, other: &JobInfo) -> bool {
    one.user == other.user && one.request.name == other.request.name
}

fn on_namesake(job: &Summary) -> Dependency {
    Dependency { job: Some(job.key), is_namesake: true, ..Dependency::on(After::Any, job.info.number) }
}

impl Gate {
    fn at(self, now: WallTime) -> Self {
        if matches!(self, Self::Begins(at) if at <= now) { Self::Open } else { self }
    }

    /// How far it is from open.
    fn distance(&self) -> (u8, WallTime) {
        match self {
            Self::Open => (0, WallTime(0)),
            Self::TaskByTask(_) => (1, WallTime(0)),
            Self::Begins(at) => (2, *at),
            Self::Awaits(_) => (3, WallTime(0)),
            Self::Never(_) => (4, WallTime(0)),
        }
    }
}

fn check_subject(dependency: Dependency, other: &Summary) -> Result<(), Error> {
    let (number, array) = (dependency.number, other.info.request.array.as_ref());
    match (dependency.task, array) {
        (Some(_), None) => {
            Err(Error::invalid(format!("job {number} is not an array")).remedy(format!("{number} alone")))
        }
        (Some(task), Some(array)) if !array.contains(task) => {
            Err(Error::not_found(format!("job {number} has no task {task} to depend on: its tasks are {array}")))
        }
        (_, Some(_)) if dependency.delay_s > 0 => {
            let cause = format!("a delay counts from the start of a single job, and job {number} is an array");
            Err(Error::invalid(cause).remedy("`sleep` at the start of the script"))
        }
        _ => Ok(()),
    }
}

fn judge_queued(request: &Request, dependency: Dependency, queue: &Queue) -> Gate {
    // A job is kept while any is known to wait for it, so this takes a partition or a very close race.
    if dependency.job.is_some_and(|job| queue.is_pruned(job.ledger)) {
        let takes_any_end = matches!(dependency.after, After::Any | After::StartOrEnd);
        return if takes_any_end { Gate::Open } else { Gate::Never(no_longer_kept(dependency)) };
    }
    let Some(other) = dependency.job.and_then(|job| queue.get(job)) else { return Gate::Awaits(dependency) };
    judge(request, dependency, other, &|places| queue.task_states(other.key, places).collect())
}

fn judge(request: &Request, dependency: Dependency, other: &Summary, states: States) -> Gate {
    let state = dependency.task.map_or(other.state(), |task| task_state(other, states, task));
    let (is_whole, it) = if dependency.task.is_some() { (false, "that task") } else { (true, "that job") };
    let has_started = other.has_run && (is_whole || !matches!(state, JobState::Pending | JobState::Cancelled));
    let has_failure = is_whole && other.finished.keys().any(|state| *state != JobState::Completed);
    let never = |reason: String| Gate::Never(format!("it waited for {} to {reason}", dependency.subject()));
    match dependency.after {
        _ if dependency.is_namesake && other.info.request.name != request.name => Gate::Open,
        After::EachOk if is_whole && arrays(request, other).is_some() => Gate::TaskByTask(dependency),
        After::Start if has_started => Gate::Open,
        After::StartOrEnd if state.is_final() || (has_started && (!is_whole || other.waiting == 0)) => {
            let since = other.started.or(other.ended).filter(|_| dependency.delay_s > 0);
            since.map_or(Gate::Open, |since| Gate::Begins(since + Duration::from_secs(dependency.delay_s.into())))
        }
        After::Ok | After::EachOk if has_failure && !state.is_final() => {
            never("complete, but one of that job's tasks did not".into())
        }
        _ if !state.is_final() => Gate::Awaits(dependency),
        After::Start if state == JobState::Lost => {
            never(format!("start, but {it} was lost before any start was recorded"))
        }
        After::Start => never(format!("start, but {it} ended without starting")),
        After::Ok | After::EachOk if state != JobState::Completed => {
            never(format!("complete, but {it} ended as {state}"))
        }
        After::NotOk if state == JobState::Completed => never(format!("fail, but {it} completed")),
        _ => Gate::Open,
    }
}

/// A task's page may come after the summary, and after `forget` it may never come.
fn task_state(job: &Summary, states: States, task: u32) -> JobState {
    let state = states(job.info.places((task, task))).first().map_or(JobState::Pending, |(_, state)| *state);
    let speaks_for_all = job.state() == JobState::Completed || (job.pages_are_lost && job.state().is_final());
    if !state.is_final() && speaks_for_all { job.state() } else { state }
}

fn arrays<'a>(request: &'a Request, other: &'a Summary) -> Option<(&'a Array, &'a Array)> {
    request.array.as_ref().zip(other.info.request.array.as_ref())
}

/// Of these places of `own`, those whose task of the same index has completed, and those whose task never will. One
/// that has no such task goes by the whole of the other array.
fn follow(own: &Array, (other, theirs): (&Summary, &Array), states: States, places: Range<u32>) -> [RangeSet<u32>; 2] {
    let (mut met, mut unmet) = (RangeSet::new(), RangeSet::new());
    let ends = places.clone().next_back().and_then(|last| own.index_at(places.start).zip(own.index_at(last)));
    let Some((first, last)) = ends else { return [met, unmet] };
    if other.state() == JobState::Completed {
        return [RangeSet::from_iter([places]), unmet];
    }
    let matching = |run: Range<u32>| -> Vec<Range<u32>> {
        if own.spans == theirs.spans {
            return Vec::from_iter(Some(run).filter(|run| !run.is_empty()));
        }
        let pieces = theirs.spans_at(run).into_iter().flat_map(|span| {
            let (step, length) =
                if span.step > 1 { (span.step as usize, 0) } else { (usize::MAX, span.last - span.first) };
            (span.first..=span.last).step_by(step).map(move |index| own.places(index, index + length))
        });
        pieces.filter(|places| !places.is_empty()).collect()
    };
    for (run, state) in states(theirs.places(first, last)).into_iter().filter(|(_, state)| state.is_final()) {
        if state == JobState::Completed { &mut met } else { &mut unmet }.extend(matching(run));
    }
    if other.state().is_final() {
        // After `forget` the last pages can be lost. A task that is not known to have completed then counts as not.
        let spared =
            if other.pages_are_lost { met.clone() } else { matching(theirs.places(first, last)).into_iter().collect() };
        unmet.extend(spared.gaps(&places));
    }
    [met, unmet]
}

fn unmatched_task(dependency: Dependency) -> String {
    format!("it waited for the matching task of job {}, which did not complete", dependency.number)
}

fn no_longer_kept(dependency: Dependency) -> String {
    format!("it waited for {}, whose outcome is no longer kept", dependency.subject())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        model::{JobKey, LedgerId, Span},
        testing,
    };

    fn array() -> impl Strategy<Value = Array> {
        (0..8u32, 1..12u32, 1..4u32).prop_map(|(first, count, step)| Array {
            spans: vec![Span { first, last: first + (count - 1) * step, step }],
            max_running: None,
        })
    }

    proptest! {
        #[test]
        fn each_task_follows_the_one_of_its_own_index(own in array(), theirs in array(), ended in prop::collection::vec(0..3usize, 12)) {
            let state_at = |place: u32| [JobState::Pending, JobState::Completed, JobState::Failed][ended[place as usize]];
            let other = Summary::of_new_job(JobKey { ledger: LedgerId(1), index: 0 }, testing::job_info(1, None).into());
            let states = |places: Range<u32>| places.map(|place| (place..place + 1, state_at(place))).collect();
            let [met, unmet] = follow(&own, (&other, &theirs), &states, 0..own.count() as u32);
            for (place, index) in (0..).zip(own.indices()) {
                let state = theirs.places(index, index).next().map(state_at);
                prop_assert_eq!(met.contains(&place), state == Some(JobState::Completed));
                prop_assert_eq!(unmet.contains(&place), state == Some(JobState::Failed));
            }
        }
    }
}
