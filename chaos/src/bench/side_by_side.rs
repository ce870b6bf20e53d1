//! Peerq, Slurm, HyperQueue and bare fork and exec, one after the other on the same machine.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    thread::{self, sleep},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use super::{
    NODES, SLOTS, backlog, build_release,
    cluster::{Cluster, await_that},
    plain_command,
    plot::{self, Panel},
    processes::{self, Memory},
    rivals::{HyperQueue, Scheduler, start_slurm},
    samples::{Samples, rounded, timed},
};

/// For a scheduler to finish with what came before.
const SETTLE: Duration = Duration::from_secs(3);
const IDLE_SPAN: Duration = Duration::from_secs(10);
const SUBMIT_ROUNDS: usize = 5;
const MPI_RUNS: usize = 11;
const LISTINGS: usize = 21;
/// Slurm's arrays are this many times smaller, so that they take about as long.
const SLURM_SHRINK: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// The binary to measure [default: the release build, which is first brought up to date]
    #[arg(long)]
    binary: Option<PathBuf>,
    /// Also measure this `hq`
    #[arg(long, value_name = "BINARY")]
    hyperqueue: Option<PathBuf>,
    /// Leave Slurm out
    #[arg(long)]
    alone: bool,
    /// Measure only these
    #[arg(long, value_delimiter = ',')]
    only: Vec<Measure>,
    /// Starts to time
    #[arg(long, default_value_t = 200)]
    submits: usize,
    /// Tasks in each array
    #[arg(long, default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..))]
    tasks: u32,
    /// Arrays to time
    #[arg(long, default_value_t = 5)]
    arrays: usize,
    /// Jobs that wait when the queue is listed
    #[arg(long, default_value_t = 10_000)]
    jobs: usize,
    /// Draw the medians in this SVG file
    #[arg(long)]
    plot: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
enum Measure {
    Start,
    Mpi,
    Array,
    Submits,
    List,
    #[value(skip)]
    Squeue,
    #[value(skip)]
    Sacct,
    #[value(skip)]
    SacctOfEnded,
    Memory,
    #[value(skip)]
    Resident,
    #[value(skip)]
    Cpu,
}

type Figures = BTreeMap<Measure, Samples>;

impl Measure {
    fn title(self, args: &Args) -> String {
        match self {
            Self::Start => "Submit to first instruction, ms".into(),
            Self::Mpi => format!("srun of an all-reduce on {} ranks of MPICH, ms", NODES * SLOTS),
            Self::Array => "Array of /bin/true, tasks a second".into(),
            Self::Submits => "Submits a second, one shell".into(),
            Self::List => format!("List {} pending jobs, ms", args.jobs),
            Self::Squeue => "The same through Peerq's squeue, ms".into(),
            Self::Sacct => "The same through Peerq's sacct, ms".into(),
            Self::SacctOfEnded => "As many ended jobs, with their steps, through Peerq's sacct, ms".into(),
            Self::Memory => "Idle memory in all (PSS), MiB".into(),
            Self::Resident => "Idle memory in all (RSS), MiB".into(),
            Self::Cpu => "Idle CPU in all, % of a core".into(),
        }
    }
}

/// Each of these is compared with the other schedulers' plain lists.
const LINKED_LISTS: [Measure; 3] = [Measure::Squeue, Measure::Sacct, Measure::SacctOfEnded];

impl Args {
    fn wants(&self, measure: Measure) -> bool {
        self.only.is_empty() || self.only.contains(&measure)
    }
}

pub fn main(args: Args) -> Result<()> {
    let binary = args.binary.clone().map_or_else(build_release, Ok)?;
    let (tasks, mut floor) = (args.tasks as usize, Vec::new());
    let cluster = Cluster::start(binary.clone(), NODES, SLOTS)?;
    // The floor is taken between Peerq's arrays, since a shared machine's speed drifts.
    let mut figures = measure(&cluster, &args, tasks, &mut || bare_rate(tasks).map(|rate| floor.push(rate)))?;
    if args.wants(Measure::List) {
        let squeue = || Ok((super::output_of(&mut cluster.linked("squeue"))?, " PD "));
        figures.insert(Measure::Squeue, time_listing(args.jobs, squeue)?);
        // This leaves out the jobs of the earlier measurements, which have ended.
        let sacct = || Ok((super::output_of(cluster.linked("sacct").arg("--starttime=now"))?, " PENDING "));
        figures.insert(Measure::Sacct, time_listing(args.jobs, sacct)?);
    }
    drop(cluster);
    if args.wants(Measure::List) {
        figures.insert(Measure::SacctOfEnded, time_sacct_of_ended(binary, args.jobs)?);
    }
    let mut columns = vec![("Peerq", figures)];
    if !args.alone {
        columns.push(("Slurm", measure(&start_slurm()?, &args, tasks.div_ceil(SLURM_SHRINK), &mut || Ok(()))?));
    }
    if let Some(binary) = &args.hyperqueue {
        columns.push(("HyperQueue", measure(&HyperQueue::start(binary)?, &args, tasks, &mut || Ok(()))?));
    }
    if args.wants(Measure::Array) {
        columns.push(("Fork and exec", [(Measure::Array, floor.into_iter().collect())].into()));
    }
    print(&columns, &args)?;
    args.plot.as_ref().map_or(Ok(()), |path| plot::save(path, &panels(&columns, &args)))
}

