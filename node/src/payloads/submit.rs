//! Makes a new job's payload as durable as the job will be, before the job exists and again before it is acknowledged.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    fmt, io,
    pin::pin,
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use peerq_gossip::NodeId;
use peerq_model::{Error, ErrorKind, Keepers, PayloadRef, Result, Submission, Submitted, User, text::size_text};
use peerq_net::{read_frame, write_frame};
use peerq_placement::{Peer, SECOND_COPY_WAIT};
use tokio::{
    io::AsyncReadExt,
    time::{Instant, sleep, timeout},
};

use super::{
    BlobKey, Bytes, Payloads,
    fetcher::Sources,
    files,
    keeping::holders,
    links::verified,
    store::{PROMISE, SMALL_BYTES},
    sweep::Reason,
};
use crate::cluster::{
    calls::payloads::{HoldPayload, HoldStep},
    rpc::{Pipe, reply},
};

/// A submit is refused once no copy has got any further for this long.
const STALL_LIMIT: Duration = Duration::from_secs(8);
/// Files come in pieces, one of which may take this long on a slow link.
const FILES_STALL_LIMIT: Duration = Duration::from_secs(60);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// How often a keeper says how far it is, and how long its silence may last.
const STEP_INTERVAL: Duration = Duration::from_secs(1);
const STEP_LIMIT: Duration = Duration::from_secs(10);
/// Well within the time for which a client waits for a word.
const REMARK_INTERVAL: Duration = Duration::from_secs(8);
/// A promise is relied on for this long, which leaves the submit the rest of it.
pub const TRUSTED_PROMISE: Duration = PROMISE.checked_div(3).unwrap();

/// With how many bytes of the files are done, and how many there are.
pub enum Progress {
    Fetching(u64, u64),
    Copying(u64, u64),
}

/// One payload on its way to its keepers.
struct Copies<'a> {
    payloads: &'a Payloads,
    uid: u32,
    payload: &'a PayloadRef,
    blobs: Vec<(BlobKey, Bytes)>,
    /// The most that any other node has of the files, and when one last got further.
    progress: Cell<(u64, Instant)>,
}

/// What has come of each copy. A node keeps its copy for as long as its stream is open, and for a promise's time after.
type Outcomes = BTreeMap<NodeId, Result<Option<Box<dyn Pipe>>>>;

impl Payloads {
    pub async fn submit(
        &self,
        owner: User,
        submission: Box<Submission>,
        on_progress: impl AsyncFnMut(Progress),
    ) -> Result<Submitted> {
        // A repeat is never refused, since the client would take that to mean that there is no job.
        let is_repeat = self.core.read(|peer| peer.number_of(submission.token).is_some());
        let checked = submission.check_understood().and_then(|()| submission.payload.check());
        let refusal = checked.err().or_else(|| self.core.read(Peer::disk_refusal)).or_else(|| self.disk_problem());
        if let Some(refusal) = refusal.filter(|_| !is_repeat) {
            return Ok(Submitted::Refused(refusal));
        }
        let Submission { token, request, payload: whole } = *submission;
        let (payload, blobs) = files::split(owner.uid, &whole);
        drop(whole);
        let blobs = Vec::from_iter(blobs.into_iter().map(|(key, bytes)| (key, Bytes::new(bytes))));
        let (uid, pin) = (owner.uid, self.store.pin(BlobKey::named_by(owner.uid, &payload)));
        let copies = Copies { payloads: self, uid, payload: &payload, blobs, progress: (0, Instant::now()).into() };
        let submitting = async {
            let mut outcomes = Outcomes::new();
            if let (Err(refusal), false) = (copies.spread(Peer::likely_keepers, &mut outcomes).await, is_repeat) {
                return Ok(Submitted::Refused(refusal));
            }
            let submission = Submission { token, request, payload: payload.clone().into() };
            let mut submitted = self.core.submit(owner, submission.into()).await?;
            // It may have gone to another ledger than was likely.
            if let Submitted::Accepted { key, number, copies: count } = &mut submitted
                && let Some(ledger) = self.core.read(|peer| peer.gossip().state().ledger(key.ledger).cloned())
            {
                let keepers = |peer: &Peer| peer.gossip().state().ledger(key.ledger).unwrap_or(&ledger).keepers.clone();
                let spread = copies.spread(keepers, &mut outcomes).await;
                let held = outcomes.values().filter(|outcome| outcome.is_ok()).count();
                *count = count.map(|count| count.min(held));
                if spread.is_err() && !is_repeat {
                    return Ok(Submitted::Unconfirmed(*number));
                }
            }
            Ok(submitted)
        };
        let progress = || Progress::Copying(copies.progress.get().0, payload.bundle.map_or(0, |bundle| bundle.bytes));
        let submitted = with_progress(submitting, progress, on_progress).await;
        self.store.promise(pin.keys());
        submitted
    }

