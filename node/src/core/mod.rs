//! The driver, which owns the peer, and the handle through which every service reads it and sends it inputs.
//!
//! A commit never yields, so every other task sees only state that is on disk, and whatever arrives during a sync
//! shares the next one.

pub mod clock;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use peerq_gossip::NodeId;
use peerq_model::{Error, ErrorKind, JobKey, PayloadRef, Result, Submission, Submitted, Summary, Token, User};
use peerq_placement::{Batch, Effect, HighWater, Input, Launch, Peer};
use tokio::{
    sync::{Notify, oneshot},
    time::{Instant, timeout},
};

/// A node that is shutting down waits this long to give up its votes.
pub const STOP_LIMIT: Duration = Duration::from_secs(30);

/// What a service may ask of the driver. It owns no service, so imports run one way.
#[derive(Clone)]
pub struct Core {
    id: NodeId,
    name: Rc<str>,
    /// Only the driver borrows it mutably.
    peer: Rc<RefCell<Peer>>,
    mailbox: Rc<Mailbox>,
}

/// What passes between the services and the driver.
#[derive(Default)]
struct Mailbox {
    inputs: RefCell<Vec<Input>>,
    /// Each waits to hear that its inputs were synced, or why they were not.
    writers: RefCell<Vec<oneshot::Sender<Result<()>>>>,
    job_watchers: RefCell<HashMap<JobKey, Rc<Notify>>>,
    submitters: RefCell<HashMap<Token, Vec<oneshot::Sender<Submitted>>>>,
    /// Set once the node is stopping: when to exit, whatever votes it still has.
    stop_deadline: Cell<Option<Instant>>,
    is_leaving: Cell<bool>,
    wake_driver: Notify,
    changed: Notify,
}

/// Keeps a stopping node from exiting until this is dropped, so that it can tell the others that it has left.
pub struct Leaving(Rc<Mailbox>);

impl Core {
    pub fn id(&self) -> NodeId {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The closure cannot yield to the driver, so it sees only committed state, and may itself use any service.
    pub fn read<T>(&self, look: impl FnOnce(&Peer) -> T) -> T {
        look(&self.peer.borrow())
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
        self.mailbox.inputs.borrow_mut().push(input);
        self.mailbox.wake_driver.notify_one();
    }

    /// Has the driver look again whether it may stop.
    pub fn wake_driver(&self) {
        self.mailbox.wake_driver.notify_one();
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
        self.mailbox.writers.borrow_mut().push(writer);
        self.mailbox.wake_driver.notify_one();
        let synced = synced.await.unwrap_or_else(|_| Err(Error::unavailable("it is stopping")));
        synced.map_err(|error| failure(&error.cause, "the change may or may not last"))
    }

    pub async fn submit(&self, user: User, submission: Box<Submission<PayloadRef>>) -> Result<Submitted> {
        let (reply, result) = oneshot::channel();
        self.mailbox.submitters.borrow_mut().entry(submission.token).or_default().push(reply);
        self.send(Input::Submit(user, submission));
        result.await.map_err(|_| Error::unavailable("the node is stopping"))
    }

    /// Checks after every commit or other change, so it is for short or rare waits. Returns whether the condition came true.
    pub async fn wait_until(&self, limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
        let waiting = async {
            while !holds() {
                self.mailbox.changed.notified().await;
            }
        };
        timeout(limit, waiting).await.is_ok()
    }

    /// Makes every [`Self::wait_until`] check again.
    pub fn notify_change(&self) {
        self.mailbox.changed.notify_waiters();
    }

    /// Checks only when this job changes. It fails if the job is pruned first, as when this node was long cut off.
    pub async fn wait_for_job(&self, job: &Arc<Summary>, holds: impl Fn(&Summary) -> bool) -> Result<Arc<Summary>> {
        loop {
            let latest = self.job(job.key).unwrap_or_else(|| job.clone());
            if holds(&latest) {
                return Ok(latest);
            } else if self.read(|peer| peer.gossip().state().queue.is_pruned(job.key.ledger)) {
                let cause = format!("job {} has ended, and has left the queue", job.info.number);
                return Err(Error::new(ErrorKind::UnknownJob, cause).remedy("the same command again"));
            }
            let changed = self.mailbox.job_watchers.borrow_mut().entry(job.key).or_default().clone();
            changed.notified().await;
        }
    }

    /// The first call starts an orderly stop, and the next cuts it short.
    pub fn stop_or_hurry(&self) {
        let grace = if self.is_stopping() { Duration::ZERO } else { STOP_LIMIT };
        self.mailbox.stop_deadline.set(Some(Instant::now() + grace));
        self.send(Input::Stop);
    }

    pub fn is_stopping(&self) -> bool {
        self.mailbox.stop_deadline.get().is_some()
    }

    pub fn begin_leaving(&self) -> Leaving {
        self.mailbox.is_leaving.set(true);
        Leaving(self.mailbox.clone())
    }

    pub fn is_leaving(&self) -> bool {
        self.mailbox.is_leaving.get()
    }
}

impl Drop for Leaving {
    fn drop(&mut self) {
        self.0.is_leaving.set(false);
        self.0.wake_driver.notify_one();
    }
}

/// Where commits are stored. It is called while the peer is being changed, so it must not hold a [`Core`].
pub trait Journal {
    /// All or nothing, and on disk when it returns.
    fn commit(&self, batch: &Batch) -> Result<()>;
    fn raise_high_water(&self, high_water: HighWater);
}

/// The only way to change the peer. One task owns it, so no reader can reach it.
pub struct Driver {
    core: Core,
    journal: Rc<dyn Journal>,
}

impl Driver {
    pub fn new(id: NodeId, name: String, peer: Peer, journal: Rc<dyn Journal>) -> Self {
        Self { core: Core { id, name: name.into(), peer: Rc::new(peer.into()), mailbox: Rc::default() }, journal }
    }

