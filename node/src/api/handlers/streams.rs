//! Requests that end as a stream from a runner's supervisor: a job's log, its files, and an attached job's terminal.

use std::{sync::Arc, time::Duration};

use peerq_api::{
    FetchTarget, HandsOver, JobOutput, StreamSource,
    request::{Attach, Fetch, Logs},
};
use peerq_gossip::{NodeId, codec};
use peerq_model::{AttemptRecord, Error, Result, Summary, text::listed};
use peerq_net::read_frame;
use peerq_placement::policy::Action;
use peerq_supervisor::protocol::{FetchScope, FromFile, MAX_CHUNK_BYTES, MAX_STREAM_FRAME_BYTES};
use tokio::time::{sleep, timeout};

use super::{
    attempts::{AttemptSearch, as_found},
    audit::JobActions,
    client::Client,
    lookup::{Job, Lookup, array_of, no_such_task},
};
use crate::{
    api::views,
    cluster::{
        calls,
        rpc::{Call, Pipe},
    },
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
    let AttemptSearch { mut latest, silent } = search;
    // A runner soon forgets an attempt, and may itself have gone.
    let mut recorded = None;
    if latest.is_none() {
        let answer = client.while_connected(lookup.recorded_attempt(&job, task)).await?;
        let is_live = job.live.iter().any(|live| job.info.task_at(live.place) == task);
        latest = answer.iter().flatten().map(as_found).find(|(_, found)| found.attempt >= resume.0 && !is_live);
        recorded = Some(answer);
    }
    let is_single = task.is_none() && job.state().is_final() && job.has_run;
    let first_runner = if job.class().is_gang() { job.nodes.first() } else { job.nodes.last() };
    let guess = silent.last().or(first_runner.filter(|_| is_single)).filter(|_| resume.0 <= job.attempt);
    let (runner, attempt) = match (&latest, guess, &recorded) {
        (Some((runner, found)), ..) => (*runner, found.attempt),
        (None, Some(&runner), _) => (runner, job.attempt),
        (None, None, Some(Err(error))) if task.is_some() && matches!(job, Job::Recorded(_)) => {
            return Err(error.clone());
        }
        (None, None, _) => return Ok(no_output(lookup, &job)),
    };
    let (node, offset) = (core.name_of(runner), if attempt == resume.0 { resume.1 } else { 0 });
    let path = info.output_path(task, &node).map(|path| String::from_utf8_lossy(&path).into());
    let is_guess = latest.is_none();
    let follow = latest.filter(|(_, found)| follow && found.ending.is_none()).map(|(_, found)| found.claim);
    let call = calls::ReadOutput { info, task, runner: node.clone(), offset, follow };
    if follow.is_some() {
        return Ok(JobOutput::Stream(StreamSource { path, ..relay(lookup, client, runner, attempt, call).await? }));
    }

    let there = match silent.contains(&runner) {
        true => None,
        false => client.while_connected(open_file(lookup, runner, call.clone())).await?.ok(),
    };
    let absence = there.is_none().then(|| match core.read(|peer| peer.gossip().members().is_current(runner)) {
        _ if is_guess && !silent.is_empty() => {
            format!("{}, where the job ran, does not answer", listed(silent.iter().map(|&it| core.name_of(it))))
        }
        true => format!("{node}, where the job ran, does not answer"),
        false => format!("{node}, where the job ran, is no longer in the cluster"),
    });
    let opened = match there {
        Some(opened) => Ok(opened),
        // On a shared file system the file is here too.
        None => client.while_connected(open_file(lookup, core.id(), call)).await?,
    };
    let failure = match &opened {
        Ok((FromFile::Failed(cause), _)) => Some(cause.clone()),
        Ok(_) => None,
        Err(error) => Some(error.cause.clone()),
    };
    if let (Some(failure), 0) = (failure, offset) {
        let record = match recorded {
            Some(answer) => answer,
            None => client.while_connected(lookup.recorded_attempt(&job, task)).await?,
        };
        if let Some(tail) = tail_of(record.ok().flatten(), attempt, absence.as_ref().unwrap_or(&failure)) {
            return Ok(tail);
        }
    }
    let (first, rest) = opened.map_err(|error| lookup.cannot_reach(runner, error))?;
    client.hand_over_after(codec::frame(&first), rest);
    let remark = absence.map(|absence| absence + "; looking for its output here");
    Ok(JobOutput::Stream(StreamSource { node, attempt, path, remark }))
}

/// Returns the first frame of a file, which tells whether it can be read, and the stream of the rest.
async fn open_file(lookup: Lookup<'_>, node: NodeId, call: calls::ReadOutput) -> Result<(FromFile, Box<dyn Pipe>)> {
    let mut pipe = lookup.rpc.open(node, call).await?;
    Ok((read_frame(&mut pipe, MAX_STREAM_FRAME_BYTES).await.map_err(Error::unavailable)?, pipe))
}

fn tail_of(record: Option<AttemptRecord>, attempt: u32, why: &str) -> Option<JobOutput> {
    let details = record.map(|it| it.details).filter(|it| it.attempt == attempt && !it.tail.is_empty())?;
    let remark = format!("{why}, so these are only the last lines of the output, from the job's record");
    Some(JobOutput::Tail { lines: details.tail, remark })
}

pub async fn attach(lookup: Lookup<'_>, request: Attach, client: &mut Client<Attach>) -> Result<JobOutput> {
    let job = lookup.job_for(Action::Attach, request.job).await?;
    let (job, mut search) = client.while_connected(await_attempt(lookup, job, None, 0, true)).await?;
    if matches!(job, Job::Recorded(_)) {
        search = lookup.attempt(&job, None).await;
    }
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
    let is_audited = matches!(wanted, FetchScope::Removal) && job.info.user != lookup.actor.user;
    let source =
        relay(lookup, client, runner, job.attempt, calls::FetchFiles { info: job.info.clone(), wanted }).await?;
    if is_audited {
        let what = format!("its folder on {} is removed", source.node);
        JobActions::of("fetch", &job.info, Some(what)).write(core, lookup.actor).await;
    }
    Ok(source)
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
    mut job: Job,
    task: Option<u32>,
    least: u32,
    waits: bool,
) -> (Job, AttemptSearch) {
    while let Job::Queued(queued) = &job {
        let mut search = lookup.attempt(&job, task).await;
        search.latest.take_if(|(_, found)| found.attempt < least);
        if search.latest.is_some() || job.state().is_final() || !waits {
            return (job, search);
        }
        let interval = if job.running > 0 && task.is_none() { SEARCH_INTERVAL / 10 } else { SEARCH_INTERVAL };
        let changed = timeout(interval, lookup.core.wait_for_job(queued, |latest| latest.version > job.version)).await;
        if task.is_some() {
            sleep(SEARCH_PAUSE).await;
        }
        job = match changed {
            Err(_unchanged) => continue,
            Ok(Ok(latest)) => Job::Queued(latest),
            Ok(Err(_pruned)) => match lookup.job(job.info.number).await {
                Ok(recorded) => recorded,
                Err(_) => return (job, search),
            },
        };
    }
    (job, AttemptSearch::default())
}
