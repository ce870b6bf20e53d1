//! The network: it carries encoded messages, and loses, delays, repeats and blocks them.

use std::rc::Rc;

use peerq_gossip::{Message as Gossip, NodeId, codec};
use peerq_model::Cause;
use peerq_placement::{
    Input,
    inspect::raft_messages::{self, MessageType, Protobuf as _},
    wire::{Ask, KeeperMessage, Message, Tell},
};

use super::{
    Detail, Rare,
    links::Links,
    world::{Event, HostId, MS, Micros, SECOND, World, tell},
};

/// The chances that a message meets each mishap, and how slow the disks are.
#[derive(Clone, Copy, Debug)]
pub struct Weather {
    pub loss: f64,
    pub repeat: f64,
    /// It is held for up to many seconds, and so overtaken.
    pub straggle: f64,
    /// The answer to a submit is lost on its way to the client, who asks again.
    pub lost_answers: f64,
    pub jitter: Micros,
    pub slowest_sync: Micros,
}

#[derive(Default)]
pub struct Net {
    pub weather: Weather,
    pub links: Links,
    /// The share of messages that are altered.
    pub garble: f64,
    pub overheard: Vec<Message>,
}

impl Weather {
    pub const CALM: Self =
        Self { loss: 0.0, repeat: 0.0, straggle: 0.0, lost_answers: 0.0, jitter: 0, slowest_sync: 2 * MS };
}

impl Default for Weather {
    fn default() -> Self {
        Self::CALM
    }
}

impl World {
    pub fn send(&mut self, from: HostId, to: NodeId, message: &Message) {
        let Some(&to) = self.by_id.get(&to) else { return };
        self.observe(from, to, message);
        if self.knows(from, to) {
            self.carry(from, to, codec::encode(message).into(), 1);
        }
    }

    /// It spreads from member to member, and comes to each from the one that passed it on.
    pub fn broadcast(&mut self, author: HostId, message: &Message) {
        let bytes: Rc<[u8]> = codec::encode(message).into();
        let mut unreached: Vec<HostId> = (0..self.hosts.len()).filter(|&host| host != author).collect();
        let mut relays = std::collections::VecDeque::from([(author, 1)]);
        while let Some((relay, hops)) = relays.pop_front() {
            let is_linked = |to: &mut HostId| {
                !self.net.links.is_down(relay, *to, self.now) && self.knows(relay, *to) && self.knows(*to, relay)
            };
            for to in unreached.extract_if(.., is_linked).collect::<Vec<_>>() {
                self.carry(relay, to, bytes.clone(), hops);
                relays.push_back((to, hops + 1));
            }
        }
    }

    pub fn deliver(&mut self, from: HostId, to: HostId, bytes: &[u8]) {
        if self.knows(to, from) {
            let message = codec::decode(bytes).expect("what a peer encodes, another decodes");
            let heard = if self.is_garbled() { self.garbled(to, message) } else { Some(message) };
            heard.into_iter().for_each(|message| self.input(to, Input::Received(self.hosts[from].id, message)));
        }
    }

    pub fn is_garbled(&self) -> bool {
        self.net.garble > 0.0
    }

    /// The kernel closes a dead process's connections.
    pub fn close_connections(&mut self, from: HostId) {
        for to in (0..self.hosts.len()).filter(|&to| to != from) {
            if !self.net.links.is_down(from, to, self.now) {
                let when = self.now + self.dice.between(100..MS);
                self.at(when, Event::Disconnected { from, to });
            }
        }
    }

    pub fn notice_disconnection(&mut self, from: HostId, to: HostId) {
        if self.knows(to, from) {
            self.input(to, Input::Disconnected(self.hosts[from].id));
        }
    }

    /// Like the real transport, a running node talks only with those that it knows as current members.
    pub fn knows(&self, host: HostId, other: HostId) -> bool {
        self.peer(host).is_some_and(|peer| peer.gossip().members().is_current(self.hosts[other].id))
    }

