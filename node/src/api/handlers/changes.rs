//! Changes to jobs after their submit: cancels, holds, suspension and requeues.

use std::{sync::Arc, time::Duration};

use peerq_api::{JobChange, JobResult, request::ChangeJobs};
use peerq_model::{
    ALL_TASKS, Amendment, Canceller, Class, Error, Eviction, JobInfo, JobKey, JobState, Result, Summary, TaskChange,
    Topic, limits,
    text::{counted, duration_text, size_text},
};
use peerq_placement::{
    Input, JobEdit, Peer,
    policy::{Action, Actor, authorize},
    sort_edits,
};
use tokio::task::yield_now;

use super::{
    audit::JobActions,
    client::Client,
    lookup::{Lookup, PAGE_ITEMS, Unfinished, array_of},
};
use crate::{api::views, core::Core};

/// How long changes are waited for before the client hears that they are only recorded.
const CONFIRM_LIMIT: Duration = Duration::from_secs(2);
/// Moving a job's GPU memory takes a while.
const SUSPEND_LIMIT: Duration = Duration::from_secs(15);
/// A larger commit would delay leases. The order of the edits makes it safe to go on in the next.
const MAX_EDITS_PER_COMMIT: usize = 20_000;

/// A job and the edits that one change makes to it, or else the change's result.
pub type Planned = Result<(Arc<Summary>, Vec<JobEdit>), JobResult>;

/// A refusal for one job does not stop the changes to the others.
pub async fn change(lookup: Lookup<'_>, request: ChangeJobs, client: &mut Client<ChangeJobs>) -> Result<()> {
    let (Lookup { core, actor, .. }, changes) = (lookup, request.changes);
    let is_cancel = changes.iter().all(|(_, it)| matches!(it, JobChange::Cancel | JobChange::CancelTasks(..)));
    let numbers = changes.iter().map(|(number, _)| *number).collect();
    let jobs = lookup.unfinished_jobs(numbers, if is_cancel { Action::Cancel } else { Action::Change }, client).await?;
    let mut audited = JobActions::default();
    let plan = |(job, (_, change)): (Unfinished, _)| {
        let job = job?;
        let edits = core.read(|peer| edits_for(peer, actor, &job, change)).map_err(JobResult::Refused)?;
        if core.read(|peer| needs_admin(peer, actor, &job, change, &edits)) {
            let mut deeds = Vec::from_iter(edits.iter().filter_map(describe));
            // An admin's resume ends two kinds of suspension.
            deeds.dedup();
            deeds.into_iter().for_each(|(verb, value)| audited.add(verb, &job.info, value));
        }
        Ok((job, edits))
    };
    let planned: Vec<Planned> = jobs.into_iter().zip(changes).map(plan).collect();
    // An empty page tells the client that the node is at work. If it has gone, the rest is written all the same.
    write(core, &planned, audited.into_records(core, actor), async || drop(client.send(Vec::new()).await)).await?;
    for page in planned.chunks(PAGE_ITEMS) {
        client.send(core.read(|peer| page.iter().map(|planned| result_of(peer, planned)).collect())).await?;
        yield_now().await;
    }
    Ok(())
}

/// Returns once the edits have taken effect, or have had their time to. `records` go in the first commit.
pub async fn write(
    core: &Core,
    planned: &[Planned],
    mut records: Vec<Input>,
    mut after_commit: impl AsyncFnMut(),
) -> Result<()> {
    let edits = planned.iter().flatten().flat_map(|(job, edits)| edits.iter().map(|edit| (job.key, edit.clone())));
    let mut edits = Vec::from_iter(edits);
    core.read(|peer| sort_edits(&mut edits, &peer.gossip().state().queue));
    for commit in edits.chunks(MAX_EDITS_PER_COMMIT) {
        core.write_all(records.drain(..).chain([Input::Edit(commit.into())])).await?;
        after_commit().await;
    }
    let suspends = edits
        .iter()
        .any(|(_, edit)| matches!(edit, JobEdit::Amend(Amendment::Suspend(true) | Amendment::AdminSuspend(true))));
    let are_confirmed = || {
        while edits.pop_if(|(job, edit)| core.read(|peer| has_taken_effect(peer, *job, edit))).is_some() {}
        edits.is_empty()
    };
    core.wait_until(if suspends { SUSPEND_LIMIT } else { CONFIRM_LIMIT }, are_confirmed).await;
    Ok(())
}

