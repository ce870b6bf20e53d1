//! Every decision about jobs, as state machines that are handed their time and randomness.
//!
//! [`Peer`] is one whole node without its I/O. It plays three roles: the *origin* of the jobs submitted to it, a
//! *keeper* of some ledgers, and the *runner* of its own hardware. Nothing here touches a clock, socket or disk.
//!
//! From the bottom up: `replicated` is the gossiped state, `policy` chooses from it, `wire` and `context` carry what
//! the roles say, `ledger`, `runner` and `origin` are the roles, and `peer` joins them.

mod breaks;
mod context;
mod edits;
mod effect;
pub mod health;
#[cfg(feature = "chaos")]
pub mod inspect;
mod ledger;
mod origin;
mod peer;
pub mod policy;
mod pruner;
mod replicated;
mod runner;
mod stalls;
#[cfg(test)]
mod testing;
pub mod wire;

/// The types of the records that only a migration needs to name.
pub mod stored {
    pub use crate::{
        ledger::state::{Change, Entry, LedgerState},
        origin::Receipt,
    };
}

pub use edits::{JobEdit, sort_edits};
pub use effect::{Effect, Launch};
pub use ledger::{EXPIRY_MARGIN, Ledgers};
pub use peer::{Batch, HighWater, Input, Peer};
use peerq_model::{self as model, Setting, SettingKey, Submission, Submitted};
pub use replicated::{queue::Queue, settings::Settings, shared::Shared};
pub use runner::{Attempt, Hold, Runner, Stage};
pub use wire::Epoch;
