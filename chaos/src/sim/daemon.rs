//! The daemon: it feeds a real `Peer` its inputs, and carries out its effects once its sync has returned.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    rc::Rc,
};

use peerq_gossip::{Member, MemberFact, NodeId, journal::Writes};
use peerq_model::{ClaimId, JobKey};
use peerq_placement::{ArchiveEvent, Effect, Input, Peer};
use rand::Rng;

use super::{
    Check, Rare,
    action::Action,
    host::Fate,
    staging,
    world::{Event, HostId, Micros, SECOND, World, tell},
};

/// Commits in a row, with no input between them, that may leave something due at once.
const MAX_IDLE_COMMITS: u32 = 4;

pub struct Daemon {
    pub peer: Peer,
    pub paused_until: Micros,
    pub is_stopping: bool,
    /// The jobs that this process has shown as final.
    pub finals: BTreeSet<JobKey>,
    /// Whether the files of each attempt that it has had to fetch them for are there.
    pub stagings: BTreeMap<ClaimId, bool>,
    /// The nodes that refused its latest offer of records.
    pub refusers: Vec<NodeId>,
    inbox: Vec<Input>,
    /// A supervisor is ready, and the next step connects to it.
    finds_supervisor: bool,
    /// Hosts that asked to join, and those that are let in when the sync returns.
    applicants: Vec<HostId>,
    admitted: Vec<HostId>,
    syncing: Option<Sync>,
    wake_at: Micros,
    idle_commits: u32,
}

/// A transaction on its way to the disk. The daemon does nothing else meanwhile.
struct Sync {
    writes: Writes,
    effects: Vec<Effect>,
    done_at: Micros,
}

impl Daemon {
    /// Until then it serves no call.
    pub fn busy_until(&self) -> Option<Micros> {
        self.syncing.as_ref().map(|sync| sync.done_at).max(Some(self.paused_until))
    }

    pub fn has_read_its_inputs(&self) -> bool {
        self.inbox.is_empty()
    }
}

impl World {
    pub fn peer(&self, host: HostId) -> Option<&Peer> {
        self.hosts[host].daemon.as_ref().map(|daemon| &daemon.peer)
    }

    pub fn start_daemon(&mut self, id: HostId) {
        let host = &mut self.hosts[id];
        if host.daemon.is_some() || matches!(host.fate, Fate::Gone | Fate::Joining) {
            return;
        }
        host.lost_power = None;
        let introduction = if host.disk.is_empty() { host.introduction.clone() } else { Vec::new() };
        let (now, seed) = (host.clock.read(self.now), self.dice.0.random());
        let mut peer = match Peer::recover(now, seed, host.profile.clone(), introduction, &host.disk) {
            Ok(peer) => peer,
            Err(error) => {
                return self.fail(Check::Recovers, format!("{} cannot read its store: {error}", self.name(id)));
            }
        };
        peer.check_payloads_with(Rc::new(staging::is_staged));
        host.life += 1;
        let loaded = ArchiveEvent::Loaded(host.archive.coverage.clone());
        host.daemon = Some(Box::new(Daemon {
            peer,
            paused_until: 0,
            is_stopping: false,
            finals: BTreeSet::new(),
            stagings: BTreeMap::new(),
            refusers: Vec::new(),
            inbox: vec![Input::Hardware(host.hardware.clone()), Input::Archive(loaded)],
            finds_supervisor: false,
            applicants: Vec::new(),
            admitted: Vec::new(),
            syncing: None,
            wake_at: Micros::MAX,
            idle_commits: 0,
        }));
        tell!(self, id, "starts as {:?}", self.hosts[id].id);
        let stored = self.peer(id).into_iter().flat_map(|peer| peer.gossip().state().queue.all().map(|job| job.key));
        stored.collect::<Vec<_>>().into_iter().for_each(|job| self.check_summary(id, job));
        self.wake_at(id, self.now);
        let delay = self.dice.span(100..SECOND / 10);
        self.after(delay, Action::Supervise(id));
        self.repeat_submits(id);
    }

