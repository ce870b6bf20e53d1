//! The commands that only read: `jobs`, `show`, `gpus`, `status`, and `peerq` alone.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use peerq_api::{ClientError, JobView, StatusView, request};
use peerq_model::JobState;

use crate::{
    client::{Daemon, is_own},
    output::{Format, remark, render, say, success_if},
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
pub struct Jobs {
    /// Include the finished jobs
    #[arg(long, short)]
    all: bool,
    /// List only this user's jobs
    #[arg(long, short, value_name = "NAME")]
    user: Option<String>,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub struct Show {
    /// A job, or one task of an array as ID_INDEX
    #[arg(value_parser = parse_job_ref)]
    id: JobRef,
    #[command(flatten)]
    format: Format,
}

impl Jobs {
    pub fn run(self) -> Result<ExitCode> {
        let daemon = Daemon::find()?;
        let (mut table, mut is_empty) = (render::jobs(&[]), true);
        let for_json = daemon.map_jobs(self.all, |mut page| {
            page.retain(|job| self.user.as_ref().is_none_or(|user| *user == job.user));
            is_empty &= page.is_empty();
            if !self.format.json {
                render::add_jobs(&mut table, &std::mem::take(&mut page));
            }
            Ok(page)
        })?;
        if self.all {
            daemon.warn_of_pruned(Default::default(), "jobs that ended")?;
        }
        if is_empty && !self.format.json {
            let none_live = "no job is queued or running; --all adds finished ones";
            remark(if self.all { "there are no jobs" } else { none_live });
            return Ok(ExitCode::SUCCESS);
        }
        self.format.print(&for_json[..], |_| &table)
    }
}

impl Show {
    pub fn run(self) -> Result<ExitCode> {
        self.format.print(&Daemon::find()?.show(self.id)?, render::job)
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
