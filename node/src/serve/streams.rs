//! Requests that end as a stream from a runner's supervisor: a job's log, and an attached job's input and output.

use std::{rc::Rc, sync::Arc, time::Duration};

use futures::future::join_all;
use peerq_api::{Place, Reply};
use peerq_gossip::NodeId;
use peerq_placement::{
    model::{JobNumber, Summary},
    policy::listed,
};
use tokio::time::{sleep, timeout};

use super::{Answer, Client};
use crate::{
    calls::{self, Call, Found},
    node::Node,
};

/// A task's start on its runner changes nothing in gossip, so it is looked for this often.
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);
/// The least time between two searches, since a busy array's summary changes all the time.
const SEARCH_PAUSE: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) struct Search {
    pub latest: Option<(NodeId, Found)>,
    /// Nodes that may have run the task, and did not answer.
    pub silent: Vec<NodeId>,
}

impl Client {
    pub(super) async fn logs(
        &mut self,
        number: JobNumber,
        task: Option<u32>,
        follow: bool,
        of_errors: bool,
        resume: (u32, u64),
    ) -> Answer<Option<Reply>> {
        let (node, job) = (self.node.clone(), self.look_up(number).await?);
        let mut info = job.info.clone();
        if of_errors && info.request.error.is_some() {
            let request = &mut Arc::make_mut(&mut info).request;
            request.output = request.error.take();
        }
        self.require_owner(&info, "read its output")?;
        match (&info.request.array, task) {
            (Some(array), Some(task)) if !array.contains(task) => {
                return Err(format!("job {number} has no task {task}: its tasks are {array}"));
            }
            (None, Some(_)) => return Err(format!("job {number} is not an array\ntry: `peerq logs {number}`")),
            (Some(_), None) => return Ok(Some(self.view(&job))),
            _ if info.output_path(task, "").is_none() => {
                return Err(format!(
                    "job {number} wrote to the terminal of its `peerq run`, and has no log\ntry: --output next time"
                ));
            }
            _ => {}
        }
        let Some((job, search)) = self.while_present(search_until(&node, job, task, resume.0, follow)).await else {
            return Ok(None);
        };
        let (source, runner, found) = match (search.latest, search.silent.last()) {
            (Some((runner, found)), _) => (runner, runner, Some(found)),
            // On a shared file system the file is here too.
            (None, Some(&runner)) if resume.0 <= job.attempt => (node.id, runner, None),
            (None, _) => return Ok(Some(self.view(&job))),
        };
        let (attempt, runner) = (found.as_ref().map_or(job.attempt, |found| found.attempt), node.name_of(runner));
        let silent = listed(search.silent.iter().map(|&it| node.name_of(it)));
        let place = Place {
            path: info.output_path(task, &runner).map(|path| String::from_utf8_lossy(&path).into()),
            remark: found
                .is_none()
                .then(|| format!("{silent}, where the job ran, does not answer; looking for its output here")),
            node: runner.clone(),
            attempt,
        };
        let offset = if attempt == resume.0 { resume.1 } else { 0 };
        let follow = found.filter(|found| follow && found.ending.is_none()).map(|found| found.claim);
        self.relay(source, &Call::Read { info, task, runner, offset, follow }, place).await
    }

    pub(super) async fn attach(&mut self, number: JobNumber, client: u64) -> Answer<Option<Reply>> {
        let (node, job) = (self.node.clone(), self.look_up(number).await?);
        if job.info.user != self.user || !job.info.request.attached {
            return Err(format!(
                "permission denied: only the owner of job {number} may attach to it, and only if `peerq run` started it"
            ));
        }
        let Some((job, search)) = self.while_present(search_until(&node, job, None, 0, true)).await else {
            return Ok(None);
        };
        let has_exited = job.outcome.as_ref().is_some_and(|outcome| outcome.exit_code.is_some());
        let (runner, found) = match (search.latest, search.silent.last()) {
            (Some(found), _) => found,
            // The job has ended, and its last output still waits there.
            (None, Some(&runner)) if has_exited => {
                return Ok(Some(Reply::Unavailable(self.cannot_reach(runner, "it does not answer"))));
            }
            (None, _) => return Ok(Some(self.view(&job))),
        };
        let place = Place { node: node.name_of(runner), attempt: found.attempt, path: None, remark: None };
        self.relay(runner, &Call::Attach(found.claim, client), place).await
    }

    pub(super) async fn relay(&mut self, source: NodeId, call: &Call, place: Place) -> Answer<Option<Reply>> {
        let cause = match calls::call::<Result<(), String>>(&self.node, source, call).await {
            Ok((Ok(()), mut stream)) => {
                self.send(&Reply::Stream(place)).await?;
                drop(calls::splice(&mut self.stream, &mut stream).await);
                return Ok(None);
            }
            Ok((Err(cause), _)) => cause,
            Err(error) => error.to_string(),
        };
        Ok(Some(Reply::Unavailable(self.cannot_reach(source, cause))))
    }

    pub(super) fn cannot_reach(&self, other: NodeId, cause: impl ToString) -> String {
        let cause = cause.to_string();
        let remedy = if cause.contains("\ntry: ") { "" } else { "\ntry: `peerq nodes`" };
        format!("cannot reach {}: {cause}{remedy}", self.node.name_of(other))
    }
}

/// With `waits`, goes on until an attempt numbered `least` or higher has started, or none ever will.
async fn search_until(
    node: &Rc<Node>,
    mut job: Arc<Summary>,
    task: Option<u32>,
    least: u32,
    waits: bool,
) -> (Arc<Summary>, Search) {
    loop {
        let mut search = search(node, &job, task).await;
        search.latest.take_if(|(_, found)| found.attempt < least);
        if search.latest.is_some() || job.state().is_final() || !waits {
            return (job, search);
        }
        let interval = if job.running > 0 && task.is_none() { SEARCH_INTERVAL / 10 } else { SEARCH_INTERVAL };
        let changed = timeout(interval, node.until_job(&job, |latest| latest.version > job.version)).await;
        if task.is_some() {
            sleep(SEARCH_PAUSE).await;
        }
        let Ok(latest) = changed.unwrap_or_else(|_| Ok(job.clone())) else { return (job, search) };
        job = latest;
    }
}

/// The ledger keeps an array's tasks as ranges, so only the runners know which of them ran which.
pub(super) async fn search(node: &Rc<Node>, job: &Summary, task: Option<u32>) -> Search {
    let runners = match task {
        Some(_) => &job.nodes[..],
        None if job.class().is_gang() => &job.nodes[..job.nodes.len().min(1)],
        None => &job.nodes[job.nodes.len().saturating_sub(1)..],
    };
    let ask = |runner: NodeId| async move {
        let is_expected = job.live.iter().any(|live| live.runner == runner && job.info.task_at(live.place) == task)
            && !job.class().is_gang();
        let call = Call::Find { job: job.key, task, is_expected };
        (runner, calls::call::<Option<Found>>(node, runner, &call).await.ok())
    };
    let mut search = Search::default();
    for (runner, answer) in join_all(runners.iter().copied().map(ask)).await {
        match answer {
            None => search.silent.push(runner),
            Some((Some(found), _)) if search.latest.as_ref().is_none_or(|(_, best)| best.attempt < found.attempt) => {
                search.latest = Some((runner, found));
            }
            Some(_) => {}
        }
    }
    search
}
