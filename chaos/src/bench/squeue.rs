//! How long `squeue` takes over a long queue, in Peerq and in Slurm on the same machine.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{NODES, SLOTS, build_release, cluster::Cluster, percentile, sorted};
use crate::slurm::{Node, Slurm};

/// For the scheduler to finish with the last submits.
const REST: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// The binary to measure [default: the release build, which is first brought up to date]
    #[arg(long)]
    binary: Option<PathBuf>,
    /// Jobs that wait behind those that fill the nodes. None is an array
    #[arg(long, default_value_t = 10_000)]
    jobs: usize,
    /// Times to run each `squeue`
    #[arg(long, default_value_t = 21, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Leave Slurm out
    #[arg(long)]
    alone: bool,
}

pub fn main(args: Args) -> Result<()> {
    let cluster = Cluster::start(args.binary.clone().map_or_else(build_release, Ok)?, NODES, SLOTS)?;
    println!("squeue over {} waiting jobs, on {} cores", args.jobs, thread::available_parallelism()?);
    measure("Peerq", &args, &|name| cluster.linked(name))?;
    drop(cluster);
    if !args.alone {
        let names: Vec<String> = (0..NODES).map(|node| format!("n{node}")).collect();
        let nodes: Vec<_> =
            names.iter().map(|name| Node { name, cpus: SLOTS as u32, mem_mib: 4096, gpus: &[] }).collect();
        let slurm = Slurm::start(
            &nodes,
            &format!("MaxJobCount={}\nPartitionName=main Nodes=ALL Default=YES", args.jobs + 1000),
        )?;
        let command = |name: &str| slurm.command(name, Path::new("/tmp"));
        measure("Slurm", &args, &command)?;
        let entering = (0..args.runs).map(|_| Ok(time(command("true"))?.0)).collect::<Result<_>>()?;
        println!("of Slurm's time, {:.0} ms go to entering its namespaces", percentile(&sorted(entering), 50));
    }
    Ok(())
}

fn measure(scheduler: &str, args: &Args, command: &(dyn Fn(&str) -> Command + Sync)) -> Result<()> {
    let submit = |cpus: usize, name: usize| {
        let mut sbatch = command("sbatch");
        sbatch.args(["-o", "/dev/null", "--mem", "100", "-t", "600", "--wrap", "exec sleep 36000"]);
        let output = sbatch.args([format!("-c{cpus}"), format!("-Jjob{name}")]).output()?;
        ensure!(output.status.success(), "{scheduler}'s sbatch: {}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    };
    (0..NODES).try_for_each(|node| submit(SLOTS, node))?;
    thread::sleep(REST);
    thread::scope(|scope| {
        let share =
            |first: usize| move || (first..args.jobs).step_by(SLOTS).try_for_each(|job| submit(1 + job % SLOTS, job));
        let submitters: Vec<_> = (0..SLOTS).map(|first| scope.spawn(share(first))).collect();
        submitters.into_iter().try_for_each(|submitter| submitter.join().ok().context("a submitter panicked")?)
    })?;
    thread::sleep(REST);
    let run = |_| {
        let (ms, listing) = time(command("squeue"))?;
        let waiting = listing.matches(" PD ").count();
        ensure!(waiting == args.jobs, "{scheduler} listed {waiting} waiting jobs");
        Ok(ms)
    };
    let times = sorted((0..args.runs).map(run).collect::<Result<_>>()?);
    let [least, median, most] = [0, 50, 100].map(|rank| percentile(&times, rank));
    println!("{scheduler}: median {median:.0} ms, from {least:.0} to {most:.0}, in {} runs", args.runs);
    Ok(())
}

/// Milliseconds from before the spawn until all of its output has been read.
fn time(mut command: Command) -> Result<(f64, String)> {
    let began = Instant::now();
    let output = command.stderr(Stdio::inherit()).output()?;
    Ok((began.elapsed().as_secs_f64() * 1e3, String::from_utf8(output.stdout)?))
}
