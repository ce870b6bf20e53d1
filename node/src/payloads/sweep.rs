//! Erases the blobs whose time is up, and evicts others early to stay within a quota or the disk.

use std::{collections::HashSet, mem, rc::Rc, time::Duration};

use futures::{StreamExt, stream};
use peerq_gossip::WallTime;
use peerq_model::{BlobRef, Error, Result, text::size_text};
use tokio::{task::spawn_blocking, time::Instant};

use super::{
    index::{Index, Reservation, cost},
    memory::Bytes,
    room::{Disk, Purpose},
    store::{BlobStore, pieces_of},
};
use crate::{
    cluster::calls::payloads::{BlobKey, BlobKind},
    core::clock,
};

const ERASED_AT_ONCE: usize = 4;

/// Why a blob is stored, which decides what it may push out.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// For a job that can still be refused. It may push out the files that its owner's ended jobs keep for `rerun`.
    NewJob,
    /// For a job that exists. No quota applies, since the job must not be lost.
    Holding,
    /// For a job that runs here, and can do without.
    Caching,
}

impl BlobStore {
    /// Makes room for blobs of one user, or says why there is none.
    pub async fn reserve(self: &Rc<Self>, keys: &[BlobKey], reason: Reason) -> Result<Reservation> {
        let (uid, bytes) = (keys.first().map_or(0, |key| key.uid), keys.iter().copied().map(cost).sum::<u64>());
        if keys.is_empty() {
            return Ok(Reservation::new(self.index.clone(), uid, 0));
        }
        let purpose = if keys.iter().any(|key| key.kind == BlobKind::Piece) { Purpose::Files } else { Purpose::Script };
        let quota = if reason == Reason::Holding { u64::MAX } else { self.options.quota };
        let excess = || (self.index.borrow().usage(uid) + bytes).saturating_sub(quota);
        let shortfall = || self.disk.get().shortfall(self.index.borrow().reserved() + bytes, purpose);
        self.measure().await;
        if excess() > 0 && bytes <= quota {
            self.evict(uid, excess(), reason).await;
            self.measure().await;
        }
        if excess() == 0 && shortfall() > 0 {
            self.evict_caches(shortfall()).await;
        }
        if excess() == 0 && shortfall() > 0 {
            self.evict(uid, shortfall(), reason).await;
            self.measure().await;
        }
        if excess() > 0 {
            return Err(self.quota_error());
        }
        self.check_disk(self.index.borrow().reserved() + bytes, purpose)?;
        Ok(Reservation::new(self.index.clone(), uid, bytes))
    }

    /// Stores a blob whose hash the caller has checked, unless it is here.
    pub async fn save(self: &Rc<Self>, key: BlobKey, bytes: Bytes, reason: Reason) -> Result<()> {
        self.remember(key, &bytes);
        if self.confirm(key).await { Ok(()) } else { self.put(key, bytes, self.reserve(&[key], reason).await?).await }
    }

    /// By the last measurement.
    pub fn check_disk(&self, bytes: u64, purpose: Purpose) -> Result<()> {
        self.disk.get().check(bytes, purpose, &format!("{}'s", self.options.name), self.files.state_dir())
    }

    /// Erases what is of no more use. Promises count as they will stand at `at`, and nothing is kept for longer than
    /// `window` from now, which a shorter retention lowers.
    pub async fn sweep(self: &Rc<Self>, at: Instant, window: Duration) {
        let (now, latest) = (clock::wall(), clock::wall() + window);
        let late: Vec<_> = self.index.borrow().unpinned().rev().take_while(|(time, _)| *time > latest).collect();
        late.into_iter().for_each(|(_, key)| self.index.borrow_mut().set_kept_until(key, latest));
        self.memory.borrow_mut().drop_idle();

        let due: Vec<_> = self.index.borrow().unpinned().take_while(|(time, _)| *time <= now).map(|it| it.1).collect();
        self.erase_free(due, at, now).await;
        let users = mem::take(&mut self.index.borrow_mut().unswept);
        for uid in users {
            let due = self.pieces(uid, now);
            if due.iter().any(|&key| !self.index.borrow().is_free(key, at)) {
                self.index.borrow_mut().unswept.insert(uid);
            }
            self.erase_free(self.unlisted(uid, due, at).await, at, now).await;
        }
        self.save_times().await;
        self.measure().await;
        // Something else may have filled the disk.
        let shortfall = self.disk.get().shortfall(0, Purpose::Files);
        if shortfall > 0 {
            self.evict_caches(shortfall).await;
        }
    }

    /// Has the next sweep look at every user's pieces, since their time runs out without an event.
    pub fn sweep_all_pieces(&self) {
        let mut index = self.index.borrow_mut();
        index.unswept = index.users().into_iter().collect();
    }

    /// Checks the blob after `last`, so that in time damage is found even in a blob that nobody reads.
    pub async fn scrub(self: &Rc<Self>, last: Option<BlobKey>, max_age: Duration) -> Option<BlobKey> {
        let key = self.index.borrow().after(last)?;
        let verified = self.index.borrow().get(key)?.verified;
        if verified.is_none_or(|time| time.elapsed() >= max_age) {
            self.read(key).await;
        }
        Some(key)
    }

