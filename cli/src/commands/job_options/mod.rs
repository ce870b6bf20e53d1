//! The options of `submit`, `run` and `rerun`, which override a script's directives, or what an earlier job asked for.

mod scheduling;

use std::{ffi::OsString, os::unix::ffi::OsStringExt, path::PathBuf, time::Duration};

use anyhow::{Result, bail};
use clap::{Args, ValueEnum, builder::RangedI64ValueParser};
use itertools::Itertools;
use peerq_api::units::{parse_array, parse_duration, parse_size_mib, parse_time_limit};
use peerq_model::{Array, Error, GpuNeeds, OnLost, Warning, limits};

use self::scheduling::Scheduling;
pub use self::scheduling::priority;
use super::report::Advice;
use crate::spec::{JobSpec, Per, Shape, parse_gpus, parse_warning};

#[derive(Args)]
pub struct JobOptions {
    /// The job's name [default: the script's or command's]
    #[arg(long, short = 'J', alias = "job-name", allow_hyphen_values = true)]
    name: Option<String>,
    /// Cores [default: one, or the GPUs' share of the node's]
    #[arg(long, short = 'c', value_name = "N", value_parser = cpu_count(), allow_negative_numbers = true)]
    cpus: Option<u32>,
    /// Memory, such as 512M or 32G [default: the cores' or GPUs' share of the node's]
    #[arg(long, value_name = "SIZE", value_parser = parse_size_mib, allow_hyphen_values = true)]
    mem: Option<u64>,
    /// Memory for each core, in place of --mem
    #[arg(long, value_name = "SIZE", value_parser = parse_size_mib, allow_hyphen_values = true, conflicts_with = "mem")]
    mem_per_cpu: Option<u64>,
    /// The node's memory for each GPU, in place of --mem
    #[arg(long, value_name = "SIZE", value_parser = parse_size_mib, allow_hyphen_values = true,
          conflicts_with_all = ["mem", "mem_per_cpu"])]
    mem_per_gpu: Option<u64>,
    /// GPUs, such as 2, a100:2, 'a100|h100:1' or 3g.20gb:1
    #[arg(long, short = 'G', value_name = "[TYPE:]N", value_parser = parse_gpus, allow_negative_numbers = true)]
    gpus: Option<GpuNeeds>,
    /// Take only GPUs with at least this much memory
    #[arg(long, value_name = "SIZE", value_parser = parse_size_mib, allow_hyphen_values = true)]
    gpu_mem: Option<u64>,
    /// Share a GPU with other jobs that also share, using at most this much of its memory
    #[arg(long, value_name = "SIZE", value_parser = parse_size_mib, allow_hyphen_values = true)]
    gpu_share: Option<u64>,
    /// Nodes, each with the cores, memory and GPUs above. The script runs on the first; see `peerq step`
    #[arg(long, short = 'N', value_name = "N", allow_negative_numbers = true,
          value_parser = clap::value_parser!(u32).range(1..=i64::from(limits::GANG_NODES)))]
    nodes: Option<u32>,
    /// Let the job's nodes have different types of GPU
    #[arg(long)]
    mixed_gpus: bool,
    /// Share its nodes with no other job
    #[arg(long)]
    exclusive: bool,
    /// Reserve local scratch, exported as TMPDIR and removed afterwards
    #[arg(long, value_name = "SIZE", value_parser = parse_size_mib, allow_hyphen_values = true)]
    tmp: Option<u64>,
    /// Time limit, such as 90s, 10m, 2h or 1-12:00:00 [default: none]
    #[arg(long, short = 't', value_parser = parse_time_limit, allow_hyphen_values = true)]
    time: Option<Duration>,
    /// Output file; %j is the id, %a the array index, %x the name [default for submit: slurm-%j.out]
    #[arg(long, short = 'o', value_name = "PATH")]
    output: Option<OsString>,
    /// A file for stderr alone, named as for --output [default: with the output]
    #[arg(long, short = 'e', value_name = "PATH")]
    error: Option<OsString>,
    /// A file for stdin, named as for --output
    #[arg(long, value_name = "PATH")]
    input: Option<OsString>,
    /// Append to the output and error files, instead of emptying them
    #[arg(long)]
    append: bool,
    /// Send this file or folder with the job, except what .gitignore lists; `peerq fetch` brings the results back
    #[arg(long, value_name = "PATH")]
    send: Vec<PathBuf>,
    /// A note that `peerq show` prints
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    comment: Option<String>,
    /// Do not run on these nodes
    #[arg(long, value_name = "NODE[,NODE]", value_delimiter = ',')]
    not_on: Vec<String>,
    /// Run only on these nodes
    #[arg(long, value_name = "NODE[,NODE]", value_delimiter = ',')]
    on: Vec<String>,
    /// Run once for each index, at most N at a time: 1-100, 1-100%8, 0-90:10 or 1,5,9
    #[arg(long, short = 'a', value_name = "RANGE[%N]", value_parser = parse_array, allow_hyphen_values = true)]
    array: Option<Array>,
    /// How long the job's node may be unreachable before the job counts as lost [default: 30s to 5m, by its time limit]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
    lease: Option<Duration>,
    /// What happens when the job's node cannot be reached [default: retry]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    on_lost: Option<LostMode>,
    /// Never freeze the job, and never run it again
    #[arg(long)]
    no_requeue: bool,
    /// Send a signal before the time limit or a preemption, such as USR1@120 (seconds); all:USR1@120 for every process
    #[arg(long, value_name = "SIGNAL[@TIME]", value_parser = parse_warning)]
    signal: Option<Warning>,
    /// When its time is up, queue it again under the same id
    #[arg(long)]
    requeue: bool,
    /// Run a task that exits with an error or dies of a signal again, up to N times [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true,
          value_parser = clap::value_parser!(u32).range(0..=i64::from(limits::RETRIES)))]
    retries: Option<u32>,
    #[command(flatten)]
    advice: Advice,
    #[command(flatten)]
    scheduling: Scheduling,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LostMode {
    /// Freeze it there, then run it elsewhere
    Retry,
    /// Let it run, and wait for its node
    Wait,
    /// Let it run, and start it elsewhere too
    Race,
}

