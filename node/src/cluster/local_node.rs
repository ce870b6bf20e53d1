//! A running member's own identity, and keeping its addresses and those of the others current.

use std::{cell::RefCell, collections::BTreeMap, net::SocketAddr, path::PathBuf, rc::Rc, time::Duration};

use peerq_gossip::{Location, Member, MemberFact, NodeId};
use peerq_net::{Contact, Directory, Net};
use peerq_placement::{Input, Peer};
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{addresses, identity::Identity};
use crate::{core::Core, store::Store};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// A ticket still works when some of the members that it names are down.
const MAX_CONTACTS: usize = 3;

const LOG_INTERVAL: Duration = Duration::from_millis(400);

pub struct LocalNode {
    core: Core,
    store: Rc<Store>,
    dir: PathBuf,
    identity: RefCell<Identity>,
}

impl LocalNode {
    pub fn new(core: Core, store: Rc<Store>, dir: PathBuf, identity: Identity) -> Self {
        Self { core, store, dir, identity: identity.into() }
    }

    pub fn listen(&self) -> SocketAddr {
        self.identity.borrow().listen
    }

    /// Notes on disk that this node's key must not be used again.
    pub fn retire_key(&self, reason: &str) {
        self.identity.borrow_mut().retired = Some(reason.into());
        self.identity.borrow().save(&self.store).unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// This node, and the few others that are likeliest to answer.
    pub(super) fn contacts(&self) -> Vec<Contact> {
        // The network may have come up, or changed, since this node last looked.
        let location = self.identity.borrow().locate(&self.dir);
        self.core.read(|peer| {
            let (gossip, members) = (peer.gossip(), peer.gossip().members());
            let mut others: Vec<&Member> =
                members.current().filter(|it| it.id() != self.core.id() && gossip.is_up(it.id())).collect();
            others.sort_by_key(|member| (member.profile.part_time, member.number));
            let own = addresses::contact_at(gossip.me().profile.key, &location);
            let others = others.iter().map(|it| addresses::contact(members, it));
            [own].into_iter().chain(others).take(MAX_CONTACTS).collect()
        })
    }

    /// Announces the node's location, and again whenever it changes.
    pub async fn announce_location(self: Rc<Self>, mut location: Location) {
        let (generation, key) = self.core.read(|peer| (peer.gossip().me().generation, peer.gossip().me().profile.key));
        for revision in 0.. {
            let fact = MemberFact::Location(self.core.id(), Location { generation, revision, ..location.clone() });
            self.core.send(Input::Membership(fact));
            location = loop {
                sleep(POLL_INTERVAL).await;
                self.core.read(|peer| self.drop_stale_hints(peer));
                let (identity, dir) = (self.identity.borrow().clone(), self.dir.clone());
                // Listing the interfaces waits for a lock of the kernel's, which a driver may hold for seconds.
                match spawn_blocking(move || identity.locate(&dir)).await {
                    Ok(present) if present != location => break present,
                    _ => {}
                }
            };
            tracing::info!("this node is now at {}", addresses::contact_at(key, &location));
        }
    }

    /// Once this node has caught up with the cluster, gossip knows at least as much as a ticket did of those who answer.
    fn drop_stale_hints(&self, peer: &Peer) {
        let (gossip, members) = (peer.gossip(), peer.gossip().members());
        let is_stale = |hint: &mut Contact| {
            let member = members.get(hint.key.id());
            member.is_some_and(|member| gossip.answers(member.id()) || addresses::contact(members, member) == *hint)
                || members.removal(hint.key.id()).is_some()
        };
        if gossip.has_caught_up() && self.identity.borrow_mut().hints.extract_if(.., is_stale).count() > 0 {
            self.identity.borrow().save(&self.store).unwrap_or_else(|error| tracing::debug!("{error}"));
        }
    }
}

/// Keeps the transport's directory of members current, and logs who goes down and comes back.
pub struct MemberWatcher {
    local_node: Rc<LocalNode>,
    revision: u64,
    /// Whether each member was up when last logged.
    logged: BTreeMap<NodeId, bool>,
    next_log: Instant,
}

impl MemberWatcher {
    pub fn new(local_node: Rc<LocalNode>) -> Self {
        Self { local_node, revision: 0, logged: BTreeMap::new(), next_log: Instant::now() }
    }

    pub fn update(&mut self, peer: &Peer, net: &Net) {
        let (gossip, members) = (peer.gossip(), peer.gossip().members());
        if std::mem::replace(&mut self.revision, gossip.members_revision()) != gossip.members_revision() {
            let others = members.current().filter(|member| member.id() != gossip.me().id());
            let hints = &self.local_node.identity.borrow().hints;
            let contact = |member| addresses::with_hints(addresses::contact(members, member), hints);
            let removed = members.ever().filter(|member| members.removal(member.id()).is_some());
            let removed = removed.map(|member| member.profile.key).collect();
            net.set_directory(Directory { members: others.map(contact).collect(), removed });
        }
        if Instant::now() < self.next_log {
            return;
        }
        self.next_log = Instant::now() + LOG_INTERVAL;
        for member in members.current() {
            let is_up = gossip.is_up(member.id());
            match (self.logged.insert(member.id(), is_up).unwrap_or(true), is_up) {
                (true, false) => tracing::warn!("{} is down", member.profile.name),
                (false, true) => tracing::info!("{} is back", member.profile.name),
                _ => {}
            }
        }
    }
}
