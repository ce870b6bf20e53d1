//! Replays one workload through real peers and through an ideal central scheduler, and compares them.

mod ideal;
mod plot;
mod score;
mod workload;

use std::{path::PathBuf, thread};

use anyhow::{Context, Result, ensure};

pub use self::{
    score::{Comparison, Score},
    workload::Recipe,
};
use crate::replay::{
    peers,
    trace::{Trace, machine},
};

#[derive(clap::Args)]
pub struct Args {
    /// How many seeds to play, from 0
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    seeds: u64,
    /// Nodes, of eight GPUs each
    #[arg(long, default_value_t = 64, value_parser = clap::value_parser!(u16).range(4..=1000))]
    nodes: u16,
    /// Jobs of each seed
    #[arg(long, default_value_t = 6000, value_parser = clap::value_parser!(u32).range(100..=1_000_000))]
    jobs: u32,
    /// Draws the waits into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

pub fn main(args: Args) -> Result<()> {
    let recipe = |unlimited| Recipe { nodes: args.nodes.into(), jobs: args.jobs as usize, unlimited };
    let panels = thread::scope(|scope| {
        let playing = [("Every job has a time limit", 0.0), ("Half have none", 0.5)]
            .map(|(title, unlimited)| (title, scope.spawn(move || sweep(title, args.seeds, recipe(unlimited)))));
        let played = playing.map(|(title, thread)| Ok((title, thread.join().ok().context("a peer panicked")??)));
        played.into_iter().collect::<Result<Vec<_>>>()
    })?;
    if let Some(path) = &args.plot {
        plot::save(path, &panels).with_context(|| format!("cannot write {}", path.display()))?;
    }
    let misses: usize = panels.iter().map(|(title, comparison)| report(title, comparison)).sum();
    ensure!(misses == 0, "{misses} of the targets were missed");
    Ok(())
}

pub fn compare(seed: u64, recipe: Recipe) -> Result<Comparison> {
    let machines = (0..recipe.nodes).map(|node| machine(node, workload::GPUS_PER_NODE, "a100")).collect();
    let trace = Trace { machines, jobs: workload::generate(seed, recipe) };
    let starts = Vec::from_iter(peers::schedule(&trace, seed)?.iter().map(|run| run.start));
    let peerq = Score::of(&trace.jobs, &starts, recipe.nodes);
    let ideal = Score::of(&trace.jobs, &ideal::schedule(&trace.jobs, recipe.nodes), recipe.nodes);
    Ok(Comparison { share_gap: peerq.share_gap(&ideal), peerq, ideal })
}

fn sweep(title: &str, seeds: u64, recipe: Recipe) -> Result<Comparison> {
    let mut all = Comparison::default();
    for seed in 0..seeds {
        let one = compare(seed, recipe).with_context(|| format!("{title}, seed {seed}"))?;
        let (ours, theirs) = (one.peerq.mean_wait_minutes(), one.ideal.mean_wait_minutes());
        eprintln!("{title}, seed {seed}: a mean wait of {ours:.1} min, against {theirs:.1}");
        all.peerq.add(&one.peerq);
        all.ideal.add(&one.ideal);
        all.share_gap = all.share_gap.max(one.share_gap);
    }
    Ok(all)
}

/// Returns how many targets were missed. To do better than the ideal is no miss.
fn report(title: &str, Comparison { peerq, ideal, share_gap }: &Comparison) -> usize {
    let waits = |name, wait: fn(&Score) -> f64, most: f64| {
        let excess = 100.0 * (wait(peerq) / wait(ideal) - 1.0);
        (format!("{name} | {:.1} min | {:.1} min | {excess:+.1}% | {most}%", wait(peerq), wait(ideal)), excess <= most)
    };
    let (ours, theirs) = (peerq.utilisation_percent(), ideal.utilisation_percent());
    let rows = [
        (
            format!("GPU utilisation | {ours:.1}% | {theirs:.1}% | {:+.1} points | 2 points", ours - theirs),
            ours >= theirs - 2.0,
        ),
        waits("Mean wait", Score::mean_wait_minutes, 10.0),
        waits("Mean wait of the largest jobs", Score::largest_wait_minutes, 25.0),
        (format!("A user's share, at worst | | | {share_gap:.1} points | 5 points"), *share_gap <= 5.0),
    ];
    println!("\n| {title} | Peerq | Ideal | Difference | Allowed |\n|---|---|---|---|---|");
    rows.iter().for_each(|(row, is_met)| println!("| {row}{} |", if *is_met { "" } else { ", missed" }));
    rows.iter().filter(|(_, is_met)| !is_met).count()
}
