//! Failure detection: whom this node watches, which of them answer, and by what route.
//!
//! Silence is counted in unanswered pings, not in seconds, so a node that was itself stalled accuses nobody. As in SWIM,
//! a node that misses a ping is also pinged through others, so one dropped link is not taken for a dead node.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{Members, NodeId};

/// Past this many members, what every node does for each change costs more than a little delay does.
pub const LARGE_CLUSTER: usize = 64;

pub const PING_INTERVAL: Duration = Duration::from_millis(500);

/// From this many unanswered pings, others are asked to pass one on. It is the earliest that shows a miss, so that a
/// route is found before the node counts as silent.
const RELAY_AFTER_PINGS: u32 = 2;

/// How many are asked in a round. For a node that is down, one is.
const RELAYS_TRIED: usize = 3;

/// From this many unanswered pings (1 to 1.5 s) a node is not relied on as a keeper. Fewer would turn a busy moment
/// into an election; more would slow failover.
const SILENT_AFTER_PINGS: u32 = 3;

/// From this many (3 to 3.5 s) it is down, which leaves time to tell everyone within 5 s.
const DOWN_AFTER_PINGS: u32 = 7;

/// A node that refutes a report and stays out of reach is reported again only this often.
const ACCUSE_EVERY_PINGS: u32 = 60;

/// Up to this size every node watches every other.
const SMALL_CLUSTER: usize = 17;

/// In a larger one, several nodes watch each, so that it is noticed even if its watcher dies with it.
const RING_NEIGHBOURS: usize = 3;

/// In a large one, a far neighbour is any of this many in a row. Otherwise the node after a wide gap between ids would be
/// watched by several times as many as the rest.
const FAR_CHOICES: usize = 8;

/// The way to a node: direct, or through one other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub to: NodeId,
    pub via: Option<NodeId>,
}

impl Route {
    pub fn direct(to: NodeId) -> Self {
        Self { to, via: None }
    }
}

#[derive(Default)]
struct Watch {
    unanswered: u32,
    unanswered_directly: u32,
    /// The node through which the last indirect answer came.
    relay: Option<NodeId>,
    pinged_back: bool,
    last: Option<Answer>,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Answer {
    pub boot: u64,
    pub can_write: bool,
}

#[derive(Default)]
pub struct Detector {
    watches: BTreeMap<NodeId, Watch>,
}

#[derive(Default)]
pub struct Round {
    pub ping: Vec<Route>,
    pub accuse: Vec<NodeId>,
}

impl Detector {
    /// Chooses whom to watch, and returns those that are new.
    pub fn choose(&mut self, me: NodeId, members: &Members, also: impl Iterator<Item = NodeId>) -> Vec<NodeId> {
        let mut wanted = neighbours(me, members);
        wanted.extend(also.filter(|&node| node != me && members.is_current(node)));
        self.watches.retain(|node, _| wanted.contains(node));
        let new: Vec<NodeId> = wanted.into_iter().filter(|node| !self.watches.contains_key(node)).collect();
        self.watches.extend(new.iter().map(|&node| (node, Watch::default())));
        new
    }

    pub fn next_round(&mut self) -> Round {
        let mut round = Round::default();
        for (&node, watch) in &mut self.watches {
            watch.unanswered = watch.unanswered.saturating_add(1);
            watch.unanswered_directly = watch.unanswered_directly.saturating_add(1);
            watch.pinged_back = false;
            round.ping.push(Route::direct(node));
            if watch.unanswered % ACCUSE_EVERY_PINGS == DOWN_AFTER_PINGS {
                round.accuse.push(node);
            }
        }
        let (linked, unlinked): (Vec<_>, Vec<_>) = self.watches.iter().partition(|(_, watch)| watch.is_linked());
        for (&to, watch) in unlinked {
            let working = self.route(to).via.filter(|_| watch.unanswered < RELAY_AFTER_PINGS);
            let count = if watch.unanswered < DOWN_AFTER_PINGS { RELAYS_TRIED } else { 1 };
            // Each round tries the next few, and each node's search starts at another place.
            let first = (watch.unanswered as usize * count).wrapping_add(to.0 as usize) % linked.len().max(1);
            let others = linked.iter().cycle().skip(first).take(count.min(linked.len())).map(|(node, _)| **node);
            let relays = working.into_iter().chain(others.filter(|_| working.is_none()));
            round.ping.extend(relays.map(|relay| Route { to, via: Some(relay) }));
        }
        round
    }

