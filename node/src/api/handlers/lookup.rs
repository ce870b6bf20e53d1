//! Finds a job by its id for a user: in the queue, or else in the cluster's records.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    ops::{Deref, Range},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use peerq_api::{JobResult, Request, history::FILTER_IDS};
use peerq_gossip::NodeId;
use peerq_model::{
    Array, Error, ErrorKind, JobInfo, JobNumber, JobRecord, JobState, Result, Summary, limits,
    text::{duration_text, listed},
};
use peerq_placement::{
    Input, Peer,
    policy::{Action, Actor, authorize},
};
use tokio::{task::yield_now, time::sleep};

use super::{audit::RecentReads, client::Client};
use crate::{
    cluster::{DataLoss, rpc::Rpc},
    core::Core,
    history::History,
};

/// How long an id that this node has not heard of is waited for, after asking its origin.
const LOOKUP_LIMIT: Duration = Duration::from_secs(1);
/// An origin that crashed just after a submit has only its receipt, and its ledger may have to elect a steward first.
const OWN_LOOKUP_LIMIT: Duration = Duration::from_secs(10);
/// The records usually answer sooner, and an old job then costs its origin nothing. A new job is delayed no longer.
const RECORDS_HEAD_START: Duration = Duration::from_millis(5);
/// Items handled between yields, and results in one frame, so that a long list delays no lease.
pub const PAGE_ITEMS: usize = 1000;

/// A job that has not ended and that the user may act on, or else the result that says why not.
pub type Unfinished = Result<Arc<Summary>, JobResult>;

#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub core: &'a Core,
    pub rpc: &'a Rc<Rpc>,
    pub history: &'a Rc<History>,
    pub reads: &'a RecentReads,
    pub data_loss: Option<&'a DataLoss>,
    pub actor: &'a Actor,
}

#[derive(Clone)]
pub enum Job {
    /// The queue has it, whether or not it has ended.
    Queued(Arc<Summary>),
    Recorded(Rc<JobRecord>),
}

/// What a change comes to for each job that was found in the records, and why others may have been missed.
#[derive(Default)]
struct RecordedResults {
    results: BTreeMap<JobNumber, JobResult>,
    incomplete: Option<Error>,
}

impl Deref for Job {
    type Target = Summary;

    fn deref(&self) -> &Summary {
        match self {
            Self::Queued(summary) => summary,
            Self::Recorded(record) => &record.summary,
        }
    }
}

impl Job {
    /// The states of an array's tasks, by place, as far as they are known. The queue may drop them at any `await`.
    pub fn task_states(&self, peer: &Peer, places: Range<u32>) -> Vec<(Range<u32>, JobState)> {
        let clipped = |(run, state): (Range<u32>, _)| (run.start.max(places.start)..run.end.min(places.end), state);
        match self {
            Self::Queued(job) => peer.gossip().state().queue.task_states(job.key, places).collect(),
            Self::Recorded(record) => record.task_states().map(clipped).filter(|(run, _)| !run.is_empty()).collect(),
        }
    }

    /// Whether a task that is not known to have ended never will be, and so counts as having ended as the job did.
    pub fn awaits_no_states(&self) -> bool {
        self.pages_are_lost || matches!(self, Self::Recorded(_))
    }
}

