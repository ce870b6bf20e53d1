//! `records.db`: opening it, adding records and removing them. Every call here blocks.
//!
//! A record's row carries a checksum. The other columns only serve to find it, and [`super::rows`] derives them.

use std::{
    collections::BTreeSet,
    fs::File,
    io,
    ops::Range,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use peerq_gossip::{
    WallTime,
    codec::{self, DecodeError},
};
use peerq_model::{Position, Positions, Record, RecordBatch};
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, params};

use super::{
    commands,
    rows::{LISTS, Row, signed},
    totals::{self, NewTotals},
};
use crate::{
    cluster::calls::history::List,
    history::entries,
    store::{
        ARCHIVE_NAME,
        checksum::{seal, unsealed},
    },
};

const VERSION: u32 = 2;
/// Rows removed in one commit, which bounds the write-ahead log.
const SLICE_ROWS: usize = 2000;
const BATCH_BYTES: usize = 1 << 20;

/// `time` orders a list, and `other` is the other end of the record's span. `long` finds the longest span at once.
const TABLES: &str = "
    CREATE TABLE records (
        position BLOB NOT NULL, list INTEGER NOT NULL, time INTEGER NOT NULL, serial INTEGER NOT NULL,
        other INTEGER NOT NULL, user TEXT NOT NULL, job INTEGER NOT NULL, task INTEGER NOT NULL, value BLOB NOT NULL
    );
    CREATE INDEX by_position ON records (position);
    CREATE INDEX by_task ON records (job, list, task, serial);
    CREATE INDEX by_array ON records (job, list, time, serial) WHERE task >= 0;
    CREATE INDEX by_user ON records (user, list, time, serial, other);
    CREATE INDEX by_time ON records (list, time, serial, other);
    CREATE INDEX long ON records (list, abs(time - other)) WHERE abs(time - other) > 3600000;
    CREATE TABLE coverage (start BLOB PRIMARY KEY, end BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE totals (width INTEGER, start INTEGER, value BLOB, PRIMARY KEY (width, start));
    CREATE TABLE commands (
        uid INTEGER, hash BLOB, bytes INTEGER NOT NULL, used INTEGER NOT NULL, value BLOB, PRIMARY KEY (uid, hash)
    );
    CREATE INDEX commands_by_use ON commands (used);
    CREATE INDEX missing_commands ON commands (used) WHERE value IS NULL;";

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("{ARCHIVE_NAME} is corrupt: {0}")]
    Corrupt(String),
    #[error("{ARCHIVE_NAME} is from a newer release, and was left untouched\ntry: the release that wrote it")]
    Newer,
    #[error("cannot use {ARCHIVE_NAME}: {0}")]
    Unusable(String),
}

pub type Result<T> = std::result::Result<T, ArchiveError>;

pub struct ArchiveFile {
    pub(super) connection: Connection,
    coverage: Positions,
}

impl From<rusqlite::Error> for ArchiveError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            // An error that is not SQLite's own is a value of the wrong type.
            None | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
                Self::Corrupt(error.to_string())
            }
            Some(_) => Self::Unusable(error.to_string()),
        }
    }
}

impl From<io::Error> for ArchiveError {
    fn from(error: io::Error) -> Self {
        Self::Unusable(error.to_string())
    }
}

