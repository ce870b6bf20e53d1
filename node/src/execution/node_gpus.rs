//! How many GPUs an attempt has on each of its nodes.

use peerq_placement::{Attempt, Peer, policy::Room};

/// In the order of its nodes. They differ only for an exclusive job.
pub fn node_gpus(peer: &Peer, attempt: &Attempt) -> Vec<u32> {
    let (shared, needs) = (peer.gossip().state(), attempt.info.needs());
    let on = |node| {
        let mut tenants = shared.load(node).into_iter().flat_map(|load| &load.tenants);
        let tenant = tenants.find(|tenant| (tenant.job, tenant.task) == (Some(attempt.job), attempt.task));
        // The news of its start there may be on its way.
        let expected = || shared.machine(node).map(|machine| Room::empty("", machine).gpus_in_service(needs));
        tenant.map(|tenant| tenant.gpus.len() as u32).or_else(expected).unwrap_or(needs.gpus_on_each())
    };
    match needs.most_gpus {
        Some(_) if !attempt.peers.is_empty() => attempt.peers.iter().map(|(node, _)| on(*node)).collect(),
        _ => vec![attempt.allocation.gpus.len() as u32; attempt.peers.len().max(1)],
    }
}
