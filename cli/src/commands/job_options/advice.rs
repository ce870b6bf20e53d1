//! `--like`, which takes a job's size from the report of an earlier one.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use peerq_model::Error;

use crate::commands::report;
use crate::{
    output::remark,
    spec::{JobRef, JobSpec, Per, parse_job_ref},
};

#[derive(Args)]
pub struct Advice {
    /// Ask for the cores, memory, GPUs and time that `peerq report ID` advises; other options override them
    #[arg(long, value_name = "ID", value_parser = parse_job_ref)]
    like: Option<JobRef>,
    /// With --like: this job has this many times as much work as that one, not counting start-up
    #[arg(long, value_name = "FACTOR", requires = "like", value_parser = report::parse_scale, allow_negative_numbers = true)]
    scale: Option<f64>,
}

impl Advice {
    pub fn apply(&self, spec: &mut JobSpec) -> Result<()> {
        let Some(earlier) = self.like else { return Ok(()) };
        let view = report::fetch(earlier, self.scale.unwrap_or(1.0))?;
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
