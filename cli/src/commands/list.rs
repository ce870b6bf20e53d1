//! The commands that only look: `jobs`, `show`, `why`, `shares`, `nodes`, `gpus` and `status`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use peerq_api::{Reply, Request};
use peerq_placement::model::JobNumber;

use crate::{
    console::{Format, remark},
    home::{Daemon, unexpected},
    ids::{JobRef, parse_id, parse_job_ref},
    render,
};

#[derive(Args)]
pub struct Jobs {
    /// Add the finished jobs
    #[arg(long, short)]
    all: bool,
    /// Only this user's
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

#[derive(Args)]
pub struct Why {
    #[arg(value_parser = parse_id)]
    id: JobNumber,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
pub struct Status {
    /// Exit with status 1 if anything is degraded
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    format: Format,
}

impl Jobs {
    pub fn run(self) -> Result<ExitCode> {
        let daemon = Daemon::find()?;
        let mut list = render::JobList::new();
        let for_json = daemon.map_jobs(self.all, |mut page| {
            page.retain(|job| self.user.as_ref().is_none_or(|user| *user == job.user));
            if !self.format.json {
                page.drain(..).for_each(|job| list.add(&job));
            }
            Ok(page)
        })?;
        if self.all {
            daemon.warn_of_pruned(Default::default(), "jobs that ended")?;
        }
        if list.is_empty && !self.format.json {
            remark(if self.all {
                "there are no jobs"
            } else {
                "no job is queued or running; --all adds finished ones"
            });
            return Ok(ExitCode::SUCCESS);
        }
        self.format.print(&for_json[..], |_| list.text())
    }
}

impl Show {
    pub fn run(self) -> Result<ExitCode> {
        let Reply::Job(job) = Daemon::find()?.ask(&self.id.request(false))? else { return unexpected() };
        self.format.print(&*job, render::job)
    }
}

impl Why {
    pub fn run(self) -> Result<ExitCode> {
        let Reply::Why(why) = Daemon::find()?.ask(&Request::Why(self.id))? else { return unexpected() };
        self.format.print(&*why, render::why)
    }
}

impl Status {
    pub fn run(self) -> Result<ExitCode> {
        let Reply::Status(status) = Daemon::find()?.ask(&Request::Status)? else { return unexpected() };
        self.format.print(&*status, render::status)?;
        Ok(if self.check && !status.problems.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

pub fn shares(format: Format) -> Result<ExitCode> {
    let Reply::Shares(shares) = Daemon::find()?.ask(&Request::Shares)? else { return unexpected() };
    format.print(&shares[..], render::shares)
}

pub fn nodes(format: Format) -> Result<ExitCode> {
    let Reply::Nodes(nodes) = Daemon::find()?.ask(&Request::Nodes)? else { return unexpected() };
    format.print(&nodes[..], render::nodes)
}

pub fn gpus(format: Format) -> Result<ExitCode> {
    let Reply::Gpus(gpus) = Daemon::find()?.ask(&Request::Gpus)? else { return unexpected() };
    if gpus.is_empty() && !format.json {
        remark("no node has a GPU; on one that should, `peerq doctor` says why");
        return Ok(ExitCode::SUCCESS);
    }
    format.print(&gpus[..], render::gpus)
}
