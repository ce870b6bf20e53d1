//! Looking for records that this node's archive lacks, by asking one node after another.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use peerq_gossip::{NodeId, Time};

use super::roster::Roster;
use crate::{
    Effect,
    archive_tasks::{ArchiveTask, MAX_RANGES},
    context::Context,
    model::{LedgerId, Position, Positions},
};

/// Beyond these, only a node that has stood in can have a record, and it offers its own.
const LIKELY_SOURCES: usize = 8;
/// A reader waits this long for one node before the next is asked too.
const READER_PATIENCE: Duration = Duration::from_millis(300);

/// One round of the nodes that may have some positions.
pub struct Search {
    wanted: Positions,
    sources: VecDeque<NodeId>,
    /// When the first of the sources was asked.
    asked: Option<Time>,
    pub is_for_reader: bool,
    /// Whether every member is asked, and all have answered so far.
    is_exhaustive: bool,
}

/// What a round has come to.
pub struct Searched {
    pub unfound: Positions,
    pub is_exhaustive: bool,
}

impl Search {
    pub fn new(wanted: &Positions, is_for_reader: bool, roster: &Roster, ctx: &Context) -> Self {
        let wanted: Positions = wanted.ranges().take(MAX_RANGES).collect();
        let is_exhaustive = !is_for_reader && roster.working(&ctx.gossip).count() == roster.all().count();
        let up = roster.all().filter(|&node| node != ctx.me && ctx.gossip.is_up(node));
        let archives: Vec<NodeId> = up.take(if is_exhaustive { usize::MAX } else { LIKELY_SOURCES }).collect();
        let outboxes = outboxes(&wanted, ctx);
        // What a reader lacks is new, and what a repair lacks is old.
        let sources = if is_for_reader { [outboxes, archives] } else { [archives, outboxes] }.concat();
        let mut seen = BTreeSet::new();
        let sources = sources.into_iter().filter(|&node| ctx.gossip.is_up(node) && seen.insert(node)).collect();
        Self { wanted, sources, asked: None, is_for_reader, is_exhaustive }
    }

    /// `open` has the nodes that have yet to answer a pull, perhaps of an earlier search.
    pub fn advance(
        &mut self,
        coverage: &Positions,
        open: &mut BTreeSet<NodeId>,
        ctx: &mut Context,
    ) -> Option<Searched> {
        self.wanted = self.wanted.without(coverage);
        if self.asked.take_if(|since| self.is_for_reader && ctx.now.time.since(*since) >= READER_PATIENCE).is_some() {
            self.sources.pop_front();
        }
        while self.asked.is_none() && self.sources.pop_front_if(|source| open.contains(source)).is_some() {
            self.is_exhaustive = false;
        }
        let Some(&source) = self.sources.front().filter(|_| !self.wanted.is_empty()) else {
            return Some(Searched { unfound: self.wanted.clone(), is_exhaustive: self.is_exhaustive });
        };
        if self.asked.is_none() {
            self.asked = Some(ctx.now.time);
            open.insert(source);
            ctx.effects.push(Effect::Archive(ArchiveTask::Pull(source, self.wanted.clone())));
        }
        None
    }

    /// A node that had some of the records is asked again.
    pub fn on_answer(&mut self, from: NodeId, had_any: Option<bool>) {
        if self.sources.front() == Some(&from) && self.asked.take().is_some() && had_any != Some(true) {
            self.sources.pop_front();
            self.is_exhaustive &= had_any.is_some();
        }
    }
}

/// The nodes whose outboxes may have these positions, this one first. A stream in the middle of a range has ended.
fn outboxes(wanted: &Positions, ctx: &Context) -> Vec<NodeId> {
    let streams: BTreeSet<u64> = wanted.ranges().flat_map(|range| [range.start.stream, range.end.stream]).collect();
    let ledgers = || streams.iter().filter_map(|&stream| ctx.shared().ledger(LedgerId(stream)));
    let keepers = ledgers().map(|ledger| ledger.steward).chain(ledgers().flat_map(|ledger| ledger.keepers.all()));
    let members = ctx.gossip.members().current().map(|member| member.id());
    let writers = members.filter(|&node| streams.contains(&Position::stream_of(node)));
    [ctx.me].into_iter().chain(keepers).chain(writers).collect()
}
