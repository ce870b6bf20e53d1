//! Keeps a supervisor running, and passes on what it says. While it is stalled, its most urgent work is done for it.

use std::{io, pin::pin, process::Stdio, rc::Rc, time::Duration};

use peerq_model::{self as model, ClaimId, text::listed};
use peerq_net::read_frame;
use peerq_placement::{Epoch, Hold, Input, Observation};
use peerq_supervisor::protocol::{
    Cause, Ending, Event, Fault, Hello, MAX_CONTROL_FRAME_BYTES, Open, Outcome, State, Status, Withheld,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::{mpsc, oneshot},
    task::spawn_local,
    time::{sleep, timeout},
};

use super::{
    devices::Devices,
    supervisor::{Connection, Supervisor},
    suspension::Suspensions,
};
use crate::{core::Core, system::systemd};

/// The hidden verb by which the binary becomes a supervisor.
pub const SUPERVISE_VERB: &str = "supervise";

const CONNECT_RETRY: Duration = Duration::from_millis(5);
/// Tries to connect after each start of a supervisor.
const CONNECT_TRIES: u32 = 200;
/// After a supervisor that exited before its `Hello`, so that one which cannot start is not started without pause.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// Batches of commands that a stalled supervisor may leave unread. Past it the connection is dropped, and `Hello` sorts
/// out what happened.
const MAX_UNREAD: usize = 4096;

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// Ticks are counted, not seconds, so a daemon that was itself stalled does not blame the supervisor.
const TICK: Duration = Duration::from_millis(250);
/// 5 s without an answer, for a supervisor that neither uses a core nor waits for one. Any shorter, and a slow disk
/// would move jobs; any longer, and time limits would be overrun by more.
const MAX_IDLE_TICKS: u32 = 20;
/// 60 s for one that is busy all that time, since it may be in an endless loop.
const MAX_BUSY_TICKS: u32 = 240;

pub struct Supervision {
    core: Core,
    supervisor: Rc<Supervisor>,
    devices: Rc<Devices>,
    suspensions: Rc<Suspensions>,
}

impl Supervision {
    pub fn start(core: Core, supervisor: Rc<Supervisor>, devices: Rc<Devices>, suspensions: Rc<Suspensions>) {
        let this = Rc::new(Self { core, supervisor, devices, suspensions });
        spawn_local(this.clone().keep_connected());
        spawn_local(this.watch_for_stalls());
    }

    async fn keep_connected(self: Rc<Self>) {
        while !self.supervisor.is_dismissed() {
            let mut has_greeted = false;
            if let Ok(stream) = self.connect_or_start().await {
                let ended = self.exchange(stream).await;
                let status = self.supervisor.status();
                has_greeted = status.pid.is_some();
                if has_greeted && !self.supervisor.is_dismissed() && !status.is_stalled {
                    let cause = ended.err().map_or("stalled".into(), |error| error.to_string());
                    tracing::warn!("lost the supervisor ({cause}); starting another");
                } else if let Some(error) = ended.err().filter(|error| error.kind() == io::ErrorKind::InvalidData) {
                    self.report_trouble(format!("its supervisor cannot be understood, so it takes no job: {error}"));
                }
                self.supervisor.on_disconnected();
                self.core.send(Input::Unsupervised);
            }
            let is_failing = !has_greeted && self.supervisor.status().trouble.is_some();
            sleep(if is_failing { RESTART_PAUSE } else { CONNECT_RETRY }).await;
        }
    }

