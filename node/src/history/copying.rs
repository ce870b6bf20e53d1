//! Carries out the peer's offers and pulls. A job's script and command line travel with its record.

use std::{collections::BTreeSet, rc::Rc};

use peerq_gossip::NodeId;
use peerq_model::{BlobRef, Error, ErrorKind, Positions, Record, RecordBatch, Result};
use peerq_placement::{ArchiveEvent, ArchiveTask, COPIES, Input, OfferError, Peer};
use serde_bytes::ByteBuf;
use tokio::task::spawn_local;

use super::{
    History,
    archive::commands::{self, CommandKey},
};
use crate::cluster::calls::history::{OfferRecords, ReadCommands, ReadRecords};

/// A batch ends once its jobs' scripts come to this much.
const COMMAND_BYTES: u64 = 1 << 20;
/// More ranges would not fit in a call.
pub const MAX_RANGES: usize = 2048;

/// Each with its owner's uid.
type Commands = Vec<(u32, Vec<u8>)>;

impl History {
    pub fn perform(self: &Rc<Self>, task: ArchiveTask) {
        let this = self.clone();
        spawn_local(async move {
            let event = match task {
                ArchiveTask::Offer(to, positions) => {
                    let answer = this.rpc.call_unless_down(to, OfferRecords { positions }).await;
                    let covered = answer.map_err(|_| OfferError::Unanswered);
                    ArchiveEvent::Offered(to, covered.and_then(|covered| covered.ok_or(OfferError::Refused)))
                }
                ArchiveTask::Pull(from, wanted) => {
                    ArchiveEvent::Pulled(from, this.pull(from, &wanted).await.flatten().ok())
                }
                ArchiveTask::Drop(positions) => return this.archive.remove(positions).await,
            };
            this.core.send(Input::Archive(event));
        });
    }

    /// One batch of what that node has of these, with the commands that it names. The error says why one of those that
    /// may still exist is missing.
    pub async fn read(&self, source: NodeId, wanted: &Positions) -> Result<(RecordBatch, Commands, Option<Error>)> {
        let batch = self.fetch_batch(source, wanted).await?;
        let named = Vec::from_iter(commands_of(&batch));
        let (mut commands, mut unreached) = (self.fetch_commands(source, named.clone()).await?, None);
        for (uid, blob) in absent(named, &commands) {
            match self.command_blob(uid, blob).await {
                Ok(bytes) => commands.push((uid, bytes)),
                Err(error) if error.kind == ErrorKind::NotFound => {}
                Err(error) => unreached = Some(error),
            }
        }
        Ok((batch, commands, unreached))
    }

    /// A script or command line of a job that has ended. The caller has checked that the user may have it.
    pub async fn command_blob(&self, uid: u32, blob: BlobRef) -> Result<Vec<u8>> {
        let mut failure = Error::not_found("no node has the job's script or command line any more");
        let others = self.core.read(Peer::record_sources).into_iter().filter(|&node| node != self.core.id());
        for source in [self.core.id()].into_iter().chain(others.take(2 * COPIES)) {
            match self.fetch_commands(source, vec![(uid, blob)]).await.map(|mut found| found.pop()) {
                Ok(Some((_, bytes))) if BlobRef::of(&bytes) == blob => return Ok(bytes),
                Ok(_) => {}
                Err(error) => failure = error.within(self.core.name_of(source)).remedy("again when it is up"),
            }
        }
        Err(failure)
    }

    pub(super) async fn take_offer(&self, from: NodeId, positions: &Positions) -> Result<Option<Positions>> {
        let takes_offers = || self.core.read(|peer| peer.archive().takes_offers());
        if from != self.core.id() {
            self.core.send(Input::Archive(ArchiveEvent::OfferedBy(from)));
        }
        let lacking = positions.without(&self.archive.coverage());
        let is_refused = !takes_offers() || (!lacking.is_empty() && self.pull(from, &lacking).await?.is_err());
        // A leave that has begun meanwhile may not know of these.
        Ok((!is_refused && takes_offers()).then(|| positions.within(&self.archive.coverage())))
    }

    /// What is still in this node's outboxes comes first.
    pub(super) async fn batch(&self, wanted: &Positions) -> Result<RecordBatch> {
        let mut batch = self.core.read(|peer| peer.unarchived(wanted));
        if batch.positions.is_empty() {
            batch = self.archive.batch(wanted).await?;
        }
        let (mut seen, mut bytes) = (BTreeSet::new(), 0);
        let end = batch.records.iter().position(|(_, record)| {
            let is_full = bytes >= COMMAND_BYTES;
            let new = commands::named_by(record).into_iter().filter(|key| seen.insert(*key));
            bytes += new.map(|(_, blob)| u64::from(blob.bytes)).sum::<u64>();
            is_full
        });
        if let Some(end) = end {
            batch.positions = batch.positions.before(batch.records[end].0);
            batch.records.truncate(end);
        }
        Ok(batch)
    }

