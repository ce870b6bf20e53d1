//! What is measured in one simulated cluster. All but the CPU times follow from the seed.

use std::time::Duration;

use anyhow::Result;
use peerq_model::{GpuId, GpuReading, Setting};
use peerq_placement::Input;
use rand::Rng;

use super::{
    cluster::{Cluster, GPUS_PER_NODE, SECOND},
    network::Tick,
};

const QUIET_SPAN: Tick = 4 * SECOND;
const CHANGES: u64 = 10;
/// Each node's turn to publish its GPUs' use comes once in this long for each member, as in the daemon.
const READINGS_GAP: Tick = 30;
/// In the steady trial each node submits once in this long.
const SUBMIT_GAP: Tick = 10 * SECOND;

pub struct Figures {
    pub nodes: usize,
    pub idle: Upkeep,
    /// With no job starting, and every GPU's use changing.
    pub working: Upkeep,
    /// How long the slowest of several changes took to reach 99% of the nodes.
    pub spread_ms: Tick,
    pub steady: Starts,
    /// By the number of origins, each of which submits again as soon as its last job has started.
    pub flat_out: Vec<(usize, Starts)>,
}

/// A node's costs for each second.
pub struct Upkeep {
    pub mean_bytes: f64,
    pub max_bytes: f64,
    pub cpu: Duration,
    pub max_connections: usize,
}

pub struct Starts {
    pub per_second: f64,
    pub claims_each: f64,
    /// From the submit: the median, and the 99th percentile.
    pub waits_ms: [Tick; 2],
    /// What one job, from its submit to its ending, costs the average node above idling.
    pub bytes_each: f64,
    pub cpu_each: Duration,
    pub max_connections: usize,
}

struct Meter {
    now: Tick,
    cpu: Duration,
    sent_bytes: Vec<usize>,
}

pub fn measure(nodes: usize, jobs: usize, seed: u64) -> Result<Figures> {
    let cluster = &mut Cluster::start(nodes, seed)?;
    let idle = upkeep(cluster, |cluster| cluster.pass(QUIET_SPAN))?;
    let spread_ms = (0..CHANGES).try_fold(0, |most, change| spread(cluster, change).map(|ms| ms.max(most)))?;
    publish_readings(cluster)?;
    let working = upkeep(cluster, publish_readings)?;
    let steady = starts(cluster, &idle, |cluster| submit_steadily(cluster, jobs))?;
    let mut flat_out = Vec::new();
    for origins in [1, 10, 100].into_iter().filter(|&origins| origins <= nodes.min(jobs)) {
        flat_out.push((origins, starts(cluster, &idle, |cluster| submit_flat_out(cluster, origins, jobs))?));
    }
    Ok(Figures { nodes, idle, working, spread_ms, steady, flat_out })
}

fn upkeep(cluster: &mut Cluster, play: impl FnOnce(&mut Cluster) -> Result<()>) -> Result<Upkeep> {
    let meter = Meter::start(cluster);
    play(cluster)?;
    Ok(meter.read(cluster))
}

fn spread(cluster: &mut Cluster, change: u64) -> Result<Tick> {
    let (nodes, began, lease) = (cluster.peers.len(), cluster.now, Some(Duration::from_secs(100 + change)));
    let writer = cluster.random.random_range(0..nodes);
    cluster.give(writer, Input::Set(Setting::DefaultLease(lease)));
    cluster.pass_until("the spread of a change", |cluster| {
        let told = cluster.peers.iter().filter(|peer| peer.gossip().state().settings.default_lease() == lease);
        told.count() * 100 >= nodes * 99
    })?;
    let span = cluster.now - began;
    cluster.pass_until("agreement", Cluster::agrees).map(|()| span)
}

