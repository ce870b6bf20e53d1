//! The end of a run: every fault is mended, and then every job must end and every node agree.

use std::{collections::BTreeSet, sync::Arc};

use peerq_gossip::Removal;
use peerq_model::{Amendment, Submitted, Summary, Topic};
use peerq_placement::{
    Peer, Shared,
    policy::{Caps, Room, allows},
};

use super::{
    Check, Violation,
    action::Action,
    clients::Job,
    host::{Fate, Host},
    net::Weather,
    owners::Role,
    world::{HostId, MS, Micros, SECOND, World},
};

/// How long a healed cluster may go without a job starting or ending. It outlasts the longest job.
const PATIENCE: Micros = 160 * SECOND;

impl World {
    /// Does what an operator would: mends, restarts, sets slow clocks right, forgets the machines that are gone, and
    /// undrains the rest.
    pub fn heal(&mut self) -> Result<(), Violation> {
        self.net.weather = Weather::CALM;
        self.drop_faults();
        self.act(Action::Mend);
        for host in 0..self.hosts.len() {
            self.act(Action::FillDisk(host, false));
            self.act(Action::BreakLaunches(host, false));
            self.act(Action::Outage(host, None));
            self.act(Action::HangSupervisor(host, false));
            if self.hosts[host].clock.wall_offset_ms < 0 {
                self.act(Action::JumpWall(host, -self.hosts[host].clock.wall_offset_ms));
            }
            if matches!(self.hosts[host].fate, Fate::Revoked | Fate::RolledBack) {
                self.act(Action::Destroy(host));
            }
            if self.hosts[host].daemon.as_ref().is_some_and(|daemon| daemon.is_stopping) {
                self.act(Action::Crash(host));
            }
            self.act(Action::Start(host));
            self.act(Action::Supervise(host));
        }
        let is_awake = |world: &Self, host: HostId| match &world.hosts[host].daemon {
            Some(daemon) => daemon.paused_until < world.now && daemon.peer.disk_failure().is_none(),
            None => world.hosts[host].fate != Fate::Joining,
        };
        self.pass_until(PATIENCE, |world| (0..world.hosts.len()).all(|host| is_awake(world, host)))?;
        let Some(by) = self.members().next() else { return Ok(()) };
        self.readmit_strangers(by)?;
        for host in 0..self.hosts.len() {
            let removal = self.peer(by).and_then(|peer| peer.gossip().members().removal(self.hosts[host].id));
            if self.hosts[host].fate == Fate::Gone && removal < Some(Removal::Left) {
                self.act(Action::Remove { by, host, removal: Removal::Forgotten });
            }
        }
        self.pass(SECOND)?;
        // A drain may still be on its way to the node.
        self.pass_until(10 * SECOND, |world| world.disagreement().is_none())?;
        for host in self.members().collect::<Vec<_>>() {
            let shared = self.peer(host).map(|peer| peer.gossip().state());
            let id = self.hosts[host].id;
            if shared.and_then(|shared| shared.load(id)).is_none_or(|load| load.closed.is_some()) {
                self.act(Action::Drain { by: host, host, is_drained: false });
            }
        }
        self.pass(10 * MS)
    }

    /// Waits as long as work goes on, and then for agreement.
    pub fn settle(&mut self) -> Result<(), Violation> {
        let progress = |world: &Self| (world.runs.len(), world.jobs.iter().filter(|job| job.ending.is_some()).count());
        let (mut last, mut since, started) = (progress(self), self.now, self.now);
        while let Some(trouble) = self.unsettled() {
            if self.now > since + PATIENCE || self.now > started + 10 * PATIENCE {
                self.fail(Check::Settles, trouble);
            }
            self.lift_holds();
            self.cancel_the_impossible();
            self.pass(250 * MS)?;
            if progress(self) != last {
                (last, since) = (progress(self), self.now);
            }
        }
        self.check_endings_of_dependents();
        self.referee.verdict()
    }

    /// An hour without a submit closes every ledger. Each must then retire, and leave every keeper's store.
    pub fn check_retirement(&mut self) -> Result<(), Violation> {
        let kept = |world: &Self| {
            world.peers().find_map(|(host, peer)| {
                let open = peer.gossip().state().open_ledgers().map(|fact| fact.id);
                Some((host, peer.ledgers().kept().map(|(id, _)| id).chain(open).next()?))
            })
        };
        // An unconfirmed job that a closed ledger turns away opens another, and may wait there for an operator.
        for _ in 0..3 {
            self.lift_holds();
            self.cancel_the_impossible();
            let later = self.latest_wall_ms + 7_200_000;
            for host in self.members().collect::<Vec<_>>() {
                self.act(Action::JumpWall(host, later - self.hosts[host].clock.wall_offset_ms));
            }
            if self.pass_until(30 * SECOND, |world| kept(world).is_none())? {
                break;
            }
        }
        if let Some((host, ledger)) = kept(self) {
            self.fail(Check::Settles, format!("{ledger:?} is still on {}", self.name(host)));
        }
        self.referee.verdict()
    }

    pub fn peers(&self) -> impl Iterator<Item = (HostId, &Peer)> {
        self.members().filter_map(|host| Some((host, self.peer(host)?)))
    }

    /// A node whose contact was destroyed before it told anyone is known to nobody, and has to be let in again.
    fn readmit_strangers(&mut self, by: HostId) -> Result<(), Violation> {
        let strangers = |world: &Self| -> Vec<HostId> {
            world.members().filter(|&host| !world.knows(by, host) || !world.knows(host, by)).collect()
        };
        self.pass_until(10 * SECOND, |world| strangers(world).is_empty())?;
        if self.hosts.iter().any(|host| host.fate == Fate::Gone) {
            for host in strangers(self) {
                self.apply_to_join(host, by);
                self.apply_to_join(by, host);
            }
        }
        Ok(())
    }

