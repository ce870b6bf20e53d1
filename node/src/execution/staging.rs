//! Gets an attempt's payload ready between its grant and its launch. Its lease is renewed meanwhile, as if it ran.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc, time::Duration};

use futures::{TryStreamExt, future::try_join_all};
use peerq_model::{BlobRef, Cause, ClaimId, Error, ErrorKind, Payload, Result};
use peerq_placement::{Input, Launch};
use tokio::{
    task::spawn_local,
    time::{Instant, sleep},
};

use super::Supervisor;
use crate::{
    core::Core,
    payloads::{BlobKey, BlobKind, Bytes, Payloads},
};

/// How long the nodes that have a payload may be out of reach before this one declines the job.
const REACH_LIMIT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How often it is seen whether a staged attempt still waits for its launch.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

type Blobs = BTreeMap<BlobRef, Bytes>;

pub struct Stager {
    core: Core,
    payloads: Rc<Payloads>,
    supervisor: Rc<Supervisor>,
    staged: RefCell<BTreeMap<ClaimId, Blobs>>,
}

impl Stager {
    pub fn start(core: Core, payloads: Rc<Payloads>, supervisor: Rc<Supervisor>) -> Rc<Self> {
        let this = Rc::new(Self { core, payloads, supervisor, staged: RefCell::default() });
        let stager = this.clone();
        spawn_local(async move {
            loop {
                sleep(10 * LOOK_INTERVAL).await;
                stager.staged.borrow_mut().retain(|&claim, _| stager.is_waiting(claim));
            }
        });
        this
    }

    /// Stages an attempt at once if all that it needs is in memory, as it is for an array's later tasks.
    /// It is called within a commit, so it must not read the peer.
    pub fn probe(self: &Rc<Self>) -> Rc<dyn Fn(&Launch) -> bool> {
        let this = self.clone();
        Rc::new(move |launch| {
            let remembered = |key: BlobKey| Some((key.blob, this.payloads.remembered(key)?));
            let blobs = keys_of(launch).map(remembered).collect::<Option<Blobs>>();
            let blobs = blobs.filter(|_| launch.payload.bundle.is_none());
            blobs.map(|blobs| this.staged.borrow_mut().insert(launch.claim, blobs)).is_some()
        })
    }

    pub fn stage(self: &Rc<Self>, launch: Box<Launch>) {
        let (this, claim) = (self.clone(), launch.claim);
        spawn_local(async move {
            let given_up = async {
                while this.is_waiting(claim) {
                    sleep(LOOK_INTERVAL).await;
                }
            };
            let staged = tokio::select! { staged = this.prepare(&launch) => staged, () = given_up => return };
            let staged = staged.map(|blobs| drop(this.staged.borrow_mut().insert(claim, blobs)));
            this.core.send(Input::Staged(claim, staged));
        });
    }

    /// If there is none to be had, it ends the attempt.
    pub fn take(&self, launch: &Launch) -> Option<Payload> {
        let blobs = self.staged.borrow_mut().remove(&launch.claim).unwrap_or_default();
        let read =
            |blob| blobs.get(&blob).map(|bytes| bytes.to_vec()).ok_or_else(|| Error::failed("it was not fetched"));
        let payload = launch.payload.join(read).inspect_err(|error| {
            let cause = Cause::Declined(format!("its script or environment cannot be read: {}", error.cause));
            self.core.send(Input::Ended(launch.claim, cause.into(), None));
        });
        payload.ok()
    }

    async fn prepare(&self, launch: &Launch) -> Result<Blobs, Cause> {
        let (info, deadline) = (&launch.info, Instant::now() + REACH_LIMIT);
        let read = async |key: BlobKey| loop {
            match self.payloads.read_for(launch.job, key).await {
                Err(error) if Instant::now() < deadline && !self.is_final(launch, &error) => {
                    sleep(RETRY_INTERVAL).await
                }
                read => return read.map(|bytes| (key.blob, bytes)).map_err(declined),
            }
        };
        let blobs = try_join_all(keys_of(launch).map(read)).await?;
        if let Some(bundle) = launch.payload.bundle {
            let pieces = self.payloads.pieces(launch.job, info.user.uid, bundle).map_err(declined);
            self.supervisor.unpack(&info.user, &info.request.workdir, pieces).await?;
        }
        Ok(blobs.into_iter().collect())
    }

    /// A grant can overtake the gossip that says who has its payload.
    fn is_final(&self, launch: &Launch, error: &Error) -> bool {
        error.kind != ErrorKind::Unavailable && self.core.job(launch.job).is_some()
    }

    fn is_waiting(&self, claim: ClaimId) -> bool {
        self.core.read(|peer| peer.runner().attempt(claim).is_some_and(|it| it.outcome.is_none() && !it.is_launched()))
    }
}

fn keys_of(launch: &Launch) -> impl Iterator<Item = BlobKey> {
    BlobKey::named_by(launch.info.user.uid, &launch.payload).filter(|key| key.kind != BlobKind::Manifest)
}

fn declined(error: Error) -> Cause {
    Cause::Declined(error.cause)
}
