//! Members, failure detection and replicated state, as a state machine that is handed its time and randomness.
//!
//! [`Gossip`] replicates the list of members, and any [`State`] that its caller defines. It knows nothing of jobs,
//! and touches no clock, socket or disk.

pub mod codec;
mod detector;
mod id;
pub mod journal;
mod layers;
mod members;
mod protocol;
mod replica;
mod time;

pub use detector::{LARGE_CLUSTER, Route};
pub use id::{NodeId, NodeKey};
pub use layers::{FactRecord, fact_record_key, stored_fact};
pub use members::{Fingerprint, Host, Location, Member, MemberFact, Members, Profile, Removal, TicketHash, Verdict};
pub use protocol::{Gossip, MESH_DEGREES, Message, Output};
pub use replica::{PAGE_BYTES, State};
pub use time::{Now, Time, WallTime};

/// A generator whose sequence is fixed by its seed on every platform, so that a simulation replays exactly.
pub type Random = rand_pcg::Pcg64Mcg;