    /// The keeper's side.
    pub(super) async fn hold_for(&self, origin: NodeId, call: &HoldPayload, stream: &mut impl Pipe) -> io::Result<()> {
        if self.core.is_stopping() {
            return reply(stream, call, Err(Error::unavailable("it is stopping"))).await;
        }
        reply(stream, call, Ok(())).await?;
        let HoldPayload { uid, payload, attached, peers } = call;
        let pin = self.store.pin(BlobKey::named_by(*uid, payload));
        let mut holding = pin!(async {
            for (key, bytes) in attached.iter().filter(|(key, _)| pin.keys().contains(key)) {
                let bytes =
                    verified(*key, bytes.to_vec()).await.ok_or_else(|| Error::unavailable("it came damaged"))?;
                self.store.save(*key, bytes, Reason::NewJob).await?;
            }
            let sources = || Sources { peers: peers.clone(), origin: Some(origin) };
            self.fetcher.hold(*uid, payload, &sources, Reason::NewJob).await
        });
        let answering = async {
            let held = loop {
                match timeout(STEP_INTERVAL, &mut holding).await {
                    Ok(held) => break held,
                    Err(_) => {
                        let copied = payload.bundle.map_or(0, |bundle| self.fetcher.gathered(*uid, bundle));
                        write_frame(stream, &Result::<_>::Ok(HoldStep::Copied(copied))).await?;
                    }
                }
            };
            write_frame(stream, &held.map(|()| HoldStep::Synced)).await?;
            drop(stream.read_u8().await);
            Ok(())
        };
        let answered = answering.await;
        self.store.promise(pin.keys());
        answered
    }
}

