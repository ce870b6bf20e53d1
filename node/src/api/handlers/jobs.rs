//! Reading one job: show, why, wait and report. Anyone may ask about any job.

use std::ops::Range;

use peerq_api::{
    JobView, TasksView, WhyView,
    history::ReportData,
    request::{GetReport, ListTasks, Show, Wait, Why},
};
use peerq_model::{JobState, Result, Summary};
use peerq_placement::{Input, JobEdit, policy::Action};

use super::{
    attempts::as_found,
    audit::JobActions,
    changes::signed_cancel,
    client::{Client, until_closed},
    lookup::{Job, Lookup, array_of, no_such_task},
};
use crate::{api::views, core::Core};

/// Where to look first for the last attempt of a task that has ended.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// They also know what it was given.
    Records,
    /// They know sooner.
    Runners,
}

pub async fn show(lookup: Lookup<'_>, Show { job, task }: Show) -> Result<JobView> {
    view(lookup, &lookup.job(job).await?, task).await
}

pub async fn view(lookup: Lookup<'_>, job: &Job, task: Option<u32>) -> Result<JobView> {
    match task {
        Some(task) => task_view(lookup, job, task, Source::Records).await,
        None => Ok(lookup.core.read(|peer| views::job(peer, job))),
    }
}

/// A task that waits does so for its array's reasons, unless it was held or updated by itself.
pub async fn why(lookup: Lookup<'_>, Why { job, task }: Why) -> Result<WhyView> {
    let job = lookup.job(job).await?;
    match view(lookup, &job, task).await? {
        task_view if task.is_some() && task_view.state != JobState::Pending => {
            Ok(WhyView { job: task_view, ..WhyView::default() })
        }
        job_view => Ok(WhyView { job: job_view, ..lookup.core.read(|peer| views::why(peer, &job, task)) }),
    }
}

pub async fn tasks(lookup: Lookup<'_>, ListTasks { job }: ListTasks) -> Result<Vec<TasksView>> {
    let job = lookup.job(job).await?;
    Ok(lookup.core.read(|peer| views::tasks(peer, &job, job.task_states(peer, 0..job.info.task_count()))))
}

pub async fn wait(lookup: Lookup<'_>, request: Wait, client: &mut Client<Wait>) -> Result<JobView> {
    let (core, job) = (lookup.core, lookup.job(request.job).await?);
    if let Some(task) = request.task {
        let place = places_of(&job, task)?;
        let has_ended = |job: &Summary| {
            let known = core.read(|peer| peer.gossip().state().queue.task_states(job.key, place.clone()).next());
            known.is_some_and(|(_, state)| state.is_final()) || (job.pages_are_lost && job.state().is_final())
        };
        let job = client.while_connected(lookup.wait_for(&job, has_ended)).await??;
        task_view(lookup, &job, task, Source::Runners).await
    } else if request.cancels_on_disconnect {
        lookup.authorize(Action::Tether, &job.info)?;
        wait_or_cancel(lookup, &job, client).await
    } else {
        client.while_connected(final_view(lookup, &job)).await?
    }
}

/// Waits for an attached job, which must not outlive its client.
pub async fn wait_or_cancel(lookup: Lookup<'_>, job: &Job, client: &mut Client<Wait>) -> Result<JobView> {
    let Lookup { core, actor, .. } = lookup;
    let ended = client.while_connected(final_view(lookup, job)).await;
    let is_kept = job.info.request.keep.is_some() && core.job(job.key).is_some_and(|job| job.attempt > 0);
    if ended.is_err() && !is_kept {
        let edits = core.read(|peer| signed_cancel(peer, actor, job.key, &job.info, JobEdit::Cancel));
        core.send(Input::Edit(edits.into_iter().map(|edit| (job.key, edit)).collect()));
        if job.info.user != actor.user {
            JobActions::of("cancel", &job.info, None).write(core, actor).await;
        }
    }
    let view = ended??;
    // The connection holds the client's slot on a full node, and the client has yet to read the job's last output.
    client.after_reply(until_closed);
    Ok(view)
}

pub async fn report(lookup: Lookup<'_>, GetReport { job, task }: GetReport) -> Result<ReportData> {
    let job = lookup.job(job).await?;
    let state = match task {
        Some(task) => task_state(lookup.core, &job, places_of(&job, task)?),
        None => lookup.core.read(|peer| views::job_state(peer, &job)),
    };
    lookup.history.report_data(&job, task, state).await
}

async fn final_view(lookup: Lookup<'_>, job: &Job) -> Result<JobView> {
    let job = lookup.wait_for(job, |job| job.state().is_final()).await?;
    Ok(lookup.core.read(|peer| views::job(peer, &job)))
}

async fn task_view(lookup: Lookup<'_>, job: &Job, task: u32, first: Source) -> Result<JobView> {
    let state = task_state(lookup.core, job, places_of(job, task)?);
    let is_recorded = matches!(job, Job::Recorded(_));
    let asks_runners_first = !state.is_final() || (first == Source::Runners && !is_recorded);
    let mut found = if asks_runners_first { lookup.attempt(job, Some(task)).await.latest } else { None };
    let mut given = None;
    if found.is_none() && state.is_final() {
        let recorded = lookup.recorded_attempt(job, Some(task)).await;
        let record = recorded.as_ref().ok().and_then(Option::as_ref);
        (found, given) = record.map(|it| (as_found(it), (it.details.cpus, it.details.mem_mib))).unzip();
        if found.is_none() && !asks_runners_first && !is_recorded {
            found = lookup.attempt(job, Some(task)).await.latest;
        }
        // The task would seem never to have run.
        if let (None, true, Err(error)) = (&found, is_recorded, recorded) {
            return Err(error.within(format_args!("cannot tell how task {task} of job {} ended", job.info.number)));
        }
    }
    Ok(lookup.core.read(|peer| views::task(peer, job, task, state, found, given)))
}

fn places_of(job: &Summary, task: u32) -> Result<Range<u32>> {
    let array = array_of(job).map_err(|error| error.remedy(format!("the id {} alone", job.info.number)))?;
    Some(array.places(task, task)).filter(|places| !places.is_empty()).ok_or_else(|| no_such_task(job, array, task))
}

fn task_state(core: &Core, job: &Job, places: Range<u32>) -> JobState {
    match core.read(|peer| job.task_states(peer, places)).first().map_or(JobState::Pending, |(_, state)| *state) {
        state if job.awaits_no_states() && !state.is_final() => job.state(),
        state => state,
    }
}
