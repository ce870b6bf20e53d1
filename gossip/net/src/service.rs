//! The task that owns the libp2p swarm: it dials, tells members from strangers, and broadcasts.

use std::{
    collections::{BTreeSet, HashMap},
    io, mem,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use libp2p::{
    Multiaddr, PeerId, Swarm, connection_limits, gossipsub,
    swarm::{
        self, ConnectionId, DialError, NetworkBehaviour, SwarmEvent,
        dial_opts::{DialOpts, PeerCondition},
    },
};
use peerq_gossip::{MESH_DEGREES, NodeId, NodeKey, PAGE_BYTES};
use sha2::{Digest, Sha256};
use tokio::{
    sync::{mpsc, oneshot},
    time::{MissedTickBehavior, interval},
};

use crate::{
    Caller, Directory, Event, Secret,
    calls::{Callee, PeerKind},
    identity::{node_key, peer_id},
    members_only::MembersOnly,
    net::{Dial, clone_error},
    outsiders::Outsiders,
    streams::{Inbound, Reply, Streams},
    transport,
};

const MAX_CONNECTIONS: u32 = 8192;
/// A connection with no link or call for this long, or at most twice as long, is closed. Gossipsub's own streams never
/// end, so libp2p would keep every connection that was ever made.
const IDLE_LIMIT: Duration = Duration::from_secs(10);

pub enum Command {
    Directory(Directory),
    Guests(BTreeSet<NodeKey>),
    Open(NodeId, Dial, Reply),
    Broadcast(Vec<u8>),
    /// Each, with whether it is connected.
    Members(oneshot::Sender<Vec<(NodeId, bool)>>),
    Quit,
}

#[derive(NetworkBehaviour)]
struct Behaviour {
    limits: connection_limits::Behaviour,
    streams: Streams,
    broadcast: MembersOnly<gossipsub::Behaviour>,
}

struct Member {
    key: NodeKey,
    peer: PeerId,
    addresses: Vec<Multiaddr>,
    /// The newest comes last.
    connections: Vec<ConnectionId>,
    /// Waiting for a dial.
    waiting: Vec<Reply>,
    /// They came while that dial was under way. If it fails they get another, since a partition may have healed since.
    latecomers: Vec<Reply>,
}

pub struct Service {
    swarm: Swarm<Behaviour>,
    topic: gossipsub::IdentTopic,
    members: HashMap<NodeId, Member>,
    ids: HashMap<PeerId, NodeId>,
    removed: BTreeSet<NodeKey>,
    outsiders: Outsiders,
    callee: Arc<Callee>,
    events: mpsc::Sender<Event>,
}

impl Service {
    pub fn new(
        secret: &Secret,
        listen: Option<SocketAddr>,
        caller: Caller,
        events: mpsc::Sender<Event>,
    ) -> io::Result<Self> {
        let keypair = secret.keypair();
        let transport = transport::build(&keypair)?;
        let limits =
            connection_limits::ConnectionLimits::default().with_max_established_incoming(Some(MAX_CONNECTIONS));
        let topic = gossipsub::IdentTopic::new("peerq");
        let behaviour = Behaviour {
            limits: connection_limits::Behaviour::new(limits),
            streams: Streams::default(),
            broadcast: MembersOnly::new(broadcaster(&topic)?),
        };
        let config = swarm::Config::with_tokio_executor()
            .with_idle_connection_timeout(IDLE_LIMIT)
            .with_dial_concurrency_factor(transport::CONCURRENT_DIALS);
        let mut swarm = Swarm::new(transport, behaviour, keypair.public().to_peer_id(), config);
        if let Some(address) = listen {
            transport::listen(&mut swarm, address)?;
        }
        let (members, ids, removed, outsiders) = Default::default();
        let callee = Callee::new(secret.key().id(), caller, events.clone());
        Ok(Self { swarm, topic, members, ids, removed, outsiders, callee, events })
    }

    pub async fn run(mut self, mut commands: mpsc::UnboundedReceiver<Command>) {
        let mut sweeps = interval(IDLE_LIMIT);
        sweeps.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                event = self.swarm.select_next_some() => self.on_event(event),
                command = commands.recv() => match command {
                    Some(Command::Directory(directory)) => self.set_directory(directory),
                    Some(Command::Guests(guests)) => self.outsiders.guests = guests,
                    Some(Command::Open(node, dial, reply)) => self.open(node, dial, reply),
                    // It fails when no member is connected. Anti-entropy covers that.
                    Some(Command::Broadcast(bytes)) => {
                        drop(self.swarm.behaviour_mut().broadcast.inner.publish(self.topic.hash(), bytes));
                    }
                    Some(Command::Members(reply)) => {
                        drop(reply.send(self.members.iter().map(|(id, it)| (*id, !it.connections.is_empty())).collect()));
                    }
                    Some(Command::Quit) | None => return,
                },
                _ = sweeps.tick() => self.close_unused(),
                Some(connection) = self.outsiders.expired() => self.drop_outsider(connection),
            }
        }
    }

    fn set_directory(&mut self, directory: Directory) {
        let mut former = mem::take(&mut self.members);
        for contact in &directory.members {
            let key = contact.key;
            let known = former.remove(&key.id()).filter(|member| member.key == key);
            let new = || {
                let (addresses, connections, waiting, latecomers) = Default::default();
                peer_id(&key).map(|peer| Member { key, peer, addresses, connections, waiting, latecomers })
            };
            if let Some(member) = known.or_else(new) {
                self.members.insert(key.id(), Member { addresses: transport::multiaddrs(contact), ..member });
            }
        }
        for gone in former.into_values() {
            let _not_connected = self.swarm.disconnect_peer_id(gone.peer);
        }
        self.ids = self.members.iter().map(|(id, member)| (member.peer, *id)).collect();
        self.swarm.behaviour_mut().broadcast.members = self.ids.keys().copied().collect();
        let addresses = directory.members.iter().flat_map(|contact| &contact.addresses);
        self.swarm.behaviour_mut().streams.member_addresses = addresses.map(SocketAddr::ip).collect();
        self.removed = directory.removed;
    }

    fn open(&mut self, node: NodeId, dial: Dial, reply: Reply) {
        let Some(member) = self.members.get_mut(&node) else {
            return drop(reply.send(Err(io::Error::other("it is not a member"))));
        };
        if let Some(&connection) = member.connections.last() {
            return self.swarm.behaviour_mut().streams.open(member.peer, connection, reply);
        } else if dial == Dial::Never {
            return drop(reply.send(Err(io::ErrorKind::NotConnected.into())));
        }
        member.latecomers.push(reply);
        self.dial(node);
    }

    /// Starts a dial for the latecomers, unless one is under way.
    fn dial(&mut self, node: NodeId) {
        let Some(member) = self.members.get_mut(&node) else { return };
        member.latecomers.retain(|reply| !reply.is_closed());
        if member.latecomers.is_empty() {
            return;
        }
        // A port of its own, because one shared with the listener cannot be dialled from twice in a row.
        let dial = DialOpts::peer_id(member.peer)
            .condition(PeerCondition::NotDialing)
            .addresses(member.addresses.clone())
            .allocate_new_port();
        let started = self.swarm.dial(dial.build());
        if !matches!(started, Err(DialError::DialPeerConditionFalse(_))) {
            member.waiting.append(&mut member.latecomers);
            started.unwrap_or_else(|error| member.fail(&error));
        }
    }

    fn close_unused(&mut self) {
        let unused = self.swarm.behaviour_mut().streams.unused();
        for member in self.members.values_mut().filter(|_| !unused.is_empty()) {
            member.connections.retain(|connection| !unused.contains(connection));
        }
        unused.into_iter().for_each(|connection| _ = self.swarm.close_connection(connection));
    }

    fn drop_outsider(&mut self, connection: ConnectionId) {
        self.outsiders.remove(connection);
        self.swarm.close_connection(connection);
    }

    fn member(&mut self, peer: &PeerId) -> Option<&mut Member> {
        self.members.get_mut(self.ids.get(peer)?)
    }

    fn on_event(&mut self, event: SwarmEvent<BehaviourEvent>) {
        match event {
            SwarmEvent::ConnectionEstablished { peer_id, connection_id, .. } => {
                let is_admitted = self.swarm.behaviour().broadcast.is_admitted(connection_id);
                let Some(member) = self.member(&peer_id).filter(|_| is_admitted) else {
                    let displaced = self.outsiders.add(node_key(&peer_id), connection_id);
                    return displaced.into_iter().for_each(|connection| self.drop_outsider(connection));
                };
                member.connections.push(connection_id);
                for reply in mem::take(&mut member.waiting).into_iter().chain(mem::take(&mut member.latecomers)) {
                    self.swarm.behaviour_mut().streams.open(peer_id, connection_id, reply);
                }
            }
            SwarmEvent::ConnectionClosed { peer_id, connection_id, .. } => {
                self.outsiders.remove(connection_id);
                let Some(member) = self.member(&peer_id) else { return };
                let (node, was_last) = (member.key.id(), member.connections == [connection_id]);
                member.connections.retain(|connection| *connection != connection_id);
                if was_last {
                    drop(self.events.try_send(Event::Disconnected(node)));
                }
            }
            SwarmEvent::OutgoingConnectionError { peer_id: Some(peer), error, .. } => {
                self.member(&peer).into_iter().for_each(|member| member.fail(&error));
                self.ids.get(&peer).copied().into_iter().for_each(|node| self.dial(node));
            }
            SwarmEvent::Behaviour(BehaviourEvent::Streams(inbound)) => self.on_inbound(inbound),
            SwarmEvent::Behaviour(BehaviourEvent::Broadcast(event)) => {
                if let gossipsub::Event::Message { propagation_source, message, .. } = event
                    && let Some(&from) = self.ids.get(&propagation_source)
                {
                    drop(self.events.try_send(Event::Received(from, message.data)));
                }
            }
            SwarmEvent::ListenerClosed { reason: Err(error), .. } => tracing::error!("the port has closed: {error}"),
            _ => {}
        }
    }

    fn on_inbound(&mut self, Inbound { peer, connection, stream }: Inbound) {
        let Some(key) = node_key(&peer) else { return };
        let is_member = self.ids.contains_key(&peer);
        // It called just before we heard that it had joined. On a new connection it gets the broadcasts too.
        if is_member && !self.swarm.behaviour().broadcast.is_admitted(connection) {
            self.swarm.close_connection(connection);
            return;
        }
        if is_member || self.outsiders.allows_stream(connection) {
            let outsider = if self.outsiders.guests.contains(&key) { PeerKind::Guest } else { PeerKind::Stranger };
            let peer_kind = if is_member { PeerKind::Member } else { outsider };
            tokio::spawn(self.callee.clone().accept(key, peer_kind, self.removed.contains(&key), stream));
        }
    }
}

