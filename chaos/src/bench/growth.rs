//! Whether time and memory grow faster than the work. Each size is measured after a tenth of it.

use std::{
    fs,
    path::PathBuf,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{
    NODES, SLOTS,
    backlog::{fill, occupy},
    build_release,
    cluster::{Cluster, await_that},
    plot::{self, Panel},
    processes::Memory,
    rivals::Scheduler,
    samples::{Samples, timed},
};

const PROBES: usize = 100;
const SETTLE: Duration = Duration::from_secs(5);
/// A node prunes its history once a minute.
const PRUNE_WAIT: Duration = Duration::from_secs(75);

#[derive(clap::Args)]
pub struct Args {
    /// The binary to measure [default: the release build, which is first brought up to date]
    #[arg(long)]
    binary: Option<PathBuf>,
    /// Separate jobs that wait; 0 leaves this part out
    #[arg(long, default_value_t = 100_000)]
    jobs: usize,
    /// Tasks of the array that waits; 0 leaves this part out
    #[arg(long, default_value_t = 1_000_000)]
    waiting_tasks: usize,
    /// Tasks that are run to their end; 0 leaves this part out
    #[arg(long, default_value_t = 1_000_000)]
    tasks: usize,
    /// Draw the medians in this SVG file
    #[arg(long)]
    plot: Option<PathBuf>,
}

/// What a user meets with one backlog.
struct Probe {
    backlog: String,
    times: [Samples; 3],
    daemon_mib: f64,
}

const TIMED: [&str; 3] = ["Submit, ms", "Submit to first instruction, ms", "show, ms"];

pub fn main(args: Args) -> Result<()> {
    let binary = args.binary.map_or_else(build_release, Ok)?;
    let mut probes = Vec::new();
    if args.jobs + args.waiting_tasks > 0 {
        let mut cluster = Cluster::start(binary.clone(), NODES, SLOTS)?;
        let filler = occupy(&cluster)?;
        println!("| Waiting | {} | Largest daemon, MiB |\n|---|---|---|---|---|", TIMED.join(" | "));
        probes.push(probe(&cluster, "nothing".into(), &filler)?);
        for tasks in [args.waiting_tasks / 10, args.waiting_tasks].into_iter().filter(|tasks| *tasks > 0) {
            let id = cluster.ask(0, &["submit", "--array", &format!("1-{tasks}"), "--cpus", "2", "--", "true"])?;
            probes.push(probe(&cluster, format!("an array of {tasks}"), &id)?);
            cluster.ask(0, &["cancel", &id])?;
        }
        let mut remarks = Vec::new();
        for (before, jobs) in [(0, args.jobs / 10), (args.jobs / 10, args.jobs)].into_iter().filter(|it| it.1 > 0) {
            let (ms, last) = timed(|| fill(&cluster, before..jobs))?;
            probes.push(probe(&cluster, format!("{jobs} jobs"), &last)?);
            let (rate, restart) = ((jobs - before) as f64 * 1e3 / ms, time_restart(&mut cluster, &last)?);
            let store = store_mib(&cluster)?;
            remarks.push(format!(
                "{jobs} jobs: taken at {rate:.0} a second; largest store {store:.0} MiB; a restart serves in {restart:.2} s"
            ));
        }
        println!("\n{}\n", remarks.join("\n"));
    }
    if args.tasks > 0 {
        run_to_the_end(&Cluster::start(binary, NODES, SLOTS)?, args.tasks)?;
    }
    args.plot.map_or(Ok(()), |path| plot::save(&path, &panels(&probes)))
}

fn probe(cluster: &Cluster, backlog: String, shown: &str) -> Result<Probe> {
    sleep(SETTLE);
    let ask = |count: usize, words: &[&str]| {
        sleep(Duration::from_millis(20));
        Ok(timed(|| cluster.ask(count % NODES, words))?.0)
    };
    let submit = ["submit", "--time", "1m", "--output", "/dev/null", "--", "true"];
    let times = [
        Samples::take(PROBES, |count| ask(count, &submit))?,
        Samples::take(PROBES, |count| cluster.start_latency(count))?,
        Samples::take(PROBES, |count| ask(count, &["show", shown]))?,
    ];
    let daemon_mib = cluster.max_daemon_mib(Memory::Resident);
    println!("| {backlog} | {} | {} | {} | {daemon_mib:.0} |", times[0], times[1], times[2]);
    Ok(Probe { backlog, times, daemon_mib })
}

/// Seconds from the kill of a daemon until another has shown a job, and had a new one accepted.
fn time_restart(cluster: &mut Cluster, shown: &str) -> Result<f64> {
    let began = Instant::now();
    cluster.restart(0)?;
    await_that("the node to come back", || cluster.ask(0, &["show", shown]).is_ok())?;
    cluster.ask(0, &["submit", "--time", "1m", "--output", "/dev/null", "--", "true"])?;
    Ok(began.elapsed().as_secs_f64())
}

fn run_to_the_end(cluster: &Cluster, tasks: usize) -> Result<()> {
    const RETENTION: &str = "1m";
    cluster.ask(0, &["set", "retention", RETENTION, "--yes"])?;
    cluster.run_array(NODES * SLOTS)?;
    println!(
        "| Finished tasks | Tasks a second | Largest daemon, MiB | Its peak | Largest store, MiB |\n|---|---|---|---|---|"
    );
    let row = |label: String, rate: String| {
        let [now, peak] = [Memory::Resident, Memory::PeakResident].map(|it| cluster.max_daemon_mib(it));
        println!("| {label} | {rate} | {now:.0} | {peak:.0} | {:.1} |", store_mib(cluster)?);
        anyhow::Ok(())
    };
    row("none".into(), String::new())?;
    for (before, total) in [(0, tasks / 10), (tasks / 10, tasks)].into_iter().filter(|(_, total)| *total > 0) {
        let (ms, ()) = timed(|| cluster.run_array(total - before))?;
        sleep(SETTLE);
        row(total.to_string(), format!("{:.0}", (total - before) as f64 * 1e3 / ms))?;
    }
    sleep(Duration::from_secs(60) + PRUNE_WAIT);
    row(format!("once the retention of {RETENTION} has passed"), String::new())
}

/// With SQLite's log.
fn store_mib(cluster: &Cluster) -> Result<f64> {
    let size = |node| {
        let files = fs::read_dir(cluster.dir(node))?.flatten();
        let of_store = files.filter(|file| file.file_name().to_string_lossy().starts_with("store.db"));
        of_store.map(|file| Ok(file.metadata()?.len())).sum::<Result<u64>>()
    };
    Ok((0..NODES).try_fold(0, |most, node| size(node).map(|size| size.max(most)))? as f64 / f64::from(1 << 20))
}

fn panels(probes: &[Probe]) -> Vec<Panel> {
    let panel = |title: &str, value: &dyn Fn(&Probe) -> f64| Panel {
        title: title.into(),
        bars: probes
            .iter()
            .enumerate()
            .map(|(place, probe)| (probe.backlog.clone(), value(probe), place > 0))
            .collect(),
    };
    let timed = TIMED.iter().enumerate().map(|(place, title)| panel(title, &|probe| probe.times[place].median()));
    timed.chain([panel("Largest daemon, MiB", &|probe| probe.daemon_mib)]).collect()
}
