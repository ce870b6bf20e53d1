//! This node's archive of records. The file is read and written on other threads, so that it never delays a lease.

pub mod commands;
mod file;
mod listing;
mod rows;
#[cfg(test)]
pub mod tests;
mod totals;

use std::{
    cell::{Cell, Ref, RefCell},
    fs,
    path::{Path, PathBuf},
};

use peerq_gossip::WallTime;
use peerq_model::{BlobRef, Error, Positions, RecordBatch, Result};
use peerq_placement::{ArchiveEvent, Input};
use rusqlite::Connection;
use tokio::{
    sync::{Mutex, Notify, Semaphore},
    task::spawn_blocking,
};

use self::{commands::CommandKey, file::ArchiveError};
pub use self::{file::ArchiveFile, rows::Reader};
use crate::{
    core::Core,
    payloads::room::{self, Purpose},
    store::ARCHIVE_NAME,
};

/// A long sum or check takes one, and leaves the others for quick lookups.
const READERS: usize = 3;

pub struct Archive {
    core: Core,
    dir: PathBuf,
    /// `None` while it cannot be opened.
    file: Mutex<Option<ArchiveFile>>,
    /// It shrinks before records are removed, and grows after they are added.
    coverage: RefCell<Positions>,
    readers: RefCell<Vec<Connection>>,
    reader_turns: Semaphore,
    /// Counts the files that were set aside, so that no connection to one is used again.
    generation: Cell<u32>,
    failure: RefCell<Option<String>>,
    has_refused: Cell<bool>,
    /// Told when damage has left something to fetch or to work out again.
    pub damage: Notify,
}

impl Archive {
    /// On a full disk the node still starts, and the file is opened by the next write.
    pub fn open(core: Core, dir: &Path) -> Result<Self, ArchiveError> {
        let (file, failure) = match open_or_replace(dir) {
            Ok(file) => (Some(file), None),
            Err(ArchiveError::Newer) => return Err(ArchiveError::Newer),
            Err(error) => (None, Some(error.to_string())),
        };
        let coverage = file.as_ref().map(|file| file.coverage().clone());
        coverage.iter().for_each(|it| core.send(Input::Archive(ArchiveEvent::Loaded(it.clone()))));
        Ok(Self {
            core,
            dir: dir.into(),
            file: file.into(),
            coverage: coverage.unwrap_or_default().into(),
            readers: RefCell::default(),
            reader_turns: Semaphore::new(READERS),
            generation: Cell::new(0),
            has_refused: failure.is_some().into(),
            failure: failure.into(),
            damage: Notify::new(),
        })
    }

