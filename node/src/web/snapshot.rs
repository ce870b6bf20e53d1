//! The whole cluster at one moment, as `/api/cluster` gives it. Its fields are chosen one by one, so that nothing
//! private that a view gains later is published with it.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use peerq_api::{GpuState, GpuView, HolderView, NodeState, NodeView, Problem};
use peerq_placement::model::{Cause, JobState, Summary};
use serde::Serialize;
use tokio::task::yield_now;

use super::idle::IdleGpus;
use crate::{
    clock,
    node::Node,
    views::{self, JobViewer},
};

const MAX_JOBS: usize = 20_000;
const MAX_RECENT: usize = 20;
/// Jobs are put into words for this long between yields.
const SLICE: Duration = Duration::from_millis(20);

#[derive(Serialize)]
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
    pub async fn take(node: &Node, idle: &RefCell<IdleGpus>) -> Self {
        let status = views::status(node);
        yield_now().await;
        let mut gpus: HashMap<String, Vec<GpuRow>> = HashMap::new();
        for gpu in views::gpus(&node.peer.borrow()) {
            gpus.entry(gpu.node.clone()).or_default().push(GpuRow::of(idle.borrow().seconds(&gpu), gpu));
        }
        yield_now().await;
        let mut jobs: Vec<Arc<Summary>> = node.peer.borrow().gossip().state().queue.unfinished().cloned().collect();
        let running_jobs = jobs.iter().filter(|job| job.running > 0).count();
        let pending_jobs = jobs.len() - running_jobs;
        keep_first(&mut jobs, MAX_JOBS, |job| (job.running == 0, job.info.submitted, job.key));
        let jobs = rows(node, &jobs).await;
        let mut recent: Vec<Arc<Summary>> =
            node.peer.borrow().gossip().state().queue.all().filter(|job| job.state().is_final()).cloned().collect();
        keep_first(&mut recent, MAX_RECENT, |job| Reverse((job.ended, job.key)));
        Self {
            node: status.node,
            release: status.release,
            now_ms: clock::wall().0,
            nodes: status
                .nodes
                .into_iter()
                .map(|it| NodeRow::of(gpus.remove(&it.name).unwrap_or_default(), it))
                .collect(),
            jobs,
            recent: rows(node, &recent).await,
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

async fn rows(node: &Node, jobs: &[Arc<Summary>]) -> Vec<JobRow> {
    let mut rows = Vec::with_capacity(jobs.len());
    while rows.len() < jobs.len() {
        {
            let peer = node.peer.borrow();
            // The first job pays for the viewer's look at the cluster, so the slice is counted from after it.
            let (mut viewer, mut began) = (JobViewer::new(&peer), None);
            for job in &jobs[rows.len()..] {
                rows.push(JobRow::of(job, &mut viewer));
                if began.get_or_insert_with(Instant::now).elapsed() >= SLICE {
                    break;
                }
            }
        }
        yield_now().await;
    }
    rows
}

impl NodeRow {
    fn of(gpus: Vec<GpuRow>, node: NodeView) -> Self {
        let NodeView { name, state, reason, cpus, used_cpus, free_cpus, mem_mib, used_mem_mib, free_mem_mib, .. } =
            node;
        Self { name, state, reason, cpus, used_cpus, free_cpus, mem_mib, used_mem_mib, free_mem_mib, gpus }
    }
}

impl GpuRow {
    fn of(idle_s: Option<u64>, gpu: GpuView) -> Self {
        let GpuView { index, kind, state, reason, mem_mib, used_mem_mib, use_percent, holders, .. } = gpu;
        Self { index, kind, state, reason, mem_mib, used_mem_mib, use_percent, idle_s, holders }
    }
}

impl JobRow {
    fn of(job: &Summary, viewer: &mut JobViewer) -> Self {
        let view = viewer.view(job);
        // A node's reason for declining a job quotes its command, its paths or a hook's output.
        let failed_start = job.outcome.as_ref().and_then(|outcome| match &outcome.cause {
            Cause::Declined(cause) | Cause::NodeFault(cause) => Some(cause),
            _ => None,
        });
        let quotes = job.last_decline.iter().map(|(_, cause)| cause).chain(failed_start);
        let reason = view.reason.map(|reason| {
            let start = quotes.filter_map(|quote| reason.find(quote.as_str())).min();
            start.map_or(reason.clone(), |start| {
                format!("{}it could not start; `peerq why {}` says why", &reason[..start], view.id)
            })
        });
        Self {
            id: view.id,
            name: view.name,
            user: view.user,
            state: view.state,
            reason,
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
