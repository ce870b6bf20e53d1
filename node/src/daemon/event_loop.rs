//! The loop that passes the network's events to the driver, and carries out the effects of each commit.

use std::{rc::Rc, time::Duration};

use anyhow::{Result, bail};
use peerq_gossip::{Removal, codec};
use peerq_model::{Error, text::counted};
use peerq_net::{Event, Net};
use peerq_placement::{Effect, Input};
use peerq_supervisor::protocol::{Cause, Command};
use tokio::{
    sync::mpsc,
    task::{spawn_local, yield_now},
    time::{Instant, sleep},
};

use super::dispatch::Dispatcher;
use crate::{
    api,
    backup::Fence,
    cluster::{Admission, LocalNode, MemberWatcher, guests::Guests},
    core::Driver,
    execution::{Launcher, Stager, Supervisor, Suspensions},
    history::{History, Recorder},
    payloads::Payloads,
};

/// Events taken into one commit. More would delay the first of them.
const BATCH_EVENTS: usize = 512;
/// Time for the last messages to leave before the process ends.
const LINGER: Duration = Duration::from_millis(50);
const SUPERVISOR_EXIT_LIMIT: Duration = Duration::from_secs(1);

/// Those who answer the streams that other machines open.
pub struct Inbound {
    pub dispatcher: Rc<Dispatcher>,
    pub admission: Rc<Admission>,
    pub guests: Rc<Guests>,
    pub server: Rc<api::Server>,
}

pub struct EventLoop {
    pub driver: Driver,
    pub net: Net,
    pub inbound: Inbound,
    pub members: MemberWatcher,
    pub local_node: Rc<LocalNode>,
    pub supervisor: Rc<Supervisor>,
    pub launcher: Rc<Launcher>,
    pub suspensions: Rc<Suspensions>,
    pub recorder: Rc<Recorder>,
    pub stager: Rc<Stager>,
    pub history: Rc<History>,
    pub payloads: Rc<Payloads>,
    pub fence: Fence,
}

impl EventLoop {
    pub async fn run(mut self, mut events: mpsc::Receiver<Event>) -> Result<()> {
        let mut arrived = Vec::new();
        loop {
            let received = arrived.drain(..).filter_map(|event| self.on_event(event).transpose());
            let received = received.collect::<Result<_>>()?;
            self.step(received, false)?;
            if self.driver.may_stop(|| self.payloads.may_stop()) {
                return self.stop().await;
            }
            // Lets this step's messages leave before the next sync blocks the thread.
            yield_now().await;
            tokio::select! {
                biased;
                count = events.recv_many(&mut arrived, BATCH_EVENTS) => if count == 0 { bail!("the network has stopped") },
                () = self.driver.wait_for_work() => {}
            }
        }
    }

    fn step(&mut self, received: Vec<Input>, saves_all: bool) -> Result<()> {
        let mut effects = self.driver.commit(received, saves_all);
        self.driver.core().read(|peer| {
            self.members.update(peer, &self.net);
            effects.retain(|effect| self.fence.lets_out(peer, effect));
        });
        effects.into_iter().try_for_each(|effect| self.perform(effect))?;
        self.supervisor.flush();
        self.driver.core().notify_change();
        Ok(())
    }

    fn on_event(&self, event: Event) -> Result<Option<Input>> {
        let (core, inbound) = (self.driver.core(), &self.inbound);
        if let Event::Received(from, _) | Event::Call(from, _) = event
            && let Some(reason) = core.read(|peer| self.fence.objection(peer, from))
        {
            return Err(self.expel(&reason));
        }
        match event {
            Event::Received(from, bytes) => {
                let message =
                    codec::decode(&bytes).inspect_err(|error| tracing::debug!("a message from {from}: {error}"));
                return Ok(message.ok().map(|message| Input::Received(from, message)));
            }
            Event::Disconnected(other) => return Ok(Some(Input::Disconnected(other))),
            Event::Call(from, stream) => drop(spawn_local(inbound.dispatcher.clone().answer(from, stream))),
            Event::Join(key, stream) => drop(spawn_local(inbound.admission.clone().answer(key, stream))),
            Event::Visit(key, stream) => {
                let server = inbound.server.clone();
                spawn_local(
                    inbound.guests.clone().answer(key, stream, |user, client| server.serve_guest(user, client)),
                );
            }
            Event::Removed(_)
                if core.read(|peer| peer.gossip().members().removal(core.id())) == Some(Removal::Left) => {}
            Event::Removed(_) if core.is_leaving() => {}
            Event::Removed(witness) => {
                return Err(self.expel(&format!("{} says that it was revoked", core.name_of(witness))));
            }
        }
        Ok(None)
    }

