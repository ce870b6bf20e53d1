//! The state that gossip copies to every node, as CRDTs. [`shared::Shared`] is the whole of it.

pub mod pruned;
pub mod queue;
pub mod settings;
pub mod shared;
pub mod unsynced;
