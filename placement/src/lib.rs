//! Every decision about jobs, as state machines that are handed their time and randomness.
//!
//! [`Peer`] is one whole node without its I/O. It plays three roles: the *origin* of the jobs submitted to it, a
//! *keeper* of some ledgers, and the *runner* of its own hardware. Nothing here touches a clock, socket or disk.

mod breaks;
mod context;
mod edits;
pub mod health;
#[cfg(feature = "chaos")]
pub mod inspect;
mod ledger;
mod origin;
mod peer;
pub mod policy;
mod pruned;
mod pruner;
mod queue;
mod runner;
mod settings;
mod shared;
mod stalls;
#[cfg(test)]
mod testing;
mod unsynced;
pub mod wire;

pub use edits::{JobEdit, sort_edits};
pub use ledger::{EXPIRY_MARGIN, Ledgers, pins::Epoch};
pub use peer::{Batch, Effect, HighWater, Input, Peer};
pub use peerq_model::{
    self as model, Guest, GuestMachine, IdlePolicy, Maintenance, Setting, SettingKey, Submission, Submitted,
};
pub use queue::Queue;
pub use runner::{Attempt, Hold, Launch, Runner, Stage};
pub use settings::Settings;
pub use shared::Shared;
