//! What the origin, the keeper and the runner inside one peer share: the time, the gossip, the journal and the outgoing messages.

use std::{
    collections::{BTreeMap, VecDeque},
    rc::Rc,
    time::Duration,
};

use peerq_gossip::{Gossip, NodeId, Now, Random, Route, State, codec, journal::Journal};
use rand::Rng;

use crate::{
    Effect, Launch, Shared,
    absence::Absence,
    breaks::Break,
    edits::{JobEdit, MissingCancels},
    model::{Amendment, JobKey, LedgerId},
    replicated::{queue::Amended, settings::stamp_after, shared::Fact, unsynced::Unsynced},
    wire::{Ask, Message, Sent},
};

/// A route through another keeper is given up after this long, in case the direct one works again.
const RELAY_LIFETIME: Duration = Duration::from_secs(10);

pub struct Context {
    pub me: NodeId,
    pub now: Now,
    pub random: Random,
    pub gossip: Gossip<Shared>,
    pub journal: Journal,
    pub effects: Vec<Effect>,
    /// Messages from this node to itself.
    pub loopback: VecDeque<Message>,
    /// Why the journal cannot be synced. Until it can, this node promises nothing.
    pub disk_failure: Option<String>,
    pub unsynced: Unsynced,
    pub missing_cancels: MissingCancels,
    /// The node through which each ledger last spoke, and since when.
    pub relays: BTreeMap<LedgerId, (NodeId, peerq_gossip::Time)>,
    /// Whether an attempt's payload is on this node, ready for its launch.
    pub is_staged: Rc<dyn Fn(&Launch) -> bool>,
    /// Set when a ledger that this node leads has records for the archives.
    pub has_new_records: bool,
    /// How many finished jobs the queue keeps, in place of the usual number. They then leave it without delay.
    pub max_finished: Option<usize>,
    pub absence: Absence,
}

impl Context {
    pub fn shared(&self) -> &Shared {
        self.gossip.state()
    }

    /// Whether the store can back what a keeper says: it takes writes, and is not suspected of being an old copy.
    pub fn can_keep(&self) -> bool {
        self.disk_failure.is_none() && self.gossip.is_vouched()
    }

    pub fn sent_now(&self) -> Sent {
        Sent { generation: self.gossip.me().generation, at: self.now.time }
    }

    pub fn amend(&mut self, job: JobKey, amendment: Amendment) {
        self.gossip.write(self.stamp_amendment(job, amendment));
        self.gossip.hurry();
    }

    pub fn write_edits(&mut self, edits: Vec<(JobKey, JobEdit)>) {
        for (job, edit) in edits {
            let fact = match edit {
                JobEdit::Cancel => Fact::Cancel(job),
                JobEdit::Amend(amendment) => self.stamp_amendment(job, amendment),
            };
            let key = Shared::key(&fact);
            self.gossip.write(fact);
            self.gossip.write_in_order(key);
        }
        self.gossip.hurry();
    }

    fn stamp_amendment(&self, job: JobKey, amendment: Amendment) -> Fact {
        let queue = &self.shared().queue;
        let last = match amendment.task_change() {
            Some(_) => queue.task_changes(job).map(|held| held.marker).max(),
            None => queue.amendment(job, amendment.topic()).map(|held| held.marker),
        };
        Fact::Amendment(job, Amended { val: amendment, marker: stamp_after(last, self.me, self.now.wall) })
    }

    /// Between half of `span` and all of it.
    pub fn jittered(&mut self, span: Duration) -> Duration {
        span.mul_f64(self.random.random_range(0.5..1.0))
    }

    pub fn send(&mut self, to: NodeId, message: Message) {
        self.send_by(self.gossip.route(to), message);
    }

    pub fn send_by(&mut self, Route { to, via }: Route, message: Message) {
        match via {
            _ if to == self.me => self.loopback.push_back(message),
            None => self.effects.push(Effect::Send(to, message)),
            Some(_) if Break::NeverRelay.is_on() => {}
            Some(relay) => {
                let message = codec::encode(&message).into();
                self.effects.push(Effect::Send(relay, Message::Relay { from: self.me, to, message }));
            }
        }
    }

    /// Sends to the steward if `failures` is zero, and otherwise through each keeper in turn.
    pub fn ask(&mut self, ledger: LedgerId, failures: usize, ask: Ask) {
        let fact = self.shared().ledger(ledger);
        let relay =
            self.relays.get(&ledger).filter(|(_, since)| fact.is_none() || self.now.time < *since + RELAY_LIFETIME);
        let first = relay.map(|(node, _)| *node).or(fact.map(|fact| fact.steward));
        let others = fact.into_iter().flat_map(|fact| fact.keepers.all()).filter(|&keeper| Some(keeper) != first);
        let mut choices: Vec<NodeId> = first.into_iter().chain(others).collect();
        if choices.iter().any(|&node| !self.gossip.has_failed(node)) {
            choices.retain(|&node| !self.gossip.has_failed(node));
        }
        if let Some(&to) = choices.get(failures % choices.len().max(1)) {
            self.send(to, Message::Ask { ledger, asker: self.me, ask });
        }
    }

    pub fn note_relay(&mut self, ledger: LedgerId, through: NodeId) {
        let now = self.now.time;
        if self.relays.get(&ledger).is_none_or(|&(node, since)| node != through || now >= since + 2 * RELAY_LIFETIME) {
            self.relays.insert(ledger, (through, now));
        }
    }
}
