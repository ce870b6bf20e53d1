//! Fuzzing: members' messages arrive altered, or from the wrong member, or long after. No promise holds then, but
//! no peer may panic, spin, or write a store that it cannot read.

use peerq_gossip::codec;
use peerq_placement::{
    inspect::raft_messages::{
        self, ConfChange, ConfChangeType, Entry, EntryType, MessageType, Protobuf as _, ProtobufEnum as _,
    },
    wire::{KeeperMessage, Message},
};
use rand::Rng;

use super::{
    Rare,
    dice::Dice,
    world::{HostId, World},
};

/// How many past messages are kept to be sent again.
const REMEMBERED: usize = 256;
/// Bincode writes this byte in front of a number that takes eight more.
const WIDE_NUMBER: u8 = 253;
const EDGES: [u64; 10] =
    [0, 1, 255, 1 << 15, u16::MAX as u64, u32::MAX as u64, 1 << 32, (1 << 62) - 1, u64::MAX - 1, u64::MAX];

impl World {
    /// What `to` hears instead, if it can be decoded.
    pub fn garbled(&mut self, to: HostId, message: Message) -> Option<Message> {
        let dice = &mut self.dice;
        let is_heartbeat =
            matches!(message, Message::Gossip(peerq_gossip::Message::Ping(_) | peerq_gossip::Message::Pong(_)));
        // Heartbeats far outnumber the rest.
        if is_heartbeat && dice.chance(0.9) {
            return Some(message);
        }
        let overheard = &mut self.net.overheard;
        overheard.push(message.clone());
        if overheard.len() > REMEMBERED {
            overheard.swap_remove(dice.between(0..REMEMBERED as u64) as usize);
        }
        if !dice.chance(self.net.garble) {
            return Some(message);
        }
        let is_replay = dice.chance(0.2);
        let altered = match if is_replay { dice.pick(overheard) } else { message } {
            Message::Keeper(ledger, KeeperMessage::Raft(bytes)) => {
                let mut raft = raft_messages::Message::parse_from_bytes(&bytes).ok()?;
                raft.to = self.hosts[to].id.0;
                let nodes: Vec<u64> = self.by_id.keys().map(|node| node.0).chain([0, 1]).collect();
                (0..dice.between(1..4)).for_each(|_| alter_raft(&mut raft, &nodes, dice));
                Message::Keeper(ledger, KeeperMessage::Raft(raft.write_to_bytes().ok()?.into()))
            }
            Message::Keeper(ledger, KeeperMessage::Seed(bytes)) => {
                Message::Keeper(ledger, KeeperMessage::Seed(altered(&bytes, dice).into()))
            }
            Message::Gossip(peerq_gossip::Message::Delta(mut delta)) if dice.chance(0.9) => {
                delta.facts.iter_mut().for_each(|(_, fact)| *fact = altered(fact, dice).into());
                Message::Gossip(peerq_gossip::Message::Delta(delta))
            }
            message if is_replay && dice.chance(0.5) => message,
            message => (0..8).find_map(|_| codec::decode(&altered(&codec::encode(&message), dice)).ok())?,
        };
        self.note(Rare::Garbled);
        Some(altered)
    }
}

fn altered(bytes: &[u8], dice: &mut Dice) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for _ in 0..dice.pick(&[1, 1, 1, 2, 4]) {
        let place = dice.between(0..bytes.len() as u64 + 1) as usize;
        let Some(&old) = bytes.get(place) else { continue };
        match dice.between(0..20) {
            0..5 => bytes[place] = old.wrapping_add(dice.pick(&[1, 255])),
            5..8 => bytes[place] = dice.pick(&[0, 1, 2, 250]),
            8..10 => bytes[place] = dice.0.random(),
            10..18 => {
                drop(bytes.splice(place..=place, [WIDE_NUMBER].into_iter().chain(dice.pick(&EDGES).to_le_bytes())))
            }
            18 => bytes.truncate(place),
            _ => dice.0.fill(&mut bytes[place..]),
        }
    }
    bytes
}

fn alter_raft(message: &mut raft_messages::Message, nodes: &[u64], dice: &mut Dice) {
    let near = |number: &mut u64, dice: &mut Dice| {
        let step = dice.pick(&[-5, -2, -1, 1, 1, 2, 5]);
        *number = if dice.chance(0.8) { number.saturating_add_signed(step) } else { dice.pick(&EDGES) };
    };
    match dice.between(0..14) {
        0 | 1 => message.msg_type = dice.pick(MessageType::values()),
        2 => near(&mut message.term, dice),
        3 => near(&mut message.index, dice),
        4 => near(&mut message.log_term, dice),
        5 => near(&mut message.commit, dice),
        6 => near(&mut message.commit_term, dice),
        7 => {
            message.reject ^= true;
            near(&mut message.reject_hint, dice);
        }
        8 => message.context = altered(&message.context, dice).into(),
        9 if message.has_snapshot() => message.mut_snapshot().data = altered(&message.get_snapshot().data, dice).into(),
        9 | 10 => message.entries.iter_mut().for_each(|entry| entry.data = altered(&entry.data, dice).into()),
        // As from a rival steward, whose log differs.
        11 => {
            near(&mut message.term, dice);
            let term = message.term;
            message.entries.iter_mut().for_each(|entry| entry.term = term);
        }
        _ => {
            let (change_type, node_id) = (dice.pick(ConfChangeType::values()), dice.pick(nodes));
            let data =
                ConfChange { change_type, node_id, ..ConfChange::default() }.write_to_bytes().unwrap_or_default();
            let index = message.index.saturating_add(message.entries.len() as u64 + 1);
            let entry_type = dice.pick(EntryType::values());
            message.entries.push(Entry {
                index,
                term: message.term,
                entry_type,
                data: data.into(),
                ..Entry::default()
            });
            message.commit = dice.pick(&[message.commit, index]);
        }
    }
}
