//! `qsub -l`, in Torque's spelling (`nodes=`) and PBS Pro's (`select=`).

use itertools::Itertools;
use peerq_model::{Dialect, Result, Threads, limits};

use crate::{
    compat::common::{
        count_within, cpu_count, gpu_count, invalid, mebibytes, parse_u64, put, rank_count, reject, seconds,
        split_list, split_unit, time_limit, unit_bytes, warn_if_tiny,
    },
    spec::{JobSpec, Per},
};

const GPU_TYPES: [&str; 5] = ["gpu_type", "gpu_model", "gputype", "gpuname", "accelerator_model"];
/// Jobs hold their GPUs alone whatever the mode, and the mode is the admin's to set.
const GPU_MODES: [&str; 5] = ["default", "shared", "exclusive_process", "exclusive_thread", "reseterr"];
const SCRATCH: [&str; 3] = ["file", "jobfs", "scratch_local"];
/// Limits that a job's own memory and time limits make needless.
const IGNORED: [&str; 5] = ["cput", "pcput", "nice", "min_walltime", "soft_walltime"];

#[derive(Default)]
pub struct Resources {
    chunks: Vec<Chunk>,
    /// Whether each chunk is a node of its own, as in Torque.
    are_nodes: bool,
    placement: Option<Placement>,
    has_job_cpus: bool,
    /// Whether `procs` or its like stated the size.
    has_procs: bool,
    /// Counts as memory where none is stated, since many sites ask for no other.
    virtual_mib: Option<(Per, u64)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Placement {
    Free,
    Pack,
    Scatter,
}

#[derive(Clone, Default)]
struct Chunk {
    count: u32,
    host: Option<String>,
    threads: Option<u32>,
    size: Size,
}

#[derive(Clone, Default, PartialEq)]
struct Size {
    cpus: Option<u64>,
    ranks: Option<u32>,
    gpus: Option<u64>,
    mem_mib: Option<u64>,
    gpu_kind: Option<String>,
    features: Vec<String>,
}

impl Size {
    /// The least that holds both.
    fn covering(self, other: &Self) -> Self {
        Self {
            cpus: self.cpus.max(other.cpus),
            ranks: self.ranks.max(other.ranks),
            mem_mib: self.mem_mib.max(other.mem_mib),
            features: self.features.iter().chain(&other.features).unique().cloned().collect(),
            ..self
        }
    }

    fn gpus(&self) -> (u64, Option<&str>) {
        (self.gpus.unwrap_or(0), self.gpu_kind.as_deref())
    }
}

impl Resources {
    /// Whether the size is written as only OpenPBS has it.
    pub fn has_select(&self) -> bool {
        !self.are_nodes && !self.chunks.is_empty()
    }

    pub fn read(&mut self, spec: &mut JobSpec, list: &str) -> Result<()> {
        for item in split_list(list) {
            let (name, value) = item.split_once('=').unwrap_or((&item, ""));
            self.read_one(spec, &name.trim().to_lowercase(), value.trim()).map_err(|error| error.within(name))?;
        }
        Ok(())
    }

    fn read_one(&mut self, spec: &mut JobSpec, name: &str, value: &str) -> Result<()> {
        match name {
            "select" | "nodes" => {
                self.are_nodes = name == "nodes";
                spec.diagnostics.require_exclusive("job's size", if self.are_nodes { "nodes=" } else { "select=" })?;
                // Torque's `#shared` and `#excl` stand for the whole list.
                let (value, suffix) = value.split_once('#').unwrap_or((value, ""));
                spec.class().needs.exclusive |= suffix == "excl";
                self.chunks = value.split('+').map(|it| self.read_chunk(spec, it)).collect::<Result<_, _>>()?;
                if !self.chunks.iter().map(|chunk| chunk.size.gpus()).all_equal() {
                    spec.diagnostics.refuse(&format!("{name}={value}"), "all chunks must ask for the same GPUs");
                } else if self.chunks.iter().any(|chunk| chunk.host.is_some() != self.chunks[0].host.is_some()) {
                    spec.diagnostics.refuse(&format!("{name}={value}"), "name every host of the job, or none");
                }
            }
            "place" => value.split(':').try_for_each(|word| self.read_placement(spec, word))?,
            "naccesspolicy" if value.starts_with("single") => spec.class().needs.exclusive = true,
            "walltime" | "max_walltime" => spec.class().time_limit = time_limit(duration(value)?)?,
            "mem" | "pmem" => {
                let (mib, per) = (memory_mib(spec, value)?, if name == "mem" { Per::Job } else { Per::Cpu });
                spec.shape.mem_mib.retain(|other, _| *other != per && matches!(other, Per::Job | Per::Cpu));
                spec.shape.mem_mib.extend((mib > 0).then_some((per, mib)));
                spec.shape.takes_all_memory = false;
            }
            "vmem" => self.virtual_mib = Some((Per::Job, memory_mib(spec, value)?)),
            "pvmem" => self.virtual_mib = Some((Per::Cpu, memory_mib(spec, value)?)),
            "ncpus" => {
                spec.shape.cpus = [(Per::Job, cpu_count(value)?)].into();
                self.has_job_cpus = true;
            }
            "ngpus" => spec.shape.gpus = [(Per::Job, gpu_count(value)?)].into(),
            "gpus" => spec.shape.gpus = [(Per::Node, gpu_count(value)?)].into(),
            "procs" | "mppwidth" => (spec.shape.ranks, self.has_procs) = (Some(rank_count(value)?), true),
            "tpn" | "mppnppn" => spec.shape.ranks_per_node = Some(rank_count(value)?),
            _ if SCRATCH.contains(&name) => spec.class().needs.tmp_mib = size_mib(value)?,
            "host" => spec.class().needs.on = value.split('+').map(Into::into).collect(),
            "feature" => {
                let all = |choice: &str| choice.split(':').map(Into::into).collect();
                spec.class().needs.features = value.to_lowercase().split('|').map(all).collect();
            }
            "qos" => spec.class().qos = Some(value.into()),
            "wd" => spec.workdir = Some(".".into()),
            _ if GPU_TYPES.contains(&name) => spec.shape.gpu_needs.kinds = vec![value.into()],
            _ if IGNORED.contains(&name) || name == "naccesspolicy" => spec.diagnostics.ignore(&format!("-l {name}")),
            _ => spec.want_site_resource(name, value)?,
        }
        Ok(())
    }

