//! The whole cluster at one moment, as `/api/cluster` gives it. Its fields are chosen one by one, so that nothing
//! private that a view gains later is published with it.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use peerq_api::{GpuState, GpuView, HolderView, JobView, NodeState, NodeView, Problem};
use peerq_model::{GpuId, JobKey, JobState, Summary, Tenancy};
use peerq_placement::Peer;
use peerq_sizing::IDLE_PERCENT;
use serde::Serialize;
use tokio::task::yield_now;

use crate::{
    api::views::{self, Audience, JobViewer},
    cluster::DataLoss,
    core::{Core, clock},
};

const MAX_JOBS: usize = 20_000;
const MAX_RECENT: usize = 20;
/// Jobs are put into words for this long between yields.
const SLICE: Duration = Duration::from_millis(20);
/// Every job starts with its GPUs idle, and pauses between steps.
const MIN_IDLE: Duration = Duration::from_secs(10);

#[derive(Default, Serialize)]
pub struct Snapshot {
    /// The node that answers.
    pub node: String,
    pub release: String,
    pub now_ms: u64,
    pub nodes: Vec<NodeRow>,
    /// The running ones, and then the waiting ones, oldest first.
    pub jobs: Vec<JobRow>,
    /// Those that ended last.
    pub recent: Vec<JobRow>,
    /// These count the jobs that are left out too.
    pub running_jobs: usize,
    pub pending_jobs: usize,
    pub running_tasks: u64,
    pub pending_tasks: u64,
    pub ledgers_without_quorum: usize,
    pub problems: Vec<Problem>,
}

#[derive(Serialize)]
pub struct NodeRow {
    pub name: String,
    pub state: NodeState,
    pub reason: Option<String>,
    pub cpus: u32,
    pub used_cpus: u32,
    pub free_cpus: u32,
    pub mem_mib: u64,
    pub used_mem_mib: u64,
    pub free_mem_mib: u64,
    pub gpus: Vec<GpuRow>,
}

#[derive(Serialize)]
pub struct GpuRow {
    pub index: usize,
    #[serde(rename = "type")]
    pub kind: String,
    pub state: GpuState,
    pub reason: Option<String>,
    pub mem_mib: u64,
    pub used_mem_mib: Option<u64>,
    pub use_percent: Option<u8>,
    /// For how long it has been held and unused.
    pub idle_s: Option<u64>,
    pub holders: Vec<HolderView>,
}

#[derive(Serialize)]
pub struct JobRow {
    pub id: u64,
    pub name: String,
    pub user: String,
    pub state: JobState,
    pub reason: Option<String>,
    pub nodes: Vec<String>,
    pub node_count: u32,
    pub cpus: Option<u32>,
    pub gpus: u32,
    pub gpu_type: Option<String>,
    pub time_limit_s: Option<u64>,
    pub submitted_ms: u64,
    pub started_ms: Option<u64>,
    pub ended_ms: Option<u64>,
    /// How many tasks of an array are in each state.
    pub tasks: Option<BTreeMap<JobState, u32>>,
}

impl Snapshot {
    pub async fn take(core: &Core, data_loss: Option<&DataLoss>, idle: &RefCell<IdleGpus>) -> Self {
        let status = core.read(|peer| views::status(peer, data_loss));
        yield_now().await;
        let mut gpus: HashMap<String, Vec<GpuRow>> = HashMap::new();
        for gpu in core.read(views::gpus) {
            let idle_s = idle.borrow().seconds(&gpu);
            let GpuView { node, index, kind, state, reason, mem_mib, used_mem_mib, use_percent, holders, .. } = gpu;
            let row = GpuRow { index, kind, state, reason, mem_mib, used_mem_mib, use_percent, idle_s, holders };
            gpus.entry(node).or_default().push(row);
        }
        yield_now().await;
        let mut jobs: Vec<Arc<Summary>> = core.read(|peer| peer.gossip().state().queue.unfinished().cloned().collect());
        let running_jobs = jobs.iter().filter(|job| job.running > 0).count();
        let pending_jobs = jobs.len() - running_jobs;
        keep_first(&mut jobs, MAX_JOBS, |job| (job.running == 0, job.info.submitted, job.key));
        let jobs = rows(core, &jobs).await;
        let mut recent =
            core.read(|peer| peer.gossip().state().queue.all().filter(|job| job.state().is_final()).cloned().collect());
        keep_first(&mut recent, MAX_RECENT, |job| Reverse((job.ended, job.key)));
        let node_row = |node: NodeView| {
            let gpus = gpus.remove(&node.name).unwrap_or_default();
            let NodeView {
                name, state, reason, cpus, used_cpus, free_cpus, mem_mib, used_mem_mib, free_mem_mib, ..
            } = node;
            NodeRow { name, state, reason, cpus, used_cpus, free_cpus, mem_mib, used_mem_mib, free_mem_mib, gpus }
        };
        Self {
            node: status.node,
            release: status.release,
            now_ms: clock::wall().0,
            nodes: status.nodes.into_iter().map(node_row).collect(),
            jobs,
            recent: rows(core, &recent).await,
            running_jobs,
            pending_jobs,
            running_tasks: status.running_tasks,
            pending_tasks: status.pending_tasks,
            ledgers_without_quorum: status.ledgers.iter().filter(|it| !it.has_quorum && it.unfinished_jobs > 0).count(),
            problems: status.problems,
        }
    }
}

