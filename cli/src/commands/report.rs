//! `peerq report`

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use peerq_api::{Reply, Request, history::ReportView};
use peerq_placement::policy::listed;
use peerq_sizing::SCALES;

use crate::{
    console::{Format, remark},
    home::{Daemon, unexpected},
    ids::{JobRef, parse_job_ref},
    render,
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
    /// Advise for a run with this many times the steady work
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
    let Reply::ReportData(report_data) = Daemon::find()?.ask_everyone(&Request::Report { job, task })? else {
        return unexpected();
    };
    if !report_data.subject.missing_nodes.is_empty() {
        let nodes = listed(&report_data.subject.missing_nodes);
        remark(format_args!("warning: the samples of job {job} on {nodes} are missing, as no answer came from there"));
    }
    Ok(report_data.report(scale))
}

pub fn parse_scale(text: &str) -> Result<f64, String> {
    let scale = text.trim().trim_end_matches(['x', 'X']).parse().ok().filter(|scale| SCALES.contains(scale));
    scale.ok_or(format!("give how many times as much work there is, from {} to {}", SCALES.start(), SCALES.end()))
}
