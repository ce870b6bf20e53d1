//! The daemon's end of its supervisor: commands to it, and what is known of it and its runs.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    io, mem,
    path::{Path, PathBuf},
    rc::Rc,
    time::Duration,
};

use futures::Stream;
use peerq_gossip::codec;
use peerq_model::{self as model, CAPABILITIES, ClaimId, Error, JobInfo, Result, User, text::listed};
use peerq_net::write_frame;
use peerq_placement::{Attempt, Peer};
use peerq_supervisor::{
    Fallback, LaunchedRun,
    protocol::{Cause, Command, Event, Handle, Hello, Limitation, Open},
};
use tokio::{
    net::UnixStream,
    sync::{mpsc, oneshot},
};

use super::unpack::Unpacking;

#[derive(Clone, Default)]
pub struct SupervisorStatus {
    /// `None` while none is connected or known to be stalled.
    pub pid: Option<u32>,
    pub is_stalled: bool,
    /// Those that it shares with this daemon. It outlives an upgrade, so it may have fewer.
    pub capabilities: BTreeSet<String>,
    pub not_enforced: Vec<Limitation>,
    pub fences_devices: bool,
    /// What last went wrong in starting it, or in clearing up after a job.
    pub trouble: Option<String>,
}

pub struct Supervisor {
    dir: PathBuf,
    link: RefCell<Link>,
    unpacking: Unpacking,
}

#[derive(Default)]
struct Link {
    status: SupervisorStatus,
    handles: Rc<BTreeMap<ClaimId, Handle>>,
    /// The framed commands that the next flush writes.
    queued: Vec<u8>,
    connection: Option<Connection>,
    /// Whether it has sent anything since the watchdog last looked.
    was_heard: bool,
    fallback: Fallback,
    is_dismissed: bool,
}

/// Dropping it closes the connection at once, even in the middle of a write.
pub(super) struct Connection {
    pub writer: mpsc::Sender<Vec<u8>>,
    pub _hang_up: oneshot::Sender<()>,
}

impl Link {
    fn queue(&mut self, command: &Command) {
        self.fallback.note(command, self.connection.is_some());
        if self.connection.is_some() {
            self.queued.extend(codec::frame(command));
        }
    }
}

