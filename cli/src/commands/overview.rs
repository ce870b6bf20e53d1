//! `peerq` with no command: how things stand, and what to do next.

use std::process::ExitCode;

use anyhow::Result;
use peerq_api::{ClientError, JobView, StatusView, request};
use peerq_model::JobState;

use crate::{
    client::{Daemon, is_own},
    output::{render, say},
};

const SHOWN_JOBS: usize = 10;
const HELP: &str = "`peerq --help` lists every command.";
const NO_NODE: &str = "\
No node is running here. Next:
  peerq run -- echo hello    try Peerq, on a private one-node cluster
  peerq up                   create a cluster on this machine, or start its node again
  peerq up --join TICKET     join one, with a ticket from `peerq invite`";

pub fn run() -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    let status = match daemon.call(&request::GetStatus) {
        Err(ClientError::NoNode | ClientError::NotRunning(_)) => {
            say(format_args!("{NO_NODE}\n{HELP}"))?;
            return Ok(ExitCode::SUCCESS);
        }
        status => status?,
    };
    let own: Vec<JobView> = daemon.jobs(false)?.into_iter().filter(is_own).collect();
    say(render::overview(&status))?;
    let hidden = own.len().saturating_sub(SHOWN_JOBS);
    if !own.is_empty() {
        let more = if hidden > 0 { format!("and {hidden} older jobs of yours\n") } else { String::new() };
        say(format_args!("{}{more}", render::jobs(&own[hidden..])))?;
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
