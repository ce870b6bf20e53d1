//! Fetching a job's files between its grant and its launch, which takes a while and can fail.

use peerq_model::{Cause, ClaimId};
use peerq_placement::{Input, Launch};

use super::{
    Check, Rare,
    action::Action,
    world::{HostId, World, tell},
};

/// A script and an environment are taken to be at hand.
pub fn is_staged(launch: &Launch) -> bool {
    launch.payload.bundle.is_none()
}

impl World {
    pub fn stage(&mut self, host: HostId, launch: &Launch) {
        let Some(job) = self.job_of(&launch.info.request) else { return };
        tell!(self, host, "fetches the files of {}", self.jobs[job].work.name);
        self.hosts[host].daemon.iter_mut().for_each(|daemon| _ = daemon.stagings.insert(launch.claim, false));
        self.after(self.jobs[job].work.sends.unwrap_or(0), Action::Staged { host, claim: launch.claim, job });
    }

    pub fn end_staging(&mut self, host: HostId, claim: ClaimId, job: usize) {
        let has_failed = self.hosts[host].is_disk_full || self.hosts[host].is_faulty;
        let Some(is_done) = self.hosts[host].daemon.as_mut().and_then(|it| it.stagings.get_mut(&claim)) else { return };
        *is_done = !has_failed;
        self.note(if has_failed { Rare::FailedStaging } else { Rare::Staged });
        if has_failed {
            self.jobs[job].declined_at.entry(host).or_insert(self.now);
        }
        let result = if has_failed { Err(Cause::NodeFault("its files cannot be stored".into())) } else { Ok(()) };
        self.input(host, Input::Staged(claim, result));
    }

    /// Whether an attempt holds room on the host, and has no process yet for want of its files.
    pub fn is_staging(&self, host: HostId) -> bool {
        let Some(daemon) = &self.hosts[host].daemon else { return false };
        daemon.peer.runner().running().any(|attempt| daemon.stagings.get(&attempt.claim) == Some(&false))
    }

    pub fn check_payload(&mut self, host: HostId, job: usize, launch: &Launch) {
        // A supervisor may read a launch after the daemon that sent it has gone.
        let staging = self.hosts[host].daemon.as_ref().and_then(|daemon| daemon.stagings.get(&launch.claim));
        let is_right = *launch.payload == self.jobs[job].work.payload() && staging != Some(&false);
        self.require(is_right, Check::OwnPayload, |world| {
            format!("{} was launched on {} without its own payload", world.jobs[job].work.name, world.name(host))
        });
    }
}
