//! The part of a ledger's state that holds its records, until they are archived.

use std::collections::BTreeMap;

use peerq_gossip::NodeId;
use serde::{Deserialize, Serialize};

use crate::{
    ledger::job::AttemptKey,
    model::{AttemptDetails, Outcome},
    outbox::Outbox,
};

/// With this much waiting for an archive, a ledger grants nothing more, so that its snapshot stays within one frame.
pub const MAX_BYTES: usize = 16 << 20;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Records {
    pub outbox: Outbox<Pending>,
    pub bytes: usize,
    /// What to record of attempts whose runners have fallen silent, should they end without a report.
    pub estimates: BTreeMap<AttemptKey, (u16, AttemptDetails)>,
    /// What to record of the losers of races, should the ledger end before they report.
    pub rivals: BTreeMap<AttemptKey, (u16, AttemptDetails)>,
}

/// The rest of each record is in its job, which no longer changes in those parts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Pending {
    /// With the ledger's keepers at its end.
    Job(u16, Vec<NodeId>),
    Attempt(u16, AttemptKey, Box<(Outcome, AttemptDetails)>),
}

impl Pending {
    /// It must be the same in every release, since grants depend on it.
    pub fn bytes(&self) -> usize {
        let Self::Attempt(_, _, ending) = self else { return 64 };
        let AttemptDetails { tail, samples, steps, gpus, .. } = &ending.1;
        128 + tail.len() + samples.len() + 128 * (steps.len() + gpus.len())
    }
}

impl Records {
    pub fn push(&mut self, record: Pending) {
        self.bytes = self.bytes.saturating_add(record.bytes());
        self.outbox.push(record);
    }
}
