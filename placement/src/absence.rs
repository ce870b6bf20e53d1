//! The members of which there has been no sign since this node started. Nobody is charged for the time that it was off.

use std::{collections::BTreeSet, time::Duration};

use peerq_gossip::{Gossip, Member, NodeId, Time, WallTime};

use crate::Shared;

/// A member counts as up until it is reported down, which this leaves time for.
const REPORT_TIME: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Absence {
    /// When this node last ran before its start.
    last_seen: WallTime,
    started: Time,
    unheard: BTreeSet<NodeId>,
}

impl Absence {
    pub fn new(last_seen: WallTime, gossip: &Gossip<Shared>, now: Time) -> Self {
        let others = gossip.members().ever().map(Member::id).filter(|&node| node != gossip.me().id());
        Self { last_seen, started: now, unheard: others.collect() }
    }

    pub fn update(&mut self, gossip: &Gossip<Shared>, now: Time) {
        let is_reported = now.since(self.started) >= REPORT_TIME;
        self.unheard.retain(|&node| !(gossip.answers(node) || (is_reported && gossip.is_up(node))));
    }

    /// The last time at which this node can have known the member to run, if that was before its start.
    pub fn last_known(&self, node: NodeId) -> Option<WallTime> {
        self.unheard.contains(&node).then_some(self.last_seen)
    }
}
