//! The loop that feeds the peer, syncs its journal, and carries out its effects.

use std::{collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail};
use peerq_gossip::{NodeId, Now, codec};
use peerq_net::{Directory, Event, Net};
use peerq_placement::{Effect, Input, Peer, policy::counted};
use peerq_supervisor::protocol::{Cause, Command};
use tokio::{
    sync::{Semaphore, mpsc},
    task::{spawn_local, yield_now},
    time::{Instant, sleep},
};

use crate::{
    addresses, admission, calls, clock, guests,
    history::{self, Additions},
    launch,
    node::Node,
    scripts, suspension,
};

/// Events taken into one commit. More would delay the first of them.
const BATCH_EVENTS: usize = 512;
/// Joiners served at once. One more is closed unread.
const MAX_JOINS: usize = 2 * peerq_net::MAX_STRANGER_STREAMS;
const LOG_INTERVAL: Duration = Duration::from_millis(400);
const PRUNE_INTERVAL: Duration = Duration::from_secs(86_400);
/// Time for the last messages to leave before the process ends.
const FAREWELL: Duration = Duration::from_millis(50);
const SUPERVISOR_EXIT_LIMIT: Duration = Duration::from_secs(1);

pub struct Driver {
    node: Rc<Node>,
    net: Net,
    events: mpsc::Receiver<Event>,
    members_revision: u64,
    /// Whether each member was up when last logged.
    logged: BTreeMap<NodeId, bool>,
    next_log: Instant,
    next_prune: Instant,
    joins: Arc<Semaphore>,
}

impl Driver {
    pub fn new(node: Rc<Node>, net: Net, events: mpsc::Receiver<Event>) -> Self {
        let joins = Semaphore::new(MAX_JOINS).into();
        let (next_log, next_prune) = (Instant::now(), Instant::now() + PRUNE_INTERVAL / 24);
        Self { node, net, events, members_revision: 0, logged: BTreeMap::new(), next_log, next_prune, joins }
    }

    pub async fn run(mut self) -> Result<()> {
        let mut arrived = Vec::new();
        loop {
            self.step(arrived.drain(..))?;
            if self.may_stop() {
                return self.stop().await;
            }
            // Lets this step's messages leave before the next sync blocks the thread.
            yield_now().await;
            let idle = self.node.peer.borrow().next_deadline().since(clock::now().time);
            tokio::select! {
                biased;
                count = self.events.recv_many(&mut arrived, BATCH_EVENTS) => if count == 0 { bail!("the network has stopped") },
                () = self.node.wake.notified() => {}
                () = sleep(idle) => {}
            }
        }
    }

    fn step(&mut self, events: impl Iterator<Item = Event>) -> Result<()> {
        let (node, now) = (self.node.clone(), clock::now());
        let (mut inputs, writers) = node.take_inputs();
        for event in events {
            inputs.extend(self.on_event(event)?);
        }
        if !writers.is_empty() {
            // A write that repeats what gossip has just brought changes nothing, and must reach the disk all the same.
            node.peer.borrow_mut().save_soon();
        }
        let effects = self.commit(&mut node.peer.borrow_mut(), now, inputs);
        let synced = node.peer.borrow().disk_failure().map_or(Ok(()), |cause| Err(cause.to_string()));
        writers.into_iter().for_each(|writer| drop(writer.send(synced.clone())));
        self.follow_members(&node.peer.borrow());
        effects.into_iter().try_for_each(|effect| self.perform(effect))?;
        node.supervisor.borrow_mut().flush();
        node.announce_change();
        if Instant::now() >= self.next_prune {
            self.next_prune += PRUNE_INTERVAL;
            let pruned = node.store.borrow().prune_attempts(now.wall).and(scripts::prune(&node, now.wall));
            pruned.unwrap_or_else(|error| tracing::warn!("cannot prune: {error}"));
        }
        Ok(())
    }

    fn commit(&self, peer: &mut Peer, now: Now, inputs: Vec<Input>) -> Vec<Effect> {
        inputs.into_iter().for_each(|input| peer.handle(now, input));
        let was_failing = peer.disk_failure().is_some();
        let mut has_written = false;
        let effects = peer.commit(now, |batch| {
            has_written = true;
            let sampler = self.node.sampler.borrow();
            let additions = Additions::of(batch.attempts, &sampler);
            self.node.store.borrow_mut().commit(&batch, &additions).map_err(|it| it.to_string())
        });
        if has_written && peer.disk_failure().is_none() {
            self.node.store.borrow().raise_high_water(peer.high_water());
        }
        match peer.disk_failure() {
            Some(cause) if !was_failing => {
                tracing::error!("cannot write the store ({cause}); taking no jobs until it can")
            }
            None if was_failing => tracing::info!("the store can be written again"),
            _ => {}
        }
        effects
    }

