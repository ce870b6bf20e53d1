//! The node's handles on the transport, and the events that it hears from it.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::SocketAddr,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use peerq_gossip::{NodeId, NodeKey};
use tokio::{
    io::AsyncWriteExt,
    sync::{mpsc, oneshot},
};

use crate::{
    Contact, ResumableStream, Search, Secret, Stream, calls,
    links::Link,
    routes::Routes,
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
        let caller = Caller { commands, routes: Arc::default(), boot: rand::random(), calls_made: Arc::default() };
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

/// What a stream is for. It is the stream's first byte.
#[derive(Clone, Copy)]
pub enum Purpose {
    Link = 1,
    /// Or a visit.
    Call = 2,
    Join = 3,
}

/// Whether a stream may wait for a new connection.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Dial {
    Never,
    IfNeeded,
}

/// Opens streams to members.
#[derive(Clone)]
pub struct Caller {
    commands: mpsc::UnboundedSender<Command>,
    pub(crate) routes: Arc<Routes>,
    /// These two name each call.
    pub(crate) boot: u64,
    pub(crate) calls_made: Arc<AtomicU64>,
}

impl Caller {
    /// The stream goes through another member whenever the direct link does not work.
    pub async fn call(&self, node: NodeId, search: Search) -> io::Result<ResumableStream> {
        calls::open(self, node, false, search).await
    }

    pub async fn ask_to_join(&self, contact: NodeId) -> io::Result<Stream> {
        self.open_for(contact, Purpose::Join).await
    }

    /// As [`Self::call`], for a guest.
    pub async fn visit(&self, member: NodeId) -> io::Result<ResumableStream> {
        calls::open(self, member, true, Search::Thorough).await
    }

    /// Their connections stay open, and may carry any number of visits.
    pub fn set_guests(&self, guests: BTreeSet<NodeKey>) {
        self.send_command(Command::Guests(guests));
    }

    pub(crate) async fn open_for(&self, node: NodeId, purpose: Purpose) -> io::Result<Stream> {
        let mut stream = self.open(node, Dial::IfNeeded).await?;
        stream.write_u8(purpose as u8).await?;
        Ok(stream)
    }

    /// Success shows that the member has just answered.
    pub(crate) async fn open(&self, node: NodeId, dial: Dial) -> io::Result<Stream> {
        let (reply, opened) = oneshot::channel();
        self.send_command(Command::Open(node, dial, reply));
        let opened = tokio::time::timeout(OPEN_LIMIT, opened).await?;
        opened.map_err(|_| io::Error::other("the connection closed"))?
    }

    pub(crate) fn send_command(&self, command: Command) {
        // The service ends only when the node does.
        drop(self.commands.send(command));
    }
}

pub fn clone_error(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}
