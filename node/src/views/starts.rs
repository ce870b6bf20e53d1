//! The problems of `status` that keep jobs from starting.

use peerq_api::{NodeState, NodeView, Problem};

pub fn stalled_supervisors(nodes: &[NodeView]) -> Vec<Problem> {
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
