//! The simulated world: its hosts, its true time, and the events that are yet to happen in it.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    rc::Rc,
};

use peerq_gossip::NodeId;

use super::{
    Rare, Tally, Violation, action::Action, calls::Call, clients::Job, dice::Dice, host::Host, net::Net, run::Run,
    verdict::Referee,
};

/// True time, which no node can read.
pub type Micros = u64;
pub const MS: Micros = 1000;
pub const SECOND: Micros = 1000 * MS;

/// A place in [`World::hosts`]. A machine that is reinstalled is a new host.
pub type HostId = usize;

/// How much of a run is written down.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub enum Detail {
    #[default]
    Nothing,
    Story,
    Messages,
}

pub enum Event {
    Deliver {
        from: HostId,
        to: HostId,
        bytes: Rc<[u8]>,
    },
    Disconnected {
        from: HostId,
        to: HostId,
    },
    Wake(HostId),
    /// A run's work, deadline or clean-up may be due.
    Run(usize),
    Call(Box<Call>),
    Act(Action),
}

pub struct World {
    pub now: Micros,
    pub dice: Dice,
    pub hosts: Vec<Host>,
    pub by_id: BTreeMap<NodeId, HostId>,
    pub net: Net,
    pub jobs: Vec<Job>,
    /// Every attempt that ever had a process.
    pub runs: Vec<Run>,
    pub referee: Referee,
    pub tally: Tally,
    pub detail: Detail,
    pub story: Vec<String>,
    /// The lines played so far.
    pub scenario: Vec<String>,
    /// The furthest that any wall clock was ever set ahead.
    pub latest_wall_ms: i64,
    /// When each event is due, its turn among equals, and its place in `events`.
    agenda: BinaryHeap<Reverse<(Micros, u64, usize)>>,
    events: Vec<Option<Event>>,
    vacant: Vec<usize>,
    scheduled: u64,
}

/// Adds a line to the story, formatting it only if the story is kept.
macro_rules! tell {
    ($world:expr, $host:expr, $($text:tt)*) => {
        if $world.detail >= $crate::sim::Detail::Story {
            let text = format!($($text)*);
            $world.write_line($host.into(), &text);
        }
    };
}
pub(super) use tell;

impl World {
    pub fn new(seed: u64, detail: Detail) -> Self {
        Self {
            now: 0,
            dice: Dice::new(seed),
            hosts: Vec::new(),
            by_id: BTreeMap::new(),
            net: Net::default(),
            jobs: Vec::new(),
            runs: Vec::new(),
            referee: Referee::default(),
            tally: Tally::default(),
            detail,
            story: Vec::new(),
            scenario: Vec::new(),
            latest_wall_ms: 0,
            agenda: BinaryHeap::new(),
            events: Vec::new(),
            vacant: Vec::new(),
            scheduled: 0,
        }
    }

    pub fn at(&mut self, when: Micros, event: Event) {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.events.push(None);
            self.events.len() - 1
        });
        self.events[place] = Some(event);
        self.scheduled += 1;
        self.agenda.push(Reverse((when.max(self.now), self.scheduled, place)));
    }

    pub fn after(&mut self, delay: Micros, action: Action) {
        self.at(self.now + delay, Event::Act(action));
    }

    /// Drops the planned actions that would get in the way of healing, or of the checks after it.
    pub fn drop_faults(&mut self) {
        for event in self.events.iter_mut().flatten() {
            if let Event::Act(
                action @ (Action::Drain { .. } | Action::AwaitStop { .. } | Action::Mend | Action::RepeatSubmit(_)),
            ) = event
            {
                *action = Action::Nothing;
            }
        }
    }

    /// Stops at the first violation.
    pub fn pass(&mut self, span: Micros) -> Result<(), Violation> {
        let end = self.now + span;
        while let Some(&Reverse((when, _, place))) = self.agenda.peek().filter(|next| next.0.0 <= end) {
            self.referee.verdict()?;
            self.agenda.pop();
            self.vacant.push(place);
            self.now = when;
            match self.events[place].take().expect("the agenda names only waiting events") {
                Event::Deliver { from, to, bytes } => self.deliver(from, to, &bytes),
                Event::Disconnected { from, to } => self.notice_disconnection(from, to),
                Event::Wake(host) => self.wake(host),
                Event::Run(run) => self.tend_run(run),
                Event::Call(call) => self.advance_call(call),
                Event::Act(action) => self.act(action),
            }
        }
        self.now = end;
        self.referee.verdict()
    }

    /// Returns whether the condition came to hold within `limit`.
    pub fn pass_until(&mut self, limit: Micros, holds: impl Fn(&Self) -> bool) -> Result<bool, Violation> {
        let end = self.now + limit;
        while !holds(self) && self.now < end {
            self.pass(100 * MS)?;
        }
        Ok(holds(self))
    }

    /// The hosts that exist and should be members.
    pub fn members(&self) -> impl Iterator<Item = HostId> {
        (0..self.hosts.len()).filter(|&host| self.hosts[host].is_member())
    }

    pub fn name(&self, host: HostId) -> &str {
        &self.hosts[host].shape.name
    }

    pub fn note(&mut self, state: Rare) {
        self.tally.note(state);
    }

    pub fn write_line(&mut self, host: Option<HostId>, text: &str) {
        let name = host.map_or("", |host| self.name(host));
        self.story.push(format!("{:4}.{:03} {name:<4} {text}", self.now / SECOND, self.now % SECOND / MS));
    }
}
