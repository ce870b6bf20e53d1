//! Requests that end as a stream from a runner's supervisor: a job's log, its files, and an attached job's terminal.

use std::{sync::Arc, time::Duration};

use peerq_api::{
    FetchTarget, HandsOver, JobOutput, StreamSource,
    request::{Attach, Fetch, Logs},
};
use peerq_gossip::NodeId;
use peerq_model::{Error, Result, Summary, text::listed};
use peerq_placement::policy::Action;
use peerq_supervisor::protocol::{FetchScope, MAX_CHUNK_BYTES};
use tokio::time::{sleep, timeout};

use super::{
    client::Client,
    lookup::{AttemptSearch, Lookup, array_of, no_such_task},
};
use crate::{
    api::views,
    cluster::{calls, rpc::Call},
};

/// A task's start on its runner changes nothing in gossip, so it is looked for this often.
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);
/// The least time between two searches, since a busy array's summary changes all the time.
const SEARCH_PAUSE: Duration = Duration::from_millis(2);

pub async fn logs(lookup: Lookup<'_>, request: Logs, client: &mut Client<Logs>) -> Result<JobOutput> {
    let Logs { job: number, task, follow, stderr, resume } = request;
    let (core, job) = (lookup.core, lookup.job_for(Action::ReadOutput, number).await?);
    let mut info = job.info.clone();
    if stderr && info.request.error.is_some() {
        let request = &mut Arc::make_mut(&mut info).request;
        request.output = request.error.take();
    }
    match (array_of(&job), task) {
        (Ok(array), Some(task)) if !array.contains(task) => return Err(no_such_task(&job, array, task)),
        (Err(error), Some(_)) => return Err(error.remedy(format!("`peerq logs {number}`"))),
        (Ok(_), None) => return Ok(no_output(lookup, &job)),
        _ if info.output_path(task, "").is_none() => {
            let cause = format!("job {number} wrote to the terminal of its `peerq run`, and has no log");
            return Err(Error::not_found(cause).remedy("--output next time"));
        }
        _ => {}
    }
    let (job, search) = client.while_connected(await_attempt(lookup, job, task, resume.0, follow)).await?;
    let (reader, runner, found) = match (search.latest, search.silent.last()) {
        (Some((runner, found)), _) => (runner, runner, Some(found)),
        // On a shared file system the file is here too.
        (None, Some(&runner)) if resume.0 <= job.attempt => (core.id(), runner, None),
        (None, _) => return Ok(no_output(lookup, &job)),
    };
    let (attempt, runner) = (found.as_ref().map_or(job.attempt, |found| found.attempt), core.name_of(runner));
    let silent = listed(search.silent.iter().map(|&it| core.name_of(it)));
    let path = info.output_path(task, &runner).map(|path| String::from_utf8_lossy(&path).into());
    let remark =
        found.is_none().then(|| format!("{silent}, where the job ran, does not answer; looking for its output here"));
    let offset = if attempt == resume.0 { resume.1 } else { 0 };
    let follow = found.filter(|found| follow && found.ending.is_none()).map(|found| found.claim);
    let call = calls::ReadOutput { info, task, runner: runner.clone(), offset, follow };
    relay(lookup, client, reader, attempt, call).await?;
    Ok(JobOutput::Stream(StreamSource { node: runner, attempt, path, remark }))
}

pub async fn attach(lookup: Lookup<'_>, request: Attach, client: &mut Client<Attach>) -> Result<JobOutput> {
    let job = lookup.job_for(Action::Attach, request.job).await?;
    let (job, search) = client.while_connected(await_attempt(lookup, job, None, 0, true)).await?;
    let has_exited = job.outcome.as_ref().is_some_and(|outcome| outcome.exit_code.is_some());
    match (search.latest, search.silent.last()) {
        (Some((runner, found)), _) => {
            let call = calls::Attach { claim: found.claim, client: request.client };
            relay(lookup, client, runner, found.attempt, call).await.map(JobOutput::Stream)
        }
        // The job has ended, and its last output still waits there.
        (None, Some(&runner)) if has_exited => Err(lookup.no_answer_from(runner)),
        (None, _) => Ok(no_output(lookup, &job)),
    }
}

pub async fn fetch(lookup: Lookup<'_>, request: Fetch, client: &mut Client<Fetch>) -> Result<StreamSource> {
    let Fetch { job: number, node, target } = request;
    let (core, job) = (lookup.core, lookup.job_for(Action::FetchFiles, number).await?);
    let Some(&runner) = job.nodes.iter().find(|&&runner| core.name_of(runner).eq_ignore_ascii_case(&node)) else {
        let cause = format!("job {number} has not run on {node}");
        return Err(Error::not_found(cause).remedy(format!("`peerq show {number}`")));
    };
    let wanted = match target {
        FetchTarget::Paths(paths) if paths.iter().map(|path| path.len() + 3).sum::<usize>() > MAX_CHUNK_BYTES / 2 => {
            return Err(Error::invalid("the paths are over the limit of 32 KiB in all").remedy("their folder"));
        }
        FetchTarget::Paths(paths) => FetchScope::Paths(paths),
        _ if !job.info.request.has_bundle => {
            let cause = format!("job {number} was not submitted with --send, so its results are not known");
            let remedy = format!("`peerq fetch {number} PATH...`, with paths within its folder");
            return Err(Error::invalid(cause).remedy(remedy));
        }
        FetchTarget::Results => FetchScope::Results,
        FetchTarget::Removal if job.state().is_final() => FetchScope::Removal,
        FetchTarget::Removal => {
            let cause = format!("job {number} has not ended");
            return Err(Error::invalid(cause).remedy(format!("`peerq wait {number}` first")));
        }
    };
    relay(lookup, client, runner, job.attempt, calls::FetchFiles { info: job.info.clone(), wanted }).await
}

/// Opens a stream to `node`, which the client gets after its reply.
pub async fn relay(
    lookup: Lookup<'_>,
    client: &mut Client<impl HandsOver>,
    node: NodeId,
    attempt: u32,
    call: impl Call<Reply = ()>,
) -> Result<StreamSource> {
    client.hand_over(lookup.rpc.open(node, call).await.map_err(|error| lookup.cannot_reach(node, error))?);
    Ok(StreamSource { node: lookup.core.name_of(node), attempt, path: None, remark: None })
}

fn no_output(lookup: Lookup, job: &Summary) -> JobOutput {
    JobOutput::Absent(lookup.core.read(|peer| views::job(peer, job)).into())
}

/// With `waits`, goes on until an attempt numbered `least` or higher has started, or none ever will.
async fn await_attempt(
    lookup: Lookup<'_>,
    mut job: Arc<Summary>,
    task: Option<u32>,
    least: u32,
    waits: bool,
) -> (Arc<Summary>, AttemptSearch) {
    loop {
        let mut search = lookup.attempt(&job, task).await;
        search.latest.take_if(|(_, found)| found.attempt < least);
        if search.latest.is_some() || job.state().is_final() || !waits {
            return (job, search);
        }
        let interval = if job.running > 0 && task.is_none() { SEARCH_INTERVAL / 10 } else { SEARCH_INTERVAL };
        let changed = timeout(interval, lookup.core.wait_for_job(&job, |latest| latest.version > job.version)).await;
        if task.is_some() {
            sleep(SEARCH_PAUSE).await;
        }
        let Ok(latest) = changed.unwrap_or_else(|_| Ok(job.clone())) else { return (job, search) };
        job = latest;
    }
}
