//! A deterministic simulator that drives the real [`peerq_placement::Peer`].
//!
//! It stands in for the network, disks, clocks, clients and supervisors. One seed fixes the cluster, its work and its
//! faults. The referee judges by what happened in this false world, not by what any node says.

mod action;
mod calm;
mod clients;
mod command;
mod daemon;
mod dice;
mod disks;
mod garble;
mod heal;
mod host;
mod links;
mod net;
mod owners;
mod plan;
mod progress;
mod rare;
mod referee;
mod run;
mod scenario;
mod stalls;
mod supervisor;
mod suspension;
mod world;

use std::panic::{self, AssertUnwindSafe};

pub use command::{Args, main};
pub use rare::{Rare, Tally};
pub use referee::{Check, Violation};
pub use scenario::shrink;
use world::World;

use crate::breaks::{self, Break};

/// The shares of messages that fuzzing runs alter. A cluster that hears too many gets nowhere.
const GARBLED_SHARES: [f64; 3] = [0.02, 0.06, 0.2];

/// How much of a run is written down.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Detail {
    #[default]
    Nothing,
    Story,
    Messages,
}

/// What is done to the peers themselves, beyond a seed's faults.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Twist {
    None,
    Broken(Break),
    Garbled,
}

pub struct Report {
    pub violation: Option<Violation>,
    pub tally: Tally,
    pub story: Vec<String>,
    /// The lines that were played, which [`replay`] takes.
    pub scenario: Vec<String>,
}

pub fn run(seed: u64, twist: Twist, detail: Detail) -> Report {
    report(World::new(seed, detail), |world| {
        if let Twist::Broken(chosen) = twist {
            world.perform(&format!("break {}", breaks::name(chosen)))?;
        }
        if matches!(twist, Twist::Garbled | Twist::Broken(Break::TrustRaftMessages)) {
            world.perform(&format!("garble {}", GARBLED_SHARES[(seed % 3) as usize]))?;
        }
        plan::play(world, seed)
    })
}

/// The seed fixes keys and timings, unless the scenario has a `seed` line.
pub fn replay(scenario: &str, seed: u64, detail: Detail) -> Report {
    report(World::new(seed, detail), |world| scenario.lines().try_for_each(|line| world.perform(line)))
}

/// The command that repeats a [`run`] exactly.
pub fn replay_command(seed: u64, twist: Twist) -> String {
    let twist = match twist {
        Twist::None => String::new(),
        Twist::Broken(chosen) => format!(" --break {}", breaks::name(chosen)),
        Twist::Garbled => " --garble".into(),
    };
    format!("cargo run -p peerq-chaos -- sim --seed {seed}{twist}")
}

/// A panic is a violation like any other, so that it too can be replayed and shortened.
fn report(mut world: World, play: impl FnOnce(&mut World) -> Result<(), Violation>) -> Report {
    let result = panic::catch_unwind(AssertUnwindSafe(|| play(&mut world))).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Err(Violation { check: Check::NoPanic, what: text.unwrap_or("a panic with no message").into() })
    });
    Break::choose(None);
    Report { violation: result.err(), tally: world.tally, story: world.story, scenario: world.scenario }
}
