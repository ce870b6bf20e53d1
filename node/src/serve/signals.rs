//! A user's signal to running jobs. It goes straight to the runners, and leaves no record.

use std::collections::BTreeMap;

use futures::future::join_all;
use peerq_api::JobResult;
use peerq_gossip::NodeId;
use peerq_placement::{
    model::{JobKey, JobNumber, Reach, Summary, limits},
    policy::listed,
};
use peerq_supervisor::protocol::MAX_RUNS;

use super::{Answer, Client};
use crate::calls::{self, Call};

type Target = (JobKey, Option<u32>);

/// Whether each runner that answered had something of each target to signal.
type Deliveries = BTreeMap<(NodeId, Target), bool>;

impl Client {
    /// A runner signals all of its jobs in one step, so that one which starts in the place of another is spared.
    pub(super) async fn signal(&mut self, targets: Vec<(JobNumber, Option<u32>)>, signal: i32, reach: Reach) -> Answer {
        if !limits::SIGNALS.contains(&signal) {
            return Err("a signal has a number from 1 to 64".into());
        }
        let jobs = self.find_unfinished(targets.iter().map(|(number, _)| *number).collect(), "signal it").await?;
        let mut by_runner: BTreeMap<NodeId, Vec<Target>> = BTreeMap::new();
        for (job, (_, task)) in jobs.iter().zip(&targets) {
            let Ok(job) = job else { continue };
            job.nodes.iter().for_each(|&runner| by_runner.entry(runner).or_default().push((job.key, *task)));
        }
        let (node, reach) = (&self.node, reach);
        let deliver = |(runner, targets): (NodeId, Vec<Target>)| async move {
            let mut deliveries = Deliveries::new();
            for page in targets.chunks(MAX_RUNS) {
                let call = Call::Signal { targets: page.into(), signal, reach };
                let Ok((arrived, _)) = calls::call::<Vec<bool>>(node, runner, &call).await else { break };
                deliveries.extend(page.iter().map(|&target| (runner, target)).zip(arrived));
            }
            deliveries
        };
        let deliveries: Deliveries = join_all(by_runner.into_iter().map(deliver)).await.into_iter().flatten().collect();
        let results = jobs.into_iter().zip(targets).map(|(job, (_, task))| match job {
            Ok(job) => {
                self.check_delivery(&job, task, &deliveries).map_or_else(JobResult::Refused, |()| JobResult::Done)
            }
            Err(result) => result,
        });
        self.send_results(&results.collect::<Vec<_>>()).await
    }

    fn check_delivery(&self, job: &Summary, task: Option<u32>, deliveries: &Deliveries) -> Answer<()> {
        let (number, answer) = (job.info.number, |runner| deliveries.get(&(runner, (job.key, task))));
        // A node that ran an earlier attempt or task has nothing to miss.
        let is_needed = |runner| job.class().is_gang() || job.live.iter().any(|live| live.runner == runner);
        let silent = job.nodes.iter().filter(|&&runner| answer(runner).is_none() && is_needed(runner));
        let silent = listed(silent.map(|&runner| self.node.name_of(runner)));
        let has_arrived = job.nodes.iter().any(|&runner| answer(runner) == Some(&true));
        match task {
            Some(_) if has_arrived && !job.class().is_gang() => Ok(()),
            _ if !silent.is_empty() => {
                Err(format!("the signal did not reach job {number} on {silent}\ntry: `peerq nodes`"))
            }
            _ if has_arrived => Ok(()),
            Some(task) => Err(format!("task {task} of job {number} is not running\ntry: `peerq show {number}`")),
            None => Err(format!("job {number} is not running\ntry: `peerq why {number}`")),
        }
    }
}
