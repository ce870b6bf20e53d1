//! What no list of jobs has: a job's attempts, and for its owner and admins its command line and script.

use std::{cell::RefCell, collections::BTreeSet};

use futures::{StreamExt, stream};
use peerq_api::{
    CommandView, JobDetails,
    request::{GetScript, ListCommands, ShowDetails},
};
use peerq_gossip::NodeId;
use peerq_model::{BlobRef, Command, Content, Error, JobNumber, PayloadRef, Result};
use peerq_placement::policy::Action;
use serde_bytes::ByteBuf;

use super::{
    client::Client,
    jobs,
    lookup::{Job, Lookup, check_count},
};
use crate::{api::views, payloads::Payloads};

/// `history` lists them all.
const MAX_ATTEMPTS: usize = 100;
/// Each may take a call to another node.
const COMMANDS_AT_ONCE: usize = 16;

/// A job's payload, and the nodes that may have its environment and files.
pub struct StoredPayload {
    pub reference: PayloadRef,
    pub keepers: Vec<NodeId>,
}

/// What cannot be reached is left out, and the reply says why, so that the rest is still shown.
pub async fn show(lookup: Lookup<'_>, payloads: &Payloads, request: ShowDetails) -> Result<JobDetails> {
    let (job, task) = (lookup.job(request.job).await?, request.task);
    let mut details = JobDetails { job: jobs::view(lookup, &job, task).await?, ..JobDetails::default() };
    let has_ended_attempt = job.attempt > 1 || (job.attempt > 0 && !job.finished.is_empty()) || job.given.is_some();
    let attempts = async {
        match request.with_attempts && has_ended_attempt {
            true => lookup.history.attempts(&job, task).await,
            false => Ok(Default::default()),
        }
    };
    let command = async { if request.with_command { command_of(lookup, payloads, &job).await } else { Ok(None) } };
    let (attempts, command) = tokio::join!(attempts, command);
    match attempts {
        Ok(page) => {
            let earlier = page.entries.len().saturating_sub(MAX_ATTEMPTS);
            let records = page.entries.into_iter().skip(earlier);
            details.attempts = lookup.core.read(|peer| records.map(|it| views::attempt(peer, &job, it)).collect());
            (details.has_earlier_attempts, details.incomplete) =
                (earlier > 0 || page.next.is_some(), page.incomplete.map(|it| it.reason));
        }
        Err(error) => details.incomplete = Some(error),
    }
    match command {
        Ok(None) => {}
        Ok(Some((command, _))) => {
            details.has_script = command.script().is_some();
            let name = details.has_script.then(|| job.info.request.name.clone());
            let words = command.words().iter().map(|word| String::from_utf8_lossy(word).into());
            details.command = Some(name.into_iter().chain(words).collect());
        }
        Err(error) => details.incomplete = Some(error.within("its command cannot be read")),
    }
    Ok(details)
}

pub async fn commands(
    lookup: Lookup<'_>,
    payloads: &Payloads,
    ListCommands { jobs }: ListCommands,
    client: &mut Client<ListCommands>,
) -> Result<Option<Error>> {
    check_count(&jobs)?;
    // The other jobs of a ledger that has failed would each wait for the same nodes.
    let failed = RefCell::new(BTreeSet::new());
    let find = async |number: JobNumber| {
        let job = lookup.job(number).await?;
        if failed.borrow().contains(&job.key.ledger) {
            return Ok(None);
        }
        let found = command_of(lookup, payloads, &job).await.map_err(|error| {
            failed.borrow_mut().insert(job.key.ledger);
            error.within(format_args!("the command of job {number} cannot be read"))
        })?;
        Ok(found.map(|(command, path)| {
            let is_unnamed = command.script().is_some() && !command.words().is_empty();
            let first = path.or_else(|| is_unnamed.then(|| job.info.request.name.clone().into_bytes().into()));
            let words = first.iter().chain(command.words()).map(|word| String::from_utf8_lossy(word).into());
            CommandView { job: number.0, words: words.collect() }
        }))
    };
    let (mut answers, mut incomplete) = (stream::iter(jobs).map(find).buffer_unordered(COMMANDS_AT_ONCE), None);
    while let Some(answer) = answers.next().await {
        match answer {
            Ok(Some(command)) => client.send(command).await?,
            Ok(None) => {}
            Err(error) => incomplete = Some(error),
        }
        // A long list of other people's jobs waits for nothing, and must still delay no lease.
        tokio::task::coop::consume_budget().await;
    }
    Ok(incomplete)
}

