//! An exhaustive check of the grant, lease, pin and unpin rules for one task, with stateright.
//!
//! The ledger's state machine, its expiry and renewal rules and the runner's deadline are the real ones. Raft is taken
//! as correct: it is a log whose tail may be lost at an election. Runners and the network are modelled here.

mod ledger;
mod rules;
mod state;

use std::{fmt, time::Instant};

use anyhow::{Result, ensure};
use stateright::{Checker, Expectation, HasDiscoveries, Model};

use crate::breaks::{self, Break};

/// What keeps the model finite. Time is not bounded, nor are losses, delays, repeats, freezes and pins.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Bounds {
    /// Claims, made by two runners in turn
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(2..=4))]
    pub claims: u8,
    /// Renewals sent, in all
    #[arg(long, default_value_t = 2)]
    pub renewals: u8,
    /// Changes of steward
    #[arg(long, default_value_t = 1)]
    pub elections: u8,
    /// Turns of a steward from upholding pins to lifting them, or back
    #[arg(long, default_value_t = 0)]
    pub turns: u8,
    /// Steps of time in a lease
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(1..=6))]
    pub ticks: u8,
    /// Turns on a deliberate break
    #[arg(long = "break", value_name = "NAME", value_parser = breaks::named)]
    pub broken: Option<Break>,
}

pub struct Findings {
    pub states: usize,
    pub depth: usize,
    /// Each rule that was broken, with the shortest way there.
    pub violations: Vec<(&'static str, Vec<String>)>,
    /// States that should have been reached, and were not.
    pub unreached: Vec<&'static str>,
}

/// Stops at the first violation.
pub fn check(bounds: Bounds) -> Findings {
    let checker = bounds.checker().finish_when(HasDiscoveries::AnyFailures).spawn_bfs().join();
    let (states, depth) = (checker.unique_state_count(), checker.max_depth());
    let mut findings = Findings { states, depth, violations: Vec::new(), unreached: Vec::new() };
    // The way to a discovery is worked out again, on this thread.
    let mut discoveries = checker.discoveries();
    Break::choose(None);
    for property in bounds.properties() {
        match (property.expectation, discoveries.remove(property.name)) {
            (Expectation::Always, Some(path)) => {
                let steps = path.into_actions().iter().map(|step| format!("{step:?}")).collect();
                findings.violations.push((property.name, steps));
            }
            (Expectation::Sometimes, None) => findings.unreached.push(property.name),
            _ => {}
        }
    }
    findings
}

pub fn main(bounds: Bounds) -> Result<()> {
    let started = Instant::now();
    let findings = check(bounds);
    println!("{findings}, in {:.1} s", started.elapsed().as_secs_f64());
    ensure!(findings.violations.is_empty(), "a rule was broken");
    let unreached = peerq_model::Error::failed(format!("these were never reached: {:?}", findings.unreached));
    ensure!(findings.unreached.is_empty(), unreached.remedy("larger bounds"));
    Ok(())
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (rule, steps) in &self.violations {
            writeln!(f, "\"{rule}\" fails after:\n  {}", steps.join("\n  "))?;
        }
        write!(f, "{} states, {} steps deep", self.states, self.depth)
    }
}
