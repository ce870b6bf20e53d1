//! The sixth promise. With no submit or command to wake it, the cluster repairs itself and starts what fits, and its
//! status names whatever is still wrong.
//!
//! It may be checked while hosts are off, disks are full and links are cut or flap, if the hosts that work can reach each other through
//! at most one other.

use std::collections::BTreeMap;

use peerq_gossip::WallTime;
use peerq_model::{Class, LedgerId, OnLost, Summary, Tenant};
use peerq_placement::{
    EXPIRY_MARGIN, Peer,
    health::Degradation,
    policy::{Caps, Room, allows},
};

use super::{
    Check, Rare, Violation,
    world::{HostId, MS, Micros, SECOND, World},
};

/// The time that the promise states.
const LIMIT: Micros = 30 * SECOND;

/// Each thing that should not last, with how long it may. Its words stay the same while it does.
type Lapses = Vec<(String, Micros)>;

impl World {
    /// Waits until nothing is amiss.
    pub fn check_progress(&mut self) -> Result<(), Violation> {
        if !self.is_calm() {
            self.note(Rare::ProgressAmidFaults);
        }
        let mut due: BTreeMap<String, Micros> = BTreeMap::new();
        loop {
            self.pass(500 * MS)?;
            let with_time = |(lapse, limit)| {
                let when = due.get(&lapse).copied().unwrap_or(self.now + limit);
                (lapse, when)
            };
            due = self.lapses().into_iter().map(with_time).collect();
            match due.iter().min_by_key(|(_, when)| **when) {
                None => return Ok(()),
                Some((lapse, when)) if *when <= self.now => self.fail(Check::Progress, lapse.clone()),
                Some(_) => {}
            }
        }
    }

    fn lapses(&self) -> Lapses {
        let Some((_, viewer)) = self.working().next() else { return Vec::new() };
        let repairs =
            if self.is_calm() { [self.short_ledgers(viewer), self.pinned_runs()].concat() } else { Vec::new() };
        let timely = [repairs, self.unstarted_jobs(viewer), self.wrong_statuses()].concat();
        timely.into_iter().map(|lapse| (lapse, LIMIT)).chain(self.unretried_jobs(viewer)).collect()
    }

    fn is_calm(&self) -> bool {
        self.net.links.are_sound() && self.working().count() == self.members().count()
    }

    fn working(&self) -> impl Iterator<Item = (HostId, &Peer)> {
        self.peers().filter(|(_, peer)| peer.disk_failure().is_none())
    }

    fn full_voters(&self) -> usize {
        let (all, full_time) =
            (self.members().count(), self.members().filter(|&it| !self.hosts[it].shape.part_time).count());
        let possible = if full_time == 0 { all } else { all.min(2 * full_time - 1) };
        (possible.min(5) - 1) | 1
    }

    fn working_voters(&self, ledger: LedgerId) -> usize {
        let voters = self.voters_of(ledger);
        self.working().filter(|(host, _)| voters.contains(self.name(*host))).count()
    }

    fn has_quorum(&self, job: &Summary) -> bool {
        self.working_voters(job.key.ledger) > self.voters_of(job.key.ledger).len() / 2
    }

    fn short_ledgers(&self, viewer: &Peer) -> Vec<String> {
        let (ledgers, full) = (viewer.gossip().state().open_ledgers().map(|ledger| ledger.id), self.full_voters());
        let short = ledgers.filter(|&id| [self.working_voters(id), self.voters_of(id).len()] != [full; 2]);
        short.map(|id| format!("{id:?} does not have its {full} voters")).collect()
    }

    fn pinned_runs(&self) -> Vec<String> {
        let attempts = self.peers().flat_map(|(host, peer)| peer.runner().running().map(move |it| (host, it)));
        let leased = attempts.filter(|(_, attempt)| attempt.info.freezes() && self.full_voters() > 1);
        let runs = leased.filter_map(|(host, attempt)| self.hosts[host].supervisor.held.get(&attempt.claim));
        let pinned = runs.filter(|&&run| self.runs[run].deadline.is_none());
        pinned.map(|&run| format!("{} stays pinned", self.label(run))).collect()
    }

