//! The runner: the one authority over this node's cores, memory and GPUs.
//!
//! It reserves resources before it claims, starts only against a live reservation, and keeps each attempt's start
//! record until the ledger has committed its ending. So a claim that it does not know of never started, or is over.

mod attempt;
mod budgets;
mod claims;
mod details;
mod hangs;
mod inventory;
mod launches;
pub(crate) mod leases;
mod lifecycle;
mod orders;
mod state;
mod tenants;

pub use self::{
    attempt::{Attempt, Hold, Stage},
    details::Observation,
    inventory::Fitness,
    state::Runner,
};