pub fn result_of(peer: &Peer, planned: &Planned) -> JobResult {
    let (job, edits) = match planned {
        Ok(planned) => planned,
        Err(result) => return result.clone(),
    };
    let job = peer.gossip().state().queue.get(job.key).unwrap_or(job);
    if edits.iter().any(|edit| came_too_late(job, edit)) {
        let cause = format!("job {} started just now, and so has kept its time limit", job.info.number);
        return JobResult::Refused(Error::failed(cause).remedy("the same command again"));
    }
    let is_suspended = !edits.contains(&JobEdit::Cancel) && views::job_state(peer, job) == JobState::Suspended;
    match is_suspended.then(|| views::job(peer, job).reason).flatten() {
        Some(reason) => JobResult::Suspended(reason),
        None if edits.iter().all(|edit| has_taken_effect(peer, job.key, edit)) => JobResult::Done,
        None => JobResult::Recorded,
    }
}

/// Whether the edit gives more time to a job that started after that was checked.
fn came_too_late(job: &Summary, edit: &JobEdit) -> bool {
    let &JobEdit::Amend(Amendment::OfTasks(_, TaskChange::CheckedTimeLimit { limit, version })) = edit else {
        return false;
    };
    job.info.request.array.is_none()
        && job.class().is_extended_by(limit)
        && job.live.iter().any(|it| it.version > version)
}