    async fn connect_or_start(self: &Rc<Self>) -> io::Result<UnixStream> {
        let mut opened = self.supervisor.connect(&Open::Control).await;
        if opened.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
            spawn_local(self.clone().run_supervisor());
        }
        for _ in 0..CONNECT_TRIES {
            if opened.is_ok() {
                break;
            }
            sleep(CONNECT_RETRY).await;
            opened = self.supervisor.connect(&Open::Control).await;
        }
        opened
    }

    async fn run_supervisor(self: Rc<Self>) {
        let dir = self.supervisor.dir();
        // After an upgrade in place the old path names nothing, and the kernel still has the old file.
        let program =
            std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
        let mut command = systemd::supervisor_command(&program);
        command.arg(SUPERVISE_VERB).arg(dir).current_dir("/").stdin(Stdio::null());
        let cause = match command.output().await {
            Ok(output) if output.status.code().is_none_or(|code| code == 0) => return,
            Ok(output) if output.stderr.is_empty() => format!("see {}", dir.join("log").display()),
            Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_string(),
            Err(error) => error.to_string(),
        };
        self.report_trouble(format!("its supervisor cannot start: {cause}"));
    }

    fn report_trouble(&self, trouble: String) {
        if self.supervisor.set_trouble(Some(trouble.clone())) {
            tracing::error!("on this node, {trouble}");
        }
        self.devices.publish_hardware();
    }

    async fn exchange(&self, stream: UnixStream) -> io::Result<()> {
        let (reader, mut writer) = stream.into_split();
        let mut reader = BufReader::new(reader);
        let (commands, mut unwritten) = mpsc::channel::<Vec<u8>>(MAX_UNREAD);
        let Event::Hello(hello) = read_frame(&mut reader, MAX_CONTROL_FRAME_BYTES).await? else {
            return Err(io::Error::other("its first message was not a greeting"));
        };
        let (_hang_up, hung_up) = oneshot::channel();
        self.on_hello(Connection { writer: commands, _hang_up }, hello);
        let writing = async {
            while let Some(bytes) = unwritten.recv().await {
                writer.write_all(&bytes).await?;
            }
            Ok(())
        };
        let reading = async {
            loop {
                self.on_event(read_frame(&mut reader, MAX_CONTROL_FRAME_BYTES).await?);
                self.supervisor.set_heard(true);
            }
        };
        tokio::select! { _ = hung_up => Ok(()), result = writing => result, result = reading => result }
    }

    async fn watch_for_stalls(self: Rc<Self>) {
        loop {
            let (mut answer, mut silence) = (pin!(self.probe()), Silence::default());
            while timeout(TICK, &mut answer).await.is_err() {
                if self.supervisor.set_heard(false) {
                    silence = Silence::default();
                    self.set_stalled(false);
                } else if let Some(pid) = peerq_supervisor::pid(self.supervisor.dir()) {
                    if silence.tick(peerq_supervisor::activity(pid)) {
                        self.set_stalled(true);
                    }
                    let events = self.core.read(|peer| self.supervisor.stand_in(pid, peer));
                    events.into_iter().for_each(|event| self.on_event(event));
                }
            }
            self.set_stalled(false);
            sleep(PROBE_INTERVAL).await;
        }
    }

    /// Returns once the supervisor has answered, or there is none. It has a connection of its own, so that it never waits
    /// behind a burst of launches.
    async fn probe(&self) {
        loop {
            match self.supervisor.connect(&Open::Ping).await {
                Ok(mut stream) => return drop(stream.read_u8().await),
                Err(_) if peerq_supervisor::pid(self.supervisor.dir()).is_none() => return,
                Err(_) => sleep(TICK).await,
            }
        }
    }

    fn on_hello(&self, connection: Connection, hello: Hello) {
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

    fn set_stalled(&self, is_stalled: bool) {
        match (self.supervisor.set_stalled(is_stalled), is_stalled) {
            (false, _) => return,
            (true, true) => tracing::error!("the supervisor does not answer; taking no jobs until it does"),
            (true, false) => tracing::info!("the supervisor is no longer stalled"),
        }
        self.core.send(Input::Stalled(is_stalled));
    }

    fn on_event(&self, event: Event) {
        match event {
            Event::Started { run, handle } | Event::HandleChanged { run, handle } => {
                self.supervisor.set_handle(ClaimId(run), handle);
                self.core.send(Input::Started(ClaimId(run)));
                self.core.notify_change();
            }
            Event::Ended { run, ending } => self.on_ended(ClaimId(run), ending),
            Event::Released { run, trouble, epilog_failure } => {
                epilog_failure.into_iter().for_each(|failure| self.on_epilog_failed(failure));
                trouble.iter().for_each(|trouble| tracing::warn!("after a job: {trouble}"));
                self.supervisor.set_trouble(trouble.map(|trouble| format!("after its last job, {trouble}")));
                self.devices.publish_hardware();
                self.core.send(Input::Held(ClaimId(run), self.devices.release(ClaimId(run))));
            }
            Event::Frozen { .. } => tracing::warn!("froze a job whose lease ran out"),
            Event::Thawed { .. } => tracing::info!("thawed a job whose lease was renewed"),
            Event::Suspended { run } | Event::Resumed { run } | Event::MemoryMeasured { run, .. } => {
                self.suspensions.on_answer(ClaimId(run), event)
            }
            Event::Unpinned { run, token: [term, count] } => {
                self.core.send(Input::Unpinned(ClaimId(run), Epoch { term, count }))
            }
            Event::Hello(_) => {}
        }
    }

    fn on_epilog_failed(&self, failure: String) {
        tracing::error!("{failure}; taking no jobs until `peerq undrain {}`", self.core.name());
        self.core.send(Input::EpilogFailed(failure));
    }

    fn on_ended(&self, claim: ClaimId, ending: Ending) {
        ending.epilog_failure.iter().for_each(|failure| self.on_epilog_failed(failure.clone()));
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
        if !ending.steps.is_empty() || ending.more_steps > 0 {
            self.core.send(Input::Observed(claim, Observation::Steps(ending.steps, ending.more_steps)));
        }
        if !ending.tail.is_empty() {
            self.core.send(Input::Observed(claim, Observation::Tail(ending.tail.into_vec())));
        }
        self.core.send(Input::Ended(claim, outcome, hold));
    }
}

