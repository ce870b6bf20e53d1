//! Requests about jobs: submit, list, show and wait.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use peerq_api::{Mail, Reply};
use peerq_gossip::NodeId;
use peerq_placement::{
    Input, Submission, Submitted,
    model::{JobNumber, RuleKind, Summary, User, limits},
    policy::listed,
};

use super::{Answer, Client};
use crate::{
    mail, scripts,
    views::{JobViewer, Obstacles},
};

/// How long an id that this node has not heard of is waited for, after asking its origin.
const LOOKUP_LIMIT: Duration = Duration::from_secs(1);
/// An origin that crashed just after a submit has only its receipt, and its ledger may have to elect a steward first.
const OWN_LOOKUP_LIMIT: Duration = Duration::from_secs(10);
/// Jobs listed between yields, so that a long list delays no lease. So few stay in the processor's cache.
const PAGE_JOBS: usize = 100;

impl Client {
    pub(super) fn view(&self, job: &Summary) -> Reply {
        Reply::Job(JobViewer::new(&self.node.peer.borrow()).view(job).into())
    }

    pub(super) async fn list(&mut self, all: bool) -> Answer {
        let mut jobs: Vec<Arc<Summary>> = {
            let peer = self.node.peer.borrow();
            let queue = &peer.gossip().state().queue;
            if all { queue.all().cloned().collect() } else { queue.unfinished().cloned().collect() }
        };
        jobs.sort_by_cached_key(|job| (job.info.submitted, job.key));
        let mut obstacles = Obstacles::default();
        for page in jobs.chunks(PAGE_JOBS) {
            let views = {
                let peer = self.node.peer.borrow();
                let mut viewer = JobViewer::new(&peer);
                viewer.obstacles = obstacles;
                let views = page.iter().map(|job| viewer.view(job)).collect();
                obstacles = viewer.obstacles;
                views
            };
            self.send(&Reply::Jobs(views)).await?;
            tokio::task::yield_now().await;
        }
        Ok(Reply::Done(String::new()))
    }

    pub(super) async fn submit(&mut self, mut submission: Box<Submission>, mail: Mail) -> Answer<Option<Reply>> {
        submission.request.check().map_err(|refusal| refusal.to_string())?;
        for dependency in &mut submission.request.after {
            let other = self.look_up(dependency.number).await;
            dependency.job = Some(other.map_err(|cause| format!("this job's dependency is unknown: {cause}"))?.key);
        }
        let class = Arc::make_mut(&mut submission.request.class);
        class.is_raised = class.priority > 0 && self.is_admin();
        for (kind, name) in [
            (RuleKind::Partition, &class.partition),
            (RuleKind::Qos, &class.qos),
            (RuleKind::Account, &class.payer.account),
        ] {
            if name.is_some() && self.node.peer.borrow().gossip().state().settings.rules(kind).is_empty() {
                self.send(&Reply::Progress(format!("--{0} changes nothing, as this cluster has no {0}", kind.word())))
                    .await?;
            }
        }
        let (token, mut mail) = (submission.token, Some(mail).filter(Mail::is_wanted));
        if let Some(Err(cause)) = mail.as_ref().map(|mail| mail::check(&self.node, mail)) {
            self.send(&Reply::Progress(format!("warning: no mail will be sent: {cause}"))).await?;
            mail = None;
        }
        mail.iter().try_for_each(|mail| mail::record(&self.node, token, mail))?;
        let answer = self.submit_as(self.user.clone(), submission).await;
        mail.into_iter().for_each(|mail| mail::follow_submit(&self.node, token, mail));
        answer
    }

    pub(super) async fn submit_as(&mut self, user: User, submission: Box<Submission>) -> Answer<Option<Reply>> {
        if user.uid == 0 && !self.node.peer.borrow().gossip().state().settings.allows_root_jobs() {
            return Err(
                "this cluster takes no jobs from root\ntry: as an ordinary user, or `peerq set root-jobs allow`".into(),
            );
        }
        let is_attached = submission.request.attached;
        let to_keep = submission.request.array.is_some().then(|| submission.payload.clone());
        let mut result = self.node.submit(user, submission).await.ok_or("the node is stopping")?;
        // Where there is one node, that it alone holds the job is no news.
        if let Submitted::Accepted { copies, .. } = &mut result {
            copies.take_if(|_| self.node.peer.borrow().gossip().members().current().count() == 1);
        }
        if let (Submitted::Accepted { number, .. } | Submitted::Unconfirmed(number), Some(payload)) = (&result, to_keep)
        {
            scripts::keep(&self.node, *number, &payload);
        }
        match result {
            Submitted::Accepted { number, .. } if is_attached => {
                // If the client has gone already, the tether finds that out and cancels.
                drop(self.send(&Reply::Submitted(result)).await);
                self.wait(number, true).await
            }
            _ => Ok(Some(Reply::Submitted(result))),
        }
    }

