//! The rows that `sacct` prints for a job's steps.

use itertools::Itertools;
use peerq_api::units::fold_hosts;
use peerq_model::{CLUSTER_NAME, StepRecord};

use super::{
    format::{date, long_time, size},
    job_fields,
};
use crate::compat::common::JobRow;

/// A step on all of its nodes.
pub struct Step<'a> {
    row: &'a JobRow,
    number: u32,
    name: &'a str,
    /// Each with the name of its node.
    parts: Vec<&'a (String, StepRecord)>,
}

impl<'a> Step<'a> {
    /// The steps that these parts make up, in order.
    pub fn all(row: &'a JobRow, parts: &'a [(String, StepRecord)]) -> Vec<Self> {
        let sorted: Vec<_> = parts.iter().sorted_by_key(|(node, part)| (part.number, node)).collect();
        let step = |parts: &[&'a (String, StepRecord)]| {
            let (_, first) = parts[0];
            Self { row, number: first.number, name: &first.name, parts: parts.into() }
        };
        sorted.chunk_by(|one, next| one.1.number == next.1.number).map(step).collect()
    }

    /// As in Slurm, a field that only a job has is empty.
    pub fn field(&self, title: &str) -> String {
        let started_ms = self.each(|part| part.started.0).min();
        let ended_ms = self.each(|part| part.ended.0).max();
        let elapsed_s = ended_ms.zip(started_ms).map_or(0, |(end, start)| end.saturating_sub(start) / 1000);
        let cpus = self.sum(|part| part.cpus.into());
        match title {
            "JobID" => format!("{}.{}", job_fields::id(self.row), self.number),
            "JobIDRaw" => format!("{}.{}", job_fields::raw_id(self.row), self.number),
            "JobName" => self.name.into(),
            "Account" => self.row.job.account.clone().unwrap_or_default(),
            "Cluster" => CLUSTER_NAME.into(),
            "State" => {
                self.exit_code().map_or("CANCELLED", |code| if code == 0 { "COMPLETED" } else { "FAILED" }).into()
            }
            "ExitCode" => format!("{}:0", self.exit_code().unwrap_or(0)),
            "AllocCPUS" | "NCPUS" | "ReqCPUS" => cpus.to_string(),
            "NNodes" => self.parts.len().to_string(),
            "NTasks" => self.sum(|part| part.ranks.into()).to_string(),
            "NodeList" => fold_hosts(&self.parts.iter().map(|(node, _)| node).collect::<Vec<_>>()),
            "AllocTRES" => {
                job_fields::tres_text(cpus, None, self.parts.len() as u64, self.sum(|part| part.gpus.into()))
            }
            "Submit" | "Start" => date(started_ms, ""),
            "End" => date(ended_ms, ""),
            "Elapsed" => long_time(elapsed_s),
            "ElapsedRaw" => elapsed_s.to_string(),
            "CPUTime" => long_time(elapsed_s.saturating_mul(cpus)),
            "CPUTimeRAW" => elapsed_s.saturating_mul(cpus).to_string(),
            "TotalCPU" => long_time(self.sum(|part| part.used.cpu_ms.unwrap_or(0)) / 1000),
            "MaxRSS" => self.each(|part| part.used.peak_mem_mib).flatten().max().map(size).unwrap_or_default(),
            _ => String::new(),
        }
    }

    /// The highest of its ranks', or `None` if it was cut short on some node.
    fn exit_code(&self) -> Option<i32> {
        self.each(|part| part.exit_code).try_fold(0, |highest: i32, code| Some(highest.max(code?)))
    }

    fn each<T>(&self, value: fn(&StepRecord) -> T) -> impl Iterator<Item = T> {
        self.parts.iter().map(move |(_, part)| value(part))
    }

    fn sum(&self, value: fn(&StepRecord) -> u64) -> u64 {
        self.each(value).fold(0, u64::saturating_add)
    }
}
