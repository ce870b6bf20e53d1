//! This node's blobs, for the daemon: the files are read and written on other threads, and checked at every read.

use std::{
    cell::{Cell, RefCell},
    io::{self, ErrorKind},
    mem,
    path::Path,
    rc::Rc,
    time::Duration,
};

use nix::libc;
use peerq_api::upload::{MAX_PIECE_BYTES, MAX_PIECES};
use peerq_gossip::{WallTime, codec};
use peerq_model::{Error, Manifest, Result};
use tokio::{
    task::{spawn_blocking, spawn_local},
    time::Instant,
};

use super::{
    files::BlobFiles,
    index::{Entry, Index, Pin, Reservation},
    memory::{Bytes, Memory},
    room::Disk,
    turns::Turns,
};
use crate::{
    cluster::calls::payloads::{BlobKey, BlobKind},
    core::clock,
};

/// No script, environment, manifest or piece is larger.
pub const MAX_BLOB_BYTES: usize = MAX_PIECE_BYTES;
/// A blob of up to this size travels with a call, and never waits behind larger ones.
pub const SMALL_BYTES: usize = 64 << 10;
/// How long a blob waits for the job that it was stored for. It also delays the erasure of a short job's environment.
pub const PROMISE: Duration = Duration::from_secs(45);
/// A blob that matched its hash this lately is not read again for a new job.
const VERIFIED_LIFETIME: Duration = Duration::from_secs(600);
/// A piece's time is rewritten only when it has moved by this much.
const RETIME_STEP: Duration = Duration::from_secs(600);
/// For small blobs, and as many again for large ones. The runtime's other threads are left for lookups of users.
const THREADS: usize = 4;

pub struct StoreOptions {
    /// The node's, for messages.
    pub name: String,
    pub quota: u64,
    /// How long a piece stays after its last use.
    pub cache_lifetime: Duration,
}

pub struct BlobStore {
    pub(super) files: BlobFiles,
    pub(super) options: StoreOptions,
    pub(super) index: Rc<RefCell<Index>>,
    pub(super) memory: RefCell<Memory>,
    /// As it was last measured.
    pub(super) disk: Cell<Disk>,
    /// Only one thing is done to a blob's file at a time.
    file_turns: Turns<BlobKey>,
    /// By whether the work is large.
    threads: Turns<bool>,
}

impl BlobStore {
    pub fn open(dir: &Path, options: StoreOptions) -> io::Result<Rc<Self>> {
        let (files, mut index) = (BlobFiles::new(dir), Index::default());
        // The last daemon may have promised any of them.
        let promised_until = Instant::now() + PROMISE;
        for (key, kept_until) in files.list()? {
            index.insert(key, Entry { kept_until, promised_until, verified: None });
        }
        Ok(Rc::new(Self {
            files,
            options,
            index: Rc::new(index.into()),
            memory: RefCell::default(),
            disk: Disk::measure(dir).into(),
            file_turns: Turns::new(1),
            threads: Turns::new(THREADS),
        }))
    }

    pub fn has(&self, key: BlobKey) -> bool {
        self.index.borrow().get(key).is_some()
    }

    /// Whether it is here, or on its way.
    pub fn has_or_awaits(&self, key: BlobKey) -> bool {
        self.has(key) || self.file_turns.count(key) > 0
    }

    pub fn list(&self) -> Vec<(BlobKey, WallTime)> {
        self.index.borrow().all().map(|(key, entry)| (key, entry.kept_until)).collect()
    }

    pub fn pin(&self, keys: impl IntoIterator<Item = BlobKey>) -> Pin {
        let mut pin = Pin::new(self.index.clone());
        keys.into_iter().for_each(|key| pin.add(key));
        pin
    }

    pub fn promise(&self, keys: &[BlobKey]) {
        keys.iter().for_each(|&key| self.index.borrow_mut().promise(key, Instant::now() + PROMISE));
    }

    /// It never shortens a blob's time.
    pub fn keep_until(&self, key: BlobKey, time: WallTime) {
        let mut index = self.index.borrow_mut();
        if index.get(key).is_some_and(|entry| entry.kept_until < time) {
            index.set_kept_until(key, time);
        }
    }

    /// Whether the blob is here. A piece then counts as used now.
    pub fn touch(&self, key: BlobKey) -> bool {
        let Some(kept_until) = self.index.borrow().get(key).map(|entry| entry.kept_until) else { return false };
        let time = self.first_time(key);
        if time.since(kept_until) >= RETIME_STEP {
            self.keep_until(key, time);
        }
        true
    }

    /// The users who have lost a blob to damage since the last call.
    pub fn take_damaged(&self) -> impl Iterator<Item = u32> + use<> {
        mem::take(&mut self.index.borrow_mut().damaged).into_iter()
    }

    /// The caller has checked the hash. Pieces are read once each, and would only push out the rest.
    pub fn remember(&self, key: BlobKey, bytes: &Bytes) {
        if key.kind != BlobKind::Piece {
            self.memory.borrow_mut().insert(key, bytes.clone());
        }
    }

    pub fn remembered(&self, key: BlobKey) -> Option<Bytes> {
        self.memory.borrow_mut().get(key)
    }

    pub async fn get(self: &Rc<Self>, key: BlobKey) -> Option<Bytes> {
        if let Some(bytes) = self.remembered(key) {
            return Some(bytes);
        }
        self.read(key).await.inspect(|bytes| self.remember(key, bytes))
    }

