//! Measures real daemons on one host: what idling costs, how fast a change spreads, and how fast a new node catches up.

use std::{
    path::{Path, PathBuf},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::Result;
use peerq_api::request::{GetSettings, GetStatus, Set};
use peerq_model::Setting;

use super::{
    NODES, SLOTS, backlog, build_release,
    cluster::{Cluster, await_that},
    processes,
    samples::{Samples, timed},
    sockets,
};

/// Up to this size every node stays connected to every other. Past it, the joins leave connections that take this long
/// to close.
const SMALL_CLUSTER: usize = 17;
const CLOSING: Duration = Duration::from_secs(55);
const SETTLING: Duration = Duration::from_secs(3);
const IDLING: Duration = Duration::from_secs(8);
const CHANGES: usize = 11;

#[derive(clap::Args)]
pub struct Args {
    /// The `peerq` to measure [default: a release build]
    #[arg(long)]
    binary: Option<PathBuf>,
    /// The sizes of cluster
    #[arg(long, value_delimiter = ',', default_value = "10,100", value_parser = clap::value_parser!(u16).range(2..=250))]
    nodes: Vec<u16>,
    /// The numbers of pending jobs that a new node catches up on
    #[arg(long, value_delimiter = ',', default_value = "10000,100000", value_parser = clap::value_parser!(u32).range(1..=400_000))]
    jobs: Vec<u32>,
}

pub fn main(args: Args) -> Result<()> {
    let binary = args.binary.map_or_else(build_release, Ok)?;
    println!("On {} cores\n", thread::available_parallelism()?);
    println!(
        "| Daemons | A change reaches all, ms | MiB each | CPU, % of a core | Sends, KB/s | Connections | At most |"
    );
    println!("|---|---|---|---|---|---|---|");
    args.nodes.iter().try_for_each(|&nodes| measure_idle(&binary, nodes.into()))?;

    println!(
        "\n| Pending jobs | A fourth node has them all, s | Its MiB | A fifth, s | Its MiB |\n|---|---|---|---|---|"
    );
    args.jobs.iter().try_for_each(|&jobs| measure_catching_up(&binary, jobs as usize))
}

/// With the fifth node each ledger gains two keepers, so that one is also sent every script.
fn measure_catching_up(binary: &Path, jobs: usize) -> Result<()> {
    let (mut cluster, mut row) = (Cluster::start(binary.into(), NODES, SLOTS)?, format!("| {jobs} |"));
    backlog::occupy(&cluster)?;
    backlog::fill(&cluster, 0..jobs)?;
    for _ in 0..2 {
        sleep(SETTLING);
        let (began, node) = (Instant::now(), cluster.add()?);
        let has_all = || cluster.request(node, &GetStatus).is_ok_and(|it| it.pending_tasks == jobs as u64);
        await_that("the new node to catch up", has_all)?;
        let mib = processes::mib(&[cluster.daemon(node)], processes::Memory::Resident);
        row += &format!(" {:.2} | {mib:.0} |", began.elapsed().as_secs_f64());
    }
    println!("{row}");
    cluster.check_calm()
}

fn measure_idle(binary: &Path, nodes: usize) -> Result<()> {
    let cluster = Cluster::start(binary.into(), nodes, 1)?;
    let pids: Vec<u32> = (0..nodes).map(|node| cluster.daemon(node)).collect();
    sleep(if nodes > SMALL_CLUSTER { CLOSING } else { SETTLING });
    let (before, cpu_before, began) = (sockets::of(&pids)?, processes::cpu_time(&pids), Instant::now());
    sleep(IDLING);
    let (after, cpu) = (sockets::of(&pids)?, processes::cpu_time(&pids).saturating_sub(cpu_before));
    let node_seconds = began.elapsed().as_secs_f64() * nodes as f64;
    let sent =
        after.iter().map(|(ends, it)| it.sent_bytes.saturating_sub(before.get(ends).map_or(0, |it| it.sent_bytes)));
    let (kilobytes, percent) =
        (sent.sum::<u64>() as f64 / 1e3 / node_seconds, 100.0 * cpu.as_secs_f64() / node_seconds);
    let most = pids.iter().map(|&pid| after.values().filter(|it| it.owner == pid).count()).max().unwrap_or(0);
    let (memory, connections) =
        (processes::mib(&pids, processes::Memory::Resident) / nodes as f64, after.len() / nodes);
    let spreads = Samples::take(CHANGES, |change| spread(&cluster, nodes, change))?;
    println!("| {nodes} | {spreads} | {memory:.1} | {percent:.2} | {kilobytes:.1} | {connections} | {most} |");
    cluster.check_calm()
}

/// Milliseconds from before a setting is written until every node, asked in turn, has shown it.
fn spread(cluster: &Cluster, nodes: usize, change: usize) -> Result<f64> {
    sleep(Duration::from_millis(200));
    let seconds = 1_000_000 + change as u64;
    let has_it = |node| cluster.request(node, &GetSettings).is_ok_and(|it| it.retention_s == seconds);
    let (ms, ()) = timed(|| {
        let setting = Setting::Retention(Duration::from_secs(seconds));
        cluster.request(change * nodes / CHANGES, &Set { setting, is_confirmed: true })?;
        (0..nodes).try_for_each(|node| await_that("a change to spread", || has_it(node)))
    })?;
    Ok(ms)
}
