//! The calls that copy records between nodes, and that read them.

use std::collections::BTreeMap;

use peerq_api::history::{Cursor, Entry, Filter, Order, UsageKey};
use peerq_gossip::{NodeId, WallTime};
use peerq_model::{BlobRef, ClaimId, JobKey, Positions, Record, RecordBatch, User};
use peerq_sizing::Trace;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

calls! {
    History(HistoryCall);

    /// Has that node fetch one batch of what it lacks of these from the caller. It answers with the part that it then
    /// covers, or with `None` if it takes no records.
    OfferRecords { positions: Positions } -> Option<Positions>;
    /// One batch of those that it has.
    ReadRecords { wanted: Positions } -> RecordBatch;
    /// Those that it has of these scripts and command lines, each with its owner's uid.
    ReadCommands { wanted: Vec<(u32, BlobRef)> } -> Vec<(u32, ByteBuf)>;

    // These are answered once the node has the records that are needed, or has given up on them.
    /// With where to go on, unless that was the last page.
    ListRecords { listing: Listing, needs: Needs } -> Answer<(Vec<Record>, Option<Cursor>)>;
    SumUsage { filter: Filter, needs: Needs } -> Answer<BTreeMap<UsageKey, Micros>>;
    CountEntries { since: WallTime, until: WallTime, needs: Needs } -> Answer<usize>;

    /// The attempts there that may have no record yet, each with whether it is running at this moment.
    ListAttempts { job: Option<JobKey> } -> Vec<(Entry, bool)>;
    GetTrace { claim: ClaimId } -> Trace;
    ReadClock {} -> WallTime;
}

/// The records without which an answer would be incomplete.
#[derive(Clone, Serialize, Deserialize)]
pub struct Needs {
    pub positions: Positions,
    /// There were too many to name, so the node adds all that it knows of.
    pub has_more: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Answer<T> {
    pub found: T,
    pub gap: Option<Gap>,
}

/// What a node lacked of the records that were needed. The first is the better of the two.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Gap {
    /// No member has them. They are from before this time.
    Lost(WallTime),
    OutOfReach,
}

/// Each list has its own order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum List {
    /// Attempts, and the jobs that had none, by their ends.
    Entries = 0,
    /// By their submits.
    Jobs = 1,
    Audit = 2,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Listing {
    pub list: List,
    pub filter: Filter,
    /// The nodes that the filter names.
    pub nodes: BTreeMap<NodeId, String>,
    /// Leaves out the audit records that do not concern this user.
    pub viewer: Option<User>,
    pub from: Option<Cursor>,
    pub order: Order,
    pub count: usize,
}

/// As `Hours`, in whole microseconds, so that a sum is the same in whatever order a node has added it up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Micros(pub [u64; 6]);
