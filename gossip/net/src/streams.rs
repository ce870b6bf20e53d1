//! A libp2p behaviour that hands over plain streams, in both directions.
//!
//! It also bounds the connections that have yet to show a key, so that silent ones cannot keep a member out.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    io,
    net::IpAddr,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
};

use libp2p::{
    Multiaddr, PeerId, StreamProtocol,
    core::{Endpoint, transport::PortUse, upgrade::ReadyUpgrade},
    multiaddr::Protocol,
    swarm::{
        ConnectionDenied, ConnectionHandler, ConnectionHandlerEvent, ConnectionId, FromSwarm, NetworkBehaviour,
        NotifyHandler, SubstreamProtocol, ToSwarm, handler::ConnectionEvent,
    },
};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::oneshot,
};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt};

const PROTOCOL: StreamProtocol = StreamProtocol::new("/peerq/2");
const MAX_HANDSHAKES_PER_ADDRESS: usize = 64;
/// Members' addresses are not held to this.
const MAX_HANDSHAKES: usize = 512;

type Upgrade = ReadyUpgrade<StreamProtocol>;
pub type Reply = oneshot::Sender<io::Result<Stream>>;

/// A stream between two nodes, which keeps its connection open for as long as it lives.
#[derive(Debug)]
pub struct Stream {
    inner: Compat<libp2p::Stream>,
    _connection: Arc<()>,
}

#[derive(Debug)]
pub struct Inbound {
    pub peer: PeerId,
    pub connection: ConnectionId,
    pub stream: Stream,
}

#[derive(Default)]
pub struct Streams {
    pub member_addresses: HashSet<IpAddr>,
    handshakes: HashMap<ConnectionId, IpAddr>,
    actions: VecDeque<ToSwarm<Inbound, Reply>>,
    uses: HashMap<ConnectionId, Use>,
}

struct Use {
    /// Held by the connection's handler, and by each of its streams.
    token: Weak<()>,
    was_unused: bool,
}

pub struct Handler {
    token: Arc<()>,
    actions: VecDeque<ConnectionHandlerEvent<Upgrade, Reply, Stream>>,
}

impl Streams {
    /// The connections that have no stream of ours, and had none at the last call.
    pub fn unused(&mut self) -> Vec<ConnectionId> {
        self.uses.retain(|_, it| it.token.strong_count() > 0);
        let check = |(connection, it): (&ConnectionId, &mut Use)| {
            let is_unused = it.token.strong_count() == 1;
            (std::mem::replace(&mut it.was_unused, is_unused) && is_unused).then_some(*connection)
        };
        self.uses.iter_mut().filter_map(check).collect()
    }

    fn note_use(&mut self, connection: ConnectionId) {
        self.uses.entry(connection).and_modify(|it| it.was_unused = false);
    }

    fn handler(&mut self, connection: ConnectionId) -> Handler {
        let token = Arc::new(());
        self.uses.insert(connection, Use { token: Arc::downgrade(&token), was_unused: false });
        Handler { token, actions: VecDeque::new() }
    }

    pub fn open(&mut self, peer_id: PeerId, connection: ConnectionId, reply: Reply) {
        self.note_use(connection);
        let handler = NotifyHandler::One(connection);
        self.actions.push_back(ToSwarm::NotifyHandler { peer_id, handler, event: reply });
    }
}

impl NetworkBehaviour for Streams {
    type ConnectionHandler = Handler;
    type ToSwarm = Inbound;

    fn handle_pending_inbound_connection(
        &mut self,
        connection: ConnectionId,
        _: &Multiaddr,
        remote: &Multiaddr,
    ) -> Result<(), ConnectionDenied> {
        let ip = match remote.iter().next() {
            Some(Protocol::Ip4(ip)) => ip.into(),
            Some(Protocol::Ip6(ip)) => ip.to_canonical(),
            _ => return Err(ConnectionDenied::new(io::Error::other("it has no address"))),
        };
        let is_full = self.handshakes.len() >= MAX_HANDSHAKES && !self.member_addresses.contains(&ip);
        if is_full || self.handshakes.values().filter(|&&other| other == ip).count() >= MAX_HANDSHAKES_PER_ADDRESS {
            return Err(ConnectionDenied::new(io::Error::other("too many handshakes")));
        }
        self.handshakes.insert(connection, ip);
        Ok(())
    }

    fn handle_established_inbound_connection(
        &mut self,
        connection: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: &Multiaddr,
    ) -> Result<Handler, ConnectionDenied> {
        self.handshakes.remove(&connection);
        Ok(self.handler(connection))
    }

    fn handle_established_outbound_connection(
        &mut self,
        connection: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: Endpoint,
        _: PortUse,
    ) -> Result<Handler, ConnectionDenied> {
        Ok(self.handler(connection))
    }

    fn on_swarm_event(&mut self, event: FromSwarm) {
        if let FromSwarm::ListenFailure(failure) = event {
            self.handshakes.remove(&failure.connection_id);
        }
    }

    fn on_connection_handler_event(&mut self, peer: PeerId, connection: ConnectionId, stream: Stream) {
        self.note_use(connection);
        self.actions.push_back(ToSwarm::GenerateEvent(Inbound { peer, connection, stream }));
    }

    /// No waker is needed: the service polls the swarm again after everything that adds an action.
    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ToSwarm<Inbound, Reply>> {
        self.actions.pop_front().map_or(Poll::Pending, Poll::Ready)
    }
}

impl ConnectionHandler for Handler {
    type FromBehaviour = Reply;
    type ToBehaviour = Stream;
    type InboundProtocol = Upgrade;
    type OutboundProtocol = Upgrade;
    type InboundOpenInfo = ();
    type OutboundOpenInfo = Reply;

    fn listen_protocol(&self) -> SubstreamProtocol<Self::InboundProtocol> {
        SubstreamProtocol::new(ReadyUpgrade::new(PROTOCOL), ())
    }

    fn poll(&mut self, _: &mut Context<'_>) -> Poll<ConnectionHandlerEvent<Self::OutboundProtocol, Reply, Stream>> {
        self.actions.pop_front().map_or(Poll::Pending, Poll::Ready)
    }

    fn on_behaviour_event(&mut self, reply: Reply) {
        let protocol = SubstreamProtocol::new(ReadyUpgrade::new(PROTOCOL), reply);
        self.actions.push_back(ConnectionHandlerEvent::OutboundSubstreamRequest { protocol });
    }

    fn on_connection_event(&mut self, event: ConnectionEvent<Upgrade, Upgrade, (), Reply>) {
        let stream = |inner: libp2p::Stream| Stream { inner: inner.compat(), _connection: self.token.clone() };
        match event {
            ConnectionEvent::FullyNegotiatedInbound(inbound) => {
                self.actions.push_back(ConnectionHandlerEvent::NotifyBehaviour(stream(inbound.protocol)));
            }
            ConnectionEvent::FullyNegotiatedOutbound(opened) => drop(opened.info.send(Ok(stream(opened.protocol)))),
            ConnectionEvent::DialUpgradeError(failure) => {
                drop(failure.info.send(Err(io::Error::other(failure.error.to_string()))));
            }
            _ => {}
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_read(context, buffer)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(context)
    }
}
