//! What a year of ended jobs costs, and how soon it answers.
//!
//! Enough jobs really run to fill the queue and overflow it. Running them all would take too long, so the rest are
//! written straight into the archives, as copies of a real job's records with other users, times and sizes.

use std::{fs, path::PathBuf, sync::Arc, time::UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use peerq_api::{EndedJobs, history::Filter, request::ListJobs};
use peerq_gossip::{Random, WallTime};
use peerq_model::{
    AttemptRecord, ClaimId, GpuUse, JobKey, JobLabel, JobNumber, JobRecord, LedgerId, Position, Record, RecordBatch,
};
use peerq_node::ArchiveFile;
use rand::{Rng, SeedableRng};

use super::{
    NODES, SLOTS, backlog, build_release,
    cluster::{Cluster, await_that},
    output_of,
    processes::Memory,
    samples::{Samples, timed},
};

/// Many times what the queue keeps, so that its memory has stopped growing.
const REAL_JOBS: u64 = 15_000;
/// The queue's own limit, and a full open ledger on each node.
const KEPT_JOBS: usize = 2000 + NODES * LEDGER_JOBS as usize;
const USERS: u64 = 50;
const YEAR_MS: u64 = 365 * 86_400_000;
const LEDGER_JOBS: u64 = 1000;
const GPU_TYPES: [&str; 3] = ["a100", "h100", "l40s"];

#[derive(clap::Args)]
pub struct Args {
    /// The binary to measure [default: the release build, which is first brought up to date]
    #[arg(long)]
    binary: Option<PathBuf>,
    /// How many separate jobs have ended
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u64).range(2 * REAL_JOBS..))]
    jobs: u64,
}

pub fn main(Args { binary, jobs }: Args) -> Result<()> {
    let mut cluster = Cluster::start(binary.map_or_else(build_release, Ok)?, NODES, SLOTS)?;
    backlog::run_many(&cluster, REAL_JOBS as usize)?;
    let unfinished = ListJobs { filter: Filter::default(), ended: EndedJobs::None, latest: None, is_brief: false };
    await_that("the jobs to end", || cluster.count_jobs(0, &unfinished).is_ok_and(|count| count == 0))?;
    let recent = ListJobs { ended: EndedJobs::Recent, ..unfinished };
    await_that("the queue to shrink", || cluster.count_jobs(0, &recent).is_ok_and(|it| it <= KEPT_JOBS))?;
    let mib = |cluster: &Cluster| cluster.max_daemon_mib(Memory::PeakResident);
    let burst_mib = mib(&cluster);
    (0..NODES).try_for_each(|node| cluster.ask(node, &["history"]).map(drop))?;
    (0..NODES).try_for_each(|node| cluster.kill(node))?;
    add_year(&mut ArchiveFile::open(&cluster.dir(0))?, jobs - REAL_JOBS)?;
    for node in 1..NODES {
        drop(fs::remove_file(cluster.dir(node).join("records.db-wal")));
        fs::copy(cluster.dir(0).join("records.db"), cluster.dir(node).join("records.db"))?;
    }
    nix::unistd::sync();
    (0..NODES).try_for_each(|node| cluster.restart(node))?;
    cluster.await_all_up()?;

    println!("| With {jobs} ended jobs | Median (spread) |\n|---|---|");
    let id = |round: usize| number_of((round as u64 * 7_368_787) % (jobs - REAL_JOBS)).to_string();
    let time = |what: &str, rounds, ask: &dyn Fn(usize) -> Result<String>, lines: usize| -> Result<()> {
        let samples = Samples::take(rounds, |round| {
            let (millis, printed) = timed(|| ask(round))?;
            ensure!(printed.lines().count() >= lines, "{what} printed too little: {printed}");
            Ok(millis)
        })?;
        println!("| {what}, ms | {samples} |");
        Ok(())
    };
    let peerq = |round: usize, line: String| cluster.ask(round % NODES, &Vec::from_iter(line.split(' ')));
    let sacct = |words: &[&str]| output_of(cluster.linked("sacct").args(words));
    time("`show`", 200, &|round| peerq(round, format!("show {}", id(round))), 5)?;
    time("`sacct -j`", 200, &|round| sacct(&["-j", &id(round + 200)]), 3)?;
    let month = |round| peerq(round, format!("history --user user{round} --since 30d --limit 1000000"));
    time("One user's month of `history`", 30, &month, (jobs / USERS / 30) as usize)?;
    time("A year's `usage`", 15, &|round| peerq(round, "usage --since 365d".into()), USERS as usize)?;
    time("`jobs --all --user`, the latest 10,000", 9, &|it| peerq(it, format!("jobs --all --user user{it}")), 100)?;
    time("`history --name` that matches nothing", 3, &|it| peerq(it, "history --name none* --json".into()), 1)?;
    println!("| Peak memory of a daemon, MiB | {:.0} |", mib(&cluster));
    println!("| The same, earlier, while {REAL_JOBS} jobs were submitted at full speed | {burst_mib:.0} |");
    println!("| `records.db`, MiB | {} |", fs::metadata(cluster.dir(0).join("records.db"))?.len() >> 20);

    let (usage, heir) = (cluster.ask(0, &["usage", "--csv"])?, cluster.add()?);
    cluster.await_all_up()?;
    let (millis, _) = timed(|| cluster.ask(0, &["leave"]))?;
    ensure!(cluster.ask(heir, &["usage", "--csv"])? == usage, "the usage has changed");
    println!("| `leave`, which hands every record to a new node, s | {:.0} |", millis / 1e3);
    println!("| Peak memory of a daemon after that, MiB | {:.0} |", mib(&cluster));
    Ok(())
}

