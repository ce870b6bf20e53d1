//! The order of the waiting jobs, and when each should start.

use std::collections::BTreeMap;

use peerq_api::TurnView;
use peerq_model::Summary;
use peerq_placement::{
    Peer,
    policy::{Order, WaitAnalysis},
};

use crate::core::clock;

pub fn turns(peer: &Peer, with_starts: bool) -> Vec<TurnView> {
    let (gossip, now) = (peer.gossip(), clock::wall());
    let (line, mut starts) = (Vec::from_iter(Order::new(gossip.state(), now)), BTreeMap::new());
    if with_starts {
        let analysis = WaitAnalysis::new(gossip, now, None);
        // As for `why`, a job is held up only by those that agree with it in needing GPUs or not.
        let (with_gpus, without): (Vec<&Summary>, _) = line.iter().partition(|job| job.class().needs.gpus.is_some());
        starts.extend([with_gpus, without].iter().flat_map(|line| analysis.forecast(line, None)));
    }
    let view = |job: &&Summary| {
        let (start, nodes) = starts.remove(&job.key).unzip();
        let nodes = nodes.into_iter().flatten().map(|node| gossip.members().name(node)).collect();
        TurnView { job: job.info.number.0, start_ms: start.map(|at| at.0), nodes }
    };
    line.iter().map(view).collect()
}