    /// A job that has just ended has them among the payloads still.
    pub(super) async fn commands(&self, wanted: &[CommandKey]) -> Result<Vec<(u32, ByteBuf)>> {
        let (mut found, mut room) = (Vec::new(), peerq_api::MAX_REQUEST_BYTES / 2);
        for &(uid, blob) in wanted {
            let Some(left) = room.checked_sub(blob.bytes as usize) else { break };
            let bytes = match self.archive.command((uid, blob)).await {
                Ok(Some(bytes)) => Some(bytes),
                archived => self.payloads.read_local(uid, blob).await.map_or(archived, |bytes| Ok(Some(bytes)))?,
            };
            if let Some(bytes) = bytes {
                found.push((uid, bytes.into()));
                room = left;
            }
        }
        Ok(found)
    }

    /// Fetches some of the commands that records here name, and that are missing. Returns whether it got any.
    pub(super) async fn repair_commands(&self) -> Result<bool> {
        let missing = self.archive.read(|reader| commands::some_missing(reader.connection)).await?;
        let sources = self.core.read(Peer::record_sources).into_iter().filter(|_| !missing.is_empty());
        for source in sources.take(2 * COPIES) {
            let found = self.fetch_commands(source, missing.clone()).await.unwrap_or_default();
            if found.iter().any(|(uid, bytes)| missing.contains(&(*uid, BlobRef::of(bytes)))) {
                return self.archive.add(RecordBatch::default(), found).await.map(|()| true);
            }
        }
        Ok(false)
    }

    /// The outer error is the source's, and the inner one this node's. Returns whether the source had any.
    async fn pull(&self, source: NodeId, wanted: &Positions) -> Result<Result<bool>> {
        let _turn = self.transfers.acquire().await;
        let batch = self.fetch_batch(source, wanted).await?;
        if batch.positions.is_empty() {
            return Ok(Ok(false));
        }
        let (named, mut commands, mut remote) = (commands_of(&batch), Vec::new(), Vec::new());
        if !named.is_empty() {
            let all = Vec::from_iter(named.iter().copied());
            let lacking = self.archive.read(|reader| commands::lacking(reader.connection, named)).await;
            for (uid, blob) in lacking.unwrap_or(all) {
                match self.payloads.read_local(uid, blob).await {
                    Some(bytes) => commands.push((uid, bytes)),
                    None => remote.push((uid, blob)),
                }
            }
        }
        commands.extend(self.fetch_commands(source, remote.clone()).await?);
        // A job's keepers erase their copies once its record is stored, so this is the last chance to ask them.
        let mut lacking = absent(remote, &commands);
        for (_, record) in &batch.records {
            let Record::Job(job) = record else { continue };
            for (uid, blob) in commands::named_by(record).into_iter().filter(|key| lacking.remove(key)) {
                commands.extend(self.payloads.read(uid, blob, &job.keepers).await.map(|bytes| (uid, bytes)));
            }
        }
        Ok(self.archive.add(batch, commands).await.map(|()| true))
    }

    async fn fetch_batch(&self, source: NodeId, wanted: &Positions) -> Result<RecordBatch> {
        let wanted: Positions = wanted.ranges().take(MAX_RANGES).collect();
        let mut batch = self.rpc.call_unless_down(source, ReadRecords { wanted: wanted.clone() }).await?;
        batch.positions = batch.positions.within(&wanted);
        batch.records.retain(|(position, _)| batch.positions.contains(*position));
        Ok(batch)
    }

    async fn fetch_commands(&self, source: NodeId, wanted: Vec<CommandKey>) -> Result<Commands> {
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let found = self.rpc.call_unless_down(source, ReadCommands { wanted }).await?;
        Ok(found.into_iter().map(|(uid, bytes)| (uid, bytes.into_vec())).collect())
    }
}

fn absent(wanted: Vec<CommandKey>, found: &Commands) -> BTreeSet<CommandKey> {
    let mut absent = BTreeSet::from_iter(wanted);
    found.iter().for_each(|(uid, bytes)| _ = absent.remove(&(*uid, BlobRef::of(bytes))));
    absent
}

fn commands_of(batch: &RecordBatch) -> BTreeSet<CommandKey> {
    batch.records.iter().flat_map(|(_, record)| commands::named_by(record)).collect()
}
