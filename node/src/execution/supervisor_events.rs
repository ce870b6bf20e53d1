//! Turns what the supervisor says into inputs for the peer.

use std::rc::Rc;

use peerq_model::{self as model, ClaimId, text::listed};
use peerq_placement::{Epoch, Hold, Input};
use peerq_supervisor::protocol::{Cause, Ending, Event, Fault, Hello, Outcome, State, Status, Withheld};

use super::{
    devices::Devices,
    supervisor::{Connection, Supervisor},
    suspension::{Answer, Suspensions},
};
use crate::core::Core;

pub struct SupervisorEvents {
    pub(super) core: Core,
    supervisor: Rc<Supervisor>,
    devices: Rc<Devices>,
    suspensions: Rc<Suspensions>,
}

impl SupervisorEvents {
    pub fn new(core: Core, supervisor: Rc<Supervisor>, devices: Rc<Devices>, suspensions: Rc<Suspensions>) -> Self {
        Self { core, supervisor, devices, suspensions }
    }

    pub(super) fn on_start_failed(&self, cause: &str) {
        if self.supervisor.set_trouble(Some(format!("its supervisor cannot start: {cause}"))) {
            tracing::error!("cannot start the supervisor: {cause}");
        }
        self.devices.publish_hardware();
    }

    pub(super) fn on_hello(&self, connection: Connection, hello: Hello) {
        let next_claim = self.core.read(|peer| peer.runner().next_claim());
        self.supervisor.on_connected(connection, &hello, next_claim);
        self.set_stalled(false);
        self.core.send(Input::Supervised(hello.runs.iter().map(|(run, _)| ClaimId(*run)).collect()));
        for (run, state) in hello.runs {
            match state {
                State::Starting => {}
                State::Live { handle, .. } => self.on_event(Event::Started { run, handle }),
                State::Ended(ending) => self.on_event(Event::Ended { run, ending }),
            }
        }
        self.devices.fence_running_jobs();
        self.devices.publish_hardware();
    }

    /// The supervisor has left a probe unanswered for another tick.
    pub(super) fn on_silence(&self, pid: u32, has_stalled: bool) {
        if has_stalled {
            self.set_stalled(true);
        }
        let events = self.core.read(|peer| self.supervisor.stand_in(pid, peer.runner()));
        events.into_iter().for_each(|event| self.on_event(event));
    }

    pub(super) fn set_stalled(&self, is_stalled: bool) {
        match (self.supervisor.set_stalled(is_stalled), is_stalled) {
            (false, _) => return,
            (true, true) => tracing::error!("the supervisor does not answer; taking no jobs until it does"),
            (true, false) => tracing::info!("the supervisor is no longer stalled"),
        }
        self.core.send(Input::Stalled(is_stalled));
    }

    pub(super) fn on_event(&self, event: Event) {
        match event {
            Event::Started { run, handle } | Event::HandleChanged { run, handle } => {
                self.supervisor.set_handle(ClaimId(run), handle);
                self.core.send(Input::Started(ClaimId(run)));
                self.core.notify_change();
            }
            Event::Ended { run, ending } => self.on_ended(ClaimId(run), ending),
            Event::Released { run, trouble } => {
                trouble.iter().for_each(|trouble| tracing::warn!("after a job: {trouble}"));
                self.supervisor.set_trouble(trouble.map(|trouble| format!("after its last job, {trouble}")));
                self.devices.publish_hardware();
                self.core.send(Input::Held(ClaimId(run), self.devices.release(ClaimId(run))));
            }
            Event::Frozen { .. } => tracing::warn!("froze a job whose lease ran out"),
            Event::Thawed { .. } => tracing::info!("thawed a job whose lease was renewed"),
            Event::Suspended { run } => self.suspensions.on_answer(ClaimId(run), Answer::Suspended),
            Event::Resumed { run } => self.suspensions.on_answer(ClaimId(run), Answer::Resumed),
            Event::MemoryMeasured { run, held_bytes } => {
                self.suspensions.on_answer(ClaimId(run), Answer::Weighed { held_bytes })
            }
            Event::Unpinned { run, token: [term, count] } => {
                self.core.send(Input::Unpinned(ClaimId(run), Epoch { term, count }))
            }
            Event::Hello(_) => {}
        }
    }

    fn on_ended(&self, claim: ClaimId, ending: Ending) {
        self.supervisor.remove_handle(claim);
        let mut outcome = outcome_of(&ending);
        let is_gang = || self.core.read(|peer| peer.runner().attempt(claim).is_some_and(|it| !it.peers.is_empty()));
        if outcome.cause == model::Cause::Cancelled && is_gang() && self.supervisor.never_started(claim) {
            // Its other nodes must not take it for a script that ran.
            outcome = model::Cause::Cancelled.into();
        }
        if let Some(usage) = &mut outcome.usage {
            usage.gpus = self.devices.take_usage(claim);
        }
        let hold = match ending.withheld {
            None => self.devices.release(claim),
            Some(Withheld::Cleaning) => Some(Hold::Cleaning),
            Some(Withheld::Unkillable { pids }) => {
                let pids = listed(pids.iter().map(u32::to_string));
                Some(Hold::Quarantine(format!("process {pids} of an ended job cannot be killed")))
            }
        };
        if ending.was_warned {
            self.core.send(Input::Warned(claim));
        }
        self.core.send(Input::Ended(claim, outcome, hold));
    }
}

fn outcome_of(ending: &Ending) -> model::Outcome {
    let mib = |bytes: u64| bytes.div_ceil(1 << 20);
    let (cause, exit_code) = match ending.outcome.clone() {
        Outcome::Lost => return model::Cause::Unstarted.into(),
        Outcome::Declined { reason, fault: Fault::Job } => return model::Cause::Declined(reason).into(),
        Outcome::Declined { reason, fault: Fault::Node } => return model::Cause::NodeFault(reason).into(),
        Outcome::OutOfMemory { limit_bytes, peak_bytes } => {
            let cause =
                model::Cause::OutOfMemory { limit_mib: limit_bytes.map_or(0, mib), peak_mib: peak_bytes.map(mib) };
            (cause, 128 + nix::libc::SIGKILL)
        }
        Outcome::Exited { status, cause } => {
            let (natural, exit_code) = match status {
                Status::Code(code) => (model::Cause::Exited, code),
                Status::Signal(signal) => (model::Cause::Signal(signal), 128 + signal),
            };
            let stopped = cause.map(|cause| match cause {
                Cause::Cancelled | Cause::ClientGone => model::Cause::Cancelled,
                Cause::TimeLimit => model::Cause::TimeLimit,
                Cause::LeaseLost => model::Cause::Lost,
                Cause::Policy(reason) => model::Cause::Policy(reason),
            });
            (stopped.unwrap_or(natural), exit_code)
        }
    };
    let used = ending.usage;
    let usage = model::Usage {
        cpu_time: used.cpu_time,
        peak_mem_mib: used.peak_memory_bytes.map(mib),
        read_bytes: used.read_bytes,
        written_bytes: used.written_bytes,
        gpus: Vec::new(),
        unknown: Default::default(),
    };
    model::Outcome { cause, exit_code: Some(exit_code), usage: Some(usage.into()), unknown: Default::default() }
}