/// How long a probe has gone unanswered, with no other word from the supervisor.
#[derive(Default)]
struct Silence {
    ticks: u32,
    idle_ticks: u32,
    cpu_time: u64,
}

impl Silence {
    /// Counts a tick, and returns whether the supervisor has stalled.
    fn tick(&mut self, (is_runnable, cpu_time): (bool, u64)) -> bool {
        let is_busy = std::mem::replace(&mut self.cpu_time, cpu_time) != cpu_time || is_runnable;
        self.ticks = self.ticks.saturating_add(1);
        self.idle_ticks = if is_busy { 0 } else { self.idle_ticks.saturating_add(1) };
        self.idle_ticks >= MAX_IDLE_TICKS || self.ticks >= MAX_BUSY_TICKS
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
            let natural = match status {
                Status::Code(_) => model::Cause::Exited,
                Status::Signal(signal) => model::Cause::Signal(signal),
            };
            let stopped = cause.map(|cause| match cause {
                Cause::Cancelled | Cause::ClientGone => model::Cause::Cancelled,
                Cause::TimeLimit => model::Cause::TimeLimit,
                Cause::LeaseLost => model::Cause::Lost,
                Cause::Policy(reason) => model::Cause::Policy(reason),
            });
            (stopped.unwrap_or(natural), status.shell_code())
        }
    };
    let used = ending.usage;
    let usage = model::Usage {
        cpu_time: used.cpu_time,
        peak_mem_mib: used.peak_memory_bytes.map(mib),
        read_bytes: used.read_bytes,
        written_bytes: used.written_bytes,
        ..Default::default()
    };
    model::Outcome { cause, exit_code: Some(exit_code), usage: Some(usage.into()), unknown: Default::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks_until_stalled(activity: impl Fn(u64) -> (bool, u64)) -> u32 {
        let mut silence = Silence::default();
        (1..).find(|&tick| silence.tick(activity(tick.into()))).unwrap()
    }

    #[test]
    fn a_busy_or_starved_supervisor_gets_far_longer_than_one_that_does_nothing() {
        assert_eq!(ticks_until_stalled(|_| (false, 0)), MAX_IDLE_TICKS);
        assert_eq!(ticks_until_stalled(|_| (true, 0)), MAX_BUSY_TICKS);
        assert_eq!(ticks_until_stalled(|tick| (false, tick / 10)), MAX_BUSY_TICKS);
    }
}
