//! Finds a job by its id for a user, and the node that ran its latest attempt.

use std::{collections::BTreeSet, rc::Rc, sync::Arc, time::Duration};

use futures::future::join_all;
use peerq_api::JobResult;
use peerq_gossip::NodeId;
use peerq_model::{Array, Error, ErrorKind, JobInfo, JobNumber, Result, Summary, limits, text::listed};
use peerq_placement::{
    Input, Peer,
    policy::{Action, Actor, authorize},
};
use tokio::task::yield_now;

use crate::{
    cluster::{
        DataLoss,
        calls::{FindAttempt, FoundAttempt},
        rpc::Rpc,
    },
    core::Core,
};

/// How long an id that this node has not heard of is waited for, after asking its origin.
const LOOKUP_LIMIT: Duration = Duration::from_secs(1);
/// An origin that crashed just after a submit has only its receipt, and its ledger may have to elect a steward first.
const OWN_LOOKUP_LIMIT: Duration = Duration::from_secs(10);
/// Items handled between yields, and results in one frame, so that a long list delays no lease.
pub const PAGE_ITEMS: usize = 1000;

/// A job that has not ended and that the user may act on, or else the result that says why not.
pub type Unfinished = Result<Arc<Summary>, JobResult>;

#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub core: &'a Core,
    pub rpc: &'a Rc<Rpc>,
    pub data_loss: Option<&'a DataLoss>,
    pub actor: &'a Actor,
}

#[derive(Default)]
pub struct AttemptSearch {
    pub latest: Option<(NodeId, FoundAttempt)>,
    /// Nodes that may have run the task, and did not answer.
    pub silent: Vec<NodeId>,
}

