//! A model of `gossip/net` on a LAN: its connections, gossipsub's mesh, and the bytes that both put on the wire.

use std::{
    collections::{BTreeMap, VecDeque},
    mem,
};

use peerq_gossip::{MESH_DEGREES, Random};
use rand::seq::IteratorRandom;

/// Milliseconds. One hop takes one, from a node's send to the other's receive.
pub type Tick = u64;

/// Ethernet, IP and TCP, for a packet and for a bare acknowledgement of it.
const PACKET_BYTES: usize = 2 * 66;
const PACKET_ROOM: usize = 1448;
/// Noise's length and tag, and Yamux's header.
const FRAME_BYTES: usize = 18 + 12;
/// The protobuf around a broadcast, with its topic.
const PUBLISH_BYTES: usize = 16;
const ID_BYTES: usize = 14;
/// What each end sends to set up TCP, Noise, Yamux and the streams, and the five round trips that this takes.
const HANDSHAKE_BYTES: usize = 2000;
const HANDSHAKE: Tick = 10;
/// A link closes after 30 s without use, and its connection at most 20 s later.
const IDLE_LIMIT: Tick = 50_000;

/// These are gossipsub's own defaults, which `gossip/net` keeps.
pub const HEARTBEAT: Tick = 1000;
const IHAVE_PEERS: usize = 6;
const IHAVE_HEARTBEATS: usize = 3;

#[derive(Clone, Copy)]
struct Connection {
    ready: Tick,
    used: Tick,
}

pub struct Network {
    connections: Vec<BTreeMap<usize, Connection>>,
    meshes: Vec<Vec<usize>>,
    /// How many there were in each of the last few heartbeats, the latest first.
    broadcasts: [usize; IHAVE_HEARTBEATS],
    pub sent_bytes: Vec<usize>,
}

impl Network {
    pub fn new(nodes: usize) -> Self {
        let (connections, meshes) = (vec![BTreeMap::new(); nodes], vec![Vec::new(); nodes]);
        Self { connections, meshes, broadcasts: Default::default(), sent_bytes: vec![0; nodes] }
    }

    pub fn max_connections(&self) -> usize {
        self.connections.iter().map(BTreeMap::len).max().unwrap_or(0)
    }

    /// Returns when it arrives.
    pub fn send(&mut self, now: Tick, (from, to): (usize, usize), bytes: usize) -> Tick {
        for (end, other) in [(from, to), (to, from)] {
            let dial = || {
                self.sent_bytes[end] += HANDSHAKE_BYTES;
                Connection { ready: now + HANDSHAKE, used: now }
            };
            self.connections[end].entry(other).or_insert_with(dial).used = now;
        }
        self.sent_bytes[from] += on_the_wire(bytes);
        self.connections[from][&to].ready.max(now) + 1
    }

    /// The author sends to all its connections, and everyone else passes the first copy on to its mesh. Returns each
    /// node that is reached, with who got there first and in how many hops. Later copies cost only their bytes.
    pub fn broadcast(&mut self, author: usize, bytes: usize) -> Vec<(usize, usize, Tick)> {
        self.broadcasts[0] += 1;
        let (cost, mut reached) = (on_the_wire(bytes + PUBLISH_BYTES), Vec::with_capacity(self.meshes.len()));
        let mut has_it = vec![false; self.meshes.len()];
        has_it[author] = true;
        let mut copies: VecDeque<_> = self.connections[author].keys().map(|&to| (to, author, 1)).collect();
        while let Some(copy @ (node, from, hops)) = copies.pop_front() {
            self.sent_bytes[from] += cost;
            if !mem::replace(&mut has_it[node], true) {
                reached.push(copy);
                copies.extend(self.meshes[node].iter().filter(|&&to| to != from).map(|&to| (to, node, hops + 1)));
            }
        }
        reached
    }

    /// Closes what is idle, mends the meshes, and advertises the latest broadcasts outside them.
    pub fn heartbeat(&mut self, now: Tick, random: &mut Random) {
        for (connections, mesh) in self.connections.iter_mut().zip(&mut self.meshes) {
            connections.retain(|_, it| now < it.used + IDLE_LIMIT);
            mesh.retain(|other| connections.contains_key(other));
        }
        let advertised = self.broadcasts.iter().sum::<usize>() * ID_BYTES;
        for node in 0..self.meshes.len() {
            let (degree, [fewest, usual, most]) = (self.meshes[node].len(), MESH_DEGREES);
            if degree < fewest {
                let is_willing = |other: &usize| self.meshes[*other].len() < most;
                let others = self.connections[node].keys().copied().filter(|it| !self.meshes[node].contains(it));
                for other in others.filter(is_willing).choose_multiple(random, usual - degree) {
                    self.meshes[node].push(other);
                    self.meshes[other].push(node);
                }
            }
            let outside = self.connections[node].len() - self.meshes[node].len();
            if advertised > 0 {
                self.sent_bytes[node] +=
                    IHAVE_PEERS.max(outside / 4).min(outside) * on_the_wire(advertised + PUBLISH_BYTES);
            }
        }
        self.broadcasts.rotate_right(1);
        self.broadcasts[0] = 0;
    }
}

fn on_the_wire(bytes: usize) -> usize {
    bytes + FRAME_BYTES + (bytes + FRAME_BYTES).div_ceil(PACKET_ROOM) * PACKET_BYTES
}
