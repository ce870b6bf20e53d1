//! What people and accidents do to a cluster.

use peerq_gossip::{MemberFact, Removal};
use peerq_model::{ClaimId, Setting};
use peerq_placement::{ArchiveEvent, Fitness, Input};

use super::{
    Rare,
    host::Fate,
    links::{Flap, Throttle},
    world::{HostId, MS, Micros, SECOND, World, tell},
};

/// How long a stopping daemon waits to hand over its votes.
const STOP_PATIENCE: Micros = 30 * SECOND;

#[derive(Clone, Debug)]
pub enum Action {
    Start(HostId),
    Supervise(HostId),
    Crash(HostId),
    PowerCut(HostId),
    KillSupervisor(HostId),
    HangSupervisor(HostId, bool),
    Pause(HostId, Micros),
    /// The daemon hands over its votes and exits. It starts again after `down_for`, if that is given.
    Stop {
        host: HostId,
        down_for: Option<Micros>,
    },
    Leave(HostId),
    AwaitStop {
        host: HostId,
        until: Micros,
        leaves: bool,
        down_for: Option<Micros>,
    },
    /// The machine and its disk are gone for good.
    Destroy(HostId),
    /// It asks again and again, of any member that it can reach, until one lets it in.
    Join {
        joiner: HostId,
        contact: HostId,
    },
    Remove {
        by: HostId,
        host: HostId,
        removal: Removal,
    },
    BackUp(HostId),
    RollBack(HostId),
    FillDisk(HostId, bool),
    DamageRecord(HostId),
    Staged {
        host: HostId,
        claim: ClaimId,
        job: usize,
    },
    BreakLaunches(HostId, bool),
    /// What its health check says, until its daemon restarts.
    FailHealthCheck(HostId, bool),
    FailEpilog(HostId),
    Outage(HostId, Option<Micros>),
    Drain {
        by: HostId,
        host: HostId,
        is_drained: bool,
    },
    JumpWall(HostId, i64),
    /// Blocks what the first hosts send to the second, and the replies too if `both_ways`.
    Cut {
        from: Vec<HostId>,
        to: Vec<HostId>,
        both_ways: bool,
    },
    Flap(Flap),
    /// To so many bytes a second, each way.
    Throttle(HostId, u64),
    Mend,
    RepeatSubmit(usize),
    Nothing,
}

impl World {
    pub fn act(&mut self, action: Action) {
        match action {
            Action::Start(host) => self.start_daemon(host),
            Action::Supervise(host) => self.offer_supervisor(host),
            Action::Crash(host) => {
                self.end_daemon(host);
                self.close_connections(host);
            }
            Action::PowerCut(host) => self.power_off(host),
            Action::KillSupervisor(host) => self.kill_supervisor(host),
            Action::HangSupervisor(host, true) => self.begin_stall(host),
            Action::HangSupervisor(host, false) => self.end_stall(host),
            Action::Pause(host, span) => {
                if self.hosts[host].supervisor.is_dead {
                    self.kill_everything(host);
                }
                self.hosts[host]
                    .daemon
                    .iter_mut()
                    .for_each(|it| it.paused_until = it.paused_until.max(self.now + span));
            }
            Action::Stop { host, down_for } => self.begin_stop(host, false, down_for),
            Action::Leave(host) => self.begin_stop(host, true, Some(SECOND)),
            Action::AwaitStop { host, until, leaves, down_for } => self.await_stop(host, until, leaves, down_for),
            Action::Destroy(host) => {
                tell!(self, host, "is gone for good");
                self.power_off(host);
                self.hosts[host].fate = Fate::Gone;
            }
            Action::Join { joiner, contact } => self.join(joiner, contact),
            Action::Remove { by, host, removal } => self.remove(by, host, removal),
            Action::BackUp(host) => {
                let host = &mut self.hosts[host];
                host.backup = Some((host.disk.clone(), host.archive.clone()));
            }
            Action::RollBack(host) => {
                let Some(backup) = self.hosts[host].backup.take() else { return };
                tell!(self, host, "is restored from an old copy of its disk");
                self.power_off(host);
                let restored = &mut self.hosts[host];
                ((restored.disk, restored.archive), restored.fate) = (backup, Fate::RolledBack);
                self.start_daemon(host);
            }
            Action::FillDisk(host, is_full) => {
                if std::mem::replace(&mut self.hosts[host].is_disk_full, is_full) != is_full {
                    tell!(self, host, "has {} on its disk", if is_full { "no room" } else { "room again" });
                }
            }
            Action::DamageRecord(host) => self.damage_record(host),
            Action::Staged { host, claim, job } => self.end_staging(host, claim, job),
            Action::BreakLaunches(host, is_faulty) => self.hosts[host].is_faulty = is_faulty,
            Action::FailHealthCheck(host, fails) => {
                self.input(
                    host,
                    Input::Fitness(if fails { Fitness::Failing("it is sick".into()) } else { Fitness::Passing }),
                );
            }
            Action::FailEpilog(host) => self.input(host, Input::EpilogFailed("the epilog failed".into())),
            Action::Outage(host, outage) => self.hosts[host].outage = outage,
            Action::Drain { by, host, is_drained } => {
                tell!(self, by, "is asked to {}drain {}", if is_drained { "" } else { "un" }, self.name(host));
                self.audit(by, "drain");
                let reason = is_drained.then(|| "repairs".into());
                self.input(by, Input::Set(Setting::Drain { node: self.hosts[host].id, gpu: None, reason }));
            }
            Action::JumpWall(host, by_ms) => {
                tell!(self, host, "has its wall clock moved by {} s", by_ms / 1000);
                self.hosts[host].clock.wall_offset_ms += by_ms;
                self.referee.rules.doubt();
                self.latest_wall_ms = self.latest_wall_ms.max(self.hosts[host].clock.wall_offset_ms);
            }
            Action::Cut { from, to, both_ways } => {
                for (a, b) in from.iter().flat_map(|&a| to.iter().map(move |&b| (a, b))) {
                    self.net.links.cuts.extend([(a, b)].into_iter().chain(both_ways.then_some((b, a))));
                }
            }
            Action::Flap(flap) => self.net.links.flaps.push(flap),
            Action::Throttle(host, bytes_per_second) => {
                self.net.links.throttles.insert(host, Throttle { bytes_per_second, busy_until: [0; 2] });
            }
            Action::Mend => {
                if !std::mem::take(&mut self.net.links).are_sound() {
                    tell!(self, None, "the network is whole");
                }
            }
            Action::RepeatSubmit(job) => self.repeat_submit(job),
            Action::Nothing => {}
        }
    }