impl Member {
    fn fail(&mut self, error: &DialError) {
        let cause = match error {
            DialError::Transport(failures) => {
                // Most host names are in no DNS, so what an address said tells more.
                let first = failures.iter().min_by_key(|(address, _)| transport::is_named(address));
                let first = first.map(|(_, error)| error as &(dyn std::error::Error + 'static));
                let root = std::iter::successors(first, |error| error.source()).last();
                let kind = root.and_then(|root| root.downcast_ref()).map_or(io::ErrorKind::Other, io::Error::kind);
                io::Error::new(kind, root.map(ToString::to_string).unwrap_or_default())
            }
            other => io::Error::other(other.to_string()),
        };
        self.waiting.drain(..).for_each(|reply| drop(reply.send(Err(clone_error(&cause)))));
    }
}

/// Broadcasts are not signed: each hop is authenticated, and members trust each other.
fn broadcaster(topic: &gossipsub::IdentTopic) -> io::Result<gossipsub::Behaviour> {
    let [fewest, usual, max] = MESH_DEGREES;
    let config = gossipsub::ConfigBuilder::default()
        .mesh_n_low(fewest)
        .mesh_n(usual)
        .mesh_n_high(max)
        .mesh_outbound_min(1)
        .protocol_id_prefix("/peerq/2/broadcast")
        .validation_mode(gossipsub::ValidationMode::Anonymous)
        .message_id_fn(|message| gossipsub::MessageId::new(&Sha256::digest(&message.data)[..12]))
        .max_transmit_size(4 * PAGE_BYTES)
        .heartbeat_initial_delay(Duration::from_millis(100))
        // A repeat does no harm, so ids need not be remembered for long.
        .duplicate_cache_time(Duration::from_secs(10))
        .connection_handler_queue_len(256)
        .build()
        .map_err(io::Error::other)?;
    let mut behaviour =
        gossipsub::Behaviour::new(gossipsub::MessageAuthenticity::Anonymous, config).map_err(io::Error::other)?;
    behaviour.subscribe(topic).map_err(io::Error::other)?;
    Ok(behaviour)
}
