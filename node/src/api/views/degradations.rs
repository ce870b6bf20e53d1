//! Puts into words what the scheduler finds wrong with jobs and with the links between nodes.

use std::collections::BTreeSet;

use peerq_api::Problem;
use peerq_gossip::{Gossip, NodeId};
use peerq_model::{
    JobNumber,
    text::{counted, listed},
};
use peerq_placement::{
    Shared,
    health::{self, Degradation, LedgerHealth},
};

use super::nodes::name_in_full;
use crate::cluster::addresses;

pub fn describe(gossip: &Gossip<Shared>, degradation: Degradation) -> Problem {
    let members = gossip.members();
    let jobs_text = |jobs: &BTreeSet<JobNumber>| {
        format!("{}: {}", counted(jobs.len(), "job"), listed(jobs.iter().map(ToString::to_string)))
    };
    match degradation {
        Degradation::Ledgers { state, jobs, mut absent } => {
            if absent.is_empty() {
                // A node that was shut down cleanly gave up its votes, but it is still what the ledger lacks.
                absent.extend(members.current().map(|member| member.id()).filter(|&node| !gossip.is_up(node)));
            }
            let names: BTreeSet<String> = absent.iter().map(|&node| name_in_full(gossip, node)).collect();
            let remedy = absent.iter().find_map(|&node| remedy_for_revoked(gossip, node));
            ledgers(state, jobs, &listed(names), remedy)
        }
        Degradation::Stranded(node, jobs) => Problem::new(
            format!("Only {} knows what became of {}", name_in_full(gossip, node), jobs_text(&jobs)),
            "they may still be running there, so they are not started again",
            remedy_for_revoked(gossip, node).unwrap_or_else(|| {
                let name = members.name(node);
                format!("bring it back, or run `peerq forget {name}` once you are sure that it is off or wiped")
            }),
        ),
        Degradation::Pinned(jobs) => Problem::new(
            format!("Failover has not yet been restored for {}", jobs_text(&jobs)),
            "if their node fails now, they wait for it instead of being retried",
            "wait a few seconds; if this lasts, run `peerq doctor` on the nodes where they run",
        ),
        Degradation::Overdue(jobs) => Problem::new(
            format!("The cluster has had room for over 15 seconds, but has not started {}", jobs_text(&jobs)),
            "machines stay idle while jobs wait",
            "run `peerq why JOB`, then run `peerq doctor` on the nodes that the job could use",
        ),
        Degradation::Relayed { node, via } => {
            let [me, name, via] = [gossip.me().id(), node, via].map(|node| members.name(node));
            let addresses = addresses::text(members, node);
            Problem::new(
                format!("{me} cannot reach {name} directly, and goes through {via}"),
                "jobs still run, but the processes of a job that spans both nodes may not reach each other",
                format!("check the firewall and the route to {addresses}, or give {name} an --advertise that works"),
            )
        }
    }
}

fn remedy_for_revoked(gossip: &Gossip<Shared>, node: NodeId) -> Option<String> {
    (!gossip.members().is_current(node)).then(|| {
        let (former, name) = (name_in_full(gossip, node), gossip.members().name(node));
        format!("{former} cannot come back; run `peerq forget {name}` once none of its jobs can still be running")
    })
}

fn ledgers(state: LedgerHealth, jobs: usize, absent: &str, remedy: Option<String>) -> Problem {
    const STOPPED: &str = "those jobs cannot start or end, and running ones may be frozen; new jobs still run";
    const BRING_BACK: &str = "bring those nodes back; if one is gone for good, run `peerq forget NODE`";
    let (without, remedy) = match absent {
        "" => (String::new(), "wait a few seconds; if this lasts, look for nodes that are not up in `peerq nodes`"),
        _ => (format!(" without {absent}"), remedy.as_deref().unwrap_or(BRING_BACK)),
    };
    let (what, risk) = match state {
        LedgerHealth::Rebuilding if absent.is_empty() => ("are being recovered after `peerq forget`".into(), STOPPED),
        LedgerHealth::Rebuilding => (
            format!("cannot be recovered{without}, since `peerq forget` needs every remaining node to answer"),
            STOPPED,
        ),
        LedgerHealth::NoQuorum => (format!("cannot be updated{without}"), STOPPED),
        LedgerHealth::NoSpare => (
            format!("are stored on too few nodes{without}"),
            "if one more node fails, those jobs may be unable to start or end, and any that ran on it wait for it",
        ),
        LedgerHealth::Short => (
            format!("have fewer copies than they should{without}"),
            "those jobs are safe if one more node fails, but may be unable to start or end if two do",
        ),
    };
    let jobs = if jobs == 0 { "new jobs".into() } else { counted(jobs, "job") };
    Problem::new(format!("The records of {jobs} {what}"), risk, remedy)
}

pub fn lack_of_failover(gossip: &Gossip<Shared>) -> Option<Problem> {
    let (what, remedy) = match gossip.members().current().count() {
        1 => return None,
        2 => ("with two members", "add a third member (it needs no GPU)"),
        _ => ("with only one full-time member", "add a member without `--part-time` (it needs no GPU)"),
    };
    (health::full_voters(gossip) == 1).then(|| {
        Problem::new(
            format!("There is no failover {what}"),
            "while a node is down, the jobs that ran on it wait for it, and queued jobs may have to wait too",
            format!("{remedy}: run `peerq invite` here, then `peerq up --join TICKET` there"),
        )
    })
}
