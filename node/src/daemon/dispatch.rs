//! Answers the calls of other nodes, and of this one, by passing each to the service that it is for.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    time::{Duration, Instant},
};

use futures::future::join_all;
use peerq_gossip::NodeId;
use peerq_model::{EndedAttempt, Error, JobKey, Result};
use peerq_placement::{Attempt, Runner};
use peerq_supervisor::protocol::{Command, Open};
use tokio::{io::DuplexStream, net::TcpStream, sync::mpsc, task::spawn_local, time::timeout};

use super::live_steps;
use crate::{
    cluster::{
        calls::{Call, Checkup, FoundAttempt, ReadOutput, Request, RunnerCall, SignalJobs},
        rpc::{self, Pipe, Rpc, reply, splice},
    },
    core::{Core, clock},
    execution::{Launcher, StepSlots, Supervisor, ports},
    history::History,
    payloads::Payloads,
    store::Store,
    system::users,
};

/// How long a runner waits for a task that gossip says it has, and that has no process yet.
const START_WAIT: Duration = Duration::from_secs(1);
const DIAL_LIMIT: Duration = Duration::from_secs(2);

pub struct Dispatcher {
    pub core: Core,
    pub store: Rc<Store>,
    pub rpc: Rc<Rpc>,
    pub supervisor: Rc<Supervisor>,
    pub launcher: Rc<Launcher>,
    pub slots: StepSlots,
    pub history: Rc<History>,
    pub payloads: Rc<Payloads>,
}

impl Dispatcher {
    pub async fn answer(self: Rc<Self>, from: NodeId, mut stream: impl Pipe) {
        // A relay may not have heard yet that the caller was revoked.
        if from == self.core.id() || self.core.read(|peer| peer.gossip().members().removal(from).is_none()) {
            let answered = self.dispatch(from, &mut stream).await;
            answered.unwrap_or_else(|error| tracing::debug!("a call from {from}: {error}"));
        }
    }

    pub async fn answer_own(self: Rc<Self>, mut calls: mpsc::Receiver<DuplexStream>) {
        while let Some(stream) = calls.recv().await {
            spawn_local(self.clone().answer(self.core.id(), stream));
        }
    }

    async fn dispatch(&self, from: NodeId, stream: &mut impl Pipe) -> io::Result<()> {
        match &rpc::receive(stream).await? {
            Request::Runner(call) => self.answer_as_runner(from, call, stream).await,
            Request::History(call) => self.history.answer(from, call, stream).await,
            Request::Payloads(call) => self.payloads.answer(from, call, stream).await,
        }
    }

    async fn answer_as_runner(&self, from: NodeId, call: &RunnerCall, stream: &mut impl Pipe) -> io::Result<()> {
        let Self { launcher, supervisor, .. } = self;
        match call {
            RunnerCall::FindAttempt(call) => {
                let find = || self.core.read(|peer| self.find(peer.runner(), call.job, call.task));
                let limit = if call.is_expected { START_WAIT } else { Duration::ZERO };
                self.core.wait_until(limit, || find().is_some()).await;
                reply(stream, call, Ok(find())).await
            }
            RunnerCall::DescribeAttempt(call) => {
                reply(stream, call, Ok(launcher.step_target(call.claim, call.dialect))).await
            }
            RunnerCall::EndStep(call) => {
                reply(stream, call, supervisor.open(&Open::EndStep(call.key)).await.map(drop)).await
            }
            RunnerCall::SignalJobs(call) => reply(stream, call, Ok(self.signal(call))).await,
            RunnerCall::ProbeAddresses(call) => reply(stream, call, Ok(self.probe(call.node).await)).await,
            RunnerCall::CheckHealth(call) => reply(stream, call, Ok(self.checkup(from, &call.users).await)).await,
            RunnerCall::ReadOutput(call @ ReadOutput { info, task, runner, offset, follow }) => {
                let (path, follow) =
                    (info.output_path(*task, runner).unwrap_or_default().into(), follow.map(|it| it.0));
                self.relay(stream, call, Open::Read { user: info.user.clone(), path, offset: *offset, follow }).await
            }
            RunnerCall::Attach(call) => {
                self.relay(stream, call, Open::Attach { run: call.claim.0, client: call.client }).await
            }
            RunnerCall::OpenStep(call) => {
                self.relay(stream, call, Open::Step { key: call.key, is_new: call.is_new }).await
            }
            RunnerCall::FetchFiles(call) => {
                let (user, folder) = (call.info.user.clone(), call.info.request.workdir.clone());
                self.relay(stream, call, Open::Fetch { user, folder, wanted: call.wanted.clone() }).await
            }
            RunnerCall::TakeStepSlots(call) => {
                reply(stream, call, Ok(())).await?;
                self.slots.serve(call.claim, call.request.clone(), stream).await
            }
            RunnerCall::ListSteps(call) => {
                reply(stream, call, live_steps::list(&self.core, &self.history, supervisor, &call.jobs).await).await
            }
            RunnerCall::ForwardPort(call) => {
                let server = accept(stream, call, ports::connect(&call.user, call.port).await).await?;
                ports::forward(server, stream).await
            }
        }
    }