    /// Returns whether this is news: the node was silent, or has changed.
    pub fn heard(&mut self, back: Route, answer: Answer) -> bool {
        let news = self.answer(back.to) != Some(answer);
        let Some(watch) = self.watches.get_mut(&back.to) else { return false };
        let unanswered_directly = if back.via.is_some() { watch.unanswered_directly } else { 0 };
        *watch = Watch { unanswered: 0, unanswered_directly, relay: back.via, pinged_back: false, last: Some(answer) };
        news
    }

    /// Starts to watch a node that had to ping this one through another. Answers to it take that route for now.
    pub fn watch_through(&mut self, back: Route) {
        let watch = Watch { unanswered_directly: RELAY_AFTER_PINGS, relay: back.via, ..Watch::default() };
        self.watches.entry(back.to).or_insert(watch);
    }

    pub fn route(&self, to: NodeId) -> Route {
        let relay = self.watches.get(&to).filter(|watch| !watch.is_linked()).and_then(|watch| watch.relay);
        Route { to, via: relay.filter(|relay| self.watches.get(relay).is_none_or(Watch::is_linked)) }
    }

    /// The routes to the nodes that answer, and that would be down if only the direct link counted.
    pub fn detours(&self) -> impl Iterator<Item = Route> {
        let is_cut_off = |watch: &Watch| watch.unanswered_directly >= DOWN_AFTER_PINGS;
        let nodes = self.watches.iter().filter(move |(node, watch)| is_cut_off(watch) && self.answer(**node).is_some());
        nodes.map(|(&node, _)| self.route(node)).filter(|route| route.via.is_some())
    }

    /// Whether a ping from this boot of the node is a surprise. Once a round at most, or two nodes would echo.
    pub fn should_ping_back(&mut self, node: NodeId, boot: u64) -> bool {
        let surprise = self.answer(node).is_none_or(|answer| answer.boot != boot);
        surprise && self.watches.get_mut(&node).is_some_and(|watch| !std::mem::replace(&mut watch.pinged_back, true))
    }

    /// A closed connection is quicker news of a dead process than silence is. Returns whether it is news.
    pub fn lost_connection(&mut self, node: NodeId) -> bool {
        let answered = self.answer(node).is_some() && self.route(node).via.is_none();
        if let Some(watch) = self.watches.get_mut(&node).filter(|_| answered) {
            watch.unanswered = SILENT_AFTER_PINGS;
            watch.unanswered_directly = watch.unanswered_directly.max(SILENT_AFTER_PINGS);
        }
        answered
    }

    pub fn watched(&self) -> impl Iterator<Item = NodeId> {
        self.watches.keys().copied()
    }

    /// The node's latest answer, if it is recent.
    pub fn answer(&self, node: NodeId) -> Option<Answer> {
        self.watches.get(&node).filter(|watch| watch.unanswered < SILENT_AFTER_PINGS)?.last
    }

    /// Whether the node has had time to answer, and has not.
    pub fn is_silent(&self, node: NodeId) -> bool {
        self.watches.get(&node).is_some_and(|watch| watch.unanswered >= SILENT_AFTER_PINGS)
    }

    /// What this node has seen for itself, if anything.
    pub fn is_up(&self, node: NodeId) -> Option<bool> {
        let watch = self.watches.get(&node)?;
        let down = watch.unanswered >= DOWN_AFTER_PINGS;
        (down || watch.last.is_some()).then_some(!down)
    }
}

impl Watch {
    fn is_linked(&self) -> bool {
        self.unanswered_directly < RELAY_AFTER_PINGS
    }
}

/// The next few live nodes around the ring of ids, and those a half, a quarter, an eighth... of the way round.
/// These connections also carry the broadcasts, which so reach anyone in a logarithmic number of hops.
fn neighbours(me: NodeId, members: &Members) -> BTreeSet<NodeId> {
    let others = members.current().map(|member| member.id()).filter(|&node| node != me);
    let mut ring: Vec<NodeId> = others.collect();
    if ring.len() < SMALL_CLUSTER {
        return ring.into_iter().collect();
    }
    let distance = |node: NodeId| node.0.wrapping_sub(me.0);
    ring.retain(|&node| !members.verdict(node).down);
    ring.sort_by_key(|&node| distance(node));
    let shift = if ring.len() < LARGE_CLUSTER { 0 } else { me.0 as usize % FAR_CHOICES };
    let places = (0..u64::BITS).map(|bit| ring.partition_point(|&node| distance(node) < 1 << bit));
    let far = places.filter_map(|place| ring.get(if place < FAR_CHOICES { place } else { place + shift }));
    ring.iter().take(RING_NEIGHBOURS).chain(far).copied().collect()
}
