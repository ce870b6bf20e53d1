//! Who belongs to the cluster: the facts that gossip keeps for itself.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    fmt,
    net::SocketAddr,
};

use serde::{Deserialize, Serialize};

use crate::{
    NodeId, NodeKey, State, WallTime,
    codec::{self, Unknown},
};

/// A node's description of itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Profile {
    pub key: NodeKey,
    pub name: String,
    /// As they were at its start. Its [`Location`] has the latest.
    pub addresses: Vec<SocketAddr>,
    pub release: String,
    /// Keepers are spread over zones, such as racks or rooms.
    pub zone: Option<String>,
    /// A desktop or laptop, which stays in the minority of any ledger's keepers.
    pub part_time: bool,
    /// The [`codec::FORMAT`] that it speaks. It is zero for a node that has not started since format 1.
    pub format: u8,
    pub unknown: Unknown,
}

/// The fields are in merge order: the greater value wins.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Member {
    /// Counts the node's starts. It is zero in the record written by the member that let it in.
    pub generation: u32,
    /// A random number for this start, which tells two runs of one generation apart.
    pub boot: u64,
    /// The node's part of its job ids. It only ever rises, when two nodes drew the same.
    pub number: u32,
    pub joined: WallTime,
    pub profile: Profile,
    pub unknown: Unknown,
}

/// Where a node is now. Unlike its [`Profile`], this may change while it runs. The fields are in merge order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Location {
    pub generation: u32,
    /// Counts the changes within that start.
    pub revision: u64,
    pub addresses: Vec<SocketAddr>,
    pub host: Option<Host>,
    /// Absent where nothing tells the machine from others.
    pub fingerprint: Option<Fingerprint>,
    pub unknown: Unknown,
}

/// A hash of what a node's machine keeps when it is reinstalled.
pub type Fingerprint = [u8; 32];

/// A host name, which whoever dials it looks up.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub port: u16,
}

/// Whether a node is down, for those who do not watch it themselves. The node refutes a false report by raising its
/// incarnation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Verdict {
    pub incarnation: u64,
    pub down: bool,
}

/// Why a key is no longer served. Each says more than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Removal {
    /// Nothing is known of its jobs: they may still run.
    Revoked,
    /// It handed over its work and went.
    Left,
    /// An admin says that the machine is gone, and its jobs with it.
    Forgotten,
}

/// The hash of a ticket's secret. The secret itself is stored nowhere.
pub type TicketHash = [u8; 32];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberFact {
    Member(Member),
    Verdict(NodeId, Verdict),
    Removal(NodeId, Removal),
    Ticket(TicketHash, WallTime),
    Location(NodeId, Location),
    /// A watcher's word that the node cannot write its store, in this incarnation. The node refutes it as it does a verdict.
    ReadOnly(NodeId, u64),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum MemberKey {
    Member(NodeId),
    Verdict(NodeId),
    Removal(NodeId),
    Ticket(Box<TicketHash>),
    Location(NodeId),
    ReadOnly(NodeId),
}

#[derive(Default, Debug, PartialEq)]
pub struct Members {
    members: BTreeMap<NodeId, Member>,
    verdicts: BTreeMap<NodeId, Verdict>,
    read_only: BTreeMap<NodeId, u64>,
    removals: BTreeMap<NodeId, Removal>,
    tickets: BTreeMap<TicketHash, WallTime>,
    locations: BTreeMap<NodeId, Location>,
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.name, self.port)
    }
}

impl Profile {
    /// Of a node that runs this format, all the time, in no zone and with no address yet.
    pub fn new(key: NodeKey, name: String, release: String) -> Self {
        let (addresses, format) = (Vec::new(), codec::FORMAT);
        Self { key, name, addresses, release, zone: None, part_time: false, format, unknown: Unknown::NONE }
    }

    /// Whether it last ran a release that this one cannot work with.
    pub fn is_outdated(&self) -> bool {
        self.format < codec::FORMAT
    }
}

impl Member {
    /// The record that a member writes for a node that it lets in.
    pub fn admitted(profile: Profile, number: u32, joined: WallTime) -> Self {
        Self { generation: 0, boot: 0, number, joined, profile, unknown: Unknown::NONE }
    }

    pub fn id(&self) -> NodeId {
        self.profile.key.id()
    }
}

impl Members {
    /// Any node that ever joined, removed or not.
    pub fn get(&self, node: NodeId) -> Option<&Member> {
        self.members.get(&node)
    }

