//! What one daemon asks of another outside the peer's protocol: a job's output, its terminal, its steps, and a check-up.
//!
//! The asking node has already checked who its client is. Members trust each other.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use peerq_api::SlotRequest;
use peerq_gossip::{NodeId, WallTime};
use peerq_net::{Search, read_frame, write_frame};
use peerq_placement::model::{ClaimId, Dialect, JobInfo, JobKey, JobNumber, Outcome, User};
use peerq_supervisor::{
    protocol::{self, Open},
    step::StepKey,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    task::spawn_local,
    time::timeout,
};

use crate::{clock, history, node::Node, ports, scripts, step_context, step_slots, supervision, users};

const CALL_BYTES: usize = 256 << 10;
/// Time enough to notice that a link has gone silent, and to find another route.
const CALL_LIMIT: Duration = Duration::from_secs(12);
/// How long a runner waits for a task that gossip says it has, and that has no process yet.
const START_WAIT: Duration = Duration::from_secs(1);
const DIAL_LIMIT: Duration = Duration::from_secs(2);
const SPLICE_BYTES: usize = 64 << 10;

pub trait Pipe: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Pipe for T {}

#[derive(Serialize, Deserialize)]
pub enum Call {
    /// Answered by the task's last attempt on that node, as an `Option<Found>`.
    Find {
        job: JobKey,
        task: Option<u32>,
        is_expected: bool,
    },
    /// These six are answered by a `Result<(), String>`, and then go on as a stream.
    Read {
        info: Arc<JobInfo>,
        task: Option<u32>,
        runner: String,
        offset: u64,
        follow: Option<ClaimId>,
    },
    Attach(ClaimId, u64),
    Step {
        key: StepKey,
        is_new: bool,
    },
    StepSlots(ClaimId, SlotRequest),
    Forward(User, u16),
    Fetch(Arc<JobInfo>, protocol::Wanted),
    /// Answered by an `Option<Site>`.
    StepContext(ClaimId, Option<Dialect>),
    /// Answered by whether the supervisor was told.
    EndStep(StepKey),
    /// Answered by the addresses of that node to which a connection could be made, as a `Vec<IpAddr>`.
    Reach(NodeId),
    /// Answered by a [`Checkup`].
    Checkup {
        users: Vec<String>,
    },
    /// Answered by the script of an array that was submitted there, as an `Option<Arc<Payload>>`.
    Recall(JobNumber),
    /// Answered by whether anything of each job or task runs there, as a `Vec<bool>`.
    Signal {
        targets: Vec<(JobKey, Option<u32>)>,
        signal: i32,
        reach: protocol::Reach,
    },
    History(history::Question),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Found {
    pub claim: ClaimId,
    pub attempt: u32,
    pub started: WallTime,
    /// `None` while it runs.
    pub ending: Option<(WallTime, Outcome)>,
}

#[derive(Serialize, Deserialize)]
pub struct Checkup {
    pub wall: WallTime,
    /// How long after reading its clock the node answered.
    pub took: Duration,
    pub uids: Vec<Result<Option<u32>, String>>,
    /// Whether it could make a connection of its own to the caller's port.
    pub can_dial: bool,
}

/// Returns the answer, and the stream for whatever follows it. A node may call itself.
///
/// A call to a node that is down fails soon, so there is no need to ask first.
pub async fn call<T: DeserializeOwned>(node: &Rc<Node>, to: NodeId, call: &Call) -> io::Result<(T, Box<dyn Pipe>)> {
    let asking = async {
        let mut stream: Box<dyn Pipe> = if to == node.id {
            let (near, far) = tokio::io::duplex(SPLICE_BYTES);
            spawn_local(answer(node.clone(), to, far));
            Box::new(near)
        } else {
            let search = if is_down(node, to) { Search::Quick } else { Search::Thorough };
            Box::new(node.caller.call(to, search).await?)
        };
        write_frame(&mut stream, call).await?;
        Ok((read_frame(&mut stream, peerq_api::MAX_REQUEST_BYTES).await?, stream))
    };
    timeout(CALL_LIMIT, asking).await?
}

/// A node that only this one cannot hear is not down: it refutes the report through the others.
fn is_down(node: &Node, other: NodeId) -> bool {
    let peer = node.peer.borrow();
    let (gossip, members) = (peer.gossip(), peer.gossip().members());
    !gossip.is_up(other) && (members.verdict(other).down || !members.is_current(other))
}

pub async fn answer(node: Rc<Node>, from: NodeId, mut stream: impl Pipe) {
    // A relay may not have heard yet that the caller was revoked.
    if from != node.id && node.peer.borrow().gossip().members().removal(from).is_some() {
        return;
    }
    let Ok(Ok(call)) = timeout(CALL_LIMIT, read_frame(&mut stream, CALL_BYTES)).await else { return };
    let answered = match call {
        Call::Find { job, task, is_expected } => {
            let is_here = || find(&node, job, task).is_some();
            node.until(if is_expected { START_WAIT } else { Duration::ZERO }, is_here).await;
            write_frame(&mut stream, &find(&node, job, task)).await
        }
        Call::Read { info, task, runner, offset, follow } => {
            let user = info.user.clone();
            let path = info.output_path(task, &runner).unwrap_or_default().into();
            relay(&node, &Open::Read { user, path, offset, follow: follow.map(|claim| claim.0) }, &mut stream).await
        }
        Call::Attach(claim, client) => relay(&node, &Open::Attach { run: claim.0, client }, &mut stream).await,
        Call::StepSlots(claim, order) => match write_frame(&mut stream, &Ok::<(), String>(())).await {
            Ok(()) => step_slots::serve(&node, claim, order, &mut stream).await,
            failed => failed,
        },
        Call::Fetch(info, wanted) => {
            let user = info.user.clone();
            relay(&node, &Open::Fetch { user, folder: info.request.workdir.clone(), wanted }, &mut stream).await
        }
        Call::Forward(user, port) => ports::forward(&user, port, &mut stream).await,
        Call::StepContext(claim, dialect) => {
            write_frame(&mut stream, &step_context::describe(&node, claim, dialect)).await
        }
        Call::Recall(number) => write_frame(&mut stream, &scripts::recall(&node, number)).await,
        Call::Step { key, is_new } => relay(&node, &Open::Step { key, is_new }, &mut stream).await,
        Call::EndStep(key) => {
            write_frame(&mut stream, &supervision::open(&node, &Open::EndStep(key)).await.is_ok()).await
        }
        Call::Signal { targets, signal, reach } => {
            let arrived: Vec<bool> = targets.into_iter().map(|it| send_signal(&node, it, signal, reach)).collect();
            write_frame(&mut stream, &arrived).await
        }
        Call::History(question) => history::answer(&node, question, &mut stream).await,
        Call::Reach(other) => write_frame(&mut stream, &reach(&node, other).await).await,
        Call::Checkup { users } => write_frame(&mut stream, &checkup(&node, from, users).await).await,
    };
    answered.unwrap_or_else(|error| tracing::debug!("a call from {from}: {error}"));
}

/// Copies both ways until each has ended. The sizes of its buffers are the only memory that a slow reader costs.
pub async fn splice(near: &mut impl Pipe, far: &mut impl Pipe) -> io::Result<()> {
    let ((mut from_near, mut to_near), (mut from_far, mut to_far)) = (tokio::io::split(near), tokio::io::split(far));
    // A failure in one direction must not cut off what is still on its way in the other.
    let (inward, outward) = tokio::join!(pour(&mut from_near, &mut to_far), pour(&mut from_far, &mut to_near));
    inward.and(outward)
}

async fn pour(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let copied = tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(SPLICE_BYTES, from), to).await;
    copied.and(to.shutdown().await)
}

