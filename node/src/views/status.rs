//! The cluster's health: what is degraded, what that risks, and what to do.

use peerq_api::{GpuState, LedgerView, NodeState, NodeView, Problem, StatusView};
use peerq_gossip::NodeId;
use peerq_placement::{
    Peer, health,
    model::LedgerFact,
    policy::{counted, listed},
};

use super::{degradations, gpus, nodes, starts};
use crate::{RELEASE, addresses::IF_ALL_MOVED, node::Node};

pub fn status(node: &Node) -> StatusView {
    let peer = node.peer.borrow();
    let queue = &peer.gossip().state().queue;
    let nodes = nodes(&peer);
    let problems = [
        peer.degradations().into_iter().map(|it| degradations::describe(&peer, it)).collect(),
        node_problems(&nodes, health::full_voters(peer.gossip()) > 1),
        starts::problems(&peer, &nodes),
        hardware_problems(&peer),
        own_problems(&peer),
        crate::data_loss::problem(node).into_iter().collect(),
    ];
    StatusView {
        node: node.name(),
        release: RELEASE.into(),
        dir: node.home.dir.display().to_string(),
        private: node.home.is_private,
        pid: std::process::id(),
        supervisor_pid: node.supervisor.borrow().pid,
        nodes,
        running_tasks: queue.unfinished().map(|job| u64::from(job.running)).sum(),
        pending_tasks: queue.unfinished().map(|job| u64::from(job.waiting)).sum(),
        ledgers: peer.gossip().state().open_ledgers().map(|ledger| ledger_view(&peer, ledger)).collect(),
        problems: problems.concat(),
        notes: degradations::lack_of_failover(&peer).into_iter().collect(),
        not_enforced: peer.runner().machine().unenforced.clone(),
    }
}

pub(super) fn problem(what: String, risk: &str, remedy: impl Into<String>) -> Problem {
    Problem { what, risk: risk.into(), remedy: remedy.into() }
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

fn node_problems(nodes: &[NodeView], has_failover: bool) -> Vec<Problem> {
    let down = listed(nodes.iter().filter(|node| node.state == NodeState::Down).map(|node| &node.name));
    let down = (!down.is_empty()).then(|| {
        let is_alone = nodes.iter().filter(|node| node.state != NodeState::Down).count() == 1;
        let remedy = format!(
            "`systemctl start peerq` or `peerq up` there, and it rejoins unaided; {}for a machine that is gone for good, \
             `peerq forget NODE`",
            if is_alone { format!("{IF_ALL_MOVED}; ") } else { String::new() }
        );
        let risk = match has_failover {
            true => "nothing starts there, and what ran there is retried when its lease runs out",
            false => "nothing starts there, and what ran there waits for it",
        };
        problem(format!("Down: {down}"), risk, remedy)
    });
    let sick = nodes.iter().filter_map(|node| {
        let what = format!("{} is {}: {}", node.name, node.state, node.reason.as_ref()?);
        match node.state {
            NodeState::DiskFailing => Some(problem(
                what,
                "it takes no job, submit or vote; its running jobs go on",
                "make room on the disk of its state folder, or mend it; the node recovers by itself",
            )),
            NodeState::SetAside => Some(problem(
                what,
                "it takes no job for ten minutes",
                format!("mend it, then `peerq undrain {}`", node.name),
            )),
            _ => None,
        }
    });
    down.into_iter().chain(sick).collect()
}

fn hardware_problems(peer: &Peer) -> Vec<Problem> {
    let gossip = peer.gossip();
    let mut problems = Vec::new();
    for gpu in gpus(peer).into_iter().filter(|gpu| matches!(gpu.state, GpuState::Faulty | GpuState::Missing)) {
        let what = format!("GPU {} of {} ({}, {}) is {}", gpu.index, gpu.node, gpu.kind, gpu.uuid, gpu.state);
        let remedy = format!(
            "`peerq down` there (jobs go on), reset or replace it, `peerq up`, `peerq undrain {} --gpu {}`",
            gpu.node, gpu.uuid
        );
        problems.push(problem(
            format!("{what}: {}", gpu.reason.unwrap_or_default()),
            "it gets no new job; its neighbours do",
            remedy,
        ));
    }
    for member in gossip.members().current().filter(|member| gossip.is_up(member.id())) {
        let (name, shared) = (&member.profile.name, gossip.state());
        for cause in shared.machine(member.id()).iter().flat_map(|machine| &machine.problems) {
            problems.push(problem(
                format!("On {name}: {cause}"),
                "some of the node may be of no use to jobs",
                format!("`peerq doctor` on {name}"),
            ));
        }
        for cause in shared.load(member.id()).iter().flat_map(|load| load.quarantines()) {
            let remedy = "free what it is stuck on (often a hung mount or driver), or reboot";
            problems.push(problem(
                format!("On {name}: {cause}"),
                "that job's cores, memory and GPUs are withheld until it dies",
                remedy,
            ));
        }
    }
    problems
}

fn own_problems(peer: &Peer) -> Vec<Problem> {
    let upgrade = "upgrade this node to the newest release in `peerq nodes`";
    let frozen = peer.runner().running().filter(|attempt| attempt.is_frozen).count();
    let frozen = (frozen > 0).then(|| {
        let risk = "they thaw if their lease is regained, and are killed if they were retried elsewhere";
        problem(
            format!("Frozen here for want of a lease: {}", counted(frozen, "job")),
            risk,
            "reconnect this node to the others",
        )
    });
    let set_aside = peer.gossip().set_aside();
    let set_aside = (set_aside > 0).then(|| {
        problem(
            format!("This node cannot read {} from its peers", counted(set_aside, "record")),
            "its views may be incomplete",
            upgrade,
        )
    });
    let halted = peer.ledgers().halted().map(|cause| {
        problem(format!("This node has stopped keeping a ledger: {cause}"), "that ledger has one keeper fewer", upgrade)
    });
    frozen.into_iter().chain(set_aside).chain(halted).collect()
}