    pub(super) async fn wait(&mut self, number: JobNumber, is_tether: bool) -> Answer<Option<Reply>> {
        let (node, job) = (self.node.clone(), self.look_up(number).await?);
        if is_tether {
            self.require_owner(&job.info, "attach to it")?;
        }
        let ended = self.while_present(node.until_job(&job, |job| job.state().is_final())).await;
        let is_kept = job.info.request.keep.is_some() && node.job(job.key).is_some_and(|job| job.attempt > 0);
        if ended.is_none() && is_tether && !is_kept {
            node.give(Input::Cancel(job.key));
        }
        let ending = ended.transpose()?.map(|job| self.view(&job));
        let Some(ending) = ending.as_ref().filter(|_| is_tether) else { return Ok(ending) };
        // The connection holds the client's place on a full node, and the client has yet to read the job's last output.
        self.send(ending).await?;
        Ok(self.while_present(std::future::pending()).await)
    }

    pub(super) async fn look_up(&self, number: JobNumber) -> Answer<Arc<Summary>> {
        self.await_jobs(&[number]).await;
        self.known_job(number)
    }

    /// Asks the origins, or else their keepers, for the ids that this node has not heard of, and waits once for all.
    pub(super) async fn await_jobs(&self, numbers: &[JobNumber]) {
        let is_known =
            |number: &JobNumber| self.node.peer.borrow().gossip().state().queue.numbered(*number).count() > 0;
        let mut unknown: Vec<JobNumber> = numbers.iter().copied().filter(|number| !is_known(number)).collect();
        let origins: BTreeSet<u32> = unknown.iter().map(|number| number.node_number()).collect();
        let informants: BTreeSet<NodeId> = origins.into_iter().flat_map(|origin| self.informants(origin).0).collect();
        informants.iter().for_each(|&informant| self.node.give(Input::CatchUp(informant)));
        // A job that is expected was submitted lately, so it has one of the highest numbers.
        unknown.sort_unstable();
        let is_expected = unknown.iter().rev().take(limits::OPEN_SUBMITS).any(|&number| self.is_expected(number));
        let limit = match (is_expected, informants.is_empty()) {
            (true, _) => OWN_LOOKUP_LIMIT,
            (false, false) => LOOKUP_LIMIT,
            (false, true) => return,
        };
        let are_known = || {
            while unknown.pop_if(|number| is_known(number)).is_some() {}
            unknown.is_empty()
        };
        self.node.until(limit, are_known).await;
    }

    fn is_expected(&self, number: JobNumber) -> bool {
        self.node.peer.borrow().expects_job(number)
    }

    /// The job of this id as far as this node knows, or else why there is none.
    pub(super) fn known_job(&self, number: JobNumber) -> Answer<Arc<Summary>> {
        let found: Vec<_> = self.node.peer.borrow().gossip().state().queue.numbered(number).cloned().collect();
        let mut remark = String::new();
        if found.is_empty() {
            crate::data_loss::explain(&self.node, number).map_or(Ok(()), Err)?;
            let absent_origins = self.informants(number.node_number()).1;
            if self.is_expected(number) {
                remark = " that its keepers have confirmed".into();
            } else if !absent_origins.is_empty() {
                remark =
                    format!(" that this node can reach; {absent_origins}, where it would have been submitted, is down");
            }
        }
        let has_pruned = || self.node.peer.borrow().gossip().state().queue.pruned_through().is_some();
        match &found[..] {
            [job] => Ok(job.clone()),
            [] if has_pruned() => Err(format!(
                "there is no job {number}{remark}, or it has ended and is no longer kept\ntry: `peerq history`"
            )),
            [] => Err(format!("there is no job {number}{remark}\ntry: `peerq jobs --all`")),
            several => {
                let origins = listed(several.iter().map(|job| self.node.name_of(job.info.origin)));
                let own = several.iter().find(|job| job.info.origin == self.node.id);
                own.cloned().ok_or(format!(
                    "the id {number} is ambiguous: {origins} each gave it to a job while they were cut off from each other\n\
                     try: the same command on the node where the job was submitted"
                ))
            }
        }
    }

    /// The nodes to ask about the ids of a node number, and the names of their possible origins that are down.
    fn informants(&self, node_number: u32) -> (Vec<NodeId>, String) {
        let peer = self.node.peer.borrow();
        let gossip = peer.gossip();
        let origins = gossip.members().current().filter(|member| member.number == node_number);
        let (up, down): (Vec<NodeId>, Vec<NodeId>) =
            origins.map(|member| member.id()).partition(|&it| gossip.is_up(it));
        let ledgers = gossip.state().open_ledgers().filter(|it| up.contains(&it.origin) || down.contains(&it.origin));
        let mut informants: Vec<NodeId> = ledgers.map(|ledger| ledger.steward).chain(up.iter().copied()).collect();
        informants.retain(|&informant| informant != self.node.id && gossip.is_up(informant));
        informants.sort_unstable();
        informants.dedup();
        (informants, listed(down.iter().map(|&origin| gossip.members().name(origin))))
    }
}