impl ArchiveFile {
    /// Makes the file if the folder has none.
    pub fn open(dir: &Path) -> Result<Self> {
        // Closing a descriptor would drop the locks that SQLite holds on a file that exists.
        if !path_in(dir).exists() {
            File::options().write(true).create_new(true).mode(0o600).open(path_in(dir))?;
        }
        let connection = connect(dir)?;
        let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if version > VERSION {
            return Err(ArchiveError::Newer);
        } else if version == 0 {
            let setup = format!("PRAGMA auto_vacuum = FULL; BEGIN; {TABLES} PRAGMA user_version = {VERSION}; COMMIT");
            connection.execute_batch(&setup)?;
        }
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608",
        )?;
        let coverage = load_coverage(&connection)?;
        Ok(Self { connection, coverage })
    }

    pub fn coverage(&self) -> &Positions {
        &self.coverage
    }

    /// `commands` are the scripts and command lines that the records name, each with its owner's uid. It is all on disk
    /// when this returns.
    pub fn add_records(&mut self, batch: &RecordBatch, commands: &[(u32, Vec<u8>)]) -> Result<()> {
        let (mut coverage, mut totals) = (self.coverage.clone(), NewTotals::default());
        coverage.add(&batch.positions);
        self.commit(coverage, |this| {
            for (position, record) in batch.records.iter().filter(|(at, _)| !this.coverage.contains(*at)) {
                this.add(*position, record, &mut totals)?;
            }
            totals.save(&this.connection)?;
            commands::fill(&this.connection, commands)
        })
    }

    /// One batch of the records at these positions. A damaged one is left out, and its position is returned.
    pub fn read(&self, wanted: &Positions) -> Result<(RecordBatch, Positions)> {
        let mut batch = RecordBatch { positions: wanted.within(&self.coverage), records: Vec::new() };
        let (mut unreadable, mut damaged, mut bytes) = (Positions::default(), Positions::default(), 0);
        let query = "SELECT position, value FROM records WHERE position >= ? AND position < ? ORDER BY position";
        let mut query = self.connection.prepare_cached(query)?;
        'batch: for range in Vec::from_iter(batch.positions.ranges()) {
            let mut rows = query.query(bounds(&range))?;
            while let Some(row) = rows.next()? {
                let (position, sealed) = (Position::from_bytes(row.get(0)?), row.get::<_, Vec<u8>>(1)?);
                if batch.records.last().is_some_and(|(last, _)| *last == position) {
                    continue;
                } else if bytes >= BATCH_BYTES {
                    batch.positions = batch.positions.before(position);
                    break 'batch;
                }
                bytes += sealed.len();
                match decode(position, &sealed, &mut damaged) {
                    Some(record) => batch.records.push((position, record)),
                    None => unreadable.insert(position..position.next()),
                }
            }
        }
        batch.positions.remove(&unreadable);
        Ok((batch, damaged))
    }

    /// These, and the later positions in their streams that have no record here. One of those may have a second record
    /// of the same thing, which was passed over, and counts if the damaged one cannot be had again.
    pub(super) fn with_later_gaps(&self, damaged: &Positions) -> Result<Positions> {
        let (mut gaps, query) =
            (damaged.to_stream_ends(), "SELECT position FROM records WHERE position >= ? AND position < ?");
        let mut query = self.connection.prepare_cached(query)?;
        for range in Vec::from_iter(gaps.ranges()) {
            for position in query.query_map(bounds(&range), |row| row.get(0).map(Position::from_bytes))? {
                gaps.remove(&position.map(|it| it..it.next())?.into());
            }
        }
        gaps.add(damaged);
        Ok(gaps)
    }

    /// Removes the records, and takes their positions out of the coverage.
    pub(super) fn remove(&mut self, positions: &Positions) -> Result<()> {
        let mut left = positions.clone();
        while !left.is_empty() {
            let (slice, mut coverage) = (self.first_slice(&left)?, self.coverage.clone());
            left.remove(&slice);
            coverage.remove(&slice);
            self.commit(coverage, |this| {
                let among = "position >= ? AND position < ?";
                slice.ranges().try_for_each(|range| this.delete(among, bounds(&range)).map(drop))?;
                commands::remove_unless_recorded(&this.connection)
            })?;
        }
        Ok(())
    }

    /// Deletes some of what ended before `oldest`. Its positions stay covered. Returns whether more may be due.
    pub(super) fn expire(&mut self, oldest: WallTime) -> Result<bool> {
        let mut count = 0;
        self.commit(self.coverage.clone(), |this| {
            let due = "rowid IN (SELECT rowid FROM records WHERE list = ?1 AND time < ?2 AND other < ?2 LIMIT ?3)";
            for list in LISTS {
                count += this.delete(due, params![list as u8, signed(oldest.0), SLICE_ROWS])?;
            }
            count += commands::expire(&this.connection, oldest)?;
            Ok(())
        })?;
        Ok(count > 0)
    }

    /// Of two records of one job or attempt, one with a payload counts, and else the one at the lower position.
    fn add(&self, position: Position, record: &Record, totals: &mut NewTotals) -> Result<()> {
        let (rows, key) = (Row::all_of(position, record), position.to_bytes());
        let rank = |at, record: &Record| (matches!(record, Record::Job(job) if job.payload.is_none()), at);
        if let Some((held, rival)) = self.rival(&rows[0])? {
            if rival.is_some_and(|rival| rank(held, &rival) <= rank(position, record)) {
                return Ok(());
            }
            self.delete("position = ?", [held.to_bytes()])?;
        }
        let value = seal(&key, &codec::encode(record));
        let mut insert = self.connection.prepare_cached("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?;
        for Row { list, time, serial, other, user, job, task } in rows {
            insert.execute(params![key, list as u8, time, serial, other, user, job, task, value])?;
        }
        if let Record::Attempt(attempt) = record {
            totals.add(&entries::of_attempt((**attempt).clone()));
        }
        commands::note_use(&self.connection, record)
    }

    /// The record of the same thing that is here already. It is `None` if it cannot be read.
    fn rival(&self, row: &Row) -> Result<Option<(Position, Option<Record>)>> {
        let query = "SELECT position, value FROM records INDEXED BY by_task
                     WHERE job = ? AND list = ? AND task = ? AND serial = ?";
        let key = params![row.job, row.list as u8, row.task, row.serial];
        let found = self.connection.prepare_cached(query)?.query_row(key, |row| Ok((row.get(0)?, row.get(1)?)));
        Ok(found.optional()?.map(|(position, sealed): (_, Vec<u8>)| {
            let position = Position::from_bytes(position);
            (position, decode(position, &sealed, &mut Positions::default()))
        }))
    }

    fn delete(&self, condition: &str, values: impl rusqlite::Params) -> Result<usize> {
        let mut delete =
            self.connection.prepare_cached(&format!("DELETE FROM records WHERE {condition} RETURNING list, time"))?;
        let rows = delete.query_map(values, |row| Ok((row.get(0)?, row.get(1)?)))?;
        let rows: Vec<(u8, i64)> = rows.collect::<rusqlite::Result<_>>()?;
        let times = rows.iter().filter(|(list, _)| *list == List::Entries as u8).map(|(_, time)| *time);
        totals::invalidate(&self.connection, times)?;
        Ok(rows.len())
    }

    fn first_slice(&self, positions: &Positions) -> Result<Positions> {
        let query = "SELECT position FROM records WHERE position >= ? AND position < ? ORDER BY position";
        let (mut query, mut count) = (self.connection.prepare_cached(query)?, 0);
        for range in positions.ranges() {
            for position in query.query_map(bounds(&range), |row| row.get(0))? {
                count += 1;
                if count == SLICE_ROWS {
                    return Ok(positions.before(Position::from_bytes(position?).next()));
                }
            }
        }
        Ok(positions.clone())
    }

    /// All or nothing.
    fn commit(&mut self, coverage: Positions, write: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        let transaction = self.connection.unchecked_transaction()?;
        write(self)?;
        let [old, new] = [&self.coverage, &coverage].map(|it| BTreeSet::from_iter(it.ranges().map(|it| bounds(&it))));
        for [start, _] in old.difference(&new) {
            transaction.prepare_cached("DELETE FROM coverage WHERE start = ?")?.execute([start])?;
        }
        for [start, end] in new.difference(&old) {
            let mut put = transaction.prepare_cached("REPLACE INTO coverage VALUES (?, ?)")?;
            put.execute(params![start, seal(start, end)])?;
        }
        transaction.commit()?;
        self.coverage = coverage;
        Ok(())
    }
}

