//! Makes a new job of one that has ended. The node has its command, so only the options pass through here.

use std::{env, os::unix::ffi::OsStringExt};

use anyhow::{Context, Result};
use peerq_api::{RerunTasks, request};
use peerq_model::JobNumber;

use super::{SubmittedJob, choose_folder, inherited, print_warnings, submit::send_request, upload};
use crate::{
    client::Daemon,
    spec::{JobSpec, new_token},
};

/// `change` is given the spec of the earlier job.
pub fn rerun(
    daemon: &Daemon,
    job: JobNumber,
    tasks: RerunTasks,
    change: impl FnOnce(JobSpec) -> Result<JobSpec>,
) -> Result<SubmittedJob> {
    let earlier = *daemon.call_cluster(&request::GetRerun { job, tasks })?;
    let mut spec = change(JobSpec::again(earlier.clone()))?;
    spec.place_again(&earlier, |spec| Ok(*spec.shape.node_counts()?.start()))?;
    print_warnings(&spec.diagnostics);
    // The present environment is the last resort, and goes whole, whatever the job first took of it.
    let inherited = inherited(&JobSpec::of(spec.request.dialect)).into();
    let JobSpec { mut request, send_paths, mail, .. } = spec;
    request.check()?;
    let mut bundle = None;
    if !send_paths.is_empty() {
        let here = env::current_dir().context("the current folder is gone")?;
        bundle = Some(upload(daemon, &here, &send_paths)?);
        request.workdir = choose_folder().into_os_string().into_vec().into();
        (request.has_bundle, request.submit_dir) = (true, None);
    }
    let request = request.into();
    send_request(daemon.clone(), &request::Rerun { job, token: new_token(), request, inherited, bundle, mail })
}
