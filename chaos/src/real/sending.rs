//! `peerq-chaos bench-send`: what `--send` costs its origin, on links of a given speed.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::Path,
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::value_parser;

use super::{
    command::Binary,
    lab::{CORES, Lab, now, until},
};
use crate::check::SECOND;

const MIB: u64 = 1 << 20;
/// For the store, and for the room that a node keeps free.
const SPARE_DISK_BYTES: u64 = 2 << 30;

#[derive(clap::Args)]
pub struct Args {
    /// The size of the random file to send
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u64).range(1..=2048))]
    mib: u64,
    /// How many nodes run the job, besides its origin [default: 16 at 1,000 Mbit/s, and then 1 at 20 Mbit/s]
    #[arg(long, value_parser = value_parser!(u8).range(1..=99))]
    nodes: Option<u8>,
    /// The speed of every link, in each direction
    #[arg(long, requires = "nodes", default_value_t = 1000, value_parser = value_parser!(u32).range(1..=100_000))]
    mbit: u32,
    #[command(flatten)]
    binary: Binary,
}

pub fn main(args: Args) -> Result<()> {
    let binary = &args.binary.path()?;
    println!(
        "| Files | Nodes | Links, Mbit/s | Acknowledged, s | First start, s | Last start, s | Copies that the origin sent |"
    );
    println!("|---|---:|---:|---:|---:|---:|---:|");
    for (nodes, mbit) in args.nodes.map_or(vec![(16, 1000), (1, 20)], |nodes| vec![(nodes.into(), args.mbit)]) {
        // A lab takes over its thread's namespaces.
        let measured = thread::scope(|scope| scope.spawn(|| measure(binary, args.mib, nodes, mbit)).join());
        measured.map_err(|_| anyhow!("the benchmark panicked"))??;
    }
    Ok(())
}

fn measure(binary: &Path, mib: u64, nodes: usize, mbit: u32) -> Result<()> {
    let mut lab = Lab::build_with_disks(binary, nodes + 1, 4 * mib * MIB + SPARE_DISK_BYTES)?;
    lab.found()?;
    for machine in &lab.machines {
        machine.limit_bandwidth(Some(mbit * 1000))?;
        machine.limit_sending(mbit * 1000)?;
    }
    let files = lab.witness.dir.join("files");
    fs::create_dir(&files)?;
    io::copy(&mut File::open("/dev/urandom")?.take(mib * MIB), &mut File::create(files.join("data"))?)?;
    for (round, name) in [format!("{mib} MiB of random bytes"), "The same again".into()].iter().enumerate() {
        let before = lab[0].sent_bytes()?;
        let [acknowledged, first, last] = send(&lab, &files, &lab.witness.dir.join(format!("starts{round}")))?;
        let copies = (lab[0].sent_bytes()? - before) as f64 / (mib * MIB) as f64;
        println!("| {name} | {nodes} | {mbit} | {acknowledged:.1} | {first:.1} | {last:.1} | {copies:.2} |");
    }
    Ok(())
}

/// Runs one task on each node but the origin. Returns the seconds until the submit was acknowledged, until the first
/// task started, and until the last did.
fn send(lab: &Lab, files: &Path, starts: &Path) -> Result<[f64; 3]> {
    fs::create_dir(starts)?;
    let (origin, nodes) = (&lab[0].client, lab.machines.len() - 1);
    // Each task holds its whole node until all have started, and only then takes CPU time to check its copy.
    let task = r#"echo $EPOCHREALTIME >"$1/$HOSTNAME"; until [[ -e $1.all ]]; do sleep 1; done; cmp data "$2/data""#;
    let on: String = lab.machines[1..].iter().map(|machine| format!("--on {} ", machine.client.name)).collect();
    let line = format!("submit --send data --array 1-{nodes} --cpus {CORES} --mem 256M {on}-- bash -c");
    let mut submit = origin.command(&Vec::from_iter(line.split(' ')));
    let began = now();
    let output = submit.args([task, "task"]).args([starts, files]).current_dir(files).output()?;
    ensure!(output.status.success(), "the submit failed: {}", String::from_utf8_lossy(&output.stderr));
    let acknowledged = now();
    until("every task to start", || Ok(fs::read_dir(starts)?.count() == nodes))?;
    File::create(starts.with_extension("all"))?;
    let state = origin.await_ending(str::from_utf8(&output.stdout)?.trim().parse()?)?;
    ensure!(state == "completed", "the job is {state}, so a node's copy of the file was not whole");

    let read =
        |entry: io::Result<fs::DirEntry>| Ok(fs::read_to_string(entry?.path())?.trim().replace('.', "").parse()?);
    let times: Vec<u64> = fs::read_dir(starts)?.map(read).collect::<Result<_>>()?;
    let (first, last) = times.iter().min().zip(times.iter().max()).context("no task started")?;
    Ok([acknowledged, *first, *last].map(|time| time.saturating_sub(began) as f64 / SECOND as f64))
}
