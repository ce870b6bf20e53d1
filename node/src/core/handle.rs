//! What a service may ask of the driver. It owns no service, so imports run one way.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use peerq_gossip::NodeId;
use peerq_model::{Error, ErrorKind, JobKey, Result, Submission, Submitted, Summary, Token, User};
use peerq_placement::{Input, Peer};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout},
};

/// A node that is shutting down waits this long to give up its votes.
pub const STOP_LIMIT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Core(pub(super) Rc<Inner>);

pub(super) struct Inner {
    id: NodeId,
    name: String,
    /// Only the driver borrows it mutably.
    pub peer: RefCell<Peer>,
    pub inputs: RefCell<Vec<Input>>,
    /// Each waits to hear that its inputs were synced, or why they were not.
    pub writers: RefCell<Vec<oneshot::Sender<Result<()>>>>,
    pub job_watchers: RefCell<HashMap<JobKey, Rc<Notify>>>,
    pub submitters: RefCell<HashMap<Token, Vec<oneshot::Sender<Submitted>>>>,
    /// Set once the node is stopping: when to exit, whatever votes it still has.
    pub stop_deadline: Cell<Option<Instant>>,
    pub is_leaving: Cell<bool>,
    pub wake_driver: Notify,
    changed: Notify,
}

/// Keeps a stopping node from exiting until this is dropped, so that it can tell the others that it has left.
pub struct Leaving(Core);

impl Core {
    pub(super) fn new(id: NodeId, name: String, peer: Peer) -> Self {
        Self(Rc::new(Inner {
            id,
            name,
            peer: peer.into(),
            inputs: RefCell::default(),
            writers: RefCell::default(),
            job_watchers: RefCell::default(),
            submitters: RefCell::default(),
            stop_deadline: Cell::default(),
            is_leaving: Cell::default(),
            wake_driver: Notify::new(),
            changed: Notify::new(),
        }))
    }

    pub fn id(&self) -> NodeId {
        self.0.id
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The closure cannot yield to the driver, so it sees only committed state, and may itself use any service.
    pub fn read<T>(&self, look: impl FnOnce(&Peer) -> T) -> T {
        look(&self.0.peer.borrow())
    }

    pub fn name_of(&self, node: NodeId) -> String {
        self.read(|peer| peer.gossip().members().name(node))
    }

    pub fn job(&self, key: JobKey) -> Option<Arc<Summary>> {
        self.read(|peer| peer.gossip().state().queue.get(key).cloned())
    }

    /// Whether, since it started, this node has learnt what its peers know, or has found that none answers.
    pub fn has_heard_peers(&self) -> bool {
        self.read(|peer| {
            peer.gossip().has_caught_up() || peer.gossip().watched().all(|it| peer.gossip().has_failed(it))
        })
    }

    /// Queues an input for the next commit.
    pub fn send(&self, input: Input) {
        self.0.inputs.borrow_mut().push(input);
        self.0.wake_driver.notify_one();
    }

    /// Sends an input, and returns once it is on disk.
    pub async fn write(&self, input: Input) -> Result<()> {
        self.write_all([input]).await
    }

    /// Sends the inputs to one commit, and returns once that very commit is on disk.
    pub async fn write_all(&self, inputs: impl IntoIterator<Item = Input>) -> Result<()> {
        let failure = |cause: &str, effect: &str| {
            Error::failed(format!("{} cannot write its store ({cause}), so {effect}", self.name()))
                .remedy("another node, or make room on its disk")
        };
        if let Some(cause) = self.read(|peer| peer.disk_failure().map(|cause| cause.to_string())) {
            return Err(failure(&cause, "nothing was changed"));
        }
        let (writer, synced) = oneshot::channel();
        inputs.into_iter().for_each(|input| self.send(input));
        self.0.writers.borrow_mut().push(writer);
        self.0.wake_driver.notify_one();
        let synced = synced.await.unwrap_or_else(|_| Err(Error::unavailable("it is stopping")));
        synced.map_err(|error| failure(&error.cause, "the change may or may not last"))
    }

    pub async fn submit(&self, user: User, submission: Box<Submission>) -> Result<Submitted> {
        let (reply, result) = oneshot::channel();
        self.0.submitters.borrow_mut().entry(submission.token).or_default().push(reply);
        self.send(Input::Submit(user, submission));
        result.await.map_err(|_| Error::unavailable("the node is stopping"))
    }

    /// Checks after every commit or other change, so it is for short or rare waits. Returns whether the condition came true.
    pub async fn wait_until(&self, limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
        let waiting = async {
            while !holds() {
                self.0.changed.notified().await;
            }
        };
        timeout(limit, waiting).await.is_ok()
    }

    /// Makes every [`Self::wait_until`] check again.
    pub fn notify_change(&self) {
        self.0.changed.notify_waiters();
    }

    /// Checks only when this job changes. It fails if the job is pruned first, as when this node was long cut off.
    pub async fn wait_for_job(&self, job: &Arc<Summary>, holds: impl Fn(&Summary) -> bool) -> Result<Arc<Summary>> {
        loop {
            let latest = self.job(job.key).unwrap_or_else(|| job.clone());
            if holds(&latest) {
                return Ok(latest);
            } else if self.read(|peer| peer.gossip().state().queue.is_pruned(job.key.ledger)) {
                let cause = format!("job {} has ended, and is no longer kept", job.info.number);
                return Err(Error::new(ErrorKind::UnknownJob, cause).remedy("`peerq history`"));
            }
            let changed = self.0.job_watchers.borrow_mut().entry(job.key).or_default().clone();
            changed.notified().await;
        }
    }

    /// The first call starts an orderly stop, and the next cuts it short.
    pub fn stop_or_hurry(&self) {
        let grace = if self.is_stopping() { Duration::ZERO } else { STOP_LIMIT };
        self.0.stop_deadline.set(Some(Instant::now() + grace));
        self.send(Input::Stop);
    }

    pub fn is_stopping(&self) -> bool {
        self.0.stop_deadline.get().is_some()
    }

    pub fn begin_leaving(&self) -> Leaving {
        self.0.is_leaving.set(true);
        Leaving(self.clone())
    }

    pub fn is_leaving(&self) -> bool {
        self.0.is_leaving.get()
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        self.0.0.is_leaving.set(false);
        self.0.0.wake_driver.notify_one();
    }
}
