//! Changes to jobs after their submit: cancels, holds, priorities, time limits, suspension and requeues.

use std::{sync::Arc, time::Duration};

use peerq_api::{JobChange, JobResult, Reply};
use peerq_placement::{
    Input, JobEdit,
    model::{Amendment, Eviction, Held, JobKey, JobNumber, JobState, Summary, Topic, limits},
    policy, sort_edits,
};
use tokio::task::yield_now;

use super::{Answer, Client, batch::PAGE_ITEMS};
use crate::views::JobViewer;

/// How long changes are waited for before the client hears that they are only recorded.
const CONFIRM_LIMIT: Duration = Duration::from_secs(2);
/// Moving a job's GPU memory takes a while.
const SUSPEND_LIMIT: Duration = Duration::from_secs(15);
/// A larger commit would delay leases. The order of the edits makes it safe to go on in the next.
const MAX_EDITS_PER_COMMIT: usize = 20_000;

/// A job and the edits that one change makes to it, or else the change's result.
type Planned = Result<(Arc<Summary>, Vec<JobEdit>), JobResult>;

impl Client {
    /// One refusal does not spare the other jobs.
    pub(super) async fn change_jobs(&mut self, changes: Vec<(JobNumber, JobChange)>) -> Answer {
        let is_cancel = changes.iter().all(|(_, it)| matches!(it, JobChange::Cancel | JobChange::CancelTasks(..)));
        let numbers = changes.iter().map(|(number, _)| *number).collect();
        let jobs = self.find_unfinished(numbers, if is_cancel { "cancel it" } else { "change it" }).await?;
        let plan = |(job, (_, change)): (Result<Arc<Summary>, _>, _)| {
            let job = job?;
            self.edits_for(&job, change).map(|edits| (job, edits)).map_err(JobResult::Refused)
        };
        let planned: Vec<Planned> = jobs.into_iter().zip(changes).map(plan).collect();
        let edits = planned.iter().flatten().flat_map(|(job, edits)| edits.iter().map(|edit| (job.key, edit.clone())));
        let mut edits: Vec<(JobKey, JobEdit)> = edits.collect();
        self.write_edits(&mut edits).await?;

        let suspends = edits.iter().any(|(_, edit)| *edit == JobEdit::Amend(Amendment::Suspend(true)));
        let are_confirmed = || {
            while edits.pop_if(|(job, edit)| self.has_taken_effect(*job, edit)).is_some() {}
            edits.is_empty()
        };
        self.node.until(if suspends { SUSPEND_LIMIT } else { CONFIRM_LIMIT }, are_confirmed).await;
        let mut results = Vec::new();
        for page in planned.chunks(PAGE_ITEMS) {
            results.extend(page.iter().map(|planned| self.result_of(planned)));
            yield_now().await;
        }
        self.send_results(&results).await
    }

    async fn write_edits(&mut self, edits: &mut [(JobKey, JobEdit)]) -> Answer<()> {
        sort_edits(edits, &self.node.peer.borrow().gossip().state().queue);
        for commit in edits.chunks(MAX_EDITS_PER_COMMIT) {
            self.node.write(Input::Edit(commit.into())).await?;
            // This tells the client that the node is at work. If it has gone, the rest is written all the same.
            drop(self.send(&Reply::Results(Vec::new())).await);
        }
        Ok(())
    }

    fn result_of(&self, planned: &Planned) -> JobResult {
        let (job, edits) = match planned {
            Ok(planned) => planned,
            Err(result) => return result.clone(),
        };
        let (peer, job) = (self.node.peer.borrow(), self.node.job(job.key).unwrap_or_else(|| job.clone()));
        let mut viewer = JobViewer::new(&peer);
        let is_suspended = edits[..] != [JobEdit::Cancel] && viewer.state(&job) == JobState::Suspended;
        match is_suspended.then(|| viewer.view(&job).reason).flatten() {
            Some(reason) => JobResult::Suspended(reason),
            None if edits.iter().all(|edit| self.has_taken_effect(job.key, edit)) => JobResult::Done,
            None => JobResult::Recorded,
        }
    }

