//! A copy of the store as of one commit, made a little at a time while commits go on.

use std::{
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::Duration,
};

use rusqlite::{
    Connection,
    backup::{Backup, StepResult},
};
use tokio::time::sleep;

use super::{SNAPSHOT_NAME, Store, StoreError};

/// Only the store's own connection can read it, and so only the daemon's thread. A step of 512 KiB delays no lease.
const PAGES_PER_STEP: i32 = 128;
const PAUSE: Duration = Duration::from_millis(1);

impl Store {
    /// How much disk a snapshot takes.
    pub fn size(&self) -> Result<u64, StoreError> {
        let query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        self.connection.query_row(query, [], |row| row.get(0)).map_err(|error| self.explain(&error))
    }

    /// Returns a file that has no name, and holds every commit up to now. Only one may be in the making.
    pub async fn snapshot(&self) -> Result<File, StoreError> {
        let path = self.path.with_file_name(SNAPSHOT_NAME);
        let unusable = |error: &dyn std::error::Error| StoreError::Unusable(path.clone(), error.to_string());
        let file = File::options().read(true).write(true).create(true).truncate(true).mode(0o600).open(&path);
        let file = file.map_err(|error| unusable(&error))?;
        let copied = self.copy_to(&path).await;
        drop(fs::remove_file(&path));
        copied.map(|()| file).map_err(|error| unusable(&error))
    }

    /// SQLite applies this connection's commits to the pages that it has already copied.
    async fn copy_to(&self, path: &Path) -> rusqlite::Result<()> {
        let mut copy = Connection::open(path)?;
        copy.execute_batch("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")?;
        let backup = Backup::new(&self.connection, &mut copy)?;
        while backup.step(PAGES_PER_STEP)? != StepResult::Done {
            sleep(PAUSE).await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::Cell, io};

    use peerq_api::STORE_NAME;

    use super::{super::tests::commit, *};

    #[tokio::test]
    async fn a_snapshot_has_every_commit_that_was_made_between_its_steps() {
        let (dir, restored) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let store = Store::create(dir.path(), "note", |_| ()).unwrap();
        commit(&store, &[("first", Some("0")), ("large", Some(&"x".repeat(4 << 20)))]);
        let commits = Cell::new(0);
        let keep_committing = async {
            loop {
                commits.update(|count| count + 1);
                let count = commits.get().to_string();
                commit(&store, &[("first", Some(&count)), (&count, Some("added"))]);
                sleep(PAUSE).await;
            }
        };
        let mut snapshot =
            tokio::select! { made = store.snapshot() => made.unwrap(), never = keep_committing => never };
        assert!(commits.get() > 1 && !dir.path().join(SNAPSHOT_NAME).exists());
        io::copy(&mut snapshot, &mut File::create(restored.path().join(STORE_NAME)).unwrap()).unwrap();
        assert!(Store::open(restored.path()).unwrap().unwrap().records().unwrap() == store.records().unwrap());
    }
}
