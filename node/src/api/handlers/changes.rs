//! Changes to jobs after their submit: cancels, holds, priorities, time limits, suspension, requeues and signals.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use peerq_api::{
    JobChange, JobResult,
    request::{ChangeJobs, SignalJobs},
};
use peerq_gossip::NodeId;
use peerq_model::{Amendment, Error, Eviction, JobKey, JobState, Result, Summary, limits, text::listed};
use peerq_placement::{
    Input, JobEdit, Peer,
    policy::{Action, Actor, authorize},
    sort_edits,
};
use peerq_supervisor::protocol::MAX_RUNS;
use tokio::task::yield_now;

use super::{
    client::Client,
    lookup::{Lookup, PAGE_ITEMS, Unfinished, array_of},
};
use crate::{api::views, cluster::calls, core::Core};

/// How long changes are waited for before the client hears that they are only recorded.
const CONFIRM_LIMIT: Duration = Duration::from_secs(2);
/// Moving a job's GPU memory takes a while.
const SUSPEND_LIMIT: Duration = Duration::from_secs(15);
/// A larger commit would delay leases. The order of the edits makes it safe to go on in the next.
const MAX_EDITS_PER_COMMIT: usize = 20_000;

/// A job and the edits that one change makes to it, or else the change's result.
type Planned = Result<(Arc<Summary>, Vec<JobEdit>), JobResult>;

type Target = (JobKey, Option<u32>);
/// Whether each runner that answered had something of each target to signal.
type Deliveries = BTreeMap<(NodeId, Target), bool>;

/// A refusal for one job does not stop the changes to the others.
pub async fn change(lookup: Lookup<'_>, request: ChangeJobs, client: &mut Client<ChangeJobs>) -> Result<()> {
    let (Lookup { core, actor, .. }, changes) = (lookup, request.changes);
    let is_cancel = changes.iter().all(|(_, it)| matches!(it, JobChange::Cancel | JobChange::CancelTasks(..)));
    let numbers = changes.iter().map(|(number, _)| *number).collect();
    let jobs = lookup.unfinished_jobs(numbers, if is_cancel { Action::Cancel } else { Action::Change }).await?;
    let plan = |(job, (_, change)): (Unfinished, _)| {
        let job = job?;
        core.read(|peer| edits_for(peer, actor, &job, change)).map(|edits| (job, edits)).map_err(JobResult::Refused)
    };
    let planned: Vec<Planned> = jobs.into_iter().zip(changes).map(plan).collect();
    let edits = planned.iter().flatten().flat_map(|(job, edits)| edits.iter().map(|edit| (job.key, edit.clone())));
    let mut edits: Vec<(JobKey, JobEdit)> = edits.collect();
    core.read(|peer| sort_edits(&mut edits, &peer.gossip().state().queue));
    for commit in edits.chunks(MAX_EDITS_PER_COMMIT) {
        core.write(Input::Edit(commit.into())).await?;
        // This tells the client that the node is at work. If it has gone, the rest is written all the same.
        drop(client.send(Vec::new()).await);
    }

    let suspends = edits.iter().any(|(_, edit)| *edit == JobEdit::Amend(Amendment::Suspend(true)));
    let are_confirmed = || {
        while edits.pop_if(|(job, edit)| core.read(|peer| has_taken_effect(peer, *job, edit))).is_some() {}
        edits.is_empty()
    };
    core.wait_until(if suspends { SUSPEND_LIMIT } else { CONFIRM_LIMIT }, are_confirmed).await;
    for page in planned.chunks(PAGE_ITEMS) {
        client.send(core.read(|peer| page.iter().map(|planned| result_of(peer, planned)).collect())).await?;
        yield_now().await;
    }
    Ok(())
}