    /// Whether the blob is on disk and whole, as far as is known lately.
    pub async fn confirm(self: &Rc<Self>, key: BlobKey) -> bool {
        let verified = self.index.borrow().get(key).and_then(|entry| entry.verified);
        let is_known = verified.is_some_and(|time| time.elapsed() < VERIFIED_LIFETIME);
        (is_known || self.read(key).await.is_some()) && self.touch(key)
    }

    /// Reads the file, whatever is in memory. One that is damaged is removed.
    pub async fn read(self: &Rc<Self>, key: BlobKey) -> Option<Bytes> {
        if !self.has_or_awaits(key) {
            return None;
        }
        let reading = self.with_file(key, async move |this| {
            let is_synced = this.index.borrow().get(key)?.verified.is_some();
            let read = move |files: &BlobFiles| {
                files
                    .read(key)
                    .and_then(|bytes| if is_synced { Ok(bytes) } else { files.sync_blob(key).map(|()| bytes) })
            };
            match this.on_thread(key.bytes(), read).await {
                Ok(bytes) => {
                    this.index.borrow_mut().note_verified(key);
                    return Some(bytes.into());
                }
                Err(error) if is_damage(&error) => {
                    tracing::warn!("removing {}, which is damaged: {error}", this.files.path(key).display());
                    this.index.borrow_mut().damaged.insert(key.uid);
                    this.erase_file(key).await;
                }
                Err(error) => tracing::warn!("cannot read {}: {error}", this.files.path(key).display()),
            }
            None
        });
        reading.await.flatten()
    }

    /// The caller has checked the hash. The blob is synced when this returns, and is written even if it is dropped.
    pub fn put(
        self: &Rc<Self>,
        key: BlobKey,
        bytes: Bytes,
        reservation: Reservation,
    ) -> impl Future<Output = Result<()>> + use<> {
        let writing = self.with_file(key, async move |this| {
            let known = this.index.borrow().get(key).copied();
            if known.is_some_and(|entry| entry.verified.is_some()) {
                return Ok(());
            }
            let kept_until = known.map_or(WallTime(0), |entry| entry.kept_until).max(this.first_time(key));
            let written = this.on_thread(key.bytes(), move |files| files.write(key, &bytes, kept_until)).await;
            drop(reservation);
            let (now, mut index) = (Instant::now(), this.index.borrow_mut());
            if let Err(error) = written {
                index.remove(key);
                let cause =
                    format!("{} cannot write to {}: {error}", this.options.name, this.files.state_dir().display());
                return Err(Error::failed(cause).remedy("make room on its disk, or check the disk"));
            }
            let promised_until = known.map_or(now, |entry| entry.promised_until);
            index.insert(key, Entry { kept_until, promised_until, verified: Some(now) });
            Ok(())
        });
        async { writing.await.unwrap_or_else(|| Err(Error::unavailable("the node is stopping"))) }
    }

    /// Erases the blob if `may` still holds once nothing else is being done to it. Returns whether it did.
    pub(super) async fn erase_if(self: &Rc<Self>, key: BlobKey, may: impl FnOnce(&Index) -> bool + 'static) -> bool {
        let erasing = self.with_file(key, async move |this| {
            let may = may(&this.index.borrow());
            if may {
                this.memory.borrow_mut().remove(key);
                this.erase_file(key).await;
            }
            may
        });
        erasing.await == Some(true)
    }

    pub(super) async fn on_thread<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce(&BlobFiles) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (_turn, files) = (self.threads.take(bytes > SMALL_BYTES).await, self.files.clone());
        spawn_blocking(move || work(&files)).await?
    }

    /// The work is a task of its own, so that a caller who gives up cannot leave the index and the file apart.
    fn with_file<T: 'static, W: AsyncFnOnce(Rc<Self>) -> T + 'static>(
        self: &Rc<Self>,
        key: BlobKey,
        work: W,
    ) -> impl Future<Output = Option<T>> + use<T, W> {
        let this = self.clone();
        let task = spawn_local(async move {
            let _turn = this.file_turns.take(key).await;
            work(this).await
        });
        async { task.await.ok() }
    }

    async fn erase_file(&self, key: BlobKey) {
        self.index.borrow_mut().remove(key);
        if key.kind == BlobKind::Manifest {
            self.index.borrow_mut().unswept.insert(key.uid);
        }
        // Counted as large, so that a new job's write never waits for it.
        if let Err(error) = self.on_thread(usize::MAX, move |files| files.erase(key)).await {
            tracing::warn!("cannot remove {}: {error}", self.files.path(key).display());
        }
    }

    /// Until when a blob that is used now is kept for its own sake.
    fn first_time(&self, key: BlobKey) -> WallTime {
        let is_cached = key.kind == BlobKind::Piece && !self.options.cache_lifetime.is_zero();
        if is_cached { clock::wall() + self.options.cache_lifetime } else { WallTime(0) }
    }
}

/// The keys of the pieces that a manifest lists, in order.
pub fn pieces_of(uid: u32, manifest: &[u8]) -> Result<Vec<BlobKey>> {
    let Manifest { pieces } = codec::decode(manifest)?;
    if pieces.len() > MAX_PIECES || pieces.iter().any(|piece| piece.bytes as usize > MAX_BLOB_BYTES) {
        return Err(Error::invalid("the list of the job's files is over the limits"));
    }
    Ok(pieces.into_iter().map(|blob| BlobKey { uid, kind: BlobKind::Piece, blob }).collect())
}

/// Other errors, such as too many open files, say nothing of the blob.
fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::NotFound)
        || matches!(error.raw_os_error(), Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN))
}
