//! One node's gossip: heartbeats, broadcasts of its writes, and anti-entropy for what those miss.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

use rand::seq::{IndexedRandom, IteratorRandom};
use serde::{Deserialize, Serialize};

use crate::{
    Member, MemberFact, Members, NodeId, Now, Profile, Random, Route, State, Time, Verdict,
    codec::{DecodeError, Unknown},
    detector::{Answer, Detector, LARGE_CLUSTER, PING_INTERVAL},
    journal::{Journal, Records},
    layers::{Layer, Layers},
    replica::{Delta, Replica, Versions},
};

/// Writes are broadcast at once after a quiet spell, and otherwise gathered for this long. Shorter costs a sync and
/// a broadcast for each job that starts; longer makes `wait` slow.
const PUBLISH_INTERVAL: Duration = Duration::from_millis(20);

/// A request to catch up is not repeated sooner, unless it was answered.
const CATCH_UP_INTERVAL: Duration = Duration::from_millis(200);

/// By then gossip has brought a joiner nearly all that it was told of the members. If each joiner published all of that,
/// every node would hold a write for each pair of nodes.
const HEARSAY_ROUNDS: u64 = 10;

/// A node that is not watched as a rule, and seems hard to reach, is watched for this many rounds. Past that many such
/// nodes, one more has to wait its turn.
const PROBE_ROUNDS: u64 = 20;
const MAX_PROBED: usize = 256;