fn edits_for(peer: &Peer, actor: &Actor, job: &Summary, change: JobChange) -> Result<Vec<JobEdit>> {
    let (shared, number) = (peer.gossip().state(), job.info.number);
    let require =
        |holds: bool, fault: &str| if holds { Ok(()) } else { Err(Error::invalid(format!("job {number} {fault}"))) };
    let all_that_apply = |changes: [(bool, JobChange); 2]| {
        let edits = changes.into_iter().filter(|(applies, _)| *applies).map(|(_, it)| edits_for(peer, actor, job, it));
        Ok(edits.collect::<Result<Vec<_>>>()?.concat())
    };
    let amendment = match change {
        JobChange::Cancel => return Ok(signed_cancel(peer, actor, job.key, &job.info, JobEdit::Cancel)),
        JobChange::Pause => {
            return all_that_apply([(job.waiting > 0, JobChange::Hold), (job.running > 0, JobChange::Suspend)]);
        }
        JobChange::Unpause => {
            let is_held = job.held.is_some() || shared.queue.requested_holds(job.key).iter().any(|it| it.1.is_some());
            return all_that_apply([(is_held, JobChange::Release), (true, JobChange::Resume)]);
        }
        JobChange::Hold => {
            authorize(actor, Action::ChangeHold(job.key, ALL_TASKS), &job.info, shared)?;
            require(job.waiting > 0, "has no task that waits").map_err(|error| error.remedy("`peerq suspend`"))?;
            Amendment::Hold(Some(actor.hold_on(&job.info)))
        }
        JobChange::Release => {
            authorize(actor, Action::ChangeHold(job.key, ALL_TASKS), &job.info, shared)?;
            Amendment::Hold(None)
        }
        JobChange::HoldTasks(first, last) | JobChange::ReleaseTasks(first, last) => {
            let (tasks, holds) = ((first, last), matches!(change, JobChange::HoldTasks(..)));
            check_tasks(peer, job, tasks)?;
            authorize(actor, Action::ChangeHold(job.key, tasks), &job.info, shared)?;
            require(
                !holds || shared.queue.has_pending_task(job.key, job.info.places(tasks)),
                "has no such task that waits",
            )?;
            Amendment::OfTasks(tasks, TaskChange::Hold(holds.then(|| actor.hold_on(&job.info))))
        }
        JobChange::HoldForOwner(tasks) => {
            edits_for(
                peer,
                actor,
                job,
                tasks.map_or(JobChange::Hold, |(first, last)| JobChange::HoldTasks(first, last)),
            )?;
            Amendment::of_tasks(tasks, TaskChange::Hold(Some(peerq_model::Held::ByOwner)))
        }
        JobChange::Top => {
            require(job.waiting > 0, "has started, so its priority no longer matters")?;
            authorize(actor, Action::SetPriority(job.key, ALL_TASKS), &job.info, shared)?;
            require(!job.has_fixed_priority(ALL_TASKS), "has a priority that an admin set")
                .map_err(|error| error.remedy(format!("`peerq update {number} --priority N`")))?;
            let others = shared.queue.unfinished().filter(|it| it.info.user == job.info.user && it.key != job.key);
            let highest = others.filter(|it| it.waiting > 0).map(|it| it.class().priority).max();
            let Class { priority, is_raised, .. } = **job.class();
            let priority =
                priority.max(highest.map_or(priority, |it| it.saturating_add(1)).min(*limits::PRIORITY.end()));
            Amendment::Priority { priority, is_raised: is_raised && priority == job.class().priority }
        }
        JobChange::RequeueHeld(task) => {
            let tasks = task.map(|task| (task, task));
            authorize(actor, Action::ChangeHold(job.key, tasks.unwrap_or(ALL_TASKS)), &job.info, shared)?;
            tasks.map_or(Ok(()), |tasks| check_tasks(peer, job, tasks))?;
            let hold = JobEdit::Amend(Amendment::of_tasks(tasks, TaskChange::Hold(Some(actor.hold_on(&job.info)))));
            return Ok([vec![hold], edits_for(peer, actor, job, JobChange::Requeue(task))?].concat());
        }
        JobChange::Suspend | JobChange::Resume => {
            let suspends = matches!(change, JobChange::Suspend);
            authorize(actor, Action::Interrupt(job.key), &job.info, shared)?;
            require(!suspends || job.running > 0, "is not running").map_err(|error| error.remedy("`peerq hold`"))?;
            return Ok(actor.suspension(job, suspends, shared).into_iter().map(JobEdit::Amend).collect());
        }
        JobChange::CancelTasks(first, last) => {
            require_tasks(job, (first, last))?;
            let cancel = JobEdit::Amend(Amendment::CancelTasks(first, last));
            return Ok(signed_cancel(peer, actor, job.key, &job.info, cancel));
        }
        JobChange::Requeue(task) => {
            authorize(actor, Action::Interrupt(job.key), &job.info, shared)?;
            require(job.info.may_rerun(), "may not run again, as it is attached or says --no-requeue")?;
            let is_array = job.info.request.array.is_some();
            require(task.is_some() == is_array, "is requeued as ID, or an array's task as ID_INDEX")?;
            let attempt = running_attempt(peer, job, task).ok_or_else(|| {
                Error::invalid(format!("that task of job {number} is not running"))
                    .remedy(format!("`peerq show {number}`"))
            })?;
            Amendment::Evict(Eviction::requeue(task, attempt))
        }
    };
    Ok(vec![JobEdit::Amend(amendment)])
}

fn require_tasks(job: &Summary, (first, last): (u32, u32)) -> Result<()> {
    let array = array_of(job)?;
    if first <= last && !array.places(first, last).is_empty() {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "job {} has no such {}: its tasks are {array}",
        job.info.number,
        describe_tasks((first, last))
    )))
}

/// Whether these tasks can be held, released or updated apart from the others.
pub fn check_tasks(peer: &Peer, job: &Summary, tasks: (u32, u32)) -> Result<()> {
    if peer.gossip().state().queue.task_changes(job.key).nth(limits::TASK_CHANGES).is_some() {
        let cause = format!(
            "the tasks of one array can be held, released or updated in at most {} ranges",
            limits::TASK_CHANGES
        );
        return Err(Error::invalid(cause).remedy(format!("the id {} alone", job.info.number)));
    }
    require_tasks(job, tasks)
}