fn number_of(count: u64) -> JobNumber {
    JobNumber::new(REAL_JOBS + 1 + count, 1)
}

fn add_year(file: &mut ArchiveFile, jobs: u64) -> Result<()> {
    let real = file.read(&file.coverage().clone())?.0.records;
    let job = real.iter().find_map(|(_, it)| if let Record::Job(job) = it { Some(job) } else { None });
    let attempt = real.iter().find_map(|(_, it)| if let Record::Attempt(it) = it { Some(it) } else { None });
    let (job, attempt) = job.zip(attempt).context("the jobs left no records")?;
    let (mut random, now) = (Random::seed_from_u64(1), UNIX_EPOCH.elapsed()?.as_millis() as u64);
    for first in (0..jobs).step_by(LEDGER_JOBS as usize) {
        let ledger = LedgerId(1 + first / LEDGER_JOBS);
        let mut batch = RecordBatch { positions: Position::of_ledgers(ledger, ledger).into(), records: Vec::new() };
        for count in first..jobs.min(first + LEDGER_JOBS) {
            let key = JobKey { ledger, index: (count - first) as u16 };
            let ended = WallTime(now - YEAR_MS + (u128::from(YEAR_MS) * u128::from(count) / u128::from(jobs)) as u64);
            for record in vary((job, attempt), key, count, ended, &mut random) {
                batch.records.push((Position { stream: ledger.0, number: batch.records.len() as u64 }, record));
            }
        }
        file.add_records(&batch, &[])?;
    }
    Ok(())
}

/// It waited up to an hour, and ran from a second to three days, with up to four GPUs.
fn vary(
    real: (&JobRecord, &AttemptRecord),
    key: JobKey,
    count: u64,
    ended: WallTime,
    random: &mut Random,
) -> [Record; 2] {
    let (mut job, mut attempt) = (real.0.clone(), real.1.clone());
    let (user, span_ms) = (random.random_range(0..USERS), 10f64.powf(random.random_range(3.0..8.4)) as u64);
    let (started, info) = (WallTime(ended.0 - span_ms), Arc::make_mut(&mut job.summary.info));
    (info.number, info.submitted) = (number_of(count), WallTime(started.0 - random.random_range(0..3_600_000)));
    (info.user.name, info.request.name) = (format!("user{user}"), format!("sweep-{count}"));
    let payer = &mut Arc::make_mut(&mut info.request.class).payer;
    (payer.user, payer.account) = (info.user.name.clone(), Some(format!("lab{}", user % 8)));
    (attempt.job, attempt.label, attempt.claim) = (key, JobLabel::of(info), ClaimId(1 << 50 | count));
    (job.summary.key, job.summary.started, job.summary.ended) = (key, Some(started), Some(ended));

    let gpu =
        GpuUse { mem_mib: 80 << 10, mean_use_percent: Some(random.random_range(0.0..100.0)), ..GpuUse::default() };
    let details = &mut attempt.details;
    details.gpus = vec![(GPU_TYPES[random.random_range(0..3)].into(), gpu); random.random_range(0..=4)];
    (details.started, details.ended, details.span_ms) = (started, ended, span_ms);
    [Record::Attempt(attempt.into()), Record::Job(job.into())]
}
