//! Finds a task's latest attempt: on the nodes that ran the job, or in the cluster's records.

use futures::future::join_all;
use peerq_gossip::NodeId;
use peerq_model::{AttemptRecord, Result, Summary};

use super::lookup::Lookup;
use crate::cluster::calls::{FindAttempt, FoundAttempt};

#[derive(Default)]
pub struct AttemptSearch {
    pub latest: Option<(NodeId, FoundAttempt)>,
    /// Nodes that may have run the task, and did not answer.
    pub silent: Vec<NodeId>,
}

impl Lookup<'_> {
    /// The ledger keeps an array's tasks as ranges, so only the runners know which of them runs which.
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

    /// The last attempt that ran and has ended. Its tail is private. It is an error if the records cannot rule one out.
    pub async fn recorded_attempt(self, job: &Summary, task: Option<u32>) -> Result<Option<AttemptRecord>> {
        if job.attempt == 0 {
            return Ok(None);
        }
        let has_run = |it: &AttemptRecord| !it.details.is_placeholder && !it.outcome.cause.nothing_ran();
        let mut from = None;
        loop {
            // The first node of a large job ends first, so its record may be pages behind those of the others.
            let page = self.history.attempts_before(job, task, from).await?;
            match (page.entries.into_iter().rev().filter(has_run).max_by_key(|it| it.details.attempt), page.incomplete)
            {
                (None, Some(incomplete)) => return Err(incomplete.reason),
                (None, None) if page.next.is_some() => from = page.next,
                (latest, _) => return Ok(latest),
            }
        }
    }
}

/// What its runner would have said of it.
pub fn as_found(record: &AttemptRecord) -> (NodeId, FoundAttempt) {
    let AttemptRecord { runner, claim, outcome, details, .. } = record;
    let ending = Some((details.ended, outcome.clone()));
    (*runner, FoundAttempt { claim: *claim, attempt: details.attempt, started: details.started, ending })
}