    pub fn ever(&self) -> impl Iterator<Item = &Member> {
        self.members.values()
    }

    pub fn current(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|(id, _)| !self.removals.contains_key(id)).map(|(_, member)| member)
    }

    pub fn has_removals(&self) -> bool {
        !self.removals.is_empty()
    }

    pub fn is_current(&self, node: NodeId) -> bool {
        self.members.contains_key(&node) && !self.removals.contains_key(&node)
    }

    pub fn removal(&self, node: NodeId) -> Option<Removal> {
        self.removals.get(&node).copied()
    }

    pub fn location(&self, node: NodeId) -> Option<&Location> {
        self.locations.get(&node)
    }

    /// A revoked node is not gone: its machine, and its jobs, may still be running.
    pub fn is_gone(&self, node: NodeId) -> bool {
        self.removal(node) >= Some(Removal::Left)
    }

    pub fn verdict(&self, node: NodeId) -> Verdict {
        self.verdicts.get(&node).copied().unwrap_or_default()
    }

    pub fn is_reported_read_only(&self, node: NodeId) -> bool {
        self.read_only.get(&node).is_some_and(|&incarnation| incarnation >= self.verdict(node).incarnation)
    }

    /// The current members that are reported down.
    pub fn down(&self) -> impl Iterator<Item = NodeId> {
        self.verdicts.iter().filter(|(node, verdict)| verdict.down && self.is_current(**node)).map(|(node, _)| *node)
    }

    pub fn name(&self, node: NodeId) -> String {
        self.get(node).map_or_else(|| node.to_string(), |member| member.profile.name.clone())
    }

    pub fn ticket_expiry(&self, hash: &TicketHash) -> Option<WallTime> {
        self.tickets.get(hash).copied()
    }

    pub fn unused_number(&self) -> u32 {
        self.ever().map(|member| member.number).max().unwrap_or(0).saturating_add(1)
    }
}

impl State for Members {
    type Key = MemberKey;
    type Fact = MemberFact;

    fn key(fact: &MemberFact) -> MemberKey {
        match fact {
            MemberFact::Member(member) => MemberKey::Member(member.id()),
            MemberFact::Verdict(node, _) => MemberKey::Verdict(*node),
            MemberFact::ReadOnly(node, _) => MemberKey::ReadOnly(*node),
            MemberFact::Removal(node, _) => MemberKey::Removal(*node),
            MemberFact::Ticket(hash, _) => MemberKey::Ticket(Box::new(*hash)),
            MemberFact::Location(node, _) => MemberKey::Location(*node),
        }
    }

    fn merge(&mut self, fact: MemberFact) -> bool {
        match fact {
            MemberFact::Member(member) => keep_greater(&mut self.members, member.id(), member),
            MemberFact::Verdict(node, verdict) => keep_greater(&mut self.verdicts, node, verdict),
            MemberFact::ReadOnly(node, incarnation) => keep_greater(&mut self.read_only, node, incarnation),
            MemberFact::Removal(node, removal) => keep_greater(&mut self.removals, node, removal),
            MemberFact::Ticket(hash, expiry) => keep_greater(&mut self.tickets, hash, expiry),
            MemberFact::Location(node, location) => keep_greater(&mut self.locations, node, location),
        }
    }

    fn fact(&self, key: &MemberKey) -> Option<MemberFact> {
        Some(match key {
            MemberKey::Member(node) => MemberFact::Member(self.members.get(node)?.clone()),
            MemberKey::Verdict(node) => MemberFact::Verdict(*node, *self.verdicts.get(node)?),
            MemberKey::ReadOnly(node) => MemberFact::ReadOnly(*node, *self.read_only.get(node)?),
            MemberKey::Removal(node) => MemberFact::Removal(*node, *self.removals.get(node)?),
            MemberKey::Ticket(hash) => MemberFact::Ticket(**hash, *self.tickets.get(&**hash)?),
            MemberKey::Location(node) => MemberFact::Location(*node, self.locations.get(node)?.clone()),
        })
    }
}

fn keep_greater<K: Ord, V: Ord>(map: &mut BTreeMap<K, V>, key: K, value: V) -> bool {
    match map.entry(key) {
        Entry::Occupied(held) if *held.get() >= value => return false,
        Entry::Occupied(mut held) => *held.get_mut() = value,
        Entry::Vacant(vacant) => drop(vacant.insert(value)),
    }
    true
}
