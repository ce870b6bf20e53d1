//! How fast a key comes back from a terminal on another node, and a file from its disk.

use std::{
    fs::{self, File},
    io::{Read, Write},
    path::PathBuf,
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{
    pty::openpty,
    sys::{
        resource::{UsageWho, getrusage},
        termios::{LocalFlags, tcgetattr},
    },
};

use super::{NODES, SLOTS, build_release, cluster::Cluster, processes::Memory, samples::Samples};

const KEYS: usize = 500;
const FETCHES: usize = 5;
/// As between a fast typist's keys, so that each finds every process asleep.
const KEY_PAUSE: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    /// The binary to measure [default: the release build, which is first brought up to date]
    #[arg(long)]
    binary: Option<PathBuf>,
    /// The size of the file to fetch
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..))]
    megabytes: u32,
}

pub fn main(args: Args) -> Result<()> {
    let cluster = Cluster::start(args.binary.map_or_else(build_release, Ok)?, NODES, SLOTS)?;
    // It writes the time ten times a second, and would be frozen if a renewal of its short lease came late.
    let ticking = "while :; do date +%s%3N; sleep 0.1; done >ticks";
    let watch = cluster.ask(0, &["submit", "--on", "n1", "--lease", "2s", "--", "sh", "-c", ticking])?;
    let fill = format!("head -c {}000000 /dev/urandom >result", args.megabytes);
    let id = cluster.ask(0, &["submit", "--on", "n1", "--", "sh", "-c", &fill])?;
    cluster.ask(0, &["wait", &id])?;

    let rates = Samples::take(FETCHES, |_| fetch_rate(&cluster, &id))?;
    println!("{FETCHES} fetches of {} MB, in MB/s: {rates}", args.megabytes);
    let (client_kib, daemon_mib) =
        (getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss(), cluster.max_daemon_mib(Memory::PeakResident));
    println!("peak memory: {} MiB in a client, {daemon_mib:.0} MiB in a daemon", client_kib >> 10);
    let ticks: Vec<u64> = fs::read_to_string(cluster.work().join("ticks"))?.lines().flat_map(str::parse).collect();
    let longest = ticks.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).max().context("no ticks")?;
    println!("longest gap in a job that ticks every 100 ms on a 2 s lease: {longest} ms");

    for (verb, words) in [("exec", &["exec", &watch, "--", "cat"][..]), ("run", &["run", "--on", "n1", "--", "cat"])] {
        println!("the echoes of {KEYS} keys through `{verb}`, in ms: {}", echo_millis(&cluster, words)?);
    }
    Ok(())
}

fn fetch_rate(cluster: &Cluster, id: &str) -> Result<f64> {
    let (began, copy) = (Instant::now(), cluster.work().join("copy/result"));
    cluster.ask(0, &["fetch", id, "result", "--into", "copy"])?;
    let (took, size) = (began.elapsed(), copy.metadata()?.len());
    ensure!(size == cluster.work().join("result").metadata()?.len(), "the copy is not whole");
    fs::remove_file(copy)?;
    Ok(size as f64 / 1e6 / took.as_secs_f64())
}

fn echo_millis(cluster: &Cluster, words: &[&str]) -> Result<Samples> {
    let pair = openpty(None, None)?;
    let side = || pair.slave.try_clone().map(Stdio::from);
    let mut client = cluster.command(0, words).stdin(side()?).stdout(side()?).stderr(side()?).spawn()?;
    // Until the client has made it raw, the echo would be this terminal's own.
    while tcgetattr(&pair.slave)?.local_flags.contains(LocalFlags::ECHO) {
        ensure!(client.try_wait()?.is_none(), "peerq {} ended", words.join(" "));
        thread::sleep(KEY_PAUSE);
    }
    let mut keyboard = File::from(pair.master);
    let press = |_| {
        thread::sleep(KEY_PAUSE);
        let (began, mut seen) = (Instant::now(), [0]);
        keyboard.write_all(b"k")?;
        while seen != *b"k" {
            keyboard.read_exact(&mut seen)?;
        }
        Ok(began.elapsed().as_secs_f64() * 1e3)
    };
    let echoes = (0..KEYS).map(press).collect();
    client.kill().and_then(|()| client.wait())?;
    echoes
}