fn measure(
    scheduler: &dyn Scheduler,
    args: &Args,
    tasks: usize,
    after_array: &mut (dyn FnMut() -> Result<()> + Send),
) -> Result<Figures> {
    let mut figures = Figures::new();
    // The first job on a node is slower: it opens a ledger, makes cgroups or loads plugins.
    inside(scheduler, || Samples::take(NODES, |count| scheduler.start_latency(count)))?;
    if args.wants(Measure::Memory) {
        figures.extend(measure_idle(scheduler));
    }
    if args.wants(Measure::Start) {
        let starts = inside(scheduler, || Samples::take(args.submits, |count| scheduler.start_latency(count)))?;
        figures.insert(Measure::Start, starts);
    }
    if args.wants(Measure::Mpi) && scheduler.srun().is_some() {
        figures.insert(Measure::Mpi, inside(scheduler, || Samples::take(MPI_RUNS, |_| time_all_reduce(scheduler)))?);
    }
    if args.wants(Measure::Array) {
        let rate = |_| {
            let (ms, ()) = inside(scheduler, || timed(|| scheduler.run_array(tasks)))?;
            after_array().map(|()| tasks as f64 * 1e3 / ms)
        };
        figures.insert(Measure::Array, Samples::take(args.arrays, rate)?);
    }
    if args.wants(Measure::Submits) || args.wants(Measure::List) {
        figures.extend(measure_queue(scheduler, args)?);
    }
    Ok(figures)
}

/// From before `srun` is spawned until it has exited. Slurm serves MPICH only when it is told to.
fn time_all_reduce(scheduler: &dyn Scheduler) -> Result<f64> {
    sleep(Duration::from_secs(1));
    let (mut srun, ranks) = (scheduler.srun().context("it has no srun")?, NODES * SLOTS);
    srun.args(["--mpi=pmi2", &format!("--nodes={NODES}"), &format!("--ntasks={ranks}"), "python3", "-c"]);
    srun.args([include_str!("../../../tests/clients/mpi_sum.py"), "libmpich.so.12"]);
    srun.env("UCX_TLS", "sm,self");
    let (ms, printed) = timed(|| super::output_of(&mut srun))?;
    let right = printed.matches(&format!(" has {}", ranks * (ranks - 1) / 2)).count();
    ensure!(right == ranks, "only {right} ranks had the sum of all");
    Ok(ms)
}

fn measure_idle(scheduler: &dyn Scheduler) -> [(Measure, Samples); 3] {
    sleep(SETTLE);
    let pids = scheduler.processes();
    let before = processes::cpu_time(&pids);
    sleep(IDLE_SPAN);
    let percent = processes::cpu_time(&pids).saturating_sub(before).div_duration_f64(IDLE_SPAN) * 100.0;
    let [shared, resident] = [Memory::Proportional, Memory::Resident].map(|it| processes::mib(&pids, it));
    [(Measure::Memory, shared), (Measure::Resident, resident), (Measure::Cpu, percent)]
        .map(|(measure, value)| (measure, [value].into_iter().collect()))
}

