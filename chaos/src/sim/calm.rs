//! Checks that take a while: that work is accepted and run in spite of faults, and that a rollback is noticed.

use std::{mem, sync::Arc, time::Duration};

use peerq_model::{Class, Needs};

use super::{
    Check, Rare, Violation,
    action::Action,
    clients::Work,
    host::Fate,
    net::Weather,
    world::{HostId, MS, SECOND, World},
};

/// Amid faults a submit can land in a ledger just as that loses its quorum, so the user tries this often.
const TRIES: usize = 3;

impl World {
    /// Whatever is wrong with the other nodes and the links to them, a sound node must accept a job and run it.
    pub fn check_available(&mut self, host: HostId) -> Result<(), Violation> {
        let weather = mem::replace(&mut self.net.weather, Weather::CALM);
        // Like the weather, these could meet every try at just the wrong moment.
        let unsteady = (mem::take(&mut self.net.links.flaps), mem::take(&mut self.net.links.throttles));
        let is_troubled = !self.net.links.cuts.is_empty() || self.members().any(|other| !self.is_sound(other));
        let mut canaries = Vec::new();
        let is_over = |world: &Self, canaries: &[usize]| {
            !world.is_sound(host) || canaries.iter().any(|&canary| world.has_run(canary))
        };
        while canaries.len() < TRIES && !is_over(self, &canaries) {
            canaries.extend(self.submit_canary(host, host));
            self.pass_until(5 * SECOND, |world| is_over(world, &canaries))?;
        }
        self.require(is_over(self, &canaries), Check::Available, |world| {
            format!("{} is sound, and ran none of {TRIES} jobs", world.name(host))
        });
        if is_troubled && canaries.iter().any(|&canary| self.has_run(canary)) {
            self.note(Rare::WorkAmidFaults);
        }
        self.net.weather = weather;
        (self.net.links.flaps, self.net.links.throttles) = unsteady;
        self.referee.verdict()
    }

    /// Splits the members in two, or not at all if `side` is empty. A node on each side must then accept a job at
    /// once, and run it within five seconds.
    pub fn check_split(&mut self, side: &[HostId]) -> Result<(), Violation> {
        let rest: Vec<HostId> = (0..self.hosts.len()).filter(|host| !side.contains(host)).collect();
        self.act(Action::Cut { from: side.to_vec(), to: rest.clone(), both_ways: true });
        let delay = self.dice.span(MS..4 * SECOND);
        self.pass(delay)?;
        let mut canaries = Vec::new();
        for group in [side, &rest] {
            let running: Vec<HostId> = group.iter().copied().filter(|&host| self.hosts[host].is_member()).collect();
            if !running.is_empty() {
                let (origin, runner) = (self.dice.pick(&running), self.dice.pick(&running));
                canaries.extend(self.submit_canary(origin, runner));
            }
        }
        self.pass_until(5 * SECOND, |world| canaries.iter().all(|&job| world.has_run(job)))?;
        for &job in &canaries {
            self.require(self.has_run(job), Check::Available, |world| {
                format!("{} did not run within 5 s: {:?}", world.jobs[job].work.name, world.jobs[job].told)
            });
        }
        if canaries.len() == 2 {
            self.note(Rare::SplitWork);
        }
        self.act(Action::Mend);
        self.referee.verdict()
    }

    /// The host goes back to its backup, after the others have heard a later write of it.
    pub fn check_rollback(&mut self, host: HostId) -> Result<(), Violation> {
        self.act(Action::Drain { by: host, host, is_drained: false });
        self.pass(100 * MS)?;
        self.act(Action::RollBack(host));
        let is_told = self.pass_until(2 * SECOND, |world| world.hosts[host].fate == Fate::Gone)?;
        self.require(is_told, Check::Rollback, |world| format!("nobody noticed the rollback of {}", world.name(host)));
        self.referee.verdict()
    }

    /// No attempt so far was frozen or lost.
    pub fn check_undisturbed(&mut self) -> Result<(), Violation> {
        if let Some(run) = self.runs.iter().position(|run| run.was_frozen || run.has_vanished) {
            self.fail(Check::Undisturbed, format!("{} was disturbed", self.label(run)));
        }
        self.referee.verdict()
    }

    fn is_sound(&self, id: HostId) -> bool {
        let host = &self.hosts[id];
        let Some(daemon) = host.daemon.as_ref().filter(|it| !it.is_stopping && it.paused_until <= self.now) else {
            return false;
        };
        let is_open = daemon.peer.gossip().state().load(host.id).is_some_and(|load| load.closed.is_none());
        let is_closing = self.peers().any(|(_, peer)| peer.gossip().state().settings.window(host.id).is_some());
        is_open
            && !is_closing
            && host.is_member()
            && host.supervisor.is_heard()
            && !host.is_disk_full
            && !host.is_faulty
    }

    fn submit_canary(&mut self, origin: HostId, runner: HostId) -> Option<usize> {
        let on = vec![self.hosts[runner].profile.name.clone()];
        let needs = Needs { cpus: Some(1), mem_mib: Some(1), on, ..Needs::default() };
        let mut work = Work::new(format!("canary{}", self.jobs.len()), needs.clone(), MS);
        (work.request.class, work.request.lease) = (
            Arc::new(Class { priority: 1000, is_raised: true, needs, ..Class::default() }),
            Some(Duration::from_secs(10)),
        );
        // No cap applies to this user.
        work.user = "root".into();
        self.submit(origin, work)
    }

    fn has_run(&self, job: usize) -> bool {
        self.jobs[job].is_acknowledged() && !self.jobs[job].runs.is_empty()
    }
}