    fn on_event(&self, event: Event) -> Result<Option<Input>> {
        let node = self.node.clone();
        match event {
            Event::Received(from, bytes) => {
                let message =
                    codec::decode(&bytes).inspect_err(|error| tracing::debug!("a message from {from}: {error}"));
                return Ok(message.ok().map(|message| Input::Received(from, message)));
            }
            Event::Disconnected(other) => return Ok(Some(Input::Disconnected(other))),
            Event::Call(from, stream) => drop(spawn_local(calls::answer(node, from, stream))),
            Event::Join(key, stream) => spawn_within(&self.joins, admission::answer(node, key, stream)),
            Event::Visit(key, stream) => drop(spawn_local(guests::answer(node, key, stream))),
            Event::Removed(_) if node.is_leaving.get() => {}
            Event::Removed(witness) => {
                return Err(self.expel(&format!("{} says that it was revoked", node.name_of(witness))));
            }
        }
        Ok(None)
    }

    fn perform(&mut self, effect: Effect) -> Result<()> {
        let node = &self.node;
        let order = |command| node.supervisor.borrow_mut().order(&command);
        match effect {
            Effect::Send(to, message) => self.net.send(to, codec::frame(&message)),
            Effect::Broadcast(message) => self.net.broadcast(codec::encode(&message)),
            Effect::Launch(attempt) => order(Command::Launch(Box::new(launch::describe(node, &attempt)))),
            Effect::Extend(claim, deadline) => {
                order(Command::Extend { run: claim.0, deadline: deadline.map(|time| time.0) })
            }
            Effect::Unpin(claim, deadline, epoch) => {
                order(Command::Unpin { run: claim.0, deadline: deadline.0, token: [epoch.term, epoch.count] })
            }
            Effect::Freeze(claim) => node.supervisor.borrow_mut().freeze(claim),
            Effect::Stop(claim, line) => {
                order(Command::Stop {
                    run: claim.0,
                    cause: Cause::Cancelled,
                    line: line.map(|it| format!("peerq: {it}")),
                });
            }
            Effect::Signal { claim, signal, reach } => order(Command::Signal { run: claim.0, signal, reach }),
            Effect::Limit(claim, time_limit) => order(Command::Limit { run: claim.0, time_limit }),
            Effect::Suspend { claim, lends } => suspension::suspend(node, claim, lends),
            Effect::Resume(claim) => suspension::resume(node, claim),
            Effect::Kill(claim) => order(Command::Kill { run: claim.0, cause: Cause::LeaseLost }),
            Effect::Forget(claim) => order(Command::Forget { run: claim.0 }),
            Effect::Submitted(token, result) => node.announce_submit(token, &result),
            Effect::JobChanged(key) => node.announce_job(key),
            Effect::RolledBack(witness) => {
                let name = node.name_of(witness);
                return Err(self.expel(&format!("its store is an old copy, for {name} remembers later writes of it")));
            }
        }
        Ok(())
    }

    /// The cluster will run this node's jobs elsewhere, so they end with it.
    fn expel(&self, reason: &str) -> anyhow::Error {
        self.node.retire_key(reason);
        drop(std::fs::remove_dir_all(&self.node.home.supervisor_dir));
        anyhow!(
            "this node cannot go on under its key: {reason}\ntry: `peerq up --join TICKET`, which gives it a new one"
        )
    }

    fn follow_members(&mut self, peer: &Peer) {
        let (gossip, members) = (peer.gossip(), peer.gossip().members());
        if std::mem::replace(&mut self.members_revision, gossip.members_revision()) != gossip.members_revision() {
            let others = members.current().filter(|member| member.id() != self.node.id);
            let hints = &self.node.identity.borrow().hints;
            let contact = |member| addresses::with_hints(addresses::contact(members, member), hints);
            let removed = members.ever().filter(|member| members.removal(member.id()).is_some());
            let removed = removed.map(|member| member.profile.key).collect();
            self.net.set_directory(Directory { members: others.map(contact).collect(), removed });
        }
        if Instant::now() < self.next_log {
            return;
        }
        self.next_log = Instant::now() + LOG_INTERVAL;
        for member in members.current() {
            let is_up = gossip.is_up(member.id());
            match (self.logged.insert(member.id(), is_up).unwrap_or(true), is_up) {
                (true, false) => tracing::warn!("{} is down", member.profile.name),
                (false, true) => tracing::info!("{} is back", member.profile.name),
                _ => {}
            }
        }
    }

    fn may_stop(&self) -> bool {
        let is_ready = || self.node.peer.borrow().is_ready_to_stop() && !self.node.is_leaving.get();
        self.node.stop_by.get().is_some_and(|latest| is_ready() || Instant::now() >= latest)
    }

    async fn stop(mut self) -> Result<()> {
        self.node.peer.borrow_mut().save_soon();
        self.step(std::iter::empty())?;
        history::save_traces(&self.node);
        let running = self.node.peer.borrow().runner().running().count();
        self.node.supervisor.borrow_mut().dismiss();
        sleep(FAREWELL).await;
        let latest = Instant::now() + SUPERVISOR_EXIT_LIMIT;
        while running == 0 && self.node.supervisor.borrow().pid.is_some() && Instant::now() < latest {
            sleep(FAREWELL / 5).await;
        }
        if running > 0 {
            tracing::info!("stopped; {} left running, for `peerq up` to take back", counted(running, "job"));
        } else {
            tracing::info!("stopped");
        }
        Ok(())
    }
}

fn spawn_within(limit: &Arc<Semaphore>, task: impl Future<Output = ()> + 'static) {
    if let Ok(permit) = limit.clone().try_acquire_owned() {
        spawn_local(async move {
            task.await;
            drop(permit);
        });
    }
}
