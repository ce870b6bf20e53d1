//! A node's store: one SQLite file, which a commit syncs before it returns.
//!
//! `records` and `large_records` hold the peer's journal, `notes` what the daemon remembers for itself, and `attempts`
//! and `traces` what lately ran here. The cluster's records and users' payloads are in files of their own.
//! Every value carries a checksum, since SQLite has none and a flipped bit could hand a task out twice.
//! Every commit carries a number, by which [`mark`] notices that some are missing.

mod attempts;
pub mod checksum;
mod error;
mod mark;
mod migration;
mod snapshot;
mod traces;

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    time::UNIX_EPOCH,
};

use peerq_api::STORE_NAME;
use peerq_gossip::{
    WallTime,
    codec::{self, DecodeError},
    journal::{Records, Writes},
};
use peerq_model::ClaimId;
use peerq_placement::{Batch, HighWater};
use rusqlite::{Connection, OpenFlags, OptionalExtension, params};
use serde::{Serialize, de::DeserializeOwned};

pub use self::error::StoreError;
use self::{
    checksum::{seal, unsealed},
    mark::{Marker, Tag},
};

/// The file of the cluster's records, beside the store.
pub const ARCHIVE_NAME: &str = "records.db";

const SNAPSHOT_NAME: &str = "store.db-snapshot";

/// Raise this with a migration whenever the tables or the codec's format change.
const VERSION: u32 = 2;
const APPLICATION_ID: u32 = u32::from_be_bytes(*b"PEEQ");

/// To compare a key in `records`, SQLite reads the whole row. A ledger's snapshot there would slow all its neighbours.
const LARGE_RECORD_BYTES: usize = 8 << 10;

