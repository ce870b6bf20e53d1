//! Fills a node's archive with what format 1 remembered: the attempts that ran on it, and the jobs that its queue has.
//!
//! Ledgers that are still open make their own records once the cluster runs.

use std::{fs, io, path::Path, sync::Arc};

use anyhow::{Context, Result};
use peerq_gossip::{NodeId, WallTime, codec::Unknown};
use peerq_model::{
    JobKey, JobRecord, JobState, PayloadRef, Position, Positions, Record, RecordBatch, Summary, TaskPage, limits,
};
use peerq_placement::{Peer, Queue, Shared, stored::own_stream_after};

use super::{decode::read, history::HistoryRow, notes, payload};
use crate::{
    history::ArchiveFile,
    payloads::BlobFiles,
    store::{ARCHIVE_NAME, Store},
};

/// Each batch costs a sync, and is all of the history that is in memory.
const BATCH_RECORDS: usize = 2000;

struct Writer {
    file: ArchiveFile,
    batch: RecordBatch,
    /// The next position in this node's own stream.
    own: Position,
}

/// Everything is on disk when it returns, apart from the count that it adds to the store's open transaction.
pub fn fill(store: &Store, peer: &Peer, dir: &Path) -> Result<()> {
    remove(dir).with_context(|| format!("cannot replace {}", dir.join(ARCHIVE_NAME).display()))?;
    let (me, shared) = (peer.gossip().me().id(), peer.gossip().state());
    let own = Position { stream: Position::stream_of(me), number: 0 };
    let mut writer = Writer { file: ArchiveFile::open(dir)?, batch: RecordBatch::default(), own };
    writer.add_retired_ledgers(shared)?;
    writer.add_scripts(store, &shared.queue, me, &BlobFiles::new(dir))?;
    // Format 1's readers skipped a row that they could not read, too.
    store.for_each_history_row(|row| match read::<HistoryRow>(row) {
        Ok(row) => writer.add_own(Record::Attempt(row.into_record(me, store, &shared.queue).into())),
        Err(_) => Ok(()),
    })?;
    writer.flush(&[])?;
    Ok(store.add_to_rewrite(&own_stream_after(writer.own.number))?)
}

/// An archive beside a store of format 1 is from a try that was cut short or undone. The old release may have run since,
/// so its positions would now stand for other records.
fn remove(dir: &Path) -> io::Result<()> {
    ["-wal", ""].iter().try_for_each(|suffix| match fs::remove_file(dir.join(format!("{ARCHIVE_NAME}{suffix}"))) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    })
}

impl Writer {
    /// Every node gives a job's record the same position: its index in its ledger's stream.
    fn add_retired_ledgers(&mut self, shared: &Shared) -> Result<()> {
        let mut without_records = shared.expected_records();
        for ledger in shared.retired_ledgers() {
            let count = ledger.retired_with.unwrap_or(0);
            without_records.remove(&Positions::from(Position::range(ledger.id.0, 0..count.into())));
            // An outcome that has not reached this node stays uncovered, and is fetched from a node that has it.
            let jobs = (0..count).filter_map(|index| shared.queue.get(JobKey { ledger: ledger.id, index }));
            for job in jobs.filter(|job| job.state().is_final()) {
                let position = Position { stream: ledger.id.0, number: job.key.index.into() };
                self.add(position, job_record(job, &shared.queue, None, ledger.keepers.all().collect()))?;
            }
        }
        self.batch.positions.add(&without_records);
        self.flush(&[])
    }

    /// Only an array's origin had its payload, so it makes a second record of the job, which takes the other's place.
    fn add_scripts(&mut self, store: &Store, queue: &Queue, me: NodeId, blobs: &BlobFiles) -> Result<()> {
        let may_be_rerun = |job: &&Arc<Summary>| {
            let has_failed = job.state().is_final() && job.state() != JobState::Completed;
            has_failed && job.info.origin == me && job.info.request.array.is_some()
        };
        for job in queue.all().filter(may_be_rerun) {
            let Some(note) = store.raw_note(&notes::script_name(job.info.number))? else { continue };
            let whole = read(&note).map_err(|error| store.unreadable(&error))?;
            let (uid, ended) = (job.info.user.uid, job.ended.unwrap_or_default());
            let kept_until = WallTime(ended.0.saturating_add(limits::RERUN_WINDOW.as_millis() as u64));
            let (reference, payload) = payload::import(&whole, blobs, uid, kept_until)?;
            let is_command = |blob| reference.command_blobs().any(|it| it == blob);
            let commands = payload.split().1.into_iter().filter(|(blob, _)| is_command(*blob));
            let commands = Vec::from_iter(commands.map(|(_, bytes)| (uid, bytes)));
            self.add_own(job_record(job, queue, Some(reference), vec![me]))?;
            self.flush(&commands)?;
        }
        Ok(blobs.sync().map_err(payload::unwritable)?)
    }

    fn add_own(&mut self, record: Record) -> Result<()> {
        let position = self.own;
        self.own = position.next();
        self.add(position, record)
    }

    fn add(&mut self, position: Position, record: Record) -> Result<()> {
        if self.batch.records.len() >= BATCH_RECORDS {
            self.flush(&[])?;
        }
        self.batch.positions.insert(position..position.next());
        self.batch.records.push((position, record));
        Ok(())
    }

    fn flush(&mut self, commands: &[(u32, Vec<u8>)]) -> Result<()> {
        Ok(self.file.add_records(&std::mem::take(&mut self.batch), commands)?)
    }
}

fn job_record(job: &Summary, queue: &Queue, payload: Option<PayloadRef>, keepers: Vec<NodeId>) -> Record {
    let pages = (0..=TaskPage::of(job.info.task_count())).filter_map(|page| queue.page(job.key, page));
    let pages = pages.map(|page| TaskPage::clone(page)).collect();
    Record::Job(JobRecord { summary: job.clone(), pages, payload, keepers, unknown: Unknown::NONE }.into())
}
