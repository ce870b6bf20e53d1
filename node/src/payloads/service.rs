//! The service itself: the routing of other nodes' calls to it, and the reading of payloads.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    io,
    path::Path,
    rc::Rc,
    time::Duration,
};

use anyhow::Context;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use peerq_gossip::{NodeId, codec};
use peerq_model::{BlobRef, Bundle, Error, ErrorKind, Inherited, JobKey, PayloadRef, Result, Summary};
use tokio::{task::spawn_local, time::Instant};

use super::{
    BlobKey, BlobKind, Bytes, Progress,
    fetcher::{Fetcher, Sources, manifest_key},
    files,
    keeping::KeptJobs,
    links::Links,
    room::{Disk, Purpose},
    store::{BlobStore, StoreOptions, pieces_of},
    submit, swarm,
    sweep::Reason,
    turns::Turns,
    upload,
};
use crate::{
    cluster::{
        calls::payloads::{GetPayloadRef, PayloadCall},
        rpc::{Pipe, Rpc, reply},
    },
    core::Core,
};

/// How long a piece that no job has stays after its last use. It outlasts a weekend.
const CACHE_LIFETIME: Duration = Duration::from_secs(3 * 86_400);
/// Besides its keepers, so many of the nodes that run a job are asked for its files.
const FELLOW_RUNNERS: usize = 4;
/// Pieces that are read ahead of the one that is being unpacked.
const PIECES_AHEAD: usize = 2;

pub struct Payloads {
    pub(super) core: Core,
    pub(super) rpc: Rc<Rpc>,
    pub(super) store: Rc<BlobStore>,
    pub(super) fetcher: Fetcher,
    pub(super) kept: RefCell<KeptJobs>,
    /// When another node last promised to keep each small payload's blobs. A run of like submits then makes no call.
    pub(super) promised: RefCell<HashMap<(NodeId, BlobKey), Instant>>,
    /// The pieces of uploads that are in memory, by user.
    pub(super) uploading: Turns<u32>,
    pub(super) uploads: Turns<u32>,
    /// Set once a stop has begun to hand over, and true once that is done.
    pub(super) is_handed_over: Cell<Option<bool>>,
}

impl Payloads {
    pub fn start(core: Core, rpc: Rc<Rpc>, dir: &Path, quota_mib: u64) -> anyhow::Result<Rc<Self>> {
        let is_part_time = core.read(|peer| peer.gossip().me().profile.part_time);
        let cache_lifetime = if is_part_time { Duration::ZERO } else { CACHE_LIFETIME };
        let options =
            StoreOptions { name: core.name().into(), quota: quota_mib.saturating_mul(1 << 20), cache_lifetime };
        let store = BlobStore::open(dir, options);
        let store = store.with_context(|| format!("cannot read {}", dir.join(files::FOLDER_NAME).display()))?;
        let links = Rc::new(Links::new(rpc.clone(), store.clone()));
        let this = Rc::new(Self {
            fetcher: Fetcher::new(core.clone(), rpc.clone(), store.clone(), links),
            core,
            rpc,
            store,
            kept: RefCell::default(),
            promised: RefCell::default(),
            uploads: Turns::new(upload::MAX_UPLOADS),
            uploading: Turns::new(upload::PIECES_IN_MEMORY),
            is_handed_over: Cell::new(None),
        });
        this.follow_ledgers();
        spawn_local(this.clone().keep_up());
        Ok(this)
    }

    pub async fn answer(&self, from: NodeId, call: &PayloadCall, stream: &mut impl Pipe) -> io::Result<()> {
        match call {
            PayloadCall::ListPieces(call) => {
                let manifest = self.store.get(call.manifest).await;
                let pieces = manifest.and_then(|bytes| pieces_of(call.manifest.uid, &bytes).ok()).unwrap_or_default();
                reply(stream, call, Ok(swarm::bits_of(&pieces, |key| self.store.has(key)).into())).await
            }
            PayloadCall::FindLacking(call) => reply(stream, call, Ok(self.lacking(call.ledger, &call.jobs))).await,
            PayloadCall::GetPayloadRef(call) => reply(stream, call, Ok(self.own_reference(call.job))).await,
            PayloadCall::FetchBlob(call) => self.fetcher.links.serve(call, stream).await,
            PayloadCall::HoldPayload(call) => self.hold_for(from, call, stream).await,
        }
    }

    /// Why this node takes no new jobs.
    pub fn disk_problem(&self) -> Option<Error> {
        // The last measurement may be from before an admin made room.
        self.store.check_disk(0, Purpose::Script).err()?;
        self.store.disk.set(Disk::measure(self.store.files.state_dir()));
        self.store.check_disk(0, Purpose::Script).err()
    }

    /// What the job's ledger names as its payload. `None` if no keeper that answers has it.
    pub async fn reference(&self, job: &Summary) -> Result<Option<PayloadRef>> {
        let is_retired = self.core.read(|peer| peer.gossip().state().is_retired(job.key.ledger));
        let mut answer = Ok(self.own_reference(job.key));
        let (up, down): (Vec<_>, Vec<_>) = self.sources(job.key).into_iter().partition(|&it| !self.rpc.is_down(it));
        for keeper in if up.is_empty() { down } else { up }.into_iter().filter(|_| !is_retired) {
            if matches!(answer, Ok(Some(_))) {
                break;
            }
            let asked = self.rpc.call_unless_down(keeper, GetPayloadRef { job: job.key }).await;
            answer = asked.map_err(|error| error.within(format_args!("cannot reach {}", self.core.name_of(keeper))));
        }
        answer
    }

