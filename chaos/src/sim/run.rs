//! One attempt's processes on one host, as they really are.

use std::time::Duration;

use peerq_gossip::NodeId;
use peerq_model::{Allocation, Cause, ClaimId, JobKey, Outcome, Warning};
use peerq_placement::Launch;

use super::world::{HostId, Micros, SECOND};

pub struct Run {
    pub host: HostId,
    pub claim: ClaimId,
    pub job: usize,
    pub key: JobKey,
    pub task: Option<u32>,
    pub attempt: u32,
    pub allocation: Allocation,
    /// Every part of a multi-node attempt, the first of which runs the script.
    pub peers: Vec<(NodeId, ClaimId)>,
    pub is_placeholder: bool,
    /// In true time.
    pub deadline: Option<Micros>,
    pub phase: Phase,
    /// For want of a lease.
    pub is_frozen: bool,
    pub suspension: Option<Suspension>,
    /// Its clock runs, though it is suspended.
    pub is_parked: bool,
    pub time_limit: Option<Duration>,
    pub warning: Option<Warning>,
    /// Its start, moved on by the time that it has spent suspended. `None` until its prolog has ended.
    pub clock_start: Option<Micros>,
    pub work_left: Micros,
    /// When and how it ends, now that it has had a signal or a TERM.
    pub parting: Option<(Micros, Outcome)>,
    pub stopped_for: Option<Cause>,
    /// Its result went with its supervisor or its machine, or it had none.
    pub has_vanished: bool,
    /// It hangs on a mount, and will be declined.
    pub is_hung: bool,
    pub was_frozen: bool,
    pub was_warned: bool,
    pub is_forgotten: bool,
    /// Whether the daemon that runs now was the one to set the deadline.
    pub daemon_knows_deadline: bool,
    pub next_look: Micros,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    Prolog {
        until: Micros,
    },
    Executing {
        since: Micros,
    },
    /// Frozen, suspended or both.
    Still,
    Ended {
        outcome: Outcome,
        cleaning_until: Option<Micros>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suspension {
    /// It runs on while its GPU memory is copied.
    Checkpointing {
        until: Micros,
        lends: bool,
    },
    Suspended {
        since: Micros,
        lends_cores: bool,
        lends_gpus: bool,
    },
    Restoring {
        since: Micros,
        until: Micros,
    },
}

impl Run {
    pub fn new(host: HostId, job: usize, launch: &Launch, deadline: Option<Micros>, work_left: Micros) -> Self {
        Self {
            host,
            claim: launch.claim,
            job,
            key: launch.job,
            task: launch.task,
            attempt: launch.attempt,
            allocation: launch.allocation.clone(),
            peers: launch.peers.clone(),
            is_placeholder: launch.is_placeholder,
            deadline,
            phase: Phase::Still,
            is_frozen: false,
            suspension: None,
            is_parked: false,
            time_limit: launch.info.request.class.time_limit,
            warning: launch.info.request.warning,
            clock_start: None,
            work_left,
            parting: None,
            stopped_for: None,
            has_vanished: false,
            is_hung: false,
            was_frozen: false,
            was_warned: false,
            is_forgotten: false,
            daemon_knows_deadline: true,
            next_look: 0,
        }
    }

    pub fn is_executing(&self) -> bool {
        matches!(self.phase, Phase::Executing { .. })
    }

    pub fn is_suspended(&self) -> bool {
        matches!(self.suspension, Some(Suspension::Suspended { .. } | Suspension::Restoring { .. }))
    }

    pub fn is_past_deadline(&self, now: Micros) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        if let Phase::Ended { outcome, .. } = &self.phase { Some(outcome) } else { None }
    }

    pub fn ended_by(&self, cause: &Cause) -> bool {
        self.outcome().is_some_and(|outcome| outcome.cause == *cause)
    }

    pub fn holds_resources(&self) -> bool {
        !matches!(self.phase, Phase::Ended { cleaning_until: None, .. })
    }

    /// What it has not lent.
    pub fn occupying(&self) -> Allocation {
        let mut held = self.allocation.clone();
        if let Some(Suspension::Suspended { lends_cores, lends_gpus, .. }) = self.suspension {
            if lends_cores {
                (held.cpus, held.cores) = (0, Vec::new());
            }
            held.gpus.retain(|_| !lends_gpus);
        }
        held
    }

    /// Takes what it has done since it last began to execute off its work.
    pub fn hold_still(&mut self, now: Micros) {
        if let Phase::Executing { since } = self.phase {
            (self.phase, self.work_left) = (Phase::Still, self.work_left.saturating_sub(now - since));
        }
    }

    /// Moves its start on by the time for which its clock has stood still.
    pub fn settle_clock(&mut self, now: Micros) {
        if let Some(Suspension::Suspended { since, .. } | Suspension::Restoring { since, .. }) = &mut self.suspension {
            let paused = now - std::mem::replace(since, now);
            self.clock_start = self.clock_start.map(|start| if self.is_parked { start } else { start + paused });
        }
    }

    pub fn done_at(&self) -> Option<Micros> {
        let Phase::Executing { since } = self.phase else { return None };
        (!self.is_placeholder).then_some(since + self.work_left)
    }

    pub fn parts_at(&self) -> Option<Micros> {
        self.parting.as_ref().filter(|_| self.is_executing()).map(|(when, _)| *when)
    }

    pub fn freezes_at(&self) -> Option<Micros> {
        self.deadline.filter(|_| !self.is_frozen)
    }

    pub fn time_is_up_at(&self) -> Option<Micros> {
        self.when_it_has_run(micros(self.time_limit?))
    }

    pub fn warns_at(&self) -> Option<Micros> {
        self.when_it_has_run(self.time_before_warning().filter(|_| !self.was_warned)?)
    }

    pub fn time_before_warning(&self) -> Option<Micros> {
        Some(micros(self.time_limit?.saturating_sub(self.warning?.before)).max(SECOND))
    }

    pub fn suspension_moves_at(&self) -> Option<Micros> {
        match self.suspension? {
            Suspension::Checkpointing { until, .. } | Suspension::Restoring { until, .. } => Some(until),
            Suspension::Suspended { .. } => None,
        }
    }

    fn when_it_has_run(&self, span: Micros) -> Option<Micros> {
        self.clock_start
            .filter(|_| self.stopped_for.is_none() && (self.is_parked || !self.is_suspended()))
            .map(|start| start + span)
    }
}

/// A garbled limit can be too long to add to the time.
fn micros(span: Duration) -> Micros {
    span.as_micros().min(u128::from(Micros::MAX / 2)) as Micros
}
