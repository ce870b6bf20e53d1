//! Lists of jobs, from the queue and from the cluster's records. Anyone may list any job.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc};

use peerq_api::{
    EndedJobs, Listed,
    history::{Cursor, Filter, Order, PAGE_ENTRIES, cursor_of},
    request::ListJobs,
};
use peerq_model::{Error, JobKey, JobNumber, Result, Summary};
use peerq_placement::Peer;
use tokio::task::yield_now;

use super::{client::Client, lookup::PAGE_ITEMS};
use crate::{
    api::views::{self, ReasonCache},
    core::Core,
    history::History,
};

/// Jobs listed between yields, so that a long list delays no lease. So few stay in the processor's cache.
const PAGE_JOBS: usize = 100;

/// Reads the jobs that match and that only the records have, a page at a time.
struct Recorded<'a> {
    core: &'a Core,
    history: &'a History,
    filter: &'a Filter,
    /// Those that the queue gave, and may since have dropped.
    queued: BTreeSet<JobKey>,
    incomplete: Option<Error>,
}

pub async fn list(core: &Core, history: &History, request: ListJobs, client: &mut Client<ListJobs>) -> Result<Listed> {
    let ListJobs { filter, ended, latest, is_brief } = request;
    filter.check()?;
    let needs_records = ended == EndedJobs::All && !core.read(|peer| queue_has_all(peer, &filter));
    let mut jobs = core.read(|peer| candidates(peer, &filter, ended));
    retain_matching(core, &mut jobs, &filter).await;
    let mut recorded = needs_records.then(|| {
        let queued = jobs.iter().map(|job| job.key).collect();
        Recorded { core, history, filter: &filter, queued, incomplete: None }
    });
    let left_out = match latest {
        Some(count) => last_left_out(&jobs, recorded.as_mut(), count, client).await?,
        None => None,
    };
    jobs.retain(|job| !job.state().is_final() || Some(cursor_of(job)) > left_out);
    jobs.sort_by_cached_key(|job| (job.info.submitted, job.key));

    let (mut rest, mut from, mut reasons) = (&jobs[..], left_out, ReasonCache::default());
    while let Some(recorded) = &mut recorded {
        let (page, next) = recorded.page(from, Order::OldestFirst, PAGE_ENTRIES, client).await?;
        let reached = page.last().map(|job| job.info.submitted);
        let earlier;
        (earlier, rest) = rest.split_at(rest.partition_point(|job| Some(job.info.submitted) <= reached));
        let mut merged: Vec<&Summary> = earlier.iter().map(|job| &**job).chain(&page).collect();
        merged.sort_by_key(|job| (job.info.submitted, job.key));
        send(core, &merged, &mut reasons, is_brief, client).await?;
        from = next;
        if next.is_none() {
            break;
        }
    }
    send(core, &Vec::from_iter(rest.iter().map(|job| &**job)), &mut reasons, is_brief, client).await?;
    Ok(Listed { has_earlier: left_out.is_some(), incomplete: recorded.and_then(|it| it.incomplete) })
}

async fn send(
    core: &Core,
    jobs: &[&Summary],
    reasons: &mut ReasonCache,
    is_brief: bool,
    client: &mut Client<ListJobs>,
) -> Result<()> {
    for page in jobs.chunks(PAGE_JOBS) {
        client.send(core.read(|peer| views::jobs(peer, page.iter().copied(), reasons, is_brief))).await?;
        yield_now().await;
    }
    Ok(())
}

/// The place of the last ended job before the latest `count`, if there are more than that.
async fn last_left_out(
    queued: &[Arc<Summary>],
    recorded: Option<&mut Recorded<'_>>,
    mut count: usize,
    client: &mut Client<ListJobs>,
) -> Result<Option<Cursor>> {
    let mut places: Vec<Cursor> =
        queued.iter().filter(|job| job.state().is_final()).map(|job| cursor_of(job)).collect();
    places.sort_unstable_by_key(|&place| Reverse(place));
    let Some(recorded) = recorded else { return Ok(places.get(count).copied()) };
    let mut from = None;
    loop {
        let size = count.saturating_add(1).clamp(PAGE_JOBS, PAGE_ENTRIES);
        let (page, next) = recorded.page(from, Order::LatestFirst, size, client).await?;
        places.extend(page.iter().map(cursor_of));
        places.sort_by_key(|&place| Reverse(place));
        // No job that is still to be read comes before these.
        let settled = places.partition_point(|&place| Some(place) >= next);
        if settled > count || next.is_none() {
            return Ok(places.get(count).copied());
        }
        places.drain(..settled);
        (count, from) = (count - settled, next);
    }
}

fn queue_has_all(peer: &Peer, filter: &Filter) -> bool {
    let queue = &peer.gossip().state().queue;
    let is_queued = |&(number, _): &(JobNumber, _)| queue.numbered(number).next().is_some();
    queue.pruned_through().is_none_or(|dropped| dropped < filter.since)
        || (!filter.jobs.is_empty() && filter.jobs.iter().all(is_queued))
        || (!filter.states.is_empty() && filter.states.iter().all(|state| !state.is_final()))
}

fn candidates(peer: &Peer, filter: &Filter, wanted: EndedJobs) -> Vec<Arc<Summary>> {
    let (queue, numbers) = (&peer.gossip().state().queue, BTreeSet::from_iter(filter.jobs.iter().map(|(it, _)| *it)));
    let is_wanted = |job: &&Arc<Summary>| wanted != EndedJobs::None || !job.state().is_final();
    match (numbers.is_empty(), wanted) {
        (false, _) => numbers.into_iter().flat_map(|it| queue.numbered(it)).filter(is_wanted).cloned().collect(),
        (true, EndedJobs::None) => queue.unfinished().cloned().collect(),
        (true, _) => queue.all().cloned().collect(),
    }
}

async fn retain_matching(core: &Core, jobs: &mut Vec<Arc<Summary>>, filter: &Filter) {
    // Patterns cost far more than the other tests.
    let size = if filter.names.is_empty() { PAGE_ITEMS } else { (PAGE_JOBS / filter.names.len()).max(1) };
    for page in std::mem::take(jobs).chunks(size) {
        core.read(|peer| {
            let name_of = |node| peer.gossip().members().name(node);
            let state =
                |job: &Summary| if filter.states.is_empty() { job.state() } else { views::job_state(peer, job) };
            jobs.extend(page.iter().filter(|job| filter.admits_job(job, state(job), name_of)).cloned());
        });
        yield_now().await;
    }
}

impl Recorded<'_> {
    /// Also returns where to go on, unless that was the last page. A failure ends the pages, and makes the list incomplete.
    async fn page(
        &mut self,
        from: Option<Cursor>,
        order: Order,
        count: usize,
        client: &mut Client<ListJobs>,
    ) -> Result<(Vec<Summary>, Option<Cursor>)> {
        client.send(Vec::new()).await?;
        let page = client.while_connected(self.history.jobs(self.filter, from, order, count)).await?;
        let Ok(page) = page.map_err(|error| self.incomplete = Some(error)) else { return Ok((Vec::new(), None)) };
        self.incomplete = self.incomplete.take().or(page.incomplete.map(|it| it.reason));
        let jobs = page.entries.into_iter().map(|record| record.summary);
        Ok((
            jobs.filter(|job| !self.queued.contains(&job.key) && self.core.job(job.key).is_none()).collect(),
            page.next,
        ))
    }
}
