//! Changes what jobs ask for, with the options that submit one.

use std::env;

use anyhow::{Context, Result};
use itertools::Itertools;
use peerq_api::{JobResult, TaskRequest, request};
use peerq_model::limits;

use super::prepare::{choose_node_count, look_up_names, print_warnings};
use crate::{
    client::Daemon,
    spec::{JobSpec, Selection},
};

/// Returns each job's result, or why its update could not be worked out. `change` is given the spec of the job, and then
/// that of each group of its tasks that asks for something else.
pub fn update(
    daemon: &Daemon,
    ids: &[Selection],
    change: impl Fn(JobSpec) -> Result<JobSpec>,
) -> Result<Vec<Result<JobResult>>> {
    let (mut results, mut rest, mut has_warned) = (Vec::new(), ids, false);
    while !rest.is_empty() {
        // Two updates of one job go in turn, so that the second sees the first.
        let repeat = rest.iter().take(limits::UPDATED_JOBS).enumerate().duplicates_by(|(_, id)| id.0).next();
        let ids;
        (ids, rest) = rest.split_at(repeat.map_or(rest.len().min(limits::UPDATED_JOBS), |(at, _)| at));
        let (mut jobs, mut failures) = (Vec::new(), Vec::new());
        for (id, requests) in ids.iter().zip(daemon.requests_of(ids)?) {
            let changed = requests.map_err(Into::into).and_then(|it| changed(it, &change, &mut has_warned));
            failures.push(changed.map(|requests| jobs.push((id.0, requests))).err());
        }
        let mut sent = daemon.call_cluster(&request::UpdateJobs { jobs })?.into_iter();
        let mut next = || sent.next().context("the node gave no result for this job");
        results.extend(failures.into_iter().map(|failure| failure.map_or_else(&mut next, Err)));
    }
    Ok(results)
}

fn changed(
    mut requests: Vec<TaskRequest>,
    change: impl Fn(JobSpec) -> Result<JobSpec>,
    has_warned: &mut bool,
) -> Result<Vec<TaskRequest>> {
    for group in &mut requests {
        let mut spec = change(JobSpec::again(group.request.clone()))?;
        spec.diagnostics.require_no_refusal()?;
        look_up_names(&mut spec)?;
        spec.place_again(&group.request, |spec| choose_node_count(spec, spec.shape.node_counts()?))?;
        if let Some(dir) = spec.workdir.take() {
            spec.move_to(env::current_dir().context("the current folder is gone")?.join(dir));
        }
        if !std::mem::replace(has_warned, true) {
            print_warnings(&spec.diagnostics);
        }
        group.request = spec.request;
    }
    Ok(requests)
}
