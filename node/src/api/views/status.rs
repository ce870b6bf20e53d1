//! The cluster's health at a glance.

use peerq_api::{LedgerView, StatusView};
use peerq_gossip::NodeId;
use peerq_model::{LedgerFact, RELEASE};
use peerq_placement::Peer;

use super::{
    nodes::nodes,
    problems::{lack_of_failover, problems},
};
use crate::cluster::DataLoss;

/// What `status` shows of this node that is not in the replicated state.
#[derive(Default)]
pub struct LocalStatus {
    pub dir: String,
    pub is_private: bool,
    pub supervisor_pid: Option<u32>,
}

pub fn status(peer: &Peer, data_loss: Option<&DataLoss>, local: LocalStatus) -> StatusView {
    let (gossip, nodes) = (peer.gossip(), nodes(peer));
    let queue = &gossip.state().queue;
    StatusView {
        node: gossip.me().profile.name.clone(),
        release: RELEASE.into(),
        dir: local.dir,
        private: local.is_private,
        pid: std::process::id(),
        supervisor_pid: local.supervisor_pid,
        running_tasks: queue.unfinished().map(|job| u64::from(job.running)).sum(),
        pending_tasks: queue.unfinished().map(|job| u64::from(job.waiting)).sum(),
        ledgers: gossip.state().open_ledgers().map(|ledger| ledger_view(peer, ledger)).collect(),
        problems: problems(peer, &nodes).chain(data_loss.and_then(|loss| loss.problem(peer))).collect(),
        nodes,
        notes: lack_of_failover(gossip).into_iter().collect(),
        not_enforced: peer.runner().machine().unenforced.clone(),
    }
}

fn ledger_view(peer: &Peer, ledger: &LedgerFact) -> LedgerView {
    let gossip = peer.gossip();
    let name = |node: &NodeId| gossip.members().name(*node);
    LedgerView {
        id: format!("{:016x}", ledger.id.0),
        origin: name(&ledger.origin),
        steward: name(&ledger.steward),
        voters: ledger.keepers.voters.iter().map(name).collect(),
        learners: ledger.keepers.learners.iter().map(name).collect(),
        has_quorum: ledger.keepers.has_majority(|voter| gossip.is_up(voter)),
        unfinished_jobs: gossip.state().queue.unfinished_in(ledger.id).count(),
    }
}
