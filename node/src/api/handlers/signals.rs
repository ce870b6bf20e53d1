//! Signals to running jobs.

use std::collections::BTreeMap;

use futures::future::join_all;
use nix::sys::signal::Signal;
use peerq_api::{JobResult, request::SignalJobs};
use peerq_gossip::NodeId;
use peerq_model::{Error, JobKey, Result, Summary, limits, text::listed};
use peerq_placement::policy::Action;
use peerq_supervisor::protocol::MAX_RUNS;

use super::{
    audit::JobActions,
    client::Client,
    lookup::{Lookup, PAGE_ITEMS},
};
use crate::{cluster::calls, core::Core};

type Target = (JobKey, Option<u32>);
/// Whether each runner that answered had something of each target to signal.
type Deliveries = BTreeMap<(NodeId, Target), bool>;

/// A signal goes straight to the runners, and changes nothing in the job.
/// A runner signals all of its jobs in one step, so that one which starts in the place of another is spared.
pub async fn signal(lookup: Lookup<'_>, request: SignalJobs, client: &mut Client<SignalJobs>) -> Result<()> {
    let SignalJobs { targets, signal, reach } = request;
    if !limits::SIGNALS.contains(&signal) {
        return Err(Error::invalid("a signal's number must be from 1 to 64"));
    }
    let numbers = targets.iter().map(|(number, _)| *number).collect();
    let jobs = lookup.unfinished_jobs(numbers, Action::Signal, client).await?;
    let mut by_runner: BTreeMap<NodeId, Vec<Target>> = BTreeMap::new();
    for (job, (_, task)) in jobs.iter().zip(&targets) {
        let Ok(job) = job else { continue };
        job.nodes.iter().for_each(|&runner| by_runner.entry(runner).or_default().push((job.key, *task)));
    }
    let deliver = async |(runner, targets): (NodeId, Vec<Target>)| {
        let mut deliveries = Deliveries::new();
        for page in targets.chunks(MAX_RUNS) {
            let call = calls::SignalJobs { targets: page.into(), signal, reach };
            let Ok(arrived) = lookup.rpc.call(runner, call).await else { break };
            deliveries.extend(page.iter().map(|&target| (runner, target)).zip(arrived));
        }
        deliveries
    };
    let deliveries: Deliveries = join_all(by_runner.into_iter().map(deliver)).await.into_iter().flatten().collect();
    let (mut audited, name) =
        (JobActions::default(), Signal::try_from(signal).map_or(signal.to_string(), |it| it.to_string()));
    for (job, &(_, task)) in jobs.iter().zip(&targets) {
        let Some(job) = job.as_ref().ok().filter(|job| job.info.user != lookup.actor.user) else { continue };
        // A node that did not answer may have had it all the same.
        if job.nodes.iter().any(|&runner| deliveries.get(&(runner, (job.key, task))) != Some(&false)) {
            audited.add("signal", &job.info, Some(task.map_or(name.clone(), |task| format!("{name} to task {task}"))));
        }
    }
    audited.write(lookup.core, lookup.actor).await;
    let results = jobs.into_iter().zip(targets).map(|(job, (_, task))| match job {
        Ok(job) => {
            check_delivery(lookup.core, &job, task, &deliveries).err().map_or(JobResult::Done, JobResult::Refused)
        }
        Err(result) => result,
    });
    for page in results.collect::<Vec<_>>().chunks(PAGE_ITEMS) {
        client.send(page.into()).await?;
    }
    Ok(())
}

fn check_delivery(core: &Core, job: &Summary, task: Option<u32>, deliveries: &Deliveries) -> Result<()> {
    let (number, answer) = (job.info.number, |runner| deliveries.get(&(runner, (job.key, task))));
    // A node that ran an earlier attempt or task has nothing to miss.
    let is_needed = |runner| job.class().is_gang() || job.live.iter().any(|live| live.runner == runner);
    let silent = job.nodes.iter().filter(|&&runner| answer(runner).is_none() && is_needed(runner));
    let silent = listed(silent.map(|&runner| core.name_of(runner)));
    let has_arrived = job.nodes.iter().any(|&runner| answer(runner) == Some(&true));
    match task {
        Some(_) if has_arrived && !job.class().is_gang() => Ok(()),
        _ if !silent.is_empty() => {
            Err(Error::unavailable(format!("the signal did not reach job {number} on {silent}"))
                .remedy("`peerq nodes`"))
        }
        _ if has_arrived => Ok(()),
        Some(task) => Err(Error::invalid(format!("task {task} of job {number} is not running"))
            .remedy(format!("`peerq show {number}`"))),
        None => Err(Error::invalid(format!("job {number} is not running")).remedy(format!("`peerq why {number}`"))),
    }
}