fn publish_readings(cluster: &mut Cluster) -> Result<()> {
    for _ in 0..QUIET_SPAN / READINGS_GAP {
        let (node, random) = ((cluster.now / READINGS_GAP) as usize % cluster.peers.len(), &mut cluster.random);
        let reading = |_| GpuReading {
            gpu: GpuId(random.random()),
            use_percent: Some(random.random_range(50..100)),
            used_mib: Some(random.random_range(1000..60_000)),
            unknown: Default::default(),
        };
        let readings = (0..GPUS_PER_NODE).map(reading).collect();
        cluster.give(node, Input::Readings(readings));
        cluster.pass(READINGS_GAP)?;
    }
    Ok(())
}

fn starts(cluster: &mut Cluster, idle: &Upkeep, submit: impl FnOnce(&mut Cluster) -> Result<()>) -> Result<Starts> {
    // The last trial's writes are stored and advertised first.
    cluster.pass(3 * SECOND)?;
    let (meter, first, claims) = (Meter::start(cluster), cluster.jobs.len(), cluster.claims());
    submit(cluster)?;
    cluster.pass_until("every start", |cluster| cluster.started.len() == cluster.jobs.len())?;
    let (count, starting) = ((cluster.jobs.len() - first) as f64, seconds(cluster.now - meter.now));
    let has_ended = |peer: &peerq_placement::Peer| peer.gossip().state().queue.unfinished_count() == 0;
    cluster.pass(SECOND)?;
    cluster.pass_until("every ending", |cluster| cluster.agrees() && cluster.peers.iter().all(has_ended))?;
    cluster.pass(SECOND)?;
    let (all, span) = (meter.read(cluster), seconds(cluster.now - meter.now));
    let mut waits: Vec<Tick> =
        cluster.jobs[first..].iter().filter_map(|job| Some(job.started? - job.submitted)).collect();
    waits.sort_unstable();
    Ok(Starts {
        per_second: count / starting,
        claims_each: (cluster.claims() - claims) as f64 / count,
        waits_ms: [50, 99].map(|rank| waits[(waits.len() - 1) * rank / 100]),
        bytes_each: (all.mean_bytes - idle.mean_bytes) * span / count,
        cpu_each: all.cpu.saturating_sub(idle.cpu).mul_f64(span / count),
        max_connections: all.max_connections,
    })
}

fn submit_steadily(cluster: &mut Cluster, jobs: usize) -> Result<()> {
    let nodes = cluster.peers.len();
    for _ in 0..jobs {
        let gap = -(1.0 - cluster.random.random::<f64>()).ln() * SUBMIT_GAP as f64 / nodes as f64;
        cluster.pass(gap.round() as Tick)?;
        let origin = cluster.random.random_range(0..nodes);
        cluster.submit(origin);
    }
    Ok(())
}

fn submit_flat_out(cluster: &mut Cluster, origins: usize, jobs: usize) -> Result<()> {
    let first = cluster.jobs.len();
    (0..origins).for_each(|origin| cluster.submit(origin));
    for followed in first..first + jobs - origins {
        cluster.pass_until("a start", |cluster| cluster.started.len() > followed)?;
        cluster.submit(cluster.jobs[cluster.started[followed]].origin);
    }
    Ok(())
}

impl Meter {
    fn start(cluster: &Cluster) -> Self {
        Self { now: cluster.now, cpu: cluster.cpu, sent_bytes: cluster.network.sent_bytes.clone() }
    }

    fn read(&self, cluster: &Cluster) -> Upkeep {
        let (span, nodes) = (seconds(cluster.now - self.now), cluster.peers.len() as f64);
        let sent =
            cluster.network.sent_bytes.iter().zip(&self.sent_bytes).map(|(now, then)| (now - then) as f64 / span);
        Upkeep {
            mean_bytes: sent.clone().sum::<f64>() / nodes,
            max_bytes: sent.fold(0.0, f64::max),
            cpu: (cluster.cpu - self.cpu).div_f64(span * nodes),
            max_connections: cluster.network.max_connections(),
        }
    }
}

fn seconds(span: Tick) -> f64 {
    span as f64 / SECOND as f64
}
