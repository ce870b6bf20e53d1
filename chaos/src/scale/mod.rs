//! How Peerq behaves in large clusters: real peers on a modelled network.

mod cluster;
pub mod finished;
mod network;
mod trials;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

pub use self::trials::{Figures, Starts, Upkeep, measure};
use crate::bench::plot::{self, Panel};

const SPREAD_TARGET_MS: u64 = 2000;
const IDLE_TARGET_BYTES: f64 = 20_000.0;
const CLAIMS_TARGET: f64 = 2.0;

#[derive(clap::Args)]
pub struct Args {
    /// The sizes of cluster. Memory grows with the square: 1,000 nodes take about 5 GiB
    #[arg(long, value_delimiter = ',', default_value = "100,1000", value_parser = clap::value_parser!(u16).range(2..=2000))]
    nodes: Vec<u16>,
    /// Jobs of each trial
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    jobs: u32,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Draws the figures into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<()> {
    let mut sizes = Vec::new();
    for nodes in args.nodes {
        let figures = measure(nodes.into(), args.jobs as usize, args.seed).with_context(|| format!("{nodes} nodes"))?;
        report(&figures);
        sizes.push(figures);
    }
    if let Some(path) = &args.plot {
        plot::save(path, &panels(&sizes))?;
    }
    let misses: Vec<String> = sizes.iter().flat_map(Figures::misses).collect();
    ensure!(misses.is_empty(), "{}", misses.join("\n"));
    Ok(())
}

impl Figures {
    /// The targets that were missed.
    pub fn misses(&self) -> Vec<String> {
        let all_starts = || self.flat_out.iter().map(|(_, starts)| starts).chain([&self.steady]);
        let targets = [
            (self.spread_ms <= SPREAD_TARGET_MS, "a change spreads too slowly"),
            (self.idle.max_bytes < IDLE_TARGET_BYTES, "an idle node sends too much"),
            (all_starts().all(|starts| starts.claims_each < CLAIMS_TARGET), "a start takes too many claims"),
            (
                self.flat_out.is_sorted_by(|few, more| few.1.per_second < more.1.per_second),
                "more origins start no more",
            ),
        ];
        targets
            .iter()
            .filter(|(is_met, _)| !is_met)
            .map(|(_, miss)| format!("at {} nodes, {miss}", self.nodes))
            .collect()
    }
}

fn panels(sizes: &[Figures]) -> [Panel; 4] {
    let panel = |title: &str, figure: fn(&Figures) -> f64| Panel {
        title: title.into(),
        bars: sizes.iter().map(|it| (format!("{} simulated nodes", it.nodes), figure(it), true)).collect(),
    };
    [
        panel("An idle node sends, KB/s", |it| it.idle.mean_bytes / 1e3),
        panel("A change reaches 99%, ms", |it| it.spread_ms as f64),
        panel("Claims for a start", |it| it.steady.claims_each),
        panel("A node sends for a job, KB", |it| it.steady.bytes_each / 1e3),
    ]
}

fn report(figures: &Figures) {
    println!("\n{} nodes. A change reaches 99% of them in {} ms.\n", figures.nodes, figures.spread_ms);
    println!(
        "| No job starts | A node sends, KB/s | At most | CPU, µs/s | Connections, at most |\n|---|---|---|---|---|"
    );
    for (name, upkeep) in [("Idle", &figures.idle), ("Every GPU's use changes", &figures.working)] {
        let Upkeep { mean_bytes, max_bytes, cpu, max_connections } = upkeep;
        println!(
            "| {name} | {:.1} | {:.1} | {} | {max_connections} |",
            mean_bytes / 1e3,
            max_bytes / 1e3,
            cpu.as_micros()
        );
    }
    println!(
        "\n| Submits | Starts a second | Wait, ms | p99 | Claims a start | KB a job and node | CPU, µs a job and node | Connections, at most |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let flat_out = figures.flat_out.iter().map(|(origins, starts)| (format!("Flat out, from {origins}"), starts));
    for (name, starts) in [("Steady, from all".into(), &figures.steady)].into_iter().chain(flat_out) {
        let Starts { per_second, claims_each, waits_ms: [median, p99], bytes_each, cpu_each, max_connections } = starts;
        let (kilobytes, micros) = (bytes_each / 1e3, cpu_each.as_micros());
        println!(
            "| {name} | {per_second:.0} | {median} | {p99} | {claims_each:.2} | {kilobytes:.1} | {micros} | {max_connections} |"
        );
    }
}
