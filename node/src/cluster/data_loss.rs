//! What a node does when its store has lost its latest writes.
//!
//! A node with peers may have forgotten votes, so it needs a new key. A lone one goes on, and says what happened.

use std::path::Path;

use anyhow::Result;
use peerq_api::Problem;
use peerq_gossip::{WallTime, codec};
use peerq_model::{Error, ErrorKind, JobNumber, SettingKey, text::counted};
use peerq_placement::Peer;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::identity::Identity;
use crate::{core::clock, store::Store};

const NOTE: &str = "data loss";
const RISK: &str = "later changes and results are gone too, so a job may run again, and one that must not is held; no id or \
                    attempt number is used again";

#[derive(Clone, Serialize, Deserialize)]
pub struct DataLoss {
    noticed: WallTime,
    /// The first and last id of the jobs that are known to be lost.
    jobs: Option<(JobNumber, JobNumber)>,
}

/// To be called before anything is written to the store. Returns why the node cannot go on under its key, if it cannot.
pub(super) fn check(store: &mut Store, identity: &Identity, dir: &Path) -> Result<Option<String>> {
    let digest = Sha256::digest(codec::encode(&identity.secret));
    let Some((commits, high_water)) = store.count_commits(std::array::from_fn(|place| digest[place]))? else {
        return Ok(None);
    };
    if identity.guest_of.is_some() {
        return Ok(None);
    }
    let peer = identity.recover_peer(store, &identity.locate(dir))?;
    let kept = peer.high_water();
    if high_water.has_peers || kept.has_peers || identity.retired.is_some() {
        let lost = counted(commits, "write");
        return Ok(Some(format!("its store is an old copy, or was damaged: it has lost at least its last {lost}")));
    }
    let id = |count| JobNumber::new(count, peer.gossip().me().number);
    let jobs = (high_water.submits > kept.submits).then(|| (id(kept.submits + 1), id(high_water.submits)));
    let loss = DataLoss { noticed: clock::wall(), jobs };
    store.commit_with_note(&peer.skip_past(high_water), NOTE, &loss)?;
    tracing::error!("{}; {RISK}", loss.describe(&identity.name));
    Ok(None)
}

impl DataLoss {
    pub fn load(store: &Store) -> Option<Self> {
        store.note(NOTE).ok()?
    }

    /// Why there is no such job, if it is among those that were lost.
    pub fn explain(&self, peer: &Peer, number: JobNumber) -> Option<Error> {
        let ((first, last), name) = (self.jobs?, &peer.gossip().me().profile.name);
        ((first..=last).contains(&number) && number.node_number() == first.node_number()).then(|| {
            let cause = format!("job {number} was lost when the store of {name} was damaged");
            Error::new(ErrorKind::UnknownJob, cause).remedy("submit it again")
        })
    }

    /// It is shown until an admin drains or undrains the node, and so has seen to it.
    pub fn problem(&self, peer: &Peer) -> Option<Problem> {
        let (me, settings) = (peer.gossip().me(), &peer.gossip().state().settings);
        let (name, seen_to) = (&me.profile.name, settings.stamp(&SettingKey::Drain(me.id(), None)));
        seen_to.is_none_or(|(when, _)| when < self.noticed).then(|| Problem {
            what: self.describe(name),
            risk: RISK.into(),
            remedy: format!(
                "check its disk, and submit the lost jobs again; either `peerq undrain {name}` or `peerq drain {name}` \
                 clears this"
            ),
        })
    }

    fn describe(&self, name: &str) -> String {
        let cause = format!("the store of {name} was damaged, and has lost its latest writes");
        match self.jobs {
            Some((first, last)) if first == last => format!("Job {first} was lost: {cause}"),
            Some((first, last)) => format!("Jobs were lost, from {first} to {last}: {cause}"),
            None => format!("Jobs may have been lost: {cause}"),
        }
    }
}
