//! Users' scripts, environments and sent files: this node's store of them, and their copying between nodes.
//!
//! A ledger's keepers hold the payloads of its unfinished jobs. `submit` gives a new one to a majority of them, `keeping`
//! follows the ledgers from then on, and `fetcher` gets whatever this node lacks.

mod fetcher;
mod files;
mod hand_over;
mod index;
mod keeping;
mod links;
mod memory;
pub mod room;
mod service;
mod store;
mod submit;
mod swarm;
mod sweep;
mod turns;
mod upload;

pub use self::service::Payloads;
pub use self::{files::BlobFiles, memory::Bytes, submit::Progress};
pub use crate::cluster::calls::payloads::{BlobKey, BlobKind};
