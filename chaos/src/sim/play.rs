//! Plays one seed or scenario from start to end.

use std::panic::{self, AssertUnwindSafe};

use super::{Check, Detail, Tally, Violation, plan, world::World};
use crate::breaks::{self, Break};

/// The shares of messages that fuzzing runs alter. A cluster that hears too many gets nowhere.
const GARBLED_SHARES: [f64; 3] = [0.02, 0.06, 0.2];

/// What is done to the peers themselves, beyond a seed's faults.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Twist {
    None,
    Broken(Break),
    Garbled,
}

pub struct SimReport {
    pub violation: Option<Violation>,
    pub tally: Tally,
    pub story: Vec<String>,
    /// The lines that were played, which [`replay`] takes.
    pub scenario: Vec<String>,
}

pub fn run(seed: u64, twist: Twist, detail: Detail) -> SimReport {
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
pub fn replay(scenario: &str, seed: u64, detail: Detail) -> SimReport {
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
fn report(mut world: World, play: impl FnOnce(&mut World) -> Result<(), Violation>) -> SimReport {
    let result = panic::catch_unwind(AssertUnwindSafe(|| play(&mut world))).unwrap_or_else(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref::<&str>().copied());
        Err(Violation { check: Check::NoPanic, what: text.unwrap_or("a panic with no message").into() })
    });
    Break::choose(None);
    SimReport { violation: result.err(), tally: world.tally, story: world.story, scenario: world.scenario }
}
