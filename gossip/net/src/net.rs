//! The node's handle on the transport, and the events that it hears from it.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::SocketAddr,
};

use peerq_gossip::{NodeId, NodeKey};
use tokio::sync::mpsc;

use crate::{
    Caller, Contact, ResumableStream, Secret, Stream,
    links::Link,
    service::{Command, Service},
};

/// Events waiting for the node. Past this, peers' links stop being read and broadcasts are dropped.
const EVENT_QUEUE: usize = 1024;
/// Larger messages take a link of their own, so that a snapshot never delays a heartbeat or a lease.
const BULK_BYTES: usize = 256 << 10;

/// Whom this node serves.
#[derive(Default)]
pub struct Directory {
    pub members: Vec<Contact>,
    /// They are told so when they call, and nothing else.
    pub removed: BTreeSet<NodeKey>,
}

pub enum Event {
    Received(NodeId, Vec<u8>),
    /// The last connection to this member has closed.
    Disconnected(NodeId),
    /// A member opened a stream with [`Caller::call`]. It is the caller, and never a relay.
    Call(NodeId, ResumableStream),
    /// Anyone at all opened a stream with [`Caller::ask_to_join`].
    Join(NodeKey, Stream),
    /// Someone who is no member opened a stream with [`Caller::visit`].
    Visit(NodeKey, ResumableStream),
    /// This member says that our key has been removed from the cluster.
    Removed(NodeId),
}

/// Dropping it closes every connection.
pub struct Net {
    caller: Caller,
    events: mpsc::Sender<Event>,
    links: HashMap<(NodeId, bool), Link>,
}

impl Net {
    /// Starts the transport on the current Tokio runtime. Without an address it only dials.
    pub fn start(secret: &Secret, listen: Option<SocketAddr>) -> io::Result<(Self, mpsc::Receiver<Event>)> {
        let (events, inbox) = mpsc::channel(EVENT_QUEUE);
        let (commands, received) = mpsc::unbounded_channel();
        let caller = Caller::new(commands);
        tokio::spawn(Service::new(secret, listen, caller.clone(), events.clone())?.run(received));
        Ok((Self { caller, events, links: HashMap::new() }, inbox))
    }

    pub fn caller(&self) -> Caller {
        self.caller.clone()
    }

    pub fn set_directory(&self, directory: Directory) {
        self.caller.send_command(Command::Directory(directory));
    }

    /// Sends a frame, dialling if need be. It is dropped if the member cannot be reached or is far behind.
    pub fn send(&mut self, to: NodeId, frame: Vec<u8>) {
        let key = (to, frame.len() > BULK_BYTES);
        if self.links.get(&key).is_none_or(Link::is_closed) {
            self.links.insert(key, Link::open(to, self.caller(), self.events.clone()));
        }
        self.links[&key].send(frame);
    }

    /// Sends to every member that can be reached through others, with no guarantee.
    pub fn broadcast(&self, bytes: Vec<u8>) {
        self.caller.send_command(Command::Broadcast(bytes));
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        self.caller.send_command(Command::Quit);
    }
}
