//! Checks a peer's Raft message before the raft crate sees it, since the crate panics on many malformed ones.

use peerq_gossip::NodeId;
use protobuf::Message as _;
use raft::{
    Raft,
    eraftpb::{EntryType, Message, MessageType},
};

use super::log::{Log, snapshot_of};
use crate::{
    breaks::Break,
    ledger::state::{HIGHEST_INDEX, LedgerState},
};

pub(super) fn validate(raft: &Raft<Log>, from: NodeId, bytes: &[u8]) -> Option<Message> {
    let mut message = Message::parse_from_bytes(bytes).ok()?;
    let numbers = [message.term, message.log_term, message.index, message.commit, message.reject_hint];
    let is_addressed = message.from == from.0 && message.to == raft.id && from.0 != raft.id;
    if !is_addressed || message.term == 0 || message.request_snapshot != 0 {
        return None;
    }
    if numbers.iter().any(|&number| number >= HIGHEST_INDEX) {
        return None;
    }
    // A message from an earlier term is only ever ignored or rejected.
    let within_log = |index: u64| message.term < raft.term || index <= raft.raft_log.last_index();
    let is_sound = match message.msg_type {
        MessageType::MsgAppend => is_unbroken(&message),
        MessageType::MsgAppendResponse => within_log(message.index),
        MessageType::MsgHeartbeat => within_log(message.commit),
        MessageType::MsgSnapshot => {
            let state = LedgerState::from_peer(&message.get_snapshot().data)?;
            message.set_snapshot(snapshot_of(&state));
            state.id == raft.store().state.id && state.applied_term <= message.term
        }
        MessageType::MsgHeartbeatResponse
        | MessageType::MsgRequestPreVote
        | MessageType::MsgRequestPreVoteResponse
        | MessageType::MsgRequestVote
        | MessageType::MsgRequestVoteResponse
        | MessageType::MsgTimeoutNow => true,
        // Proposals, reads and transfers are the steward's own business.
        _ => false,
    };
    (is_sound || Break::TrustRaftMessages.is_on()).then_some(message)
}

fn is_unbroken(append: &Message) -> bool {
    let mut previous = (append.index, append.log_term);
    // Every log starts in term 1, and the crate takes term 0 to match any index past its end.
    append.log_term > 0
        && append.entries.iter().all(|entry| {
            let (index, term) = std::mem::replace(&mut previous, (entry.index, entry.term));
            entry.index == index + 1
                && (term..=append.term).contains(&entry.term)
                && entry.entry_type != EntryType::EntryConfChangeV2
        })
}
