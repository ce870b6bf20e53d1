//! The transport between nodes: libp2p, with Noise and Yamux, on one TCP port.
//!
//! It carries bytes and knows nothing of what they mean. Every connection is authenticated by node key. A stranger
//! can ask to join or to visit, and nothing else: it gets no link, no call and no broadcast. Nor does a guest.

mod contact;
mod frames;
mod handshakes;
mod identity;
mod links;
mod members_only;
mod outsiders;
mod resolver;
mod service;
mod stream;
mod streams;
mod ticket;
mod transport;

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::SocketAddr,
    time::Duration,
};

use peerq_gossip::{NodeId, NodeKey};
use tokio::sync::{mpsc, oneshot};

pub use self::{
    contact::{Contact, MAX_ADDRESSES},
    frames::{read_frame, write_frame},
    identity::Secret,
    outsiders::MOST_STRANGER_STREAMS,
    resolver::resolve,
    stream::Stream,
    ticket::{MAX_TICKET_BYTES, Ticket, TicketError},
};
use self::{
    links::Link,
    service::{Command, Service},
};

/// Events waiting for the node. Past this, peers' links stop being read and broadcasts are dropped.
const EVENT_QUEUE: usize = 1024;
/// Larger messages take a link of their own, so that a snapshot never delays a heartbeat or a lease.
const BULK_BYTES: usize = 256 << 10;
const OPEN_LIMIT: Duration = Duration::from_secs(5);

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
    /// A member opened a stream with [`Caller::call`].
    Call(NodeId, Stream),
    /// Anyone at all opened a stream with [`Caller::ask_to_join`].
    Join(NodeKey, Stream),
    /// Someone who is no member opened a stream with [`Caller::visit`].
    Visit(NodeKey, Stream),
    /// This member says that our key has been removed from the cluster.
    Removed(NodeId),
}

/// What a stream is for. It is the stream's first byte.
#[derive(Clone, Copy)]
enum Purpose {
    Link = 1,
    Call = 2,
    Join = 3,
    Visit = 4,
}

/// Dropping it closes every connection.
pub struct Net {
    caller: Caller,
    events: mpsc::Sender<Event>,
    links: HashMap<(NodeId, bool), Link>,
}

/// Opens streams to members.
#[derive(Clone)]
pub struct Caller(mpsc::UnboundedSender<Command>);

impl Net {
    /// Starts the transport on the current Tokio runtime. Without an address it only dials.
    pub fn start(secret: &Secret, listen: Option<SocketAddr>) -> io::Result<(Self, mpsc::Receiver<Event>)> {
        let (events, inbox) = mpsc::channel(EVENT_QUEUE);
        let (commands, orders) = mpsc::unbounded_channel();
        tokio::spawn(Service::new(secret, listen, events.clone())?.run(orders));
        Ok((Self { caller: Caller(commands), events, links: HashMap::new() }, inbox))
    }

    pub fn caller(&self) -> Caller {
        self.caller.clone()
    }

    pub fn set_directory(&self, directory: Directory) {
        self.caller.order(Command::Directory(directory));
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
        self.caller.order(Command::Broadcast(bytes));
    }

    pub fn redial(&mut self, node: NodeId) {
        self.links.retain(|(to, _), _| *to != node);
        self.caller.order(Command::Disconnect(node));
    }
}

impl Drop for Net {
    fn drop(&mut self) {
        self.caller.order(Command::Quit);
    }
}

impl Caller {
    pub async fn call(&self, node: NodeId) -> io::Result<Stream> {
        self.open(node, Purpose::Call).await
    }

    pub async fn ask_to_join(&self, contact: NodeId) -> io::Result<Stream> {
        self.open(contact, Purpose::Join).await
    }

    pub async fn visit(&self, member: NodeId) -> io::Result<Stream> {
        self.open(member, Purpose::Visit).await
    }

    /// Their connections stay open, and may carry any number of visits.
    pub fn set_guests(&self, guests: BTreeSet<NodeKey>) {
        self.order(Command::Guests(guests));
    }

    async fn open(&self, node: NodeId, purpose: Purpose) -> io::Result<Stream> {
        use tokio::io::AsyncWriteExt;
        let (reply, opened) = oneshot::channel();
        self.order(Command::Open(node, reply));
        let opened = tokio::time::timeout(OPEN_LIMIT, opened).await?;
        let mut stream = opened.map_err(|_| io::Error::other("the connection closed"))??;
        stream.write_u8(purpose as u8).await?;
        Ok(stream)
    }

    fn order(&self, command: Command) {
        // The service ends only when the node does.
        drop(self.0.send(command));
    }
}
