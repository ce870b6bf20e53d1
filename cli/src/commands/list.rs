//! The commands that only read: `show`, `gpus`, `status`, and `peerq` alone.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use peerq_api::{AttemptView, ClientError, JobView, StatusView, request};
use peerq_model::JobState;
use serde::Serialize;

use crate::{
    client::{Daemon, is_own},
    output::{Format, Gaps, print_bytes, remark, render, say, success_if},
    spec::{JobRef, parse_job_ref},
};

const SHOWN_JOBS: usize = 10;
const HELP: &str = "`peerq --help` lists every command.";
const NO_NODE: &str = "\
No node is running here. Next:
  peerq run -- echo hello    try Peerq, on a private one-node cluster
  peerq up                   create a cluster on this machine, or start its node again
  peerq up --join TICKET     join one, with a ticket from `peerq invite`";

#[derive(Args)]
pub struct Show {
    /// A job, or one task of an array as ID_INDEX
    #[arg(value_parser = parse_job_ref)]
    id: JobRef,
    /// Print the job's script, and nothing else. Only its owner and admins may
    #[arg(long, conflicts_with = "json")]
    script: bool,
    #[command(flatten)]
    format: Format,
}

/// The JSON of `show`: that of `jobs`, and more.
#[derive(Serialize)]
struct Shown<'a> {
    #[serde(flatten)]
    job: &'a JobView,
    #[serde(skip_serializing_if = "Option::is_none")]
    command: Option<&'a [String]>,
    has_script: bool,
    attempts: &'a [AttemptView],
    has_earlier_attempts: bool,
    incomplete: Option<&'a str>,
}

impl Show {
    pub fn run(self) -> Result<ExitCode> {
        let (daemon, JobRef(job, task)) = (Daemon::find()?, self.id);
        if self.script {
            print_bytes(&daemon.call(&request::GetScript { job })?)?;
            return Ok(ExitCode::SUCCESS);
        }
        let details = daemon.call(&request::ShowDetails { job, task, with_command: true, with_attempts: true })?;
        let shown = Shown {
            job: &details.job,
            command: details.command.as_deref(),
            has_script: details.has_script,
            attempts: &details.attempts,
            has_earlier_attempts: details.has_earlier_attempts,
            incomplete: details.incomplete.as_ref().map(|reason| &*reason.cause),
        };
        self.format.print(&shown, |_| render::job(&details))?;
        let mut gaps = Gaps::default();
        gaps.add_reason(details.incomplete);
        gaps.warn();
        // Scripts poll this for the state of a job that has not ended, which is known even in an outage.
        Ok(success_if(gaps.is_empty() || !details.job.state.is_final()))
    }
}

pub fn status(check: bool, format: Format) -> Result<ExitCode> {
    let status = Daemon::find()?.call(&request::GetStatus)?;
    format.print(&status, render::status)?;
    Ok(success_if(!check || status.problems.is_empty()))
}

pub fn gpus(format: Format) -> Result<ExitCode> {
    let gpus = Daemon::find()?.gpus()?;
    if gpus.is_empty() && !format.json {
        remark("no node has a GPU; on one that should, `peerq doctor` says why");
        return Ok(ExitCode::SUCCESS);
    }
    format.print(&gpus[..], render::gpus)
}

/// How things stand, and what to do next.
pub fn overview() -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    let status = match daemon.call(&request::GetStatus) {
        Err(ClientError::NoNode | ClientError::NotRunning(_)) => {
            say(format_args!("{NO_NODE}\n{HELP}"))?;
            return Ok(ExitCode::SUCCESS);
        }
        status => status?,
    };
    let own: Vec<JobView> = daemon.unfinished_jobs()?.into_iter().filter(is_own).collect();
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
