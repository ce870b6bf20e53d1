//! The daemon's end of its supervisor: it starts one when there is none, gives it orders, and hears how jobs end.

mod watchdog;

use std::{collections::BTreeMap, io, mem, process::Stdio, rc::Rc, time::Duration};

use peerq_gossip::codec;
use peerq_net::{read_frame, write_frame};
use peerq_placement::{
    Epoch, Hold, Input,
    model::{self, ClaimId},
    policy::listed,
};
use peerq_supervisor::{
    Fallback,
    protocol::{
        Cause, Command, Ending, Event, Fault, Gap, Handle, Hello, MAX_CONTROL_FRAME_BYTES, Open, Outcome, State,
        Status, Withheld,
    },
};
use tokio::{
    io::{AsyncWriteExt, BufReader},
    net::UnixStream,
    sync::{mpsc, oneshot},
    task::spawn_local,
    time::sleep,
};

use crate::{
    devices,
    node::Node,
    suspension::{self, Answer},
};

/// The hidden verb by which the binary becomes a supervisor.
pub const SUPERVISE_VERB: &str = "supervise";

const CONNECT_RETRY: Duration = Duration::from_millis(5);
/// Tries to connect after each start of a supervisor.
const CONNECT_TRIES: u32 = 200;
/// After a supervisor that went without greeting, so that one which cannot start is not started without pause.
const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// Batches of orders that a stalled supervisor may leave unread. Past it the connection is dropped, and `Hello` sorts
/// out what happened.
const MAX_UNREAD: usize = 4096;

#[derive(Default)]
pub struct Supervision {
    /// `None` while none is connected or known to be stalled.
    pub pid: Option<u32>,
    pub is_stalled: bool,
    /// It is from an earlier release. It keeps the jobs that it has, gets no new one, and is replaced once they have ended.
    pub is_outdated: bool,
    pub not_enforced: Vec<Gap>,
    pub fences_devices: bool,
    /// What last went wrong in starting it, or in clearing up after a job.
    pub trouble: Option<String>,
    /// The runs that have a process.
    pub handles: BTreeMap<ClaimId, Handle>,
    orders: Vec<u8>,
    connection: Option<Connection>,
    /// Whether it has sent anything since the watchdog last looked.
    has_spoken: bool,
    fallback: Fallback,
    is_dismissed: bool,
}

/// Dropping it ends the conversation at once, even in the middle of a write.
struct Connection {
    writer: mpsc::Sender<Vec<u8>>,
    _hang_up: oneshot::Sender<()>,
}

impl Supervision {
    /// Without a connection the order is lost. The next `Hello` then shows what is missing.
    pub fn order(&mut self, command: &Command) {
        if let (&Command::Unpin { run, deadline, .. }, true) = (command, self.is_outdated) {
            return self.order(&Command::Extend { run, deadline: Some(deadline) });
        }
        self.fallback.note(command, self.connection.is_some());
        if self.connection.is_some() {
            self.orders.extend(codec::frame(command));
        }
    }

    pub fn flush(&mut self) {
        if !self.orders.is_empty() {
            let orders = mem::take(&mut self.orders);
            self.connection.take_if(|connection| connection.writer.try_send(orders).is_err());
        }
    }

    /// It goes once it holds no job.
    pub fn dismiss(&mut self) {
        self.is_dismissed = true;
        self.order(&Command::Shutdown);
        self.flush();
    }

    pub fn freeze(&mut self, claim: ClaimId) {
        let by_table = self.fallback.freeze(claim.0);
        if let Err(error) = self.handles.get(&claim).map_or(by_table, peerq_supervisor::freeze) {
            tracing::warn!("cannot freeze a job whose lease has run out: {error}");
        }
    }
}

