//! New jobs: a submit, and the rerun of an array's failed tasks.

use std::{rc::Rc, sync::Arc};

use peerq_api::{
    Mail, Request,
    request::{Rerun, Submit},
};
use peerq_model::{Array, Error, JobState, Result, RuleKind, Submission, Submitted, Summary, User, limits};
use peerq_placement::{
    Peer,
    policy::{self, Action},
};

use super::{
    client::Client,
    jobs::wait_or_cancel,
    lookup::{Lookup, array_of},
};
use crate::{cluster::calls::RecallScript, execution::ArrayScripts, mail::Mailer};

pub struct Submitter<'a> {
    pub lookup: Lookup<'a>,
    pub scripts: &'a ArrayScripts,
    pub mailer: &'a Rc<Mailer>,
}

impl Submitter<'_> {
    pub async fn submit(&self, request: Submit, client: &mut Client<Submit>) -> Result<Submitted> {
        let (core, Submit { mut submission, mail }) = (self.lookup.core, request);
        submission.request.check()?;
        for dependency in &mut submission.request.after {
            let other = self.lookup.job(dependency.number).await;
            dependency.job = Some(other.map_err(|error| error.within("this job's dependency is unknown"))?.key);
        }
        let class = Arc::make_mut(&mut submission.request.class);
        class.is_raised = core.read(|peer| self.lookup.actor.raises(class.priority, &peer.gossip().state().settings));
        for (kind, name) in [
            (RuleKind::Partition, &class.partition),
            (RuleKind::Qos, &class.qos),
            (RuleKind::Account, &class.payer.account),
        ] {
            if name.is_some() && core.read(|peer| peer.gossip().state().settings.rules(kind).is_empty()) {
                client.send(format!("--{0} changes nothing, as this cluster has no {0}", kind.word())).await?;
            }
        }
        let (token, mut mail) = (submission.token, Some(mail).filter(Mail::is_wanted));
        if let Some(Err(error)) = mail.as_ref().map(|mail| self.mailer.check(mail)) {
            client.send(format!("warning: no mail will be sent: {error}")).await?;
            mail = None;
        }
        mail.iter().try_for_each(|mail| self.mailer.record(token, mail))?;
        let submitted = self.submit_as(self.lookup.actor.user.clone(), submission, client).await;
        mail.into_iter().for_each(|mail| self.mailer.follow_submit(token, mail));
        submitted
    }

    /// A ledger drops a script when its job ends, so the origin keeps each array's for this.
    pub async fn rerun(&self, rerun: Rerun, client: &mut Client<Rerun>) -> Result<Submitted> {
        let (core, job) = (self.lookup.core, self.lookup.job_for(Action::Rerun, rerun.job).await?);
        let (array, origin) = (core.read(|peer| failed_tasks(peer, &job))?, core.name_of(job.info.origin));
        let recalled = self.lookup.rpc.call(job.info.origin, RecallScript { number: rerun.job }).await;
        // Not `Unavailable`, after which a client could not be sure that nothing was queued.
        let payload = recalled.map_err(|error| {
            Error::failed(format!("{origin}, which has the script, does not answer: {}", error.cause))
                .remedy("again when it is up")
        })?;
        let payload = payload.ok_or_else(|| {
            Error::not_found(format!("{origin} no longer has the script"))
                .remedy(format!("submit it again, with --array {array}"))
        })?;
        let mut request = job.info.request.clone();
        (request.array, request.after, request.begin, request.held) = (Some(array), Vec::new(), None, false);
        let class = Arc::make_mut(&mut request.class);
        class.time_limit = rerun.time_limit.or(class.time_limit);
        class.needs.mem_mib = rerun.mem_mib.or(class.needs.mem_mib);
        self.submit_as(job.info.user.clone(), Submission { token: rerun.token, request, payload }.into(), client).await
    }

    async fn submit_as(
        &self,
        user: User,
        submission: Box<Submission>,
        client: &mut Client<impl Request>,
    ) -> Result<Submitted> {
        let core = self.lookup.core;
        core.read(|peer| policy::authorize_submit(&user, &peer.gossip().state().settings))?;
        let is_attached = submission.request.attached;
        let script = submission.request.array.is_some().then(|| submission.payload.clone());
        let mut result = core.submit(user, submission).await?;
        if let (Submitted::Accepted { number, .. } | Submitted::Unconfirmed(number), Some(script)) = (&result, script) {
            self.scripts.keep(*number, &script);
        }
        let Submitted::Accepted { number, copies, .. } = &mut result else { return Ok(result) };
        // In a cluster of one node, a single copy is not worth a warning.
        copies.take_if(|_| core.read(|peer| peer.gossip().members().current().count() == 1));
        if is_attached {
            let (number, core, rpc) = (*number, core.clone(), self.lookup.rpc.clone());
            let actor = self.lookup.actor.clone();
            client.after_reply(async move |stream| {
                let mut client = Client::new(stream);
                let job = Lookup { core: &core, rpc: &rpc, data_loss: None, actor: &actor }.job(number).await;
                let ended = async { wait_or_cancel(&core, &job?, &mut client).await }.await;
                client.finish(ended).await;
            });
        }
        Ok(result)
    }
}

fn failed_tasks(peer: &Peer, job: &Summary) -> Result<Array> {
    let (number, array) = (job.info.number, array_of(job).map_err(|error| error.remedy("submit it again"))?);
    let has_failed =
        |state| matches!(state, JobState::Failed | JobState::Timeout | JobState::OutOfMemory | JobState::Lost);
    let runs = peer.gossip().state().queue.task_states(job.key, 0..job.info.task_count());
    let spans: Vec<_> =
        runs.filter(|(_, state)| has_failed(*state)).flat_map(|(places, _)| array.spans_at(places)).collect();
    let failed = Array::joining(spans, array.max_running);
    match failed.spans.len() {
        0 => Err(Error::invalid(format!("no task of job {number} has failed"))),
        count if count > limits::ARRAY_SPANS => Err(Error::invalid(format!(
            "the failed tasks of job {number} make {count} ranges, and an array takes at most {}",
            limits::ARRAY_SPANS
        ))
        .remedy("submit it again, with a script that skips what is done")),
        _ => Ok(failed),
    }
}
