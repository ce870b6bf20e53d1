//! Keeps the transport's directory of members current, and logs who goes down and comes back.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use peerq_gossip::NodeId;
use peerq_net::{Directory, Net};
use peerq_placement::Peer;
use tokio::time::Instant;

use super::{addresses, local_node::LocalNode};

const LOG_INTERVAL: Duration = Duration::from_millis(400);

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
            let hints = &self.local_node.hints();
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
