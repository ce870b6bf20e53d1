//! Streams a backup of a running node.
//!
//! The store comes first and the records last. A ledger lets go of a record only once the archives have it, so in that
//! order every record is in one of the two.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io::Read,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use peerq_gossip::{NodeId, codec};
use peerq_model::{
    Error, JobInfo, JobKey, Manifest, PayloadRef, Positions, Record, Result,
    text::{counted, listed},
};
use peerq_placement::Peer;
use tokio::{
    io::AsyncWriteExt,
    net::UnixStream,
    sync::{OwnedSemaphorePermit, Semaphore},
    task::{spawn_blocking, yield_now},
    time::{Instant, sleep, timeout},
};

use super::file::{self, BackupContents, MAGIC, Part};
use crate::{
    core::{Core, clock},
    history::History,
    payloads::{
        BlobKey, BlobKind, Payloads,
        room::{self, Purpose},
    },
    store::Store,
};

const STORE_PART_BYTES: u64 = 1 << 20;
/// A client that has stopped reading would otherwise block every later backup.
const STALL_LIMIT: Duration = Duration::from_secs(300);
/// The record of a job that has just ended takes a moment to reach the nodes that are asked.
const RECORD_WAIT: Duration = Duration::from_secs(10);
const RECORD_RETRY: Duration = Duration::from_millis(250);

pub struct Backups {
    core: Core,
    store: Rc<Store>,
    history: Rc<History>,
    payloads: Rc<Payloads>,
    turn: Arc<Semaphore>,
}

/// A backup that has its turn, and has yet to be written.
pub struct Backup {
    node: Rc<Backups>,
    _turn: OwnedSemaphorePermit,
}

struct Output {
    stream: UnixStream,
    parts: u64,
    contents: BackupContents,
    /// The blobs that were looked for, and whether each is in the backup. A manifest counts once its pieces are.
    blobs: BTreeMap<BlobKey, bool>,
}

/// The unfinished jobs of one ledger, with the nodes that store them.
type StoredJobs = (Vec<NodeId>, Vec<(JobKey, Arc<JobInfo>, Arc<PayloadRef>)>);

impl Backups {
    pub fn new(core: Core, store: Rc<Store>, history: Rc<History>, payloads: Rc<Payloads>) -> Rc<Self> {
        Rc::new(Self { core, store, history, payloads, turn: Semaphore::new(1).into() })
    }

    pub fn begin(self: &Rc<Self>) -> Result<Backup> {
        let name = self.core.name();
        let turn = self.turn.clone().try_acquire_owned().map_err(|_| {
            Error::invalid(format!("another backup of {name} is under way")).remedy("again once it has ended")
        })?;
        let dir = self.store.path.parent().unwrap_or(&self.store.path);
        room::check(dir, self.store.size()?, Purpose::Files).map_err(|error| {
            error.within("cannot copy the store for a backup").remedy("make room on that disk, or back up another node")
        })?;
        Ok(Backup { node: self.clone(), _turn: turn })
    }

    async fn write(&self, output: &mut Output) -> Result<()> {
        // Settings that gossip has only just brought are saved lazily. A store that takes no writes is still copied.
        drop(self.core.write_all([]).await);
        let snapshot = self.store.snapshot().await?;
        output.contents.taken = clock::wall();
        // A job that ends after the snapshot runs again after a restore, so its record must stay out.
        let (jobs, records) = self.core.read(|peer| {
            output.contents.remarks = remarks(peer);
            (stored_jobs(peer), peer.expected_records())
        });
        output.send_store(snapshot).await?;
        self.send_payloads(&jobs, output).await?;
        self.send_records(records, output).await?;
        // The snapshot's logs may have had submits that were not yet known to be committed.
        for (keepers, jobs) in self.core.read(stored_jobs) {
            for (_, info, payload) in jobs {
                self.send_payload(info.user.uid, &payload, &keepers, output).await?;
            }
            yield_now().await;
        }
        Ok(())
    }