impl Copies<'_> {
    /// Returns once as many keepers have synced it as will have the job. The others fetch it when they hear of the job.
    async fn spread(&self, keepers: impl Fn(&Peer) -> Keepers, outcomes: &mut Outcomes) -> Result<()> {
        let (core, me) = (&self.payloads.core, self.payloads.core.id());
        let (mut copying, mut begun) = (FuturesUnordered::new(), BTreeSet::from_iter(outcomes.keys().copied()));
        // The others fetch what is too large to attach, so it must be here first.
        if self.payload.bundle.is_some() || self.blobs.iter().any(|(key, _)| key.bytes() > SMALL_BYTES) {
            if begun.insert(me) {
                outcomes.insert(me, self.copy_to(me, Vec::new()).await);
            }
            outcomes[&me].as_ref().map_err(Error::clone)?;
        }
        self.progress.update(|(bytes, _)| (bytes, Instant::now()));
        loop {
            let has_failure = outcomes.values().any(Result::is_err);
            let (keepers, targets) = core.read(|peer| {
                let keepers = keepers(peer);
                let all = if has_failure { keepers.all().collect() } else { holders(peer, &keepers) };
                (keepers, Vec::from_iter(all.into_iter().filter(|&node| !peer.gossip().has_failed(node))))
            });
            for &node in targets.iter().filter(|&&node| begun.insert(node)) {
                let peers = targets.clone();
                copying.push(async move { (node, self.copy_to(node, peers).await) });
            }
            let is_held = |node: &NodeId| outcomes.get(node).is_some_and(Result::is_ok);
            let (held, open) = (keepers.all().filter(is_held).count(), copying.len());
            let (quiet, has_files) = (self.progress.get().1.elapsed(), self.payload.bundle.is_some());
            let second_copy_wait = if has_files { STALL_LIMIT } else { SECOND_COPY_WAIT };
            // A refusal by this node itself is final, so that a quota is the same whichever keeper answers first.
            let is_own_settled = !begun.contains(&me) || outcomes.contains_key(&me);
            if let Some(Err(refusal)) = outcomes.get(&me) {
                return Err(refusal.clone());
            } else if held >= keepers.majority()
                && is_own_settled
                && (held > 1 || open == 0 || quiet >= second_copy_wait)
            {
                return Ok(());
            }
            let refusals = || keepers.all().filter_map(|node| outcomes.get(&node)?.as_ref().err());
            let final_refusals = || refusals().filter(|error| error.kind != ErrorKind::Unavailable);
            if keepers.all().count() - final_refusals().count() < keepers.majority()
                || quiet >= if has_files && open > 0 { FILES_STALL_LIMIT } else { STALL_LIMIT }
            {
                let cause = "the job was not accepted, because too few nodes answered to store it safely";
                let silence = || Error::unavailable(cause).remedy("`peerq status`");
                return Err(final_refusals().next().cloned().unwrap_or_else(silence));
            }
            tokio::select! {
                Some((node, outcome)) = copying.next() => drop(outcomes.insert(node, outcome)),
                () = sleep(LOOK_INTERVAL) => {
                    // One that did not answer may have been restarting.
                    let is_silent = |it: &mut Result<_>| it.as_ref().is_err_and(|it| it.kind == ErrorKind::Unavailable);
                    let again = outcomes.extract_if(.., |_, outcome| copying.is_empty() && is_silent(outcome));
                    again.for_each(|(node, _)| _ = begun.remove(&node));
                }
            }
        }
    }

    async fn copy_to(&self, node: NodeId, peers: Vec<NodeId>) -> Result<Option<Box<dyn Pipe>>> {
        let Self { payloads, uid, payload, .. } = *self;
        if node == payloads.core.id() {
            return self.save().await.map(|()| None);
        }
        let keys = || BlobKey::named_by(uid, payload).map(|key| (node, key));
        let is_promised = |key| payloads.promised.borrow().get(&key).is_some_and(|at| at.elapsed() < TRUSTED_PROMISE);
        if keys().all(is_promised) {
            return Ok(None);
        }
        let small = self.blobs.iter().filter(|(key, _)| key.bytes() <= SMALL_BYTES);
        let attached = small.map(|(key, bytes)| (*key, bytes.to_vec().into())).collect();
        let (call, began) = (HoldPayload { uid, payload: payload.clone(), attached, peers }, Instant::now());
        let holding = async {
            let (mut stream, mut copied) = (payloads.rpc.open(node, call).await?, 0);
            loop {
                let step = timeout(STEP_LIMIT, read_frame::<Result<_>>(&mut stream, SMALL_BYTES)).await;
                match step.map_err(Error::unavailable)?.map_err(Error::unavailable)?? {
                    HoldStep::Synced => return Ok(stream),
                    HoldStep::Copied(bytes) if bytes > copied => {
                        copied = bytes;
                        self.progress.update(|(most, _)| (most.max(bytes), Instant::now()));
                    }
                    HoldStep::Copied(_) => {}
                }
            }
        };
        let stream = payloads.rpc.unless_down(node, holding).await?;
        payloads.promised.borrow_mut().extend(keys().map(|key| (key, began)));
        Ok(Some(stream))
    }

    async fn save(&self) -> Result<()> {
        let Payloads { store, fetcher, .. } = self.payloads;
        let saving = self.blobs.iter().map(|(key, bytes)| store.save(*key, bytes.clone(), Reason::NewJob));
        futures::future::try_join_all(saving).await?;
        let Some(bundle) = self.payload.bundle else { return Ok(()) };
        fetcher.gather(self.uid, bundle, &Sources::default, Reason::NewJob).await.map_err(|error| match error.kind {
            ErrorKind::NotFound => Error::not_found("the node no longer has the files that were sent for this job")
                .remedy("the same command again"),
            _ => error,
        })
    }
}

/// Tells a client how far slow work has got, which also shows it that the node is alive.
pub async fn with_progress<T>(
    work: impl Future<Output = T>,
    progress: impl Fn() -> Progress,
    mut on_progress: impl AsyncFnMut(Progress),
) -> T {
    let remarking = async {
        loop {
            sleep(REMARK_INTERVAL).await;
            if let progress @ (Progress::Fetching(_, 1..) | Progress::Copying(_, 1..)) = progress() {
                on_progress(progress).await;
            }
        }
    };
    tokio::select! { result = work => result, never = remarking => never }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (what, done, all) = match self {
            Self::Fetching(done, all) => ("fetching the job's files from other nodes", done, all),
            Self::Copying(done, all) => ("copying the files to other nodes", done, all),
        };
        write!(f, "{what}: {} of {}", size_text(done >> 20), size_text(all.div_ceil(1 << 20)))
    }
}
