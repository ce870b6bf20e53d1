//! What running attempts have used so far, and their steps, which only their own nodes know. Anyone may ask.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use peerq_api::request::ListRunning;
use peerq_gossip::NodeId;
use peerq_model::{JobKey, Result};

use super::{
    client::Client,
    lookup::{Lookup, check_count},
};
use crate::cluster::calls::ListSteps;

const NODES_AT_ONCE: usize = 32;

pub async fn list(
    Lookup { core, rpc, .. }: Lookup<'_>,
    ListRunning { jobs }: ListRunning,
    client: &mut Client<ListRunning>,
) -> Result<Vec<String>> {
    check_count(&jobs)?;
    let mut by_node: BTreeMap<NodeId, BTreeSet<JobKey>> = BTreeMap::new();
    core.read(|peer| {
        let shared = peer.gossip().state();
        for job in jobs.iter().flat_map(|&number| shared.queue.numbered(number)).filter(|job| job.running > 0) {
            // The nodes of an array include those whose tasks have all ended.
            let has_it = |node: &NodeId| {
                job.class().is_gang()
                    || job.live.iter().any(|live| live.runner == *node)
                    || shared.load(*node).is_some_and(|load| load.tenants.iter().any(|it| it.job == Some(job.key)))
            };
            job.nodes
                .iter()
                .copied()
                .filter(has_it)
                .for_each(|node| _ = by_node.entry(node).or_default().insert(job.key));
        }
    });
    let ask = async |(node, jobs)| (node, rpc.call_unless_down(node, ListSteps { jobs }).await);
    let (mut answers, mut silent) = (stream::iter(by_node).map(ask).buffer_unordered(NODES_AT_ONCE), Vec::new());
    while let Some((node, answer)) = answers.next().await {
        silent.extend(answer.is_err().then(|| core.name_of(node)));
        client.send(answer.unwrap_or_default()).await?;
    }
    Ok(silent)
}
