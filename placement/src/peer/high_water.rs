//! The highest numbers that a node has given out. A lone node whose store lost its latest writes goes on past them.

use peerq_gossip::{Member, MemberFact, journal::Writes};
use serde::{Deserialize, Serialize};

use super::Peer;
use crate::ledger::state::Change;

/// After a power cut the count of submits is known only to within this.
const SUBMIT_BLOCK: u64 = 1000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HighWater {
    pub submits: u64,
    pub generation: u32,
    pub attempt: u32,
    /// Whether the cluster has other members, who may count on this node's votes.
    pub has_peers: bool,
}

impl HighWater {
    pub fn raised_to(self, later: Self) -> Self {
        Self {
            submits: self.submits.max(later.submits),
            generation: self.generation.max(later.generation),
            attempt: self.attempt.max(later.attempt),
            has_peers: later.has_peers,
        }
    }

    /// The part that must be on disk before any of its numbers is told. It seldom changes.
    pub fn bounds(self) -> Self {
        Self { submits: self.submits.checked_next_multiple_of(SUBMIT_BLOCK).unwrap_or(u64::MAX), ..self }
    }
}

impl Peer {
    pub fn high_water(&self) -> HighWater {
        let gossip = self.gossip();
        HighWater {
            submits: self.origin.count(),
            generation: gossip.me().generation,
            attempt: self.runner.attempts().map(|attempt| attempt.number).max().unwrap_or(0),
            has_peers: gossip.members().current().any(|member| member.id() != self.ctx.me),
        }
    }

    /// The writes after which a lone node that has just recovered uses no job id, claim, attempt number or position again.
    pub fn skip_past(mut self, high_water: HighWater) -> Writes {
        let HighWater { submits, generation, attempt, .. } = high_water.bounds();
        let ctx = &mut self.ctx;
        self.origin.skip_to(submits, ctx);
        // This goes first, since the next ends attached jobs, and so makes records.
        self.ledgers.append_alone(Change::SkipRecords, ctx);
        if attempt > 0 {
            self.ledgers.append_alone(Change::SkipAttempts(attempt), ctx);
        }
        self.archive.skip_records(ctx);
        ctx.gossip.write_member_fact(MemberFact::Member(Member { generation, ..ctx.gossip.me().clone() }));
        ctx.gossip.advance(ctx.now.time, &mut ctx.random, &mut ctx.journal);
        ctx.journal.writes().clone()
    }
}
