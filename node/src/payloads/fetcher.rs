//! Gets the blobs that this node lacks from any node that has them, once however many want them.

use std::{cell::RefCell, collections::HashMap, rc::Rc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use peerq_gossip::NodeId;
use peerq_model::{Bundle, Error, ErrorKind, PayloadRef, Result};
use rand::seq::SliceRandom;
use tokio::time::sleep;

use super::{
    links::{Links, Transfer},
    memory::Bytes,
    store::{BlobStore, SMALL_BYTES, pieces_of},
    swarm::Swarm,
    sweep::Reason,
    turns::Turns,
};
use crate::{
    cluster::{
        calls::payloads::{BlobKey, BlobKind},
        rpc::Rpc,
    },
    core::Core,
};

/// A source has this long to answer before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(300);
const CHECKED_AT_ONCE: usize = 4;

/// The nodes that may have a payload.
#[derive(Clone, Default)]
pub struct Sources {
    /// The likeliest to answer at once comes first.
    pub peers: Vec<NodeId>,
    /// Every node wants its copy, so it is spared whatever another has.
    pub origin: Option<NodeId>,
}

pub struct Fetcher {
    pub(super) core: Core,
    pub(super) rpc: Rc<Rpc>,
    pub(super) store: Rc<BlobStore>,
    pub(super) links: Rc<Links>,
    blob_turns: Turns<BlobKey>,
    bundle_turns: Turns<BlobKey>,
    /// How many bytes are here of each bundle that is being gathered, by its manifest.
    gathered: RefCell<HashMap<BlobKey, u64>>,
}

impl Sources {
    pub fn among(nodes: &[NodeId]) -> Self {
        Self { peers: nodes.to_vec(), origin: None }
    }

    pub fn all(&self) -> Vec<NodeId> {
        let mut all = Vec::new();
        for &node in self.peers.iter().chain(&self.origin) {
            if !all.contains(&node) {
                all.push(node);
            }
        }
        all
    }
}

impl Fetcher {
    pub fn new(core: Core, rpc: Rc<Rpc>, store: Rc<BlobStore>, links: Rc<Links>) -> Self {
        Self {
            core,
            rpc,
            store,
            links,
            blob_turns: Turns::new(1),
            bundle_turns: Turns::new(1),
            gathered: RefCell::default(),
        }
    }

    /// What it fetches stays in memory only. The error is `NotFound` if every source said that it lacks the blob.
    pub async fn read(&self, key: BlobKey, sources: &Sources) -> Result<Bytes> {
        if let Some(bytes) = self.store.remembered(key) {
            return Ok(bytes);
        }
        let _turn = self.blob_turns.take(key).await;
        match self.store.get(key).await {
            Some(bytes) => Ok(bytes),
            None => self.fetch(key, sources).await.inspect(|bytes| self.store.remember(key, bytes)),
        }
    }

    /// Puts a whole payload on this node's disk. The caller pins the blobs that it names.
    pub async fn hold(
        &self,
        uid: u32,
        payload: &PayloadRef,
        sources: &dyn Fn() -> Sources,
        reason: Reason,
    ) -> Result<()> {
        for key in BlobKey::named_by(uid, payload).filter(|key| key.kind != BlobKind::Manifest) {
            self.hold_blob(key, sources, reason).await?;
        }
        match payload.bundle {
            Some(bundle) => self.gather(uid, bundle, sources, reason).await,
            None => Ok(()),
        }
    }

    /// Puts a bundle on this node's disk. The caller pins its manifest.
    pub async fn gather(&self, uid: u32, bundle: Bundle, sources: &dyn Fn() -> Sources, reason: Reason) -> Result<()> {
        let manifest = manifest_key(uid, bundle);
        let _turn = self.bundle_turns.take(manifest).await;
        let _progress = Gathering(self, manifest);
        let count =
            |key: BlobKey| *self.gathered.borrow_mut().entry(manifest).or_default() += u64::from(key.blob.bytes);
        self.hold_blob(manifest, sources, reason).await?;
        let mut pieces = pieces_of(uid, &self.read(manifest, &sources()).await?)?;
        if pieces.iter().map(|key| u64::from(key.blob.bytes)).sum::<u64>() != bundle.bytes {
            return Err(Error::invalid("the job's files do not have the size that it states"));
        }
        let listed = pieces.clone();
        pieces.sort();
        pieces.dedup();
        // An eviction that began before the manifest was here does not know that these are in use.
        let _pin = self.store.pin(pieces.iter().copied());
        let check = async |key| if self.has(key, reason).await { (count(key), None).1 } else { Some(key) };
        let checked = futures::stream::iter(pieces).map(check).buffer_unordered(CHECKED_AT_ONCE);
        let missing: Vec<_> = checked.filter_map(async |key| key).collect().await;
        if missing.is_empty() {
            return Ok(());
        }
        drop(self.store.reserve(&missing, reason).await?);
        Swarm::new(self, manifest, &listed, missing).run(sources, reason, count).await
    }

    /// How many bytes of a bundle that is being gathered are here.
    pub fn gathered(&self, uid: u32, bundle: Bundle) -> u64 {
        self.gathered.borrow().get(&manifest_key(uid, bundle)).copied().unwrap_or(0)
    }

    /// A new job is promised only what was read lately. For the others, a read will tell.
    async fn has(&self, key: BlobKey, reason: Reason) -> bool {
        if reason == Reason::NewJob { self.store.confirm(key).await } else { self.store.touch(key) }
    }

    async fn hold_blob(&self, key: BlobKey, sources: &dyn Fn() -> Sources, reason: Reason) -> Result<()> {
        if self.has(key, reason).await {
            return Ok(());
        }
        self.store.save(key, self.read(key, &sources()).await?, reason).await
    }

    async fn fetch(&self, key: BlobKey, sources: &Sources) -> Result<Bytes> {
        let mut untried = sources.all();
        if key.bytes() > SMALL_BYTES {
            untried.shuffle(&mut rand::rng());
            untried.sort_by_key(|&node| Some(node) == sources.origin);
        }
        untried.retain(|&node| node != self.core.id() && self.core.read(|peer| !peer.gossip().members().is_gone(node)));
        untried.sort_by_key(|&node| self.rpc.is_down(node));
        let (_buffer, mut silence) = (self.links.buffer(key).await, None);
        while let Some(transfer) = self.open_any(key, &mut untried, &mut silence).await {
            let source = transfer.source;
            match self.links.receive(transfer).await {
                Ok(bytes) => return Ok(bytes),
                Err(error) => silence = Some((source, error)),
            }
        }
        let what = noun(key.kind);
        Err(match silence {
            None => Error::not_found(format!("no node has the job's {what} any more")),
            Some((node, error)) => {
                let name = self.core.name_of(node);
                Error::unavailable(format!("{name}, which may have the job's {what}, does not answer: {}", error.cause))
                    .remedy("again when it is up")
            }
        })
    }

    /// Opens a transfer from the first source that has the blob. Those that it rules out are taken off `untried`.
    async fn open_any(
        &self,
        key: BlobKey,
        untried: &mut Vec<NodeId>,
        silence: &mut Option<(NodeId, Error)>,
    ) -> Option<Transfer> {
        let (mut waiting, mut opening) = (untried.clone().into_iter(), FuturesUnordered::new());
        loop {
            opening.extend(waiting.next().map(|node| async move { (node, self.links.open(node, key).await) }));
            let (node, opened) = tokio::select! {
                answer = opening.next() => answer?,
                () = sleep(HEAD_START), if waiting.len() > 0 => continue,
            };
            untried.retain(|&other| other != node);
            match opened {
                Ok(transfer) => return Some(transfer),
                Err(error) if error.kind == ErrorKind::NotFound => {}
                Err(error) => *silence = Some((node, error)),
            }
        }
    }
}

/// Forgets a bundle's progress, however its gathering ends.
struct Gathering<'a>(&'a Fetcher, BlobKey);

impl Drop for Gathering<'_> {
    fn drop(&mut self) {
        self.0.gathered.borrow_mut().remove(&self.1);
    }
}

pub fn manifest_key(uid: u32, bundle: Bundle) -> BlobKey {
    BlobKey { uid, kind: BlobKind::Manifest, blob: bundle.manifest }
}

fn noun(kind: BlobKind) -> &'static str {
    match kind {
        BlobKind::Command => "script or command line",
        BlobKind::Environment => "environment",
        BlobKind::Manifest | BlobKind::Piece => "files",
    }
}
