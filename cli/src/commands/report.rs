//! `peerq report`, and `--like`, which takes a job's size from the report of an earlier one.

use std::{process::ExitCode, time::Duration};

use anyhow::{Result, bail};
use clap::Args;
use peerq_api::{history::ReportView, request};
use peerq_model::{Error, text::listed};
use peerq_sizing::SCALES;
use serde::Serialize;

use crate::{
    client::Daemon,
    output::{Format, Gaps, remark, render},
    spec::{JobRef, JobSpec, Per, parse_job_ref},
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

#[derive(Serialize)]
struct Reported<'a> {
    #[serde(flatten)]
    view: &'a ReportView,
    incomplete: Option<&'a str>,
}

impl Report {
    pub fn run(self) -> Result<ExitCode> {
        let (mut view, gaps) = fetch(self.id, self.scale)?;
        view.subject.take_if(|_| self.public);
        // The cause may name nodes.
        let incomplete = gaps.cause().map(|cause| if self.public { "some of its records are missing" } else { cause });
        let format = Format { json: self.format.json || self.public };
        format.print(&Reported { view: &view, incomplete }, |_| render::report(&view))?;
        Ok(gaps.report())
    }
}

fn fetch(JobRef(job, task): JobRef, scale: f64) -> Result<(ReportView, Gaps)> {
    let mut data = Daemon::find()?.call_cluster(&request::GetReport { job, task })?;
    if !data.subject.missing_nodes.is_empty() {
        let nodes = listed(&data.subject.missing_nodes);
        remark(format_args!(
            "warning: the full samples of job {job} on {nodes} are missing, so this uses the few in its record"
        ));
    }
    let gaps = Gaps::of(data.incomplete.take());
    Ok((data.report(scale), gaps))
}

fn parse_scale(text: &str) -> Result<f64, Error> {
    let scale = text.trim().trim_end_matches(['x', 'X']).parse().ok().filter(|scale| SCALES.contains(scale));
    let (min, max) = SCALES.into_inner();
    scale.ok_or_else(|| Error::invalid(format!("give how many times as much work there is, from {min} to {max}")))
}

#[derive(Args)]
pub struct Advice {
    /// Ask for the cores, memory, GPUs and time that `peerq report ID` advises; other options override them
    #[arg(long, value_name = "ID", value_parser = parse_job_ref)]
    like: Option<JobRef>,
    /// With --like: this job has this many times as much work as that one, not counting start-up
    #[arg(long, value_name = "FACTOR", requires = "like", value_parser = parse_scale, allow_negative_numbers = true)]
    scale: Option<f64>,
}

impl Advice {
    pub fn apply(&self, spec: &mut JobSpec) -> Result<()> {
        let Some(earlier) = self.like else { return Ok(()) };
        let (view, gaps) = fetch(earlier, self.scale.unwrap_or(1.0))?;
        gaps.warn();
        let (report, shape) = (&view.report, &mut spec.shape);
        if !report.has_advice() {
            let cause = format!("there is not enough data on job {earlier} for --like: {}", report.evidence);
            bail!(Error::invalid(cause).remedy("a run of 10 s or more, or --cpus, --mem and --time"));
        }
        if let Some(cpus) = report.suggest.cpus {
            (shape.cpus, shape.ranks_share_cores) = ([(Per::Node, cpus.into())].into(), true);
        }
        report.suggest.mem_mib.into_iter().for_each(|mib| shape.set_memory(Per::Node, mib));
        shape.gpus = [(Per::Node, report.suggest.gpus.unwrap_or(0).into())].into();
        // The advice holds only for the kind of hardware that was measured.
        if let Some(kinds) = view.subject.as_ref().and_then(|subject| subject.gpu_type.as_ref()) {
            shape.gpu_needs.kinds = kinds.split('|').map(Into::into).collect();
        }
        shape.gpu_needs.share_mib = report.gpus.first().and_then(|gpu| gpu.usage.share_mib);
        if report.node_count > 1 {
            shape.set_nodes(report.node_count);
        }
        let limit = &mut spec.class().time_limit;
        *limit = report.suggest.time_limit_s.map(Duration::from_secs).or(*limit);
        remark(format_args!("like job {earlier} ({}): {}", view.state, view.options));
        Ok(())
    }
}
