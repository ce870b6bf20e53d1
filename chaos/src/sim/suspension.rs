//! Suspending a run and resuming it, with a checkpoint tool that takes its time and can fail.

use peerq_model::{Cause, ClaimId};
use peerq_placement::Input;

use super::{
    Rare,
    clients::Checkpoint,
    run::Suspension,
    world::{HostId, MS, SECOND, World, tell},
};

impl World {
    pub fn suspend(&mut self, host: HostId, claim: ClaimId, lends: bool) {
        let is_running = |&run: &usize| self.runs[run].clock_start.is_some() && self.runs[run].stopped_for.is_none();
        let Some(place) = self.commanded(host, claim).filter(is_running) else { return };
        self.check_suspension(place);
        match self.runs[place].suspension {
            None => {
                let until = self.now + self.dice.span(MS..2 * SECOND);
                self.runs[place].suspension = Some(Suspension::Checkpointing { until, lends });
                self.tend_run(place);
            }
            Some(_) => self.report_suspension(place),
        }
    }

    pub fn resume(&mut self, host: HostId, claim: ClaimId) {
        let Some(place) = self.commanded(host, claim) else { return };
        let until = self.now + self.dice.span(MS..SECOND);
        match self.runs[place].suspension {
            Some(Suspension::Suspended { since, lends_gpus, .. }) => {
                self.runs[place].suspension = Some(Suspension::Restoring { since, until });
                self.check_allocation(place);
                if lends_gpus && self.jobs[self.runs[place].job].work.checkpoint == Checkpoint::Spoils {
                    self.note(Rare::FailedRestore);
                    return self.end_run(place, Cause::Policy("it could not be restored".into()).into());
                }
                self.tend_run(place);
            }
            Some(Suspension::Restoring { .. }) => {}
            None | Some(Suspension::Checkpointing { .. }) => {
                self.runs[place].suspension = None;
                self.report_suspension(place);
            }
        }
    }

    pub fn park(&mut self, host: HostId, claim: ClaimId, is_parked: bool) {
        let Some(place) = self.commanded(host, claim).filter(|&run| self.runs[run].is_suspended()) else { return };
        self.runs[place].settle_clock(self.now);
        self.runs[place].is_parked = is_parked;
        self.tend_run(place);
    }

    /// The checkpoint or the restore is over.
    pub fn move_suspension(&mut self, place: usize) {
        let (now, run) = (self.now, &mut self.runs[place]);
        let host = run.host;
        match run.suspension {
            Some(Suspension::Checkpointing { lends, .. }) => {
                let is_tried = lends
                    && !run.allocation.gpus.is_empty()
                    && run.allocation.share_mib.is_none()
                    && self.hosts[host].hardware.machine.can_lend_gpus;
                let lends_gpus = is_tried && !run.is_frozen && self.jobs[run.job].work.checkpoint != Checkpoint::Fails;
                run.suspension = Some(Suspension::Suspended { since: now, lends_cores: lends, lends_gpus });
                run.hold_still(now);
                tell!(
                    self,
                    host,
                    "{} is suspended{}",
                    self.label(place),
                    if lends_gpus { ", off its GPUs" } else { "" }
                );
                self.note(Rare::Suspended);
                if is_tried && !lends_gpus {
                    self.note(Rare::FailedCheckpoint);
                }
            }
            Some(Suspension::Restoring { .. }) => {
                run.settle_clock(now);
                (run.suspension, run.is_parked) = (None, false);
                tell!(self, host, "{} is resumed", self.label(place));
                self.note(Rare::Resumed);
                self.execute_if_free(place);
            }
            None | Some(Suspension::Suspended { .. }) => return,
        }
        self.report_suspension(place);
    }

    pub fn report_suspension(&mut self, place: usize) {
        let run = &self.runs[place];
        let report = match run.suspension {
            _ if !self.hosts[run.host].supervisor.is_heard() => return,
            None => Input::Resumed(run.claim),
            Some(Suspension::Suspended { .. }) if run.occupying().gpus.is_empty() => Input::Suspended(run.claim, None),
            Some(Suspension::Suspended { .. }) => Input::Suspended(run.claim, Some("it cannot be moved".into())),
            Some(Suspension::Checkpointing { .. } | Suspension::Restoring { .. }) => return,
        };
        self.input(run.host, report);
    }
}
