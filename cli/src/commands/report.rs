//! `peerq report`

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use peerq_api::{history::ReportView, request};
use peerq_model::{Error, text::listed};
use peerq_sizing::SCALES;

use crate::{
    client::Daemon,
    output::{Format, remark, render},
    spec::{JobRef, parse_job_ref},
};

#[derive(Args)]
#[command(after_help = "Examples:
  peerq report 11                              what it used, and what to ask for next time
  peerq report 11 --scale 100                  the same, for a run with 100 times the work
  peerq submit --like 11 --scale 100 train.sh  submit with that advice")]
pub struct Report {
    /// A job, or one task of an array as ID_INDEX
    #[arg(value_parser = parse_job_ref)]
    id: JobRef,
    /// Give advice for a run with this many times as much work, not counting start-up
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = parse_scale, allow_negative_numbers = true)]
    scale: f64,
    /// Print a record, in JSON, that names no user, node, job, partition, account or path
    #[arg(long)]
    public: bool,
    #[command(flatten)]
    format: Format,
}

impl Report {
    pub fn run(self) -> Result<ExitCode> {
        let mut view = fetch(self.id, self.scale)?;
        view.subject.take_if(|_| self.public);
        Format { json: self.format.json || self.public }.print(&view, render::report)
    }
}

pub fn fetch(JobRef(job, task): JobRef, scale: f64) -> Result<ReportView> {
    let data = Daemon::find()?.call_cluster(&request::GetReport { job, task })?;
    if !data.subject.missing_nodes.is_empty() {
        let nodes = listed(&data.subject.missing_nodes);
        remark(format_args!("warning: the samples of job {job} on {nodes} are missing, as no answer came from there"));
    }
    Ok(data.report(scale))
}

pub fn parse_scale(text: &str) -> Result<f64, Error> {
    let scale = text.trim().trim_end_matches(['x', 'X']).parse().ok().filter(|scale| SCALES.contains(scale));
    let (min, max) = SCALES.into_inner();
    scale.ok_or_else(|| Error::invalid(format!("give how many times as much work there is, from {min} to {max}")))
}