    pub fn coverage(&self) -> Ref<'_, Positions> {
        self.coverage.borrow()
    }

    /// Why it takes no records.
    pub fn failure(&self) -> Option<String> {
        self.failure.borrow().clone()
    }

    pub async fn add(&self, batch: RecordBatch, commands: Vec<(u32, Vec<u8>)>) -> Result<()> {
        let (dir, bytes) = (self.dir.clone(), commands.iter().map(|(_, bytes)| bytes.len() as u64).sum());
        let added = self.write(move |file| match room::check(&dir, bytes, Purpose::Records) {
            Ok(()) => file.add_records(&batch, &commands).map(Ok),
            Err(refusal) => Ok(Err(refusal)),
        });
        let added = added.await.flatten();
        let failure = added.as_ref().err().map(|error| error.cause.clone());
        self.has_refused.set(failure.is_some());
        match (self.failure.replace(failure.clone()), failure) {
            (None, Some(cause)) => tracing::error!("cannot store records: {cause}"),
            (Some(_), None) => tracing::info!("records can be stored again"),
            _ => {}
        }
        added
    }

    /// A node that only stood in for a holder may never be offered a record again, which would end its failure.
    pub async fn retry(&self) {
        if self.has_refused.get() {
            drop(self.add(RecordBatch::default(), Vec::new()).await);
        }
    }

    pub async fn remove(&self, positions: Positions) {
        let doomed = positions.clone();
        if let Err(error) = self.write_in(self.file.lock().await, &positions, move |file| file.remove(&doomed)).await {
            tracing::debug!("cannot remove records: {}", error.cause);
            // The peer takes what it has asked to drop for gone, and would fetch it again and again.
            self.core.send(Input::Archive(ArchiveEvent::Stored(positions.within(&self.coverage()))));
        }
    }

    /// Deletes some of what is older, or else brings one sum up to date. Returns whether more may be due.
    pub async fn tidy(&self, oldest: Option<WallTime>) -> Result<bool> {
        let tidied = self.write(move |file| match oldest.map_or(Ok(false), |oldest| file.expire(oldest))? {
            true => Ok((true, Positions::default())),
            false => totals::refresh(&file.connection),
        });
        let (is_busy, damaged) = tidied.await?;
        self.remove_damaged(damaged).await;
        Ok(is_busy)
    }

    /// One batch of those that it has.
    pub async fn batch(&self, wanted: &Positions) -> Result<RecordBatch> {
        if self.failure.borrow().is_none() && wanted.within(&self.coverage()).is_empty() {
            return Ok(RecordBatch::default());
        }
        let wanted = wanted.clone();
        let (batch, damaged) = self.write(move |file| file.read(&wanted)).await?;
        self.remove_damaged(damaged).await;
        Ok(batch)
    }

    /// What it finds damaged is left out, and is no longer covered when this returns.
    pub async fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Reader) -> file::Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = self.reader_turns.acquire().await;
        let (idle, dir, generation) = (self.readers.borrow_mut().pop(), self.dir.clone(), self.generation.get());
        let reading = spawn_blocking(move || {
            let connection = idle.map_or_else(|| file::connect(&dir), Ok)?;
            let transaction = connection.unchecked_transaction()?;
            let mut reader = Reader { connection: &connection, damaged: Positions::default() };
            let (found, damaged) = (work(&mut reader)?, reader.damaged);
            drop(transaction);
            Ok((found, damaged, connection))
        });
        let read = reading.await.map_err(Error::failed)?;
        drop(turn);
        let was_replaced = || Error::unavailable(format!("its {ARCHIVE_NAME} was corrupt, and is being fetched again"));
        if generation != self.generation.get() {
            return Err(was_replaced());
        }
        match read {
            Ok((found, damaged, connection)) => {
                self.readers.borrow_mut().push(connection);
                self.remove_damaged(damaged).await;
                Ok(found)
            }
            Err(ArchiveError::Corrupt(why)) => {
                let slot = self.file.lock().await;
                // A second reader must not have the new file put in the place of the corrupt one.
                if generation != self.generation.get() {
                    return Err(was_replaced());
                }
                self.write_in(slot, &Positions::default(), |_| Err(ArchiveError::Corrupt(why))).await
            }
            Err(error) => Err(Error::failed(error)),
        }
    }

    /// One that fails its hash is noted as missing, and so is fetched again.
    pub async fn command(&self, key: CommandKey) -> Result<Option<Vec<u8>>> {
        let read = self.read(move |reader| {
            Ok(commands::read(reader.connection, key)?.map(|bytes| (BlobRef::of(&bytes) == key.1).then_some(bytes)))
        });
        let found = read.await?;
        if found == Some(None) {
            tracing::warn!("a script in {ARCHIVE_NAME} is damaged, and will be fetched again");
            self.write(move |file| commands::discard(&file.connection, key)).await?;
            self.damage.notify_one();
        }
        Ok(found.flatten())
    }

    async fn remove_damaged(&self, damaged: Positions) {
        if !damaged.is_empty() {
            tracing::warn!("some records in {ARCHIVE_NAME} are damaged, and will be fetched again");
            let found = damaged.clone();
            let remove = move |file: &mut ArchiveFile| file.remove(&file.with_later_gaps(&found)?);
            if let Err(error) = self.write_in(self.file.lock().await, &damaged, remove).await {
                tracing::debug!("cannot remove damaged records: {}", error.cause);
            }
            self.damage.notify_one();
        }
    }

    async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut ArchiveFile) -> file::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.write_in(self.file.lock().await, &Positions::default(), work).await
    }

    /// No reader relies on `removed` once the work has begun. If the caller is dropped, the file is opened again.
    async fn write_in<T: Send + 'static>(
        &self,
        mut slot: tokio::sync::MutexGuard<'_, Option<ArchiveFile>>,
        removed: &Positions,
        work: impl FnOnce(&mut ArchiveFile) -> file::Result<T> + Send + 'static,
    ) -> Result<T> {
        let before = self.coverage().clone();
        self.coverage.borrow_mut().remove(removed);
        let (file, dir) = (slot.take(), self.dir.clone());
        let was_closed = file.is_none();
        // A node alone has the only copy, most of which can still be read.
        let can_refetch = self.core.read(|peer| peer.gossip().size() > 1);
        let writing = spawn_blocking(move || {
            let mut file = file.map_or_else(|| open_or_replace(&dir), Ok)?;
            match work(&mut file) {
                Err(ArchiveError::Corrupt(why)) if can_refetch => {
                    drop(file);
                    Ok((replace(&dir, &why)?, Err(ArchiveError::Corrupt(why)), true))
                }
                result => Ok((file, result, false)),
            }
        });
        let written: file::Result<_> = writing.await.map_err(Error::failed)?;
        let (file, result, is_replaced) = written.map_err(Error::failed)?;
        if is_replaced || was_closed {
            self.generation.update(|generation| generation + 1);
            self.readers.borrow_mut().clear();
            self.failure.take();
        } else if let Err(error @ ArchiveError::Corrupt(_)) = &result {
            self.failure.replace(Some(error.to_string()));
        }
        let after = file.coverage();
        let events = match was_closed {
            true => vec![ArchiveEvent::Loaded(after.clone())],
            false if before == *after => Vec::new(),
            false => vec![ArchiveEvent::Stored(after.without(&before)), ArchiveEvent::Removed(before.without(after))],
        };
        events.into_iter().for_each(|event| self.core.send(Input::Archive(event)));
        self.coverage.replace(after.clone());
        *slot = Some(file);
        result.map_err(Error::failed)
    }
}

fn open_or_replace(dir: &Path) -> file::Result<ArchiveFile> {
    match ArchiveFile::open(dir) {
        Err(ArchiveError::Corrupt(why)) => replace(dir, &why),
        opened => opened,
    }
}

/// The corrupt file is kept, since it may have the only copy of something.
fn replace(dir: &Path, why: &str) -> file::Result<ArchiveFile> {
    tracing::error!("{ARCHIVE_NAME} is corrupt ({why}); it is now damaged-{ARCHIVE_NAME}, and is being fetched again");
    for suffix in ["-wal", ""] {
        let name = format!("{ARCHIVE_NAME}{suffix}");
        if dir.join(&name).exists() {
            fs::rename(dir.join(&name), dir.join(format!("damaged-{name}")))?;
        }
    }
    ArchiveFile::open(dir)
}