    /// The keepers of the job's ledger, its steward first.
    pub fn sources(&self, job: JobKey) -> Vec<NodeId> {
        self.core.read(|peer| {
            let Some(ledger) = peer.gossip().state().ledger(job.ledger) else { return Vec::new() };
            [ledger.steward].into_iter().chain(ledger.keepers.all().filter(|&node| node != ledger.steward)).collect()
        })
    }

    /// A script or a command line.
    pub async fn read(&self, uid: u32, blob: BlobRef, from: &[NodeId]) -> Result<Vec<u8>> {
        self.read_blob(BlobKey { uid, kind: BlobKind::Command, blob }, from).await
    }

    /// As [`Self::read`], from this node alone.
    pub async fn read_local(&self, uid: u32, blob: BlobRef) -> Option<Vec<u8>> {
        self.read(uid, blob, &[]).await.ok()
    }

    pub async fn read_blob(&self, key: BlobKey, from: &[NodeId]) -> Result<Vec<u8>> {
        self.fetcher.read(key, &Sources::among(from)).await.map(Bytes::unwrap_or_clone)
    }

    /// A blob of a job that is to run here.
    pub async fn read_for(&self, job: JobKey, key: BlobKey) -> Result<Bytes> {
        self.fetcher.read(key, &self.sources_of_files(job)).await
    }

    /// It touches neither the disk nor the peer.
    pub fn remembered(&self, key: BlobKey) -> Option<Bytes> {
        self.store.remembered(key)
    }

    /// The pieces of the files of a job that is to run here, in order. Nothing is fetched until the first is asked for.
    pub fn pieces(&self, job: JobKey, uid: u32, bundle: Bundle) -> impl Stream<Item = Result<Vec<u8>>> {
        let gather = async move {
            let (manifest, sources) = (manifest_key(uid, bundle), || self.sources_of_files(job));
            let pin = self.store.pin([manifest]);
            // Without room for a cache, each piece goes straight from another node into the job's folder.
            match self.fetcher.gather(uid, bundle, &sources, Reason::Caching).await {
                Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Unavailable) => return Err(error),
                _ => {}
            }
            let keys = stream::iter(pieces_of(uid, &self.read_for(job, manifest).await?)?);
            let read = move |key| {
                let _kept_meanwhile = &pin;
                async move { self.read_for(job, key).await.map(Bytes::unwrap_or_clone) }
            };
            Ok(keys.map(read).buffered(PIECES_AHEAD))
        };
        stream::once(gather).try_flatten()
    }

    /// For a rerun. `None` if it has been erased.
    pub async fn recall_environment(
        &self,
        uid: u32,
        payload: &PayloadRef,
        from: &[NodeId],
    ) -> Result<Option<Inherited>> {
        match self.read_blob(BlobKey { uid, kind: BlobKind::Environment, blob: payload.inherited }, from).await {
            Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
            bytes => Ok(Some(codec::decode(&bytes?)?)),
        }
    }

    /// Brings an ended job's files to this node, for a rerun. Returns false if they are no longer kept.
    pub async fn recall_files(
        &self,
        uid: u32,
        bundle: Bundle,
        from: &[NodeId],
        on_progress: impl AsyncFnMut(Progress),
    ) -> Result<bool> {
        let (pin, sources) = (self.store.pin([manifest_key(uid, bundle)]), || Sources::among(from));
        let gathering = self.fetcher.gather(uid, bundle, &sources, Reason::NewJob);
        let progress = || Progress::Fetching(self.fetcher.gathered(uid, bundle), bundle.bytes);
        let gathered = submit::with_progress(gathering, progress, on_progress).await;
        self.store.promise(pin.keys());
        gathered.map(|()| true).or_else(|error| if error.kind == ErrorKind::NotFound { Ok(false) } else { Err(error) })
    }

    /// For a node that has left its cluster.
    pub async fn erase_all(&self) {
        self.store.erase_all().await;
    }

    fn own_reference(&self, job: JobKey) -> Option<PayloadRef> {
        self.core.read(|peer| peer.ledgers().payload(job).map(|payload| PayloadRef::clone(payload)))
    }

    /// The keepers, and a few of the other nodes that run the job. Each node takes its own few, and keeps to them.
    pub(super) fn sources_of_files(&self, key: JobKey) -> Sources {
        let (mut peers, me) = (self.sources(key), self.core.id());
        let Some(job) = self.core.job(key) else { return Sources { peers, origin: None } };
        let mut fellows = Vec::from_iter(job.nodes.iter().copied().filter(|node| *node != me && !peers.contains(node)));
        fellows.sort_unstable_by_key(|node| node.0.wrapping_sub(me.0));
        peers.extend(fellows.into_iter().filter(|&node| !self.rpc.is_down(node)).take(FELLOW_RUNNERS));
        Sources { peers, origin: Some(job.info.origin) }
    }
}