    async fn send_payloads(&self, jobs: &[StoredJobs], output: &mut Output) -> Result<()> {
        let mut lacking = Vec::new();
        for (keepers, jobs) in jobs {
            for (key, info, payload) in jobs {
                if self.send_payload(info.user.uid, payload, keepers, output).await? {
                    output.contents.unfinished_jobs += 1;
                } else if self.core.job(*key).is_some_and(|job| !job.state().is_final()) {
                    lacking.push(info.number.to_string());
                }
            }
            yield_now().await;
        }
        if !lacking.is_empty() {
            let (count, ids) = (counted(lacking.len(), "unfinished job"), listed(&lacking));
            let cause = format!("the backup lacks the script, environment or files of {count}: {ids}");
            output
                .contents
                .gaps
                .push(Error::unavailable(cause).remedy("again once `peerq status` shows every node up"));
        }
        Ok(())
    }

    /// Returns whether the backup has all of it. Only a failure to write is an error.
    async fn send_payload(&self, uid: u32, payload: &PayloadRef, from: &[NodeId], output: &mut Output) -> Result<bool> {
        let mut is_whole = true;
        for key in BlobKey::named_by(uid, payload) {
            if let Some(bytes) = self.send_blob(key, from, output).await?.filter(|_| key.kind == BlobKind::Manifest) {
                let has_pieces = self.send_pieces(uid, &bytes, from, output).await?;
                output.blobs.insert(key, has_pieces);
            }
            is_whole &= output.has(key);
        }
        Ok(is_whole)
    }

