//! Failure detection: whom this node watches, and which of them answer.
//!
//! Silence is counted in unanswered pings, not in seconds, so a node that was itself stalled accuses nobody.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{LARGE_CLUSTER, Members, NodeId};

pub const PING_INTERVAL: Duration = Duration::from_millis(500);

/// From this many unanswered pings (1 to 1.5 s) a node is not relied on as a keeper. Fewer would turn a busy moment
/// into an election; more would slow failover.
const SILENT_AFTER_PINGS: u32 = 3;

/// From this many (3 to 3.5 s) it is down, which leaves time to tell everyone within 5 s.
const DOWN_AFTER_PINGS: u32 = 7;

/// TCP takes minutes to notice a silent partition or its end, so a silent connection is replaced this often.
const REDIAL_EVERY_PINGS: u32 = 5;

/// A node that refutes a report and stays out of reach is reported again only this often.
const ACCUSE_EVERY_PINGS: u32 = 60;

/// Up to this size every node watches every other.
const SMALL_CLUSTER: usize = 17;

/// In a larger one, several nodes watch each, so that it is noticed even if its watcher dies with it.
const RING_NEIGHBOURS: usize = 3;

/// In a large one, a far neighbour is any of this many in a row. Otherwise the node after a wide gap between ids would be
/// watched by several times as many as the rest.
const FAR_CHOICES: usize = 8;

#[derive(Default)]
struct Watch {
    unanswered: u32,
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
    pub ping: Vec<NodeId>,
    pub redial: Vec<NodeId>,
    pub accuse: Vec<NodeId>,
}

impl Detector {
    /// Chooses whom to watch, and returns those that are new.
    pub fn choose(&mut self, me: NodeId, members: &Members, also: &BTreeSet<NodeId>) -> Vec<NodeId> {
        let mut wanted = neighbours(me, members);
        wanted.extend(also.iter().filter(|&&node| node != me && members.is_current(node)));
        self.watches.retain(|node, _| wanted.contains(node));
        let new: Vec<NodeId> = wanted.into_iter().filter(|node| !self.watches.contains_key(node)).collect();
        self.watches.extend(new.iter().map(|&node| (node, Watch::default())));
        new
    }

    pub fn next_round(&mut self) -> Round {
        let mut round = Round::default();
        for (&node, watch) in &mut self.watches {
            watch.unanswered = watch.unanswered.saturating_add(1);
            watch.pinged_back = false;
            round.ping.push(node);
            if watch.unanswered % REDIAL_EVERY_PINGS == 0 {
                round.redial.push(node);
            }
            if watch.unanswered % ACCUSE_EVERY_PINGS == DOWN_AFTER_PINGS {
                round.accuse.push(node);
            }
        }
        round
    }

    /// Returns whether this is news: the node was silent, or has changed.
    pub fn heard(&mut self, node: NodeId, answer: Answer) -> bool {
        let news = self.answer(node) != Some(answer);
        let Some(watch) = self.watches.get_mut(&node) else { return false };
        *watch = Watch { unanswered: 0, pinged_back: false, last: Some(answer) };
        news
    }

    /// Whether a ping from this boot of the node is a surprise. Once a round at most, or two nodes would echo.
    pub fn should_ping_back(&mut self, node: NodeId, boot: u64) -> bool {
        let surprise = self.answer(node).is_none_or(|answer| answer.boot != boot);
        surprise && self.watches.get_mut(&node).is_some_and(|watch| !std::mem::replace(&mut watch.pinged_back, true))
    }

    /// A closed connection is quicker news of a dead process than silence is. Returns whether it is news.
    pub fn lost_connection(&mut self, node: NodeId) -> bool {
        let answered = self.answer(node).is_some();
        if let Some(watch) = self.watches.get_mut(&node).filter(|_| answered) {
            watch.unanswered = SILENT_AFTER_PINGS;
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
