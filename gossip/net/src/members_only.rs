//! Runs a libp2p behaviour on members' connections alone. To a stranger it does not exist.

use std::{
    collections::HashSet,
    task::{Context, Poll},
};

use either::Either;
use libp2p::{
    Multiaddr, PeerId,
    core::{Endpoint, transport::PortUse},
    swarm::{
        ConnectionDenied, ConnectionId, FromSwarm, NetworkBehaviour, THandler, THandlerInEvent, THandlerOutEvent,
        ToSwarm,
        behaviour::{ConnectionClosed, ConnectionEstablished},
        dummy,
    },
};

pub struct MembersOnly<B> {
    pub inner: B,
    pub members: HashSet<PeerId>,
    /// A connection keeps the rights that its peer had when it was made.
    admitted: Vec<(PeerId, ConnectionId)>,
}

impl<B: NetworkBehaviour> MembersOnly<B> {
    pub fn new(inner: B) -> Self {
        Self { inner, members: HashSet::new(), admitted: Vec::new() }
    }

    pub fn is_admitted(&self, connection: ConnectionId) -> bool {
        self.admitted.iter().any(|(_, admitted)| *admitted == connection)
    }

    fn others_of(&self, peer: PeerId, connection: ConnectionId) -> usize {
        self.admitted.iter().filter(|(owner, other)| *owner == peer && *other != connection).count()
    }

    fn admit(
        &mut self,
        peer: PeerId,
        connection: ConnectionId,
        handler: impl FnOnce(&mut B) -> Result<THandler<B>, ConnectionDenied>,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        if !self.members.contains(&peer) {
            return Ok(Either::Right(dummy::ConnectionHandler));
        }
        let handler = handler(&mut self.inner)?;
        self.admitted.push((peer, connection));
        Ok(Either::Left(handler))
    }
}

impl<B: NetworkBehaviour> NetworkBehaviour for MembersOnly<B> {
    type ConnectionHandler = Either<THandler<B>, dummy::ConnectionHandler>;
    type ToSwarm = B::ToSwarm;

    fn handle_established_inbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        local: &Multiaddr,
        remote: &Multiaddr,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.admit(peer, connection, |inner| {
            inner.handle_established_inbound_connection(connection, peer, local, remote)
        })
    }

    fn handle_established_outbound_connection(
        &mut self,
        connection: ConnectionId,
        peer: PeerId,
        address: &Multiaddr,
        role: Endpoint,
        port: PortUse,
    ) -> Result<THandler<Self>, ConnectionDenied> {
        self.admit(peer, connection, |inner| {
            inner.handle_established_outbound_connection(connection, peer, address, role, port)
        })
    }

    /// The inner behaviour counts a peer's connections, and must not count those that it never saw.
    fn on_swarm_event(&mut self, event: FromSwarm) {
        match event {
            FromSwarm::ConnectionEstablished(made) if self.is_admitted(made.connection_id) => {
                let other_established = self.others_of(made.peer_id, made.connection_id);
                let made = ConnectionEstablished { other_established, ..made };
                self.inner.on_swarm_event(FromSwarm::ConnectionEstablished(made));
            }
            FromSwarm::ConnectionClosed(closed) if self.is_admitted(closed.connection_id) => {
                let remaining_established = self.others_of(closed.peer_id, closed.connection_id);
                self.admitted.retain(|(_, connection)| *connection != closed.connection_id);
                self.inner
                    .on_swarm_event(FromSwarm::ConnectionClosed(ConnectionClosed { remaining_established, ..closed }));
            }
            FromSwarm::ConnectionEstablished(_) | FromSwarm::ConnectionClosed(_) | FromSwarm::AddressChange(_) => {}
            other => self.inner.on_swarm_event(other),
        }
    }

    fn on_connection_handler_event(&mut self, peer: PeerId, connection: ConnectionId, event: THandlerOutEvent<Self>) {
        let Either::Left(event) = event;
        self.inner.on_connection_handler_event(peer, connection, event);
    }

    fn poll(&mut self, context: &mut Context<'_>) -> Poll<ToSwarm<Self::ToSwarm, THandlerInEvent<Self>>> {
        self.inner.poll(context).map(|action| action.map_in(Either::Left))
    }
}