    pub async fn save_times(&self) {
        let retimed = mem::take(&mut self.index.borrow_mut().retimed);
        let time = |key| Some((key, self.index.borrow().get(key)?.kept_until));
        let times: Vec<_> = retimed.into_iter().filter_map(time).collect();
        if !times.is_empty() {
            // A file that has gone meanwhile needs no time.
            let saving = self.on_thread(usize::MAX, move |files| {
                times.into_iter().for_each(|(key, time)| drop(files.set_kept_until(key, time)));
                Ok(())
            });
            drop(saving.await);
        }
    }

    pub async fn erase_all(self: &Rc<Self>) {
        let erase = async |(key, _)| _ = self.erase_if(key, |_| true).await;
        stream::iter(self.list()).for_each_concurrent(ERASED_AT_ONCE, erase).await;
    }

    async fn measure(&self) {
        let dir = self.files.state_dir().to_owned();
        spawn_blocking(move || Disk::measure(&dir)).await.into_iter().for_each(|disk| self.disk.set(disk));
    }

    async fn evict_caches(self: &Rc<Self>, mut bytes: u64) {
        let mut users = self.index.borrow().users();
        users.sort_by_key(|&uid| std::cmp::Reverse(self.index.borrow().usage(uid)));
        for uid in users {
            bytes = bytes.saturating_sub(self.evict_pieces(uid, bytes).await);
        }
        self.measure().await;
    }

    /// Frees this much of one user's, if it can: their cache first, then scripts that are archived, then the files of
    /// ended jobs. An environment is never evicted.
    async fn evict(self: &Rc<Self>, uid: u32, mut bytes: u64, reason: Reason) {
        bytes = bytes.saturating_sub(self.evict_pieces(uid, bytes).await);
        let kinds = [BlobKind::Command].into_iter().chain((reason == Reason::NewJob).then_some(BlobKind::Manifest));
        for kind in kinds {
            let is_theirs = |key: &BlobKey| (key.uid, key.kind) == (uid, kind);
            let keys: Vec<_> = self.index.borrow().unpinned().map(|(_, key)| key).filter(is_theirs).collect();
            for key in keys {
                if bytes == 0 {
                    return;
                }
                let freed = self.erase_free(vec![key], Instant::now(), WallTime(u64::MAX)).await;
                bytes = bytes.saturating_sub(freed);
                if freed > 0 && kind == BlobKind::Manifest {
                    bytes = bytes.saturating_sub(self.evict_pieces(uid, bytes).await);
                }
            }
        }
    }

    /// Evicts the pieces that no job has and that were used longest ago. Returns how much that freed.
    async fn evict_pieces(self: &Rc<Self>, uid: u32, bytes: u64) -> u64 {
        if bytes == 0 {
            return 0;
        }
        let (at, any_time) = (Instant::now(), WallTime(u64::MAX));
        let mut keys = self.unlisted(uid, self.pieces(uid, any_time), at).await;
        keys.sort_by_cached_key(|&key| self.index.borrow().get(key).map(|entry| entry.kept_until));
        let mut chosen = 0;
        keys.retain(|&key| {
            chosen += cost(key);
            chosen - cost(key) < bytes
        });
        self.erase_free(keys, at, any_time).await
    }

    fn pieces(&self, uid: u32, due_by: WallTime) -> Vec<BlobKey> {
        let index = self.index.borrow();
        index
            .of_kind(uid, BlobKind::Piece)
            .filter(|(_, entry)| entry.kept_until <= due_by)
            .map(|(key, _)| key)
            .collect()
    }

    /// Those of the pieces that are free, and in no manifest on this disk.
    async fn unlisted(self: &Rc<Self>, uid: u32, pieces: Vec<BlobKey>, at: Instant) -> Vec<BlobKey> {
        let mut unlisted: HashSet<_> = pieces.into_iter().filter(|&key| self.index.borrow().is_free(key, at)).collect();
        let mut seen = HashSet::<BlobRef>::new();
        // More may arrive while these are read.
        while !unlisted.is_empty() {
            let manifests: Vec<_> = self.index.borrow().of_kind(uid, BlobKind::Manifest).map(|(key, _)| key).collect();
            let unread: Vec<_> = manifests.into_iter().filter(|key| seen.insert(key.blob)).collect();
            if unread.is_empty() {
                break;
            }
            for manifest in unread {
                match self.read(manifest).await {
                    Some(bytes) => pieces_of(uid, &bytes).iter().flatten().for_each(|key| _ = unlisted.remove(key)),
                    None if self.has(manifest) => return Vec::new(),
                    None => {}
                }
            }
        }
        unlisted.into_iter().collect()
    }

    /// Returns how much it freed.
    async fn erase_free(self: &Rc<Self>, keys: Vec<BlobKey>, at: Instant, due_by: WallTime) -> u64 {
        let erase = async |key| {
            let may =
                move |index: &Index| index.is_free(key, at) && index.get(key).is_some_and(|it| it.kept_until <= due_by);
            let may_now = may(&self.index.borrow());
            if may_now && self.erase_if(key, may).await { cost(key) } else { 0 }
        };
        stream::iter(keys).map(erase).buffer_unordered(ERASED_AT_ONCE).fold(0, async |sum, freed| sum + freed).await
    }

    fn quota_error(&self) -> Error {
        let (name, quota) = (&self.options.name, size_text(self.options.quota >> 20));
        Error::invalid(format!(
            "this would put your jobs' scripts, environments and files over your quota of {quota} on {name}"
        ))
        .remedy("send less, or ask an admin to raise `payload_quota`; the files of your other jobs count until a minute after they end")
    }
}
