//! The commands that only read: `jobs`, `show`, `why`, `shares`, `nodes`, `gpus` and `status`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use peerq_api::request;
use peerq_model::JobNumber;

use crate::{
    client::Daemon,
    output::{Format, remark, render, success_if},
    spec::{JobRef, parse_id, parse_job_ref},
};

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
            let none_live = "no job is queued or running; --all adds finished ones";
            remark(if self.all { "there are no jobs" } else { none_live });
            return Ok(ExitCode::SUCCESS);
        }
        self.format.print(&for_json[..], |_| &list.table)
    }
}

impl Show {
    pub fn run(self) -> Result<ExitCode> {
        self.format.print(&Daemon::find()?.show(self.id)?, render::job)
    }
}

impl Why {
    pub fn run(self) -> Result<ExitCode> {
        self.format.print(&Daemon::find()?.call(&request::Why { job: self.id })?, render::why)
    }
}

impl Status {
    pub fn run(self) -> Result<ExitCode> {
        let status = Daemon::find()?.status()?;
        self.format.print(&status, render::status)?;
        Ok(success_if(!self.check || status.problems.is_empty()))
    }
}

pub fn shares(format: Format) -> Result<ExitCode> {
    format.print(&Daemon::find()?.shares()?[..], render::shares)
}

pub fn nodes(format: Format) -> Result<ExitCode> {
    format.print(&Daemon::find()?.nodes()?[..], render::nodes)
}

pub fn gpus(format: Format) -> Result<ExitCode> {
    let gpus = Daemon::find()?.gpus()?;
    if gpus.is_empty() && !format.json {
        remark("no node has a GPU; on one that should, `peerq doctor` says why");
        return Ok(ExitCode::SUCCESS);
    }
    format.print(&gpus[..], render::gpus)
}