    fn read_placement(&mut self, spec: &mut JobSpec, word: &str) -> Result<()> {
        match &*word.to_lowercase() {
            "free" => put(&mut self.placement, Some(Placement::Free)),
            "pack" | "group=host" => put(&mut self.placement, Some(Placement::Pack)),
            "scatter" | "vscatter" => put(&mut self.placement, Some(Placement::Scatter)),
            "excl" | "exclhost" => put(&mut spec.class().needs.exclusive, true),
            "shared" => put(&mut spec.class().needs.exclusive, false),
            _ if word.starts_with("group=") => {
                spec.diagnostics.ignore(&format!("-l place={word}"));
                Ok(())
            }
            _ => Err(invalid!("use free, pack or scatter, and excl or shared")),
        }
    }

    fn read_chunk(&self, spec: &mut JobSpec, text: &str) -> Result<Chunk> {
        let (mut chunk, mut virtual_mib) = (Chunk { count: 1, ..Chunk::default() }, None);
        for (index, field) in text.split(':').map(str::trim).enumerate() {
            let size = &mut chunk.size;
            let Some((name, value)) = field.split_once('=') else {
                match index {
                    0 if !field.contains(char::is_alphabetic) => chunk.count = count_within(field, 1, limits::RANKS)?,
                    _ if !self.are_nodes || field.is_empty() => {
                        reject!("write it as in 2:ncpus=8:mem=32gb, or for nodes 2:ppn=8");
                    }
                    0 => chunk.host = Some(field.into()),
                    _ if GPU_MODES.contains(&field) => spec.diagnostics.ignore(&format!("the GPU mode {field}")),
                    _ => size.features.push(field.to_lowercase()),
                }
                continue;
            };
            match &*name.to_lowercase() {
                "ppn" => (size.cpus, size.ranks) = (Some(cpu_count(value)?), Some(rank_count(value)?)),
                "ncpus" => size.cpus = Some(cpu_count(value)?),
                "mpiprocs" => size.ranks = Some(rank_count(value)?),
                "gpus" | "ngpus" => size.gpus = Some(gpu_count(value)?),
                "mem" => size.mem_mib = Some(memory_mib(spec, value)?).filter(|mib| *mib > 0),
                "vmem" => virtual_mib = Some(memory_mib(spec, value)?).filter(|mib| *mib > 0),
                "gpu_mem" => spec.shape.gpu_needs.min_mem_mib = size_mib(value)?,
                name if SCRATCH.contains(&name) => spec.class().needs.tmp_mib = size_mib(value)?,
                "host" | "vnode" => chunk.host = Some(value.into()),
                "ompthreads" => chunk.threads = Some(count_within(value, 1, limits::CPUS)?),
                name if GPU_TYPES.contains(&name) => size.gpu_kind = Some(value.into()),
                name if IGNORED.contains(&name) => spec.diagnostics.ignore(&format!("-l {name}")),
                name => spec.want_site_resource(name, value)?,
            }
        }
        chunk.size.mem_mib = chunk.size.mem_mib.or(virtual_mib);
        Ok(chunk)
    }