    pub fn core(&self) -> &Core {
        &self.core
    }

    pub fn check_payloads_with(&mut self, is_staged: Rc<dyn Fn(&Launch) -> bool>) {
        self.core.peer.borrow_mut().check_payloads_with(is_staged);
    }

    /// Commits the queued inputs and then `received`. With `saves_all`, changes that could wait are synced too.
    pub fn commit(&mut self, received: Vec<Input>, saves_all: bool) -> Vec<Effect> {
        let (inputs, writers) = (self.core.mailbox.inputs.take(), self.core.mailbox.writers.take());
        let (mut peer, now) = (self.core.peer.borrow_mut(), clock::now());
        // A write that repeats what gossip has just brought changes nothing, and must reach the disk all the same.
        if saves_all || !writers.is_empty() {
            peer.save_soon();
        }
        inputs.into_iter().chain(received).for_each(|input| peer.handle(now, input));
        let was_failing = peer.disk_failure().is_some();
        let mut has_written = false;
        let effects = peer.commit(now, |batch| {
            has_written = true;
            self.journal.commit(&batch)
        });
        if has_written && peer.disk_failure().is_none() {
            self.journal.raise_high_water(peer.high_water());
        }
        match peer.disk_failure() {
            Some(cause) if !was_failing => {
                tracing::error!("cannot write the store ({cause}); taking no jobs until it can")
            }
            None if was_failing => tracing::info!("the store can be written again"),
            _ => {}
        }
        let synced = peer.disk_failure().map_or(Ok(()), |cause| Err(Error::failed(cause)));
        writers.into_iter().for_each(|writer| drop(writer.send(synced.clone())));
        effects
    }

    /// Returns once an input is queued or the peer's next deadline is due.
    pub async fn wait_for_work(&self) {
        let idle = self.core.read(|peer| peer.next_deadline().since(clock::now().time));
        drop(timeout(idle, self.core.mailbox.wake_driver.notified()).await);
    }

    pub fn notify_job(&self, key: JobKey) {
        self.core.mailbox.job_watchers.borrow_mut().remove(&key).inspect(|changed| changed.notify_waiters());
    }

    pub fn answer_submit(&self, token: Token, result: &Submitted) {
        let submitters = self.core.mailbox.submitters.borrow_mut().remove(&token);
        submitters.into_iter().flatten().for_each(|submitter| drop(submitter.send(result.clone())));
    }

    /// `has_handed_over` is asked only once the votes have moved.
    pub fn may_stop(&self, has_handed_over: impl FnOnce() -> bool) -> bool {
        let is_ready = || self.core.read(Peer::is_ready_to_stop) && !self.core.is_leaving() && has_handed_over();
        self.core.mailbox.stop_deadline.get().is_some_and(|deadline| Instant::now() >= deadline || is_ready())
    }
}
