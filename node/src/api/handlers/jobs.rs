//! Reading jobs: list, show, wait and report. Anyone may ask about any job.

use std::{ops::Range, sync::Arc};

use peerq_api::{
    JobView,
    history::ReportData,
    request::{GetReport, ListJobs, Show, Wait},
};
use peerq_model::{JobState, Result, Summary};
use peerq_placement::{Input, JobEdit, policy::Action};

use super::{
    client::{Client, until_closed},
    lookup::{Lookup, array_of, no_such_task},
};
use crate::{
    api::views::{self, ReasonCache},
    core::Core,
    history::History,
};

/// Jobs listed between yields, so that a long list delays no lease. So few stay in the processor's cache.
const PAGE_JOBS: usize = 100;

pub async fn list(core: &Core, ListJobs { all }: ListJobs, client: &mut Client<ListJobs>) -> Result<()> {
    let mut jobs: Vec<Arc<Summary>> = core.read(|peer| {
        let queue = &peer.gossip().state().queue;
        if all { queue.all().cloned().collect() } else { queue.unfinished().cloned().collect() }
    });
    jobs.sort_by_cached_key(|job| (job.info.submitted, job.key));
    let mut reasons = ReasonCache::default();
    for page in jobs.chunks(PAGE_JOBS) {
        client.send(core.read(|peer| views::jobs(peer, page, &mut reasons))).await?;
        tokio::task::yield_now().await;
    }
    Ok(())
}

pub async fn show(lookup: Lookup<'_>, Show { job, task }: Show) -> Result<JobView> {
    let Some(task) = task else { return lookup.view(job, views::job).await };
    task_view(lookup, &*lookup.job(job).await?, task).await
}

pub async fn wait(lookup: Lookup<'_>, request: Wait, client: &mut Client<Wait>) -> Result<JobView> {
    let (core, job) = (lookup.core, lookup.job(request.job).await?);
    if let Some(task) = request.task {
        let places = places_of(&job, task)?;
        let ended = core.wait_for_job(&job, |job| task_state(core, job, places.clone()).is_final());
        task_view(lookup, &*client.while_connected(ended).await??, task).await
    } else if request.cancels_on_disconnect {
        lookup.authorize(Action::Tether, &job.info)?;
        wait_or_cancel(core, &job, client).await
    } else {
        client.while_connected(final_view(core, &job)).await?
    }
}

/// Waits for an attached job, which must not outlive its client.
pub async fn wait_or_cancel(core: &Core, job: &Arc<Summary>, client: &mut Client<Wait>) -> Result<JobView> {
    let ended = client.while_connected(final_view(core, job)).await;
    let is_kept = job.info.request.keep.is_some() && core.job(job.key).is_some_and(|job| job.attempt > 0);
    if ended.is_err() && !is_kept {
        core.send(Input::Edit(vec![(job.key, JobEdit::Cancel)]));
    }
    let view = ended??;
    // The connection holds the client's slot on a full node, and the client has yet to read the job's last output.
    client.after_reply(until_closed);
    Ok(view)
}

pub async fn report(lookup: Lookup<'_>, history: &History, GetReport { job, task }: GetReport) -> Result<ReportData> {
    let job = lookup.job(job).await?;
    history.report_data(&job, task, lookup.core.read(|peer| views::job_state(peer, &job))).await
}

async fn final_view(core: &Core, job: &Arc<Summary>) -> Result<JobView> {
    let job = core.wait_for_job(job, |job| job.state().is_final()).await?;
    Ok(core.read(|peer| views::job(peer, &job)))
}

async fn task_view(lookup: Lookup<'_>, job: &Summary, task: u32) -> Result<JobView> {
    let state = task_state(lookup.core, job, places_of(job, task)?);
    let found = lookup.attempt(job, Some(task)).await.latest;
    Ok(lookup.core.read(|peer| views::task(peer, job, task, state, found)))
}

fn places_of(job: &Summary, task: u32) -> Result<Range<u32>> {
    let array = array_of(job).map_err(|error| error.remedy(format!("the id {} alone", job.info.number)))?;
    Some(array.places(task, task)).filter(|places| !places.is_empty()).ok_or_else(|| no_such_task(job, array, task))
}

fn task_state(core: &Core, job: &Summary, places: Range<u32>) -> JobState {
    let known = core.read(|peer| peer.gossip().state().queue.task_states(job.key, places).next());
    match known.map_or(JobState::Pending, |(_, state)| state) {
        state if job.pages_are_lost && !state.is_final() => job.state(),
        state => state,
    }
}
