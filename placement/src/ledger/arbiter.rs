//! The one node that sums up all ledgers' use of caps, so that two stewards cannot both take what is left of one.
//!
//! It is the oldest member that works. It stores nothing: stewards repeat their tallies, so a new arbiter has only to
//! wait for them. Each side of a network partition gets an arbiter of its own.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use peerq_gossip::{NodeId, Time};

use crate::{
    breaks::Break,
    context::Context,
    model::{Class, LedgerId},
    policy::Caps,
    wire::{Message, Tally},
};

/// After a start or a change of arbiter, no permit is given or used for this long. In that time the other nodes notice
/// the change too, the earlier arbiter's permits lapse, and every steward sends its tally.
const SETTLING_TIME: Duration = Duration::from_secs(2);
/// After this long gossip has caught up with a tally, and is used in its place.
const TALLY_LIFETIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Arbiter {
    /// The node that this one takes for the arbiter. `None` while no rule has a cap.
    pub chosen: Option<NodeId>,
    changed: Option<Time>,
    tallies: BTreeMap<LedgerId, Answered>,
}

struct Answered {
    tally: Tally,
    granted: Vec<u32>,
    heard: Time,
}

impl Arbiter {
    pub fn choose(&mut self, ctx: &Context) {
        let (gossip, now) = (&ctx.gossip, ctx.now.time);
        let chosen = ctx.shared().settings.has_caps().then(|| {
            let working = gossip.members().current().filter(|it| gossip.is_up(it.id()) && !gossip.has_failed(it.id()));
            working.min_by_key(|it| (it.profile.part_time, it.joined, it.id())).map_or(ctx.me, |it| it.id())
        });
        if self.changed.is_none() || self.chosen.zip(chosen).is_some_and(|(old, new)| old != new) {
            self.changed = Some(now);
        }
        self.chosen = chosen;
        self.tallies.retain(|_, it| now.since(it.heard) < TALLY_LIFETIME);
    }

    pub fn is_settled(&self, ctx: &Context) -> bool {
        self.changed.is_some_and(|at| ctx.now.time.since(at) >= SETTLING_TIME) || ctx.gossip.size() == 1
    }

    /// It answers whoever asks, since a steward that cannot reach an older member would otherwise start nothing.
    pub fn on_tally(&mut self, steward: NodeId, ledger: LedgerId, tally: Tally, ctx: &mut Context) {
        let (stamp, heard) = (tally.stamp, ctx.now.time);
        if self.tallies.get(&ledger).is_none_or(|known| known.tally.stamp < stamp) {
            let granted = if self.is_settled(ctx) { self.grant(ledger, &tally, ctx) } else { Vec::new() };
            self.tallies.insert(ledger, Answered { tally, granted, heard });
        }
        // A repeat gets the same answer, as the first may still be on its way.
        if let Some(known) = self.tallies.get_mut(&ledger).filter(|known| known.tally.stamp == stamp) {
            known.heard = heard;
            ctx.send(steward, Message::Permits(ledger, stamp, known.granted.clone()));
        }
    }

    fn grant(&self, ledger: LedgerId, tally: &Tally, ctx: &Context) -> Vec<u32> {
        if tally.wanted.is_empty() {
            return Vec::new();
        }
        let is_untold = |id| id != ledger && !self.tallies.contains_key(&id);
        let untold = ctx.shared().queue.running().filter(|job| is_untold(job.key.ledger));
        let others = self.tallies.iter().filter(|(id, _)| **id != ledger && !Break::IgnoreOtherTallies.is_on());
        let mut caps = Caps::unused(&ctx.shared().settings);
        (untold.flat_map(|job| job.running_classes()))
            .chain(others.flat_map(|(_, other)| other.taken()))
            .chain(tally.held.iter().map(|(class, tasks)| (class, *tasks)))
            .for_each(|(class, tasks)| caps.spend(class, tasks));
        let mut granted = Vec::new();
        for (class, wanted) in &tally.wanted {
            let room = caps.room_for(class).min(*wanted);
            caps.spend(class, room);
            granted.push(room);
        }
        granted
    }
}

impl Answered {
    fn taken(&self) -> impl Iterator<Item = (&Arc<Class>, u32)> {
        let permitted = self.tally.wanted.iter().zip(&self.granted).map(|((class, _), tasks)| (class, tasks));
        self.tally.held.iter().chain(permitted).map(|(class, tasks)| (class, *tasks))
    }
}
