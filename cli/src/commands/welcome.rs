//! `peerq` with no verb: how things stand, and what to do next.

use std::process::ExitCode;

use anyhow::Result;
use peerq_api::{ClientError, JobView, Reply, Request, StatusView};
use peerq_placement::model::JobState;

use crate::{
    console::say,
    home::{Daemon, unexpected},
    render,
    survey::is_own,
};

const SHOWN_JOBS: usize = 10;
const HELP: &str = "`peerq --help` lists every command.";
const NO_NODE: &str = "\
No node is running here. Next:
  peerq run -- echo hello    try Peerq, on a private one-node cluster
  peerq up                   found a cluster on this machine, or start its node again
  peerq up --join TICKET     join one, with a ticket from `peerq invite`";

pub fn run() -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    let status = match daemon.ask(&Request::Status) {
        Ok(Reply::Status(status)) => status,
        Ok(_) => return unexpected(),
        Err(ClientError::NoNode | ClientError::NotRunning(_)) => {
            say(format_args!("{NO_NODE}\n{HELP}"))?;
            return Ok(ExitCode::SUCCESS);
        }
        Err(error) => return Err(error.into()),
    };
    let own: Vec<JobView> = daemon.jobs(false)?.into_iter().filter(is_own).collect();
    say(render::overview(&status))?;
    let hidden = own.len().saturating_sub(SHOWN_JOBS);
    if !own.is_empty() {
        let more = if hidden > 0 { format!("and {hidden} older jobs of yours\n") } else { String::new() };
        say(render::jobs(&own[hidden..]) + &more)?;
    }
    say(format_args!("Next: {}\n{HELP}", next_step(&status, &own)))?;
    Ok(ExitCode::SUCCESS)
}

fn next_step(status: &StatusView, own: &[JobView]) -> String {
    match own.last() {
        _ if !status.problems.is_empty() => "`peerq status` says what is wrong, and what to do.".into(),
        Some(job) if job.state == JobState::Running => format!("`peerq logs -f {}` follows its output.", job.id),
        Some(job) => format!("`peerq why {}` says what it waits for.", job.id),
        None if status.nodes.iter().any(|node| node.free_gpus > 0) => {
            "`peerq run --gpus 1 -- bash` gives you a GPU, and `peerq submit SCRIPT` queues a job.".into()
        }
        None => "`peerq submit SCRIPT` queues a job.".into(),
    }
}