impl Lookup<'_> {
    pub async fn job(self, number: JobNumber) -> Result<Arc<Summary>> {
        self.catch_up(&[number]).await;
        self.known_job(number)
    }

    /// The job, if the user may do this to it.
    pub async fn job_for(self, action: Action, number: JobNumber) -> Result<Arc<Summary>> {
        let job = self.job(number).await?;
        self.authorize(action, &job.info).map(|()| job)
    }

    pub fn authorize(self, action: Action, job: &JobInfo) -> Result<()> {
        self.core.read(|peer| authorize(self.actor, action, job, peer.gossip().state()))
    }

    pub async fn view<T>(self, number: JobNumber, view: fn(&Peer, &Summary) -> T) -> Result<T> {
        let job = self.job(number).await?;
        Ok(self.core.read(|peer| view(peer, &job)))
    }

    pub async fn unfinished_jobs(self, numbers: Vec<JobNumber>, action: Action) -> Result<Vec<Unfinished>> {
        if numbers.len() > limits::JOB_CHANGES {
            let cause = format!("one command makes at most {} changes", limits::JOB_CHANGES);
            return Err(Error::invalid(cause).remedy("fewer jobs at a time"));
        }
        self.catch_up(&numbers).await;
        let find = |&number: &JobNumber| {
            let job = self.known_job(number).map_err(JobResult::Refused)?;
            self.authorize(action, &job.info).map_err(JobResult::Refused)?;
            if job.state().is_final() { Err(JobResult::Ended(job.state())) } else { Ok(job) }
        };
        let mut jobs = Vec::new();
        for page in numbers.chunks(PAGE_ITEMS) {
            jobs.extend(page.iter().map(find));
            yield_now().await;
        }
        Ok(jobs)
    }

    /// The ledger keeps an array's tasks as ranges, so only the runners know which of them ran which.
    pub async fn attempt(self, job: &Summary, task: Option<u32>) -> AttemptSearch {
        let runners = match task {
            Some(_) => &job.nodes[..],
            None if job.class().is_gang() => &job.nodes[..job.nodes.len().min(1)],
            None => &job.nodes[job.nodes.len().saturating_sub(1)..],
        };
        let ask = async |runner: NodeId| {
            let is_expected = job.live.iter().any(|live| live.runner == runner && job.info.task_at(live.place) == task)
                && !job.class().is_gang();
            (runner, self.rpc.call(runner, FindAttempt { job: job.key, task, is_expected }).await)
        };
        let mut search = AttemptSearch::default();
        for (runner, answer) in join_all(runners.iter().copied().map(ask)).await {
            match answer {
                Err(_) => search.silent.push(runner),
                Ok(Some(found)) if search.latest.as_ref().is_none_or(|(_, best)| best.attempt < found.attempt) => {
                    search.latest = Some((runner, found));
                }
                Ok(_) => {}
            }
        }
        search
    }

    pub fn cannot_reach(self, node: NodeId, error: Error) -> Error {
        Error::unavailable(format!("cannot reach {}: {}", self.core.name_of(node), error.cause))
            .remedy(error.remedy.as_deref().unwrap_or("`peerq nodes`"))
    }

    pub fn no_answer_from(self, node: NodeId) -> Error {
        self.cannot_reach(node, Error::unavailable("it does not answer"))
    }

    /// Asks the origins, or else their keepers, for the ids that this node has not heard of, and waits once for all.
    async fn catch_up(self, numbers: &[JobNumber]) {
        let core = self.core;
        let is_known = |number: &JobNumber| core.read(|peer| peer.gossip().state().queue.numbered(*number).count() > 0);
        let mut unknown: Vec<JobNumber> = numbers.iter().copied().filter(|number| !is_known(number)).collect();
        let origins: BTreeSet<u32> = unknown.iter().map(|number| number.node_number()).collect();
        let sources: BTreeSet<NodeId> =
            origins.into_iter().flat_map(|origin| core.read(|peer| sources(peer, core.id(), origin).0)).collect();
        sources.iter().for_each(|&source| core.send(Input::CatchUp(source)));
        // A job that is expected was submitted lately, so it has one of the highest numbers.
        unknown.sort_unstable();
        let is_expected =
            core.read(|peer| unknown.iter().rev().take(limits::OPEN_SUBMITS).any(|&number| peer.expects_job(number)));
        let limit = match (is_expected, sources.is_empty()) {
            (true, _) => OWN_LOOKUP_LIMIT,
            (false, false) => LOOKUP_LIMIT,
            (false, true) => return,
        };
        let are_known = || {
            while unknown.pop_if(|number| is_known(number)).is_some() {}
            unknown.is_empty()
        };
        core.wait_until(limit, are_known).await;
    }

    /// The job of this id as far as this node knows.
    fn known_job(self, number: JobNumber) -> Result<Arc<Summary>> {
        let found: Vec<_> = self.core.read(|peer| peer.gossip().state().queue.numbered(number).cloned().collect());
        match &found[..] {
            [job] => Ok(job.clone()),
            [] => Err(Error { kind: ErrorKind::UnknownJob, ..self.core.read(|peer| self.explain_missing(peer, number)) }),
            several => several.iter().find(|job| job.info.origin == self.core.id()).cloned().ok_or_else(|| {
                let origins = listed(several.iter().map(|job| self.core.name_of(job.info.origin)));
                Error::invalid(format!(
                    "the id {number} is ambiguous: {origins} each gave it to a job while they were cut off from each other"
                ))
                .remedy("the same command on the node where the job was submitted")
            }),
        }
    }

    fn explain_missing(self, peer: &Peer, number: JobNumber) -> Error {
        if let Some(loss) = self.data_loss.and_then(|loss| loss.explain(peer, number)) {
            return loss;
        }
        let remark = match sources(peer, self.core.id(), number.node_number()).1 {
            _ if peer.expects_job(number) => " yet: its submission has not been confirmed".into(),
            down if down.is_empty() => down,
            down => format!(" that this node can reach; {down}, where it would have been submitted, is down"),
        };
        let cause = format!("there is no job {number}{remark}");
        match peer.gossip().state().queue.pruned_through() {
            Some(_) => Error::invalid(cause + ", or it has ended and is no longer kept").remedy("`peerq history`"),
            None => Error::invalid(cause).remedy("`peerq jobs --all`"),
        }
    }
}

pub fn array_of(job: &Summary) -> Result<&Array> {
    job.info.request.array.as_ref().ok_or_else(|| Error::invalid(format!("job {} is not an array", job.info.number)))
}

pub fn no_such_task(job: &Summary, array: &Array, task: u32) -> Error {
    Error::not_found(format!("job {} has no task {task}: its tasks are {array}", job.info.number))
}

/// The nodes to ask about the ids of a node number, and the names of their possible origins that are down.
fn sources(peer: &Peer, own: NodeId, node_number: u32) -> (Vec<NodeId>, String) {
    let gossip = peer.gossip();
    let origins = gossip.members().current().filter(|member| member.number == node_number);
    let (up, down): (Vec<NodeId>, Vec<NodeId>) = origins.map(|member| member.id()).partition(|&it| gossip.is_up(it));
    let ledgers = gossip.state().open_ledgers().filter(|it| up.contains(&it.origin) || down.contains(&it.origin));
    let mut sources: Vec<NodeId> = ledgers.map(|ledger| ledger.steward).chain(up.iter().copied()).collect();
    sources.retain(|&source| source != own && gossip.is_up(source));
    (sources, listed(down.iter().map(|&origin| gossip.members().name(origin))))
}
