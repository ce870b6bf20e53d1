//! What a node does when its store has lost its latest writes.
//!
//! A node with peers may have forgotten votes, so it needs a new key. A lone one goes on, and says what happened.

use std::path::Path;

use anyhow::Result;
use peerq_api::Problem;
use peerq_gossip::{WallTime, codec};
use peerq_placement::{Peer, SettingKey, model::JobNumber, policy::counted};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{addresses, clock, identity::Identity, node::Node, store::Store};

const NOTE: &str = "data loss";
const RISK: &str = "later changes and results are gone too, so a job may run again, and one that must not is held; no id or \
                    attempt number is used again";

#[derive(Serialize, Deserialize)]
struct DataLoss {
    noticed: WallTime,
    /// The first and last id of the jobs that are known to be lost.
    jobs: Option<(JobNumber, JobNumber)>,
}

/// To be called before anything is written to the store. Returns why the node cannot go on under its key, if it cannot.
pub fn check(store: &mut Store, identity: &Identity, dir: &Path) -> Result<Option<String>> {
    let digest = Sha256::digest(codec::encode(&identity.secret));
    let Some((commits, high_water)) = store.count_commits(std::array::from_fn(|place| digest[place]))? else {
        return Ok(None);
    };
    if identity.guest_of.is_some() {
        return Ok(None);
    }
    let (now, profile) = (clock::now(), identity.profile(&addresses::locate(identity, dir)));
    let peer = Peer::recover(now, rand::random(), profile, identity.introduction.clone(), &store.records()?);
    let peer = peer.map_err(|error| store.unreadable(&error))?;
    let kept = peer.high_water();
    if high_water.has_peers || kept.has_peers || identity.retired.is_some() {
        let lost = counted(commits, "write");
        return Ok(Some(format!("its store is an old copy, or was damaged, for it has lost at least its last {lost}")));
    }
    let id = |count| JobNumber::new(count, peer.gossip().me().number);
    let jobs = (high_water.submits > kept.submits).then(|| (id(kept.submits + 1), id(high_water.submits)));
    let loss = DataLoss { noticed: now.wall, jobs };
    store.commit_with_note(&peer.skip_past(high_water), NOTE, &loss)?;
    tracing::error!("{}; {RISK}", loss.describe(&identity.name));
    Ok(None)
}

/// Why there is no such job, if it is among those that were lost.
pub fn explain(node: &Node, number: JobNumber) -> Option<String> {
    let (first, last) = node.store.borrow().note::<DataLoss>(NOTE).ok()??.jobs?;
    ((first..=last).contains(&number) && number.node_number() == first.node_number())
        .then(|| format!("job {number} was lost when the store of {} was damaged\ntry: submit it again", node.name()))
}

/// It is shown until an admin drains or undrains the node, and so has seen to it.
pub fn problem(node: &Node) -> Option<Problem> {
    let loss: DataLoss = node.store.borrow().note(NOTE).ok()??;
    let seen_to = node.peer.borrow().gossip().state().settings.stamp(&SettingKey::Drain(node.id, None));
    seen_to.is_none_or(|(when, _)| when < loss.noticed).then(|| Problem {
        what: loss.describe(&node.name()),
        risk: RISK.into(),
        remedy: format!("check its disk, and submit the lost jobs again; either `peerq undrain {0}` or `peerq drain {0}` clears this", node.name()),
    })
}

impl DataLoss {
    fn describe(&self, name: &str) -> String {
        let cause = format!("the store of {name} was damaged, and has lost its latest writes");
        match self.jobs {
            Some((first, last)) if first == last => format!("Job {first} was lost: {cause}"),
            Some((first, last)) => format!("Jobs were lost, from {first} to {last}: {cause}"),
            None => format!("Jobs may have been lost: {cause}"),
        }
    }
}