    fn carry(&mut self, from: HostId, to: HostId, bytes: Rc<[u8]>, hops: u64) {
        let Weather { loss, repeat, straggle, jitter, .. } = self.net.weather;
        if self.net.links.is_down(from, to, self.now) || self.dice.chance(loss) {
            return;
        }
        let Some(sent) = self.net.links.queue(from, to, bytes.len(), self.now) else {
            return self.note(Rare::Congested);
        };
        for _ in 0..1 + u8::from(self.dice.chance(repeat)) {
            let extra = if self.dice.chance(straggle) { self.dice.span(20 * MS..20 * SECOND) } else { 0 };
            let when = sent + hops * self.dice.between(100..300 + jitter) + extra;
            self.at(when, Event::Deliver { from, to, bytes: bytes.clone() });
        }
    }

    fn observe(&mut self, from: HostId, to: HostId, message: &Message) {
        let raft = match message {
            Message::Gossip(Gossip::Ping(_) | Gossip::Pong(_)) => return,
            Message::Keeper(_, KeeperMessage::Raft(bytes)) => raft_messages::Message::parse_from_bytes(bytes).ok(),
            _ => None,
        };
        if self.detail >= Detail::Messages {
            let text = describe(message, raft.as_ref());
            tell!(self, from, "  -> {} {}", self.name(to), text.chars().take(300).collect::<String>());
        }
        let state = match (message, raft.map(|raft| raft.msg_type)) {
            (_, Some(MessageType::MsgRequestVote)) => Rare::Election,
            (_, Some(MessageType::MsgTimeoutNow)) => Rare::HandOver,
            (_, Some(MessageType::MsgSnapshot)) => Rare::Snapshot,
            (Message::Relay { message, .. }, _)
                if matches!(codec::decode(message), Ok(Message::Tell { tell: Tell::Answer(_), .. })) =>
            {
                Rare::Relayed
            }
            (Message::Keeper(_, KeeperMessage::Blank), _) => Rare::BlankKeeper,
            (Message::Ask { asker, .. }, _) if *asker != self.hosts[from].id => Rare::Forwarded,
            (Message::Ask { ask: Ask::Update(report), .. }, _)
                if report.endings.iter().any(|(_, outcome)| outcome.cause == Cause::Unstarted) =>
            {
                Rare::Disowned
            }
            (Message::Tell { tell: Tell::Full(_), .. }, _) => Rare::LedgerFull,
            _ => return,
        };
        self.note(state);
    }
}

fn describe(message: &Message, raft: Option<&raft_messages::Message>) -> String {
    match (message, raft) {
        (Message::Keeper(ledger, _), Some(raft)) => {
            let raft_messages::Message { msg_type, term, index, log_term, commit, reject, .. } = raft;
            let (entries, no) = (raft.entries.len(), if *reject { " refused" } else { "" });
            format!("{ledger:?} {msg_type:?}{no} term {term} at {index}/{log_term} +{entries} commit {commit}")
        }
        (Message::Keeper(ledger, KeeperMessage::Seed(_)), _) => format!("{ledger:?} Seed"),
        (Message::Keeper(ledger, message), _) => format!("{ledger:?} {message:?}"),
        (Message::Ask { ledger, ask, .. }, _) => format!("{ledger:?} {ask:?}"),
        (Message::Tell { ledger, tell, .. }, _) => format!("{ledger:?} {tell:?}"),
        (Message::Tally(..) | Message::Permits(..), _) => format!("{message:?}"),
        (Message::Relay { from, to, message }, _) => {
            let inner = codec::decode(message).map_or_else(|error| error.to_string(), |inner| describe(&inner, None));
            format!("from {from} for {to}: {inner}")
        }
        (Message::Gossip(Gossip::Have { deltas, .. }), _) => format!("Have {} deltas", deltas.len()),
        (Message::Gossip(message), _) => format!("{message:?}"),
    }
}
