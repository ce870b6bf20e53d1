//! What the simulator and the model need of the inner workings. It exists only with the `chaos` feature.

use std::ops::RangeInclusive;

use peerq_gossip::{
    NodeId, State, codec,
    journal::{self, Records},
    stored_fact,
};
use serde_bytes::ByteBuf;

use self::raft_messages::{ConfChange, ConfChangeType, Protobuf as _};
pub use crate::{
    breaks::Break,
    ledger::{
        consensus::raft_messages,
        job::AttemptKey,
        pins::Pins,
        rebuild::REBUILD_GAP,
        state::{Change, Entry, LedgerState, OwedReply, Renewal},
    },
    runner::leases::{deadline, is_current},
    wire::Mode,
};
use crate::{
    ledger::consensus::log::{LOGS, SNAPSHOTS, StoredEntry},
    model::{JobNumber, Keepers, LedgerId},
    replicated::shared::{Fact, FactKey, Shared},
};

/// What one write does to a ledger's copy on a disk.
pub enum Stored {
    Snapshot {
        index: u64,
        keepers: Keepers,
        jobs: Vec<JobNumber>,
    },
    Erased,
    Commit(u64),
    /// `None` for an entry that was deleted, or that holds no job and changes no vote.
    Entry(u64, Option<Logged>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Logged {
    Job(JobNumber),
    Vote { node: NodeId, has_vote: bool },
}

pub fn stored(key: &[u8], value: Option<&[u8]>) -> Option<(LedgerId, Stored)> {
    let part = |place: usize| Some(u64::from_be_bytes(key.get(1 + 8 * place..9 + 8 * place)?.try_into().ok()?));
    let stored = match (*key.first()?, value) {
        (SNAPSHOTS, None) => Stored::Erased,
        (SNAPSHOTS, Some(bytes)) => {
            let state = LedgerState::decode(bytes).ok()?;
            let jobs = (0..state.job_count()).filter_map(|index| Some(state.job(index)?.info.number)).collect();
            Stored::Snapshot { index: state.applied, keepers: state.keepers, jobs }
        }
        (LOGS, _) if part(1)? == u64::MAX => Stored::Commit(codec::decode::<(u64, u64, u64)>(value?).ok()?.2),
        (LOGS, _) => Stored::Entry(part(1)?, value.and_then(logged)),
        _ => return None,
    };
    Some((LedgerId(part(0)?), stored))
}

/// Whether an origin with these records will never give this number to another job.
pub fn has_given_out(records: &Records, number: JobNumber) -> bool {
    let count: u64 = journal::read(records, &[crate::origin::COUNT]).ok().flatten().unwrap_or(0);
    number <= JobNumber::new(count, number.node_number())
}

/// The ledgers that a record says are pruned.
pub fn pruned(key: &[u8], value: &[u8]) -> Option<Vec<RangeInclusive<LedgerId>>> {
    let Fact::Pruned(pruned) = stored_fact::<Shared>(key, value)? else { return None };
    Some(pruned.ledgers().collect())
}

/// The ledger whose jobs, or which itself, a record of gossip tells of.
pub fn gossiped(key: &[u8], value: &[u8]) -> Option<LedgerId> {
    FactKey::ledger(&Shared::key(&stored_fact::<Shared>(key, value)?))
}

fn logged(bytes: &[u8]) -> Option<Logged> {
    let (_, _, changes_keepers, data): StoredEntry<ByteBuf> = codec::decode(bytes).ok()?;
    if changes_keepers {
        let change = ConfChange::parse_from_bytes(&data).ok()?;
        return Some(Logged::Vote {
            node: NodeId(change.node_id),
            has_vote: change.change_type == ConfChangeType::AddNode,
        });
    }
    let Change::Submit(info, ..) = codec::decode::<Entry>(&data).ok()?.change else { return None };
    Some(Logged::Job(info.number))
}