    /// It judges by what really runs, and not by a plan. A host that some blocked job could book counts for no other.
    fn unstarted_jobs(&self, viewer: &Peer) -> Vec<String> {
        let shared = viewer.gossip().state();
        let caps = Caps::of(shared, self.true_wall(0));
        let firsts = shared.queue.claimable().filter_map(|(_, line)| {
            line.first().and_then(|&(_, key, index)| shared.queue.in_each_class(key).get(index))
        });
        let jobs: Vec<&Summary> = firsts.map(|job| &**job).filter(|job| caps.check(job.class()).is_ok()).collect();
        let mut rooms: Vec<(HostId, Room)> =
            self.peers().filter_map(|(host, peer)| Some((host, self.room(host, peer)?))).collect();
        let fits = |job: &Summary, host: HostId, room: &Room| {
            room.fit(&job.class().needs).is_ok()
                && allows(
                    &shared.settings,
                    job.class(),
                    (&self.hosts[host].profile.name, &self.hosts[host].hardware.machine),
                )
        };
        let can_start = |job: &Summary, rooms: &[(HostId, Room)]| {
            let hosts = rooms.iter().filter(|(host, room)| fits(job, *host, room)).count();
            job.declined_by.is_empty() && hosts >= job.class().nodes as usize
        };
        let (fitting, blocked): (Vec<&Summary>, Vec<&Summary>) =
            jobs.into_iter().partition(|job| can_start(job, &rooms));
        rooms.retain(|&(host, _)| {
            let empty = Room::empty(&self.hosts[host].profile.name, &self.hosts[host].hardware.machine);
            !blocked.iter().any(|job| fits(job, host, &empty))
        });
        let overdue = fitting.into_iter().filter(|job| can_start(job, &rooms) && self.has_quorum(job));
        overdue.map(|job| format!("{} fits, and stays at version {}", job.info.request.name, job.version)).collect()
    }

    /// `None` for a host that takes no jobs, or whose room is not a plain sum.
    fn room(&self, id: HostId, peer: &Peer) -> Option<Room<'_>> {
        let (host, shared) = (&self.hosts[id], peer.gossip().state());
        let runs = || host.supervisor.held.values().map(|&run| &self.runs[run]).filter(|run| run.holds_resources());
        let is_open = shared.load(host.id)?.closed.is_none() && shared.settings.window(host.id).is_none();
        let tenants: Vec<Tenant> =
            runs().map(|run| Tenant::reserving(&run.allocation, &Class::default(), WallTime(0))).collect();
        (is_open && !self.is_staging(id) && runs().all(|run| run.suspension.is_none()))
            .then(|| Room::among(&host.profile.name, &host.hardware.machine, tenants.iter()))
    }

    /// Only time with a steward counts towards a lease, so links that flap stretch it.
    fn unretried_jobs(&self, viewer: &Peer) -> Lapses {
        let running = viewer.gossip().state().queue.running();
        let retried =
            running.filter(|job| job.info.may_rerun() && job.info.on_lost != OnLost::Wait && self.has_quorum(job));
        let is_off = |node| self.by_id.get(node).is_some_and(|&host| self.hosts[host].lost_power.is_some());
        let stuck = retried.filter(|job| job.live.iter().any(|it| !it.pinned && !it.overtaken && is_off(&it.runner)));
        let lapse = |job: &Summary| {
            let limit = LIMIT + 2 * (job.info.lease + EXPIRY_MARGIN).as_micros() as Micros;
            (format!("{} is not retried, though its runner is off", job.info.request.name), limit)
        };
        stuck.map(|job| lapse(job)).collect()
    }

    fn wrong_statuses(&self) -> Vec<String> {
        let (mut wrong, is_calm) = (Vec::new(), self.is_calm());
        for (host, peer) in self.working() {
            let (name, gossip, shown) = (self.name(host), peer.gossip(), peer.degradations());
            for other in self.members() {
                let (id, is_up) = (self.hosts[other].id, self.peer(other).is_some());
                let is_cut =
                    is_up && self.net.links.cuts.contains(&(host, other)) && gossip.watched().any(|it| it == id);
                if gossip.is_up(id) != is_up {
                    wrong.push(format!("{name} is wrong about whether {} is up", self.name(other)));
                } else if is_up && gossip.cannot_write(id) == self.working().any(|(it, _)| it == other) {
                    wrong.push(format!("{name} is wrong about the disk of {}", self.name(other)));
                } else if is_cut
                    && !shown.iter().any(|it| matches!(it, Degradation::Relayed { node, .. } if *node == id))
                {
                    wrong.push(format!("{name} does not name its dropped link to {}", self.name(other)));
                }
            }
            let is_explained = shown.iter().any(|it| matches!(it, Degradation::Ledgers { .. }));
            let mut jobs = gossip.state().queue.unfinished();
            if is_calm {
                wrong.extend(shown.iter().map(|degradation| format!("{name} shows {degradation:?}")));
            } else if !is_explained && jobs.any(|job| self.working_voters(job.key.ledger) < self.full_voters()) {
                wrong.push(format!("{name} does not say that a ledger lacks voters"));
            }
        }
        wrong
    }
}