    fn edits_for(&self, job: &Summary, change: JobChange) -> Answer<Vec<JobEdit>> {
        let (peer, number) = (self.node.peer.borrow(), job.info.number);
        let shared = peer.gossip().state();
        let require = |holds: bool, refusal: &str| if holds { Ok(()) } else { Err(format!("job {number} {refusal}")) };
        let hold = shared.queue.amendment(job.key, Topic::Hold).map(|held| &held.val);
        let all_that_apply = |changes: [(bool, JobChange); 2]| {
            let edits = changes.into_iter().filter(|(applies, _)| *applies).map(|(_, it)| self.edits_for(job, it));
            Ok(edits.collect::<Answer<Vec<_>>>()?.concat())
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
            JobChange::Hold | JobChange::Release
                if hold == Some(&Amendment::Hold(Some(Held::ByAdmin))) && !self.is_admin() =>
            {
                return Err(format!("job {number} is held by an admin, and only an admin may change that"));
            }
            JobChange::Hold => {
                require(job.waiting > 0, "has no task that waits\ntry: `peerq suspend`")?;
                Amendment::Hold(Some(if job.info.user == self.user { Held::ByOwner } else { Held::ByAdmin }))
            }
            JobChange::Release => Amendment::Hold(None),
            JobChange::Priority(priority) => {
                require(job.waiting > 0, "has started, so its priority no longer matters")?;
                require(limits::PRIORITY.contains(&priority), "can have a priority from -1000 to 1000")?;
                Amendment::Priority { priority, is_raised: priority > 0 && self.is_admin() }
            }
            JobChange::TimeLimit(limit) => {
                require(limit.is_none_or(|it| limits::TIME_LIMIT.contains(&it)), "can have a limit from 1s to 3650d")?;
                if !self.is_admin() {
                    policy::check_time_limit(job.class(), limit, &shared.settings)
                        .map_err(|refusal| refusal.to_string())?;
                }
                Amendment::TimeLimit(limit)
            }
            JobChange::Suspend => {
                require(job.running > 0, "is not running\ntry: `peerq hold`")?;
                Amendment::Suspend(true)
            }
            JobChange::Resume => Amendment::Suspend(false),
            JobChange::CancelTasks(first, last) => {
                let array = job.info.request.array.as_ref().ok_or(format!("job {number} is not an array"))?;
                require(
                    first <= last && !array.places(first, last).is_empty(),
                    &format!("has no such task: its tasks are {array}"),
                )?;
                Amendment::CancelTasks(first, last)
            }
            JobChange::Requeue(task) => {
                require(job.info.may_rerun(), "may not run again, as it is attached or says --no-requeue")?;
                require(
                    task.is_some() == job.info.request.array.is_some(),
                    "is requeued as ID, or an array's task as ID_INDEX",
                )?;
                // A job that requeues itself can be quicker than the news of its start.
                let here = peer.runner().running().find(|it| (it.job, it.task) == (job.key, task)).map(|it| it.number);
                let live = job.live.iter().find(|live| job.info.task_at(live.place) == task).map(|live| live.number);
                let mut tenants = job.nodes.iter().filter_map(|&node| shared.load(node)).flat_map(|load| &load.tenants);
                let attempt = here
                    .or(live)
                    .or_else(|| Some(tenants.find(|it| (it.job, it.task) == (Some(job.key), task))?.attempt));
                let attempt =
                    attempt.ok_or(format!("that task of job {number} is not running\ntry: `peerq show {number}`"))?;
                Amendment::Evict(Eviction { task, attempt, preemptor: None, suspends: false })
            }
        };
        Ok(vec![JobEdit::Amend(amendment)])
    }

    fn has_taken_effect(&self, key: JobKey, edit: &JobEdit) -> bool {
        let peer = self.node.peer.borrow();
        let queue = &peer.gossip().state().queue;
        let Some(job) = queue.get(key).filter(|job| !job.state().is_final()) else { return true };
        let JobEdit::Amend(amendment) = edit else { return job.cancelled };
        match *amendment {
            Amendment::Hold(held) => job.held == held,
            Amendment::Priority { priority, .. } => job.class().priority == priority,
            Amendment::TimeLimit(limit) => job.class().time_limit == limit,
            Amendment::Suspend(wanted) => (JobViewer::new(&peer).state(job) == JobState::Suspended) == wanted,
            Amendment::CancelTasks(first, last) => {
                let places = job.info.request.array.as_ref().map_or(0..0, |array| array.places(first, last));
                !queue.has_pending_task(job.key, places)
            }
            // A job may requeue itself, and must not wait for its own end.
            Amendment::Evict(_) | Amendment::Retry(_) => true,
        }
    }
}