pub async fn keep_connected(node: Rc<Node>) {
    spawn_local(watchdog::watch(node.clone()));
    while !node.supervisor.borrow().is_dismissed {
        let mut has_greeted = false;
        if let Ok(stream) = connect_or_start(&node).await {
            let ended = converse(&node, stream).await;
            let mut supervisor = node.supervisor.borrow_mut();
            has_greeted = supervisor.pid.take().is_some();
            if has_greeted && !supervisor.is_dismissed && !supervisor.is_stalled && !supervisor.is_outdated {
                tracing::warn!(
                    "lost the supervisor ({}); starting another",
                    ended.err().map_or("stalled".into(), |it| it.to_string())
                );
            }
            supervisor.connection = None;
            supervisor.orders.clear();
            supervisor.fallback.close();
            node.give(Input::Unsupervised);
        }
        let is_failing = !has_greeted && node.supervisor.borrow().trouble.is_some();
        sleep(if is_failing { RESTART_PAUSE } else { CONNECT_RETRY }).await;
    }
}

pub async fn open(node: &Node, purpose: &Open) -> io::Result<UnixStream> {
    // The rest are for running jobs, which had better wait than fail.
    if node.supervisor.borrow().is_stalled && matches!(purpose, Open::Read { .. } | Open::Fetch { .. }) {
        return Err(io::Error::other("it has stalled\ntry: `peerq status`"));
    }
    let stream = peerq_supervisor::connect(&node.home.supervisor_dir)?;
    stream.set_nonblocking(true)?;
    let mut stream = UnixStream::from_std(stream)?;
    write_frame(&mut stream, purpose).await?;
    Ok(stream)
}

async fn connect_or_start(node: &Rc<Node>) -> io::Result<UnixStream> {
    let mut opened = open(node, &Open::Control).await;
    if opened.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::WouldBlock) {
        spawn_local(start(node.clone()));
    }
    for _ in 0..CONNECT_TRIES {
        if opened.is_ok() {
            break;
        }
        sleep(CONNECT_RETRY).await;
        opened = open(node, &Open::Control).await;
    }
    opened
}

