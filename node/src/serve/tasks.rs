//! One task of an array, and rerunning those that failed.

use std::{sync::Arc, time::Duration};

use peerq_api::Reply;
use peerq_placement::{
    Submission,
    model::{Array, JobNumber, JobState, Payload, Request, Summary, Token, limits},
};

use super::{Answer, Client, streams::search};
use crate::{
    calls::{self, Call},
    views::JobViewer,
};

impl Client {
    pub(super) async fn task(&mut self, number: JobNumber, task: u32, waits: bool) -> Answer<Option<Reply>> {
        let (node, job) = (self.node.clone(), self.look_up(number).await?);
        let array = job
            .info
            .request
            .array
            .as_ref()
            .ok_or(format!("job {number} is not an array\ntry: the id {number} alone"))?;
        let places = array.places(task, task);
        if places.is_empty() {
            return Err(format!("job {number} has no task {task}: its tasks are {array}"));
        }
        let state = |job: &Summary| {
            let told = node.peer.borrow().gossip().state().queue.task_states(job.key, places.clone()).next();
            match told.map_or(JobState::Pending, |(_, state)| state) {
                state if job.pages_are_lost && !state.is_final() => job.state(),
                state => state,
            }
        };
        let Some(job) = self.while_present(node.until_job(&job, |job| !waits || state(job).is_final())).await else {
            return Ok(None);
        };
        let job = job?;
        let (state, found) = (state(&job), search(&node, &job, Some(task)).await.latest);
        Ok(Some(Reply::Job(JobViewer::new(&node.peer.borrow()).task_view(&job, (task, state), found).into())))
    }

    /// A ledger drops a script when its job ends, so the origin keeps each array's for this.
    pub(super) async fn rerun(
        &mut self,
        number: JobNumber,
        token: Token,
        changes: (Option<Duration>, Option<u64>),
    ) -> Answer<Option<Reply>> {
        let job = self.look_up(number).await?;
        self.require_owner(&job.info, "rerun it")?;
        let array =
            job.info.request.array.as_ref().ok_or(format!("job {number} is not an array\ntry: submit it again"))?;
        let array = self.failed_tasks(&job, array)?;
        let origin = self.node.name_of(job.info.origin);
        let recalled = calls::call::<Option<Arc<Payload>>>(&self.node, job.info.origin, &Call::Recall(number)).await;
        let payload = recalled
            .map_err(|error| {
                format!("{origin}, which has the script, does not answer: {error}\ntry: again when it is up")
            })?
            .0;
        let payload =
            payload.ok_or(format!("{origin} no longer has the script\ntry: submit it again, with --array {array}"))?;
        let mut request =
            Request { array: Some(array), after: Vec::new(), begin: None, held: false, ..job.info.request.clone() };
        let class = Arc::make_mut(&mut request.class);
        (class.time_limit, class.needs.mem_mib) = (changes.0.or(class.time_limit), changes.1.or(class.needs.mem_mib));
        self.submit_as(job.info.user.clone(), Submission { token, request, payload }.into()).await
    }

    fn failed_tasks(&self, job: &Summary, array: &Array) -> Answer<Array> {
        let (peer, number) = (self.node.peer.borrow(), job.info.number);
        let has_failed =
            |state| matches!(state, JobState::Failed | JobState::Timeout | JobState::OutOfMemory | JobState::Lost);
        let runs = peer.gossip().state().queue.task_states(job.key, 0..job.info.task_count());
        let spans: Vec<_> =
            runs.filter(|(_, state)| has_failed(*state)).flat_map(|(places, _)| array.spans_at(places)).collect();
        let failed = Array::joining(spans, array.max_running);
        match failed.spans.len() {
            0 => Err(format!("no task of job {number} has failed")),
            count if count > limits::ARRAY_SPANS => Err(format!(
                "the failed tasks of job {number} make {count} ranges, and an array takes {}\ntry: submit it again, with a script that skips what is done",
                limits::ARRAY_SPANS
            )),
            _ => Ok(failed),
        }
    }
}
