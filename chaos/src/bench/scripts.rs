//! What jobs with large scripts cost a node while they wait.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};
use clap::value_parser;
use peerq_gossip::Random;
use rand::{Rng, SeedableRng, distr::Alphanumeric};

use super::{
    NODES, SLOTS, build_release,
    cluster::Cluster,
    processes::Memory,
    samples::{Samples, timed},
};

#[derive(clap::Args)]
pub struct Args {
    /// The binary to measure [default: the release build, which is first brought up to date]
    #[arg(long)]
    binary: Option<PathBuf>,
    /// How many jobs wait, each with a script that no other has
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u16).range(1..))]
    jobs: u16,
    /// The size of each script
    #[arg(long, default_value_t = 500, value_parser = value_parser!(u16).range(1..=4000))]
    kilobytes: u16,
}

pub fn main(Args { binary, jobs, kilobytes }: Args) -> Result<()> {
    let mut cluster = Cluster::start(binary.map_or_else(build_release, Ok)?, NODES, SLOTS)?;
    println!("| {jobs} jobs with scripts of {kilobytes} KB | Peak memory of a daemon, MiB |\n|---|---:|");
    let row =
        |cluster: &Cluster, what: &str| println!("| {what} | {:.0} |", cluster.max_daemon_mib(Memory::PeakResident));
    row(&cluster, "Before the first");

    let submit = |number| timed(|| submit_held(&cluster, number, usize::from(kilobytes) * 1000));
    let (millis, ids): (Vec<f64>, Vec<String>) = (0..jobs.into()).map(submit).collect::<Result<_>>()?;
    row(&cluster, &format!("All wait, each written and submitted in {} ms", Samples::from_iter(millis)));
    cluster.check_calm()?;

    (0..NODES).try_for_each(|node| cluster.restart(node))?;
    cluster.await_all_up()?;
    row(&cluster, "They still wait, after a restart of every node");

    let ids = Vec::from_iter(ids.iter().map(String::as_str));
    cluster.ask(0, &[&["release"], &ids[..]].concat())?;
    cluster.ask(0, &[&["wait"], &ids[..]].concat())?;
    for (number, id) in ids.iter().enumerate() {
        let printed = fs::read_to_string(cluster.work().join(format!("{id}.out")))?;
        ensure!(printed.trim() == number.to_string(), "job {id} did not run its own script");
    }
    row(&cluster, "All have run, each with its own script");
    Ok(())
}

/// The script prints `number`, and the rest of it is random.
pub(super) fn submit_held(cluster: &Cluster, number: usize, bytes: usize) -> Result<String> {
    let filler = Random::seed_from_u64(number as u64).sample_iter(Alphanumeric);
    let script = format!("#!/bin/sh\nexec echo {number}\n#").into_bytes().into_iter().chain(filler).take(bytes);
    fs::write(cluster.work().join("script.sh"), Vec::from_iter(script))?;
    cluster.ask(0, &["submit", "--hold", "--output", "%j.out", "script.sh"])
}