    /// A transaction that was under way is stored whole, or not at all. Its effects are lost either way.
    pub fn end_daemon(&mut self, host: HostId) {
        let Some(daemon) = self.hosts[host].daemon.take() else { return };
        if let Some(sync) = daemon.syncing {
            self.note(Rare::CrashInSync);
            if self.dice.chance(0.5) {
                self.store(host, sync.writes);
            }
        }
        self.lose_daemon(host);
    }

    pub fn input(&mut self, host: HostId, input: Input) {
        let Some(daemon) = &mut self.hosts[host].daemon else { return };
        daemon.inbox.push(input);
        self.wake_at(host, self.now);
    }

    pub fn offer_supervisor(&mut self, host: HostId) {
        let Some(daemon) = &mut self.hosts[host].daemon else { return };
        daemon.finds_supervisor = true;
        self.wake_at(host, self.now);
    }

    pub fn apply_to_join(&mut self, joiner: HostId, contact: HostId) {
        let Some(daemon) = &mut self.hosts[contact].daemon else { return };
        daemon.applicants.push(joiner);
        self.wake_at(contact, self.now);
    }

    pub fn wake(&mut self, host: HostId) {
        let now = self.now;
        let Some(daemon) = self.hosts[host].daemon.as_mut().filter(|daemon| daemon.wake_at == now) else { return };
        daemon.wake_at = Micros::MAX;
        if now < daemon.paused_until {
            return self.wake_at(host, now);
        }
        match daemon.syncing.take() {
            Some(sync) => {
                self.store(host, sync.writes);
                self.carry_out(host, sync.effects);
            }
            None => self.step(host),
        }
        let Some(daemon) = &self.hosts[host].daemon else { return };
        let is_idle = daemon.inbox.is_empty() && daemon.applicants.is_empty() && !daemon.finds_supervisor;
        let due = if is_idle { self.hosts[host].clock.when(daemon.peer.next_deadline()) } else { now };
        self.wake_at(host, due);
    }

    fn wake_at(&mut self, host: HostId, due: Micros) {
        let Some(daemon) = &mut self.hosts[host].daemon else { return };
        let due = daemon.syncing.as_ref().map_or(due, |sync| sync.done_at).max(daemon.paused_until).max(self.now);
        if due < daemon.wake_at {
            daemon.wake_at = due;
            self.at(due, Event::Wake(host));
        }
    }

    fn step(&mut self, id: HostId) {
        if self.hosts[id].daemon.as_mut().is_some_and(|daemon| mem::take(&mut daemon.finds_supervisor)) {
            self.supervise(id);
        }
        self.notice_stall(id);
        self.admit_applicants(id);
        let host = &mut self.hosts[id];
        let (now, is_full) = (host.clock.read(self.now), host.is_disk_full);
        let Some(daemon) = &mut host.daemon else { return };
        let had_input = !daemon.inbox.is_empty();
        daemon.inbox.drain(..).for_each(|input| daemon.peer.handle(now, input));
        let mut writes = None;
        let effects = daemon.peer.commit(now, |batch| {
            writes = Some(batch.writes.clone());
            if is_full { Err(peerq_model::Error::failed("no space left on device")) } else { Ok(()) }
        });
        let is_due = daemon.peer.next_deadline() <= now.time;
        daemon.idle_commits = if is_due && !had_input { daemon.idle_commits + 1 } else { 0 };
        if daemon.idle_commits > MAX_IDLE_COMMITS {
            return self.fail(Check::NoSpin, format!("{}'s next deadline stays in the past", self.name(id)));
        }
        self.note_takers(id);
        if let Some(writes) = writes.take_if(|_| is_full) {
            self.note(Rare::FailedSync);
            // A sync that reports an error may have reached the disk all the same.
            if self.dice.chance(0.1) {
                self.store(id, writes);
            }
        }
        let Some(writes) = writes else { return self.carry_out(id, effects) };
        let done_at = self.now + self.dice.span(100..self.net.weather.slowest_sync);
        if let Some(daemon) = &mut self.hosts[id].daemon {
            // A wake-up that was asked for during this step must not end the sync early.
            (daemon.syncing, daemon.wake_at) = (Some(Sync { writes, effects, done_at }), Micros::MAX);
        }
    }

