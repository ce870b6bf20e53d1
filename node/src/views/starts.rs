//! The problems of `status` that keep jobs from starting.

use std::collections::BTreeSet;

use peerq_api::{NodeState, NodeView, Problem, units::duration_text};
use peerq_gossip::Gossip;
use peerq_placement::{
    Peer, Shared,
    model::{Held, Summary, limits},
    policy::{counted, listed, willing_nodes},
};

pub fn problems(peer: &Peer, nodes: &[NodeView]) -> Vec<Problem> {
    [stalled_supervisors(nodes), declined_jobs(peer.gossip())].concat()
}

/// A node's reason quotes a job's paths and command, and so is left to `why`.
fn declined_jobs(gossip: &Gossip<Shared>) -> Vec<Problem> {
    let hour = duration_text(limits::HOLD_DECLINED_AFTER.as_secs());
    let waiting = || gossip.state().queue.unfinished().filter(|job| job.waiting > 0).map(|job| &**job);
    let ids = |jobs: &[&Summary]| listed(jobs.iter().map(|job| job.info.number.to_string()));
    // An array that runs on the other nodes is not held up.
    let is_held_up =
        |job: &&Summary| job.running == 0 || willing_nodes(gossip, job.class(), &job.declined_by).next().is_none();
    let retried: Vec<&Summary> =
        waiting().filter(|job| job.claimable > 0 && !job.declined_by.is_empty()).filter(is_held_up).collect();
    let held: Vec<&Summary> = waiting().filter(|job| job.held == Some(Held::Declined)).collect();
    let nodes: BTreeSet<_> = retried.iter().flat_map(|job| &job.declined_by).collect();
    let retried = retried.first().map(|first| Problem {
        what: format!(
            "{} could not start on {}, and will be tried again: {}",
            counted(retried.len(), "job"),
            listed(nodes.into_iter().map(|&node| gossip.members().name(node))),
            ids(&retried)
        ),
        risk: format!("a job that every node has declined for {hour} is held"),
        remedy: format!(
            "`peerq why {}` gives the reason; a file server or the user directory may be down",
            first.info.number
        ),
    });
    let held = held.first().map(|first| Problem {
        what: format!("Held after every node declined for {hour}: {} ({})", counted(held.len(), "job"), ids(&held)),
        risk: "they are not tried again until they are released".into(),
        remedy: format!("mend what `peerq why {}` names, then `peerq release` them", first.info.number),
    });
    retried.into_iter().chain(held).collect()
}

fn stalled_supervisors(nodes: &[NodeView]) -> Vec<Problem> {
    let describe = |NodeView { name, .. }: &NodeView| Problem {
        what: format!("The supervisor of {name} does not answer"),
        risk: "the node takes no new job and serves no logs; its running jobs go on, within their time limits".into(),
        remedy: format!(
            "`peerq doctor` on {name} names the process; if it is stopped, send it CONT, and the node recovers by \
             itself; killing it also kills its jobs, which are then retried"
        ),
    };
    nodes.iter().filter(|node| node.state == NodeState::Stalled).map(describe).collect()
}