/// How many others a node passes each broadcast on to: at least, as a rule, and at most. Every node pays for each copy,
/// and anti-entropy repairs what a thin mesh misses.
pub const MESH_DEGREES: [usize; 3] = [3, 4, 8];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Message {
    Ping(Beat),
    Pong(Beat),
    Delta(Delta),
    Want(Versions),
    Have {
        deltas: Vec<Delta>,
        more: bool,
    },
    /// The sender remembers writes that the receiver, in this boot, does not.
    RolledBack {
        boot: u64,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Beat {
    boot: u64,
    writes_at_boot: u64,
    digest: u64,
    can_write: bool,
}

#[derive(Debug)]
pub enum Output {
    Send(Route, Message),
    Broadcast(Message),
    /// This node's store is a copy or an old snapshot, according to that peer.
    RolledBack(NodeId),
}

pub struct Gossip<S: State> {
    me: Member,
    writes_at_boot: u64,
    can_write: bool,
    replica: Replica<Layers<S>>,
    detector: Detector,
    also_watched: BTreeSet<NodeId>,
    /// Watched until that round.
    probed: BTreeMap<NodeId, u64>,
    /// Peers whose digests differed from ours since the last round.
    differing: Vec<NodeId>,
    /// In a large cluster, those whose digests matched meanwhile. They differed only by deltas on their way.
    matching: BTreeSet<NodeId>,
    size: usize,
    is_gathering: bool,
    caught_up: bool,
    is_vouched: bool,
    rounds: u64,
    next_round: Time,
    next_publish: Time,
    next_catch_up: Time,
    members_revision: u64,
    news: bool,
    outputs: Vec<Output>,
}

impl<S: State> Gossip<S> {
    /// Starts a new generation of this node. `introduction` is what a joiner was told by the member that let it in.
    pub fn recover(
        now: Now,
        boot: u64,
        profile: Profile,
        introduction: Vec<Member>,
        records: &Records,
    ) -> Result<Self, DecodeError> {
        let id = profile.key.id();
        let mut replica = Replica::<Layers<S>>::recover(id, records)?;
        for member in introduction {
            // They are stored with the first sync. A joiner that restarted without them would know nobody.
            replica.write_hearsay(Layer::Members(MemberFact::Member(member)));
        }
        let (generation, number, joined) = match replica.state.members.get(id) {
            Some(earlier) => (earlier.generation.saturating_add(1), earlier.number, earlier.joined),
            None => (1, 1, now.wall),
        };
        let mut gossip = Self {
            me: Member { generation, boot, number, joined, profile, unknown: Unknown::NONE },
            writes_at_boot: replica.versions().get(&id),
            can_write: true,
            replica,
            detector: Detector::default(),
            also_watched: BTreeSet::new(),
            probed: BTreeMap::new(),
            differing: Vec::new(),
            matching: BTreeSet::new(),
            size: 1,
            is_gathering: false,
            caught_up: false,
            is_vouched: generation == 1,
            rounds: 0,
            next_round: now.time + PING_INTERVAL,
            // At once, for gossip would otherwise take the place of hearsay that is not stored yet.
            next_publish: Time::default(),
            next_catch_up: now.time,
            members_revision: 0,
            news: true,
            outputs: Vec::new(),
        };
        gossip.write_member_fact(MemberFact::Member(gossip.me.clone()));
        gossip.declare_up();
        Ok(gossip)
    }

    pub fn me(&self) -> &Member {
        &self.me
    }

    pub fn members(&self) -> &Members {
        &self.replica.state.members
    }

    /// Rises with every change to [`Self::members`].
    pub fn members_revision(&self) -> u64 {
        self.replica.state.members_revision
    }

    /// How many members there were at the last [`Self::advance`].
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_large(&self) -> bool {
        self.size > LARGE_CLUSTER
    }

    pub fn state(&self) -> &S {
        &self.replica.state.above
    }

    /// Changes made through this are not published.
    pub fn state_mut(&mut self) -> &mut S {
        &mut self.replica.state.above
    }

    pub fn digest(&self) -> u64 {
        self.replica.digest()
    }

    /// How many facts this release could not read.
    pub fn set_aside(&self) -> usize {
        self.replica.set_aside()
    }

    /// Whether this node has, since it started, held all that some peer did.
    pub fn has_caught_up(&self) -> bool {
        self.caught_up
    }

    /// Whether this node has caught up, or has no peer to catch up with.
    pub fn is_current(&self) -> bool {
        self.caught_up || self.members().current().nth(1).is_none()
    }

    /// Whether, since this start, a peer has answered without calling the store rolled back, or none can answer.
    pub fn is_vouched(&self) -> bool {
        self.is_vouched
    }

    pub fn is_up(&self, node: NodeId) -> bool {
        let seen = || self.detector.is_up(node).unwrap_or_else(|| !self.members().verdict(node).down);
        node == self.me.id() || (self.members().is_current(node) && seen())
    }

    /// The boot of a watched node that answers now and can write to its disk.
    pub fn answering_boot(&self, node: NodeId) -> Option<u64> {
        let own = Answer { boot: self.me.boot, can_write: self.can_write };
        let answer = if node == self.me.id() { own } else { self.detector.answer(node)? };
        answer.can_write.then_some(answer.boot)
    }

    pub fn answers(&self, node: NodeId) -> bool {
        self.answering_boot(node).is_some()
    }

    /// Whether the node's disk takes no writes. Such a node can publish nothing, so the word travels in its heartbeats,
    /// and from there in its watchers' reports.
    pub fn cannot_write(&self, node: NodeId) -> bool {
        let is_reported = || self.members().is_reported_read_only(node) && self.is_up(node);
        let says_so = || self.detector.answer(node).map_or_else(is_reported, |answer| !answer.can_write);
        if node == self.me.id() { !self.can_write } else { says_so() }
    }

    /// Whether another node is known to be of no use as a keeper. A node that was only just asked is not.
    pub fn has_failed(&self, node: NodeId) -> bool {
        let cannot_write = node != self.me.id() && self.cannot_write(node);
        self.detector.is_silent(node) || cannot_write || self.members().removal(node).is_some()
    }

    pub fn watched(&self) -> impl Iterator<Item = NodeId> {
        self.detector.watched()
    }

    /// Watches these nodes beside the usual ones.
    pub fn watch_also(&mut self, nodes: BTreeSet<NodeId>) {
        if self.also_watched != nodes {
            self.also_watched = nodes;
            self.choose_watched();
        }
    }

    /// Watches a node for a while, which replaces a dead connection to it, or finds a route around a dropped link.
    pub fn probe(&mut self, node: NodeId) {
        if self.extend_probe(node) && !self.detector.watched().any(|watched| watched == node) {
            self.choose_watched();
        }
    }

    /// The way by which the node answers, which is direct unless that has failed.
    pub fn route(&self, to: NodeId) -> Route {
        self.detector.route(to)
    }

    /// The routes to the watched nodes that have long answered only through another.
    pub fn detours(&self) -> impl Iterator<Item = Route> {
        self.detector.detours()
    }

    pub fn set_can_write(&mut self, can_write: bool) {
        self.can_write = can_write;
    }

    pub fn write(&mut self, fact: S::Fact) -> bool {
        self.replica.write(Layer::Above(fact))
    }

    /// Publishes a fact that was merged through [`Self::state_mut`].
    pub fn write_again(&mut self, key: S::Key) {
        self.replica.write_again(Layer::Above(key));
    }

    /// Publishes a key such that whoever has it also has those of earlier calls.
    pub fn write_in_order(&mut self, key: S::Key) {
        self.replica.write_in_order(Layer::Above(key));
    }

    pub fn write_member_fact(&mut self, fact: MemberFact) -> bool {
        self.replica.write(Layer::Members(fact))
    }

    /// Puts the writes so far on disk and on the wire with the next [`Self::advance`].
    pub fn hurry(&mut self) {
        self.next_publish = Time::default();
    }

    /// Asks one node for what this one lacks.
    pub fn catch_up_from(&mut self, node: NodeId, now: Time) {
        self.next_catch_up = now + CATCH_UP_INTERVAL;
        self.outputs.push(Output::Send(self.route(node), Message::Want(self.replica.versions().clone())));
    }

    /// `back` is the way by which the message came.
    pub fn receive(&mut self, now: Time, back: Route, message: Message, journal: &mut Journal) {
        let from = back.to;
        match message {
            Message::Ping(beat) if self.is_rolled_back(from, beat) => {
                self.outputs.push(Output::Send(back, Message::RolledBack { boot: beat.boot }));
            }
            Message::Ping(beat) => {
                self.outputs.push(Output::Send(back, Message::Pong(self.beat())));
                if back.via.is_some() && self.extend_probe(from) {
                    self.detector.watch_through(back);
                }
                // A node that has just come back need not wait for our next round.
                if self.detector.should_ping_back(from, beat.boot) {
                    self.ping(back);
                }
                self.compare(now, from, beat);
            }
            Message::Pong(beat) if self.is_rolled_back(from, beat) => {}
            Message::Pong(beat) => {
                self.news |= !mem::replace(&mut self.is_vouched, true);
                self.news |= self.detector.heard(back, Answer { boot: beat.boot, can_write: beat.can_write });
                self.compare(now, from, beat);
            }
            Message::Delta(delta) => {
                if self.replica.apply(delta, journal).is_err() && now >= self.next_catch_up {
                    self.catch_up_from(from, now);
                }
            }
            // Writes that are not on our disk yet must not be seen.
            Message::Want(_) if !self.can_write => {}
            Message::Want(theirs) => {
                // The answer has merged values, so any new write of ours in them must be stored before it leaves.
                if self.replica.has_unpublished() {
                    self.hurry();
                }
                let (deltas, more) = self.replica.missing_from(&theirs);
                self.outputs.push(Output::Send(self.route(from), Message::Have { deltas, more }));
            }
            Message::Have { deltas, more } => {
                let before = self.replica.digest();
                // A gap here means that we crashed after asking. The next round asks again.
                deltas.into_iter().for_each(|delta| drop(self.replica.apply(delta, journal)));
                self.caught_up |= !more;
                if more && self.replica.digest() != before {
                    self.catch_up_from(from, now);
                }
            }
            Message::RolledBack { boot } if boot == self.me.boot => self.outputs.push(Output::RolledBack(from)),
            Message::RolledBack { .. } => {}
        }
    }

    pub fn lost_connection(&mut self, node: NodeId) {
        if self.detector.lost_connection(node) {
            self.news = true;
            self.ping(Route::direct(node));
        }
    }

    /// Does what is due. Returns whether the members or their states may have changed, which is so after every
    /// round of pings.
    pub fn advance(&mut self, now: Time, random: &mut Random, journal: &mut Journal) -> bool {
        if now >= self.next_round {
            self.next_round = now + PING_INTERVAL;
            self.run_round(now, random);
        }
        if self.members_revision != self.members_revision() {
            self.defend_myself();
            self.choose_watched();
            self.members_revision = self.members_revision();
            self.size = self.members().current().count();
            self.news = true;
        }
        if !self.is_vouched && self.watched().all(|node| self.has_failed(node)) {
            (self.is_vouched, self.news) = (true, true);
        }
        // A job is granted, and a reservation filled, within the interval. A large cluster is spared the first of each.
        let may_wait = self.is_large() && self.can_publish() && self.next_publish != Time::default();
        if may_wait && !mem::replace(&mut self.is_gathering, true) {
            self.next_publish = now + PUBLISH_INTERVAL;
        }
        if self.can_publish() && now >= self.next_publish {
            (self.next_publish, self.is_gathering) = (now + PUBLISH_INTERVAL, false);
            let deltas = self.replica.publish(journal);
            self.outputs.extend(deltas.into_iter().map(|delta| Output::Broadcast(Message::Delta(delta))));
        }
        mem::take(&mut self.news)
    }

    pub fn next_deadline(&self) -> Time {
        if self.can_publish() { self.next_round.min(self.next_publish) } else { self.next_round }
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        mem::take(&mut self.outputs)
    }

    pub fn has_unsaved(&self) -> bool {
        self.replica.has_unsaved()
    }

    /// Writes what was learnt from others into the journal.
    pub fn save(&mut self, journal: &mut Journal) {
        self.replica.save(journal);
    }

    fn can_publish(&self) -> bool {
        self.can_write && self.replica.has_unpublished()
    }

    fn run_round(&mut self, now: Time, random: &mut Random) {
        self.rounds += 1;
        self.news = true;
        if self.probed.extract_if(.., |_, until| *until <= self.rounds).count() > 0 {
            self.choose_watched();
        }
        let round = self.detector.next_round();
        round.ping.iter().for_each(|&route| self.ping(route));
        for node in round.accuse {
            let verdict = Verdict { down: true, ..self.members().verdict(node) };
            self.write_member_fact(MemberFact::Verdict(node, verdict));
        }
        // Where every node watches every other, they all know already.
        let is_widely_known = self.watched().count() + 1 >= self.size;
        let is_read_only =
            |&node: &NodeId| !is_widely_known && self.detector.answer(node).is_some_and(|it| !it.can_write);
        for node in Vec::from_iter(self.watched().filter(is_read_only)) {
            self.write_member_fact(MemberFact::ReadOnly(node, self.members().verdict(node).incarnation));
        }
        if self.rounds >= HEARSAY_ROUNDS && self.caught_up {
            self.replica.adopt_hearsay();
        }
        if self.rounds.is_multiple_of(2) {
            // In a large cluster nobody watches a node that is down. This is how two halves find each other again.
            let down = self.members().down().filter(|node| !round.ping.contains(&Route::direct(*node)));
            if let Some(node) = down.filter(|&node| node != self.me.id()).choose(random) {
                self.ping(Route::direct(node));
            }
            let matching = mem::take(&mut self.matching);
            self.differing.retain(|node| !matching.contains(node));
            if let Some(&node) = mem::take(&mut self.differing).choose(random) {
                self.catch_up_from(node, now);
            }
        }
    }

    fn compare(&mut self, now: Time, from: NodeId, beat: Beat) {
        if beat.digest == self.replica.digest() {
            self.caught_up = true;
            self.matching.extend(self.is_large().then_some(from));
        } else if (self.news || !self.caught_up) && now >= self.next_catch_up {
            self.catch_up_from(from, now);
        } else if !self.differing.contains(&from) {
            self.differing.push(from);
        }
    }

    /// A start's first write names its boot. So writes past `writes_at_boot`, without that, come from another life.
    fn is_rolled_back(&self, node: NodeId, beat: Beat) -> bool {
        let other_boot =
            self.members().get(node).is_some_and(|member| member.generation > 0 && member.boot != beat.boot);
        other_boot && self.replica.versions().get(&node) > beat.writes_at_boot
    }

    fn defend_myself(&mut self) {
        let id = self.me.id();
        if self.members().verdict(id).down || self.members().is_reported_read_only(id) {
            self.declare_up();
        }
        // Of two nodes that drew one number on the two sides of a partition, the later to join draws again.
        let senior =
            |other: &Member| other.number == self.me.number && (other.joined, other.id()) < (self.me.joined, id);
        if self.members().ever().any(senior) && self.members().unused_number() > self.me.number {
            self.me.number = self.members().unused_number();
            self.write_member_fact(MemberFact::Member(self.me.clone()));
        }
    }

    fn declare_up(&mut self) {
        let id = self.me.id();
        let incarnation = self.members().verdict(id).incarnation.saturating_add(1);
        self.write_member_fact(MemberFact::Verdict(id, Verdict { incarnation, down: false }));
    }

    fn choose_watched(&mut self) {
        let also = self.also_watched.iter().chain(self.probed.keys()).copied();
        for node in self.detector.choose(self.me.id(), &self.replica.state.members, also) {
            self.ping(Route::direct(node));
        }
    }

    /// Returns false if too many are probed already.
    fn extend_probe(&mut self, node: NodeId) -> bool {
        let has_room = self.probed.len() < MAX_PROBED || self.probed.contains_key(&node);
        self.probed.extend(has_room.then_some((node, self.rounds + PROBE_ROUNDS)));
        has_room
    }

    fn ping(&mut self, route: Route) {
        self.outputs.push(Output::Send(route, Message::Ping(self.beat())));
    }

    fn beat(&self) -> Beat {
        let Self { writes_at_boot, can_write, .. } = *self;
        Beat { boot: self.me.boot, writes_at_boot, digest: self.replica.digest(), can_write }
    }
}