impl Supervisor {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, link: RefCell::default(), unpacking: Unpacking::new() }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn status(&self) -> SupervisorStatus {
        self.link.borrow().status.clone()
    }

    pub fn fences_devices(&self) -> bool {
        self.link.borrow().status.fences_devices
    }

    /// The runs that have a process.
    pub fn handles(&self) -> Rc<BTreeMap<ClaimId, Handle>> {
        self.link.borrow().handles.clone()
    }

    /// Without a connection the command is lost. The next `Hello` then shows what is missing.
    pub fn queue(&self, command: &Command) {
        self.link.borrow_mut().queue(command);
    }

    pub fn flush(&self) {
        let mut link = self.link.borrow_mut();
        if !link.queued.is_empty() {
            let queued = mem::take(&mut link.queued);
            link.connection.take_if(|connection| connection.writer.try_send(queued).is_err());
        }
    }

    pub fn send(&self, commands: impl IntoIterator<Item = Command>) {
        commands.into_iter().for_each(|command| self.queue(&command));
        self.flush();
    }

    /// It exits once it holds no job, and no other is started.
    pub fn dismiss(&self) {
        self.link.borrow_mut().is_dismissed = true;
        self.send([Command::Shutdown]);
    }

    pub fn freeze(&self, claim: ClaimId) {
        let mut link = self.link.borrow_mut();
        let by_table = link.fallback.freeze(claim.0);
        if let Err(error) = link.handles.get(&claim).map_or(by_table, peerq_supervisor::freeze) {
            tracing::warn!("cannot freeze a job whose lease has run out: {error}");
        }
    }

    pub async fn open(&self, purpose: &Open) -> Result<UnixStream> {
        let failure = |cause: &dyn Display| Error::unavailable(cause).within("its supervisor does not answer");
        // The rest are for running jobs, which had better wait than fail.
        if self.link.borrow().status.is_stalled && matches!(purpose, Open::Read { .. } | Open::Fetch { .. }) {
            return Err(failure(&"it has stalled").remedy("`peerq status`"));
        }
        self.connect(purpose).await.map_err(|error| failure(&error))
    }

    /// Makes a job's folder from the pieces of its `--send`, which are not polled if the folder is there already.
    /// Dropping the future gives up, and what was unpacked so far is removed.
    pub async fn unpack(
        &self,
        user: &User,
        folder: &[u8],
        pieces: impl Stream<Item = Result<Vec<u8>, model::Cause>>,
    ) -> Result<(), model::Cause> {
        self.unpacking.run(async |purpose| self.connect(purpose).await, user, folder, pieces).await
    }

    pub(super) async fn connect(&self, purpose: &Open) -> io::Result<UnixStream> {
        let stream = peerq_supervisor::connect(&self.dir)?;
        stream.set_nonblocking(true)?;
        let mut stream = UnixStream::from_std(stream)?;
        write_frame(&mut stream, purpose).await?;
        Ok(stream)
    }

    pub(super) fn is_dismissed(&self) -> bool {
        self.link.borrow().is_dismissed
    }

    pub(super) fn on_connected(&self, connection: Connection, hello: &Hello, next_claim: ClaimId) {
        let mut link = self.link.borrow_mut();
        let survivors = listed(hello.survivors.iter().map(u32::to_string));
        link.status = SupervisorStatus {
            pid: Some(hello.pid),
            is_stalled: link.status.is_stalled,
            capabilities: hello.capabilities.iter().filter(|it| CAPABILITIES.contains(&it.as_str())).cloned().collect(),
            not_enforced: hello.not_enforced.clone(),
            fences_devices: hello.fences_devices,
            trouble: (!survivors.is_empty()).then(|| format!("processes {survivors} of lost jobs cannot be killed")),
        };
        (link.connection, link.handles, link.was_heard) = (Some(connection), Rc::default(), true);
        link.fallback.close();
        if let Err(error) = link.fallback.open(hello.pid) {
            tracing::warn!("cannot open the supervisor's run table, so its jobs must wait if it stalls: {error}");
        }
        link.fallback.hand_back(next_claim.0).iter().for_each(|command| link.queue(command));
    }

    pub(super) fn on_disconnected(&self) {
        let mut link = self.link.borrow_mut();
        (link.status.pid, link.connection) = (None, None);
        link.queued.clear();
        link.fallback.close();
    }

    pub(super) fn set_handle(&self, claim: ClaimId, handle: Handle) {
        Rc::make_mut(&mut self.link.borrow_mut().handles).insert(claim, handle);
    }

    pub(super) fn remove_handle(&self, claim: ClaimId) {
        Rc::make_mut(&mut self.link.borrow_mut().handles).remove(&claim);
    }

    pub(super) fn never_started(&self, claim: ClaimId) -> bool {
        self.link.borrow().fallback.never_started(claim.0)
    }

    /// Returns whether that is a change.
    pub(super) fn set_trouble(&self, trouble: Option<String>) -> bool {
        mem::replace(&mut self.link.borrow_mut().status.trouble, trouble.clone()) != trouble
    }

    /// Returns the earlier value.
    pub(super) fn set_heard(&self, was_heard: bool) -> bool {
        mem::replace(&mut self.link.borrow_mut().was_heard, was_heard)
    }

    /// Returns whether that is a change.
    pub(super) fn set_stalled(&self, is_stalled: bool) -> bool {
        let mut link = self.link.borrow_mut();
        let has_changed = mem::replace(&mut link.status.is_stalled, is_stalled) != is_stalled;
        // Commands no longer pile up, and the `Hello` on the next connection shows what became of each run.
        link.connection.take_if(|_| is_stalled && has_changed);
        has_changed
    }

    /// Does a silent supervisor's most urgent work through its run table, and returns the events that it would have sent.
    pub(super) fn stand_in(&self, pid: u32, peer: &Peer) -> Vec<Event> {
        let runner = peer.runner();
        let link = &mut *self.link.borrow_mut();
        if link.connection.is_some() {
            return Vec::new();
        }
        if let Err(error) = link.fallback.open(pid).and_then(|()| link.fallback.enforce_leases()) {
            tracing::debug!("cannot enforce leases without the supervisor: {error}");
        }
        if !link.status.is_stalled {
            return Vec::new();
        }
        link.status.pid = Some(pid);
        let runs: Vec<LaunchedRun> =
            runner.running().filter(|it| it.is_launched()).map(|it| launched(peer, it)).collect();
        let mut events = link.fallback.supervise(runner.next_claim().0, &runs);
        events.retain(|it| !matches!(it, Event::Started { run, .. } if link.handles.contains_key(&ClaimId(*run))));
        events
    }
}

/// The command that ends a run for breaking a rule, and says so in its output.
pub(super) fn stop_for_policy(claim: ClaimId, reason: String) -> Command {
    let line = Some(format!("peerq: the job is ended: {reason}"));
    Command::Stop { run: claim.0, line, cause: Cause::Policy(reason) }
}

/// A job can only shorten the cluster's.
pub(super) fn grace_of(peer: &Peer, job: &JobInfo) -> Duration {
    job.request.grace.unwrap_or(Duration::MAX).min(peer.gossip().state().settings.grace())
}

fn launched(peer: &Peer, attempt: &Attempt) -> LaunchedRun {
    let request = &attempt.info.request;
    LaunchedRun {
        run: attempt.claim.0,
        time_limit: request.class.time_limit,
        warning: request.warning,
        grace: grace_of(peer, &attempt.info),
        is_placeholder: attempt.is_placeholder(),
    }
}
