//! What this node's archive covers, and the fetching of what it should and does not.

use std::{collections::BTreeSet, time::Duration};

use peerq_gossip::{
    NodeId, Time, WallTime,
    codec::DecodeError,
    journal::{self, Records},
};

use super::{
    roster::Roster,
    search::{Search, Searched},
};
use crate::{breaks::Break, context::Context, model::Positions};

const LOST: u8 = b'M';

/// A record is fetched if two looks in a row find it missing. A newer one is probably about to be offered.
const LOOK_INTERVAL: Duration = Duration::from_secs(2);
/// A complete holder stays so, in what it tells the others, until it has been behind for this long.
const BEHIND_LIMIT: Duration = Duration::from_secs(10);
const READER_WAIT: Duration = Duration::from_secs(3);
const READER_RETRY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Repair {
    /// `None` until the archive has been opened.
    pub coverage: Option<Positions>,
    /// Positions that no member has, and when that was last found of any.
    lost: (Positions, WallTime),
    /// `None` while this node is no holder.
    holding: Option<Holding>,
    /// What readers wait for, and until when.
    needed: (Positions, Time),
    search: Option<Search>,
    next_search: Time,
    open_pulls: BTreeSet<NodeId>,
}

#[derive(Default)]
struct Holding {
    next_look: Time,
    /// What the last look found missing, and the part of that which the look before did too.
    missing: Positions,
    overdue: Positions,
    /// The same for what is here and that gossip does not tell of, as when a node died before its gossip had spread.
    unexpected: Positions,
    unannounced: Positions,
    /// When nothing was last overdue.
    complete_at: Option<Time>,
    /// What the last search of every member did not find.
    unfound: Positions,
    /// Whether this look has had its search.
    has_searched: bool,
}

impl Repair {
    pub fn recover(records: &Records) -> Result<Self, DecodeError> {
        Ok(Self { lost: journal::read(records, &[LOST])?.unwrap_or_default(), ..Self::default() })
    }

    pub fn lacks(&self, positions: &Positions) -> Positions {
        self.coverage.as_ref().map_or_else(|| positions.clone(), |it| positions.without(it)).without(&self.lost.0)
    }

    pub fn is_lost(&self, positions: &Positions) -> bool {
        positions.without(&self.lost.0).is_empty()
    }

    pub fn lost_before(&self) -> Option<WallTime> {
        let is_lost = self.coverage.as_ref().is_none_or(|coverage| !self.lost.0.without(coverage).is_empty());
        (is_lost && !self.lost.0.is_empty()).then_some(self.lost.1)
    }

    pub fn is_complete(&self, now: Time) -> bool {
        self.holding.as_ref().and_then(|it| it.complete_at).is_some_and(|at| now.since(at) < BEHIND_LIMIT)
    }

    /// What this holder has, and the others cannot know to ask for.
    pub fn unannounced(&self) -> Option<&Positions> {
        self.holding.as_ref().map(|holding| &holding.unannounced)
    }

    pub fn is_busy(&self) -> bool {
        self.search.is_some() || !self.needed.0.is_empty()
    }

    pub fn on_needed(&mut self, positions: &Positions, now: Time) {
        let new = self.lacks(positions).without(&self.needed.0);
        self.needed.0.add(&new);
        self.needed.1 = now + READER_WAIT;
        if !new.is_empty() {
            self.search.take_if(|search| !search.is_for_reader);
            self.next_search = now;
        }
    }

    pub fn on_pulled(&mut self, from: NodeId, had_any: Option<bool>) {
        self.open_pulls.remove(&from);
        self.search.iter_mut().for_each(|search| search.on_answer(from, had_any));
    }

    pub fn advance(&mut self, is_holder: bool, roster: &Roster, ctx: &mut Context) {
        let now = ctx.now.time;
        self.holding.take_if(|_| !is_holder);
        self.search.take_if(|search| !is_holder && !search.is_for_reader);
        // Until gossip has caught up, this node does not know what there is to hold.
        if is_holder && self.coverage.is_some() && ctx.gossip.is_current() {
            self.look(ctx);
        }
        self.needed.0 = if now < self.needed.1 { self.lacks(&self.needed.0) } else { Positions::default() };
        loop {
            if self.search.is_none() && ctx.disk_failure.is_none() {
                self.search = self.next_search(roster, ctx);
            }
            let Some((search, coverage)) = self.search.as_mut().zip(self.coverage.as_ref()) else { return };
            let Some(searched) = search.advance(coverage, &mut self.open_pulls, ctx) else { return };
            if self.search.take().is_some_and(|search| search.is_for_reader) {
                self.next_search = now + READER_RETRY;
            } else {
                self.on_searched(searched, ctx);
            }
        }
    }

    fn look(&mut self, ctx: &Context) {
        let (now, is_new) = (ctx.now.time, self.holding.is_none());
        let mut holding = self.holding.take().unwrap_or_default();
        if now >= holding.next_look {
            let expected = ctx.shared().expected_records();
            let unexpected = self.coverage.as_ref().map(|it| it.without(&expected)).unwrap_or_default();
            (holding.unannounced, holding.unexpected) = (unexpected.within(&holding.unexpected), unexpected);
            let missing = self.lacks(&expected);
            holding.overdue = if is_new { missing.clone() } else { missing.within(&holding.missing) };
            (holding.missing, holding.next_look, holding.has_searched) = (missing, now + LOOK_INTERVAL, false);
        }
        holding.overdue = self.lacks(&holding.overdue);
        if holding.overdue.is_empty() {
            holding.complete_at = Some(now);
        }
        self.holding = Some(holding);
    }

    fn next_search(&mut self, roster: &Roster, ctx: &Context) -> Option<Search> {
        self.coverage.as_ref()?;
        if !self.needed.0.is_empty() && ctx.now.time >= self.next_search {
            return Some(Search::new(&self.needed.0, true, roster, ctx));
        }
        let holding = self
            .holding
            .as_mut()
            .filter(|it| !it.has_searched && !it.overdue.is_empty() && !Break::NeverRepair.is_on())?;
        holding.has_searched = true;
        Some(Search::new(&holding.overdue, false, roster, ctx))
    }

    /// It takes two searches to give a record up, as it could move between two nodes during one. Nothing is lost by
    /// that: if the record is offered after all, it is taken.
    fn on_searched(&mut self, Searched { unfound, is_exhaustive }: Searched, ctx: &mut Context) {
        let Some((holding, coverage)) = self.holding.as_mut().zip(self.coverage.as_ref()) else { return };
        // A search takes only so many ranges, so one that found them all is followed by the next at once.
        holding.overdue = holding.overdue.without(coverage);
        holding.has_searched = !unfound.is_empty();
        let lost = if is_exhaustive { unfound.within(&holding.unfound) } else { Positions::default() };
        holding.unfound = if is_exhaustive { unfound } else { Positions::default() };
        if !lost.is_empty() {
            tracing::warn!("some of the cluster's records are on no node any more");
            self.lost.0.add(&lost);
            self.lost.1 = ctx.now.wall;
            ctx.journal.put(vec![LOST], &self.lost);
        }
    }
}
