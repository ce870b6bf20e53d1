//! Too much of everything. It fails if an acknowledged job is lost, a refusal gives no remedy, a healthy node is called
//! down, or a lease runs out; and it prints how much memory each case took.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::Read,
    path::PathBuf,
    process::Stdio,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use peerq_model::limits;
use serde_json::Value;

use super::{
    NODES, SLOTS, build_release,
    cluster::{Cluster, await_that},
    processes::Memory,
    rivals::Scheduler,
    samples::Samples,
    scripts::submit_held,
};

const SHELLS: usize = 64;
const SLOW_PEER: usize = NODES - 1;
/// Lower than the default, so that the benchmark does not fill a disk.
const QUOTA_MIB: usize = 2048;
const LARGE_SCRIPT_BYTES: usize = 256 << 10;
const LOG_MEGABYTES: u64 = 500;
const SPINNERS_PER_JOB: usize = 4;
const AGREEMENT_LIMIT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// The binary to measure [default: the release build, which is first brought up to date]
    #[arg(long)]
    binary: Option<PathBuf>,
    /// How long each case lasts
    #[arg(long, default_value_t = 20)]
    seconds: u64,
    /// Only the case whose name has this in it
    #[arg(long, default_value = "")]
    only: String,
}

type Case = fn(&Cluster, Duration) -> Result<String>;

pub fn main(args: Args) -> Result<()> {
    let binary = args.binary.map_or_else(build_release, Ok)?;
    let cases: [(&str, Case); 5] = [
        ("a flood of submits", flood_of_submits),
        ("a slow peer", slow_peer),
        ("a queue of the largest scripts", largest_scripts),
        ("a slow reader of logs", slow_reader),
        ("every core busy", busy_cores),
    ];
    for (name, case) in cases.into_iter().filter(|(name, _)| name.contains(&args.only)) {
        let cluster = Cluster::start_with(binary.clone(), NODES, SLOTS, &format!("payload_quota = \"{QUOTA_MIB}M\""))?;
        let result = case(&cluster, Duration::from_secs(args.seconds)).with_context(|| format!("under {name}"))?;
        println!(
            "{name}: {result}; a daemon's peak memory was {:.0} MiB",
            cluster.max_daemon_mib(Memory::PeakResident)
        );
    }
    Ok(())
}

fn flood_of_submits(cluster: &Cluster, span: Duration) -> Result<String> {
    let flood = Flood::run(cluster, span, &["--", "true"])?;
    flood.check_kept(cluster)?;
    cluster.check_calm()?;
    Ok(flood.to_string())
}

/// One daemon is stopped for nine tenths of each second, while the others take large scripts as fast as they can.
fn slow_peer(cluster: &Cluster, span: Duration) -> Result<String> {
    fs::write(cluster.work().join("large.sh"), format!("#!/bin/sh\nexit\n{}\n", "#".repeat(LARGE_SCRIPT_BYTES)))?;
    let (slow, began) = (Pid::from_raw(cluster.daemon(SLOW_PEER).try_into()?), Instant::now());
    let flood = thread::scope(|scope| {
        scope.spawn(|| {
            while began.elapsed() < span {
                for (signal, millis) in [(Signal::SIGSTOP, 900), (Signal::SIGCONT, 100)] {
                    let _gone = kill(slow, signal);
                    sleep(Duration::from_millis(millis));
                }
            }
        });
        Flood::run(cluster, span, &["large.sh"])
    })?;
    flood.check_kept(cluster)?;
    Ok(flood.to_string())
}

/// Held jobs pile up until the node refuses one. Once one of them has gone, it must take another.
fn largest_scripts(cluster: &Cluster, _: Duration) -> Result<String> {
    let (submit, mut ids) = (|number| submit_held(cluster, number, limits::SCRIPT_BYTES), Vec::new());
    let refusal = loop {
        match submit(ids.len()) {
            Ok(id) => ids.push(id),
            Err(refusal) => break refusal.to_string(),
        }
        ensure!(ids.len() <= (QUOTA_MIB << 20) / limits::SCRIPT_BYTES, "no submit was refused");
    };
    ensure!(refusal.contains("quota") && refusal.contains("try: "), "after {} jobs: {refusal}", ids.len());
    cluster.ask(0, &["cancel", ids.first().context("no submit was taken")?])?;
    await_that("room for another job", || submit(ids.len()).is_ok())?;
    cluster.check_calm()?;
    Ok(format!("{} were taken, and one more after a cancel", ids.len()))
}

