//! A snapshot in the text format of Prometheus. Every metric is a gauge, and one that cannot be read is left out.

use std::{collections::BTreeMap, fmt};

use peerq_api::{NodeState, text::printable};
use peerq_model::JobState;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, text::encode_registry},
    metrics::MetricType,
    registry::Registry,
};

use super::snapshot::{GpuRow, NodeRow, Snapshot};

/// The crate writes OpenMetrics. For gauges that differs from this format only by its last line, which is left out.
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
const MIB: f64 = (1 << 20) as f64;

type Labels = Vec<(&'static str, String)>;
/// A name, a help text, and how to read the value.
type Definition<T> = (&'static str, &'static str, fn(&T) -> Option<f64>);

const OF_NODES: [Definition<NodeRow>; 5] = [
    ("node_up", "Whether the node answers.", |node| Some((node.state != NodeState::Down).into())),
    ("node_cores", "Cores that the node offers.", |node| Some(node.cpus.into())),
    ("node_cores_held", "Cores that jobs hold.", |node| Some(node.used_cpus.into())),
    ("node_memory_bytes", "Memory that the node offers.", |node| Some(node.mem_mib as f64 * MIB)),
    ("node_memory_held_bytes", "Memory that jobs hold.", |node| Some(node.used_mem_mib as f64 * MIB)),
];
const OF_GPUS: [Definition<GpuRow>; 5] = [
    ("gpu_held", "Whether a job holds the GPU.", |gpu| Some((!gpu.holders.is_empty()).into())),
    ("gpu_use_ratio", "How busy the GPU is.", |gpu| gpu.use_percent.map(|it| f64::from(it) / 100.0)),
    ("gpu_memory_bytes", "The GPU's memory.", |gpu| Some(gpu.mem_mib as f64 * MIB)),
    ("gpu_memory_used_bytes", "GPU memory in use.", |gpu| gpu.used_mem_mib.map(|mib| mib as f64 * MIB)),
    ("gpu_idle_seconds", "For how long it has been held and unused.", |gpu| {
        gpu.use_percent.and(Some(gpu.idle_s.unwrap_or(0) as f64))
    }),
];

#[derive(Debug)]
struct Gauge {
    name: &'static str,
    help: &'static str,
    samples: Vec<(Labels, f64)>,
}

pub fn text(snapshot: &Snapshot) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("peerq");
    let mut add = |name, help, samples| registry.register_collector(Box::new(Gauge { name, help, samples }));
    let single = |value: f64| vec![(Labels::new(), value)];
    let by_state = |running: f64, pending: f64| {
        vec![(labels([("state", &"running")]), running), (labels([("state", &"pending")]), pending)]
    };
    let gpus = || snapshot.nodes.iter().flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu)));
    let jobs = |state| snapshot.jobs.iter().filter(move |job| job.state == state);

    add("info", "The node that answers.", counts([labels([("node", &snapshot.node), ("release", &snapshot.release)])]));
    add("problems", "The problems that `peerq status` lists.", single(snapshot.problems.len() as f64));
    let stuck = snapshot.ledgers_without_quorum as f64;
    add("ledgers_without_quorum", "Groups of jobs that cannot start or end until nodes return.", single(stuck));
    add("jobs", "Unfinished jobs.", by_state(snapshot.running_jobs as f64, snapshot.pending_jobs as f64));
    add("tasks", "Unfinished tasks.", by_state(snapshot.running_tasks as f64, snapshot.pending_tasks as f64));
    let wait_ms = jobs(JobState::Pending).map(|job| snapshot.now_ms.saturating_sub(job.submitted_ms)).max();
    add("longest_wait_seconds", "The age of the oldest pending job.", single(wait_ms.unwrap_or(0) as f64 / 1e3));
    add("nodes", "Nodes by state.", counts(snapshot.nodes.iter().map(|node| labels([("state", &node.state)]))));
    let types = gpus().map(|(_, gpu)| labels([("type", &gpu.kind), ("state", &gpu.state)]));
    add("gpus", "GPUs by type and state.", counts(types));
    for (name, help, read) in OF_NODES {
        let sample = |node: &NodeRow| Some((labels([("node", &node.name)]), read(node)?));
        add(name, help, snapshot.nodes.iter().filter_map(sample).collect());
    }
    for (name, help, read) in OF_GPUS {
        let sample = |(node, gpu): (&NodeRow, &GpuRow)| {
            Some((labels([("node", &node.name), ("gpu", &gpu.index), ("type", &gpu.kind)]), read(gpu)?))
        };
        add(name, help, gpus().filter_map(sample).collect());
    }
    let running =
        jobs(JobState::Running).map(|job| labels([("job_id", &job.id), ("name", &job.name), ("user", &job.user)]));
    add("job_info", "A running job.", counts(running));
    let holders = gpus().flat_map(|(node, gpu)| {
        gpu.holders.iter().map(|holder| labels([("node", &node.name), ("gpu", &gpu.index), ("job_id", &holder.job)]))
    });
    add("gpu_holders", "The tasks of a job that hold a GPU.", counts(holders));
    let mut text = String::new();
    encode_registry(&mut text, &registry).map(|()| text)
}

fn counts(all: impl IntoIterator<Item = Labels>) -> Vec<(Labels, f64)> {
    let mut counts = BTreeMap::new();
    all.into_iter().for_each(|labels| *counts.entry(labels).or_default() += 1.0);
    counts.into_iter().collect()
}

/// The crate escapes quotes, backslashes and newlines, but no other control character.
fn labels<const N: usize>(pairs: [(&'static str, &dyn fmt::Display); N]) -> Labels {
    pairs.map(|(name, value)| (name, printable(&value.to_string()).into())).into()
}

impl Collector for Gauge {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut gauge = encoder.encode_descriptor(self.name, self.help, None, MetricType::Gauge)?;
        // A whole number is written without `.0`, and a sample with no labels without `{}`.
        self.samples.iter().try_for_each(|(labels, value)| match (labels.is_empty(), value.fract() == 0.0) {
            (true, true) => gauge.encode_gauge(&(*value as u64)),
            (true, false) => gauge.encode_gauge(value),
            (false, true) => gauge.encode_family(labels)?.encode_gauge(&(*value as u64)),
            (false, false) => gauge.encode_family(labels)?.encode_gauge(value),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_quotes_or_its_line() {
        let text = text(&Snapshot { node: "a\\\"} 1\nb\x1b".into(), pending_jobs: 2, ..Snapshot::default() }).unwrap();
        let info = r#"peerq_info{node="a\\\"} 1\\nb\\u{1b}",release=""} 1"#;
        for line in [info, "# TYPE peerq_info gauge", "peerq_problems 0", r#"peerq_jobs{state="pending"} 2"#] {
            assert!(text.lines().any(|it| it == line), "{line} is not in:\n{text}");
        }
    }
}
