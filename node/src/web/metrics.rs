//! A snapshot in the text format of Prometheus. Every metric is a gauge, and one that cannot be read is left out.

use std::{collections::BTreeMap, fmt::Write};

use peerq_api::{NodeState, text::printable};
use peerq_placement::model::JobState;

use super::snapshot::{GpuRow, NodeRow, Snapshot};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
const MIB: f64 = (1 << 20) as f64;

type Reading<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const OF_NODES: [Reading<NodeRow>; 5] = [
    ("node_up", "Whether the node answers.", |node| Some((node.state != NodeState::Down).into())),
    ("node_cores", "Cores that it offers.", |node| Some(node.cpus.into())),
    ("node_cores_held", "Cores that jobs hold.", |node| Some(node.used_cpus.into())),
    ("node_memory_bytes", "Memory that it offers.", |node| Some(node.mem_mib as f64 * MIB)),
    ("node_memory_held_bytes", "Memory that jobs hold.", |node| Some(node.used_mem_mib as f64 * MIB)),
];
const OF_GPUS: [Reading<GpuRow>; 5] = [
    ("gpu_held", "Whether a job holds the GPU.", |gpu| Some((!gpu.holders.is_empty()).into())),
    ("gpu_use_ratio", "How busy it is.", |gpu| gpu.use_percent.map(|it| f64::from(it) / 100.0)),
    ("gpu_memory_bytes", "Its memory.", |gpu| Some(gpu.mem_mib as f64 * MIB)),
    ("gpu_memory_used_bytes", "Its memory that is in use.", |gpu| gpu.used_mem_mib.map(|mib| mib as f64 * MIB)),
    ("gpu_idle_seconds", "For how long it has been held and unused.", |gpu| {
        gpu.use_percent.and(Some(gpu.idle_s.unwrap_or(0) as f64))
    }),
];

pub fn text(snapshot: &Snapshot) -> String {
    let mut text = String::new();
    let mut family = |name: &str, help: &str, samples: &mut dyn Iterator<Item = (String, f64)>| {
        text += &format!("# HELP peerq_{name} {help}\n# TYPE peerq_{name} gauge\n");
        samples.for_each(|(labels, value)| _ = writeln!(text, "peerq_{name}{labels} {value}"));
    };
    let alone = |value: f64| [(String::new(), value)].into_iter();
    let by_state = |running: f64, pending: f64| {
        [("running", running), ("pending", pending)]
            .map(|(state, count)| (labels(&[("state", state)]), count))
            .into_iter()
    };
    let gpus = || snapshot.nodes.iter().flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu)));

    let info = labels(&[("node", &snapshot.node), ("release", &snapshot.release)]);
    family("info", "The node that answers.", &mut [(info, 1.0)].into_iter());
    family("problems", "What `peerq status` lists as amiss.", &mut alone(snapshot.problems.len() as f64));
    family(
        "ledgers_without_quorum",
        "Ledgers whose jobs cannot start or end.",
        &mut alone(snapshot.ledgers_without_quorum as f64),
    );
    family("jobs", "Unfinished jobs.", &mut by_state(snapshot.running_jobs as f64, snapshot.pending_jobs as f64));
    family(
        "tasks",
        "Their unfinished tasks.",
        &mut by_state(snapshot.running_tasks as f64, snapshot.pending_tasks as f64),
    );
    let oldest = snapshot.jobs.iter().filter(|job| job.state == JobState::Pending).map(|job| job.submitted_ms).min();
    let wait_ms = oldest.map_or(0, |submitted| snapshot.now_ms.saturating_sub(submitted));
    family("longest_wait_seconds", "The age of the oldest pending job.", &mut alone(wait_ms as f64 / 1e3));
    family(
        "nodes",
        "Nodes by state.",
        &mut counted(snapshot.nodes.iter().map(|it| labels(&[("state", &it.state.to_string())]))),
    );
    let kinds = gpus().map(|(_, gpu)| labels(&[("type", &gpu.kind), ("state", &gpu.state.to_string())]));
    family("gpus", "GPUs by type and state.", &mut counted(kinds));
    for (name, help, read) in OF_NODES {
        family(
            name,
            help,
            &mut snapshot.nodes.iter().filter_map(|it| Some((labels(&[("node", &it.name)]), read(it)?))),
        );
    }
    for (name, help, read) in OF_GPUS {
        let sample = |(node, gpu): (&NodeRow, &GpuRow)| {
            Some((labels(&[("node", &node.name), ("gpu", &gpu.index.to_string()), ("type", &gpu.kind)]), read(gpu)?))
        };
        family(name, help, &mut gpus().filter_map(sample));
    }
    let running = snapshot.jobs.iter().filter(|job| job.state == JobState::Running);
    let running =
        running.map(|job| labels(&[("job_id", &job.id.to_string()), ("name", &job.name), ("user", &job.user)]));
    family("job_info", "A running job.", &mut counted(running));
    let holders = gpus().flat_map(|(node, gpu)| {
        let of =
            |job: u64| labels(&[("node", &node.name), ("gpu", &gpu.index.to_string()), ("job_id", &job.to_string())]);
        gpu.holders.iter().map(move |holder| of(holder.job))
    });
    family("gpu_holders", "The tasks of a job that hold a GPU.", &mut counted(holders));
    text
}

fn counted(all: impl Iterator<Item = String>) -> impl Iterator<Item = (String, f64)> {
    let mut counts = BTreeMap::new();
    all.for_each(|labels| *counts.entry(labels).or_default() += 1.0);
    counts.into_iter()
}

/// Control characters are spelt out first, so a value can end neither its quotes nor its line.
fn labels(pairs: &[(&str, &str)]) -> String {
    let pair = |(name, value): &(&str, &str)| {
        format!("{name}=\"{}\"", printable(value).replace('\\', "\\\\").replace('"', "\\\""))
    };
    format!("{{{}}}", pairs.iter().map(pair).collect::<Vec<_>>().join(","))
}
