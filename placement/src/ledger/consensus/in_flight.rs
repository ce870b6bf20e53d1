//! Sends a follower each large entry once. While Raft probes, it sends an entry again for every heartbeat that is
//! answered, and on a slow link those copies would hold up everything else.

use std::collections::BTreeMap;

use raft::eraftpb::{Entry, Message, MessageType};

/// A smaller entry is simply sent again, which saves a round trip when it was lost.
const LARGE_ENTRY_BYTES: usize = 32 << 10;

/// For each follower, the term and index of the last large entry that it was sent since it last rejected an append.
#[derive(Default)]
pub struct InFlight(BTreeMap<u64, (u64, u64)>);

impl InFlight {
    /// Starts an append after the large entries that were sent before. A follower that never got them rejects it.
    pub fn without_repeats(&mut self, mut message: Message) -> Message {
        let is_large = |entry: &Entry| entry.data.len() > LARGE_ENTRY_BYTES;
        let sent = self.0.get(&message.to).filter(|(term, _)| *term == message.term).map_or(0, |(_, index)| *index);
        if let Some(last) = message.entries.iter().rposition(|entry| is_large(entry) && entry.index <= sent) {
            (message.index, message.log_term) = (message.entries[last].index, message.entries[last].term);
            message.entries = message.entries.as_slice()[last + 1..].into();
        }
        if let Some(entry) = message.entries.iter().rfind(|entry| is_large(entry)) {
            self.0.insert(message.to, (message.term, entry.index));
        }
        message
    }

    pub fn on_received(&mut self, message: &Message) {
        if message.msg_type == MessageType::MsgAppendResponse && message.reject {
            self.0.remove(&message.from);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_entry_is_sent_again_only_after_a_rejection_or_in_a_new_term() {
        let entry = |(index, bytes)| Entry { index, term: 1, data: vec![0; bytes].into(), ..Entry::default() };
        let entries = Vec::from([(5, 1), (6, LARGE_ENTRY_BYTES + 1), (7, 1)].map(entry));
        let send = |in_flight: &mut InFlight, to, term| {
            let append = Message { to, term, index: 4, entries: entries.clone().into(), ..Message::default() };
            let sent = in_flight.without_repeats(append);
            (sent.index, sent.entries.len())
        };
        let in_flight = &mut InFlight::default();
        assert_eq!([2, 2, 3].map(|to| send(in_flight, to, 1)), [(4, 3), (6, 1), (4, 3)]);
        let rejection =
            Message { from: 2, msg_type: MessageType::MsgAppendResponse, reject: true, ..Message::default() };
        in_flight.on_received(&rejection);
        assert_eq!([2, 3].map(|to| send(in_flight, to, 1)), [(4, 3), (6, 1)]);
        assert_eq!(send(in_flight, 3, 2), (4, 3));
    }
}