impl From<LostMode> for OnLost {
    fn from(mode: LostMode) -> Self {
        match mode {
            LostMode::Retry => Self::Retry,
            LostMode::Wait => Self::Wait,
            LostMode::Race => Self::Race,
        }
    }
}

impl JobOptions {
    /// Changes only what was given.
    pub fn apply(self, mut spec: JobSpec) -> Result<JobSpec> {
        self.advice.apply(&mut spec)?;
        self.resize(&mut spec.shape)?;
        let class = spec.class();
        let names = |names: Vec<String>| {
            (!names.is_empty()).then(|| names.iter().map(|name| name.trim().to_string()).sorted().dedup().collect())
        };
        let (on, not_on): (Option<Vec<String>>, _) = (names(self.on), names(self.not_on));
        // An option wins over what an earlier job or a directive said of the same node.
        let without = |kept: &[String], others: &Option<Vec<String>>| {
            let is_named = |name: &&String| others.iter().flatten().any(|other| other.eq_ignore_ascii_case(name));
            Vec::from_iter(kept.iter().filter(|name| !is_named(name)).cloned())
        };
        let (earlier_on, earlier_not_on) = (without(&class.needs.on, &not_on), without(&class.needs.not_on, &on));
        (class.needs.on, class.needs.not_on) = (on.unwrap_or(earlier_on), not_on.unwrap_or(earlier_not_on));
        class.needs.tmp_mib = self.tmp.unwrap_or(class.needs.tmp_mib);
        class.needs.exclusive |= self.exclusive;
        class.mixes_gpus |= self.mixed_gpus;
        class.time_limit = self.time.or(class.time_limit.take());

        let (request, path) = (&mut spec.request, |path: OsString| path.into_vec().into());
        spec.name = self.name.or(spec.name.take());
        request.output = self.output.map(path).or(request.output.take());
        request.error = self.error.map(path).or(request.error.take());
        request.input = self.input.map(path).or(request.input.take());
        request.comment = self.comment.or(request.comment.take());
        request.array = self.array.or(request.array.take());
        request.warning = self.signal.or(request.warning.take());
        request.append_output |= self.append;
        request.append_error |= self.append;
        request.lease = self.lease.or(request.lease);
        request.on_lost = self.on_lost.map(Into::into).or(request.on_lost);
        // An option replaces what was said earlier and would contradict it.
        let may_run_again = self.requeue || self.retries.is_some_and(|retries| retries > 0);
        request.no_requeue = self.no_requeue || (request.no_requeue && !may_run_again);
        request.requeue = self.requeue || (request.requeue && !self.no_requeue);
        request.retries = self.retries.unwrap_or(if self.no_requeue { 0 } else { request.retries });
        spec.send_paths = self.send;
        self.scheduling.apply(&mut spec);
        Ok(spec)
    }

    fn resize(&self, shape: &mut Shape) -> Result<()> {
        if let Some(nodes) = self.nodes {
            shape.set_nodes(nodes);
            shape.chunks.take_if(|_| !shape.cpus.contains_key(&Per::Chunk));
        }
        if let Some(cpus) = self.cpus {
            (shape.cpus, shape.ranks_share_cores) = ([(Per::Node, cpus.into())].into(), true);
        }
        for (per, mib) in [(Per::Node, self.mem), (Per::Cpu, self.mem_per_cpu), (Per::Gpu, self.mem_per_gpu)] {
            mib.into_iter().for_each(|mib| shape.set_memory(per, mib));
        }
        if let Some(gpus) = &self.gpus {
            (shape.gpus, shape.gpu_needs.kinds) = ([(Per::Node, gpus.count.into())].into(), gpus.kinds.clone());
        }
        if self.gpu_mem.or(self.gpu_share).is_none() {
            return Ok(());
        } else if self.gpus.as_ref().is_some_and(|gpus| gpus.count == 0) {
            bail!(Error::invalid("--gpu-mem and --gpu-share need a GPU").remedy("without `--gpus 0`"));
        } else if shape.gpus.values().all(|count| *count == 0) {
            shape.gpus = [(Per::Node, 1)].into();
        }
        let needs = &mut shape.gpu_needs;
        needs.min_mem_mib = self.gpu_mem.unwrap_or(needs.min_mem_mib);
        needs.share_mib = self.gpu_share.or(needs.share_mib);
        Ok(())
    }
}

pub fn cpu_count() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(limits::CPUS))
}