    fn admit_applicants(&mut self, contact: HostId) {
        let now = self.hosts[contact].clock.read(self.now);
        while let Some(joiner) = self.hosts[contact].daemon.as_mut().and_then(|daemon| daemon.applicants.pop()) {
            let (id, profile) = (self.hosts[joiner].id, self.hosts[joiner].profile.clone());
            let Some(daemon) = &mut self.hosts[contact].daemon else { return };
            if daemon.peer.gossip().members().get(id).is_none() {
                let number = daemon.peer.gossip().members().unused_number();
                let member = Member::admitted(profile, number, now.wall);
                daemon.peer.handle(now, Input::Membership(MemberFact::Member(member)));
            }
            daemon.admitted.push(joiner);
        }
    }

    fn carry_out(&mut self, host: HostId, effects: Vec<Effect>) {
        self.perform_effects(host, effects);
        self.welcome_admitted(host);
    }

    pub fn perform_effects(&mut self, host: HostId, effects: Vec<Effect>) {
        for effect in effects {
            let Some(effect) = self.unless_stalled(host, effect) else { continue };
            match effect {
                Effect::Send(to, message) => self.send(host, to, &message),
                Effect::Broadcast(message) => self.broadcast(host, &message),
                Effect::Launch(launch) => self.launch(host, &launch),
                Effect::Stage(launch) => self.stage(host, &launch),
                Effect::Archive(task) => self.perform_archive_task(host, task),
                Effect::Extend(claim, deadline) => self.extend(host, claim, deadline),
                Effect::Unpin(claim, deadline, epoch) => self.unpin(host, claim, deadline, epoch),
                Effect::Freeze(claim) => self.freeze(host, claim),
                Effect::Stop(claim, _) => self.stop(host, claim),
                Effect::Signal { claim, .. } => self.signal(host, claim),
                Effect::Limit(claim, limit) => self.set_limit(host, claim, limit),
                Effect::Suspend { claim, lends } => self.suspend(host, claim, lends),
                Effect::Resume(claim) => self.resume(host, claim),
                Effect::Park(claim, is_parked) => self.park(host, claim, is_parked),
                Effect::Kill(claim) => self.kill(host, claim),
                Effect::Forget(claim) => self.forget_result(host, claim),
                Effect::Submitted(token, result) => self.hear_submitted(token, result),
                Effect::JobChanged(job) => self.check_summary(host, job),
                Effect::RolledBack(_) if self.is_garbled() => {}
                Effect::RolledBack(_) => return self.hear_rolled_back(host),
            }
        }
    }

    fn welcome_admitted(&mut self, contact: HostId) {
        let Some(daemon) = self.hosts[contact].daemon.as_mut().filter(|it| !it.admitted.is_empty()) else { return };
        let admitted = mem::take(&mut daemon.admitted);
        if daemon.peer.disk_failure().is_some() {
            return;
        }
        let introduction: Vec<Member> = daemon.peer.gossip().members().current().cloned().collect();
        for joiner in admitted {
            let id = self.hosts[joiner].id;
            let Some(own) = introduction.iter().find(|member| member.id() == id) else { continue };
            if self.hosts[joiner].fate != Fate::Joining {
                continue;
            }
            let number_of = |host| self.peer(host).map(|peer| peer.gossip().me().number);
            if self.members().any(|other| number_of(other) == Some(own.number)) {
                self.note(Rare::NumberClash);
            }
            tell!(self, contact, "lets {} in, as number {}", self.name(joiner), own.number);
            (self.hosts[joiner].fate, self.hosts[joiner].introduction) = (Fate::Member, introduction.clone());
            self.start_daemon(joiner);
        }
    }

    fn hear_rolled_back(&mut self, host: HostId) {
        if self.hosts[host].fate != Fate::RolledBack {
            return self
                .fail(Check::Rollback, format!("{} was told that its store is old, and it is not", self.name(host)));
        }
        tell!(self, host, "learns that its store was rolled back");
        self.note(Rare::RolledBack);
        self.act(Action::Destroy(host));
    }
}
