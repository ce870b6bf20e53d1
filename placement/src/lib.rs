//! Every decision about jobs, as state machines that are handed their time and randomness.
//!
//! [`Peer`] is one whole node without its I/O. It is the *origin* of the jobs submitted to it, a *keeper* of some
//! ledgers, the *runner* of its own hardware, and it directs its *archive*. Nothing here touches a clock, socket or disk.
//!
//! From the bottom up: `replicated` is the gossiped state, `policy` chooses from it, `wire` and `context` carry what
//! the roles say, `ledger`, `runner`, `origin` and `archive` are the roles, and `peer` joins them.

mod absence;
mod archive;
mod archive_tasks;
mod breaks;
mod context;
mod edits;
mod effect;
pub mod health;
#[cfg(feature = "chaos")]
pub mod inspect;
mod ledger;
mod origin;
mod outbox;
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
        archive::own_stream_after,
        ledger::state::{Change, Entry, LedgerState},
        origin::Receipt,
    };
}

pub use archive::{Archive, COPIES};
pub use archive_tasks::{ArchiveEvent, ArchiveTask, OfferError};
pub use edits::{JobEdit, sort_edits};
pub use effect::{Effect, Launch};
pub use ledger::{
    EXPIRY_MARGIN, Ledgers,
    estimate::{estimate, estimate_tenant},
    steward::SECOND_COPY_WAIT,
};
pub use peer::{Batch, HighWater, Input, Peer};
use peerq_model::{self as model, Setting, SettingKey, Submission, Submitted};
pub use replicated::{queue::Queue, settings::Settings, shared::Shared};
pub use runner::{Attempt, Fitness, Hold, Observation, Runner, Stage};
pub use wire::Epoch;
