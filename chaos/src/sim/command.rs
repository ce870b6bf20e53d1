//! `peerq-chaos sim`: replays one seed or scenario, or sweeps many seeds.

use std::{
    fs,
    ops::Range,
    panic,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use anyhow::{Context, Result, bail, ensure};

use super::{Detail, SimReport, Tally, Twist, replay, replay_command, run, shrink};
use crate::breaks::{self, Break};

#[derive(clap::Args)]
pub struct Args {
    /// Replays this seed, and prints its story
    #[arg(long, conflicts_with = "seeds")]
    seed: Option<u64>,
    /// Sweeps the seeds from A up to, and not including, B
    #[arg(long, value_name = "A..B", value_parser = parse_range)]
    seeds: Option<Range<u64>>,
    /// Plays this file instead of the seed's own plan
    #[arg(long, value_name = "FILE", conflicts_with_all = ["broken", "garble"])]
    scenario: Option<PathBuf>,
    /// Writes the run as a scenario, made as short as it can be if it failed
    #[arg(long, value_name = "FILE", conflicts_with = "seeds")]
    save: Option<PathBuf>,
    /// Adds every message but the pings to the story
    #[arg(long, conflicts_with = "seeds")]
    messages: bool,
    /// Turns on a deliberate break
    #[arg(long = "break", value_name = "NAME", value_parser = breaks::named, conflicts_with = "garble")]
    broken: Option<Break>,
    /// Alters messages at random, and checks only that no peer panics, spins or spoils its store
    #[arg(long)]
    garble: bool,
}

pub fn main(args: Args) -> Result<()> {
    let twist = args.broken.map_or(if args.garble { Twist::Garbled } else { Twist::None }, Twist::Broken);
    let read = |path: &PathBuf| fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    let scenario = args.scenario.as_ref().map(read).transpose()?;
    let play = |seed, detail| match &scenario {
        Some(scenario) => replay(scenario, seed, detail),
        None => run(seed, twist, detail),
    };
    let command = |seed| {
        let file = args.scenario.as_ref().map(|path| format!(" --scenario {}", path.display()));
        replay_command(seed, twist) + &file.unwrap_or_default()
    };
    if args.seeds.is_some() || (args.seed.is_none() && scenario.is_none() && args.save.is_none()) {
        return sweep(args.seeds.clone().unwrap_or(0..1000), play, command);
    }
    let seed = args.seed.unwrap_or(0);
    let report = play(seed, if args.messages { Detail::Messages } else { Detail::Story });
    report.story.iter().for_each(|line| println!("{line}"));
    if let Some(path) = &args.save {
        save(&report, seed, path)?;
    }
    let Some(violation) = report.violation else {
        println!("passed");
        return Ok(());
    };
    bail!("{violation}\n  replay{}: {}", at_commit(), command(seed))
}

fn sweep(seeds: Range<u64>, play: impl Fn(u64, Detail) -> SimReport, command: impl Fn(u64) -> String) -> Result<()> {
    let (started, mut tally, mut passed, mut failed) = (Instant::now(), Tally::default(), 0, 0);
    for seed in seeds {
        let report = play(seed, Detail::Nothing);
        tally.add(&report.tally);
        if let Some(violation) = report.violation {
            println!("seed {seed} failed: {violation}\n  replay{}: {}", at_commit(), command(seed));
            failed += 1;
        } else {
            passed += 1;
        }
    }
    println!("{tally}\n{passed} seeds passed and {failed} failed, in {:.1} s", started.elapsed().as_secs_f64());
    let remedy = "a replay command with `--save FILE`, which writes a short scenario";
    ensure!(failed == 0, peerq_model::Error::failed("a check failed").remedy(remedy));
    Ok(())
}

fn save(report: &SimReport, seed: u64, path: &Path) -> Result<()> {
    let mut lines = report.scenario.clone();
    if !lines.iter().any(|line| line.starts_with("seed ")) {
        lines.insert(0, format!("seed {seed}"));
    }
    if let Some(violation) = &report.violation {
        // The same panic would be printed at every try.
        panic::set_hook(Box::new(|_| {}));
        lines = shrink(lines, violation.check);
        let shortest = replay(&lines.join("\n"), seed, Detail::Nothing).violation;
        drop(panic::take_hook());
        lines.insert(0, format!("# {}", shortest.as_ref().unwrap_or(violation).to_string().replace('\n', " ")));
    }
    fs::write(path, lines.join("\n") + "\n").with_context(|| format!("cannot write {}", path.display()))
}

/// A seed means something else once the code has changed.
fn at_commit() -> String {
    let output =
        Command::new("git").args(["-C", env!("CARGO_MANIFEST_DIR"), "describe", "--always", "--dirty"]).output();
    let commit = output.ok().filter(|output| output.status.success());
    commit.map_or_else(String::new, |output| format!(" at {}", String::from_utf8_lossy(&output.stdout).trim()))
}

fn parse_range(text: &str) -> Result<Range<u64>> {
    let ends = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    ends.filter(|range| !range.is_empty()).context("give two rising numbers, such as 0..1000")
}
