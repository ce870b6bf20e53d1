//! Offering records to the nodes that should store them, and remembering which of them have.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::{NodeId, Time};

use super::roster::{COPIES, Roster};
use crate::{
    Effect,
    archive_tasks::{ArchiveTask, MAX_RANGES, OfferError},
    breaks::Break,
    context::Context,
    model::{Position, Positions},
};

/// New records gather for this long, since each batch costs three nodes a sync.
const OFFER_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// An offer that takes longer than this brings in a stand-in.
const SLOW_ANSWER: Duration = Duration::from_secs(2);
/// However many fail, no more nodes than this are offered a record at once.
const MAX_RECEIVERS: usize = 8;

#[derive(Default)]
pub struct Offers(BTreeMap<NodeId, Receiver>);

#[derive(Default)]
struct Receiver {
    /// What it has said that it covers, of what this node still offers.
    confirmed: Positions,
    /// The offer that it has yet to answer.
    open: Option<(Time, Positions)>,
    next_offer: Time,
    failure: Option<OfferError>,
}

/// The nodes to offer records to, and how many of them must have one for it to be safe.
pub struct Receivers {
    pub nodes: Vec<NodeId>,
    required: usize,
}

impl Offers {
    /// The first three that work, and a stand-in for each that has been failing.
    pub fn receivers(&self, roster: &Roster, without: Option<NodeId>, ctx: &Context) -> Receivers {
        let (mut nodes, mut sound, mut willing) = (Vec::new(), 0, 0);
        for node in roster.working(&ctx.gossip).filter(|&node| Some(node) != without).take(MAX_RECEIVERS) {
            let (failure, open) = self.0.get(&node).map_or((None, &None), |it| (it.failure, &it.open));
            let is_slow = open.as_ref().is_some_and(|(since, _)| ctx.now.time.since(*since) >= SLOW_ANSWER);
            nodes.extend((sound < COPIES).then_some(node));
            sound += usize::from(failure.is_none() && !is_slow);
            willing += usize::from(failure != Some(OfferError::Refused));
        }
        Receivers { nodes, required: if Break::ArchiveOnOneNode.is_on() { 1 } else { willing.clamp(1, COPIES) } }
    }

    /// Offers what the node has not confirmed, the earlier sets first. Returns whether there is any.
    pub fn offer(&mut self, to: NodeId, sets: &[&Positions], ctx: &mut Context) -> bool {
        let (receiver, now) = (self.0.entry(to).or_default(), ctx.now.time);
        let lacking: Vec<Positions> = sets.iter().map(|set| set.without(&receiver.confirmed)).collect();
        let offered: Positions = lacking.iter().flat_map(Positions::ranges).take(MAX_RANGES).collect();
        if offered.is_empty() {
            return false;
        }
        if receiver.open.is_none() && now >= receiver.next_offer {
            (receiver.open, receiver.next_offer) = (Some((now, offered.clone())), now + OFFER_INTERVAL);
            ctx.effects.push(Effect::Archive(ArchiveTask::Offer(to, offered)));
        }
        true
    }

    pub fn on_answer(&mut self, from: NodeId, answer: Result<Positions, OfferError>, now: Time) {
        let Some(receiver) = self.0.get_mut(&from) else { return };
        let Some((_, offered)) = receiver.open.take() else { return };
        receiver.failure = answer.as_ref().err().copied();
        match answer.map(|covered| offered.within(&covered)) {
            Ok(covered) => {
                // It takes one batch at a time, and a hand-over has thousands.
                if !covered.is_empty() && covered != offered {
                    receiver.next_offer = now;
                }
                receiver.confirmed.add(&covered);
            }
            Err(_) => receiver.next_offer = now + RETRY_INTERVAL,
        }
    }

    /// Whether its last offer was answered.
    pub fn is_sound(&self, node: NodeId) -> bool {
        self.0.get(&node).is_none_or(|receiver| receiver.failure.is_none())
    }

    /// The node must confirm again what it has.
    pub fn doubt(&mut self, node: NodeId) {
        if let Some(receiver) = self.0.get_mut(&node) {
            receiver.confirmed = Positions::default();
            receiver.open.iter_mut().for_each(|(_, offered)| *offered = Positions::default());
        }
    }

    pub fn forget(&mut self, node: NodeId) {
        self.0.remove(&node);
    }

    /// Forgets whatever was confirmed outside `offered`, and the nodes that have gone.
    pub fn retain(&mut self, offered: &Positions, ctx: &Context) {
        self.0.retain(|&node, _| ctx.gossip.members().is_current(node));
        self.0.values_mut().for_each(|receiver| receiver.confirmed = receiver.confirmed.within(offered));
    }

    /// The part of `positions` that all these nodes have.
    pub fn confirmed_by(&self, nodes: &[NodeId], positions: &Positions) -> Positions {
        let confirmed = |node| self.0.get(node).map(|receiver| &receiver.confirmed);
        nodes.iter().fold(positions.clone(), |left, node| confirmed(node).map(|it| left.within(it)).unwrap_or_default())
    }

    pub fn is_safe(&self, receivers: &Receivers, positions: &Positions) -> bool {
        let has_all = |receiver: &&Receiver| positions.without(&receiver.confirmed).is_empty();
        positions.is_empty() || self.0.values().filter(has_all).count() >= receivers.required
    }

    /// Of these positions in one stream, those below the returned number are on enough nodes.
    pub fn safe_below(&self, receivers: &Receivers, positions: &Positions) -> Option<u64> {
        let (first, end) = (positions.ranges().next()?.start, positions.ranges().last()?.end);
        let reach = |it: &Receiver| positions.without(&it.confirmed).ranges().next().map_or(end, |gap| gap.start);
        let mut reaches: Vec<Position> = self.0.values().map(reach).collect();
        reaches.sort_unstable();
        let safe = reaches.into_iter().nth_back(receivers.required - 1).filter(|&safe| safe > first)?;
        Some(if safe.stream == first.stream { safe.number } else { Position::END })
    }
}
