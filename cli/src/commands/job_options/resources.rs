//! The options that say what a job needs, and on which nodes.

use anyhow::{Result, bail};
use clap::{Args, builder::RangedI64ValueParser};
use itertools::Itertools;
use peerq_api::units::parse_size_mib;
use peerq_model::{Error, GpuNeeds, limits};

use crate::spec::{JobSpec, Per, Shape, parse_gpus};

#[derive(Args, Clone)]
pub struct Resources {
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
    /// Take whole nodes, with all their cores and GPUs
    #[arg(long)]
    exclusive: bool,
    /// Reserve local scratch, exported as TMPDIR and removed afterwards
    #[arg(long, value_name = "SIZE", value_parser = parse_size_mib, allow_hyphen_values = true)]
    tmp: Option<u64>,
    /// Do not run on these nodes
    #[arg(long, value_name = "NODE[,NODE]", value_delimiter = ',')]
    not_on: Vec<String>,
    /// Run only on these nodes
    #[arg(long, value_name = "NODE[,NODE]", value_delimiter = ',')]
    on: Vec<String>,
}

impl Resources {
    pub fn apply(self, spec: &mut JobSpec) -> Result<()> {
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
        Ok(())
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
