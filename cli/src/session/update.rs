//! Changes what a job asks for, with the options that submit one.

use anyhow::Result;
use peerq_api::{JobResult, request};

use super::prepare::{look_up_names, print_warnings};
use crate::{
    client::Daemon,
    spec::{JobSpec, Selection},
};

/// `change` is given the spec of the job, and then that of each group of its tasks that asks for something else.
pub fn update(
    daemon: &Daemon,
    Selection(job, tasks): Selection,
    change: impl Fn(JobSpec) -> Result<JobSpec>,
) -> Result<JobResult> {
    let mut requests = daemon.call_cluster(&request::GetUpdate { job, tasks })?;
    for (index, group) in requests.iter_mut().enumerate() {
        let mut spec = change(JobSpec::again(group.request.clone()))?;
        spec.diagnostics.require_no_refusal()?;
        look_up_names(&mut spec)?;
        spec.place_again(&group.request)?;
        if index == 0 {
            print_warnings(&spec.diagnostics);
        }
        group.request = spec.request;
    }
    Ok(daemon.call_cluster(&request::UpdateJob { job, requests })?)
}
