//! `--like`, which takes a job's size from the report of an earlier one.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;

use crate::{
    console::remark,
    ids::{JobRef, parse_job_ref},
    spec::{JobSpec, Per},
    verbs::report,
};

#[derive(Args)]
pub struct Like {
    /// Ask for the cores, memory, GPUs and time that `peerq report ID` advises; other options override them
    #[arg(long, value_name = "ID", value_parser = parse_job_ref)]
    like: Option<JobRef>,
    /// With --like: this job has so many times the steady work of that one
    #[arg(long, value_name = "FACTOR", requires = "like", value_parser = report::parse_scale, allow_negative_numbers = true)]
    scale: Option<f64>,
}

impl Like {
    pub fn apply(&self, spec: &mut JobSpec) -> Result<()> {
        let Some(earlier) = self.like else { return Ok(()) };
        let view = report::fetch(earlier, self.scale.unwrap_or(1.0))?;
        let (report, shape) = (&view.report, &mut spec.shape);
        if !report.has_advice() {
            bail!(
                "there is not enough data on job {earlier} for --like: {}\ntry: a run of 10 s or more, or --cpus, --mem and --time",
                report.evidence
            );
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