    /// Releases what is held, resumes what is suspended, and calls off maintenance.
    fn lift_holds(&mut self) {
        let Some((by, peer)) = self.peers().next() else { return };
        let Shared { queue, settings, .. } = peer.gossip().state();
        let mut changes = Vec::new();
        for summary in queue.unfinished() {
            let Some(job) = self.job_of(&summary.info.request) else { continue };
            let is_released =
                queue.amendment(summary.key, Topic::Hold).is_some_and(|it| it.val == Amendment::Hold(None));
            let has_held_tasks = summary.groups.as_ref().is_some_and(|groups| !groups.holds.is_empty());
            changes.extend(
                ((summary.held.is_some() && !is_released) || has_held_tasks).then_some((job, Amendment::Hold(None))),
            );
            changes.extend(queue.is_suspend_requested(summary.key).then_some((job, Amendment::Suspend(false))));
        }
        let closing: Vec<HostId> = self.members().filter(|&it| settings.window(self.hosts[it].id).is_some()).collect();
        changes.into_iter().for_each(|(job, amendment)| self.amend((by, Role::Admin), job, amendment));
        closing.into_iter().for_each(|host| self.set_window(by, host, None));
    }

    /// A job would wait for ever if its nodes have left or lack what it needs, a later rule shuts it out, or its
    /// dependency left no trace.
    fn cancel_the_impossible(&mut self) {
        let Some((by, peer)) = self.peers().next() else { return };
        let Shared { queue, settings, .. } = peer.gossip().state();
        let is_impossible = |summary: &&Arc<Summary>| {
            let class = summary.class();
            // A new job that every node declines must fail by itself.
            let retried = queue.amendment(summary.key, Topic::Retry).and(self.job_of(&summary.info.request));
            let fits = |&host: &HostId| {
                let Host { profile, hardware, .. } = &self.hosts[host];
                Room::empty(&profile.name, &hardware.machine).fit(&class.needs).is_ok()
                    && allows(settings, class, (&profile.name, &hardware.machine))
                    && !retried.is_some_and(|job| self.lacks_something(host, job))
            };
            let is_gone = |key| self.jobs.iter().any(|job| job.key == Some(key) && !self.must_survive(job));
            let mut dependencies = summary.info.request.after.iter().filter_map(|it| it.job);
            self.members().filter(fits).count() < class.nodes as usize
                || Caps::unused(settings).check(class).is_err()
                || dependencies.any(|key| queue.get(key).is_none() && is_gone(key))
        };
        let impossible = queue.unfinished().filter(|job| !queue.is_cancel_requested(job.key)).filter(is_impossible);
        let jobs: Vec<usize> = impossible.filter_map(|summary| self.job_of(&summary.info.request)).collect();
        self.cancel((by, Role::Admin), &jobs);
    }

    /// With every disk that had it destroyed, there is nothing to rebuild it from.
    fn must_survive(&self, job: &Job) -> bool {
        job.is_acknowledged()
            && (job.holders.is_empty() || job.holders.iter().any(|&host| self.hosts[host].is_member()))
    }

    fn unsettled(&self) -> Option<String> {
        let (first, first_peer) = self.peers().next()?;
        for job in &self.jobs {
            let name = &job.work.name;
            if job.told.is_none() && self.hosts[job.origin].is_member() {
                return Some(format!("the client of {name} has no answer"));
            }
            let Some(Submitted::Accepted { key, .. }) = job.told else { continue };
            let is_pruned = job.ending.is_some() && first_peer.gossip().state().queue.is_pruned(key.ledger);
            if self.must_survive(job) && first_peer.gossip().state().queue.get(key).is_none() && !is_pruned {
                return Some(format!("{name} was acknowledged, and {} does not have it", self.name(first)));
            }
        }
        for (host, peer) in self.peers() {
            let (name, gossip) = (self.name(host), peer.gossip());
            let trouble = if let Some(job) = gossip.state().queue.unfinished().next() {
                let (ledger, job_name) =
                    (gossip.state().ledger(job.key.ledger), String::from_utf8_lossy(&job.info.request.workdir));
                format!("shows the job in {job_name} as {} in {ledger:?}, with {:?}", job.state(), job.live)
            } else if gossip.state().settings.window(self.hosts[host].id).is_some() {
                "is still to close for maintenance".into()
            } else if let Some(attempt) = peer.runner().attempts().next() {
                format!("still has {attempt:?}")
            } else if !self.hosts[host].supervisor.held.is_empty() {
                "has left a result with its supervisor".into()
            } else {
                continue;
            };
            return Some(format!("{name} {trouble}"));
        }
        self.disagreement()
    }

    pub fn disagreement(&self) -> Option<String> {
        let (first, first_peer) = self.peers().next()?;
        let mut numbers = BTreeSet::new();
        for (host, peer) in self.peers() {
            let (name, gossip) = (self.name(host), peer.gossip());
            let trouble = if let Some(other) = self.members().find(|&other| !gossip.is_up(self.hosts[other].id)) {
                format!("takes {} for down", self.name(other))
            } else if !numbers.insert(gossip.me().number) {
                "shares its number with another".into()
            } else if gossip.digest() != first_peer.gossip().digest()
                || gossip.members() != first_peer.gossip().members()
                || !gossip.state().queue.all().eq(first_peer.gossip().state().queue.all())
            {
                format!("disagrees with {}", self.name(first))
            } else {
                continue;
            };
            return Some(format!("{name} {trouble}"));
        }
        None
    }
}
