//! What the daemon's tasks share, and how they reach the driver.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use peerq_gossip::NodeId;
use peerq_net::Caller;
use peerq_placement::{
    Input, Peer, Submission, Submitted,
    model::{JobKey, Summary, Token, User},
};
use tokio::{
    sync::{Mutex, Notify, oneshot},
    time::{Instant, timeout},
};

use crate::{
    config::Config, crowd::Crowd, devices::Devices, history::Sampler, identity::Identity, step_slots::StepSlots,
    store::Store, supervision::Supervision, suspension::Suspensions, users::Users,
};

/// A node that is shutting down waits this long to give up its votes.
pub const STOP_LIMIT: Duration = Duration::from_secs(30);

/// Waits to hear that its inputs were synced, or why they were not.
pub type Writer = oneshot::Sender<Result<(), String>>;

pub struct Home {
    pub dir: PathBuf,
    pub supervisor_dir: PathBuf,
    /// Whether it serves every local user, as only root's node can.
    pub is_shared: bool,
    pub is_private: bool,
}

pub struct Node {
    pub id: NodeId,
    pub home: Home,
    pub config: Config,
    pub caller: Caller,
    pub identity: RefCell<Identity>,
    /// Only the driver borrows it mutably.
    pub peer: RefCell<Peer>,
    pub store: RefCell<Store>,
    pub devices: RefCell<Devices>,
    pub supervisor: RefCell<Supervision>,
    pub suspensions: RefCell<Suspensions>,
    pub slots: StepSlots,
    pub sampler: RefCell<Sampler>,
    pub users: Users,
    pub crowd: Crowd,
    pub admissions: Mutex<()>,
    /// Once stopping: when to go, whatever votes it still has.
    pub stop_by: Cell<Option<Instant>>,
    /// Keeps a stopping node from going, while it has something left to say.
    pub is_leaving: Cell<bool>,
    pub wake: Notify,
    changed: Notify,
    inputs: RefCell<Vec<Input>>,
    writers: RefCell<Vec<Writer>>,
    job_watchers: RefCell<HashMap<JobKey, Rc<Notify>>>,
    submitters: RefCell<HashMap<Token, Vec<oneshot::Sender<Submitted>>>>,
}

impl Node {
    pub fn new(
        home: Home,
        identity: Identity,
        config: Config,
        peer: Peer,
        store: Store,
        devices: Devices,
        caller: Caller,
    ) -> Self {
        Self {
            id: identity.secret.key().id(),
            home,
            config,
            caller,
            identity: identity.into(),
            peer: peer.into(),
            store: store.into(),
            devices: devices.into(),
            supervisor: RefCell::default(),
            suspensions: Suspensions::new().into(),
            slots: StepSlots::new(),
            sampler: RefCell::default(),
            users: Users::default(),
            crowd: Crowd::of_member(),
            admissions: Mutex::default(),
            stop_by: Cell::default(),
            is_leaving: Cell::default(),
            wake: Notify::new(),
            changed: Notify::new(),
            inputs: RefCell::default(),
            writers: RefCell::default(),
            job_watchers: RefCell::default(),
            submitters: RefCell::default(),
        }
    }

    pub fn name(&self) -> String {
        self.identity.borrow().name.clone()
    }

    pub fn name_of(&self, node: NodeId) -> String {
        self.peer.borrow().gossip().members().name(node)
    }

    pub fn job(&self, key: JobKey) -> Option<Arc<Summary>> {
        self.peer.borrow().gossip().state().queue.get(key).cloned()
    }

    /// Whether, since it started, this node has learnt what its peers know, or has found that none answers.
    pub fn has_heard_peers(&self) -> bool {
        let peer = self.peer.borrow();
        let gossip = peer.gossip();
        gossip.has_caught_up() || gossip.watched().all(|other| gossip.has_failed(other))
    }

    /// Queues an input for the next commit.
    pub fn give(&self, input: Input) {
        self.inputs.borrow_mut().push(input);
        self.wake.notify_one();
    }

    /// Gives an input, and returns once it is on disk.
    pub async fn write(&self, input: Input) -> Result<(), String> {
        self.write_all([input].into_iter()).await
    }

    /// Gives the inputs to one commit, and returns once that very commit is on disk.
    pub async fn write_all(&self, inputs: impl Iterator<Item = Input>) -> Result<(), String> {
        let refusal = |cause: &str, effect: &str| {
            format!(
                "{} cannot write its store ({cause}), so {effect}\ntry: another node, or make room on its disk",
                self.name()
            )
        };
        if let Some(cause) = self.peer.borrow().disk_failure() {
            return Err(refusal(cause, "nothing was changed"));
        }
        let (writer, synced) = oneshot::channel();
        self.inputs.borrow_mut().extend(inputs);
        self.writers.borrow_mut().push(writer);
        self.wake.notify_one();
        let synced = synced.await.unwrap_or_else(|_| Err("it is stopping".into()));
        synced.map_err(|cause| refusal(&cause, "the change may or may not last"))
    }

    pub async fn submit(&self, user: User, submission: Box<Submission>) -> Option<Submitted> {
        let (reply, result) = oneshot::channel();
        self.submitters.borrow_mut().entry(submission.token).or_default().push(reply);
        self.give(Input::Submit(user, submission));
        result.await.ok()
    }

    /// Looks after every commit or other change, so it is for short or rare waits. Returns whether the condition came true.
    pub async fn until(&self, limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
        let waiting = async {
            while !holds() {
                self.changed.notified().await;
            }
        };
        timeout(limit, waiting).await.is_ok()
    }

    /// Looks only when this job changes. It fails if the job is pruned first, as when this node was long cut off.
    pub async fn until_job(
        &self,
        job: &Arc<Summary>,
        holds: impl Fn(&Summary) -> bool,
    ) -> Result<Arc<Summary>, String> {
        loop {
            let latest = self.job(job.key).unwrap_or_else(|| job.clone());
            if holds(&latest) {
                return Ok(latest);
            } else if self.peer.borrow().gossip().state().queue.is_pruned(job.key.ledger) {
                return Err(format!("job {} has ended, and is no longer kept\ntry: `peerq history`", job.info.number));
            }
            let changed = self.job_watchers.borrow_mut().entry(job.key).or_default().clone();
            changed.notified().await;
        }
    }

    /// The first call starts an orderly stop, and the next cuts it short.
    pub fn stop_or_hurry(&self) {
        let is_stopping = self.stop_by.get().is_some();
        self.stop_by.set(Some(Instant::now() + if is_stopping { Duration::ZERO } else { STOP_LIMIT }));
        self.give(Input::Stop);
    }

    /// Notes on disk that this node's key must not be used again.
    pub fn retire_key(&self, reason: &str) {
        let mut identity = self.identity.borrow_mut();
        identity.retired = Some(reason.into());
        identity.save(&self.store.borrow()).unwrap_or_else(|error| tracing::warn!("{error}"));
    }

    /// The queued inputs, and those who wait for their sync.
    pub fn take_inputs(&self) -> (Vec<Input>, Vec<Writer>) {
        (self.inputs.take(), self.writers.take())
    }

    /// Makes every [`Self::until`] look again. It says nothing about the disk.
    pub fn announce_change(&self) {
        self.changed.notify_waiters();
    }

    pub fn announce_job(&self, key: JobKey) {
        self.job_watchers.borrow_mut().remove(&key).inspect(|changed| changed.notify_waiters());
    }

    pub fn announce_submit(&self, token: Token, result: &Submitted) {
        for submitter in self.submitters.borrow_mut().remove(&token).unwrap_or_default() {
            drop(submitter.send(result.clone()));
        }
    }
}
