//! New jobs. A rerun comes through here too, so it is checked as any submit is.

use std::{rc::Rc, sync::Arc};

use peerq_api::{
    Forecast, Mail, Request,
    request::{Submit, TestJob},
};
use peerq_model::{
    Error, ErrorKind, JobInfo, JobNumber, Request as JobRequest, Result, RuleKind, Submission, Submitted, Token, User,
};
use peerq_placement::{Input, policy};

use super::{
    audit::{self, RecentReads},
    client::Client,
    jobs::wait_or_cancel,
    lookup::{Job, Lookup},
};
use crate::{api::views, core::clock, mail::Mailer, payloads::Payloads};

pub struct Submitter<'a> {
    pub lookup: Lookup<'a>,
    pub payloads: &'a Rc<Payloads>,
    pub mailer: &'a Rc<Mailer>,
}

impl Submitter<'_> {
    pub async fn submit(&self, request: Submit, client: &mut Client<Submit>) -> Result<Submitted> {
        let (Lookup { core, actor, .. }, Submit { mut submission, mail }) = (self.lookup, request);
        submission.request.rerun_of = None;
        let class = Arc::make_mut(&mut submission.request.class);
        class.is_raised = core.read(|peer| actor.raises(class.priority, &peer.gossip().state().settings));
        class.has_fixed_priority = false;
        let raised = class.is_raised.then_some(class.priority);
        let submitted = self.submit_as(actor.user.clone(), submission, mail, client).await?;
        if let (Some(priority), Submitted::Accepted { number, .. } | Submitted::Unconfirmed(number)) =
            (raised, &submitted)
        {
            let details = format!("job {number} of {}: priority {priority}", actor.user.name);
            let mut record = audit::record(core, actor, "submit".into(), details);
            (record.jobs, record.owner) = (vec![*number], Some(actor.user.clone()));
            audit::write(core, [Input::Audit(record.into())]).await;
        }
        Ok(submitted)
    }

    /// The caller has settled `rerun_of` and `is_raised`.
    pub async fn submit_as(
        &self,
        owner: User,
        mut submission: Box<Submission>,
        mail: Mail,
        client: &mut Client<impl Request<Item = String>>,
    ) -> Result<Submitted> {
        let (core, token, request) = (self.lookup.core, submission.token, &mut submission.request);
        core.read(|peer| policy::authorize_submit(&owner, &peer.gossip().state().settings))?;
        request.name_in_files = None;
        resolve_dependencies(self.lookup, request).await.map_err(|error| self.before_submit(token, error))?;
        let class = &request.class;
        for (kind, name) in [
            (RuleKind::Partition, &class.partition),
            (RuleKind::Qos, &class.qos),
            (RuleKind::Account, &class.payer.account),
        ] {
            if name.is_some() && core.read(|peer| peer.gossip().state().settings.rules(kind).is_empty()) {
                client.send(format!("--{0} changes nothing, as this cluster has no {0}", kind.word())).await?;
            }
        }
        let (is_attached, mut mail) = (request.attached, Some(mail).filter(Mail::is_wanted));
        if let Some(Err(error)) = mail.as_ref().map(|mail| self.mailer.check(mail)) {
            client.send(format!("warning: no mail will be sent: {error}")).await?;
            mail = None;
        }
        mail.iter().try_for_each(|mail| self.mailer.record(token, mail))?;
        let submitted =
            self.payloads.submit(owner, submission, async |it| drop(client.send(it.to_string()).await)).await;
        mail.into_iter().for_each(|mail| self.mailer.follow_submit(token, mail));
        let mut submitted = submitted?;
        let Submitted::Accepted { number, copies, .. } = &mut submitted else { return Ok(submitted) };
        // In a cluster of one node, a single copy is not worth a warning.
        copies.take_if(|_| core.read(|peer| peer.gossip().members().current().count() == 1));
        if is_attached {
            let (number, Lookup { core, rpc, history, actor, .. }) = (*number, self.lookup);
            let (core, rpc, history, actor) = (core.clone(), rpc.clone(), history.clone(), actor.clone());
            client.after_reply(async move |stream| {
                let (mut client, reads) = (Client::new(stream), &RecentReads::default());
                let lookup =
                    Lookup { core: &core, rpc: &rpc, history: &history, reads, data_loss: None, actor: &actor };
                let ended = async { wait_or_cancel(lookup, &lookup.job(number).await?, &mut client).await }.await;
                client.finish(ended).await;
            });
        }
        Ok(submitted)
    }

    pub async fn test(&self, TestJob { mut request }: TestJob) -> Result<Forecast> {
        let Lookup { core, actor, .. } = self.lookup;
        resolve_dependencies(self.lookup, &mut request).await?;
        core.read(|peer| {
            let (shared, user, class) = (peer.gossip().state(), actor.user.clone(), Arc::make_mut(&mut request.class));
            (class.payer.user, class.is_raised) = (user.name.clone(), actor.raises(class.priority, &shared.settings));
            policy::authorize_submit(&user, &shared.settings)?;
            policy::check_dependencies(&request, &shared.queue)?;
            let terms = policy::admit_terms(&request, peer.gossip())?;
            policy::check_backlog((&terms, request.task_count()), None, std::iter::empty(), shared)?;
            request.set_terms(terms);
            let (number, origin, submitted, lease) = (JobNumber(0), core.id(), clock::wall(), request.default_lease());
            let (on_lost, unknown) = Default::default();
            Ok(views::forecast(
                peer,
                JobInfo { number, origin, user, submitted, lease, on_lost, request: *request, unknown },
            ))
        })
    }

    /// After `Unavailable` a client cannot be sure that nothing was queued, so that is kept for when something may be.
    pub fn before_submit(&self, token: Token, error: Error) -> Error {
        let is_first_try = self.lookup.core.read(|peer| peer.number_of(token).is_none());
        if error.kind == ErrorKind::Unavailable && is_first_try {
            Error { kind: ErrorKind::Failed, ..error }
        } else {
            error
        }
    }
}

/// Checks a client's request, finds the jobs that it depends on, and judges those that have left the queue.
pub async fn resolve_dependencies(lookup: Lookup<'_>, request: &mut JobRequest) -> Result<()> {
    request.unmet = None;
    request.check()?;
    let mut records = Vec::new();
    for (index, dependency) in request.after.iter_mut().enumerate() {
        match lookup.job(dependency.number).await.map_err(|error| error.within("this job's dependency is unknown"))? {
            Job::Queued(other) => (dependency.job, dependency.is_settled) = (Some(other.key), false),
            Job::Recorded(other) => records.push((index, other)),
        }
    }
    policy::settle_dependencies(request, &Vec::from_iter(records.iter().map(|(index, other)| (*index, &**other))))
}
