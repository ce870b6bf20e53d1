//! The connections of those who are not members: strangers, who get little and not for long, and guests.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use libp2p::swarm::ConnectionId;
use peerq_gossip::NodeKey;
use tokio::time::{Instant, sleep_until};

/// A stranger has this long to join. When there are too many, the oldest makes way.
const STRANGER_LIMIT: Duration = Duration::from_secs(10);
const MAX_STRANGERS: usize = 256;
/// Joining takes one stream. A stranger who could open many would use up the node's slots for joiners.
const STREAMS_PER_STRANGER: usize = 2;
/// The most streams that strangers can have open.
pub const MAX_STRANGER_STREAMS: usize = MAX_STRANGERS * STREAMS_PER_STRANGER;
/// A laptop that changes networks leaves dead connections behind, so here too the oldest makes way.
const CONNECTIONS_PER_GUEST: usize = 2;

struct Outsider {
    key: Option<NodeKey>,
    connection: ConnectionId,
    since: Instant,
    streams: usize,
}

#[derive(Default)]
pub struct Outsiders {
    pub guests: BTreeSet<NodeKey>,
    /// The oldest comes first.
    connected: VecDeque<Outsider>,
}

impl Outsiders {
    /// Returns a connection that must make way.
    pub fn add(&mut self, key: Option<NodeKey>, connection: ConnectionId) -> Option<ConnectionId> {
        self.connected.push_back(Outsider { key, connection, since: Instant::now(), streams: 0 });
        let (competing, max): (Vec<_>, _) = if key.is_some_and(|key| self.guests.contains(&key)) {
            (self.connected.iter().filter(|it| it.key == key).collect(), CONNECTIONS_PER_GUEST)
        } else {
            (self.strangers().collect(), MAX_STRANGERS)
        };
        (competing.len() > max).then(|| competing[0].connection)
    }

    pub fn remove(&mut self, connection: ConnectionId) {
        self.connected.retain(|it| it.connection != connection);
    }

    /// Waits for the first stranger's time to run out. Without one, it returns at once.
    pub async fn expired(&self) -> Option<ConnectionId> {
        let oldest = self.strangers().next()?;
        sleep_until(oldest.since + STRANGER_LIMIT).await;
        Some(oldest.connection)
    }

    /// Counts a stream, and says whether it is to be served.
    pub fn allows_stream(&mut self, connection: ConnectionId) -> bool {
        self.connected.iter_mut().find(|it| it.connection == connection).is_some_and(|it| {
            it.streams = it.streams.saturating_add(1);
            it.streams <= STREAMS_PER_STRANGER || it.key.is_some_and(|key| self.guests.contains(&key))
        })
    }

    fn strangers(&self) -> impl Iterator<Item = &Outsider> {
        self.connected.iter().filter(|it| it.key.is_none_or(|key| !self.guests.contains(&key)))
    }
}