/// Says who cancels a job, unless that is its owner or someone else was first.
pub fn signed_cancel(peer: &Peer, actor: &Actor, key: JobKey, job: &JobInfo, cancel: JobEdit) -> Vec<JobEdit> {
    let tasks =
        if let JobEdit::Amend(Amendment::CancelTasks(first, last)) = cancel { Some((first, last)) } else { None };
    let queue = &peer.gossip().state().queue;
    let is_repeat = tasks.is_some_and(|(first, last)| queue.amendment(key, Topic::CancelTasks(first, last)).is_some());
    let is_signed = job.user != actor.user && !queue.is_cancel_requested(key) && !is_repeat;
    let signature =
        is_signed.then(|| JobEdit::Amend(Amendment::CancelledBy(Canceller { user: actor.user.name.clone(), tasks })));
    signature.into_iter().chain([cancel]).collect()
}

/// Whether the job is another person's, or an ordinary owner would have been refused or have got less.
fn needs_admin(peer: &Peer, actor: &Actor, job: &Summary, change: JobChange, edits: &[JobEdit]) -> bool {
    // A guest is never an admin.
    let ordinary = || Actor { is_guest: true, ..actor.clone() };
    job.info.user != actor.user
        || (edits != [JobEdit::Cancel] && edits_for(peer, &ordinary(), job, change).as_deref() != Ok(edits))
}

/// The verb and the value that the audit log gives an edit.
pub fn describe(edit: &JobEdit) -> Option<(&'static str, Option<String>)> {
    let JobEdit::Amend(amendment) = edit else { return Some(("cancel", None)) };
    let update = |value: String| ("update", Some(value));
    Some(match *amendment {
        Amendment::Hold(_) | Amendment::Priority { .. } | Amendment::TimeLimit(_) | Amendment::OfTasks(..) => {
            let (tasks, change) = amendment.task_change()?;
            let (verb, value) = match change {
                TaskChange::Hold(held) => (if held.is_some() { "hold" } else { "release" }, None),
                TaskChange::Priority { priority, .. } | TaskChange::AdminPriority(priority) => {
                    update(format!("priority {priority}"))
                }
                TaskChange::TimeLimit(limit) | TaskChange::CheckedTimeLimit { limit, .. } => update(
                    limit.map_or("no time limit".into(), |it| format!("time limit {}", duration_text(it.as_secs()))),
                ),
                TaskChange::Terms { terms, .. } => update(describe_class(&terms.class)),
                TaskChange::Name(name) => update(format!("name {name:?}")),
                TaskChange::Comment(_) => update("comment".into()),
            };
            let words = Vec::from_iter(value.into_iter().chain((tasks != ALL_TASKS).then(|| describe_tasks(tasks))));
            (verb, (!words.is_empty()).then(|| words.join(" for ")))
        }
        Amendment::Name(ref name) => update(format!("name {name:?}")),
        Amendment::Comment(_) => update("comment".into()),
        Amendment::MaxRunning(most) => {
            update(most.map_or("any number of tasks at once".into(), |it| format!("{it} tasks at once")))
        }
        Amendment::Dependencies(_) => update("dependencies".into()),
        Amendment::Begin(_) => update("begin time".into()),
        Amendment::Paths(_) => update("paths".into()),
        Amendment::Suspend(suspends) | Amendment::AdminSuspend(suspends) => {
            (if suspends { "suspend" } else { "resume" }, None)
        }
        Amendment::CancelTasks(first, last) => ("cancel", Some(describe_tasks((first, last)))),
        Amendment::Evict(eviction) => ("requeue", eviction.task.map(|task| format!("task {task}"))),
        Amendment::Retry(_) | Amendment::CancelledBy(_) => return None,
    })
}

fn describe_tasks((first, last): (u32, u32)) -> String {
    if first == last { format!("task {first}") } else { format!("tasks {first}-{last}") }
}

