//! A supervisor that hangs, and the daemon that notices it and stands in.
//!
//! Deadlines and time limits go on being enforced throughout, as if by the daemon. Which of the two starts a launch
//! is settled in memory that they share, which real processes test.

use std::mem;

use peerq_model::Cause;
use peerq_placement::{Effect, Hold, Input};

use super::{
    Rare,
    action::Action,
    run::Phase,
    world::{HostId, Micros, SECOND, World, tell},
};

const NOTICED_AFTER: Micros = 5 * SECOND;

#[derive(Default)]
pub struct Stall {
    /// When the daemon that runs now notices it.
    notice_at: Option<Micros>,
    pub is_noticed: bool,
    /// The orders that wait in its socket.
    unread: Vec<Effect>,
}

impl Stall {
    pub fn lose_daemon(&mut self) {
        (self.notice_at, self.is_noticed) = (None, false);
    }
}

impl World {
    pub fn begin_stall(&mut self, host: HostId) {
        let supervisor = &mut self.hosts[host].supervisor;
        if !supervisor.is_dead && supervisor.stall.is_none() {
            supervisor.stall = Some(Stall::default());
            tell!(self, host, "has a supervisor that hangs");
            self.watch_stall(host);
        }
    }

    pub fn watch_stall(&mut self, host: HostId) {
        let has_daemon = self.hosts[host].daemon.is_some();
        let stall = self.hosts[host].supervisor.stall.as_mut();
        if let Some(stall) = stall.filter(|stall| has_daemon && stall.notice_at.is_none()) {
            stall.notice_at = Some(self.now + NOTICED_AFTER);
            self.after(NOTICED_AFTER, Action::Supervise(host));
        }
    }

    /// Part of the daemon's step, so no effect is on its way.
    pub fn notice_stall(&mut self, host: HostId) {
        let (now, supervisor) = (self.now, &mut self.hosts[host].supervisor);
        let is_due = |stall: &&mut Stall| !stall.is_noticed && stall.notice_at.is_some_and(|when| when <= now);
        let Some(stall) = supervisor.stall.as_mut().filter(is_due) else { return };
        (stall.is_noticed, supervisor.is_connected) = (true, false);
        let (unread, held) = (mem::take(&mut stall.unread), Vec::from_iter(supervisor.held.values().copied()));
        tell!(self, host, "stands in for its supervisor");
        self.note(Rare::Stalled);
        self.input(host, Input::Stalled(true));
        self.input(host, Input::Unsupervised);
        for run in held {
            match self.runs[run].phase {
                Phase::Prolog { .. } => self.end_run(run, Cause::Unstarted.into()),
                _ => self.report(run),
            }
        }
        self.perform_effects(host, unread);
    }

    /// Returns the effect if it is to be carried out now.
    pub fn unless_stalled(&mut self, host: HostId, effect: Effect) -> Option<Effect> {
        let supervisor = &mut self.hosts[host].supervisor;
        let Some(stall) = &mut supervisor.stall else { return Some(effect) };
        match effect {
            Effect::Extend(claim, _) if supervisor.held.contains_key(&claim) => return Some(effect),
            Effect::Launch(launch) if stall.is_noticed => {
                self.note(Rare::Withdrawn);
                self.input(host, Input::Ended(launch.claim, Cause::Unstarted.into(), Some(Hold::Cleaning)));
            }
            Effect::Suspend { .. } | Effect::Resume(_) | Effect::Park(..) | Effect::Forget(_) if stall.is_noticed => {}
            Effect::Launch(_)
            | Effect::Extend(..)
            | Effect::Stop(..)
            | Effect::Kill(_)
            | Effect::Signal { .. }
            | Effect::Limit(..)
            | Effect::Suspend { .. }
            | Effect::Resume(_)
            | Effect::Park(..)
            | Effect::Forget(_)
                if !stall.is_noticed =>
            {
                stall.unread.extend(supervisor.is_connected.then_some(effect));
            }
            other => return Some(other),
        }
        None
    }

    pub fn end_stall(&mut self, host: HostId) {
        let supervisor = &mut self.hosts[host].supervisor;
        let Some(stall) = supervisor.stall.take() else { return };
        // It reads what a daemon sent, even if that has gone since.
        let was_connected = mem::replace(&mut supervisor.is_connected, true);
        tell!(self, host, "has a supervisor that wakes");
        self.perform_effects(host, stall.unread);
        self.hosts[host].supervisor.is_connected = was_connected;
        for run in Vec::from_iter(self.hosts[host].supervisor.held.values().copied()) {
            self.tend_run(run);
            self.report(run);
            if self.runs[run].outcome().is_none() {
                self.report_suspension(run);
            }
        }
        if stall.is_noticed {
            self.input(host, Input::Stalled(false));
        }
        self.offer_supervisor(host);
    }
}