impl Lookup<'_> {
    pub async fn job(self, number: JobNumber) -> Result<Job> {
        let mut incomplete = None;
        if !self.is_in_queue(number)
            && let Some(answer) = self.unless_queued(&[number], self.history.job(number)).await
        {
            match answer {
                Ok(Some(record)) => return Ok(Job::Recorded(record.into())),
                Err(ambiguity) if ambiguity.kind == ErrorKind::Invalid => return Err(ambiguity),
                other => incomplete = other.err(),
            }
            self.catch_up(&[number]).await;
        }
        self.queued_job(number, incomplete.as_ref()).map(Job::Queued)
    }

    /// The job, if the user may do this to it. To read what is private to another person's job is audited here.
    pub async fn job_for(self, action: Action, number: JobNumber) -> Result<Job> {
        let job = self.job(number).await?;
        self.authorize(action, &job.info)?;
        self.reads.audit(self.core, self.actor, action, &job).await;
        Ok(job)
    }

    pub fn authorize(self, action: Action, job: &JobInfo) -> Result<()> {
        self.core.read(|peer| authorize(self.actor, action, job, peer.gossip().state()))
    }

    /// Returns the job once `holds` is true of it, or once it has ended and left the queue.
    pub async fn wait_for(self, job: &Job, holds: impl Fn(&Summary) -> bool) -> Result<Job> {
        let Job::Queued(queued) = job else { return Ok(job.clone()) };
        match self.core.wait_for_job(queued, holds).await {
            Ok(latest) => Ok(Job::Queued(latest)),
            Err(_pruned) => self.job(job.info.number).await,
        }
    }

    /// The client gets an empty page now and then, to show that the node is at work.
    pub async fn unfinished_jobs(
        self,
        numbers: Vec<JobNumber>,
        action: Action,
        client: &mut Client<impl Request<Item = Vec<JobResult>>>,
    ) -> Result<Vec<Unfinished>> {
        if numbers.len() > limits::JOB_CHANGES {
            let cause = format!("one command makes at most {} changes", limits::JOB_CHANGES);
            return Err(Error::invalid(cause).remedy("fewer jobs at a time"));
        }
        let (mut missing, mut recorded) = (self.not_in_queue(&numbers), RecordedResults::default());
        if !missing.is_empty()
            && let Some(found) = self.unless_queued(&missing, self.recorded_results(&missing, action, client)).await
        {
            recorded = found;
            missing.retain(|number| !recorded.results.contains_key(number));
            self.catch_up(&missing).await;
        }
        let find = |number: &JobNumber| {
            if let Some(result) = recorded.results.get(number) {
                return Err(result.clone());
            }
            let job = self.queued_job(*number, recorded.incomplete.as_ref()).map_err(JobResult::Refused)?;
            self.check_unfinished(action, &job).map(|()| job)
        };
        let mut jobs = Vec::new();
        for page in numbers.chunks(PAGE_ITEMS) {
            jobs.extend(page.iter().map(find));
            yield_now().await;
        }
        Ok(jobs)
    }

    pub fn cannot_reach(self, node: NodeId, error: Error) -> Error {
        Error::unavailable(format!("cannot reach {}: {}", self.core.name_of(node), error.cause))
            .remedy(error.remedy.as_deref().unwrap_or("`peerq nodes`"))
    }

    pub fn no_answer_from(self, node: NodeId) -> Error {
        self.cannot_reach(node, Error::unavailable("it does not answer"))
    }

    fn check_unfinished(self, action: Action, job: &Summary) -> Result<(), JobResult> {
        self.authorize(action, &job.info).map_err(JobResult::Refused)?;
        if job.state().is_final() { Err(JobResult::Ended(job.state())) } else { Ok(()) }
    }

    async fn recorded_results(
        self,
        numbers: &[JobNumber],
        action: Action,
        client: &mut Client<impl Request<Item = Vec<JobResult>>>,
    ) -> RecordedResults {
        let mut found = RecordedResults::default();
        for numbers in numbers.chunks(PAGE_ITEMS) {
            let page = match self.history.find_jobs(numbers).await {
                Ok(page) => page,
                Err(error) => return RecordedResults { incomplete: Some(error), ..found },
            };
            let result = |job: &Summary| Some((job.info.number, self.check_unfinished(action, job).err()?));
            found.results.extend(page.entries.iter().filter_map(|record| result(&record.summary)));
            if let Some(incomplete) = page.incomplete {
                found.incomplete = Some(incomplete.reason);
                // Each further search would wait for the same silent nodes.
                if !incomplete.nodes.is_empty() {
                    break;
                }
            }
            drop(client.send(Vec::new()).await);
        }
        found
    }

    /// Reads the records, unless these turn out to be new jobs, for which records that are slow must not hold anyone up.
    async fn unless_queued<T>(self, numbers: &[JobNumber], reading: impl Future<Output = T>) -> Option<T> {
        let settled_by_queue = async {
            sleep(RECORDS_HEAD_START).await;
            if !self.catch_up(numbers).await && self.core.read(has_dropped_jobs) {
                pending::<()>().await;
            }
        };
        tokio::select! {
            biased;
            answer = reading => Some(answer),
            () = settled_by_queue => None,
        }
    }

    /// Asks the origins, or else their keepers, for the ids that this node has not heard of, and waits once for all.
    /// Returns whether it has now heard of them all.
    async fn catch_up(self, numbers: &[JobNumber]) -> bool {
        let core = self.core;
        let mut unknown = self.not_in_queue(numbers);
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
            (false, true) => return unknown.is_empty(),
        };
        let are_known = || {
            while unknown.pop_if(|number| self.is_in_queue(*number)).is_some() {}
            unknown.is_empty()
        };
        core.wait_until(limit, are_known).await
    }

    fn is_in_queue(self, number: JobNumber) -> bool {
        self.core.read(|peer| peer.gossip().state().queue.numbered(number).next().is_some())
    }

    fn not_in_queue(self, numbers: &[JobNumber]) -> Vec<JobNumber> {
        numbers.iter().copied().filter(|&number| !self.is_in_queue(number)).collect()
    }

    /// `incomplete` is why the records could not tell that they lack it.
    fn queued_job(self, number: JobNumber, incomplete: Option<&Error>) -> Result<Arc<Summary>> {
        let found: Vec<_> = self.core.read(|peer| peer.gossip().state().queue.numbered(number).cloned().collect());
        match &found[..] {
            [job] => Ok(job.clone()),
            [] => Err(self.core.read(|peer| self.explain_missing(peer, number, incomplete))),
            several => several
                .iter()
                .find(|job| job.info.origin == self.core.id())
                .cloned()
                .ok_or_else(|| self.history.ambiguity(number, several.iter().map(|job| job.info.origin))),
        }
    }

    fn explain_missing(self, peer: &Peer, number: JobNumber, incomplete: Option<&Error>) -> Error {
        if let Some(loss) = self.data_loss.and_then(|loss| loss.explain(peer, number)) {
            return loss;
        }
        if let Some(error) = incomplete.filter(|_| has_dropped_jobs(peer)) {
            let kind = if error.kind == ErrorKind::UnknownJob { error.kind } else { ErrorKind::Unavailable };
            return Error { kind, ..error.clone() }.within(format_args!("cannot tell whether job {number} exists"));
        }
        let remark = match sources(peer, self.core.id(), number.node_number()).1 {
            _ if peer.expects_job(number) => " yet: its submission has not been confirmed".into(),
            down if down.is_empty() => down,
            down => format!(" that this node can reach; {down}, where it would have been submitted, is down"),
        };
        let mut cause = format!("there is no job {number}{remark}");
        let kept_since = self.history.kept_since();
        if has_dropped_jobs(peer) && peer.gossip().members().ever().any(|member| member.joined < kept_since) {
            let retention = duration_text(peer.gossip().state().settings.retention().as_secs());
            cause += &format!(", or it ended over {retention} ago and is no longer kept");
        }
        Error::new(ErrorKind::UnknownJob, cause).remedy("`peerq jobs --all`")
    }
}

/// Until it has, the queue knows of every job that the records do.
fn has_dropped_jobs(peer: &Peer) -> bool {
    peer.gossip().state().queue.pruned_through().is_some()
}

/// For a request that reads something of each of these jobs.
pub fn check_count(jobs: &[JobNumber]) -> Result<()> {
    let too_many = || Error::invalid(format!("one request names at most {FILTER_IDS} jobs")).remedy("fewer at a time");
    if jobs.len() <= FILTER_IDS { Ok(()) } else { Err(too_many()) }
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