    /// Connects the caller to the supervisor.
    async fn relay(&self, stream: &mut impl Pipe, call: &impl Call<Reply = ()>, purpose: Open) -> io::Result<()> {
        let mut supervisor = accept(stream, call, self.supervisor.open(&purpose).await).await?;
        splice(stream, &mut supervisor).await
    }

    /// Only an attempt that has had a process counts: one that is still starting may yet be declined.
    fn find(&self, runner: &Runner, job: JobKey, task: Option<u32>) -> Option<FoundAttempt> {
        let mut running = runner.running().filter(|it| (it.job, it.task) == (job, task) && !it.is_placeholder());
        if let Some(&Attempt { claim, number, started, .. }) =
            running.find(|it| self.supervisor.handles().contains_key(&it.claim))
        {
            return Some(FoundAttempt { claim, attempt: number, started, ending: None });
        }
        let mut unsaved = runner.unsaved().iter().filter(|it| (it.job, it.task) == (job, task));
        let record = unsaved.rfind(|it| !it.outcome.cause.nothing_ran() && !it.is_placeholder).cloned();
        let EndedAttempt { claim, attempt, started, ended, outcome, .. } =
            record.or_else(|| self.store.last_attempt(job, task))?;
        Some(FoundAttempt { claim, attempt, started, ending: Some((ended, outcome)) })
    }

    fn signal(&self, &SignalJobs { ref targets, signal, reach }: &SignalJobs) -> Vec<bool> {
        let is_connected = self.supervisor.status().pid.is_some();
        let send = |&(job, task): &(JobKey, Option<u32>)| {
            let is_meant = |it: &&Attempt| it.job == job && (task.is_none() || it.task == task);
            let runs: Vec<_> =
                self.core.read(|peer| peer.runner().running().filter(is_meant).map(|it| it.claim.0).collect());
            self.supervisor.send(runs.iter().map(|&run| Command::Signal { run, signal, reach }));
            !runs.is_empty() && is_connected
        };
        targets.iter().map(send).collect()
    }

    async fn checkup(&self, caller: NodeId, names: &[String]) -> Checkup {
        let (wall, began) = (clock::wall(), Instant::now());
        let (reached, uids) = tokio::join!(self.probe(caller), join_all(names.iter().cloned().map(users::uid_named)));
        Checkup { wall, took: began.elapsed(), uids, can_dial: !reached.is_empty() }
    }

    async fn probe(&self, other: NodeId) -> Vec<IpAddr> {
        let dial = |address: SocketAddr| async move {
            matches!(timeout(DIAL_LIMIT, TcpStream::connect(address)).await, Ok(Ok(_))).then(|| address.ip())
        };
        join_all(self.rpc.addresses_of(other).await.into_iter().map(dial)).await.into_iter().flatten().collect()
    }
}

/// Tells the caller whether its stream goes on, and returns the other end if it does.
async fn accept<T>(stream: &mut impl Pipe, call: &impl Call<Reply = ()>, opened: Result<T>) -> io::Result<T> {
    reply(stream, call, opened.as_ref().map(drop).map_err(Error::clone)).await?;
    opened.map_err(io::Error::other)
}