fn result_of(peer: &Peer, planned: &Planned) -> JobResult {
    let (job, edits) = match planned {
        Ok(planned) => planned,
        Err(result) => return result.clone(),
    };
    let job = peer.gossip().state().queue.get(job.key).unwrap_or(job);
    let is_suspended = edits[..] != [JobEdit::Cancel] && views::job_state(peer, job) == JobState::Suspended;
    match is_suspended.then(|| views::job(peer, job).reason).flatten() {
        Some(reason) => JobResult::Suspended(reason),
        None if edits.iter().all(|edit| has_taken_effect(peer, job.key, edit)) => JobResult::Done,
        None => JobResult::Recorded,
    }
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
        JobChange::Cancel => return Ok(vec![JobEdit::Cancel]),
        JobChange::Pause => {
            return all_that_apply([(job.waiting > 0, JobChange::Hold), (job.running > 0, JobChange::Suspend)]);
        }
        JobChange::Unpause => {
            let is_held = job.held.is_some() || shared.queue.is_hold_requested(job.key);
            return all_that_apply([(is_held, JobChange::Release), (true, JobChange::Resume)]);
        }
        JobChange::Hold => {
            authorize(actor, Action::ChangeHold(job.key), &job.info, shared)?;
            require(job.waiting > 0, "has no task that waits").map_err(|error| error.remedy("`peerq suspend`"))?;
            Amendment::Hold(Some(actor.hold_on(&job.info)))
        }
        JobChange::Release => {
            authorize(actor, Action::ChangeHold(job.key), &job.info, shared)?;
            Amendment::Hold(None)
        }
        JobChange::Priority(priority) => {
            require(job.waiting > 0, "has started, so its priority no longer matters")?;
            require(limits::PRIORITY.contains(&priority), "can have a priority from -1000 to 1000")?;
            Amendment::Priority { priority, is_raised: actor.raises(priority, &shared.settings) }
        }
        JobChange::TimeLimit(limit) => {
            require(limit.is_none_or(|it| limits::TIME_LIMIT.contains(&it)), "can have a limit from 1s to 3650d")?;
            authorize(actor, Action::SetTimeLimit(limit), &job.info, shared)?;
            Amendment::TimeLimit(limit)
        }
        JobChange::Suspend => {
            require(job.running > 0, "is not running").map_err(|error| error.remedy("`peerq hold`"))?;
            Amendment::Suspend(true)
        }
        JobChange::Resume => Amendment::Suspend(false),
        JobChange::CancelTasks(first, last) => {
            let array = array_of(job)?;
            let has_tasks = first <= last && !array.places(first, last).is_empty();
            require(has_tasks, &format!("has no such task: its tasks are {array}"))?;
            Amendment::CancelTasks(first, last)
        }
        JobChange::Requeue(task) => {
            require(job.info.may_rerun(), "may not run again, as it is attached or says --no-requeue")?;
            let is_array = job.info.request.array.is_some();
            require(task.is_some() == is_array, "is requeued as ID, or an array's task as ID_INDEX")?;
            let attempt = running_attempt(peer, job, task).ok_or_else(|| {
                Error::invalid(format!("that task of job {number} is not running"))
                    .remedy(format!("`peerq show {number}`"))
            })?;
            Amendment::Evict(Eviction { task, attempt, preemptor: None, suspends: false })
        }
    };
    Ok(vec![JobEdit::Amend(amendment)])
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
    match *amendment {
        Amendment::Hold(held) => job.held == held,
        Amendment::Priority { priority, .. } => job.class().priority == priority,
        Amendment::TimeLimit(limit) => job.class().time_limit == limit,
        Amendment::Suspend(wanted) => (views::job_state(peer, job) == JobState::Suspended) == wanted,
        Amendment::CancelTasks(first, last) => {
            let places = job.info.request.array.as_ref().map_or(0..0, |array| array.places(first, last));
            !queue.has_pending_task(job.key, places)
        }
        // A job may requeue itself, and must not wait for its own end.
        Amendment::Evict(_) | Amendment::Retry(_) => true,
    }
}

/// A signal goes straight to the runners, and leaves no record.
/// A runner signals all of its jobs in one step, so that one which starts in the place of another is spared.
pub async fn signal(lookup: Lookup<'_>, request: SignalJobs, client: &mut Client<SignalJobs>) -> Result<()> {
    let SignalJobs { targets, signal, reach } = request;
    if !limits::SIGNALS.contains(&signal) {
        return Err(Error::invalid("a signal's number must be from 1 to 64"));
    }
    let jobs = lookup.unfinished_jobs(targets.iter().map(|(number, _)| *number).collect(), Action::Signal).await?;
    let mut by_runner: BTreeMap<NodeId, Vec<Target>> = BTreeMap::new();
    for (job, (_, task)) in jobs.iter().zip(&targets) {
        let Ok(job) = job else { continue };
        job.nodes.iter().for_each(|&runner| by_runner.entry(runner).or_default().push((job.key, *task)));
    }
    let deliver = async |(runner, targets): (NodeId, Vec<Target>)| {
        let mut deliveries = Deliveries::new();
        for page in targets.chunks(MAX_RUNS) {
            let call = calls::SignalJobs { targets: page.into(), signal, reach };
            let Ok(arrived) = lookup.rpc.call(runner, call).await else { break };
            deliveries.extend(page.iter().map(|&target| (runner, target)).zip(arrived));
        }
        deliveries
    };
    let deliveries: Deliveries = join_all(by_runner.into_iter().map(deliver)).await.into_iter().flatten().collect();
    let results = jobs.into_iter().zip(targets).map(|(job, (_, task))| match job {
        Ok(job) => {
            check_delivery(lookup.core, &job, task, &deliveries).err().map_or(JobResult::Done, JobResult::Refused)
        }
        Err(result) => result,
    });
    for page in results.collect::<Vec<_>>().chunks(PAGE_ITEMS) {
        client.send(page.into()).await?;
    }
    Ok(())
}

fn check_delivery(core: &Core, job: &Summary, task: Option<u32>, deliveries: &Deliveries) -> Result<()> {
    let (number, answer) = (job.info.number, |runner| deliveries.get(&(runner, (job.key, task))));
    // A node that ran an earlier attempt or task has nothing to miss.
    let is_needed = |runner| job.class().is_gang() || job.live.iter().any(|live| live.runner == runner);
    let silent = job.nodes.iter().filter(|&&runner| answer(runner).is_none() && is_needed(runner));
    let silent = listed(silent.map(|&runner| core.name_of(runner)));
    let has_arrived = job.nodes.iter().any(|&runner| answer(runner) == Some(&true));
    match task {
        Some(_) if has_arrived && !job.class().is_gang() => Ok(()),
        _ if !silent.is_empty() => {
            Err(Error::unavailable(format!("the signal did not reach job {number} on {silent}"))
                .remedy("`peerq nodes`"))
        }
        _ if has_arrived => Ok(()),
        Some(task) => Err(Error::invalid(format!("task {task} of job {number} is not running"))
            .remedy(format!("`peerq show {number}`"))),
        None => Err(Error::invalid(format!("job {number} is not running")).remedy(format!("`peerq why {number}`"))),
    }
}