/// Fills the nodes, and then submits jobs that must wait: a tenth from one shell, and the rest from several.
fn measure_queue(scheduler: &dyn Scheduler, args: &Args) -> Result<Figures> {
    let submit = |job: usize| scheduler.submit_sleeper(1 + job % SLOTS, &format!("job{job}"));
    inside(scheduler, || (0..NODES).try_for_each(|_| scheduler.submit_sleeper(SLOTS, "filler")))?;
    sleep(SETTLE);
    let each = args.jobs / 10 / SUBMIT_ROUNDS;
    let rate = |round| Ok(each as f64 * 1e3 / timed(|| (round * each..).take(each).try_for_each(submit))?.0);
    let mut figures = Figures::from([(Measure::Submits, inside(scheduler, || Samples::take(SUBMIT_ROUNDS, rate))?)]);
    if args.wants(Measure::List) {
        thread::scope(|scope| {
            let share = |first| move || inside(scheduler, || (first..args.jobs).step_by(SLOTS).try_for_each(submit));
            let shells: Vec<_> = (each * SUBMIT_ROUNDS..).take(SLOTS).map(|first| scope.spawn(share(first))).collect();
            shells.into_iter().try_for_each(|shell| shell.join().ok().context("a shell panicked")?)
        })?;
        sleep(SETTLE);
        figures.insert(Measure::List, inside(scheduler, || time_listing(args.jobs, || scheduler.list()))?);
    }
    Ok(figures)
}

fn time_sacct_of_ended(binary: PathBuf, jobs: usize) -> Result<Samples> {
    let cluster = Cluster::start(binary, NODES, SLOTS)?;
    backlog::run_many(&cluster, jobs)?;
    let sacct = || super::output_of(cluster.linked("sacct").arg("--starttime=now-1day"));
    let is_empty = |listing: String| listing.lines().count() == 1;
    await_that("the jobs to end", || super::output_of(&mut cluster.linked("squeue")).is_ok_and(is_empty))?;
    sleep(SETTLE);
    time_listing(jobs, || Ok((sacct()?, ".batch ")))
}

/// From before the spawn until the last line has been read.
fn time_listing(jobs: usize, list: impl Fn() -> Result<(String, &'static str)>) -> Result<Samples> {
    Samples::take(LISTINGS, |_| {
        let (ms, (listing, mark)) = timed(&list)?;
        let waiting = listing.matches(mark).count();
        ensure!(waiting == jobs, "{waiting} jobs were listed as{mark}instead of {jobs}");
        Ok(ms)
    })
}

/// Works on a thread of its own, which the scheduler may move into its namespaces.
fn inside<T: Send>(scheduler: &dyn Scheduler, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let entered = || scheduler.enter().and_then(|()| work());
    thread::scope(|scope| scope.spawn(entered).join().ok().context("a measurement panicked")?)
}

/// What the machine can do with no scheduler, as many at a time as the cluster has slots.
fn bare_rate(tasks: usize) -> Result<f64> {
    let each = tasks.div_ceil(NODES * SLOTS);
    let slot = move || {
        let mut command = plain_command("/bin/true");
        (0..each).try_for_each(|_| command.status().map(drop))
    };
    let (ms, ()) = timed(|| {
        let slots: Vec<_> = (0..NODES * SLOTS).map(|_| thread::spawn(slot)).collect();
        slots.into_iter().try_for_each(|slot| Ok(slot.join().ok().context("a slot panicked")??))
    })?;
    Ok((each * NODES * SLOTS) as f64 * 1e3 / ms)
}

fn print(columns: &[(&str, Figures)], args: &Args) -> Result<()> {
    println!(
        "{NODES} nodes of {SLOTS} slots, on {} cores. Medians, with their spread.\n",
        thread::available_parallelism()?
    );
    let names: Vec<&str> = columns.iter().map(|(name, _)| *name).collect();
    println!("| | {} | Peerq's ratio to |\n|{}", names.join(" | "), "---|".repeat(columns.len() + 2));
    for (measure, ours) in &columns[0].1 {
        let theirs = if LINKED_LISTS.contains(measure) { Measure::List } else { *measure };
        let cells = columns.iter().map(|(_, figures)| figures.get(measure).map(Samples::to_string).unwrap_or_default());
        let ratio = |(name, figures): &(&str, Figures)| {
            Some(format!("{name} {}", rounded(ours.median() / figures.get(&theirs)?.median())))
        };
        let ratios: Vec<String> = columns[1..].iter().filter_map(ratio).collect();
        println!("| {} | {} | {} |", measure.title(args), cells.collect::<Vec<_>>().join(" | "), ratios.join(", "));
    }
    Ok(())
}

fn panels(columns: &[(&str, Figures)], args: &Args) -> Vec<Panel> {
    let panel = |measure: Measure| {
        let bar = |(name, figures): &(&str, Figures)| {
            Some((name.to_string(), figures.get(&measure)?.median(), *name == columns[0].0))
        };
        Panel { title: measure.title(args), bars: columns.iter().filter_map(bar).collect() }
    };
    [Measure::Start, Measure::Array, Measure::Submits, Measure::List].into_iter().map(panel).collect()
}