fn slow_reader(cluster: &Cluster, span: Duration) -> Result<String> {
    let bytes = LOG_MEGABYTES * 1_000_000;
    let id = cluster.ask(0, &["submit", "--on", "n1", "--", "sh", "-c", &format!("yes | head -c {bytes}")])?;
    cluster.ask(0, &["wait", &id])?;
    let mut reader = cluster.command(0, &["logs", &id]).stdout(Stdio::piped()).spawn()?;
    let (mut log, began) = (reader.stdout.take().context("no pipe")?, Instant::now());
    let (mut read, mut starts) = (0, Vec::new());
    while began.elapsed() < span {
        read += log.read(&mut [0; 1024])? as u64;
        starts.push(cluster.start_latency(starts.len())?);
    }
    read += std::io::copy(&mut log, &mut std::io::sink())?;
    ensure!(reader.wait()?.success() && read == bytes, "{read} of {bytes} bytes arrived");
    cluster.check_calm()?;
    Ok(format!("all {LOG_MEGABYTES} MB arrived, and meanwhile jobs started in {} ms", Samples::from_iter(starts)))
}

fn busy_cores(cluster: &Cluster, span: Duration) -> Result<String> {
    let spin = format!("timeout {} sh -c 'while :; do :; done' & ", span.as_secs()).repeat(SPINNERS_PER_JOB) + "wait";
    let submit = ["submit", "--lease", "2s", "--output", "/dev/null", "--", "sh", "-c", &spin];
    let ids = (0..NODES * SLOTS).map(|job| cluster.ask(job % NODES, &submit)).collect::<Result<Vec<_>>>()?;
    for id in &ids {
        cluster.ask(0, &["wait", id])?;
        let job: Value = serde_json::from_str(&cluster.ask(0, &["show", id, "--json"])?)?;
        ensure!(job["attempt"] == 1, "job {id} took {} attempts", job["attempt"]);
    }
    cluster.check_calm()?;
    let (spinners, cores) = (ids.len() * SPINNERS_PER_JOB, thread::available_parallelism()?);
    Ok(format!("{spinners} processes spun on {cores} cores under leases of 2 s, and none was frozen"))
}

#[derive(Default)]
struct Flood {
    acknowledged: BTreeSet<u64>,
    /// By the first line of what was said.
    refusals: BTreeMap<String, usize>,
    millis: Vec<f64>,
}

impl Flood {
    /// Many shells submit without pause, on every node but the last.
    fn run(cluster: &Cluster, span: Duration, work: &[&str]) -> Result<Self> {
        let (flood, began) = (std::sync::Mutex::new(Self::default()), Instant::now());
        let shell = |node: usize| {
            while began.elapsed() < span {
                let sent = Instant::now();
                let output = cluster.command(node, &["submit", "--output", "/dev/null"]).args(work).output()?;
                let complaint = String::from_utf8_lossy(&output.stderr);
                let mut flood = flood.lock().ok().context("a shell panicked")?;
                flood.millis.push(sent.elapsed().as_secs_f64() * 1e3);
                if output.status.success() {
                    let id = str::from_utf8(&output.stdout)?.trim().parse()?;
                    ensure!(flood.acknowledged.insert(id), "two jobs were given the id {id}");
                } else {
                    ensure!(complaint.contains("try: "), "a refusal gave no remedy: {complaint}");
                    let cause =
                        complaint.lines().next().unwrap_or_default().replace(|it: char| it.is_ascii_digit(), "");
                    *flood.refusals.entry(cause).or_default() += 1;
                }
            }
            Ok(())
        };
        thread::scope(|scope| {
            let shells: Vec<_> = (0..SHELLS).map(|number| scope.spawn(move || shell(number % SLOW_PEER))).collect();
            shells.into_iter().try_for_each(|shell| shell.join().ok().context("a shell panicked")?)
        })?;
        flood.into_inner().ok().context("a shell panicked")
    }

    /// Every node must come to show each acknowledged job as completed.
    fn check_kept(&self, cluster: &Cluster) -> Result<()> {
        let began = Instant::now();
        for node in 0..NODES {
            loop {
                let jobs: Vec<Value> =
                    serde_json::from_str(&cluster.ask(node, &["jobs", "--all", "--json", "--limit", "1000000"])?)?;
                let completed =
                    jobs.iter().filter(|job| job["state"] == "completed").filter_map(|job| job["id"].as_u64());
                let missing = self.acknowledged.difference(&completed.collect()).count();
                if missing == 0 {
                    break;
                }
                ensure!(
                    began.elapsed() < AGREEMENT_LIMIT,
                    "on n{node}, {missing} acknowledged jobs have not completed"
                );
                sleep(Duration::from_secs(2));
            }
        }
        Ok(())
    }
}

impl std::fmt::Display for Flood {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let waits = Samples::from_iter(self.millis.iter().copied());
        write!(
            f,
            "{SHELLS} shells had {} jobs acknowledged, in {waits} ms, and all completed",
            self.acknowledged.len()
        )?;
        self.refusals.iter().try_for_each(|(cause, count)| write!(f, "; {count} were told {cause:?}"))
    }
}
