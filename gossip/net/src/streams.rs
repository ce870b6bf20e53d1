//! A libp2p behaviour that hands over plain streams, in both directions.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    io,
    sync::{Arc, Weak},
    task::{Context, Poll},
};

use libp2p::{
    Multiaddr, PeerId, StreamProtocol,
    core::{Endpoint, transport::PortUse, upgrade::ReadyUpgrade},
    swarm::{
        ConnectionDenied, ConnectionHandler, ConnectionHandlerEvent, ConnectionId, FromSwarm, NetworkBehaviour,
        NotifyHandler, SubstreamProtocol, ToSwarm, handler::ConnectionEvent,
    },
};
use tokio::sync::oneshot;

use crate::Stream;

const PROTOCOL: StreamProtocol = StreamProtocol::new("/peerq/2");

pub type Reply = oneshot::Sender<io::Result<Stream>>;

#[derive(Debug)]
pub struct Inbound {
    pub peer: PeerId,
    pub connection: ConnectionId,
    pub stream: Stream,
}

#[derive(Default)]
pub struct Streams {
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
    actions: VecDeque<ConnectionHandlerEvent<ReadyUpgrade<StreamProtocol>, Reply, Stream>>,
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
        self.actions.push_back(ToSwarm::NotifyHandler {
            peer_id,
            handler: NotifyHandler::One(connection),
            event: reply,
        });
    }
}

impl NetworkBehaviour for Streams {
    type ConnectionHandler = Handler;
    type ToSwarm = Inbound;

    fn handle_established_inbound_connection(
        &mut self,
        connection: ConnectionId,
        _: PeerId,
        _: &Multiaddr,
        _: &Multiaddr,
    ) -> Result<Handler, ConnectionDenied> {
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

    fn on_swarm_event(&mut self, _: FromSwarm) {}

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
    type InboundProtocol = ReadyUpgrade<StreamProtocol>;
    type OutboundProtocol = ReadyUpgrade<StreamProtocol>;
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

    fn on_connection_event(
        &mut self,
        event: ConnectionEvent<Self::InboundProtocol, Self::OutboundProtocol, (), Reply>,
    ) {
        match event {
            ConnectionEvent::FullyNegotiatedInbound(inbound) => {
                let stream = Stream::new(inbound.protocol, self.token.clone());
                self.actions.push_back(ConnectionHandlerEvent::NotifyBehaviour(stream));
            }
            ConnectionEvent::FullyNegotiatedOutbound(outbound) => {
                drop(outbound.info.send(Ok(Stream::new(outbound.protocol, self.token.clone()))))
            }
            ConnectionEvent::DialUpgradeError(failure) => {
                let error: libp2p::swarm::StreamUpgradeError<Infallible> = failure.error;
                drop(failure.info.send(Err(io::Error::other(error.to_string()))));
            }
            _ => {}
        }
    }
}
