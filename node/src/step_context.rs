//! What a runner tells a step about the attempt that it joins.

use std::sync::Arc;

use peerq_api::StepContext;
use peerq_gossip::NodeId;
use peerq_placement::{
    Launch,
    model::{ClaimId, Dialect},
};
use serde::{Deserialize, Serialize};

use crate::{dialects, node::Node};

#[derive(Serialize, Deserialize)]
pub struct Site {
    pub attempt: u32,
    /// Never empty.
    pub peers: Vec<(NodeId, ClaimId)>,
    pub context: StepContext,
}

/// The variables are those of `dialect`, or else of the job's own.
pub fn describe(node: &Node, claim: ClaimId, dialect: Option<Dialect>) -> Option<Site> {
    let launch = {
        let peer = node.peer.borrow();
        let attempt = peer.runner().running().find(|attempt| attempt.claim == claim)?;
        Launch {
            claim,
            job: attempt.job,
            info: attempt.info.clone(),
            payload: Arc::default(),
            task: attempt.task,
            attempt: attempt.number,
            allocation: attempt.allocation.clone(),
            deadline: None,
            peers: if attempt.peers.is_empty() { vec![(node.id, claim)] } else { attempt.peers.clone() },
            is_placeholder: attempt.is_placeholder(),
        }
    };
    let request = &launch.info.request;
    let nodes: Vec<String> = launch.peers.iter().map(|(peer, _)| node.name_of(*peer)).collect();
    let spoken = dialects::variables(dialect.unwrap_or(request.dialect), node, &launch, &nodes, &[]);
    let context = StepContext {
        info: launch.info.clone(),
        task: launch.task,
        nodes,
        cpus: launch.allocation.cpus,
        gpus: launch.allocation.gpus.len() as u32,
        variables: spoken.of_job.into_iter().map(|(name, value)| (name.into(), value.map(Into::into))).collect(),
    };
    Some(Site { attempt: launch.attempt, peers: launch.peers, context })
}