/// With the script's path, but not its text. `None` if the user may not see it, or if it was never recorded.
async fn command_of(lookup: Lookup<'_>, payloads: &Payloads, job: &Job) -> Result<Option<(Command, Option<ByteBuf>)>> {
    if lookup.authorize(Action::ReadCommand, &job.info).is_err() {
        return Ok(None);
    }
    let Some(mut stored) = stored_payload(lookup, payloads, job).await? else { return Ok(None) };
    // A script may be large, and only whether there is one matters here.
    stored.reference.script = stored.reference.script.map(|_| Content::default());
    Ok(Some((read_command(lookup, payloads, job, &stored).await?, stored.reference.script_path())))
}

pub async fn script(lookup: Lookup<'_>, payloads: &Payloads, GetScript { job: number }: GetScript) -> Result<ByteBuf> {
    let job = lookup.job_for(Action::ReadCommand, number).await?;
    let stored = stored_payload(lookup, payloads, &job).await?.ok_or_else(|| not_recorded(&job))?;
    match read_command(lookup, payloads, &job, &stored).await? {
        Command::Script { body, .. } => Ok(body),
        _ => Err(Error::not_found(format!("job {number} was not submitted as a script"))
            .remedy(format!("`peerq show {number}`, which has its command"))),
    }
}

pub fn not_recorded(job: &Job) -> Error {
    let cause = "it ended under an earlier release, or every node that stored it was lost";
    Error::not_found(format!("the command of job {} was not recorded: {cause}", job.info.number))
}

/// `None` if it was never recorded. The caller has checked that the user may have it.
pub async fn stored_payload(lookup: Lookup<'_>, payloads: &Payloads, job: &Job) -> Result<Option<StoredPayload>> {
    let record = match job {
        Job::Recorded(record) => Some((record.payload.clone(), record.keepers.clone())),
        Job::Queued(queued) => {
            let kept = payloads.reference(queued).await;
            if let Ok(Some(reference)) = kept {
                return Ok(Some(StoredPayload { reference, keepers: payloads.sources(job.key) }));
            }
            // It may have ended since it was looked up.
            let has_ended = lookup.core.job(job.key).is_none_or(|latest| latest.state().is_final());
            if !has_ended {
                kept?;
                let cause = format!("the nodes that store job {} have yet to hear of it", job.info.number);
                return Err(Error::unavailable(cause).remedy("again in a moment"));
            }
            let page = lookup.history.find_jobs(&[job.info.number]).await?;
            match (page.entries.into_iter().find(|record| record.summary.key == job.key), page.incomplete) {
                (None, Some(incomplete)) => return Err(incomplete.reason),
                (record, _) => record.map(|record| (record.payload, record.keepers)),
            }
        }
    };
    Ok(record.and_then(|(reference, keepers)| Some(StoredPayload { reference: reference?, keepers })))
}

pub async fn read_command(
    lookup: Lookup<'_>,
    payloads: &Payloads,
    job: &Job,
    stored: &StoredPayload,
) -> Result<Command> {
    let uid = job.info.user.uid;
    let from_keepers = async |blob| payloads.read(uid, blob, &stored.keepers).await;
    let from_records = async |blob| lookup.history.command_blob(uid, blob).await;
    let mut blobs: Vec<(BlobRef, Vec<u8>)> = Vec::new();
    // A blob moves from the one to the other soon after the job's end.
    for blob in stored.reference.command_blobs() {
        let bytes = match job {
            Job::Recorded(_) => from_records(blob).await?,
            Job::Queued(_) => match from_keepers(blob).await {
                Ok(bytes) => bytes,
                Err(error) => from_records(blob).await.map_err(|_| error)?,
            },
        };
        blobs.push((blob, bytes));
    }
    let read = |blob| blobs.iter().find(|(known, _)| *known == blob).map(|(_, bytes)| bytes.clone());
    stored.reference.command(|blob| read(blob).ok_or_else(|| not_recorded(job)))
}