    /// Resolves what depends on several resources.
    pub fn finish(self, spec: &mut JobSpec) {
        self.lay_out(spec);
        if spec.shape.mem_mib.is_empty() && !spec.shape.takes_all_memory {
            spec.shape.mem_mib.extend(self.virtual_mib.filter(|(_, mib)| *mib > 0));
        }
        let first = self.chunks.first();
        let of_chunk = || {
            // A node may hold several chunks, so its cores say nothing of one.
            let cpus = first?.size.cpus.unwrap_or(1).try_into().ok();
            cpus.filter(|_| spec.shape.cpus.contains_key(&Per::Chunk))
        };
        let stated = first.and_then(|chunk| chunk.threads);
        if spec.request.dialect != Dialect::Pbs {
            spec.export.set.extend(stated.map(|count| ("OMP_NUM_THREADS".into(), count.to_string().into())));
        } else if stated.is_some() || !(self.are_nodes || self.has_procs) {
            spec.shape.threads = Some(stated.or_else(of_chunk).map_or(Threads::StatedCores, Threads::Count));
        }
    }

    fn lay_out(&self, spec: &mut JobSpec) {
        let is_packed = self.has_job_cpus && self.placement.is_none() && spec.shape.ranks.is_none();
        let Some(first) = self.chunks.first() else {
            if is_packed || self.placement == Some(Placement::Pack) {
                spec.shape.set_nodes(1);
            }
            spec.shape.ranks_share_cores |= self.has_job_cpus;
            return;
        };
        let size = self.chunks.iter().fold(first.size.clone(), |size, chunk| size.covering(&chunk.size));
        let are_alike = self.chunks.iter().all(|chunk| chunk.size == size);
        if !are_alike {
            let warning = "the chunks differ, so each gets as much as the largest, and the ranks are spread evenly";
            spec.diagnostics.warn(warning.into());
        }
        let count = self.chunks.iter().fold(0, |sum: u32, chunk| sum.saturating_add(chunk.count));
        let ranks = self.chunks.iter().map(|chunk| chunk.count.saturating_mul(chunk.size.ranks.unwrap_or(1)));
        // A chunk has one MPI process unless it says otherwise. Slurm takes no count of tasks from that default.
        let has_ranks = size.ranks.is_some() || spec.request.dialect == Dialect::Pbs;
        let ranks = has_ranks.then(|| ranks.fold(0, u32::saturating_add));
        let hosts: Vec<String> = self.chunks.iter().filter_map(|chunk| chunk.host.clone()).sorted().dedup().collect();
        let nodes = match self.placement {
            _ if !hosts.is_empty() => Some(hosts.len() as u32),
            Some(Placement::Pack) => Some(1),
            Some(Placement::Scatter) => Some(count),
            None if self.are_nodes => Some(count),
            _ => Some(count).filter(|count| *count == 1),
        };
        let is_even = nodes == Some(count) && are_alike;
        let (shape, per) = (&mut spec.shape, if is_even { Per::Node } else { Per::Chunk });
        (shape.nodes, shape.chunks) = (nodes.map(|nodes| nodes..=nodes), Some(count));
        (shape.ranks, shape.ranks_per_node) = if is_even { (None, size.ranks) } else { (ranks, None) };
        shape.cpus.retain(|per, _| *per == Per::Job);
        // One core for each chunk, unless the GPUs' share is the better default.
        let default_cpus = (!is_even || size.ranks.is_some()).then_some(1);
        shape.cpus.extend(size.cpus.or(default_cpus).map(|cpus| (per, cpus)));
        shape.ranks_share_cores = size.cpus.is_some() || self.has_job_cpus;
        shape.gpus.extend(size.gpus.map(|gpus| (per, gpus)));
        shape.mem_mib.extend(size.mem_mib.map(|mib| (per, mib)));
        shape.gpu_needs.kinds.extend(size.gpu_kind);
        spec.class().needs.on.extend(hosts);
        size.features.iter().for_each(|feature| spec.require_feature(feature));
    }
}

/// `[[[DD:]HH:]MM:]SS`, of which a fraction is dropped.
pub fn duration(text: &str) -> Result<u64> {
    let text =
        text.split_once('.').filter(|(_, fraction)| parse_u64(fraction).is_some()).map_or(text, |(whole, _)| whole);
    let scales = [86_400, 3600, 60, 1];
    let scales = &scales[scales.len().saturating_sub(text.split(':').count())..];
    seconds(text, scales).ok_or(invalid!("write a time as SECONDS, MM:SS or HH:MM:SS"))
}

/// A bare number is bytes, and a word has eight.
fn size_mib(text: &str) -> Result<u64> {
    let (number, unit) = split_unit(text);
    let (prefix, word) = unit.strip_suffix('w').map_or((&*unit, 1.0), |prefix| (prefix, 8.0));
    let each = if matches!(prefix, "" | "b") { Some(1.0) } else { unit_bytes(prefix) };
    let (number, each) =
        number.parse::<f64>().ok().zip(each).ok_or(invalid!("write a size as a number and kb, mb, gb or tb"))?;
    mebibytes(number * each * word)
}

fn memory_mib(spec: &mut JobSpec, text: &str) -> Result<u64> {
    size_mib(text).inspect(|&mib| warn_if_tiny(spec, text, mib, "bytes"))
}
