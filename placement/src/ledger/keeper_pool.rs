//! The nodes that could keep a ledger, as this node sees them.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use peerq_gossip::{NodeId, Removal, Time};

use crate::{
    context::Context,
    model::{Closed, Keepers},
    policy::keepers::{Availability, Candidate, MAX_VOTERS},
};

/// A keeper is replaced after this long. It outlasts a reboot, so that a restart copies no ledger.
const REPLACE_AFTER: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct KeeperPool {
    failed_since: BTreeMap<NodeId, Time>,
}

impl KeeperPool {
    pub fn update(&mut self, ctx: &Context) {
        let failed = ctx.gossip.watched().filter(|&node| ctx.gossip.has_failed(node));
        let since = |node| (node, self.failed_since.get(&node).copied().unwrap_or(ctx.now.time));
        self.failed_since = failed.map(since).collect();
    }

    /// The present keepers, and the watched nodes. Only those can be known to answer now.
    pub fn candidates(&self, current: &Keepers, ctx: &Context) -> Vec<Candidate> {
        let nodes: BTreeSet<NodeId> = current.all().chain(ctx.gossip.watched()).chain([ctx.me]).collect();
        let candidate = |node| {
            let profile = ctx.gossip.members().get(node).map(|member| &member.profile);
            let (zone, part_time) = profile.map_or((None, false), |profile| (profile.zone.clone(), profile.part_time));
            Some(Candidate { node, zone, part_time, availability: self.availability(node, ctx)? })
        };
        nodes.into_iter().filter_map(candidate).collect()
    }

    fn availability(&self, node: NodeId, ctx: &Context) -> Option<Availability> {
        let is_overdue = self.failed_since.get(&node).is_some_and(|since| ctx.now.time.since(*since) >= REPLACE_AFTER);
        Some(match ctx.gossip.members().removal(node) {
            Some(Removal::Left | Removal::Forgotten) => return None,
            Some(Removal::Revoked) => Availability::Overdue,
            None if is_stopping(node, ctx) => Availability::Stopping,
            None if ctx.gossip.answers(node) => Availability::Answers,
            None if is_overdue => Availability::Overdue,
            None => Availability::Silent,
        })
    }
}

/// The nodes to watch for a ledger that lacks voters. In a large cluster, those that are watched anyway may be too few.
pub fn recruits(ctx: &Context) -> Vec<NodeId> {
    let others = ctx.gossip.members().current().map(|member| (member.profile.part_time, member.id()));
    let mut able: Vec<(bool, NodeId)> =
        others.filter(|&(_, node)| node != ctx.me && ctx.gossip.is_up(node) && !is_stopping(node, ctx)).collect();
    able.sort_by_key(|&(part_time, node)| (part_time, node.0.wrapping_sub(ctx.me.0)));
    able.into_iter().take(MAX_VOTERS).map(|(_, node)| node).collect()
}

pub fn is_stopping(node: NodeId, ctx: &Context) -> bool {
    ctx.shared().load(node).is_some_and(|load| load.closed == Some(Closed::Stopping))
}