fn keep_first<K: Ord>(jobs: &mut Vec<Arc<Summary>>, count: usize, key: impl Fn(&Arc<Summary>) -> K) {
    if jobs.len() > count {
        jobs.select_nth_unstable_by_key(count, &key);
        jobs.truncate(count);
    }
    jobs.sort_unstable_by_key(key);
}

async fn rows(core: &Core, jobs: &[Arc<Summary>]) -> Vec<JobRow> {
    let mut rows = Vec::with_capacity(jobs.len());
    while rows.len() < jobs.len() {
        core.read(|peer| {
            // The first job pays for the viewer's look at the cluster, so the slice is counted from after it.
            let (mut viewer, mut began) = (JobViewer::new(peer, Audience::Public), None);
            for job in &jobs[rows.len()..] {
                rows.push(JobRow::of(viewer.view(job)));
                if began.get_or_insert_with(Instant::now).elapsed() >= SLICE {
                    break;
                }
            }
        });
        yield_now().await;
    }
    rows
}

impl JobRow {
    fn of(view: JobView) -> Self {
        Self {
            id: view.id,
            name: view.name,
            user: view.user,
            state: view.state,
            reason: view.reason,
            nodes: view.nodes,
            node_count: view.node_count,
            cpus: view.given_cpus.or(view.cpus),
            gpus: view.gpus,
            gpu_type: view.gpu_type,
            time_limit_s: view.time_limit_s,
            submitted_ms: view.submitted_ms,
            started_ms: view.started_ms,
            ended_ms: view.ended_ms,
            tasks: view.array.map(|array| array.states),
        }
    }
}

type Holder = (Option<JobKey>, Option<u32>);

/// Since when each held GPU has been idle, as this node has seen it in gossip. The key is its node's name and its id.
#[derive(Default)]
pub struct IdleGpus(HashMap<(String, u64), (Holder, Instant)>);

impl IdleGpus {
    pub fn update(&mut self, peer: &Peer) {
        let (gossip, earlier) = (peer.gossip(), std::mem::take(&mut self.0));
        for member in gossip.members().current().filter(|member| gossip.is_up(member.id())) {
            let Some(load) = gossip.state().load(member.id()) else { continue };
            let readings = gossip.state().readings(member.id()).iter();
            for reading in readings.filter(|reading| reading.use_percent.is_some_and(|it| it < IDLE_PERCENT)) {
                let Some(tenant) = load.holders(reading.gpu).find(|it| it.tenancy == Tenancy::Running) else {
                    continue;
                };
                let (key, holder) = ((member.profile.name.clone(), reading.gpu.0), (tenant.job, tenant.task));
                let known = earlier.get(&key).copied().filter(|(former, _)| *former == holder);
                self.0.insert(key, known.unwrap_or((holder, Instant::now())));
            }
        }
    }

    fn seconds(&self, gpu: &GpuView) -> Option<u64> {
        let (_, since) = self.0.get(&(gpu.node.clone(), GpuId::of(&gpu.uuid).0))?;
        let is_still_idle = !gpu.holders.is_empty() && gpu.use_percent.is_some_and(|it| it < IDLE_PERCENT);
        Some(since.elapsed()).filter(|idle| is_still_idle && *idle >= MIN_IDLE).map(|idle| idle.as_secs())
    }
}
