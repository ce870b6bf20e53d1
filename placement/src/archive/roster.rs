//! Which nodes hold the cluster's records.
//!
//! Every node puts the members in the same order, and records only ever move towards its front. So nodes that disagree
//! about who is down may make a copy too many, but never drop one in reliance on each other.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::{Gossip, Member, NodeId, Time};

use crate::{Shared, context::Context};

pub const COPIES: usize = 3;
/// A holder is replaced after this long. It outlasts a reboot, so that a restart copies no archive.
const REPLACE_AFTER: Duration = Duration::from_secs(300);
/// A node that is found down this soon after our own start may have been down for long.
const JUST_STARTED: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Roster {
    order: Vec<NodeId>,
    revision: Option<u64>,
    started: Option<Time>,
    /// When each node that is down stops counting as a holder.
    replace_at: BTreeMap<NodeId, Time>,
    pub holders: Vec<NodeId>,
}

impl Roster {
    pub fn is_stale(&self, ctx: &Context) -> bool {
        self.revision != Some(ctx.gossip.members_revision())
    }

    pub fn update(&mut self, ctx: &Context) {
        let (gossip, now) = (&ctx.gossip, ctx.now.time);
        if self.is_stale(ctx) {
            (self.order, self.revision) = (order(gossip.members().current()), Some(gossip.members_revision()));
        }
        let is_early = now.since(*self.started.get_or_insert(now)) < JUST_STARTED;
        let deadline = if is_early { now } else { now + REPLACE_AFTER };
        let down = self.order.iter().filter(|&&node| !works(gossip, node));
        self.replace_at = down.map(|&node| (node, self.replace_at.get(&node).copied().unwrap_or(deadline))).collect();
        let counts = |node: &NodeId| self.replace_at.get(node).is_none_or(|&at| now < at);
        self.holders = self.order.iter().copied().filter(counts).take(COPIES).collect();
    }

    pub fn all(&self) -> impl Iterator<Item = NodeId> {
        self.order.iter().copied()
    }

    /// The nodes that can take records now, in order.
    pub fn working(&self, gossip: &Gossip<Shared>) -> impl Iterator<Item = NodeId> {
        self.all().filter(|&node| works(gossip, node))
    }
}

fn works(gossip: &Gossip<Shared>, node: NodeId) -> bool {
    gossip.is_up(node) && !gossip.cannot_write(node)
}

/// Full-time nodes first, then the oldest of each zone in turn. A node that joins later displaces a holder only to spread
/// the copies over more zones.
fn order<'a>(members: impl Iterator<Item = &'a Member>) -> Vec<NodeId> {
    let mut members: Vec<&Member> = members.collect();
    members.sort_by_key(|member| (member.profile.part_time, member.joined, member.id()));
    let mut seen: BTreeMap<&str, usize> = BTreeMap::new();
    let mut turn = |member: &'a Member| {
        member.profile.zone.as_deref().map_or(0, |zone| *seen.entry(zone).and_modify(|count| *count += 1).or_insert(0))
    };
    let mut ranked: Vec<_> = members.into_iter().map(|it| ((it.profile.part_time, turn(it)), it.id())).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, node)| node).collect()
}

#[cfg(test)]
mod tests {
    use peerq_gossip::{NodeKey, Profile, WallTime};

    use super::*;

    #[test]
    fn the_oldest_full_time_node_of_each_zone_comes_first() {
        let member = |(joined, (zone, part_time)): (u8, (&str, bool))| {
            let profile = Profile::new(NodeKey([joined; 32]), String::new(), String::new());
            Member::admitted(Profile { zone: Some(zone.into()), part_time, ..profile }, 1, WallTime(joined.into()))
        };
        let members: Vec<_> = (1..).zip([("c", true), ("a", false), ("a", false), ("b", false)]).map(member).collect();
        assert_eq!(order(members.iter().rev()), [1, 3, 2, 0].map(|index: usize| members[index].id()));
    }
}
