//! How fast real nodes start jobs: three nodes of four slots on this machine, with syncs, replication and fencing on.

mod cluster;
pub mod interactive;
pub mod squeue;

use std::{
    fs,
    path::PathBuf,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};

use self::cluster::Cluster;

const NODES: usize = 3;
const SLOTS: usize = 4;
/// Between timed submits, so that each meets an idle cluster.
const REST: Duration = Duration::from_millis(40);

#[derive(clap::Args)]
pub struct Args {
    /// The binary to measure [default: the release build, which is first brought up to date]
    #[arg(long)]
    binary: Option<PathBuf>,
    /// Submits to time
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u32).range(1..))]
    submits: u32,
    /// Tasks in each array
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    tasks: u32,
    /// Arrays to time
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..))]
    arrays: u32,
}

pub fn main(args: Args) -> Result<()> {
    let cluster = Cluster::start(args.binary.map_or_else(build_release, Ok)?, NODES, SLOTS)?;
    // The first submit on each node opens its ledger, and the first job makes its cgroups.
    (0..NODES).try_for_each(|node| start_latency(&cluster, node).map(drop))?;
    println!("{NODES} nodes of {SLOTS} slots, on {} cores", thread::available_parallelism()?);

    let latencies = (0..args.submits as usize).map(|count| start_latency(&cluster, count % NODES));
    let latencies = sorted(latencies.collect::<Result<_>>()?);
    let (median, p99) = (percentile(&latencies, 50), percentile(&latencies, 99));
    println!("submit to first instruction: median {median:.1} ms, p99 {p99:.1} ms, of {}", args.submits);

    let rates = (0..args.arrays).map(|_| Ok((array_rate(&cluster, args.tasks)?, bare_rate(args.tasks)?)));
    let (arrays, floors): (Vec<f64>, Vec<f64>) = rates.collect::<Result<_>>()?;
    for (what, rates) in [("array of /bin/true", sorted(arrays)), ("bare fork and exec", sorted(floors))] {
        let [least, median, most] = [0, 50, 100].map(|rank| percentile(&rates, rank));
        println!(
            "{what}: median {median:.0} a second, from {least:.0} to {most:.0}, in {} runs of {}",
            args.arrays, args.tasks
        );
    }
    Ok(())
}

pub(crate) fn build_release() -> Result<PathBuf> {
    let root = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..");
    let built =
        Command::new(env!("CARGO")).args(["build", "--release", "--package", "peerq"]).current_dir(&root).status()?;
    ensure!(built.success(), "the release build failed");
    Ok(root.join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into())).join("release/peerq"))
}

/// Milliseconds from before `peerq submit` is spawned until the job, `date`, reads the clock.
fn start_latency(cluster: &Cluster, node: usize) -> Result<f64> {
    thread::sleep(REST);
    let began = SystemTime::now().duration_since(UNIX_EPOCH)?;
    let id = cluster.ask(node, &["submit", "--", "date", "+%s%N"])?;
    // Starting the next command at once would take a core from the start that is being timed.
    thread::sleep(REST);
    cluster.ask(node, &["wait", &id])?;
    let stamp = fs::read_to_string(cluster.work().join(format!("slurm-{id}.out")))?;
    let started = Duration::from_nanos(stamp.trim().parse().context("the job wrote no time")?);
    Ok(started.saturating_sub(began).as_secs_f64() * 1e3)
}

/// From before the submit until `peerq wait` returns. Each task makes its output file, which proves that it ran.
fn array_rate(cluster: &Cluster, tasks: u32) -> Result<f64> {
    let began = Instant::now();
    let id = cluster.ask(0, &["submit", "--array", &format!("1-{tasks}"), "--", "/bin/true"])?;
    cluster.ask(0, &["wait", &id])?;
    let rate = f64::from(tasks) / began.elapsed().as_secs_f64();
    for task in 1..=tasks {
        ensure!(cluster.work().join(format!("slurm-{id}_{task}.out")).exists(), "task {task} left no file");
    }
    Ok(rate)
}

/// What the machine can do with no scheduler, as many at a time as the cluster has slots.
fn bare_rate(tasks: u32) -> Result<f64> {
    let (began, each) = (Instant::now(), (tasks as usize).div_ceil(NODES * SLOTS));
    let run = |_| Command::new("/bin/true").env_remove("LD_LIBRARY_PATH").stdin(Stdio::null()).status().map(drop);
    let slot = move || (0..each).try_for_each(run);
    for slot in (0..NODES * SLOTS).map(|_| thread::spawn(slot)).collect::<Vec<_>>() {
        slot.join().ok().context("a slot panicked")??;
    }
    Ok((each * NODES * SLOTS) as f64 / began.elapsed().as_secs_f64())
}

fn sorted(mut values: Vec<f64>) -> Vec<f64> {
    values.sort_by(f64::total_cmp);
    values
}

fn percentile(sorted: &[f64], rank: usize) -> f64 {
    sorted[(sorted.len() * rank).div_ceil(100).saturating_sub(1)]
}
