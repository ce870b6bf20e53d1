//! `peerq wait`

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Args;
use peerq_api::{JobView, Reply};
use peerq_placement::model::JobState;

use crate::{
    console::remark,
    home::{Daemon, unexpected},
    ids::{JobRef, parse_job_ref},
    progress::{can_redraw, redraw},
    render,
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
        for &id in &self.ids[1..] {
            daemon.persist(|| daemon.ask(&id.request(false)))?;
        }
        let mut status = ExitCode::SUCCESS;
        for id in self.ids {
            if can_redraw() {
                show_progress(&daemon, id);
            }
            let job = until_final(&daemon, id)?;
            if job.state != JobState::Completed {
                remark(format_args!("job {id} ended as {}: {}", job.state, job.reason.unwrap_or_default()));
                status = ExitCode::FAILURE;
            }
        }
        Ok(status)
    }
}

/// Returns when the array has ended or the node has gone, and at once for any other job.
fn show_progress(daemon: &Daemon, id: JobRef) {
    let array = || if let Ok(Reply::Job(job)) = daemon.ask(&id.request(false)) { job.array } else { None };
    let Some(first) = array() else { return };
    let Ok(ending) = daemon.send(&id.request(true)) else { return };
    let began = Instant::now();
    while !ending.has_reply(REDRAW)
        && let Some(array) = array()
    {
        redraw(&render::progress(&array, began.elapsed(), render::ended_tasks(&first)));
    }
    redraw("");
}

pub fn until_final(daemon: &Daemon, id: JobRef) -> Result<JobView> {
    let Reply::Job(job) = daemon.persist(|| daemon.send(&id.request(true))?.receive())? else { return unexpected() };
    Ok(*job)
}
