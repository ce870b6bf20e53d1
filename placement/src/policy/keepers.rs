//! Who should keep a ledger, and the one safe change that leads towards that.

use std::collections::BTreeSet;

use peerq_gossip::NodeId;

use crate::model::Keepers;

pub const MAX_VOTERS: usize = 5;
/// Former voters keep their copies, up to this many.
const MAX_LEARNERS: usize = 4;

#[derive(Clone, Debug)]
pub struct Candidate {
    pub node: NodeId,
    pub zone: Option<String>,
    pub part_time: bool,
    pub availability: Availability,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Availability {
    Answers,
    /// It keeps its vote: a set that shrank whenever a node went quiet would end as one node.
    Silent,
    /// Silent for minutes, or revoked. It keeps its vote only while no other node can take it.
    Overdue,
    /// It is shutting down, and gives up its vote.
    Stopping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeeperChange {
    /// Adds a learner, or takes a voter's vote.
    MakeLearner(NodeId),
    Promote(NodeId),
    Remove(NodeId),
    HandOver(NodeId),
}

/// How many voters a ledger has among so many nodes: an odd number, of which the part-time ones are under half.
pub fn voter_count(nodes: usize, full_time: usize) -> Option<usize> {
    [MAX_VOTERS, 3, 1].into_iter().find(|&size| nodes >= size && (full_time == 0 || full_time > size / 2))
}

/// The keepers that a ledger should have. A node that has gone for good is no candidate.
pub fn choose(current: &Keepers, candidates: &[Candidate], steward: NodeId) -> Keepers {
    let can_vote = |it: &&Candidate| match it.availability {
        Availability::Answers => true,
        Availability::Silent | Availability::Overdue => current.voters.contains(&it.node),
        Availability::Stopping => false,
    };
    let mut pool: Vec<&Candidate> = candidates.iter().filter(can_vote).collect();
    let full_time = pool.iter().filter(|it| !it.part_time).count();
    let Some(size) = voter_count(pool.len(), full_time) else { return current.clone() };

    let mut chosen: Vec<&Candidate> = Vec::new();
    while chosen.len() < size {
        let takes_part_time = full_time == 0 || chosen.iter().filter(|it| it.part_time).count() < size / 2;
        let rank = |it: &&Candidate| {
            let in_zone = chosen.iter().filter(|other| other.zone.is_some() && other.zone == it.zone).count();
            let is_newcomer = (!current.voters.contains(&it.node), it.part_time, !current.contains(it.node));
            // The last term differs by steward, which spreads the work of keeping over the cluster.
            let tie = (it.availability != Availability::Answers, it.node != steward, it.node.0.wrapping_sub(steward.0));
            (it.availability == Availability::Overdue, in_zone, is_newcomer, tie)
        };
        let Some(best) = pool.iter().copied().filter(|it| takes_part_time || !it.part_time).min_by_key(rank) else {
            break;
        };
        pool.retain(|it| it.node != best.node);
        chosen.push(best);
    }
    let voters: BTreeSet<NodeId> = chosen.iter().map(|it| it.node).collect();

    let keeps_copy = |it: &&Candidate| current.contains(it.node) && it.availability != Availability::Overdue;
    let mut learners: Vec<&Candidate> = candidates.iter().filter(keeps_copy).collect();
    learners.retain(|it| !voters.contains(&it.node));
    if size == 1 && learners.iter().all(|it| it.availability != Availability::Answers) {
        learners.extend(
            pool.iter().filter(|it| it.availability == Availability::Answers).min_by_key(|it| it.node != steward),
        );
    }
    learners.sort_by_key(|it| it.availability != Availability::Answers);
    Keepers { voters, learners: learners.iter().take(MAX_LEARNERS).map(|it| it.node).collect() }
}

/// Every learner catches up before any is promoted, and votes are added before any is taken.
pub fn next_change(
    current: &Keepers,
    target: &Keepers,
    steward: NodeId,
    is_caught_up: impl Fn(NodeId) -> bool,
) -> Option<KeeperChange> {
    if let Some(newcomer) = target.all().find(|&node| !current.contains(node)) {
        return Some(KeeperChange::MakeLearner(newcomer));
    }
    let rising = || target.voters.difference(&current.voters).copied();
    if let Some(learner) = rising().next() {
        return rising().all(&is_caught_up).then_some(KeeperChange::Promote(learner));
    }
    // A steward that removed itself would go on leading, and could confirm stale leases.
    if !target.voters.contains(&steward) {
        return target.voters.iter().copied().find(|&voter| is_caught_up(voter)).map(KeeperChange::HandOver);
    }
    if let Some(&leaver) = current.voters.difference(&target.voters).min_by_key(|&&voter| is_caught_up(voter)) {
        let mut rest = current.clone();
        rest.voters.remove(&leaver);
        return rest.has_majority(is_caught_up).then_some(KeeperChange::MakeLearner(leaver));
    }
    current.learners.difference(&target.learners).next().copied().map(KeeperChange::Remove)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{Availability::*, *};

    fn candidates(standings: &[Availability]) -> Vec<Candidate> {
        let candidate =
            |(&availability, node)| Candidate { node: NodeId(node), zone: None, part_time: false, availability };
        standings.iter().zip(1..).map(candidate).collect()
    }

    fn check(voters: &[u64], candidates: &[Candidate], expected: (&[u64], &[u64])) {
        let nodes = |ids: &[u64]| ids.iter().copied().map(NodeId).collect();
        let current = Keepers { voters: nodes(voters), ..Keepers::default() };
        assert_eq!(
            choose(&current, candidates, NodeId(1)),
            Keepers { voters: nodes(expected.0), learners: nodes(expected.1) }
        );
    }

    #[test]
    fn voters_number_five_three_or_one() {
        check(&[1], &candidates(&[Answers; 2]), (&[1], &[2]));
        check(&[1], &candidates(&[Answers; 4]), (&[1, 2, 3], &[]));
        check(&[], &candidates(&[Answers; 7]), (&[1, 2, 3, 4, 5], &[]));
    }

    #[test]
    fn only_a_shutdown_shrinks_a_set() {
        check(&[1, 2, 3], &candidates(&[Answers, Answers, Overdue]), (&[1, 2, 3], &[]));
        check(&[1, 2, 3], &candidates(&[Answers, Answers, Silent, Answers]), (&[1, 2, 3], &[]));
        check(&[1, 2, 3], &candidates(&[Answers, Answers, Overdue, Answers]), (&[1, 2, 4], &[]));
        check(&[1, 2, 3], &candidates(&[Stopping, Answers, Answers]), (&[2], &[1, 3]));
    }

    #[test]
    fn zones_are_spread_and_part_time_nodes_stay_under_half() {
        let mut nodes = candidates(&[Answers; 4]);
        nodes.iter_mut().zip(["a", "a", "a", "b"]).for_each(|(node, zone)| node.zone = Some(zone.into()));
        check(&[], &nodes, (&[1, 2, 4], &[]));
        nodes[..3].iter_mut().for_each(|node| node.part_time = true);
        check(&[], &nodes, (&[4], &[1]));
    }

    proptest! {
        #[test]
        fn single_changes_reach_a_set_that_stays(
            nodes in prop::collection::vec((prop::sample::select(vec![Answers, Answers, Stopping]), 0..3u8, any::<bool>()), 1..9),
            voters in 1..6u64,
        ) {
            let mut all = candidates(&nodes.iter().map(|node| node.0).collect::<Vec<_>>());
            for (candidate, (_, zone, part_time)) in all.iter_mut().zip(nodes) {
                (candidate.zone, candidate.part_time) = (Some(zone.to_string()), part_time);
            }
            let mut current = Keepers { voters: (1..=voters.min(all.len() as u64)).map(NodeId).collect(), ..Keepers::default() };
            let mut steward = NodeId(1);
            for step in 0.. {
                prop_assert!(step < 30 && current.voters.contains(&steward));
                match next_change(&current, &choose(&current, &all, steward), steward, |_| true) {
                    None => break,
                    Some(KeeperChange::HandOver(node)) => steward = node,
                    Some(KeeperChange::MakeLearner(node)) => drop((current.voters.remove(&node), current.learners.insert(node))),
                    Some(KeeperChange::Promote(node)) => drop((current.learners.remove(&node), current.voters.insert(node))),
                    Some(KeeperChange::Remove(node)) => prop_assert!(current.learners.remove(&node)),
                }
            }
            prop_assert!(current.voters.len() % 2 == 1 || all.iter().all(|it| it.availability == Stopping));
        }
    }
}
