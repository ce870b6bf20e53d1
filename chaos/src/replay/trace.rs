//! A trace of jobs, `NAME.csv`, and the machines that they ran on, `NAME.nodes.csv`.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use peerq_gossip::WallTime;
use peerq_model::{Class, Gpu, GpuNeeds, Machine, Needs, Payer};
use serde::{Deserialize, de::DeserializeOwned};

pub const DAWN: WallTime = WallTime(1_800_000_000_000);
const MAX_NODES: usize = 1000;
/// A larger job takes the fewest nodes that hold it, with equal parts.
const MOST_GPUS_OF_A_NODE: u32 = 8;
const GPU_MIB: u64 = 40_000;

pub struct Job {
    pub user: usize,
    pub class: Arc<Class>,
    pub submitted: WallTime,
    pub run_time: Duration,
}

pub struct Trace {
    pub machines: Vec<Machine>,
    /// In order of submission.
    pub jobs: Vec<Job>,
}

/// Its figures are totals over its nodes.
#[derive(Deserialize)]
struct JobRow {
    submit_s: u32,
    duration_s: u32,
    gpus: f64,
    cpus: Option<f64>,
    mem_mib: Option<u64>,
    gpu_type: Option<String>,
    user: String,
    limit_s: Option<u32>,
}

#[derive(Deserialize)]
struct NodeRow {
    count: u16,
    gpus: u8,
    gpu_type: Option<String>,
    cpus: Option<u32>,
    mem_mib: Option<u64>,
}

impl Trace {
    pub fn read(path: &Path, are_preemptible: bool) -> Result<Self> {
        let mut machines = Vec::new();
        for NodeRow { count, gpus, gpu_type, cpus, mem_mib } in rows(&path.with_extension("nodes.csv"))? {
            ensure!(machines.len() + usize::from(count) <= MAX_NODES, "a trace has at most {MAX_NODES} nodes");
            let (first, kind) = (machines.len(), gpu_type.unwrap_or("a100".into()).to_lowercase());
            let sized = |node| Machine {
                cpus: cpus.unwrap_or(64),
                mem_mib: mem_mib.unwrap_or(512 << 10),
                ..machine(node, gpus.into(), &kind)
            };
            machines.extend((first..).take(count.into()).map(sized));
        }
        ensure!(!machines.is_empty(), "{} has no nodes", path.display());
        let mut users = BTreeMap::new();
        let job = |row: JobRow| {
            let next = users.len();
            Job {
                user: *users.entry(row.user.clone()).or_insert(next),
                submitted: DAWN + Duration::from_secs(row.submit_s.into()),
                run_time: Duration::from_secs(row.duration_s.into()),
                class: Class { preemptible: are_preemptible, ..row.class() }.into(),
            }
        };
        let mut jobs = Vec::from_iter(rows(path)?.into_iter().map(job));
        jobs.sort_by_key(|job| job.submitted);
        Ok(Self { machines, jobs })
    }
}

impl JobRow {
    fn class(self) -> Class {
        let whole = self.gpus.ceil() as u32;
        let nodes = whole.div_ceil(MOST_GPUS_OF_A_NODE).max(1);
        let gpus = GpuNeeds {
            count: whole.div_ceil(nodes),
            kinds: self.gpu_type.iter().flat_map(|kinds| kinds.split('|')).map(str::to_lowercase).collect(),
            share_mib: (self.gpus < 1.0).then_some((self.gpus * GPU_MIB as f64) as u64),
            ..GpuNeeds::default()
        };
        let needs = Needs {
            cpus: self.cpus.map(|cpus| (cpus.ceil() as u32).div_ceil(nodes).max(1)),
            // Memory that the source does not give must keep no job waiting.
            mem_mib: Some(self.mem_mib.unwrap_or(0).div_ceil(nodes.into()).max(1)),
            gpus: (whole > 0).then_some(gpus),
            ..Needs::default()
        };
        let time_limit = self.limit_s.map(|limit| Duration::from_secs(limit.into()));
        let payer = Payer { user: format!("user-{}", self.user), account: None };
        Class { needs, nodes, time_limit, payer, ..Class::default() }
    }
}

/// Node number `node`, with ample cores and memory.
pub fn machine(node: usize, gpus: u32, kind: &str) -> Machine {
    let gpu = |place| Gpu { uuid: format!("{node}-{place}"), kind: kind.into(), mem_mib: GPU_MIB, ..Gpu::default() };
    Machine { cpus: 64, mem_mib: 512 << 10, gpus: (0..gpus).map(gpu).collect(), ..Machine::default() }
}

fn rows<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let read = csv::Reader::from_path(path).and_then(|mut reader| reader.deserialize().collect());
    read.with_context(|| format!("cannot read {}", path.display()))
}