pub fn path_in(dir: &Path) -> PathBuf {
    dir.join(ARCHIVE_NAME)
}

/// `unix-excl` keeps the index of the write-ahead log in memory. A mapped file would kill the daemon when its disk fails.
pub fn connect(dir: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags_and_vfs(path_in(dir), flags, "unix-excl")?;
    connection.set_prepared_statement_cache_capacity(32);
    Ok(connection)
}

/// A record of a later release cannot be read either, but is not damaged.
pub fn decode(position: Position, sealed: &[u8], damaged: &mut Positions) -> Option<Record> {
    match unsealed(&position.to_bytes(), sealed).map(codec::decode) {
        Some(Ok(record)) => return Some(record),
        Some(Err(DecodeError::Newer)) => {}
        _ => damaged.insert(position..position.next()),
    }
    None
}

fn bounds(range: &Range<Position>) -> [[u8; 16]; 2] {
    [range.start.to_bytes(), range.end.to_bytes()]
}

/// A range that fails its checksum is left out, and so is fetched again.
fn load_coverage(connection: &Connection) -> Result<Positions> {
    let (mut query, mut coverage) = (connection.prepare("SELECT start, end FROM coverage")?, Positions::default());
    for row in query.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))? {
        let (start, sealed): ([u8; 16], Vec<u8>) = row?;
        if let Some(Ok(end)) = unsealed(&start, &sealed).map(TryInto::try_into) {
            coverage.insert(Position::from_bytes(start)..Position::from_bytes(end));
        }
    }
    Ok(coverage)
}
