//! `peerq-chaos real`

use std::{path::PathBuf, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::value_parser;

use super::{Trial, run};
use crate::bench::build_release;

#[derive(clap::Args)]
pub struct Args {
    /// Fixes the faults and the jobs
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many faults to inject, about one every 4 s
    #[arg(long, default_value_t = 26, value_parser = value_parser!(u16).range(1..=1000))]
    faults: u16,
    /// How many machines to run, from 3 to 100
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u8).range(3..=100))]
    machines: u8,
    /// Where the timeline, the history and the logs go [default: target/faults/SEED]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    binary: Binary,
}

#[derive(clap::Args)]
pub struct Binary {
    /// The `peerq` to test [default: a release build, made now]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

impl Binary {
    pub fn path(self) -> Result<PathBuf> {
        self.binary.map_or_else(build_release, Ok)
    }
}

pub fn main(args: Args) -> Result<()> {
    let trial = Trial { seed: args.seed, faults: args.faults.into(), machines: args.machines.into() };
    let out = args.out.unwrap_or_else(|| format!("target/faults/{}", args.seed).into());
    std::fs::create_dir_all(&out).with_context(|| format!("cannot make {}; choose another --out", out.display()))?;
    let (binary, began) = (args.binary.path()?, Instant::now());
    let report = run(&binary, trial, |fault| {
        let (kind, machines) = (fault.kind.name(), fault.machines.join(","));
        eprintln!("{:6.1} s  {kind}: {machines} {}", began.elapsed().as_secs_f64(), fault.detail);
    })?;
    report.save(&out)?;
    println!("{report}");
    eprintln!("took {:.0} s; see {}", began.elapsed().as_secs_f64(), out.join("timeline.svg").display());
    ensure!(report.has_passed(), "the run did not pass");
    Ok(())
}