fn describe_class(class: &Class) -> String {
    let named = [("partition", &class.partition), ("QOS", &class.qos), ("account", &class.payer.account)];
    let mut words = vec![counted(class.nodes, "node"), counted(class.gpu_count(), "GPU")];
    words.extend(
        class.needs.cpus.map(|cpus| counted(cpus, "core")).into_iter().chain(class.needs.mem_mib.map(size_text)),
    );
    words.extend(named.into_iter().filter_map(|(kind, name)| Some(format!("{kind} {}", name.as_ref()?))));
    words.join(", ")
}

fn running_attempt(peer: &Peer, job: &Summary, task: Option<u32>) -> Option<u32> {
    // A job that requeues itself can be quicker than the news of its start.
    let here = peer.runner().running().find(|it| (it.job, it.task) == (job.key, task)).map(|it| it.number);
    let live = job.live.iter().find(|live| job.info.task_at(live.place) == task).map(|live| live.number);
    let loads = job.nodes.iter().filter_map(|&node| peer.gossip().state().load(node));
    let mut tenants = loads.flat_map(|load| &load.tenants);
    here.or(live).or_else(|| Some(tenants.find(|it| (it.job, it.task) == (Some(job.key), task))?.attempt))
}

fn has_taken_effect(peer: &Peer, key: JobKey, edit: &JobEdit) -> bool {
    let queue = &peer.gossip().state().queue;
    let Some(job) = queue.get(key).filter(|job| !job.state().is_final()) else { return true };
    let JobEdit::Amend(amendment) = edit else { return job.cancelled };
    let request = &job.info.request;
    match *amendment {
        Amendment::Name(ref name) => request.name == *name,
        Amendment::Comment(ref comment) => request.comment == *comment,
        Amendment::MaxRunning(most) => request.array.as_ref().is_none_or(|array| array.max_running == most),
        Amendment::Dependencies(ref it) => (&request.after, request.singleton) == (&it.after, it.singleton),
        Amendment::Begin(begin) => request.begin == begin,
        Amendment::Paths(ref paths) => request.paths() == **paths,
        Amendment::OfTasks(tasks, ref change) => {
            let task = job.info.task_at(job.info.places(tasks).end.saturating_sub(1));
            let terms = || job.own_terms(task).cloned().unwrap_or_else(|| request.terms());
            // A later edit may be for that task alone.
            let is_whole = tasks == ALL_TASKS;
            match change {
                TaskChange::Hold(held) => job.hold_of(task) == *held,
                TaskChange::Name(name) => views::as_task(job, task).info.request.name == *name,
                TaskChange::Comment(comment) => views::as_task(job, task).info.request.comment == *comment,
                TaskChange::Priority { priority, .. } | TaskChange::AdminPriority(priority) => {
                    job.class_of(task).priority == *priority
                }
                TaskChange::TimeLimit(limit) => job.class_of(task).time_limit == *limit,
                TaskChange::CheckedTimeLimit { limit, .. } => terms().class.time_limit == *limit,
                // One that has started since has the class that it was granted first.
                TaskChange::Terms { terms: new, .. } => {
                    let now = if is_whole { request.terms() } else { terms() };
                    now.layout == new.layout
                        && now.alternatives.len() == new.alternatives.len()
                        && now.classes().all(|class| new.classes().any(|it| it == class))
                }
            }
        }
        Amendment::Hold(held) => {
            job.held == held && job.groups.as_ref().is_none_or(|it| held.is_some() || it.holds.is_empty())
        }
        Amendment::Priority { priority, .. } => job.class().priority == priority,
        Amendment::TimeLimit(limit) => job.class().time_limit == limit,
        Amendment::Suspend(wanted) | Amendment::AdminSuspend(wanted) => {
            (views::job_state(peer, job) == JobState::Suspended) == wanted
        }
        Amendment::CancelTasks(first, last) => {
            let places = job.info.request.array.as_ref().map_or(0..0, |array| array.places(first, last));
            !queue.has_pending_task(job.key, places)
        }
        // A job may requeue itself, and must not wait for its own end.
        Amendment::Evict(_) | Amendment::Retry(_) | Amendment::CancelledBy(_) => true,
    }
}
