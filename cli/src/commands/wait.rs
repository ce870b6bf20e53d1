//! `peerq wait`

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use peerq_api::request;
use peerq_model::JobState;

use crate::{
    client::Daemon,
    output::{ArrayBar, remark, shows_progress},
    spec::{JobRef, parse_job_ref},
};

const REDRAW: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Wait {
    /// A job, or one task of an array as ID_INDEX
    #[arg(required = true, value_name = "ID", value_parser = parse_job_ref)]
    ids: Vec<JobRef>,
}

impl Wait {
    pub fn run(self) -> Result<ExitCode> {
        let daemon = Daemon::find()?;
        // A mistyped id should not come to light only after the jobs before it have ended.
        for &JobRef(job, task) in &self.ids[1..] {
            daemon.retry(|| daemon.call(&request::Show { job, task }))?;
        }
        let mut status = ExitCode::SUCCESS;
        for id in self.ids {
            if shows_progress() {
                show_progress(&daemon, id);
            }
            let job = daemon.wait(id)?;
            if job.state != JobState::Completed {
                remark(format_args!("job {id} ended as {}: {}", job.state, job.reason.unwrap_or_default()));
                status = ExitCode::FAILURE;
            }
        }
        Ok(status)
    }
}

/// Returns when the array has ended or the node has gone, and at once for any other job.
fn show_progress(daemon: &Daemon, id @ JobRef(job, task): JobRef) {
    let array = || daemon.show(id).ok()?.array;
    let Some(bar) = array().map(|first| ArrayBar::new(&first)) else { return };
    let Ok(ending) = daemon.send(&request::Wait { job, task, cancels_on_disconnect: false }) else { return };
    while !ending.has_reply(REDRAW)
        && let Some(array) = array()
    {
        bar.update(&array);
    }
}