    fn perform(&mut self, effect: Effect) -> Result<()> {
        let queue = |command| self.supervisor.queue(&command);
        match effect {
            Effect::Send(to, message) => self.net.send(to, codec::frame(&message)),
            Effect::Broadcast(message) => self.net.broadcast(codec::encode(&message)),
            Effect::Stage(attempt) => self.stager.stage(attempt),
            Effect::Launch(attempt) => {
                if let Some(payload) = self.stager.take(&attempt) {
                    queue(Command::Launch(Box::new(self.launcher.command(&attempt, payload))));
                }
            }
            Effect::Extend(claim, deadline) => {
                queue(Command::Extend { run: claim.0, deadline: deadline.map(|time| time.0) })
            }
            Effect::Unpin(claim, deadline, epoch) => {
                queue(Command::Unpin { run: claim.0, deadline: deadline.0, token: [epoch.term, epoch.count] })
            }
            Effect::Freeze(claim) => self.supervisor.freeze(claim),
            Effect::Stop(claim, line) => {
                let line = line.map(|it| format!("peerq: {it}"));
                queue(Command::Stop { run: claim.0, cause: Cause::Cancelled, line });
            }
            Effect::Signal { claim, signal, reach } => queue(Command::Signal { run: claim.0, signal, reach }),
            Effect::Limit(claim, time_limit) => queue(Command::Limit { run: claim.0, time_limit }),
            Effect::Suspend { claim, lends } => self.suspensions.suspend(claim, lends),
            Effect::Resume(claim) => self.suspensions.resume(claim),
            Effect::Park(claim, is_parked) => queue(Command::Park { run: claim.0, is_parked }),
            Effect::Kill(claim) => queue(Command::Kill { run: claim.0, cause: Cause::LeaseLost }),
            Effect::Forget(claim) => queue(Command::Forget { run: claim.0 }),
            Effect::Submitted(token, result) => self.driver.answer_submit(token, &result),
            Effect::JobChanged(key) => {
                self.driver.notify_job(key);
                self.payloads.on_job_changed(key);
            }
            Effect::Archive(task) => self.history.perform(task),
            Effect::RolledBack(witness) => {
                let name = self.driver.core().name_of(witness);
                return Err(self.expel(&format!("its store is an old copy, since {name} remembers later writes of it")));
            }
        }
        Ok(())
    }

    /// The cluster will run this node's jobs elsewhere, so they end with it.
    fn expel(&self, reason: &str) -> anyhow::Error {
        self.local_node.retire_key(reason);
        drop(std::fs::remove_dir_all(self.supervisor.dir()));
        let error = Error::denied(format!("this node cannot go on under its key: {reason}"));
        error.remedy("`peerq up --join TICKET`, which gives it a new one").into()
    }

    async fn stop(mut self) -> Result<()> {
        self.step(Vec::new(), true)?;
        self.recorder.save_traces();
        self.payloads.erase_unused().await;
        let running = self.driver.core().read(|peer| peer.runner().running().count());
        self.supervisor.dismiss();
        sleep(LINGER).await;
        let latest = Instant::now() + SUPERVISOR_EXIT_LIMIT;
        while running == 0 && self.supervisor.status().pid.is_some() && Instant::now() < latest {
            sleep(LINGER / 5).await;
        }
        if running > 0 {
            tracing::info!("stopped; {} left running, for `peerq up` to take back", counted(running, "job"));
        } else {
            tracing::info!("stopped");
        }
        Ok(())
    }
}