async fn relay(node: &Node, purpose: &Open, stream: &mut impl Pipe) -> io::Result<()> {
    let opened = supervision::open(node, purpose).await;
    let verdict = opened.as_ref().map(drop).map_err(|error| format!("its supervisor does not answer: {error}"));
    write_frame(stream, &verdict).await?;
    splice(stream, &mut opened?).await
}

/// Only an attempt that has had a process counts: one that is still starting may yet be declined.
fn find(node: &Node, job: JobKey, task: Option<u32>) -> Option<Found> {
    let (peer, supervisor) = (node.peer.borrow(), node.supervisor.borrow());
    let mut running = peer.runner().running().filter(|it| (it.job, it.task) == (job, task) && !it.is_placeholder());
    if let Some(attempt) = running.find(|it| supervisor.handles.contains_key(&it.claim)) {
        return Some(Found { claim: attempt.claim, attempt: attempt.number, started: attempt.started, ending: None });
    }
    let mut unsaved = peer.runner().unsaved().iter().filter(|it| (it.job, it.task) == (job, task));
    let record = unsaved.rfind(|it| !it.outcome.cause.nothing_ran() && !it.is_placeholder).cloned();
    let record = record.or_else(|| node.store.borrow().last_attempt(job, task))?;
    Some(Found {
        claim: record.claim,
        attempt: record.attempt,
        started: record.started,
        ending: Some((record.ended, record.outcome)),
    })
}

fn send_signal(node: &Node, (job, task): (JobKey, Option<u32>), signal: i32, reach: protocol::Reach) -> bool {
    let (peer, mut supervisor) = (node.peer.borrow(), node.supervisor.borrow_mut());
    let attempts = peer.runner().running().filter(|it| it.job == job && (task.is_none() || it.task == task));
    let runs: Vec<_> = attempts.map(|attempt| attempt.claim.0).collect();
    runs.iter().for_each(|&run| supervisor.order(&protocol::Command::Signal { run, signal, reach }));
    supervisor.flush();
    !runs.is_empty() && supervisor.pid.is_some()
}

async fn checkup(node: &Node, caller: NodeId, users: Vec<String>) -> Checkup {
    let (wall, began) = (clock::wall(), std::time::Instant::now());
    let (reached, uids) = tokio::join!(reach(node, caller), join_all(users.into_iter().map(users::uid_named)));
    Checkup { wall, took: began.elapsed(), uids, can_dial: !reached.is_empty() }
}

/// A member that announces only a name is at whatever that name resolves to here.
pub async fn addresses_of(node: &Node, other: NodeId) -> Vec<SocketAddr> {
    let contact = {
        let peer = node.peer.borrow();
        let members = peer.gossip().members();
        members.get(other).map(|member| crate::addresses::contact(members, member))
    };
    match contact.as_ref().map(|contact| (&contact.addresses[..], contact.hosts.first())) {
        Some(([], Some(host))) => peerq_net::resolve(host).await,
        _ => contact.map(|contact| contact.addresses).unwrap_or_default(),
    }
}

async fn reach(node: &Node, other: NodeId) -> Vec<IpAddr> {
    let dial = |address: SocketAddr| async move {
        matches!(timeout(DIAL_LIMIT, TcpStream::connect(address)).await, Ok(Ok(_))).then(|| address.ip())
    };
    join_all(addresses_of(node, other).await.into_iter().map(dial)).await.into_iter().flatten().collect()
}