    fn power_off(&mut self, host: HostId) {
        self.kill_everything(host);
        self.end_daemon(host);
        (self.hosts[host].clock.powered_on, self.hosts[host].lost_power) = (self.now, Some(self.now));
    }

    fn begin_stop(&mut self, host: HostId, leaves: bool, down_for: Option<Micros>) {
        let Some(daemon) = self.hosts[host].daemon.as_mut().filter(|daemon| !daemon.is_stopping) else { return };
        daemon.is_stopping = true;
        tell!(self, host, "is asked to {}", if leaves { "leave" } else { "stop" });
        self.audit(host, "down");
        self.input(host, Input::Archive(ArchiveEvent::Leaving(leaves)));
        self.input(host, Input::Stop);
        self.after(100 * MS, Action::AwaitStop { host, until: self.now + STOP_PATIENCE, leaves, down_for });
    }

    fn await_stop(&mut self, host: HostId, until: Micros, leaves: bool, down_for: Option<Micros>) {
        let Some(daemon) = self.hosts[host].daemon.as_mut().filter(|daemon| daemon.is_stopping) else { return };
        let peer = &daemon.peer;
        let is_ready =
            if leaves { peer.is_ready_to_leave() && peer.is_archive_handed_over() } else { peer.is_ready_to_stop() };
        if !is_ready && self.now < until {
            return self.after(100 * MS, Action::AwaitStop { host, until, leaves, down_for });
        }
        if is_ready && leaves && self.members().count() > 1 {
            self.note(Rare::Left);
            self.check_handed_over(host, until - STOP_PATIENCE);
            self.input(host, Input::Membership(MemberFact::Removal(self.hosts[host].id, Removal::Left)));
            (self.hosts[host].fate, self.hosts[host].has_left) = (Fate::Revoked, true);
            return self.after(200 * MS, Action::Destroy(host));
        }
        tell!(self, host, "exits");
        self.end_daemon(host);
        self.close_connections(host);
        down_for.into_iter().for_each(|span| self.after(span, Action::Start(host)));
    }

    fn join(&mut self, joiner: HostId, contact: HostId) {
        if self.hosts[joiner].fate != Fate::Joining {
            return;
        }
        if self.hosts[contact].is_member() {
            // It is plugged in beside its contact, and so is on the same side of any cut.
            let beside = |host| if host == contact { joiner } else { host };
            let cuts: Vec<_> = self.net.links.cuts.iter().map(|&(from, to)| (beside(from), beside(to))).collect();
            self.net.links.cuts.extend(cuts);
            self.apply_to_join(joiner, contact);
        }
        let members: Vec<HostId> = self.members().collect();
        let contact = if members.is_empty() { contact } else { self.dice.pick(&members) };
        self.after(2 * SECOND, Action::Join { joiner, contact });
    }

    fn remove(&mut self, by: HostId, host: HostId, removal: Removal) {
        let forgets = removal == Removal::Forgotten;
        // The promises rest on the operator's word, so this one never forgets a machine that still exists.
        if self.peer(by).is_none() || !self.hosts[by].is_member() || (forgets && self.hosts[host].fate != Fate::Gone) {
            return;
        }
        tell!(self, by, "is asked to {} {}", if forgets { "forget" } else { "revoke" }, self.name(host));
        self.note(if forgets { Rare::Forgotten } else { Rare::Revoked });
        if self.hosts[host].is_member() {
            self.hosts[host].fate = Fate::Revoked;
        }
        self.input(by, Input::Membership(MemberFact::Removal(self.hosts[host].id, removal)));
    }
}