async fn start(node: Rc<Node>) {
    // After an upgrade in place the old path names nothing, and the kernel still has the old file.
    let program = std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or_else(|| "/proc/self/exe".into());
    let mut command = crate::systemd::supervisor_command(&program);
    command.arg(SUPERVISE_VERB).arg(&node.home.supervisor_dir).current_dir("/").stdin(Stdio::null());
    let cause = match command.output().await {
        Ok(output) if output.status.code().is_none_or(|code| code == 0) => return,
        Ok(output) if output.stderr.is_empty() => format!("see {}", node.home.supervisor_dir.join("log").display()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_string(),
        Err(error) => error.to_string(),
    };
    let trouble = Some(format!("its supervisor cannot start: {cause}"));
    if mem::replace(&mut node.supervisor.borrow_mut().trouble, trouble.clone()) != trouble {
        tracing::error!("cannot start the supervisor: {cause}");
    }
    devices::publish_hardware(&node);
}

async fn converse(node: &Node, stream: UnixStream) -> io::Result<()> {
    let (reader, mut writer) = stream.into_split();
    let mut reader = BufReader::new(reader);
    let (orders, mut unwritten) = mpsc::channel::<Vec<u8>>(MAX_UNREAD);
    let (hello, is_outdated) = match read_frame(&mut reader, MAX_CONTROL_FRAME_BYTES).await? {
        Event::Hello(hello) => (hello, false),
        Event::OutdatedHello(hello) => (hello, true),
        _ => return Err(io::Error::other("it did not greet")),
    };
    node.supervisor.borrow_mut().is_outdated = is_outdated;
    let (_hang_up, hung_up) = oneshot::channel();
    node.supervisor.borrow_mut().connection = Some(Connection { writer: orders, _hang_up });
    on_hello(node, hello);
    let writing = async {
        while let Some(bytes) = unwritten.recv().await {
            writer.write_all(&bytes).await?;
        }
        Ok(())
    };
    let reading = async {
        loop {
            on_event(node, read_frame(&mut reader, MAX_CONTROL_FRAME_BYTES).await?);
            node.supervisor.borrow_mut().has_spoken = true;
        }
    };
    tokio::select! { _ = hung_up => Ok(()), result = writing => result, result = reading => result }
}

fn on_hello(node: &Node, hello: Hello) {
    {
        let mut supervisor = node.supervisor.borrow_mut();
        (supervisor.pid, supervisor.not_enforced) = (Some(hello.pid), hello.not_enforced);
        supervisor.fences_devices = hello.fences_devices;
        let survivors = listed(hello.survivors.iter().map(u32::to_string));
        supervisor.trouble =
            (!survivors.is_empty()).then(|| format!("processes {survivors} of lost jobs cannot be killed"));
        supervisor.handles.clear();
        supervisor.has_spoken = true;
        supervisor.fallback.close();
        if let Err(error) = supervisor.fallback.open(hello.pid) {
            tracing::warn!("cannot open the supervisor's run table, so its jobs must wait if it stalls: {error}");
        }
        let commands = supervisor.fallback.hand_back(node.peer.borrow().runner().next_claim().0);
        commands.iter().for_each(|command| supervisor.order(command));
    }
    watchdog::set_stalled(node, false);
    node.give(Input::Supervised(hello.runs.iter().map(|(run, _)| ClaimId(*run)).collect()));
    if node.supervisor.borrow().is_outdated {
        node.give(Input::Unsupervised);
        node.supervisor.borrow_mut().order(&Command::Shutdown);
    }
    for (run, state) in hello.runs {
        match state {
            State::Starting => {}
            State::Live { handle, .. } => on_event(node, Event::Started { run, handle }),
            State::Ended(ending) => on_event(node, Event::Ended { run, ending }),
        }
    }
    devices::fence_running_jobs(node);
    devices::publish_hardware(node);
}

fn on_event(node: &Node, event: Event) {
    match event {
        Event::Started { run, handle } | Event::Regrouped { run, handle } => {
            node.supervisor.borrow_mut().handles.insert(ClaimId(run), handle);
            node.give(Input::Started(ClaimId(run)));
            node.announce_change();
        }
        Event::Ended { run, ending } => {
            let claim = ClaimId(run);
            node.supervisor.borrow_mut().handles.remove(&claim);
            let mut outcome = outcome_of(&ending);
            let is_gang = || node.peer.borrow().runner().attempt(claim).is_some_and(|it| !it.peers.is_empty());
            if outcome.cause == model::Cause::Cancelled
                && is_gang()
                && node.supervisor.borrow().fallback.never_started(run)
            {
                // Its other nodes must not take it for a script that ran.
                outcome = model::Cause::Cancelled.into();
            }
            if let Some(usage) = &mut outcome.usage {
                usage.gpus = node.devices.borrow_mut().take_usage(claim, &node.peer.borrow());
            }
            let hold = match ending.withheld {
                None => devices::release(node, claim),
                Some(Withheld::Cleaning) => Some(Hold::Cleaning),
                Some(Withheld::Unkillable { pids }) => {
                    let pids = listed(pids.iter().map(u32::to_string));
                    Some(Hold::Quarantine(format!("process {pids} of an ended job cannot be killed")))
                }
            };
            if ending.was_warned {
                node.give(Input::Warned(claim));
            }
            node.give(Input::Ended(claim, outcome, hold));
        }
        Event::Released { run, trouble } => {
            trouble.iter().for_each(|trouble| tracing::warn!("after a job: {trouble}"));
            node.supervisor.borrow_mut().trouble = trouble.map(|trouble| format!("after its last job, {trouble}"));
            devices::publish_hardware(node);
            node.give(Input::Held(ClaimId(run), devices::release(node, ClaimId(run))));
        }
        Event::Frozen { .. } => tracing::warn!("froze a job whose lease ran out"),
        Event::Thawed { .. } => tracing::info!("thawed a job whose lease was renewed"),
        Event::Suspended { run } => suspension::on_answer(node, ClaimId(run), Answer::Suspended),
        Event::Resumed { run } => suspension::on_answer(node, ClaimId(run), Answer::Resumed),
        Event::Weighed { run, held_bytes } => suspension::on_answer(node, ClaimId(run), Answer::Weighed { held_bytes }),
        Event::Unpinned { run, token: [term, count] } => {
            node.give(Input::Unpinned(ClaimId(run), Epoch { term, count }))
        }
        Event::Hello(_) | Event::OutdatedHello(_) => {}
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
    };
    model::Outcome { cause, exit_code: Some(exit_code), usage: Some(usage.into()) }
}