const TABLES: &str = "
    CREATE TABLE notes (name TEXT PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE records (key BLOB PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE large_records (key BLOB PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE attempts (
        ledger INTEGER, job INTEGER, task INTEGER, attempt INTEGER, ended INTEGER NOT NULL, value BLOB NOT NULL,
        PRIMARY KEY (ledger, job, task, attempt)
    ) WITHOUT ROWID;";
/// A store of format 1 has these only once a job has run on its node.
const TRACE_TABLES: &str = "
    CREATE TABLE IF NOT EXISTS traces (claim INTEGER PRIMARY KEY, saved INTEGER NOT NULL, value BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS traces_by_age ON traces (saved);";

/// An attempt's encoded samples, with the time at which they are saved.
pub type Trace = (ClaimId, WallTime, Vec<u8>);

pub struct Store {
    pub path: PathBuf,
    connection: Connection,
    marker: Option<Marker>,
    version: u32,
}

impl Store {
    /// Returns `None` if the folder has no store.
    pub fn open(dir: &Path) -> Result<Option<Self>, StoreError> {
        let path = dir.join(STORE_NAME);
        // The header is read by hand, because SQLite writes to a file merely by opening it.
        let mut header = [0; 72];
        if let Err(error) = File::open(&path).and_then(|mut file| file.read_exact(&mut header)) {
            return match error.kind() {
                ErrorKind::NotFound => Ok(None),
                ErrorKind::UnexpectedEof => Err(StoreError::Corrupt(path, "it is cut short".into())),
                _ => Err(StoreError::Unusable(path, error.to_string())),
            };
        }
        if !header.starts_with(b"SQLite format 3\0") || header[68..] != APPLICATION_ID.to_be_bytes() {
            return Err(StoreError::Corrupt(path, "it does not start as a store does".into()));
        }
        check_version(&path, u32::from_be_bytes([header[60], header[61], header[62], header[63]]))?;
        let mut store = Self::connect(path)?;
        let version = store.connection.pragma_query_value(None, "user_version", |row| row.get(0));
        store.version = version.map_err(|error| store.explain(&error))?;
        check_version(&store.path, store.version)?;
        // The quick check skips the indexes, through which a flipped bit could hide a note or revive a record.
        for check in ["PRAGMA quick_check", "PRAGMA integrity_check(notes)", "PRAGMA integrity_check(large_records)"] {
            let verdict = store.connection.query_row(check, [], |row| row.get::<_, String>(0));
            match verdict.map_err(|error| store.explain(&error))? {
                verdict if verdict == "ok" => {}
                verdict => return Err(store.corrupt(verdict.lines().last().unwrap_or_default())),
            }
        }
        store.check_tables()?;
        // A crash during a backup may have left one.
        drop(fs::remove_file(dir.join(SNAPSHOT_NAME)));
        Ok(Some(store))
    }

    /// Numbers the commits from here on. If earlier ones are missing, it returns how many, and how far they had got.
    /// The next commit then accepts their loss.
    pub fn count_commits(&mut self, tag: Tag) -> Result<Option<(u64, HighWater)>, StoreError> {
        let note = self.sealed_note(mark::NOTE)?;
        note.clone().map(|sealed| self.unseal(mark::NOTE.as_bytes(), sealed)).transpose()?;
        let (marker, lost) = Marker::open(self.path.parent().unwrap_or(&self.path), tag, note.as_deref());
        if lost > 0 {
            // The log goes when the store is closed, and may be the only witness.
            marker.sync().map_err(|error| StoreError::Unusable(self.path.clone(), error.to_string()))?;
        }
        let high_water = self.marker.insert(marker).high_water();
        Ok((lost > 0).then_some((lost, high_water)))
    }

    /// To be called after a commit, and before any number in it is told.
    pub fn raise_high_water(&self, high_water: HighWater) {
        self.marker.iter().for_each(|marker| marker.raise(high_water));
    }

    /// When its files last changed. Opening the store changes them.
    pub fn last_written(dir: &Path) -> Option<WallTime> {
        let changed = |name: &str| fs::metadata(dir.join(name)).ok()?.modified().ok()?.duration_since(UNIX_EPOCH).ok();
        let latest = changed(STORE_NAME).max(changed(&format!("{STORE_NAME}-wal")))?;
        Some(WallTime(latest.as_millis().try_into().ok()?))
    }

    /// Builds the store aside and renames it, so that a crash leaves a whole store or none. It replaces any other.
    pub fn create<T: Serialize>(dir: &Path, note: &str, value: impl FnOnce(&Path) -> T) -> Result<Self, StoreError> {
        let (draft, path) = (dir.join(format!("{STORE_NAME}.new")), dir.join(STORE_NAME));
        let unusable = |error: &dyn std::error::Error| StoreError::Unusable(path.clone(), error.to_string());
        drop(fs::remove_file(&draft));
        File::options().write(true).create_new(true).mode(0o600).open(&draft).map_err(|error| unusable(&error))?;
        let connection = Connection::open(&draft).map_err(|error| unusable(&error))?;
        let setup = format!(
            "PRAGMA journal_mode = OFF; PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {VERSION}; {TABLES}"
        );
        connection.execute_batch(&(setup + TRACE_TABLES)).map_err(|error| unusable(&error))?;
        Self { path: draft.clone(), connection, marker: None, version: VERSION }.set_note(note, &value(&draft))?;
        set_archive_aside(dir).map_err(|error| unusable(&error))?;
        drop(fs::remove_file(dir.join(format!("{STORE_NAME}-wal"))));
        let renamed = File::open(&draft).and_then(|file| file.sync_all()).and_then(|()| fs::rename(&draft, &path));
        renamed.and_then(|()| File::open(dir)?.sync_all()).map_err(|error| unusable(&error))?;
        Self::connect(path)
    }

    pub fn note<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, StoreError> {
        self.raw_note(name)?.map(|bytes| codec::decode(&bytes).map_err(|error| self.unreadable(&error))).transpose()
    }

    pub fn set_note<T: Serialize>(&self, name: &str, value: &T) -> Result<(), StoreError> {
        self.commit_with_note(&Writes::new(), name, value)
    }

    pub fn commit_with_note<T: Serialize>(&self, writes: &Writes, name: &str, value: &T) -> Result<(), StoreError> {
        let written = self.transaction(|| {
            self.write_records(writes)?;
            self.write_note(name, &seal(name.as_bytes(), &codec::encode(value)))
        });
        written.map_err(|error| self.explain(&error))
    }

    pub fn note_names(&self) -> rusqlite::Result<Vec<String>> {
        self.connection.prepare("SELECT name FROM notes")?.query_map([], |row| row.get(0))?.collect()
    }

    pub fn remove_note(&self, name: &str) -> rusqlite::Result<()> {
        self.connection.execute("DELETE FROM notes WHERE name = ?", [name]).map(drop)
    }

    pub fn remove_notes(&self, is_spent: impl Fn(&str) -> bool) -> rusqlite::Result<()> {
        self.note_names()?.iter().filter(|name| is_spent(name)).try_for_each(|name| self.remove_note(name))
    }

    pub fn records(&self) -> Result<Records, StoreError> {
        let mut records = Records::new();
        self.for_each_record(|key, value| {
            records.insert(key, value.into());
            Ok(())
        })
        .map(|()| records)
    }

    pub fn for_each_record<E: From<StoreError>>(
        &self,
        mut visit: impl FnMut(Vec<u8>, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let explain = |error| self.explain(&error);
        let all = self.connection.prepare("SELECT * FROM records UNION ALL SELECT * FROM large_records");
        for row in all.map_err(explain)?.query_map([], |row| Ok((row.get(0)?, row.get(1)?))).map_err(explain)? {
            let (key, sealed): (Vec<u8>, _) = row.map_err(explain)?;
            let value = self.unseal(&key, sealed)?;
            visit(key, &value)?;
        }
        Ok(())
    }

    /// All or nothing, and on disk when it returns.
    pub fn commit(&self, batch: &Batch, traces: &[Trace]) -> rusqlite::Result<()> {
        self.transaction(|| {
            self.write_records(batch.writes)?;
            self.write_attempts(batch.attempts)?;
            self.write_traces(traces)
        })
    }

    pub fn corrupt(&self, cause: &str) -> StoreError {
        StoreError::Corrupt(self.path.clone(), cause.into())
    }

    pub fn unreadable(&self, error: &DecodeError) -> StoreError {
        match error {
            DecodeError::Newer => {
                StoreError::Newer(self.path.clone(), "it has a kind of record that this one lacks".into())
            }
            error => self.corrupt(&format!("a record cannot be read, as {error}")),
        }
    }

    fn explain(&self, error: &rusqlite::Error) -> StoreError {
        use rusqlite::ErrorCode::{CannotOpen, DatabaseBusy, DiskFull, PermissionDenied, ReadOnly, SystemIoFailure};
        match error.sqlite_error_code() {
            Some(CannotOpen | DatabaseBusy | DiskFull | PermissionDenied | ReadOnly | SystemIoFailure) => {
                StoreError::Unusable(self.path.clone(), error.to_string())
            }
            _ => self.corrupt(&error.to_string()),
        }
    }

    fn connect(path: PathBuf) -> Result<Self, StoreError> {
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(&path, flags);
        let connection = connection.map_err(|error| StoreError::Unusable(path.clone(), error.to_string()))?;
        let store = Self { path, connection, marker: None, version: VERSION };
        let setup = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
                     PRAGMA journal_size_limit = 8388608;";
        store.connection.execute_batch(setup).map_err(|error| store.explain(&error))?;
        Ok(store)
    }

    fn transaction(&self, write: impl FnOnce() -> rusqlite::Result<()>) -> rusqlite::Result<()> {
        let run = |sql| self.connection.prepare_cached(sql)?.execute([]).map(drop);
        let count = |marker: &Marker| self.write_note(mark::NOTE, &marker.next());
        let result = run("BEGIN").and_then(|()| write()).and_then(|()| self.marker.iter().try_for_each(count));
        let result = result.and_then(|()| run("COMMIT"));
        if result.is_ok() {
            self.marker.iter().for_each(Marker::on_commit);
        } else {
            if !self.connection.is_autocommit() {
                drop(self.connection.execute_batch("ROLLBACK"));
            }
            // On a full disk, the space that the write-ahead log takes may be all that there is to be had.
            drop(self.connection.execute_batch("PRAGMA wal_checkpoint(RESTART)"));
        }
        result
    }

    fn sealed_note(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        let found = self.connection.query_row("SELECT value FROM notes WHERE name = ?", [name], |row| row.get(0));
        found.optional().map_err(|error| self.explain(&error))
    }

    /// An update leaves the index alone, which is one page less to sync.
    fn write_note(&self, name: &str, sealed: &[u8]) -> rusqlite::Result<()> {
        let upsert = "INSERT INTO notes VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET value = ?2";
        self.connection.prepare_cached(upsert)?.execute(params![name, sealed]).map(drop)
    }

    fn write_records(&self, writes: &Writes) -> rusqlite::Result<()> {
        let statement = |sql| self.connection.prepare_cached(sql);
        for (holds_large, put, delete) in [
            (false, "REPLACE INTO records VALUES (?, ?)", "DELETE FROM records WHERE key = ?"),
            (true, "REPLACE INTO large_records VALUES (?, ?)", "DELETE FROM large_records WHERE key = ?"),
        ] {
            let (mut put, mut delete) = (statement(put)?, statement(delete)?);
            for (key, value) in writes {
                match value.as_ref().filter(|value| (value.len() > LARGE_RECORD_BYTES) == holds_large) {
                    Some(value) => put.execute(params![key, seal(key, value)])?,
                    None => delete.execute([key])?,
                };
            }
        }
        Ok(())
    }

    fn unseal(&self, key: &[u8], mut sealed: Vec<u8>) -> Result<Vec<u8>, StoreError> {
        let length = unsealed(key, &sealed).ok_or_else(|| self.corrupt("a record fails its checksum"))?.len();
        sealed.truncate(length);
        Ok(sealed)
    }

    /// For the rows on which no promise rests, which are skipped if they cannot be read.
    fn decoded<T: DeserializeOwned>(&self, sealed: &[u8]) -> Option<T> {
        codec::decode(unsealed(&[], sealed)?).ok()
    }

    /// Builds between releases had this version too, with other records. Their tables tell them apart.
    fn check_tables(&self) -> Result<(), StoreError> {
        let has = |table| self.has_table(table).map_err(|error| self.explain(&error));
        if self.is_current() && (has("history")? || !has("traces")?) {
            return Err(StoreError::Unreleased(self.path.clone()));
        }
        Ok(())
    }

    fn has_table(&self, name: &str) -> rusqlite::Result<bool> {
        self.connection.prepare("SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = ?")?.exists([name])
    }
}

/// A new store may be of another cluster, which gives out the same job ids. The old records may be the only copy.
fn set_archive_aside(dir: &Path) -> io::Result<()> {
    let former = format!("former-{ARCHIVE_NAME}");
    let has_archive = dir.join(ARCHIVE_NAME).exists();
    for suffix in ["", "-wal"] {
        let (from, to) = (dir.join(format!("{ARCHIVE_NAME}{suffix}")), dir.join(format!("{former}{suffix}")));
        if from.exists() {
            fs::rename(from, to)?;
        } else if has_archive {
            drop(fs::remove_file(to));
        }
    }
    if has_archive {
        tracing::warn!("the records of this folder's former node are now in {former}, which you may delete");
    }
    Ok(())
}

fn check_version(path: &Path, version: u32) -> Result<(), StoreError> {
    let newer =
        || StoreError::Newer(path.into(), format!("it has format {version}, and this one reads up to {VERSION}"));
    if version > VERSION { Err(newer()) } else { Ok(()) }
}

#[cfg(test)]
mod damage_tests;

#[cfg(test)]
mod tests {
    use super::*;

    pub(super) fn commit(store: &Store, writes: &[(&str, Option<&str>)]) {
        let writes = writes.iter().map(|(key, value)| (key.as_bytes().into(), value.map(Into::into))).collect();
        store.commit(&Batch { writes: &writes, attempts: &[] }, &[]).unwrap();
    }

    #[test]
    fn what_was_committed_is_there_after_reopening() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::create(dir.path(), "note", |_| 7u8).unwrap();
        commit(&store, &[("a", Some("1")), ("b", Some("2"))]);
        commit(&store, &[("a", None), ("b", Some("3"))]);
        drop(store);
        let store = Store::open(dir.path()).unwrap().unwrap();
        assert_eq!(store.records().unwrap(), Records::from([(b"b".to_vec(), b"3".to_vec())]));
        assert_eq!(store.note::<u8>("note").unwrap(), Some(7));
    }

    #[test]
    fn a_record_that_grows_or_shrinks_has_only_its_last_value() {
        let (dir, large) = (tempfile::tempdir().unwrap(), "x".repeat(LARGE_RECORD_BYTES + 1));
        let store = Store::create(dir.path(), "note", |_| ()).unwrap();
        commit(&store, &[("grows", Some("1")), ("shrinks", Some(&large)), ("goes", Some(&large))]);
        commit(&store, &[("grows", Some(&large)), ("shrinks", Some("2")), ("goes", None)]);
        let expected = [("grows", &*large), ("shrinks", "2")].map(|(key, value)| (key.into(), value.into()));
        assert_eq!(store.records().unwrap(), Records::from(expected));
    }

    #[test]
    fn a_store_with_the_tables_of_an_unreleased_build_is_refused_with_a_remedy() {
        for change in ["DROP TABLE traces", "CREATE TABLE history (value BLOB)"] {
            let dir = tempfile::tempdir().unwrap();
            Store::create(dir.path(), "note", |_| ()).unwrap().connection.execute_batch(change).unwrap();
            let refusal = Store::open(dir.path()).err().unwrap().to_string();
            assert!(refusal.contains("never released") && refusal.contains("try: "), "{refusal}");
        }
    }

    #[test]
    fn one_flipped_bit_in_a_value_is_noticed() {
        let dir = tempfile::tempdir().unwrap();
        commit(&Store::create(dir.path(), "note", |_| ()).unwrap(), &[("key", Some("a recognisable value"))]);
        let mut bytes = fs::read(dir.path().join(STORE_NAME)).unwrap();
        let place = bytes.windows(12).position(|window| window == b"recognisable").unwrap();
        bytes[place] ^= 1;
        fs::write(dir.path().join(STORE_NAME), bytes).unwrap();
        assert!(matches!(Store::open(dir.path()).unwrap().unwrap().records(), Err(StoreError::Corrupt(..))));
    }
}
