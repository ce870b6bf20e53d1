//! What is amiss with jobs and links, in words.

use std::collections::BTreeSet;

use peerq_api::Problem;
use peerq_gossip::NodeId;
use peerq_placement::{
    Peer,
    health::{self, Degradation, LedgerHealth},
    model::JobNumber,
    policy::{counted, listed},
};

use super::status::problem;
use crate::addresses;

pub fn describe(peer: &Peer, degradation: Degradation) -> Problem {
    let name = |node| peer.gossip().members().name(node);
    let jobs_text = |jobs: &BTreeSet<JobNumber>| {
        format!("{}: {}", counted(jobs.len(), "job"), listed(jobs.iter().map(ToString::to_string)))
    };
    match degradation {
        Degradation::Ledgers { state, jobs, mut absent } => {
            if absent.is_empty() {
                // A node that shut down in order gave up its votes, and is what the ledger lacks all the same.
                let members = peer.gossip().members().current().map(|member| member.id());
                absent.extend(members.filter(|&node| !peer.gossip().is_up(node)));
            }
            let names: BTreeSet<String> = absent.iter().map(|&node| name_in_full(peer, node)).collect();
            let remedy = absent.iter().find_map(|&node| remedy_for_revoked(peer, node));
            ledgers(state, jobs, &listed(names), remedy)
        }
        Degradation::Stranded(node, jobs) => problem(
            format!("Waiting for {} to report on {}", name_in_full(peer, node), jobs_text(&jobs)),
            "they may still be running there, so they are not started again",
            remedy_for_revoked(peer, node).unwrap_or_else(|| {
                format!("bring it back, or once that machine is surely off or wiped, `peerq forget {}`", name(node))
            }),
        ),
        Degradation::Pinned(jobs) => problem(
            format!("Failover is not yet back for {}", jobs_text(&jobs)),
            "if their node fails now, they wait for it instead of being retried",
            "wait a few seconds; if it lasts, run `peerq doctor` where they run",
        ),
        Degradation::Overdue(jobs) => problem(
            format!("There has been room for over 15 s, and yet no start, for {}", jobs_text(&jobs)),
            "machines stay idle while jobs wait",
            "`peerq why JOB`, then `peerq doctor` on the nodes that it could use",
        ),
        Degradation::Relayed { node, via } => problem(
            format!(
                "{} cannot reach {} directly, and goes through {}",
                name(peer.gossip().me().id()),
                name(node),
                name(via)
            ),
            "jobs still run, but the ranks of one job on both nodes may not reach each other",
            format!(
                "check the firewall and the route to {}, or give {} an --advertise that works",
                addresses::text(peer.gossip().members(), node),
                name(node)
            ),
        ),
    }
}

/// A revoked node is in no list of nodes, and its machine may be there again under the same name.
pub fn name_in_full(peer: &Peer, node: NodeId) -> String {
    let members = peer.gossip().members();
    match members.name(node) {
        name if members.is_current(node) => name,
        name if members.current().any(|member| member.profile.name == name) => format!("the former {name}"),
        name => format!("{name} (revoked)"),
    }
}

fn remedy_for_revoked(peer: &Peer, node: NodeId) -> Option<String> {
    let members = peer.gossip().members();
    (!members.is_current(node)).then(|| {
        let (former, name) = (name_in_full(peer, node), members.name(node));
        format!("{former} cannot come back; once none of its jobs can still be running, `peerq forget {name}`")
    })
}

fn ledgers(state: LedgerHealth, jobs: usize, absent: &str, remedy: Option<String>) -> Problem {
    const STOPPED: &str = "those jobs cannot start or end, and running ones may be frozen; new jobs still run";
    const BRING_BACK: &str = "bring those nodes back; for one that is gone for good, `peerq forget NODE`";
    let queue =
        if jobs == 0 { "The queue for new jobs".into() } else { format!("The queue of {}", counted(jobs, "job")) };
    let (without, remedy) = match absent {
        "" => (String::new(), "wait a few seconds; if it lasts, look for nodes that are not up in `peerq nodes`"),
        _ => (format!(" without {absent}"), remedy.as_deref().unwrap_or(BRING_BACK)),
    };
    match state {
        LedgerHealth::Rebuilding if absent.is_empty() => {
            problem(format!("{queue} is being recovered after `peerq forget`"), STOPPED, remedy)
        }
        LedgerHealth::Rebuilding => problem(
            format!("{queue} cannot be recovered{without}, since `peerq forget` needs every remaining node to answer"),
            STOPPED,
            remedy,
        ),
        LedgerHealth::NoQuorum => problem(format!("{queue} has no quorum{without}"), STOPPED, remedy),
        LedgerHealth::NoSpare => problem(
            format!("{queue} has no node to spare{without}"),
            "one more failure could stop it, and a job whose node fails meanwhile waits for that node",
            remedy,
        ),
        LedgerHealth::Short => problem(
            format!("{queue} is stored on fewer nodes than it should be{without}"),
            "it survives one more failure, but not two",
            remedy,
        ),
    }
}

pub fn lack_of_failover(peer: &Peer) -> Option<Problem> {
    let (what, remedy) = match peer.gossip().members().current().count() {
        1 => return None,
        2 => ("with two members", "add a third member (it needs no GPU)"),
        _ => ("with only one full-time member", "add a member without `--part-time` (it needs no GPU)"),
    };
    (health::full_voters(peer.gossip()) == 1).then(|| {
        problem(
            format!("There is no failover {what}"),
            "while a node is down, the jobs that ran on it wait for it, and queued jobs may too",
            format!("{remedy}: `peerq invite` here, then `peerq up --join TICKET` there"),
        )
    })
}