    async fn send_pieces(&self, uid: u32, manifest: &[u8], from: &[NodeId], output: &mut Output) -> Result<bool> {
        let Ok(Manifest { pieces }) = codec::decode(manifest) else { return Ok(false) };
        for key in pieces.into_iter().map(|blob| BlobKey { uid, kind: BlobKind::Piece, blob }) {
            self.send_blob(key, from, output).await?;
            if !output.has(key) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns its bytes, if this is the call that sent it.
    async fn send_blob(&self, key: BlobKey, from: &[NodeId], output: &mut Output) -> Result<Option<Vec<u8>>> {
        if output.blobs.contains_key(&key) {
            return Ok(None);
        }
        let bytes = self.payloads.read_blob(key, from).await.ok();
        output.blobs.insert(key, bytes.is_some());
        if let Some(bytes) = &bytes {
            output.send(&Part::Blob(key.uid, key.kind, bytes.clone().into())).await?;
        }
        Ok(bytes)
    }

    async fn send_records(&self, mut wanted: Positions, output: &mut Output) -> Result<()> {
        let mut deadline = Instant::now() + RECORD_WAIT;
        loop {
            let (me, mut all_answered) = (self.core.id(), true);
            let others = self.core.read(Peer::record_sources).into_iter().filter(|&node| node != me);
            let before = wanted.clone();
            for source in [me].into_iter().chain(others) {
                all_answered &= self.send_records_of(source, &mut wanted, output).await?;
            }
            if wanted.is_empty() {
                return Ok(());
            } else if all_answered && self.core.read(|peer| are_lost(peer, &wanted)) {
                output.contents.remarks.push("the cluster has lost some records, which the backup lacks too".into());
                return Ok(());
            } else if wanted != before {
                deadline = Instant::now() + RECORD_WAIT;
            } else if Instant::now() >= deadline {
                let cause = "the backup lacks some of the cluster's records, which no node that answers has";
                let remedy = "again once `peerq status` shows every node up";
                output.contents.gaps.push(Error::unavailable(cause).remedy(remedy));
                return Ok(());
            }
            sleep(RECORD_RETRY).await;
        }
    }

    /// Takes what that node has off `wanted`. Returns whether it answered to the end.
    async fn send_records_of(&self, source: NodeId, wanted: &mut Positions, output: &mut Output) -> Result<bool> {
        while !wanted.is_empty() {
            let Ok((batch, blobs, unreached)) = self.history.read(source, wanted).await else { return Ok(false) };
            if batch.positions.within(wanted).is_empty() {
                break;
            }
            wanted.remove(&batch.positions);
            let gap = unreached.map(|error| error.within("the backup lacks the scripts of some ended jobs"));
            output.contents.gaps.extend(gap.filter(|_| output.contents.gaps.is_empty()));
            for (_, record) in &batch.records {
                match record {
                    Record::Job(_) => output.contents.job_records += 1,
                    Record::Attempt(_) => output.contents.attempt_records += 1,
                    Record::Audit(_) => output.contents.audit_records += 1,
                }
            }
            let blobs = blobs.into_iter().map(|(uid, bytes)| (uid, bytes.into())).collect();
            output.send(&Part::Records(batch, blobs)).await?;
        }
        Ok(true)
    }
}

impl Backup {
    pub async fn write_to(self, stream: UnixStream) {
        let contents = BackupContents { node: self.node.core.name().into(), ..BackupContents::default() };
        let mut output = Output { stream, parts: 0, contents, blobs: BTreeMap::new() };
        let written = async {
            output.send_bytes(MAGIC).await?;
            self.node.write(&mut output).await
        };
        let last = match written.await {
            Ok(()) => Part::End(output.contents.clone()),
            Err(error) => {
                tracing::warn!("a backup failed: {}", error.cause);
                Part::Failed(error)
            }
        };
        // A client that has this may start the next backup at once.
        drop(self);
        drop(output.send(&last).await);
    }
}

impl Output {
    fn has(&self, key: BlobKey) -> bool {
        self.blobs.get(&key) == Some(&true)
    }

    async fn send(&mut self, part: &Part) -> Result<()> {
        self.send_bytes(&file::frame(self.parts, part)).await?;
        self.parts += 1;
        Ok(())
    }

    async fn send_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let sent = timeout(STALL_LIMIT, self.stream.write_all(bytes)).await.unwrap_or_else(|late| Err(late.into()));
        if sent.is_err() {
            // Half a part may have left, and nothing may follow that.
            drop(self.stream.shutdown().await);
        }
        sent.map_err(|error| Error::failed(format!("its client has stopped reading ({error})")))
    }

    async fn send_store(&mut self, snapshot: File) -> Result<()> {
        let snapshot = Arc::new(snapshot);
        loop {
            let (snapshot, mut bytes) = (snapshot.clone(), Vec::new());
            let reading =
                spawn_blocking(move || snapshot.take(STORE_PART_BYTES).read_to_end(&mut bytes).map(|_| bytes));
            let bytes = reading.await.unwrap_or_else(|error| Err(error.into()));
            let bytes = bytes.map_err(|error| Error::failed(error).within("cannot read the store's snapshot"))?;
            if bytes.is_empty() {
                return Ok(());
            }
            self.send(&Part::Store(bytes.into())).await?;
        }
    }
}

fn stored_jobs(peer: &Peer) -> Vec<StoredJobs> {
    let ledgers = peer.ledgers();
    let jobs_in = |id| ledgers.payloads(id).map(|(key, info, payload)| (key, info.clone(), payload.clone())).collect();
    ledgers.kept().map(|(id, keepers)| (keepers.all().collect(), jobs_in(id))).collect()
}

fn are_lost(peer: &Peer, positions: &Positions) -> bool {
    peer.archive().lost_before().is_some() && peer.archive().lacks(positions).is_empty()
}

fn remarks(peer: &Peer) -> Vec<String> {
    let (gossip, kept) = (peer.gossip(), BTreeSet::from_iter(peer.ledgers().kept().map(|(id, _)| id)));
    let elsewhere = gossip.state().queue.unfinished().filter(|job| !kept.contains(&job.key.ledger)).count();
    let down = gossip.members().current().filter(|member| !gossip.is_up(member.id()));
    let down = listed(down.map(|member| &member.profile.name));
    let mut remarks = Vec::new();
    if elsewhere > 0 {
        let jobs = counted(elsewhere, "unfinished job");
        remarks.push(format!("it lacks {jobs} that only other nodes store, and a restore ends those as lost"));
    }
    if !down.is_empty() {
        remarks.push(format!("it lacks anything that was known only to the nodes that were down: {down}"));
    }
    remarks
}
